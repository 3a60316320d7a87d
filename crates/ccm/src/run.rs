//! The life of the process.

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{DryRun, Transport};
use azure_ccm_component::{
    clients::{Clients, ConnectError},
    dry_run::count_withheld,
    fence::Fence,
    health::Health,
    lease::Elector,
    process::termination,
    serving::{ServingError, Site},
};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    controllers,
    flags::Flags,
    metrics,
    source::{Source, SourceError},
};

/// With the release of the Lease, this stays under the 30 s that a pod is given by default.
const DRAIN_TIME: Duration = Duration::from_secs(12);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fatal {
    #[error("{}", .0.join("\n"))]
    Flags(Vec<String>),
    #[error(transparent)]
    Kubernetes(#[from] ConnectError),
    #[error("cannot make a client for Azure: {0}")]
    Azure(#[from] azure_ccm_arm::Error),
    #[error(transparent)]
    Config(#[from] SourceError),
    #[error(transparent)]
    Serving(#[from] ServingError),
    #[error("the Lease is lost; writes have stopped")]
    LeaseLost,
    #[error("a controller has stopped")]
    ControllerStopped,
}

/// Runs the controller manager until a signal or a fatal error.
pub(crate) fn main(flags: Flags) -> std::process::ExitCode {
    azure_ccm_component::process::exit_code(azure_ccm_component::process::block_on(run(flags)))
}

async fn run(flags: Flags) -> Result<(), Fatal> {
    let connect = async |flags: &Flags, fence| {
        Ok((flags.kube.connect(fence, flags.use_service_account_credentials).await?, Transport::network()?))
    };
    run_with(flags, connect, termination).await
}

/// `connect` gives the ways to Kubernetes and to Azure, and `termination` ends at each signal.
pub(crate) async fn run_with(
    mut flags: Flags,
    connect: impl AsyncFnOnce(&Flags, Fence) -> Result<(Clients, Transport), Fatal>,
    termination: impl AsyncFn(),
) -> Result<(), Fatal> {
    flags.lease.leader_elect &= !flags.dry_run;
    let problems = flags.problems();
    if !problems.is_empty() {
        return Err(Fatal::Flags(problems));
    }
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "Starting");
    let (fence, health) = (Fence::new(flags.lease.leader_elect), Health::default());
    let (clients, transport) = connect(&flags, fence.clone()).await?;
    let clients = if flags.dry_run { clients.into_dry_run() } else { clients };
    let mut source = Source::new(&flags, &clients, transport, fence.clone());
    if flags.dry_run {
        tracing::info!("This is a dry run: nothing is written to Azure or to Kubernetes");
        source.dry_run = Some(DryRun::endless(|| count_withheld("azure")));
    }
    let mut elector =
        flags.lease.leader_elect.then(|| Elector::new(clients.unfenced(), flags.lease.clone(), fence.clone()));

    let work = async {
        let site = Site {
            program: "cloud-controller-manager",
            health: health.clone(),
            configz: flags.configz(),
            client: clients.unfenced(),
        };
        let (setup, serving) = tokio::join!(source.first(), flags.serving.serve(flags.secure_port, site));
        let (publisher, setup) = watch::channel(Arc::new(setup?));
        serving?;
        let mut chores = JoinSet::new();
        chores.spawn(metrics::export(setup.borrow().settings.budget.clone()));
        if flags.enable_dynamic_reloading {
            chores.spawn(source.follow(publisher.clone()));
        }
        let controllers = controllers::run(Arc::new(flags.clone()), clients.clone(), health, setup);
        let Some(elector) = &mut elector else {
            controllers.await;
            return Err(Fatal::ControllerStopped);
        };
        elector.acquire().await;
        tokio::select! {
            () = elector.hold() => Err(Fatal::LeaseLost),
            () = controllers => Err(Fatal::ControllerStopped),
        }
    };
    // The work goes on while it drains: dropping it would abandon writes whose answers are still to come.
    let drain = async {
        termination().await;
        tracing::info!("Stopping: no further write is sent");
        tokio::select! {
            drained = fence.shut(DRAIN_TIME) => drained,
            () = termination() => false,
        }
    };
    let drained = tokio::select! {
        biased;
        drained = drain => drained,
        outcome = work => return outcome,
    };
    match elector {
        Some(elector) if drained => elector.release().await,
        Some(_) => tracing::warn!("A write is still unanswered, so the Lease is left to run out"),
        None => {}
    }
    Ok(())
}
