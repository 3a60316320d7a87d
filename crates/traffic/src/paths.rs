//! Who reaches what: one [`Path`] for each load-balancing rule.

use std::{cell::RefCell, collections::HashMap, fmt, net::IpAddr, ops::RangeInclusive, sync::Arc};

use azure_ccm_arm::{
    Name, ResourceId,
    network::{Access, AdminState, Family, Pool, Rule, TransportProtocol},
};
use serde::Serialize;

use crate::{
    documents::{
        Documents, ResolvedFrontend, ResolvedLoadBalancer, backend_port, frontend_port, has_floating_ip, id_of,
        ip_members,
    },
    guard::ownership::{name_prefix, prefix_in},
    security_rule::{InboundRule, destination_texts, source_texts},
    sources::{ANY, AZURE_LOAD_BALANCER, AddressSpace, Sources, VIRTUAL_NETWORK},
};

/// The name, priority, access and source of the inbound rules that every NSG has.
const DEFAULT_RULES: [(&str, i32, Access, &str); 3] = [
    ("AllowVnetInBound", 65000, Access::Allow, VIRTUAL_NETWORK),
    ("AllowAzureLoadBalancerInBound", 65001, Access::Allow, AZURE_LOAD_BALANCER),
    ("DenyAllInBound", 65500, Access::Deny, ANY),
];

/// Where connections to one address, protocol and port go, and who may make them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    /// `None` until Azure has allotted the address, or while its public IP has not been read.
    pub address: Option<IpAddr>,
    /// `All` for SCTP and for HA ports.
    pub protocol: TransportProtocol,
    /// `None` for HA ports.
    pub port: Option<u16>,
    /// The name of the load balancer.
    pub load_balancer: Name,
    /// The name of the frontend.
    pub frontend: Name,
    /// The name of the load-balancing rule.
    pub rule: Name,
    /// Whether packets keep the frontend's address. If not, they arrive at each member's own.
    pub floating_ip: bool,
    /// The port at which packets arrive, and which the NSG sees.
    pub backend_port: Option<u16>,
    /// The name of the health probe.
    pub probe: Option<Name>,
    /// The frontend of the Gateway Load Balancer that traffic passes first.
    pub gateway: Option<ResourceId>,
    /// The private link service on the frontend.
    pub private_link_service: Option<ResourceId>,
    /// `None` if the rule names no pool that exists.
    pub pool: Option<Arc<BackendPool>>,
    /// What the NSG does. There are several only if floating IP is off and the NSG treats members differently, and none
    /// if the NSG or the destination is not known.
    pub admissions: Vec<Admission>,
}

/// A backend pool and its members.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BackendPool {
    /// The pool's name within its load balancer.
    pub name: Name,
    /// Its members, of either type.
    pub members: Vec<Member>,
}

/// A member of a [`BackendPool`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Member {
    /// One that was added by address.
    Address {
        /// Usually the name of the Node.
        name: Name,
        /// The private address to which traffic is sent.
        address: IpAddr,
        /// Whether its `adminState` keeps new connections away.
        is_down: bool,
    },
    /// The IP configuration of a NIC that joined.
    Nic(ResourceId),
}

/// What the NSG does with a path's traffic to some destinations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Admission {
    /// The frontend's address, or with floating IP off the members'.
    pub destinations: Vec<IpAddr>,
    /// The rules that decide for some source, by priority: the first that has a source decides for it.
    pub decisions: Vec<Decision>,
}

/// An NSG rule that decides for some sources, whoever made the rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Decision {
    /// The rule's name.
    pub rule: Name,
    /// The rule's priority.
    pub priority: i32,
    /// Whether the rule allows or denies.
    pub access: Access,
    /// Its prefixes and service tags as written, and the names of its application security groups.
    pub sources: Arc<[String]>,
    /// On a path with HA ports, the ports that the rule is limited to. Otherwise empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<RangeInclusive<u16>>,
}

/// The [`Decision`]s for one port of an address, ready to be asked about many clients.
#[derive(Clone, Debug)]
pub struct Verdicts(Vec<(Sources, Decision)>);

