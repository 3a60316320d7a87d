//! A mixed cluster, live: Nodes join, Services are served, a VM is drained and evicted, Azure throttles, a VM is deleted,
//! and only its Node goes.

use std::{fmt::Display, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use azure_ccm_arm_sim::{EventSource, Mode, Vm, network_id};
use azure_ccm_tests::{
    Cluster, Container, Program,
    node_managers::{NODE_MANAGER_PORT, NodeManagers, use_shared_probe},
    objects::{self, DRAINING_TAINT, NODES, SERVICES, items, text},
    until,
};
use clap::Parser;
use tokio::time::{Instant, sleep, sleep_until};

const FLAGS: &[&str] = &["--allocate-node-cidrs", "--configure-cloud-routes=true", "--cluster-cidr=10.244.0.0/16"];
const EVICTION_NOTICE: Duration = Duration::from_secs(30);
const THROTTLING_TIME: Duration = Duration::from_secs(15);

/// Shows the controller manager at work on a simulated Azure
#[derive(Parser)]
struct Options {
    /// Leave it running until Ctrl-C, and print a kubeconfig
    #[arg(long)]
    keep: bool,
    /// Run the controller manager from the image that is unpacked in this runtime bundle. Needs crun, and root
    #[arg(long, value_name = "FOLDER")]
    bundle: Option<PathBuf>,
}

struct Demo {
    cluster: Cluster,
    started: Instant,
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
    let mut cluster = Cluster::start().await?;
    cluster.container = options.bundle.as_deref().map(Container::from_bundle).transpose()?;
    use_shared_probe(&mut cluster.config, NODE_MANAGER_PORT);
    let demo = Demo { cluster, started: Instant::now() };
    let mut manager = demo.cluster.controller_manager(FLAGS)?;
    let story = async {
        let mut vms = demo.join_nodes().await?;
        let mut node_managers = NodeManagers::start(&demo.cluster, &vms).await?;
        demo.create_services().await?;
        demo.evict_with_notice(&mut vms, &mut node_managers).await?;
        demo.show_plan().await?;
        demo.delete_vm_while_throttled(&vms, &mut node_managers).await
    };
    if let Err(error) = manager.outlives(story).await {
        eprintln!("The controller manager's log:\n{}", manager.log());
        return Err(error);
    }
    demo.print_request_counts();
    if let Some(container) = &demo.cluster.container {
        container.check_restrictions()?;
        println!("\nThe controller manager runs under crun: not as root, with no capabilities, on a read-only image.");
    }
    if options.keep {
        demo.keep_running(&manager).await?;
    }
    Ok(())
}

impl Demo {
    /// Prints one line of the story, with the time since the start.
    fn say(&self, line: impl Display) {
        println!("{:5.1} s  {line}", self.started.elapsed().as_secs_f64());
    }

    /// Waits for an event with this reason about the object `name`, and returns it as `reason: message`.
    async fn wait_for_event(&self, name: &str, reason: &str) -> Result<String> {
        let mut found = None;
        until(&format!("{name} has the event {reason}"), async || {
            found = self.cluster.api.events(name).await?.into_iter().find(|event| event.starts_with(reason));
            Ok(found.is_some())
        })
        .await?;
        Ok(found.unwrap_or_default())
    }

    async fn join_nodes(&self) -> Result<Vec<Vm>> {
        let Cluster { api, sim, .. } = &self.cluster;
        println!("\nNodes join from a Uniform set, a Flexible set, an availability set and a standalone VM.");
        let parents = [
            sim.add_scale_set("uniform", Mode::Uniform),
            sim.add_scale_set("flex", Mode::Flexible),
            sim.add_availability_set("avset"),
        ];
        let mut vms: Vec<_> = parents.iter().flat_map(|parent| sim.grow(parent, 2)).collect();
        vms.push(sim.add_vm("solo", "solo"));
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
        let route_table = sim.get(&network_id("routeTables", "routes"));
        for route in items(&route_table["properties"]["routes"]) {
            let route = &route["properties"];
            self.say(format_args!(
                "{:15} is routed to {}",
                text(&route["addressPrefix"]),
                text(&route["nextHopIpAddress"])
            ));
        }
        Ok(vms)
    }

    async fn create_services(&self) -> Result<()> {
        let api = &self.cluster.api;
        println!("\nThree Services are made: one public, one internal, and one with a mistake.");
        let services = [
            ("web", &[][..]),
            ("database", &[("azure-load-balancer-internal", "true")]),
            ("mistaken", &[("azure-load-balancer-tcp-idle-timeout", "soon")]),
        ];
        api.create_all(SERVICES, services.map(|(name, annotations)| objects::service(name, annotations))).await?;
        let warning = self.wait_for_event("mistaken", "SyncLoadBalancerFailed").await?;
        self.say(format_args!("{:15} {warning}", "mistaken"));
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

    /// Evicts one of `vms`, and takes it out of the list.
    async fn evict_with_notice(&self, vms: &mut Vec<Vm>, node_managers: &mut NodeManagers) -> Result<()> {
        let Cluster { api, sim, .. } = &self.cluster;
        let load_balancer = sim.get(&network_id("loadBalancers", "kubernetes"));
        let rule_id = text(&load_balancer["properties"]["loadBalancingRules"][0]["id"]);
        until("all Nodes pass their probes", async || Ok(sim.members_in_rotation(rule_id).len() == vms.len())).await?;
        let vm = vms.remove(1);
        let name = &vm.node_name;
        let is_in_rotation = || sim.members_in_rotation(rule_id).contains(&vm.addresses[0]);

        println!(
            "\nAzure evicts a Spot VM, with {} s of notice. A node manager on each VM answers the load balancer's probe.",
            EVICTION_NOTICE.as_secs()
        );
        let event = sim.schedule_event("Preempt", EventSource::Platform, &[&vm], EVICTION_NOTICE);
        let evicted_at = Instant::now() + EVICTION_NOTICE;
        self.say(format_args!("{name:15} has the scheduled event Preempt"));
        until("the Node is tainted", async || Ok(objects::has_taint(&api.node(name).await?, DRAINING_TAINT))).await?;
        self.say(format_args!("{name:15} has the taint {DRAINING_TAINT}"));
        until("the probe fails", async || Ok(!is_in_rotation())).await?;
        self.say(format_args!("{name:15} fails its probe, and gets no new connections"));

        sleep_until(evicted_at).await;
        node_managers.stop(&vm);
        sim.evict_vm(&vm.id);
        sim.end_event(&event);
        ensure!(!is_in_rotation(), "the evicted VM gets new connections");
        let serving = sim.members_in_rotation(rule_id).len();
        self.say(format_args!("{name:15} is evicted; new connections go only to the other {serving} Nodes"));
        api.set_ready(name, "Unknown").await?;
        self.say(self.wait_for_event(name, "DeletingNode").await?);
        Ok(())
    }

    async fn show_plan(&self) -> Result<()> {
        let sim = &self.cluster.sim;
        until("all is settled", async || Ok(self.cluster.run("plan", FLAGS).await?.1.contains("No changes."))).await?;
        println!(
            "\nSomeone changes a probe by hand, and deletes an NSG rule. `cloud-controller-manager plan` shows what will be repaired:\n"
        );
        sim.edit(&network_id("loadBalancers", "kubernetes"), |balancer| {
            balancer["properties"]["probes"][0]["properties"]["port"] = 8080.into()
        });
        sim.edit(&network_id("networkSecurityGroups", "nsg"), |group| {
            group["properties"]["securityRules"] = serde_json::json!([])
        });
        let (_, plan) = self.cluster.run("plan", FLAGS).await?;
        for line in plan.lines() {
            println!("    {line}");
        }
        Ok(())
    }

    async fn delete_vm_while_throttled(&self, vms: &[Vm], node_managers: &mut NodeManagers) -> Result<()> {
        let Cluster { api, sim, .. } = &self.cluster;
        let not_ready = [&vms[0], &vms[1], &vms[3]];
        let dead = not_ready[1];
        println!(
            "\nAnother client uses up the subscription's reads for {} s. Three Nodes go NotReady, and the VM of one is deleted.",
            THROTTLING_TIME.as_secs()
        );
        sim.exhaust("reads", THROTTLING_TIME);
        node_managers.stop(dead);
        sim.delete_vm(dead);
        for vm in not_ready {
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
        self.say(self.wait_for_event(&dead.node_name, "DeletingNode").await?);
        sleep(Duration::from_secs(3)).await;
        let remaining = api.node_names().await?;
        ensure!(remaining.len() == vms.len() - 1, "a live Node was deleted: {remaining:?}");
        self.say(format_args!("the other {} Nodes are still there: {}", remaining.len(), remaining.join(", ")));
        Ok(())
    }

    fn print_request_counts(&self) {
        println!("\nRequests to Azure:");
        let counts = self.cluster.sim.counts();
        for ((kind, status), count) in &counts {
            println!("{count:5}  {status}  {kind}");
        }
        println!("{:5}  in all", counts.values().sum::<usize>());
    }

    async fn keep_running(&self, manager: &Program) -> Result<()> {
        println!(
            "\nIt runs until Ctrl-C. The controller manager logs to {}. In another terminal:\n",
            manager.log_path().display()
        );
        println!("  export KUBECONFIG={}", self.cluster.kubeconfig("admin", self.cluster.port())?.display());
        println!("  kubectl get nodes,services\n  kubectl create service loadbalancer mine --tcp=80");
        println!("  alias ccm='sh {}'", self.write_script()?.display());
        println!("  ccm explain service shop/mistaken    # or plan, doctor, prune");
        println!("\nThe simulated Azure is at {}.", self.cluster.azure_url());
        std::future::pending().await
    }

    /// Writes a shell script that runs a subcommand of the controller manager against this cluster.
    fn write_script(&self) -> Result<PathBuf> {
        let command = self.cluster.command(&self.cluster.binary, &[], "admin")?;
        let command = command.as_std();
        let mut words = Vec::new();
        for (name, value) in command.get_envs() {
            words.push(format!("{}={}", name.display(), value.unwrap_or_default().display()));
        }
        words.push(command.get_program().display().to_string());
        words.extend(command.get_args().map(|argument| argument.display().to_string()));
        words.extend(FLAGS.iter().map(ToString::to_string));
        let quoted: Vec<_> = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();

        let path = self.cluster.folder().join("ccm");
        // Without a subcommand, the script would start a second controller manager.
        std::fs::write(&path, format!("exec env -i {} \"${{@:---help}}\"\n", quoted.join(" ")))?;
        Ok(path)
    }
}
