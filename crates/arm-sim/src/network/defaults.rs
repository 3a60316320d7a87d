//! What Azure adds to, respells in and drops from a network document that it stores.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{BACKEND_ADDRESSES, POOLS, frontend::FRONTENDS, nsg, reference};
use crate::{
    json::{children, children_mut, items, lower_id, remove_field, set_default, text},
    path::{is_network, shape},
    store::CHILD_COLLECTIONS,
};

const RULE_COLLECTIONS: [&str; 4] = ["loadBalancingRules", "inboundNatRules", "inboundNatPools", "outboundRules"];

/// The fields whose values Azure takes in any letter case, with the spellings that it answers with.
const ENUMS: [(&str, &[&str]); 10] = [
    ("access", &["Allow", "Deny"]),
    ("adminState", &["None", "Up", "Down"]),
    ("direction", &["Inbound", "Outbound"]),
    ("loadDistribution", &["Default", "SourceIP", "SourceIPProtocol"]),
    ("nextHopType", &["VirtualAppliance", "VirtualNetworkGateway", "VnetLocal", "Internet", "None"]),
    ("privateIPAddressVersion", &["IPv4", "IPv6"]),
    ("privateIPAllocationMethod", &["Static", "Dynamic"]),
    ("protocol", &["Tcp", "Udp", "All", "Http", "Https", "Icmp", "Esp", "Ah"]),
    ("publicIPAddressVersion", &["IPv4", "IPv6"]),
    ("publicIPAllocationMethod", &["Static", "Dynamic"]),
];

/// The fields that refer to one other resource. Azure keeps only the id of what is sent in them.
const REFERENCES: [&str; 7] = [
    "backendAddressPool",
    "frontendIPConfiguration",
    "probe",
    "publicIPAddress",
    "publicIPPrefix",
    "subnet",
    "virtualNetwork",
];

/// Completes the document of the resource `id`. A resource of another provider is left as it is.
pub(crate) fn fill_defaults(id: &str, document: &mut Value) {
    if !is_network(id) {
        return;
    }
    normalize(document);
    if let Some(location) = document["location"].as_str() {
        document["location"] = location.replace(' ', "").to_lowercase().into();
    }
    if document["sku"].is_object() {
        set_default(&mut document["sku"], "tier", "Regional");
    }
    match shape(id).as_str() {
        "loadbalancers/*" => fill_load_balancer(id, document),
        "publicipaddresses/*" => fill_public_ip(document),
        "networksecuritygroups/*" => fill_nsg(document),
        "networkinterfaces/*" => fill_ip_configurations(document),
        "privatelinkservices/*" => {
            fill(document, json!({"enableProxyProtocol": false, "fqdns": [], "privateEndpointConnections": []}));
            fill_ip_configurations(document);
        }
        "routetables/*" => fill(document, json!({"routes": [], "disableBgpRoutePropagation": false})),
        "virtualnetworks/*/subnets/*" => {
            fill(document, json!({"privateLinkServiceNetworkPolicies": "Enabled", "delegations": []}));
        }
        _ => {}
    }
}

/// Applies [`Knobs::dropped_fields`](crate::Knobs::dropped_fields).
pub(super) fn drop_fields(dropped: &[String], id: &str, document: &mut Value) {
    for (collection, field) in dropped.iter().filter_map(|entry| entry.split_once('.')) {
        if id.rsplit('/').nth(1).is_some_and(|own| own.eq_ignore_ascii_case(collection)) {
            remove_field(&mut document["properties"], field);
        }
        for child in children_mut(document, collection) {
            remove_field(&mut child["properties"], field);
        }
    }
}

pub(super) fn fill_frontend_versions(load_balancer: &mut Value) {
    for frontend in children_mut(load_balancer, FRONTENDS) {
        fill(frontend, json!({"privateIPAddressVersion": "IPv4"}));
    }
}

/// Sets each property in `defaults` that the resource lacks.
fn fill(resource: &mut Value, defaults: Value) {
    let Value::Object(defaults) = defaults else { return };
    for (field, value) in defaults {
        set_default(&mut resource["properties"], &field, value);
    }
}

/// Respells enums, widens zones, drops nulls and cuts references down, in a resource and its children.
fn normalize(resource: &mut Value) {
    widen_zones(resource);
    let Some(properties) = resource.get_mut("properties").and_then(Value::as_object_mut) else { return };
    properties.retain(|_, value| !value.is_null());
    for (field, value) in properties {
        if let Some((_, spellings)) = ENUMS.iter().find(|(name, _)| name == field) {
            if let Some(spelling) = spellings.iter().find(|spelling| spelling.eq_ignore_ascii_case(text(value))) {
                *value = (*spelling).into();
            }
        } else if REFERENCES.contains(&field.as_str()) && value["id"].is_string() {
            *value = reference(value["id"].take());
        } else if CHILD_COLLECTIONS.contains(&field.as_str()) || field == BACKEND_ADDRESSES {
            value.as_array_mut().into_iter().flatten().for_each(normalize);
        }
    }
}

/// An address in more than one zone is zone-redundant, and Azure then names all zones of the region.
fn widen_zones(resource: &mut Value) {
    let Some(zones) = resource.get_mut("zones").and_then(Value::as_array_mut) else { return };
    if zones.len() < 2 {
        return;
    }
    for zone in ["1", "2", "3"].map(Value::from) {
        if !zones.contains(&zone) {
            zones.push(zone);
        }
    }
}

