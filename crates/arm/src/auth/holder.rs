//! Keeping a token: renewing it early, and using it for as long as renewal fails.

use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, Result};

const RENEW_EARLY: Duration = Duration::from_mins(5);
/// A token that ARM rejects as soon as it is issued must not cause a sign-in for every call.
const MIN_AGE_TO_REJECT: Duration = Duration::from_secs(5);

pub(super) struct Token {
    /// `Bearer ...`, marked as sensitive.
    pub(super) header: HeaderValue,
    pub(super) lifetime: Duration,
}

#[derive(Default)]
pub(super) struct Holder {
    state: Mutex<State>,
    signing_in: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    held: Option<Held>,
    failure: Option<Failure>,
}

struct Held {
    header: HeaderValue,
    issued: Instant,
    renew_at: Instant,
    expires: Instant,
}

struct Failure {
    error: Error,
    count: u32,
    retry_at: Instant,
}

impl State {
    fn valid(&self) -> Option<&Held> {
        self.held.as_ref().filter(|held| Instant::now() < held.expires)
    }

    /// The outcome, unless it is time to sign in.
    fn settled(&self) -> Option<Result<HeaderValue>> {
        let now = Instant::now();
        match (self.valid(), self.failure.as_ref().filter(|failure| now < failure.retry_at)) {
            (Some(held), resting) if now < held.renew_at || resting.is_some() => Some(Ok(held.header.clone())),
            (_, resting) => resting.map(|failure| Err(failure.error.clone())),
        }
    }
}

impl Holder {
    pub(super) async fn token(&self, sign_in: impl Future<Output = Result<Token>>) -> Result<HeaderValue> {
        if let Some(outcome) = self.state.lock().settled() {
            return outcome;
        }
        let valid = self.state.lock().valid().map(|held| held.header.clone());
        let _turn = match (self.signing_in.try_lock(), valid) {
            (Ok(turn), _) => turn,
            (Err(_), Some(valid)) => return Ok(valid),
            (Err(_), None) => self.signing_in.lock().await,
        };
        if let Some(outcome) = self.state.lock().settled() {
            return outcome;
        }

        let issued = Instant::now();
        let outcome = Box::pin(sign_in).await;
        let mut state = self.state.lock();
        match outcome {
            Ok(Token { header, lifetime }) => {
                let renew_after = lifetime.saturating_sub(RENEW_EARLY).max(lifetime / 2);
                let held =
                    Held { header: header.clone(), issued, renew_at: issued + renew_after, expires: issued + lifetime };
                *state = State { held: Some(held), failure: None };
                Ok(header)
            }
            Err(error) => {
                tracing::warn!(%error, token_still_good = state.valid().is_some(), "Sign-in failed");
                let count = state.failure.as_ref().map_or(0, |failure| failure.count) + 1;
                let retry_at = Instant::now() + Duration::from_secs(1 << (count - 1).min(5));
                state.failure = Some(Failure { error: error.clone(), count, retry_at });
                state.valid().map(|held| held.header.clone()).ok_or(error)
            }
        }
    }

    /// Has the token renewed at its next use.
    pub(super) fn reject(&self, token: &HeaderValue) {
        if let Some(held) = self.state.lock().held.as_mut().filter(|held| held.header == token) {
            held.renew_at = held.renew_at.min(held.issued + MIN_AGE_TO_REJECT);
        }
    }
}
