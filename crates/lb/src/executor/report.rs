//! Works out where each Service stands, and what the engine's caller is told.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Cause, ResourceId};

use super::{Engine, Failures};
use crate::{
    Failure, FailureKind, IdentityMismatch, OperationKind, Orphan, Pending, Progress, Service, ServiceStatus, Uid,
    diff::backend_pool::EmptyPool,
    planner::{Identity, Plan},
    status,
};

/// What is new since the last reconcile.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ReconcileResult {
    /// The statuses that have changed.
    pub changed: Vec<ServiceStatus>,
    /// The Services that have no status any more. One may be in `changed` too, with its last.
    pub removed: Vec<Uid>,
    /// The writes that have ended.
    pub writes: Vec<FinishedWrite>,
    /// The public IPs that have become the user's.
    pub retained: Vec<RetainedPublicIp>,
    /// The writes that the guard has stopped.
    pub guard_refusals: Vec<GuardRefusal>,
    /// The Nodes that have failed to join or leave a pool.
    pub node_failures: Vec<NodeFailure>,
    /// Why nothing is written, for as long as that holds.
    pub identity_mismatch: Option<IdentityMismatch>,
}

/// A write that has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FinishedWrite {
    /// What the write was for.
    pub kind: OperationKind,
    /// What was written, and for whom.
    pub cause: Cause,
    /// How long the write took, including Azure's asynchronous operation.
    pub took: Duration,
    /// No Service or Node has changed since all was last as it should be, so the write undoes drift.
    pub is_repair: bool,
    /// Whether the write failed.
    pub has_failed: bool,
}

/// A public IP that was kept for `azure-pip-retain`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RetainedPublicIp {
    /// The Service that had it.
    pub service: Arc<Service>,
    /// The public IP's id.
    pub id: ResourceId,
}

/// A write that the guard has stopped. Each is a fault in this program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GuardRefusal {
    /// What the write was for.
    pub kind: OperationKind,
    /// Why the guard refused the write.
    pub failure: Failure,
}

/// A Node whose VM cannot join or leave a pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeFailure {
    /// The Node's name.
    pub node: Arc<str>,
    /// Why Azure refused the change, or why it was not sent.
    pub failure: Failure,
}

#[derive(Debug, Default)]
pub(super) struct Reporter {
    result: ReconcileResult,
    statuses: HashMap<Uid, ServiceStatus>,
    /// The Services whose status is neither complete nor frozen.
    unfinished: HashSet<Uid>,
    /// The Services that had a failure in the last reconcile.
    failing: HashSet<Uid>,
    identity: Option<Identity>,
    /// Azure has matched the Services and Nodes since those last changed.
    is_settled: bool,
    orphans: BTreeSet<Orphan>,
    are_orphans_outdated: bool,
}

impl Reporter {
    pub(super) fn take_result(&mut self) -> ReconcileResult {
        std::mem::take(&mut self.result)
    }

    pub(super) fn statuses(&self) -> impl Iterator<Item = &ServiceStatus> {
        self.statuses.values()
    }

    pub(super) fn orphans(&self) -> &BTreeSet<Orphan> {
        &self.orphans
    }

    pub(super) fn outdate_orphans(&mut self) {
        self.are_orphans_outdated = true;
    }

    pub(super) fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub(super) fn unsettle(&mut self) {
        self.is_settled = false;
        self.are_orphans_outdated = true;
    }

    pub(super) fn write_finished(&mut self, write: FinishedWrite) {
        self.result.writes.push(write);
    }

    pub(super) fn retained(&mut self, service: Arc<Service>, id: ResourceId) {
        self.result.retained.push(RetainedPublicIp { service, id });
    }

    pub(super) fn node_failed(&mut self, failure: NodeFailure) {
        self.result.node_failures.push(failure);
    }

    pub(super) fn guard_refused(&mut self, kind: OperationKind, cause: &Cause, failure: &Failure) {
        tracing::error!(%cause, %failure, "The guard refused a write");
        self.result.guard_refusals.push(GuardRefusal { kind, failure: failure.clone() });
    }

    pub(super) fn remove(&mut self, uid: &Uid) {
        self.unfinished.remove(uid);
        self.are_orphans_outdated = true;
        if self.statuses.remove(uid).is_some() {
            self.result.removed.push(uid.clone());
        }
    }

    fn set(&mut self, status: ServiceStatus) {
        let uid = status.service.uid.clone();
        if self.statuses.get(&uid) == Some(&status) {
            return;
        }
        if status.is_complete() || status.is_frozen() {
            self.unfinished.remove(&uid);
        } else {
            self.unfinished.insert(uid.clone());
        }
        self.result.removed.retain(|removed| *removed != uid);
        self.result.changed.push(status.clone());
        self.statuses.insert(uid, status);
    }
}

impl Engine {
    /// A write that failed drops out of the plan while its resource is read, and its Services must go on showing the
    /// failure meanwhile.
    pub(super) fn keep_failures_during_reads(&self, plan: &Plan, failures: &mut Failures) {
        if self.reporter.failing.is_empty() {
            return;
        }
        for uid in plan.reads.values().flatten().filter(|uid| self.reporter.failing.contains(uid)) {
            let Some(status) = self.reporter.statuses.get(uid) else { continue };
            let is_same_request = self
                .planner
                .inputs()
                .services
                .get(uid)
                .is_some_and(|record| record.parsed.service.is_same_request(&status.service));
            if let Some(failure) =
                status.failure.as_ref().filter(|failure| is_same_request && failure.kind == FailureKind::Azure)
            {
                failures.add([uid], failure);
            }
        }
    }

