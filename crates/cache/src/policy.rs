//! How fresh an answer must be, and how long one is kept.

use std::time::Duration;

use tokio::time::Instant;

/// How recent the answer to a read must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// Any value held will do, however old. An absence still expires.
    Any,
    /// A value within its time to live or, while the source throttles, an older one marked stale.
    Ttl,
    /// A value whose fetch began at or after this instant. Never stale. While fetches keep failing, an earlier one's failure will do.
    Since(Instant),
}

/// What the cache must know about a failed fetch. All who waited for the fetch get a clone.
pub trait FetchError: Clone {
    /// When the source will answer again, if it failed because it is throttling.
    fn throttled_until(&self) -> Option<Instant>;
}

/// How long a cache trusts and keeps what it has fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub(crate) ttl: Duration,
    pub(crate) enabled: bool,
}

impl Policy {
    const ABSENCE_TTL: Duration = Duration::from_secs(5);
    pub(crate) const MIN_RETENTION: Duration = Duration::from_mins(5);
    /// Keeps sums of instants and durations from overflowing.
    const MAX_TTL: Duration = Duration::from_hours(24 * 365);

    /// Values live for `ttl`, and an absence for five seconds at most. A key that nobody asks for is dropped after
    /// twice the `ttl`, and no sooner than five minutes.
    pub fn ttl(ttl: Duration) -> Self {
        Self { ttl: ttl.min(Self::MAX_TTL), enabled: true }
    }

    /// Every [`Freshness::Any`] and [`Freshness::Ttl`] read fetches. Concurrent ones still share a fetch, and
    /// [`Freshness::Since`] keeps its meaning.
    pub fn disabled() -> Self {
        Self { ttl: Duration::ZERO, enabled: false }
    }

    /// Whether a value fetched now could answer a later read of this freshness.
    pub fn retains_for(&self, freshness: Freshness) -> bool {
        self.enabled || matches!(freshness, Freshness::Since(_))
    }

    /// The freshness for fetching many values ahead of their reads. A value that is about to expire counts as expired, since
    /// it would do so before it is read, and then cost a fetch of its own.
    pub fn for_prefetch(&self, freshness: Freshness) -> Freshness {
        match (freshness, Instant::now().checked_sub(self.ttl - self.ttl / 4)) {
            (Freshness::Ttl, Some(since)) => Freshness::Since(since),
            _ => freshness,
        }
    }

    pub(crate) fn absence_ttl(&self) -> Duration {
        self.ttl.min(Self::ABSENCE_TTL)
    }

    pub(crate) fn retention(&self) -> Duration {
        (self.ttl * 2).max(Self::MIN_RETENTION)
    }
}
