//! The 404s that Azure has given for each VM, and what a run of them shows. Nothing here does I/O.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::{Fault, Missing, ResourceId};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::witness::Witness;

/// ARM answers 404 from an index that can lag, so a second 404 counts only this long after the first.
pub(crate) const MIN_GAP: Duration = Duration::from_secs(5);
/// In a longer time a VM can be made anew under its name, so two 404s further apart than this need a third.
const MAX_CLOSE_GAP: Duration = Duration::from_secs(15);
/// Two 404s further apart than this are separate lapses, and do not confirm each other.
const MAX_GAP: Duration = Duration::from_mins(2);
/// How long 404s must last when no other VM can show that Azure is answering rightly.
pub(crate) const MIN_UNWITNESSED_SPAN: Duration = Duration::from_mins(2);
/// Older 404s are forgotten, so that the log of a VM that is asked about for ever stays small.
const MAX_AGE: Duration = Duration::from_mins(5);

/// One 404 for one VM.
#[derive(Clone, Debug)]
pub(crate) struct NotFound {
    pub(crate) asked: Instant,
    pub(crate) answered: Instant,
    pub(crate) missing: Missing,
    pub(crate) fault: Arc<Fault>,
    /// The latest witness that had already answered when this request was made.
    pub(crate) witness: Option<Witness>,
}

/// For each VM, the 404s since any other news of that VM, oldest first.
#[derive(Default)]
pub(crate) struct NotFoundLog(Mutex<HashMap<ResourceId, Vec<NotFound>>>);

impl NotFoundLog {
    pub(crate) fn add(&self, vm: &ResourceId, new: NotFound) {
        let is_unbroken = |run: &[NotFound]| run.last().is_some_and(|last| last.answered + MAX_GAP > new.asked);
        let mut runs = self.0.lock();
        // Sweeping only when the map would grow keeps the cost of an insert constant on average.
        if runs.len() == runs.capacity() {
            runs.retain(|_, run| is_unbroken(run));
        }
        let run = runs.entry(vm.clone()).or_default();
        if !is_unbroken(run) {
            run.clear();
        }
        run.retain(|old| old.answered + MAX_AGE > new.asked);
        run.push(new);
    }

    pub(crate) fn clear(&self, vm: &ResourceId) {
        self.0.lock().remove(vm);
    }

    /// When the VM last answered 404, unless it has been seen since.
    pub(crate) fn latest(&self, vm: &ResourceId) -> Option<Instant> {
        Some(self.0.lock().get(vm)?.last()?.answered)
    }

    /// The VM's 404s, without those that were asked for before `since`.
    pub(crate) fn run(&self, vm: &ResourceId, since: Option<Instant>) -> Vec<NotFound> {
        let runs = self.0.lock();
        let all = runs.get(vm).into_iter().flatten();
        all.filter(|answer| since.is_none_or(|since| answer.asked >= since)).cloned().collect()
    }
}

/// The last 404 of a run, and the earlier one that it confirms.
pub(crate) struct ConfirmedPair<'a> {
    pub(crate) first: &'a NotFound,
    pub(crate) last: &'a NotFound,
}

impl<'a> ConfirmedPair<'a> {
    pub(crate) fn of(run: &'a [NotFound]) -> Option<Self> {
        let well_before = |later: &NotFound| run.iter().rfind(|earlier| earlier.answered + MIN_GAP <= later.asked);
        let last = run.last()?;
        let first = well_before(last)?;
        let is_close = last.answered <= first.answered + MAX_CLOSE_GAP;
        // Under a low request limit no two answers are ever close, so a third answer must be able to do instead.
        let has_third = well_before(first).is_some();
        (is_close || has_third).then_some(Self { first, last })
    }

    /// The witness that answered between the two 404s. One that answered only after both would show nothing: a fault
    /// of Azure's could have ended just then.
    pub(crate) fn witness(&self) -> Option<&'a Witness> {
        self.last.witness.as_ref().filter(|witness| witness.asked > self.first.answered)
    }
}

/// The time from the first 404 of a run to the last.
pub(crate) fn span(run: &[NotFound]) -> Duration {
    match (run.first(), run.last()) {
        (Some(first), Some(last)) => last.asked.saturating_duration_since(first.answered),
        _ => Duration::ZERO,
    }
}
