//! Writes that are recorded in place of being sent.
//!
//! A network resource then reads as if its write had been carried out, so that a controller goes on to the steps that
//! depend on it. VMs and scale sets always read as they are, since Nodes are judged by them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Call, Cause, Error, Fault, Kind, Missing, ResourceId, Result, client::parse, route::Route};

/// Long enough for the steps that follow a write, and over before the next look for drift.
const PRETENCE: Duration = Duration::from_mins(2);
/// Reserved ranges, for addresses that Azure would choose.
const STAND_INS: (u32, u128) = (0xf000_0000, 0x0100 << 112);

/// What the writes of one resource would come to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The resource as it is, if it exists.
    pub before: Option<Value>,
    /// The resource as it would be, unless it would be deleted.
    pub after: Option<Value>,
    /// Why.
    pub causes: BTreeSet<Arc<Cause>>,
    written: Instant,
}

/// A record of writes. Clones share it.
#[derive(Clone, Default)]
pub struct DryRun {
    state: Arc<Mutex<State>>,
    /// Set for one that runs beside another writer, and so has to forget.
    on_write: Option<fn()>,
}

#[derive(Default)]
struct State {
    changes: BTreeMap<ResourceId, Change>,
    unread: BTreeMap<ResourceId, Error>,
    addresses: u32,
}

impl DryRun {
    /// One that can go on for days: it forgets each write after a while, and calls `on_write` for each.
    pub fn endless(on_write: fn()) -> Self {
        Self { state: Arc::default(), on_write: Some(on_write) }
    }

    /// Every resource that would be written.
    pub fn changes(&self) -> BTreeMap<ResourceId, Change> {
        self.state.lock().changes.clone()
    }

    /// What could not be read in the end, and why.
    pub fn unread(&self) -> BTreeMap<ResourceId, Error> {
        self.state.lock().unread.clone()
    }

    /// Whether this stands for an address that Azure would choose.
    pub fn is_stand_in(address: IpAddr) -> bool {
        match address {
            IpAddr::V4(v4) => v4.to_bits() >> 24 == STAND_INS.0 >> 24,
            IpAddr::V6(v6) => v6.to_bits() >> 64 == STAND_INS.1 >> 64,
        }
    }

    fn current(&self, id: &ResourceId) -> Option<Option<Value>> {
        let mut state = self.state.lock();
        if self.on_write.is_some() {
            state.changes.retain(|_, change| change.written.elapsed() < PRETENCE);
        }
        state.changes.get(id).map(|change| change.after.clone())
    }

    pub(crate) fn answer(&self, id: &ResourceId) -> Option<Result<Value>> {
        if matches!(id.kind()?, Kind::VirtualMachine | Kind::VirtualMachineScaleSet | Kind::VirtualMachineScaleSetVM) {
            return None;
        }
        let fault = || Arc::new(Fault { status: 404, code: "ResourceNotFound".into(), ..Fault::default() });
        if id.kind() == Some(Kind::BackendAddressPool) {
            let balancer = self.current(&id.parent()?)??;
            return parts(&balancer, "backendAddressPools").iter().find(|pool| is_named(pool, id)).cloned().map(Ok);
        }
        Some(self.current(id)?.ok_or_else(|| Error::NotFound { missing: Missing::Resource, fault: fault() }))
    }

    /// A list of a whole subscription only saves requests, and a 404 is an answer.
    pub(crate) fn note_read<T>(&self, path: ResourceId, outcome: Result<T>) -> Result<T> {
        let is_answer = |error: &Error| matches!(error.missing(), Some(Missing::Resource | Missing::Group));
        match outcome
            .as_ref()
            .err()
            .filter(|error| !is_answer(error) && path.group().is_some() && self.on_write.is_none())
        {
            Some(error) => self.state.lock().unread.insert(path, error.clone()),
            None => self.state.lock().unread.remove(&path),
        };
        outcome
    }

