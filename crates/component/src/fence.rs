//! The right to write. Both API clients ask for it just before they send.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::clock;

#[derive(Clone, Copy, Debug)]
enum State {
    Open,
    /// By both clocks: the monotonic one stands still while a machine is suspended, and the other can be set back.
    Until(Instant, Timestamp),
    NotYet,
    Shut,
}

/// Says whether this process may write. Clones share it.
#[derive(Clone, Debug)]
pub struct Fence {
    state: Arc<Mutex<State>>,
    writes: TaskTracker,
}

impl Fence {
    /// A fence that needs a Lease to open it, or else is open.
    pub fn new(needs_lease: bool) -> Self {
        Self {
            state: Arc::new(Mutex::new(if needs_lease { State::NotYet } else { State::Open })),
            writes: TaskTracker::new(),
        }
    }

    /// Allows writes until `deadline`, unless the fence has been shut.
    pub fn open_until(&self, deadline: Instant) {
        let mut state = self.state.lock();
        if !matches!(*state, State::Shut) {
            *state = State::Until(deadline, clock::now() + deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Leave for one write, to be held until it is answered.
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
    pub async fn shut(&self, patience: Duration) -> bool {
        *self.state.lock() = State::Shut;
        self.writes.close();
        tokio::time::timeout(patience, self.writes.wait()).await.is_ok()
    }
}
