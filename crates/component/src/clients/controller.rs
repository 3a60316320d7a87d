//! One controller's client. Each request passes its rate limit, gets its token, asks the fence, and has a deadline.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, header::AUTHORIZATION};
use http_body_util::BodyExt;
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
    client::Body,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tower::{BoxError, service_fn};

use super::{dry_run::DryRun, errors::status_of};
use crate::fence::Fence;

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const ACCOUNT_NAMESPACE: &str = "kube-system";
/// Tokens are asked for with a lifetime of an hour.
const TOKEN_RENEWAL: Duration = Duration::from_mins(30);

/// Makes clients of the API server.
#[derive(Clone)]
pub struct Clients {
    /// With the process's own identity.
    pub(super) own: Client,
    /// Without credentials. Set if controllers write as ServiceAccounts of their own.
    pub(super) anonymous: Option<Client>,
    pub(super) fence: Fence,
    /// The time between requests at the rate limit.
    pub(super) spacing: Duration,
    pub(super) burst: u32,
    pub(super) dry_run: Option<Arc<DryRun>>,
}

impl Clients {
    /// The same clients, whose writes are logged and counted, and never sent.
    #[must_use]
    pub fn into_dry_run(self) -> Self {
        Self { anonymous: None, dry_run: Some(Arc::default()), ..self }
    }

    /// Whether writes are only logged.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// The fence before these clients' writes.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// The process's own identity, with no rate limit or fence: for watches, the Lease and access reviews.
    pub fn unfenced(&self) -> Client {
        self.own.clone()
    }

    /// A client for one controller, with a rate limit of its own. If controllers use ServiceAccounts, it acts as `account`.
    pub fn controller(&self, account: &'static str) -> Client {
        self.client_for(Some(account))
    }

    /// As [`Clients::controller`], always with the process's own identity.
    pub fn own(&self) -> Client {
        self.client_for(None)
    }

    fn client_for(&self, account: Option<&'static str>) -> Client {
        let client = Arc::new(ControllerClient {
            clients: self.clone(),
            account,
            token: Default::default(),
            bucket_full_at: Mutex::new(Instant::now()),
        });
        Client::new(service_fn(move |request| Arc::clone(&client).send(request)), "default")
    }
}

struct ControllerClient {
    clients: Clients,
    account: Option<&'static str>,
    /// The ServiceAccount's token, and when it was issued.
    token: tokio::sync::Mutex<Option<(HeaderValue, Instant)>>,
    /// When the rate limit's bucket will have refilled from every request so far.
    bucket_full_at: Mutex<Instant>,
}

impl ControllerClient {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        if let Some(dry_run) = &self.clients.dry_run
            && request.method() != Method::GET
        {
            return dry_run.answer(request).await;
        }
        if let Some(allowed_at) = self.take_from_bucket() {
            sleep_until(allowed_at).await;
        }
        timeout(CALL_TIMEOUT, self.exchange(request)).await.map_err(|_| "the API server did not answer in time")?
    }

    /// Gives the time at which the request may be sent, if it has to wait.
    fn take_from_bucket(&self) -> Option<Instant> {
        let Clients { spacing, burst, .. } = self.clients;
        let now = Instant::now();
        let mut full_at = self.bucket_full_at.lock();
        *full_at = now.max(*full_at) + spacing;
        full_at.checked_sub(spacing * burst).filter(|allowed_at| *allowed_at > now)
    }

    async fn exchange(&self, mut request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let client = match (self.account, &self.clients.anonymous) {
            (Some(account), Some(anonymous)) => {
                request.headers_mut().insert(AUTHORIZATION, self.token(account).await?);
                anonymous
            }
            _ => &self.clients.own,
        };
        let _write_under_way = match *request.method() {
            Method::GET => None,
            _ => Some(self.clients.fence.enter().ok_or("this process may not write at present")?),
        };
        let (head, body) = client.send(request).await?.into_parts();
        if head.status == StatusCode::UNAUTHORIZED {
            *self.token.lock().await = None;
        }
        Ok(Response::from_parts(head, Body::from(body.collect().await?.to_bytes())))
    }

    async fn token(&self, account: &str) -> Result<HeaderValue, BoxError> {
        let mut cached = self.token.lock().await;
        if let Some((token, issued)) = &*cached
            && issued.elapsed() < TOKEN_RENEWAL
        {
            return Ok(token.clone());
        }
        let accounts = Api::<ServiceAccount>::namespaced(self.clients.own.clone(), ACCOUNT_NAMESPACE);
        let post = PostParams::default();
        if accounts.get_opt(account).await?.is_none() {
            let metadata = ObjectMeta { name: Some(account.into()), ..Default::default() };
            match accounts.create(&post, &ServiceAccount { metadata, ..Default::default() }).await {
                Err(error) if status_of(&error) != Some(409) => return Err(error.into()),
                _ => {}
            }
        }
        let request: TokenRequest = serde_json::from_value(serde_json::json!({"spec": {"expirationSeconds": 3600}}))?;
        let issued = serde_json::to_value(accounts.create_token_request(account, &post, &request).await?)?;
        let mut token =
            HeaderValue::try_from(format!("Bearer {}", issued["status"]["token"].as_str().unwrap_or_default()))?;
        token.set_sensitive(true);
        *cached = Some((token.clone(), Instant::now()));
        Ok(token)
    }
}
