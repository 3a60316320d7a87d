//! Keeps a token: renews it early, and goes on using it for as long as renewal fails.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use azure_ccm_backoff::Backoff;
use http::HeaderValue;
use tokio::time::Instant;

use crate::{Error, Result};

const RENEW_EARLY: Duration = Duration::from_mins(5);
/// A token that ARM rejects as soon as it is issued must not cause a sign-in for every call.
const MIN_AGE_TO_REJECT: Duration = Duration::from_secs(5);
const SIGN_IN_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(32));

pub(super) struct Token {
    /// `Bearer ...`, marked as sensitive.
    pub(super) header: HeaderValue,
    pub(super) lifetime: Duration,
}

#[derive(Default)]
pub(super) struct TokenCache {
    /// Every request reads this, and it changes about once an hour.
    state: ArcSwap<State>,
    /// Held by the one caller that signs in.
    signing_in: tokio::sync::Mutex<()>,
}

#[derive(Clone, Default)]
struct State {
    token: Option<CachedToken>,
    failure: Option<SignInFailure>,
}

#[derive(Clone)]
struct CachedToken {
    header: HeaderValue,
    issued: Instant,
    renew_at: Instant,
    expires: Instant,
}

#[derive(Clone)]
struct SignInFailure {
    error: Error,
    /// Failures in a row.
    count: u32,
    retry_at: Instant,
}

impl State {
    fn valid_token(&self) -> Option<&CachedToken> {
        self.token.as_ref().filter(|token| Instant::now() < token.expires)
    }

    /// What to tell a caller, or `None` if it is time to sign in.
    fn answer(&self) -> Option<Result<HeaderValue>> {
        let now = Instant::now();
        let backing_off = self.failure.as_ref().filter(|failure| now < failure.retry_at);
        match self.valid_token() {
            Some(token) if now < token.renew_at || backing_off.is_some() => Some(Ok(token.header.clone())),
            _ => backing_off.map(|failure| Err(failure.error.clone())),
        }
    }
}

impl TokenCache {
    /// The `Authorization` header. `sign_in` is run only if a new token is due.
    pub(super) async fn token(&self, sign_in: impl Future<Output = Result<Token>>) -> Result<HeaderValue> {
        if let Some(answer) = self.state.load().answer() {
            return answer;
        }
        let _signing_in = match (self.signing_in.try_lock(), self.valid_header()) {
            (Ok(guard), _) => guard,
            // Another caller is renewing a token that is still valid.
            (Err(_), Some(header)) => return Ok(header),
            (Err(_), None) => self.signing_in.lock().await,
        };
        if let Some(answer) = self.state.load().answer() {
            return answer;
        }
        let issued = Instant::now();
        match Box::pin(sign_in).await {
            Ok(token) => Ok(self.store(token, issued)),
            Err(error) => {
                self.store_failure(&error);
                self.valid_header().ok_or(error)
            }
        }
    }

    /// ARM did not accept `header`. If that is the cached token, it is renewed at its next use.
    pub(super) fn reject(&self, header: &HeaderValue) {
        self.state.rcu(|state| {
            let mut state = State::clone(state);
            if let Some(token) = state.token.as_mut().filter(|token| token.header == header) {
                token.renew_at = token.renew_at.min(token.issued + MIN_AGE_TO_REJECT);
            }
            state
        });
    }

    fn valid_header(&self) -> Option<HeaderValue> {
        self.state.load().valid_token().map(|token| token.header.clone())
    }

    fn store(&self, Token { header, lifetime }: Token, issued: Instant) -> HeaderValue {
        let renew_at = issued + lifetime.saturating_sub(RENEW_EARLY).max(lifetime / 2);
        let token = CachedToken { header: header.clone(), issued, renew_at, expires: issued + lifetime };
        self.state.store(Arc::new(State { token: Some(token), failure: None }));
        header
    }

    fn store_failure(&self, error: &Error) {
        tracing::warn!(%error, token_still_good = self.valid_header().is_some(), "Sign-in failed");
        self.state.rcu(|state| {
            let earlier = state.failure.as_ref().map_or(0, |failure| failure.count);
            let retry_at = Instant::now() + SIGN_IN_BACKOFF.delay(earlier);
            let failure = SignInFailure { error: error.clone(), count: earlier.saturating_add(1), retry_at };
            State { token: state.token.clone(), failure: Some(failure) }
        });
    }
}