    pub(crate) async fn write(
        &self,
        route: &Route,
        body: &[u8],
        call: &Call,
        read: impl AsyncFnOnce(ResourceId) -> Result<Value>,
    ) -> Result<()> {
        let (path, is_action) = (&route.path, route.method == Method::POST);
        let is_part = !is_action && path.kind().is_none_or(|kind| kind == Kind::BackendAddressPool);
        let owner = if is_action {
            path.as_str().rsplit_once('/').and_then(|(owner, _)| owner.parse().ok())
        } else {
            path.parent().filter(|_| is_part)
        };
        let id = owner.unwrap_or_else(|| path.clone());
        let before = match self.current(&id) {
            Some(rehearsed) => rehearsed,
            None => match self.note_read(id.clone(), read(id.clone()).await) {
                Err(error) if error.missing() == Some(Missing::Resource) => None,
                outcome => Some(outcome?),
            },
        };
        let body = if body.is_empty() { Value::Null } else { parse(body)? };
        let mut after = match route.method {
            _ if is_part => before.clone().map(|owner| with_part(owner, path, body)),
            Method::POST => before.clone().map(migrated),
            Method::DELETE => None,
            Method::PUT if route.kind != Some(Kind::VirtualMachineScaleSetVM) => Some(body),
            _ => before.clone().map(|before| merged(before, body)),
        };
        let mut state = self.state.lock();
        after.iter_mut().for_each(|document| state.complete(&id, document));
        let change = state.changes.entry(id).or_insert(Change {
            before,
            after: None,
            causes: BTreeSet::new(),
            written: Instant::now(),
        });
        (change.after, change.written) = (after, Instant::now());
        change.causes.extend(call.cause.clone());
        let cause = call.cause.as_deref().map(tracing::field::display);
        tracing::info!(target: "audit", method = %route.method, %path, cause, "Would write to Azure");
        self.on_write.inspect(|on_write| on_write());
        Ok(())
    }
}

impl std::fmt::Debug for DryRun {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DryRun").finish_non_exhaustive()
    }
}

impl State {
    /// Adds what Azure would: ids, the state, and addresses.
    fn complete(&mut self, id: &ResourceId, document: &mut Value) {
        let Some(fields) = document.as_object_mut() else { return };
        fields.extend([("id".to_owned(), json!(id)), ("name".to_owned(), json!(id.name()))]);
        let Some(properties) = fields.entry("properties").or_insert_with(|| json!({})).as_object_mut() else { return };
        properties.insert("provisioningState".into(), "Succeeded".into());
        if id.kind() == Some(Kind::PublicIPAddress) {
            self.give_address(properties, "publicIPAddressVersion", "ipAddress");
        }
        for (collection, items) in properties.iter_mut().filter(|_| id.kind() == Some(Kind::LoadBalancer)) {
            for part in items.as_array_mut().into_iter().flatten().filter(|part| part["name"].is_string()) {
                part["id"] = json!(id.child(collection, part["name"].as_str().unwrap_or_default()));
                if let Some(frontend) =
                    part["properties"].as_object_mut().filter(|properties| properties.contains_key("subnet"))
                {
                    self.give_address(frontend, "privateIPAddressVersion", "privateIPAddress");
                }
            }
        }
    }

    fn give_address(&mut self, properties: &mut serde_json::Map<String, Value>, version: &str, field: &str) {
        self.addresses = (self.addresses + 1) % (1 << 24);
        let address: IpAddr = match properties.get(version).and_then(Value::as_str) {
            Some("IPv6") => Ipv6Addr::from_bits(STAND_INS.1 | u128::from(self.addresses)).into(),
            _ => Ipv4Addr::from_bits(STAND_INS.0 | self.addresses).into(),
        };
        properties.entry(field).or_insert_with(|| json!(address));
    }
}

fn parts<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    resource["properties"][collection].as_array().map_or(&[], Vec::as_slice)
}

fn is_named(part: &Value, id: &ResourceId) -> bool {
    part["name"]
        .as_str()
        .or(part["id"].as_str().and_then(|id| id.rsplit('/').next()))
        .is_some_and(|name| id.name() == name)
}

/// With no body, the part is deleted.
fn with_part(owner: Value, id: &ResourceId, body: Value) -> Value {
    let collection = id.as_str().rsplit('/').nth(1).unwrap_or_default();
    let others = parts(&owner, collection).iter().filter(|part| !is_named(part, id)).cloned();
    let all: Value = others.chain(Some(body).filter(Value::is_object)).collect();
    merged(owner, json!({"properties": {collection: all}}))
}

/// The only action that is rehearsed takes the NICs out of a load balancer's pools.
fn migrated(balancer: Value) -> Value {
    let emptied = json!({"properties": {"backendIPConfigurations": [], "loadBalancerBackendAddresses": []}});
    let pools: Value =
        parts(&balancer, "backendAddressPools").iter().map(|pool| merged(pool.clone(), emptied.clone())).collect();
    merged(balancer, json!({"properties": {"backendAddressPools": pools}}))
}

fn merged(target: Value, patch: Value) -> Value {
    match (target, patch) {
        (Value::Object(mut fields), Value::Object(changes)) => {
            for (name, change) in changes {
                let field = merged(fields.remove(&name).unwrap_or_default(), change);
                fields.insert(name, field);
            }
            fields.into()
        }
        (_, patch) => patch,
    }
}
