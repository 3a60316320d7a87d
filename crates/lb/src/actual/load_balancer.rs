//! A load balancer, indexed by the names of its parts and by whose each part is.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Child, Name, ResourceId, SubResource,
    network::{
        Frontend, LoadBalancer, LoadBalancerProperties, NetworkSku, Pool, PoolAddress, Probe, Rule, TransportProtocol,
    },
};
use serde::Serialize;

use super::Presence;
use crate::{
    Settings,
    names::prefix_in,
    settings::{LbId, LoadBalancerRef},
};

#[derive(Debug)]
pub(crate) struct LoadBalancerIndex {
    pub(crate) lb: LbId,
    pub(crate) id: ResourceId,
    /// `None` until the load balancer has been read.
    presence: Option<Presence<LoadBalancer>>,
    /// The load balancer is absent, but an earlier process may have made it too lately for a list to show it.
    pub(crate) may_be_unlisted: bool,
    /// What was read, or else the empty load balancer that a first write starts from.
    document: Arc<LoadBalancer>,
    /// By the name prefix of a Service. Like the maps below, it holds positions in the document's lists.
    owned: HashMap<Name, OwnedParts>,
    frontends_by_name: HashMap<Name, usize>,
    frontends_by_ip: HashMap<FrontendIp, usize>,
    probes_by_name: HashMap<Name, usize>,
    pools_by_name: HashMap<Name, usize>,
    /// Positions in [`Self::all_rules`].
    rules_by_frontend: HashMap<Name, Vec<usize>>,
    /// How many rules of any kind use each probe and each pool.
    probe_use: HashMap<Name, usize>,
    pool_use: HashMap<Name, usize>,
}

/// The parts that are named after one Service.
#[derive(Debug, Default)]
struct OwnedParts {
    frontends: Vec<usize>,
    rules: Vec<usize>,
    probes: Vec<usize>,
}

/// A frontend's public IP or private address. Services that want the same one share the frontend.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub(crate) enum FrontendIp {
    Public(ResourceId),
    Private(IpAddr),
}

impl FrontendIp {
    pub(crate) fn of(frontend: &Frontend) -> Option<Self> {
        match &frontend.properties.public_ip {
            Some(public_ip) => Some(Self::Public(public_ip.id.clone())),
            None => private_address(frontend).map(Self::Private),
        }
    }
}

/// NAT rules, NAT pools and outbound rules. None is ever ours.
pub(crate) fn non_balancing_rules(properties: &LoadBalancerProperties) -> impl Iterator<Item = &Rule> {
    properties.nat_rules.iter().chain(&properties.nat_pools).chain(&properties.outbound_rules)
}

pub(crate) fn frontends_of(rule: &Rule) -> impl Iterator<Item = Name> {
    rule.properties.frontend.iter().chain(&rule.properties.frontends).map(name_of)
}

/// The backend pools of a rule. A pool that is in both the singular and the plural field is given once.
pub(crate) fn pools_of(rule: &Rule) -> impl Iterator<Item = Name> {
    let single = rule.properties.pool.as_ref();
    let others = rule.properties.pools.iter().filter(move |pool| single.is_none_or(|single| single.id != pool.id));
    single.into_iter().chain(others).map(name_of)
}

pub(crate) fn name_of(part: &SubResource) -> Name {
    part.id.name()
}

pub(crate) fn private_address(frontend: &Frontend) -> Option<IpAddr> {
    frontend.properties.private_ip.as_ref()?.parse().ok()
}

/// The members of an IP-based pool.
pub(crate) fn ip_members(pool: &Pool) -> impl Iterator<Item = (IpAddr, &Child<PoolAddress>)> {
    let entries = pool.properties.addresses.iter();
    entries.filter_map(|entry| Some((entry.properties.address.as_ref()?.parse().ok()?, entry)))
}

pub(crate) fn protocols_overlap(a: TransportProtocol, b: TransportProtocol) -> bool {
    a == b || a == TransportProtocol::All || b == TransportProtocol::All
}

/// Port 0 is every port.
pub(crate) fn ports_overlap(a: u16, b: u16) -> bool {
    a == b || a == 0 || b == 0
}

/// Whether a rule of any kind takes traffic to this port of its frontend. Port 0 is every port.
pub(crate) fn is_forwarded_port(rule: &Rule, protocol: TransportProtocol, port: u16) -> bool {
    let properties = &rule.properties;
    let ports = match (properties.frontend_port_start, properties.frontend_port_end, properties.frontend_port) {
        (Some(first), Some(last), _) if last > 0 => first..=last,
        (_, _, Some(single)) => single..=single,
        _ => return false,
    };
    let its_protocol = properties.protocol.known().unwrap_or(TransportProtocol::All);
    protocols_overlap(its_protocol, protocol) && (port == 0 || ports.contains(&0) || ports.contains(&port.into()))
}

