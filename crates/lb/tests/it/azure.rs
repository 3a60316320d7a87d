//! Reads the simulator's state as a client on the network would meet it.

use std::net::IpAddr;

pub use azure_ccm_arm_sim::json::{parts, text};
use azure_ccm_arm_sim::{
    LOCATION, Sim,
    json::{self, either, linked_name},
    network_id,
};
use azure_ccm_lb::Service;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::world::{Machine, stem};

pub fn balancer_id(name: &str) -> String {
    network_id("loadBalancers", name)
}

pub fn nsg_id() -> String {
    network_id("networkSecurityGroups", "nsg")
}

pub fn address_id(service: &str) -> String {
    network_id("publicIPAddresses", &format!("kubernetes-{}", stem(service)))
}

pub fn members(sim: &Sim, balancer: &str, pool: &str) -> Vec<IpAddr> {
    sim.pool_members(&format!("{}/backendAddressPools/{pool}", balancer_id(balancer)))
}

pub fn push(sim: &Sim, id: &str, collection: &str, part: Value) {
    sim.edit(id, |resource| json::push(&mut resource["properties"][collection], part));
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

fn sides(rule: &Value) -> [Vec<String>; 3] {
    [("sourceAddressPrefix", "es"), ("destinationAddressPrefix", "es"), ("destinationPortRange", "s")]
        .map(|(one, plural)| either(rule, one, &format!("{one}{plural}")).map(Into::into).collect())
}

/// The NSG's verdict on a connection. By default it admits the virtual network alone.
pub fn admits(sim: &Sim, source: &str, destination: IpAddr, port: u16) -> bool {
    let is_inside = source.starts_with("10.");
    let covers = |prefix: &String, address: IpAddr| {
        prefix == "*"
            || *prefix == address.to_string()
            || prefix.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
    };
    let mut rules = parts(&sim.get(&nsg_id()), "securityRules").to_vec();
    rules.sort_by_key(|rule| rule["properties"]["priority"].as_u64());
    let applies = |rule: &&Value| {
        let [sources, destinations, ports] = sides(rule);
        sources.iter().any(|prefix| {
            covers(prefix, source.parse().unwrap()) || prefix == if is_inside { "VirtualNetwork" } else { "Internet" }
        }) && destinations.iter().any(|prefix| covers(prefix, destination))
            && ports.iter().any(|range| range == "*" || *range == port.to_string())
    };
    rules.iter().find(applies).map_or(is_inside, |rule| rule["properties"]["access"] == "Allow")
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
            parts(balancer, "loadBalancingRules")
                .iter()
                .filter(|rule| text(&rule["name"]).starts_with(&stem(&service.name)))
                .any(|rule| {
                    let rule = &rule["properties"];
                    let frontend = parts(balancer, "frontendIPConfigurations")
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

/// Everything that Services have in Azure, a sorted line for each part. Services and machines stand for their stems and
/// addresses, so that runs can be compared.
pub fn describe<'a>(sim: &Sim, machines: &[Machine], services: impl Iterator<Item = &'a String>) -> String {
    let mut names: Vec<(IpAddr, String)> = machines
        .iter()
        .flat_map(|machine| machine.vm.addresses.iter().map(|address| (*address, machine.vm.node_name.clone())))
        .collect();
    let mut lines = Vec::new();
    let fields = |part: &Value, keys: &[&str]| {
        let show = |value: &Value| {
            if value.is_object() { linked_name(value).to_owned() } else { value.to_string().replace('"', "") }
        };
        let set = keys
            .iter()
            .map(|key| (key, &part["properties"][key]))
            .filter(|(_, value)| !value.is_null() && **value != false);
        set.map(|(key, value)| if *value == true { format!(" {key}") } else { format!(" {key}={}", show(value)) })
            .collect::<String>()
    };
    for address in sim.all("publicIPAddresses") {
        names.extend(
            text(&address["properties"]["ipAddress"]).parse().ok().map(|ip| (ip, text(&address["name"]).to_owned())),
        );
        let label = address["properties"]["dnsSettings"]["domainNameLabel"]
            .as_str()
            .map(|label| format!(" label={label}"))
            .unwrap_or_default();
        let tag = |(key, value): (&String, &Value)| {
            let mut items: Vec<_> = text(value).split(',').collect();
            items.sort_unstable();
            format!(" {key}={}", items.join(","))
        };
        let tags: String = address["tags"].as_object().into_iter().flatten().map(tag).collect();
        lines.push(format!(
            "address {}{}{label}{tags}",
            text(&address["name"]),
            fields(&address, &["publicIPAddressVersion", "publicIPPrefix"])
        ));
    }
    for link in sim.all("privateLinkServices") {
        let addresses: Vec<_> = parts(&link, "ipConfigurations").iter().map(|address| text(&address["name"])).collect();
        lines.push(format!(
            "link {} {addresses:?}{}",
            text(&link["name"]),
            fields(&link, &["fqdns", "enableProxyProtocol"])
        ));
    }
    let balancers = sim.all("loadBalancers");
    for frontend in balancers.iter().flat_map(|balancer| parts(balancer, "frontendIPConfigurations")) {
        names.extend(
            text(&frontend["properties"]["privateIPAddress"])
                .parse()
                .ok()
                .map(|ip| (ip, text(&frontend["name"]).to_owned())),
        );
    }
    let named = |addresses: Vec<String>| {
        let name = |address: String| {
            names
                .iter()
                .find(|(known, _)| known.to_string() == address)
                .map_or(address.clone(), |(_, name)| name.clone())
        };
        let mut all: Vec<_> = addresses.into_iter().map(name).collect();
        all.sort();
        all.join(",")
    };
    for balancer in &balancers {
        let kinds = [
            ("frontend", "frontendIPConfigurations", &["publicIPAddress", "subnet"][..]),
            ("probe", "probes", &["protocol", "port", "requestPath", "intervalInSeconds", "probeThreshold"]),
            (
                "rule",
                "loadBalancingRules",
                &[
                    "protocol",
                    "frontendIPConfiguration",
                    "backendPort",
                    "backendAddressPool",
                    "probe",
                    "enableFloatingIP",
                    "enableTcpReset",
                    "idleTimeoutInMinutes",
                    "loadDistribution",
                ],
            ),
        ];
        let name = text(&balancer["name"]);
        lines.push(format!("balancer {name}"));
        for (word, collection, keys) in kinds {
            lines.extend(
                parts(balancer, collection)
                    .iter()
                    .map(|part| format!("balancer {name} {word} {}{}", text(&part["name"]), fields(part, keys))),
            );
        }
        for pool in parts(balancer, "backendAddressPools").iter().map(|pool| text(&pool["name"])) {
            lines.push(format!(
                "balancer {name} pool {pool} [{}]",
                named(members(sim, name, pool).iter().map(ToString::to_string).collect())
            ));
        }
    }
    for rule in parts(&sim.get(&nsg_id()), "securityRules") {
        let [sources, destinations, ports] = sides(rule);
        let name = text(&rule["name"]).trim_start_matches("k8s-azure-lb_");
        lines.push(format!(
            "nsg {name} {} {} -> {}:{}",
            text(&rule["properties"]["protocol"]),
            sources.join(","),
            named(destinations),
            ports.join(",")
        ));
    }
    lines.extend(
        sim.all("virtualMachineScaleSets")
            .iter()
            .filter(|set| model_names_a_pool(sim, text(&set["id"])))
            .map(|set| format!("model {} is in a pool", text(&set["name"]))),
    );
    let stems: Vec<_> = services.map(|name| (stem(name), format!("<{name}>"))).collect();
    let mut lines: Vec<_> =
        lines.into_iter().map(|line| stems.iter().fold(line, |line, (stem, name)| line.replace(stem, name))).collect();
    lines.sort();
    lines.join("\n")
}
