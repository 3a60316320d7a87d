//! A change that meets a write under way opens nothing and leaves nothing behind.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, ParentPut};

use crate::{
    azure::admits,
    multiple::with_two_load_balancers,
    security::{DENY, RANGE},
    services::{INTERNAL, ON_NODES, annotate, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn the_deny_rule_stays_for_rules_that_are_still_being_written() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.operation_time = Duration::from_secs(5));
    world.add(service("web", &[80], &[INTERNAL, RANGE, DENY]));
    world.run_to(|world| world.has(" rule <web>")).await;
    world.delete("web");
    world.run_while(|world| !world.has(" rule <web>") || world.has("deny-all")).await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_azure_empties_for_a_moment_does_not_open_a_node_port() {
    let mut world = with_two_load_balancers();
    world.sim.configure(|knobs| knobs.parent_put = ParentPut::Clears);
    let on_blue = ("azure-load-balancer-configurations", "blue");
    world.add(service("web", &[80], &[RANGE, DENY, ON_NODES, on_blue]));
    world.settle().await;
    let node = world.machines[1].vm.addresses[0];
    let port = world.services["web"].ports[0].node_port.unwrap();
    world.add(service("other", &[80], &[on_blue]));
    world.run_while(|world| !admits(&world.sim, "10.0.9.9", node, port)).await;
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_outlasts_an_entry_that_is_still_being_written() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.operation_time = Duration::from_secs(5));
    world.add(service("web", &[80], &[RANGE]));
    world.run_to(|world| world.has("nsg allow")).await;
    world.delete("web");
    world.run(2).await;
    world.restart();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_is_not_published_while_a_neighbours_deny_rule_is_on_its_way() {
    const PIN: (&str, &str) = ("azure-load-balancer-ipv4", "10.0.100.1");
    let mut world = World::new(by_ip());
    world.add(service("guarded", &[80], &[INTERNAL, PIN]));
    world.settle().await;
    let slow = Fault::SlowOperation(Duration::from_secs(20));
    world
        .sim
        .inject(move |call| (call.is_write() && call.shape.starts_with("networksecuritygroups")).then(|| slow.clone()));
    [RANGE, DENY].into_iter().for_each(|(key, value)| annotate(world.get("guarded"), key, value));
    world.add(service("open", &[81], &[INTERNAL, PIN]));
    let address = world.address("guarded");
    let is_open = |world: &World| admits(&world.sim, "10.0.9.9", address, 81);
    world.run_while(|world| world.services["open"].published.is_empty() || is_open(world)).await;
    world.assert_served(&["open"]);
}
