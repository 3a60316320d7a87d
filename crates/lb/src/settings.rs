//! What the cloud config says about load balancers, with names resolved to ids.

use std::time::Duration;

use azure_ccm_arm::{
    ApiProfile, Capabilities, ExtendedLocation, GroupId, Kind, Name, Resource, ResourceId, Tagging, network::Family,
};
use azure_ccm_config::{Config, LoadBalancer, PoolType};

use crate::names;

/// The settings of one cluster's load balancers.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) cluster: String,
    pub(crate) options: LoadBalancer,
    pub(crate) cache_ttls: CacheTtls,
    pub(crate) capabilities: Capabilities,
    pub(crate) is_dry_run: bool,
    pub(crate) location: Name,
    pub(crate) edge_zone: Option<ExtendedLocation>,
    pub(crate) tagging: Tagging,
    pub(crate) vm_group: GroupId,
    pub(crate) load_balancer_group: GroupId,
    pub(crate) public_ip_group: GroupId,
    pub(crate) private_link_group: GroupId,
    pub(crate) virtual_network: Option<ResourceId>,
    pub(crate) subnet: Option<String>,
    nsg: Option<ResourceId>,
    load_balancers: Vec<LoadBalancerRef>,
    ipv4_pool: Name,
    ipv6_pool: Name,
}

/// How old a cached resource may be when a Service changes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheTtls {
    pub(crate) load_balancer: Duration,
    pub(crate) nsg: Duration,
    pub(crate) public_ip: Duration,
    pub(crate) private_link: Duration,
}

/// An entry of `multipleStandardLoadBalancerConfigurations`. A cluster without that key has a single one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ConfigurationId(pub(crate) usize);

/// One of the load balancers that the cluster may have. Each configuration has a public and an internal one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct LbId {
    pub(crate) configuration: ConfigurationId,
    pub(crate) internal: bool,
}

/// A load balancer that the cluster may have, whether or not it exists.
#[derive(Clone, Debug)]
pub(crate) struct LoadBalancerRef {
    pub(crate) lb: LbId,
    pub(crate) id: ResourceId,
}

impl LbId {
    /// Where the load balancer is in [`Settings::load_balancer_refs`].
    pub(crate) fn position(self) -> usize {
        2 * self.configuration.0 + usize::from(self.internal)
    }
}

