//! Models of `Microsoft.Network`.

use crate::{Child, Etag, Extensible, Name, ProvisioningState, Resource, Sku, SubResource};

/// A network interface, which is how a VM joins a NIC-based pool.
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
/// A rule of a network security group.
pub type SecurityRule = Child<SecurityRuleProperties>;
/// A subnet, which is a child of its virtual network.
pub type Subnet = Child<SubnetProperties>;
/// A route table.
pub type RouteTable = Resource<RouteTableProperties>;
/// A route of a route table.
pub type Route = Child<RouteProperties>;
/// A private link service.
pub type PrivateLinkService = Resource<PrivateLinkProperties>;

models! {
    /// The properties of an [`Interface`].
    InterfaceProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "primary" => primary: Option<bool>,
        "ipConfigurations" => ip_configurations: Vec<IpConfiguration>,
        "virtualMachine" => virtual_machine: Option<SubResource>,
    }

    /// The properties of an [`IpConfiguration`].
    IpConfigurationProperties {
        "primary" => primary: Option<bool>,
        "privateIPAddress" => private_ip: Option<String>,
        "privateIPAddressVersion" => version: Extensible<Family>,
        "privateIPAllocationMethod" => allocation: Extensible<Allocation>,
        "subnet" => subnet: Option<SubResource>,
        "publicIPAddress" => public_ip: Option<SubResource>,
        "loadBalancerBackendAddressPools" => pools: Vec<SubResource>,
    }

    /// The properties of a [`PublicIp`].
    PublicIpProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "ipAddress" => address: Option<String>,
        "publicIPAddressVersion" => version: Extensible<Family>,
        "publicIPAllocationMethod" => allocation: Extensible<Allocation>,
        "publicIPPrefix" => prefix: Option<SubResource>,
        "dnsSettings" => dns: Option<DnsSettings>,
        "ipTags" => ip_tags: Vec<IpTag>,
        /// The frontend or NIC that uses the address.
        "ipConfiguration" => user: Option<SubResource>,
        "natGateway" => nat_gateway: Option<SubResource>,
    }

    /// The DNS name of a public IP.
    DnsSettings {
        "domainNameLabel" => label: Name,
        "fqdn" => fqdn: Option<String>,
    }

    /// A routing tag of a public IP.
    IpTag {
        "ipTagType" => kind: Name,
        "tag" => tag: Name,
    }

    /// The properties of a [`LoadBalancer`].
    LoadBalancerProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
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
        "publicIPAddress" => public_ip: Option<SubResource>,
        "publicIPPrefix" => public_ip_prefix: Option<SubResource>,
        /// The frontend of a Gateway Load Balancer through which all traffic passes first.
        "gatewayLoadBalancer" => gateway: Option<SubResource>,
        "subnet" => subnet: Option<SubResource>,
        "privateIPAddress" => private_ip: Option<String>,
        "privateIPAddressVersion" => version: Extensible<Family>,
        "privateIPAllocationMethod" => allocation: Extensible<Allocation>,
    }

    /// The properties of a [`Pool`].
    PoolProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "loadBalancerBackendAddresses" => addresses: Vec<Child<PoolAddress>>,
        /// The members that joined by their NIC. Read-only.
        "backendIPConfigurations" => ip_configurations: Vec<SubResource>,
        "virtualNetwork" => virtual_network: Option<SubResource>,
    }

    /// One member of a [`Pool`].
    PoolAddress {
        "ipAddress" => address: Option<String>,
        "adminState" => admin_state: Extensible<AdminState>,
        "networkInterfaceIPConfiguration" => ip_configuration: Option<SubResource>,
        "virtualNetwork" => virtual_network: Option<SubResource>,
        "subnet" => subnet: Option<SubResource>,
    }

    /// The properties of a [`Rule`].
    RuleProperties {
        "protocol" => protocol: Extensible<TransportProtocol>,
        "frontendIPConfiguration" => frontend: Option<SubResource>,
        /// Outbound rules have several.
        "frontendIPConfigurations" => frontends: Vec<SubResource>,
        "frontendPort" => frontend_port: Option<i32>,
        "frontendPortRangeStart" => frontend_port_start: Option<i32>,
        "frontendPortRangeEnd" => frontend_port_end: Option<i32>,
        "backendPort" => backend_port: Option<i32>,
        "backendAddressPool" => pool: Option<SubResource>,
        /// Azure fills it in, and refuses a rule in which it disagrees with `backendAddressPool`.
        "backendAddressPools" => pools: Vec<SubResource>,
        "probe" => probe: Option<SubResource>,
        "enableFloatingIP" => floating_ip: Option<bool>,
        "enableTcpReset" => tcp_reset: Option<bool>,
        "disableOutboundSnat" => disable_outbound_snat: Option<bool>,
        "idleTimeoutInMinutes" => idle_timeout: Option<i32>,
        "loadDistribution" => distribution: Extensible<LoadDistribution>,
    }

    /// The properties of a [`Probe`].
    ProbeProperties {
        "protocol" => protocol: Extensible<ProbeProtocol>,
        "port" => port: Option<i32>,
        "requestPath" => path: Option<String>,
        "intervalInSeconds" => interval: Option<i32>,
        "probeThreshold" => threshold: Option<i32>,
        "numberOfProbes" => number_of_probes: Option<i32>,
    }

    /// The properties of a [`SecurityGroup`].
    SecurityGroupProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "securityRules" => rules: Vec<SecurityRule>,
        /// Azure's own, at priorities from 65000. Read-only.
        "defaultSecurityRules" => default_rules: Vec<SecurityRule>,
    }

    /// The properties of a [`SecurityRule`].
    SecurityRuleProperties {
        "access" => access: Extensible<Access>,
        "direction" => direction: Extensible<Direction>,
        "priority" => priority: Option<i32>,
        "protocol" => protocol: Extensible<SecurityRuleProtocol>,
        "sourceAddressPrefix" => source: Option<String>,
        "sourceAddressPrefixes" => sources: Vec<String>,
        "sourceApplicationSecurityGroups" => source_groups: Vec<SubResource>,
        "sourcePortRange" => source_port: Option<String>,
        "sourcePortRanges" => source_ports: Vec<String>,
        "destinationApplicationSecurityGroups" => destination_groups: Vec<SubResource>,
        "destinationAddressPrefix" => destination: Option<String>,
        "destinationAddressPrefixes" => destinations: Vec<String>,
        "destinationPortRange" => port: Option<String>,
        "destinationPortRanges" => ports: Vec<String>,
    }

    /// The properties of a [`Subnet`].
    SubnetProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "addressPrefix" => prefix: Option<String>,
        "addressPrefixes" => prefixes: Vec<String>,
        "privateLinkServiceNetworkPolicies" => private_link_policies: Extensible<NetworkPolicies>,
    }

    /// The properties of a [`RouteTable`].
    RouteTableProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "routes" => routes: Vec<Route>,
    }

    /// The properties of a [`Route`].
    RouteProperties {
        "addressPrefix" => prefix: Option<String>,
        "nextHopType" => next_hop_type: Extensible<NextHopType>,
        "nextHopIpAddress" => next_hop: Option<String>,
    }

    /// The properties of a [`PrivateLinkService`].
    PrivateLinkProperties {
        "provisioningState" => provisioning_state: Extensible<ProvisioningState>,
        "loadBalancerFrontendIpConfigurations" => frontends: Vec<SubResource>,
        "ipConfigurations" => ip_configurations: Vec<IpConfiguration>,
        "fqdns" => fqdns: Vec<Name>,
        "visibility" => visibility: Subscriptions,
        "autoApproval" => auto_approval: Subscriptions,
        "enableProxyProtocol" => proxy_protocol: Option<bool>,
        "alias" => alias: Option<String>,
        "privateEndpointConnections" => connections: Vec<SubResource>,
    }

    /// A list of subscriptions.
    Subscriptions {
        "subscriptions" => subscriptions: Vec<Name>,
    }
}

