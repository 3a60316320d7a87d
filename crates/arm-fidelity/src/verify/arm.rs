//! Plain requests to ARM. The product's client is not used, since the checks must see the answers that it hides.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use azure_ccm_arm_sim::Sim;
use bytes::Bytes;
use http::{Method, Response};
use tokio::{sync::Mutex, time::Instant};
use tower::ServiceExt;
use url::Url;

use super::{Account, request::Request};
use crate::{recording::Exchange, simulator_token::simulator_token};

/// The Azure CLI gives only tokens that last at least five minutes more.
const TOKEN_REUSE: Duration = Duration::from_mins(4);
const MAX_ATTEMPTS: usize = 6;
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(2);

/// A way to Resource Manager: Azure's, or a simulator's.
pub struct Arm {
    endpoint: Url,
    backend: Backend,
    token: Mutex<Option<(Instant, String)>>,
}

enum Backend {
    Simulator(Sim),
    Azure(Account, reqwest::Client),
}

impl Arm {
    /// A simulator in this process.
    pub fn simulated(sim: &Sim) -> Result<Self> {
        let endpoint = Url::parse(azure_ccm_arm_sim::URL)?;
        Ok(Self { endpoint, backend: Backend::Simulator(sim.clone()), token: Mutex::default() })
    }

    /// The cloud to which the Azure CLI is signed in.
    pub fn of(account: &Account) -> Result<Self> {
        let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let backend = Backend::Azure(account.clone(), http.timeout(Duration::from_secs(90)).build()?);
        Ok(Self { endpoint: account.endpoint.clone(), backend, token: Mutex::default() })
    }

    /// Sends a request to a path with its query, or to a link from an answer. Waits out throttling, and repeats a GET
    /// that meets a fault.
    pub(super) async fn send(&self, request: &Request) -> Result<Exchange> {
        let body = if request.body.is_null() { Bytes::new() } else { request.body.to_string().into() };
        self.send_with_body(request, body).await
    }

    /// As [`Arm::send`], with these bytes in place of the request's body.
    pub(super) async fn send_with_body(&self, request: &Request, body: Bytes) -> Result<Exchange> {
        let url = self.endpoint.join(&request.url)?;
        let is_read = request.method == Method::GET;
        ensure!(url.origin() == self.endpoint.origin(), "an answer links to a host other than Resource Manager");
        let mut attempt = 1;
        loop {
            let outcome = self.send_once(request, &url, body.clone()).await;
            let is_transient = match &outcome {
                Ok(answer) => answer.is_throttled() || (is_read && answer.status >= 500),
                Err(_) => is_read,
            };
            if !is_transient || attempt == MAX_ATTEMPTS {
                return outcome;
            }
            tokio::time::sleep(outcome.ok().and_then(|answer| retry_after(&answer)).unwrap_or(DEFAULT_RETRY_AFTER))
                .await;
            attempt += 1;
        }
    }

    async fn send_once(&self, request: &Request, url: &Url, body: Bytes) -> Result<Exchange> {
        let Request { method, headers, .. } = request;
        let mut builder = http::Request::builder()
            .method(method)
            .uri(url.as_str())
            .header("authorization", format!("Bearer {}", self.token().await?))
            .header("user-agent", "azure-ccm-verify-azure")
            .header("x-ms-client-request-id", uuid::Uuid::new_v4().to_string());
        if method != Method::GET {
            builder = builder.header("content-type", "application/json").header("content-length", body.len());
        }
        for (name, value) in headers {
            builder = builder.header(*name, value);
        }
        let response = match &self.backend {
            Backend::Simulator(sim) => sim.clone().oneshot(builder.body(body)?).await?,
            // Poll URLs are signed, so no error may carry one.
            Backend::Azure(_, http) => fetch(http, builder.body(body)?).await.map_err(reqwest::Error::without_url)?,
        };
        let readable = response.headers().iter().filter_map(|(name, value)| Some((name, value.to_str().ok()?)));
        Ok(Exchange {
            at: None,
            method: method.to_string(),
            url: url.to_string(),
            request: request.body.clone(),
            request_headers: headers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            status: response.status().as_u16(),
            headers: readable.map(|(name, value)| (name.to_string(), value.to_owned())).collect(),
            response: serde_json::from_slice(response.body()).unwrap_or_default(),
        })
    }

    /// Fails if there is no sign-in.
    pub async fn check_sign_in(&self) -> Result<()> {
        self.token().await.map(drop)
    }

    async fn token(&self) -> Result<String> {
        let mut held = self.token.lock().await;
        if let Some((fetched_at, token)) = &*held
            && fetched_at.elapsed() < TOKEN_REUSE
        {
            return Ok(token.clone());
        }
        let token = match &self.backend {
            Backend::Simulator(sim) => simulator_token(sim)?,
            Backend::Azure(account, _) => account.token().await?,
        };
        *held = Some((Instant::now(), token.clone()));
        Ok(token)
    }
}

async fn fetch(http: &reqwest::Client, request: http::Request<Bytes>) -> reqwest::Result<Response<Bytes>> {
    let answer = http.execute(request.try_into()?).await?;
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = answer.status();
    *response.headers_mut() = answer.headers().clone();
    *response.body_mut() = answer.bytes().await?;
    Ok(response)
}

pub(super) fn retry_after(answer: &Exchange) -> Option<Duration> {
    let seconds = answer.header("retry-after")?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(MAX_RETRY_AFTER))
}

/// The status, the error's code and the error's message.
pub(super) fn describe(answer: &Exchange) -> String {
    let message = answer.response["error"]["message"].as_str().unwrap_or_default();
    format!("{} {} {message}", answer.status, answer.error_code()).trim().to_owned()
}

pub(super) fn require_success(answer: Exchange) -> Result<Exchange> {
    if answer.is_success() { Ok(answer) } else { Err(anyhow!("Azure answered {}", describe(&answer))) }
}
