//! What the load-balancing rules in Azure forward, as the NSG sees it: to which destinations, and on which ports.

use std::{collections::BTreeMap, net::IpAddr};

use azure_ccm_arm::network::{Family, Rule, SecurityRuleProtocol, TransportProtocol};

use crate::{actual::pools_of, history::ServiceRecord, inputs::Inputs, names, spec::NsgPorts};

/// What the NSG sees as the destination of a load-balancing rule's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Frontend(IpAddr),
    Nodes(Family),
}

/// The ports that a Service's rules in Azure forward to one target.
#[derive(Debug, Default)]
pub(super) struct LivePorts {
    pub(super) ports: NsgPorts,
    pub(super) is_internal: bool,
}

pub(super) fn live_ports(inputs: &Inputs<'_>, record: &ServiceRecord) -> BTreeMap<Target, LivePorts> {
    let parsed = &record.parsed;
    let mut live = BTreeMap::<Target, LivePorts>::new();
    for index in inputs.azure.load_balancers() {
        for rule in index.rules_of(&parsed.name_prefix) {
            let Some(frontend) = index.frontend_of(rule) else { continue };
            let address = inputs.azure.frontend_address(frontend);
            for target in targets(inputs, record, rule, address, index.lb.internal) {
                let entry = live.entry(target).or_default();
                entry.is_internal = index.lb.internal;
                add_ports(&mut entry.ports, record, rule, target);
            }
        }
    }
    live
}

/// `address` is `None` while the frontend's public IP is unread. The rule's traffic reaches the Nodes all the same.
fn targets(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    rule: &Rule,
    address: Option<IpAddr>,
    is_internal: bool,
) -> impl Iterator<Item = Target> + use<> {
    let family = address.map_or_else(|| family_of_pool(inputs, record, rule), Family::of);
    let is_internal_ipv6 = is_internal && family == Family::V6;
    // HA ports and internal IPv6 have floating IP as Azure needs it, and NSG entries as the annotation has it. A deny rule
    // is for both.
    let targets_nodes = if is_ha_ports(rule) || is_internal_ipv6 {
        record.parsed.refs.may_target_nodes
    } else {
        rule.properties.floating_ip != Some(true)
    };
    let is_on_frontend = !targets_nodes || is_ha_ports(rule);
    let is_on_nodes = targets_nodes || (is_internal_ipv6 && !is_ha_ports(rule) && inputs.may_have_node_entries(record));
    let frontend = address.filter(|_| is_on_frontend).map(Target::Frontend);
    frontend.into_iter().chain(is_on_nodes.then_some(Target::Nodes(family)))
}

fn family_of_pool(inputs: &Inputs<'_>, record: &ServiceRecord, rule: &Rule) -> Family {
    let cluster_pool = names::cluster_pool(&inputs.settings.cluster, Family::V6);
    let local_pool = names::local_pool(&record.parsed.service, Family::V6);
    let is_ipv6 = pools_of(rule).any(|pool| pool == cluster_pool || Some(pool) == local_pool);
    if is_ipv6 { Family::V6 } else { Family::V4 }
}

fn add_ports(ports: &mut NsgPorts, record: &ServiceRecord, rule: &Rule, target: Target) {
    let is_on_nodes = matches!(target, Target::Nodes(_));
    if is_ha_ports(rule) {
        for port in &record.parsed.service.ports {
            let number = if is_on_nodes { port.node_port } else { Some(port.port) };
            ports.entry(port.protocol.in_nsg()).or_default().extend(number);
        }
    } else {
        let number = if is_on_nodes { rule.properties.backend_port } else { rule.properties.frontend_port };
        ports.entry(in_nsg(rule)).or_default().extend(port_number(number));
    }
}

fn is_ha_ports(rule: &Rule) -> bool {
    rule.properties.frontend_port == Some(0)
}

pub(super) fn port_number(port: Option<i32>) -> Option<u16> {
    u16::try_from(port?).ok()
}

pub(super) fn rule_ports(rule: &Rule) -> impl Iterator<Item = u16> {
    [rule.properties.frontend_port, rule.properties.backend_port].into_iter().filter_map(port_number)
}

fn in_nsg(rule: &Rule) -> SecurityRuleProtocol {
    match rule.properties.protocol.known() {
        Some(TransportProtocol::Tcp) => SecurityRuleProtocol::Tcp,
        Some(TransportProtocol::Udp) => SecurityRuleProtocol::Udp,
        Some(TransportProtocol::All) | None => SecurityRuleProtocol::Any,
    }
}

pub(super) fn in_rule(protocol: SecurityRuleProtocol) -> TransportProtocol {
    match protocol {
        SecurityRuleProtocol::Tcp => TransportProtocol::Tcp,
        SecurityRuleProtocol::Udp => TransportProtocol::Udp,
        _ => TransportProtocol::All,
    }
}
