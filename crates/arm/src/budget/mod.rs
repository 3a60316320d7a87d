//! A mirror of Azure's request limits, which admits requests in order of priority.

mod bucket;
mod headers;
mod limit;
mod meter;
mod policy;
mod queue;

use std::{fmt, sync::Arc, time::Duration};

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

pub use self::limit::{Ceiling, Rate};
pub(crate) use self::policy::Policy;
use self::{
    limit::Limit,
    queue::{AdmissionQueue, Decision, SharedBucket, Waiter},
};
use crate::{Fault, Name, Priority, reply, route::Route};

/// Callers beyond this many are turned away at once.
const MAX_WAITING: usize = 10_000;

/// The state of one subscription-wide bucket.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gauge {
    /// The subscription that the bucket belongs to.
    pub subscription: Name,
    /// The bucket's name, such as `subscription-reads` or `VmGet`.
    pub bucket: String,
    /// The requests that the bucket is believed to have left, if it has a known size.
    pub remaining: Option<f64>,
    /// How much longer Azure has closed the bucket for.
    pub closed_for: Duration,
}

/// What is left of Azure's request limits, in every subscription. Clones share it.
///
/// The budget starts from the documented sizes and follows the `x-ms-ratelimit-remaining-*` headers. A throttling 429 closes the
/// bucket that it names until `Retry-After`. A policy opens, at first and after a 429, with one request alone.
#[derive(Clone, Default)]
pub struct Budget {
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<AdmissionQueue<Permit>>,
    changed: Notify,
}

/// Permission to send one request.
pub(crate) struct Permit {
    budget: Budget,
    priority: Priority,
    buckets: Vec<(Limit, SharedBucket)>,
    /// The request's sequence number in each bucket.
    numbers: Vec<u64>,
    was_answered: bool,
}

impl Budget {
    /// The subscription-wide buckets that have been used.
    pub fn gauges(&self) -> Vec<Gauge> {
        let now = Instant::now();
        let queue = self.shared.queue.lock();
        let gauge = |((subscription, limit), bucket): (&(Name, Limit), &SharedBucket)| {
            let mut bucket = bucket.lock();
            bucket.advance(now);
            let remaining = bucket.meter.remaining();
            let shown = match limit {
                Limit::Subscription(_) | Limit::Policy(_) => true,
                Limit::Window(..) => remaining.is_some(),
                _ => false,
            };
            let closed_for = bucket.closed_until.saturating_duration_since(now);
            shown.then(|| Gauge { subscription: subscription.clone(), bucket: limit.name(), remaining, closed_for })
        };
        queue.buckets().filter_map(gauge).collect()
    }

    /// Waits for room until `deadline`. The error is the time at which it is worth asking again.
    pub(crate) async fn admit(
        &self,
        route: &Route,
        priority: Priority,
        ceiling: Ceiling,
        deadline: Instant,
    ) -> Result<Permit, Instant> {
        let arrived = Instant::now();
        let later = arrived + Duration::from_secs(5);
        let (reply, decided) = oneshot::channel();
        {
            let mut queue = self.shared.queue.lock();
            if queue.waiting() >= MAX_WAITING {
                return Err(later);
            }
            let limits = Limit::all_for(route, priority, ceiling).into_iter();
            let buckets =
                limits.map(|limit| (limit.clone(), queue.bucket(&route.subscription, &limit, arrived))).collect();
            queue.enqueue(Waiter { priority, buckets, arrived, deadline, reply });
            if !queue.is_served {
                queue.is_served = true;
                tokio::spawn(self.clone().serve_waiters());
            }
        }
        self.shared.changed.notify_one();
        decided.await.unwrap_or(Err(later))
    }

    /// Runs for as long as anyone waits.
    async fn serve_waiters(self) {
        loop {
            let pass = {
                let mut queue = self.shared.queue.lock();
                let pass = queue.pass(Instant::now());
                queue.is_served = pass.next.is_some();
                pass
            };
            // The lock is released first: a permit that nobody takes is dropped here, which takes the lock.
            for (Waiter { priority, buckets, reply, .. }, decision) in pass.decided {
                let outcome = match decision {
                    Decision::Admitted(numbers) => {
                        Ok(Permit { budget: self.clone(), priority, buckets, numbers, was_answered: false })
                    }
                    Decision::Refused { retry_at } => Err(retry_at),
                };
                reply.send(outcome).ok();
            }
            let Some(next) = pass.next else { return };
            tokio::time::timeout_at(next, self.shared.changed.notified()).await.ok();
        }
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").finish_non_exhaustive()
    }
}

impl Permit {
    /// If Azure has closed one of the request's buckets since the permit was given, the time at which they are all open.
    pub(crate) fn closed_until(&self) -> Option<Instant> {
        let _queue = self.budget.shared.queue.lock();
        self.entries().map(|(_, bucket, _)| bucket.lock().closed_until).max().filter(|until| *until > Instant::now())
    }

    /// Azure answered without throttling.
    pub(crate) fn answered(mut self, route: &Route, headers: &HeaderMap) {
        self.follow(route, headers);
        self.was_answered = true;
    }

    /// Azure throttled the request. Gives the time at which its bucket opens.
    pub(crate) fn throttled(self, route: &Route, headers: &HeaderMap, fault: &Fault) -> Instant {
        self.follow(route, headers);
        let (named, policy) = self::headers::exhausted(route, headers, fault);
        let find = |wanted: &Limit| self.entries().find(|(limit, ..)| *limit == wanted);
        let now = Instant::now();
        let Some((limit, bucket, number)) = find(&named).or_else(|| find(&Limit::Policy(route.policy))) else {
            return now;
        };
        let until = {
            let _queue = self.budget.shared.queue.lock();
            bucket.lock().close(number, reply::retry_after(headers), now)
        };
        tracing::warn!(
            policy,
            bucket = limit.name(),
            subscription = %route.subscription,
            failure_cause = reply::header(headers, "x-ms-failure-cause"),
            seconds = until.saturating_duration_since(now).as_secs(),
            "Azure is throttling; no call of this class is sent until the time is up"
        );
        until
    }

    /// Brings the buckets in line with the remainders that an answer reports.
    fn follow(&self, route: &Route, headers: &HeaderMap) {
        let remainders = self::headers::remainders(route, headers);
        let now = Instant::now();
        let _queue = self.budget.shared.queue.lock();
        for (limit, bucket, number) in self.entries() {
            let Some(&(_, remaining)) = remainders.iter().find(|(reported, _)| reported == limit) else { continue };
            let mut bucket = bucket.lock();
            bucket.advance(now);
            // Our other requests that may have reached Azure after it counted this one.
            let uncounted = f64::from(bucket.in_flight.saturating_sub(1)) + (bucket.admitted - number) as f64;
            match limit {
                Limit::Window(_, minutes) => bucket.meter.follow_window(remaining, uncounted, *minutes),
                _ => bucket.meter.follow(remaining, uncounted),
            }
            bucket.stepwise.credit(remaining - uncounted, now);
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&Limit, &SharedBucket, u64)> {
        self.buckets.iter().zip(&self.numbers).map(|((limit, bucket), number)| (limit, bucket, *number))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut queue = self.budget.shared.queue.lock();
        queue.release(self.priority);
        for (_, bucket, number) in self.entries() {
            bucket.lock().release(number, self.was_answered, now);
        }
        self.budget.shared.changed.notify_one();
    }
}
