//! `cloud-node-manager`: initialises the Node that it runs on, and keeps its addresses fresh.
//!
//! It knows nothing of load balancers or of other Nodes. It runs on every node, Windows ones too, so it stays small and
//! keeps Unix-only code behind `cfg`.

mod flags;
mod manager;
mod source;

use std::process::ExitCode;

use azure_ccm_component::{
    clients::ConnectError,
    fence::Fence,
    flags::parse,
    health::Health,
    process,
    serving::{ServingError, Site},
};

use crate::{
    flags::Flags,
    source::{SetupError, Source},
};

#[derive(Debug, thiserror::Error)]
enum Fatal {
    #[error(transparent)]
    Kubernetes(#[from] ConnectError),
    #[error(transparent)]
    Source(#[from] SetupError),
    #[error(transparent)]
    Serving(#[from] ServingError),
    #[error("--windows-service is not supported: run it as a HostProcess container, or under a service wrapper")]
    WindowsService,
}

/// The program.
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

async fn run(flags: Flags) -> Result<(), Fatal> {
    if flags.windows_service {
        return Err(Fatal::WindowsService);
    }
    let source = Source::new(&flags)?;
    let (clients, health) = (flags.kube.connect(Fence::new(false), false).await?, Health::default());
    let configz =
        serde_json::json!({"nodeName": flags.node_name(), "useInstanceMetadata": flags.use_instance_metadata});
    let site = Site { program: "cloud-node-manager", health: health.clone(), configz, client: clients.unfenced() };
    flags.serving.serve(flags.secure_port, site).await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = flags.node_name(), "Starting");
    tokio::select! {
        () = process::termination() => {}
        () = manager::run(&flags, &clients, &source, &health) => {}
    }
    Ok(())
}
