//! From Nodes and the routes that exist to the routes that should. No I/O, no clock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::name::{node_of, route_name};
use crate::Cidrs;

/// Every Node of the cluster, by name. A Node that is left out loses its routes.
pub type Nodes = BTreeMap<String, NodeRoutes>;

/// What one Node needs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeRoutes {
    /// Its pod ranges.
    pub ranges: Vec<IpNet>,
    /// The addresses of its primary NIC. While they are unknown, its routes stay as they are.
    pub addresses: Option<Vec<IpAddr>>,
}

impl NodeRoutes {
    /// A Node with these ranges and, if known, addresses.
    pub fn new(ranges: Vec<IpNet>, addresses: Option<Vec<IpAddr>>) -> Self {
        Self { ranges, addresses }
    }
}

/// What the plan needs to know of a route. Anybody may have made it, so any part may be missing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Its name, which compares without case.
    pub name: String,
    /// Its destination, unless that is a service tag.
    pub prefix: Option<IpNet>,
    /// Its next hop, if that is a virtual appliance.
    pub next_hop: Option<IpAddr>,
}

impl Route {
    /// A route with these parts.
    pub fn new(name: impl Into<String>, prefix: Option<IpNet>, next_hop: Option<IpAddr>) -> Self {
        Self { name: name.into(), prefix: prefix.map(|prefix| prefix.trunc()), next_hop }
    }
}

/// Why a pod range has no route.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// The Node's addresses are not known.
    #[error("the next hop for {0} is not known")]
    UnknownNextHop(IpNet),
    /// The NIC has no address of the range's family.
    #[error("the primary NIC has no address of the same family as {0}")]
    NoAddress(IpNet),
    /// Another route has the prefix or the name.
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
    #[error("Azure refuses it in a table that has {routes} routes: {said}")]
    Refused {
        /// How many routes the table has.
        routes: usize,
        /// Azure's reason.
        said: String,
    },
    /// No route name can hold the Node's.
    #[error("the Node's name is too long for the name of a route")]
    NameTooLong,
}

/// One write of the table, and where it leaves each Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The positions of the routes to drop, ascending.
    pub remove: Vec<usize>,
    /// The routes to write, each with its Node. One replaces the route of its name, if there is one.
    pub put: Vec<(String, Route)>,
    /// The Nodes that will still lack a route, with the first reason.
    pub unrouted: BTreeMap<String, Obstacle>,
}

impl Plan {
    /// Whether the table is already as it should be.
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.put.is_empty()
    }

    /// Makes the changes to a copy of the routes that the plan was made from.
    pub fn apply(&self, routes: &[Route]) -> Vec<Route> {
        let replaced: HashSet<_> = self.put.iter().map(|(_, route)| route.name.to_ascii_lowercase()).collect();
        let kept = routes.iter().enumerate().filter(|(position, route)| {
            self.remove.binary_search(position).is_err() && !replaced.contains(&route.name.to_ascii_lowercase())
        });
        kept.map(|(_, route)| route).chain(self.put.iter().map(|(_, route)| route)).cloned().collect()
    }
}

/// Plans the one write that makes our routes match `nodes`, in a table that takes `capacity` routes.
pub fn plan(routes: &[Route], nodes: &Nodes, cluster: &Cidrs, capacity: usize) -> Plan {
    let mut draft = Draft { capacity, ..Draft::default() };
    for (position, route) in routes.iter().enumerate() {
        match judge(route, nodes, cluster) {
            Verdict::Stale => draft.plan.remove.push(position),
            Verdict::Serves(node) => draft.keep(route, Some((node, position))),
            Verdict::Foreign => draft.keep(route, None),
        }
    }
    for (name, node) in nodes {
        for &range in &node.ranges {
            if let Err(obstacle) = draft.route(name, node, range) {
                draft.plan.unrouted.entry(name.clone()).or_insert(obstacle);
            }
        }
    }
    draft.plan.remove.sort_unstable();
    draft.plan
}

enum Verdict<'a> {
    /// Ours, and for a range that this Node has.
    Serves(&'a str),
    /// Ours, and wanted by no Node.
    Stale,
    Foreign,
}