fn fill_public_ip(public_ip: &mut Value) {
    let is_standard = text(&public_ip["sku"]["name"]).starts_with("Standard");
    let defaults = json!({
        "publicIPAddressVersion": "IPv4",
        "publicIPAllocationMethod": if is_standard { "Static" } else { "Dynamic" },
        "idleTimeoutInMinutes": 4,
        "ipTags": [],
        "ddosSettings": {"protectionMode": "VirtualNetworkInherited"},
    });
    fill(public_ip, defaults);
}

fn fill_nsg(group: &mut Value) {
    fill(group, json!({"securityRules": []}));
    group["properties"]["defaultSecurityRules"] = nsg::default_rules();
    for collection in ["securityRules", "defaultSecurityRules"] {
        for rule in children_mut(group, collection) {
            fill(rule, json!({"sourceAddressPrefixes": [], "destinationAddressPrefixes": []}));
            fill(rule, json!({"sourcePortRanges": [], "destinationPortRanges": []}));
        }
    }
}

fn fill_ip_configurations(resource: &mut Value) {
    let configurations = children_mut(resource, "ipConfigurations");
    let is_only_one = configurations.len() == 1;
    for configuration in configurations {
        fill(configuration, json!({"privateIPAddressVersion": "IPv4", "privateIPAllocationMethod": "Dynamic"}));
        fill(configuration, json!({"primary": is_only_one}));
    }
}

fn fill_load_balancer(id: &str, load_balancer: &mut Value) {
    for collection in RULE_COLLECTIONS.into_iter().chain([FRONTENDS, POOLS, "probes"]) {
        set_default(&mut load_balancer["properties"], collection, json!([]));
    }
    for frontend in children_mut(load_balancer, FRONTENDS) {
        fill(frontend, json!({"privateIPAllocationMethod": "Dynamic"}));
        if !frontend["properties"]["subnet"].is_object() {
            remove_field(&mut frontend["properties"], "privateIPAddress");
        }
        if frontend["properties"]["publicIPAddress"].is_object() {
            remove_field(&mut frontend["properties"], "privateIPAddressVersion");
        } else {
            fill(frontend, json!({"privateIPAddressVersion": "IPv4"}));
        }
    }
    for pool in children_mut(load_balancer, POOLS) {
        fill(pool, json!({BACKEND_ADDRESSES: []}));
        for member in children_mut(pool, BACKEND_ADDRESSES) {
            if member["properties"]["adminState"] == "None" {
                remove_field(&mut member["properties"], "adminState");
            }
        }
    }
    for probe in children_mut(load_balancer, "probes") {
        fill(probe, json!({"intervalInSeconds": 15, "numberOfProbes": 2, "probeThreshold": 1}));
    }
    for collection in RULE_COLLECTIONS {
        for rule in children_mut(load_balancer, collection) {
            fill_rule(collection, rule);
        }
    }
    fill_back_references(id, load_balancer);
}

fn fill_rule(collection: &str, rule: &mut Value) {
    fill(rule, json!({"enableTcpReset": false, "idleTimeoutInMinutes": 4}));
    if collection == "outboundRules" {
        return fill(rule, json!({"allocatedOutboundPorts": 1024}));
    }
    fill(rule, json!({"protocol": "Tcp", "enableFloatingIP": false}));
    if collection == "inboundNatRules" {
        fill(rule, json!({"frontendPort": 0}));
    }
    if collection == "loadBalancingRules" {
        fill(rule, json!({"disableOutboundSnat": false, "loadDistribution": "Default"}));
        // A rule may name its pool in the singular or in the plural, and comes back with both.
        let properties = &mut rule["properties"];
        match (items(&properties[POOLS]), &properties["backendAddressPool"]) {
            ([only], Value::Null) => properties["backendAddressPool"] = only.clone(),
            ([], pool @ Value::Object(_)) => properties[POOLS] = json!([pool]),
            _ => {}
        }
    }
}

/// The references of a load balancer's rule to the frontends, pools and probe that the rule uses.
pub(super) fn references_of(rule: &Value) -> impl Iterator<Item = &Value> {
    let properties = &rule["properties"];
    let single = ["frontendIPConfiguration", "backendAddressPool", "probe"].map(|field| &properties[field]);
    let all = single.into_iter().chain(items(&properties[FRONTENDS])).chain(items(&properties[POOLS]));
    all.filter(|reference| reference.is_object())
}

/// Has each frontend, pool and probe list the rules that use it. These lists are read-only.
fn fill_back_references(id: &str, load_balancer: &mut Value) {
    for rule_collection in RULE_COLLECTIONS {
        let mut users: HashMap<String, Vec<Value>> = HashMap::new();
        for rule in children(load_balancer, rule_collection) {
            let user = reference(format!("{id}/{rule_collection}/{}", text(&rule["name"])));
            for target in references_of(rule) {
                let users = users.entry(lower_id(target)).or_default();
                if users.last() != Some(&user) {
                    users.push(user.clone());
                }
            }
        }
        for collection in [FRONTENDS, POOLS, "probes"] {
            for target in children_mut(load_balancer, collection) {
                remove_field(&mut target["properties"], rule_collection);
                let target_id = format!("{id}/{collection}/{}", text(&target["name"])).to_lowercase();
                if let Some(users) = users.remove(&target_id) {
                    target["properties"][rule_collection] = users.into();
                }
            }
        }
    }
}
