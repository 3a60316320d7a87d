//! The flags that say how to reach the API server, and the clients that they make.

use std::{path::Path, time::Duration};

use clap::Args;
use http::{HeaderValue, header::USER_AGENT};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::{connection, controller::Clients, rotation::Rotation};
use crate::{fence::Fence, flags::given};

const DEFAULT_QPS: f64 = 20.0;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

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
    #[arg(long, default_value_t = DEFAULT_QPS, value_parser = rate, value_name = "RATE")]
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

    /// Reads the settings, and makes no request. The clients belong to the runtime on which this is called.
    pub async fn connect(&self, fence: Fence, use_accounts: bool) -> Result<Clients, ConnectError> {
        let mut config = self.read_config().await?;
        // A command is over before a certificate is rotated.
        let rotation = match (given(&self.kubeconfig), &self.user) {
            (Some(path), None) => Some(Rotation::new(path, &config)),
            _ => None,
        };
        if let Some(master) = given(&self.master) {
            config.cluster_url = master.parse()?;
        }
        if let Some(UserFlags { as_user: Some(user), as_group, .. }) = &self.user {
            config.auth_info.impersonate = Some(user.clone());
            config.auth_info.impersonate_groups = Some(as_group.clone());
        }
        // The library's retries can take minutes, and would send a write long after the fence had allowed it.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.headers.push((USER_AGENT, user_agent()));

        let mut clients = self.guard(connection::connect(config.clone(), rotation)?, fence);
        if use_accounts {
            config.auth_info = Default::default();
            clients.anonymous = Some(connection::connect(config, None)?);
        }
        Ok(clients)
    }

    async fn read_config(&self) -> Result<Config, ConnectError> {
        let file = if let Some(path) = given(&self.kubeconfig) {
            Kubeconfig::read_from(path).map_err(|_| ConnectError::Unreadable(path.into()))?
        } else if self.uses_default_kubeconfig() {
            Kubeconfig::read().map_err(|_| ConnectError::Unreadable("$KUBECONFIG or ~/.kube/config".into()))?
        } else if let Some(master) = given(&self.master) {
            return Ok(Config::new(master.parse()?));
        } else {
            return Ok(Config::incluster()?);
        };
        let context = self.user.as_ref().and_then(|user| user.context.clone());
        Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..Default::default() }).await?)
    }

    /// Puts the rate limits and the fence before a client that is already made.
    pub fn guard(&self, own: Client, fence: Fence) -> Clients {
        let per_second = if self.kube_api_qps == 0.0 { DEFAULT_QPS } else { self.kube_api_qps };
        // A negative rate makes no duration, and so no limit.
        let spacing = Duration::try_from_secs_f64(per_second.recip().min(60.0)).unwrap_or_default();
        Clients { own, anonymous: None, fence, spacing, burst: self.kube_api_burst.clamp(1, 100_000), dry_run: None }
    }
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite()).ok_or("expected a number")
}

/// As client-go's, it begins with the executable's name, which the API server takes as the field manager of our writes.
fn user_agent() -> HeaderValue {
    let executable = std::env::args_os().next().unwrap_or_default();
    let name = Path::new(&executable).file_stem().and_then(|name| name.to_str()).unwrap_or("azure-ccm");
    let os = std::env::consts::OS;
    let arch = std::env::consts::ARCH;
    HeaderValue::try_from(format!("{name}/v{} ({os}/{arch}) azure-ccm", env!("CARGO_PKG_VERSION")))
        .unwrap_or(HeaderValue::from_static("azure-ccm"))
}
