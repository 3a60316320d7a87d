//! One object's events that wait to be written, and when each may be. Nothing here waits or reads a clock.
//!
//! Events are written in the order in which they last happened, so that the latest event of an object tells its present
//! state. Limits delay an event, and never drop it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use azure_ccm_backoff::Backoff;
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

/// How many different events of one object are remembered.
const MAX_SERIES: usize = 16;
/// An event that repeats, with nothing else in between, is written this often.
const REPEAT_INTERVAL: Duration = Duration::from_secs(30);
/// One object gets a burst of writes, and then one write in each `WRITE_SPACING`.
const WRITE_BURST: u32 = 25;
const WRITE_SPACING: Duration = Duration::from_secs(5);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30)).jitter(0.2);
/// About a quarter of an hour.
const MAX_ATTEMPTS: u32 = 32;
/// An Event's timestamps have whole seconds.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Severity {
    Normal,
    Warning,
}

/// What an event says. Events that say the same are one series, and one Event object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Content {
    pub(super) severity: Severity,
    pub(super) reason: &'static str,
    pub(super) message: Arc<str>,
}

#[derive(Debug)]
pub(super) struct Series {
    pub(super) content: Content,
    /// Ends the Event's name. It is fixed before the first attempt, so that a retry cannot make a second Event.
    pub(super) id: i128,
    pub(super) first: Timestamp,
    pub(super) last: Timestamp,
    pub(super) count: i32,
    /// Whether the Event is known to have been created.
    pub(super) exists: bool,
    is_pending: bool,
}

struct LastWrite {
    id: i128,
    severity: Severity,
    timestamp: Timestamp,
    at: Instant,
}

pub(super) struct ObjectQueue {
    /// In the order in which they last happened.
    series: VecDeque<Series>,
    last_write: Option<LastWrite>,
    /// When the rate limit's bucket will have refilled from every write so far.
    bucket_full_at: Instant,
    failures: u32,
    retry_at: Instant,
}

impl ObjectQueue {
    pub(super) fn new(now: Instant) -> Self {
        Self { series: VecDeque::with_capacity(1), last_write: None, bucket_full_at: now, failures: 0, retry_at: now }
    }

    /// Adds an event that happened at `time`.
    pub(super) fn push(&mut self, content: Content, time: Timestamp) {
        let position = self.series.iter().position(|series| series.content == content);
        let mut series = position.and_then(|position| self.series.remove(position)).unwrap_or_else(|| {
            let unused_id = self.series.iter().map(|series| series.id + 1).max().unwrap_or(0);
            let id = time.as_nanosecond().max(unused_id);
            Series { content, id, first: time, last: time, count: 0, exists: false, is_pending: true }
        });
        series.count = series.count.saturating_add(1);
        series.last = time;
        series.is_pending = true;
        if self.series.len() == MAX_SERIES {
            self.series.pop_front();
        }
        self.series.push_back(series);
    }

    /// When the next write is due, or `None` if everything is written.
    pub(super) fn due_at(&self) -> Option<Instant> {
        let mut pending = self.series.iter().filter(|series| series.is_pending);
        let next = pending.next()?;
        let mut due = self.retry_at;
        if let Some(allowed_at) = self.bucket_full_at.checked_sub(WRITE_SPACING * (WRITE_BURST - 1)) {
            due = due.max(allowed_at);
        }
        match &self.last_write {
            Some(last) if last.id == next.id && pending.next().is_none() => due = due.max(last.at + REPEAT_INTERVAL),
            Some(last) if last.ties_with_warning(next) => due = due.max(last.at + TIMESTAMP_RESOLUTION),
            _ => {}
        }
        Some(due)
    }

    /// The series to write next, with a `last` that sorts after the previous write's.
    pub(super) fn next(&mut self) -> Option<&Series> {
        let next = self.series.iter_mut().find(|series| series.is_pending)?;
        match &self.last_write {
            Some(last) if last.ties_with_warning(next) => next.last = last.timestamp + TIMESTAMP_RESOLUTION,
            Some(last) => next.last = next.last.max(last.timestamp),
            None => {}
        }
        Some(next)
    }

    /// The write of [`ObjectQueue::next`] succeeded.
    pub(super) fn written(&mut self, now: Instant) {
        let Some(series) = self.series.iter_mut().find(|series| series.is_pending) else { return };
        series.is_pending = false;
        series.exists = true;
        self.last_write =
            Some(LastWrite { id: series.id, severity: series.content.severity, timestamp: series.last, at: now });
        self.bucket_full_at = self.bucket_full_at.max(now) + WRITE_SPACING;
        self.failures = 0;
    }

    /// The write of [`ObjectQueue::next`] failed. Returns whether it will be tried again.
    pub(super) fn failed(&mut self, is_transient: bool, now: Instant) -> bool {
        self.failures += 1;
        if is_transient && self.failures < MAX_ATTEMPTS {
            self.retry_at = now + RETRY_BACKOFF.delay(self.failures - 1);
            return true;
        }
        self.failures = 0;
        if let Some(series) = self.series.iter_mut().find(|series| series.is_pending) {
            series.is_pending = false;
        }
        false
    }

    /// Whether nothing waits, and nothing has been written for `time`.
    pub(super) fn is_idle_for(&self, time: Duration, now: Instant) -> bool {
        self.due_at().is_none() && self.last_write.as_ref().is_none_or(|last| last.at + time <= now)
    }
}

impl LastWrite {
    /// `kubectl` sorts events by timestamp, so good news in the same second as a Warning could be shown before it.
    fn ties_with_warning(&self, next: &Series) -> bool {
        self.severity == Severity::Warning
            && next.content.severity == Severity::Normal
            && next.last.as_second() <= self.timestamp.as_second()
    }
}
