//! Azure answers 404 for a resource that exists, and its lists may lag too. Nothing is overwritten, opened or left behind.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use azure_ccm_arm_sim::{Call, Fault};
use azure_ccm_lb::Stage;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    azure::{address_id, admits, load_balancer_id},
    multiple::{ON, with_two_load_balancers},
    security::{DENY, RANGE},
    services::{INTERNAL, annotate, service},
    world::{World, by_ip},
};

const PIN: (&str, &str) = ("azure-load-balancer-ipv4", "10.0.100.1");
const LIST_LAG: Duration = Duration::from_secs(25);

/// GETs of the resource get 404 for some seconds from now.
pub fn deny(world: &World, id: String, seconds: u64) {
    let ends = Instant::now() + Duration::from_secs(seconds);
    let is_denied = move |call: &Call| !call.is_write() && call.path.eq_ignore_ascii_case(&id) && call.at < ends;
    world.sim.inject(move |call| is_denied(call).then(|| Fault::code(404, "ResourceNotFound")));
}

#[tokio::test(start_paused = true)]
async fn a_new_load_balancer_is_not_made_a_second_time() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = LIST_LAG);
    let id = load_balancer_id("kubernetes-internal");
    world.add(service("web", &[80], &[INTERNAL]));
    world.run_to(|world| !world.sim.get(&id).is_null()).await;
    deny(&world, id.clone(), 20);
    world.sim.edit(&id, |load_balancer| load_balancer["tags"]["owner"] = json!("billing"));
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.sim.get(&id)["tags"]["owner"], "billing");
}

#[tokio::test(start_paused = true)]
async fn the_address_of_a_new_public_ip_is_not_opened_for_another_service() {
    for restarts in [false, true] {
        let mut world = World::new(by_ip());
        world.run(40).await;
        world.sim.configure(|knobs| knobs.list_lag = LIST_LAG);
        world.add(service("web", &[80], &[RANGE]));
        world.run_to(|world| !world.services["web"].published.is_empty()).await;
        let address = world.address("web");
        deny(&world, address_id("web"), 20);
        if restarts {
            world.restart();
        }
        world.get("web").annotations_hash += 1;
        world.add(service("thief", &[80], &[("azure-additional-public-ips", &address.to_string())]));
        world.run_while(|world| !admits(&world.sim, "198.51.100.9", address, 80)).await;
        world.assert_fails("thief", "has port 80 taken");
    }
}

