//! The NSG. This is where it is decided which rules each destination address is in.
//!
//! 1. `spec::nsg` has turned a Service's annotations into rules without destinations.
//! 2. `claims` says, for each Service, on which addresses those rules are to be, what must stay, and what may go.
//! 3. `destination` works out the rules of one address from the claims of all Services on it.
//! 4. `document` writes the result into the NSG's rules, and leaves everyone else's as they are.
//!
//! An entry that no claim releases stays, since another cluster may share the NSG.

mod claims;
mod destination;
mod document;
mod forwarding;
pub(super) mod publishing;

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name, ProvisioningState, ResourceId, Tagging,
    network::{Family, SecurityGroup},
};

use self::{
    claims::{Claim, ServiceClaims},
    destination::Destination,
};
use super::{Desired, Finding, Findings, user_tags};
use crate::{
    Pending, Uid, Warning,
    actual::{NsgIndex, Query},
    inputs::Inputs,
    operation::{Action, Operation, OperationKind, Request, Requester, Urgency},
    problem::Problem,
    tags,
};

/// What one group of Services wants changed in the NSG.
#[derive(Debug)]
pub(crate) struct NsgChanges {
    nsg: Arc<NsgIndex>,
    services: Vec<ServiceClaims>,
    /// Only those whose rules are to change.
    classes: Vec<DestinationClass>,
    pub(crate) requesters: Vec<Requester>,
    is_urgent: bool,
}

/// Destinations that are in the same rules and under the same claims, such as all Nodes. They are worked out once.
#[derive(Debug)]
struct DestinationClass {
    addresses: Vec<IpAddr>,
    /// The position of a Service in [`NsgChanges::services`], and that of a claim among its own.
    claims: Vec<(usize, usize)>,
}

/// One write of the NSG for many Services, of which any can be left out.
#[derive(Clone, Debug)]
pub(crate) struct NsgBatch {
    base: Arc<SecurityGroup>,
    /// `None` leaves the tags as they are.
    tagging: Option<Tagging>,
    groups: Vec<Arc<NsgChanges>>,
    /// The NSG is to be written even with no Service's change: for its tags, or because its last write failed.
    pub(crate) needs_upkeep: bool,
}

pub(super) fn diff(inputs: &Inputs<'_>, group: &[Desired<'_>], findings: &mut Findings) -> Option<NsgChanges> {
    let nsg = inputs.azure.nsg()?;
    let services = claims::of_group(inputs, nsg, group, findings);
    let mut changes =
        NsgChanges { nsg: Arc::clone(nsg), services, classes: Vec::new(), requesters: Vec::new(), is_urgent: false };
    let mut pending = BTreeMap::<usize, Pending>::new();
    for class in classify(nsg, &changes.services) {
        let destination = changes.destination(&class, |_| true);
        for service in destination.left_under_deny_all() {
            let uid = changes.services[service].uid.iter().cloned();
            findings.extend(uid.map(|uid| (uid, Finding::Warning(Warning::NodesDeniedOnAllPorts))));
        }
        if destination.change().is_none() {
            continue;
        }
        for (service, waits_for) in changes.requesters_of(&class) {
            pending.entry(service).and_modify(|held| *held = waits_for.min(*held)).or_insert(waits_for);
        }
        changes.classes.push(class);
    }
    for (position, service) in changes.services.iter().enumerate() {
        if !service.stale_named_rules.is_empty() {
            pending.entry(position).or_insert(Pending::Cleanup);
        }
    }
    for (position, pending) in pending {
        let service = &changes.services[position];
        changes.is_urgent |= service.is_published && pending == Pending::NsgRules;
        changes.requesters.extend(service.uid.iter().map(|uid| Requester::new(uid, pending)));
    }
    publishing::await_reliable_entries(inputs, nsg, group, findings);
    (!changes.requesters.is_empty()).then_some(changes)
}

