//! What the load-balancing rules in Azure forward, as the NSG sees it: to which destinations, and on which ports.

use std::{collections::BTreeMap, net::IpAddr};

use azure_ccm_arm::network::{Family, Rule, SecurityRuleProtocol, TransportProtocol};

use crate::{history::ServiceRecord, inputs::Inputs, spec::NsgPorts};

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
            let frontend = index.frontend_of(rule);
            let Some(address) = frontend.and_then(|frontend| inputs.azure.frontend_address(frontend)) else { continue };
            let is_internal_ipv6 = index.lb.internal && address.is_ipv6();
            for target in targets(inputs, record, rule, address, is_internal_ipv6) {
                let entry = live.entry(target).or_default();
                entry.is_internal = index.lb.internal;
                add_ports(&mut entry.ports, record, rule, target);
            }
        }
    }
    live
}

fn targets(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    rule: &Rule,
    address: IpAddr,
    is_internal_ipv6: bool,
) -> Vec<Target> {
    let frontend = Target::Frontend(address);
    let nodes = Target::Nodes(Family::of(address));
    // HA ports and internal IPv6 have floating IP as Azure needs it, and NSG entries as the annotation has it. A deny rule
    // is for both.
    let targets_nodes = if is_ha_ports(rule) || is_internal_ipv6 {
        record.parsed.refs.may_target_nodes
    } else {
        rule.properties.floating_ip != Some(true)
    };
    if targets_nodes && is_ha_ports(rule) {
        vec![frontend, nodes]
    } else if targets_nodes {
        vec![nodes]
    } else if is_internal_ipv6 && !is_ha_ports(rule) && inputs.may_have_node_entries(record) {
        vec![frontend, nodes]
    } else {
        vec![frontend]
    }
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
