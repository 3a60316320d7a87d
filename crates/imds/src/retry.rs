//! Waiting for a service that is away.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::Error;

/// Azure asks for at least a second after a 5xx, and the VM's processes share five requests a second.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Tries at least once, and again after each transient failure that comes within `patience`.
pub(crate) async fn retry<T, F>(patience: Duration, mut attempt: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let started = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        let error = match attempt().await {
            Err(error) if error.is_transient() && started.elapsed() < patience => error,
            outcome => return outcome,
        };
        let asked = match error {
            Error::Status { retry_after: Some(asked), .. } => asked.min(MAX_RETRY_AFTER),
            _ => Duration::ZERO,
        };
        tracing::info!(%error, "waiting for instance metadata");
        sleep(pause.max(asked).mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        pause = (pause * 2).min(MAX_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;
    use crate::Client;

    /// When each attempt was made, in seconds, if all are answered so.
    async fn attempts(status: u16, retry_after: Option<Duration>) -> Vec<f64> {
        let (started, mut times) = (Instant::now(), Vec::new());
        let outcome = retry(Client::PATIENCE, || {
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
        assert!(attempts(429, Some(Duration::MAX)).await[1] <= 76.0);
    }

    #[tokio::test(start_paused = true)]
    async fn refusals_are_not_retried() {
        for status in [302, 400, 403, 404] {
            assert_eq!(attempts(status, None).await.len(), 1);
        }
    }
}
