//! What the config says about load balancers, with names resolved to ids.

use azure_ccm_arm::{ExtendedLocation, GroupId, Kind, Name, Resource, ResourceId, Tagging, network::Family};
use azure_ccm_config::{Caches, Config, LoadBalancer, PoolType};

/// The settings of one cluster's load balancers.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) cluster: String,
    cluster_pools: [Name; 2],
    pub(crate) options: LoadBalancer,
    pub(crate) caches: Caches,
    pub(crate) location: Name,
    pub(crate) edge_zone: Option<ExtendedLocation>,
    pub(crate) tagging: Tagging,
    pub(crate) machine_group: GroupId,
    pub(crate) address_group: GroupId,
    pub(crate) link_group: GroupId,
    pub(crate) network: Option<ResourceId>,
    pub(crate) subnet: Option<String>,
    pub(crate) security_group: Option<ResourceId>,
    pub(crate) slots: Vec<Slot>,
}

/// A load balancer that this cluster may have.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    pub(crate) id: ResourceId,
    pub(crate) internal: bool,
    /// Its place in `multipleStandardLoadBalancerConfigurations`; 0 without that.
    pub(crate) entry: usize,
}

impl Settings {
    /// The settings of the cluster that `--cluster-name` calls `cluster`.
    pub fn new(config: &Config, cluster: &str) -> Self {
        let (resources, options) = (&config.resources, &config.load_balancer);
        let group = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);
        let mut names: Vec<_> = options.multiple.iter().map(|entry| entry.name.as_str()).collect();
        if names.is_empty() {
            names.push(options.name.as_deref().unwrap_or(cluster));
        }
        let balancers = group(&resources.load_balancer_resource_group);
        let pair = |(entry, name): (usize, &str)| {
            [(name.to_owned(), false), (format!("{name}-internal"), true)].map(|(name, internal)| Slot {
                id: balancers.resource(Kind::LoadBalancer, name),
                internal,
                entry,
            })
        };
        Self {
            cluster: cluster.to_owned(),
            cluster_pools: [cluster.into(), format!("{cluster}-IPv6").into()],
            options: options.clone(),
            caches: config.caches.clone(),
            location: resources.location.as_str().into(),
            edge_zone: resources.extended_location().map(|(name, kind)| ExtendedLocation {
                name: name.into(),
                kind: kind.into(),
                ..Default::default()
            }),
            tagging: Tagging::new(resources.tags(), resources.system_tags()),
            machine_group: GroupId::new(resources.subscription_id.as_str(), resources.resource_group.as_str()),
            address_group: group(&resources.resource_group),
            // Links stay in the cluster's subscription, which is where upstream makes them.
            link_group: GroupId::new(
                resources.subscription_id.as_str(),
                resources.private_link_service_resource_group.as_str(),
            ),
            network: resources
                .vnet_name
                .as_ref()
                .map(|name| group(&resources.vnet_resource_group).resource(Kind::VirtualNetwork, name)),
            subnet: resources.subnet_name.clone(),
            security_group: resources
                .security_group_name
                .as_ref()
                .map(|name| group(&resources.security_group_resource_group).resource(Kind::SecurityGroup, name)),
            slots: names.into_iter().enumerate().flat_map(pair).collect(),
        }
    }

    /// The load balancers that the cluster may have.
    pub fn balancers(&self) -> impl Iterator<Item = &ResourceId> {
        self.slots.iter().map(|slot| &slot.id)
    }

    /// Its NSG.
    pub fn security_group(&self) -> Option<&ResourceId> {
        self.security_group.as_ref()
    }

    /// Whether there are several load balancers, so that Local Services need their endpoints to be known.
    pub fn is_multiple(&self) -> bool {
        !self.options.multiple.is_empty()
    }

    /// Whether Services need the labels of their namespaces.
    pub fn selects_namespaces(&self) -> bool {
        self.options
            .multiple
            .iter()
            .any(|entry| entry.service_namespace_selector.as_ref().is_some_and(|selector| !selector.is_empty()))
    }

    pub(crate) fn pools_by_nic(&self) -> bool {
        self.options.pool_type == PoolType::NodeIpConfiguration
    }

    pub(crate) fn cluster_pool(&self, family: Family) -> Name {
        self.cluster_pools[usize::from(family == Family::V6)].clone()
    }

    /// A resource that does not exist yet.
    pub(crate) fn blank<P: Default>(&self, id: &ResourceId) -> Resource<P> {
        Resource {
            id: id.clone(),
            name: id.name(),
            location: self.location.clone(),
            extended_location: self.edge_zone.clone(),
            ..Default::default()
        }
    }
}
