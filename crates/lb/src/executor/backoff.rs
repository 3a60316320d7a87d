//! Which reads and writes, and whose parts of a batch, have to wait after a failure.

use std::{collections::HashMap, time::Duration};

use azure_ccm_arm::{Error, ResourceId};
use azure_ccm_backoff::Backoff as Delays;
use tokio::time::Instant;

use crate::{
    Failure, Uid,
    actual::Query,
    operation::{Action, Operation, OperationKind, Request},
};

const AFTER_REFUSAL: Delays = Delays::new(Duration::from_secs(2), Duration::from_mins(5));
const AFTER_FAULT: Delays = Delays::new(Duration::from_millis(250), Duration::from_mins(1));
/// Transient faults in a row that users are not troubled with.
const QUIET_FAULTS: u32 = 3;
/// A wait that users are told of, whatever its cause.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// Writes in a row that may succeed and still leave something to write. One change of a Service takes up to four.
const MAX_REPEATS: u32 = 5;
/// A failure is remembered for this long after its task is no longer wanted, since a task can drop out of one plan.
const MEMORY: Duration = Duration::from_mins(1);

/// What makes two reads, or two writes, the same one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Task {
    Read(Query),
    Write { resource: Query, kind: OperationKind, pool: Option<ResourceId> },
}

/// Whether a backoff delays a whole read or write, or one Service's part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    Task,
    /// One Service's part of a batch.
    Service(Uid),
}

/// Why something backs off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// A transient error: the same request may succeed next time.
    Fault,
    /// A batch of several Services was refused, and the Service at fault is not known.
    RefusedWithOthers,
    /// The request was refused on its own, or the refusal of a batch named this Service.
    Refused,
    /// The request succeeded. If the same request is wanted again and again, something in Azure undoes it.
    Repeated,
}

/// The attempts in a row at one thing.
#[derive(Clone, Debug)]
pub(super) struct Attempts {
    reason: Reason,
    count: u32,
    /// How many of them were refused. Transient faults do not lengthen the wait after a refusal: a write that fails at the end of
    /// an outage leaves its resource in state `Failed`, which may block a whole load balancer.
    refusals: u32,
    retry_at: Instant,
    /// What users are told.
    failure: Option<Failure>,
}

#[derive(Debug)]
struct Entry {
    attempts: Attempts,
    /// The Services whose change ends the wait.
    services: Vec<Uid>,
    wanted_at: Instant,
    is_wanted: bool,
}

#[derive(Debug, Default)]
pub(super) struct Backoff(HashMap<Task, HashMap<Scope, Entry>>);

/// Whether sending the same again would get the same answer.
pub(super) fn is_refusal(error: &Error) -> bool {
    matches!(
        error,
        Error::Refused(_) | Error::Failed(_) | Error::Forbidden(_) | Error::NotFound { .. } | Error::Invalid(_)
    )
}

impl Task {
    pub(super) fn of(operation: &Operation) -> Self {
        let pool = match &operation.action {
            Action::Send(Request::PutPool { id, .. }) => Some(id.clone()),
            _ => None,
        };
        Self::Write { resource: operation.resource.clone(), kind: operation.kind, pool }
    }
}

impl Attempts {
    /// The attempts after one more has ended for `reason`. Successes and failures are counted apart.
    fn next(before: Option<&Self>, reason: Reason) -> Self {
        let is_same_series = |before: &&Self| (before.reason == Reason::Repeated) == (reason == Reason::Repeated);
        let (count, refusals) = before.filter(is_same_series).map_or((0, 0), |before| (before.count, before.refusals));
        Self { reason, count: count + 1, refusals, retry_at: Instant::now(), failure: None }
    }

    pub(super) fn after_refusal(before: Option<&Self>, reason: Reason, failure: Failure) -> Self {
        let mut attempts = Self::next(before, reason);
        attempts.retry_at += AFTER_REFUSAL.delay(attempts.refusals);
        attempts.refusals += 1;
        attempts.failure = Some(failure);
        attempts
    }

    pub(super) fn after_error(before: Option<&Self>, error: &Error, failure: Failure) -> Self {
        if is_refusal(error) {
            return Self::after_refusal(before, Reason::Refused, failure);
        }
        let mut attempts = Self::next(before, Reason::Fault);
        let wait = match error {
            Error::Changed(_) if attempts.count == 1 => Duration::ZERO,
            // The budget knows when there is room again.
            Error::Throttled { .. } => error.min_wait().max(AFTER_FAULT.delay(0)),
            _ => error.min_wait().max(AFTER_FAULT.delay(attempts.count - 1)),
        };
        attempts.retry_at += wait;
        if attempts.count > QUIET_FAULTS || wait > LONG_WAIT || matches!(error, Error::SignIn(_)) {
            attempts.failure = Some(failure);
        }
        attempts
    }

