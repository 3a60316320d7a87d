//! A fault of Azure lasts: requests become rare, and the work is finished afterwards.

use std::time::Duration;

use azure_ccm_arm_sim::{Call, Fault, GROUP, Mode, SUBSCRIPTION, network_id};
use azure_ccm_lb::Stage;
use serde_json::json;

use crate::{
    azure::{address_id, owners_address},
    services::{INTERNAL, annotate, service},
    world::World,
};

/// How many of the requests in ten minutes match, once the waits have had ten minutes to grow.
async fn late_requests(world: &mut World, is_counted: impl Fn(&Call) -> bool) -> usize {
    world.run(600).await;
    world.sim.take_calls();
    world.run(600).await;
    world.sim.take_calls().iter().filter(|call| is_counted(call)).count()
}

fn writes_nic(call: &Call) -> bool {
    call.is_write() && call.shape == "networkinterfaces/*"
}

#[tokio::test(start_paused = true)]
async fn nics_that_cannot_leave_a_load_balancer_that_cannot_go_are_rarely_written() {
    let mut world = World::empty(json!({}));
    for name in ["one", "two", "three"] {
        world.register(world.sim.add_vm(name, name), None);
    }
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.inject(|call| call.is_write().then(|| Fault::code(409, "ScopeLocked")));
    world.delete("web");
    let writes = late_requests(&mut world, writes_nic).await;
    assert!((1..=9).contains(&writes), "{writes} writes");

    world.sim.inject(|call| writes_nic(call).then_some(Fault::Reset));
    world.run(320).await;
    assert!(world.sim.all("loadBalancers").is_empty() && world.services.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_that_fails_at_the_end_of_an_outage_is_repaired_at_once() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let writes_address = |call: &Call| call.kind() == "PUT publicipaddresses/*";
    world.sim.inject(move |call| writes_address(call).then(|| Fault::code(503, "ServiceUnavailable")));
    annotate(world.get("web"), "azure-dns-label-name", "web");
    world.run(600).await;

    let mut failure = Some(Fault::FailOperation);
    world.sim.inject(move |call| failure.take_if(|_| writes_address(call)));
    let has_failed = |world: &World| world.sim.get(&address_id("web"))["properties"]["provisioningState"] == "Failed";
    world.run_until(Duration::from_mins(2), has_failed).await;
    assert!(has_failed(&world));
    world.run(15).await;
    assert!(!has_failed(&world), "the public IP still blocks its load balancer");
}

fn forbid_public_ips(world: &World, group: &str) {
    let group = format!("/{group}/");
    let is_forbidden = move |call: &Call| call.shape.starts_with("publicipaddresses") && call.path.contains(&group);
    world.sim.inject(move |call| is_forbidden(call).then(|| Fault::code(403, "AuthorizationFailed")));
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_goes_with_its_service_although_the_role_is_missing_across_a_restart() {
    for turns_cluster_ip in [false, true] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[]));
        if turns_cluster_ip {
            world.add(service("other", &[80], &[]));
        }
        world.settle().await;
        forbid_public_ips(&world, GROUP);
        world.delete("web");
        if turns_cluster_ip {
            world.get("web").published.clear();
        }
        world.run(120).await;
        world.restart();
        world.run(120).await;
        world.assert_fails("web", "AuthorizationFailed");
        world.sim.heal();
        world.run(120).await;
        world.assert_clears().await;
    }
}

const OTHER_GROUP: (&str, &str) = ("azure-load-balancer-resource-group", "other");

