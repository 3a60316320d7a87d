//! Nodes: the view that is kept of each, and the patches that both programs make.

mod identity;
mod patches;

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::{
    api::core::v1::{Node, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use serde::{Deserialize, Serialize};

pub use self::{
    identity::{Identity, ProvidedIpError},
    patches::{Initialisation, NodeError, Nodes},
};
use crate::{
    events::ObjectRef,
    labels::Labels,
    watch::{Meta, View},
};

/// A Node has this taint until a cloud provider has initialised it.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// What is kept of a Node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    /// Its name.
    pub name: Arc<str>,
    /// Its UID.
    pub uid: Arc<str>,
    /// When it was created, by the API server's clock.
    pub created: Option<Timestamp>,
    /// Whether it is being deleted.
    pub deleting: bool,
    /// Its labels.
    pub labels: Labels,
    /// The addresses that its kubelet was given with `--node-ip`.
    pub provided_ips: Option<Box<str>>,
    /// Its provider ID.
    pub provider_id: Option<Arc<str>>,
    /// Its taints.
    pub taints: Box<[Taint]>,
    /// Its pod ranges.
    pub pod_cidrs: Box<[IpNet]>,
    /// Its addresses.
    pub addresses: Box<[Address]>,
    /// Its `Ready` condition.
    pub ready: Option<Condition>,
    /// Its `NetworkUnavailable` condition.
    pub network_unavailable: Option<Condition>,
}

/// One of a Node's addresses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Address {
    /// Its type.
    #[serde(rename = "type")]
    pub kind: AddressKind,
    /// The IP or name.
    pub address: Box<str>,
}

/// The types of address, as Kubernetes spells them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[allow(missing_docs)]
pub enum AddressKind {
    Hostname,
    InternalIP,
    ExternalIP,
    #[serde(untagged)]
    Other(Box<str>),
}

/// A condition, without its heartbeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// Its status; `None` for `Unknown`.
    pub holds: Option<bool>,
    /// Its reason.
    pub reason: Box<str>,
    /// When its status last changed.
    pub since: Option<Timestamp>,
}

impl NodeView {
    /// Whether `Ready` is `True`.
    pub fn is_ready(&self) -> bool {
        self.ready.as_ref().is_some_and(|ready| ready.holds == Some(true))
    }

    /// Whether it has a taint with this key.
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Its `InternalIP` addresses, in order.
    pub fn internal_ips(&self) -> impl Iterator<Item = IpAddr> {
        let internal = self.addresses.iter().filter(|address| address.kind == AddressKind::InternalIP);
        internal.filter_map(|address| address.address.parse().ok())
    }

    /// The Node as the subject of an event.
    pub fn object_ref(&self) -> ObjectRef {
        ObjectRef { kind: "Node", namespace: None, name: self.name.to_string(), uid: self.uid.to_string() }
    }
}

/// What is read of a Node.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "providerID")]
    provider_id: String,
    #[serde(rename = "podCIDR")]
    pod_cidr: String,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<FullCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FullCondition {
    r#type: String,
    status: String,
    reason: String,
    last_transition_time: Option<Time>,
}

impl View for NodeView {
    type Of = Node;
    type Document = Document;

    fn split(Document { mut metadata, spec, status }: Document) -> (Meta, Self) {
        let condition = |name: &str| {
            let found = status.conditions.iter().find(|condition| condition.r#type == name)?;
            let since = found.last_transition_time.as_ref().map(|time| time.0);
            Some(Condition {
                holds: found.status.to_lowercase().parse().ok(),
                reason: found.reason.as_str().into(),
                since,
            })
        };
        let pod_cidrs = if spec.pod_cidrs.is_empty() { vec![spec.pod_cidr] } else { spec.pod_cidrs };
        let view = Self {
            name: metadata.name.as_str().into(),
            uid: metadata.uid.as_str().into(),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0),
            deleting: metadata.deletion_timestamp.is_some(),
            labels: std::mem::take(&mut metadata.labels).into(),
            provided_ips: metadata.annotations.remove("alpha.kubernetes.io/provided-node-ip").map(Into::into),
            provider_id: Some(spec.provider_id).filter(|id| !id.is_empty()).map(Into::into),
            taints: spec.taints.into(),
            pod_cidrs: pod_cidrs
                .iter()
                .filter_map(|range| range.parse().ok())
                .map(|range: IpNet| range.trunc())
                .collect(),
            ready: condition("Ready"),
            network_unavailable: condition("NetworkUnavailable"),
            addresses: status.addresses.into(),
        };
        (metadata, view)
    }
}
