//! Counting requests against one limit. Nothing here reads a clock.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

const LONGEST_WAIT: Duration = Duration::from_hours(1);

#[derive(Debug)]
pub(super) enum Meter {
    Unlimited,
    Tokens {
        level: f64,
        size: f64,
        per_second: f64,
    },
    /// At most `size` requests in any span of `length`, which suits a fixed window and a sliding one alike.
    Window {
        sent: VecDeque<Instant>,
        size: usize,
        length: Duration,
    },
}

impl Meter {
    pub(super) fn tokens(size: f64, per_second: f64) -> Self {
        let size = size.max(1.0);
        Self::Tokens { level: size, size, per_second }
    }

    pub(super) fn window(size: usize, length: Duration) -> Self {
        // Azure counts from the arrival of a request, and we from its departure.
        Self::Window { sent: VecDeque::new(), size, length: length + Duration::from_secs(2) }
    }

    pub(super) fn advance(&mut self, elapsed: Duration, now: Instant) {
        match self {
            Self::Unlimited => {}
            Self::Tokens { level, size, per_second } => *level = size.min(*level + *per_second * elapsed.as_secs_f64()),
            Self::Window { sent, length, .. } => drop(sent.drain(..sent.partition_point(|at| *at + *length <= now))),
        }
    }

    /// How long until one request can go while the share `reserve` of the bucket stays.
    pub(super) fn wait(&self, reserve: f64, now: Instant) -> Duration {
        match self {
            Self::Unlimited => Duration::ZERO,
            Self::Tokens { level, size, per_second } => match size.min(1.0 + (reserve * size).floor()) - level {
                ..1e-9 => Duration::ZERO,
                lack => Duration::try_from_secs_f64(lack / per_second)
                    .map_or(LONGEST_WAIT, |wait| wait.clamp(Duration::from_millis(1), LONGEST_WAIT)),
            },
            Self::Window { sent, size, length } => {
                let allowed = (*size as f64 * (1.0 - reserve)) as usize;
                let in_the_way = sent.len().checked_sub(allowed).and_then(|index| sent.get(index));
                in_the_way.map_or(Duration::ZERO, |at| (*at + *length).saturating_duration_since(now))
            }
        }
    }

    pub(super) fn take(&mut self, now: Instant) {
        match self {
            Self::Unlimited => {}
            Self::Tokens { level, .. } => *level -= 1.0,
            Self::Window { sent, .. } => sent.push_back(now),
        }
    }

    /// Follows a remainder that Azure reported. Up to `uncounted` of our requests may have arrived after it was taken.
    pub(super) fn follow(&mut self, remaining: f64, uncounted: f64) {
        if let Self::Tokens { level, size, .. } = self {
            *size = size.max(remaining + 1.0);
            *level = level.clamp(remaining - uncounted, remaining);
        }
    }

    /// Follows the remainder of a window whose allowance is known only by the largest remainder seen.
    pub(super) fn follow_window(&mut self, remaining: f64, uncounted: f64, minutes: u32) {
        /// The least allowance that such a window has been seen with, per minute.
        const LEAST_RATE: f64 = 30.0;
        if matches!(self, Self::Unlimited) {
            *self = Self::tokens(LEAST_RATE * f64::from(minutes), 0.0);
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
            Self::Window { sent, size, .. } => Some(size.saturating_sub(sent.len()) as f64),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        match self {
            Self::Unlimited => true,
            Self::Tokens { level, size, .. } => level >= size,
            Self::Window { sent, .. } => sent.is_empty(),
        }
    }
}
