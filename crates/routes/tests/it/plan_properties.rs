//! What holds of every plan, over tables and Nodes drawn from so few values that they collide in every way.

use std::collections::HashSet;
use std::net::IpAddr;

use azure_ccm_routes::table::{ClusterState, DeletedNode, NodeRoutes, Nodes, Route, plan};
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{guard::check, net, plan::applied, seeded};

const NODES: &[&str] = &["n1", "n10", "n2", "n3"];
// The first two give the same digits in a name.
const RANGES: &[&str] = &["10.1.11.0/24", "10.11.1.0/24", "10.2.0.0/24", "fd00:1::/64", "fd00:2::/64", "192.0.2.0/24"];
const ADDRESSES: &[&str] = &["172.16.0.4", "172.16.0.5", "fd01::4"];

fn range() -> impl Strategy<Value = IpNet> {
    select(RANGES).prop_map(net)
}

fn address() -> impl Strategy<Value = IpAddr> {
    select(ADDRESSES).prop_map(|text| text.parse().unwrap())
}

fn nodes() -> impl Strategy<Value = Nodes> {
    let ranges = prop::collection::btree_set(range(), 0..3).prop_map(Vec::from_iter);
    let node = (ranges, prop::option::weighted(0.8, prop::collection::vec(address(), 0..3)));
    let node = node.prop_map(|(ranges, addresses)| NodeRoutes::new(ranges, addresses));
    prop::collection::btree_map(select(NODES).prop_map(String::from), node, 0..4)
}

fn cluster() -> impl Strategy<Value = ClusterState> {
    let deleted =
        (select(NODES), range()).prop_map(|(name, range)| DeletedNode { name: name.into(), ranges: vec![range] });
    (nodes(), prop::collection::vec(deleted, 0..2)).prop_map(|(nodes, deleted_nodes)| ClusterState {
        nodes,
        deleted_nodes,
        ..ClusterState::default()
    })
}

/// Azure's rule for the name of a route.
fn is_valid_name(name: &str) -> bool {
    (1..=80).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
}

/// A table that Azure would hold: no name or prefix twice.
fn table() -> impl Strategy<Value = Vec<Route>> {
    let name = prop_oneof![
        3 => (select(NODES), select(RANGES)).prop_map(|(node, range)| format!("{node}____{}", range.replace(['.', ':', '/'], ""))),
        1 => select(NODES).prop_map(str::to_uppercase),
        1 => (0..3).prop_map(|n| format!("owner-{n}")),
    ];
    let route = (name, prop::option::weighted(0.9, range()), prop::option::weighted(0.9, address()));
    prop::collection::vec(route, 0..8).prop_map(|routes| {
        let (mut names, mut prefixes) = (HashSet::new(), HashSet::new());
        let routes = routes.into_iter().map(|(name, prefix, next_hop)| Route::new(name, prefix, next_hop));
        routes.filter(|route| names.insert(route.name.clone()) && prefixes.insert(route.prefix)).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn plans_are_valid_complete_harmless_and_final(before in table(), cluster in cluster(), capacity in 0..10_usize) {
        let ranges = "10.0.0.0/8,fd00::/16".parse().unwrap();
        let first = plan(&before, &cluster, &ranges, capacity);
        let after = applied(&first, &before);
        prop_assert_eq!(check(&before, &after, &cluster), Ok(()));

        let names: HashSet<_> = after.iter().map(|route| route.name.to_lowercase()).collect();
        let prefixes: HashSet<_> = after.iter().map(|route| route.prefix).collect();
        prop_assert_eq!((names.len(), prefixes.len()), (after.len(), after.len()));
        prop_assert!(after.len() <= capacity.max(before.len()));
        prop_assert!(before.iter().filter(|route| route.name.starts_with("owner")).all(|route| after.contains(route)));

        for (name, node) in &cluster.nodes {
            for range in &node.ranges {
                let now = after.iter().find(|route| route.prefix == Some(*range));
                let was_served = before.iter().any(|route| {
                    route.prefix == Some(*range) && route.name.to_lowercase().split("____").next() == Some(name)
                });
                prop_assert!(now.is_some() || !was_served, "{name} lost its route for {range}");
                if !first.unrouted.contains_key(name) {
                    let wanted = node.addresses.iter().flatten().find(|hop| hop.is_ipv4() == range.addr().is_ipv4());
                    prop_assert!(now.is_some_and(|route| wanted.is_none() || route.next_hop == wanted.copied()));
                }
            }
        }

        let second = plan(&after, &cluster, &ranges, capacity);
        prop_assert!(second.is_empty(), "{second:?}");
    }

    #[test]
    fn with_no_node_and_no_evidence_nothing_is_removed(before in table()) {
        prop_assert!(plan(&before, &ClusterState::default(), &"10.0.0.0/8,fd00::/16".parse().unwrap(), 400).is_empty());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn nodes_with_names_of_any_length_get_valid_routes_and_give_them_back(
        start in "[a-z0-9][a-z0-9.-]{251}",
        length in prop_oneof![1..253_usize, 45..80_usize],
        network in any::<u16>(),
    ) {
        // The two names differ only in their last character, and each Node has a range of both families.
        let node = |number: u8| {
            let ranges = vec![net(&format!("10.{number}.0.0/24")), net(&format!("1000:{number}:{network:x}:ffff::/64"))];
            let addresses = vec![[172, 16, 0, number].into(), format!("fd01::{number}").parse().unwrap()];
            (format!("{}{number}", &start[..length]), NodeRoutes::new(ranges, Some(addresses)))
        };
        let ranges = "10.0.0.0/8,1000::/16".parse().unwrap();
        let mut cluster = ClusterState { nodes: [node(1), node(2)].into(), ..ClusterState::default() };
        let routes = applied(&plan(&[], &cluster, &ranges, 400), &[]);
        prop_assert_eq!(routes.iter().map(|route| &route.name).collect::<HashSet<_>>().len(), 4);
        prop_assert!(routes.iter().all(|route| is_valid_name(&route.name)), "{routes:?}");
        prop_assert!(plan(&routes, &cluster, &ranges, 400).is_empty());

        let (name, deleted) = cluster.nodes.pop_last().unwrap();
        cluster.deleted_nodes.push(DeletedNode { name, ranges: deleted.ranges });
        let after = applied(&plan(&routes, &cluster, &ranges, 400), &routes);
        prop_assert_eq!(&after[..], &routes[..2]);
        prop_assert_eq!(check(&routes, &after, &cluster), Ok(()));
    }
}
