//! What the guard is told besides Azure's documents.

use std::{collections::HashSet, net::IpAddr};

use azure_ccm_arm::{
    GroupId, Name, ResourceId,
    network::{Family, TransportProtocol},
};
use ipnet::IpNet;

/// The cluster's settings.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    /// `--cluster-name`.
    pub name: Name,
    /// Every load balancer that the config provides for, public and internal, whether or not it exists.
    pub load_balancers: Vec<ResourceId>,
    /// How Nodes become members.
    pub pool_type: PoolType,
    /// `multipleStandardLoadBalancerConfigurations`.
    pub configurations: Vec<Configuration>,
}

/// Which Nodes belong behind one of several load balancers.
#[derive(Clone, Debug, Default)]
pub struct Configuration {
    /// Its public and its internal load balancer.
    pub load_balancers: Vec<ResourceId>,
    /// `primaryVMSet`.
    pub primary_vm_set: Name,
    /// Whether the configuration has a `nodeSelector`.
    pub has_node_selector: bool,
}

/// How Nodes become members of the cluster's backend pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PoolType {
    /// `nodeIPConfiguration`.
    #[default]
    Nic,
    /// `nodeIP`.
    Ip,
    /// `nodeIP`, with the Nodes shared out among several load balancers.
    IpOnSeveralLoadBalancers,
}

/// A Node that exists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The Node's name, which its entries in IP-based pools have too.
    pub name: Name,
    /// Its `InternalIP` addresses, in order.
    pub addresses: Vec<IpAddr>,
    /// Whether the Node belongs in the pools. `false` lets it leave an IP-based pool, and lets NSG entries for it go.
    pub is_member: bool,
    /// The name of its scale set or availability set.
    pub vm_set: Option<Name>,
    /// The positions in [`Cluster::configurations`] of those whose `nodeSelector` it matches.
    pub selected_by: Vec<usize>,
}

/// Grounds for removal that no document shows.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// Addresses whose Node was seen to go or to drop them, or that no VM has any more.
    pub departed_addresses: HashSet<IpAddr>,
    /// Addresses of Nodes that are no longer listed, and whose VMs may still be in the pools.
    pub unlisted_addresses: HashSet<IpAddr>,
    /// VMs whose Nodes exist and are excluded, and scale sets all of whose Nodes are.
    pub excluded_vms: HashSet<ResourceId>,
    /// Orphans that `prune` was told to delete. A load balancer or a frontend stands for the orphans in or on it.
    pub pruned: HashSet<ResourceId>,
    /// Addresses whose orphaned NSG entries `prune` was told to delete.
    pub pruned_addresses: HashSet<IpAddr>,
}

/// What a Service asks for. The default is an active, public Service with no family, no port and unreadable sources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// `namespace/name`.
    pub name: Name,
    /// `metadata.uid`.
    pub uid: String,
    /// Whether the fields below may be acted on.
    pub state: ServiceState,
    /// The addresses in its status.
    pub published: Vec<IpAddr>,
    /// Other addresses that this process saw the Service have or list, published or not, and whose clean-up is not
    /// finished.
    pub given_up: Vec<IpAddr>,
    /// `spec.ipFamilies`.
    pub families: Vec<Family>,
    /// Whether the Service asks for an internal load balancer.
    pub internal: bool,
    /// The subnet that its annotation names.
    pub subnet: Option<Name>,
    /// The addresses that the Service pins, except one that a public IP's name or a public IP prefix overrides.
    pub pinned_addresses: Vec<IpAddr>,
    /// The public IPs that the Service pins by name.
    pub pinned_public_ips: Vec<ResourceId>,
    /// The prefix from which its managed public IP of each family is to come.
    pub public_ip_prefixes: Vec<(Family, ResourceId)>,
    /// The group in which its managed public IPs are to be. `None` accepts any.
    pub public_ip_group: Option<GroupId>,
    /// The type and value of each IP tag. `None` leaves them as they are.
    pub ip_tags: Option<Vec<(Name, Name)>>,
    /// Its DNS label. An empty one clears the label, and `None` leaves it.
    pub dns_label: Option<Name>,
    /// `azure-pip-retain`.
    pub retains_public_ip: bool,
    /// `azure-additional-public-ips`.
    pub additional_addresses: Vec<IpAddr>,
    /// The load balancers that its annotation and their selectors allow it to stay on. `None` allows all.
    pub eligible_load_balancers: Option<Vec<ResourceId>>,
    /// `spec.ports`.
    pub ports: Vec<Port>,
    /// `azure-disable-load-balancer-floating-ip`.
    pub disables_floating_ip: bool,
    /// Whether the Service is internal and asks for HA ports.
    pub ha_ports: bool,
    /// Who may connect. `None` if that cannot be read, and its NSG entries are to stay as they are.
    pub sources: Option<SourceRules>,
    /// The Gateway Load Balancer that its public traffic is to pass.
    pub gateway: Gateway,
    /// The private link service that the Service asks for.
    pub private_link: Option<PrivateLink>,
    /// If the Service has a pool of its own, the addresses of the Nodes that have its endpoints.
    pub endpoint_addresses: Vec<IpAddr>,
}

