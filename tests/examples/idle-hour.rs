//! Requests to Microsoft.Compute in one idle hour, on a paused clock.
//!
//! This is an example only so that it can link the product, which the benchmark and the demo do not.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use azure_ccm_arm::GroupId;
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim};
use azure_ccm_autoscaler::{
    Autoscaler, Discovery, Nodes, Settings,
    proto::{cloud_provider_server::CloudProvider, *},
};
use azure_ccm_disks::{Attachment, Disks};
use azure_ccm_tests::manual::write_figures;
use azure_ccm_vmset::{ProviderId, Registry, conformance};
use clap::Parser;
use tokio::time::sleep;
use tonic::Request;

const HEADING: &str = "| An idle hour | Requests | Of which list sets or VMs |\n|---|--:|--:|";

/// Counts the requests of an idle hour
#[derive(Parser)]
struct Options {
    /// Write the table into docs/performance.md
    #[arg(long)]
    write_docs: bool,
}

struct NoNodes;

impl Nodes for NoNodes {
    fn provider_ids(&self) -> HashMap<ProviderId, Arc<str>> {
        HashMap::new()
    }

    fn expect_deletion(&self, _: &[ProviderId]) {}
}

fn registry(sim: &Sim) -> Registry {
    let inventory = conformance::inventory(sim);
    Registry::new(inventory.clone(), azure_ccm_connect::built_in_kinds(&Default::default(), &inventory))
}

fn table_row(work: &str, sim: &Sim) -> String {
    let mut calls = sim.take_calls();
    calls.retain(|call| call.path.contains("Microsoft.Compute"));
    let lists = calls
        .iter()
        .filter(|call| ["virtualmachines", "virtualmachinescalesets"].contains(&call.shape.as_str()))
        .count();
    format!("| {work} | {} | {lists} |", calls.len())
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    let options = Options::parse();
    let table = [HEADING, &autoscaler(20).await?, &autoscaler(100).await?, &disks().await?].join("\n");
    println!("{table}\n");
    if options.write_docs {
        write_figures("docs/performance.md", "idle hour", &table)?;
    }
    Ok(())
}

/// Asks what cluster-autoscaler's loop asks, every 10 s for an hour from a cold start.
async fn autoscaler(sets: usize) -> Result<String> {
    let sim = Sim::new();
    for index in 0..sets {
        sim.grow(&sim.add_scale_set(&format!("set{index}"), Mode::Uniform), 5);
    }
    let node_groups = (0..sets).map(|index| format!("0:10:set{index}").parse()).collect::<Result<_, _>>()?;
    let provider = Autoscaler::new(
        Settings::new(GroupId::new(SUBSCRIPTION, GROUP), Discovery::new(node_groups, Vec::new())),
        registry(&sim),
        Arc::new(NoNodes),
    );
    let autoscaler_loop = async {
        for _ in 0..360 {
            sleep(Duration::from_secs(10)).await;
            provider.refresh(Request::new(RefreshRequest {})).await?;
            let groups = provider.node_groups(Request::new(NodeGroupsRequest {})).await?.into_inner();
            for NodeGroup { id, .. } in groups.node_groups {
                let size_request = Request::new(NodeGroupTargetSizeRequest { id: id.clone() });
                let size = provider.node_group_target_size(size_request).await?.into_inner().target_size;
                let nodes = provider.node_group_nodes(Request::new(NodeGroupNodesRequest { id })).await?.into_inner();
                ensure!(size == 5 && nodes.instances.len() == 5, "the answers are wrong");
            }
        }
        Ok(())
    };
    tokio::select! {
        () = provider.watch() => {}
        outcome = autoscaler_loop => outcome?,
    }
    Ok(table_row(&format!("The autoscaler's loop every 10 s, on {sets} Uniform sets"), &sim))
}

/// Attaches 100 disks, and then has a new process check each of them every minute for an hour.
async fn disks() -> Result<String> {
    let sim = Sim::new();
    let attacher = Disks::new(registry(&sim));
    let mut attachments = Vec::new();
    for vm in (0..5).flat_map(|index| sim.grow(&sim.add_scale_set(&format!("set{index}"), Mode::Uniform), 20)) {
        let machine = vm.provider_id().parse()?;
        let disk = sim.add_disk(&vm.node_name).parse()?;
        attacher.attach(&machine, &disk, Default::default()).await?;
        attachments.push((machine, disk));
    }
    sim.take_calls();
    let checker = Disks::new(registry(&sim));
    for _ in 0..60 {
        for (machine, disk) in &attachments {
            ensure!(checker.attachment(machine, disk).await? == Attachment::Attached(0), "the answers are wrong");
        }
        sleep(Duration::from_mins(1)).await;
    }
    Ok(table_row("100 disks on 100 Nodes of five sets, each checked every minute", &sim))
}
