//! Where the cloud config comes from, and following its changes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use azure_ccm_arm::{Settings, Transport};
use azure_ccm_component::{
    clients::{Clients, describe, status_of},
    fence::Fence,
    flags::given,
    metrics::UNLABELLED,
};
use azure_ccm_config::{Config, Loaded, PoolType, process_environment, read_file};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::{sync::watch, time::sleep};

use crate::{
    flags::{Controller, Flags},
    metrics,
};

/// Reading again and comparing notices every kind of change, swaps of symbolic links included.
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// A changed file is read again after this long. Half of a YAML file is valid too, and its missing keys would read as unset.
const SETTLE_TIME: Duration = Duration::from_millis(500);

/// A config that has been checked, with the client settings that it makes.
pub(crate) struct Setup {
    pub(crate) config: Config,
    pub(crate) settings: Settings,
    pub(crate) warnings: Vec<String>,
    /// `disableCloudProvider`, which counts only on a reload.
    pub(crate) disabled: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SourceError {
    #[error(transparent)]
    Config(#[from] azure_ccm_config::Error),
    #[error("{0}: {1}")]
    Settings(String, azure_ccm_connect::SettingsError),
    #[error("cannot read {0}: {1}")]
    Refused(String, String),
    #[error("cannot read {0} at present: {1}")]
    Unavailable(String, String),
    #[error("{0}: the subscription, resource group or location has changed, which takes a restart")]
    Moved(String),
    #[error("{0}: multipleStandardLoadBalancerConfigurations: one entry must be named {1}, as --cluster-name is")]
    NoPrimaryBalancer(String, String),
}

#[expect(clippy::large_enum_variant, reason = "a process has only one Source")]
enum Location {
    File(PathBuf),
    Secret { secrets: Api<Secret>, name: String, key: String },
}

pub(crate) struct Source {
    location: Location,
    /// How messages name the location.
    origin: String,
    metadata_endpoint: String,
    transport: Transport,
    fence: Fence,
    /// The cluster's name, if Services are served.
    cluster: Option<String>,
    /// `--enable-admin-state-drain`.
    drains_by_admin_state: bool,
    /// The bytes of the config that is in force.
    in_force: Vec<u8>,
    pub(crate) dry_run: Option<azure_ccm_arm::DryRun>,
}

impl Source {
    pub(crate) fn new(flags: &Flags, clients: &Clients, transport: Transport, fence: Fence) -> Self {
        let namespace = &flags.cloud_config_secret_namespace;
        let name = flags.cloud_config_secret_name.clone();
        let (origin, location) = match given(&flags.cloud_config) {
            Some(file) => (file.into(), Location::File(file.into())),
            None => {
                let secrets = Api::namespaced(clients.controller("cloud-provider-azure"), namespace);
                (
                    format!("Secret {namespace}/{name}"),
                    Location::Secret { secrets, name, key: flags.cloud_config_key.clone() },
                )
            }
        };
        Self {
            location,
            origin,
            metadata_endpoint: flags.instance_metadata_endpoint.to_string(),
            transport,
            fence,
            cluster: flags.runs(Controller::Service).then(|| flags.cluster_name.clone()),
            drains_by_admin_state: flags.enable_admin_state_drain,
            in_force: Vec::new(),
            dry_run: None,
        }
    }

    /// The config at start. An API server that does not answer is waited for.
    pub(crate) async fn first(&mut self) -> Result<Setup, SourceError> {
        self.in_force = loop {
            match self.read().await {
                Err(error @ SourceError::Unavailable(..)) => tracing::warn!("{error}"),
                outcome => break outcome?,
            }
            sleep(POLL_PERIOD).await;
        };
        let setup = self.set_up(&self.in_force)?;
        if setup.config.cloud.disable_cloud_provider {
            tracing::warn!(
                "disableCloudProvider counts only on a reload, as upstream: the controllers start all the same"
            );
        }
        Ok(setup)
    }

    /// Publishes each good config that differs from the last.
    pub(crate) async fn follow(mut self, current: watch::Sender<Arc<Setup>>) {
        let mut logged_error = String::new();
        loop {
            sleep(POLL_PERIOD).await;
            let outcome = match self.read().await {
                Ok(bytes) if bytes == self.in_force => Ok(()),
                Ok(bytes) if self.is_being_written(&bytes).await => continue,
                Ok(bytes) => self.reload(bytes, &current),
                Err(error @ SourceError::Unavailable(..)) => {
                    tracing::debug!("{error}");
                    continue;
                }
                Err(error) => Err(error),
            };
            metrics::CONFIG_IS_CURRENT.with_label_values(UNLABELLED).set(outcome.is_ok().into());
            let error = outcome.err().map(|error| error.to_string()).unwrap_or_default();
            if error != logged_error {
                for line in error.lines() {
                    tracing::error!("The old config stays in force: {line}");
                }
            }
            logged_error = error;
        }
    }

    async fn is_being_written(&self, bytes: &[u8]) -> bool {
        let Location::File(path) = &self.location else { return false };
        sleep(SETTLE_TIME).await;
        !read_file(path).is_ok_and(|again| again == bytes)
    }

    fn reload(&mut self, bytes: Vec<u8>, current: &watch::Sender<Arc<Setup>>) -> Result<(), SourceError> {
        let mut setup = self.set_up(&bytes)?;
        if fixed_keys(&setup.config) != fixed_keys(&current.borrow().config) {
            return Err(SourceError::Moved(self.origin.clone()));
        }
        setup.settings.budget = current.borrow().settings.budget.clone();
        setup.disabled = setup.config.cloud.disable_cloud_provider;
        tracing::info!(origin = self.origin, "The config has changed; the controllers start again with it");
        self.in_force = bytes;
        current.send_replace(Arc::new(setup));
        Ok(())
    }

    fn set_up(&self, bytes: &[u8]) -> Result<Setup, SourceError> {
        let Loaded { mut config, warnings, .. } = Config::parse(&self.origin, bytes, &process_environment)?;
        config.load_balancer.enable_admin_state_drain |= self.drains_by_admin_state;
        let entries = &config.load_balancer.multiple;
        if let Some(cluster) = &self.cluster
            && !entries.is_empty()
            && !entries.iter().any(|entry| entry.name.eq_ignore_ascii_case(cluster))
        {
            return Err(SourceError::NoPrimaryBalancer(self.origin.clone(), cluster.clone()));
        }
        let settings =
            azure_ccm_connect::settings(&config, &process_environment, &self.metadata_endpoint, self.transport.clone());
        let mut settings = settings.map_err(|error| SourceError::Settings(self.origin.clone(), error))?;
        settings.write_gate = Some(Arc::new(LeaderGate(self.fence.clone())));
        settings.dry_run = self.dry_run.clone();
        let mut warnings: Vec<_> = warnings.iter().map(|warning| warning.describe(&self.origin)).collect();
        if config.load_balancer.enable_admin_state_drain && config.load_balancer.pool_type != PoolType::NodeIp {
            warnings.push(format!(
                "{}: draining by adminState is on, and does nothing unless loadBalancerBackendPoolConfigurationType is nodeIP",
                self.origin
            ));
        }
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        Ok(Setup { config, settings, warnings, disabled: false })
    }

    /// Reads the config once, and fails if the API server does not answer.
    pub(crate) async fn once(&self) -> Result<Setup, SourceError> {
        self.set_up(&self.read().await?)
    }

    async fn read(&self) -> Result<Vec<u8>, SourceError> {
        let origin = self.origin.clone();
        match &self.location {
            Location::File(path) => Ok(read_file(path)?),
            Location::Secret { secrets, name, key } => match secrets.get(name).await {
                Ok(secret) => {
                    let found = secret.data.unwrap_or_default().remove(key);
                    found
                        .map(|bytes| bytes.0)
                        .ok_or_else(|| SourceError::Refused(origin, format!("it has no key {key}")))
                }
                Err(error) if matches!(status_of(&error), Some(403 | 404)) => {
                    Err(SourceError::Refused(origin, describe(&error)))
                }
                Err(error) => Err(SourceError::Unavailable(origin, describe(&error))),
            },
        }
    }
}

/// The keys that say which cluster this is in Azure. A reload must not change them.
fn fixed_keys(config: &Config) -> [String; 4] {
    let resources = &config.resources;
    [&resources.subscription_id, &resources.network_subscription_id, &resources.resource_group, &resources.location]
        .map(|name| name.to_lowercase())
}

/// Lets only the holder of the Lease write to Azure.
struct LeaderGate(Fence);

impl azure_ccm_arm::WriteGate for LeaderGate {
    fn enter(&self) -> Option<Box<dyn Send>> {
        Some(Box::new(self.0.enter()?))
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use azure_ccm_arm_sim::Sim;
    use azure_ccm_config::PreconfiguredPools;
    use kube::client::Body;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn half_of_a_file_that_is_being_written_is_never_in_force() {
        let first_half = "subscriptionId: s\nresourceGroup: g\nlocation: l\n";
        let whole = format!("{first_half}preConfiguredBackendPoolLoadBalancerTypes: all\n");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &whole).unwrap();
        let config_flag = format!("--cloud-config={}", file.path().display());
        let arguments = ["program", &config_flag, "--instance-metadata-endpoint=http://127.0.0.1:1"];
        let flags: Flags = azure_ccm_component::flags::parse(&[], arguments.map(Into::into)).unwrap().flags;
        let no_api = tower::service_fn(|_| std::future::pending::<Result<http::Response<Body>, Infallible>>());
        let clients = flags.kube.guard(kube::Client::new(no_api, "default"), Fence::new(true));
        let mut source = Source::new(&flags, &clients, Transport::from_service(Sim::new()), Fence::new(true));
        let (publisher, setup) = watch::channel(Arc::new(source.first().await.unwrap()));
        tokio::spawn(source.follow(publisher));

        std::fs::write(&file, first_half).unwrap();
        sleep(POLL_PERIOD + SETTLE_TIME / 2).await;
        assert!(!setup.has_changed().unwrap());
        std::fs::write(&file, whole + "tags: a=b").unwrap();
        sleep(3 * POLL_PERIOD).await;
        assert_eq!(setup.borrow().config.resources.tags()["a"], "b");
        assert_eq!(setup.borrow().config.load_balancer.preconfigured_pools, PreconfiguredPools::All);
    }
}
