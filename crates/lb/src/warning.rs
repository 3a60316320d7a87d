//! What is amiss with a Service and does not stop it from being served. Each message names the cause and the remedy.

use std::collections::BTreeSet;

use azure_ccm_arm::Name;

/// The text of a Warning event on a Service.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Warning {
    #[error("annotation {key:?} is not known and has no effect; did you mean {nearest}?")]
    UnknownAnnotation { key: String, nearest: String },
    #[error(
        "azure-load-balancer-internal is {0:?}, which upstream takes for false; write \"true\", or a rollback would make the Service public"
    )]
    InternalSpelling(String),
    #[error(
        "spec.loadBalancerSourceRanges has {0:?}, which is not a network in CIDR form; only the valid ranges are admitted until it is corrected"
    )]
    InvalidSourceRange(String),
    #[error(
        "the allowed ranges have {0:?}, which is not a network in CIDR form; only the valid ranges are admitted until it is corrected"
    )]
    InvalidAllowedRange(String),
    #[error("azure-pip-tags has {0:?}, which is not a tag that Azure takes; it is left out until it is corrected")]
    InvalidTag(String),
    #[error(
        "port {0} is probed over HTTP at the default path /, and takes no traffic unless that answers 200; set azure-load-balancer-health-probe-request-path"
    )]
    DefaultProbePath(u16),
    #[error(
        "probe {0} stays a TCP probe although the port's appProtocol is HTTP, since an HTTP probe of / might fail; set azure-load-balancer-health-probe-request-path to change it"
    )]
    TcpProbeKept(Name),
    #[error(
        "public IP {0} keeps its IP tags, since changing them replaces an address that is pinned, shared or retained; set enableIPTagMutationForExistingPublicIP, or restore azure-pip-ip-tags"
    )]
    IpTagsKept(Name),
    #[error(
        "public IP {0} keeps its IP tags, since it was retained and is now yours; name a public IP that has the tags you want in azure-pip-name, or restore azure-pip-ip-tags"
    )]
    IpTagsOfRetained(Name),
    #[error(
        "public IP {0} keeps its IP tags, since Azure gave a new address other ones than azure-pip-ip-tags asks for; look for a policy that rewrites them"
    )]
    IpTagsRewritten(Name),
    #[error(
        "the NSG has a deny rule over all ports of the Nodes, which also stops traffic between Nodes; take the Nodes out of the rule k8s-azure-lb_deny-all, and one for this Service's node ports takes its place"
    )]
    NodesDeniedOnAllPorts,
    #[error(
        "NSG rule {rule} shuts out {client} on port {}, which the Service admits; that rule is someone else's, so change it or its priority",
        listed(ports)
    )]
    ShutByNsgRule { rule: Name, client: String, ports: BTreeSet<u16> },
    #[error(
        "NSG rule {rule} opens port {} to sources that the Service does not admit; that rule is someone else's, so narrow it",
        listed(ports)
    )]
    OpenedByNsgRule { rule: Name, ports: BTreeSet<u16> },
}

fn listed(ports: &BTreeSet<u16>) -> String {
    ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ")
}

impl Warning {
    /// The reason of the event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::UnknownAnnotation { .. } => "UnknownAnnotation",
            Self::InternalSpelling(_) => "InternalSpelling",
            Self::InvalidSourceRange(_) => "InvalidSourceRanges",
            Self::InvalidAllowedRange(_) => "InvalidAllowedIPRanges",
            Self::InvalidTag(_) => "InvalidTag",
            Self::DefaultProbePath(_) => "DefaultHealthProbePath",
            Self::TcpProbeKept(_) => "HealthProbeKept",
            Self::IpTagsKept(_) | Self::IpTagsOfRetained(_) | Self::IpTagsRewritten(_) => "IPTagsKept",
            Self::NodesDeniedOnAllPorts => "NodesDeniedOnAllPorts",
            Self::ShutByNsgRule { .. } => "ShutByNSGRule",
            Self::OpenedByNsgRule { .. } => "OpenedByNSGRule",
        }
    }
}
