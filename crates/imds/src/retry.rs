//! Retries a read while the service is starting, updating or throttling.

use std::time::Duration;

use azure_ccm_backoff::Backoff;
use tokio::time::{Instant, sleep};

use crate::Error;

/// Azure asks for at least a second after a 5xx, and the VM's processes share five requests a second.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10)).jitter(0.25);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Tries at least once, and again after each transient failure that comes within `retry_for`.
pub(crate) async fn retry<T, F>(retry_for: Duration, mut attempt: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let started = Instant::now();
    let mut retries = 0;
    loop {
        let error = match attempt().await {
            Err(error) if error.is_transient() && started.elapsed() < retry_for => error,
            outcome => return outcome,
        };
        let retry_after = match error {
            Error::Status { retry_after: Some(wait), .. } => wait.min(MAX_RETRY_AFTER),
            _ => Duration::ZERO,
        };
        tracing::info!(%error, "Waiting for instance metadata");
        sleep(BACKOFF.delay(retries).max(retry_after)).await;
        retries += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;
    use crate::Client;

    /// When each attempt was made, in seconds, if every answer has this status.
    async fn attempts(status: u16, retry_after: Option<Duration>) -> Vec<f64> {
        let started = Instant::now();
        let mut times = Vec::new();
        let outcome = retry(Client::MAX_OUTAGE, || {
            times.push(started.elapsed().as_secs_f64());
            ready(Err::<(), _>(Error::Status { status, retry_after }))
        });
        assert!(outcome.await.is_err());
        times
    }

    #[tokio::test(start_paused = true)]
    async fn transient_answers_are_retried_for_seventy_seconds_a_second_or_more_apart() {
        for status in [410, 429, 500, 503] {
            let times = attempts(status, None).await;
            assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 1.0), "{times:?}");
            assert!((70.0..85.0).contains(times.last().unwrap()), "{times:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_is_obeyed_within_reason() {
        assert!(attempts(429, Some(Duration::from_secs(30))).await[1] >= 30.0);
        assert!(attempts(429, Some(Duration::MAX)).await[1] <= 61.0);
    }

    #[tokio::test(start_paused = true)]
    async fn refusals_are_not_retried() {
        for status in [302, 400, 403, 404] {
            assert_eq!(attempts(status, None).await.len(), 1);
        }
    }
}