struct NsgRule<'a> {
    rule: InboundRule<'a>,
    sources: Arc<[String]>,
    v4_destinations: Sources,
    v6_destinations: Sources,
}

/// Works out [`Path`]s from Azure's documents.
pub struct Traffic<'a> {
    documents: &'a Documents<'a>,
    node_addresses: &'a [IpAddr],
    space: AddressSpace,
    load_balancers: Vec<ResolvedLoadBalancer<'a>>,
    /// For each Service's name prefix, its rules with the index of their load balancer.
    rules_by_prefix: HashMap<Name, Vec<(usize, &'a Rule)>>,
    /// By priority.
    nsg_rules: Vec<NsgRule<'a>>,
    /// Paths share their pools, which can have thousands of members.
    pools: RefCell<HashMap<(usize, Name), Arc<BackendPool>>>,
}

impl<'a> Traffic<'a> {
    /// A NIC-based pool does not show its members' addresses, so `node_addresses` stand in where floating IP is off.
    pub fn new(documents: &'a Documents<'a>, node_addresses: &'a [IpAddr]) -> Self {
        let space = AddressSpace::new(documents.subnet_prefixes());
        let public_ips = documents.public_ips_by_id();
        let mut load_balancers = Vec::new();
        let mut rules_by_prefix = HashMap::<_, Vec<_>>::new();
        for (index, document) in documents.load_balancers.iter().enumerate() {
            load_balancers.push(ResolvedLoadBalancer::new(document, &public_ips));
            for rule in &document.properties.rules {
                if let Some(prefix) = prefix_in(&rule.name) {
                    rules_by_prefix.entry(prefix).or_default().push((index, rule));
                }
            }
        }
        let inbound = documents.nsg.iter().flat_map(|nsg| &nsg.properties.rules).filter_map(InboundRule::new);
        let mut nsg_rules: Vec<_> = inbound.map(|rule| NsgRule::new(rule, &space)).collect();
        nsg_rules.sort_by_key(|entry| entry.rule.priority);
        Self { documents, node_addresses, space, load_balancers, rules_by_prefix, nsg_rules, pools: RefCell::default() }
    }

    /// The paths of all load-balancing rules, whoever made them.
    pub fn paths(&self) -> Vec<Path> {
        let of_one = |index: usize| self.load_balancers[index].rules().iter().filter_map(move |r| self.path(index, r));
        (0..self.load_balancers.len()).flat_map(of_one).collect()
    }

    /// The paths of the Service that has this UID.
    pub fn paths_of(&self, uid: &str) -> Vec<Path> {
        let rules = self.rules_by_prefix.get(&name_prefix(uid)).into_iter().flatten();
        rules.filter_map(|(index, rule)| self.path(*index, rule)).collect()
    }

    /// The rules that decide who may connect to one port of an address. `None` if there is no NSG.
    pub fn verdicts(&self, destination: IpAddr, protocol: TransportProtocol, port: u16) -> Option<Verdicts> {
        let admission = self.admissions(&[destination], protocol, Some(port)).pop()?;
        let with_sources = |decision: Decision| {
            let sources = Sources::parse(Family::of(destination), decision.sources.iter().map(String::as_str));
            (self.space.expand(&sources), decision)
        };
        Some(Verdicts(admission.decisions.into_iter().map(with_sources).collect()))
    }

