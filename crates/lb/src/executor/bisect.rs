//! Finds out whose change made a batch be refused, so that the other Services can be served.

use std::collections::{HashMap, HashSet};

use super::backoff::Task;
use crate::Uid;

/// Enough to find two or three culprits among some hundred Services. Those still in doubt then wait, and are tried again.
const MAX_SPLITS: u32 = 24;

/// The searches that are under way, one for each refused write.
#[derive(Debug, Default)]
pub(super) struct Bisect(HashMap<Task, Search>);

#[derive(Debug, Default)]
struct Search {
    /// Batches still to be tried, the next one last. An empty one is a write that changes nothing.
    batches: Vec<Vec<Uid>>,
    splits: u32,
}

/// The Services that are held responsible for a refusal.
pub(super) enum Blame {
    /// The search goes on.
    NobodyYet,
    Culprits(Vec<Uid>),
    /// The search has ended without finding which of these Services is at fault.
    Suspects(Vec<Uid>),
}

impl Bisect {
    /// Suspects first the Services that the refusal `named`, and else splits the batch. With `tries_no_change`, a search begins
    /// with a write that changes nothing: if that is refused too, no Service is at fault.
    pub(super) fn refused(
        &mut self,
        task: &Task,
        batch: Vec<Uid>,
        mut named: Vec<Uid>,
        tries_no_change: bool,
    ) -> Blame {
        if batch.len() == 1 {
            return Blame::Culprits(batch);
        }
        named.retain(|uid| batch.contains(uid));
        if (1..batch.len()).contains(&named.len()) {
            self.repeat(task, batch.into_iter().filter(|uid| !named.contains(uid)).collect());
            return Blame::Culprits(named);
        }
        let is_new = !self.0.contains_key(task);
        let search = self.0.entry(task.clone()).or_default();
        search.splits += 1;
        if search.splits > MAX_SPLITS {
            return Blame::Suspects(batch);
        }
        let (first, second) = batch.split_at(batch.len() / 2);
        search.batches.extend([second.to_vec(), first.to_vec()]);
        if is_new && tries_no_change {
            search.batches.push(Vec::new());
        }
        Blame::NobodyYet
    }

    /// Puts back a batch whose write told nothing, if a search is under way.
    pub(super) fn repeat(&mut self, task: &Task, batch: Vec<Uid>) {
        if let Some(search) = self.0.get_mut(task) {
            search.batches.push(batch);
        }
    }

    pub(super) fn end(&mut self, task: &Task) {
        self.0.remove(task);
    }

    pub(super) fn retain(&mut self, is_wanted: impl Fn(&Task) -> bool) {
        self.0.retain(|task, _| is_wanted(task));
    }

    /// The Services that a search has yet to try.
    pub(super) fn suspects(&self, task: &Task) -> HashSet<Uid> {
        self.0.get(task).into_iter().flat_map(|search| &search.batches).flatten().cloned().collect()
    }

    /// The next batch of a search, without the Services that no longer want a change. `None` ends the search.
    /// A write that changes nothing is left out unless the resource still `exists`, since it would make an empty one.
    pub(super) fn next(&mut self, task: &Task, exists: bool, is_wanting: impl Fn(&Uid) -> bool) -> Option<Vec<Uid>> {
        let search = self.0.get_mut(task)?;
        while let Some(mut batch) = search.batches.pop() {
            let is_no_change = batch.is_empty();
            batch.retain(&is_wanting);
            if (is_no_change && exists) || !batch.is_empty() {
                return Some(batch);
            }
        }
        self.end(task);
        None
    }
}
