//! A mixed cluster, live: Nodes join, Services are served, Azure throttles, a VM is deleted, and only its Node goes.

use std::time::Duration;

use anyhow::{Result, ensure};
use azure_ccm_arm_sim::{Mode, Vm, network_id};
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, NODES, SERVICES, text},
    until,
};
use clap::Parser;
use tokio::time::{Instant, sleep};

const FLAGS: &[&str] = &["--allocate-node-cidrs", "--configure-cloud-routes=true", "--cluster-cidr=10.244.0.0/16"];
const THROTTLING: Duration = Duration::from_secs(15);

/// Shows the controller manager at work on a simulated Azure
#[derive(Parser)]
struct Options {
    /// Leave it running until Ctrl-C, and print a kubeconfig
    #[arg(long)]
    keep: bool,
}

struct Demo {
    cluster: Cluster,
    began: Instant,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    tokio::select! {
        outcome = Box::pin(show(options)) => outcome?,
        _ = tokio::signal::ctrl_c() => {}
    }
    println!("\nAll is stopped and cleaned up.");
    Ok(())
}

async fn show(options: Options) -> Result<()> {
    println!("Starting etcd, kube-apiserver and a simulated Azure, all on loopback.");
    let demo = Demo { cluster: Cluster::start().await?, began: Instant::now() };
    let manager = demo.cluster.controller_manager(FLAGS)?;
    let story = async {
        let vms = demo.nodes().await?;
        demo.services().await?;
        demo.plan().await?;
        demo.throttling(&vms).await
    };
    story.await.inspect_err(|_| eprintln!("The controller manager's log:\n{}", manager.log()))?;
    demo.counts();
    if options.keep {
        demo.keep(&manager).await?;
    }
    Ok(())
}

impl Demo {
    fn say(&self, words: impl std::fmt::Display) {
        println!("{:5.1} s  {words}", self.began.elapsed().as_secs_f64());
    }

    async fn nodes(&self) -> Result<Vec<Vm>> {
        let Cluster { api, sim, .. } = &self.cluster;
        println!("\nNodes join from a Uniform set, a Flexible set, an availability set and a standalone VM.");
        let parents = [
            sim.add_scale_set("uniform", Mode::Uniform),
            sim.add_scale_set("flex", Mode::Flexible),
            sim.add_availability_set("avset"),
        ];
        let vms: Vec<_> =
            parents.iter().flat_map(|parent| sim.grow(parent, 2)).chain([sim.add_vm("solo", "solo")]).collect();
        api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;
        for vm in &vms {
            until("a Node is initialised", async || Ok(objects::is_initialised(&api.node(&vm.node_name).await?)))
                .await?;
            let node = api.node(&vm.node_name).await?;
            let zone = text(&node["metadata"]["labels"]["topology.kubernetes.io/zone"]);
            self.say(format_args!(
                "{:15} is initialised: {}, zone {zone}",
                vm.node_name,
                text(&node["status"]["addresses"][0]["address"])
            ));
        }
        until("the Nodes are routed", async || Ok(api.list(NODES).await?.iter().all(objects::is_routed))).await?;
        for route in
            sim.get(&network_id("routeTables", "routes"))["properties"]["routes"].as_array().into_iter().flatten()
        {
            let route = &route["properties"];
            self.say(format_args!(
                "{:15} is routed to {}",
                text(&route["addressPrefix"]),
                text(&route["nextHopIpAddress"])
            ));
        }
        Ok(vms)
    }

