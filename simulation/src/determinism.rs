//! Takes away every source of chance but the seed. Linking `mad_turmoil` replaces the system's randomness, and stops its
//! clock for the whole program.

use std::{fmt, sync::OnceLock, time::Duration};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::jiff::Timestamp;
use rand::{SeedableRng, rngs::StdRng};
use tokio::{task::LocalSet, time::Instant};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt::format::Writer, prelude::*};

use crate::checks::RefusalListener;

const EPOCH: Timestamp = Timestamp::constant(1_800_000_000, 0);

static BEGAN: OnceLock<Instant> = OnceLock::new();

/// The simulated time so far, in seconds.
pub(crate) fn elapsed() -> f64 {
    BEGAN.get().map_or(0.0, |began| began.elapsed().as_secs_f64())
}

/// Ends the process after this much real time. A loop that never waits stops a paused clock, and nothing else would end it.
pub(crate) fn limit_real_time(time: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(time);
        eprintln!("the seed has not ended in {time:?} of real time");
        std::process::exit(2);
    });
}

/// Runs a scenario on a paused clock. A process can call this only once.
pub(crate) fn run<F>(seed: u64, is_logged: bool, scenario: impl FnOnce() -> F + Send + 'static) -> Result<F::Output>
where
    F: Future<Output: Send + 'static>,
{
    let overrides_config = |name: &std::ffi::OsStr| name.to_string_lossy().starts_with("AZURE_");
    let variable = std::env::vars_os().map(|(name, _)| name).find(|name| overrides_config(name));
    ensure!(variable.is_none(), "unset {}: it may override the cloud config", variable.unwrap_or_default().display());
    log(if is_logged { LevelFilter::TRACE } else { LevelFilter::OFF });
    // A task that panics ends only itself, and that must not pass unseen.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("at {:.3} s: {panic}", elapsed());
        std::process::exit(2);
    }));
    // The order of hash maps and of `select!` comes from the system's randomness, which each new thread draws on once.
    mad_turmoil::rand::set_rng(StdRng::seed_from_u64(seed));
    let thread = std::thread::Builder::new().stack_size(64 << 20).spawn(move || {
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        Ok(LocalSet::new().block_on(&runtime, async {
            BEGAN.get_or_init(Instant::now);
            azure_ccm_component::clock::pin(EPOCH);
            scenario().await
        }))
    })?;
    thread.join().map_err(|_| anyhow!("the simulation panicked"))?
}

fn log(level: LevelFilter) {
    let time: fn(&mut Writer<'_>) -> fmt::Result = |writer| write!(writer, "{:9.3}", elapsed());
    let targets = Targets::new().with_targets(["azure_ccm", "audit", "simulate"].map(|target| (target, level)));
    let lines = tracing_subscriber::fmt::layer().with_timer(time).with_target(false);
    let refusals = RefusalListener.with_filter(LevelFilter::ERROR);
    tracing_subscriber::registry().with(lines.with_filter(targets)).with(refusals).init();
}