    fn path(&self, index: usize, rule: &Rule) -> Option<Path> {
        let load_balancer = &self.load_balancers[index];
        let frontend = load_balancer.frontend_of(rule)?;
        let protocol = rule.properties.protocol.known()?;
        let pool = load_balancer.pool_of(rule);
        let destinations = match pool {
            Some(pool) if !has_floating_ip(rule) => self.member_addresses(pool, &frontend),
            _ => frontend.address.into_iter().collect(),
        };
        let shared_pool = |pool: &Pool| {
            let mut pools = self.pools.borrow_mut();
            Arc::clone(pools.entry((index, pool.name.clone())).or_insert_with(|| Arc::new(BackendPool::new(pool))))
        };
        let frontend_id = id_of(&rule.properties.frontend);
        let mut links = self.documents.private_link_services.iter();
        let link = links.find(|link| link.properties.frontends.iter().any(|used| Some(&used.id) == frontend_id));
        Some(Path {
            address: frontend.address,
            protocol,
            port: frontend_port(rule),
            load_balancer: load_balancer.document.id.name(),
            frontend: frontend.document.name.clone(),
            rule: rule.name.clone(),
            floating_ip: has_floating_ip(rule),
            backend_port: backend_port(rule),
            probe: id_of(&rule.properties.probe).map(ResourceId::name),
            gateway: id_of(&frontend.document.properties.gateway).cloned(),
            private_link_service: link.map(|link| link.id.clone()),
            pool: pool.map(shared_pool),
            admissions: self.admissions(&destinations, protocol, backend_port(rule)),
        })
    }

    fn member_addresses(&self, pool: &Pool, frontend: &ResolvedFrontend<'_>) -> Vec<IpAddr> {
        if pool.properties.ip_configurations.is_empty() {
            return ip_members(pool).map(|(address, _)| address).collect();
        }
        let family = frontend.family();
        self.node_addresses.iter().copied().filter(|address| Some(Family::of(*address)) == family).collect()
    }

    /// Groups the destinations by the rules that list them, so that sources are compared once for each group.
    fn admissions(&self, destinations: &[IpAddr], protocol: TransportProtocol, port: Option<u16>) -> Vec<Admission> {
        if self.documents.nsg.is_none() {
            return Vec::new();
        }
        let applies = |entry: &&NsgRule<'_>| match port {
            Some(port) => entry.rule.has_protocol(protocol) && entry.rule.has_port(port),
            None => entry.rule.has_protocol(TransportProtocol::Tcp) || entry.rule.has_protocol(TransportProtocol::Udp),
        };
        let rules: Vec<_> = self.nsg_rules.iter().filter(applies).collect();
        let mut admissions: Vec<Admission> = Vec::new();
        let mut groups = HashMap::new();
        for &destination in destinations {
            let listing: Vec<_> = (0..rules.len()).filter(|index| rules[*index].has_destination(destination)).collect();
            let group = *groups.entry(listing).or_insert_with_key(|listing| {
                let decisions = self.decisions(listing.iter().map(|index| rules[*index]), destination, port.is_none());
                admissions.push(Admission { destinations: Vec::new(), decisions });
                admissions.len() - 1
            });
            admissions[group].destinations.push(destination);
        }
        admissions
    }

    /// Leaves out each rule whose sources have all been decided by earlier ones.
    fn decisions<'r>(
        &self,
        rules: impl Iterator<Item = &'r NsgRule<'r>>,
        destination: IpAddr,
        has_ha_ports: bool,
    ) -> Vec<Decision> {
        let family = Family::of(destination);
        let mut decided = Sources::none(family);
        let mut decisions = Vec::new();
        for entry in rules {
            let rule = &entry.rule;
            let sources = Sources::parse(family, entry.sources.iter().map(String::as_str));
            if sources.minus(&decided).is_empty() {
                continue;
            }
            let takes_everything = rule.has_protocol(TransportProtocol::All) && rule.ports.contains(&(0..=u16::MAX));
            let is_partial = has_ha_ports && !takes_everything;
            if !is_partial {
                decided.add(&self.space.expand(&sources));
            }
            decisions.push(Decision {
                rule: rule.document.name.clone(),
                priority: rule.priority,
                access: rule.access,
                sources: Arc::clone(&entry.sources),
                ports: if is_partial { rule.ports.clone() } else { Vec::new() },
            });
        }
        for (name, priority, access, source) in DEFAULT_RULES {
            let applies = source != VIRTUAL_NETWORK || self.space.is_in_virtual_network(destination);
            if applies && !decided.has_tag(ANY) && !decided.has_tag(source) {
                let sources = [source.to_owned()].into();
                decisions.push(Decision { rule: name.into(), priority, access, sources, ports: Vec::new() });
            }
        }
        decisions
    }
}

