//! What one controller's every request passes: its rate limit, its token, the fence and a deadline.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, Response, header::AUTHORIZATION};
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

use super::{Clients, status_of};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const ACCOUNT_NAMESPACE: &str = "kube-system";

/// Tokens are asked for with a life of an hour.
const TOKEN_USE: Duration = Duration::from_mins(30);

impl Clients {
    pub(super) fn guarded(&self, account: Option<&'static str>) -> Client {
        let guard = Arc::new(Guard {
            clients: self.clone(),
            account,
            token: Default::default(),
            free_at: Mutex::new(Instant::now()),
        });
        Client::new(service_fn(move |request| Arc::clone(&guard).send(request)), "default")
    }
}

struct Guard {
    clients: Clients,
    account: Option<&'static str>,
    token: tokio::sync::Mutex<Option<(HeaderValue, Instant)>>,
    /// When the rate limit will have made up for every request so far.
    free_at: Mutex<Instant>,
}

impl Guard {
    async fn send(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let Clients { own, anonymous, fence, spacing, burst, dry_run } = &self.clients;
        if let Some(dry_run) = dry_run.as_ref().filter(|_| request.method() != Method::GET) {
            return dry_run.answer(request).await;
        }
        let turn = {
            let mut free_at = self.free_at.lock();
            *free_at = Instant::now().max(*free_at) + *spacing;
            free_at.checked_sub(*spacing * *burst)
        };
        if let Some(turn) = turn.filter(|turn| *turn > Instant::now()) {
            sleep_until(turn).await;
        }
        let exchange = async {
            let mut client = own;
            if let Some((account, anonymous)) = self.account.zip(anonymous.as_ref()) {
                request.headers_mut().insert(AUTHORIZATION, self.token(account).await?);
                client = anonymous;
            }
            let entered =
                (request.method() != Method::GET).then(|| fence.enter().ok_or("this process may not write at present"));
            let _entered = entered.transpose()?;
            let (head, body) = client.send(request).await?.into_parts();
            if head.status == http::StatusCode::UNAUTHORIZED {
                *self.token.lock().await = None;
            }
            Ok(Response::from_parts(head, Body::from(body.collect().await?.to_bytes())))
        };
        timeout(CALL_TIMEOUT, exchange).await.map_err(|_| "the API server did not answer in time")?
    }

    async fn token(&self, account: &str) -> Result<HeaderValue, BoxError> {
        let mut held = self.token.lock().await;
        if let Some((token, _)) = held.as_ref().filter(|(_, issued)| issued.elapsed() < TOKEN_USE) {
            return Ok(token.clone());
        }
        let accounts = Api::<ServiceAccount>::namespaced(self.clients.own.clone(), ACCOUNT_NAMESPACE);
        let post = PostParams::default();
        if accounts.get_opt(account).await?.is_none() {
            let new = ServiceAccount {
                metadata: ObjectMeta { name: Some(account.into()), ..Default::default() },
                ..Default::default()
            };
            accounts
                .create(&post, &new)
                .await
                .err()
                .filter(|error| status_of(error) != Some(409))
                .map_or(Ok(()), Err)?;
        }
        let request: TokenRequest = serde_json::from_value(serde_json::json!({"spec": {"expirationSeconds": 3600}}))?;
        let issued = serde_json::to_value(accounts.create_token_request(account, &post, &request).await?)?;
        let mut token =
            HeaderValue::try_from(format!("Bearer {}", issued["status"]["token"].as_str().unwrap_or_default()))?;
        token.set_sensitive(true);
        *held = Some((token.clone(), Instant::now()));
        Ok(token)
    }
}
