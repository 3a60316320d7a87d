//! Which Services listen on each port of a destination, and which sources they ask for there.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use azure_ccm_arm::{
    Name,
    network::{Family, Pool, TransportProtocol},
};

use crate::{
    documents::{backend_port, frontend_port, has_floating_ip, ip_members},
    guard::{
        Guard, Service, SourceRules,
        index::{Owner, Route},
        ownership::{is_cluster_pool, is_local_pool},
    },
    sources::{INTERNET, Sources, VIRTUAL_NETWORK},
};

/// A Service, or an orphaned rule, that has a say in one port of a destination.
#[derive(Clone, Copy)]
pub(super) struct Listener<'a> {
    pub(super) protocol: TransportProtocol,
    pub(super) role: Role<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Role<'a> {
    /// A load-balancing rule of the Service sends traffic there, so nobody else has a say.
    Serving(&'a Service, Route<'a>),
    /// The Service asks for the port. Its rule may be yet to come, or be one that the NSG does not see there.
    Asking(&'a Service),
    /// The destination is an additional address in the Service's status.
    Listing(&'a Service),
    /// A rule that no Service has taken over sends traffic there.
    Orphan,
}

impl<'a> Listener<'a> {
    pub(super) fn service(&self) -> Option<&'a Service> {
        match self.role {
            Role::Serving(service, _) | Role::Asking(service) | Role::Listing(service) => Some(service),
            Role::Orphan => None,
        }
    }

    /// An NSG has no rule for SCTP alone, so an SCTP port is opened for every protocol.
    pub(super) fn takes(&self, protocol: TransportProtocol) -> bool {
        self.protocol == protocol || self.protocol == TransportProtocol::All
    }
}

pub(super) type Listeners<'a> = BTreeMap<u16, Vec<Listener<'a>>>;

/// What a destination is to the cluster. Destinations that are alike in this, and in their rules, are checked once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Destination {
    /// A Node's address, with the indexes of the [`Directory::pools`] that send traffic to it.
    Node(Family, Vec<usize>),
    Other(IpAddr),
}

/// A pool that rules without floating IP send traffic to.
struct TargetPool<'a> {
    /// `None` for a NIC-based pool, which does not show its members' addresses.
    members: Option<HashSet<IpAddr>>,
    routes: Vec<Route<'a>>,
}

/// Finds the listeners of a destination.
pub(super) struct Directory<'g, 'a> {
    guard: &'g Guard<'a>,
    by_frontend: HashMap<IpAddr, Vec<Route<'a>>>,
    frontend_names: HashMap<IpAddr, &'a Name>,
    by_additional_address: HashMap<IpAddr, Vec<&'a Service>>,
    pools: Vec<TargetPool<'a>>,
    /// All members of each IP-based pool of the cluster in which some member has no Node. Such a member stays in the
    /// pool until no VM has its address.
    members: HashSet<IpAddr>,
}

impl<'g, 'a> Directory<'g, 'a> {
    pub(super) fn new(guard: &'g Guard<'a>) -> Self {
        let mut by_frontend = HashMap::<_, Vec<_>>::new();
        let mut pools = Vec::new();
        let mut pool_indexes = HashMap::new();
        for route in guard.routes() {
            if let Some(address) = route.frontend.address {
                by_frontend.entry(address).or_default().push(*route);
            }
            if has_floating_ip(route.rule) {
                continue;
            }
            let Some(pool) = guard.load_balancer(route.load_balancer).and_then(|found| found.pool_of(route.rule))
            else {
                continue;
            };
            let index = *pool_indexes.entry((route.load_balancer, &pool.name)).or_insert_with(|| {
                let is_by_nic = !pool.properties.ip_configurations.is_empty();
                let members = (!is_by_nic).then(|| ip_members(pool).map(|(address, _)| address).collect());
                pools.push(TargetPool { members, routes: Vec::new() });
                pools.len() - 1
            });
            pools[index].routes.push(*route);
        }
        let frontends = guard.load_balancers().iter().flat_map(|load_balancer| load_balancer.frontends());
        let frontend_names =
            frontends.filter_map(|frontend| Some((frontend.address?, &frontend.document.name))).collect();
        let mut by_additional_address = HashMap::<_, Vec<_>>::new();
        for &service in guard.services {
            for address in &service.additional_addresses {
                by_additional_address.entry(*address).or_default().push(service);
            }
        }
        let all_pools = guard.documents.load_balancers.iter().flat_map(|document| &document.properties.pools);
        let is_ours = |pool: &&Pool| {
            is_cluster_pool(&pool.name, &guard.cluster.name)
                || guard.services.iter().any(|service| is_local_pool(&pool.name, service))
        };
        let has_member_without_node =
            |pool: &&Pool| ip_members(pool).any(|(address, _)| guard.node_at(address).is_none());
        let members = all_pools
            .filter(has_member_without_node)
            .filter(is_ours)
            .flat_map(ip_members)
            .map(|(address, _)| address)
            .collect();
        Self { guard, by_frontend, frontend_names, by_additional_address, pools, members }
    }

