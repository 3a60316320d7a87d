//! `cloud-controller-manager`: the watches and the controllers.
//!
//! It joins Kubernetes to the other crates, and knows nothing of ARM's HTTP.
//!
//! ```text
//! run        flags, the HTTPS port, the Lease, shutdown
//!  controllers   one generation of them for each good config; the watches and the budget outlive it
//!   nodes        initialisation, lifecycle and pod ranges, each a chore on one trimmed Node watch
//!   routes       the route table
//! services      load balancers
//! autoscaler    cluster-autoscaler's provider
//! cli       plan, doctor and explain, which write nothing
//! ```

mod autoscaler;
mod cli;
mod context;
mod controllers;
mod flags;
mod metrics;
mod nodes;
mod routes;
mod run;
mod services;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod source;

use std::process::ExitCode;

use azure_ccm_component::{flags::parse, process};

/// The program.
pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| cli::is_command(&word)) {
        return cli::main();
    }
    let parsed = parse::<flags::Flags>(flags::INERT, std::env::args_os()).unwrap_or_else(|error| error.exit());
    parsed.flags.logs.install();
    // The work is nearly all waiting, and each thread would bring an arena of its own.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.max_blocking_threads(4);
    process::run(runtime, run::run(parsed.announce()))
}

/// The program's flags, for their documentation.
#[doc(hidden)]
pub fn command() -> clap::Command {
    azure_ccm_component::flags::command::<flags::Flags>(flags::INERT)
}
