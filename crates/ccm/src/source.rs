//! Where the cloud config comes from, and following its changes.

use std::{path::PathBuf, sync::Arc, time::Duration};

use azure_ccm_arm::{Settings, Transport};
use azure_ccm_component::{
    clients::{Clients, describe, status_of},
    fence::Fence,
    flags::given,
    metrics::UNLABELLED,
};
use azure_ccm_config::{Config, process_environment, read_file};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tokio::{sync::watch, time::sleep};

use crate::{flags::Flags, metrics};

/// Reading again and comparing notices every kind of change, swaps of symbolic links included.
const POLL_PERIOD: Duration = Duration::from_secs(2);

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

#[expect(clippy::large_enum_variant, reason = "there is only one")]
enum Place {
    File(PathBuf),
    Secret { secrets: Api<Secret>, name: String, key: String },
}

pub(crate) struct Source {
    place: Place,
    /// The place in messages.
    origin: String,
    metadata: String,
    transport: Transport,
    fence: Fence,
    /// The cluster's name, if Services are served.
    cluster: Option<String>,
    last_read: Vec<u8>,
    pub(crate) dry_run: Option<azure_ccm_arm::DryRun>,
}

impl Source {
    pub(crate) fn new(flags: &Flags, clients: &Clients, transport: Transport, fence: Fence) -> Self {
        let (namespace, name) = (&flags.cloud_config_secret_namespace, flags.cloud_config_secret_name.clone());
        let (origin, place) = match given(&flags.cloud_config) {
            Some(file) => (file.into(), Place::File(file.into())),
            None => {
                let secrets = Api::namespaced(clients.controller("cloud-provider-azure"), namespace);
                (
                    format!("Secret {namespace}/{name}"),
                    Place::Secret { secrets, name, key: flags.cloud_config_key.clone() },
                )
            }
        };
        Self {
            place,
            origin,
            metadata: flags.instance_metadata_endpoint.to_string(),
            transport,
            fence,
            cluster: flags.runs(crate::flags::Controller::Service).then(|| flags.cluster_name.clone()),
            last_read: Vec::new(),
            dry_run: None,
        }
    }

    /// The config at start. An API server that does not answer is waited for.
    pub(crate) async fn first(&mut self) -> Result<Setup, SourceError> {
        self.last_read = loop {
            match self.read().await {
                Err(error @ SourceError::Unavailable(..)) => tracing::warn!("{error}"),
                outcome => break outcome?,
            }
            sleep(POLL_PERIOD).await;
        };
        self.set_up(&self.last_read)
    }

    /// Publishes each good config that differs from the last.
    pub(crate) async fn follow(mut self, current: watch::Sender<Arc<Setup>>) {
        let mut last_complaint = String::new();
        loop {
            sleep(POLL_PERIOD).await;
            let outcome = match self.read().await {
                Ok(bytes) if bytes == self.last_read && last_complaint.is_empty() => continue,
                Ok(bytes) => self.reload(bytes, &current),
                Err(error @ SourceError::Unavailable(..)) => {
                    tracing::debug!("{error}");
                    continue;
                }
                Err(error) => Err(error),
            };
            metrics::CONFIG_IS_CURRENT.with_label_values(UNLABELLED).set(outcome.is_ok().into());
            let complaint = outcome.err().map(|error| error.to_string()).unwrap_or_default();
            if complaint != last_complaint {
                complaint.lines().for_each(|line| tracing::error!("The old config stays in force: {line}"));
            }
            last_complaint = complaint;
        }
    }

    fn reload(&mut self, bytes: Vec<u8>, current: &watch::Sender<Arc<Setup>>) -> Result<(), SourceError> {
        if bytes == self.last_read {
            return Ok(());
        }
        let mut setup = self.set_up(&bytes)?;
        let home = |config: &Config| {
            let resources = &config.resources;
            [
                &resources.subscription_id,
                &resources.network_subscription_id,
                &resources.resource_group,
                &resources.location,
            ]
            .map(|name| name.to_lowercase())
        };
        if home(&setup.config) != home(&current.borrow().config) {
            return Err(SourceError::Moved(self.origin.clone()));
        }
        setup.settings.budget = current.borrow().settings.budget.clone();
        setup.disabled = setup.config.cloud.disable_cloud_provider;
        tracing::info!(origin = self.origin, "The config has changed; the controllers start again with it");
        self.last_read = bytes;
        current.send_replace(Arc::new(setup));
        Ok(())
    }

    fn set_up(&self, bytes: &[u8]) -> Result<Setup, SourceError> {
        let config = Config::parse(&self.origin, bytes, &process_environment)?;
        let entries = &config.config.load_balancer.multiple;
        let lacks_entry = |cluster: &&String| {
            !entries.is_empty() && !entries.iter().any(|entry| entry.name.eq_ignore_ascii_case(cluster))
        };
        if let Some(cluster) = self.cluster.as_ref().filter(lacks_entry) {
            return Err(SourceError::NoPrimaryBalancer(self.origin.clone(), cluster.clone()));
        }
        let settings = azure_ccm_connect::settings(
            &config.config,
            &process_environment,
            &self.metadata,
            self.transport.clone(),
            self.fence.clone(),
        );
        let mut settings = settings.map_err(|error| SourceError::Settings(self.origin.clone(), error))?;
        settings.dry_run = self.dry_run.clone();
        let warnings: Vec<_> =
            config.warnings.iter().map(|warning| warning.describe(&self.origin).to_string()).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Setup { config: config.config, settings, warnings, disabled: false })
    }

    /// The config, with no second try.
    pub(crate) async fn once(&self) -> Result<Setup, SourceError> {
        self.set_up(&self.read().await?)
    }

    async fn read(&self) -> Result<Vec<u8>, SourceError> {
        let origin = self.origin.clone();
        match &self.place {
            Place::File(path) => Ok(read_file(path)?),
            Place::Secret { secrets, name, key } => match secrets.get(name).await {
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
