//! A cluster on loopback for the tests, the demo and the benchmark: a real etcd and kube-apiserver, a simulated Azure, and the
//! real programs between them. Nothing here reaches any other host.

mod api;
mod cluster;
mod container;
mod control_plane;
pub mod manual;
pub mod node_managers;
pub mod objects;
pub mod probes;
mod program;

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

pub use crate::{api::Api, cluster::Cluster, container::Container, program::Program};

/// Far longer than anything takes. This ends a test that would hang, and is no measure of speed.
const MAX_WAIT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Polls `condition` until it is true, and returns how long that took. An error counts as false. `what` names the
/// condition in the error for a timeout.
pub async fn until(what: &str, condition: impl AsyncFnMut() -> Result<bool>) -> Result<Duration> {
    within(MAX_WAIT, POLL_INTERVAL, what, condition).await
}

/// Like [`until`], with the caller's own time limit and polling interval.
pub async fn within(
    limit: Duration,
    interval: Duration,
    what: &str,
    mut condition: impl AsyncFnMut() -> Result<bool>,
) -> Result<Duration> {
    let started = Instant::now();
    loop {
        let outcome = condition().await;
        if matches!(outcome, Ok(true)) {
            return Ok(started.elapsed());
        }
        if started.elapsed() > limit {
            bail!("{what}: not within {limit:?}; last {outcome:?}");
        }
        sleep(interval).await;
    }
}
