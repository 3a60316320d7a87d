//! No address is lost or changed on an inference.

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::{Fault, network_id};
use azure_ccm_lb::Stage;
use serde_json::json;

use crate::{
    azure::{address_id, members, owners_address},
    services::{INTERNAL, annotate, name_prefix, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn ip_tags_that_are_mistyped_or_refused_cost_no_address() {
    for (value, words) in
        [("RoutingPreference:Internet", "azure-pip-ip-tags"), ("RoutingPreference=Refused", "BadIpTag")]
    {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.settle().await;
        let address = world.address("web");
        world.sim.inject(|call| call.body.to_string().contains("Refused").then(|| Fault::code(400, "BadIpTag")));
        annotate(world.get("web"), "azure-pip-ip-tags", value);
        world.run_while(|world| world.is_reachable("web") && world.address("web") == address).await;
        world.assert_fails("web", words);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_owners_address_that_an_old_release_tagged_outlives_its_service() {
    let mut world = World::new(by_ip());
    let id = network_id("publicIPAddresses", "static-ip");
    owners_address(&world.sim, &id, "203.0.113.7");
    world.sim.edit(&id, |address| {
        address["tags"] = json!({"service": "default/web", "kubernetes-cluster-name": "kubernetes"})
    });
    world.add(service("web", &[80], &[("azure-load-balancer-ipv4", "203.0.113.7")]));
    world.settle().await;
    world.assert_served(&["web"]);
    world.get("web").annotations.clear();
    world.assert_clears().await;
    assert_eq!(world.sim.get(&id)["properties"]["ipAddress"], "203.0.113.7");
}

#[tokio::test(start_paused = true)]
async fn a_switch_that_cannot_be_understood_is_not_read_as_off() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    world.writes();
    annotate(world.get("web"), INTERNAL.0, "yes");
    world.settle().await;
    world.assert_fails("web", "\"true\" or \"false\"");
    assert_eq!(world.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_takeover_keeps_a_shared_private_address_that_is_no_longer_pinned() {
    let mut world = World::new(by_ip());
    let pinned = [INTERNAL, ("azure-load-balancer-ipv4", "10.0.100.1")];
    world.add(service("one", &[80], &pinned));
    world.settle().await;
    world.add(service("two", &[81], &pinned));
    world.settle().await;
    world.get("two").annotations.retain(|key, _| key.ends_with(INTERNAL.0));
    world.assert_quiet().await;
    assert_eq!(world.address("two"), world.address("one"));
}

#[tokio::test(start_paused = true)]
async fn the_last_service_on_a_shared_private_address_keeps_it_when_it_drops_its_pin() {
    let mut world = World::new(by_ip());
    world.add(service("one", &[80], &[INTERNAL]));
    world.settle().await;
    let address = world.address("one");
    world.add(service("two", &[81], &[INTERNAL, ("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    world.delete("one");
    world.settle().await;
    world.get("two").annotations.retain(|key, _| key.ends_with(INTERNAL.0));
    world.settle().await;
    assert_eq!(world.address("two"), address);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_that_was_never_published_goes_when_its_service_turns_internal_across_a_restart() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.get("web").published.clear();
    annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!world.state().contains("address ") && !world.state().contains("nsg "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_takeover_deletes_no_public_ip_of_a_family_that_was_dropped_earlier() {
    let mut world = World::dual_stack(2);
    world.add(service("web", &[80], &[]));
    world.get("web").families = vec![Family::V4, Family::V6];
    world.settle().await;
    world.get("web").families.truncate(1);
    world.get("web").published.truncate(1);
    world.restart();
    world.settle().await;
    assert_eq!(world.sim.all("publicIPAddresses").len(), 2);
    assert!(world.orphans > 0);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn an_ipv4_address_that_an_earlier_release_named_ipv6_is_kept() {
    let mut world = World::dual_stack(2);
    world.add(service("web", &[80], &[]));
    world.get("web").families = vec![Family::V6];
    world.settle().await;
    let id = format!("{}-IPv6", address_id("web"));
    owners_address(&world.sim, &id, "203.0.113.7");
    world.sim.edit(&id, |address| {
        address["tags"] = json!({"k8s-azure-service": "default/web", "k8s-azure-cluster-name": "kubernetes"})
    });
    world.get("web").families = vec![Family::V6, Family::V4];
    world.restart();
    world.settle().await;
    assert_eq!(world.services["web"].published[1].to_string(), "203.0.113.7");
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn an_ipv6_service_that_gains_ipv4_gets_a_public_ip_named_after_that() {
    let mut world = World::dual_stack(2);
    world.add(service("web", &[80], &[]));
    world.get("web").families = vec![Family::V6];
    world.settle().await;
    world.get("web").families.push(Family::V4);
    world.settle().await;
    let id = network_id("publicIPAddresses", &format!("kubernetes-{}-IPv4", name_prefix("web")));
    assert_eq!(world.sim.get(&id)["properties"]["ipAddress"], world.services["web"].published[1].to_string());
}

#[tokio::test(start_paused = true)]
async fn a_member_whose_node_went_unseen_leaves_only_once_its_vm_has() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let both = world.addresses_of([0, 1]);
    let unregistered = world.machines.remove(1);
    world.assert_quiet().await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), both);

    world.sim.remove(&unregistered.vm.id);
    world.run(400).await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of([0]));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_loses_its_finalizer_and_is_deleted_at_once_leaves_nothing() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    for stage in [Stage::NeedsFinalizer, Stage::Active, Stage::NeedsFinalizer] {
        world.get("web").stage = stage;
        world.settle().await;
    }
    world.services.clear();
    world.settle().await;
    assert!(world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());
}
