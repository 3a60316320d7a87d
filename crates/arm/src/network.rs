//! Models of `Microsoft.Network`.

use crate::{Child, Link, Name, Resource, Word};

/// A NIC.
pub type Interface = Resource<InterfaceProperties>;
/// One address of a NIC, or of a scale set's template for NICs.
pub type IpConfiguration = Child<IpConfigurationProperties>;
/// A public IP.
pub type PublicIp = Resource<PublicIpProperties>;
/// A load balancer.
pub type LoadBalancer = Resource<LoadBalancerProperties>;
/// An address on which a load balancer listens.
pub type Frontend = Child<FrontendProperties>;
/// A backend pool.
pub type Pool = Child<PoolProperties>;
/// A load-balancing, NAT or outbound rule.
pub type Rule = Child<RuleProperties>;
/// A health probe.
pub type Probe = Child<ProbeProperties>;
/// A network security group.
pub type SecurityGroup = Resource<SecurityGroupProperties>;
/// One of its rules.
pub type SecurityRule = Child<SecurityRuleProperties>;
/// A subnet.
pub type Subnet = Child<SubnetProperties>;
/// A route table.
pub type RouteTable = Resource<RouteTableProperties>;
/// One of its routes.
pub type Route = Child<RouteProperties>;
/// A private link service.
pub type PrivateLinkService = Resource<PrivateLinkProperties>;

