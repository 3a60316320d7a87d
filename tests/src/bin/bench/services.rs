//! The rows about Services, on Nodes that are already initialised.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use azure_ccm_arm_sim::{Vm, network_id};
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, NODES, SERVICES, SLICES, items, text},
    within,
};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    Options, floor,
    measure::{MAX_WAIT, Stopwatch, until_all},
    report::{Report, Row},
    setup::{self, LOAD_BALANCERS, Size},
};

const PODS_PER_SERVICE: usize = 5;
const TIME_BETWEEN_POD_MOVES: Duration = Duration::from_secs(4);
/// The time in which a subscription's empty bucket of writes fills again.
const BUCKET_REFILL_TIME: Duration = Duration::from_secs(20);
/// Long enough for that bucket to gain the few writes of one Service.
const PAUSE_AFTER_BULK: Duration = Duration::from_secs(5);
/// Long enough for a controller manager to poll an operation that has ended.
const LAST_POLL_TIME: Duration = Duration::from_secs(4);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const ONE_MORE: &str = "one-more";

struct Run<'a> {
    cluster: &'a Cluster,
    manager: Program,
    vms: Vec<Vm>,
    size: Size,
    options: &'a Options,
    report: &'a mut Report,
}

pub(crate) async fn measure(size: Size, options: &Options, report: &mut Report) -> Result<()> {
    let (cluster, vms) = setup::start_cluster(size.nodes, options).await?;
    cluster.api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    let slices = (0..size.local_services).map(|service| slice(&vms, service, 0));
    cluster.api.create_all(SLICES, slices).await?;
    let manager = setup::start_manager(&cluster, "cloud-node-lifecycle,service")?;

    let mut run = Run { cluster: &cluster, manager, vms, size, options, report };
    run.wait_for_start_up().await;
    run.create_all_services().await?;
    sleep(PAUSE_AFTER_BULK).await;
    run.create_one_service().await?;
    run.delete_one_service().await?;
    run.join_one_node().await?;
    if size.local_services > 0 {
        sleep(BUCKET_REFILL_TIME).await;
        run.replace_pods().await?;
    }
    if options.plan {
        sleep(BUCKET_REFILL_TIME).await;
        run.plan().await?;
    }
    Ok(())
}

