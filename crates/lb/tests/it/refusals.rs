//! When Azure says no: the culprit is found, the rest are served, and retries thin out.

use std::time::Duration;

use azure_ccm_arm_sim::{Call, Fault, network_id};

use crate::{
    azure::{address_id, admits, load_balancer_id, owners_address},
    services::{INTERNAL, annotate, name_prefix, service},
    world::{World, by_ip},
};

fn writes_balancer(call: &Call) -> bool {
    call.is_write() && call.shape == "loadbalancers/*"
}

fn many(count: usize, port: impl Fn(usize) -> u16) -> (World, Vec<String>) {
    let mut world = World::new(by_ip());
    world.add(service("first", &[80], &[INTERNAL]));
    let names: Vec<_> = (0..count).map(|at| format!("web-{at}")).collect();
    names.iter().enumerate().for_each(|(at, name)| world.add(service(name, &[port(at)], &[INTERNAL])));
    (world, names)
}

#[tokio::test(start_paused = true)]
async fn a_refused_batch_is_split_until_the_culprits_are_found() {
    let (mut world, names) = many(100, |at| if at % 40 == 7 { 6666 } else { 80 });
    world.sim.inject(|call| {
        (writes_balancer(call) && call.body.to_string().contains("-6666")).then(|| Fault::code(400, "BadRequest"))
    });
    world.run(90).await;
    let failing: Vec<_> = names.iter().filter(|name| !world.is_served(name)).collect();
    assert_eq!(failing, ["web-7", "web-47", "web-87"]);
    world.assert_fails("web-7", "BadRequest");

    world.run(600).await;
    world.writes();
    world.run(600).await;
    assert!((3..=9).contains(&world.writes().len()), "each culprit is tried every five minutes");
    world.get("web-7").ports[0].port = 81;
    world.run(8).await;
    world.assert_served(&["web-7"]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_the_error_names_is_suspected_first() {
    let (mut world, names) = many(100, |_| 80);
    let rule =
        format!("{}/loadBalancingRules/{}-TCP-80", load_balancer_id("kubernetes-internal"), name_prefix("web-50"));
    world.sim.inject(move |call| {
        (writes_balancer(call) && call.body.to_string().contains(&name_prefix("web-50")))
            .then(|| Fault::Refuse(400, "BadRequest", format!("Rule {rule} is wrong.")))
    });
    world.run_until(Duration::from_mins(1), |world| !world.services["web-0"].published.is_empty()).await;
    assert_eq!(names.iter().filter(|name| world.is_served(name)).count(), 99);
    assert!(world.log.len() <= 4, "{:?}", world.log);
}

#[tokio::test(start_paused = true)]
async fn when_nothing_can_be_written_no_service_is_hunted_for() {
    let (mut world, names) = many(50, |_| 80);
    let held_back: Vec<_> = names.iter().map(|name| world.services.remove(name).unwrap()).collect();
    world.settle().await;
    let message = format!("Resource {} is in Failed state.", world.machines[0].vm.nic);
    world.sim.inject(move |call| {
        writes_balancer(call).then(|| Fault::Refuse(400, "ReferencedResourceNotProvisioned", message.clone()))
    });
    held_back.into_iter().for_each(|service| world.add(service));
    world.writes();
    world.run(60).await;
    world.assert_fails("web-9", &world.machines[0].vm.nic);
    assert!(world.writes().len() <= 12 && world.is_served("first"));
    world.sim.heal();
    world.run(10).await;
    assert!(names.iter().all(|name| world.is_served(name)));
}

#[tokio::test(start_paused = true)]
async fn a_refused_change_leaves_the_old_port_open() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.inject(|call| writes_balancer(call).then(|| Fault::code(400, "BadRequest")));
    world.get("web").ports[0].port = 81;
    world.run_while(|world| admits(&world.sim, "198.51.100.9", world.address("web"), 80)).await;
    world.assert_fails("web", "BadRequest");
}

#[tokio::test(start_paused = true)]
async fn a_failed_address_is_repaired_and_holds_up_no_other() {
    let mut world = World::new(by_ip());
    world
        .sim
        .inject(|call| (call.is_write() && call.path.contains(&name_prefix("broken"))).then_some(Fault::FailOperation));
    world.add(service("broken", &[80], &[]));
    world.add(service("web", &[80], &[]));
    world.run(10).await;
    world.assert_served(&["web"]);
    world.assert_fails("broken", "the operation failed");
    world.sim.heal();
    world.run(20).await;

    world.sim.set_provisioning_state(&address_id("web"), "Failed");
    let before = world.address("web");
    world.add(service("shop", &[80], &[]));
    world.run(10).await;
    world.assert_served(&["broken", "web", "shop"]);
    assert_eq!(world.address("web"), before);
}

#[tokio::test(start_paused = true)]
async fn a_failed_load_balancer_is_written_again_before_anything_is_published() {
    let mut world = World::new(by_ip());
    world
        .sim
        .inject(|call| (call.is_write() && call.shape.starts_with("loadbalancers")).then_some(Fault::FailOperation));
    world.add(service("web", &[80], &[]));
    world.run(20).await;
    assert!(world.services["web"].published.is_empty() && world.failure("web").is_some());
    world.sim.heal();
    world.settle().await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn throttled_writes_wait_their_time() {
    let mut world = World::new(by_ip());
    world.sim.exhaust("NetworkWrite", Duration::from_secs(100));
    world.add(service("web", &[80], &[]));
    world.add(service("inside", &[80], &[INTERNAL]));
    world.run(115).await;
    world.assert_served(&["web", "inside"]);
    assert_eq!(world.sim.calls().iter().filter(|call| call.throttled).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_does_not_stick_is_not_repeated_without_end() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.get("web").ports[0].port = 81;
    world.sim.inject(|call| {
        writes_balancer(call)
            .then(|| Fault::Raw(200, Vec::new(), r#"{"properties": {"provisioningState": "Succeeded"}}"#.into()))
    });
    world.writes();
    world.run(600).await;
    assert!((5..15).contains(&world.writes().len()));
    world.assert_fails("web", "something undoes it");
}

#[tokio::test(start_paused = true)]
async fn a_users_own_address_is_repaired_if_the_write_of_its_dns_label_fails() {
    let mut world = World::new(by_ip());
    let id = network_id("publicIPAddresses", "owner");
    owners_address(&world.sim, &id, "203.0.113.7");
    world.add(service("web", &[80], &[("azure-pip-name", "owner")]));
    world.settle().await;
    world.sim.inject(|call| (call.is_write() && call.shape == "publicipaddresses/*").then_some(Fault::FailOperation));
    annotate(world.get("web"), "azure-dns-label-name", "shop");
    world.run_to(|world| world.sim.get(&id)["properties"]["provisioningState"] == "Failed").await;

    world.sim.heal();
    world.restart();
    world.add(service("next", &[81], &[]));
    world.settle().await;
    assert_eq!(world.sim.get(&id)["properties"]["provisioningState"], "Succeeded");
    world.assert_served(&["web", "next"]);
}

#[tokio::test(start_paused = true)]
async fn retries_thin_out_when_a_resource_refuses_every_write_for_several_services() {
    for shape in ["networksecuritygroups/*", "loadbalancers/*"] {
        let mut world = World::new(by_ip());
        world.add(service("first", &[80], &[]));
        world.settle().await;
        world.sim.inject(move |call| (call.is_write() && call.shape == shape).then(|| Fault::code(409, "ScopeLocked")));
        world.add(service("second", &[81], &[]));
        world.add(service("third", &[82], &[]));
        world.run(600).await;
        world.writes();
        world.run(600).await;
        let writes = world.writes();
        assert!(writes.len() <= 8, "{} writes of {shape} in ten minutes", writes.len());
        world.assert_fails("second", "ScopeLocked");

        world.sim.heal();
        world.run(400).await;
        world.assert_served(&["first", "second", "third"]);
    }
}
