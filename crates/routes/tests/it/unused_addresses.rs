//! Routes that match no Node go only once no VM has their next hop.

use std::{collections::BTreeSet, time::Duration};

use azure_ccm_arm::GroupId;
use azure_ccm_arm_sim::{Fault, GROUP, Mode, SUBSCRIPTION, Sim, Vm};
use azure_ccm_routes::table::{AddressSearch, ClusterState, NodeRoutes, Nodes, Writer};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    net,
    writer::{client, routes, subnet, table},
};

fn nodes_of(vms: &[Vm]) -> Nodes {
    let node = |(number, vm): (usize, &Vm)| {
        let ranges = vec![net(&format!("10.244.{number}.0/24"))];
        (vm.node_name.clone(), NodeRoutes::new(ranges, Some(vm.addresses.clone())))
    };
    vms.iter().enumerate().map(node).collect()
}

fn search(sim: &Sim, nodes: &Nodes) -> AddressSearch {
    AddressSearch::new(client(sim), table(), [GroupId::new(SUBSCRIPTION, GROUP)].into(), nodes)
}

async fn is_unused(search: &AddressSearch, vm: &Vm) -> bool {
    !search.find_unused([vm.addresses[0]].into()).await.unwrap().is_empty()
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_only_the_routes_of_deleted_vms_go() {
    let sim = Sim::new();
    sim.add_group(SUBSCRIPTION, "neighbour");
    let mut vms = vec![sim.add_vm("registered", "registered"), sim.add_vm("neighbour/theirs", "theirs")];
    for (name, mode) in [("uniform", Mode::Uniform), ("flex", Mode::Flexible), ("neighbour/other", Mode::Uniform)] {
        vms.extend(sim.grow(&sim.add_scale_set(name, mode), 2));
    }
    let mut writer = Writer::new(client(&sim), table());
    writer.sync(&ClusterState { nodes: nodes_of(&vms), ..ClusterState::default() }).await.unwrap();
    let mut cluster = ClusterState { nodes: nodes_of(&vms[..1]), ..ClusterState::default() };
    for position in [4, 2] {
        sim.delete_vm(&vms.remove(position));
    }

    let unexplained = writer.sync(&cluster).await.unwrap().unexplained_next_hops;
    assert_eq!(routes(&sim).len(), 8);
    cluster.unused_addresses = search(&sim, &cluster.nodes).find_unused(unexplained).await.unwrap();
    writer.sync(&cluster).await.unwrap();
    let next_hop = |route: Value| route["properties"]["nextHopIpAddress"].as_str().unwrap().parse().unwrap();
    let next_hops: BTreeSet<std::net::IpAddr> = routes(&sim).into_iter().map(next_hop).collect();
    assert_eq!(next_hops, vms.iter().map(|vm| vm.addresses[0]).collect());
}

#[tokio::test(start_paused = true)]
async fn old_evidence_removes_nothing() {
    let sim = Sim::new();
    let vms = [sim.add_vm("a", "a"), sim.add_vm("b", "b")];
    let mut writer = Writer::new(client(&sim), table());
    writer.sync(&ClusterState { nodes: nodes_of(&vms), ..ClusterState::default() }).await.unwrap();
    sim.delete_vm(&vms[1]);
    let nodes = nodes_of(&vms[..1]);
    let unused_addresses = search(&sim, &nodes).find_unused([vms[1].addresses[0]].into()).await.unwrap();
    assert_eq!(unused_addresses.len(), 1);
    tokio::time::sleep(Duration::from_mins(2)).await;
    writer.sync(&ClusterState { nodes, unused_addresses, ..ClusterState::default() }).await.unwrap();
    assert_eq!(routes(&sim).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_address_of_a_nic_without_a_vm_is_unused() {
    let sim = Sim::new();
    let vms = [sim.add_vm("a", "a"), sim.add_vm("b", "b")];
    sim.remove(&vms[1].id);
    sim.edit(&vms[1].nic, |nic| nic["properties"]["virtualMachine"] = Value::Null);
    assert!(is_unused(&search(&sim, &nodes_of(&vms[..1])), &vms[1]).await);
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_the_identity_cannot_see_keeps_its_subnets_addresses_in_doubt() {
    let sim = Sim::new();
    let vms = [sim.add_vm("ours", "ours"), sim.add_vm("theirs", "theirs")];
    sim.hide_from_lists(&vms[1].nic, true);
    let configuration = json!({"id": format!("{}/ipConfigurations/ipconfig1", vms[1].nic.to_uppercase())});
    let document = json!({"properties": {"addressPrefix": "10.0.0.0/16", "ipConfigurations": [configuration]}});
    sim.inject(move |call| (call.path == subnet()).then(|| Fault::Raw(200, Vec::new(), document.to_string())));
    assert!(!is_unused(&search(&sim, &nodes_of(&vms[..1])), &vms[1]).await);
}

#[tokio::test(start_paused = true)]
async fn lists_that_are_falsely_empty_for_a_hundred_seconds_prove_nothing() {
    for registered in [0, 1] {
        let sim = Sim::new();
        let vms = sim.grow(&sim.add_scale_set("uniform", Mode::Uniform), 2);
        let ends = Instant::now() + Duration::from_secs(100);
        sim.inject(move |call| {
            let is_list = !call.shape.ends_with('*');
            (is_list && call.at < ends).then(|| Fault::Raw(200, Vec::new(), r#"{"value": []}"#.into()))
        });
        assert!(!is_unused(&search(&sim, &nodes_of(&vms[..registered])), &vms[1]).await);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_nodes_an_address_is_unused_after_two_minutes() {
    let sim = Sim::new();
    let vm = sim.add_vm("a", "a");
    sim.delete_vm(&vm);
    assert!(!is_unused(&search(&sim, &Nodes::new()).without_waiting(), &vm).await);
    let started = Instant::now();
    assert!(is_unused(&search(&sim, &Nodes::new()), &vm).await);
    assert!(started.elapsed() > Duration::from_mins(2));
}
