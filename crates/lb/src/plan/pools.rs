//! Backend pools: which are needed, and the addresses of those that are IP-based.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use azure_ccm_arm::{
    Child, Name,
    network::{Family, Pool, PoolAddress},
};

use super::{
    Action, Body, Put, Step, Urgency, World,
    balancers::is_cluster_pool,
    board::{Board, pools_of},
    case::Case,
    homes::node_homes,
    members,
    placement::MAX_MEMBERS,
};
use crate::{Lookup, Node, intent::Subject, names, observed::Source, problem::Problem};

/// A pool that Services need.
pub(super) struct Demand {
    pub(super) board: usize,
    pub(super) name: Name,
    pub(super) family: Family,
    pub(super) is_local: bool,
    pub(super) cases: Vec<usize>,
}

pub(super) fn plan(world: &World<'_>, cases: &mut [Case<'_>], spent: &HashSet<usize>, steps: &mut Vec<Step>) {
    let mut homes = None;
    let mut by_nic = Vec::new();
    for demand in demands(world, cases).into_values().filter(|demand| !spent.contains(&demand.board)) {
        let board = &world.boards[demand.board];
        let (held, id) = (board.pool(&demand.name), board.pool_id(&demand.name));
        let is_preconfigured = world.settings.options.preconfigured_pools.covers(board.slot.internal)
            && !world.observed.made_pools.contains(&id);
        // A pool that rules are about to name comes with those rules.
        let comes_with_rules = held.is_none()
            && demand
                .cases
                .iter()
                .any(|at| cases[*at].fronts.iter().all(|front| front.pools.get(1) != Some(&demand.name)));
        if comes_with_rules || (is_preconfigured && !demand.is_local) {
            continue;
        }
        let has_nics = held.is_some_and(|pool| !pool.properties.ip_configurations.is_empty());
        let has_addresses = !has_nics && held.is_some_and(|pool| addresses(pool).next().is_some());
        let (action, is_awaited) = match held {
            Some(_) if world.settings.pools_by_nic() && !has_addresses => {
                by_nic.push(demand);
                continue;
            }
            Some(pool) if world.settings.pools_by_nic() => (Some(put(world, board, pool.clone(), Vec::new())), false),
            Some(pool) if has_nics => (Some(members::convert(world, board, pool)), false),
            _ if world.settings.network.is_none() => {
                demand.cases.iter().for_each(|at| cases[*at].halt(Problem::Unconfigured("vnetName").into()));
                continue;
            }
            _ => {
                let homes = homes.get_or_insert_with(|| node_homes(world, cases));
                let (nodes, is_complete) = wanted_nodes(world, cases, &demand, homes);
                let action = fill(world, board, &demand, held, &nodes);
                let is_awaited = held.is_some() && !has_addresses && (action.is_some() || !is_complete);
                (action, is_awaited)
            }
        };
        let urgency = match (is_awaited, demand.is_local && held.is_some()) {
            (true, _) if demand.is_outnumbered(cases) => Urgency::Bulk,
            (true, _) if !demand.is_local || cases[demand.cases[0]].is_published() => Urgency::Urgent,
            (false, true) => Urgency::Bulk,
            _ => Urgency::Normal,
        };
        let waiters = demand.wait(cases, is_awaited);
        steps.extend(action.map(|action| Step { urgency, waiters, ..Step::new(action, Vec::new()) }));
    }
    members::plan(world, cases, &by_nic, steps);
}

impl Demand {
    /// Whether most of its Services still lack their rules, and none is losing traffic. The rules then go first, so that the
    /// pool and the NSG can be written side by side.
    fn is_outnumbered(&self, cases: &[Case<'_>]) -> bool {
        let all = || self.cases.iter().map(|at| &cases[*at]);
        !all().any(Case::is_published) && 2 * all().filter(|case| case.is_balanced).count() < self.cases.len()
    }
    /// Gives those to be told of a failure: all that wait for a first member, and else one for all.
    pub(super) fn wait(&self, cases: &mut [Case<'_>], is_awaited: bool) -> Vec<crate::Uid> {
        self.cases.iter().for_each(|at| cases[*at].unreachable |= is_awaited);
        self.cases.iter().take(if is_awaited { usize::MAX } else { 1 }).map(|at| cases[*at].uid().clone()).collect()
    }
}

/// A frozen Service's pools go on following the Nodes.
fn demands(world: &World<'_>, cases: &[Case<'_>]) -> BTreeMap<(usize, Name), Demand> {
    let mut all = BTreeMap::new();
    let shared = [Family::V4, Family::V6].map(|family| (family, world.settings.cluster_pool(family)));
    for (index, case) in cases.iter().enumerate().filter(|(_, case)| !case.subject.is_leaving()) {
        let planned = case
            .home
            .iter()
            .flat_map(|home| case.fronts.iter().flat_map(|front| &front.pools).map(|name| (*home, name.clone())));
        let rules = world
            .boards
            .iter()
            .enumerate()
            .flat_map(|(at, board)| board.holding(case.subject).rules.iter().map(move |rule| (at, rule)));
        let standing =
            rules.filter(|_| case.halted.is_some()).flat_map(|(at, rule)| pools_of(rule).map(move |name| (at, name)));
        for (board, name) in planned.chain(standing) {
            let is_own = |family: &Family| world.settings.is_multiple() && case.subject.local_pool(*family) == name;
            let kind = shared.iter().find(|(_, shared)| *shared == name).map(|(family, _)| (*family, false));
            let Some((family, is_local)) =
                kind.or_else(|| [Family::V4, Family::V6].into_iter().find(is_own).map(|family| (family, true)))
            else {
                continue;
            };
            let demand = all.entry((board, name.clone())).or_insert_with(|| Demand {
                board,
                name,
                family,
                is_local,
                cases: Vec::new(),
            });
            if demand.cases.last() != Some(&index) {
                demand.cases.push(index);
            }
        }
    }
    all
}

pub(super) fn addresses(pool: &Pool) -> impl Iterator<Item = (IpAddr, &Child<PoolAddress>)> {
    pool.properties.addresses.iter().filter_map(|entry| Some((entry.properties.address.as_ref()?.parse().ok()?, entry)))
}

fn endpoint_nodes<'a>(world: &World<'a>, subject: &Subject) -> impl Iterator<Item = &'a Node> + use<'a> {
    let (nodes, names) = (world.facts.nodes, world.facts.endpoints.get(subject.key.as_str()).into_iter().flatten());
    names
        .filter_map(move |name| nodes.get(nodes.binary_search_by(|node| node.name.cmp(name)).ok()?))
        .filter(|node| node.by_ip)
}

