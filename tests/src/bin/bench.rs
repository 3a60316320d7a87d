//! Many Services across three load balancers, and then a rolling restart of their pods.

use std::time::Duration;

use anyhow::Result;
use azure_ccm_arm_sim::{Mode, ParentPut, Sim, Vm};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, SLICES, text},
    within,
};
use clap::Parser;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

const BALANCERS: [&str; 3] = ["kubernetes", "blue", "green"];
const PODS: usize = 5;
const BETWEEN_PODS: Duration = Duration::from_secs(4);
const LIMIT: Duration = Duration::from_mins(30);

/// Runs the real controller manager and kube-apiserver against a simulated Azure whose operations take one second
#[derive(Parser)]
struct Options {
    /// How many Nodes there are
    #[arg(long, default_value_t = 650, value_parser = clap::value_parser!(u16).range(10..=5000))]
    nodes: u16,
    /// How many public Services are made at once
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u16).range(1..=900))]
    services: u16,
    /// How many of those are Local, and so have a pool of their own
    #[arg(long, default_value_t = 60)]
    local: u16,
    /// Time `plan` on the settled cluster, and move no pods
    #[arg(long)]
    plan: bool,
    /// Let a write of a load balancer set the members of its pools. Azure does not say whether it does
    #[arg(long)]
    inline_members: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    tokio::select! {
        outcome = Box::pin(measure(options)) => outcome,
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

async fn measure(options: Options) -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.config["multipleStandardLoadBalancerConfigurations"] =
        BALANCERS.iter().map(|name| json!({"name": name, "primaryVMSet": name})).collect();
    let Cluster { api, sim, .. } = &cluster;
    sim.configure(|knobs| {
        knobs.operation_time = Duration::from_secs(1);
        knobs.parent_put = if options.inline_members { ParentPut::Applies } else { ParentPut::Ignores };
    });
    let share = |at: usize| (usize::from(options.nodes) + at) / BALANCERS.len();
    let vms: Vec<_> = BALANCERS
        .iter()
        .enumerate()
        .flat_map(|(at, name)| sim.grow(&sim.add_scale_set(name, Mode::Uniform), share(at)))
        .collect();
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    let names: Vec<_> = (0..options.services).map(|at| format!("web-{at}")).collect();
    let locals = &names[..names.len().min(options.local.into())];
    // After `moved` of a Service's pods have been replaced.
    let hosts =
        |at: usize, moved: usize| (moved..moved + PODS).map(|pod| &vms[(at * 7 + pod) % vms.len()]).collect::<Vec<_>>();
    api.create_all(SLICES, locals.iter().enumerate().map(|(at, name)| objects::slice(name, hosts(at, 0)))).await?;
    let manager = cluster.controller_manager(&["--kube-api-qps=500", "--kube-api-burst=500"])?;
    println!(
        "{} Services, {} of them Local, on {} Nodes and {} load balancers",
        names.len(),
        locals.len(),
        vms.len(),
        BALANCERS.len()
    );

    let began = Instant::now();
    let service = |(at, name): (usize, &String)| {
        let mut service = objects::service(name, &[]);
        service["spec"]["externalTrafficPolicy"] = json!(if at < locals.len() { "Local" } else { "Cluster" });
        service
    };
    api.create_all(SERVICES, names.iter().enumerate().map(service)).await?;
    let are_served = async || Ok(api.list(SERVICES).await?.iter().all(|service| objects::address(service).is_some()));
    within(LIMIT, Duration::from_secs(1), "all are served", are_served).await?;
    report("served", began, sim);
    if options.plan {
        // Long enough for the subscription's buckets to fill again.
        sleep(Duration::from_secs(20)).await;
        sim.take_calls();
        let began = Instant::now();
        let (status, said) = cluster.run("plan", &[]).await?;
        anyhow::ensure!(status == 0, "the cluster is not settled:\n{said}");
        report("plan", began, sim);
        return Ok(());
    }

    let began = Instant::now();
    for moved in 1..=PODS {
        for (at, name) in locals.iter().enumerate() {
            api.patch(&format!("{SLICES}/{name}"), objects::slice(name, hosts(at, moved))).await?;
        }
        sleep(BETWEEN_PODS).await;
    }
    let have_followed = async || {
        let balancers = sim.all("loadBalancers");
        Ok(locals.iter().enumerate().all(|(at, name)| holds(&balancers, &format!("shop-{name}"), &hosts(at, PODS))))
    };
    within(LIMIT, Duration::from_secs(1), "the pools follow", have_followed).await?;
    report(&format!("{} pods replaced", locals.len() * PODS), began, sim);
    manager.peak_mib().inspect(|peak| println!("peak memory: {peak} MiB"));
    Ok(())
}

fn holds(balancers: &[Value], pool: &str, vms: &[&Vm]) -> bool {
    let pools = balancers
        .iter()
        .flat_map(|balancer| balancer["properties"]["backendAddressPools"].as_array().into_iter().flatten());
    let members = pools
        .filter(|found| found["name"] == pool)
        .flat_map(|pool| pool["properties"]["loadBalancerBackendAddresses"].as_array().into_iter().flatten());
    let names: Vec<_> = members.map(|member| text(&member["name"])).collect();
    names.len() == vms.len() && vms.iter().all(|vm| names.contains(&vm.node_name.as_str()))
}

fn report(what: &str, began: Instant, sim: &Sim) {
    let calls = sim.take_calls();
    let (writes, refused) =
        (calls.iter().filter(|call| call.is_write()).count(), calls.iter().filter(|call| call.status == 429).count());
    println!(
        "{what}: {:.1} s, {} requests, {writes} writes, {refused} answered 429",
        began.elapsed().as_secs_f64(),
        calls.len()
    );
}
