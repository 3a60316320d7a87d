//! Sending one HTTP request.

use std::{fmt, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use tower::{BoxError, Service, ServiceExt, service_fn, util::BoxCloneSyncService};

use crate::{Error, Result};

/// Azure's own limit on an answer is 8 MB.
const MAX_ANSWER_SIZE: usize = 32 << 20;

type Sender = BoxCloneSyncService<Request<Bytes>, Response<Bytes>, BoxError>;

/// What carries requests: the network, or a simulator. It neither retries nor follows redirects.
#[derive(Clone)]
pub struct Transport {
    proxied: Sender,
    direct: Sender,
}

/// Why a request got no answer.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct TransportError {
    pub(crate) reason: String,
    /// False if the request cannot have reached the other side.
    pub(crate) maybe_received: bool,
}

impl Transport {
    /// The network, by way of the proxies that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` name, trusting the system's
    /// roots or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`. Managed identity never goes through a proxy.
    pub fn network() -> Result<Self> {
        let base = || {
            reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                .connect_timeout(Duration::from_secs(10))
                .pool_idle_timeout(Duration::from_secs(50))
                .pool_max_idle_per_host(32)
        };
        let sender = |builder: reqwest::ClientBuilder| {
            let client = builder.build().map_err(|error| Error::Invalid(describe(&error).into()))?;
            Ok(Sender::new(service_fn(move |request| fetch(client.clone(), request))))
        };
        Ok(Self { proxied: sender(base())?, direct: sender(base().no_proxy())? })
    }

    /// Hands every request to `service`, those for tokens included.
    pub fn from_service<S>(service: S) -> Self
    where
        S: Service<Request<Bytes>, Response = Response<Bytes>> + Clone + Send + Sync + 'static,
        S::Error: Into<BoxError>,
        S::Future: Send,
    {
        let sender = Sender::new(service.map_err(Into::into));
        Self { proxied: sender.clone(), direct: sender }
    }

    /// Sends one request to a service other than ARM, with no token, budget or retry.
    pub async fn send(&self, request: Request<Bytes>, timeout: Duration) -> Result<Response<Bytes>, TransportError> {
        send(&self.proxied, request, timeout).await
    }

    pub(crate) async fn send_direct(
        &self,
        request: Request<Bytes>,
        timeout: Duration,
    ) -> Result<Response<Bytes>, TransportError> {
        send(&self.direct, request, timeout).await
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}

async fn send(sender: &Sender, request: Request<Bytes>, timeout: Duration) -> Result<Response<Bytes>, TransportError> {
    match tokio::time::timeout(timeout, sender.clone().oneshot(request)).await {
        Ok(Ok(response)) => Ok(response),
        Ok(Err(error)) => {
            let unsent = error.downcast_ref::<reqwest::Error>().is_some_and(reqwest::Error::is_connect);
            Err(TransportError { reason: describe(error.as_ref()), maybe_received: !unsent })
        }
        Err(_) => Err(TransportError { reason: format!("no answer in {} s", timeout.as_secs()), maybe_received: true }),
    }
}

async fn fetch(client: reqwest::Client, request: Request<Bytes>) -> Result<Response<Bytes>, BoxError> {
    // Poll URLs are signed, so no error may carry one.
    let request = reqwest::Request::try_from(request).map_err(reqwest::Error::without_url)?;
    let mut answer = client.execute(request).await.map_err(reqwest::Error::without_url)?;
    let mut body = Vec::with_capacity(answer.content_length().map_or(0, |length| MAX_ANSWER_SIZE.min(length as usize)));
    while let Some(chunk) = answer.chunk().await.map_err(reqwest::Error::without_url)? {
        if body.len() + chunk.len() > MAX_ANSWER_SIZE {
            return Err("the answer is too large".into());
        }
        body.extend_from_slice(&chunk);
    }
    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = answer.status();
    *response.headers_mut() = std::mem::take(answer.headers_mut());
    Ok(response)
}

fn describe(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
