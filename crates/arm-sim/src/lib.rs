//! A stateful Azure Resource Manager for tests, the demo and benchmarks. No product binary links it.
//!
//! It works on plain JSON and knows nothing of the client's models, so that the two cannot share a mistake. In a test it
//! is a [`tower::Service`] on tokio's clock, paused or not; [`Sim::serve`] puts it behind HTTPS on loopback.
//!
//! It is written from Azure's documentation and from recorded traffic. What those leave open is a field of [`Knobs`].

mod balancer;
mod compute;
mod fleet;
mod front_door;
mod identity;
pub mod json;
mod limits;
mod metadata;
mod network;
mod operations;
mod scaling;
mod server;
mod storage;
mod store;
mod validation;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

pub use crate::{
    fleet::{Mode, Vm},
    identity::SignIn,
    server::Server,
    wire::{Call, ConnectionLost, Fault},
};

/// The subscription that [`Sim::new`] makes.
pub const SUBSCRIPTION: &str = "11111111-2222-3333-4444-555555555555";
/// The resource group that it makes.
pub const GROUP: &str = "cluster-rg";
/// The region of every resource.
pub const LOCATION: &str = "eastus";
/// The URL for clients that call it in process. The name resolves nowhere.
pub const URL: &str = "https://arm.invalid";

/// The id of a resource of `Microsoft.Network` in [`GROUP`].
pub fn network_id(collection: &str, name: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Network/{collection}/{name}")
}

/// What a PUT of a load balancer does with the addresses in its pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentPut {
    /// The pools keep the addresses that they had.
    Ignores,
    /// They get the addresses sent.
    Applies,
    /// They are emptied.
    Clears,
}

/// Behaviour that varies, or that Azure does not document.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Knobs {
    /// The time that each call takes.
    pub latency: Duration,
    /// The time that each operation takes.
    pub operation_time: Duration,
    /// Items on a page.
    pub page_size: usize,
    /// How long lists leave a new resource out.
    pub list_lag: Duration,
    /// Limit lists of scale sets by the older fixed windows.
    pub older_windows: bool,
    /// Give new VMs and scale sets an IPv6 address too.
    pub dual_stack: bool,
    /// What a PUT of a load balancer does with the addresses in its pools.
    pub parent_put: ParentPut,
    /// The routes that a table takes.
    pub most_routes: usize,
    /// The actions that the caller is said to lack. Nothing enforces that.
    pub denied_actions: Vec<String>,
    /// How long tokens last.
    pub token_lifetime: Duration,
    /// The secrets and assertions that sign an application in; any, if `None`.
    pub accepted_credentials: Option<Vec<String>>,
}

type Injector = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

struct State {
    knobs: Knobs,
    store: store::Store,
    groups: BTreeSet<String>,
    limits: limits::Limits,
    operations: operations::Operations,
    identity: identity::Identity,
    fleet: fleet::Fleet,
    injector: Option<Injector>,
    calls: Vec<Call>,
}

