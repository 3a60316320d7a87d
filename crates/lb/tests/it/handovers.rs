//! One Service goes while another, which has its name or wants its address, is held up.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, json::retain, network_id};
use azure_ccm_lb::Stage;
use serde_json::json;

use crate::{
    azure::{address_id, admits, children, load_balancer_id, nsg_id, owners_address},
    security::{DENY, RANGE},
    services::{INTERNAL, ON_NODES, annotate, name_prefix, service},
    world::{World, by_ip},
};

const PIN: (&str, &str) = ("azure-pip-name", "owner");

/// `old` has gone from the owner's address, and Azure has refused the rules of `new`, which pins it.
async fn with_a_refused_successor(annotations: &[(&str, &str)]) -> World {
    let mut world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("keeper", &[82], &[]));
    world.add(service("old", &[80], annotations));
    world.settle().await;
    world.assert_served(&["old"]);
    world.sim.inject(|call| {
        let is_refused = call.shape.starts_with("loadbalancers") && call.body.to_string().contains(&name_prefix("new"));
        is_refused.then(|| Fault::code(400, "BadRequest"))
    });
    world.add(service("new", &[81], &[PIN]));
    world.run(20).await;
    world.restart();
    world.delete("old");
    world.settle().await;
    assert!(!world.services.contains_key("old"), "{:?}", world.failure("old"));
    world.sim.heal();
    world
}

