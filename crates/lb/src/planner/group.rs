//! Plans one group of Services: the model of each, then the diff of all.

use std::{collections::BTreeSet, sync::Arc};

use super::prerequisites;
use crate::{
    Pending, Stage, Uid, Warning,
    actual::{Query, pools_of},
    diff::{
        self, Desired, DesiredState, Finding, backend_pool::PoolKey, load_balancer::LoadBalancerChange, nsg::NsgChanges,
    },
    history::ServiceRecord,
    inputs::Inputs,
    model::{self, Allocations, Blocked, Capacity, HeldUp, PoolMembers, PoolSpec, ServiceModel},
    names,
    operation::{Operation, Requester},
    problem::Problem,
};

/// What planning has found for one Service.
#[derive(Debug, Default)]
pub(crate) struct ServicePlan {
    pub(crate) model: Option<Arc<ServiceModel>>,
    /// Without [`Pending::PoolMembers`], which the pools' own diff decides.
    pub(crate) pending: BTreeSet<Pending>,
    pub(crate) problem: Option<Problem>,
    pub(crate) warnings: Vec<Warning>,
    /// What has to be read before the Service can go on.
    pub(crate) reads: Vec<Query>,
    /// What is to be read again from time to time, since someone else may change it.
    pub(crate) recheck: Option<Query>,
    pub(super) pools: Vec<PoolKey>,
}

/// What is to be written for one group.
#[derive(Debug, Default)]
pub(super) struct GroupWork {
    pub(super) operations: Vec<Arc<Operation>>,
    pub(super) load_balancer_changes: Vec<Arc<LoadBalancerChange>>,
    pub(super) nsg_changes: Option<Arc<NsgChanges>>,
}

impl GroupWork {
    pub(super) fn is_empty(&self) -> bool {
        self.operations.is_empty() && self.load_balancer_changes.is_empty() && self.nsg_changes.is_none()
    }

    fn requesters(&self) -> impl Iterator<Item = &Requester> {
        let of_operations = self.operations.iter().flat_map(|operation| &operation.services);
        let of_load_balancers = self.load_balancer_changes.iter().map(|change| &change.service);
        of_operations.chain(of_load_balancers).chain(self.nsg_changes.iter().flat_map(|changes| &changes.requesters))
    }
}

/// `records` are oldest first.
pub(super) fn plan(
    inputs: &Inputs<'_>,
    mut records: Vec<&ServiceRecord>,
    capacity: &mut Capacity,
) -> (Vec<(Uid, ServicePlan)>, GroupWork) {
    let has_rules = |record: &ServiceRecord| {
        inputs.azure.load_balancers().iter().any(|index| index.has_rules_of(&record.parsed.name_prefix))
    };
    // A Service that has its rules has a better claim than one that is older, unless they are not on the address that it pins.
    records.sort_by_cached_key(|record| {
        let is_unpublished = !record.parsed.is_published();
        (is_unpublished, record.awaits_pin(inputs.azure), !has_rules(record))
    });
    let mut group = resolve_all(inputs, &records, capacity, HeldUp::default());
    // A port that a Service no longer asks for is free only if that Service can change, which shows once all are resolved.
    let is_stuck = |desired: &&Desired<'_>| {
        matches!(desired.state, DesiredState::Unchanged(Blocked::Frozen { .. } | Blocked::Unread(_)))
            && desired.parsed().spec.is_ok()
            && has_rules(desired.record)
    };
    // Likewise, a private link service is left to a neighbour only if that neighbour can make it.
    let cannot_make_link = |desired: &&Desired<'_>| {
        matches!(desired.state, DesiredState::Unchanged(Blocked::Frozen { .. }))
            && desired.parsed().spec.as_ref().is_ok_and(|spec| spec.private_link.is_some())
    };
    let uid_of = |desired: &Desired<'_>| desired.uid().clone();
    let held_up = HeldUp {
        keep_ports: group.iter().filter(is_stuck).map(uid_of).collect(),
        cannot_make_link: group.iter().filter(cannot_make_link).map(uid_of).collect(),
    };
    if held_up != HeldUp::default() && records.len() > 1 {
        group = resolve_all(inputs, &records, capacity, held_up);
    }

    let diff = diff::diff(inputs, &group);
    let work = GroupWork {
        operations: diff.operations.into_iter().map(Arc::new).collect(),
        load_balancer_changes: diff.load_balancer_changes,
        nsg_changes: diff.nsg_changes,
    };
    let mut plans = Vec::new();
    for desired in &group {
        let uid = desired.uid();
        let mut plan = ServicePlan::new(inputs, desired);
        plan.pending
            .extend(work.requesters().filter(|requester| requester.uid == *uid).map(|requester| requester.pending));
        plan.pending.extend(inputs.writes.of(uid).map(|write| write.pending));
        for (_, finding) in diff.findings.iter().filter(|(of, _)| of == uid) {
            plan.add(finding.clone());
        }
        plans.push((uid.clone(), plan));
    }
    (plans, work)
}

