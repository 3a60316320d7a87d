//! For how long a failed fetch answers later reads. Each reader backs off by itself, but many readers of one key would still
//! keep a failing source busy.

use std::time::Duration;

use tokio::time::Instant;

use crate::Freshness;

/// Long enough that a queue of readers does not repeat a refused request one by one.
const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(15);
/// A failure is remembered for a tenth of the outage so far, so that a recovery is noticed soon after a short one.
const OUTAGE_PER_TTL: u32 = 10;
/// Failures that are further apart do not count as one outage.
const MAX_GAP: Duration = Duration::from_mins(2);

/// The latest failed fetch of a key.
pub(crate) struct Failure<E> {
    pub(crate) error: E,
    began: Instant,
    ended: Instant,
    /// When the first of the fetches that have failed in a row ended.
    outage_began: Instant,
}

impl<E> Failure<E> {
    pub(crate) fn new(error: E, began: Instant, ended: Instant, previous: Option<&Self>) -> Self {
        let previous = previous.filter(|previous| began < previous.ended + MAX_GAP);
        Self { error, began, ended, outage_began: previous.map_or(ended, |previous| previous.outage_began) }
    }

    /// Whether a read gets this failure instead of a fetch of its own.
    pub(crate) fn answers(&self, freshness: Freshness, now: Instant) -> bool {
        let ttl = ((self.ended - self.outage_began) / OUTAGE_PER_TTL).clamp(MIN_TTL, MAX_TTL);
        // A read that wants a newer answer gets a fetch of its own, but not in an outage: such reads would never pause.
        let is_lasting = ttl > MIN_TTL;
        let is_too_old = matches!(freshness, Freshness::Since(since) if self.began < since);
        now < self.ended + ttl && (is_lasting || !is_too_old)
    }
}
