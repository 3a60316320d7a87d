//! A stateful Azure Resource Manager for tests, the demo and benchmarks. No product binary links it.
//!
//! The simulator works on plain JSON and knows nothing of the client's models, so that the two cannot share a mistake.
//! In a test it is a [`tower::Service`] on tokio's clock, paused or not; [`Sim::serve`] puts it behind HTTPS on loopback.
//!
//! By default it does what Azure's documentation and recorded traffic show, and `cargo xtask replay` holds it to that.
//! What they leave open is a field of [`Knobs`].

mod answer;
mod authorization;
mod azure_stack;
mod call;
mod compute;
mod faults;
mod front_door;
mod identity;
mod imds;
mod import;
pub mod json;
mod knobs;
mod names_and_tags;
mod network;
mod operations;
pub mod path;
mod rate_limits;
mod reads;
mod registry;
mod resource_groups;
mod scheduled_events;
mod server;
mod storage;
mod store;
mod timing;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::{Value, json};

pub use crate::{
    call::Call,
    compute::{Mode, Vm},
    faults::{ConnectionLost, Fault},
    identity::SignIn,
    knobs::{Collision, IfNoneMatch, ImmediateSuccess, Knobs, ParentPut, ResourceState, ScaleSetPatch},
    network::{ProbeAnswer, ProbeRequest, users_field},
    registry::{Exchange, RegistryKnobs},
    scheduled_events::EventSource,
    server::Server,
};

/// The subscription that [`Sim::new`] makes.
pub const SUBSCRIPTION: &str = "11111111-2222-3333-4444-555555555555";
/// The resource group that [`Sim::new`] makes.
pub const GROUP: &str = "cluster-rg";
/// The region of every resource that names no other.
pub const LOCATION: &str = "eastus";
/// The URL for clients that call the simulator in process. The name resolves nowhere.
pub const URL: &str = "https://arm.invalid";

/// The id of a resource of `Microsoft.Network` in [`GROUP`].
pub fn network_id(collection: &str, name: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Network/{collection}/{name}")
}

#[derive(Default)]
struct State {
    knobs: Knobs,
    store: store::Store,
    /// The ids of the resource groups, in lower case.
    groups: BTreeSet<String>,
    /// The DNS labels that public IPs of other subscriptions have.
    foreign_dns_labels: BTreeSet<String>,
    rate_limits: rate_limits::RateLimits,
    operations: operations::Operations,
    identity: identity::Identity,
    registries: registry::Registries,
    compute: compute::Compute,
    faults: faults::Faults,
    health_probes: network::HealthProbes,
    scheduled_events: scheduled_events::ScheduledEvents,
    calls: Vec<Call>,
}

/// A simulated Azure. Clones share one state.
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
    /// A subscription with one group, which holds the virtual network `vnet` with subnets `nodes` and `ingress`, the
    /// network security group `nsg` and the route table `routes`.
    pub fn new() -> Self {
        let sim = Self::empty();
        sim.add_group(SUBSCRIPTION, GROUP);
        let vnet = network_id("virtualNetworks", "vnet");
        sim.put(&vnet, json!({}));
        // Azure uses the plural only for a subnet with several ranges.
        let dual_stack = json!({"properties": {"addressPrefixes": ["10.0.0.0/16", "fd00::/64"]}});
        sim.put(&format!("{vnet}/subnets/nodes"), dual_stack);
        sim.put(&format!("{vnet}/subnets/ingress"), json!({"properties": {"addressPrefix": "10.1.0.0/24"}}));
        sim.put(&network_id("networkSecurityGroups", "nsg"), json!({}));
        sim.put(&network_id("routeTables", "routes"), json!({}));
        sim
    }

    /// An Azure without any subscription.
    pub fn empty() -> Self {
        Self { state: Arc::default() }
    }

    /// Changes the simulator's behaviour.
    pub fn configure(&self, change: impl FnOnce(&mut Knobs)) {
        change(&mut self.state.lock().knobs);
    }

    /// The simulator's present behaviour.
    pub fn knobs(&self) -> Knobs {
        self.state.lock().knobs.clone()
    }

    /// Stores a document as another client's finished write. Azure's defaults are filled in, and nothing is checked.
    pub fn put(&self, id: &str, mut document: Value) {
        network::fill_defaults(id, &mut document);
        self.state.lock().store.put(id, document, "Succeeded");
    }

    /// Changes a document as another client would, which gives the document a new ETag.
    pub fn edit(&self, id: &str, change: impl FnOnce(&mut Value)) {
        self.state.lock().store.edit(id, |document| {
            change(document);
            network::fill_defaults(id, document);
        });
    }

    /// Sets any resource's provisioning state.
    pub fn set_provisioning_state(&self, id: &str, state: &str) {
        self.state.lock().store.edit(id, |document| document["properties"]["provisioningState"] = state.into());
    }

    /// Removes a resource and its children, without checking what refers to them.
    pub fn remove(&self, id: &str) {
        self.state.lock().store.remove(id);
    }

    /// A resource as a GET would show it once the writes so far have ended, or null.
    pub fn get(&self, id: &str) -> Value {
        let mut state = self.state.lock();
        state.finish_due_operations();
        state.store.get(id).map(|document| state.show(document, false)).unwrap_or_default()
    }

    /// Every resource in a collection of this name, such as `publicIPAddresses`, in any group.
    pub fn all(&self, collection: &str) -> Vec<Value> {
        let mut state = self.state.lock();
        state.finish_due_operations();
        state.store.of_type(collection).map(|document| state.show(document, false)).collect()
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
        for call in &self.state.lock().calls {
            *counts.entry((call.kind(), call.status)).or_default() += 1;
        }
        counts
    }
}
