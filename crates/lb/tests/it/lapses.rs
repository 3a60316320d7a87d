//! Azure's brief untruths, and what a failed operation leaves behind.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, IfNoneMatch, Mode, network_id};
use azure_ccm_lb::Stage;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    azure::{address_id, admits, load_balancer_id, members, nsg_id, owners_address, push},
    multiple,
    security::{DENY, RANGE},
    services::{INTERNAL, annotate, name_prefix, service},
    world::{EXCLUDED, World, by_ip},
};

/// For four seconds, the GETs of one shape answer 404.
fn deny(world: &World, shape: &'static str) {
    deny_for(world, shape, Duration::from_secs(4));
}

fn deny_for(world: &World, shape: &'static str, time: Duration) {
    let ends = Instant::now() + time;
    let is_denied = move |call: &azure_ccm_arm_sim::Call| !call.is_write() && call.shape == shape && call.at < ends;
    world.sim.inject(move |call| is_denied(call).then(|| Fault::code(404, "ResourceNotFound")));
}

#[tokio::test(start_paused = true)]
async fn a_false_404_after_a_restart_lets_no_service_go_with_something_left() {
    for shape in ["loadbalancers/*", "networksecuritygroups/*", "publicipaddresses/*"] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[]));
        world.add(service("inside", &[80], &[INTERNAL]));
        world.settle().await;
        world.sim.hide_from_lists(&address_id("web"), true);
        world.restart();
        deny(&world, shape);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_false_404_lets_no_service_go_while_the_list_shows_the_resource() {
    for shape in ["loadbalancers/*", "networksecuritygroups/*"] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.restart();
        deny_for(&world, shape, Duration::from_secs(100));
        world.delete("web");
        world.run(90).await;
        assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{shape}");
        assert!(world.failure("web").is_some_and(|failure| failure.contains("answers 404")), "{shape}");
        world.run(200).await;
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_false_404_after_a_restart_moves_no_service() {
    let mut world = World::empty(multiple::config(
        json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two"}]),
    ));
    ["one", "two"].into_iter().for_each(|name| drop(world.add_set(name, Mode::Uniform, 1)));
    world.add(service("web", &[80], &[("azure-load-balancer-configurations", "blue")]));
    world.settle().await;
    world.get("web").annotations.clear();
    deny(&world, "loadbalancers/*");
    world.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn an_address_that_no_list_shows_yet_goes_with_a_service_that_has_turned_internal() {
    for wait in [0, 40] {
        let mut world = World::new(json!({}));
        world.sim.configure(|knobs| knobs.list_lag = Duration::from_secs(20));
        world.add(service("web", &[80], &[]));
        world.run_until(Duration::from_millis(600), |_| false).await;
        assert_eq!(world.writes(), ["PUT publicipaddresses/*"]);
        world.restart();
        annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
        world.run(wait).await;
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_false_404_keeps_no_excluded_machine_in_its_pool() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.machines[1].labels.insert(EXCLUDED, "true");
    deny(&world, "virtualmachinescalesets/*/virtualmachines/*");
    world.settle().await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of([0]));
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_made_anew_under_its_old_node_joins_again() {
    let mut world = World::new(json!({}));
    world.register(world.sim.add_vm("alone", "alone"), None);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.delete_vm(&world.machines[2].vm);
    world.machines[2].vm = world.sim.add_vm("alone", "alone");
    world.settle().await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of(0..3));
}

#[tokio::test(start_paused = true)]
async fn a_subnet_that_our_write_left_failed_is_mended_and_no_other_is() {
    let mut world = World::new(json!({}));
    let mut failure = Some(Fault::FailOperation);
    world.sim.inject(move |call| failure.take_if(|_| call.is_write() && call.shape.contains("subnets")));
    world.add(service("web", &[80], &[INTERNAL, ("azure-pls-create", "true")]));
    world.settle().await;
    world.add(service("other", &[80], &[INTERNAL]));
    world.settle().await;
    world.assert_served(&["web", "other"]);

    world.sim.set_provisioning_state(&network_id("virtualNetworks", "vnet/subnets/ingress"), "Failed");
    world.add(service("edge", &[80], &[INTERNAL, ("azure-load-balancer-internal-subnet", "ingress")]));
    world.writes();
    world.settle().await;
    world.assert_fails("edge", "Failed state");
    assert!(world.writes().iter().all(|write| !write.contains("subnets")));
}

#[tokio::test(start_paused = true)]
async fn the_failed_address_of_a_frozen_service_holds_up_no_other() {
    let mut world = World::new(json!({}));
    world.add(service("frozen", &[80], &[]));
    world.settle().await;
    annotate(world.get("frozen"), "azure-load-balancer-tcp-idle-timeout", "soon");
    world.sim.set_provisioning_state(&address_id("frozen"), "Failed");
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_frontend_is_not_left_behind_for_a_frozen_service_that_only_pins_it() {
    let (mut world, pin) = (World::new(json!({})), ("azure-load-balancer-ipv4", "10.0.100.1"));
    world.add(service("first", &[80], &[INTERNAL, pin]));
    world.add(service("frozen", &[81], &[INTERNAL, pin, ("azure-load-balancer-tcp-idle-timeout", "soon")]));
    world.settle().await;
    world.delete("first");
    world.settle().await;
    world.get("frozen").annotations.clear();
    world.settle().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_token_is_not_taken_for_a_lack_of_rights() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    let ends = Instant::now() + Duration::from_secs(10);
    world.sim.inject(move |call| {
        (call.shape.is_empty() && call.at < ends).then(|| Fault::code(401, "ExpiredAuthenticationToken"))
    });
    world.settle().await;
    assert_eq!(world.sim.get(&address_id("web"))["zones"], json!(["1", "2", "3"]));
}

#[tokio::test(start_paused = true)]
async fn a_shared_frontend_goes_with_its_last_service_even_if_someone_has_removed_the_rules() {
    let (mut world, pin) = (World::new(json!({})), ("azure-load-balancer-ipv4", "10.0.100.1"));
    world.add(service("first", &[80], &[INTERNAL, pin]));
    world.add(service("last", &[81], &[INTERNAL, pin]));
    world.settle().await;
    world.delete("first");
    world.settle().await;
    world.sim.edit(&load_balancer_id("kubernetes-internal"), |balancer| {
        balancer["properties"]["loadBalancingRules"] = json!([])
    });
    world.get("last").annotations.clear();
    world.restart();
    world.settle().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_frontend_that_nothing_ties_to_a_service_is_reported_and_kept() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    let properties = json!({"subnet": {"id": network_id("virtualNetworks", "vnet/subnets/nodes")}, "privateIPAddress": "10.0.100.1"});
    push(
        &world.sim,
        &load_balancer_id("kubernetes-internal"),
        "frontendIPConfigurations",
        json!({"name": name_prefix("gone"), "properties": properties}),
    );
    world.assert_quiet().await;
    assert_eq!(world.orphans, 1);
}

#[tokio::test(start_paused = true)]
async fn a_change_that_takes_two_services_is_made_although_they_back_off_by_turns() {
    let (mut world, pin) = (World::new(json!({})), ("azure-load-balancer-ipv4", "10.0.100.1"));
    let guarded =
        [("azure-allowed-ip-ranges", "203.0.113.0/24"), ("azure-deny-all-except-load-balancer-source-ranges", "true")];
    world.add(service("guarded", &[80], &[&[INTERNAL, pin][..], &guarded].concat()));
    world.add(service("other", &[81], &[INTERNAL, pin]));
    world.settle().await;
    world.sim.inject(|call| {
        (call.is_write() && call.shape.starts_with("networksec") && !call.body.to_string().contains("Deny"))
            .then(|| Fault::code(400, "BadRequest"))
    });
    world.delete("guarded");
    world.run(20).await;
    world.sim.heal();
    world.run(700).await;
    assert!(!world.services.contains_key("guarded") && !world.state().contains("deny"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_taken_out_while_its_join_is_awaited_across_a_check_for_drift_is_put_back() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.run(290).await;
    world.sim.inject(|call| call.shape.contains("operations").then_some(Fault::Delay(Duration::from_secs(30))));
    world.register(world.sim.add_vm("alone", "alone"), None);
    world.run(5).await;
    world.sim.edit(&world.machines[2].vm.nic, |nic| {
        nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = json!([])
    });
    world.sim.edit(&load_balancer_id("kubernetes"), |_| {});
    world.sim.heal();
    world.run(400).await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of(0..3));
}

#[tokio::test(start_paused = true)]
async fn a_false_404_of_a_load_balancer_costs_its_addresses_no_nsg_entry() {
    let mut world = World::new(json!({}));
    world.add(service("unseen", &[80], &[]));
    world.add(service("other", &[80], &[INTERNAL]));
    world.settle().await;
    let address = world.address("unseen");
    world.services.remove("unseen");
    world.reconfigure(json!({"tags": "calls-for=a-write"}));
    let ends = Instant::now() + Duration::from_secs(4);
    world.sim.inject(move |call| {
        let is_denied = !call.is_write() && call.path.ends_with("/loadBalancers/kubernetes") && call.at < ends;
        is_denied.then(|| Fault::code(404, "ResourceNotFound"))
    });
    world.run_while(|world| admits(&world.sim, "198.51.100.9", address, 80)).await;
    assert_eq!(world.sim.get(&nsg_id())["tags"]["calls-for"], "a-write");
}

#[tokio::test(start_paused = true)]
async fn an_address_is_not_published_on_entries_that_a_write_under_way_removes() {
    let mut world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("keeper", &[81], &[]));
    world.add(service("old", &[80], &[("azure-pip-name", "owner")]));
    world.settle().await;
    let is_slow = |call: &azure_ccm_arm_sim::Call| call.method == "PUT" && call.shape.starts_with("networksec");
    world.sim.inject(move |call| is_slow(call).then_some(Fault::Delay(Duration::from_secs(10))));
    world.delete("old");
    world.run(4).await;
    world.add(service("new", &[80], &[("azure-pip-name", "owner")]));
    world.run_while(|world| world.services["new"].published.is_empty() || world.is_reachable("new")).await;
    world.assert_served(&["new"]);
}

#[tokio::test(start_paused = true)]
async fn a_false_404_for_a_resource_that_may_be_too_new_for_the_list_lets_no_service_go() {
    let resources = [("loadbalancers/*", load_balancer_id("kubernetes")), ("networksecuritygroups/*", nsg_id())];
    for (shape, id) in resources {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.sim.hide_from_lists(&id, true);
        world.restart();
        world.run(2).await;
        deny_for(&world, shape, Duration::from_secs(100));
        // The read that follows a write is the first to meet the 404.
        world.get("web").ports[0].port = 81;
        world.run(20).await;
        world.delete("web");
        world.run(5).await;
        world.sim.hide_from_lists(&id, false);
        world.run(60).await;
        assert!(world.services.contains_key("web"), "{shape}");
        world.run(200).await;
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_that_the_last_leader_made_too_late_for_the_list_is_not_made_again() {
    for (name, annotations) in [("kubernetes", &[][..]), ("kubernetes-internal", &[INTERNAL])] {
        let mut world = World::new(by_ip());
        world.sim.configure(|knobs| knobs.if_none_match = IfNoneMatch::Ignored);
        world.add(service("web", &[80], annotations));
        world.settle().await;
        let id = load_balancer_id(name);
        push(&world.sim, &id, "probes", json!({"name": "theirs", "properties": {"protocol": "Tcp", "port": 22}}));
        world.sim.hide_from_lists(&id, true);
        deny_for(&world, "loadbalancers/*", Duration::from_secs(100));
        world.restart();
        world.run(20).await;
        world.sim.hide_from_lists(&id, false);
        world.run(200).await;
        world.assert_served(&["web"]);
        assert!(world.sim.get(&id).to_string().contains("theirs"), "{}", world.state());
    }
}

#[tokio::test(start_paused = true)]
async fn a_search_for_a_refused_change_makes_no_empty_load_balancer() {
    let mut world = World::new(by_ip());
    world.add(service("old", &[80], &[INTERNAL]));
    world.settle().await;
    // The batch is refused, and the write without a change that follows it tells nothing.
    let mut faults = vec![Fault::Reset, Fault::code(400, "BadRequest")];
    world.sim.inject(move |call| match (call.method.as_str(), call.shape.as_str()) {
        ("PUT", "loadbalancers/*") if call.body.to_string().contains("-TCP-") => {
            Some(faults.pop().unwrap_or(Fault::Reset))
        }
        _ => None,
    });
    world.add(service("first", &[81], &[INTERNAL]));
    world.add(service("second", &[82], &[INTERNAL]));
    world.run(5).await;
    world.delete("old");
    world.run(300).await;
    world.delete_all();
    world.run(300).await;
    assert!(world.sim.all("loadBalancers").is_empty(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn false_404s_while_the_nsg_cannot_be_read_do_not_open_a_restored_service() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL, ("azure-load-balancer-ipv4", "10.0.100.1"), RANGE, DENY]));
    world.settle().await;
    let address = world.address("web");
    world.restore("web").stage = Stage::NeedsFinalizer;
    let began = Instant::now();
    world.sim.inject(move |call| match (call.shape.as_str(), (call.at - began).as_secs()) {
        ("loadbalancers/*", ..50) if !call.is_write() => Some(Fault::code(404, "ResourceNotFound")),
        ("networksecuritygroups/*", ..10) => Some(Fault::code(403, "AuthorizationFailed")),
        _ => None,
    });
    world.restart();
    world.run(1).await;
    world.get("web").stage = Stage::Active;
    world.run_while(|world| !admits(&world.sim, "10.0.9.9", address, 80)).await;
    world.run(400).await;
    world.assert_served(&["web"]);
}
