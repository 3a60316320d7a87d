//! How long to wait between attempts.

use std::time::Duration;

/// Jittered exponential backoff.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    /// Attempts after the first.
    pub retries: u32,
    /// The first delay.
    pub first_delay: Duration,
    /// The factor by which it grows.
    pub exponent: f64,
    /// The share of a delay that may be added at random.
    pub jitter: f64,
}

impl Default for Retry {
    fn default() -> Self {
        Self { retries: 4, first_delay: Duration::from_millis(500), exponent: 2.0, jitter: 0.5 }
    }
}

impl Retry {
    const MAX_SECONDS: f64 = 60.0;

    /// The delay before retry number `retry`, counted from 0: at most a minute, plus jitter.
    pub(crate) fn delay(&self, retry: u32) -> Duration {
        let grown = self.first_delay.as_secs_f64() * self.exponent.max(1.0).powf(retry.into());
        let jittered = grown.min(Self::MAX_SECONDS) * (1.0 + self.jitter.clamp(0.0, 4.0) * fastrand::f64());
        Duration::try_from_secs_f64(jittered).unwrap_or(self.first_delay)
    }
}
