//! Why a Service is frozen. Each message names the cause and the remedy.

use std::net::IpAddr;

use azure_ccm_arm::{GroupId, Name, ResourceId};

/// A frozen Service keeps what it has, gets nothing new, and can still be deleted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{key} is {value:?}; set it to {expected}")]
    InvalidValue { key: String, value: String, expected: String },
    #[error("annotation {key:?} is not known, and is too like {meant} to be ignored; correct it, or remove it")]
    MistypedKey { key: String, meant: String },
    #[error("{0} and {1} contradict each other; remove one")]
    Contradiction(&'static str, &'static str),
    #[error("the cloud config has no {0}, which this Service needs; add it")]
    Unconfigured(&'static str),
    #[error("Azure Stack Hub has no {0}; do without")]
    Unsupported(&'static str),
    #[error("port {0} uses SCTP, which only an internal load balancer carries; make the Service internal")]
    PublicSctp(u16),
    #[error("Azure cannot balance port 65535; choose another")]
    HighestPort,
    #[error("port {0} has no node port for Azure to reach; allow node ports, or say by annotation what to probe")]
    NoNodePort(u16),
    #[error(
        "a probe every {interval} s that must fail {threshold} times takes 120 s or more; lower the interval or the count"
    )]
    SlowProbe { interval: u16, threshold: u16 },
    #[error("{0} is not a public address; pin a public IP, or make the Service internal")]
    NotPublic(IpAddr),
    #[error(
        "it has a public frontend, and azure-load-balancer-internal is {0:?}; write \"true\" to make it internal, or remove the annotation to keep it public"
    )]
    AmbiguouslyInternal(String),
    #[error("{0} does not exist; create it, or correct its name")]
    Missing(ResourceId),
    #[error("resource group {} does not exist; create it, or correct its name", .0.name)]
    MissingGroup(GroupId),
    #[error("resource group {} cannot be read; correct its name, or give the cluster's identity a role on it: {}", .0.name, .1)]
    ForbiddenGroup(GroupId, String),
    #[error("no free public IP in resource group {} has the address {}; create one, or name its group in azure-load-balancer-resource-group", .0.name, .1)]
    NoSuchAddress(GroupId, IpAddr),
    #[error("public IP {0} {1}; mend it, or choose another")]
    UnfitPublicIp(Name, &'static str),
    #[error("{0} is in use by {1}; free it, or choose another address")]
    PublicIpInUse(Name, ResourceId),
    #[error("the DNS label of public IP {0} is set by Service {1}; remove the annotation from one of the two")]
    DnsLabelTaken(Name, Name),
    #[error(
        "the Services on its address do not agree on a gateway; give them all the same azure-load-balancer-gateway, or choose another address"
    )]
    GatewayDisputed,
    #[error("azure-additional-public-ips has {0}, which {1}; remove it from the annotation")]
    AdditionalAddressTaken(IpAddr, String),
    #[error(
        "azure-additional-public-ips has the private address {0}, which may be any VM's; remove it, or set azure-disable-load-balancer-nsg-rule and write the NSG rules yourself"
    )]
    PrivateAdditionalAddress(IpAddr),
    #[error(
        "{0} is outside subnet {1}; choose another address, or name its subnet in azure-load-balancer-internal-subnet"
    )]
    OutsideSubnet(IpAddr, Name),
    #[error("port {0} of its address is taken by rule {1}; choose another port or address")]
    PortTaken(u16, Name),
    #[error("port {0} of its address belongs to Service {1}; choose another port or address")]
    PortHeld(u16, Name),
    #[error(
        "port {0} is taken by rule {1}, whose Service is gone; remove that with `cloud-controller-manager prune`, or choose another port or address"
    )]
    PortTakenByOrphan(u16, Name),
    #[error(
        "{resource} would pass Azure's limit of {max} {what}; ask for fewer, remove other Services, or remove orphans with `cloud-controller-manager prune`"
    )]
    Limit { resource: Name, max: usize, what: &'static str },
    #[error("{0} is a Basic load balancer, which Azure has retired; upgrade it to Standard")]
    BasicLoadBalancer(Name),
    #[error(
        "no load balancer takes it; check azure-load-balancer-configurations, and the selectors and allowServicePlacement in the cloud config"
    )]
    NoLoadBalancer,
    #[error(
        "its address is on load balancer {0}, which may not take it; let that one take it, or choose another address"
    )]
    BoundTo(Name),
    #[error(
        "its address is the last frontend of load balancer {0}, which may not take it, and which cannot be deleted because it has another backend pool, preconfigured pools or the Basic SKU; let that one take it, or choose another address"
    )]
    BoundAsLastFrontend(Name),
    #[error(
        "its address is on load balancer {0}, which may not take it, and cannot move because of rule {1}, whose Service is gone; remove that with `cloud-controller-manager prune`"
    )]
    BoundByOrphan(Name, Name),
    #[error(
        "its rules are on load balancer {0}, which the cloud config does not name; name it there again, or delete the rules"
    )]
    OnUnconfiguredLoadBalancer(Name),
    #[error("the labels of its namespace, which the cloud config selects by, cannot be read: {0}")]
    UnknownNamespace(String),
    #[error("it cannot have a private link service: {0}")]
    ImpossiblePrivateLink(&'static str),
    #[error(
        "a private link service on its address would also expose Service {0}; have that Service pin the address or set azure-pls-create, or choose another address"
    )]
    PrivateLinkUnasked(Name),
    #[error(
        "private link service {0} stays on an earlier address, which other rules still use; pin that address, choose another azure-pls-name, or if their Service is gone, run `cloud-controller-manager prune`"
    )]
    PrivateLinkStays(Name),
    #[error("private link service {0} cannot be renamed; restore azure-pls-name")]
    PrivateLinkRenamed(Name),
    #[error(
        "private link service {0} is set up by Service {1}; keep only azure-pls-create and azure-pls-resource-group on this one"
    )]
    PrivateLinkTaken(Name, Name),
    #[error("private link service {0} is in the way, and this cluster did not make it for this address; delete it")]
    ForeignPrivateLink(ResourceId),
}
