//! The NSG admits exactly what each Service asks for.

use azure_ccm_arm::network::Family;
use serde_json::json;

use crate::{
    azure::{PROBE_SOURCE, admits, children, nsg_id, push},
    services::{INTERNAL, ON_NODES, annotate, service},
    world::{World, by_ip},
};

pub const DENY: (&str, &str) = ("azure-deny-all-except-load-balancer-source-ranges", "true");
pub const RANGE: (&str, &str) = ("azure-allowed-ip-ranges", "203.0.113.0/24");

/// For the range, the Internet and the virtual network.
pub fn verdicts(world: &World, name: &str, port: u16) -> [bool; 3] {
    ["203.0.113.9", "198.51.100.9", "10.0.9.9"].map(|source| admits(&world.sim, source, world.address(name), port))
}

#[tokio::test(start_paused = true)]
async fn rules_have_upstreams_names_and_leave_an_owners_alone() {
    let mut world = World::new(by_ip());
    let groups =
        json!([{"id": "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/applicationSecurityGroups/db"}]);
    let properties = json!({"priority": 500, "direction": "Outbound", "access": "Deny", "protocol": "*", "destinationPortRange": "*", "sourceApplicationSecurityGroups": groups, "destinationApplicationSecurityGroups": groups});
    push(&world.sim, &nsg_id(), "securityRules", json!({"name": "owner", "properties": properties}));
    let owners = |world: &World| children(&world.sim.get(&nsg_id()), "securityRules")[0]["properties"].clone();
    let before = owners(&world);
    world.add(service("one", &[80], &[]));
    world.add(service("two", &[80, 443], &[]));
    world.settle().await;
    assert!(world.state().contains("allow_IPv4_d39272f7f57ed937951650d93992ad77 Tcp Internet -> kubernetes-<one>:80"));
    assert!(
        world.state().contains("allow_IPv4_556f7044ec033071ec0dfcf7cd85bc93 Tcp Internet -> kubernetes-<two>:443,80")
    );
    assert!(
        children(&world.sim.get(&nsg_id()), "securityRules")[1..]
            .iter()
            .all(|rule| rule["properties"]["priority"].as_u64() > Some(500))
    );
    world.assert_clears().await;
    assert_eq!(owners(&world), before);
}

#[tokio::test(start_paused = true)]
async fn a_service_tag_alone_opens_nothing_else_and_ranges_are_merged() {
    let mut world = World::new(by_ip());
    world.add(service("tagged", &[80], &[("azure-allowed-service-tags", "AzureFrontDoor.Backend")]));
    world.add(service(
        "ranged",
        &[80],
        &[
            ("azure-allowed-ip-ranges", "203.0.113.0/25, 203.0.113.128/25"),
            ("load-balancer-source-ranges", "203.0.113.7/32"),
        ],
    ));
    world.settle().await;
    assert!(
        world.state().contains("Tcp AzureFrontDoor.Backend -> kubernetes-<tagged>:80")
            && world.state().contains("Tcp 203.0.113.0/24 -> kubernetes-<ranged>:80")
    );
    assert_eq!(
        [verdicts(&world, "tagged", 80), verdicts(&world, "ranged", 80)],
        [[false, false, true], [true, false, true]]
    );
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_range_fails_closed() {
    for typo in ["192.0.2.1/24", "192.0.2.0", "", "all"] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.settle().await;
        annotate(world.get("web"), RANGE.0, &format!("{},{typo}", RANGE.1));
        world.settle().await;
        assert_eq!(verdicts(&world, "web", 80), [true, false, false], "{typo}");
        assert!(world.warnings("web")[0].contains(&format!("{typo:?}")));
    }
}

