//! What has been read from Azure, indexed. It holds nothing that we only intend, and no time.

mod collection;
mod load_balancer;
mod nsg;
mod public_ips;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    GroupId, Name, ResourceId,
    network::{Frontend, LoadBalancer, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use azure_ccm_vmset::PoolTarget;

pub(crate) use self::{
    collection::{Collection, Listing},
    load_balancer::{
        FrontendIp, LoadBalancerIndex, PoolMembers, frontends_of, ip_members, is_forwarded_port, name_of,
        non_balancing_rules, pools_of, ports_overlap, private_address, protocols_overlap, service_pools,
    },
    nsg::{NsgIndex, NsgRule, is_in_our_priorities},
    public_ips::{PublicIps, address_of, dns_label_of, ip_tags_of},
};
use crate::{Settings, settings::LbId};

/// Something to read from Azure.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Query {
    LoadBalancer(LbId),
    /// The load balancers in the cluster's group that are not the cluster's.
    OtherLoadBalancers,
    Nsg,
    Subnet(ResourceId),
    PublicIp(ResourceId),
    PublicIps(GroupId),
    PrivateLink(ResourceId),
    PrivateLinks(GroupId),
    /// The region's availability zones.
    Zones,
    /// The scale set models and instances that name a pool. The pool's own document does not show them all.
    PoolReferences(ResourceId),
    /// The private addresses that VMs have.
    VmAddresses,
    /// The VMs behind a load balancer.
    MemberVms(LbId),
}

/// What a GET has shown.
#[derive(Debug)]
pub(crate) enum Presence<T> {
    Present(Arc<T>),
    /// One 404, which ARM gives now and then for a resource that exists.
    SeemsAbsent,
    /// Two 404s some seconds apart, or our own deletion.
    Absent,
}

/// One new fact about Azure.
#[derive(Debug)]
pub(crate) enum Observation {
    LoadBalancer {
        lb: LbId,
        presence: Presence<LoadBalancer>,
        /// See [`LoadBalancerIndex::may_be_unlisted`].
        may_be_unlisted: bool,
    },
    /// `None` forgets what was read.
    OtherLoadBalancers(Option<Vec<OtherLoadBalancer>>),
    Nsg(Option<Arc<SecurityGroup>>),
    Subnet(ResourceId, Option<Arc<Subnet>>),
    /// `None` forgets the public IP.
    PublicIp(ResourceId, Option<Presence<PublicIp>>),
    PublicIps(GroupId, Option<Listing>),
    PrivateLink(ResourceId, Option<Presence<PrivateLinkService>>),
    PrivateLinks(GroupId, Option<Listing>),
    Zones(Vec<String>),
    PoolReferences(ResourceId, Option<Vec<PoolTarget>>),
    AddressUse(HashMap<IpAddr, AddressUse>),
    MemberVms(LbId, Option<MemberVms>),
}

/// What matters of a load balancer that the cloud config does not name.
#[derive(Debug)]
pub(crate) struct OtherLoadBalancer {
    pub(crate) name: Name,
    /// Of the Services that have rules on it.
    pub(crate) name_prefixes: HashSet<Name>,
    pub(crate) pools: BTreeSet<Name>,
}

/// Whether a VM has an address that no Node shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AddressUse {
    /// A VM has the address, or the lists could not be trusted.
    InUse,
    /// A VM has the address, and has been seen in one of this cluster's backend pools.
    OfMember,
    /// The address was missing from one list of the VMs' addresses.
    SeemsVacant,
    /// The address was missing from two lists in a row.
    Vacant,
}

/// The VMs in a load balancer's cluster pools.
#[derive(Debug, Default)]
pub(crate) struct MemberVms {
    pub(crate) ids: HashSet<ResourceId>,
    pub(crate) addresses: HashSet<IpAddr>,
    pub(crate) is_any_running: bool,
}

#[derive(Debug)]
pub(crate) struct AzureState {
    load_balancers: Vec<LoadBalancerIndex>,
    pub(crate) other_load_balancers: Option<Vec<OtherLoadBalancer>>,
    nsg: NsgState,
    /// `None` if the subnet does not exist.
    pub(crate) subnets: BTreeMap<ResourceId, Option<Arc<Subnet>>>,
    pub(crate) public_ips: PublicIps,
    pub(crate) private_links: Collection<PrivateLinkService>,
    pub(crate) zones: Option<Vec<String>>,
    pub(crate) pool_references: HashMap<ResourceId, Vec<PoolTarget>>,
    pub(crate) address_use: HashMap<IpAddr, AddressUse>,
    pub(crate) member_vms: HashMap<LbId, MemberVms>,
}

#[derive(Debug)]
enum NsgState {
    Unread,
    Absent,
    Present(Arc<NsgIndex>),
}

impl<T> Presence<T> {
    pub(crate) fn document(&self) -> Option<&Arc<T>> {
        match self {
            Self::Present(document) => Some(document),
            Self::SeemsAbsent | Self::Absent => None,
        }
    }
}

impl AzureState {
    /// Nothing has been read yet.
    pub(crate) fn new(settings: &Settings) -> Self {
        let unread = |reference| LoadBalancerIndex::new(settings, reference, None);
        Self {
            load_balancers: settings.load_balancer_refs().iter().map(unread).collect(),
            other_load_balancers: None,
            nsg: NsgState::Unread,
            subnets: BTreeMap::new(),
            public_ips: PublicIps::default(),
            private_links: Collection::default(),
            zones: None,
            pool_references: HashMap::new(),
            address_use: HashMap::new(),
            member_vms: HashMap::new(),
        }
    }