/// The pools that serve Services: the cluster's, and those that Local Services have to themselves.
pub(crate) fn service_pools<'a>(settings: &Settings, document: &'a LoadBalancer) -> Vec<&'a Pool> {
    let of_services = document.properties.rules.iter().filter(|rule| prefix_in(&rule.name).is_some());
    let used: HashSet<Name> = of_services.flat_map(pools_of).collect();
    let serves = |pool: &&Pool| used.contains(&pool.name) || settings.cluster_pool_family(&pool.name).is_some();
    document.properties.pools.iter().filter(serves).collect()
}

/// The members of some pools, of either type.
pub(crate) struct PoolMembers {
    addresses: HashSet<IpAddr>,
    pub(crate) nics: HashSet<ResourceId>,
}

impl PoolMembers {
    pub(crate) fn of(pools: &[&Pool]) -> Self {
        let addresses = pools.iter().flat_map(|pool| ip_members(pool)).map(|(address, _)| address).collect();
        let configurations = pools.iter().flat_map(|pool| &pool.properties.ip_configurations);
        Self { addresses, nics: configurations.filter_map(|configuration| configuration.id.parent()).collect() }
    }

    /// Whether an address is a member, itself or by the NIC that has it.
    pub(crate) fn has(&self, address: IpAddr, nic: Option<&ResourceId>) -> bool {
        self.addresses.contains(&address) || nic.is_some_and(|nic| self.nics.contains(nic))
    }
}

impl LoadBalancerIndex {
    pub(super) fn new(
        settings: &Settings,
        reference: &LoadBalancerRef,
        presence: Option<Presence<LoadBalancer>>,
    ) -> Self {
        let document = presence.as_ref().and_then(Presence::document).cloned().unwrap_or_else(|| {
            Arc::new(LoadBalancer { sku: NetworkSku::Standard.into(), ..settings.new_resource(&reference.id) })
        });
        let properties = &document.properties;
        let mut index = Self {
            lb: reference.lb,
            id: reference.id.clone(),
            presence,
            may_be_unlisted: false,
            document: Arc::clone(&document),
            owned: HashMap::new(),
            frontends_by_name: positions(&properties.frontends),
            frontends_by_ip: HashMap::new(),
            probes_by_name: positions(&properties.probes),
            pools_by_name: positions(&properties.pools),
            rules_by_frontend: HashMap::new(),
            probe_use: HashMap::new(),
            pool_use: HashMap::new(),
        };
        index.add_owned(&properties.frontends, |owned| &mut owned.frontends);
        index.add_owned(&properties.rules, |owned| &mut owned.rules);
        index.add_owned(&properties.probes, |owned| &mut owned.probes);
        for (position, frontend) in properties.frontends.iter().enumerate() {
            index.frontends_by_ip.extend(FrontendIp::of(frontend).map(|ip| (ip, position)));
        }
        for (position, rule) in properties.rules.iter().chain(non_balancing_rules(properties)).enumerate() {
            for frontend in frontends_of(rule) {
                index.rules_by_frontend.entry(frontend).or_default().push(position);
            }
            for pool in pools_of(rule) {
                *index.pool_use.entry(pool).or_default() += 1;
            }
            if let Some(probe) = &rule.properties.probe {
                *index.probe_use.entry(name_of(probe)).or_default() += 1;
            }
        }
        index
    }

    fn add_owned<P>(&mut self, parts: &[Child<P>], list: fn(&mut OwnedParts) -> &mut Vec<usize>) {
        for (position, part) in parts.iter().enumerate() {
            if let Some(prefix) = prefix_in(&part.name) {
                list(self.owned.entry(prefix).or_default()).push(position);
            }
        }
    }

    pub(crate) fn presence(&self) -> Option<&Presence<LoadBalancer>> {
        self.presence.as_ref()
    }

    pub(crate) fn exists(&self) -> bool {
        matches!(self.presence, Some(Presence::Present(_)))
    }

    /// Whether the load balancer is known to exist, or known not to.
    pub(crate) fn is_certain(&self) -> bool {
        matches!(self.presence, Some(Presence::Present(_) | Presence::Absent))
    }

    pub(crate) fn document(&self) -> &Arc<LoadBalancer> {
        &self.document
    }

    pub(crate) fn name(&self) -> Name {
        self.id.name()
    }

    pub(crate) fn is_basic(&self) -> bool {
        self.document.sku.is(NetworkSku::Basic)
    }

    pub(crate) fn frontend_id(&self, name: &Name) -> ResourceId {
        self.id.child("frontendIPConfigurations", name)
    }

    pub(crate) fn pool_id(&self, name: &Name) -> ResourceId {
        self.id.child("backendAddressPools", name)
    }

    pub(crate) fn frontends(&self) -> &[Frontend] {
        &self.document.properties.frontends
    }