#[tokio::test(start_paused = true)]
async fn a_frontend_is_not_left_for_a_service_that_never_comes_to_it() {
    let mut world = with_a_refused_successor(&[PIN]).await;
    world.get("new").annotations.clear();
    world.settle().await;
    world.assert_served(&["new"]);
    assert_eq!(world.orphans, 0, "{}", world.state());
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_comes_late_gets_the_address_and_any_link_on_it() {
    let linked = [PIN, ("azure-pls-create", "true"), ON_NODES];
    for (annotations, links) in [(&[PIN][..], 0), (&linked, 1)] {
        let mut world = with_a_refused_successor(annotations).await;
        world.restart();
        world.settle().await;
        world.assert_served(&["new"]);
        assert_eq!(world.address("new").to_string(), "192.0.2.7");
        assert_eq!(world.sim.all("privateLinkServices").len(), links);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_namesake_that_is_held_up_does_not_keep_an_address_from_being_deleted() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let mut namesake = service("again", &[80], &[]);
    namesake.name = "web".into();
    namesake.stage = Stage::NeedsFinalizer;
    world.add(namesake);
    world.settle().await;
    assert!(world.sim.get(&address_id("web")).is_null(), "{}", world.state());
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_port_does_not_change_hands_while_its_holder_is_frozen() {
    let mut world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("old", &[80], &[PIN]));
    world.settle().await;
    world.writes();
    let moved = service("old", &[81], &[("azure-pip-name", "missing")]);
    world.get("old").ports = moved.ports;
    world.get("old").annotations = moved.annotations;
    world.add(service("new", &[80], &[PIN]));
    world.run(60).await;
    world.assert_fails("new", &name_prefix("old"));
    assert_eq!(world.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_service_whose_node_port_an_orphan_has_is_told_of_prune() {
    let mut world = World::new(json!({}));
    let annotations = [("azure-load-balancer-internal", "true"), ON_NODES];
    world.add(service("old", &[80], &annotations));
    world.settle().await;
    let ports = world.lose("old").ports;
    world.restart();
    world.add(service("new", &[80], &annotations));
    world.get("new").ports = ports;
    world.run(60).await;
    world.assert_fails("new", "prune");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_was_kept_for_a_frozen_service_goes_when_that_drops_its_pin() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    world.add(service("late", &[81], &[INTERNAL, ("azure-load-balancer-ipv4", &address)]));
    world.settle().await;
    world.delete("web");
    world.settle().await;
    assert_eq!(world.sim.get(&address_id("web"))["tags"]["k8s-azure-service"], "default/late");
    world.get("late").annotations = service("late", &[81], &[INTERNAL]).annotations;
    world.settle().await;
    world.assert_served(&["late"]);
    assert!(world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());
}

fn has_rule(world: &World, service: &str, port: u16) -> bool {
    let load_balancer = world.sim.get(&load_balancer_id("kubernetes"));
    let name = format!("{}-TCP-{port}", name_prefix(service));
    children(&load_balancer, "loadBalancingRules").iter().any(|rule| rule["name"] == name.as_str())
}

/// `holder` is restricted, and has port 80 of a user's address. An older Service is refused that port. Then someone deletes the rule.
async fn with_a_contested_port_whose_rule_is_deleted(first_annotations_of_older: &[(&str, &str)]) -> World {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("older", &[81], first_annotations_of_older));
    world.add(service("holder", &[80], &[PIN, RANGE]));
    world.settle().await;
    world.get("older").ports[0].port = 80;
    annotate(world.get("older"), PIN.0, PIN.1);
    world.settle().await;
    assert!(world.failure("older").is_some());
    delete_rules_for_port_80(&world);
    world
}

fn delete_rules_for_port_80(world: &World) {
    world.sim.edit(&load_balancer_id("kubernetes"), |load_balancer| {
        retain(&mut load_balancer["properties"]["loadBalancingRules"], |rule| rule["properties"]["frontendPort"] != 80);
    });
}

const TIMEOUT: &str = "azure-load-balancer-tcp-idle-timeout";
/// An annotation that cannot be read, and one that can but names nothing.
const MISTAKES: [(&str, &str); 2] = [(TIMEOUT, "soon"), ("azure-pip-name", "missing")];

#[tokio::test(start_paused = true)]
async fn a_service_whose_rule_is_deleted_gets_its_port_back() {
    for (annotations_of_older, restarts) in [(&[][..], false), (&[][..], true), (&[PIN], false), (&[PIN], true)] {
        let mut world = with_a_contested_port_whose_rule_is_deleted(annotations_of_older).await;
        if restarts {
            world.restart();
        }
        world.run(400).await;
        assert!(has_rule(&world, "holder", 80) && !has_rule(&world, "older", 80), "{restarts}:\n{}", world.state());
        world.assert_served(&["holder"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_whose_rule_is_deleted_keeps_its_port() {
    for ((key, value), restarts) in MISTAKES.into_iter().flat_map(|mistake| [(mistake, 0), (mistake, 2)]) {
        let mut world = with_a_contested_port_whose_rule_is_deleted(&[PIN]).await;
        let address = world.address("holder").to_string();
        let annotations = world.get("holder").annotations.clone();
        annotate(world.get("holder"), key, value);
        for _ in 0..restarts {
            world.restart();
            world.settle().await;
        }
        world.add(service("newcomer", &[80], &[PIN]));
        world.add(service("borrower", &[80], &[("azure-additional-public-ips", &address)]));
        world.run(400).await;
        for name in ["older", "newcomer", "borrower"] {
            world.assert_fails(name, "Service default/holder");
        }

        world.get("holder").annotations = annotations;
        world.settle().await;
        world.assert_served(&["holder"]);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_refused_one_port_keeps_another_whose_rule_is_deleted() {
    let mut world = with_a_contested_port_whose_rule_is_deleted(&[PIN]).await;
    world.get("holder").ports = service("holder", &[80, 81], &[]).ports;
    world.run(400).await;
    world.restart();
    world.settle().await;
    world.assert_fails("older", "Service default/holder");
}

#[tokio::test(start_paused = true)]
async fn a_port_stays_with_its_service_although_a_neighbour_asks_for_it_while_no_process_runs() {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("older", &[81], &[PIN]));
    world.add(service("holder", &[80], &[PIN]));
    world.settle().await;
    world.restart();
    world.get("older").ports[0].port = 80;
    delete_rules_for_port_80(&world);
    world.settle().await;
    assert!(has_rule(&world, "holder", 80), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_port_without_a_rule_is_free_once_its_service_goes_or_gives_it_up() {
    let changes: [fn(&mut World); 3] = [
        |world| world.delete("holder"),
        |world| world.get("holder").annotations.clear(),
        |world| {
            annotate(world.get("holder"), TIMEOUT, "5");
            world.get("holder").ports[0].port = 82;
        },
    ];
    for change in changes {
        let mut world = with_a_contested_port_whose_rule_is_deleted(&[PIN]).await;
        annotate(world.get("holder"), TIMEOUT, "soon");
        world.run(400).await;
        change(&mut world);
        world.settle().await;
        world.assert_served(&["older"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_has_no_claim_to_a_port_that_it_only_asks_for() {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("frozen", &[81], &[PIN]));
    world.settle().await;
    world.get("frozen").ports[0].port = 80;
    annotate(world.get("frozen"), TIMEOUT, "soon");
    world.settle().await;
    world.restart();
    world.add(service("newcomer", &[80], &[PIN]));
    world.settle().await;
    world.assert_served(&["newcomer"]);
}

#[tokio::test(start_paused = true)]
async fn a_restricted_service_gets_no_rule_while_a_neighbours_entry_for_its_port_is_being_written() {
    let mut world = with_a_contested_port_whose_rule_is_deleted(&[PIN]).await;
    let slow = Fault::SlowOperation(Duration::from_secs(10));
    world.sim.inject(move |call| (call.kind() == "PUT networksecuritygroups/*").then(|| slow.clone()));
    let address = world.address("holder");
    let is_open = |world: &World| admits(&world.sim, "198.51.100.9", address, 80);
    // Without conditions, a new process cannot know who had the port, and gives it to the older Service.
    world.restart();
    world.get("holder").reported.held_ports.clear();
    world.run_to(is_open).await;

    world.get("older").ports[0].port = 81;
    world.run_while(|world| !(is_open(world) && has_rule(world, "holder", 80))).await;
    world.assert_served(&["holder", "older"]);
}

#[tokio::test(start_paused = true)]
async fn two_restricted_services_can_swap_their_ports() {
    let mut world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("one", &[80], &[PIN, ("azure-allowed-ip-ranges", "203.0.113.0/24")]));
    world.add(service("two", &[443], &[PIN, ("azure-allowed-ip-ranges", "198.51.100.0/24")]));
    world.settle().await;
    world.get("one").ports[0].port = 443;
    world.get("two").ports[0].port = 80;
    world.settle().await;
    world.assert_served(&["one", "two"]);
    let admits = |source, port| admits(&world.sim, source, world.address("one"), port);
    assert_eq!([admits("203.0.113.1", 443), admits("203.0.113.1", 80)], [true, false]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_can_be_deleted_while_one_without_rules_shares_its_frontend() {
    let mut world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("old", &[80], &[PIN]));
    world.add(service("ruleless", &[81], &[PIN, ("port_81_no_lb_rule", "true")]));
    world.settle().await;
    world.delete("old");
    world.settle().await;
    assert!(!world.services.contains_key("old"), "{}", world.state());
    world.assert_clears().await;
}

fn refuse_nsg_writes(world: &World) {
    world.sim.inject(|call| {
        (call.is_write() && call.shape.starts_with("networksecuritygroups")).then(|| Fault::code(409, "ScopeLocked"))
    });
}

#[tokio::test(start_paused = true)]
async fn a_frontend_outlasts_the_entries_of_two_services_that_leave_it_together() {
    let mut world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("keeper", &[82], &[]));
    world.add(service("one", &[80], &[PIN]));
    world.add(service("two", &[81], &[PIN]));
    world.settle().await;
    refuse_nsg_writes(&world);
    // Both turn into ClusterIP Services, which lose their pins and their status.
    for name in ["one", "two"] {
        world.get(name).annotations.clear();
        world.get(name).published.clear();
        world.delete(name);
    }
    world.run(30).await;
    world.restart();
    world.sim.heal();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_frontend_outlasts_the_entries_of_a_service_that_never_got_its_rules_there() {
    let mut world = World::new(json!({}));
    world.add(service("keeper", &[82], &[INTERNAL]));
    world.add(service("first", &[80], &[INTERNAL]));
    world.settle().await;
    let address = world.address("first");
    let has_entries = |world: &World| world.sim.get(&nsg_id()).to_string().contains(&format!("\"{address}\""));
    let has_frontend =
        |world: &World| world.sim.all("loadBalancers")[0].to_string().contains(&format!("\"{address}\""));
    let slow = Fault::SlowOperation(Duration::from_secs(30));
    world
        .sim
        .inject(move |call| (call.is_write() && call.shape.starts_with("networksecuritygroups")).then(|| slow.clone()));
    world.add(service("late", &[81], &[INTERNAL, RANGE, DENY, ("azure-load-balancer-ipv4", &address.to_string())]));
    world.run_to(has_entries).await;
    world.get("late").annotations.clear();
    world.delete("late");
    world.delete("first");
    world.run_while(|world| has_frontend(world) || !has_entries(world)).await;
    world.sim.heal();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_goes_although_a_frozen_service_still_publishes_it_as_an_additional_one() {
    const ADDITIONAL: &str = "azure-additional-public-ips";
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.add(service("other", &[81], &[(ADDITIONAL, &world.address("web").to_string())]));
    world.settle().await;
    annotate(world.get("other"), ADDITIONAL, "soon");
    world.settle().await;
    world.delete("web");
    world.run(120).await;
    assert!(world.sim.get(&address_id("web")).is_null(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_turns_internal_again_leaves_its_old_address_to_the_one_that_has_it_now() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    let address = world.address("web");
    world.add(service("heir", &[81], &[INTERNAL, ("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    annotate(world.get("web"), INTERNAL.0, "false");
    world.get("heir").ports[0].port = 80;
    world.settle().await;
    annotate(world.get("web"), INTERNAL.0, "true");
    world.settle().await;
    world.assert_served(&["web", "heir"]);
    assert_eq!([world.address("web") == address, world.address("heir") == address], [false, true]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn two_services_that_have_pinned_each_others_addresses_return_to_their_own() {
    let mut world = World::new(json!({}));
    world.add(service("one", &[80], &[]));
    world.add(service("two", &[81], &[]));
    world.settle().await;
    let addresses = ["one", "two"].map(|name| world.address(name));
    annotate(world.get("one"), "azure-load-balancer-ipv4", &addresses[1].to_string());
    annotate(world.get("two"), "azure-load-balancer-ipv4", &addresses[0].to_string());
    world.settle().await;
    assert_eq!(["two", "one"].map(|name| world.address(name)), addresses);

    world.services.values_mut().for_each(|service| service.annotations.clear());
    world.settle().await;
    world.assert_served(&["one", "two"]);
    assert_eq!(["one", "two"].map(|name| world.address(name)), addresses);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_shared_address_goes_although_its_deletion_waits_for_the_other_services_nsg_entries() {
    let refuse = |world: &World, shapes: &'static [&str]| {
        world.sim.inject(move |call| {
            (call.is_write() && shapes.contains(&call.shape.as_str())).then(|| Fault::code(409, "ScopeLocked"))
        });
    };
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    refuse(&world, &["loadbalancers/*"]);
    world.delete("web");
    world.settle().await;
    refuse(&world, &["loadbalancers/*", "networksecuritygroups/*"]);
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address)]));
    world.settle().await;
    world.get("guest").annotations.clear();
    world.settle().await;

    // The NSG's write for the guest is still under way when the load balancer's has ended.
    let slow = Duration::from_secs(15);
    world.sim.inject(move |call| {
        let writes_nsg = call.is_write() && call.shape == "networksecuritygroups/*";
        writes_nsg.then_some(Fault::Delay(slow))
    });
    world.restart();
    world.run(700).await;
    world.assert_served(&["guest"]);
    assert!(world.sim.get(&address_id("web")).is_null(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_port_is_not_opened_for_a_neighbour_while_its_holders_rule_is_being_written() {
    let additional = [("azure-additional-public-ips", "192.0.2.7")];
    let restricted = [PIN, ("azure-allowed-ip-ranges", "198.51.100.0/24")];
    for annotations in [&additional[..], &restricted] {
        let mut world = World::new(by_ip());
        owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
        world.add(service("holder", &[80], &[PIN, RANGE]));
        world.settle().await;
        world.add(service("neighbour", &[80], &[]));
        world.settle().await;
        for (key, value) in annotations {
            annotate(world.get("neighbour"), key, value);
        }
        world.settle().await;
        let address = world.address("holder");
        let prefix = name_prefix("holder");
        world.sim.edit(&load_balancer_id("kubernetes"), |load_balancer| {
            let rules = &mut load_balancer["properties"]["loadBalancingRules"];
            retain(rules, |rule| !rule["name"].as_str().unwrap().starts_with(&prefix));
        });
        let slow = Fault::SlowOperation(Duration::from_secs(10));
        world.sim.inject(move |call| (call.kind() == "PUT loadbalancers/*").then(|| slow.clone()));
        world.run_until(Duration::from_mins(10), |world| has_rule(world, "holder", 80)).await;
        assert!(has_rule(&world, "holder", 80));

        annotate(world.get("holder"), "azure-load-balancer-internal", "yes!");
        world.run_while(|world| !admits(&world.sim, "198.51.100.9", address, 80)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_that_came_back_to_its_frozen_maker_goes_when_that_asks_for_another() {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    world.add(service("web", &[80], &[]));
    world.add(service("other", &[80], &[]));
    world.settle().await;
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &world.address("web").to_string())]));
    world.settle().await;
    world.delete("web");
    world.settle().await;
    world.add(service("web", &[80], &[PIN, (INTERNAL.0, "yes!")]));
    world.settle().await;
    world.delete("guest");
    world.settle().await;
    annotate(world.get("web"), INTERNAL.0, "false");
    world.settle().await;
    assert!(world.sim.get(&address_id("web")).is_null(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_a_deleted_node_go_although_their_service_froze_before_it_had_a_rule() {
    let mut world = World::new(by_ip());
    world.sim.inject(|call| (call.kind() == "PUT loadbalancers/*").then(|| Fault::code(409, "ScopeLocked")));
    world.add(service("web", &[80], &[ON_NODES]));
    world.settle().await;
    let port = world.services["web"].ports[0].node_port.unwrap();
    let node = world.machines[0].vm.addresses[0];
    assert!(admits(&world.sim, "203.0.113.9", node, port));
    annotate(world.get("web"), INTERNAL.0, "yes!");
    world.settle().await;
    world.sim.delete_vm(&world.machines.remove(0).vm);
    world.settle().await;
    assert!(!admits(&world.sim, "203.0.113.9", node, port), "{}", world.state());
}
