//! Addresses that a Service had in passing, and their NSG entries, are neither left behind nor in its way.

use std::time::Duration;

use azure_ccm_arm_sim::{Call, Fault, json::retain, network_id};
use azure_ccm_lb::Stage;
use serde_json::json;

use crate::{
    azure::{admits, load_balancer_id, nsg_id, owners_address, push},
    multiple::ON,
    multiple::with_two_load_balancers,
    security::{DENY, RANGE},
    services::{INTERNAL, annotate, name_prefix, service},
    world::{World, by_ip},
};

const ADDRESS: &str = "203.0.113.7";
const PIN: (&str, &str) = ("azure-pip-name", "owner");

fn with_owners_address() -> World {
    let world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), ADDRESS);
    world
}

fn has_entries(world: &World) -> bool {
    world.sim.get(&nsg_id()).to_string().contains(&format!("\"{ADDRESS}\""))
}

fn refuse_writes_with(world: &World, text: String) {
    world.sim.inject(move |call| call.body.to_string().contains(&text).then(|| Fault::code(400, "BadRequest")));
}

fn make_internal(world: &mut World, name: &str) {
    world.get(name).annotations.clear();
    annotate(world.get(name), INTERNAL.0, INTERNAL.1);
}

#[tokio::test(start_paused = true)]
async fn a_neighbour_that_is_deleted_leaves_the_frontend_that_ties_entries_to_a_service() {
    let mut world = with_owners_address();
    refuse_writes_with(&world, "-TCP-".into());
    world.add(service("web", &[80], &[PIN, RANGE, DENY]));
    world.add(service("neighbour", &[81], &[PIN, ("azure-allowed-ip-ranges", "mistyped")]));
    world.settle().await;
    assert!(has_entries(&world));

    make_internal(&mut world, "web");
    world.delete("neighbour");
    world.restart();
    world.settle().await;
    world.restart();
    world.sim.heal();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_moves_away_leaves_its_frontend_to_a_neighbour_that_has_entries_on_it() {
    let mut world = with_owners_address();
    world.add(service("web", &[80], &[PIN]));
    world.settle().await;
    refuse_writes_with(&world, name_prefix("neighbour"));
    world.add(service("neighbour", &[81], &[PIN, RANGE]));
    world.settle().await;
    make_internal(&mut world, "web");
    world.run(400).await;
    assert!(has_entries(&world));

    make_internal(&mut world, "neighbour");
    world.restart();
    world.sim.heal();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_an_additional_address_that_was_never_published_go_with_the_service() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    annotate(world.get("web"), "azure-additional-public-ips", ADDRESS);
    world.run_to(has_entries).await;
    assert_eq!(world.services["web"].published.len(), 1);
    world.restart();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn entries_on_an_unpublished_frontend_do_not_keep_a_service_from_moving_on() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    refuse_writes_with(&world, "-TCP-".into());
    [INTERNAL, RANGE, DENY].into_iter().for_each(|(key, value)| annotate(world.get("web"), key, value));
    world.settle().await;
    assert!(world.state().contains("kubernetes-internal frontend"), "{}", world.state());

    make_internal(&mut world, "web");
    annotate(world.get("web"), ON, "blue");
    world.sim.heal();
    world.run(400).await;
    assert!(world.state().contains("blue-internal rule"), "{}", world.state());
    world.assert_served(&["web"]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_drops_its_pin_unseen_leaves_an_inherited_address_to_its_owner() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web");
    world.restore("web");
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    assert_eq!(world.address("guest"), address);

    world.restart();
    world.get("guest").annotations.clear();
    world.settle().await;
    world.assert_served(&["web", "guest"]);
    assert_eq!([world.address("web") == address, world.address("guest") == address], [true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_service_returns_to_its_address_while_the_one_that_borrowed_it_leaves() {
    let mut world = with_owners_address();
    world.add(service("web", &[80], &[]));
    world.add(service("other", &[80], &[]));
    world.settle().await;
    let address = world.address("web");
    // The guest waits for the port, and so gets a frontend of its own name once the owner has left.
    world.add(service("guest", &[80], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    annotate(world.get("web"), PIN.0, PIN.1);
    world.settle().await;
    assert_eq!(world.address("guest"), address);

    world.get("guest").annotations.clear();
    world.get("guest").ports[0].port = 81;
    world.get("web").annotations.clear();
    world.settle().await;
    world.assert_served(&["web", "guest"]);
    assert_ne!(world.address("web"), world.address("guest"));
    world.assert_clears().await;
}

/// The next write of the load balancer `name` takes effect, and every read of it then fails.
fn fail_reads_after_a_write(world: &World, name: &'static str) {
    let path_end = format!("/loadbalancers/{name}");
    fail_reads_after_a_write_of(world, move |call| call.path.to_lowercase().ends_with(&path_end));
}

fn fail_reads_after_a_write_of(world: &World, is_affected: impl Fn(&Call) -> bool + Send + 'static) {
    let mut is_written = false;
    world.sim.inject(move |call| {
        let is_of_it = is_affected(call);
        is_written |= is_of_it && call.is_write();
        (is_of_it && is_written && !call.is_write()).then(|| Fault::code(500, "InternalServerError"))
    });
}

#[tokio::test(start_paused = true)]
async fn a_frontend_outlasts_the_entries_that_are_kept_for_an_unread_write_of_another_load_balancer() {
    let mut world = World::new(by_ip());
    fail_reads_after_a_write(&world, "kubernetes");
    world.add(service("web", &[80], &[RANGE, DENY]));
    world.settle().await;
    annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    world.run_to(|world| world.state().contains("kubernetes-internal rule")).await;
    world.delete("web");
    world.settle().await;
    world.restart();
    world.sim.heal();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn no_entry_is_made_for_a_frontend_that_an_unread_write_has_removed() {
    let mut world = with_owners_address();
    world.add(service("keeper", &[82], &[]));
    world.add(service("going", &[81], &[PIN]));
    world.settle().await;
    fail_reads_after_a_write(&world, "kubernetes");
    world.delete("going");
    world.settle().await;
    world.add(service("web", &[80], &[PIN, RANGE, DENY]));
    world.settle().await;
    assert!(!has_entries(&world), "{}", world.state());
    world.sim.heal();
    world.run(400).await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_gets_its_old_address_back_when_the_last_service_on_it_goes() {
    for has_published_the_new_one in [false, true] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.settle().await;
        let address = world.address("web");
        world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
        world.settle().await;
        make_internal(&mut world, "web");
        world.settle().await;
        if !has_published_the_new_one {
            world.get("web").published = vec![address];
        }
        annotate(world.get("web"), INTERNAL.0, "mistyped");
        world.restart();
        world.delete("guest");
        world.settle().await;
        assert!(!world.services.contains_key("guest"), "{:?}", world.failure("guest"));
        assert!(world.state().contains("k8s-azure-service=default/web"), "{}", world.state());

        make_internal(&mut world, "web");
        world.settle().await;
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_is_not_let_go_while_an_unread_write_may_have_put_it_in_a_tag() {
    let mut world = World::new(by_ip());
    world.add(service("keeper", &[82], &[]));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let pin = world.address("web").to_string();
    let typo = ("azure-disable-load-balancer-floating-ip", "mistyped");
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &pin), typo]));
    world.settle().await;
    fail_reads_after_a_write_of(&world, |call| call.shape.starts_with("publicipaddresses"));
    world.delete("web");
    world.run_to(|world| world.state().contains("k8s-azure-service=default/guest")).await;
    world.delete("guest");
    world.settle().await;
    world.sim.heal();
    world.run(400).await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn no_entry_is_made_for_a_frontend_that_the_services_own_unread_write_has_removed() {
    let mut world = with_owners_address();
    world.add(service("keeper", &[82], &[]));
    world.add(service("web", &[80], &[PIN]));
    world.settle().await;
    fail_reads_after_a_write(&world, "kubernetes");
    world.delete("web");
    world.settle().await;
    assert!(!has_entries(&world), "{}", world.state());

    // It had turned into a ClusterIP Service, which wiped its status, and now turns back.
    let web = world.get("web");
    web.stage = Stage::Active;
    web.published.clear();
    world.settle().await;
    assert!(!has_entries(&world), "{}", world.state());
    world.sim.heal();
    world.run(400).await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn an_unpublished_service_that_admits_nobody_keeps_its_deny_rule_while_its_write_is_unread() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL, ("azure-allowed-ip-ranges", "mistyped"), DENY]));
    world.settle().await;
    let address = world.address("web");
    world.get("web").published.clear();
    // The write that removes this probe leaves the Service's rules in place.
    let probe =
        json!({"name": format!("{}-TCP-81", name_prefix("web")), "properties": {"protocol": "Tcp", "port": 81}});
    push(&world.sim, &load_balancer_id("kubernetes-internal"), "probes", probe);
    fail_reads_after_a_write(&world, "kubernetes-internal");
    world.restart();
    world.run_while(|world| !admits(&world.sim, "10.0.9.9", address, 80)).await;
}

#[tokio::test(start_paused = true)]
async fn a_shared_private_address_stays_for_a_service_that_cannot_get_its_removed_rule_back() {
    const SHARED: (&str, &str) = ("azure-load-balancer-ipv4", "10.0.100.1");
    for is_frozen in [false, true] {
        let mut world = World::new(by_ip());
        world.add(service("first", &[80], &[INTERNAL, SHARED]));
        world.settle().await;
        world.add(service("web", &[81], &[INTERNAL, SHARED]));
        world.settle().await;
        if is_frozen {
            annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "mistyped");
        }
        refuse_writes_with(&world, r#""frontendPort":81"#.into());
        let id = load_balancer_id("kubernetes-internal");
        world.sim.edit(&id, |document| {
            retain(&mut document["properties"]["loadBalancingRules"], |rule| rule["properties"]["frontendPort"] != 81);
        });
        world.run(400).await;
        world.delete("first");
        world.run(120).await;
        assert!(!world.services.contains_key("first"));
        assert!(json!(world.sim.all("loadBalancers")).to_string().contains(SHARED.1), "{}", world.state());
        world.sim.heal();
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_status_keeps_an_address_whose_entries_nothing_else_ties_to_the_service() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL, RANGE, DENY]));
    world.settle().await;
    world.sim.refuse_updates(&nsg_id(), 400, "BadRequest");
    make_internal(&mut world, "web");
    annotate(world.get("web"), "azure-load-balancer-ipv4", "10.0.100.1");
    world.settle().await;
    world.restart();
    world.sim.restore_updates(&nsg_id());
    world.settle().await;
    assert_eq!(world.address("web").to_string(), "10.0.100.1");
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_last_frontend_without_rules_stays_for_a_restored_service_that_pins_its_private_address() {
    const PINNED: &str = "10.0.100.1";
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL, ("azure-load-balancer-ipv4", PINNED)]));
    world.settle().await;
    world.restore("web");
    let id = load_balancer_id("kubernetes-internal");
    world.sim.edit(&id, |document| document["properties"]["loadBalancingRules"] = json!([]));
    refuse_writes_with(&world, r#""frontendPort":80"#.into());
    world.restart();
    world.add(service("other", &[81], &[INTERNAL]));
    world.run_while(|world| world.sim.get(&id).to_string().contains(PINNED)).await;
    world.assert_served(&["other"]);
    world.sim.heal();
    world.run(400).await;
    world.assert_served(&["web", "other"]);
}

#[tokio::test(start_paused = true)]
async fn a_frontend_without_rules_stays_for_as_long_as_a_frozen_service_pins_its_private_address() {
    const PINNED: (&str, &str) = ("azure-load-balancer-ipv4", "10.0.100.1");
    let id = load_balancer_id("kubernetes-internal");
    let has_frontend = |world: &World| world.sim.get(&id).to_string().contains(PINNED.1);
    let mut lost = Vec::new();
    for has_neighbour in [false, true] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[INTERNAL, PINNED]));
        if has_neighbour {
            world.add(service("neighbour", &[82], &[INTERNAL, PINNED]));
        }
        world.settle().await;
        annotate(world.restore("web"), INTERNAL.0, "yes!");
        world.sim.edit(&id, |document| {
            let properties = &mut document["properties"];
            retain(&mut properties["loadBalancingRules"], |rule| rule["properties"]["frontendPort"] != 80);
            retain(&mut properties["probes"], |probe| !probe["name"].as_str().unwrap().ends_with("-80"));
        });
        world.restart();
        if has_neighbour {
            world.delete("neighbour");
        }
        world.add(service("other", &[81], &[INTERNAL]));
        world.settle().await;
        if !has_frontend(&world) {
            lost.push(has_neighbour);
        }

        world.get("web").annotations = service("web", &[80], &[INTERNAL]).annotations;
        world.settle().await;
        world.assert_served(&["web", "other"]);
        assert!(!has_frontend(&world), "{}", world.state());
        world.assert_clears().await;
    }
    assert_eq!(lost, [false; 0]);
}