#[tokio::test(start_paused = true)]
async fn services_on_one_address_do_not_alter_what_the_other_gets() {
    let mut world = World::new(by_ip());
    let pin = ("azure-load-balancer-ipv4", "10.0.100.1");
    world.add(service("open", &[443], &[INTERNAL, pin]));
    world.add(service("guarded", &[80], &[INTERNAL, pin, RANGE, DENY]));
    world.settle().await;
    assert_eq!(verdicts(&world, "open", 443), [false, false, true]);
    let is_guarded = |world: &World| verdicts(world, "guarded", 80) == [true, false, false];

    world.get("open").ports = service("open", &[8443], &[]).ports;
    world.run_while(is_guarded).await;
    assert_eq!([verdicts(&world, "open", 443), verdicts(&world, "open", 8443)], [[false; 3], [false, false, true]]);

    annotate(world.get("guarded"), "azure-load-balancer-tcp-idle-timeout", "soon");
    world.delete("open");
    world.run_while(is_guarded).await;
    assert_eq!(verdicts(&world, "guarded", 8443), [false; 3]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn without_floating_ip_the_entries_follow_the_nodes() {
    for config in [by_ip(), json!({})] {
        let mut world = World::new(config);
        world.add(service("web", &[80], &[ON_NODES]));
        world.settle().await;
        let (port, gone) = (world.services["web"].ports[0].node_port.unwrap(), world.machines.remove(0).vm);
        world.sim.delete_vm(&gone);
        world.grow(&world.machines[0].set.clone().unwrap(), 1);
        world.settle().await;
        let addresses = [gone.addresses[0], world.machines[0].vm.addresses[0], world.machines[1].vm.addresses[0]];
        assert_eq!(addresses.map(|address| admits(&world.sim, "198.51.100.9", address, port)), [false, true, true]);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_would_overfill_the_group_holds_up_no_other() {
    let mut world = World::new(by_ip());
    let mut greedy = service("greedy", &[80], &[]);
    greedy.source_ranges = (0..4001).map(|n| format!("11.{}.{}.0/24", n / 100, n % 100 * 2)).collect();
    world.add(greedy);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_fails("greedy", "limit of 4000 source addresses");
    world.assert_served(&["web"]);
    assert!(world.services["greedy"].published.is_empty());
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn the_deny_rule_on_node_ports_lets_health_probes_through() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[RANGE, DENY, ON_NODES]));
    world.settle().await;
    let node = world.machines[0].vm.addresses[0];
    let port = world.services["web"].ports[0].node_port.unwrap();
    assert!(admits(&world.sim, PROBE_SOURCE, node, port));
    assert!(!admits(&world.sim, "10.0.9.9", node, port));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn an_internal_ipv6_service_is_guarded_at_the_nodes_where_its_traffic_arrives() {
    let mut world = World::dual_stack(2);
    let mut web = service("web", &[80], &[INTERNAL, DENY, ("azure-allowed-ip-ranges", "fd00::aa:0/112")]);
    web.families = vec![Family::V6];
    let port = web.ports[0].node_port.unwrap();
    world.add(web);
    world.settle().await;
    let node = world.machines[0].vm.addresses[1];
    let verdicts = |world: &World| ["fd00::aa:9", "fd00::bb:9"].map(|source| admits(&world.sim, source, node, port));
    assert_eq!(verdicts(&world), [true, false]);
    assert!(admits(&world.sim, "fd00::bb:9", node, 10250));
    world.assert_quiet().await;

    annotate(world.get("web"), DENY.0, "false");
    world.settle().await;
    assert_eq!(verdicts(&world), [true, true]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn the_repair_of_a_shared_rule_that_someone_has_narrowed_does_not_open_an_orphan() {
    for (field, value) in [("sourceAddressPrefix", RANGE.1), ("sourcePortRange", "1024")] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[]));
        world.add(service("lost", &[80], &[]));
        world.settle().await;
        world.add(service("restricted", &[80], &[RANGE]));
        world.settle().await;
        let orphan = world.lose("lost").published[0].to_string();
        world.sim.edit(&nsg_id(), |nsg| nsg["properties"]["securityRules"][0]["properties"][field] = json!(value));
        world.restart();
        world.settle().await;
        world.assert_served(&["web", "restricted"]);
        let nsg = world.sim.get(&nsg_id());
        let edited = &nsg["properties"]["securityRules"][0]["properties"];
        assert_eq!([&edited[field], &edited["destinationAddressPrefix"]], [value, &orphan]);
        assert!(admits(&world.sim, "198.51.100.9", world.address("web"), 80));
        world.assert_quiet().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_ipv6_service_has_new_sources_on_the_port_that_it_still_serves() {
    let mut world = World::dual_stack(2);
    let mut web = service("web", &[80], &[INTERNAL, DENY, ("azure-allowed-ip-ranges", "fd00::aa:0/112")]);
    web.families = vec![Family::V6];
    world.add(web);
    world.settle().await;

    world.get("web").ports[0].port = 81;
    annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "soon");
    annotate(world.get("web"), "azure-allowed-ip-ranges", "2001:db8::/64");
    world.settle().await;
    let verdicts = ["fd00::aa:9", "2001:db8::9"].map(|source| admits(&world.sim, source, world.address("web"), 80));
    assert_eq!(verdicts, [false, true]);
}
