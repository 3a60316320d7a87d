//! Gives each address of a Service a frontend, and each port of a frontend to one Service.

use std::sync::Arc;

use azure_ccm_arm::{Name, ResourceId, network::Rule};

use super::{Allocations, Blocked, FrontendAddress, FrontendModel, ResolvedAddress, pool, zones};
use crate::{
    actual::{FrontendIp, LoadBalancerIndex, Query, is_forwarded_port, pools_of, ports_overlap, protocols_overlap},
    held_ports::AddressPort,
    history::ServiceRecord,
    inputs::Inputs,
    names,
    problem::Problem,
    settings::LbId,
    traceability,
};

pub(super) fn assign(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    lb: LbId,
    addresses: Vec<ResolvedAddress<'_>>,
    predecessors: &[Name],
    allocations: &Allocations<'_>,
) -> Result<Vec<FrontendModel>, Blocked> {
    let index = inputs.azure.load_balancer(lb);
    let existing_here = |address: &ResolvedAddress<'_>| {
        address.existing.as_ref().filter(|(on, _)| *on == lb).map(|(_, name)| name.clone())
    };
    let mut own_names: Vec<Name> = addresses.iter().filter_map(existing_here).collect();
    let mut frontends = Vec::with_capacity(addresses.len());
    for mut address in addresses {
        let existing = existing_here(&address);
        let promised = address.ip().and_then(|ip| allocations.frontends.get(&ip));
        let name = match (&existing, promised) {
            (Some(name), _) => name.clone(),
            (None, Some((_, shared))) => {
                if matches!(shared.source, FrontendAddress::Private(_)) {
                    address.source = shared.source.clone();
                }
                shared.name.clone()
            }
            (None, None) => {
                let name = new_name(inputs, record, index, &address, &own_names);
                if let FrontendAddress::Private(private) = &mut address.source {
                    // Azure never lets the zones of a frontend change.
                    private.zones = match index.frontend(&name) {
                        Some(replaced) => replaced.zones.clone(),
                        None => zones(inputs)?,
                    };
                }
                name
            }
        };
        own_names.push(name.clone());
        let pools = pool::choose(inputs, record, index, address.spec.family, allocations);
        let frontend = FrontendModel {
            name,
            family: address.spec.family,
            source: address.source,
            address: address.address,
            is_pinned: address.spec.ip_source.is_pinned(),
            exists: existing.is_some(),
            gateway: None,
            pool: pools.current,
            next_pool: pools.next,
            rules: Arc::clone(&address.spec.rules),
        };
        check_ports(inputs, record, index, &frontend, predecessors, allocations)?;
        check_node_ports(inputs, index, &frontend, predecessors)?;
        frontends.push(frontend);
    }
    Ok(frontends)
}

/// A frontend of the Service's own name is given the new address in place, unless someone still needs its old one.
fn new_name(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    index: &LoadBalancerIndex,
    address: &ResolvedAddress<'_>,
    own_names: &[Name],
) -> Name {
    let parsed = &record.parsed;
    let is_taken = |name: &Name| {
        let is_pinned_by_others = |ip: FrontendIp| {
            inputs.services.pinning_ip(inputs.azure, &ip).any(|other| other.parsed.uid() != parsed.uid())
        };
        // A Service that shares the new address may be written first, and would take the old rules along to it.
        let is_wanted_by_others = index
            .frontend(name)
            .is_some_and(|old| FrontendIp::of(old).into_iter().chain(address.ip()).any(is_pinned_by_others));
        let old_public_ip = index.frontend(name).and_then(|old| old.properties.public_ip.as_ref());
        let has_address_of_other = old_public_ip.is_some_and(|old| was_made_for_other(inputs, record, &old.id));
        let is_last_trace =
            index.frontend(name).is_some_and(|frontend| traceability::is_last_trace(inputs, parsed, frontend));
        own_names.contains(name)
            || index.is_used_by_others(name, &parsed.name_prefix)
            || is_wanted_by_others
            || has_address_of_other
            || is_last_trace
    };
    names::first_free(&address.spec.frontend_name, is_taken)
}

