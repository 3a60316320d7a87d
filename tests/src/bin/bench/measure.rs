//! Timing one piece of work.

use std::{collections::HashSet, fmt::Debug, time::Duration};

use anyhow::{Context, Result};
use azure_ccm_tests::{Cluster, Program};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use crate::{floor::Floor, report::Row};

/// Long enough for a controller manager that serves one Service at a time.
pub(crate) const MAX_WAIT: Duration = Duration::from_hours(6);

/// The clocks at the start of one piece of work.
pub(crate) struct Stopwatch<'a> {
    cluster: &'a Cluster,
    started: Instant,
    manager_cpu: Duration,
    control_plane_cpu: Duration,
}

impl<'a> Stopwatch<'a> {
    /// `manager` is `None` if the controller manager's start is part of the work.
    pub(crate) fn start(cluster: &'a Cluster, manager: Option<&Program>) -> Self {
        cluster.sim.take_calls();
        Self {
            cluster,
            started: Instant::now(),
            manager_cpu: manager.and_then(Program::cpu).unwrap_or_default(),
            control_plane_cpu: cluster.control_plane_cpu().unwrap_or_default(),
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub(crate) fn stop(self, work: String, floor: Option<Floor>, manager: Option<&Program>) -> Row {
        let time = self.elapsed();
        let calls = self.cluster.sim.take_calls();
        Row {
            work,
            time,
            floor,
            requests: calls.len(),
            writes: calls.iter().filter(|call| call.is_write()).count(),
            throttled: calls.iter().filter(|call| call.status == 429).count(),
            cpu: manager.and_then(Program::cpu).map(|cpu| cpu - self.manager_cpu),
            control_plane_cpu: self.cluster.control_plane_cpu().map(|cpu| cpu - self.control_plane_cpu),
            peak_mib: manager.and_then(Program::peak_mib),
        }
    }
}

/// Watches until `count` objects are done. Listing them again and again would load the API server more than the work does.
pub(crate) async fn until_all<K>(cluster: &Cluster, count: usize, is_done: impl Fn(&K) -> bool) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut objects = watcher(cluster.api.typed::<K>(), Default::default()).applied_objects().boxed();
    let mut done = HashSet::new();
    while done.len() < count {
        // The watcher lists again after an error.
        let next = timeout(MAX_WAIT, objects.try_next()).await.context("nothing happens any more")?;
        if let Ok(Some(object)) = next
            && is_done(&object)
        {
            done.insert(object.name_any());
        }
    }
    Ok(())
}
