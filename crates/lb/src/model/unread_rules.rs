//! A port can look free while a neighbour's write, which has not been read back, makes a rule for it. An NSG entry for that port
//! would admit this Service's sources to the neighbour, which may be frozen by now and so no longer plan for the port.

use std::net::IpAddr;

use super::{Allocations, Blocked, ServiceModel};
use crate::{actual::is_forwarded_port, history::ServiceRecord, inputs::Inputs};

/// Has a Service wait until such a write has been read back.
pub(super) fn check(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
) -> Result<(), Blocked> {
    let entries = entries_without_rules(inputs, record, model);
    if entries.is_empty() {
        return Ok(());
    }
    for other in allocations.group.iter().filter(|other| other.parsed.uid() != record.parsed.uid()) {
        let Some(resource) = inputs.writes.of_rules_for(other.parsed.uid()) else { continue };
        let recent = &other.history.recent;
        if entries
            .iter()
            .any(|(address, port)| recent.ports.contains(port) && recent.frontend_addresses.contains(address))
        {
            return Err(Blocked::Unread(resource.clone()));
        }
    }
    Ok(())
}

/// The addresses and ports for which a Service gets NSG entries although no rule of its own holds the port: those of its
/// additional addresses, and a restricted Service's new ones, whose entries come first.
fn entries_without_rules(inputs: &Inputs<'_>, record: &ServiceRecord, model: &ServiceModel) -> Vec<(IpAddr, u16)> {
    let parsed = &record.parsed;
    let mut entries = Vec::new();
    for address in &model.additional_addresses {
        entries.extend(parsed.service.ports.iter().map(|port| (*address, port.port)));
    }
    if !model.nsg_rules.is_restricted || inputs.writes.is_writing_rules_for(parsed.uid()) {
        return entries;
    }
    let index = inputs.azure.load_balancer(model.lb);
    for frontend in &model.frontends {
        let Some(address) = frontend.address else { continue };
        for wanted in frontend.rules.iter() {
            let mut own = index.rules_on(&frontend.name).filter(|rule| parsed.is_owner_of(&rule.name));
            if !own.any(|rule| is_forwarded_port(rule, wanted.protocol, wanted.frontend_port)) {
                entries.push((address, wanted.frontend_port));
            }
        }
    }
    entries
}
