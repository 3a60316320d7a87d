//! A Service that comes back from a backup with a new UID keeps its address, and takes nothing from another.

use std::net::IpAddr;

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::{Mode, network_id};
use azure_ccm_lb::Stage;
use serde_json::json;

use crate::{
    azure::{address_id, admits, load_balancer_id, nsg_id, owners_address},
    false_404s::deny,
    multiple::{self, ON, with_two_load_balancers},
    security::RANGE,
    services::{INTERNAL, ON_NODES, annotate, name_prefix, service},
    world::{World, by_ip},
};

const TIMEOUT: &str = "azure-load-balancer-tcp-idle-timeout";

#[tokio::test(start_paused = true)]
async fn a_restored_service_takes_its_address_to_the_load_balancer_that_it_asks_for() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[("azure-load-balancer-configurations", "kubernetes")]));
    world.settle().await;
    let address = world.address("web");
    annotate(world.restore("web"), "azure-load-balancer-configurations", "blue");
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.address("web"), address);
    assert!(world.has("balancer blue") && !world.has("balancer kubernetes"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_that_asks_for_other_ip_tags_leaves_nothing_on_the_old_address() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[("azure-dns-label-name", "shop")]));
    world.settle().await;
    annotate(world.restore("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.restart();
    world.run(120).await;
    world.assert_served(&["web"]);
    let [public_ip] = &world.sim.all("publicIPAddresses")[..] else { panic!("{}", world.state()) };
    assert_eq!(public_ip["properties"]["ipTags"][0]["tag"], "Internet");
    assert_eq!(public_ip["properties"]["dnsSettings"]["domainNameLabel"], "shop");
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_predecessors_nsg_rule_under_an_older_name_does_not_hold_a_restored_service_open() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let older_name = format!("{}-TCP-80-Internet", name_prefix("web"));
    world.sim.edit(&nsg_id(), |nsg| nsg["properties"]["securityRules"][0]["name"] = json!(older_name));
    world.restore("web");
    world.restart();
    world.settle().await;
    annotate(world.get("web"), RANGE.0, RANGE.1);
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!admits(&world.sim, "198.51.100.9", world.address("web"), 80), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_that_drops_a_pin_returns_to_its_address_where_that_is() {
    let mut world = with_two_load_balancers();
    owners_address(&world.sim, &azure_ccm_arm_sim::network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("keeper", &[82], &[(ON, "kubernetes"), ("azure-pip-name", "owner")]));
    world.add(service("web", &[80], &[(ON, "blue")]));
    world.settle().await;
    let address = world.address("web");
    world.restore("web").annotations = service("web", &[80], &[("azure-pip-name", "owner")]).annotations;
    world.restart();
    world.settle().await;
    world.get("web").annotations.clear();
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.address("web"), address);
    assert!(world.has("balancer blue rule"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_restored_while_two_load_balancers_serve_it_inherits_both_addresses_of_one() {
    let entries = json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two"}]);
    let mut world = World::empty(multiple::config(entries));
    world.sim.configure(|knobs| knobs.dual_stack = true);
    world.add_set("one", Mode::Uniform, 1);
    world.add_set("two", Mode::Uniform, 1);
    world.add(service("web", &[80], &[(ON, "blue")]));
    world.get("web").families = vec![Family::V4, Family::V6];
    world.settle().await;
    world.sim.refuse_updates(&load_balancer_id("blue"), 400, "BadRequest");
    annotate(world.get("web"), ON, "kubernetes");
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.run_to(|world| world.has("balancer kubernetes rule")).await;
    assert!(world.has("balancer blue rule"), "{}", world.state());

    world.restore("web").annotations.clear();
    world.restart();
    world.sim.restore_updates(&load_balancer_id("blue"));
    world.settle().await;
    world.assert_served(&["web"]);
    // The other pair is left to `prune`, and has been neither moved nor deleted.
    let state = world.state();
    assert_eq!(world.rule_count(), 4, "{state}");
    assert_eq!(world.sim.all("publicIPAddresses").len(), 4, "{state}");
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_stays_on_the_inherited_address_that_has_its_rules() {
    // Either public IP may come first in the order of names.
    for (name, other) in [("web", "other"), ("other", "web")] {
        let mut world = World::new(by_ip());
        world.add(service(name, &[80], &[]));
        world.add(service(other, &[80], &[]));
        world.settle().await;
        let address = world.address(name);
        world.lose(other);
        world.restore(name).ports[0].port = 81;
        world.sim.refuse_updates(&nsg_id(), 400, "BadRequest");
        world.restart();
        world.settle().await;
        // A second public IP that is in use turns out to be a predecessor's too.
        let tag = json!(format!("default/{name}"));
        world.sim.edit(&address_id(other), |document| document["tags"]["k8s-azure-service"] = tag);
        world.restart();
        world.sim.restore_updates(&nsg_id());
        world.settle().await;
        assert_eq!(world.address(name), address);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_gives_up_a_borrowed_address_leaves_the_rules_of_its_restored_owner() {
    for is_deleted in [false, true] {
        let mut world = World::dual_stack(1);
        world.add(service("web", &[80], &[]));
        world.get("web").families = vec![Family::V4, Family::V6];
        world.settle().await;
        let address = world.address("web");
        world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
        world.settle().await;

        world.get("guest").annotations.clear();
        if is_deleted {
            world.delete("guest");
        }
        // A frozen Service does not take its predecessor's rules over, so they have to stay as they are.
        annotate(world.restore("web"), ON_NODES.0, "mistyped");
        world.restart();
        world.settle().await;
        assert_eq!(world.failure("guest"), None);
        assert_eq!(world.rule_count(), if is_deleted { 2 } else { 3 }, "{}", world.state());

        world.get("web").annotations.clear();
        world.settle().await;
        world.assert_served(&["web"]);
        assert_eq!(world.address("web"), address);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_service_that_was_left_an_address_leaves_the_rules_that_its_maker_has_elsewhere() {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "203.0.113.7");
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address)]));
    world.settle().await;
    annotate(world.get("web"), "azure-pip-name", "owner");
    world.settle().await;

    world.get("guest").annotations.clear();
    world.delete("guest");
    annotate(world.restore("web"), ON_NODES.0, "mistyped");
    world.restart();
    world.settle().await;
    assert_eq!(world.failure("guest"), None);
    assert_eq!(world.rule_count(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_came_back_to_its_shared_address_keeps_it_through_a_restore() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web");
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    world.settle().await;
    world.get("web").annotations.clear();
    world.settle().await;
    assert_eq!(world.address("web"), address);

    world.restore("web");
    world.restart();
    world.settle().await;
    world.assert_served(&["web", "guest"]);
    assert_eq!(world.address("web"), address);
    world.assert_clears().await;
}

/// `web` is restored with the wish to move to `blue`. A second public IP, which has never been used, is tagged for it too.
async fn with_an_unused_public_ip_and_a_move(has_nsg_entries: bool) -> (World, IpAddr) {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    if !has_nsg_entries {
        annotate(world.get("web"), "azure-disable-load-balancer-nsg-rule", "true");
    }
    world.add(service("other", &[80], &[(ON, "blue")]));
    world.settle().await;
    let address = world.address("web");
    let unused = network_id("publicIPAddresses", &format!("kubernetes-a{}", "0".repeat(31)));
    owners_address(&world.sim, &unused, "198.51.100.7");
    world.sim.edit(&unused, |document| document["tags"] = json!({"k8s-azure-service": "default/web"}));
    annotate(world.restore("web"), ON, "blue");
    world.restart();
    (world, address)
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_that_moves_keeps_the_address_that_was_in_use() {
    for is_restarted in [false, true] {
        // A process that saw the address in use needs no NSG entry to tell it from the other.
        let (mut world, address) = with_an_unused_public_ip_and_a_move(is_restarted).await;
        world.run_to(|world| !world.has("balancer kubernetes rule")).await;
        if is_restarted {
            world.restart();
        }
        world.settle().await;
        assert!(world.is_served("web"), "{}", world.state());
        assert_eq!(world.address("web"), address, "restarted: {is_restarted}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_keeps_the_address_that_is_in_use_on_a_load_balancer_that_answers_404() {
    let (mut world, address) = with_an_unused_public_ip_and_a_move(false).await;
    deny(&world, load_balancer_id("kubernetes"), 4);
    world.settle().await;
    assert!(world.is_served("web"), "{}", world.state());
    assert_eq!(world.address("web"), address);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_restored_with_its_status_keeps_the_private_address_that_azure_chose() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    let address = world.address("web");
    world.restore("web").published = vec![address];
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!((world.address("web"), world.orphans), (address, 0));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_that_is_restored_with_its_status_keeps_its_address_and_its_port_from_a_neighbour() {
    let mut losses = Vec::new();
    for neighbours_port in [81, 80] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[INTERNAL]));
        world.settle().await;
        let address = world.address("web");
        world.add(service("neighbour", &[81], &[INTERNAL, ("azure-load-balancer-ipv4", &address.to_string())]));
        world.settle().await;
        world.restart();
        for (number, service) in world.services.values_mut().enumerate() {
            service.uid = format!("0badcafe-0000-4000-8000-0000000{number}0000").as_str().into();
        }
        annotate(world.get("web"), TIMEOUT, "soon");
        world.get("neighbour").stage = Stage::NeedsFinalizer;
        world.settle().await;
        world.get("neighbour").stage = Stage::Active;
        world.get("neighbour").ports[0].port = neighbours_port;
        world.settle().await;
        annotate(world.get("web"), TIMEOUT, "5");
        world.settle().await;
        if !world.is_served("web") || world.address("web") != address {
            losses.push(neighbours_port);
        }
    }
    assert_eq!(losses, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_service_can_drop_a_pin_and_ask_for_ip_tags_that_its_predecessors_public_ip_lacks() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.add(service("other", &[81], &[]));
    world.settle().await;
    let pinned = world.address("other");
    annotate(world.restore("web"), "azure-load-balancer-ipv4", &pinned.to_string());
    world.settle().await;
    world.delete("other");
    world.settle().await;
    world.get("web").annotations.clear();
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.settle().await;
    world.assert_served(&["web"]);
    let [only] = &world.sim.all("publicIPAddresses")[..] else { panic!("{}", world.state()) };
    assert_eq!(only["properties"]["ipTags"][0]["tag"], "Internet");
}

/// `web` on port 80, and so many guests on its address, from port 81 on, that the tag has no room for the last ones.
async fn with_full_tag() -> (World, Vec<String>) {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let pin = world.address("web").to_string();
    let guests: Vec<_> = (0..6).map(|number| format!("{number}-{}", "guest".repeat(10))).collect();
    for (guest, port) in guests.iter().zip(81..) {
        world.add(service(guest, &[port], &[("azure-load-balancer-ipv4", &pin)]));
        world.settle().await;
    }
    assert!(!world.sim.all("publicIPAddresses")[0]["tags"].to_string().contains(&guests[5]));
    (world, guests)
}

#[tokio::test(start_paused = true)]
async fn a_stranger_gets_no_port_of_a_service_that_a_full_tag_names_and_that_is_restored_late() {
    for (stage, timeout) in [(Stage::Active, "4"), (Stage::NeedsFinalizer, "4"), (Stage::Active, "soon")] {
        let (mut world, guests) = with_full_tag().await;
        let address = world.address("web");
        let mut late = world.lose(&guests[0]);
        let stranger = "stranger".repeat(7);
        world.add(service(&stranger, &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
        world.restore(&guests[5]);
        world.restart();
        world.run(120).await;
        assert!(!world.is_served(&stranger), "{}", world.state());

        late.uid = "0badcaf0-0000-4000-8000-000000000010".into();
        late.published.clear();
        late.stage = stage;
        annotate(&mut late, TIMEOUT, timeout);
        world.add(late);
        world.run(120).await;
        world.get(&guests[0]).stage = Stage::Active;
        annotate(world.get(&guests[0]), TIMEOUT, "4");
        world.run(120).await;
        world.assert_served(&["web", &guests[0], &guests[5]]);
        assert!(!world.is_served(&stranger), "{}", world.state());
    }
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_that_a_full_tag_did_not_name_gets_its_port_although_the_tag_has_room_by_now() {
    let (mut world, guests) = with_full_tag().await;
    let mut late = world.lose(&guests[0]);
    world.restore(&guests[5]);
    world.restart();
    for guest in &guests[1..5] {
        world.delete(guest);
    }
    world.run(120).await;
    late.uid = "0badcaf0-0000-4000-8000-000000000010".into();
    late.published.clear();
    world.add(late);
    world.run(120).await;
    world.assert_served(&["web", &guests[0], &guests[5]]);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_does_not_hold_up_the_restore_of_one_that_a_full_tag_does_not_name() {
    for is_restored_too in [false, true] {
        let (mut world, guests) = with_full_tag().await;
        if is_restored_too {
            world.restore(&guests[0]).uid = "0badcaf0-0000-4000-8000-000000000010".into();
        }
        annotate(world.get(&guests[0]), TIMEOUT, "soon");
        world.restore(&guests[5]);
        world.restart();
        world.run(120).await;
        world.assert_served(&[&guests[5]]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_port_without_a_rule_does_not_hold_up_the_restore_of_a_service_that_a_full_tag_does_not_name() {
    let (mut world, guests) = with_full_tag().await;
    world.get(&guests[0]).ports[0].port = 86;
    world.get(&guests[0]).annotations.insert("service.beta.kubernetes.io/port_86_no_lb_rule".into(), "true".into());
    world.settle().await;
    world.restore(&guests[5]);
    world.restart();
    world.run(120).await;
    world.assert_served(&[&guests[5]]);
}

#[tokio::test(start_paused = true)]
async fn services_that_share_an_address_are_all_restored_although_its_tag_has_no_room_for_some() {
    let (mut world, guests) = with_full_tag().await;
    let address = world.address("web");
    let names: Vec<_> = guests.iter().map(String::as_str).chain(["web"]).collect();
    for (number, name) in names.iter().enumerate() {
        world.restore(name).uid = format!("0badcaf{number}-0000-4000-8000-000000000010").as_str().into();
    }
    world.restart();
    world.settle().await;
    world.assert_served(&names);
    assert!(names.iter().all(|name| world.address(name) == address));
    world.assert_quiet().await;
    for name in names {
        world.delete(name);
    }
    world.settle().await;
    assert!(world.sim.all("loadBalancers").is_empty(), "{}", world.state());
    assert!(world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());
}
