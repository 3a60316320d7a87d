//! The row about Nodes: a controller manager starts cold, and initialises all of them through ARM.

use anyhow::Result;
use azure_ccm_tests::objects::{self, NODES};
use k8s_openapi::api::core::v1::Node;

use crate::{
    Options, floor,
    measure::{Stopwatch, until_all},
    report::Report,
    setup,
};

pub(crate) async fn measure(count: usize, options: &Options, report: &mut Report) -> Result<()> {
    let (cluster, vms) = setup::start_cluster(count, options).await?;
    cluster.api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;

    let stopwatch = Stopwatch::start(&cluster, None);
    let mut manager = setup::start_manager(&cluster, "cloud-node,cloud-node-lifecycle,service")?;
    manager.outlives(until_all(&cluster, count, has_no_taint)).await?;
    let floor = floor::nodes(&setup::set_sizes(count), options.speed);
    report.add(stopwatch.stop(format!("{count} Nodes are initialised"), Some(floor), Some(&manager)));
    Ok(())
}

fn has_no_taint(node: &Node) -> bool {
    let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_ref());
    taints.is_none_or(Vec::is_empty)
}
