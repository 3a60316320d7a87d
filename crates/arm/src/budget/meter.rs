//! Counting requests against one limit. Nothing here reads a clock.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

const MAX_WAIT: Duration = Duration::from_hours(1);
/// Allows for the time that a request travels: Azure counts from its arrival, and we from its departure.
const TRANSIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) enum Meter {
    Unlimited,
    /// A token bucket that is refilled steadily.
    Tokens {
        level: f64,
        size: f64,
        per_second: f64,
    },
    /// A bucket that gets `refill` tokens at once in each `period`, at a moment that we do not know. With a `refill` of its whole
    /// size, it suits a fixed window and a sliding one alike.
    Steps {
        /// When each spent token is sure to be back, soonest first.
        returns: VecDeque<Instant>,
        size: usize,
        refill: usize,
        period: Duration,
    },
}

impl Meter {
    pub(super) fn tokens(size: f64, per_second: f64) -> Self {
        let size = size.max(1.0);
        Self::Tokens { level: size, size, per_second }
    }

    pub(super) fn steps(size: usize, refill: usize, period: Duration) -> Self {
        Self::Steps { returns: VecDeque::new(), size, refill, period }
    }

    pub(super) fn advance(&mut self, elapsed: Duration, now: Instant) {
        match self {
            Self::Unlimited => {}
            Self::Tokens { level, size, per_second } => *level = size.min(*level + *per_second * elapsed.as_secs_f64()),
            Self::Steps { returns, .. } => {
                let returned = returns.partition_point(|at| *at <= now);
                returns.drain(..returned);
            }
        }
    }

    /// How long until one request can go while the share `reserve` of the bucket stays.
    pub(super) fn wait(&self, reserve: f64, now: Instant) -> Duration {
        match self {
            Self::Unlimited => Duration::ZERO,
            Self::Tokens { level, size, per_second } => {
                let needed = size.min(1.0 + (reserve * size).floor());
                let lacking = needed - level;
                if lacking < 1e-9 {
                    return Duration::ZERO;
                }
                let wait = Duration::try_from_secs_f64(lacking / per_second).unwrap_or(MAX_WAIT);
                wait.clamp(Duration::from_millis(1), MAX_WAIT)
            }
            Self::Steps { returns, size, .. } => {
                let allowed = size - (reserve * *size as f64) as usize;
                nth_last(returns, allowed).map_or(Duration::ZERO, |at| at.saturating_duration_since(now))
            }
        }
    }

    pub(super) fn take(&mut self, now: Instant) {
        match self {
            Self::Unlimited => {}
            Self::Tokens { level, .. } => *level -= 1.0,
            Self::Steps { returns, refill, period, .. } => {
                let arrival = now + TRANSIT;
                // Only `refill` tokens return in one period, so this one queues behind the batch before it.
                let period_start = nth_last(returns, *refill).map_or(arrival, |previous| previous.max(arrival));
                returns.push_back(period_start + *period);
            }
        }
    }

    /// Follows a remainder that Azure reported. Up to `uncounted` of our requests may have arrived after it was taken.
    pub(super) fn follow(&mut self, remaining: f64, uncounted: f64) {
        if let Self::Tokens { level, size, .. } = self {
            *size = size.max(remaining + 1.0);
            *level = level.clamp(remaining - uncounted, remaining);
        }
    }

    /// Takes back the tokens that Azure has returned early, now that at least `remaining` are known to be there.
    pub(super) fn credit(&mut self, remaining: f64, now: Instant) {
        let Self::Steps { returns, size, refill, period } = self else { return };
        let early = returns.len().saturating_sub(size.saturating_sub(remaining as usize));
        if early > 0 {
            returns.drain(..early);
            for (place, at) in returns.iter_mut().enumerate() {
                *at = (*at).min(now + TRANSIT + *period * (1 + place / *refill) as u32);
            }
        }
    }

    /// Follows the remainder of a window whose allowance is known only by the largest remainder seen.
    pub(super) fn follow_window(&mut self, remaining: f64, uncounted: f64, minutes: u32) {
        /// The smallest allowance that such a window has been seen with, per minute.
        const MIN_RATE: f64 = 30.0;
        if matches!(self, Self::Unlimited) {
            *self = Self::tokens(MIN_RATE * f64::from(minutes), 0.0);
        }
        self.follow(remaining, uncounted);
        if let Self::Tokens { size, per_second, .. } = self {
            *per_second = *size / f64::from(minutes * 60);
        }
    }

    pub(super) fn remaining(&self) -> Option<f64> {
        match self {
            Self::Unlimited => None,
            Self::Tokens { level, .. } => Some(level.max(0.0).floor()),
            Self::Steps { returns, size, .. } => Some(size.saturating_sub(returns.len()) as f64),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        match self {
            Self::Unlimited => true,
            Self::Tokens { level, size, .. } => level >= size,
            Self::Steps { returns, .. } => returns.is_empty(),
        }
    }
}

fn nth_last(times: &VecDeque<Instant>, nth: usize) -> Option<Instant> {
    times.get(times.len().checked_sub(nth)?).copied()
}
