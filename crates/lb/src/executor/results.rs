//! Takes in the reads and writes that have ended.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use azure_ccm_arm::{self as arm, Error, Fault, Kind, ResourceId};
use tokio::{task::JoinSet, time::Instant};

use super::{
    Engine, FinishedWrite,
    azure::{Reading, Written, path_of, short_name},
    backoff::{Reason, Scope, Task, is_refusal},
    bisect::Blame,
    queue::{Finished, RunningRead, RunningWrite},
};
use crate::{
    Failure, FailureKind, Uid,
    actual::{Presence, Query},
    operation::{Action, Operation, OperationKind, Request},
    settings::LbId,
};

/// How long a list may go on showing a load balancer that we deleted.
const DELETION_MEMORY: Duration = Duration::from_mins(5);

/// What is remembered of writes that have ended.
#[derive(Debug, Default)]
pub(super) struct PastWrites {
    /// Resources that a PUT has made or changed, and that have not been read since.
    put: HashSet<Query>,
    deleted_at: HashMap<LbId, Instant>,
    /// Deletions that only a 404 has shown so far. Their operations are followed to the end.
    verifications: JoinSet<(Query, Result<(), Error>)>,
    /// Resources whose deletion may have failed, and that have not been read since.
    failed_deletions: HashSet<Query>,
}

impl PastWrites {
    /// Whether one 404 is too little to say that a resource which we do not hold is absent.
    pub(super) fn may_exist(&self, resource: &Query) -> bool {
        self.put.contains(resource) || self.failed_deletions.contains(resource)
    }

    pub(super) fn was_just_deleted(&self, lb: LbId) -> bool {
        self.deleted_at.get(&lb).is_some_and(|time| time.elapsed() < DELETION_MEMORY)
    }

    pub(super) fn are_deletions_verified(&self) -> bool {
        self.verifications.is_empty() && self.failed_deletions.is_empty()
    }

    /// Waits for the operation of a deletion to end. This is safe to cancel, and gives `None` at once if no deletion is
    /// being followed.
    pub(super) async fn next_verified(&mut self) -> Option<(Query, Result<(), Error>)> {
        self.verifications.join_next().await?.ok()
    }
}

fn azure_failure(action: &str, error: &Error) -> Failure {
    let code = error.fault().map(|fault| fault.code.clone());
    Failure { code, ..Failure::new(FailureKind::Azure, format!("cannot {action}: {error}")) }
}

fn may_have_taken_effect(written: &Result<Written, Error>) -> bool {
    match written {
        Err(Error::Throttled { .. } | Error::Changed(_)) => false,
        // An operation that has failed may have done a part of its work.
        Err(error) => !is_refusal(error) || matches!(error, Error::Failed(_)),
        Ok(_) => true,
    }
}

fn absent(resource: &Query) -> Option<Reading> {
    match resource {
        Query::LoadBalancer(_) => Some(Reading::LoadBalancer(Presence::Absent)),
        Query::PublicIp(_) => Some(Reading::PublicIp(Presence::Absent)),
        Query::PrivateLink(_) => Some(Reading::PrivateLink(Presence::Absent)),
        _ => None,
    }
}

impl Engine {
    pub(super) fn finish(&mut self, finished: Finished) {
        match finished {
            Finished::Read(query, running, reading) => self.read_finished(query, running, reading),
            Finished::Write(running, written) => self.write_finished(running, written),
        }
    }

    fn read_finished(&mut self, query: Query, running: RunningRead, reading: Result<Reading, Error>) {
        let task = Task::Read(query.clone());
        let action = format!("read {}", short_name(&path_of(&self.azure.settings, &query)));
        match reading {
            Ok(reading) => {
                let failure =
                    || Failure::new(FailureKind::Azure, format!("cannot {action} in a state that can be acted on"));
                self.backoff.succeeded(&task, Scope::Task, running.waiters, failure);
                self.observe(&query, reading, running.began);
            }
            Err(error) => {
                tracing::warn!(action, %error, "A read failed");
                self.backoff.failed(&task, running.waiters, &error, azure_failure(&action, &error));
                self.refresher.invalidate(query);
            }
        }
    }

    pub(super) fn observe(&mut self, query: &Query, reading: Reading, began: Instant) {
        let unused_pools = self.unused_nic_pools(query);
        for observation in self.refresher.observations(&self.planner.inputs(), &mut self.absence, query, reading, began)
        {
            self.planner.observe(observation);
        }
        self.past_writes.put.remove(query);
        self.past_writes.failed_deletions.remove(query);
        self.planner.end_write(query);
        self.reporter.outdate_orphans();
        match query {
            Query::LoadBalancer(lb) => {
                self.load_balancer_read(*lb);
                self.confirm_pools_that_came_into_use(*lb, unused_pools);
            }
            Query::VmAddresses => self.guard.nodes_changed(),
            _ => {}
        }
    }

