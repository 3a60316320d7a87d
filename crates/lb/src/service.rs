//! A Service, as far as load balancers are concerned.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use azure_ccm_arm::{
    Name,
    network::{Family, SecurityRuleProtocol, TransportProtocol},
};
use serde::Serialize;

use crate::AddressPort;

/// A Service's UID.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Uid(Arc<str>);

/// What Kubernetes says of a Service. Start from [`Service::default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Service {
    /// `metadata.namespace`.
    pub namespace: String,
    /// `metadata.name`.
    pub name: String,
    /// `metadata.uid`, from which the names of the Service's Azure resources come.
    pub uid: Uid,
    /// `metadata.creationTimestamp`, in seconds. Of two Services that want the same thing, the older gets it.
    pub created: i64,
    /// Whether the Service is to be served or cleaned up.
    pub stage: Stage,
    /// The annotations for which [`may_be_meant_for_us`](crate::may_be_meant_for_us) is true, by their full keys.
    pub annotations: BTreeMap<String, String>,
    /// A hash of all annotations. Users force a sync by changing any of them.
    pub annotations_hash: u64,
    /// `metadata.labels`.
    pub labels: BTreeMap<String, String>,
    /// The labels of the namespace, or why they are not known. Only namespace selectors need them.
    pub namespace_labels: Option<Result<BTreeMap<String, String>, String>>,
    /// `spec.ports`.
    pub ports: Vec<Port>,
    /// `spec.ipFamilies`. An empty list means IPv4.
    pub families: Vec<Family>,
    /// `spec.loadBalancerIP`.
    pub load_balancer_ip: Option<String>,
    /// `spec.loadBalancerSourceRanges`.
    pub source_ranges: Vec<String>,
    /// Whether `spec.sessionAffinity` is `ClientIP`.
    pub client_ip_affinity: bool,
    /// `spec.healthCheckNodePort`, if `spec.externalTrafficPolicy` is `Local`.
    pub health_check_port: Option<u16>,
    /// The addresses in `status.loadBalancer.ingress`.
    pub published: Vec<IpAddr>,
    /// What `status.conditions` say.
    pub reported: Reported,
}

/// What a Service's conditions tell a new process that Azure cannot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reported {
    /// The ports that are the Service's, even if someone has deleted their rules. They are sorted.
    pub held_ports: Vec<AddressPort>,
    /// The Service's other addresses that the NSG may still name, such as one that it has just moved off. A change to `ClusterIP`
    /// wipes `status.loadBalancer`, which is the only other record of them.
    pub addresses_without_rules: Vec<IpAddr>,
    /// The Service is being deleted, and may have a public IP in the group that its annotation names. A new process that may not list
    /// that group could not tell it from a typo.
    pub has_public_ip_to_delete: bool,
}

/// Where a Service is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// The finalizer is not set yet, so nothing may be made for the Service. What it has already stays.
    #[default]
    NeedsFinalizer,
    /// The Service has the finalizer, and waits for the labels of its namespace. What it has already stays.
    NeedsNamespace,
    /// The Service is to be served.
    Active,
    /// The Service is being deleted, or no longer wants a load balancer of ours.
    Deleting,
}

/// One of a Service's ports. Start from [`Port::default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// `name`.
    pub name: String,
    /// `protocol`.
    pub protocol: Protocol,
    /// `port`.
    pub port: u16,
    /// `nodePort`.
    pub node_port: Option<u16>,
    /// `appProtocol`.
    pub app_protocol: Option<String>,
}

/// A port's protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Protocol {
    /// TCP.
    #[default]
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl Uid {
    /// The UID as Kubernetes gave it.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Uid {
    fn from(uid: &str) -> Self {
        Self(uid.into())
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Service {
    /// What the names of the Service's frontends, rules and probes begin with.
    pub fn name_prefix(&self) -> Name {
        crate::names::name_prefix(&self.uid)
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The address families, with the default filled in.
    pub fn ip_families(&self) -> &[Family] {
        if self.families.is_empty() { &[Family::V4] } else { &self.families }
    }

    /// Whether `other` asks for the same, and differs in its status at most.
    pub fn is_same_request(&self, other: &Self) -> bool {
        if self.published == other.published && self.reported == other.reported {
            return self == other;
        }
        *self == Self { published: self.published.clone(), reported: self.reported.clone(), ..other.clone() }
    }

    pub(crate) fn is_local(&self) -> bool {
        self.health_check_port.is_some()
    }
}

impl Protocol {
    /// Azure's load balancer knows no SCTP, and forwards it only as part of all protocols.
    pub(crate) fn in_rule(self) -> TransportProtocol {
        match self {
            Self::Tcp => TransportProtocol::Tcp,
            Self::Udp => TransportProtocol::Udp,
            Self::Sctp => TransportProtocol::All,
        }
    }

    pub(crate) fn in_nsg(self) -> SecurityRuleProtocol {
        match self {
            Self::Tcp => SecurityRuleProtocol::Tcp,
            Self::Udp => SecurityRuleProtocol::Udp,
            Self::Sctp => SecurityRuleProtocol::Any,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}