    async fn services(&self) -> Result<()> {
        let api = &self.cluster.api;
        println!("\nThree Services are made: one public, one internal, and one with a mistake.");
        let services = [
            ("web", &[][..]),
            ("database", &[("azure-load-balancer-internal", "true")]),
            ("mistaken", &[("azure-load-balancer-tcp-idle-timeout", "soon")]),
        ];
        api.create_all(SERVICES, services.map(|(name, annotations)| objects::service(name, annotations))).await?;
        let warning = async || {
            anyhow::Ok(
                api.events("mistaken").await?.into_iter().find(|event| event.starts_with("SyncLoadBalancerFailed")),
            )
        };
        until("the mistake is reported", async || Ok(warning().await?.is_some())).await?;
        self.say(format_args!("{:15} {}", "mistaken", warning().await?.unwrap_or_default()));
        for name in ["database", "web"] {
            until("a Service is served", async || Ok(api.address(name).await?.is_some())).await?;
            self.say(format_args!("{name:15} is served at {}", api.address(name).await?.unwrap_or_default()));
        }
        let pool = format!("{}/backendAddressPools/kubernetes", network_id("loadBalancers", "kubernetes"));
        let count = api.node_names().await?.len();
        until("the pool is full", async || Ok(self.cluster.sim.pool_members(&pool).len() == count)).await?;
        self.say(format_args!("all {count} Nodes are in the backend pool"));
        Ok(())
    }

    async fn plan(&self) -> Result<()> {
        let sim = &self.cluster.sim;
        until("all is settled", async || Ok(self.cluster.run("plan", FLAGS).await?.0 == 0)).await?;
        println!(
            "\nSomeone changes a probe by hand, and deletes an NSG rule. `cloud-controller-manager plan` shows what will be repaired:\n"
        );
        sim.edit(&network_id("loadBalancers", "kubernetes"), |balancer| {
            balancer["properties"]["probes"][0]["properties"]["port"] = 8080.into()
        });
        sim.edit(&network_id("networkSecurityGroups", "nsg"), |group| {
            group["properties"]["securityRules"] = serde_json::json!([])
        });
        self.cluster.run("plan", FLAGS).await?.1.lines().for_each(|line| println!("    {line}"));
        Ok(())
    }

    async fn throttling(&self, vms: &[Vm]) -> Result<()> {
        let Cluster { api, sim, .. } = &self.cluster;
        let (dead, silent) = (&vms[2], [&vms[0], &vms[2], &vms[4]]);
        println!(
            "\nAnother client uses up the subscription's reads for {} s. Three Nodes go NotReady, and the VM of one is deleted.",
            THROTTLING.as_secs()
        );
        sim.exhaust("reads", THROTTLING);
        sim.delete_vm(dead);
        for vm in silent {
            api.set_ready(&vm.node_name, "Unknown").await?;
            self.say(format_args!(
                "{:15} is NotReady; its VM {}",
                vm.node_name,
                if vm.id == dead.id { "is gone" } else { "is running" }
            ));
        }
        let throttled = || sim.calls().iter().filter(|call| call.throttled).count();
        until("Azure throttles", async || Ok(throttled() > 0)).await?;
        self.say("Azure answers 429. That proves nothing, so every Node stays, and nothing is sent until Retry-After");
        until("the dead Node is deleted", async || Ok(!api.node_names().await?.contains(&dead.node_name))).await?;
        until("the deletion is reported", async || {
            Ok(api.events(&dead.node_name).await?.iter().any(|event| event.starts_with("DeletingNode")))
        })
        .await?;
        api.events(&dead.node_name)
            .await?
            .iter()
            .filter(|event| event.starts_with("DeletingNode"))
            .for_each(|event| self.say(event));
        sleep(Duration::from_secs(3)).await;
        let left = api.node_names().await?;
        ensure!(left.len() == vms.len() - 1, "a live Node was deleted: {left:?}");
        self.say(format_args!("the other {} Nodes are still there: {}", left.len(), left.join(", ")));
        Ok(())
    }

    fn counts(&self) {
        println!("\nRequests to Azure:");
        let counts = self.cluster.sim.counts();
        counts.iter().for_each(|((kind, status), count)| println!("{count:5}  {status}  {kind}"));
        println!("{:5}  in all", counts.values().sum::<usize>());
    }

    async fn keep(&self, manager: &Program) -> Result<()> {
        println!(
            "\nIt runs until Ctrl-C. The controller manager logs to {}. In another terminal:\n",
            manager.log_path().display()
        );
        println!("  export KUBECONFIG={}", self.cluster.kubeconfig("admin", self.cluster.port())?.display());
        println!("  kubectl get nodes,services\n  kubectl create service loadbalancer mine --tcp=80");
        std::future::pending().await
    }
}
