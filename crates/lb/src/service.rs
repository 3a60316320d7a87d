//! A Service, as far as load balancers are concerned.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use azure_ccm_arm::network::Family;

/// A Service's UID.
pub type Uid = Arc<str>;

/// What Kubernetes says of a Service. Start from [`Service::default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Service {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID, from which the names of its Azure resources come.
    pub uid: Uid,
    /// When it was created, in seconds. Of two Services that want the same thing, the older gets it.
    pub created: i64,
    /// Whether it is to be served or cleared away.
    pub stage: Stage,
    /// Its annotations.
    pub annotations: BTreeMap<String, String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// The labels of its namespace, or why they are not known. Only namespace selectors need them.
    pub namespace_labels: Option<Result<BTreeMap<String, String>, String>>,
    /// `spec.ports`.
    pub ports: Vec<Port>,
    /// `spec.ipFamilies`. None means IPv4.
    pub families: Vec<Family>,
    /// `spec.loadBalancerIP`.
    pub load_balancer_ip: Option<String>,
    /// `spec.loadBalancerSourceRanges`.
    pub source_ranges: Vec<String>,
    /// Whether `spec.sessionAffinity` is `ClientIP`.
    pub sticky: bool,
    /// `spec.healthCheckNodePort`, if `spec.externalTrafficPolicy` is `Local`.
    pub health_check_port: Option<u16>,
    /// The addresses in its status.
    pub published: Vec<IpAddr>,
}

/// Where a Service is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It has no finalizer yet, so nothing may be made for it. What it has already stays.
    #[default]
    Unguarded,
    /// It is to be served.
    Wanted,
    /// It is being deleted, or is no longer of type `LoadBalancer`.
    Leaving,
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

impl Service {
    /// What the names of its frontends, rules and probes begin with.
    pub fn stem(&self) -> azure_ccm_arm::Name {
        crate::names::stem(&self.uid)
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl Protocol {
    pub(crate) fn in_rule(self) -> &'static str {
        match self {
            Self::Tcp => "Tcp",
            Self::Udp => "Udp",
            Self::Sctp => "All",
        }
    }

    pub(crate) fn in_security_rule(self) -> &'static str {
        if self == Self::Sctp { "*" } else { self.in_rule() }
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
