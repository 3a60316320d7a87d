//! The program with its surroundings replaced, for this project's simulation. No release has it.

use azure_ccm_arm::Transport;
use azure_ccm_component::flags::parse;

use crate::{
    flags::{Flags, INERT},
    run::{self, Fatal},
};

/// What stands in for the network.
pub struct Surroundings {
    /// The API server.
    pub kubernetes: kube::Client,
    /// Azure, sign-in included.
    pub azure: Transport,
}

/// How the program ended.
#[derive(Debug)]
pub enum Ending {
    /// It was told to.
    Terminated,
    /// It could not renew its Lease.
    LeaseLost,
    /// For any other reason.
    Failed(String),
}

/// Runs the program with these flags. `termination` ends at each signal.
pub async fn run(flags: &str, surroundings: Surroundings, termination: impl AsyncFn()) -> Ending {
    let flags = match parse::<Flags>(INERT, ["simulated"].into_iter().chain(flags.split_whitespace()).map(Into::into)) {
        Ok(parsed) => parsed.flags,
        Err(error) => return Ending::Failed(error.to_string()),
    };
    let connect =
        async |flags: &Flags, fence| Ok((flags.kube.guard(surroundings.kubernetes, fence), surroundings.azure));
    match run::run_with(flags, connect, termination).await {
        Ok(()) => Ending::Terminated,
        Err(Fatal::LeaseLost) => Ending::LeaseLost,
        Err(error) => Ending::Failed(error.to_string()),
    }
}
