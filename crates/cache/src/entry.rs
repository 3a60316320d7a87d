//! The state of one key, and the rules for what it may answer. Nothing here waits or reads a clock.

use std::sync::Arc;

use tokio::{sync::watch, time::Instant};

use crate::{FetchError, Freshness, Mark, Policy, Snapshot};

pub(crate) type Outcome<V, E> = Result<Snapshot<V>, E>;

/// A fetch under way. Its channel closes without an outcome if the reader that runs it is dropped.
pub(crate) struct Flight<V, E> {
    pub(crate) began: Mark,
    pub(crate) outcome: watch::Receiver<Option<Outcome<V, E>>>,
}

struct Failure<E> {
    error: E,
    began: Instant,
    ended: Instant,
}

pub(crate) struct Entry<V, E> {
    held: Option<Snapshot<V>>,
    /// The sequence number of the latest value or invalidation. What began earlier is not stored.
    version: u64,
    /// The sequence number of the latest write or invalidation.
    changed: u64,
    failure: Option<Box<Failure<E>>>,
    flight: Option<Box<Flight<V, E>>>,
    keep_until: Instant,
}

impl<V, E: FetchError> Entry<V, E> {
    pub(crate) fn new(now: Instant) -> Self {
        Self { held: None, version: 0, changed: 0, failure: None, flight: None, keep_until: now }
    }

    pub(crate) fn held(&self) -> Option<&Snapshot<V>> {
        self.held.as_ref()
    }

    pub(crate) fn keep_until(&mut self, until: Instant) {
        self.keep_until = self.keep_until.max(until);
    }

    pub(crate) fn is_wanted(&self, now: Instant) -> bool {
        now < self.keep_until || self.flight().is_some()
    }

    pub(crate) fn flight(&self) -> Option<&Flight<V, E>> {
        self.flight.as_deref().filter(|flight| flight.outcome.has_changed().is_ok())
    }

    pub(crate) fn take_off(&mut self, flight: Flight<V, E>) {
        self.flight = Some(Box::new(flight));
    }

    /// Whether a fetch that began at `began` will answer a read that arrives now.
    pub(crate) fn can_share(&self, began: Mark, freshness: Freshness) -> bool {
        began.sequence > self.changed && !matches!(freshness, Freshness::Since(since) if began.at < since)
    }

    pub(crate) fn fresh(&self, freshness: Freshness, policy: &Policy, now: Instant) -> Option<Snapshot<V>> {
        let held = self.held.as_ref().filter(|_| policy.retains_for(freshness))?;
        let age = now.saturating_duration_since(held.read_at);
        let is_fresh = match (freshness, &held.value) {
            (Freshness::Since(since), _) => held.read_at >= since,
            (_, None) => age < policy.absence_ttl(),
            (Freshness::Any, Some(_)) => true,
            (Freshness::Ttl, Some(_)) => age < policy.ttl,
        };
        is_fresh.then(|| held.clone())
    }

    /// The old answer, if the read allows one and the source is known to be throttling.
    pub(crate) fn stale(&self, freshness: Freshness, policy: &Policy) -> Option<Snapshot<V>> {
        let allowed = policy.enabled && !matches!(freshness, Freshness::Since(_));
        self.held.clone().filter(|_| allowed).map(|held| Snapshot { stale: true, ..held })
    }

    /// The answer that needs no fetch, if there is one.
    pub(crate) fn answer(&self, freshness: Freshness, policy: &Policy, now: Instant) -> Option<Outcome<V, E>> {
        if let Some(fresh) = self.fresh(freshness, policy, now) {
            return Some(Ok(fresh));
        }
        let failure = self.failure.as_deref()?;
        match failure.error.throttled_until() {
            // Without an old value the read goes to the source, which knows whether this reader can wait.
            Some(until) => self.stale(freshness, policy).filter(|_| now < until).map(Ok),
            None => {
                let too_early = matches!(freshness, Freshness::Since(since) if failure.began < since);
                let applies = policy.retains_for(freshness) && !too_early && now < failure.ended + Policy::FAILURE_TTL;
                applies.then(|| Err(failure.error.clone()))
            }
        }
    }

    /// Stores what was read from `began` on, unless something later is known. Returns whether it did.
    pub(crate) fn fill(&mut self, value: Option<Arc<V>>, began: Mark) -> bool {
        let is_latest = began.sequence >= self.version;
        if is_latest {
            self.held = Some(Snapshot::new(value, began.at));
            self.version = began.sequence;
            self.failure = None;
        }
        is_latest
    }

    /// Records a write (with the value written) or an invalidation (with none).
    pub(crate) fn change(&mut self, value: Option<Arc<V>>, mark: Mark) {
        self.held = value.map(|value| Snapshot::new(Some(value), mark.at));
        self.version = mark.sequence;
        self.changed = mark.sequence;
        self.failure = None;
    }

    /// Ends the fetch that began at `began`, and gives the outcome for those who waited.
    pub(crate) fn land(&mut self, fetched: Result<Option<V>, E>, began: Mark, now: Instant) -> Outcome<V, E> {
        self.flight = None;
        match fetched {
            Ok(value) => {
                let value = value.map(Arc::new);
                self.fill(value.clone(), began);
                Ok(self.held.clone().unwrap_or_else(|| Snapshot::new(value, began.at)))
            }
            Err(error) => {
                if let Some(until) = error.throttled_until() {
                    self.keep_until(until + Policy::MIN_RETENTION);
                }
                if began.sequence >= self.version {
                    self.failure = Some(Box::new(Failure { error: error.clone(), began: began.at, ended: now }));
                }
                Err(error)
            }
        }
    }
}
