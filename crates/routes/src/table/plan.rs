//! From the cluster and the routes that exist to the one write that is needed. No I/O, no clock.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;

use super::{
    ClusterState, NodeRoutes, Removal,
    evidence::{Classifier, NodeRoute, RouteClass, is_same_family},
    name,
};
use crate::Cidrs;

/// What the planner needs to know of a route. Anybody may have made the route, so any part may be missing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The name, which Azure compares without case.
    pub name: String,
    /// The destination, unless that is a service tag.
    pub prefix: Option<IpNet>,
    /// The next hop's address, if the next hop is a virtual appliance.
    pub next_hop: Option<IpAddr>,
}

impl Route {
    /// A route with these parts. The prefix loses its host bits.
    pub fn new(name: impl Into<String>, prefix: Option<IpNet>, next_hop: Option<IpAddr>) -> Self {
        Self { name: name.into(), prefix: prefix.map(|prefix| prefix.trunc()), next_hop }
    }
}

/// Why a pod range has no route.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// The addresses of the Node's VM are not known.
    #[error("the next hop for {0} is not known")]
    UnknownNextHop(IpNet),
    /// The VM's NIC has no address of the range's family.
    #[error("the primary NIC has no address of the same family as {0}")]
    NoAddress(IpNet),
    /// A route that we may not change has the prefix or the name.
    #[error("route {route:?} is in the way of a route for {range}")]
    InTheWay {
        /// The pod range.
        range: IpNet,
        /// The other route's name.
        route: String,
    },
    /// The table has no room.
    #[error("the route table is full at {capacity} routes, so {range} has no route")]
    TableFull {
        /// The pod range.
        range: IpNet,
        /// How many routes the table takes.
        capacity: usize,
    },
    /// Azure refuses the route: the table is full, or the route is not acceptable.
    #[error("Azure refuses it in a table that has {routes} routes: {reason}")]
    Refused {
        /// How many routes the table has.
        routes: usize,
        /// Azure's error.
        reason: String,
    },
}

/// One write of the table, and the Nodes that it leaves without a route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The routes to remove.
    pub remove: Vec<Removal>,
    /// The routes to write, each with its Node's name. A route replaces an existing one of the same name.
    pub put: Vec<(String, Route)>,
    /// The Nodes that will still lack a route, each with the first reason.
    pub unrouted: BTreeMap<String, Obstacle>,
    /// The next hops of routes that match no Node, and that would go if no VM had these addresses.
    pub unexplained_next_hops: BTreeSet<IpAddr>,
}

impl Plan {
    /// Whether the table needs no write.
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.put.is_empty()
    }
}

/// Plans the write that gives each Node its routes, in a table that takes `capacity` routes.
///
/// `cluster_ranges` is `--cluster-cidr`. A route outside those ranges is never removed for lack of a Node.
pub fn plan(routes: &[Route], cluster: &ClusterState, cluster_ranges: &Cidrs, capacity: usize) -> Plan {
    let classifier = Classifier::new(cluster, cluster_ranges);
    let mut planner = Planner { capacity, ..Planner::default() };
    for route in routes {
        match classifier.classify(route) {
            RouteClass::Stale(removal) => planner.plan.remove.push(removal),
            RouteClass::Wanted(wanted) => planner.keep(route, PrefixOwner::Node(wanted)),
            RouteClass::Foreign => planner.keep(route, PrefixOwner::Foreign(route)),
            RouteClass::Unexplained => {
                planner.keep(route, PrefixOwner::Foreign(route));
                planner.plan.unexplained_next_hops.extend(route.next_hop);
            }
        }
    }
    for (name, node) in &cluster.nodes {
        for &range in &node.ranges {
            if let Err(obstacle) = planner.ensure_route(name, node, range) {
                planner.plan.unrouted.entry(name.clone()).or_insert(obstacle);
            }
        }
    }
    planner.plan
}

/// The plan so far, and the table as that plan would leave it.
#[derive(Default)]
struct Planner<'a> {
    plan: Plan,
    capacity: usize,
    route_count: usize,
    /// In lower case.
    names: HashSet<String>,
    prefixes: HashMap<IpNet, PrefixOwner<'a>>,
}

/// The route that has a prefix. Azure allows only one.
#[derive(Clone)]
enum PrefixOwner<'a> {
    Node(NodeRoute<'a>),
    Foreign(&'a Route),
    /// A route of this name that the plan adds.
    Planned(String),
}

impl<'a> Planner<'a> {
    fn keep(&mut self, route: &Route, owner: PrefixOwner<'a>) {
        self.route_count += 1;
        self.names.insert(route.name.to_ascii_lowercase());
        if let Some(prefix) = route.prefix {
            self.prefixes.entry(prefix).or_insert(owner);
        }
    }

    fn ensure_route(&mut self, node_name: &str, node: &NodeRoutes, range: IpNet) -> Result<(), Obstacle> {
        let next_hop = next_hop(node, range);
        let other_route = match self.prefixes.get(&range).cloned() {
            None => return self.add(node_name, range, next_hop?),
            Some(PrefixOwner::Node(existing)) if existing.node == node_name => {
                // Failing to learn the VM's address is no reason to call the Node's own route broken.
                if next_hop.is_err() && existing.is_named_after_node() && existing.route.next_hop.is_some() {
                    return Ok(());
                }
                self.repair(existing, range, next_hop?);
                return Ok(());
            }
            Some(PrefixOwner::Foreign(route)) if route.next_hop == Some(next_hop.clone()?) => return Ok(()),
            Some(PrefixOwner::Node(NodeRoute { route, .. }) | PrefixOwner::Foreign(route)) => route.name.clone(),
            Some(PrefixOwner::Planned(name)) => name,
        };
        next_hop?;
        Err(Obstacle::InTheWay { range, route: other_route })
    }

    fn add(&mut self, node: &str, range: IpNet, next_hop: IpAddr) -> Result<(), Obstacle> {
        let Some(name) = self.free_name(node, range) else {
            return Err(Obstacle::InTheWay { range, route: name::candidates(node, range).next().unwrap_or_default() });
        };
        if self.route_count >= self.capacity {
            return Err(Obstacle::TableFull { range, capacity: self.capacity });
        }
        let route = Route::new(name.clone(), Some(range), Some(next_hop));
        self.keep(&route, PrefixOwner::Planned(name));
        self.plan.put.push((node.to_owned(), route));
        Ok(())
    }

    /// Corrects a route's next hop and name. Both change within one write, so the range is never without a route.
    fn repair(&mut self, existing: NodeRoute<'_>, range: IpNet, next_hop: IpAddr) {
        let mut repaired = Route::new(existing.route.name.clone(), Some(range), Some(next_hop));
        if existing.needs_new_name()
            && let Some(name) = self.free_name(existing.node, range)
        {
            self.names.insert(name.clone());
            repaired.name = name;
            self.plan.remove.push(existing.replace_with(&repaired));
        }
        if repaired != *existing.route {
            self.plan.put.push((existing.node.to_owned(), repaired));
        }
    }

    fn free_name(&self, node: &str, range: IpNet) -> Option<String> {
        name::candidates(node, range).find(|name| !self.names.contains(name))
    }
}

fn next_hop(node: &NodeRoutes, range: IpNet) -> Result<IpAddr, Obstacle> {
    let addresses = node.addresses.as_deref().ok_or(Obstacle::UnknownNextHop(range))?;
    addresses.iter().copied().find(|address| is_same_family(range, *address)).ok_or(Obstacle::NoAddress(range))
}
