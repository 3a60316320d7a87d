//! The flags of cluster-autoscaler's provider.

use std::path::PathBuf;

use azure_ccm_autoscaler::{Discovery, Listener, NodesSpec, TagSpec, TlsFiles};
use azure_ccm_component::flags::given;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster-autoscaler")]
pub(crate) struct AutoscalerFlags {
    /// Serve cluster-autoscaler's externalgrpc provider here. Off loopback it needs the three files below
    #[arg(long, default_value = "", hide_default_value = true, value_name = "HOST:PORT")]
    autoscaler_address: String,
    /// A scale set or agent pool, with its limits. It may be repeated
    #[arg(long, value_name = "MIN:MAX:NAME")]
    autoscaler_nodes: Vec<NodesSpec>,
    /// The tags of scale sets that are node groups. It may be repeated, and a scale set must match every one
    #[arg(long, value_name = "label:KEY=VALUE,…")]
    autoscaler_node_group_auto_discovery: Vec<TagSpec>,
    /// The serving certificate, which is read again when it changes
    #[arg(long, value_name = "FILE", requires_all = ["autoscaler_tls_private_key_file", "autoscaler_client_ca_file"])]
    autoscaler_tls_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "autoscaler_tls_cert_file")]
    autoscaler_tls_private_key_file: Option<PathBuf>,
    /// The CAs of client certificates. Whoever holds one of their certificates can delete VMs
    #[arg(long, value_name = "FILE", requires = "autoscaler_tls_cert_file")]
    autoscaler_client_ca_file: Option<PathBuf>,
    /// The simulation opens no socket, and is handed the provider instead.
    #[cfg(feature = "simulation")]
    #[arg(skip)]
    pub(crate) callers_in_process: Option<tokio::sync::watch::Sender<Option<azure_ccm_autoscaler::Autoscaler>>>,
}

impl AutoscalerFlags {
    pub(crate) fn turn_off(&mut self) {
        self.autoscaler_address.clear();
        self.autoscaler_nodes.clear();
        self.autoscaler_node_group_auto_discovery.clear();
    }

    pub(crate) fn is_on(&self) -> bool {
        !self.autoscaler_address.is_empty()
    }

    /// Which scale sets and agent pools are node groups.
    pub(crate) fn discovery(&self) -> Discovery {
        Discovery::new(self.autoscaler_nodes.clone(), self.autoscaler_node_group_auto_discovery.clone())
    }

    /// Where to serve, or `None` if the provider is off.
    pub(crate) fn listener(&self) -> Result<Option<Listener>, String> {
        let has_groups = !self.autoscaler_nodes.is_empty() || !self.autoscaler_node_group_auto_discovery.is_empty();
        match given(&self.autoscaler_address) {
            None if !has_groups => Ok(None),
            Some(address) if has_groups => match Listener::new(address, self.tls_files()) {
                Ok(listener) => Ok(Some(listener)),
                Err(error) => Err(format!("--autoscaler-address: {error}")),
            },
            _ => Err(
                "--autoscaler-address goes together with --autoscaler-nodes or --autoscaler-node-group-auto-discovery"
                    .into(),
            ),
        }
    }

    fn tls_files(&self) -> Option<TlsFiles> {
        Some(TlsFiles {
            certificate: self.autoscaler_tls_cert_file.clone()?,
            key: self.autoscaler_tls_private_key_file.clone()?,
            client_ca: self.autoscaler_client_ca_file.clone()?,
        })
    }
}
