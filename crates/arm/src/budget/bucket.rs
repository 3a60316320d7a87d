//! One bucket: its meters, and whether Azure has closed it.

use std::time::Duration;

use tokio::time::Instant;

use super::{meter::Meter, policy::Limit};

/// How long a lone request holds the others up. One that hangs must not stop them all.
const SCOUT_TIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Bucket {
    /// What is left, after everyone's requests.
    pub(super) meter: Meter,
    /// What would be left after ours alone, if the refill came as late as it can.
    pub(super) pace: Meter,
    updated: Instant,
    pub(super) closed_until: Instant,
    /// Set until an answer shows that the bucket is open: requests go one at a time.
    scouting: Option<Scouting>,
    /// 429s in a row, for those that do not say how long to wait.
    strikes: u32,
    pub(super) in_flight: u32,
    /// Requests ever admitted.
    pub(super) admitted: u64,
}

#[derive(Debug)]
struct Scouting {
    /// Requests up to this number left before the bucket closed, and show nothing about it now.
    after: u64,
    next: Instant,
}

impl Bucket {
    pub(super) fn new(limit: &Limit, now: Instant) -> Self {
        let scouting = matches!(limit, Limit::Policy(_)).then_some(Scouting { after: 0, next: now });
        Self {
            meter: limit.meter(1.0),
            pace: limit.pace(),
            updated: now,
            closed_until: now,
            scouting,
            strikes: 0,
            in_flight: 0,
            admitted: 0,
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.updated);
        self.meter.advance(elapsed, now);
        self.pace.advance(elapsed, now);
        self.updated = now;
    }

    /// When a request can go, leaving the share `reserve`.
    pub(super) fn ready_at(&self, reserve: f64, now: Instant) -> Instant {
        let scouted = self.scouting.as_ref().map_or(now, |scouting| scouting.next);
        let wait = self.meter.wait(reserve, now).max(self.pace.wait(reserve, now));
        (now + wait).max(self.closed_until).max(scouted)
    }

    /// Admits a request, and gives its number.
    pub(super) fn admit(&mut self, now: Instant) -> u64 {
        self.meter.take(now);
        self.pace.take(now);
        self.in_flight += 1;
        self.admitted += 1;
        if let Some(scouting) = &mut self.scouting {
            scouting.next = now + SCOUT_TIME;
        }
        self.admitted
    }

    /// Request `number` has ended; `passed` if Azure answered it without throttling.
    pub(super) fn release(&mut self, number: u64, passed: bool, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(1);
        match &mut self.scouting {
            Some(scouting) if number > scouting.after && passed => (self.scouting, self.strikes) = (None, 0),
            Some(scouting) if number == self.admitted => scouting.next = now,
            _ => {}
        }
    }

    /// Azure throttled request `number`. Gives the time at which the bucket opens.
    pub(super) fn close(&mut self, number: u64, retry_after: Option<Duration>, now: Instant) -> Instant {
        if self.scouting.as_ref().is_none_or(|scouting| number > scouting.after) {
            self.strikes += 1;
        }
        let guess = Duration::from_secs(5 << self.strikes.saturating_sub(1).min(6));
        self.closed_until = self.closed_until.max(now + retry_after.unwrap_or(guess).max(Duration::from_secs(1)));
        self.scouting = Some(Scouting { after: self.admitted, next: now });
        self.closed_until
    }

    /// Whether a new bucket would be the same.
    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.in_flight == 0 && self.closed_until <= now && self.meter.is_full() && self.pace.is_full()
    }
}
