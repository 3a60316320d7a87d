//! A mirror of Azure's request limits, which admits requests in order of priority.

mod bucket;
mod ledger;
mod meter;
mod policy;
mod signal;

use std::{fmt, sync::Arc, time::Duration};

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

pub(crate) use self::policy::Policy;
use self::{
    ledger::{Ledger, SharedBucket, Waiter},
    policy::Limit,
};
use crate::{Fault, Name, Priority, reply, route::Route};

/// Callers beyond this many are turned away at once.
const MAX_WAITING: usize = 10_000;

/// A token bucket of the user's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// Requests per second.
    pub per_second: f64,
    /// Requests in a burst.
    pub burst: u32,
}

/// The user's own limits on one kind of resource, on top of Azure's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ceiling {
    /// The limit on reads.
    pub read: Option<Rate>,
    /// The limit on writes.
    pub write: Option<Rate>,
}

/// The state of one subscription-wide bucket.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gauge {
    /// The subscription.
    pub subscription: Name,
    /// The bucket.
    pub bucket: String,
    /// The requests that it is believed to have left, if it has a known size.
    pub remaining: Option<f64>,
    /// How much longer Azure has closed it for.
    pub closed_for: Duration,
}

/// What is left of Azure's request limits, in every subscription. Clones share it.
///
/// It starts from the documented sizes and follows the `x-ms-ratelimit-remaining-*` headers. A throttling 429 closes the
/// bucket that it names until `Retry-After`. A policy opens, at first and after a 429, with one request alone.
#[derive(Clone, Default)]
pub struct Budget {
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    ledger: Mutex<Ledger>,
    changed: Notify,
}

/// Leave to send one request.
pub(crate) struct Permit {
    budget: Budget,
    priority: Priority,
    buckets: Vec<(Limit, SharedBucket)>,
    numbers: Vec<u64>,
    passed: bool,
}

impl Budget {
    /// The subscription-wide buckets that have been used.
    pub fn gauges(&self) -> Vec<Gauge> {
        let now = Instant::now();
        let ledger = self.shared.ledger.lock();
        let gauge = |((subscription, limit), bucket): (&(Name, Limit), &SharedBucket)| {
            let mut bucket = bucket.lock();
            bucket.advance(now);
            let remaining = bucket.meter.remaining();
            let shown =
                matches!((limit, remaining), (Limit::Door(_) | Limit::Policy(_), _) | (Limit::Window(..), Some(_)));
            let closed_for = bucket.closed_until.saturating_duration_since(now);
            shown.then(|| Gauge { subscription: subscription.clone(), bucket: limit.name(), remaining, closed_for })
        };
        ledger.buckets.iter().filter_map(gauge).collect()
    }

    /// Waits for room until `gives_up`. The error is the time at which it is worth asking again.
    pub(crate) async fn admit(
        &self,
        route: &Route,
        priority: Priority,
        ceiling: Ceiling,
        gives_up: Instant,
    ) -> Result<Permit, Instant> {
        let arrived = Instant::now();
        let later = arrived + Duration::from_secs(5);
        let (verdict, decided) = oneshot::channel();
        {
            let mut ledger = self.shared.ledger.lock();
            if ledger.waiting() >= MAX_WAITING {
                return Err(later);
            }
            let limits = Limit::all_for(route, priority, ceiling).into_iter();
            let buckets =
                limits.map(|limit| (limit.clone(), ledger.bucket(&route.subscription, &limit, arrived))).collect();
            ledger.enqueue(Waiter { priority, buckets, arrived, gives_up, verdict });
            if !std::mem::replace(&mut ledger.has_timer, true) {
                tokio::spawn(self.clone().serve_waiters());
            }
        }
        self.shared.changed.notify_one();
        decided.await.unwrap_or(Err(later))
    }

    /// Runs for as long as anyone waits.
    async fn serve_waiters(self) {
        loop {
            let (decisions, next) = {
                let mut ledger = self.shared.ledger.lock();
                let turn = ledger.turn(Instant::now());
                ledger.has_timer = turn.1.is_some();
                turn
            };
            // Outside the lock, since a permit that nobody takes is dropped here.
            for (Waiter { priority, buckets, verdict, .. }, outcome) in decisions {
                let permit = |numbers| Permit { budget: self.clone(), priority, buckets, numbers, passed: false };
                drop(verdict.send(outcome.map(permit)));
            }
            let Some(next) = next else { return };
            drop(tokio::time::timeout_at(next, self.shared.changed.notified()).await);
        }
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").finish_non_exhaustive()
    }
}

impl Permit {
    /// If Azure has closed one of its buckets since it was given, the time at which they are all open.
    pub(crate) fn withdrawn_until(&self) -> Option<Instant> {
        let _ledger = self.budget.shared.ledger.lock();
        self.entries().map(|(_, bucket, _)| bucket.lock().closed_until).max().filter(|until| *until > Instant::now())
    }

    /// Azure answered without throttling.
    pub(crate) fn passed(mut self, route: &Route, headers: &HeaderMap) {
        self.follow(route, headers);
        self.passed = true;
    }

    /// Azure throttled the request. Gives the time at which its bucket opens.
    pub(crate) fn throttled(self, route: &Route, headers: &HeaderMap, fault: &Fault) -> Instant {
        self.follow(route, headers);
        let (named, policy) = signal::exhausted(route, headers, fault);
        let find = |wanted: &Limit| self.entries().find(|(limit, ..)| *limit == wanted);
        let now = Instant::now();
        let Some((limit, bucket, number)) = find(&named).or_else(|| find(&Limit::Policy(route.policy))) else {
            return now;
        };
        let until = {
            let _ledger = self.budget.shared.ledger.lock();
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

    fn follow(&self, route: &Route, headers: &HeaderMap) {
        let (remainders, now) = (signal::remainders(route, headers), Instant::now());
        let _ledger = self.budget.shared.ledger.lock();
        for (limit, bucket, number) in self.entries() {
            let Some(&(_, remaining)) = remainders.iter().find(|(reported, _)| reported == limit) else { continue };
            let mut bucket = bucket.lock();
            bucket.advance(now);
            let uncounted = f64::from(bucket.in_flight.saturating_sub(1)) + (bucket.admitted - number) as f64;
            match limit {
                Limit::Window(_, minutes) => bucket.meter.follow_window(remaining, uncounted, *minutes),
                _ => bucket.meter.follow(remaining, uncounted),
            }
            bucket.pace.credit(remaining - uncounted, now);
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&Limit, &SharedBucket, u64)> {
        self.buckets.iter().zip(&self.numbers).map(|((limit, bucket), number)| (limit, bucket, *number))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut ledger = self.budget.shared.ledger.lock();
        ledger.in_flight[self.priority as usize] -= 1;
        self.entries().for_each(|(_, bucket, number)| bucket.lock().release(number, self.passed, now));
        self.budget.shared.changed.notify_one();
    }
}
