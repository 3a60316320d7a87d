//! Who reaches what.

use azure_ccm_arm::network::TransportProtocol;
use azure_ccm_traffic::{Path, Traffic};
use serde_json::json;

use crate::fixture::*;

fn path(world: &World, service: usize) -> Path {
    Traffic::new(&world.documents(), &[]).paths_of(&world.services[service].uid).remove(0)
}

#[test]
fn the_owners_rules_and_azures_defaults_decide_too() {
    let mut world = World::new();
    world.nsg.properties.rules.push(named("blocklist", allow(100, &[OFFICE], &["20.0.0.0/8"], &["1-1000"])));
    world.nsg.properties.rules[3].properties.access = "Deny".into();
    world.nsg.properties.rules.push(named("shadowed", allow(900, &[OFFICE], &["*"], &["*"])));
    let expected = "20.0.0.1 Tcp/80 -> pool kubernetes, 2 of 2 members
  denies 203.0.113.0/24 (NSG rule blocklist, priority 100)
  admits Internet (NSG rule k8s-azure-lb_allow_IPv4_500, priority 500)
  admits AzureLoadBalancer (NSG rule AllowAzureLoadBalancerInBound, priority 65001)
  denies * (NSG rule DenyAllInBound, priority 65500)";
    assert_eq!(path(&world, 0).to_string(), expected);

    let documents = world.documents();
    let traffic = Traffic::new(&documents, &[]);
    let rule = |source, destination, port| {
        traffic
            .verdicts(ip(destination), TransportProtocol::Tcp, port)
            .unwrap()
            .for_client(ip(source))
            .unwrap()
            .rule
            .to_string()
    };
    assert_eq!(rule("203.0.113.9", WEB, 80), "blocklist");
    assert_eq!(rule("192.0.2.1", WEB, 443), "DenyAllInBound");
    assert_eq!(rule(NODES[0], NODES[1], 10250), "AllowVnetInBound");
    assert_eq!(rule("10.0.9.9", DB, 5432), "k8s-azure-lb_deny-all_IPv4_4095");
}

#[test]
fn without_floating_ip_members_can_differ() {
    let mut world = World::new();
    world.turn_floating_ip_off();
    world.nsg.properties.rules[0] = allow(500, &["Internet"], &NODES[..1], &["30080"]);
    world.nsg.properties.rules.push(deny(4094, &NODES, &["30080"]));
    let admissions = path(&world, 0).admissions;
    let seen: Vec<_> = admissions.iter().map(|one| (one.destinations.clone(), one.admits_clients())).collect();
    assert_eq!(seen, [(vec![ip(NODES[0])], true), (vec![ip(NODES[1])], false)]);
}

#[test]
fn ha_ports_show_the_ports_of_each_rule() {
    let mut world = World::new();
    world.load_balancers[1].properties.rules[0] = rule(INTERNAL, 2, 2, 0);
    let path = serde_json::to_value(path(&world, 1)).unwrap();
    assert_eq!(path["port"], json!(null));
    assert_eq!(
        path["admissions"][0]["decisions"],
        json!([
            {"rule": "k8s-azure-lb_allow_IPv4_501", "priority": 501, "access": "Allow", "sources": ["10.0.0.0/24"],
             "ports": [{"start": 5432, "end": 5432}]},
            {"rule": "k8s-azure-lb_deny-all_IPv4_4095", "priority": 4095, "access": "Deny", "sources": ["*"]},
        ])
    );
}
