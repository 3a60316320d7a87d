//! What other people's NSG rules shut or open is reported, and left as it is.

use serde_json::json;

use crate::{
    azure::{nsg_id, push},
    security::{DENY, RANGE},
    services::{INTERNAL, ON_NODES, service},
    world::{World, by_ip},
};

fn add_rule(world: &World, name: &str, priority: u16, access: &str, source: &str, port: &str) {
    let properties = json!({
        "priority": priority, "access": access, "direction": "Inbound", "protocol": "*", "sourcePortRange": "*",
        "sourceAddressPrefix": source, "destinationAddressPrefix": "*", "destinationPortRange": port,
    });
    push(&world.sim, &nsg_id(), "securityRules", json!({"name": name, "properties": properties}));
}

#[track_caller]
fn assert_warned(world: &World, name: &str, words: &str) {
    let warnings = world.warnings(name);
    assert!(matches!(&warnings[..], [only] if only.starts_with(words)), "{name}: {warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_shuts_out_a_whole_source_is_reported_until_it_goes() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80, 81], &[]));
    world.add(service("on-nodes", &[90], &[ON_NODES]));
    add_rule(&world, "block-list", 100, "Deny", "233.252.0.0/24", "*");
    add_rule(&world, "catch-all", 4000, "Deny", "*", "*");
    let has_no_warning = |world: &World, name| world.status(name).is_none_or(|status| status.warnings.is_empty());
    world.run_while(|world| has_no_warning(world, "web") && has_no_warning(world, "on-nodes")).await;

    let before = world.sim.get(&nsg_id())["properties"]["securityRules"].clone();
    let node_port = world.services["on-nodes"].ports[0].node_port.unwrap();
    add_rule(&world, "no-http", 110, "Deny", "Internet", "80");
    add_rule(&world, "no-node-port", 120, "Deny", "*", &node_port.to_string());
    world.writes();
    world.run(300).await;
    assert_warned(&world, "web", "ShutByNSGRule: NSG rule no-http shuts out Internet on port 80,");
    assert_warned(&world, "on-nodes", "ShutByNSGRule: NSG rule no-node-port shuts out Internet on port 90,");
    assert_eq!(world.writes(), [""; 0]);

    world.sim.edit(&nsg_id(), |nsg| nsg["properties"]["securityRules"] = before);
    world.run(300).await;
    assert!(has_no_warning(&world, "web") && has_no_warning(&world, "on-nodes"));
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_opens_a_restricted_service_to_everyone_is_reported() {
    let mut world = World::new(by_ip());
    add_rule(&world, "any-http", 100, "Allow", "*", "80");
    add_rule(&world, "partner", 110, "Allow", "198.51.100.0/24", "81");
    world.add(service("open", &[80], &[]));
    world.add(service("restricted", &[80, 81], &[RANGE]));
    world.add(service("internal", &[80], &[INTERNAL, RANGE, DENY]));
    world.settle().await;
    assert_eq!(world.warnings("open"), [""; 0]);
    for name in ["restricted", "internal"] {
        assert_warned(&world, name, "OpenedByNSGRule: NSG rule any-http opens port 80 to");
    }
}

#[tokio::test(start_paused = true)]
async fn an_internal_service_is_shut_only_if_no_part_of_the_network_is_let_in() {
    let mut world = World::new(by_ip());
    world.add(service("shut", &[80], &[INTERNAL]));
    world.add(service("segmented", &[81], &[INTERNAL]));
    world.settle().await;
    add_rule(&world, "one-subnet", 100, "Allow", "10.0.9.0/24", "81");
    add_rule(&world, "catch-all", 4000, "Deny", "*", "*");
    world.run(300).await;
    assert_warned(&world, "shut", "ShutByNSGRule: NSG rule catch-all shuts out VirtualNetwork on port 80,");
    assert_eq!(world.warnings("segmented"), [""; 0]);
}
