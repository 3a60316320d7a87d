//! Exponential backoff, as a function of the number of failures. Callers keep the count and do the waiting.

use std::time::Duration;

/// How delays grow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    first: Duration,
    max: Duration,
    factor: f64,
    jitter: f64,
}

impl Backoff {
    /// Delays that start at `first` and double up to `max`, with no jitter.
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self { first, max, factor: 2.0, jitter: 0.0 }
    }

    /// Grows by `factor` in place of 2. Delays never shrink.
    #[must_use]
    pub const fn factor(self, factor: f64) -> Self {
        Self { factor: factor.max(1.0), ..self }
    }

    /// Adds up to this share of each delay at random, so that callers that failed together do not retry together.
    #[must_use]
    pub const fn jitter(self, jitter: f64) -> Self {
        Self { jitter: jitter.max(0.0), ..self }
    }

    /// The delay before retry number `retry`, counted from 0. Jitter comes on top of the maximum.
    pub fn delay(&self, retry: u32) -> Duration {
        let grown = self.first.as_secs_f64() * self.factor.powf(retry.into());
        let mut seconds = grown.min(self.max.as_secs_f64());
        if self.jitter > 0.0 {
            seconds *= 1.0 + self.jitter * fastrand::f64();
        }
        Duration::try_from_secs_f64(seconds).unwrap_or(self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));

    #[test]
    fn delays_double_up_to_the_maximum() {
        assert_eq!([0, 1, 2, 3, u32::MAX].map(|retry| BACKOFF.delay(retry).as_secs()), [2, 4, 8, 10, 10]);
    }

    #[test]
    fn jitter_only_lengthens_a_delay() {
        fastrand::seed(1);
        let delays: Vec<_> = (0..100).map(|_| BACKOFF.jitter(0.5).delay(1)).collect();
        assert!(delays.iter().all(|delay| (Duration::from_secs(4)..=Duration::from_secs(6)).contains(delay)));
        assert!(delays.iter().any(|delay| *delay > Duration::from_secs(5)));
    }
}
