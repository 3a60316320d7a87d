//! Load balancers and routes.

use std::time::Duration;

use crate::LabelSelector;

section! {
    /// How Services are served.
    pub struct LoadBalancer {
        /// `basic` stops the Service controller, and `service` is refused.
        "loadBalancerSku" => sku: LoadBalancerSku,
        /// The load balancer's name. Defaults to the cluster's; names of pools and addresses do not follow it.
        "loadBalancerName" => name: Option<String>,
        /// Whether nodes join pools by NIC or by address. `podIP` is refused.
        "loadBalancerBackendPoolConfigurationType" => pool_type: PoolType,
        /// Load balancers whose pool members are left alone, and which are never deleted.
        "preConfiguredBackendPoolLoadBalancerTypes" => preconfigured_pools: PreconfiguredPools,
        /// Add no control-plane node to backend pools. One that is already a member stays.
        "excludeMasterFromStandardLB" => exclude_master: bool = true,
        /// Turn outbound SNAT off on every rule. Needs the Standard SKU.
        "disableOutboundSNAT" => disable_outbound_snat: bool,
        /// For Basic load balancers, which Azure has retired. No effect.
        "maximumLoadBalancerRuleCount" => maximum_rule_count: u32 = 250,
        /// Instance updates sent at once to a scale set tagged `aks-managed-coordination`. With 0, one at a time.
        "putVMSSVMBatchSize" => put_vmss_vm_batch_size: u32,
        /// Convert NIC-based pools with Azure's `migrateToIpBased` action.
        "enableMigrateToIPBasedBackendPoolAPI" => enable_migrate_to_ip_based: bool,
        /// Change a public IP's IP tags in place, rather than replace the public IP.
        "enableIPTagMutationForExistingPublicIP" => enable_ip_tag_mutation: bool,
        /// Set a draining Node's members of IP-based pools to `adminState: Down`. No effect on NIC-based pools.
        "enableAdminStateDrain" => enable_admin_state_drain: bool,
        /// Whether Services with `externalTrafficPolicy: Cluster` have a probe for each port, or share one.
        "clusterServiceLoadBalancerHealthProbeMode" => probe_mode: ProbeMode,
        /// The port of the shared probe.
        "clusterServiceSharedLoadBalancerHealthProbePort" => shared_probe_port: u16 = 10256,
        /// The path of the shared probe.
        "clusterServiceSharedLoadBalancerHealthProbePath" => shared_probe_path: String = "/healthz".into(),
        /// How long changes to a Local Service's own pool gather before they are written.
        "loadBalancerBackendPoolUpdateIntervalInSeconds" => pool_update_interval: Duration = Duration::from_secs(30),
        /// Internal to AKS. `true` is refused.
        "serviceGatewayEnabled" => service_gateway_enabled: bool,
        /// Several load balancers, and what goes on each. Needs `nodeIP` pools.
        "multipleStandardLoadBalancerConfigurations" => multiple: Vec<LoadBalancerEntry>,
    }
}

choice! {
    /// The values of `loadBalancerSku`.
    pub enum LoadBalancerSku {
        /// The Standard SKU.
        #[default]
        Standard = "standard",
        /// Basic, which Azure has retired.
        Basic = "basic",
        /// The service gateway's. A config that was read without error never has it.
        Service = "service",
    }
}

choice! {
    /// How nodes join backend pools.
    pub enum PoolType {
        /// By the IP configuration of their NIC.
        #[default]
        NodeIpConfiguration = "nodeIPConfiguration",
        /// By their address.
        NodeIp = "nodeIP",
        /// The service gateway's. A config that was read without error never has it.
        PodIp = "podIP",
    }
}

choice! {
    /// The load balancers whose pools someone else fills.
    pub enum PreconfiguredPools {
        /// No load balancer.
        #[default]
        None = "none",
        /// Internal load balancers.
        Internal = "internal",
        /// Public load balancers.
        External = "external",
        /// Every load balancer.
        All = "all",
    }
}

impl PreconfiguredPools {
    /// Whether an internal, or else a public, load balancer is among them.
    pub fn covers(self, internal: bool) -> bool {
        match self {
            Self::None => false,
            Self::Internal => internal,
            Self::External => !internal,
            Self::All => true,
        }
    }
}

choice! {
    /// How Services with `externalTrafficPolicy: Cluster` are probed.
    pub enum ProbeMode {
        /// At each port's node port.
        #[default]
        ServiceNodePort = "servicenodeport",
        /// By one probe for all.
        Shared = "shared",
    }
}

section! {
    /// One of several Standard load balancers.
    pub struct LoadBalancerEntry {
        /// The load balancer's name. One entry must have the cluster's name. Required.
        "name" => name: String,
        /// The scale set or availability set whose nodes always belong to it. Required.
        "primaryVMSet" => primary_vm_set: String,
        /// Whether it takes new Services. Present ones stay.
        "allowServicePlacement" => allow_service_placement: bool = true,
        /// The Services that it takes, by their labels.
        "serviceLabelSelector" => service_label_selector: Option<LabelSelector>,
        /// The Services that it takes, by their namespace's labels.
        "serviceNamespaceSelector" => service_namespace_selector: Option<LabelSelector>,
        /// The nodes that it takes.
        "nodeSelector" => node_selector: Option<LabelSelector>,
    }
}

section! {
    /// How pod routes are written.
    pub struct Routes {
        /// How long changes gather before the route table is written. Without it, they are written at once.
        "routeUpdateIntervalInSeconds" => update_interval: Option<Duration>,
        /// A pause after each write of the route table.
        "routeUpdateWaitingInSeconds" => update_waiting: Option<Duration>,
    }
}