/// Whether a Service's spec may be acted on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ServiceState {
    /// The Service's spec is valid. The Service may still be waiting for something, or be refused by Azure.
    #[default]
    Active,
    /// The Service's spec is invalid, so the Service keeps every address and rule that it has, and gains none.
    Frozen,
    /// The Service is being deleted, or is no longer a load balancer of ours.
    Deleting,
}

/// One of a Service's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// `All` for SCTP.
    pub protocol: TransportProtocol,
    /// The port on its address.
    pub port: u16,
    /// The port on each Node.
    pub node_port: Option<u16>,
    /// `false` with `port_<p>_no_lb_rule`.
    pub has_rule: bool,
}

/// Who may connect to a Service. The default is everyone who can reach its address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceRules {
    /// Its valid source ranges.
    pub ranges: Vec<IpNet>,
    /// `azure-allowed-service-tags`.
    pub service_tags: Vec<Name>,
    /// Whether the Service lists ranges, and none is valid. That fails closed, as if the Service asked for the deny
    /// rule.
    pub has_only_invalid_ranges: bool,
    /// `azure-deny-all-except-load-balancer-source-ranges`, which counts only beside ranges.
    pub deny_all: bool,
    /// `azure-disable-load-balancer-nsg-rule`.
    pub no_nsg_rule: bool,
}

/// What `azure-load-balancer-gateway` says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Gateway {
    /// The annotation is absent, so a chain that was made by hand stays.
    #[default]
    Unspecified,
    /// The annotation is empty, which removes the chain.
    Unchained,
    /// The gateway's frontend.
    Chained(ResourceId),
}

/// Who may connect through a Service's private link service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PrivateLink {
    /// The subscriptions that may see it.
    pub visibility: Vec<Name>,
    /// The subscriptions whose connections are approved without asking.
    pub auto_approval: Vec<Name>,
}

impl Service {
    pub(super) fn is_active(&self) -> bool {
        self.state == ServiceState::Active
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.state == ServiceState::Deleting
    }

    /// Any Service can put any address in its status as an additional one, so those do not count.
    pub(super) fn published_frontends(&self) -> impl Iterator<Item = IpAddr> {
        let is_own =
            |address: &IpAddr| !self.additional_addresses.contains(address) || self.pinned_addresses.contains(address);
        self.published.iter().copied().filter(is_own)
    }

    pub(super) fn publishes(&self, address: Option<IpAddr>) -> bool {
        self.published_frontends().any(|published| Some(published) == address)
    }

    pub(super) fn pins(&self, address: Option<IpAddr>, public_ip: Option<&ResourceId>) -> bool {
        address.is_some_and(|address| self.pinned_addresses.contains(&address))
            || public_ip.is_some_and(|id| self.pinned_public_ips.contains(id))
    }

    pub(super) fn denies_others(&self) -> bool {
        self.sources.as_ref().is_some_and(SourceRules::denies_others)
    }
}

impl SourceRules {
    pub(super) fn is_restricted(&self) -> bool {
        !self.ranges.is_empty() || !self.service_tags.is_empty() || self.has_only_invalid_ranges
    }

    pub(super) fn denies_others(&self) -> bool {
        !self.no_nsg_rule && (self.has_only_invalid_ranges || (self.deny_all && !self.ranges.is_empty()))
    }
}
