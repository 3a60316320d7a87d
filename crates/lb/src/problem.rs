//! What users are told about a Service. Each message names the cause and the remedy.

use std::net::IpAddr;

use azure_ccm_arm::{GroupId, Name, ResourceId};

/// Why a Service is frozen: it keeps what it has, and gets nothing new.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{key} is {value:?}; set it to {expected}")]
    Value { key: String, value: String, expected: String },
    #[error("{0} and {1} contradict each other; remove one")]
    Contradiction(String, String),
    #[error("the cloud config has no {0}, which this Service needs; add it")]
    Unconfigured(&'static str),
    #[error("port {0} uses SCTP, which only an internal load balancer carries; make the Service internal")]
    PublicSctp(u16),
    #[error("Azure cannot balance port 65535; choose another")]
    HighestPort,
    #[error("port {0} has no node port for Azure to reach; allow node ports, or say by annotation what to probe")]
    NoNodePort(u16),
    #[error("a probe every {0} s that must fail {1} times takes 120 s or more; lower the interval or the count")]
    SlowProbe(u16, u16),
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
    UnfitAddress(Name, &'static str),
    #[error("{0} is in use by {1}; free it, or choose another address")]
    AddressInUse(Name, ResourceId),
    #[error("the DNS label of public IP {0} is set by Service {1}; remove the annotation from one of the two")]
    LabelTaken(Name, String),
    #[error(
        "{0} is outside subnet {1}; choose another address, or name its subnet in azure-load-balancer-internal-subnet"
    )]
    OutsideSubnet(IpAddr, Name),
    #[error("port {0} of its address is taken by rule {1}; choose another port or address")]
    PortTaken(i32, Name),
    #[error("{resource} would pass Azure's limit of {most} {what}; ask for fewer, or remove other Services")]
    Limit { resource: Name, most: usize, what: &'static str },
    #[error("{0} is a Basic load balancer, which Azure has retired; upgrade it to Standard")]
    BasicBalancer(Name),
    #[error(
        "no load balancer takes it; check azure-load-balancer-configurations, and the selectors and allowServicePlacement in the cloud config"
    )]
    NoBalancer,
    #[error(
        "its address is on load balancer {0}, which may not take it; let that one take it, or choose another address"
    )]
    BoundTo(Name),
    #[error("the labels of its namespace, which the cloud config selects by, cannot be read: {0}")]
    UnknownNamespace(String),
    #[error("it cannot have a private link service: {0}")]
    ImpossibleLink(&'static str),
    #[error("private link service {0} cannot be renamed; restore azure-pls-name")]
    LinkRenamed(Name),
    #[error(
        "private link service {0} is set up by Service {1}; keep only azure-pls-create and azure-pls-resource-group on this one"
    )]
    LinkTaken(Name, String),
    #[error("private link service {0} is in the way, and this cluster did not make it for this address; delete it")]
    ForeignLink(ResourceId),
}

/// Something amiss that does not stop a Service from being served.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Notice {
    #[error("annotation {key} is not known and has no effect; did you mean {nearest}?")]
    UnknownAnnotation { key: String, nearest: String },
    #[error(
        "spec.loadBalancerSourceRanges has {0:?}, which is not a network in CIDR form; only the valid ranges are admitted until it is corrected"
    )]
    InvalidSourceRange(String),
    #[error(
        "the allowed ranges have {0:?}, which is not a network in CIDR form; only the valid ranges are admitted until it is corrected"
    )]
    InvalidAllowedRange(String),
    #[error(
        "port {0} is probed over HTTP at the default path /, and takes no traffic unless that answers 200; set azure-load-balancer-health-probe-request-path"
    )]
    DefaultProbePath(u16),
    #[error(
        "probe {0} stays a TCP probe although the port's appProtocol is HTTP, since an HTTP probe of / might fail; set azure-load-balancer-health-probe-request-path to change it"
    )]
    TcpProbeKept(Name),
    #[error(
        "public IP {0} keeps its IP tags, since changing them replaces an address that is pinned or shared; set enableIPTagMutationForExistingPublicIP, or restore azure-pip-ip-tags"
    )]
    IpTagsKept(Name),
}

impl Notice {
    /// The reason of its event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::UnknownAnnotation { .. } => "UnknownAnnotation",
            Self::InvalidSourceRange(_) => "InvalidSourceRanges",
            Self::InvalidAllowedRange(_) => "InvalidAllowedIPRanges",
            Self::DefaultProbePath(_) => "DefaultHealthProbePath",
            Self::TcpProbeKept(_) => "HealthProbeKept",
            Self::IpTagsKept(_) => "IPTagsKept",
        }
    }
}
