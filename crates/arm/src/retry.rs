//! How long to wait between attempts.

use std::time::Duration;

use azure_ccm_backoff::Backoff;

/// How often a failed request is repeated, and with what exponential backoff.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    /// Attempts after the first.
    pub retries: u32,
    /// The delay before the first retry.
    pub first_delay: Duration,
    /// The factor by which each delay exceeds the last.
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
    const MAX_DELAY: Duration = Duration::from_mins(1);
    const MAX_JITTER: f64 = 4.0;

    /// The delay before retry number `retry`, counted from 0: at most a minute, plus jitter.
    pub(crate) fn delay(&self, retry: u32) -> Duration {
        let backoff = Backoff::new(self.first_delay, Self::MAX_DELAY);
        backoff.factor(self.exponent).jitter(self.jitter.min(Self::MAX_JITTER)).delay(retry)
    }
}
