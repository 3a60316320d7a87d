//! Liveness: whether every controller's loop still turns. What Azure or the API server do has no part in it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A loop that has not turned for this long is wedged.
const MAX_SILENCE: Duration = Duration::from_mins(5);

type Beat = (&'static str, Mutex<Instant>);

/// The loops that are watched. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<Vec<Weak<Beat>>>>);

/// One loop's sign of life. The loop is watched until this is dropped.
#[derive(Debug)]
pub struct Heartbeat(Arc<Beat>);

impl Health {
    /// Starts to watch a loop.
    pub fn watch(&self, name: &'static str) -> Heartbeat {
        let beat = Arc::new((name, Mutex::new(Instant::now())));
        let mut all = self.0.lock();
        all.retain(|beat| beat.strong_count() > 0);
        all.push(Arc::downgrade(&beat));
        Heartbeat(beat)
    }

    /// The names of the loops that have stopped turning.
    pub fn wedged(&self) -> Vec<&'static str> {
        let all = self.0.lock();
        all.iter()
            .filter_map(Weak::upgrade)
            .filter(|beat| beat.1.lock().elapsed() > MAX_SILENCE)
            .map(|beat| beat.0)
            .collect()
    }
}

impl Heartbeat {
    /// How often an idle loop should wake to beat.
    pub const PERIOD: Duration = Duration::from_secs(30);

    /// The loop has turned.
    pub fn beat(&self) {
        *self.0.1.lock() = Instant::now();
    }

    /// Beats while `work` runs. It is for calls that have deadlines of their own.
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
