//! Picks the operations that can start, shows them to the guard, and starts them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Call, Cause, Priority};
use tokio::time::Instant;

use super::{
    Engine, Failures,
    azure::{MAX_QUEUE_WAIT, WriteOptions, path_of, short_name},
    backoff::{Reason, Scope, Task},
    guard::Proposal,
    queue::RunningWrite,
};
use crate::{
    Failure, FailureKind, Uid,
    actual::Query,
    operation::{Action, Operation, OperationKind, Request, Requester, Urgency},
    planner::Plan,
    problem::Problem,
    settings::LbId,
};

const MAX_RUNNING_PUBLIC_IP_WRITES: usize = 100;
/// After this long the Services that wait for an operation are told of it, and others stop waiting for them.
const SLOW_OPERATION: Duration = Duration::from_mins(2);
/// While public IPs are being made, a batch waits for more Services: this long, and a little more for each public IP.
/// Public IPs that are asked for together end up to a second apart, and one that misses the batch costs a second write of it.
const MIN_BATCH_DELAY: Duration = Duration::from_millis(1300);
const BATCH_DELAY_PER_PUBLIC_IP: Duration = Duration::from_millis(10);
const MAX_BATCH_DELAY: Duration = Duration::from_secs(5);
/// A write that has succeeded this often, and is still wanted, has its operation polled for the reason.
const SUSPICIOUS_REPEATS: u32 = 2;

/// Has the kinds of operation on one load balancer take turns, so that none starves.
#[derive(Debug, Default)]
pub(super) struct Fairness {
    last_started: HashMap<(LbId, OperationKind), Instant>,
    /// Since when each batch has been waiting for more Services.
    gathering_since: HashMap<Query, Instant>,
}

/// An operation that is not backing off.
struct Candidate<'a> {
    operation: &'a Arc<Operation>,
    task: Task,
    /// For a batch: the Services whose parts may be written.
    ready: ReadyServices,
    repeats: u32,
}

/// Services that were refused before are never put in one batch with others.
#[derive(Default)]
struct ReadyServices {
    fresh: Vec<Uid>,
    /// Services that are backing off because their writes were undone. They start no write, but join one that others
    /// start: a change that needs two Services would never be made if their backoffs ended at different times.
    repeated: Vec<Uid>,
    refused_with_others: Vec<Uid>,
    culprits: Vec<(Instant, Uid)>,
}

/// What one reconcile has picked so far.
#[derive(Default)]
struct Picks {
    writes: Vec<(RunningWrite, Request, u32)>,
    resources: HashSet<Query>,
    /// Load balancers that a picked operation blocks.
    blocked: HashSet<LbId>,
    /// Load balancers whose write waits for the operations that block it to end.
    waiting: HashSet<LbId>,
    public_ip_writes: usize,
}

fn load_balancer_of(operation: &Operation) -> Option<LbId> {
    match operation.resource {
        Query::LoadBalancer(lb) => Some(lb),
        _ => operation.blocks,
    }
}

fn needs_upkeep(operation: &Operation) -> bool {
    match &operation.action {
        Action::LoadBalancerBatch(batch) => batch.needs_upkeep,
        Action::NsgBatch(batch) => batch.needs_upkeep,
        Action::Send(_) => false,
    }
}

fn request(operation: &Operation, chosen: &HashSet<&Uid>) -> Result<Request, Problem> {
    match &operation.action {
        Action::Send(request) => Ok(request.clone()),
        Action::LoadBalancerBatch(batch) => Ok(batch.request(chosen)),
        Action::NsgBatch(batch) => batch.request(chosen),
    }
}

fn verb(kind: OperationKind) -> &'static str {
    match kind {
        OperationKind::CreatePublicIp => "create",
        OperationKind::RetainPublicIp => "retain",
        _ if kind.is_deletion() => "delete",
        OperationKind::MigratePool => "migrate a pool of",
        _ => "write",
    }
}

impl Engine {
    pub(super) fn start_writes(&mut self, plan: &Plan, failures: &mut Failures) {
        self.report_slow_writes(failures);
        let mut candidates: Vec<_> =
            plan.operations.iter().filter_map(|operation| self.candidate(operation, failures)).collect();
        // A batch drops out of the plan while something that it needs is read.
        if plan.reads.is_empty() {
            self.bisect.retain(|task| {
                plan.operations.iter().any(|operation| operation.is_batch() && Task::of(operation) == *task)
            });
        }
        self.fairness
            .gathering_since
            .retain(|resource, _| candidates.iter().any(|candidate| candidate.operation.resource == *resource));
        candidates.sort_by_key(|Candidate { operation, .. }| {
            let last_started =
                load_balancer_of(operation).and_then(|lb| self.fairness.last_started.get(&(lb, operation.kind)));
            (operation.urgency != Urgency::Urgent, last_started.copied(), operation.urgency)
        });
        let creations =
            candidates.iter().filter(|candidate| candidate.operation.kind == OperationKind::CreatePublicIp).count();

        let public_ip_writes =
            self.queue.writes().filter(|write| matches!(write.operation.resource, Query::PublicIp(_))).count();
        let mut picks = Picks { public_ip_writes, ..Picks::default() };
        for candidate in candidates {
            if self.is_free(candidate.operation, &mut picks) && !self.is_gathering(&candidate, creations) {
                self.pick(candidate, &mut picks);
            }
        }

        let proposals: Vec<_> = picks.writes.iter().map(|(_, request, _)| Proposal::Request(request)).collect();
        let refusals = self.guard.check(&self.planner.inputs(), &proposals);
        for ((running, request, repeats), refusal) in picks.writes.into_iter().zip(refusals) {
            match refusal {
                Some(failure) => self.refused_here(&running, failure),
                None => self.start_write(running, request, repeats),
            }
        }
    }