models! {
    /// The properties of an [`Interface`].
    InterfaceProperties {
        "provisioningState" => provisioning_state: Word,
        "primary" => primary: Option<bool>,
        "ipConfigurations" => ip_configurations: Vec<IpConfiguration>,
        "virtualMachine" => virtual_machine: Option<Link>,
    }

    /// The properties of an [`IpConfiguration`].
    IpConfigurationProperties {
        "primary" => primary: Option<bool>,
        "privateIPAddress" => private_ip: Option<String>,
        "privateIPAddressVersion" => version: Word,
        "privateIPAllocationMethod" => allocation: Word,
        "subnet" => subnet: Option<Link>,
        "publicIPAddress" => public_ip: Option<Link>,
        "loadBalancerBackendAddressPools" => pools: Vec<Link>,
    }

    /// The properties of a [`PublicIp`].
    PublicIpProperties {
        "provisioningState" => provisioning_state: Word,
        "ipAddress" => address: Option<String>,
        "publicIPAddressVersion" => version: Word,
        "publicIPAllocationMethod" => allocation: Word,
        "publicIPPrefix" => prefix: Option<Link>,
        "dnsSettings" => dns: Option<DnsSettings>,
        "ipTags" => ip_tags: Vec<IpTag>,
        /// The frontend or NIC that uses the address.
        "ipConfiguration" => user: Option<Link>,
        "natGateway" => nat_gateway: Option<Link>,
    }

    /// The DNS name of a public IP.
    DnsSettings {
        "domainNameLabel" => label: Name,
        "fqdn" => fqdn: Option<String>,
    }

    /// A routing tag of a public IP.
    IpTag {
        "ipTagType" => kind: Word,
        "tag" => tag: Word,
    }

    /// The properties of a [`LoadBalancer`].
    LoadBalancerProperties {
        "provisioningState" => provisioning_state: Word,
        "frontendIPConfigurations" => frontends: Vec<Frontend>,
        "backendAddressPools" => pools: Vec<Pool>,
        "loadBalancingRules" => rules: Vec<Rule>,
        "probes" => probes: Vec<Probe>,
        "inboundNatRules" => nat_rules: Vec<Rule>,
        "inboundNatPools" => nat_pools: Vec<Rule>,
        "outboundRules" => outbound_rules: Vec<Rule>,
    }

    /// The properties of a [`Frontend`].
    FrontendProperties {
        "publicIPAddress" => public_ip: Option<Link>,
        "subnet" => subnet: Option<Link>,
        "privateIPAddress" => private_ip: Option<String>,
        "privateIPAddressVersion" => version: Word,
        "privateIPAllocationMethod" => allocation: Word,
    }

    /// The properties of a [`Pool`].
    PoolProperties {
        "provisioningState" => provisioning_state: Word,
        "loadBalancerBackendAddresses" => addresses: Vec<Child<PoolAddress>>,
        /// The members that joined by their NIC. Read-only.
        "backendIPConfigurations" => ip_configurations: Vec<Link>,
        "virtualNetwork" => virtual_network: Option<Link>,
    }

    /// One member of a [`Pool`].
    PoolAddress {
        "ipAddress" => address: Option<String>,
        "networkInterfaceIPConfiguration" => ip_configuration: Option<Link>,
        "virtualNetwork" => virtual_network: Option<Link>,
        "subnet" => subnet: Option<Link>,
    }

    /// The properties of a [`Rule`].
    RuleProperties {
        "protocol" => protocol: Word,
        "frontendIPConfiguration" => frontend: Option<Link>,
        /// Outbound rules have several.
        "frontendIPConfigurations" => frontends: Vec<Link>,
        "frontendPort" => frontend_port: Option<i32>,
        "frontendPortRangeStart" => frontend_port_start: Option<i32>,
        "frontendPortRangeEnd" => frontend_port_end: Option<i32>,
        "backendPort" => backend_port: Option<i32>,
        "backendAddressPool" => pool: Option<Link>,
        /// Azure fills it in, and refuses a rule in which it disagrees with `backendAddressPool`.
        "backendAddressPools" => pools: Vec<Link>,
        "probe" => probe: Option<Link>,
        "enableFloatingIP" => floating_ip: Option<bool>,
        "enableTcpReset" => tcp_reset: Option<bool>,
        "disableOutboundSnat" => disable_outbound_snat: Option<bool>,
        "idleTimeoutInMinutes" => idle_timeout: Option<i32>,
        "loadDistribution" => distribution: Word,
    }

    /// The properties of a [`Probe`].
    ProbeProperties {
        "protocol" => protocol: Word,
        "port" => port: Option<i32>,
        "requestPath" => path: Option<Name>,
        "intervalInSeconds" => interval: Option<i32>,
        "probeThreshold" => threshold: Option<i32>,
    }

    /// The properties of a [`SecurityGroup`].
    SecurityGroupProperties {
        "provisioningState" => provisioning_state: Word,
        "securityRules" => rules: Vec<SecurityRule>,
    }

    /// The properties of a [`SecurityRule`].
    SecurityRuleProperties {
        "access" => access: Word,
        "direction" => direction: Word,
        "priority" => priority: Option<i32>,
        "protocol" => protocol: Word,
        "sourceAddressPrefix" => source: Option<String>,
        "sourceAddressPrefixes" => sources: Vec<String>,
        "sourcePortRange" => source_port: Option<String>,
        "destinationAddressPrefix" => destination: Option<String>,
        "destinationAddressPrefixes" => destinations: Vec<String>,
        "destinationPortRange" => port: Option<String>,
        "destinationPortRanges" => ports: Vec<String>,
    }

    /// The properties of a [`Subnet`].
    SubnetProperties {
        "provisioningState" => provisioning_state: Word,
        "addressPrefix" => prefix: Option<String>,
        "addressPrefixes" => prefixes: Vec<String>,
        "privateLinkServiceNetworkPolicies" => private_link_policies: Word,
    }

    /// The properties of a [`RouteTable`].
    RouteTableProperties {
        "provisioningState" => provisioning_state: Word,
        "routes" => routes: Vec<Route>,
    }

    /// The properties of a [`Route`].
    RouteProperties {
        "addressPrefix" => prefix: Option<String>,
        "nextHopType" => next_hop_type: Word,
        "nextHopIpAddress" => next_hop: Option<String>,
    }

    /// The properties of a [`PrivateLinkService`].
    PrivateLinkProperties {
        "provisioningState" => provisioning_state: Word,
        "loadBalancerFrontendIpConfigurations" => frontends: Vec<Link>,
        "ipConfigurations" => ip_configurations: Vec<IpConfiguration>,
        "fqdns" => fqdns: Vec<Name>,
        "visibility" => visibility: Subscriptions,
        "autoApproval" => auto_approval: Subscriptions,
        "enableProxyProtocol" => proxy_protocol: Option<bool>,
        "privateEndpointConnections" => connections: Vec<Link>,
    }

    /// A list of subscriptions.
    Subscriptions {
        "subscriptions" => subscriptions: Vec<Name>,
    }
}

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// The family of an address.
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The family that a model's version field names; an absent one means IPv4.
    pub fn from_version(version: &Word) -> Self {
        if version == "IPv6" { Self::V6 } else { Self::V4 }
    }

    /// `IPv4` or `IPv6`, as both Azure and Kubernetes spell them.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}
