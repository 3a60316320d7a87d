//! Schedules work on Nodes: whose turn it is, in which batch, and when again.
//!
//! Nodes that fall due together form a batch, so that one list can answer for them. Batches run side by side, so a slow
//! one holds up no later Node.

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

const LARGEST_BATCH: usize = 500;
const MAX_IN_FLIGHT: usize = 1500;
/// When a job that did not ask for another time comes again, if its Node still needs it.
const RECHECK: Duration = Duration::from_secs(10);

pub(crate) trait Chore: Send + Sync + 'static {
    /// What a Node needs. When it changes, the work on that Node starts afresh.
    type Need: Clone + PartialEq + Send + Sync;
    const NAME: &'static str;
    /// Batches start no more often than this.
    const TICK: Duration;

    /// Sees every change of every Node, and all Nodes before the first batch.
    fn need(&self, key: &str, node: Option<&NodeView>) -> Option<Self::Need>;

    /// How long after a need arises it is first seen to.
    fn delay(&self, _: &Self::Need) -> Duration {
        Duration::ZERO
    }

    fn run(&self, batch: Vec<Job<Self::Need>>) -> impl Future<Output = ()> + Send;
}

/// One turn of one Node. It ends when it is dropped.
pub(crate) struct Job<N> {
    pub(crate) node: Arc<NodeView>,
    pub(crate) need: N,
    /// When the need was first seen.
    pub(crate) arose: Instant,
    /// When this turn began; the same for a whole batch.
    pub(crate) began: Instant,
    /// The turns before this one.
    pub(crate) turns: u32,
    again: Option<Instant>,
    ticket: u64,
    ended: mpsc::Sender<(ObjectKey, u64, Instant)>,
}

impl<N> Job<N> {
    /// Ends the turn. The next comes at `time`, if the Node still has this need.
    pub(crate) fn again_at(mut self, time: Instant) {
        self.again = Some(time);
    }
}

impl<N> Drop for Job<N> {
    fn drop(&mut self) {
        // The channel has room for every job in flight.
        self.ended
            .try_send((
                Arc::clone(&self.node.name),
                self.ticket,
                self.again.unwrap_or_else(|| Instant::now() + RECHECK),
            ))
            .ok();
    }
}

struct Item<N> {
    need: N,
    arose: Instant,
    turns: u32,
    ticket: u64,
    due: Instant,
}

pub(crate) async fn drive<C: Chore>(chore: C, index: Index<NodeView>, health: Health) {
    let changes = index.subscribe().await;
    let (chore, heartbeat) = (Arc::new(chore), health.watch(C::NAME));
    let (ended, mut endings) = mpsc::channel(MAX_IN_FLIGHT);
    let (mut items, mut queue) = (HashMap::<ObjectKey, Item<C::Need>>::new(), BTreeSet::<(Instant, ObjectKey)>::new());
    let (mut batches, mut in_flight, mut tickets) = (JoinSet::new(), 0, 0);
    // The first changes are all the Nodes, so no others are waited for.
    let (mut next_tick, mut gathering) = (Instant::now(), Duration::ZERO);
    loop {
        heartbeat.beat();
        // A need waits a whole tick, so that others can join it.
        let next =
            queue.first().filter(|_| in_flight + LARGEST_BATCH <= MAX_IN_FLIGHT).map(|(due, _)| (*due).max(next_tick));
        let idle_until = Instant::now() + Heartbeat::PERIOD;
        tokio::select! {
            biased;
            keys = changes.next() => {
                let now = Instant::now();
                for key in keys {
                    let need = chore.need(&key, index.get(&key).as_deref());
                    if items.get(&key).map(|item| &item.need) == need.as_ref() {
                        continue;
                    }
                    items.remove(&key).map(|old| queue.remove(&(old.due, key.clone())));
                    let Some(need) = need else { continue };
                    let due = now + gathering + chore.delay(&need);
                    tickets += 1;
                    queue.insert((due, key.clone()));
                    items.insert(key, Item { need, arose: now, turns: 0, ticket: tickets, due });
                }
                gathering = C::TICK;
            }
            Some((key, ticket, due)) = endings.recv() => {
                in_flight -= 1;
                if let Some(item) = items.get_mut(&key).filter(|item| item.ticket == ticket) {
                    (item.due, item.turns) = (due, item.turns + 1);
                    queue.insert((due, key));
                }
            }
            Some(Err(_)) = batches.join_next() => return,
            () = sleep_until(next.map_or(idle_until, |next| next.min(idle_until))) => {
                let began = Instant::now();
                let mut batch = Vec::new();
                while next.is_some_and(|next| next <= began) && batch.len() < LARGEST_BATCH {
                    let is_due = queue.first().is_some_and(|(due, _)| *due < began + C::TICK);
                    let Some((_, key)) = is_due.then(|| queue.pop_first()).flatten() else { break };
                    let Some((node, item)) = index.get(&key).zip(items.get(&key)) else { continue };
                    let Item { arose, turns, ticket, .. } = *item;
                    batch.push(Job { node, need: item.need.clone(), arose, began, turns, again: None, ticket, ended: ended.clone() });
                }
                if !batch.is_empty() {
                    in_flight += batch.len();
                    next_tick = if batch.len() < LARGEST_BATCH { began + C::TICK } else { next_tick };
                    let chore = Arc::clone(&chore);
                    batches.spawn(async move { chore.run(batch).await });
                }
            }
        }
        while let Some(outcome) = batches.try_join_next() {
            if outcome.is_err() {
                return;
            }
        }
    }
}
