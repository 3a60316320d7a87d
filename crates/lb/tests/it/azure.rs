//! Reads the simulator's state as a client on the network would meet it.

use std::net::IpAddr;

pub use azure_ccm_arm_sim::json::{children, text};
use azure_ccm_arm_sim::{
    LOCATION, Sim,
    json::{self, either, linked_name},
    network_id,
};
use azure_ccm_lb::Service;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::world::name_prefix;

/// Where Azure's health probes come from.
pub const PROBE_SOURCE: &str = "168.63.129.16";

pub fn load_balancer_id(name: &str) -> String {
    network_id("loadBalancers", name)
}

pub fn nsg_id() -> String {
    network_id("networkSecurityGroups", "nsg")
}

pub fn address_id(service: &str) -> String {
    network_id("publicIPAddresses", &format!("kubernetes-{}", name_prefix(service)))
}

pub fn members(sim: &Sim, balancer: &str, pool: &str) -> Vec<IpAddr> {
    sim.pool_members(&format!("{}/backendAddressPools/{pool}", load_balancer_id(balancer)))
}

pub fn push(sim: &Sim, id: &str, collection: &str, part: Value) {
    sim.edit(id, |resource| json::push(&mut resource["properties"][collection], part));
}

/// A pool of the user's own, for whose sake the public load balancer has to stay.
pub fn add_owners_pool(sim: &Sim) {
    push(sim, &load_balancer_id("kubernetes"), "backendAddressPools", json!({"name": "owners", "properties": {}}));
}

/// A public IP of the user's own.
pub fn owners_address(sim: &Sim, id: &str, address: &str) {
    let properties =
        json!({"ipAddress": address, "publicIPAddressVersion": "IPv4", "publicIPAllocationMethod": "Static"});
    sim.put(id, json!({"location": LOCATION, "sku": {"name": "Standard"}, "tags": {"service": "billing"}, "properties": properties}));
}

pub fn model_names_a_pool(sim: &Sim, set: &str) -> bool {
    sim.get(set).to_string().contains("backendAddressPools/")
}

/// An NSG rule's sources, destinations and ports.
pub fn sides(rule: &Value) -> [Vec<String>; 3] {
    [("sourceAddressPrefix", "es"), ("destinationAddressPrefix", "es"), ("destinationPortRange", "s")]
        .map(|(one, plural)| either(rule, one, &format!("{one}{plural}")).map(Into::into).collect())
}

/// The NSG's verdict on a connection. By default it admits the virtual network alone.
pub fn admits(sim: &Sim, source: &str, destination: IpAddr, port: u16) -> bool {
    let tag = match source {
        PROBE_SOURCE => "AzureLoadBalancer",
        _ if source.starts_with("10.") || source.starts_with("fd00:") => "VirtualNetwork",
        _ => "Internet",
    };
    let covers = |prefix: &String, address: IpAddr| {
        prefix == "*"
            || *prefix == address.to_string()
            || prefix.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
    };
    let mut rules = children(&sim.get(&nsg_id()), "securityRules").to_vec();
    rules.sort_by_key(|rule| rule["properties"]["priority"].as_u64());
    let applies = |rule: &&Value| {
        let [sources, destinations, ports] = sides(rule);
        sources.iter().any(|prefix| covers(prefix, source.parse().unwrap()) || prefix == tag)
            && destinations.iter().any(|prefix| covers(prefix, destination))
            && ports.iter().any(|range| range == "*" || *range == port.to_string())
    };
    rules.iter().find(applies).map_or(tag != "Internet", |rule| rule["properties"]["access"] == "Allow")
}

fn frontend_address(sim: &Sim, frontend: &Value) -> Option<IpAddr> {
    let public = frontend["properties"]["publicIPAddress"]["id"]
        .as_str()
        .map(|id| sim.get(id)["properties"]["ipAddress"].clone());
    text(&public.unwrap_or_else(|| frontend["properties"]["privateIPAddress"].clone())).parse().ok()
}

/// Whether each port of a Service has a rule on each address, with a member behind it and, if it is open, the NSG's consent.
pub fn reaches(sim: &Sim, service: &Service, addresses: &[IpAddr]) -> bool {
    let has = |word: &str| service.annotations.keys().any(|key| key.contains(word));
    let is_open = service.source_ranges.is_empty()
        && !["allowed", "ranges", "internal", "floating", "nsg-rule"].into_iter().any(has);
    let balancers = sim.all("loadBalancers");
    let carries = |address: IpAddr, port: u16| {
        balancers.iter().any(|balancer| {
            children(balancer, "loadBalancingRules")
                .iter()
                .filter(|rule| text(&rule["name"]).starts_with(service.name_prefix().as_str()))
                .any(|rule| {
                    let rule = &rule["properties"];
                    let frontend = children(balancer, "frontendIPConfigurations")
                        .iter()
                        .find(|frontend| text(&frontend["name"]) == linked_name(&rule["frontendIPConfiguration"]));
                    let pool = &rule["backendAddressPool"];
                    (rule["frontendPort"] == port || rule["frontendPort"] == 0)
                        && frontend_address(sim, frontend.unwrap()) == Some(address)
                        && (linked_name(pool).starts_with("default-")
                            || !sim.pool_members(text(&pool["id"])).is_empty())
                })
        })
    };
    let own = &addresses[..addresses.len().min(service.families.len().max(1))];
    let ports = || service.ports.iter().map(|port| port.port).filter(|port| !has(&format!("port_{port}_no_lb_rule")));
    !own.is_empty()
        && own.iter().all(|address| {
            ports().all(|port| carries(*address, port) && (!is_open || admits(sim, "198.51.100.9", *address, port)))
        })
}
