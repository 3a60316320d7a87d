//! What the pool changes of one caller share: the pause for a load balancer's own write, and the queue of NIC writes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use azure_ccm_arm::ResourceId;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedRwLockWriteGuard, RwLock, RwLockReadGuard},
    time::Instant,
};

use crate::{Pool, toolkit::SendQueue};

/// Enough to use all that ARM allows, which is ten writes a second.
const MAX_CONCURRENT_NIC_WRITES: usize = 12;
/// How many of a pool's joins count as its first ones. Operations vary in length, so the first sent may not end first.
const FIRST_JOINS: usize = 3;
/// After this long, a pool's joins are counted anew.
const FIRST_JOINS_PERIOD: Duration = Duration::from_mins(5);

/// Lets the writer of a load balancer hold up changes to its members, each of which changes its ETag. Clones share
/// their state, so give the same one to all calls.
#[derive(Clone, Debug)]
pub struct Pace {
    pause: Arc<RwLock<()>>,
    nic_queue: Arc<SendQueue>,
    recent_joins: Arc<Mutex<BTreeMap<ResourceId, RecentJoins>>>,
}

#[derive(Debug)]
struct RecentJoins {
    since: Instant,
    count: usize,
}

/// Holds up changes to members until it is dropped.
#[derive(Debug)]
pub struct Pause(#[expect(dead_code, reason = "the guard is only held")] OwnedRwLockWriteGuard<()>);

impl Default for Pace {
    fn default() -> Self {
        Self {
            pause: Arc::default(),
            nic_queue: Arc::new(SendQueue::new(MAX_CONCURRENT_NIC_WRITES)),
            recent_joins: Arc::default(),
        }
    }
}

impl Pace {
    /// Waits a few seconds at most for the member writes that are being sent, and holds up the next ones until the guard
    /// is dropped.
    pub async fn pause(&self) -> Pause {
        Pause(Arc::clone(&self.pause).write_owned().await)
    }

    /// Waits until there is no pause. A new pause waits for the guard.
    pub(crate) async fn unpaused(&self) -> RwLockReadGuard<'_, ()> {
        self.pause.read().await
    }

    pub(crate) fn nic_queue(&self) -> &SendQueue {
        &self.nic_queue
    }

    /// Counts a join, and tells whether it is among the first of any of its pools. A Service may be waiting for those.
    pub(crate) fn count_join(&self, pools: &[Pool]) -> bool {
        let mut recent = self.recent_joins.lock();
        recent.retain(|_, joins| joins.since.elapsed() < FIRST_JOINS_PERIOD);
        let mut is_among_first = false;
        for pool in pools {
            let joins = recent.entry(pool.id.clone()).or_insert(RecentJoins { since: Instant::now(), count: 0 });
            joins.count += 1;
            is_among_first |= joins.count <= FIRST_JOINS;
        }
        is_among_first
    }
}
