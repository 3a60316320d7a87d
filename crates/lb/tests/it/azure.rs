//! Reads the simulator's state as a client on the network would meet it.

use std::net::IpAddr;

pub use azure_ccm_arm_sim::json::{children, text};
use azure_ccm_arm_sim::{
    LOCATION, Sim,
    json::{self, either, linked_name},
    network_id,
};
use azure_ccm_lb::{Port, Service};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::services::name_prefix;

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

/// A client that a Service is to admit at an address. `None` if that is not for us to bring about, or takes a service tag.
fn wanted_client(service: &Service, address: IpAddr, is_internal: bool) -> Option<String> {
    let annotation = |key: &str| service.annotations.get(&format!("service.beta.kubernetes.io/{key}"));
    if annotation("azure-disable-load-balancer-nsg-rule").is_some() {
        return None;
    }
    let annotated = ["azure-allowed-ip-ranges", "load-balancer-source-ranges"].into_iter().filter_map(annotation);
    let ranges: Vec<_> = annotated.chain(&service.source_ranges).flat_map(|list| list.split(',')).collect();
    if ranges.is_empty() && annotation("azure-allowed-service-tags").is_none() {
        return Some(if is_internal { "10.0.9.9" } else { "198.51.100.9" }.into());
    }
    let valid =
        ranges.iter().filter_map(|range| range.trim().parse::<IpNet>().ok()).filter(|range| *range == range.trunc());
    valid
        .map(|range| range.broadcast())
        .find(|client| client.is_ipv4() == address.is_ipv4())
        .map(|client| client.to_string())
}

/// Whether each port of a Service has a rule on each address, with a member behind it and the NSG's consent for a client that the
/// Service admits. The own pool of a Local Service without endpoints is rightly empty.
pub fn reaches(sim: &Sim, service: &Service, addresses: &[IpAddr], has_endpoints: bool) -> bool {
    let balancers = sim.all("loadBalancers");
    let carries = |balancer: &Value, rule: &Value, address: IpAddr, port: &Port| {
        let mut frontends = children(balancer, "frontendIPConfigurations").iter();
        let frontend =
            frontends.find(|frontend| frontend["name"] == linked_name(&rule["frontendIPConfiguration"])).unwrap();
        let has_port = rule["frontendPort"] == port.port || rule["frontendPort"] == 0;
        if !has_port || frontend_address(sim, frontend) != Some(address) {
            return false;
        }
        let pool = &rule["backendAddressPool"];
        let members = sim.pool_members(text(&pool["id"]));
        if members.is_empty() {
            return linked_name(pool).starts_with("default-") && !has_endpoints;
        }
        let is_internal = frontend["properties"]["publicIPAddress"].is_null();
        let Some(client) = wanted_client(service, address, is_internal) else { return true };
        if rule["enableFloatingIP"] == true || rule["frontendPort"] == 0 {
            return admits(sim, &client, address, port.port);
        }
        let backend_port = serde_json::from_value(rule["backendPort"].clone()).unwrap();
        members.into_iter().any(|member| admits(sim, &client, member, backend_port))
    };
    let is_carried = |address: IpAddr, port: &Port| {
        balancers.iter().any(|balancer| {
            let rules = children(balancer, "loadBalancingRules").iter();
            let mut own = rules.filter(|rule| text(&rule["name"]).starts_with(service.name_prefix().as_str()));
            own.any(|rule| carries(balancer, &rule["properties"], address, port))
        })
    };
    let has_rule =
        |port: &&Port| !service.annotations.keys().any(|key| key.ends_with(&format!("port_{}_no_lb_rule", port.port)));
    let own = &addresses[..addresses.len().min(service.families.len().max(1))];
    !own.is_empty()
        && own.iter().all(|address| service.ports.iter().filter(has_rule).all(|port| is_carried(*address, port)))
}