    pub(super) fn classify(&self, address: IpAddr) -> Destination {
        let family = Family::of(address);
        // Azure gives the address of a VM that has gone to the next frontend that needs one.
        if self.frontend_names.contains_key(&address) {
            return Destination::Other(address);
        }
        let node = self.guard.node_at(address);
        // That no VM has an address says nothing if it is a public IP's.
        let has_departed =
            self.guard.evidence.departed_addresses.contains(&address) && self.guard.public_ip_at(address).is_none();
        let is_leaving = node.map_or(has_departed, |node| !node.is_member);
        let is_first_address = node
            .is_some_and(|node| node.addresses.iter().find(|other| Family::of(**other) == family) == Some(&address));
        let is_unlisted = node.is_none()
            && self.guard.evidence.unlisted_addresses.contains(&address)
            && self.guard.public_ip_at(address).is_none();
        let has_member = |index: &usize| match &self.pools[*index].members {
            Some(members) => members.contains(&address),
            None => is_first_address || is_unlisted,
        };
        let pools: Vec<_> = (0..self.pools.len()).filter(has_member).collect();
        let is_claimed = || {
            self.by_additional_address.contains_key(&address) || !self.guard.claimants(Some(address), None).is_empty()
        };
        let was_node = has_departed || is_unlisted;
        if node.is_none() && !self.members.contains(&address) && pools.is_empty() && (!was_node || is_claimed()) {
            return Destination::Other(address);
        }
        Destination::Node(family, if is_leaving { Vec::new() } else { pools })
    }

    /// Whether an address that is no Node's can be tied to a Service of this cluster, or `prune` was told of it.
    pub(super) fn is_tied(&self, address: IpAddr) -> bool {
        let mut routes = self.by_frontend.get(&address).into_iter().flatten();
        self.guard.evidence.pruned_addresses.contains(&address)
            || self.by_additional_address.contains_key(&address)
            || routes.any(|route| route.service().is_some())
            || !self.claimants(address).is_empty()
    }