/// The Service that a public IP is named after may return to it without a pin.
fn was_made_for_other(inputs: &Inputs<'_>, record: &ServiceRecord, public_ip: &ResourceId) -> bool {
    let prefix = names::prefix_in_public_ip(&public_ip.name(), &inputs.settings.cluster);
    let owner = prefix.and_then(|prefix| inputs.services.with_prefix_starting_with(&prefix));
    owner.is_some_and(|owner| owner.parsed.uid() != record.parsed.uid())
}

fn check_ports(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    index: &LoadBalancerIndex,
    frontend: &FrontendModel,
    predecessors: &[Name],
    allocations: &Allocations<'_>,
) -> Result<(), Blocked> {
    let parsed = &record.parsed;
    let actual: Vec<&Rule> = if frontend.exists { index.rules_on(&frontend.name).collect() } else { Vec::new() };
    let (own, others): (Vec<&Rule>, Vec<&Rule>) = actual.into_iter().partition(|rule| parsed.is_owner_of(&rule.name));
    let promised = frontend.ip().and_then(|ip| allocations.ports.get(&ip)).map_or(&[][..], Vec::as_slice);
    if others.is_empty() && allocations.group.len() == 1 {
        return Ok(());
    }
    for wanted in frontend.rules.iter() {
        let port = wanted.frontend_port;
        let is_same = |rule: &&Rule| {
            rule.properties.frontend_port == Some(port.into()) && rule.properties.protocol == wanted.protocol
        };
        if own.iter().any(is_same) {
            continue;
        }
        for rule in others.iter().filter(|rule| is_forwarded_port(rule, wanted.protocol, port)) {
            let prefix = names::prefix_in(&rule.name);
            let owner = prefix.as_ref().and_then(|prefix| inputs.services.with_prefix(prefix));
            let problem = match (&prefix, owner) {
                (Some(prefix), None) if predecessors.contains(prefix) => continue,
                (Some(_), None) => Problem::PortTakenByOrphan(port, rule.name.clone()),
                // A port that its Service no longer asks for can change hands in one write.
                (_, Some(owner))
                    if !allocations.held_up.keep_ports.contains(owner.parsed.uid())
                        && !owner.parsed.asks_for_port_of(rule, frontend.family) =>
                {
                    continue;
                }
                _ => Problem::PortTaken(port, rule.name.clone()),
            };
            return Err(Blocked::found_in(Query::LoadBalancer(index.lb), problem));
        }
        for (protocol, other_port, rule) in promised {
            if ports_overlap(*other_port, port) && protocols_overlap(*protocol, wanted.protocol) {
                return Err(Problem::PortTaken(port, rule.clone()).into());
            }
        }
        if let Some(address) = frontend.address
            && let Some(holder) = allocations.other_holder(AddressPort::of_rule(address, wanted), record)
        {
            return Err(Problem::PortHeld(port, holder.parsed.key.clone()).into());
        }
    }
    Ok(())
}

/// Azure lets only one rule without floating IP send to a port of a pool. A Service that is restored with its node ports finds
/// its predecessor's rule there, on a frontend that nothing ties to it.
fn check_node_ports(
    inputs: &Inputs<'_>,
    index: &LoadBalancerIndex,
    frontend: &FrontendModel,
    predecessors: &[Name],
) -> Result<(), Blocked> {
    let is_orphan = |prefix: Name| inputs.services.with_prefix(&prefix).is_none() && !predecessors.contains(&prefix);
    for wanted in frontend.rules.iter().filter(|wanted| !wanted.floating_ip) {
        let is_in_the_way = |rule: &&Rule| {
            rule.properties.backend_port == Some(wanted.backend_port.into())
                && rule.properties.floating_ip != Some(true)
                && rule.properties.protocol == wanted.protocol
                && pools_of(rule).any(|pool| pool == frontend.pool.name)
                && names::prefix_in(&rule.name).is_some_and(is_orphan)
        };
        if let Some(rule) = index.all_rules().find(is_in_the_way) {
            let problem = Problem::PortTakenByOrphan(wanted.backend_port, rule.name.clone());
            return Err(Blocked::found_in(Query::LoadBalancer(index.lb), problem));
        }
    }
    Ok(())
}
