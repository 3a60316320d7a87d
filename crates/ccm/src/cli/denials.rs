//! Finds the NSG rules that shut out clients which a Service admits. Nothing here does I/O.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use azure_ccm_arm::network::{Access, Family, SecurityGroup, TransportProtocol};
use azure_ccm_lb::model::{NsgSource, ServiceModel};
use azure_ccm_traffic::{Decision, Traffic};

/// Addresses for documentation, which stand for any client on the Internet. No block list is likely to have both.
const INTERNET_V4: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(203, 0, 113, 254)];
const INTERNET_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

/// A source that a Service admits, and the NSG rule that denies it.
pub(super) struct Denial {
    pub(super) source: NsgSource,
    pub(super) decision: Decision,
}

/// The Service's sources that cannot reach `destination`, which is the address and port that the NSG sees.
pub(super) fn find(
    traffic: &Traffic<'_>,
    model: &ServiceModel,
    protocol: TransportProtocol,
    destination: SocketAddr,
) -> Vec<Denial> {
    let family = Family::of(destination.ip());
    let deny_rule = |client: IpAddr| {
        let decision = traffic.decide(client, destination.ip(), protocol, destination.port())?;
        (decision.access == Access::Deny).then_some(decision)
    };
    let rules = model.nsg_rules.allow.iter().filter(|rule| rule.family == family);
    let mut denials = Vec::new();
    for source in rules.flat_map(|rule| rule.sources.iter()) {
        let decisions: Option<Vec<_>> = sample_clients(source, family).into_iter().map(deny_rule).collect();
        if let Some(decision) = decisions.and_then(|mut decisions| decisions.pop()) {
            denials.push(Denial { source: source.clone(), decision });
        }
    }
    denials
}

/// The addresses of the Nodes that get a Service's traffic with floating IP off. A NIC-based pool does not show its members'
/// addresses, but the Service's planned NSG rules list them, and leave out such Nodes as those of the control plane.
pub(super) fn backend_addresses(
    model: &ServiceModel,
    planned_nsg: Option<&SecurityGroup>,
    node_addresses: &[IpAddr],
) -> Vec<IpAddr> {
    let rules = planned_nsg.iter().flat_map(|nsg| &nsg.properties.rules);
    let own_rules = rules.filter(|rule| model.nsg_rules.allow.iter().any(|own| own.name == rule.name));
    let destinations =
        own_rules.flat_map(|rule| rule.properties.destination.iter().chain(&rule.properties.destinations));
    let listed: HashSet<IpAddr> = destinations.filter_map(|text| text.parse().ok()).collect();
    let backends: Vec<_> = node_addresses.iter().copied().filter(|address| listed.contains(address)).collect();
    if backends.is_empty() { node_addresses.to_vec() } else { backends }
}

/// Clients that stand for a source. There are none for a service tag whose ranges only Azure knows.
fn sample_clients(source: &NsgSource, family: Family) -> Vec<IpAddr> {
    match source {
        NsgSource::Range(range) => vec![range.network(), range.broadcast()],
        NsgSource::Tag(tag) if *tag != "Internet" => Vec::new(),
        NsgSource::Tag(_) if family == Family::V4 => INTERNET_V4.map(IpAddr::V4).into(),
        NsgSource::Tag(_) => vec![INTERNET_V6.into()],
    }
}
