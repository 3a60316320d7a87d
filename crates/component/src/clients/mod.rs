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
    /// Set for a command that a person runs.
    #[arg(skip)]
    user: Option<UserFlags>,
}

/// The flags of `kubectl` that choose a cluster and an identity.
#[derive(Args, Clone, Debug, Default)]
pub struct UserFlags {
    /// The kubeconfig context to use, in place of the current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The user to impersonate, such as system:serviceaccount:kube-system:cloud-controller-manager
    #[arg(long = "as", value_name = "USER", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    as_user: Option<String>,
    /// A group to impersonate. It may be repeated
    #[arg(long, value_name = "GROUP", requires = "as_user")]
    as_group: Vec<String>,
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
    /// Has [`KubeFlags::connect`] find the user's kubeconfig as `kubectl` would, and apply these flags to it.
    pub fn act_for_user(&mut self, user: UserFlags) {
        self.user = Some(user);
    }

    /// Whether requests carry a person's own identity: one from their kubeconfig, with nobody impersonated.
    pub fn is_personal(&self) -> bool {
        self.uses_default_kubeconfig() && self.user.as_ref().is_some_and(|user| user.as_user.is_none())
    }

    fn uses_default_kubeconfig(&self) -> bool {
        let Some(user) = &self.user else { return false };
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        self.kubeconfig.is_empty() && (user.context.is_some() || (self.master.is_empty() && !is_in_pod))
    }

    /// Reads the settings. It makes no request.
    pub async fn connect(&self, fence: Fence, use_accounts: bool) -> Result<Clients, ConnectError> {
        let user = self.user.clone().unwrap_or_default();
        let options = KubeConfigOptions { context: user.context, ..Default::default() };
        let mut config = if let Some(path) = given(&self.kubeconfig) {
            let file = Kubeconfig::read_from(path).map_err(|_| ConnectError::Unreadable(path.into()))?;
            Config::from_custom_kubeconfig(file, &options).await?
        } else if self.uses_default_kubeconfig() {
            let file =
                Kubeconfig::read().map_err(|_| ConnectError::Unreadable("$KUBECONFIG or ~/.kube/config".into()))?;
            Config::from_custom_kubeconfig(file, &options).await?
        } else if let Some(master) = given(&self.master) {
            Config::new(master.parse()?)
        } else {
            Config::incluster()?
        };
        if user.as_user.is_some() {
            config.auth_info.impersonate = user.as_user;
            config.auth_info.impersonate_groups = Some(user.as_group);
        }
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
