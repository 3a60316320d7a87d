use azure_ccm_routes::table::{ClusterState, DeletedNode, Evidence, NodeRoutes, Obstacle, Plan, Route, plan};

use crate::net;

fn route(name: &str, prefix: &str, next_hop: &str) -> Route {
    Route::new(name, prefix.parse().ok(), next_hop.parse().ok())
}

/// A Node from lists with commas; no addresses means that they are unknown.
pub(crate) fn node(name: &str, ranges: &str, addresses: &str) -> (String, NodeRoutes) {
    let addresses = (!addresses.is_empty()).then(|| addresses.split(',').map(|text| text.parse().unwrap()).collect());
    (name.to_owned(), NodeRoutes::new(ranges.split_terminator(',').map(net).collect(), addresses))
}

/// The routes that result from a plan.
pub(crate) fn applied(plan: &Plan, routes: &[Route]) -> Vec<Route> {
    let written = plan.put.iter().map(|(_, route)| route);
    let is_removed = |route: &Route| plan.remove.iter().any(|removal| removal.route() == route.name);
    let is_replaced = |route: &Route| written.clone().any(|new| new.name.eq_ignore_ascii_case(&route.name));
    routes.iter().filter(|route| !is_removed(route) && !is_replaced(route)).chain(written.clone()).cloned().collect()
}

fn planned_for(routes: &[Route], cluster: &ClusterState) -> (Vec<Route>, Plan) {
    let plan = plan(routes, cluster, &"10.244.0.0/16,fd00::/16".parse().unwrap(), 4);
    (applied(&plan, routes), plan)
}

fn planned<const N: usize>(routes: &[Route], nodes: [(String, NodeRoutes); N]) -> (Vec<Route>, Plan) {
    planned_for(routes, &ClusterState { nodes: nodes.into(), ..ClusterState::default() })
}

fn n1() -> (String, NodeRoutes) {
    node("n1", "10.244.1.0/24", "10.0.0.4")
}

fn n1_route() -> Route {
    route("n1____102441024", "10.244.1.0/24", "10.0.0.4")
}

#[test]
fn each_family_gets_a_route_with_upstreams_name() {
    let (after, plan) = planned(&[], [node("n1", "10.244.1.0/24,fd00:1::/64", "fd01::4,10.0.0.4,10.0.0.5")]);
    assert_eq!(after, [n1_route(), route("n1____fd00164", "fd00:1::/64", "fd01::4")]);
    assert!(plan.unrouted.is_empty());
}

#[test]
fn a_gap_in_one_family_leaves_the_other_routed() {
    let (after, plan) = planned(&[], [node("n1", "fd00:1::/64,10.244.1.0/24", "10.0.0.4")]);
    assert_eq!(after, [n1_route()]);
    assert_eq!(plan.unrouted["n1"], Obstacle::NoAddress(net("fd00:1::/64")));
}

#[test]
fn what_differs_is_repaired() {
    for wrong in [
        route("n1____102441024", "10.244.1.0/24", "10.0.0.9"),
        route("n1____102441024", "10.244.1.0/24", "None"),
        route("n1____102441024", "192.0.2.0/24", "10.0.0.4"),
        route("n1____102447024", "10.244.7.0/24", "10.0.0.4"),
        route("n1____101001024", "10.100.1.0/24", "10.0.0.4"),
        route("gone____102441024", "10.244.1.0/24", "10.0.0.9"),
        route("n1", "10.244.1.0/24", "10.0.0.4"),
        route("N1", "10.244.7.0/24", "10.0.0.4"),
    ] {
        assert_eq!(planned(std::slice::from_ref(&wrong), [n1()]).0, [n1_route()], "{wrong:?}");
    }
}

#[test]
fn letter_case_is_no_reason_to_write() {
    assert!(planned(&[route("N1____102441024", "10.244.1.0/24", "10.0.0.4")], [n1()]).1.is_empty());
}

#[test]
fn a_deleted_node_takes_only_its_own_route() {
    let n10 = route("n10____1024410024", "10.244.10.0/24", "10.0.0.10");
    let deleted_nodes = vec![DeletedNode { name: "n1".into(), ranges: vec![net("10.244.1.0/24")] }];
    let (after, plan) = planned_for(&[n1_route(), n10.clone()], &ClusterState { deleted_nodes, ..Default::default() });
    assert_eq!(after, [n10]);
    assert_eq!(*plan.remove[0].evidence(), Evidence::NodeDeleted);
}

