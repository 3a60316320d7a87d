//! What holds of every plan, over tables and Nodes drawn from so few values that they collide in every way.

use std::collections::HashSet;
use std::net::IpAddr;

use azure_ccm_routes::table::{NodeRoutes, Nodes, Route, plan};
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::sample::select;

use crate::{net, seeded};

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
    fn plans_are_valid_complete_harmless_and_final(before in table(), nodes in nodes(), capacity in 0..10_usize) {
        let cluster = "10.0.0.0/8,fd00::/16".parse().unwrap();
        let first = plan(&before, &nodes, &cluster, capacity);
        let after = first.apply(&before);

        let names: HashSet<_> = after.iter().map(|route| route.name.to_lowercase()).collect();
        let prefixes: HashSet<_> = after.iter().map(|route| route.prefix).collect();
        prop_assert_eq!((names.len(), prefixes.len()), (after.len(), after.len()));
        prop_assert!(after.len() <= capacity.max(before.len()));
        prop_assert!(before.iter().filter(|route| route.name.starts_with("owner")).all(|route| after.contains(route)));

        for (name, node) in &nodes {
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

        let second = plan(&after, &nodes, &cluster, capacity);
        prop_assert!(second.is_empty(), "{second:?}");
    }
}
