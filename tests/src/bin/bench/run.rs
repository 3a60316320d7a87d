//! One cluster: its Nodes are initialised, its Services are served, and the pods of those that are Local are replaced.

use std::{collections::HashSet, fmt::Debug, time::Duration};

use anyhow::{Context, Result, ensure};
use azure_ccm_arm_sim::{Mode, ParentPut, Vm};
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, NODES, SERVICES, SLICES, text},
    within,
};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Node, Service};
use kube::{
    Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Options,
    floor::{self, Floor},
    report::Row,
};

pub(crate) const BALANCERS: [&str; 3] = ["kubernetes", "blue", "green"];
const LARGEST_SET: usize = 1000;
const PODS: usize = 5;
const BETWEEN_PODS: Duration = Duration::from_secs(4);
const LIMIT: Duration = Duration::from_hours(6);

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) nodes: usize,
    pub(crate) services: usize,
    pub(crate) local: usize,
}

/// The clocks at the start of one piece of work.
struct Start {
    time: Instant,
    cpu: Duration,
    control_plane_cpu: Duration,
}

impl Start {
    fn now(cluster: &Cluster, manager: Option<&Program>) -> Self {
        cluster.sim.take_calls();
        let cpu = manager.and_then(Program::cpu).unwrap_or_default();
        Self { time: Instant::now(), cpu, control_plane_cpu: cluster.control_plane_cpu().unwrap_or_default() }
    }

    fn row(self, work: String, floor: Option<Floor>, cluster: &Cluster, manager: Option<&Program>) -> Row {
        let (time, calls) = (self.time.elapsed(), cluster.sim.take_calls());
        Row {
            work,
            time,
            floor,
            requests: calls.len(),
            writes: calls.iter().filter(|call| call.is_write()).count(),
            throttled: calls.iter().filter(|call| call.status == 429).count(),
            cpu: manager.and_then(Program::cpu).map(|cpu| cpu - self.cpu),
            control_plane_cpu: cluster.control_plane_cpu().map(|cpu| cpu - self.control_plane_cpu),
            peak_mib: manager.and_then(Program::peak_mib),
        }
    }
}

