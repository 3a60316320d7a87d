//! The row about Nodes: a controller manager starts cold, and initialises all of them through ARM.

use std::time::Duration;

use anyhow::{Context, Result};
use azure_ccm_tests::objects::{self, NODES};
use k8s_openapi::api::core::v1::{Event, Node};
use tokio::time::timeout;

use crate::{
    Options, floor,
    measure::{Stopwatch, until_all},
    report::{Report, Row},
    setup,
};

const MAX_EVENT_WAIT: Duration = Duration::from_mins(5);

pub(crate) async fn measure(count: usize, options: &Options, report: &mut Report) -> Result<()> {
    let (cluster, vms) = setup::start_cluster(count, options).await?;
    cluster.api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;

    let stopwatch = Stopwatch::start(&cluster, None);
    let mut manager = setup::start_manager(&cluster, "cloud-node,cloud-node-lifecycle,service")?;
    manager.outlives(until_all(&cluster, count, has_no_taint)).await?;
    let time = stopwatch.elapsed();
    // The events follow the patches. A small cluster has a larger share of them still to write, and their CPU counts too.
    let events = until_all(&cluster, count, |event: &Event| event.reason.as_deref() == Some("Synced"));
    timeout(MAX_EVENT_WAIT, manager.outlives(events)).await.context("not every Node has got its event")??;
    let floor = floor::nodes(&setup::set_sizes(count), options.speed);
    let row = stopwatch.stop(format!("{count} Nodes are initialised"), Some(floor), Some(&manager));
    report.add(Row { time, ..row });
    Ok(())
}

fn has_no_taint(node: &Node) -> bool {
    let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_ref());
    taints.is_none_or(Vec::is_empty)
}