    pub(crate) fn apply(&mut self, settings: &Settings, observation: Observation) {
        match observation {
            Observation::LoadBalancer { lb, presence, may_be_unlisted } => {
                let reference = &settings.load_balancer_refs()[lb.position()];
                let mut index = LoadBalancerIndex::new(settings, reference, Some(presence));
                index.may_be_unlisted = may_be_unlisted;
                self.load_balancers[lb.position()] = index;
            }
            Observation::OtherLoadBalancers(others) => self.other_load_balancers = others,
            Observation::Nsg(Some(document)) => self.nsg = NsgState::Present(Arc::new(NsgIndex::new(document))),
            Observation::Nsg(None) => self.nsg = NsgState::Absent,
            Observation::Subnet(id, subnet) => {
                self.subnets.insert(id, subnet);
            }
            Observation::PublicIp(id, presence) => self.public_ips.set(id, presence),
            Observation::PublicIps(group, listing) => self.public_ips.set_listing(group, listing),
            Observation::PrivateLink(id, presence) => {
                self.private_links.set(id, presence);
            }
            Observation::PrivateLinks(group, listing) => self.private_links.set_listing(group, listing),
            Observation::Zones(zones) => self.zones = Some(zones),
            Observation::PoolReferences(pool, Some(targets)) => {
                self.pool_references.insert(pool, targets);
            }
            Observation::PoolReferences(pool, None) => {
                self.pool_references.remove(&pool);
            }
            Observation::AddressUse(address_use) => self.address_use = address_use,
            Observation::MemberVms(lb, Some(vms)) => {
                self.member_vms.insert(lb, vms);
            }
            Observation::MemberVms(lb, None) => {
                self.member_vms.remove(&lb);
            }
        }
    }

    pub(crate) fn load_balancer(&self, lb: LbId) -> &LoadBalancerIndex {
        &self.load_balancers[lb.position()]
    }

    /// Every load balancer that the cluster may have, whether or not it exists.
    pub(crate) fn load_balancers(&self) -> &[LoadBalancerIndex] {
        &self.load_balancers
    }

    pub(crate) fn is_nsg_read(&self) -> bool {
        !matches!(self.nsg, NsgState::Unread)
    }

    pub(crate) fn nsg(&self) -> Option<&Arc<NsgIndex>> {
        match &self.nsg {
            NsgState::Present(nsg) => Some(nsg),
            NsgState::Unread | NsgState::Absent => None,
        }
    }

    /// Whether another list of the VMs' addresses is needed to tell if a VM has this one.
    pub(crate) fn is_use_undecided(&self, address: IpAddr) -> bool {
        matches!(self.address_use.get(&address), None | Some(AddressUse::SeemsVacant))
    }

    /// Whether an address is a destination of any NSG rule that a cloud controller manager made.
    pub(crate) fn has_nsg_entries_for(&self, address: IpAddr) -> bool {
        self.nsg().is_some_and(|nsg| !nsg.positions_for(address).is_empty())
    }

    /// The address of a frontend. `None` if that is on a public IP which has not been read.
    pub(crate) fn frontend_address(&self, frontend: &Frontend) -> Option<IpAddr> {
        match &frontend.properties.public_ip {
            Some(public_ip) => address_of(self.public_ips.get(&public_ip.id)?),
            None => private_address(frontend),
        }
    }

    /// The frontend that has this IP, on any of the cluster's load balancers.
    pub(crate) fn frontend_with_ip(&self, ip: &FrontendIp) -> Option<(&LoadBalancerIndex, &Frontend)> {
        self.load_balancers.iter().find_map(|index| Some((index, index.frontend_with_ip(ip)?)))
    }

    pub(crate) fn frontend_with_public_ip(&self, id: &ResourceId) -> Option<(&LoadBalancerIndex, &Frontend)> {
        self.frontend_with_ip(&FrontendIp::Public(id.clone()))
    }

    pub(crate) fn has_frontend_in(&self, subnet: &ResourceId) -> bool {
        let mut frontends = self.load_balancers.iter().flat_map(|index| index.frontends());
        frontends.any(|frontend| frontend.properties.subnet.as_ref().is_some_and(|used| used.id == *subnet))
    }

    /// A load balancer that has answered 404 only once, and so may hide any Service's frontends and rules.
    pub(crate) fn uncertain_load_balancer(&self) -> Option<LbId> {
        self.load_balancers.iter().find(|index| !index.is_certain()).map(|index| index.lb)
    }

    /// The frontend that has this address, be it private or that of a public IP.
    pub(crate) fn frontend_with_address(&self, address: IpAddr) -> Option<(&LoadBalancerIndex, &Frontend)> {
        let public_ips =
            self.public_ips.with_address(address).map(|public_ip| FrontendIp::Public(public_ip.id.clone()));
        public_ips.chain([FrontendIp::Private(address)]).find_map(|ip| self.frontend_with_ip(&ip))
    }

    /// What a public IP is attached to, other than our load balancers. Those are left out because their own documents
    /// are fresher than the public IP's `ipConfiguration`.
    pub(crate) fn outside_user<'a>(&self, public_ip: &'a PublicIp) -> Option<&'a ResourceId> {
        let users = public_ip.properties.user.iter().chain(&public_ip.properties.nat_gateway);
        let is_on_ours = |user: &ResourceId| self.load_balancers.iter().any(|index| user.is_within(&index.id));
        users.map(|user| &user.id).find(|user| !is_on_ours(user))
    }

    pub(crate) fn private_link_on(&self, frontend: &ResourceId) -> Option<&PrivateLinkService> {
        self.private_links.all().find(|link| link.properties.frontends.iter().any(|used| used.id == *frontend))
    }
}
