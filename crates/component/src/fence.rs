//! Whether this process may write. The clients of both APIs ask just before they send a write.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::clock;

#[derive(Clone, Copy, Debug)]
enum State {
    /// There is no leader election.
    Open,
    /// Open until either clock reaches its deadline: the monotonic one stands still while a machine is suspended, and the other can be set back.
    Until(Instant, Timestamp),
    /// Closed until the Lease is taken.
    NotYet,
    /// Closed for good.
    Shut,
}

/// Says whether this process may write. Clones share it.
#[derive(Clone, Debug)]
pub struct Fence {
    state: Arc<Mutex<State>>,
    writes: TaskTracker,
}

impl Fence {
    /// With `needs_lease`, the fence is closed until [`Fence::open_until`]. Without, it is open.
    pub fn new(needs_lease: bool) -> Self {
        let writes = TaskTracker::new();
        // Only a closed tracker can be waited for. It goes on counting.
        writes.close();
        Self { state: Arc::new(Mutex::new(if needs_lease { State::NotYet } else { State::Open })), writes }
    }

    /// Allows writes until `deadline`, unless the fence has been shut.
    pub fn open_until(&self, deadline: Instant) {
        let mut state = self.state.lock();
        if !matches!(*state, State::Shut) {
            *state = State::Until(deadline, clock::now() + deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Permission for one write, to be held until the write is answered. `None` if the fence is closed.
    pub fn enter(&self) -> Option<TaskTrackerToken> {
        let state = self.state.lock();
        let is_open = match *state {
            State::Open => true,
            State::Until(monotonic, wall) => Instant::now() < monotonic && clock::now() < wall,
            State::NotYet | State::Shut => false,
        };
        is_open.then(|| self.writes.token())
    }

    /// Forbids writes for good, and waits for those under way. Gives whether they ended in time.
    pub async fn shut(&self, max_wait: Duration) -> bool {
        *self.state.lock() = State::Shut;
        self.wait_for_writes(max_wait).await
    }

    /// Waits until no write is under way. Gives whether that came about in time.
    pub async fn wait_for_writes(&self, max_wait: Duration) -> bool {
        tokio::time::timeout(max_wait, self.writes.wait()).await.is_ok()
    }
}
