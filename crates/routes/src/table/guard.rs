//! Checks each write of the route table before it is sent.
//!
//! The guard compares the table as it was read with the table as it would be written, and judges the difference by the
//! facts in [`ClusterState`]. It calls nothing of the planner's and trusts none of the planner's conclusions, so a fault
//! there costs a refused write and no pod's traffic.

use std::{collections::HashMap, net::IpAddr};

use azure_ccm_arm::{
    Name,
    network::{NextHopType, Route, RouteTable},
};
use ipnet::IpNet;

use super::{ClusterState, NodeRoutes, Table};

/// Why a write must not be sent. Each is a fault of this program.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The write changes the table's own settings, or tags that the config does not ask to change.
    #[error("it changes the route table beyond its routes and the configured tags")]
    ChangesTable,
    /// The write changes or removes a route that is not ours.
    #[error("it changes or removes route {0}, which is not ours")]
    ChangesForeignRoute(Name),
    /// The write leaves a Node's pod range without the route that it had.
    #[error("it changes or removes route {0}, which a Node needs")]
    CutsOffNode(Name),
    /// Nothing shows that the route is unused.
    #[error("it changes or removes route {0} without evidence that the route is unused")]
    NoEvidence(Name),
    /// The write adds a route that does not lead from a Node's pod range to that Node.
    #[error("it writes route {0}, which does not lead a Node's pod range to that Node")]
    AddsUnwantedRoute(Name),
}

/// Checks that replacing `before` with `after` harms nothing.
pub fn check(before: &RouteTable, after: &RouteTable, table: &Table, cluster: &ClusterState) -> Result<(), Refusal> {
    check_settings(before, after, table)?;
    let old_routes = by_name(&before.properties.routes);
    let new_routes = by_name(&after.properties.routes);
    for route in &before.properties.routes {
        if new_routes.get(&route.name) != Some(&route) {
            check_loss(route, after, table, cluster)?;
        }
    }
    for route in &after.properties.routes {
        if old_routes.get(&route.name) != Some(&route) && !leads_range_to_its_node(route, cluster) {
            return Err(Refusal::AddsUnwantedRoute(route.name.clone()));
        }
    }
    Ok(())
}

fn check_settings(before: &RouteTable, after: &RouteTable, table: &Table) -> Result<(), Refusal> {
    let mut allowed = before.clone();
    allowed.properties.routes.clone_from(&after.properties.routes);
    if after.tags != before.tags {
        table.tagging.apply(&mut allowed.tags);
    }
    if allowed == *after { Ok(()) } else { Err(Refusal::ChangesTable) }
}

/// Checks a route that the write removes or changes.
fn check_loss(route: &Route, after: &RouteTable, table: &Table, cluster: &ClusterState) -> Result<(), Refusal> {
    let mut node_names = cluster.nodes.keys().chain(cluster.deleted_nodes.iter().map(|node| &node.name));
    let has_our_name = route.name.as_str().contains("____") || node_names.any(|name| route.name == name.as_str());
    if !has_our_name {
        return Err(Refusal::ChangesForeignRoute(route.name.clone()));
    }
    if let Some(prefix) = prefix_of(route)
        && cluster.nodes.values().any(|node| node.ranges.contains(&prefix))
    {
        let mut successors = after.properties.routes.iter().filter(|other| prefix_of(other) == Some(prefix));
        let is_still_routed = successors.any(|successor| leads_range_to_its_node(successor, cluster));
        return if is_still_routed { Ok(()) } else { Err(Refusal::CutsOffNode(route.name.clone())) };
    }
    if is_known_to_be_unused(route, table, cluster) { Ok(()) } else { Err(Refusal::NoEvidence(route.name.clone())) }
}

/// For a route whose prefix is no Node's pod range.
fn is_known_to_be_unused(route: &Route, table: &Table, cluster: &ClusterState) -> bool {
    let prefix = prefix_of(route);
    let next_hop = next_hop_of(route);
    let in_cluster = prefix.is_some_and(|prefix| table.cluster.ranges().iter().any(|range| range.contains(&prefix)));

    let its_node_was_deleted = cluster
        .deleted_nodes
        .iter()
        .any(|node| prefix.is_some_and(|prefix| node.ranges.contains(&prefix)) && begins_like(route, &node.name));
    let leads_to_node_with_other_range = cluster.nodes.iter().any(|(name, node)| {
        !node.ranges.is_empty() && has_address(node, next_hop) && (in_cluster || begins_like(route, name))
    });
    let range_is_taken = prefix.is_some_and(|prefix| {
        let mut ranges = cluster.nodes.values().flat_map(|node| &node.ranges);
        ranges.any(|range| range.network() <= prefix.broadcast() && prefix.network() <= range.broadcast())
    });
    let leads_to_no_vm = cluster.unused_addresses.iter().any(|unused| Some(unused.address()) == next_hop);

    its_node_was_deleted || leads_to_node_with_other_range || (in_cluster && (range_is_taken || leads_to_no_vm))
}

fn leads_range_to_its_node(route: &Route, cluster: &ClusterState) -> bool {
    let Some(prefix) = prefix_of(route) else { return false };
    let next_hop = next_hop_of(route);
    cluster.nodes.values().any(|node| node.ranges.contains(&prefix) && has_address(node, next_hop))
}

/// Whether the route's name begins with the Node's, as far as every route name has room for it.
fn begins_like(route: &Route, node: &str) -> bool {
    route.name.starts_with(node.get(..50).unwrap_or(node))
}

fn has_address(node: &NodeRoutes, address: Option<IpAddr>) -> bool {
    node.addresses.iter().flatten().any(|own| Some(*own) == address)
}

fn by_name(routes: &[Route]) -> HashMap<&Name, &Route> {
    routes.iter().map(|route| (&route.name, route)).collect()
}

fn prefix_of(route: &Route) -> Option<IpNet> {
    Some(route.properties.prefix.as_ref()?.parse::<IpNet>().ok()?.trunc())
}

fn next_hop_of(route: &Route) -> Option<IpAddr> {
    if route.properties.next_hop_type != NextHopType::VirtualAppliance {
        return None;
    }
    route.properties.next_hop.as_ref()?.parse().ok()
}
