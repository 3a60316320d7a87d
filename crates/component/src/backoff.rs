//! Growing pauses.

use std::time::Duration;

/// `first`, doubled for each of `failures` before this one, up to `longest`.
pub fn doubling(first: Duration, failures: u32, longest: Duration) -> Duration {
    first.saturating_mul(1 << failures.min(20)).min(longest)
}