    fn report_slow_writes(&mut self, failures: &mut Failures) {
        for write in self.queue.writes() {
            if self.timers.is_due(write.began + SLOW_OPERATION) {
                let message = format!("Azure has not finished the request to {} in two minutes", write.cause.action);
                let services = write.services.iter().map(|service| &service.uid).chain(&write.operation.waiters);
                failures.add(services, &Failure::new(FailureKind::Azure, message));
            }
        }
    }

    /// Looks up an operation's backoffs, and tells its Services of them.
    fn candidate<'a>(&mut self, operation: &'a Arc<Operation>, failures: &mut Failures) -> Option<Candidate<'a>> {
        let task = Task::of(operation);
        let attempts = self.backoff.want(&task, &Scope::Task).cloned();
        let mut repeats = attempts.as_ref().map_or(0, |attempts| attempts.repeats());
        let mut ready = ReadyServices::default();
        if operation.is_batch() {
            let suspects = self.bisect.suspects(&task);
            for Requester { uid, .. } in &operation.services {
                let own = self.backoff.want(&task, &Scope::Service(uid.clone()));
                if let Some(failure) = own.and_then(|own| own.failure()) {
                    failures.add([uid], failure);
                }
                repeats = repeats.max(own.map_or(0, |own| own.repeats()));
                match own.map(|own| (own.reason(), own.is_waiting(), own.retry_at())) {
                    _ if suspects.contains(uid) => {}
                    Some((Reason::Repeated, true, _)) => ready.repeated.push(uid.clone()),
                    Some((_, true, _)) => {}
                    Some((Reason::RefusedWithOthers, ..)) => ready.refused_with_others.push(uid.clone()),
                    Some((Reason::Refused, _, retry_at)) => ready.culprits.push((retry_at, uid.clone())),
                    _ => ready.fresh.push(uid.clone()),
                }
            }
        }
        if let Some(attempts) = attempts {
            // Upkeep that keeps being undone is no concern of the Services in a batch.
            let is_of_upkeep = operation.is_batch() && attempts.reason() == Reason::Repeated;
            match attempts.failure() {
                Some(failure) if is_of_upkeep => failures.add(&operation.waiters, failure),
                Some(failure) => failures.add(operation.affected(), failure),
                None => {}
            }
            if attempts.is_waiting() && (!is_of_upkeep || operation.services.is_empty()) {
                return None;
            }
        }
        Some(Candidate { operation, task, ready, repeats })
    }

    /// Whether nothing else is being done to the resource, or to the load balancer that Azure locks with it.
    fn is_free(&self, operation: &Operation, picks: &mut Picks) -> bool {
        let writes = self.planner.inputs().writes;
        let is_written = |resource: &Query| writes.is_writing(resource) || picks.resources.contains(resource);
        if self.queue.is_busy(&operation.resource) || is_written(&operation.resource) {
            return false;
        }
        if operation.blocks.is_some_and(|lb| is_written(&Query::LoadBalancer(lb)) || picks.waiting.contains(&lb)) {
            return false;
        }
        match operation.resource {
            Query::LoadBalancer(lb) if self.queue.is_blocked(lb) || picks.blocked.contains(&lb) => {
                picks.waiting.insert(lb);
                false
            }
            Query::LoadBalancer(lb) if operation.kind != OperationKind::WriteLoadBalancer => {
                operation.kind == OperationKind::WriteLocalPool
                    || !self.member_sync.is_joining(self.azure.settings.load_balancer_id(lb))
            }
            Query::PublicIp(_) => picks.public_ip_writes < MAX_RUNNING_PUBLIC_IP_WRITES,
            // Azure locks the whole virtual network for a subnet's write, and may cancel one write for the next.
            Query::Subnet(_) => {
                let running = self.queue.writes().map(|write| &write.operation.resource);
                !running.chain(&picks.resources).any(|resource| matches!(resource, Query::Subnet(_)))
            }
            _ => true,
        }
    }

    /// Whether a batch waits for the Services whose public IPs are about to be there, so that one write serves them all.
    fn is_gathering(&mut self, candidate: &Candidate<'_>, creations: usize) -> bool {
        let operation = candidate.operation;
        if creations == 0 || !operation.is_batch() || operation.urgency == Urgency::Urgent {
            return false;
        }
        let since = *self.fairness.gathering_since.entry(operation.resource.clone()).or_insert_with(Instant::now);
        let delay = MIN_BATCH_DELAY + BATCH_DELAY_PER_PUBLIC_IP * u32::try_from(creations).unwrap_or(u32::MAX);
        !self.timers.is_due_for_work(since + delay.min(MAX_BATCH_DELAY))
    }

    fn pick(&mut self, candidate: Candidate<'_>, picks: &mut Picks) {
        let Candidate { operation, task, ready, repeats } = candidate;
        let (chosen, is_bisecting) = if operation.is_batch() {
            let Some(batch) = self.choose_batch(operation, &task, ready) else { return };
            batch
        } else {
            (operation.services.iter().map(|service| service.uid.clone()).collect(), false)
        };
        let chosen: HashSet<_> = chosen.iter().collect();
        let services: Vec<_> =
            operation.services.iter().filter(|service| chosen.contains(&service.uid)).cloned().collect();
        let cause = self.cause(operation, &services);
        let running =
            RunningWrite { operation: Arc::clone(operation), services, is_bisecting, cause, began: Instant::now() };
        match request(operation, &chosen) {
            Ok(request) => {
                picks.resources.insert(operation.resource.clone());
                picks.blocked.extend(operation.blocks);
                picks.public_ip_writes += usize::from(matches!(operation.resource, Query::PublicIp(_)));
                picks.writes.push((running, request, repeats));
            }
            Err(problem) => self.refused_here(&running, Failure::new(FailureKind::Frozen, problem)),
        }
    }

    /// Gives the Services whose parts are written next, and whether that is to find a culprit.
    fn choose_batch(&mut self, operation: &Operation, task: &Task, ready: ReadyServices) -> Option<(Vec<Uid>, bool)> {
        let ReadyServices { mut fresh, repeated, refused_with_others, culprits } = ready;
        if fresh.is_empty() || operation.urgency != Urgency::Urgent {
            let is_wanting = |uid: &Uid| operation.services.iter().any(|service| service.uid == *uid);
            if let Some(batch) = self.bisect.next(task, !operation.creates_load_balancer(), is_wanting) {
                return Some((batch, true));
            }
        }
        if !fresh.is_empty() {
            fresh.extend(repeated);
        }
        let culprit = culprits.into_iter().min().map(|(_, uid)| uid).into_iter().collect();
        let batch = [fresh, refused_with_others, culprit].into_iter().find(|batch| !batch.is_empty());
        let is_upkeep_due = || {
            needs_upkeep(operation)
                && self.backoff.get(task, &Scope::Task).is_none_or(|attempts| !attempts.is_waiting())
        };
        batch.or_else(|| is_upkeep_due().then(Vec::new)).map(|batch| (batch, false))
    }

    fn cause(&self, operation: &Operation, services: &[Requester]) -> Cause {
        let inputs = self.planner.inputs();
        let (id, nodes) = match &operation.action {
            Action::Send(request @ Request::PutPool { nodes, .. }) => (request.id().clone(), &nodes[..]),
            _ => (path_of(inputs.settings, &operation.resource), &[][..]),
        };
        let records = services.iter().filter_map(|service| inputs.services.get(&service.uid));
        let objects = records.map(|record| Arc::from(record.parsed.key.as_str())).chain(nodes.iter().cloned());
        Cause::new(format!("{} {}", verb(operation.kind), short_name(&id)), objects)
    }

    fn start_write(&mut self, running: RunningWrite, request: Request, repeats: u32) {
        let operation = &running.operation;
        let azure = self.planner.inputs().azure;
        let mut options = WriteOptions {
            polls_operation: repeats >= SUSPICIOUS_REPEATS
                || self.unkept.was_written_before(operation, &running.services),
            ..WriteOptions::default()
        };
        match &operation.resource {
            Query::LoadBalancer(lb) => {
                options.was_deleted = self.past_writes.was_just_deleted(*lb);
                options.may_be_unlisted = self.absence.has_just_started();
            }
            Query::PublicIp(id) => {
                options.public_ip =
                    azure.public_ips.collection().presence(id).and_then(|found| found.document()).cloned()
            }
            Query::Nsg => options.nsg = azure.nsg().map(|nsg| Arc::clone(nsg.document())),
            _ => {}
        }
        let priority = if operation.urgency == Urgency::Urgent { Priority::Urgent } else { Priority::Normal };
        let call = Call::new(priority).max_queue_wait(MAX_QUEUE_WAIT).because(running.cause.clone());

        self.note_pool_write(&request);
        if let Some(lb) = load_balancer_of(operation) {
            self.fairness.last_started.insert((lb, operation.kind), Instant::now());
        }
        self.fairness.gathering_since.remove(&operation.resource);
        self.planner.begin_write(&operation.resource, operation.kind, &running.services);
        self.queue.start_write(running, self.azure.clone().write(request, options, call));
    }
}