    pub(super) fn report(&mut self, plan: Plan, failures: Failures) {
        let Plan { identity, mut changed, .. } = plan;
        if self.reporter.identity.as_ref() != Some(&identity) {
            changed.extend(self.reporter.statuses.keys().cloned());
            if let Identity::Mismatch(mismatch) = &identity {
                tracing::error!("{mismatch}");
            }
        }
        let failing = failures.0.keys().cloned().collect();
        changed.extend(std::mem::replace(&mut self.reporter.failing, failing));
        changed.extend(failures.0.keys().chain(self.planner.rechecks().keys()).cloned());
        for uid in changed {
            if let Some(status) = self.status(&uid, &identity, failures.0.get(&uid))
                && !self.is_released(&uid)
            {
                self.reporter.set(status);
            }
        }
        self.let_gone_services_go(&identity);

        if self.queue.len() == 0 && !self.planner.is_outdated() {
            self.reporter.is_settled |= self.reporter.unfinished.is_empty() && !self.member_sync.is_busy();
            if identity == Identity::Matches && self.planner.has_read_basics() {
                self.find_orphans();
            }
        }
        if let Identity::Mismatch(mismatch) = &identity {
            self.reporter.result.identity_mismatch = Some(mismatch.clone());
        }
        self.reporter.identity = Some(identity);
    }

    /// `failure` is that of a read or a write which the Service waits for.
    fn status(&self, uid: &Uid, identity: &Identity, failure: Option<&Failure>) -> Option<ServiceStatus> {
        let inputs = self.planner.inputs();
        let record = inputs.services.get(uid)?;
        let service = &record.parsed.service;
        let plan = self.planner.service_plan(uid)?;
        let mut pending = plan.pending.clone();
        let mut failure = failure.cloned();

        // No Service is blamed on what was read before it changed: a user may have made an address just before naming it.
        let is_read = plan
            .recheck
            .as_ref()
            .zip(self.changes.requested_at(uid))
            .is_none_or(|(query, since)| self.refresher.is_read_since(query, since));
        match &plan.problem {
            Some(problem) if is_read => failure = Some(Failure::new(FailureKind::Frozen, problem)),
            Some(_) => {
                pending.insert(Pending::Read);
            }
            None => {}
        }
        if let Some((key, state)) = self.planner.empty_pool_of(uid) {
            pending.insert(Pending::PoolMembers);
            if let EmptyPool::Unfillable(why) = state {
                let message = format!("backend pool {} has no member, since {why}", key.spec.name);
                failure.get_or_insert_with(|| Failure::new(FailureKind::NoMembers, message));
            }
        }
        match identity {
            Identity::Mismatch(mismatch) => failure = Some(Failure::new(FailureKind::ClusterIdentity, mismatch)),
            Identity::Unread(_) if service.stage == crate::Stage::Deleting => {
                pending.insert(Pending::Read);
            }
            Identity::Unread(_) | Identity::Matches => {}
        }
        Some(ServiceStatus {
            progress: status::progress(service.stage, plan.model.as_deref(), &pending, failure.as_ref()),
            service: Arc::clone(service),
            model: plan.model.clone(),
            to_report: record.to_report(inputs.settings, inputs.azure),
            pending,
            failure,
            warnings: self.planner.warnings_of(uid),
        })
    }

    /// The record of a Service that is gone is the evidence for its removals. It stays while a deletion may yet turn out to have
    /// failed, while a public IP of the Service may yet be found, and while it has the last frontend of a load balancer that must stay.
    fn let_gone_services_go(&mut self, identity: &Identity) {
        for uid in self.changes.gone() {
            if self.status(&uid, identity, None).is_some_and(|status| status.progress != Progress::Cleared) {
                continue;
            }
            if !self.is_released(&uid) {
                self.changes.release(&uid);
                self.reporter.remove(&uid);
            }
            let inputs = self.planner.inputs();
            let is_needed = inputs.services.get(&uid).is_some_and(|record| {
                record.has_last_frontend(inputs.azure) || self.absence.may_yet_find_public_ip_of(&record.parsed)
            });
            if !is_needed && self.past_writes.are_deletions_verified() {
                self.drop_service(&uid);
            }
        }
    }

    fn find_orphans(&mut self) {
        if !std::mem::take(&mut self.reporter.are_orphans_outdated) {
            return;
        }
        let statuses = &self.reporter.statuses;
        let orphans = self.planner.orphans(|record| {
            statuses.get(record.parsed.uid()).is_none_or(|status| status.progress == Progress::Cleared)
        });
        for orphan in orphans.difference(&self.reporter.orphans) {
            tracing::warn!(resource = %orphan, "This looks like a Service's, and no Service matches it; it stays until `cloud-controller-manager prune --yes`");
        }
        self.reporter.orphans = orphans;
    }
}
