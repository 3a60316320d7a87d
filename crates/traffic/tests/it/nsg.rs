//! Writes of the NSG.

use azure_ccm_arm::network::SecurityRule;
use azure_ccm_traffic::{
    Node, Service, ServiceState, SourceRules,
    Violation::{AdmitsSource, CutsService, DeniesNodeTraffic, LacksEvidence, NotOurs},
    Write,
};

use crate::fixture::*;

fn table(world: &World, cases: &[Case<Vec<SecurityRule>>]) {
    let check = |world: &World, rules: &Vec<_>| world.check(Write::PutNsg(&nsg(rules.clone())));
    run(world, |world| world.nsg.properties.rules.clone(), check, cases);
}

fn narrow_web(world: &mut World, rules: &mut [SecurityRule]) {
    world.web().sources = Some(ranges(&[OFFICE]));
    rules[0] = allow(502, &[OFFICE], &[WEB], &["80"]);
}

#[test]
fn a_service_keeps_the_sources_that_it_asks_for() {
    #[rustfmt::skip]
    table(&World::new(), &[
        ("nothing changes", |_, _| {}, None),
        ("a rule is renumbered", |_, rules| rules[0] = allow(600, &["Internet"], &[WEB], &["80"]), None),
        ("sources are narrowed as asked", |world, rules| narrow_web(world, rules), None),
        ("drift to every source is repaired", |world, _| world.nsg.properties.rules[0] = allow(500, &["*"], &[WEB], &["80"]), None),
        ("an entry is dropped", |_, rules| drop(rules.remove(0)), Some(CutsService)),
        ("the allow rule falls behind the deny rule", |_, rules| rules[1].properties.priority = Some(4096), Some(CutsService)),
        ("one of two ranges is forgotten", |world, rules| {
            narrow_web(world, rules);
            world.web().sources = Some(ranges(&[OFFICE, "198.51.100.0/24"]));
        }, Some(CutsService)),
        ("a mistyped range fails closed", |world, rules| {
            world.web().sources = Some(SourceRules { has_only_invalid_ranges: true, ..SourceRules::default() });
            rules[0] = deny(4094, &[WEB], &["*"]);
        }, None),
        ("it asks for no NSG rule", |world, rules| {
            world.web().sources = Some(SourceRules { no_nsg_rule: true, ..SourceRules::default() });
            rules.remove(0);
        }, None),
        ("it is being deleted", |world, rules| {
            world.web().state = ServiceState::Deleting;
            rules.remove(0);
        }, None),
        ("it is frozen", |world, rules| {
            *world.web() = Service { state: ServiceState::Frozen, sources: None, ..world.web().clone() };
            rules.remove(0);
        }, Some(CutsService)),
        ("a neighbour's deny rule shuts out the network", |world, rules| {
            world.services.push(Service { internal: true, ..pinning(3, DB, 80) });
            world.load_balancers[1].properties.rules.push(rule(INTERNAL, 3, 2, 80));
            world.nsg.properties.rules.pop();
            assert_eq!(rules.len(), 3);
        }, Some(CutsService)),
    ]);
}

