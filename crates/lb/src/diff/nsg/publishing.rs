//! When a Service's new address stays out of its status, or its new rules off the load balancer, for the sake of the NSG.

use std::collections::HashSet;

use azure_ccm_arm::ProvisioningState;

use crate::{
    Pending, Uid,
    actual::{NsgIndex, Query},
    diff::{Desired, Finding, Findings, load_balancer::are_rules_in_place},
    inputs::Inputs,
    traceability,
};

/// An address is not published on entries that may not hold: those of a failed write, or those that a write under way for a
/// neighbour may be removing or shadowing. Nor does a restricted Service get rules on entries that such a write may be widening.
pub(super) fn await_reliable_entries(
    inputs: &Inputs<'_>,
    nsg: &NsgIndex,
    group: &[Desired<'_>],
    findings: &mut Findings,
) {
    let has_failed = nsg.document().properties.provisioning_state == ProvisioningState::Failed;
    let is_being_written =
        group.iter().flat_map(|desired| inputs.writes.of(desired.uid())).any(|write| write.resource == Query::Nsg);
    if !has_failed && !is_being_written {
        return;
    }
    for desired in group {
        let Some(model) = desired.model() else { continue };
        // A Service that needs no entries comes to need some when a neighbour adds the deny rule.
        if !is_being_written && !model.nsg_rules.needs_nsg() {
            continue;
        }
        let is_unpublished = model.frontends.iter().any(|frontend| !desired.parsed().has_published(frontend.address));
        let may_be_opened =
            is_being_written && model.nsg_rules.is_restricted && !are_rules_in_place(inputs, desired.parsed(), model);
        if is_unpublished || may_be_opened {
            findings.push((desired.uid().clone(), Finding::Waits(Pending::NsgRules)));
        }
    }
}

/// A clean-up that is stuck does not delay a new address, unless the new status would leave entries that nothing ties to the
/// Service. `pending` are the Services whose entries are still to change.
pub(crate) fn await_old_entries_removal(
    inputs: &Inputs<'_>,
    group: &[Desired<'_>],
    pending: &HashSet<Uid>,
    findings: &mut Findings,
) {
    for desired in group.iter().filter(|desired| pending.contains(desired.uid())) {
        if desired.model().is_some_and(|model| traceability::is_status_last_trace(inputs, desired.parsed(), model)) {
            findings.push((desired.uid().clone(), Finding::Waits(Pending::NsgRules)));
        }
    }
}
