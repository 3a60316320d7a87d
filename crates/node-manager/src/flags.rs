//! The command line.

use std::time::Duration;

use azure_ccm_component::{
    clients::KubeFlags,
    flags::{Inert, given, period},
    logs::LogFlags,
    process::host_name,
    serving::ServingFlags,
};
use azure_ccm_health_probe_proxy::KUBE_PROXY_PORT;
use azure_ccm_imds::Endpoint;
use clap::{Parser, value_parser};

pub(crate) const INERT: &[Inert] = &[];

/// Initialises the Node that it runs on, and drains it before its VM stops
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
    /// Refused if true: there is no build for Windows
    #[arg(long)]
    windows_service: bool,

    /// Poll Azure's Scheduled Events, and show them as a condition and a taint. Azure then delays users' own restarts of the VM
    #[arg(long, help_heading = "Draining")]
    pub(crate) scheduled_events: bool,
    /// How long before a scheduled reboot, redeploy or deletion the Node starts to drain
    #[arg(long, default_value = "1m", value_parser = period, value_name = "DURATION", help_heading = "Draining")]
    pub(crate) scheduled_events_drain_time: Duration,
    /// Drain at once for a deletion or a user's restart of this VM alone, and let it start after the drain time
    #[arg(long, help_heading = "Draining")]
    pub(crate) acknowledge_scheduled_events: bool,
    /// Answer the load balancer's shared health probe on this port, with 503 while the Node is draining; 0 for none
    #[arg(long, default_value_t = 0, value_name = "PORT", help_heading = "Draining")]
    pub(crate) health_probe_port: u16,
    /// The port of kube-proxy's health check, to which probes are passed on
    #[arg(long, default_value_t = KUBE_PROXY_PORT, value_parser = value_parser!(u16).range(1..), value_name = "PORT", help_heading = "Draining")]
    pub(crate) health_probe_target_port: u16,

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

/// Flags that cannot be used as given.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FlagError {
    #[error(
        "--windows-service is not supported: have the controller manager's cloud-node controller take Windows Nodes"
    )]
    WindowsService,
    #[error("--acknowledge-scheduled-events needs --scheduled-events")]
    AcknowledgesWithoutPolling,
    #[error("--health-probe-port must differ from --health-probe-target-port, or each probe would go round in a loop")]
    ProbeLoop,
}

impl Flags {
    pub(crate) fn check(&self) -> Result<(), FlagError> {
        if self.windows_service {
            return Err(FlagError::WindowsService);
        }
        if self.acknowledge_scheduled_events && !self.scheduled_events {
            return Err(FlagError::AcknowledgesWithoutPolling);
        }
        if self.health_probe_port == self.health_probe_target_port {
            return Err(FlagError::ProbeLoop);
        }
        Ok(())
    }

    pub(crate) fn node_name(&self) -> String {
        given(self.node_name.trim()).map_or_else(host_name, str::to_lowercase)
    }
}
