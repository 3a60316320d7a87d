//! Everything that Services have in Azure, a sorted line for each part.

use std::net::IpAddr;

use azure_ccm_arm_sim::{Sim, json::linked_name};
use serde_json::Value;

use crate::{
    azure::{children, members, model_names_a_pool, nsg_id, sides, text},
    services::name_prefix,
    world::Machine,
};

/// Services and machines stand for their stems and addresses, so that runs can be compared.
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
        let addresses: Vec<_> =
            children(&link, "ipConfigurations").iter().map(|address| text(&address["name"])).collect();
        lines.push(format!(
            "link {} {addresses:?}{}",
            text(&link["name"]),
            fields(&link, &["fqdns", "enableProxyProtocol"])
        ));
    }
    let balancers = sim.all("loadBalancers");
    for frontend in balancers.iter().flat_map(|balancer| children(balancer, "frontendIPConfigurations")) {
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
                children(balancer, collection)
                    .iter()
                    .map(|part| format!("balancer {name} {word} {}{}", text(&part["name"]), fields(part, keys))),
            );
        }
        for pool in children(balancer, "backendAddressPools").iter().map(|pool| text(&pool["name"])) {
            lines.push(format!(
                "balancer {name} pool {pool} [{}]",
                named(members(sim, name, pool).iter().map(ToString::to_string).collect())
            ));
        }
    }
    for rule in children(&sim.get(&nsg_id()), "securityRules") {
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
    let stems: Vec<_> = services.map(|name| (name_prefix(name), format!("<{name}>"))).collect();
    let mut lines: Vec<_> = lines
        .into_iter()
        .map(|line| stems.iter().fold(line, |line, (name_prefix, name)| line.replace(name_prefix, name)))
        .collect();
    lines.sort();
    lines.join("\n")
}
