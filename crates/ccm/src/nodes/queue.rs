//! A work queue of Nodes that hands them out in batches.
//!
//! Nodes that fall due together form a batch, so that one list from Azure can answer for all of them. Batches run side by
//! side, so a slow batch holds up no later Node.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use azure_ccm_component::{
    health::{Health, Heartbeat},
    node::NodeView,
    watch::{Index, ObjectKey},
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

const MAX_BATCH: usize = 500;
const MAX_IN_FLIGHT: usize = 1500;
/// How soon a job that was dropped without [`Job::requeue_at`] runs again, if its Node still has that work.
const DEFAULT_REQUEUE: Duration = Duration::from_secs(10);

/// A controller that [`run_queue`] can run.
pub(crate) trait NodeReconciler: Send + Sync + 'static {
    /// What is to be done for one Node. When the value changes, the count of attempts starts again.
    type Work: Clone + PartialEq + Send + Sync;
    /// The controller's name in the health check.
    const NAME: &'static str;
    /// The least time between batches, unless a batch is full. New work waits this long for other Nodes to join it.
    const BATCH_INTERVAL: Duration;

    /// The work that a Node needs. This is called for every Node before the first batch, and then on every change, with
    /// `None` for a Node that is gone.
    fn work_for(&self, name: &str, node: Option<&NodeView>) -> Option<Self::Work>;

    /// How long new work waits before its first attempt.
    fn initial_delay(&self, _: &Self::Work) -> Duration {
        Duration::ZERO
    }

    /// Makes one attempt at each job.
    fn reconcile(&self, batch: Vec<Job<Self::Work>>) -> impl Future<Output = ()> + Send;
}

/// One attempt at one Node's work. Dropping the job ends the attempt.
pub(crate) struct Job<W> {
    pub(crate) node: Arc<NodeView>,
    pub(crate) work: W,
    /// When the Node was first seen to need this work.
    pub(crate) queued_at: Instant,
    /// When this attempt began, which is the same for a whole batch.
    pub(crate) started_at: Instant,
    /// The number of attempts before this one.
    pub(crate) attempts: u32,
    requeue_at: Option<Instant>,
    generation: u64,
    finished: mpsc::Sender<Finished>,
}

struct Finished {
    node: ObjectKey,
    generation: u64,
    requeue_at: Instant,
}

impl<W> Job<W> {
    /// Ends the attempt. The next one starts at `time`, if the Node still needs this work.
    pub(crate) fn requeue_at(mut self, time: Instant) {
        self.requeue_at = Some(time);
    }
}

impl<W> Drop for Job<W> {
    fn drop(&mut self) {
        let requeue_at = self.requeue_at.unwrap_or_else(|| Instant::now() + DEFAULT_REQUEUE);
        let finished = Finished { node: Arc::clone(&self.node.name), generation: self.generation, requeue_at };
        // The channel has room for every job in flight, so this fails only once the queue has stopped.
        self.finished.try_send(finished).ok();
    }
}

struct Item<W> {
    work: W,
    queued_at: Instant,
    attempts: u32,
    /// Tells this item from an earlier one of the same Node, whose job may still be running.
    generation: u64,
    due: Instant,
}

struct Queue<W> {
    items: HashMap<ObjectKey, Item<W>>,
    /// The items that are not in flight, by due time.
    waiting: BTreeSet<(Instant, ObjectKey)>,
    in_flight: usize,
    last_generation: u64,
    batch_interval: Duration,
    earliest_batch: Instant,
    finished: mpsc::Sender<Finished>,
}

impl<W: Clone + PartialEq> Queue<W> {
    fn new(batch_interval: Duration, finished: mpsc::Sender<Finished>) -> Self {
        Self {
            items: HashMap::new(),
            waiting: BTreeSet::new(),
            in_flight: 0,
            last_generation: 0,
            batch_interval,
            earliest_batch: Instant::now(),
            finished,
        }
    }

