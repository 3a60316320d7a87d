//! A cluster on loopback for the tests, the demo and the benchmark: a real etcd and kube-apiserver, a simulated Azure, and the
//! real programs between them. Nothing here reaches any other host.

mod api;
mod cluster;
mod control_plane;
pub mod objects;
mod program;

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

pub use crate::{api::Api, cluster::Cluster, program::Program};

/// Far more than anything takes. It ends a test that would hang, and is no measure of speed.
const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `holds`, and gives how long that took.
pub async fn until(what: &str, holds: impl AsyncFnMut() -> Result<bool>) -> Result<Duration> {
    within(PATIENCE, Duration::from_millis(100), what, holds).await
}

/// The same, with a limit and an interval of one's own.
pub async fn within(
    limit: Duration,
    interval: Duration,
    what: &str,
    mut holds: impl AsyncFnMut() -> Result<bool>,
) -> Result<Duration> {
    let began = Instant::now();
    loop {
        match holds().await {
            Ok(true) => return Ok(began.elapsed()),
            last if began.elapsed() > limit => bail!("{what}: not within {limit:?}; last {last:?}"),
            _ => sleep(interval).await,
        }
    }
}