fn judge<'a>(route: &Route, nodes: &'a Nodes, cluster: &Cidrs) -> Verdict<'a> {
    let name = route.name.to_ascii_lowercase();
    let current_form = node_of(&name);
    let in_cluster = route.prefix.is_some_and(|prefix| cluster.contains(&prefix));
    // Older releases of upstream named a route after its Node alone.
    let Some((node_name, node)) = nodes.get_key_value(current_form.unwrap_or(&name)) else {
        // Clusters can share a table: the same form of name outside our range is another's.
        return if current_form.is_some() && in_cluster { Verdict::Stale } else { Verdict::Foreign };
    };
    if route.prefix.is_some_and(|prefix| node.ranges.contains(&prefix)) {
        return Verdict::Serves(node_name);
    }
    let is_ours = match current_form {
        Some(_) => {
            let leads_to_node = node.addresses.iter().flatten().any(|address| Some(*address) == route.next_hop);
            let has_wanted_name = node.ranges.iter().any(|range| route_name(node_name, *range).as_ref() == Some(&name));
            in_cluster || leads_to_node || has_wanted_name
        }
        None => in_cluster && route.next_hop.is_some(),
    };
    if is_ours { Verdict::Stale } else { Verdict::Foreign }
}

/// The table as the plan so far would leave it.
#[derive(Default)]
struct Draft<'a> {
    plan: Plan,
    capacity: usize,
    size: usize,
    names: HashSet<String>,
    by_prefix: HashMap<IpNet, Holder<'a>>,
}

#[derive(Clone)]
struct Holder<'a> {
    route: Route,
    /// The Node that an existing route serves, and its position in the table.
    serves: Option<(&'a str, usize)>,
}

impl<'a> Draft<'a> {
    fn keep(&mut self, route: &Route, serves: Option<(&'a str, usize)>) {
        self.size += 1;
        self.names.insert(route.name.to_ascii_lowercase());
        if let Some(prefix) = route.prefix {
            self.by_prefix.entry(prefix).or_insert_with(|| Holder { route: route.clone(), serves });
        }
    }

    fn route(&mut self, name: &str, node: &NodeRoutes, range: IpNet) -> Result<(), Obstacle> {
        let next_hop = next_hop(node, range);
        let Some(Holder { route, serves }) = self.by_prefix.get(&range).cloned() else {
            return self.add(name, range, next_hop?);
        };
        match (serves.filter(|(served, _)| *served == name), next_hop) {
            (Some((_, position)), Ok(next_hop)) => {
                self.repair(name, range, &route, position, next_hop);
                Ok(())
            }
            // An answer with no address proves too little to call a route that exists broken.
            (Some(_), Err(_)) if route.next_hop.is_some() => Ok(()),
            // Somebody else's route does the job.
            (None, Ok(next_hop)) if serves.is_none() && route.next_hop == Some(next_hop) => Ok(()),
            (None, Ok(_)) => Err(Obstacle::InTheWay { range, route: route.name }),
            (_, Err(obstacle)) => Err(obstacle),
        }
    }

    fn add(&mut self, node: &str, range: IpNet, next_hop: IpAddr) -> Result<(), Obstacle> {
        let name = route_name(node, range).ok_or(Obstacle::NameTooLong)?;
        if self.names.contains(&name) {
            return Err(Obstacle::InTheWay { range, route: name });
        }
        if self.size >= self.capacity {
            return Err(Obstacle::TableFull { range, capacity: self.capacity });
        }
        let route = Route::new(name, Some(range), Some(next_hop));
        self.keep(&route, None);
        self.plan.put.push((node.to_owned(), route));
        Ok(())
    }

    /// Corrects the next hop and replaces an older name. Both happen within one write, so routing has no gap.
    fn repair(&mut self, node: &str, range: IpNet, route: &Route, position: usize, next_hop: IpAddr) {
        let has_older_name = node_of(&route.name).is_none();
        let new_name = route_name(node, range).filter(|name| has_older_name && !self.names.contains(name));
        if new_name.is_none() && route.next_hop == Some(next_hop) {
            return;
        }
        if let Some(name) = &new_name {
            self.names.insert(name.clone());
            self.plan.remove.push(position);
        }
        let repaired = Route::new(new_name.unwrap_or_else(|| route.name.clone()), Some(range), Some(next_hop));
        self.plan.put.push((node.to_owned(), repaired));
    }
}

fn next_hop(node: &NodeRoutes, range: IpNet) -> Result<IpAddr, Obstacle> {
    let addresses = node.addresses.as_deref().ok_or(Obstacle::UnknownNextHop(range))?;
    let same_family = |address: &&IpAddr| address.is_ipv4() == range.addr().is_ipv4();
    addresses.iter().find(same_family).copied().ok_or(Obstacle::NoAddress(range))
}