enums! {
    /// An address family, spelt as both Azure and Kubernetes spell it.
    Family {
        V4 = "IPv4",
        V6 = "IPv6",
    }

    /// The SKU of a load balancer or a public IP.
    NetworkSku {
        Basic = "Basic",
        Standard = "Standard",
    }

    /// Whether an address is fixed, or chosen by Azure.
    Allocation {
        Static = "Static",
        Dynamic = "Dynamic",
    }

    /// The protocol of a [`Rule`]. `All` goes with port 0, for HA ports.
    TransportProtocol {
        Tcp = "Tcp",
        Udp = "Udp",
        All = "All",
    }

    /// What a [`Rule`] hashes to choose a backend.
    LoadDistribution {
        Default = "Default",
        SourceIp = "SourceIP",
        SourceIpProtocol = "SourceIPProtocol",
    }

    /// The protocol of a [`Probe`].
    ProbeProtocol {
        Tcp = "Tcp",
        Http = "Http",
        Https = "Https",
    }

    /// Overrides the health probe for one member of a [`Pool`].
    AdminState {
        None = "None",
        Up = "Up",
        Down = "Down",
    }

    /// The protocol of a [`SecurityRule`].
    SecurityRuleProtocol {
        Any = "*",
        Tcp = "Tcp",
        Udp = "Udp",
        Icmp = "Icmp",
        Esp = "Esp",
        Ah = "Ah",
    }

    /// What a [`SecurityRule`] does with the traffic that it matches.
    Access {
        Allow = "Allow",
        Deny = "Deny",
    }

    /// The traffic that a [`SecurityRule`] looks at.
    Direction {
        Inbound = "Inbound",
        Outbound = "Outbound",
    }

    /// Whether a subnet's NSG and routes apply to private link services.
    NetworkPolicies {
        Enabled = "Enabled",
        Disabled = "Disabled",
    }

    /// Where a [`Route`] sends traffic.
    NextHopType {
        VirtualAppliance = "VirtualAppliance",
        VirtualNetworkGateway = "VirtualNetworkGateway",
        VnetLocal = "VnetLocal",
        Internet = "Internet",
        None = "None",
    }
}

