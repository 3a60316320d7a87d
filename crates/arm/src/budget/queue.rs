//! Decides which waiting requests may be sent now. Nothing here waits or reads a clock.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use super::{bucket::Bucket, limit::Limit};
use crate::{Name, Priority};

/// Requests of one priority that may be under way at once. This bounds connections and the answers held in memory.
const MAX_IN_FLIGHT: u32 = 24;
/// A request that has waited this long may use the reserve: remainders come only with answers, so someone must ask.
const RESERVE_HOLD: Duration = Duration::from_secs(30);
const SWEEP_PERIOD: Duration = Duration::from_mins(1);

/// Locked only under the queue's own lock. The `Arc` spares each waiter a look-up on every pass.
pub(super) type SharedBucket = Arc<Mutex<Bucket>>;

/// A request that waits for room. `P` is the permit that its caller gets.
pub(super) struct Waiter<P> {
    pub(super) priority: Priority,
    pub(super) buckets: Vec<(Limit, SharedBucket)>,
    pub(super) arrived: Instant,
    pub(super) deadline: Instant,
    /// Takes the permit, or the time at which it is worth asking again.
    pub(super) reply: oneshot::Sender<Result<P, Instant>>,
}

pub(super) enum Decision {
    /// With the request's sequence number in each of its buckets.
    Admitted(Vec<u64>),
    Refused {
        retry_at: Instant,
    },
}

/// The outcome of one pass over the queue.
pub(super) struct Pass<P> {
    pub(super) decided: Vec<(Waiter<P>, Decision)>,
    /// When to make the next pass, or `None` if nobody waits.
    pub(super) next: Option<Instant>,
}

pub(super) struct AdmissionQueue<P> {
    /// By subscription and limit.
    buckets: HashMap<(Name, Limit), SharedBucket>,
    /// By rank, then by order of arrival.
    waiters: BTreeMap<(Instant, u64), Waiter<P>>,
    arrivals: u64,
    /// By priority.
    in_flight: [u32; 4],
    /// Whether a task is making passes.
    pub(super) is_served: bool,
    next_sweep: Option<Instant>,
}

impl Priority {
    /// A request ranks as if it had arrived this much later.
    fn rank_delay(self) -> Duration {
        Duration::from_secs(match self {
            Self::Urgent => 0,
            Self::Normal => 20,
            Self::Lifecycle => 30,
            Self::Background => 50,
        })
    }

    /// The share of each of Azure's buckets that a request leaves to others.
    fn reserve(self) -> f64 {
        match self {
            Self::Urgent => 0.0,
            Self::Normal => 0.04,
            Self::Lifecycle => 0.15,
            Self::Background => 0.3,
        }
    }
}

impl<P> Default for AdmissionQueue<P> {
    fn default() -> Self {
        Self {
            buckets: HashMap::new(),
            waiters: BTreeMap::new(),
            arrivals: 0,
            in_flight: [0; 4],
            is_served: false,
            next_sweep: None,
        }
    }
}

impl<P> AdmissionQueue<P> {
    pub(super) fn bucket(&mut self, subscription: &Name, limit: &Limit, now: Instant) -> SharedBucket {
        let entry = self.buckets.entry((subscription.clone(), limit.clone()));
        Arc::clone(entry.or_insert_with(|| Arc::new(Mutex::new(Bucket::new(limit, now)))))
    }

    pub(super) fn buckets(&self) -> impl Iterator<Item = (&(Name, Limit), &SharedBucket)> {
        self.buckets.iter()
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn enqueue(&mut self, waiter: Waiter<P>) {
        self.arrivals += 1;
        self.waiters.insert((waiter.arrived + waiter.priority.rank_delay(), self.arrivals), waiter);
    }

    /// An admitted request has ended.
    pub(super) fn release(&mut self, priority: Priority) {
        self.in_flight[priority as usize] -= 1;
    }

    /// Admits every waiter that can go, and refuses those that cannot go by their deadline.
    pub(super) fn pass(&mut self, now: Instant) -> Pass<P> {
        self.sweep(now);
        let mut decisions = Vec::new();
        let mut next = None;
        for (rank, waiter) in &self.waiters {
            let in_flight = &mut self.in_flight[waiter.priority as usize];
            let Availability { ready_at, closed_until } = waiter.availability(now);
            if waiter.reply.is_closed() {
                decisions.push((*rank, Decision::Refused { retry_at: now }));
            } else if ready_at <= now && *in_flight < MAX_IN_FLIGHT {
                *in_flight += 1;
                let numbers = waiter.buckets.iter().map(|(_, bucket)| bucket.lock().admit(now)).collect();
                decisions.push((*rank, Decision::Admitted(numbers)));
            } else if now >= waiter.deadline || closed_until > waiter.deadline {
                decisions.push((*rank, Decision::Refused { retry_at: ready_at.max(now + Duration::from_secs(1)) }));
            } else {
                let times = [ready_at, waiter.deadline, waiter.arrived + RESERVE_HOLD];
                next = times.into_iter().filter(|time| *time > now).chain(next).min();
            }
        }
        let dequeue = |(rank, decision)| Some((self.waiters.remove(&rank)?, decision));
        Pass { decided: decisions.into_iter().filter_map(dequeue).collect(), next }
    }

    /// Forgets the bucket of a single resource once a new one would be the same.
    fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|next| now < next) {
            return;
        }
        self.next_sweep = Some(now + SWEEP_PERIOD);
        self.buckets.retain(|(_, limit), shared| {
            let mut bucket = shared.lock();
            bucket.advance(now);
            let is_in_use = Arc::strong_count(shared) > 1 || !bucket.is_idle(now);
            is_in_use || !matches!(limit, Limit::Resource(..))
        });
    }
}

struct Availability {
    /// When all of a request's buckets will admit it.
    ready_at: Instant,
    /// Until when Azure has closed one of them.
    closed_until: Instant,
}

impl<P> Waiter<P> {
    fn availability(&self, now: Instant) -> Availability {
        let keeps_reserve = now < self.arrived + RESERVE_HOLD;
        let mut availability = Availability { ready_at: now, closed_until: now };
        for (limit, bucket) in &self.buckets {
            let mut bucket = bucket.lock();
            bucket.advance(now);
            let reserve = if keeps_reserve && limit.is_shared() { self.priority.reserve() } else { 0.0 };
            availability.ready_at = availability.ready_at.max(bucket.ready_at(reserve, now));
            availability.closed_until = availability.closed_until.max(bucket.closed_until);
        }
        availability
    }
}
