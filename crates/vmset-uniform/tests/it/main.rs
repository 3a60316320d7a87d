//! Uniform scale sets.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use azure_ccm_arm::{Call, GroupId, Priority, network::Family};
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim, network_id};
use azure_ccm_inventory::Inventory;
use azure_ccm_vmset::{
    Freshness, Pace, Pool, PoolChange, PoolOutcome, PoolTarget, Read, Search, Skip, VmSet, Write,
    conformance::{self, Subject},
};
use azure_ccm_vmset_uniform::Uniform;

fn build(inventory: Inventory) -> Arc<dyn VmSet> {
    Arc::new(Uniform::new(inventory, 0))
}

#[tokio::test(start_paused = true)]
async fn it_conforms() {
    conformance::run(Subject {
        build,
        add_machines: |sim, count| sim.grow(&sim.add_scale_set("set", Mode::Uniform), count),
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn one_new_node_among_fifty_sets_costs_one_list_and_one_get() {
    let sim = Sim::new();
    let sets: Vec<_> = (0..50).map(|n| sim.add_scale_set(&format!("set{n}"), Mode::Uniform)).collect();
    let vm = sim.grow(&sets[31], 40).pop().unwrap();
    let (names, read) = ([vm.node_name.as_str().into()], Read::new(Freshness::Ttl, Priority::Normal));
    let found = build(conformance::inventory(&sim))
        .find_by_node_names(&names, &GroupId::new(SUBSCRIPTION, GROUP), Search::Quick, read)
        .await;
    assert_eq!(found[0].clone().unwrap().unwrap().to_string(), vm.provider_id());
    assert_eq!(sim.calls().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_model_joins_first_only_networks_are_sent_and_stopped_instances_wait() {
    let sim = Sim::new();
    let vms = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 3);
    sim.set_power(&vms[2], "deallocated");
    let balancer = network_id("loadBalancers", "lb");
    sim.put(&balancer, serde_json::json!({"properties": {"backendAddressPools": [{"name": "pool"}]}}));
    let join = vec![Pool { id: format!("{balancer}/backendAddressPools/pool").parse().unwrap(), family: Family::V4 }];
    let targets = vms.iter().map(|vm| PoolTarget::Machine(vm.provider_id().parse().unwrap()));
    let changes: Vec<_> = targets.map(|target| PoolChange { target, join: join.clone(), leave: Vec::new() }).collect();

    let write = Write::new(Call::new(Priority::Normal), Pace::default());
    let outcomes = build(conformance::inventory(&sim)).set_pools(&changes, &write).await;
    assert_eq!(outcomes[2].clone().unwrap(), PoolOutcome::Skipped(Skip::NotRunning));
    let sent = |body: &serde_json::Value| body["properties"].as_object().unwrap().keys().cloned().collect::<String>();
    let writes: Vec<_> = sim.calls().into_iter().filter(|call| call.is_write()).collect();
    let sections: Vec<_> = writes.iter().map(|call| sent(&call.body)).collect();
    assert_eq!(sections, ["virtualMachineProfile", "networkProfileConfiguration", "networkProfileConfiguration"]);
    assert!(writes.iter().all(|call| call.body["sku"].is_null()));
}

#[tokio::test(start_paused = true)]
async fn a_node_of_a_new_set_is_found_before_the_list_of_sets_expires() {
    let sim = Sim::new();
    let kind = build(conformance::inventory(&sim));
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let group = GroupId::new(SUBSCRIPTION, GROUP);
    for set in ["old", "new"] {
        let vm = sim.grow(&sim.add_scale_set(set, Mode::Uniform), 1).remove(0);
        let found = kind.find_by_node_names(&[vm.node_name.as_str().into()], &group, Search::Quick, read).await;
        assert_eq!(found[0].clone().unwrap().unwrap().to_string(), vm.provider_id());
        tokio::time::sleep(std::time::Duration::from_mins(2)).await;
    }
}