#[tokio::test(start_paused = true)]
async fn one_404_takes_no_deny_rule_off_a_pinned_address_that_is_not_published() {
    for is_restored in [false, true] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[INTERNAL, PIN, RANGE, DENY]));
        world.settle().await;
        let address = world.address("web");
        world.get("web").published.clear();
        if is_restored {
            world.restore("web");
        }
        deny(&world, load_balancer_id("kubernetes-internal"), 4);
        world.restart();
        world.run_while(|world| !admits(&world.sim, "10.0.9.9", address, 80)).await;
        world.assert_served(&["web"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_public_ip_is_not_left_behind() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = Duration::from_secs(20));
    let ends = Instant::now() + Duration::from_secs(18);
    world.sim.inject(move |call| match call.shape.as_str() {
        "publicipaddresses/*" if call.at < ends && call.is_write() => Some(Fault::LoseAnswer),
        "publicipaddresses/*" if call.at < ends => Some(Fault::code(404, "ResourceNotFound")),
        _ => None,
    });
    world.add(service("web", &[80], &[]));
    world.run(2).await;
    assert!(!world.sim.get(&address_id("web")).is_null());
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn one_404_after_a_restore_takes_no_deny_rule_off_the_nodes() {
    let mut world = World::new(by_ip());
    for mut new in [service("web", &[80], &[INTERNAL, RANGE, DENY]), service("other", &[80], &[])] {
        annotate(&mut new, "azure-disable-load-balancer-floating-ip", "true");
        world.add(new);
    }
    world.settle().await;
    let node = world.machines[0].vm.addresses[0];
    let port = world.lose("web").ports[0].node_port.unwrap();
    deny(&world, load_balancer_id("kubernetes-internal"), 4);
    world.restart();
    world.run_while(|world| !admits(&world.sim, "10.0.9.9", node, port)).await;
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_is_not_left_behind_because_it_slips_between_the_pages_of_one_list() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let ends = Instant::now() + Duration::from_secs(40);
    let has_slipped = AtomicBool::new(false);
    world.sim.inject(move |call| match call.kind().as_str() {
        "GET publicipaddresses" if !has_slipped.swap(true, Ordering::Relaxed) => {
            Some(Fault::Raw(200, Vec::new(), json!({"value": []}).to_string()))
        }
        "GET publicipaddresses/*" if call.at < ends => Some(Fault::code(404, "ResourceNotFound")),
        "DELETE publicipaddresses/*" if call.at < ends => Some(Fault::code(412, "PreconditionFailed")),
        _ => None,
    });
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_false_404s_put_on_two_internal_load_balancers_keeps_the_published_address() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[INTERNAL]));
    world.run_to(|world| world.has("balancer kubernetes-internal rule")).await;
    world.sim.inject(|call| call.path.contains("/kubernetes-internal").then(|| Fault::code(404, "ResourceNotFound")));
    annotate(world.get("web"), ON, "blue");
    world.restart();
    world.settle().await;
    let address = world.address("web");
    assert_eq!(world.rule_count(), 2, "{}", world.state());

    world.sim.heal();
    world.get("web").annotations = service("web", &[80], &[INTERNAL]).annotations;
    world.restart();
    world.settle().await;
    assert_eq!(world.address("web"), address);
    assert_eq!(world.rule_count(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_made_just_before_a_restart_goes_although_lists_lag_and_reads_answer_404() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = Duration::from_secs(20));
    world.add(service("web", &[80], &[]));
    world.run_to(|world| world.has("address ")).await;
    world.delete("web");
    world.restart();
    let is_hidden = |call: &Call| call.kind() == "GET publicipaddresses/*";
    world.sim.inject(move |call| is_hidden(call).then(|| Fault::code(404, "ResourceNotFound")));
    world.run(25).await;
    assert!(world.services.is_empty(), "the finalizer waits for the lists");
    world.run(20).await;
    world.sim.heal();
    world.run(60).await;
    assert!(!world.has("address "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_made_just_before_a_restart_goes_although_lists_lag_and_reads_answer_404() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = Duration::from_secs(20));
    world.add(service("web", &[80], &[INTERNAL]));
    world.run_to(|world| world.has("balancer ")).await;
    // A frozen Service does not make the load balancer again.
    annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "soon");
    world.restart();
    let is_hidden = |call: &Call| call.kind() == "GET loadbalancers/*";
    world.sim.inject(move |call| is_hidden(call).then(|| Fault::code(404, "ResourceNotFound")));
    world.run(10).await;
    world.delete("web");
    world.run(35).await;
    world.sim.heal();
    world.run(120).await;
    assert!(world.services.is_empty() && !world.has("balancer "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_new_process_makes_the_first_internal_load_balancer_without_waiting_for_the_lists() {
    let mut world = World::new(by_ip());
    world.add(service("going", &[81], &[INTERNAL]));
    world.delete("going");
    world.add(service("web", &[80], &[INTERNAL]));
    world.run(20).await;
    world.assert_served(&["web"]);
    assert!(!world.services.contains_key("going"));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_waits_for_its_namespace_after_a_restart_may_have_an_unlisted_public_ip() {
    let mut world = World::new(json!({}));
    world.sim.configure(|knobs| knobs.list_lag = Duration::from_secs(25));
    world.add(service("web", &[80], &[]));
    world.run_to(|world| !world.sim.all("publicIPAddresses").is_empty()).await;
    world.restart();
    world.get("web").stage = Stage::NeedsNamespace;
    world.run(1).await;
    world.delete("web");
    world.run(200).await;
    assert!(world.services.is_empty() && world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn an_internal_load_balancer_made_just_before_a_restart_is_not_overwritten() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = LIST_LAG);
    world.add(service("web", &[80], &[INTERNAL]));
    world.run_to(|world| world.has("balancer ")).await;
    let id = load_balancer_id("kubernetes-internal");
    world.sim.edit(&id, |load_balancer| load_balancer["tags"] = json!({"owner": "finance"}));
    world.restart();
    deny(&world, id.clone(), 20);
    world.run(120).await;
    world.assert_served(&["web"]);
    assert_eq!(world.sim.get(&id)["tags"]["owner"], "finance");
}
