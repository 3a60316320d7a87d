//! Checks `azure-additional-public-ips`. An additional address is opened in the NSG and published, which has kube-proxy take
//! its traffic, so naming someone else's would open or divert what is theirs.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::network::{Access, Family};

use super::{Allocations, Blocked, NsgPort, ServiceModel, SourceRules};
use crate::{
    actual::{Query, is_forwarded_port},
    held_ports::AddressPort,
    history::ServiceRecord,
    inputs::Inputs,
    problem::Problem,
    spec, tags,
};

pub(super) fn check(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
) -> Result<(), Blocked> {
    for address in &model.additional_addresses {
        let is_own = model.frontends.iter().any(|frontend| frontend.address == Some(*address));
        if !is_own && let Some(why) = conflict(inputs, record, model, allocations, *address) {
            return Err(Problem::AdditionalAddressTaken(*address, why).into());
        }
        let is_known = is_own || record.parsed.has_published(Some(*address));
        let writes_nsg_rules = !model.nsg_rules.ports.is_empty();
        if writes_nsg_rules && !is_known && !spec::is_public(*address) {
            return Err(Problem::PrivateAdditionalAddress(*address).into());
        }
        if !is_known && let Some(query) = unread_owner(inputs, allocations, *address) {
            return Err(Blocked::Unread(query));
        }
    }
    Ok(())
}

/// What may show that an address is on another Service's frontend after all.
fn unread_owner(inputs: &Inputs<'_>, allocations: &Allocations<'_>, address: IpAddr) -> Option<Query> {
    let azure = inputs.azure;
    if azure.frontend_with_address(address).is_some() {
        return None;
    }
    if let Some(lb) = azure.uncertain_load_balancer() {
        return Some(Query::LoadBalancer(lb));
    }
    let publishing = allocations.group.iter().filter(|other| other.parsed.has_published(Some(address)));
    let frontends =
        publishing.flat_map(|other| azure.load_balancers().iter().flat_map(|index| other.frontends_on(index)));
    let mut public_ips = frontends.filter_map(|frontend| frontend.properties.public_ip.as_ref());
    let unread = public_ips.find(|public_ip| azure.public_ips.get(&public_ip.id).is_none())?;
    Some(Query::PublicIp(unread.id.clone()))
}

fn conflict(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
    address: IpAddr,
) -> Option<String> {
    let parsed = &record.parsed;
    if let Some(node) = inputs.nodes.with_address(address).next() {
        return Some(format!("is the address of Node {}", node.name));
    }
    if let Some((index, frontend)) = inputs.azure.frontend_with_address(address) {
        let others = index.rules_on(&frontend.name).filter(|rule| !parsed.is_owner_of(&rule.name));
        for rule in others {
            let mut ports = parsed.service.ports.iter();
            if let Some(port) = ports.find(|port| is_forwarded_port(rule, port.protocol.in_rule(), port.port)) {
                return Some(format!("has port {} taken by rule {}", port.port, rule.name));
            }
        }
        return parsed.service.ports.iter().find_map(|port| {
            let holder = allocations.other_holder(AddressPort::of_port(address, port), record)?;
            Some(format!("has port {} taken by Service {}", port.port, holder.parsed.key))
        });
    }
    for public_ip in inputs.azure.public_ips.with_address(address) {
        let is_of_other_cluster = tags::names_cluster(public_ip, &inputs.settings.cluster) == Some(false);
        if is_of_other_cluster && !tags::services(public_ip).is_empty() && public_ip.properties.user.is_some() {
            return Some(format!("is that of public IP {}, which another cluster uses", public_ip.name));
        }
    }
    if !parsed.has_published(Some(address))
        && let Some(why) = holder(inputs, record, model, allocations, address)
    {
        return Some(why);
    }
    let mut others = allocations.additional_addresses.get(&address).into_iter().flatten();
    let (other, _) = others.find(|(_, sources)| disagree(sources, &model.nsg_rules))?;
    Some(format!("Service {other} has too, with the same port and other sources"))
}

/// Who has one of the Service's ports on an address already, with other sources. Neither its age nor its state counts.
fn holder(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
    address: IpAddr,
) -> Option<String> {
    let rules = &model.nsg_rules;
    let shares_a_port = |other: &ServiceRecord| !other.parsed.port_numbers().is_disjoint(&ports(rules));
    let mut publishing = allocations.group.iter().filter(|other| other.parsed.has_published(Some(address)));
    let disagrees = |other: &&&ServiceRecord| match &other.parsed.source_rules {
        Some(theirs) => disagree(theirs, rules),
        None => shares_a_port(other),
    };
    if let Some(other) = publishing.find(disagrees) {
        return Some(format!("Service {} has too, with the same port and other sources", other.parsed.key));
    }
    // Another cluster may share the NSG. Entries that this process wrote for the Service itself are no obstacle.
    if record.history.recent.additional_addresses.contains(&address) {
        return None;
    }
    let family = Family::of(address);
    let wanted: BTreeSet<_> =
        rules.allow.iter().filter(|rule| rule.family == family).flat_map(|rule| rule.sources.iter()).collect();
    let specs = inputs.azure.nsg()?.rules_for(address).filter_map(|rule| rule.spec(family));
    let allowing: Vec<_> = specs.filter(|spec| spec.access == Access::Allow).collect();
    for (protocol, ports) in &rules.ports {
        for port in ports {
            let for_port = allowing
                .iter()
                .filter(|spec| spec.protocol == *protocol && spec.ports.contains(&NsgPort::Number(*port)));
            let admitted: BTreeSet<_> = for_port.flat_map(|spec| spec.sources.iter()).collect();
            if !admitted.is_empty() && admitted != wanted {
                return Some(format!("has port {port} open to other sources in the NSG already"));
            }
        }
    }
    None
}

fn ports(rules: &SourceRules) -> BTreeSet<u16> {
    rules.ports.values().flatten().copied().collect()
}

/// Whether two Services on one address would open a port of the other to sources that the other does not ask for.
fn disagree(a: &SourceRules, b: &SourceRules) -> bool {
    let sources = |rules: &SourceRules| rules.allow.iter().map(|rule| rule.sources.clone()).collect::<BTreeSet<_>>();
    !ports(a).is_disjoint(&ports(b)) && (sources(a) != sources(b) || a.denies_others != b.denies_others)
}