#[tokio::test(start_paused = true)]
async fn a_service_that_never_had_the_role_for_a_public_ip_can_be_deleted() {
    for (group, annotations, restarts) in [(GROUP, &[][..], false), (OTHER_GROUP.1, &[OTHER_GROUP], true)] {
        let mut world = World::new(json!({}));
        forbid_public_ips(&world, group);
        world.add(service("web", &[80], annotations));
        for stage in [Stage::NeedsFinalizer, Stage::Active] {
            world.get("web").stage = stage;
            world.run(30).await;
        }
        if restarts {
            world.restart();
        }
        world.delete("web");
        world.run(60).await;
        assert!(world.services.is_empty(), "{annotations:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_that_has_lost_its_frontend_goes_with_its_service_once_the_role_is_back() {
    let turn_cluster_ip: fn(&mut World) = |world| {
        world.get("web").published.clear();
        world.delete("web");
    };
    let turn_internal: fn(&mut World) = |world| annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    let delete: fn(&mut World) = |world| world.delete("web");
    let name_other_group: fn(&mut World) = |world| annotate(world.get("web"), OTHER_GROUP.0, OTHER_GROUP.1);
    let cases = [
        (&[][..], turn_cluster_ip),
        (&[], turn_internal),
        (&[], name_other_group),
        (&[OTHER_GROUP], turn_cluster_ip),
        (&[OTHER_GROUP], delete),
    ];
    let mut leaks = Vec::new();
    for (case, (annotations, change)) in cases.into_iter().enumerate() {
        let mut world = World::new(json!({}));
        world.sim.add_group(SUBSCRIPTION, OTHER_GROUP.1);
        world.add(service("web", &[80], annotations));
        world.settle().await;
        forbid_public_ips(&world, if annotations.is_empty() { GROUP } else { OTHER_GROUP.1 });
        change(&mut world);
        for _ in 0..2 {
            world.run(120).await;
            world.restart();
        }
        world.delete_all();
        world.run(120).await;
        world.sim.heal();
        world.run(600).await;
        if !world.services.is_empty() || !world.sim.all("publicIPAddresses").is_empty() {
            leaks.push(case);
        }
    }
    assert_eq!(leaks, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_goes_with_a_service_that_asked_for_another_address_while_the_role_was_missing() {
    let pin = ("azure-load-balancer-ipv4", "198.51.100.7");
    for ((key, value), is_deleted_first) in [(pin, false), (pin, true), (INTERNAL, false), (OTHER_GROUP, false)] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[]));
        world.settle().await;
        forbid_public_ips(&world, GROUP);
        annotate(world.get("web"), key, value);
        if is_deleted_first {
            world.delete("web");
            world.run(120).await;
        }
        world.restart();
        world.run(120).await;
        world.delete("web");
        world.run(120).await;
        world.sim.heal();
        world.run(600).await;
        assert!(world.sim.all("publicIPAddresses").is_empty(), "{key}, {is_deleted_first}:\n{}", world.state());
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_on_a_users_public_ip_can_be_deleted_without_a_role_on_its_group() {
    let mut world = World::new(json!({}));
    world.sim.add_group(SUBSCRIPTION, OTHER_GROUP.1);
    let id = network_id("publicIPAddresses", "owner").replace(GROUP, OTHER_GROUP.1);
    owners_address(&world.sim, &id, "192.0.2.7");
    world.add(service("web", &[80], &[OTHER_GROUP, ("azure-pip-name", "owner")]));
    world.settle().await;
    world.assert_served(&["web"]);
    forbid_public_ips(&world, OTHER_GROUP.1);
    world.restart();
    world.delete("web");
    world.run(120).await;
    assert!(world.services.is_empty(), "{:?}", world.failure("web"));
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_group_does_not_hold_up_a_deletion_that_has_failed_for_another_reason() {
    let mut world = World::new(json!({}));
    world
        .sim
        .inject(|call| call.shape.starts_with("publicipaddresses").then(|| Fault::code(403, "AuthorizationFailed")));
    world.add(service("web", &[80], &[OTHER_GROUP]));
    world.delete("web");
    world.run(60).await;
    world.assert_fails("web", GROUP);
    forbid_public_ips(&world, OTHER_GROUP.1);
    world.restart();
    world.run(60).await;
    assert!(world.services.is_empty(), "{:?}", world.failure("web"));
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_cannot_leave_keeps_its_backoff_while_its_load_balancer_is_wanted_now_and_then() {
    let mut world = World::empty(json!({}));
    world.register(world.sim.add_vm("one", "one"), None);
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    let is_locked = |call: &Call| writes_nic(call) || call.kind() == "DELETE loadbalancers/*";
    world.sim.inject(move |call| is_locked(call).then(|| Fault::code(409, "ScopeLocked")));
    world.delete("web");
    world.run(600).await;
    world.sim.take_calls();
    for _ in 0..5 {
        world.add(service("passing", &[81], &[INTERNAL]));
        world.run(20).await;
        world.delete("passing");
        world.run(100).await;
    }
    let writes = world.sim.take_calls().iter().filter(|call| writes_nic(call)).count();
    assert!((1..=3).contains(&writes), "{writes} writes");
}

#[tokio::test(start_paused = true)]
async fn a_model_that_cannot_be_written_is_not_tried_again_for_each_of_its_instances() {
    let mut world = World::empty(json!({}));
    let set = world.add_set("set", Mode::Uniform, 1);
    let is_of_set = |call: &Call| call.is_write() && call.shape.starts_with("virtualmachinescalesets");
    world.sim.inject(move |call| is_of_set(call).then(|| Fault::code(409, "ScopeLocked")));
    world.add(service("web", &[80], &[]));
    for _ in 0..4 {
        world.run(70).await;
        world.grow(&set, 1);
    }
    let writes = late_requests(&mut world, |call| call.kind() == "PUT virtualmachinescalesets/*").await;
    assert!((1..=4).contains(&writes), "{writes} writes");
}

#[tokio::test(start_paused = true)]
async fn a_model_that_keeps_colliding_is_not_written_as_often_as_the_budget_allows() {
    let mut world = World::empty(json!({}));
    world.add_set("set", Mode::Uniform, 1);
    let writes_model = |call: &Call| call.kind() == "PUT virtualmachinescalesets/*";
    world.sim.inject(move |call| writes_model(call).then(|| Fault::code(412, "PreconditionFailed")));
    world.add(service("web", &[80], &[]));
    world.run(1200).await;
    world.sim.take_calls();
    world.run(3600).await;
    // The budget allows a scale set 240 writes an hour. A try is four writes in over 3 s, and a pause of a minute follows it.
    let writes = world.sim.take_calls().iter().filter(|call| writes_model(call)).count();
    assert!((1..230).contains(&writes), "{writes} writes");
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_that_was_never_read_back_goes_once_the_role_is_back() {
    let mut world = World::new(json!({}));
    world.sim.add_group(SUBSCRIPTION, OTHER_GROUP.1);
    let mut is_made = false;
    world.sim.inject(move |call| {
        if !call.shape.starts_with("publicipaddresses") || !call.path.contains("/other/") {
            return None;
        }
        if is_made {
            return Some(Fault::code(403, "AuthorizationFailed"));
        }
        is_made = call.is_write();
        is_made.then_some(Fault::LoseAnswer)
    });
    world.add(service("web", &[80], &[OTHER_GROUP]));
    world.run(60).await;
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
    world.delete("web");
    world.run(60).await;
    world.restart();
    world.run(120).await;
    world.sim.heal();
    world.run(600).await;
    assert!(world.services.is_empty() && world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_nic_whose_writes_keep_failing_keeps_its_backoff_while_its_change_varies() {
    let mut world = World::empty(json!({}));
    world.register(world.sim.add_vm("one", "one"), None);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.register(world.sim.add_vm("two", "two"), None);
    let is_of_two = |call: &Call| writes_nic(call) && call.path.contains("two");
    world.sim.inject(move |call| is_of_two(call).then(|| Fault::code(503, "InternalServerError")));
    world.run(600).await;
    world.sim.take_calls();
    for _ in 0..5 {
        world.add(service("passing", &[81], &[INTERNAL]));
        world.run(60).await;
        world.delete("passing");
        world.run(60).await;
    }
    let writes = world.sim.take_calls().iter().filter(|call| is_of_two(call)).count();
    // One a minute, and one for each change of what is wanted.
    assert!((1..=30).contains(&writes), "{writes} writes");
}
