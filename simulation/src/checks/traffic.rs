//! Azure's network as a packet would meet it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use azure_ccm_arm_sim::json::{address, either, items, linked_name, parts, text};
use azure_ccm_arm_sim::{Sim, network_id};
use ipnet::IpNet;
use serde_json::Value;

use super::require;
use crate::{
    actors::{ALLOWED_SOURCE, OWNERS_ADDRESS, SHARED_PRIVATE_ADDRESS, Wish},
    kubernetes::uid,
};

pub(crate) struct Network {
    pub(super) balancers: Vec<Value>,
    pub(super) addresses: Vec<Value>,
    pub(super) security_group: Value,
    pub(super) route_table: Value,
}

/// What the names of a Service's parts begin with.
pub(super) fn stem(service: &Value) -> String {
    format!("a{}", &uid(service).replace('-', "")[..31])
}

pub(super) fn published(service: &Value) -> Vec<IpAddr> {
    items(&service["status"]["loadBalancer"]["ingress"]).iter().filter_map(|ingress| address(&ingress["ip"])).collect()
}

/// Whether an address is the one that was asked for, on the subnet and the load balancer that were asked for.
fn is_in_place(wish: &Wish, at: IpAddr, rule: &Value, balancer: &Value) -> bool {
    let is_the_rules =
        |frontend: &&Value| frontend["name"] == linked_name(&rule["properties"]["frontendIPConfiguration"]);
    let Some(frontend) = parts(balancer, "frontendIPConfigurations").iter().find(is_the_rules) else { return false };
    let linked = |field: &str| linked_name(&frontend["properties"][field]);
    let is_the_address = if wish.is_internal {
        linked("subnet") == if wish.is_on_ingress_subnet { "ingress" } else { "nodes" }
            && (!wish.is_shared || SHARED_PRIVATE_ADDRESS.parse() == Ok(at))
    } else {
        (linked("publicIPAddress") == OWNERS_ADDRESS) == wish.is_shared
    };
    is_the_address && (!wish.is_blue || text(&balancer["name"]).starts_with("blue"))
}

impl Network {
    pub(super) fn read(azure: &Sim) -> Self {
        Self {
            balancers: azure.all("loadBalancers"),
            addresses: azure.all("publicIPAddresses"),
            security_group: azure.get(&network_id("networkSecurityGroups", "nsg")),
            route_table: azure.get(&network_id("routeTables", "routes")),
        }
    }

    pub(super) fn frontend_address(&self, frontend: &Value) -> Option<IpAddr> {
        let name = linked_name(&frontend["properties"]["publicIPAddress"]);
        let public = self.addresses.iter().find(|public| public["name"] == name);
        address(public.map_or(&frontend["properties"]["privateIPAddress"], |public| &public["properties"]["ipAddress"]))
    }

    /// The rule that takes a port of an address, and its load balancer.
    pub(super) fn rule(&self, at: IpAddr, port: u16) -> Option<(&Value, &Value)> {
        self.balancers.iter().find_map(|balancer| {
            let frontend = parts(balancer, "frontendIPConfigurations")
                .iter()
                .find(|frontend| self.frontend_address(frontend) == Some(at))?;
            let takes_it = |rule: &&Value| {
                rule["properties"]["frontendPort"] == port
                    && frontend["name"] == linked_name(&rule["properties"]["frontendIPConfiguration"])
            };
            Some((parts(balancer, "loadBalancingRules").iter().find(takes_it)?, balancer))
        })
    }

    /// `None` if only the default rules apply.
    pub(super) fn admits(&self, source: IpAddr, destination: IpAddr, port: u16) -> Option<bool> {
        let covers = |prefix: &str, address: IpAddr| {
            prefix == "*"
                || prefix.parse() == Ok(address)
                || prefix.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
        };
        let applies = |rule: &&Value| {
            either(rule, "sourceAddressPrefix", "sourceAddressPrefixes")
                .any(|prefix| prefix == "Internet" || covers(prefix, source))
                && either(rule, "destinationAddressPrefix", "destinationAddressPrefixes")
                    .any(|prefix| covers(prefix, destination))
                && either(rule, "destinationPortRange", "destinationPortRanges")
                    .any(|range| range == "*" || range.parse() == Ok(port))
        };
        let first = parts(&self.security_group, "securityRules")
            .iter()
            .filter(applies)
            .min_by_key(|rule| rule["properties"]["priority"].as_u64());
        first.map(|rule| rule["properties"]["access"] == "Allow")
    }

    /// Whether a Service's published addresses take its ports, from those who may call and nobody else. What lies behind
    /// the rules is left out.
    pub(super) fn serves(&self, service: &Value, wish: &Wish) -> Result<(), String> {
        let addresses = published(service);
        require!(addresses.len() == 1 + usize::from(wish.is_dual_stack), "it has the addresses {addresses:?}")?;
        for (at, (port, node_port)) in addresses.iter().flat_map(|at| wish.ports.iter().map(move |ports| (*at, *ports)))
        {
            let (rule, balancer) = self.rule(at, port).ok_or_else(|| format!("no rule takes {at} port {port}"))?;
            let properties = &rule["properties"];
            let probe =
                parts(balancer, "probes").iter().find(|probe| probe["name"] == linked_name(&properties["probe"]));
            let is_right = text(&rule["name"]).starts_with(&stem(service))
                && text(&balancer["name"]).ends_with("-internal") == wish.is_internal
                && properties["protocol"] == if wish.is_udp { "Udp" } else { "Tcp" }
                && properties["backendPort"] == if properties["enableFloatingIP"] == true { port } else { node_port }
                && probe.and_then(|probe| probe["properties"]["port"].as_u64())
                    == wish.health_port.or((!wish.is_udp).then_some(node_port)).map(u64::from);
            require!(is_right, "the rule {properties} with the probe {probe:?} is not as wished: {wish:?}")?;
            require!(is_in_place(wish, at, rule, balancer), "{at} of {} is not where it is wished", balancer["name"])?;
            if !wish.is_to_nodes {
                self.guards(wish, at, port)?;
            }
        }
        Ok(())
    }

    pub(super) fn guards(&self, wish: &Wish, at: IpAddr, port: u16) -> Result<(), String> {
        let stranger = if at.is_ipv4() {
            Ipv4Addr::new(198, 51, 100, 9).into()
        } else {
            Ipv6Addr::new(0x2001, 0xdb9, 0, 0, 0, 0, 0, 9).into()
        };
        let is_open = self.admits(stranger, at, port) == Some(true);
        require!(
            is_open == (!wish.is_restricted && !wish.is_internal),
            "{at} port {port} is open to anyone: {is_open}"
        )?;
        let is_shut_out =
            wish.is_restricted && at.is_ipv4() && self.admits(ALLOWED_SOURCE.into(), at, port) != Some(true);
        require!(!is_shut_out, "{at} port {port} is closed to its allowed range")
    }

    /// The next hop of a pod range.
    pub(super) fn next_hop(&self, range: &Value) -> Option<IpAddr> {
        let route =
            parts(&self.route_table, "routes").iter().find(|route| route["properties"]["addressPrefix"] == *range)?;
        address(&route["properties"]["nextHopIpAddress"])
    }

    /// Whether every pod range of a Node leads to one of these addresses.
    pub(super) fn routes(&self, node: &Value, addresses: &[IpAddr]) -> bool {
        let ranges = items(&node["spec"]["podCIDRs"]);
        !ranges.is_empty()
            && ranges.iter().all(|range| self.next_hop(range).is_some_and(|hop| addresses.contains(&hop)))
    }
}
