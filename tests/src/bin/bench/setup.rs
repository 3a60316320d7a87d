//! The cluster that is measured: Uniform scale sets behind three load balancers with IP-based pools.

use anyhow::Result;
use azure_ccm_arm_sim::{Mode, ParentPut, Vm};
use azure_ccm_tests::{Cluster, Program};
use serde_json::json;

use crate::Options;

pub(crate) const LOAD_BALANCERS: [&str; 3] = ["kubernetes", "blue", "green"];
const MAX_SET_SIZE: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) nodes: usize,
    pub(crate) services: usize,
    /// How many of `services` have `externalTrafficPolicy: Local`.
    pub(crate) local_services: usize,
}

/// The sizes of the scale sets that hold `nodes` VMs: at least one set for each load balancer, and as even as can be.
pub(crate) fn set_sizes(nodes: usize) -> Vec<usize> {
    let sets = nodes.div_ceil(MAX_SET_SIZE).max(LOAD_BALANCERS.len());
    (0..sets).map(|index| (nodes + index) / sets).collect()
}

/// Starts a cluster with `nodes` VMs, which have no Nodes yet.
pub(crate) async fn start_cluster(nodes: usize, options: &Options) -> Result<(Cluster, Vec<Vm>)> {
    let mut cluster = Cluster::start().await?;
    if let Some(binary) = &options.binary {
        cluster.use_controller_manager(binary)?;
    }
    let entry = |(index, name)| json!({"name": name, "primaryVMSet": format!("set{index}")});
    cluster.config["loadBalancerSku"] = json!("standard");
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.config["multipleStandardLoadBalancerConfigurations"] =
        LOAD_BALANCERS.iter().enumerate().map(entry).collect();
    cluster.sim.configure(|knobs| {
        options.speed.apply(knobs);
        knobs.parent_put = if options.inline_members { ParentPut::Applies } else { ParentPut::Ignores };
    });

    let mut vms = Vec::new();
    for (index, size) in set_sizes(nodes).into_iter().enumerate() {
        let set = cluster.sim.add_scale_set(&format!("set{index}"), Mode::Uniform);
        vms.extend(cluster.sim.grow(&set, size));
    }
    Ok((cluster, vms))
}

/// At the default of `--kube-api-qps`, the patches of Nodes and Services would take longer than Azure does.
pub(crate) fn start_manager(cluster: &Cluster, controllers: &str) -> Result<Program> {
    cluster.controller_manager(&["--kube-api-qps=500", "--kube-api-burst=500", &format!("--controllers={controllers}")])
}