#[tokio::test(start_paused = true)]
async fn new_sources_make_no_first_entry_for_a_public_address_that_an_unread_write_has_left() {
    let mut world = with_owners_address();
    world.sim.refuse_updates(&nsg_id(), 400, "BadRequest");
    world.add(service("web", &[80], &[PIN]));
    world.settle().await;
    fail_reads_after_a_write(&world, "kubernetes");
    world.get("web").annotations.clear();
    world.settle().await;

    [RANGE, DENY].into_iter().for_each(|(key, value)| annotate(world.get("web"), key, value));
    world.sim.restore_updates(&nsg_id());
    world.run(400).await;
    world.restart();
    world.sim.heal();
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!has_entries(&world), "{}", world.state());
}

/// `web` has retained its public IP, and is a load balancer again. It finds the public IP by its name, with no tag of the cluster's.
async fn with_a_service_back_on_its_retained_address() -> World {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[("azure-pip-retain", "true")]));
    world.settle().await;
    world.delete("web");
    world.settle().await;
    world.add(service("web", &[80], &[RANGE, DENY]));
    world
}

#[tokio::test(start_paused = true)]
async fn the_first_entries_of_a_retained_address_go_with_a_service_that_is_deleted_unseen() {
    let mut world = with_a_service_back_on_its_retained_address().await;
    world.run_to(|world| world.has("nsg ")).await;
    world.delete("web");
    world.restart();
    world.settle().await;
    assert!(world.services.is_empty() && !world.has("nsg "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_a_retained_address_go_although_its_service_moves_across_a_restart() {
    let mut world = with_a_service_back_on_its_retained_address().await;
    world.settle().await;
    world.sim.inject(|call| (call.kind() == "PUT networksecuritygroups/*").then(|| Fault::code(503, "Unavailable")));
    make_internal(&mut world, "web");
    world.run(60).await;
    world.restart();
    world.sim.heal();
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!world.has("nsg "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_shared_last_frontend_goes_although_the_next_comes_just_as_its_last_user_moves_away() {
    const PINNED: (&str, &str) = ("azure-load-balancer-ipv4", "10.0.100.1");
    let id = load_balancer_id("kubernetes-internal");
    let mut world = World::new(by_ip());
    world.add(service("maker", &[82], &[INTERNAL, PINNED]));
    world.settle().await;
    world.add(service("web", &[80], &[INTERNAL, PINNED, RANGE, DENY]));
    world.delete("maker");
    push(&world.sim, &id, "backendAddressPools", json!({"name": "owners", "properties": {}}));
    world.settle().await;
    let next = name_prefix("next");
    world.sim.inject(move |call| match call.kind().as_str() {
        "PUT networksecuritygroups/*" => Some(Fault::Delay(Duration::from_secs(5))),
        "PUT loadbalancers/*" if call.body.to_string().contains(&next) => Some(Fault::Delay(Duration::from_secs(25))),
        _ => None,
    });
    world.get("web").annotations.clear();
    world.run_to(|world| world.sim.get(&id)["properties"]["loadBalancingRules"] == json!([])).await;
    world.add(service("next", &[81], &[INTERNAL]));
    world.run(400).await;
    world.assert_served(&["web", "next"]);
    assert!(!world.sim.get(&id).to_string().contains(PINNED.1), "{}", world.state());
}
