//! Draining by `adminState`.

use std::time::Duration;

use azure_ccm_arm_sim::{Mode, json::children_mut};
use serde_json::{Value, json};

use crate::{
    azure::{children, load_balancer_id},
    services::{INTERNAL, service},
    world::{DEPARTING, DRAINING, NOT_READY, World, by_ip},
};

const NONE: [usize; 0] = [];

fn config() -> Value {
    json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "enableAdminStateDrain": true})
}

async fn cluster(size: usize) -> World {
    let mut world = World::empty(config());
    world.add_set("set", Mode::Uniform, size);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world
}

fn mark(world: &mut World, label: &'static str, machines: impl IntoIterator<Item = usize>) {
    for machine in machines {
        world.machines[machine].labels.insert(label, "");
    }
}

/// The machines that are down in the cluster's pool of a load balancer.
fn down_on(world: &World, load_balancer: &str) -> Vec<usize> {
    let document = world.sim.get(&load_balancer_id(load_balancer));
    let members = children(&children(&document, "backendAddressPools")[0], "loadBalancerBackendAddresses");
    let is_down = |machine: &usize| {
        let address = world.machines[*machine].vm.addresses[0].to_string();
        members
            .iter()
            .any(|member| member["properties"]["ipAddress"] == address && member["properties"]["adminState"] == "Down")
    };
    (0..world.machines.len()).filter(is_down).collect()
}

fn down(world: &World) -> Vec<usize> {
    down_on(world, "kubernetes")
}

fn recorded(world: &World) -> Vec<usize> {
    (0..world.machines.len()).filter(|machine| world.machines[*machine].drain_record.is_some()).collect()
}

fn set_down_by_hand(world: &World, machine: usize) {
    let address = world.machines[machine].vm.addresses[0].to_string();
    world.sim.edit(&load_balancer_id("kubernetes"), |document| {
        let members =
            children_mut(&mut children_mut(document, "backendAddressPools")[0], "loadBalancerBackendAddresses");
        let member = members.iter_mut().find(|member| member["properties"]["ipAddress"] == address).unwrap();
        member["properties"]["adminState"] = json!("Down");
    });
}

#[tokio::test(start_paused = true)]
async fn a_node_is_down_in_every_pool_while_it_drains_and_comes_back_after_a_restart() {
    let mut world = cluster(4).await;
    world.add(service("inside", &[80], &[INTERNAL]));
    world.settle().await;
    world.writes();
    mark(&mut world, DRAINING, [1, 2]);
    world.run(3).await;
    assert_eq!([down(&world), down_on(&world, "kubernetes-internal"), recorded(&world)], [[1, 2]; 3]);
    assert_eq!(world.writes().len(), 2, "one for each pool");
    world.assert_quiet().await;

    world.machines[1].labels.clear();
    world.restart();
    world.run_while(|world| down(world).iter().all(|machine| recorded(world).contains(machine))).await;
    assert_eq!([down(&world), down_on(&world, "kubernetes-internal"), recorded(&world)], [[2]; 3]);

    world.reconfigure(by_ip());
    world.settle().await;
    assert_eq!([down(&world), down_on(&world, "kubernetes-internal"), recorded(&world)], [NONE; 3]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_taken_down_that_cannot_be_recorded() {
    let mut world = cluster(2).await;
    world.can_patch_nodes = false;
    mark(&mut world, DRAINING, [0]);
    world.settle().await;
    assert_eq!(down(&world), NONE);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_taken_down_on_a_record_whose_removal_the_watch_has_yet_to_show() {
    let mut world = cluster(2).await;
    mark(&mut world, DRAINING, [0]);
    world.settle().await;
    world.can_patch_nodes = false;
    world.machines[0].labels.clear();
    world.settle().await;

    world.get("web").ports = service("web", &[81], &[]).ports;
    world.run(1).await;
    mark(&mut world, DRAINING, [0]);
    world.settle().await;
    assert_eq!(down(&world), NONE);

    world.can_patch_nodes = true;
    world.run_while(|world| down(world).iter().all(|machine| recorded(world).contains(machine))).await;
    assert_eq!([down(&world), recorded(&world)], [[0]; 2]);
}

#[tokio::test(start_paused = true)]
async fn an_operators_down_outlasts_a_drain_and_counts_towards_the_cap() {
    let mut world = cluster(4).await;
    set_down_by_hand(&world, 0);
    mark(&mut world, DRAINING, 0..4);
    world.settle().await;
    assert_eq!([down(&world), recorded(&world)], [vec![0, 1], vec![1]]);
    world.machines.iter_mut().for_each(|machine| machine.labels.clear());
    world.settle().await;
    assert_eq!(down(&world), [0]);
}

#[tokio::test(start_paused = true)]
async fn the_last_live_member_comes_back_when_the_others_die() {
    let mut world = cluster(2).await;
    mark(&mut world, DRAINING, [0]);
    world.settle().await;
    assert_eq!(down(&world), [0]);
    mark(&mut world, NOT_READY, [1]);
    world.run(3).await;
    assert_eq!(down(&world), NONE);
}

#[tokio::test(start_paused = true)]
async fn the_last_node_with_a_local_services_endpoints_waits_for_a_pod_elsewhere() {
    let mut world = cluster(4).await;
    world.get("web").health_check_port = Some(30_100);
    let names: Vec<_> = world.machines.iter().map(|machine| machine.vm.node_name.as_str().into()).collect();
    world.endpoints.insert("web".into(), names[..1].iter().cloned().collect());
    mark(&mut world, DRAINING, [0, 1]);
    world.settle().await;
    assert_eq!(down(&world), [1]);
    world.endpoints.insert("web".into(), names[..3].iter().cloned().collect());
    world.run(3).await;
    assert_eq!(down(&world), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_scaled_in_stays_a_member_and_its_successor_is_not_left_down() {
    let mut world = cluster(2).await;
    mark(&mut world, DRAINING, [0]);
    mark(&mut world, DEPARTING, [0]);
    world.settle().await;
    assert_eq!(down(&world), [0]);

    let successor = &mut world.machines[0];
    successor.uid += 1;
    successor.labels.clear();
    successor.drain_record = None;
    world.settle().await;
    assert_eq!([down(&world), recorded(&world)], [NONE; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_is_not_written_for_ever_if_azure_drops_the_state() {
    let mut world = cluster(2).await;
    world.sim.configure(|knobs| knobs.keeps_admin_state = false);
    world.writes();
    mark(&mut world, DRAINING, [0]);
    world.run_until(Duration::from_mins(20), |_| false).await;
    assert_eq!(world.writes().len(), 2);
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_drained_by_default_or_on_nic_based_pools() {
    for config in [by_ip(), json!({"enableAdminStateDrain": true})] {
        let mut world = World::new(config);
        world.add(service("web", &[80], &[]));
        world.settle().await;
        mark(&mut world, DRAINING, [0]);
        world.assert_quiet().await;
        assert_eq!(recorded(&world), NONE);
    }
}
