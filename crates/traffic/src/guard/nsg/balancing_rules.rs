//! A write of a load balancer can open a port too: by a rule that leads to NSG entries which admit more than its Service asks for.

use std::{collections::HashSet, net::IpAddr};

use azure_ccm_arm::network::{Family, Pool, Rule};

use super::{entries::Entries, listeners::permitted, without_probes};
use crate::{
    documents::{ResolvedFrontend, has_floating_ip, ip_members},
    guard::{Guard, Refusal, Service, Violation, needs::carries},
};

/// A load-balancing rule that is new, or that newly sends its traffic to another address or port.
pub(in crate::guard) struct NewPath<'w> {
    pub(in crate::guard) service: &'w Service,
    pub(in crate::guard) frontend: ResolvedFrontend<'w>,
    pub(in crate::guard) rule: &'w Rule,
    /// The rule's pool before the write.
    pub(in crate::guard) pool: Option<&'w Pool>,
}

pub(in crate::guard) fn check_new_paths(guard: &Guard<'_>, paths: &[NewPath<'_>]) -> Result<(), Refusal> {
    let is_restricted = |path: &&NewPath<'_>| {
        path.service.sources.as_ref().is_some_and(|sources| sources.is_restricted() && !sources.no_nsg_rule)
    };
    let mut restricted = paths.iter().filter(is_restricted).peekable();
    let Some(nsg) = guard.documents.nsg else { return Ok(()) };
    if restricted.peek().is_none() {
        return Ok(());
    }
    let mut entries = Entries::default();
    let by_address = entries.read(nsg);
    let mut checked = HashSet::new();
    for path in restricted {
        let NewPath { service, frontend, rule, .. } = path;
        for address in path.destinations(guard) {
            let family = Family::of(address);
            for port in service.ports.iter().filter(|port| carries(rule, port)) {
                let number = if has_floating_ip(rule) { Some(port.port) } else { port.node_port };
                let Some(number) = number else { continue };
                let mut list = by_address.get(&address).cloned().unwrap_or_default();
                list.retain(|index| {
                    entries.rules[*index].has_protocol(port.protocol) && entries.rules[*index].has_port(number)
                });
                if !checked.insert((&service.uid, family, list.clone())) {
                    continue;
                }
                let admitted = entries.admitted(&list, family, frontend.is_internal());
                let unasked =
                    without_probes(&admitted.minus(&guard.space().expand(&permitted(service, family))), family);
                if !unasked.is_empty() {
                    let detail = format!("the NSG admits {unasked} to {address} {}/{number}", port.protocol);
                    return Err(Violation::AdmitsSource.because(detail).harming([*service]));
                }
            }
        }
    }
    Ok(())
}

impl NewPath<'_> {
    /// The addresses that the NSG sees, and that clients could not reach without the rule.
    fn destinations(&self, guard: &Guard<'_>) -> Vec<IpAddr> {
        if has_floating_ip(self.rule) {
            return self.frontend.address.into_iter().collect();
        }
        // The clients of an internal frontend reach the node ports with or without it.
        if self.frontend.is_internal() {
            return Vec::new();
        }
        let mut members: Vec<_> = match self.pool {
            Some(pool) if pool.properties.ip_configurations.is_empty() => {
                ip_members(pool).map(|(address, _)| address).collect()
            }
            Some(_) => {
                guard.nodes.iter().filter(|node| node.is_member).flat_map(|node| node.addresses.clone()).collect()
            }
            None => Vec::new(),
        };
        members.retain(|address| Some(Family::of(*address)) == self.frontend.family());
        members
    }
}
