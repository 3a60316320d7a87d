//! What Azure would make of a write, as far as a controller's next step depends on that.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::Method;
use serde_json::{Map, Value, json};

use crate::{Kind, ResourceId, route::Route};

const POOLS: &str = "backendAddressPools";
/// The lists in which a backend pool shows the NICs that name it. No write of the pool changes them.
const NIC_MEMBERS: [&str; 2] = ["backendIPConfigurations", "loadBalancerBackendAddresses"];

/// Hands out placeholders for the addresses that Azure would choose, from reserved ranges.
#[derive(Default)]
pub(super) struct Placeholders {
    count: u32,
}

impl Placeholders {
    /// 240.0.0.0/8
    const IPV4: u32 = 0xf000_0000;
    /// 100::/64
    const IPV6: u128 = 0x0100 << 112;

    pub(super) fn contains(address: IpAddr) -> bool {
        match address {
            IpAddr::V4(v4) => v4.to_bits() >> 24 == Self::IPV4 >> 24,
            IpAddr::V6(v6) => v6.to_bits() >> 64 == Self::IPV6 >> 64,
        }
    }

    /// Sets `address_field`, unless it is set, to an address of the family in `version_field`.
    fn fill(&mut self, properties: &mut Map<String, Value>, version_field: &str, address_field: &str) {
        self.count = (self.count + 1) % (1 << 24);
        let address: IpAddr = match properties.get(version_field).and_then(Value::as_str) {
            Some("IPv6") => Ipv6Addr::from_bits(Self::IPV6 | u128::from(self.count)).into(),
            _ => Ipv4Addr::from_bits(Self::IPV4 | self.count).into(),
        };
        properties.entry(address_field).or_insert_with(|| json!(address));
    }
}

pub(super) fn is_machine(kind: Kind) -> bool {
    matches!(kind, Kind::VirtualMachine | Kind::VirtualMachineScaleSet | Kind::VirtualMachineScaleSetVM)
}

/// Whether the request writes a child that is stored in its parent's document.
fn writes_child(route: &Route) -> bool {
    route.method != Method::POST && route.path.kind().is_none_or(|kind| kind == Kind::BackendAddressPool)
}

/// The resource whose document a write changes: for an action its subject, and for a child its parent.
pub(super) fn written_resource(route: &Route) -> ResourceId {
    let path = &route.path;
    let owner = if route.method == Method::POST {
        path.as_str().rsplit_once('/').and_then(|(subject, _)| subject.parse().ok())
    } else if writes_child(route) {
        path.parent()
    } else {
        None
    };
    owner.unwrap_or_else(|| path.clone())
}

/// The document of [`written_resource`] after the write, or `None` if it would not exist.
pub(super) fn apply(route: &Route, before: Option<&Value>, body: Value) -> Option<Value> {
    if writes_child(route) {
        return Some(with_child(before?.clone(), &route.path, body));
    }
    // Compute keeps the fields that a PUT leaves out.
    let replaces = before.is_none() || !route.kind.is_some_and(is_machine);
    match route.method {
        Method::DELETE => None,
        Method::POST if route.path.name() == "migrateToIpBased" => Some(without_nic_members(before?.clone())),
        Method::POST => before.cloned(),
        Method::PUT if replaces => Some(with_nic_members_of(before, body)),
        _ => {
            let mut merged = before?.clone();
            json_patch::merge(&mut merged, &body);
            Some(merged)
        }
    }
}

/// Adds ids, the provisioning state and addresses.
pub(super) fn add_azures_fields(id: &ResourceId, document: &mut Value, placeholders: &mut Placeholders) {
    let Some(fields) = document.as_object_mut() else { return };
    fields.insert("id".into(), json!(id));
    fields.insert("name".into(), json!(id.name()));
    let Some(properties) = fields.entry("properties").or_insert_with(|| json!({})).as_object_mut() else { return };
    properties.insert("provisioningState".into(), "Succeeded".into());
    match id.kind() {
        Some(Kind::PublicIPAddress) => placeholders.fill(properties, "publicIPAddressVersion", "ipAddress"),
        Some(Kind::LoadBalancer) => {
            for (collection, children) in properties {
                for child in children.as_array_mut().into_iter().flatten() {
                    let Some(name) = child["name"].as_str() else { continue };
                    child["id"] = json!(id.child(collection, name));
                    if let Some(frontend) = child.get_mut("properties").and_then(Value::as_object_mut)
                        && frontend.contains_key("subnet")
                    {
                        placeholders.fill(frontend, "privateIPAddressVersion", "privateIPAddress");
                    }
                }
            }
        }
        _ => {}
    }
}

/// The child `id` in its parent's document.
pub(super) fn child<'a>(parent: &'a Value, id: &ResourceId) -> Option<&'a Value> {
    children(parent, collection_of(id)).iter().find(|child| is_named(child, id))
}

fn children<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    resource["properties"][collection].as_array().map_or(&[], Vec::as_slice)
}

fn pools_mut(load_balancer: &mut Value) -> &mut [Value] {
    let pools = load_balancer.get_mut("properties").and_then(|properties| properties.get_mut(POOLS));
    pools.and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

fn collection_of(id: &ResourceId) -> &str {
    id.as_str().rsplit('/').nth(1).unwrap_or_default()
}

fn is_named(child: &Value, id: &ResourceId) -> bool {
    let name = child["name"].as_str().or_else(|| child["id"].as_str()?.rsplit('/').next());
    name.is_some_and(|name| id.name() == name)
}

/// Replaces or adds a child. With a null `body`, removes it.
fn with_child(mut parent: Value, id: &ResourceId, mut body: Value) -> Value {
    let collection = collection_of(id);
    let mut all: Vec<_> = children(&parent, collection).iter().filter(|child| !is_named(child, id)).cloned().collect();
    if body.is_object() {
        body["name"] = json!(id.name());
        all.push(body);
    }
    json_patch::merge(&mut parent, &json!({"properties": {collection: all}}));
    parent
}

fn without_nic_members(mut load_balancer: Value) -> Value {
    for pool in pools_mut(&mut load_balancer) {
        for list in NIC_MEMBERS {
            json_patch::merge(pool, &json!({"properties": {list: []}}));
        }
    }
    load_balancer
}

/// A load balancer's PUT can leave out the NIC members of its pools, and they stay.
fn with_nic_members_of(before: Option<&Value>, mut after: Value) -> Value {
    let old_pools = before.map_or(&[][..], |before| children(before, POOLS));
    for pool in pools_mut(&mut after) {
        let Some(old) = old_pools.iter().find(|old| old["name"] == pool["name"]) else { continue };
        if children(old, NIC_MEMBERS[0]).is_empty() {
            continue;
        }
        for list in NIC_MEMBERS {
            if children(pool, list).is_empty() {
                json_patch::merge(pool, &json!({"properties": {list: old["properties"][list]}}));
            }
        }
    }
    after
}