    fn write_finished(&mut self, running: RunningWrite, written: Result<Written, Error>) {
        let operation = &running.operation;
        let resource = &operation.resource;
        if may_have_taken_effect(&written) {
            self.absence.written(resource);
            if self.is_creation(operation) && !matches!(written, Ok(Written::Outdated)) {
                self.absence.may_be_made(resource);
            }
            if let Action::Send(Request::PutPool { id, body, .. }) = &operation.action {
                self.planner.pool_may_be_written(id, body);
            }
        }
        // A write whose answer was lost may be the only one, and the user must learn the public IP's name all the same.
        if operation.kind == OperationKind::RetainPublicIp && matches!(written, Ok(_) | Err(Error::UnknownOutcome(_))) {
            for record in running.services.iter().filter_map(|service| self.planner.inputs().services.get(&service.uid))
            {
                self.reporter.retained(record.parsed.service.clone(), path_of(&self.azure.settings, resource));
            }
        }
        // Azure has given the load balancer a new ETag.
        if let Some(lb) = operation.blocks.filter(|lb| !self.queue.is_blocked(*lb)) {
            self.refresher.invalidate(Query::LoadBalancer(lb));
        }
        if !matches!(written, Ok(Written::Outdated)) {
            self.reporter.write_finished(FinishedWrite {
                kind: operation.kind,
                cause: running.cause.clone(),
                took: running.began.elapsed(),
                is_repair: self.reporter.is_settled(),
                has_failed: written.is_err(),
            });
        }
        match written {
            Ok(Written::Outdated) => {
                self.repeat_bisect(&running);
                self.refresher.invalidate(resource.clone());
            }
            Ok(Written::Read(reading)) => {
                self.write_succeeded(&running);
                self.observe(resource, reading, Instant::now());
            }
            Ok(Written::Unread) => {
                self.write_succeeded(&running);
                if !operation.kind.is_deletion() {
                    self.past_writes.put.insert(resource.clone());
                }
                self.refresher.invalidate(resource.clone());
            }
            Ok(Written::Deleted(unverified)) => {
                self.write_succeeded(&running);
                self.deleted(resource, unverified);
            }
            Err(error) => {
                self.write_failed(&running, &error);
                let is_put =
                    matches!(operation.kind, OperationKind::WriteLoadBalancer | OperationKind::WritePrivateLink);
                if is_put && matches!(error, Error::UnknownOutcome(_) | Error::Failed(_)) {
                    self.past_writes.put.insert(resource.clone());
                }
                // Azure does nothing for a request that it throttles.
                if matches!(error, Error::Throttled { .. }) && operation.kind != OperationKind::DeletePrivateLink {
                    self.planner.end_write(resource);
                } else {
                    self.refresher.invalidate(resource.clone());
                }
            }
        }
    }

    fn is_creation(&self, operation: &Operation) -> bool {
        match (&operation.action, &operation.resource) {
            (Action::Send(Request::PutPrivateLink(_)), Query::PrivateLink(id)) => {
                self.planner.inputs().azure.private_links.get(id).is_none()
            }
            _ => operation.kind == OperationKind::CreatePublicIp || operation.creates_load_balancer(),
        }
    }

    pub(super) fn deleted(&mut self, resource: &Query, unverified: Option<Box<arm::Operation>>) {
        if let Some(operation) = unverified {
            let resource = resource.clone();
            self.past_writes.verifications.spawn(async move { (resource, operation.finish().await) });
        }
        if let Query::LoadBalancer(lb) = resource {
            self.past_writes.deleted_at.insert(*lb, Instant::now());
        }
        self.absence.deleted(resource);
        match absent(resource) {
            Some(reading) => self.observe(resource, reading, Instant::now()),
            None => self.refresher.invalidate(resource.clone()),
        }
    }

