//! Liveness: whether every controller's loop still runs. An outage of Azure or the API server does not count.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A loop without a heartbeat for this long has stalled.
const MAX_SILENCE: Duration = Duration::from_mins(5);

#[derive(Debug)]
struct WatchedLoop {
    name: &'static str,
    last_beat: Mutex<Instant>,
}

/// The loops that are watched. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<Vec<Weak<WatchedLoop>>>>);

/// One loop's sign of life. The loop is watched until this is dropped.
#[derive(Debug)]
pub struct Heartbeat(Arc<WatchedLoop>);

impl Health {
    /// Starts to watch a loop.
    pub fn watch(&self, name: &'static str) -> Heartbeat {
        let watched = Arc::new(WatchedLoop { name, last_beat: Mutex::new(Instant::now()) });
        let mut loops = self.0.lock();
        loops.retain(|other| other.strong_count() > 0);
        loops.push(Arc::downgrade(&watched));
        Heartbeat(watched)
    }

    /// The names of the loops that have had no heartbeat for five minutes.
    pub fn stalled(&self) -> Vec<&'static str> {
        let loops = self.0.lock();
        loops
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|watched| watched.last_beat.lock().elapsed() > MAX_SILENCE)
            .map(|watched| watched.name)
            .collect()
    }
}

impl Heartbeat {
    /// How often an idle loop should wake to beat.
    pub const PERIOD: Duration = Duration::from_secs(30);

    /// Records that the loop is alive.
    pub fn beat(&self) {
        *self.0.last_beat.lock() = Instant::now();
    }

    /// Beats while `work` runs. Use it only for calls that have deadlines of their own.
    pub async fn during<F: Future>(&self, work: F) -> F::Output {
        let mut work = std::pin::pin!(work);
        loop {
            self.beat();
            if let Ok(output) = tokio::time::timeout(Self::PERIOD, &mut work).await {
                return output;
            }
        }
    }
}
