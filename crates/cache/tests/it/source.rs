use std::{cell::Cell, time::Duration};

use azure_ccm_cache::{Cache, FetchError, Freshness, Policy, Snapshot};
use tokio::time::{Instant, sleep};

pub(crate) const TTL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Throttled(Instant),
    Broken,
}

impl FetchError for Fault {
    fn throttled_until(&self) -> Option<Instant> {
        match self {
            Self::Throttled(until) => Some(*until),
            Self::Broken => None,
        }
    }
}

/// A cache over a source that reads its value at once, and takes a second to answer.
pub(crate) struct Source {
    pub(crate) cache: Cache<u8, u32, Fault>,
    pub(crate) answer: Cell<Result<Option<u32>, Fault>>,
    pub(crate) fetches: Cell<u32>,
}

impl Source {
    pub(crate) fn new() -> Self {
        Self::with(Policy::ttl(TTL))
    }

    pub(crate) fn with(policy: Policy) -> Self {
        Self { cache: Cache::new(policy), answer: Cell::new(Ok(Some(1))), fetches: Cell::new(0) }
    }

    pub(crate) async fn read(&self, key: u8, freshness: Freshness) -> Result<Snapshot<u32>, Fault> {
        let fetch = || async {
            self.fetches.set(self.fetches.get() + 1);
            let answer = self.answer.get();
            pass(1).await;
            answer
        };
        self.cache.get(&key, freshness, fetch).await
    }

    pub(crate) async fn value(&self, freshness: Freshness) -> Option<u32> {
        self.read(0, freshness).await.unwrap().value.as_deref().copied()
    }
}

pub(crate) async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}
