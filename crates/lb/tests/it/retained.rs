//! `azure-pip-retain` makes a managed public IP the user's, where it would have been deleted.

use std::net::IpAddr;

use azure_ccm_arm_sim::Fault;
use serde_json::json;

use crate::{
    azure::{add_owners_pool, address_id, admits},
    services::{INTERNAL, annotate, name_prefix, service},
    world::{World, by_ip},
};

const RETAIN: (&str, &str) = ("azure-pip-retain", "true");

fn public_ip_name() -> String {
    format!("kubernetes-{}", name_prefix("web"))
}

#[track_caller]
fn assert_is_the_users(world: &World) {
    assert_eq!(
        world.sim.get(&address_id("web"))["tags"],
        json!({"k8s-azure-retained-from": "default/web"}),
        "{}",
        world.state()
    );
    assert_eq!(world.retained, [public_ip_name()]);
}

#[tokio::test(start_paused = true)]
async fn the_address_outlasts_its_service_even_with_a_mistyped_value_and_can_be_taken_up_again() {
    for value in ["true", "yes"] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[("azure-dns-label-name", "shop")]));
        world.settle().await;
        let address = world.address("web");
        annotate(world.get("web"), RETAIN.0, value);
        world.delete("web");
        world.restart();
        world.settle().await;
        assert!(world.services.is_empty(), "{:?}", world.failure("web"));
        assert_is_the_users(&world);
        assert!(!admits(&world.sim, "198.51.100.9", address, 80));
        assert_eq!(world.orphans, 0);

        world.add(service("next", &[80], &[("azure-pip-name", &public_ip_name())]));
        world.settle().await;
        assert_eq!(world.address("next"), address);
        world.delete("next");
        world.settle().await;
        assert_eq!(world.sim.get(&address_id("web"))["properties"]["dnsSettings"]["domainNameLabel"], "shop");
    }
}

#[tokio::test(start_paused = true)]
async fn the_address_outlasts_a_move() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(world.address("web").to_string().starts_with("10."));
    assert_is_the_users(&world);
    world.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_shares_the_address_keeps_it_and_does_not_take_it_along() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    world.add(service("other", &[81], &[("azure-pip-name", &public_ip_name())]));
    world.settle().await;
    world.delete("web");
    world.run_while(|world| world.is_reachable("other")).await;
    world.delete("other");
    world.settle().await;
    assert!(world.services.is_empty());
    assert_is_the_users(&world);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_stays_on_a_last_frontend_is_retained_too() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    add_owners_pool(&world.sim);
    world.delete("web");
    world.settle().await;
    assert!(world.services.is_empty());
    assert_is_the_users(&world);
}

#[tokio::test(start_paused = true)]
async fn other_ip_tags_do_not_replace_the_address() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.assert_quiet().await;
    assert!(world.warnings("web")[0].starts_with("IPTagsKept"));
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_is_not_reported_as_retained_while_azure_does_not_take_the_write() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[("azure-pip-retain", "true")]));
    world.settle().await;
    world.sim.inject(|call| {
        let writes_public_ip = call.is_write() && call.shape == "publicipaddresses/*";
        writes_public_ip.then(|| Fault::code(401, "ExpiredAuthenticationToken"))
    });
    world.delete("web");
    world.settle().await;
    assert_eq!(world.retained, [""; 0]);
    world.sim.heal();
    world.run(400).await;
    assert_eq!(world.retained.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_its_handover_left_failed_is_repaired_for_the_next_service() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    let address = world.address("web");
    world.sim.inject(|call| (call.is_write() && call.shape == "publicipaddresses/*").then_some(Fault::FailOperation));
    world.delete("web");
    world.settle().await;
    assert_eq!(world.sim.get(&address_id("web"))["properties"]["provisioningState"], "Failed");

    world.sim.heal();
    world.add(service("next", &[80], &[("azure-pip-name", &public_ip_name())]));
    world.restart();
    world.settle().await;
    world.assert_served(&["next"]);
    assert_eq!(world.address("next"), address);
    assert_eq!(world.sim.get(&address_id("web"))["tags"], json!({"k8s-azure-retained-from": "default/web"}));
}