impl<'a> NsgRule<'a> {
    fn new(rule: InboundRule<'a>, space: &AddressSpace) -> Self {
        let document = rule.document;
        let groups = document.properties.source_groups.iter().map(|group| group.id.name().to_string());
        let destinations = |family| space.expand(&Sources::parse(family, destination_texts(document)));
        Self {
            rule,
            sources: source_texts(document).map(str::to_owned).chain(groups).collect(),
            v4_destinations: destinations(Family::V4),
            v6_destinations: destinations(Family::V6),
        }
    }

    fn has_destination(&self, address: IpAddr) -> bool {
        self.v4_destinations.contains(address) || self.v6_destinations.contains(address)
    }
}

impl Verdicts {
    /// The rule that decides for a client. Of the service tags, only `Internet` and `VirtualNetwork` can match.
    pub fn for_client(&self, client: IpAddr) -> Option<&Decision> {
        self.0.iter().find(|(sources, _)| sources.contains(client)).map(|(_, decision)| decision)
    }

    /// The rules that decide for anyone, by priority.
    pub fn all(&self) -> impl Iterator<Item = &Decision> {
        self.0.iter().map(|(_, decision)| decision)
    }
}

impl BackendPool {
    fn new(pool: &Pool) -> Self {
        let by_address = ip_members(pool).map(|(address, member)| Member::Address {
            name: member.name.clone(),
            address,
            is_down: member.properties.admin_state == AdminState::Down,
        });
        let by_nic = pool.properties.ip_configurations.iter().map(|reference| Member::Nic(reference.id.clone()));
        Self { name: pool.name.clone(), members: by_address.chain(by_nic).collect() }
    }

    /// How many members may be sent new connections, if their health probes pass.
    pub fn live_members(&self) -> usize {
        self.members.iter().filter(|member| !matches!(member, Member::Address { is_down: true, .. })).count()
    }
}

impl Admission {
    /// Whether any source is admitted, other than Azure's health probes.
    pub fn admits_clients(&self) -> bool {
        self.decisions.iter().any(Decision::admits_clients)
    }
}

impl Decision {
    /// Whether the rule admits any source other than Azure's health probes.
    pub fn admits_clients(&self) -> bool {
        self.access == Access::Allow
            && self.sources.iter().any(|source| !source.eq_ignore_ascii_case(AZURE_LOAD_BALANCER))
    }
}

/// One line for the path, and an indented one for each decision.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{address}")?,
            None => write!(f, "frontend {}", self.frontend)?,
        }
        match self.port {
            Some(port) => write!(f, " {}/{port}", self.protocol)?,
            None => f.write_str(" all ports")?,
        }
        match &self.pool {
            Some(pool) => {
                write!(f, " -> pool {}, {} of {} members", pool.name, pool.live_members(), pool.members.len())?
            }
            None => f.write_str(" -> no pool")?,
        }
        if let Some(port) = self.backend_port
            && !self.floating_ip
        {
            write!(f, ", on port {port}")?;
        }
        for admission in &self.admissions {
            if self.admissions.len() > 1 {
                write!(f, "\n  at {}:", abbreviated(&admission.destinations))?;
            }
            for decision in &admission.decisions {
                write!(f, "\n  {decision}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.access == Access::Allow { "admits" } else { "denies" };
        write!(f, "{verb} {}", abbreviated(&self.sources))?;
        if !self.ports.is_empty() {
            let text = |ports: &RangeInclusive<u16>| match (ports.start(), ports.end()) {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first}-{last}"),
            };
            write!(f, " on port {}", abbreviated(&self.ports.iter().map(text).collect::<Vec<_>>()))?;
        }
        write!(f, " (NSG rule {}, priority {})", self.rule, self.priority)
    }
}

fn abbreviated(items: &[impl ToString]) -> String {
    const MAX_SHOWN: usize = 5;
    let shown = items.iter().take(MAX_SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(MAX_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
