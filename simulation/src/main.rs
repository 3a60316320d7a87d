//! Deterministic simulation: the real controller manager and node manager, a simulated Azure and an in-memory Kubernetes,
//! in one thread on a paused clock. One seed decides the cluster, every change, every fault and every delay.
//!
//! It judges by what Azure and Kubernetes hold, and knows nothing of the controllers' plans or caches. It opens no socket.
//!
//! ```text
//! batch        many seeds, each in a process of its own
//!  scenario    one seed: faults, then none, then the deletion of every Service
//!   layout     the kind of cluster, and how its Azure behaves
//!   actors     what VMs, users, cluster-autoscaler, other clusters and Azure's other clients do
//!   faults     how Azure, the API server and the connections to them fail
//!   outage     a fault that lasts
//!   process    the programs, and their connections to both servers
//!   checks     the five promises, at every write; convergence and leaks, once the faults stop
//! ```

mod actors;
mod batch;
mod checks;
mod determinism;
mod faults;
mod kubernetes;
mod layout;
mod outage;
mod process;
mod scenario;
mod world;

use std::{alloc::System, num::NonZeroUsize, process::ExitCode};

use clap::Parser;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Runs the controllers through faults, and checks their promises
#[derive(Parser)]
#[command(bin_name = "cargo xtask simulate")]
struct Options {
    /// How many seeds to run
    #[arg(long, default_value_t = 100)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many to run at once. The default is one for each core
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// Run this seed alone, and log all that happens
    #[arg(long, value_name = "SEED", conflicts_with_all = ["seeds", "from", "jobs"])]
    replay: Option<u64>,
    /// With --replay, go on for this many days without a restart, and report the memory that the controllers hold
    #[arg(long, requires = "replay", value_parser = clap::value_parser!(u16).range(1..))]
    days: Option<u16>,
    /// With --replay, log nothing
    #[arg(long, requires = "replay")]
    quiet: bool,
}

fn main() -> anyhow::Result<ExitCode> {
    let options = Options::parse();
    let has_passed = match options.replay {
        Some(seed) => {
            if options.quiet && options.days.is_none() {
                determinism::limit_real_time(std::time::Duration::from_mins(20));
            }
            let outcome = determinism::run(seed, !options.quiet, move || scenario::run(seed, options.days))?;
            println!("{}", serde_json::to_string(&outcome)?);
            outcome.violation.is_none()
        }
        None => {
            let jobs = options.jobs.map_or_else(std::thread::available_parallelism, Ok)?;
            batch::run(options.from..options.from.saturating_add(options.seeds), jobs.get())?
        }
    };
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