impl Run<'_> {
    /// Waits until the controller manager has listed the Nodes and is idle, so that the first row has none of that work.
    async fn wait_for_start_up(&self) {
        const WINDOW: Duration = Duration::from_secs(3);
        const MAX_IDLE_CPU: Duration = Duration::from_millis(50);
        for _ in 0..20 {
            let before = self.manager.cpu().unwrap_or_default();
            sleep(WINDOW).await;
            if self.manager.cpu().unwrap_or_default().saturating_sub(before) <= MAX_IDLE_CPU {
                return;
            }
        }
    }

    async fn create_all_services(&mut self) -> Result<()> {
        let Size { nodes, services, local_services } = self.size;
        let service = |index| {
            let mut service = objects::service(&service_name(index), &[]);
            service["spec"]["externalTrafficPolicy"] = json!(if index < local_services { "Local" } else { "Cluster" });
            service
        };
        let stopwatch = Stopwatch::start(self.cluster, Some(&self.manager));
        let create = self.cluster.api.create_all(SERVICES, (0..services).map(service));
        let served = until_all(self.cluster, services, has_ingress);
        self.manager.outlives(async { tokio::try_join!(create, served) }).await?;

        let work = match local_services {
            0 => format!("{services} Services on {nodes} Nodes"),
            _ => format!("{services} Services, {local_services} Local, on {nodes} Nodes"),
        };
        let floor = floor::services(self.size, self.options.inline_members, self.options.speed);
        self.report.add(stopwatch.stop(work, Some(floor), Some(&self.manager)));
        Ok(())
    }

    async fn create_one_service(&mut self) -> Result<()> {
        let api = &self.cluster.api;
        let stopwatch = Stopwatch::start(self.cluster, Some(&self.manager));
        api.create(SERVICES, &objects::service(ONE_MORE, &[])).await?;
        let is_served = async || Ok(api.address(ONE_MORE).await?.is_some());
        self.manager.outlives(within(MAX_WAIT, POLL_INTERVAL, "the Service is served", is_served)).await?;

        let work = format!("One Service is created beside {}", self.size.services);
        self.report.add(stopwatch.stop(work, Some(floor::one_service(self.options.speed)), Some(&self.manager)));
        Ok(())
    }

    async fn delete_one_service(&mut self) -> Result<()> {
        let api = &self.cluster.api;
        let stopwatch = Stopwatch::start(self.cluster, Some(&self.manager));
        api.delete(&format!("{SERVICES}/{ONE_MORE}")).await?;
        let by_name = format!("{SERVICES}?fieldSelector=metadata.name={ONE_MORE}");
        let is_gone = async || Ok(api.list(&by_name).await?.is_empty());
        self.manager.outlives(within(MAX_WAIT, POLL_INTERVAL, "the Service is gone", is_gone)).await?;

        let work = format!("One Service is deleted beside {}", self.size.services);
        self.report.add(stopwatch.stop(work, Some(floor::one_service(self.options.speed)), Some(&self.manager)));
        Ok(())
    }

    async fn join_one_node(&mut self) -> Result<()> {
        let Cluster { api, sim, .. } = self.cluster;
        let (scale_set, _) = self.vms[0].id.split_once("/virtualMachines/").context("the VM has no scale set")?;
        let vm = sim.grow(scale_set, 1).remove(0);
        let stopwatch = Stopwatch::start(self.cluster, Some(&self.manager));
        api.create(NODES, &objects::settled_node(&vm)).await?;
        let load_balancer = LOAD_BALANCERS[0];
        let pool = network_id("loadBalancers", &format!("{load_balancer}/backendAddressPools/{load_balancer}"));
        let has_joined = async || Ok(!sim.is_busy(&pool) && sim.pool_members(&pool).contains(&vm.addresses[0]));
        self.manager.outlives(within(MAX_WAIT, POLL_INTERVAL, "the Node is a member", has_joined)).await?;
        let time = stopwatch.elapsed();
        sleep(LAST_POLL_TIME).await;

        let work = format!("One Node joins under {} Services", self.size.services);
        let row = stopwatch.stop(work, Some(floor::one_node(self.options.speed)), Some(&self.manager));
        self.report.add(Row { time, ..row });
        Ok(())
    }

    /// Moves each pod of each Local Service to another Node, one pod of a Service at a time.
    async fn replace_pods(&mut self) -> Result<()> {
        let local_services = self.size.local_services;
        let stopwatch = Stopwatch::start(self.cluster, Some(&self.manager));
        for moved_pods in 1..=PODS_PER_SERVICE {
            for service in 0..local_services {
                let path = format!("{SLICES}/{}", service_name(service));
                self.cluster.api.patch(&path, slice(&self.vms, service, moved_pods)).await?;
            }
            sleep(TIME_BETWEEN_POD_MOVES).await;
        }
        let pools_have_followed = async || {
            let load_balancers = self.cluster.sim.all("loadBalancers");
            Ok((0..local_services).all(|service| {
                let hosts = pod_hosts(&self.vms, service, PODS_PER_SERVICE);
                let expected: BTreeSet<_> = hosts.map(|vm| vm.addresses[0].to_string()).collect();
                pool_addresses(&load_balancers, &format!("shop-{}", service_name(service))) == expected
            }))
        };
        self.manager
            .outlives(within(MAX_WAIT, Duration::from_secs(1), "the pools follow", pools_have_followed))
            .await?;

        let work = format!("{} pods are replaced", local_services * PODS_PER_SERVICE);
        self.report.add(stopwatch.stop(work, None, Some(&self.manager)));
        Ok(())
    }

    async fn plan(&mut self) -> Result<()> {
        let stopwatch = Stopwatch::start(self.cluster, None);
        let (status, output) = self.cluster.run("plan", &[]).await?;
        ensure!(status == 0, "the cluster is not settled:\n{output}");
        let work = format!("`plan` on {} Services and {} Nodes", self.size.services, self.size.nodes);
        self.report.add(stopwatch.stop(work, None, None));
        Ok(())
    }
}

fn service_name(index: usize) -> String {
    format!("web-{index}")
}

fn has_ingress(service: &Service) -> bool {
    let load_balancer = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
    load_balancer.is_some_and(|status| status.ingress.is_some())
}

/// The VMs that run a Local Service's pods, after `moved_pods` of those have moved on. Each Service starts at another VM.
fn pod_hosts(vms: &[Vm], service: usize, moved_pods: usize) -> impl Iterator<Item = &Vm> {
    vms.iter().cycle().skip(service * 7 + moved_pods).take(PODS_PER_SERVICE)
}

fn slice(vms: &[Vm], service: usize, moved_pods: usize) -> Value {
    objects::slice(&service_name(service), pod_hosts(vms, service, moved_pods))
}

fn pool_addresses(load_balancers: &[Value], pool_name: &str) -> BTreeSet<String> {
    let pools =
        load_balancers.iter().flat_map(|load_balancer| items(&load_balancer["properties"]["backendAddressPools"]));
    let members = pools
        .filter(|pool| pool["name"] == pool_name)
        .flat_map(|pool| items(&pool["properties"]["loadBalancerBackendAddresses"]));
    members.map(|member| text(&member["properties"]["ipAddress"]).to_owned()).collect()
}