/// A pool that comes with a Service's rules. A Local Service's is sent with its members: if Azure takes them, that saves a
/// write for each Service, and if not, the next plan sees an empty pool.
pub(super) fn new_pool(world: &World<'_>, subject: &Subject, name: &Name, family: Family) -> Pool {
    let mut pool = Pool::new(name.clone(), Default::default());
    if let Some(network) = world.settings.network.clone().filter(|_| !is_cluster_pool(world, name)) {
        let members: BTreeMap<_, _> =
            endpoint_nodes(world, subject).filter_map(|node| Some((node.address(family)?, node))).collect();
        pool.properties.addresses = members.into_iter().map(|(address, node)| member(address, node, None)).collect();
        pool.properties.virtual_network = Some(network.into());
    }
    pool
}

fn member(address: IpAddr, node: &Node, standing: Option<&Child<PoolAddress>>) -> Child<PoolAddress> {
    let name = if node.name.len() <= names::MAX_LENGTH {
        node.name.to_string()
    } else {
        address.to_string().replace(':', "_")
    };
    let new = || PoolAddress { address: Some(address.to_string()), ..Default::default() };
    Child::new(name, standing.map_or_else(new, |entry| entry.properties.clone()))
}

/// The Nodes of a pool, and whether those are known to be all.
fn wanted_nodes<'a>(
    world: &World<'a>,
    cases: &[Case<'_>],
    demand: &Demand,
    homes: &[Option<usize>],
) -> (Vec<&'a Node>, bool) {
    let nodes = world.facts.nodes;
    if demand.is_local {
        return (endpoint_nodes(world, cases[demand.cases[0]].subject).collect(), true);
    }
    let entry = world.boards[demand.board].slot.entry;
    let is_complete =
        !world.settings.is_multiple() || nodes.iter().all(|node| !node.by_ip || node.set != Lookup::Pending);
    (
        nodes
            .iter()
            .zip(homes)
            .filter(|(node, home)| node.by_ip && **home == Some(entry))
            .map(|(node, _)| node)
            .collect(),
        is_complete,
    )
}

fn fill(world: &World<'_>, board: &Board<'_>, demand: &Demand, held: Option<&Pool>, nodes: &[&Node]) -> Option<Action> {
    let standing: HashMap<_, _> = held.into_iter().flat_map(addresses).collect();
    // A Node that shows no address just now keeps the one that it had.
    let former = |node: &Node| standing.iter().find(|(_, entry)| entry.name == *node.name).map(|(address, _)| *address);
    let address_of =
        |node: &Node| node.address(demand.family).or_else(|| node.addresses.is_empty().then(|| former(node)).flatten());
    let mut wanted: Vec<_> = nodes.iter().filter_map(|node| Some((address_of(node)?, *node))).collect();
    wanted.sort_by_key(|(address, _)| (!standing.contains_key(address), *address));
    wanted.dedup_by_key(|(address, _)| *address);
    wanted.truncate(MAX_MEMBERS);
    let is_same = wanted.len() == standing.len() && wanted.iter().all(|(address, _)| standing.contains_key(address));
    // With every Node excluded, the last members are better than none.
    if held.is_some() && (is_same || (wanted.is_empty() && !world.settings.is_multiple())) {
        return None;
    }
    let entry = |(address, node): (IpAddr, &Node)| member(address, node, standing.get(&address).copied());
    let pool = held.cloned().unwrap_or_else(|| Pool::new(demand.name.clone(), Default::default()));
    Some(put(world, board, pool, wanted.into_iter().map(entry).collect()))
}

/// Addresses are written through the pool's own path: a write of the load balancer may ignore them.
fn put(world: &World<'_>, board: &Board<'_>, mut pool: Pool, mut entries: Vec<Child<PoolAddress>>) -> Action {
    // The network goes on the pool or on each address, never on both.
    for entry in &mut entries {
        (entry.properties.virtual_network, entry.properties.subnet) = (None, None);
    }
    pool.properties.virtual_network =
        world.settings.network.clone().filter(|_| !world.settings.pools_by_nic()).map(Into::into);
    pool.properties.addresses = entries;
    let (resource, id) = (Source::Balancer(board.slot.id.clone()), board.pool_id(&pool.name));
    Action::Put(Put { id, ..Put::whole(resource, board.document.map(|document| &**document), Body::Pool(pool)) })
}