#[test]
fn a_route_without_a_node_stays_and_its_next_hop_is_to_be_checked() {
    let (after, plan) = planned(&[n1_route()], []);
    assert_eq!(after, [n1_route()]);
    assert_eq!(plan.unexplained_next_hops, [[10, 0, 0, 4].into()].into());
}

#[test]
fn a_node_that_has_registered_again_keeps_its_route_until_it_has_a_range() {
    assert_eq!(planned(&[n1_route()], [node("n1", "", "10.0.0.4")]).0, [n1_route()]);
}

#[test]
fn another_clusters_node_of_the_same_name_keeps_its_route() {
    let theirs = route("n1____102447024", "10.244.7.0/24", "10.0.0.9");
    assert_eq!(planned(std::slice::from_ref(&theirs), [n1()]).0, [theirs, n1_route()]);
}

#[test]
fn a_route_goes_when_a_node_has_taken_its_range_or_its_next_hop() {
    let cases = [
        (route("gone____102441025", "10.244.1.0/25", "10.0.0.9"), Evidence::RangeTaken("n1".into())),
        (route("gone____102447024", "10.244.7.0/24", "10.0.0.4"), Evidence::NextHopHasOtherRange("n1".into())),
        (route("gone____102441024", "10.244.1.0/24", "10.0.0.4"), Evidence::Replaced("n1".into())),
    ];
    for (stale, evidence) in cases {
        let (after, plan) = planned(&[stale], [n1()]);
        assert_eq!(after, [n1_route()]);
        assert_eq!(*plan.remove[0].evidence(), evidence);
    }
}

#[test]
fn other_peoples_routes_stay() {
    for theirs in [
        route("default", "0.0.0.0/0", "10.1.0.4"),
        route("firewall", "10.244.200.0/24", "10.1.0.4"),
        route("storage", "Storage.EastUS", "Internet"),
        route("other-cluster____102451024", "10.245.1.0/24", "10.1.0.4"),
        route("n1____102451024", "10.245.1.0/24", "10.1.0.4"),
        route("n1", "192.0.2.0/24", "10.0.0.4"),
    ] {
        assert_eq!(planned(std::slice::from_ref(&theirs), [n1()]).0, [theirs, n1_route()]);
    }
}

#[test]
fn a_foreign_route_for_a_pod_range_is_named_unless_it_does_the_job() {
    let (_, plan) = planned(&[route("firewall", "10.244.1.0/24", "10.1.0.4")], [n1()]);
    assert!(plan.is_empty());
    assert_eq!(plan.unrouted["n1"], Obstacle::InTheWay { range: net("10.244.1.0/24"), route: "firewall".into() });
    assert_eq!(planned(&[route("by-hand", "10.244.1.0/24", "10.0.0.4")], [n1()]).1, Plan::default());
}

#[test]
fn an_unknown_next_hop_changes_nothing() {
    for existing in [n1_route(), route("n1", "10.244.1.0/24", "10.0.0.4")] {
        assert_eq!(planned(&[existing], [node("n1", "10.244.1.0/24", "")]).1, Plan::default());
    }
}

#[test]
fn a_full_table_keeps_its_routes_and_takes_the_nodes_that_fit() {
    let existing = [route("a", "192.0.2.0/25", "None"), route("z____102449024", "10.244.9.0/24", "10.0.0.9")];
    let nodes = [1, 2, 3].map(|n| node(&format!("n{n}"), &format!("10.244.{n}.0/24"), &format!("10.0.0.{n}")));
    let [n1, n2, n3] = nodes;
    let (after, plan) = planned(&existing, [n1, n2, n3, node("z", "10.244.9.0/24", "10.0.0.9")]);
    assert_eq!((after.len(), &after[..2]), (4, &existing[..]));
    assert_eq!(plan.unrouted, [("n3".into(), Obstacle::TableFull { range: net("10.244.3.0/24"), capacity: 4 })].into());
}

#[test]
fn a_name_that_was_cut_to_eighty_characters_stays() {
    let long = "a".repeat(70);
    let existing = route(&format!("{long}____102441"), "10.244.1.0/24", "10.0.0.4");
    assert_eq!(planned(&[existing], [node(&long, "10.244.1.0/24", "10.0.0.4")]).1, Plan::default());
}
