//! Clients of the API server, each with a rate limit, a deadline on every call, and the fence before its writes.

mod guard;

use std::{sync::Arc, time::Duration};

use clap::Args;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::{dry_run::DryRun, fence::Fence, flags::given};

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