    /// Adds work for a Node, unless the Node already has the same work.
    fn insert(&mut self, node: ObjectKey, work: W, now: Instant, delay: Duration) {
        if self.items.get(&node).is_some_and(|item| item.work == work) {
            return;
        }
        self.remove(&node);
        self.last_generation += 1;
        let due = now + delay;
        self.waiting.insert((due, node.clone()));
        self.items.insert(node, Item { work, queued_at: now, attempts: 0, generation: self.last_generation, due });
    }

    fn remove(&mut self, node: &ObjectKey) {
        if let Some(item) = self.items.remove(node) {
            self.waiting.remove(&(item.due, node.clone()));
        }
    }

    fn finish(&mut self, finished: Finished) {
        self.in_flight -= 1;
        if let Some(item) = self.items.get_mut(&finished.node)
            && item.generation == finished.generation
        {
            item.attempts += 1;
            item.due = finished.requeue_at;
            self.waiting.insert((item.due, finished.node));
        }
    }

    /// `None` while nothing waits, or too much is in flight.
    fn next_batch_at(&self) -> Option<Instant> {
        if self.in_flight + MAX_BATCH > MAX_IN_FLIGHT {
            return None;
        }
        self.waiting.first().map(|(due, _)| self.earliest_batch.max(*due))
    }

    /// Takes the work that is due, along with any that would fall due before the next batch.
    fn take_batch(&mut self, index: &Index<NodeView>) -> Vec<Job<W>> {
        let now = Instant::now();
        let mut batch = Vec::new();
        if self.next_batch_at().is_none_or(|time| time > now) {
            return batch;
        }
        while batch.len() < MAX_BATCH
            && self.waiting.first().is_some_and(|(due, _)| *due < now + self.batch_interval)
            && let Some((_, name)) = self.waiting.pop_first()
        {
            let Some(item) = self.items.get(&name) else { continue };
            let Some(node) = index.get(&name) else {
                self.items.remove(&name);
                continue;
            };
            batch.push(Job {
                node,
                work: item.work.clone(),
                queued_at: item.queued_at,
                started_at: now,
                attempts: item.attempts,
                requeue_at: None,
                generation: item.generation,
                finished: self.finished.clone(),
            });
        }
        self.in_flight += batch.len();
        if (1..MAX_BATCH).contains(&batch.len()) {
            self.earliest_batch = now + self.batch_interval;
        }
        batch
    }
}

/// Runs a controller on the Nodes of `index`. Returns only if a batch panics.
pub(crate) async fn run_queue<R: NodeReconciler>(reconciler: R, index: Index<NodeView>, health: Health) {
    let changes = index.subscribe().await;
    let reconciler = Arc::new(reconciler);
    let heartbeat = health.watch(R::NAME);
    let (sender, mut finished_jobs) = mpsc::channel(MAX_IN_FLIGHT);
    let mut queue = Queue::new(R::BATCH_INTERVAL, sender);
    let mut batches = JoinSet::new();
    // The first changes are the whole list of Nodes, so there are no others to wait for.
    let mut debounce = Duration::ZERO;
    loop {
        heartbeat.beat();
        let next_beat = Instant::now() + Heartbeat::PERIOD;
        let wake_at = queue.next_batch_at().map_or(next_beat, |time| time.min(next_beat));
        tokio::select! {
            biased;
            names = changes.next() => {
                let now = Instant::now();
                for name in names {
                    match reconciler.work_for(&name, index.get(&name).as_deref()) {
                        Some(work) => {
                            let delay = debounce + reconciler.initial_delay(&work);
                            queue.insert(name, work, now, delay);
                        }
                        None => queue.remove(&name),
                    }
                }
                debounce = R::BATCH_INTERVAL;
            }
            Some(finished) = finished_jobs.recv() => queue.finish(finished),
            Some(outcome) = batches.join_next() => {
                if outcome.is_err() {
                    return;
                }
            }
            () = sleep_until(wake_at) => {
                let batch = queue.take_batch(&index);
                if !batch.is_empty() {
                    let reconciler = Arc::clone(&reconciler);
                    batches.spawn(async move { reconciler.reconcile(batch).await });
                }
            }
        }
    }
}
