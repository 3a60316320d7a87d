//! The order in which pool writes are sent.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::Pool;

/// Limits how many writes are being sent at once. Their operations are awaited outside the queue.
///
/// Writes that join the same pools go in order of arrival, and take turns with writes that join other pools. So the
/// first member of a new pool does not wait for a thousand members of an old one.
#[derive(Debug)]
pub struct SendQueue {
    size: u16,
    slots: Arc<Semaphore>,
    lines: Mutex<BTreeMap<Vec<Pool>, Arc<Semaphore>>>,
}

/// Permission to send one write.
pub(crate) struct Slot {
    _head_of_line: Option<OwnedSemaphorePermit>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl SendQueue {
    /// A queue that lets `size` writes be sent at once, and at least one.
    pub fn new(size: usize) -> Self {
        let size = u16::try_from(size).unwrap_or(u16::MAX).max(1);
        Self { size, slots: Arc::new(Semaphore::new(size.into())), lines: Mutex::default() }
    }

    pub(crate) async fn slot(&self, join: &[Pool]) -> Slot {
        let line = {
            let mut lines = self.lines.lock();
            lines.retain(|_, line| Arc::strong_count(line) > 1);
            Arc::clone(lines.entry(join.to_vec()).or_insert_with(|| Arc::new(Semaphore::new(self.size.into()))))
        };
        // Acquiring fails only for a closed semaphore, and these are never closed.
        let head_of_line = line.acquire_owned().await.ok();
        let slot = Arc::clone(&self.slots).acquire_owned().await.ok();
        Slot { _head_of_line: head_of_line, _slot: slot }
    }

    /// Waits for the writes that are being sent. Nothing more is sent until the result is dropped.
    pub async fn pause(&self) -> impl Send + use<> {
        Arc::clone(&self.slots).acquire_many_owned(self.size.into()).await.ok()
    }
}

/// Runs `work` to its end, and holds `guard` meanwhile, but for `limit` at most: work that hangs must not hold up others.
pub(crate) async fn holding<G, T>(guard: &mut Option<G>, limit: Duration, work: impl Future<Output = T>) -> T {
    let mut work = Box::pin(work);
    match timeout(limit, &mut work).await {
        Ok(output) => output,
        Err(_) => {
            *guard = None;
            work.await
        }
    }
}
