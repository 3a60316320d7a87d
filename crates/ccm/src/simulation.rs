//! The program with its surroundings replaced, for this project's simulation. No release has it.

use azure_ccm_arm::Transport;
use azure_ccm_autoscaler::Autoscaler;
use azure_ccm_component::flags::parse;
use tokio::sync::watch;

use crate::{
    flags::{Flags, INERT},
    run::{Fatal, Supervisor, Worker},
};

/// What stands in for the network.
pub struct Surroundings {
    /// The API server.
    pub kubernetes: kube::Client,
    /// Azure, sign-in included.
    pub azure: Transport,
    /// Gets cluster-autoscaler's provider each time that the controllers start.
    pub autoscaler: watch::Sender<Option<Autoscaler>>,
}

/// How the program ended.
#[derive(Debug)]
pub enum Ending {
    /// It got a signal.
    Terminated,
    /// It could not renew its Lease.
    LeaseLost,
    /// It failed with this message.
    Failed(String),
}

/// Runs the program with these flags. `termination` ends at each signal.
pub async fn run(flags: &str, surroundings: Surroundings, termination: impl AsyncFn()) -> Ending {
    let mut flags =
        match parse::<Flags>(INERT, ["simulated"].into_iter().chain(flags.split_whitespace()).map(Into::into)) {
            Ok(parsed) => parsed.flags,
            Err(error) => return Ending::Failed(error.to_string()),
        };
    // The simulation is deterministic only on one thread, so the worker runs beside the supervisor.
    let Surroundings { kubernetes, azure, autoscaler } = surroundings;
    flags.autoscaler.callers_in_process = Some(autoscaler);
    let run_worker = async |worker: Worker| {
        let clients = worker.flags.kube.guard(kubernetes.clone(), worker.fence.clone());
        worker.run(clients, azure).await
    };
    let outcome = async { Supervisor::new(flags)?.run(kubernetes.clone(), run_worker, termination).await };
    match outcome.await {
        Ok(()) => Ending::Terminated,
        Err(Fatal::LeaseLost) => Ending::LeaseLost,
        Err(error) => Ending::Failed(error.to_string()),
    }
}
