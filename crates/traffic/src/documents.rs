//! What has been read from Azure, and the links between those documents.

use std::{collections::HashMap, net::IpAddr};

use azure_ccm_arm::{
    Child, Name, ResourceId, SubResource,
    network::{
        Family, Frontend, LoadBalancer, Pool, PoolAddress, PrivateLinkService, PublicIp, Rule, SecurityGroup, Subnet,
    },
};
use ipnet::IpNet;

/// Azure's documents, as they were last read. Each must have its `id`.
#[derive(Clone, Debug, Default)]
pub struct Documents<'a> {
    /// The cluster's load balancers that exist.
    pub load_balancers: Vec<&'a LoadBalancer>,
    /// The public IPs of every group that has been listed, whoever owns them.
    pub public_ips: Vec<&'a PublicIp>,
    /// The cluster's network security group.
    pub nsg: Option<&'a SecurityGroup>,
    /// The private link services of every group that has been listed.
    pub private_link_services: Vec<&'a PrivateLinkService>,
    /// The subnets that have been read. Their prefixes count as `VirtualNetwork`, as all private ranges do.
    pub subnets: Vec<&'a Subnet>,
}

impl<'a> Documents<'a> {
    pub(crate) fn load_balancer(&self, id: &ResourceId) -> Option<&'a LoadBalancer> {
        self.load_balancers.iter().copied().find(|load_balancer| load_balancer.id == *id)
    }

    pub(crate) fn subnet_prefixes(&self) -> Vec<IpNet> {
        let properties = self.subnets.iter().map(|subnet| &subnet.properties);
        let texts = properties.flat_map(|subnet| subnet.prefix.iter().chain(&subnet.prefixes));
        texts.filter_map(|text| text.parse().ok()).collect()
    }

    pub(crate) fn public_ips_by_id(&self) -> PublicIps<'a> {
        self.public_ips.iter().map(|public_ip| (&public_ip.id, *public_ip)).collect()
    }
}

pub(crate) type PublicIps<'a> = HashMap<&'a ResourceId, &'a PublicIp>;

/// A frontend, with the public IP that it refers to.
#[derive(Clone, Copy)]
pub(crate) struct ResolvedFrontend<'a> {
    pub(crate) document: &'a Frontend,
    /// `None` for an internal frontend, and for a public IP that has not been read.
    pub(crate) public_ip: Option<&'a PublicIp>,
    pub(crate) address: Option<IpAddr>,
}

impl<'a> ResolvedFrontend<'a> {
    fn new(document: &'a Frontend, public_ips: &PublicIps<'a>) -> Self {
        let Some(reference) = &document.properties.public_ip else {
            return Self { document, public_ip: None, address: parse_address(&document.properties.private_ip) };
        };
        let public_ip = public_ips.get(&reference.id).copied();
        Self { document, public_ip, address: public_ip.and_then(address_of) }
    }

    pub(crate) fn public_ip_id(&self) -> Option<&'a ResourceId> {
        id_of(&self.document.properties.public_ip)
    }

    pub(crate) fn is_internal(&self) -> bool {
        self.document.properties.public_ip.is_none() && self.document.properties.public_ip_prefix.is_none()
    }

    /// `None` while its public IP has not been read.
    pub(crate) fn family(&self) -> Option<Family> {
        match (self.address, self.public_ip) {
            (Some(address), _) => Some(Family::of(address)),
            (None, Some(public_ip)) => Some(Family::from_version(&public_ip.properties.version)),
            (None, None) if self.is_internal() => Some(Family::from_version(&self.document.properties.version)),
            (None, None) => None,
        }
    }

    /// Whether `written` listens on the address that this frontend has now.
    pub(crate) fn is_continued_by(&self, written: &ResolvedFrontend<'_>) -> bool {
        if !self.is_internal() || !written.is_internal() {
            return self.public_ip_id() == written.public_ip_id();
        }
        if written.address.is_some() {
            return self.address == written.address;
        }
        // Azure leaves a dynamic address alone for as long as the frontend keeps its name and subnet.
        self.document.name == written.document.name
            && id_of(&self.document.properties.subnet) == id_of(&written.document.properties.subnet)
    }
}

/// A load balancer whose parts can be found by name.
pub(crate) struct ResolvedLoadBalancer<'a> {
    pub(crate) document: &'a LoadBalancer,
    frontends: HashMap<&'a Name, ResolvedFrontend<'a>>,
    pools: HashMap<&'a Name, &'a Pool>,
}

impl<'a> ResolvedLoadBalancer<'a> {
    pub(crate) fn new(document: &'a LoadBalancer, public_ips: &PublicIps<'a>) -> Self {
        let resolve = |frontend: &'a Frontend| (&frontend.name, ResolvedFrontend::new(frontend, public_ips));
        Self {
            document,
            frontends: document.properties.frontends.iter().map(resolve).collect(),
            pools: document.properties.pools.iter().map(|pool| (&pool.name, pool)).collect(),
        }
    }

    /// In the order of the document.
    pub(crate) fn frontends(&self) -> impl Iterator<Item = ResolvedFrontend<'a>> {
        self.document.properties.frontends.iter().filter_map(|frontend| self.frontend(&frontend.name))
    }

    pub(crate) fn frontend(&self, name: &Name) -> Option<ResolvedFrontend<'a>> {
        self.frontends.get(name).copied()
    }

    pub(crate) fn pool(&self, name: &Name) -> Option<&'a Pool> {
        self.pools.get(name).copied()
    }

    pub(crate) fn rules(&self) -> &'a [Rule] {
        &self.document.properties.rules
    }

    pub(crate) fn frontend_of(&self, rule: &Rule) -> Option<ResolvedFrontend<'a>> {
        self.frontend(&rule.properties.frontend.as_ref()?.id.name())
    }

    pub(crate) fn pool_of(&self, rule: &Rule) -> Option<&'a Pool> {
        self.pool(&pool_name(rule)?)
    }
}

pub(crate) fn pool_name(rule: &Rule) -> Option<Name> {
    let reference = rule.properties.pool.as_ref().or(rule.properties.pools.first())?;
    Some(reference.id.name())
}

/// `None` for a rule with HA ports, which takes every port.
pub(crate) fn frontend_port(rule: &Rule) -> Option<u16> {
    as_port(rule.properties.frontend_port)
}

/// The port that the NSG sees.
pub(crate) fn backend_port(rule: &Rule) -> Option<u16> {
    as_port(rule.properties.backend_port)
}

fn as_port(number: Option<i32>) -> Option<u16> {
    u16::try_from(number?).ok().filter(|port| *port != 0)
}

/// With floating IP a packet arrives at the frontend's address. Without it, the packet arrives at the member's own.
pub(crate) fn has_floating_ip(rule: &Rule) -> bool {
    rule.properties.floating_ip == Some(true)
}

/// The members that were added by address. Azure lists those that joined by their NIC in the same field.
pub(crate) fn ip_members(pool: &Pool) -> impl Iterator<Item = (IpAddr, &Child<PoolAddress>)> {
    let by_address = pool.properties.addresses.iter().filter(|member| member.properties.ip_configuration.is_none());
    by_address.filter_map(|member| Some((parse_address(&member.properties.address)?, member)))
}

pub(crate) fn address_of(public_ip: &PublicIp) -> Option<IpAddr> {
    parse_address(&public_ip.properties.address)
}

pub(crate) fn id_of(reference: &Option<SubResource>) -> Option<&ResourceId> {
    reference.as_ref().map(|reference| &reference.id)
}

fn parse_address(text: &Option<String>) -> Option<IpAddr> {
    text.as_deref()?.parse().ok()
}
