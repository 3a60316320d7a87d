//! The life of the process: a supervisor, and a worker that runs the controllers.
//!
//! The supervisor serves the HTTPS port, holds the Lease and handles signals. The worker has a thread, a runtime and
//! connections of its own, so that no amount of planning can cost the Lease or fail the liveness probe.

use std::{process::ExitCode, sync::Arc, time::Duration};

use azure_ccm_arm::{DryRun, Transport};
use azure_ccm_component::{
    clients::{Clients, ConnectError, count_withheld},
    fence::Fence,
    health::Health,
    lease::Elector,
    process,
    serving::{ServingError, Site},
};
use tokio::{
    sync::{oneshot, watch},
    task::JoinSet,
};

use crate::{
    controllers,
    flags::Flags,
    metrics,
    source::{Source, SourceError},
};

/// How long a stop or a reload of the config waits for writes under way. With the release of the Lease, this stays under the
/// 30 s that a pod is given by default.
pub(crate) const DRAIN_TIME: Duration = Duration::from_secs(12);
/// The stack size of a main thread. Only the pages that are used take memory.
const WORKER_STACK_SIZE: usize = 8 << 20;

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
    #[error("cannot start the controllers' thread: {0}")]
    Thread(#[from] std::io::Error),
    #[error("the Lease is lost; writes have stopped")]
    LeaseLost,
    #[error("a controller has stopped")]
    ControllerStopped,
}

/// Runs the controller manager until a signal or a fatal error.
pub(crate) fn main(flags: Flags) -> ExitCode {
    process::exit_code(process::block_on(async {
        let supervisor = Supervisor::new(flags)?;
        let client = supervisor.flags.kube.connect(supervisor.fence.clone(), false).await?.unfenced();
        supervisor.run(client, run_on_own_thread, process::termination).await
    }))
}

/// The thread is never joined: once the fence is closed, it can do no harm until the process exits.
async fn run_on_own_thread(worker: Worker) -> Result<(), Fatal> {
    let work = async move {
        let flags = &worker.flags;
        let clients = flags.kube.connect(worker.fence.clone(), flags.use_service_account_credentials).await?;
        worker.run(clients, Transport::network()?).await
    };
    let (report, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name("controllers".into()).stack_size(WORKER_STACK_SIZE);
    thread.spawn(move || report.send(process::block_on(work)).ok())?;
    outcome.await.map_err(|_| Fatal::ControllerStopped)??
}

pub(crate) struct Supervisor {
    flags: Arc<Flags>,
    fence: Fence,
    health: Health,
}

impl Supervisor {
    pub(crate) fn new(mut flags: Flags) -> Result<Self, Fatal> {
        if flags.dry_run {
            flags.lease.leader_elect = false;
        }
        let problems = flags.problems();
        if !problems.is_empty() {
            return Err(Fatal::Flags(problems));
        }
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "Starting");
        Ok(Self { fence: Fence::new(flags.lease.leader_elect), flags: Arc::new(flags), health: Health::default() })
    }

    /// `run_worker` decides where the worker runs, and `termination` ends at each signal.
    pub(crate) async fn run(
        self,
        client: kube::Client,
        run_worker: impl AsyncFnOnce(Worker) -> Result<(), Fatal>,
        termination: impl AsyncFn(),
    ) -> Result<(), Fatal> {
        let Self { flags, fence, health } = self;
        let site = Site {
            program: "cloud-controller-manager",
            health: health.clone(),
            configz: flags.configz(),
            client: client.clone(),
        };
        flags.serving.serve(flags.secure_port, site).await?;
        let mut elector = flags.lease.leader_elect.then(|| Elector::new(client, flags.lease.clone(), fence.clone()));

        let (ready, is_ready) = oneshot::channel();
        let (start, may_start) = oneshot::channel();
        let worker = Worker { flags, fence: fence.clone(), health, ready, may_start };
        // The worker goes on during the drain: stopping it would abandon writes whose answers are still to come.
        let is_drained = tokio::select! {
            biased;
            is_drained = drain(&fence, termination) => is_drained,
            outcome = run_worker(worker) => return outcome,
            () = lead(elector.as_mut(), is_ready, start) => return Err(Fatal::LeaseLost),
        };
        match elector {
            Some(elector) if is_drained => elector.release().await,
            Some(_) => tracing::warn!("A write is still unanswered, so the Lease is left to run out"),
            None => {}
        }
        Ok(())
    }
}

/// Takes the Lease once the worker is ready, and then lets the worker start. Ends only if the Lease is lost.
async fn lead(elector: Option<&mut Elector>, is_ready: oneshot::Receiver<()>, start: oneshot::Sender<()>) {
    if is_ready.await.is_ok() {
        if let Some(elector) = elector {
            elector.acquire().await;
            start.send(()).ok();
            return elector.hold().await;
        }
        start.send(()).ok();
    }
    // Either there is no Lease to lose, or the worker has failed and is about to say why.
    std::future::pending().await
}

/// Waits for a signal, and then stops writes. Gives whether all were answered before the time ran out or a second signal came.
async fn drain(fence: &Fence, termination: impl AsyncFn()) -> bool {
    termination().await;
    tracing::info!("Stopping: no further write is sent");
    tokio::select! {
        is_drained = fence.shut(DRAIN_TIME) => is_drained,
        () = termination() => false,
    }
}

pub(crate) struct Worker {
    pub(crate) flags: Arc<Flags>,
    pub(crate) fence: Fence,
    health: Health,
    /// Sent once the config is valid: a replica that cannot work must not take the Lease.
    ready: oneshot::Sender<()>,
    may_start: oneshot::Receiver<()>,
}

impl Worker {
    /// Reads the config and runs the controllers. Ends only with an error, or when the supervisor has ended.
    pub(crate) async fn run(self, mut clients: Clients, transport: Transport) -> Result<(), Fatal> {
        let Self { flags, fence, health, ready, may_start } = self;
        let mut dry_run = None;
        if flags.dry_run {
            tracing::info!("This is a dry run: nothing is written to Azure or to Kubernetes");
            clients = clients.into_dry_run();
            dry_run = Some(DryRun::endless(|| count_withheld("azure")));
        }
        let mut source = Source::new(&flags, &clients, transport, fence);
        source.dry_run = dry_run;
        let (publisher, setup) = watch::channel(Arc::new(source.first().await?));

        let mut background = JoinSet::new();
        background.spawn(metrics::export(setup.borrow().settings.budget.clone()));
        if flags.enable_dynamic_reloading {
            background.spawn(source.follow(publisher.clone()));
        }
        ready.send(()).ok();
        if may_start.await.is_err() {
            return Ok(());
        }
        controllers::run(flags, clients, health, setup).await;
        Err(Fatal::ControllerStopped)
    }
}
