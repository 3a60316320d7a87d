//! Counts of how a cache is used.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// How a cache was used over some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Reads that were answered without a fetch.
    pub hits: u64,
    /// Reads that made a fetch.
    pub misses: u64,
    /// The age of the oldest answer among the hits.
    pub oldest: Duration,
}

#[derive(Default)]
pub(crate) struct Counters {
    hits: AtomicU64,
    misses: AtomicU64,
    oldest_seconds: AtomicU64,
}

impl Counters {
    pub(crate) fn hit(&self, age: Option<Duration>) {
        self.hits.fetch_add(1, Relaxed);
        self.oldest_seconds.fetch_max(age.unwrap_or_default().as_secs(), Relaxed);
    }

    pub(crate) fn miss(&self) {
        self.misses.fetch_add(1, Relaxed);
    }

    pub(crate) fn take(&self) -> Usage {
        Usage {
            hits: self.hits.swap(0, Relaxed),
            misses: self.misses.swap(0, Relaxed),
            oldest: Duration::from_secs(self.oldest_seconds.swap(0, Relaxed)),
        }
    }
}