/// A simulated Azure. Clones share it.
#[derive(Clone)]
pub struct Sim {
    state: Arc<Mutex<State>>,
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl Sim {
    /// A subscription with one group, which holds the network `vnet` with subnets `nodes` and `ingress`, the security
    /// group `nsg` and the route table `routes`.
    pub fn new() -> Self {
        let knobs = Knobs {
            latency: Duration::from_millis(30),
            operation_time: Duration::from_millis(900),
            page_size: 100,
            list_lag: Duration::ZERO,
            older_windows: false,
            dual_stack: false,
            parent_put: ParentPut::Ignores,
            most_routes: 400,
            denied_actions: Vec::new(),
            token_lifetime: Duration::from_hours(1),
            accepted_credentials: None,
        };
        let state = State {
            knobs,
            store: Default::default(),
            groups: BTreeSet::new(),
            limits: Default::default(),
            operations: Default::default(),
            identity: Default::default(),
            fleet: Default::default(),
            injector: None,
            calls: Vec::new(),
        };
        let sim = Self { state: Arc::new(Mutex::new(state)) };
        sim.add_group(SUBSCRIPTION, GROUP);
        let vnet = network_id("virtualNetworks", "vnet");
        sim.put(&vnet, json!({}));
        for (name, prefixes) in [("nodes", json!(["10.0.0.0/16", "fd00::/64"])), ("ingress", json!(["10.1.0.0/24"]))] {
            let properties = json!({"addressPrefixes": prefixes, "privateLinkServiceNetworkPolicies": "Enabled"});
            sim.put(&format!("{vnet}/subnets/{name}"), json!({"properties": properties}));
        }
        sim.put(&network_id("networkSecurityGroups", "nsg"), json!({"properties": {"securityRules": []}}));
        sim.put(&network_id("routeTables", "routes"), json!({}));
        sim
    }

    /// Changes its behaviour.
    pub fn configure(&self, change: impl FnOnce(&mut Knobs)) {
        change(&mut self.state.lock().knobs);
    }

    /// Makes a resource group, and its subscription if that is new.
    pub fn add_group(&self, subscription: &str, group: &str) {
        self.state.lock().groups.insert(format!("/subscriptions/{subscription}/resourcegroups/{group}").to_lowercase());
    }

    /// Deletes a resource group of [`SUBSCRIPTION`], with all that it holds.
    pub fn delete_group(&self, group: &str) {
        let id = format!("/subscriptions/{SUBSCRIPTION}/resourcegroups/{group}").to_lowercase();
        let mut state = self.state.lock();
        state.groups.remove(&id);
        state.store.remove(&id);
    }

    /// Stores a document as another client's finished write, without checking it.
    pub fn put(&self, id: &str, document: Value) {
        self.state.lock().store.put(id, document, "Succeeded");
    }

    /// Changes a document as another client would, which gives it a new ETag.
    pub fn edit(&self, id: &str, change: impl FnOnce(&mut Value)) {
        self.state.lock().store.edit(id, change);
    }

    /// Removes a resource and its children, without checking what refers to it.
    pub fn remove(&self, id: &str) {
        self.state.lock().store.remove(id);
    }

    /// A resource as a GET would show it, or null.
    pub fn get(&self, id: &str) -> Value {
        let mut state = self.state.lock();
        state.finish_operations();
        state.store.get(id).map(|document| state.show(document, false)).unwrap_or_default()
    }

    /// Every resource in a collection of this name, such as `publicIPAddresses`, in any group.
    pub fn all(&self, collection: &str) -> Vec<Value> {
        let mut state = self.state.lock();
        state.finish_operations();
        state.store.of_type(collection).map(|document| state.show(document, false)).collect()
    }

    /// Leaves a resource out of lists, as a lagging index or missing rights do.
    pub fn hide_from_lists(&self, id: &str, hidden: bool) {
        self.state.lock().store.hide(id, hidden);
    }

    /// Has `injector` see each call to a subscription, and maybe spoil it. It must not call this `Sim`.
    pub fn inject(&self, injector: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        self.state.lock().injector = Some(Box::new(injector));
    }

    /// Stops injecting faults.
    pub fn heal(&self) {
        self.state.lock().injector = None;
    }

    /// Another client uses up a limit of [`SUBSCRIPTION`] for a while: `reads`, `writes`, `deletes`, or a
    /// [policy](Call::policy). A call that comes before its `Retry-After` is up renews the penalty.
    pub fn exhaust(&self, limit: &str, time: Duration) {
        self.state.lock().limits.exhaust(limit, time, Instant::now());
    }

    /// Another client spends some of a limit of [`SUBSCRIPTION`].
    pub fn spend(&self, limit: &'static str, requests: u32) {
        self.state.lock().limits.spend(limit, requests, Instant::now());
    }

    /// Every call to a subscription so far.
    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().calls.clone()
    }

    /// The calls so far, which are then forgotten.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.state.lock().calls)
    }

    /// The number of calls so far, by [kind](Call::kind) and status.
    pub fn counts(&self) -> BTreeMap<(String, u16), usize> {
        let mut counts = BTreeMap::new();
        self.state.lock().calls.iter().for_each(|call| *counts.entry((call.kind(), call.status)).or_default() += 1);
        counts
    }
}