    pub(crate) fn pools(&self) -> &[Pool] {
        &self.document.properties.pools
    }

    pub(crate) fn frontend(&self, name: &Name) -> Option<&Frontend> {
        self.frontends().get(*self.frontends_by_name.get(name)?)
    }

    pub(crate) fn frontend_of(&self, rule: &Rule) -> Option<&Frontend> {
        self.frontend(&frontends_of(rule).next()?)
    }

    pub(crate) fn frontend_with_ip(&self, ip: &FrontendIp) -> Option<&Frontend> {
        self.frontends().get(*self.frontends_by_ip.get(ip)?)
    }

    pub(crate) fn probe(&self, name: &Name) -> Option<&Probe> {
        self.document.properties.probes.get(*self.probes_by_name.get(name)?)
    }

    pub(crate) fn pool(&self, name: &Name) -> Option<&Pool> {
        self.pools().get(*self.pools_by_name.get(name)?)
    }

    /// Load-balancing rules, then those of the other kinds.
    pub(crate) fn all_rules(&self) -> impl Iterator<Item = &Rule> {
        self.document.properties.rules.iter().chain(non_balancing_rules(&self.document.properties))
    }

    pub(crate) fn rule_count(&self) -> usize {
        self.all_rules().count()
    }

    /// Rules of every kind.
    pub(crate) fn rules_on(&self, frontend: &Name) -> impl Iterator<Item = &Rule> {
        self.rules_by_frontend
            .get(frontend)
            .into_iter()
            .flatten()
            .filter_map(|position| self.all_rules().nth(*position))
    }

    pub(crate) fn is_frontend_used(&self, frontend: &Name) -> bool {
        self.rules_by_frontend.contains_key(frontend)
    }

    /// The load balancer's only frontend, if no rule uses it. Azure does not let a load balancer's last frontend go.
    pub(crate) fn unused_last_frontend(&self) -> Option<&Frontend> {
        let [only] = self.frontends() else { return None };
        (!self.is_frontend_used(&only.name)).then_some(only)
    }

    pub(crate) fn rules_using_probe(&self, probe: &Name) -> usize {
        self.probe_use.get(probe).copied().unwrap_or_default()
    }

    pub(crate) fn rules_using_pool(&self, pool: &Name) -> usize {
        self.pool_use.get(pool).copied().unwrap_or_default()
    }

    /// The name prefixes of the Services that have any part here.
    pub(crate) fn name_prefixes(&self) -> impl Iterator<Item = &Name> {
        self.owned.keys()
    }

    pub(crate) fn has_parts_of(&self, prefix: &Name) -> bool {
        self.owned.contains_key(prefix)
    }

    pub(crate) fn has_rules_of(&self, prefix: &Name) -> bool {
        self.rules_of(prefix).next().is_some()
    }

    pub(crate) fn rules_of(&self, prefix: &Name) -> impl Iterator<Item = &Rule> + Clone + use<'_> {
        let positions = self.owned.get(prefix).map_or(&[][..], |owned| &owned.rules);
        positions.iter().map(|position| &self.document.properties.rules[*position])
    }

    pub(crate) fn probes_of(&self, prefix: &Name) -> impl Iterator<Item = &Probe> + use<'_> {
        let positions = self.owned.get(prefix).map_or(&[][..], |owned| &owned.probes);
        positions.iter().map(|position| &self.document.properties.probes[*position])
    }

    pub(crate) fn frontends_named_after(&self, prefix: &Name) -> impl Iterator<Item = &Frontend> + use<'_> {
        let positions = self.owned.get(prefix).map_or(&[][..], |owned| &owned.frontends);
        positions.iter().map(|position| &self.frontends()[*position])
    }

    /// The frontends that a Service's rules use. A frontend is repeated for each rule that uses it.
    pub(crate) fn frontends_used_by(&self, prefix: &Name) -> impl Iterator<Item = &Frontend> + use<'_> {
        self.rules_of(prefix).flat_map(frontends_of).filter_map(|name| self.frontend(&name))
    }

    /// Whether the Service with this prefix has a rule on the frontend.
    pub(crate) fn is_used_by(&self, frontend: &Name, prefix: &Name) -> bool {
        self.rules_on(frontend).any(|rule| rule.name.starts_with(prefix.as_str()))
    }

    /// Whether a rule that is not of the Service with this prefix uses the frontend.
    pub(crate) fn is_used_by_others(&self, frontend: &Name, prefix: &Name) -> bool {
        self.rules_on(frontend).any(|rule| !rule.name.starts_with(prefix.as_str()))
    }
}

fn positions<P>(parts: &[Child<P>]) -> HashMap<Name, usize> {
    parts.iter().enumerate().map(|(position, part)| (part.name.clone(), position)).collect()
}
