//! Reads the Node's provider ID, labels and addresses, from instance metadata or from ARM.

use std::{path::Path, sync::Arc};

use azure_ccm_arm::{Client, GroupId, Priority, Transport};
use azure_ccm_component::{
    flags::given,
    node::{Identity, NodeView},
};
use azure_ccm_config::{Config, process_environment};
use azure_ccm_node_identity::{self as identity, Unidentified};
use azure_ccm_vmset::{Freshness, Read, Registry};
use tokio::time::Instant;

use crate::flags::Flags;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SetupError {
    #[error("--use-instance-metadata=false needs --cloud-config")]
    NoConfig,
    #[error(transparent)]
    Config(#[from] azure_ccm_config::Error),
    #[error(transparent)]
    Settings(#[from] azure_ccm_connect::SettingsError),
    #[error("cannot make a client for Azure: {0}")]
    Azure(#[from] azure_ccm_arm::Error),
    #[error(transparent)]
    Metadata(#[from] azure_ccm_imds::Error),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error(transparent)]
    Machine(#[from] Unidentified),
    #[error(transparent)]
    Metadata(#[from] azure_ccm_imds::Error),
}

pub(crate) enum Source {
    Metadata(azure_ccm_imds::Client),
    Arm(Box<Registry>, GroupId),
}

impl Source {
    pub(crate) fn new(flags: &Flags) -> Result<Self, SetupError> {
        if flags.use_instance_metadata {
            return Ok(Self::Metadata(azure_ccm_imds::Client::new(flags.instance_metadata_endpoint.clone())?));
        }
        let path = given(&flags.cloud_config).ok_or(SetupError::NoConfig)?;
        let loaded = Config::load(Path::new(path))?;
        for warning in &loaded.warnings {
            tracing::warn!("{}", warning.describe(path));
        }
        let config = &loaded.config;
        let metadata = flags.instance_metadata_endpoint.to_string();
        // The fence is never opened, so this program cannot write to ARM.
        let mut settings = azure_ccm_connect::settings(config, &process_environment, &metadata, Transport::network()?)?;
        settings.write_gate = Some(Arc::new(NoWrites));
        let inventory = azure_ccm_connect::inventory(config, Client::new(settings));
        let kinds = azure_ccm_connect::built_in_kinds(config, &inventory);
        Ok(Self::Arm(Box::new(Registry::new(inventory, kinds)), azure_ccm_connect::own_group(config)))
    }

    pub(crate) async fn identity(&self, node: &NodeView) -> Result<Identity, ReadError> {
        if node.is_outside_azure() {
            return Ok(Identity::default());
        }
        match self {
            Self::Metadata(client) => {
                let instance = client.instance(azure_ccm_imds::Client::MAX_OUTAGE).await?;
                Ok(identity::from_instance(node, &instance).map_err(Unidentified::from)?)
            }
            Self::Arm(registry, group) => {
                let read = Read::new(Freshness::Since(Instant::now()), Priority::Normal);
                let id = identity::identify(registry, group, &[node], read).await.pop();
                let id = id.unwrap_or_else(|| Err(Unidentified::NoSuchName(group.name.clone())))?;
                let machine = registry.machine(&id, read).await.map_err(Unidentified::from)?;
                Ok(identity::from_machine(node, &id, &machine))
            }
        }
    }
}

/// This program has no reason to write to Azure.
struct NoWrites;

impl azure_ccm_arm::WriteGate for NoWrites {
    fn enter(&self) -> Option<Box<dyn Send>> {
        None
    }
}
