//! One bucket: its meters, and whether Azure has closed it.

use std::time::Duration;

use azure_ccm_backoff::Backoff;
use tokio::time::Instant;

use super::{limit::Limit, meter::Meter};

/// How long the trial request of a half-open bucket holds up the others. A trial that hangs must not stop them all.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to close a bucket for a 429 without `Retry-After`.
const THROTTLING_BACKOFF: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(320));

#[derive(Debug)]
pub(super) struct Bucket {
    /// What is left, after everyone's requests.
    pub(super) meter: Meter,
    /// What would be left after our own requests alone, if the refill came as late as it can.
    pub(super) stepwise: Meter,
    updated: Instant,
    pub(super) closed_until: Instant,
    /// Set until an answer shows that the bucket is open: requests go one at a time.
    half_open: Option<HalfOpen>,
    throttled_in_a_row: u32,
    pub(super) in_flight: u32,
    /// Requests ever admitted.
    pub(super) admitted: u64,
}

/// As in a circuit breaker: single trial requests find out whether the bucket is open.
#[derive(Debug)]
struct HalfOpen {
    /// Requests up to this number left before the bucket closed, and show nothing about it now.
    after: u64,
    next_trial: Instant,
}

impl Bucket {
    pub(super) fn new(limit: &Limit, now: Instant) -> Self {
        let half_open = matches!(limit, Limit::Policy(_)).then_some(HalfOpen { after: 0, next_trial: now });
        Self {
            meter: limit.meter(1.0),
            stepwise: limit.stepwise_meter(),
            updated: now,
            closed_until: now,
            half_open,
            throttled_in_a_row: 0,
            in_flight: 0,
            admitted: 0,
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.updated);
        self.meter.advance(elapsed, now);
        self.stepwise.advance(elapsed, now);
        self.updated = now;
    }

    /// When a request can go, leaving the share `reserve`.
    pub(super) fn ready_at(&self, reserve: f64, now: Instant) -> Instant {
        let next_trial = self.half_open.as_ref().map_or(now, |half_open| half_open.next_trial);
        let wait = self.meter.wait(reserve, now).max(self.stepwise.wait(reserve, now));
        (now + wait).max(self.closed_until).max(next_trial)
    }

    /// Admits a request, and gives its number.
    pub(super) fn admit(&mut self, now: Instant) -> u64 {
        self.meter.take(now);
        self.stepwise.take(now);
        self.in_flight += 1;
        self.admitted += 1;
        if let Some(half_open) = &mut self.half_open {
            half_open.next_trial = now + TRIAL_TIMEOUT;
        }
        self.admitted
    }

    /// Request `number` has ended; `was_answered` if Azure answered it without throttling.
    pub(super) fn release(&mut self, number: u64, was_answered: bool, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(1);
        match &mut self.half_open {
            Some(half_open) if number > half_open.after && was_answered => {
                self.half_open = None;
                self.throttled_in_a_row = 0;
            }
            Some(half_open) if number == self.admitted => half_open.next_trial = now,
            _ => {}
        }
    }

    /// Azure throttled request `number`. Gives the time at which the bucket opens.
    pub(super) fn close(&mut self, number: u64, retry_after: Option<Duration>, now: Instant) -> Instant {
        if self.half_open.as_ref().is_none_or(|half_open| number > half_open.after) {
            self.throttled_in_a_row += 1;
        }
        let wait = retry_after.unwrap_or_else(|| THROTTLING_BACKOFF.delay(self.throttled_in_a_row.saturating_sub(1)));
        self.closed_until = self.closed_until.max(now + wait.max(Duration::from_secs(1)));
        self.half_open = Some(HalfOpen { after: self.admitted, next_trial: now });
        self.closed_until
    }

    /// Whether a new bucket would be the same.
    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.in_flight == 0 && self.closed_until <= now && self.meter.is_full() && self.stepwise.is_full()
    }
}