impl Sku {
    /// Whether this is that SKU of a load balancer or a public IP.
    pub fn is(&self, sku: NetworkSku) -> bool {
        self.name == sku.as_str()
    }
}

impl From<NetworkSku> for Sku {
    fn from(sku: NetworkSku) -> Self {
        Self::named(sku.as_str())
    }
}

impl Family {
    /// The family of an address.
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The family that a model's version field names; an absent one means IPv4.
    pub fn from_version(version: &Extensible<Self>) -> Self {
        version.known().unwrap_or(Self::V4)
    }
}

impl Pool {
    /// Leaves out the members that joined by their NIC. A write of the load balancer cannot change those, and Azure keeps them
    /// if neither list is sent. With thousands of members they would be most of the request.
    pub fn omit_nic_members(&mut self) {
        let properties = &mut self.properties;
        properties.ip_configurations.clear();
        properties.addresses.retain(|member| member.properties.ip_configuration.is_none());
        properties.extra.omit_empty_fields();
    }
}

impl LoadBalancer {
    /// Sets the ETag, which a load balancer shares with all its children.
    pub fn set_etag(&mut self, etag: Option<&Etag>) {
        fn set<P>(children: &mut [Child<P>], etag: Option<&Etag>) {
            for child in children.iter_mut().filter(|child| child.etag.is_some()) {
                child.etag = etag.cloned();
            }
        }
        self.etag = etag.cloned();
        let properties = &mut self.properties;
        set(&mut properties.frontends, etag);
        set(&mut properties.probes, etag);
        for rules in [
            &mut properties.rules,
            &mut properties.nat_rules,
            &mut properties.nat_pools,
            &mut properties.outbound_rules,
        ] {
            set(rules, etag);
        }
        set(&mut properties.pools, etag);
        for pool in &mut properties.pools {
            set(&mut pool.properties.addresses, etag);
        }
    }
}
