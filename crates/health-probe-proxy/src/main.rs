//! `health-probe-proxy`: upstream's program of that name, with its flags.

use std::{error::Error, process::ExitCode};

use azure_ccm_health_probe_proxy::{KUBE_PROXY_PORT, PortSharing, listen, serve};
use clap::{Parser, value_parser};
use tokio::signal::unix::{SignalKind, signal};

/// Passes a load balancer's health probes on to kube-proxy, without the PROXY header that they may begin with
#[derive(Parser)]
#[command(name = "health-probe-proxy", version, args_override_self = true)]
struct Flags {
    /// The port that probes come to
    #[arg(long, default_value_t = 10356, value_parser = value_parser!(u16).range(1..), value_name = "PORT")]
    health_check_port: u16,
    /// The port of kube-proxy's health check, on loopback
    #[arg(long, default_value_t = KUBE_PROXY_PORT, value_parser = value_parser!(u16).range(1..), value_name = "PORT")]
    target_port: u16,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse_from(std::env::args().map(with_two_dashes));
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match run(flags).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Flags { health_check_port, target_port }: Flags) -> Result<(), Box<dyn Error>> {
    if health_check_port == target_port {
        return Err("--health-check-port and --target-port must differ, or each probe would go round in a loop".into());
    }
    let mut terminate = signal(SignalKind::terminate())?;
    // Sharing the port with a node manager would answer some probes as if the Node were not draining.
    let listener = listen(health_check_port, PortSharing::Exclusive)?;
    tracing::info!(health_check_port, target_port, "Passing health probes on");
    let shutdown = async {
        terminate.recv().await;
    };
    serve(listener, target_port, || false, shutdown).await;
    Ok(())
}

/// Go's `flag` package takes `-name` for `--name`.
fn with_two_dashes(argument: String) -> String {
    let has_one_dash = argument.starts_with('-') && !argument.starts_with("--");
    if has_one_dash && argument.len() > 2 { format!("-{argument}") } else { argument }
}
