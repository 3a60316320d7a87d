//! Finds out whose change made Azure refuse a batch, so that the others can be served.

use std::collections::HashSet;

use crate::Uid;

/// Enough to find two or three culprits among some hundred Services. Those still in doubt then wait, and are tried again.
const MAX_SPLITS: u32 = 24;

pub(super) struct Inquiry {
    /// Batches still to be tried, the next one last. An empty one is a write that changes nothing.
    batches: Vec<Vec<Uid>>,
    splits: u32,
}

impl Inquiry {
    /// Begins with a write that changes nothing, if there can be one: if that is refused too, no Service is at fault.
    pub(super) fn open(refused: &[Uid], can_write_nothing: bool) -> Self {
        let mut inquiry = Self { batches: Vec::new(), splits: 0 };
        inquiry.split(refused);
        inquiry.batches.extend(can_write_nothing.then(Vec::new));
        inquiry
    }

    /// Gives false if there have been too many splits.
    pub(super) fn split(&mut self, refused: &[Uid]) -> bool {
        self.splits += 1;
        let (first, second) = refused.split_at(refused.len() / 2);
        self.batches.extend([second.to_vec(), first.to_vec()].into_iter().filter(|_| self.splits <= MAX_SPLITS));
        self.splits <= MAX_SPLITS
    }

    /// Puts back a batch whose write told nothing.
    pub(super) fn repeat(&mut self, batch: Vec<Uid>) {
        self.batches.push(batch);
    }

    pub(super) fn covers(&self, uid: &Uid) -> bool {
        self.batches.iter().any(|batch| batch.contains(uid))
    }

    /// The next batch, of those Services that still want a change.
    pub(super) fn next(&mut self, wanting: &[Uid]) -> Option<Vec<Uid>> {
        let wanting: HashSet<_> = wanting.iter().collect();
        loop {
            let mut batch = self.batches.pop()?;
            let was_empty = batch.is_empty();
            batch.retain(|uid| wanting.contains(uid));
            if was_empty || !batch.is_empty() {
                return Some(batch);
            }
        }
    }
}
