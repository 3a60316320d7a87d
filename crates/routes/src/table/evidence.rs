//! Whose an existing route is, and whether there is evidence that it can go. Only this module can make a [`Removal`].

use std::{borrow::Cow, collections::HashMap, fmt, net::IpAddr};

use ipnet::IpNet;

use super::{ClusterState, Route, name};
use crate::Cidrs;

/// Why a route is known to carry no wanted traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Evidence {
    /// The API server reported the deletion of the Node that had the route's name and range.
    NodeDeleted,
    /// No VM has the next hop's address any more.
    NextHopUnused,
    /// The next hop is this Node, whose pod range is another.
    NextHopHasOtherRange(String),
    /// This Node's pod range overlaps the route's prefix.
    RangeTaken(String),
    /// The same write adds a route for the same prefix, under this Node's name.
    Replaced(String),
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeDeleted => write!(f, "its Node was deleted"),
            Self::NextHopUnused => write!(f, "no VM has its next hop"),
            Self::NextHopHasOtherRange(node) => write!(f, "its next hop is Node {node}, which has another range"),
            Self::RangeTaken(node) => write!(f, "Node {node} has taken its range"),
            Self::Replaced(node) => write!(f, "it is replaced by a route named after Node {node}"),
        }
    }
}

/// Permission to remove one route from the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Removal {
    route: String,
    evidence: Evidence,
}

impl Removal {
    /// The route's name.
    pub fn route(&self) -> &str {
        &self.route
    }

    /// Why the route can go.
    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }
}

/// An existing route whose prefix is a pod range of a Node.
#[derive(Clone, Copy)]
pub(super) struct NodeRoute<'a> {
    pub(super) node: &'a str,
    pub(super) route: &'a Route,
}

impl NodeRoute<'_> {
    /// Whether the name is the Node's, in the present form or in that of older releases of upstream.
    pub(super) fn is_named_after_node(self) -> bool {
        is_named_after(self.route, self.node)
    }

    pub(super) fn needs_new_name(self) -> bool {
        !self.is_named_after_node() || name::parse_node_part(&self.route.name).is_none()
    }

    /// Gives up the route for `replacement`, which the same write must add.
    pub(super) fn replace_with(self, replacement: &Route) -> Removal {
        debug_assert_eq!(replacement.prefix, self.route.prefix);
        Removal { route: self.route.name.clone(), evidence: Evidence::Replaced(self.node.into()) }
    }
}

/// What an existing route is to this cluster.
pub(super) enum RouteClass<'a> {
    /// Not a route that we or upstream would have made for this cluster.
    Foreign,
    Wanted(NodeRoute<'a>),
    Stale(Removal),
    /// The route looks like ours and matches no Node, but nothing shows that it is unused.
    Unexplained,
}

/// The cluster, indexed for questions about routes.
pub(super) struct Classifier<'a> {
    cluster: &'a ClusterState,
    cluster_ranges: &'a Cidrs,
    node_by_name_part: HashMap<Cow<'a, str>, &'a str>,
    node_by_range: HashMap<IpNet, &'a str>,
    node_by_address: HashMap<IpAddr, &'a str>,
}

impl<'a> Classifier<'a> {
    pub(super) fn new(cluster: &'a ClusterState, cluster_ranges: &'a Cidrs) -> Self {
        let mut node_by_name_part = HashMap::new();
        let mut node_by_range = HashMap::new();
        let mut node_by_address = HashMap::new();
        for (name, node) in &cluster.nodes {
            node_by_name_part.insert(name::node_part(name), name.as_str());
            for range in &node.ranges {
                node_by_range.entry(*range).or_insert(name.as_str());
            }
            // A Node that awaits its range may yet be given the one that it had before it registered again.
            let has_range_for = |address: &&IpAddr| node.ranges.iter().any(|range| is_same_family(*range, **address));
            for address in node.addresses.iter().flatten().filter(has_range_for) {
                node_by_address.entry(*address).or_insert(name.as_str());
            }
        }
        Self { cluster, cluster_ranges, node_by_name_part, node_by_range, node_by_address }
    }

    pub(super) fn classify(&self, route: &'a Route) -> RouteClass<'a> {
        let named_node = self.named_node(route);
        if let Some(node) = named_node
            && route.prefix.is_some_and(|prefix| self.cluster.nodes[node].ranges.contains(&prefix))
        {
            return RouteClass::Wanted(NodeRoute { node, route });
        }
        if !self.looks_like_ours(route, named_node) {
            return RouteClass::Foreign;
        }
        if let Some(node) = route.prefix.and_then(|prefix| self.node_by_range.get(&prefix)) {
            return RouteClass::Wanted(NodeRoute { node, route });
        }
        match self.evidence_against(route) {
            Some(evidence) => RouteClass::Stale(Removal { route: route.name.clone(), evidence }),
            None => RouteClass::Unexplained,
        }
    }

    fn named_node(&self, route: &Route) -> Option<&'a str> {
        let lower_case = route.name.to_ascii_lowercase();
        let node_part = name::parse_node_part(&lower_case).unwrap_or(&lower_case);
        self.node_by_name_part.get(node_part).copied()
    }

    fn looks_like_ours(&self, route: &Route, named_node: Option<&str>) -> bool {
        if self.is_of_deleted_node(route) {
            return true;
        }
        if name::parse_node_part(&route.name).is_none() {
            return named_node.is_some() && self.is_in_cluster(route) && route.next_hop.is_some();
        }
        let leads_to_named_node = named_node.is_some() && self.node_at_next_hop(route) == named_node;
        self.is_in_cluster(route) || leads_to_named_node
    }

    fn evidence_against(&self, route: &Route) -> Option<Evidence> {
        if self.is_of_deleted_node(route) {
            return Some(Evidence::NodeDeleted);
        }
        if let Some(node) = self.node_at_next_hop(route) {
            return Some(Evidence::NextHopHasOtherRange(node.into()));
        }
        let prefix = route.prefix?;
        let overlaps = |range: &IpNet| range.contains(&prefix) || prefix.contains(range);
        if let Some((node, _)) = self.cluster.nodes.iter().find(|(_, node)| node.ranges.iter().any(overlaps)) {
            return Some(Evidence::RangeTaken(node.clone()));
        }
        let is_unused = self.cluster.unused_addresses.iter().any(|unused| Some(unused.address()) == route.next_hop);
        is_unused.then_some(Evidence::NextHopUnused)
    }

    fn is_of_deleted_node(&self, route: &Route) -> bool {
        let Some(prefix) = route.prefix else { return false };
        self.cluster.deleted_nodes.iter().any(|node| node.ranges.contains(&prefix) && is_named_after(route, &node.name))
    }

    fn is_in_cluster(&self, route: &Route) -> bool {
        route.prefix.is_some_and(|prefix| self.cluster_ranges.contains(&prefix))
    }

    fn node_at_next_hop(&self, route: &Route) -> Option<&'a str> {
        self.node_by_address.get(&route.next_hop?).copied()
    }
}

fn is_named_after(route: &Route, node: &str) -> bool {
    match name::parse_node_part(&route.name) {
        Some(node_part) => node_part.eq_ignore_ascii_case(&name::node_part(node)),
        // Older releases of upstream named a route after its Node alone.
        None => route.name.eq_ignore_ascii_case(node),
    }
}

pub(super) fn is_same_family(range: IpNet, address: IpAddr) -> bool {
    range.addr().is_ipv4() == address.is_ipv4()
}
