//! Clients of the API server, each with a rate limit, a deadline on every call, and the fence before its writes.

use std::{sync::Arc, time::Duration};

use clap::Args;
use http::{HeaderValue, Method, Request, Response, header::AUTHORIZATION};
use http_body_util::BodyExt;
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::{
    Api, Client, Config,
    api::{ObjectMeta, PostParams},
    client::Body,
    config::{KubeConfigOptions, Kubeconfig},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tower::{BoxError, service_fn};

use crate::{dry_run::DryRun, fence::Fence, flags::given};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const ACCOUNT_NAMESPACE: &str = "kube-system";
/// Tokens are asked for with a life of an hour.
const TOKEN_USE: Duration = Duration::from_mins(30);

/// How to reach the API server.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubeFlags {
    /// A kubeconfig file. Without it and --master, the pod's own service account is used
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    kubeconfig: String,
    /// The API server's URL, in place of the kubeconfig's
    #[arg(long, default_value = "", hide_default_value = true, value_name = "URL")]
    master: String,
    /// Requests per second of each controller; no limit if negative
    #[arg(long, default_value_t = 20.0, value_name = "RATE")]
    kube_api_qps: f64,
    /// Requests of each controller in a burst
    #[arg(long, default_value_t = 30, value_name = "COUNT")]
    kube_api_burst: u32,
}

/// Why there is no client.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The kubeconfig cannot be used. The parser's own message is left out, as it would quote the file.
    #[error("--kubeconfig: {0} is not a kubeconfig that can be read")]
    Unreadable(String),
    /// The kubeconfig is incomplete.
    #[error("--kubeconfig: {0}")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    /// The URL is malformed.
    #[error("--master: {0}")]
    Master(#[from] http::uri::InvalidUri),
    /// There is no pod to take settings from.
    #[error("not in a pod, and neither --kubeconfig nor --master is given: {0}")]
    InCluster(#[from] kube::config::InClusterError),
    /// The settings make no client.
    #[error("cannot make a client for the API server: {0}")]
    Client(#[from] kube::Error),
}

/// Makes clients.
#[derive(Clone)]
pub struct Clients {
    own: Client,
    /// Set if controllers write as service accounts of their own.
    anonymous: Option<Client>,
    fence: Fence,
    spacing: Duration,
    burst: u32,
    dry_run: Option<Arc<DryRun>>,
}

impl KubeFlags {
    /// Outside a pod, and with neither flag given, takes the user's kubeconfig, as `kubectl` would.
    pub fn default_to_the_users(&mut self) {
        if self.kubeconfig.is_empty() && self.master.is_empty() && std::env::var_os("KUBERNETES_SERVICE_HOST").is_none()
        {
            let named = std::env::var_os("KUBECONFIG")
                .and_then(|paths| std::env::split_paths(&paths).find(|path| path.is_file()));
            let path = named.or_else(|| Some(std::env::home_dir()?.join(".kube/config")));
            self.kubeconfig = path.map(|path| path.display().to_string()).unwrap_or_default();
        }
    }

    /// Reads the settings. It makes no request.
    pub async fn connect(&self, fence: Fence, use_accounts: bool) -> Result<Clients, ConnectError> {
        let mut config = match (given(&self.kubeconfig), given(&self.master)) {
            (Some(path), _) => {
                let file = Kubeconfig::read_from(path).map_err(|_| ConnectError::Unreadable(path.into()))?;
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
            }
            (None, Some(master)) => Config::new(master.parse()?),
            (None, None) => Config::incluster()?,
        };
        if let Some(master) = given(&self.master) {
            config.cluster_url = master.parse()?;
        }
        // The library's retries can take minutes, and would send a write long after the fence had allowed it.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(5));
        let anonymous = use_accounts.then(|| {
            let mut config = config.clone();
            config.auth_info = Default::default();
            Client::try_from(config)
        });
        Ok(Clients { anonymous: anonymous.transpose()?, ..self.guard(config.try_into()?, fence) })
    }

    /// Puts the rate limits and the fence before a client that is already made.
    pub fn guard(&self, own: Client, fence: Fence) -> Clients {
        let per_second = if self.kube_api_qps == 0.0 { 20.0 } else { self.kube_api_qps };
        let spacing = Duration::try_from_secs_f64(per_second.recip().min(60.0)).unwrap_or_default();
        Clients { own, anonymous: None, fence, spacing, burst: self.kube_api_burst.clamp(1, 100_000), dry_run: None }
    }
}

impl Clients {
    /// The same clients, whose writes are logged and counted, and never sent.
    #[must_use]
    pub fn into_dry_run(self) -> Self {
        Self { anonymous: None, dry_run: Some(Arc::default()), ..self }
    }

    /// Whether writes are only pretended.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// The process's own identity, with no limit, deadline or fence: for watches, the Lease and access reviews.
    pub fn unfenced(&self) -> Client {
        self.own.clone()
    }

    /// A client for one controller, with a rate limit of its own. It acts as the service account of this name if
    /// controllers use accounts.
    pub fn controller(&self, account: &'static str) -> Client {
        self.guarded(self.anonymous.is_some().then_some(account))
    }

    /// As [`Clients::controller`], always with the process's own identity.
    pub fn own(&self) -> Client {
        self.guarded(None)
    }

    fn guarded(&self, account: Option<&'static str>) -> Client {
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

/// The HTTP status with which the API server refused a call.
pub fn status_of(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

/// An error in one line. For a 403, the API server's message names the missing verb.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("{} ({})", status.message, status.code),
        _ => match std::iter::successors(std::error::Error::source(error), |cause| cause.source()).last() {
            Some(root) if !error.to_string().contains(&root.to_string()) => format!("{error}: {root}"),
            _ => error.to_string(),
        },
    }
}