#[tokio::test(start_paused = true)]
async fn a_service_does_not_retain_another_services_address_that_it_only_publishes() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    world.add(service("guest", &[81], &[RETAIN, ("azure-additional-public-ips", &address)]));
    world.settle().await;
    assert_eq!(world.get("guest").published.len(), 2);

    // A frozen Service keeps its status, although it no longer names the address.
    world.get("guest").annotations.clear();
    annotate(world.get("guest"), RETAIN.0, "mistyped");
    world.restart();
    world.settle().await;
    world.delete("web");
    world.settle().await;
    assert!(world.sim.get(&address_id("web")).is_null(), "{}", world.state());
}

/// `web` has retained its address by turning internal, and has then perhaps returned to it. Gives that address.
async fn with_a_retained_address(returns: bool) -> (World, IpAddr) {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    let address = world.address("web");
    annotate(world.get("web"), INTERNAL.0, "true");
    world.settle().await;
    assert_is_the_users(&world);
    if returns {
        annotate(world.get("web"), INTERNAL.0, "false");
        world.settle().await;
        assert_eq!(world.address("web"), address);
    }
    (world, address)
}

#[tokio::test(start_paused = true)]
async fn a_service_that_has_returned_to_its_retained_address_keeps_it_through_restores() {
    let (mut world, address) = with_a_retained_address(true).await;
    for uid in ["0badcafe-0000-4000-8000-000000000010", "0badcafe-0000-4000-8000-000000000020"] {
        world.restore("web").uid = uid.into();
        world.restart();
        world.settle().await;
        world.assert_served(&["web"]);
        assert_eq!(world.address("web"), address);
        world.assert_quiet().await;
    }
    world.delete("web");
    world.settle().await;
    assert_is_the_users(&world);
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_does_not_take_a_retained_address_that_it_had_left() {
    let (mut world, address) = with_a_retained_address(false).await;
    world.add(service("heir", &[80], &[("azure-pip-name", &public_ip_name())]));
    world.settle().await;
    world.restore("heir").uid = "0badcafe-0000-4000-8000-000000000020".into();
    annotate(world.restore("web"), INTERNAL.0, "false");
    world.get("web").created = 0;
    world.restart();
    world.settle().await;
    world.assert_served(&["web", "heir"]);
    assert_eq!([world.address("heir") == address, world.address("web") == address], [true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_neighbour_on_another_port_does_not_keep_a_restored_service_from_its_retained_address() {
    for is_neighbour_served_first in [false, true] {
        let (mut world, address) = with_a_retained_address(true).await;
        world.restore("web");
        world.restart();
        world.add(service("guest", &[81], &[("azure-pip-name", &public_ip_name())]));
        world.settle().await;
        world.restore("web").uid = "0badcafe-0000-4000-8000-000000000010".into();
        world.restore("guest").uid = "0badcafe-0000-4000-8000-000000000020".into();
        let web = world.services.remove("web").unwrap();
        world.restart();
        if is_neighbour_served_first {
            world.settle().await;
        }
        world.services.insert("web".into(), web);
        world.settle().await;
        world.assert_served(&["web", "guest"]);
        assert_eq!([world.address("web"), world.address("guest")], [address; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_false_404_for_the_load_balancer_does_not_cost_a_restored_service_its_retained_address() {
    let (mut world, address) = with_a_retained_address(true).await;
    world.restore("web");
    world.restart();
    world.sim.inject(|call| match call.kind().as_str() {
        "GET loadbalancers/*" => Some(Fault::code(404, "ResourceNotFound")),
        "GET loadbalancers" => Some(Fault::Raw(200, Vec::new(), json!({"value": []}).to_string())),
        _ => None,
    });
    world.run(2).await;
    world.sim.heal();
    world.settle().await;
    assert_eq!(world.address("web"), address);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_restored_with_another_port_leaves_no_rule_on_its_retained_address() {
    for is_deleted_at_once in [false, true] {
        let (mut world, _) = with_a_retained_address(true).await;
        world.restore("web").ports = service("web", &[8080], &[]).ports;
        world.restart();
        if !is_deleted_at_once {
            world.settle().await;
        }
        world.delete("web");
        world.run(200).await;
        assert_is_the_users(&world);
        assert!(world.sim.all("loadBalancers").is_empty(), "{is_deleted_at_once}: {}", world.state());
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_namesake_does_not_take_a_retained_address_for_a_rule_that_its_heir_left() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[RETAIN]));
    world.settle().await;
    let address = world.address("web");
    world.delete("web");
    world.settle().await;
    world.add(service("heir", &[80], &[("azure-pip-name", &public_ip_name())]));
    world.settle().await;
    world.restore("heir").ports = service("heir", &[8080], &[]).ports;
    world.settle().await;
    world.add(service("web", &[80], &[]));
    world.get("web").uid = "0badcafe-0000-4000-8000-000000000010".into();
    world.settle().await;
    assert_ne!(world.address("web"), address);
}

#[tokio::test(start_paused = true)]
async fn a_shared_address_is_retained_for_a_service_that_left_it_first() {
    let mut world = World::new(json!({"tags": "team=shop", "systemTags": "team"}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.add(service("guest", &[81], &[RETAIN, ("azure-pip-name", &public_ip_name())]));
    world.settle().await;
    world.delete("guest");
    world.settle().await;
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.assert_quiet().await;
    assert_eq!(world.sim.get(&address_id("web"))["tags"]["k8s-azure-retain-for"], "default/guest");

    world.delete("web");
    world.settle().await;
    assert!(world.services.is_empty());
    let tags = json!({"team": "shop", "k8s-azure-retained-from": "default/web"});
    assert_eq!(world.sim.get(&address_id("web"))["tags"], tags);
    assert_eq!(world.retained, [public_ip_name()]);
}

#[tokio::test(start_paused = true)]
async fn a_shared_address_is_retained_for_a_service_that_came_when_its_tag_was_full() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let name = public_ip_name();
    let pin = ("azure-pip-name", name.as_str());
    let guests: Vec<_> = (0..6).map(|number| format!("{number}-{}", "guest".repeat(10))).collect();
    for (guest, port) in guests.iter().zip(81..) {
        world.add(service(guest, &[port], &[pin]));
        world.settle().await;
    }
    let last = guests.last().unwrap();
    assert!(!world.sim.get(&address_id("web"))["tags"].to_string().contains(last));
    annotate(world.get(last), RETAIN.0, RETAIN.1);
    world.settle().await;
    world.assert_quiet().await;
    for name in guests.iter().rev().map(String::as_str).chain(["web"]) {
        world.delete(name);
        world.settle().await;
    }
    assert_is_the_users(&world);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_returns_to_its_retained_address_is_told_that_it_keeps_its_ip_tags() {
    let (mut world, address) = with_a_retained_address(false).await;
    world.get("web").annotations.clear();
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.settle().await;
    assert_eq!(world.address("web"), address);
    let warnings = world.warnings("web");
    let warning = warnings.iter().find(|warning| warning.starts_with("IPTagsKept")).unwrap();
    assert!(!warning.contains("enableIPTagMutationForExistingPublicIP"), "that key leaves a retained address alone");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_a_guest_retained_while_its_maker_pinned_it_stays_the_makers_through_a_restore() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web");
    annotate(world.get("web"), "azure-pip-name", &public_ip_name());
    world.add(service("guest", &[81], &[RETAIN, ("azure-pip-name", &public_ip_name())]));
    world.settle().await;
    world.delete("guest");
    world.settle().await;
    world.get("web").annotations.clear();
    world.settle().await;
    assert_eq!(world.address("web"), address);

    world.restore("web");
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.address("web"), address);
}