#[test]
fn nobody_is_admitted_unasked() {
    #[rustfmt::skip]
    table(&World::new(), &[
        ("a range is widened", |_, rules| rules[1] = allow(501, &["10.0.0.0/23"], &[DB], &["5432"]), Some(AdmitsSource)),
        ("the deny rule is dropped", |_, rules| drop(rules.pop()), Some(AdmitsSource)),
        ("a port is opened", |_, rules| rules[0] = allow(500, &["Internet"], &[WEB], &["80-81"]), Some(AdmitsSource)),
        ("every destination is opened", |_, rules| rules.push(allow(502, &["Internet"], &["*"], &["80"])), Some(AdmitsSource)),
        ("a new port's entry comes before its rule", |world, rules| {
            world.web().ports.push(tcp(443));
            rules[0] = allow(502, &["Internet"], &[WEB], &["443", "80"]);
        }, None),
        ("a new address's entry comes before its frontend", |world, rules| {
            world.services.push(Service { published: Vec::new(), ..service(3, "new", WEB, 80) });
            world.public_ips.push(public_ip(&managed_name(3), "20.0.0.3", Some("default/new")));
            rules[0] = allow(500, &["Internet"], &[WEB, "20.0.0.3"], &["80"]);
        }, None),
        ("an additional address is opened", |world, rules| {
            world.web().additional_addresses.push(ip("20.9.9.9"));
            rules[0] = allow(500, &["Internet"], &[WEB, "20.9.9.9"], &["80"]);
        }, None),
        ("an additional address that no VM has gets the deny rule", |world, rules| {
            world.web().additional_addresses.push(ip("20.9.9.9"));
            world.web().sources = Some(SourceRules { deny_all: true, ..ranges(&[OFFICE]) });
            world.evidence.departed_addresses.insert(ip("20.9.9.9"));
            rules.push(allow(502, &[OFFICE], &["20.9.9.9"], &["80"]));
            rules.push(deny(4094, &["20.9.9.9"], &["*"]));
        }, None),
        ("another Service's address is named as additional", |world, rules| {
            world.web().additional_addresses.push(ip(DB));
            world.web().ports.push(tcp(5432));
            rules.push(allow(502, &["Internet"], &[DB], &["5432"]));
        }, Some(AdmitsSource)),
        ("a refused twin opens the holder's port", |world, rules| {
            world.services.push(pinning(3, DB, 5432));
            rules.push(allow(502, &["Internet"], &[DB], &["5432"]));
        }, Some(AdmitsSource)),
        ("a refused twin does not keep the holder from narrowing", |world, rules| {
            world.services.push(pinning(3, WEB, 80));
            narrow_web(world, rules);
        }, None),
        ("sources are narrowed on a port whose rule is yet to go", |world, rules| {
            world.web().ports = vec![tcp(443)];
            narrow_web(world, rules);
        }, None),
        ("the public address of a Service that turns internal is widened", |world, _| {
            world.nsg.properties.rules[0] = allow(500, &[OFFICE], &[WEB], &["80"]);
            world.web().internal = true;
        }, Some(AdmitsSource)),
    ]);
}

#[test]
fn only_what_is_tied_to_the_cluster_is_removed() {
    const THEIRS: &str = "20.7.7.7";
    let mut world = World::new();
    world.nsg.properties.rules.push(allow(502, &["Internet"], &[THEIRS], &["80"]));
    world.nsg.properties.rules.push(named("ssh", allow(503, &["*"], &["*"], &["22"])));
    #[rustfmt::skip]
    table(&world, &[
        ("another cluster's entry is swept", |_, rules| drop(rules.remove(3)), Some(LacksEvidence)),
        ("it is regrouped", |_, rules| {
            rules.remove(3);
            rules[0] = allow(500, &["Internet"], &[WEB, THEIRS], &["80"]);
        }, None),
        ("it is pruned", |world, rules| {
            world.evidence.pruned_addresses.insert(ip(THEIRS));
            rules.remove(3);
        }, None),
        ("no VM has the address, which is a public IP's", |world, rules| {
            world.public_ips.push(public_ip("theirs", THEIRS, None));
            world.evidence.departed_addresses.insert(ip(THEIRS));
            rules.remove(3);
        }, Some(LacksEvidence)),
        ("a Service gave the address up", |world, rules| {
            world.web().given_up.push(ip(THEIRS));
            rules.remove(3);
        }, None),
        ("its rule is named after a Service", |world, rules| {
            world.nsg.properties.rules[3].name = format!("{}-TCP-80-Internet", prefix(1)).into();
            rules.remove(3);
        }, None),
        ("the owner's rule is removed", |_, rules| drop(rules.pop()), Some(NotOurs)),
        ("the owner's rule is renumbered", |_, rules| rules[4].properties.priority = Some(504), Some(NotOurs)),
        ("a rule of an older name is rewritten", |world, rules| {
            world.nsg.properties.rules[0].name = format!("{}-TCP-80-Internet", prefix(1)).into();
            narrow_web(world, rules);
            rules[0].properties.priority = Some(500);
        }, None),
    ]);
}

