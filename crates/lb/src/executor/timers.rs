//! When the engine reconciles next. Every deadline is registered here.

use std::time::Duration;

use tokio::time::Instant;

const DRIFT_PERIOD: Duration = Duration::from_mins(5);
/// Changes come in bursts, and one plan serves a burst.
const DEBOUNCE: Duration = Duration::from_millis(20);
/// The least debounce while many operations run, since those end one by one.
const BUSY_DEBOUNCE: Duration = Duration::from_millis(200);
/// A reconcile costs in proportion to the Services that wait, so with hundreds of them it comes less often.
const DEBOUNCE_PER_SERVICE: Duration = Duration::from_millis(1);
const MAX_DEBOUNCE: Duration = Duration::from_millis(600);
/// How many operations make the engine busy.
const BUSY: usize = 30;

#[derive(Debug)]
pub(super) struct Timers {
    wake_at: Instant,
    drift_at: Instant,
    /// A deadline is registered that is a step of the work, as against a retry or a periodic read.
    is_work_near: bool,
}

impl Timers {
    pub(super) fn new() -> Self {
        Self { wake_at: Instant::now(), drift_at: Instant::now() + DRIFT_PERIOD, is_work_near: true }
    }

    pub(super) fn next(&self) -> Instant {
        self.wake_at
    }

    pub(super) fn wake_at(&mut self, time: Instant) {
        self.wake_at = self.wake_at.min(time);
    }

    /// Whether `time` has come. If it has not, the engine wakes when it does.
    pub(super) fn is_due(&mut self, time: Instant) -> bool {
        let is_due = time <= Instant::now();
        if !is_due {
            self.wake_at(time);
        }
        is_due
    }

    /// As [`Self::is_due`], for a short wait during which the engine does not count as idle.
    pub(super) fn is_due_for_work(&mut self, time: Instant) -> bool {
        let is_due = self.is_due(time);
        self.is_work_near |= !is_due;
        is_due
    }

    pub(super) fn is_work_near(&self) -> bool {
        self.is_work_near
    }

    pub(super) fn wake_now(&mut self) {
        self.is_work_near = true;
        self.wake_at(Instant::now());
    }

    /// Something has changed while `backlog` changes of Services are wanted, and `running` operations run.
    pub(super) fn debounce(&mut self, backlog: usize, running: usize) {
        self.is_work_near = true;
        let for_backlog = DEBOUNCE_PER_SERVICE * u32::try_from(backlog).unwrap_or(u32::MAX);
        let delay = if backlog + running < BUSY { DEBOUNCE } else { for_backlog.clamp(BUSY_DEBOUNCE, MAX_DEBOUNCE) };
        self.wake_at(Instant::now() + delay);
    }

    /// Forgets every deadline, since a reconcile registers anew those that still hold. Gives whether it is time to look for
    /// drift.
    pub(super) fn begin_reconcile(&mut self) -> bool {
        let now = Instant::now();
        let is_drift_due = self.drift_at <= now;
        if is_drift_due {
            self.drift_at = now + DRIFT_PERIOD;
        }
        self.wake_at = self.drift_at;
        self.is_work_near = false;
        is_drift_due
    }
}