fn resolve_all<'a>(
    inputs: &Inputs<'_>,
    records: &[&'a ServiceRecord],
    capacity: &mut Capacity,
    held_up: HeldUp,
) -> Vec<Desired<'a>> {
    let mut allocations = Allocations::new(capacity, records);
    allocations.held_up = held_up;
    records.iter().map(|record| Desired { record, state: desired_state(inputs, record, &mut allocations) }).collect()
}

fn desired_state(inputs: &Inputs<'_>, record: &ServiceRecord, allocations: &mut Allocations<'_>) -> DesiredState {
    let parsed = &record.parsed;
    let mut resolve = || match (parsed.service.stage, &parsed.spec) {
        (Stage::NeedsFinalizer, _) => Err(Blocked::NeedsFinalizer),
        (Stage::NeedsNamespace, _) => Err(Blocked::NeedsNamespace),
        (Stage::Deleting, _) => prerequisites::check(inputs, record).map(|()| DesiredState::Removed),
        (Stage::Active, Err(problem)) => Err(problem.clone().into()),
        (Stage::Active, Ok(spec)) => {
            prerequisites::check(inputs, record)?;
            Ok(DesiredState::Model(Arc::new(model::resolve(inputs, record, spec, allocations)?)))
        }
    };
    resolve().unwrap_or_else(DesiredState::Unchanged)
}

impl ServicePlan {
    fn new(inputs: &Inputs<'_>, desired: &Desired<'_>) -> Self {
        let parsed = desired.parsed();
        let mut plan = Self::default();
        if !parsed.is_deleting() {
            plan.warnings.clone_from(&parsed.warnings);
        }
        match &desired.state {
            DesiredState::Model(model) => {
                plan.model = Some(Arc::clone(model));
                plan.warnings.extend(model.warnings.iter().cloned());
                plan.pools = model.pools().map(|spec| PoolKey { lb: model.lb, spec: spec.clone() }).collect();
                if model.frontends.iter().any(|frontend| frontend.next_pool.is_some()) {
                    plan.pending.insert(Pending::Settings);
                }
                if model::needs_vm_addresses(inputs, desired.record, inputs.azure.load_balancer(model.lb)) {
                    plan.add(Finding::WaitsForRead(Pending::Settings, Query::VmAddresses));
                }
            }
            DesiredState::Removed => {}
            DesiredState::Unchanged(blocked) => plan.add(Finding::Blocked(blocked.clone())),
        }
        if !parsed.is_deleting() {
            plan.add_pools_in_use(inputs, desired);
        }
        plan
    }

    /// The pools of rules that cannot change just now, such as a frozen Service's, go on following the Nodes.
    fn add_pools_in_use(&mut self, inputs: &Inputs<'_>, desired: &Desired<'_>) {
        let parsed = desired.parsed();
        for index in inputs.azure.load_balancers() {
            for name in index.rules_of(&parsed.name_prefix).flat_map(pools_of) {
                if self.pools.iter().any(|key| key.lb == index.lb && key.spec.name == name) {
                    continue;
                }
                let is_own = |family: &&_| {
                    inputs.settings.is_multiple()
                        && names::local_pool(&parsed.service, **family).as_ref() == Some(&name)
                };
                let of_nodes = inputs.settings.cluster_pool_family(&name).map(|family| (family, PoolMembers::Nodes));
                let own = || {
                    Some((
                        *parsed.service.ip_families().iter().find(is_own)?,
                        PoolMembers::Endpoints(parsed.key.clone()),
                    ))
                };
                // Only a Local Service has its endpoints watched.
                let Some((family, members)) = of_nodes.or_else(|| if parsed.service.is_local() { own() } else { None })
                else {
                    continue;
                };
                self.pools.push(PoolKey { lb: index.lb, spec: PoolSpec { name, family, members } });
            }
        }
    }

    fn add(&mut self, finding: Finding) {
        match finding {
            Finding::Waits(pending) => {
                self.pending.insert(pending);
            }
            Finding::WaitsForOthers(pending, query) => {
                self.pending.insert(pending);
                self.recheck.get_or_insert(query);
            }
            Finding::WaitsForRead(pending, query) => {
                self.pending.insert(pending);
                self.reads.push(query);
            }
            Finding::Blocked(blocked) => {
                self.pending.extend(blocked.pending());
                match blocked {
                    Blocked::NeedsFinalizer | Blocked::NeedsNamespace => {}
                    Blocked::Unread(query) => self.reads.push(query),
                    Blocked::Frozen { problem, recheck } if self.problem.is_none() => {
                        self.problem = Some(problem);
                        self.recheck = recheck;
                    }
                    Blocked::Frozen { .. } => {}
                }
            }
            Finding::Warning(warning) if !self.warnings.contains(&warning) => self.warnings.push(warning),
            Finding::Warning(_) => {}
        }
    }
}