/// The Services whose entries are not yet as they are to be.
pub(super) fn pending(
    inputs: &Inputs<'_>,
    group: &[Desired<'_>],
    changes: Option<&NsgChanges>,
    findings: &Findings,
) -> HashSet<Uid> {
    let requesting = changes.iter().flat_map(|changes| &changes.requesters).map(|requester| &requester.uid);
    let is_of_entries = |finding: &Finding| {
        matches!(
            finding,
            Finding::Waits(Pending::NsgRules) | Finding::WaitsForRead(Pending::Cleanup, Query::LoadBalancer(_))
        )
    };
    let waiting = findings.iter().filter(|(_, finding)| is_of_entries(finding)).map(|(uid, _)| uid);
    let writing =
        group.iter().map(Desired::uid).filter(|uid| inputs.writes.of(uid).any(|write| write.resource == Query::Nsg));
    requesting.chain(waiting).chain(writing).cloned().collect()
}

fn classify(nsg: &NsgIndex, services: &[ServiceClaims]) -> Vec<DestinationClass> {
    let mut claims_by_address = BTreeMap::<IpAddr, Vec<(usize, usize)>>::new();
    for (service_position, service) in services.iter().enumerate() {
        for (claim_position, claim) in service.claims.iter().enumerate() {
            for address in claim.destinations().iter() {
                claims_by_address.entry(*address).or_default().push((service_position, claim_position));
            }
        }
    }
    let mut classes = BTreeMap::<_, Vec<IpAddr>>::new();
    for (address, claims) in claims_by_address {
        classes.entry((Family::of(address), nsg.positions_for(address), claims)).or_default().push(address);
    }
    classes.into_iter().map(|((_, _, claims), addresses)| DestinationClass { addresses, claims }).collect()
}

impl NsgChanges {
    /// The claims of a Service that is not `is_chosen` only keep what it has.
    fn destination(&self, class: &DestinationClass, is_chosen: impl Fn(usize) -> bool) -> Destination<'_> {
        let address = class.addresses[0];
        let is_of_group = |owner: &Name| self.services.iter().any(|service| service.name_prefixes.contains(owner));
        let rules = self.nsg.rules_for(address).filter(|rule| rule.owner.as_ref().is_none_or(is_of_group));
        let mut destination = Destination::new(Family::of(address), rules.collect());
        for &(service, claim) in &class.claims {
            destination.add(service, &self.services[service].claims[claim], is_chosen(service));
        }
        destination
    }

    /// The Services for whose sake a class changes. A change that takes several of them is for all.
    fn requesters_of(&self, class: &DestinationClass) -> BTreeMap<usize, Pending> {
        let mut active = BTreeMap::new();
        for &(service, claim) in &class.claims {
            match self.services[service].claims[claim] {
                Claim::Admit { .. } | Claim::Copy { .. } => drop(active.insert(service, Pending::NsgRules)),
                Claim::Release(_) => drop(active.entry(service).or_insert(Pending::Cleanup)),
                Claim::Keep { .. } => {}
            }
        }
        if active.len() == 1 {
            return active;
        }
        let mut alone = active.clone();
        alone.retain(|service, _| self.destination(class, |other| other == *service).change().is_some());
        if alone.is_empty() { active } else { alone }
    }
}

/// `in_use_by` is a Service that has a model, if there is one. An NSG that no Service uses is not tagged or repaired.
pub(crate) fn operation(
    inputs: &Inputs<'_>,
    groups: Vec<Arc<NsgChanges>>,
    in_use_by: Option<&Uid>,
) -> Option<Operation> {
    let base = inputs.azure.nsg()?.document();
    let tagging = &inputs.settings.tagging;
    let has_failed = in_use_by.is_some() && base.properties.provisioning_state == ProvisioningState::Failed;
    let outdated_tags = in_use_by.and_then(|_| user_tags::outdated(inputs, &Query::Nsg, &base.tags, tagging));
    let needs_upkeep = has_failed || outdated_tags.is_some();
    if groups.is_empty() && !needs_upkeep {
        return None;
    }
    let is_urgent = groups.iter().any(|group| group.is_urgent);
    let services = groups.iter().flat_map(|group| group.requesters.iter().cloned()).collect();
    let tagging = (outdated_tags.is_some() && !has_failed).then(|| tagging.clone());
    let batch = NsgBatch { base: Arc::clone(base), tagging, groups, needs_upkeep };
    let mut operation = Operation::new(Query::Nsg, OperationKind::WriteNsg, Action::NsgBatch(batch), services);
    if is_urgent {
        operation.urgency = Urgency::Urgent;
    }
    if needs_upkeep {
        operation.waiters.extend(in_use_by.cloned());
    }
    if !has_failed {
        operation.cosmetic = outdated_tags;
    }
    Some(operation)
}

impl NsgBatch {
    /// The write that makes the changes of the `chosen` Services, unless that passes one of Azure's limits.
    pub(crate) fn request(&self, chosen: &HashSet<&Uid>) -> Result<Request, Problem> {
        let mut edit = document::Edit::default();
        for group in &self.groups {
            let is_left_out =
                |uid: &Uid| !chosen.contains(uid) && group.requesters.iter().any(|requester| requester.uid == *uid);
            if group.requesters.iter().all(|requester| !chosen.contains(&requester.uid)) {
                continue;
            }
            let is_chosen: Vec<bool> =
                group.services.iter().map(|service| !service.uid.as_ref().is_some_and(is_left_out)).collect();
            for class in &group.classes {
                let Some(rules) = group.destination(class, |service| is_chosen[service]).change() else { continue };
                edit.set(&class.addresses, rules);
            }
            for (service, is_chosen) in group.services.iter().zip(is_chosen) {
                edit.owners.extend(service.name_prefixes.iter().cloned());
                if is_chosen {
                    edit.dropped_rules.extend(service.stale_named_rules.iter().map(|rule| rule.name().clone()));
                }
            }
        }
        let mut body = edit.apply(&self.base)?;
        if let Some(tagging) = &self.tagging {
            tags::apply_user_tags(&mut body.tags, tagging);
        }
        Ok(Request::PutNsg(Arc::new(body)))
    }

    /// The Services that want one of the rules with these ids.
    pub(crate) fn concerned_with(&self, ids: &[ResourceId]) -> Vec<Uid> {
        let names: HashSet<Name> = ids.iter().map(ResourceId::name).collect();
        let wants_one = |service: &&ServiceClaims| {
            service.claims.iter().any(|claim| match claim {
                Claim::Admit { rules, .. } => rules.allow.iter().any(|rule| names.contains(&rule.name)),
                Claim::Keep { .. } | Claim::Copy { .. } | Claim::Release(_) => false,
            })
        };
        let services = self.groups.iter().flat_map(|group| &group.services);
        services.filter(wants_one).filter_map(|service| service.uid.clone()).collect()
    }
}
