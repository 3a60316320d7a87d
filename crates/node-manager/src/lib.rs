//! `cloud-node-manager`: looks after the Node that it runs on.
//!
//! It initialises the Node and keeps its addresses up to date. On request it also shows Azure's Scheduled Events on the
//! Node, and answers the load balancer's health probe. It knows nothing of other Nodes, and never writes to ARM.

mod flags;
mod health_probe;
mod initialiser;
mod own_node;
mod scheduled_events;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod source;

use std::{future::pending, process::ExitCode};

use azure_ccm_component::{
    clients::{Clients, ConnectError},
    fence::Fence,
    flags::parse,
    health::Health,
    node::Nodes,
    process,
    serving::{ServingError, Site},
};
use azure_ccm_health_probe_proxy::ListenError;
use tokio::sync::watch;

use crate::{
    flags::{FlagError, Flags},
    own_node::OwnNode,
    scheduled_events::{Notice, Poller},
    source::{SetupError, Source},
};

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Flags(#[from] FlagError),
    #[error(transparent)]
    Kubernetes(#[from] ConnectError),
    #[error(transparent)]
    Source(#[from] SetupError),
    #[error(transparent)]
    Metadata(#[from] azure_ccm_imds::Error),
    #[error(transparent)]
    Serving(#[from] ServingError),
    #[error(transparent)]
    HealthProbe(#[from] ListenError),
}

/// Runs the program until SIGTERM.
pub fn main() -> ExitCode {
    let parsed = parse::<Flags>(flags::INERT, std::env::args_os()).unwrap_or_else(|error| error.exit());
    parsed.flags.logs.install();
    process::run(tokio::runtime::Builder::new_current_thread(), run(parsed.announce()))
}

/// The program's flags, for their documentation.
#[doc(hidden)]
pub fn command() -> clap::Command {
    azure_ccm_component::flags::command::<Flags>(flags::INERT)
}

async fn run(flags: Flags) -> Result<(), StartError> {
    flags.check()?;
    let source = Source::new(&flags)?;
    // A client of its own, so that no poll queues behind the retries of initialisation.
    let events_client = azure_ccm_imds::Client::new(flags.instance_metadata_endpoint.clone())?;
    let clients = flags.kube.connect(Fence::new(false), false).await?;
    look_after_node(flags, source, events_client, clients, process::termination()).await
}

async fn look_after_node(
    flags: Flags,
    source: Source,
    events_client: azure_ccm_imds::Client,
    clients: Clients,
    termination: impl Future<Output = ()>,
) -> Result<(), StartError> {
    let health = Health::default();
    let configz =
        serde_json::json!({"nodeName": flags.node_name(), "useInstanceMetadata": flags.use_instance_metadata});
    let site = Site { program: "cloud-node-manager", health: health.clone(), configz, client: clients.unfenced() };
    flags.serving.serve(flags.secure_port, site).await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = flags.node_name(), "Starting");

    let own_node = OwnNode::watch(flags.node_name(), clients.unfenced());
    let nodes = Nodes::new(clients.own());
    let poller = flags.scheduled_events.then(|| Poller::new(&flags, events_client, own_node.clone()));
    let first_notice = if flags.scheduled_events { None } else { Some(Notice::default()) };
    let (notice_sender, notices) = watch::channel(first_notice);

    let follow_events = async {
        let Some(poller) = poller else {
            scheduled_events::remove_leftovers(&own_node, &nodes).await;
            return pending().await;
        };
        tokio::join!(poller.run(notice_sender, &health), scheduled_events::publish(&own_node, &nodes, notices.clone()));
    };
    let until_termination = async {
        if flags.health_probe_port == 0 {
            termination.await;
            return Ok(());
        }
        health_probe::run(&flags, own_node.clone(), notices.clone(), termination).await
    };
    tokio::select! {
        outcome = until_termination => outcome?,
        () = follow_events => {}
        () = initialiser::run(&flags, &own_node, &nodes, &source, &health) => {}
    }
    Ok(())
}
