//! Requests to Microsoft.Compute in one idle hour, on a paused clock.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use azure_ccm_arm::GroupId;
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim};
use azure_ccm_autoscaler::{
    Autoscaler, Discovery, Nodes, Settings,
    proto::{cloud_provider_server::CloudProvider, *},
};
use azure_ccm_disks::{Attachment, Disks};
use azure_ccm_vmset::{ProviderId, Registry, conformance};
use tokio::time::sleep;
use tonic::Request;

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

fn report(what: &str, sim: &Sim) {
    let calls: Vec<_> = sim.take_calls().into_iter().filter(|call| call.path.contains("Microsoft.Compute")).collect();
    let lists = calls
        .iter()
        .filter(|call| ["virtualmachines", "virtualmachinescalesets"].contains(&call.shape.as_str()))
        .count();
    println!("{what}: {} requests in an hour, of which {lists} list sets or VMs", calls.len());
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<()> {
    autoscaler(20).await?;
    autoscaler(100).await?;
    disks().await
}

/// From a cold start, with the autoscaler's loop every 10 s.
async fn autoscaler(sets: usize) -> Result<()> {
    let sim = Sim::new();
    (0..sets).for_each(|at| drop(sim.grow(&sim.add_scale_set(&format!("set{at}"), Mode::Uniform), 5)));
    let named = (0..sets).map(|at| format!("0:10:set{at}").parse()).collect::<Result<_, _>>()?;
    let provider = Autoscaler::new(
        Settings::new(GroupId::new(SUBSCRIPTION, GROUP), Discovery::new(named, Vec::new())),
        registry(&sim),
        Arc::new(NoNodes),
    );
    let loops = async {
        for _ in 0..360 {
            sleep(Duration::from_secs(10)).await;
            provider.refresh(Request::new(RefreshRequest {})).await?;
            for NodeGroup { id, .. } in
                provider.node_groups(Request::new(NodeGroupsRequest {})).await?.into_inner().node_groups
            {
                let size = provider
                    .node_group_target_size(Request::new(NodeGroupTargetSizeRequest { id: id.clone() }))
                    .await?
                    .into_inner()
                    .target_size;
                let instances =
                    provider.node_group_nodes(Request::new(NodeGroupNodesRequest { id })).await?.into_inner().instances;
                ensure!(size == 5 && instances.len() == 5, "the answers are wrong");
            }
        }
        Ok(())
    };
    tokio::select! {
        () = provider.watch() => {}
        outcome = loops => outcome?,
    }
    report(&format!("the autoscaler on {sets} Uniform sets"), &sim);
    Ok(())
}

async fn disks() -> Result<()> {
    let sim = Sim::new();
    let (attacher, mut pairs) = (Disks::new(registry(&sim)), Vec::new());
    for vm in (0..5).flat_map(|at| sim.grow(&sim.add_scale_set(&format!("set{at}"), Mode::Uniform), 20)) {
        let (machine, disk) = (vm.provider_id().parse()?, sim.add_disk(&vm.node_name).parse()?);
        attacher.attach(&machine, &disk, Default::default()).await?;
        pairs.push((machine, disk));
    }
    sim.take_calls();
    let checker = Disks::new(registry(&sim));
    for _ in 0..60 {
        for (machine, disk) in &pairs {
            ensure!(checker.attachment(machine, disk).await? == Attachment::Attached(0), "the answers are wrong");
        }
        sleep(Duration::from_mins(1)).await;
    }
    report("100 disks on 100 nodes of 5 sets, each checked every minute", &sim);
    Ok(())
}