pub(crate) async fn run(
    Size { nodes, services, local }: Size,
    options: &Options,
    mut report: impl FnMut(Row),
) -> Result<()> {
    let cluster = &start(options).await?;
    let Cluster { api, sim, .. } = cluster;
    let count = nodes.div_ceil(LARGEST_SET).max(BALANCERS.len());
    let sets: Vec<_> = (0..count).map(|at| (nodes + at) / count).collect();
    let grow = |(at, size): (usize, &usize)| sim.grow(&sim.add_scale_set(&format!("set{at}"), Mode::Uniform), *size);
    let vms: Vec<_> = sets.iter().enumerate().flat_map(grow).collect();
    api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;

    let start = Start::now(cluster, None);
    let flags = ["--kube-api-qps=500", "--kube-api-burst=500", "--controllers=cloud-node,cloud-node-lifecycle,service"];
    let mut manager = cluster.controller_manager(&flags)?;
    let is_initialised = |node: &Node| node.spec.iter().all(|spec| spec.taints.as_ref().is_none_or(Vec::is_empty));
    manager.outlives(until_all(cluster, nodes, is_initialised)).await?;
    report(start.row(format!("{nodes} Nodes are initialised"), Some(floor::nodes(&sets)), cluster, Some(&manager)));

    let names: Vec<_> = (0..services).map(|at| format!("web-{at}")).collect();
    let slices = |moved| names[..local].iter().enumerate().map(move |(at, name)| (name, at * 7 + moved));
    let hosts = |first: usize| (first..first + PODS).map(|pod| &vms[pod % nodes]).collect::<Vec<_>>();
    api.create_all(SLICES, slices(0).map(|(name, first)| objects::slice(name, hosts(first)))).await?;
    let service = |(at, name): (usize, &String)| {
        let mut service = objects::service(name, &[]);
        service["spec"]["externalTrafficPolicy"] = json!(if at < local { "Local" } else { "Cluster" });
        service
    };
    let is_served = |service: &Service| {
        service.status.iter().flat_map(|status| &status.load_balancer).any(|status| status.ingress.is_some())
    };
    let start = Start::now(cluster, Some(&manager));
    let create = api.create_all(SERVICES, names.iter().enumerate().map(service));
    manager.outlives(async { tokio::try_join!(create, until_all(cluster, services, is_served)) }).await?;
    let work = format!(
        "{services} Services{} on {nodes} Nodes",
        if local > 0 { format!(", {local} Local,") } else { String::new() }
    );
    report(start.row(work, Some(floor::services(services, local, options.inline_members)), cluster, Some(&manager)));

    if local > 0 {
        let start = Start::now(cluster, Some(&manager));
        for moved in 1..=PODS {
            for (name, first) in slices(moved) {
                api.patch(&format!("{SLICES}/{name}"), objects::slice(name, hosts(first))).await?;
            }
            sleep(BETWEEN_PODS).await;
        }
        let have_followed = async || {
            let balancers = sim.all("loadBalancers");
            Ok(slices(PODS).all(|(name, first)| holds(&balancers, &format!("shop-{name}"), &hosts(first))))
        };
        manager.outlives(within(LIMIT, Duration::from_secs(1), "the pools follow", have_followed)).await?;
        report(start.row(format!("{} pods are replaced", local * PODS), None, cluster, Some(&manager)));
    }
    if options.plan {
        // Long enough for the subscription's buckets to fill again.
        sleep(Duration::from_secs(20)).await;
        let start = Start::now(cluster, None);
        let (status, said) = cluster.run("plan", &[]).await?;
        ensure!(status == 0, "the cluster is not settled:\n{said}");
        report(start.row(format!("`plan` on {services} Services and {nodes} Nodes"), None, cluster, None));
    }
    Ok(())
}

async fn start(options: &Options) -> Result<Cluster> {
    let mut cluster = Cluster::start().await?;
    if let Some(binary) = &options.binary {
        cluster.use_controller_manager(binary)?;
    }
    let entry = |(at, name)| json!({"name": name, "primaryVMSet": format!("set{at}")});
    cluster.config["loadBalancerSku"] = json!("standard");
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.config["multipleStandardLoadBalancerConfigurations"] = BALANCERS.iter().enumerate().map(entry).collect();
    cluster.sim.configure(|knobs| {
        (knobs.latency, knobs.operation_time, knobs.page_size) = (floor::LATENCY, floor::OPERATION, floor::PAGE);
        knobs.parent_put = if options.inline_members { ParentPut::Applies } else { ParentPut::Ignores };
    });
    Ok(cluster)
}

/// Watches until `count` objects are done. Listing them again and again would load the API server more than the work does.
async fn until_all<K>(cluster: &Cluster, count: usize, is_done: impl Fn(&K) -> bool) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut objects = watcher(cluster.api.typed::<K>(), Default::default()).applied_objects().boxed();
    let mut done = HashSet::new();
    while done.len() < count {
        let next = timeout(LIMIT, objects.try_next()).await.context("nothing happens any more")?;
        done.extend(next.ok().flatten().filter(&is_done).map(|object| object.name_any()));
    }
    Ok(())
}

fn holds(balancers: &[Value], pool: &str, vms: &[&Vm]) -> bool {
    let pools = balancers
        .iter()
        .flat_map(|balancer| balancer["properties"]["backendAddressPools"].as_array().into_iter().flatten());
    let members = pools
        .filter(|found| found["name"] == pool)
        .flat_map(|pool| pool["properties"]["loadBalancerBackendAddresses"].as_array().into_iter().flatten());
    let addresses: Vec<_> = members.map(|member| text(&member["properties"]["ipAddress"])).collect();
    addresses.len() == vms.len() && vms.iter().all(|vm| addresses.contains(&vm.addresses[0].to_string().as_str()))
}