impl Settings {
    /// The settings of the cluster that `--cluster-name` calls `cluster`.
    pub fn new(config: &Config, cluster: &str) -> Self {
        let resources = &config.resources;
        let options = &config.load_balancer;
        let network_group = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);
        let cluster_group = |name: &str| GroupId::new(resources.subscription_id.as_str(), name);
        let load_balancer_group = network_group(&resources.load_balancer_resource_group);
        let edge_zone = resources.extended_location().map(|(name, kind)| ExtendedLocation {
            name: name.into(),
            kind: kind.into(),
            ..Default::default()
        });
        let vnet_group = network_group(&resources.vnet_resource_group);
        let nsg_group = network_group(&resources.security_group_resource_group);
        Self {
            cluster: cluster.to_owned(),
            options: options.clone(),
            cache_ttls: CacheTtls::new(config),
            capabilities: ApiProfile::Current.capabilities(),
            is_dry_run: false,
            location: resources.location.as_str().into(),
            edge_zone,
            tagging: Tagging::new(resources.tags(), resources.system_tags()),
            vm_group: cluster_group(&resources.resource_group),
            public_ip_group: network_group(&resources.resource_group),
            // Upstream makes private link services in the cluster's subscription, wherever the network is.
            private_link_group: cluster_group(&resources.private_link_service_resource_group),
            virtual_network: resources.vnet_name.as_ref().map(|name| vnet_group.resource(Kind::VirtualNetwork, name)),
            subnet: resources.subnet_name.clone(),
            nsg: resources.security_group_name.as_ref().map(|name| nsg_group.resource(Kind::SecurityGroup, name)),
            load_balancers: load_balancer_refs(options, cluster, &load_balancer_group),
            load_balancer_group,
            ipv4_pool: names::cluster_pool(cluster, Family::V4),
            ipv6_pool: names::cluster_pool(cluster, Family::V6),
        }
    }

    /// The ids of the load balancers that the cluster may have.
    pub fn load_balancers(&self) -> impl Iterator<Item = &ResourceId> {
        self.load_balancers.iter().map(|reference| &reference.id)
    }

    /// The id of the cluster's NSG.
    pub fn nsg(&self) -> Option<&ResourceId> {
        self.nsg.as_ref()
    }

    /// Whether Local Services need their endpoints to be known.
    pub fn needs_endpoints(&self) -> bool {
        self.is_multiple() || self.drains_by_admin_state()
    }

    pub(crate) fn drains_by_admin_state(&self) -> bool {
        self.options.enable_admin_state_drain && !self.has_nic_based_pools()
    }

    /// Whether there are several load balancers.
    pub fn is_multiple(&self) -> bool {
        !self.options.multiple.is_empty()
    }

    /// Whether Services need the labels of their namespaces.
    pub fn selects_namespaces(&self) -> bool {
        let mut selectors = self.options.multiple.iter().flat_map(|entry| &entry.service_namespace_selector);
        selectors.any(|selector| !selector.is_empty())
    }

    pub(crate) fn load_balancer_refs(&self) -> &[LoadBalancerRef] {
        &self.load_balancers
    }

    pub(crate) fn load_balancer_id(&self, lb: LbId) -> &ResourceId {
        &self.load_balancers[lb.position()].id
    }

    /// The load balancer that `id` is, or is a part of.
    pub(crate) fn load_balancer_of(&self, id: &ResourceId) -> Option<LbId> {
        self.load_balancers.iter().find(|reference| id.is_within(&reference.id)).map(|reference| reference.lb)
    }

    pub(crate) fn has_nic_based_pools(&self) -> bool {
        self.options.pool_type == PoolType::NodeIpConfiguration
    }

    pub(crate) fn cluster_pool(&self, family: Family) -> &Name {
        match family {
            Family::V4 => &self.ipv4_pool,
            Family::V6 => &self.ipv6_pool,
        }
    }

    /// The family of a pool of all Nodes. `None` for any other pool.
    pub(crate) fn cluster_pool_family(&self, pool: &Name) -> Option<Family> {
        [Family::V4, Family::V6].into_iter().find(|family| self.cluster_pool(*family) == pool)
    }

    /// The document of a resource that does not exist yet.
    pub(crate) fn new_resource<P: Default>(&self, id: &ResourceId) -> Resource<P> {
        Resource {
            id: id.clone(),
            name: id.name(),
            location: self.location.clone(),
            extended_location: self.edge_zone.clone(),
            ..Default::default()
        }
    }
}

fn load_balancer_refs(options: &LoadBalancer, cluster: &str, group: &GroupId) -> Vec<LoadBalancerRef> {
    let mut bases: Vec<_> = options.multiple.iter().map(|entry| entry.name.as_str()).collect();
    if bases.is_empty() {
        bases.push(options.name.as_deref().unwrap_or(cluster));
    }
    let mut references = Vec::new();
    for (index, base) in bases.into_iter().enumerate() {
        for internal in [false, true] {
            references.push(LoadBalancerRef {
                lb: LbId { configuration: ConfigurationId(index), internal },
                id: group.resource(Kind::LoadBalancer, names::load_balancer(base, internal)),
            });
        }
    }
    references
}

impl CacheTtls {
    fn new(config: &Config) -> Self {
        let caches = &config.caches;
        if caches.disabled {
            return Self::default();
        }
        Self {
            load_balancer: caches.load_balancer,
            nsg: caches.security_group,
            public_ip: caches.public_ip,
            private_link: caches.private_link_service,
        }
    }
}
