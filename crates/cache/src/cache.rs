//! Reads, single flight and sweeping.

use std::{
    fmt,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use crate::{
    FetchError, Freshness, Policy, Snapshot,
    entry::{Entry, Fetch, Outcome},
    usage::{Counters, Usage},
};

const SWEEP_PERIOD: Duration = Duration::from_mins(1);

/// The moment at which a read of the source began, ordered against the cache's writes. See [`Cache::fill`].
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub(crate) at: Instant,
    /// Instants can tie; sequence numbers cannot.
    pub(crate) sequence: u64,
}

/// A cache of `V` by `K`, whose fetches fail with `E`. Clones share their entries.
pub struct Cache<K, V, E> {
    shared: Arc<Shared<K, V, E>>,
    policy: Policy,
}

struct Shared<K, V, E> {
    entries: DashMap<K, Entry<V, E>>,
    sequence: AtomicU64,
    next_sweep: Mutex<Instant>,
    counters: Counters,
}

/// What a read does next.
enum Step<V, E> {
    Answer(Outcome<V, E>),
    /// For the running fetch. Unless the read can share its outcome, it then starts over.
    Wait {
        outcome: watch::Receiver<Option<Outcome<V, E>>>,
        can_share: bool,
    },
    Fetch {
        outcome: watch::Sender<Option<Outcome<V, E>>>,
        began: Mark,
    },
}

impl<K: Clone + Eq + Hash, V, E: FetchError> Cache<K, V, E> {
    /// An empty cache.
    pub fn new(policy: Policy) -> Self {
        let next_sweep = Mutex::new(Instant::now() + SWEEP_PERIOD);
        Self {
            shared: Arc::new(Shared {
                entries: DashMap::new(),
                sequence: AtomicU64::new(1),
                next_sweep,
                counters: Counters::default(),
            }),
            policy,
        }
    }

    /// How the cache has been used since this was last called.
    pub fn take_usage(&self) -> Usage {
        self.shared.counters.take()
    }

    /// The same entries, for a reader that trusts them for a different time.
    #[must_use]
    pub fn with_policy(&self, policy: Policy) -> Self {
        Self { shared: Arc::clone(&self.shared), policy }
    }

    /// The policy by which this handle reads.
    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// Answers from the cache, from a fetch under way, or by calling `fetch`, whose `None` means "no such thing".
    ///
    /// A key has one fetch at a time. If the reader that runs it is dropped, one that waited takes over.
    pub async fn get<F>(&self, key: &K, freshness: Freshness, fetch: impl FnOnce() -> F) -> Result<Snapshot<V>, E>
    where
        F: Future<Output = Result<Option<V>, E>>,
    {
        loop {
            match self.with_entry(key, |entry, now| self.next_step(entry, freshness, now)) {
                Step::Answer(outcome) => {
                    self.shared.counters.hit(outcome.as_ref().ok().map(|snapshot| snapshot.read_at.elapsed()));
                    return outcome;
                }
                Step::Wait { mut outcome, can_share } => {
                    let ended = outcome.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
                    if can_share && let Some(ended) = ended {
                        return self.or_stale(key, freshness, ended);
                    }
                }
                Step::Fetch { outcome, began } => {
                    self.shared.counters.miss();
                    // Boxed, so that the many reads that hit do not each carry room for a fetch.
                    let fetched = Box::pin(fetch()).await;
                    let ended = self.with_entry(key, |entry, now| entry.end_fetch(fetched, began, now));
                    outcome.send_replace(Some(ended.clone()));
                    return self.or_stale(key, freshness, ended);
                }
            }
        }
    }

    /// The stored answer, if it is fresh enough. Never fetches or waits.
    pub fn peek(&self, key: &K, freshness: Freshness) -> Option<Snapshot<V>> {
        let now = Instant::now();
        let mut entry = self.shared.entries.get_mut(key)?;
        entry.keep_until(now + self.policy.retention());
        entry.fresh(freshness, &self.policy, now)
    }

    /// The stored answer, whatever its age and the policy. Does not count as asking for the key.
    pub fn latest(&self, key: &K) -> Option<Snapshot<V>> {
        self.shared.entries.get(key)?.stored().cloned()
    }

    /// Stores a value that the caller has just written. No fetch that began earlier can replace it.
    pub fn put(&self, key: &K, value: Arc<V>) {
        self.with_entry(key, |entry, _| entry.change(Some(value), self.mark()));
    }

    /// Forgets a key. No fetch that began earlier can bring it back, or answer a read that begins later.
    pub fn invalidate(&self, key: &K) {
        self.with_entry(key, |entry, _| entry.change(None, self.mark()));
    }

    /// Take this before a read that yields many values, and pass it to [`Cache::fill`] with each.
    pub fn mark(&self) -> Mark {
        Mark { at: Instant::now(), sequence: self.shared.sequence.fetch_add(1, Ordering::Relaxed) }
    }

    /// Stores a value that was read from `began` on, unless the key was since written, invalidated or read again.
    pub fn fill(&self, key: &K, value: Arc<V>, began: Mark) {
        self.with_entry(key, |entry, _| entry.fill(Some(value), began));
    }

    fn next_step(&self, entry: &mut Entry<V, E>, freshness: Freshness, now: Instant) -> Step<V, E> {
        if let Some(outcome) = entry.answer(freshness, &self.policy, now) {
            return Step::Answer(outcome);
        }
        if let Some(running_fetch) = entry.running_fetch() {
            return Step::Wait {
                outcome: running_fetch.outcome.clone(),
                can_share: entry.can_share(running_fetch.began, freshness),
            };
        }
        let (sender, receiver) = watch::channel(None);
        let began = self.mark();
        entry.begin_fetch(Fetch { began, outcome: receiver });
        Step::Fetch { outcome: sender, began }
    }

    fn or_stale(&self, key: &K, freshness: Freshness, outcome: Outcome<V, E>) -> Outcome<V, E> {
        match outcome {
            Err(error) if error.throttled_until().is_some() => {
                self.with_entry(key, |entry, _| entry.stale(freshness, &self.policy)).ok_or(error)
            }
            outcome => outcome,
        }
    }

    fn with_entry<T>(&self, key: &K, use_entry: impl FnOnce(&mut Entry<V, E>, Instant) -> T) -> T {
        let now = Instant::now();
        let result = {
            // The guard must be dropped before the sweep, which locks every shard.
            let mut entry = self.shared.entries.entry(key.clone()).or_insert_with(|| Entry::new(now));
            entry.keep_until(now + self.policy.retention());
            use_entry(&mut entry, now)
        };
        self.sweep_if_due(now);
        result
    }

    /// Readers sweep, so the cache needs no task of its own: a cache that nobody reads cannot grow either.
    fn sweep_if_due(&self, now: Instant) {
        let Some(mut next_sweep) = self.shared.next_sweep.try_lock().filter(|next| **next <= now) else { return };
        *next_sweep = now + SWEEP_PERIOD;
        self.shared.entries.retain(|_, entry| entry.is_wanted(now));
        self.shared.entries.shrink_to_fit();
    }
}

impl<K, V, E> Clone for Cache<K, V, E> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), policy: self.policy }
    }
}

impl<K, V, E> fmt::Debug for Cache<K, V, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("policy", &self.policy).finish_non_exhaustive()
    }
}