#[test]
fn without_floating_ip_only_node_ports_are_touched() {
    fn guard_web(world: &mut World, rules: &mut Vec<SecurityRule>, denied: &str) {
        world.web().sources = Some(SourceRules { deny_all: true, ..ranges(&[OFFICE]) });
        rules[0] = allow(500, &[OFFICE], &NODES, &["30080"]);
        rules.push(deny(4094, &NODES, &[denied]));
    }
    let mut world = World::new();
    world.turn_floating_ip_off();
    #[rustfmt::skip]
    table(&world, &[
        ("its node port is denied", |world, rules| guard_web(world, rules, "30080"), None),
        ("a node port whose rule is yet to go is denied on an excluded Node", |world, rules| {
            guard_web(world, rules, "30080");
            world.web().ports = vec![tcp(81)];
            world.nodes[1].is_member = false;
        }, None),
        ("all ports are denied", |world, rules| guard_web(world, rules, "*"), Some(DeniesNodeTraffic)),
        ("another's node port is denied", |world, rules| guard_web(world, rules, "30080-30081"), Some(DeniesNodeTraffic)),
        ("the kubelet is opened", |_, rules| rules.push(allow(502, &["Internet"], &NODES, &["10250"])), Some(AdmitsSource)),
        ("a member is dropped", |_, rules| drop(rules[0].properties.destinations.pop()), Some(CutsService)),
        ("an excluded member is dropped", |world, rules| {
            world.nodes[1].is_member = false;
            rules[0].properties.destinations.pop();
        }, None),
        ("a member whose Node has not registered is dropped", |world, rules| {
            world.nodes.pop();
            rules[0].properties.destinations.pop();
        }, Some(CutsService)),
        ("a member whose Node went is dropped", |world, rules| {
            world.nodes.pop();
            world.evidence.departed_addresses.insert(ip(NODES[1]));
            rules[0].properties.destinations.pop();
        }, None),
        ("a frozen Service follows a new Node", |world, rules| {
            *world.web() = Service { state: ServiceState::Frozen, sources: None, ..world.web().clone() };
            world.nodes.push(Node { name: "new".into(), addresses: vec![ip("10.0.0.6")], is_member: true, ..Node::default() });
            rules[0].properties.destinations.push("10.0.0.6".into());
        }, None),
        ("an orphan's entries are swept", |world, rules| {
            world.services.remove(0);
            rules.remove(0);
        }, Some(LacksEvidence)),
    ]);
}

/// Multiplied out, this would be 120 million combinations, and the test would not end.
#[test]
fn ranges_ports_and_nodes_are_not_multiplied() {
    let mut world = World::new();
    world.turn_floating_ip_off();
    let nodes: Vec<_> = (0..2000).map(|index| format!("10.1.{}.{}", index / 250, index % 250)).collect();
    let nodes: Vec<_> = nodes.iter().map(String::as_str).collect();
    let sources: Vec<_> = (0..3000).map(|index| format!("30.{}.{}.0/25", index / 250, index % 250)).collect();
    let sources: Vec<_> = sources.iter().map(String::as_str).collect();
    let node = |address: &&str| Node {
        name: (*address).into(),
        addresses: vec![ip(address)],
        is_member: true,
        ..Node::default()
    };
    world.nodes.extend(nodes.iter().map(node));
    world.web().ports = (80..100).map(tcp).collect();
    world.web().sources = Some(ranges(&sources));
    let mut written = world.nsg.clone();
    written.properties.rules.push(allow(502, &sources, &nodes, &["30080-30099"]));
    assert_eq!(world.check(Write::PutNsg(&written)), Ok(()));

    world.web().sources = Some(ranges(&sources[1..]));
    world.nsg.properties.rules.remove(0);
    written.properties.rules.remove(0);
    let refusal = world.check(Write::PutNsg(&written)).unwrap_err();
    assert_eq!(refusal.services, ["default/web"]);
    assert_eq!(
        refusal.to_string(),
        "the write would admit a source that was not asked for: 30.0.0.0 to 30.0.0.127 would reach 10.1.0.0 Tcp/30080"
    );
}