    /// The first `free` successes in a row call for no wait.
    pub(super) fn after_success(before: Option<&Self>, free: u32, failure: impl FnOnce() -> Failure) -> Self {
        let mut attempts = Self::next(before, Reason::Repeated);
        if let Some(waits) = attempts.count.checked_sub(free + 1) {
            attempts.retry_at += AFTER_REFUSAL.delay(waits);
        }
        if attempts.count >= MAX_REPEATS {
            attempts.failure = Some(failure());
        }
        attempts
    }

    pub(super) fn reason(&self) -> Reason {
        self.reason
    }

    pub(super) fn repeats(&self) -> u32 {
        if self.reason == Reason::Repeated { self.count } else { 0 }
    }

    pub(super) fn retry_at(&self) -> Instant {
        self.retry_at
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.retry_at > Instant::now()
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }
}

impl Backoff {
    pub(super) fn get(&self, task: &Task, scope: &Scope) -> Option<&Attempts> {
        Some(&self.0.get(task)?.get(scope)?.attempts)
    }

    /// Looks up the attempts at something, and notes that it is still wanted.
    pub(super) fn want(&mut self, task: &Task, scope: &Scope) -> Option<&Attempts> {
        if self.0.is_empty() {
            return None;
        }
        let entry = self.0.get_mut(task)?.get_mut(scope)?;
        entry.is_wanted = true;
        entry.wanted_at = Instant::now();
        Some(&entry.attempts)
    }

    /// Forgets what the last plan did not want. Gives the time at which the next wait ends.
    pub(super) fn sweep(&mut self) -> Option<Instant> {
        let mut retries = Vec::new();
        self.0.retain(|_, entries| {
            entries.retain(|_, entry| {
                let is_wanted = std::mem::take(&mut entry.is_wanted);
                if is_wanted && entry.attempts.retry_at > entry.wanted_at {
                    retries.push(entry.attempts.retry_at);
                }
                is_wanted || (entry.attempts.reason != Reason::Repeated && entry.wanted_at.elapsed() < MEMORY)
            });
            !entries.is_empty()
        });
        retries.into_iter().min()
    }

    fn record(
        &mut self,
        task: &Task,
        scope: Scope,
        services: Vec<Uid>,
        next: impl FnOnce(Option<&Attempts>) -> Attempts,
    ) {
        let entries = self.0.entry(task.clone()).or_default();
        let attempts = next(entries.get(&scope).map(|entry| &entry.attempts));
        entries.insert(scope, Entry { attempts, services, wanted_at: Instant::now(), is_wanted: false });
    }

    pub(super) fn refused(&mut self, task: &Task, scope: Scope, services: Vec<Uid>, reason: Reason, failure: Failure) {
        self.record(task, scope, services, |before| Attempts::after_refusal(before, reason, failure));
    }

    pub(super) fn failed(&mut self, task: &Task, services: Vec<Uid>, error: &Error, failure: Failure) {
        self.record(task, Scope::Task, services, |before| Attempts::after_error(before, error, failure));
    }

    /// `failure` is what users are told if the same write keeps being wanted.
    pub(super) fn succeeded(
        &mut self,
        task: &Task,
        scope: Scope,
        services: Vec<Uid>,
        failure: impl FnOnce() -> Failure,
    ) {
        self.record(task, scope, services, |before| Attempts::after_success(before, MAX_REPEATS - 1, failure));
    }

    pub(super) fn clear(&mut self, task: &Task) {
        if let Some(entries) = self.0.get_mut(task) {
            entries.remove(&Scope::Task);
        }
    }

    /// A write is tried again at once when its inputs change. Transient faults have nothing to do with inputs.
    fn release(&mut self, is_concerned: impl Fn(&Task, &Scope, &Entry) -> bool) {
        for (task, entries) in &mut self.0 {
            entries.retain(|scope, entry| entry.attempts.reason == Reason::Fault || !is_concerned(task, scope, entry));
        }
    }

    pub(super) fn service_changed(&mut self, uid: &Uid) {
        self.release(|task, scope, entry| match scope {
            Scope::Service(held) => held == uid,
            Scope::Task => {
                let is_batch = matches!(
                    task,
                    Task::Write { kind: OperationKind::WriteLoadBalancer | OperationKind::WriteNsg, .. }
                );
                is_batch || entry.services.contains(uid)
            }
        });
    }

    pub(super) fn nodes_changed(&mut self) {
        self.release(|task, _, entry| match task {
            Task::Write { pool: Some(_), .. } => true,
            Task::Write { kind: OperationKind::WriteNsg, .. } => entry.attempts.reason == Reason::Repeated,
            _ => false,
        });
    }
}
