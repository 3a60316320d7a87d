//! Parses a Node into a [`NodeView`]. Fields that the view lacks are skipped and never allocated.

use ipnet::IpNet;
use k8s_openapi::{
    api::core::v1::{Node, Taint},
    apimachinery::pkg::apis::meta::v1::Time,
};
use serde::Deserialize;

use super::{
    ADMIN_STATE_ANNOTATION, Address, CLOUD_NODE, Condition, INITIALIZED_BY_ANNOTATION, NodeView, VM_EVENT_SCHEDULED,
};
use crate::watch::{Meta, View};

const PROVIDED_IP_ANNOTATION: &str = "alpha.kubernetes.io/provided-node-ip";

/// The fields of a Node that a [`NodeView`] is made from.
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
    conditions: Vec<NodeCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeCondition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
    last_transition_time: Option<Time>,
}

impl Spec {
    fn pod_ranges(&self) -> Box<[IpNet]> {
        let texts = if self.pod_cidrs.is_empty() { std::slice::from_ref(&self.pod_cidr) } else { &self.pod_cidrs };
        texts.iter().filter_map(|text| text.parse::<IpNet>().ok()).map(|range| range.trunc()).collect()
    }
}

impl Status {
    fn find(&self, condition_type: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|condition| condition.r#type == condition_type)
    }

    fn condition(&self, condition_type: &str) -> Option<Condition> {
        let found = self.find(condition_type)?;
        Some(Condition {
            holds: found.status.to_lowercase().parse().ok(),
            reason: found.reason.as_str().into(),
            since: found.last_transition_time.as_ref().map(|time| time.0),
        })
    }

    fn scheduled_event(&self) -> Option<Box<str>> {
        let condition = self.find(VM_EVENT_SCHEDULED)?;
        (condition.status == "True").then(|| condition.message.as_str().into())
    }
}

impl View for NodeView {
    type Of = Node;
    type Document = Document;

    fn split(Document { mut metadata, spec, status }: Document) -> (Meta, Self) {
        let initialised_by = metadata.annotations.remove(INITIALIZED_BY_ANNOTATION);
        let view = Self {
            name: metadata.name.as_str().into(),
            uid: metadata.uid.as_str().into(),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0),
            deleting: metadata.deletion_timestamp.is_some(),
            labels: std::mem::take(&mut metadata.labels).into(),
            provided_ips: metadata.annotations.remove(PROVIDED_IP_ANNOTATION).map(Into::into),
            admin_state_down: metadata.annotations.remove(ADMIN_STATE_ANNOTATION).map(Into::into),
            is_initialised_by_cloud_node: initialised_by.as_deref() == Some(CLOUD_NODE),
            pod_cidrs: spec.pod_ranges(),
            provider_id: if spec.provider_id.is_empty() { None } else { Some(spec.provider_id.into()) },
            taints: spec.taints.into(),
            ready: status.condition("Ready"),
            network_unavailable: status.condition("NetworkUnavailable"),
            scheduled_event: status.scheduled_event(),
            addresses: status.addresses.into(),
        };
        (metadata, view)
    }
}
