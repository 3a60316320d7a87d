//! The state of one key, and the rules for answering its reads. Nothing here waits or reads a clock.

use std::sync::Arc;

use tokio::{sync::watch, time::Instant};

use crate::{FetchError, Freshness, Mark, Policy, Snapshot, failure::Failure};

pub(crate) type Outcome<V, E> = Result<Snapshot<V>, E>;

/// A fetch under way. Its channel closes without an outcome if the reader that runs it is dropped.
pub(crate) struct Fetch<V, E> {
    pub(crate) began: Mark,
    pub(crate) outcome: watch::Receiver<Option<Outcome<V, E>>>,
}

pub(crate) struct Entry<V, E> {
    stored: Option<Snapshot<V>>,
    /// The sequence number of the latest value or invalidation. What began earlier is not stored.
    version: u64,
    /// The sequence number of the latest write or invalidation.
    changed: u64,
    failure: Option<Box<Failure<E>>>,
    running_fetch: Option<Box<Fetch<V, E>>>,
    keep_until: Instant,
}

impl<V, E: FetchError> Entry<V, E> {
    pub(crate) fn new(now: Instant) -> Self {
        Self { stored: None, version: 0, changed: 0, failure: None, running_fetch: None, keep_until: now }
    }

    pub(crate) fn stored(&self) -> Option<&Snapshot<V>> {
        self.stored.as_ref()
    }

    pub(crate) fn keep_until(&mut self, until: Instant) {
        self.keep_until = self.keep_until.max(until);
    }

    pub(crate) fn is_wanted(&self, now: Instant) -> bool {
        now < self.keep_until || self.running_fetch().is_some()
    }

    pub(crate) fn running_fetch(&self) -> Option<&Fetch<V, E>> {
        self.running_fetch.as_deref().filter(|running_fetch| running_fetch.outcome.has_changed().is_ok())
    }

    pub(crate) fn begin_fetch(&mut self, running_fetch: Fetch<V, E>) {
        self.running_fetch = Some(Box::new(running_fetch));
    }

    /// Whether a fetch that began at `began` will answer a read that arrives now.
    pub(crate) fn can_share(&self, began: Mark, freshness: Freshness) -> bool {
        began.sequence > self.changed && !matches!(freshness, Freshness::Since(since) if began.at < since)
    }

    pub(crate) fn fresh(&self, freshness: Freshness, policy: &Policy, now: Instant) -> Option<Snapshot<V>> {
        if !policy.retains_for(freshness) {
            return None;
        }
        let stored = self.stored.as_ref()?;
        let age = now.saturating_duration_since(stored.read_at);
        let is_fresh = match (freshness, &stored.value) {
            (Freshness::Since(since), _) => stored.read_at >= since,
            (_, None) => age < policy.absence_ttl(),
            (Freshness::Any, Some(_)) => true,
            (Freshness::Ttl, Some(_)) => age < policy.ttl,
        };
        is_fresh.then(|| stored.clone())
    }

    /// The old answer, if the read allows one and the source is known to be throttling.
    pub(crate) fn stale(&self, freshness: Freshness, policy: &Policy) -> Option<Snapshot<V>> {
        if !policy.enabled || matches!(freshness, Freshness::Since(_)) {
            return None;
        }
        self.stored.clone().map(|stored| Snapshot { stale: true, ..stored })
    }

    /// The answer that needs no fetch, if there is one.
    pub(crate) fn answer(&self, freshness: Freshness, policy: &Policy, now: Instant) -> Option<Outcome<V, E>> {
        if let Some(fresh) = self.fresh(freshness, policy, now) {
            return Some(Ok(fresh));
        }
        let failure = self.failure.as_deref()?;
        match failure.error.throttled_until() {
            // Without an old value the read goes to the source, which knows whether this reader can wait.
            Some(until) if now < until => self.stale(freshness, policy).map(Ok),
            Some(_) => None,
            None => {
                let applies = policy.retains_for(freshness) && failure.answers(freshness, now);
                applies.then(|| Err(failure.error.clone()))
            }
        }
    }

    /// Stores what was read from `began` on, unless something later is known.
    pub(crate) fn fill(&mut self, value: Option<Arc<V>>, began: Mark) {
        if began.sequence >= self.version {
            self.stored = Some(Snapshot::new(value, began.at));
            self.version = began.sequence;
            self.failure = None;
        }
    }

    /// Records a write (with the value written) or an invalidation (with none).
    pub(crate) fn change(&mut self, value: Option<Arc<V>>, mark: Mark) {
        self.stored = value.map(|value| Snapshot::new(Some(value), mark.at));
        self.version = mark.sequence;
        self.changed = mark.sequence;
        self.failure = None;
    }

    /// Ends the fetch that began at `began`, and gives the outcome for those who waited.
    pub(crate) fn end_fetch(&mut self, fetched: Result<Option<V>, E>, began: Mark, now: Instant) -> Outcome<V, E> {
        self.running_fetch = None;
        match fetched {
            Ok(value) => {
                let value = value.map(Arc::new);
                self.fill(value.clone(), began);
                Ok(self.stored.clone().unwrap_or_else(|| Snapshot::new(value, began.at)))
            }
            Err(error) => {
                if let Some(until) = error.throttled_until() {
                    self.keep_until(until + Policy::MIN_RETENTION);
                }
                if began.sequence >= self.version {
                    self.failure = Some(Box::new(Failure::new(error.clone(), began.at, now, self.failure.as_deref())));
                }
                Err(error)
            }
        }
    }
}
