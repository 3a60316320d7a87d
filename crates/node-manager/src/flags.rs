//! The command line.

use std::time::Duration;

use azure_ccm_component::{
    clients::KubeFlags,
    flags::{Inert, given, period},
    logs::LogFlags,
    process::host_name,
    serving::ServingFlags,
};
use azure_ccm_imds::Endpoint;
use clap::Parser;

pub(crate) const INERT: &[Inert] = &[];

/// Initialises the Node that it runs on, from Azure's instance metadata
#[derive(Debug, Parser)]
#[command(name = "cloud-node-manager", version, next_help_heading = "Node")]
pub(crate) struct Flags {
    /// The Node's name. Without it, the host name is used
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME")]
    node_name: String,
    /// Ask the instance metadata service, which needs no credential. If false, ARM is asked
    #[arg(long, default_value = "true")]
    pub(crate) use_instance_metadata: bool,
    /// The instance metadata service
    #[arg(long, default_value = Endpoint::AZURE, value_name = "URL")]
    pub(crate) instance_metadata_endpoint: Endpoint,
    /// The cloud config, for asking ARM
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    pub(crate) cloud_config: String,
    /// Mark the Node's network unavailable until its routes exist
    #[arg(long)]
    pub(crate) wait_routes: bool,
    /// Set the beta labels for instance type, region and zone too
    #[arg(long)]
    pub(crate) enable_deprecated_beta_topology_labels: bool,
    /// How often the Node's addresses are refreshed
    #[arg(long, default_value = "5m", value_parser = period, value_name = "DURATION")]
    pub(crate) node_status_update_frequency: Duration,
    /// Refused if true: it cannot run under the Windows service manager
    #[arg(long)]
    pub(crate) windows_service: bool,
    /// The port for health checks and metrics; 0 for none
    #[arg(long, default_value_t = 0, value_name = "PORT", help_heading = "HTTPS port")]
    pub(crate) secure_port: u16,
    #[command(flatten)]
    pub(crate) serving: ServingFlags,
    #[command(flatten)]
    pub(crate) kube: KubeFlags,
    #[command(flatten)]
    pub(crate) logs: LogFlags,
}

impl Flags {
    pub(crate) fn node_name(&self) -> String {
        given(self.node_name.trim()).map_or_else(host_name, str::to_lowercase)
    }
}