    fn claimants(&self, address: IpAddr) -> Vec<&'a Service> {
        let mut claimants = self.guard.claimants(Some(address), self.guard.public_ip_at(address));
        if let Some(Owner::Service(service)) = self.frontend_names.get(&address).map(|name| self.guard.owner(name)) {
            claimants.push(service);
        }
        claimants
    }

    pub(super) fn listeners(&self, destination: &Destination) -> Listeners<'a> {
        let mut listeners = Listeners::new();
        match destination {
            Destination::Node(family, pools) => {
                let routes = pools.iter().flat_map(|index| &self.pools[*index].routes);
                for route in routes.filter(|route| route.frontend.family() == Some(*family)) {
                    self.add_route(&mut listeners, route);
                }
                for &service in self.guard.services {
                    add_ports(&mut listeners, service, Role::Asking(service), PortKind::Node);
                }
                self.add_former_node_ports(&mut listeners);
            }
            Destination::Other(address) => self.add_listeners_of(*address, &mut listeners),
        }
        listeners
    }

    /// A node port that a rule still sends to is its Service's on every Node, in the pool or not.
    fn add_former_node_ports(&self, listeners: &mut Listeners<'a>) {
        for route in self.pools.iter().flat_map(|pool| &pool.routes) {
            let Some((service, port)) = route.service().zip(backend_port(route.rule)) else { continue };
            if let Some(protocol) = route.rule.properties.protocol.known()
                && service.ports.iter().all(|asked| asked.node_port != Some(port) || asked.protocol != protocol)
            {
                listeners.entry(port).or_default().push(Listener { protocol, role: Role::Asking(service) });
            }
        }
    }

    fn add_listeners_of(&self, address: IpAddr, listeners: &mut Listeners<'a>) {
        let mut claimants = self.claimants(address);
        for route in self.by_frontend.get(&address).into_iter().flatten() {
            if has_floating_ip(route.rule) {
                self.add_route(listeners, route);
            } else {
                add_frontend_port(listeners, route);
            }
            claimants.extend(route.service());
        }
        let is_free = claimants.is_empty()
            && !self.frontend_names.contains_key(&address)
            && self.guard.public_ip_at(address).is_none();
        claimants.sort_by_key(|service| &service.uid);
        claimants.dedup_by_key(|service| &service.uid);
        for service in claimants {
            add_ports(listeners, service, Role::Asking(service), PortKind::Service);
        }
        for &service in self.by_additional_address.get(&address).into_iter().flatten() {
            let is_listed = is_free && service.published.contains(&address);
            let role = if is_listed { Role::Listing(service) } else { Role::Asking(service) };
            let kind = if service.disables_floating_ip { PortKind::Node } else { PortKind::Service };
            add_ports(listeners, service, role, kind);
        }
    }

    fn add_route(&self, listeners: &mut Listeners<'a>, route: &Route<'a>) {
        let role = match route.owner {
            Owner::Service(service) => Role::Serving(service, *route),
            Owner::Orphan if !self.guard.is_pruned(route) && self.guard.claimants_of(&route.frontend).is_empty() => {
                Role::Orphan
            }
            Owner::Orphan | Owner::Foreign => return,
        };
        match (backend_port(route.rule), route.rule.properties.protocol.known(), route.service()) {
            (Some(port), Some(protocol), _) => listeners.entry(port).or_default().push(Listener { protocol, role }),
            (None, _, Some(service)) if frontend_port(route.rule).is_none() && has_floating_ip(route.rule) => {
                add_ports(listeners, service, role, PortKind::Service);
            }
            _ => {}
        }
    }
}

/// An internal IPv6 frontend has entries although its rules have no floating IP, also on a port that its Service has given up.
fn add_frontend_port<'a>(listeners: &mut Listeners<'a>, route: &Route<'a>) {
    let Some(service) = route.service() else { return };
    if let Some((port, protocol)) = frontend_port(route.rule).zip(route.rule.properties.protocol.known()) {
        listeners.entry(port).or_default().push(Listener { protocol, role: Role::Asking(service) });
    }
}

#[derive(Clone, Copy)]
enum PortKind {
    Service,
    Node,
}

fn add_ports<'a>(listeners: &mut Listeners<'a>, service: &Service, role: Role<'a>, kind: PortKind) {
    for port in &service.ports {
        let number = match kind {
            PortKind::Service => Some(port.port),
            PortKind::Node => port.node_port,
        };
        if let Some(number) = number {
            listeners.entry(number).or_default().push(Listener { protocol: port.protocol, role });
        }
    }
}

fn listed(rules: &SourceRules, family: Family) -> Sources {
    let mut sources = Sources::of_prefixes(family, rules.ranges.iter().copied());
    sources.add(&Sources::parse(family, rules.service_tags.iter().map(Name::as_str)));
    sources
}

/// The sources that a Service does not mind being admitted.
pub(super) fn permitted(service: &Service, family: Family) -> Sources {
    let Some(rules) = &service.sources else { return Sources::none(family) };
    let mut sources = if rules.no_nsg_rule { Sources::none(family) } else { listed(rules, family) };
    if !rules.denies_others() {
        sources.add(&Sources::tag(family, VIRTUAL_NETWORK));
    }
    if service.is_active() && !service.internal && !rules.is_restricted() && !rules.no_nsg_rule {
        sources.add(&Sources::tag(family, INTERNET));
    }
    sources
}

/// The sources that must not lose their access to a Service at a public or an internal address.
pub(super) fn required(rules: &SourceRules, is_internal: bool, family: Family) -> Sources {
    if rules.no_nsg_rule {
        Sources::none(family)
    } else if rules.is_restricted() {
        listed(rules, family)
    } else {
        Sources::tag(family, if is_internal { VIRTUAL_NETWORK } else { INTERNET })
    }
}