    pub(super) fn deletion_verified(&mut self, resource: Query, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            let path = path_of(&self.azure.settings, &resource);
            tracing::warn!(resource = %path, %error, "A deletion that seemed done may have failed, so the resource is read again");
            self.past_writes.failed_deletions.insert(resource.clone());
            self.refresher.invalidate(resource);
        }
    }

    fn write_succeeded(&mut self, running: &RunningWrite) {
        let operation = &running.operation;
        let task = Task::of(operation);
        let undone = || {
            let action = &running.cause.action;
            Failure::new(
                FailureKind::Azure,
                format!(
                    "Azure accepts each request to {action}, and something undoes it; look for a policy or another controller"
                ),
            )
        };
        self.unkept.written(operation, &running.services);
        self.pool_written(operation);
        if !operation.is_batch() || (running.services.is_empty() && !running.is_bisecting) {
            self.backoff.succeeded(&task, Scope::Task, running.uids(), undone);
            return;
        }
        self.backoff.clear(&task);
        for uid in running.uids() {
            self.backoff.succeeded(&task, Scope::Service(uid), Vec::new(), undone);
        }
    }

    fn write_failed(&mut self, running: &RunningWrite, error: &Error) {
        let operation = &running.operation;
        let task = Task::of(operation);
        tracing::warn!(action = running.cause.action, %error, "A write failed");
        let failure = azure_failure(&running.cause.action, error);
        let named = error.fault().map(Fault::named_ids).unwrap_or_default();
        if is_refusal(error) || matches!(error, Error::Busy { .. }) {
            self.invalidate_causes(running, error, &named);
        }
        if !is_refusal(error) {
            self.repeat_bisect(running);
        } else if operation.is_batch() && !running.services.is_empty() {
            let named = match &operation.action {
                Action::LoadBalancerBatch(batch) => batch.concerned_with(&named),
                Action::NsgBatch(batch) => batch.concerned_with(&named),
                Action::Send(_) => Vec::new(),
            };
            self.batch_refused(running, named, !operation.creates_load_balancer(), &failure);
            return;
        } else {
            self.bisect.end(&task);
            if self.give_up_denied_tags(operation, error) {
                return;
            }
        }
        self.backoff.failed(&task, running.uids(), error, failure);
    }

    /// For a refused write that had no Service's part. If a policy has denied its tags, later batches leave the tags alone.
    fn give_up_denied_tags(&mut self, operation: &Operation, error: &Error) -> bool {
        let is_denied =
            operation.is_batch() && error.fault().is_some_and(|fault| fault.has_code("RequestDisallowedByPolicy"));
        let (true, Some(tags)) = (is_denied, operation.cosmetic) else { return false };
        let resource = path_of(&self.azure.settings, &operation.resource);
        tracing::warn!(%resource, "A policy denies the configured tags, so the resource keeps the tags that it has");
        self.planner.accept(operation.resource.clone(), tags, operation.affected());
        true
    }

    /// Backs off from a write that was never sent, since the guard refused it or it would pass one of Azure's limits.
    pub(super) fn refused_here(&mut self, running: &RunningWrite, failure: Failure) {
        if running.operation.is_batch() && !running.services.is_empty() {
            self.batch_refused(running, Vec::new(), false, &failure);
        } else {
            let task = Task::of(&running.operation);
            self.bisect.end(&task);
            self.backoff.refused(&task, Scope::Task, running.uids(), Reason::Refused, failure.clone());
        }
        if failure.kind == FailureKind::Guard {
            self.reporter.guard_refused(running.operation.kind, &running.cause, &failure);
        }
        self.debounce();
    }

    fn batch_refused(&mut self, running: &RunningWrite, named: Vec<Uid>, tries_no_change: bool, failure: &Failure) {
        let task = Task::of(&running.operation);
        let (blamed, reason) = match self.bisect.refused(&task, running.uids(), named, tries_no_change) {
            // The resource may refuse every write, and then its attempts go on being counted, so that the waits grow.
            Blame::NobodyYet => return,
            Blame::Culprits(culprits) => (culprits, Reason::Refused),
            Blame::Suspects(suspects) => (suspects, Reason::RefusedWithOthers),
        };
        self.backoff.clear(&task);
        for uid in blamed {
            self.backoff.refused(&task, Scope::Service(uid), Vec::new(), reason, failure.clone());
        }
    }

    fn repeat_bisect(&mut self, running: &RunningWrite) {
        if running.is_bisecting {
            self.bisect.repeat(&Task::of(&running.operation), running.uids());
        }
    }

    /// A refusal often means that something else is not as it was last read.
    fn invalidate_causes(&mut self, running: &RunningWrite, error: &Error, named: &[ResourceId]) {
        let operation = &running.operation;
        let inputs = self.planner.inputs();
        let azure = inputs.azure;
        let mut stale = Vec::new();
        for id in named {
            match id.kind() {
                Some(Kind::PublicIPAddress) if azure.public_ips.get(id).is_some() => {
                    stale.push(Query::PublicIp(id.clone()))
                }
                // A subnet that no Service names any more can still hold up a load balancer that has a frontend in it.
                Some(Kind::Subnet) if azure.subnets.contains_key(id) || azure.has_frontend_in(id) => {
                    stale.push(Query::Subnet(id.clone()))
                }
                Some(Kind::PrivateLinkService) => stale.push(Query::PrivateLink(id.clone())),
                _ if operation.kind == OperationKind::DeletePublicIp => {
                    stale.extend(inputs.settings.load_balancer_of(id).map(Query::LoadBalancer));
                }
                _ => {}
            }
        }
        let is_internal = matches!(operation.resource, Query::LoadBalancer(lb) if lb.internal);
        if is_refusal(error) && (is_internal || operation.kind == OperationKind::WritePrivateLink) {
            stale.extend(azure.subnets.keys().cloned().map(Query::Subnet));
        }
        if error.fault().is_some_and(|fault| fault.has_code("CannotDeleteLoadBalancerWithPrivateLinkService")) {
            stale.extend(azure.private_links.listings().map(|(group, _)| Query::PrivateLinks(group.clone())));
        }
        stale.into_iter().for_each(|query| self.refresher.invalidate(query));
        if let Query::LoadBalancer(lb) = operation.resource
            && is_refusal(error)
            && matches!(operation.kind, OperationKind::DeleteLoadBalancer | OperationKind::WriteClusterPool)
        {
            self.pools.note_named(named);
            self.look_for_hidden_members(lb);
        }
    }
}
