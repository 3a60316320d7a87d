//! Who may go now. Nothing here waits or reads a clock.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use super::{Permit, bucket::Bucket, policy::Limit};
use crate::{Name, Priority};

/// Requests of one priority that may be under way at once. It bounds connections and the answers held in memory.
const MAX_IN_FLIGHT: u32 = 24;
/// A caller that has waited this long may use the reserve: headers refresh only on answers, so someone must ask.
const RESERVE_HOLD: Duration = Duration::from_secs(30);
const SWEEP_PERIOD: Duration = Duration::from_mins(1);

/// Only ever locked under the ledger's own lock; the `Arc` spares waiters a look-up on every turn.
pub(super) type SharedBucket = Arc<Mutex<Bucket>>;
pub(super) type Verdict = Result<Permit, Instant>;

pub(super) struct Waiter {
    pub(super) priority: Priority,
    pub(super) buckets: Vec<(Limit, SharedBucket)>,
    pub(super) arrived: Instant,
    pub(super) gives_up: Instant,
    pub(super) verdict: oneshot::Sender<Verdict>,
}

/// What became of a waiter: the numbers of its request in its buckets, or the time at which to come back.
pub(super) type Decision = (Waiter, Result<Vec<u64>, Instant>);

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) buckets: HashMap<(Name, Limit), SharedBucket>,
    /// By rank, then by order of arrival.
    queue: BTreeMap<(Instant, u64), Waiter>,
    arrivals: u64,
    pub(super) in_flight: [u32; 4],
    pub(super) has_timer: bool,
    next_sweep: Option<Instant>,
}

impl Priority {
    /// A caller ranks as if it had arrived this much later.
    fn handicap(self) -> Duration {
        Duration::from_secs([0, 20, 30, 50][self as usize])
    }

    /// The share of each of Azure's buckets that it leaves.
    fn reserve(self) -> f64 {
        [0.0, 0.04, 0.15, 0.3][self as usize]
    }
}

impl Ledger {
    pub(super) fn bucket(&mut self, subscription: &Name, limit: &Limit, now: Instant) -> SharedBucket {
        let entry = self.buckets.entry((subscription.clone(), limit.clone()));
        Arc::clone(entry.or_insert_with(|| Arc::new(Mutex::new(Bucket::new(limit, now)))))
    }

    pub(super) fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn enqueue(&mut self, waiter: Waiter) {
        self.arrivals += 1;
        self.queue.insert((waiter.arrived + waiter.priority.handicap(), self.arrivals), waiter);
    }

    /// Decides about every waiter that can go or must give up, and says when to look again.
    pub(super) fn turn(&mut self, now: Instant) -> (Vec<Decision>, Option<Instant>) {
        self.sweep(now);
        let (mut decided, mut next) = (Vec::new(), None::<Instant>);
        for (rank, waiter) in &self.queue {
            let in_flight = &mut self.in_flight[waiter.priority as usize];
            let (ready, closed_until) = waiter.outlook(now);
            if waiter.verdict.is_closed() {
                decided.push((*rank, Err(now)));
            } else if ready <= now && *in_flight < MAX_IN_FLIGHT {
                *in_flight += 1;
                decided.push((*rank, Ok(waiter.buckets.iter().map(|(_, bucket)| bucket.lock().admit(now)).collect())));
            } else if now >= waiter.gives_up || closed_until > waiter.gives_up {
                decided.push((*rank, Err(ready.max(now + Duration::from_secs(1)))));
            } else {
                let times = [ready, waiter.gives_up, waiter.arrived + RESERVE_HOLD];
                next = times.into_iter().filter(|time| *time > now).chain(next).min();
            }
        }
        let decisions = decided.into_iter().filter_map(|(rank, outcome)| Some((self.queue.remove(&rank)?, outcome)));
        (decisions.collect(), next)
    }

    /// Forgets the buckets of single resources once they are as good as new.
    fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|next| now < next) {
            return;
        }
        self.next_sweep = Some(now + SWEEP_PERIOD);
        self.buckets.retain(|(_, limit), shared| {
            let mut bucket = shared.lock();
            bucket.advance(now);
            !matches!(limit, Limit::Resource(..)) || Arc::strong_count(shared) > 1 || !bucket.is_idle(now)
        });
    }
}

impl Waiter {
    /// When all its buckets will admit it, and until when Azure has closed one of them.
    fn outlook(&self, now: Instant) -> (Instant, Instant) {
        let reserve = if now < self.arrived + RESERVE_HOLD { self.priority.reserve() } else { 0.0 };
        self.buckets.iter().fold((now, now), |(ready, closed_until), (limit, bucket)| {
            let mut bucket = bucket.lock();
            bucket.advance(now);
            let reserve = if limit.is_azures() { reserve } else { 0.0 };
            (ready.max(bucket.ready_at(reserve, now)), closed_until.max(bucket.closed_until))
        })
    }
}
