//! Nodes: the view that is kept of each, and the patches that both programs make.

mod document;
mod draining;
mod identity;
mod labels;
mod patches;

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Taint, jiff::Timestamp};
use serde::{Deserialize, Serialize};

pub use self::{
    draining::{ADMIN_STATE_ANNOTATION, DRAINING_TAINT, DrainReason},
    identity::{Identity, ProvidedIpError},
    labels::TopologyLabels,
    patches::{Initialisation, NetworkStatus, NodeError, Nodes},
};
use crate::{events::ObjectRef, labels::Labels};

/// The key of the taint that a Node has until a cloud provider has initialised it.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// The annotation of a Node that the `cloud-node` controller has initialised, and whose addresses it therefore refreshes.
const INITIALIZED_BY_ANNOTATION: &str = "cloudprovider.azure.microsoft.com/initialized-by";
/// The value of [`INITIALIZED_BY_ANNOTATION`].
const CLOUD_NODE: &str = "cloud-node";
/// The condition that is true while Azure plans maintenance or an eviction for a Node's VM.
const VM_EVENT_SCHEDULED: &str = "VMEventScheduled";

/// The parts of a Node that the controllers read. A kubelet's heartbeat changes none of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    /// `metadata.name`.
    pub name: Arc<str>,
    /// `metadata.uid`, which tells apart Nodes that had the same name at different times.
    pub uid: Arc<str>,
    /// When the Node was created, by the API server's clock.
    pub created: Option<Timestamp>,
    /// Whether the Node has a deletion timestamp.
    pub deleting: bool,
    /// `metadata.labels`.
    pub labels: Labels,
    /// The kubelet's `--node-ip`: one address, or two with a comma between.
    pub provided_ips: Option<Box<str>>,
    /// The value of the annotation [`ADMIN_STATE_ANNOTATION`].
    pub admin_state_down: Option<Box<str>>,
    /// Whether an annotation says that the `cloud-node` controller initialised the Node, and not a node manager.
    pub is_initialised_by_cloud_node: bool,
    /// `spec.providerID`, unless it is empty.
    pub provider_id: Option<Arc<str>>,
    /// `spec.taints`.
    pub taints: Box<[Taint]>,
    /// `spec.podCIDRs`, without host bits.
    pub pod_cidrs: Box<[IpNet]>,
    /// `status.addresses`.
    pub addresses: Box<[Address]>,
    /// The `Ready` condition.
    pub ready: Option<Condition>,
    /// The `NetworkUnavailable` condition.
    pub network_unavailable: Option<Condition>,
    /// The message of the `VMEventScheduled` condition, while that condition is true.
    pub scheduled_event: Option<Box<str>>,
}

/// An entry of a Node's `status.addresses`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Address {
    /// What sort of address this is.
    #[serde(rename = "type")]
    pub kind: AddressKind,
    /// An IP address or a host name.
    pub address: Box<str>,
}

impl Address {
    fn ip(&self) -> Option<IpAddr> {
        self.address.parse().ok()
    }
}

/// The types of address, as Kubernetes spells them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum AddressKind {
    /// The Node's host name.
    Hostname,
    /// An address in the virtual network.
    InternalIP,
    /// The VM's own public address.
    ExternalIP,
    /// A type that this project never writes, such as `InternalDNS`.
    #[serde(untagged)]
    Other(Box<str>),
}

/// One of a Node's conditions, without its heartbeat time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// The status. `None` stands for `Unknown`.
    pub holds: Option<bool>,
    /// The reason, in CamelCase.
    pub reason: Box<str>,
    /// When the status last changed.
    pub since: Option<Timestamp>,
}

impl NodeView {
    /// Whether the `Ready` condition is `True`.
    pub fn is_ready(&self) -> bool {
        self.ready.as_ref().is_some_and(|ready| ready.holds == Some(true))
    }

    /// Whether the Node has a taint with this key, whatever its effect.
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether the provider ID is another provider's, such as `k3s://name`. The Node may be an Azure VM all the same.
    pub fn has_foreign_provider_id(&self) -> bool {
        let Some(id) = &self.provider_id else { return false };
        !id.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("azure"))
    }

    /// Whether the Node's initialisation and lifecycle are not ours: it is unmanaged, or another provider has named it.
    pub fn is_outside_azure(&self) -> bool {
        self.is_unmanaged() || self.has_foreign_provider_id()
    }

    /// Whether the `NetworkUnavailable` condition has the status and the reason of `status`.
    pub fn has_network_status(&self, status: NetworkStatus) -> bool {
        let Some(condition) = &self.network_unavailable else { return false };
        condition.holds == Some(status.is_unavailable()) && *condition.reason == *status.reason()
    }

    /// The `InternalIP` addresses, in the Node's order.
    pub fn internal_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(|address| address.kind == AddressKind::InternalIP).filter_map(Address::ip)
    }

    /// The Node as the subject of an event.
    pub fn object_ref(&self) -> ObjectRef {
        ObjectRef { kind: "Node", namespace: None, name: self.name.to_string(), uid: self.uid.to_string() }
    }
}
