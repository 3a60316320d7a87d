//! Writes to Nodes. Each is a patch, because a view lacks most fields, and each is conditional on the Node's UID.

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::{Value, json};

use super::{
    CLOUD_NODE, INITIALIZED_BY_ANNOTATION, Identity, NodeView, ProvidedIpError, TopologyLabels, UNINITIALIZED,
    VM_EVENT_SCHEDULED,
};
use crate::{
    clients::{describe, status_of},
    clock,
    watch::{Entry, Slim},
};

/// Why a Node was not changed.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    /// The Node has changed or gone since it was read. Look at it again before retrying.
    #[error("the Node has changed since it was read")]
    Outdated,
    /// The API server refused, or did not answer.
    #[error("{0}")]
    Api(String),
    /// The kubelet's `--node-ip` is not an address of the VM.
    #[error(transparent)]
    ProvidedIp(#[from] ProvidedIpError),
}

impl From<kube::Error> for NodeError {
    fn from(error: kube::Error) -> Self {
        match status_of(&error) {
            Some(404 | 409) => Self::Outdated,
            _ => Self::Api(describe(&error)),
        }
    }
}

/// The optional parts of a Node's initialisation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Initialisation {
    /// Set the deprecated beta labels too.
    pub beta_labels: bool,
    /// Mark the network unavailable until the route controller has made the Node's routes.
    pub wait_for_routes: bool,
    /// Record on the Node that the `cloud-node` controller has initialised it.
    pub by_cloud_node: bool,
}

/// The values of the `NetworkUnavailable` condition. Their reasons and messages are upstream's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkStatus {
    /// The Node is new, and the route controller has yet to see it.
    WaitingForRoutes,
    /// Every pod range of the Node has its route.
    RouteCreated,
    /// A pod range lacks its route.
    NoRouteCreated,
}

impl NetworkStatus {
    pub(super) fn is_unavailable(self) -> bool {
        self != Self::RouteCreated
    }

    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::WaitingForRoutes => "NodeInitialization",
            Self::RouteCreated => "RouteCreated",
            Self::NoRouteCreated => "NoRouteCreated",
        }
    }

    fn condition(self) -> Value {
        let message = match self {
            Self::WaitingForRoutes => "Waiting for cloud routes",
            Self::RouteCreated => "RouteController created a route",
            Self::NoRouteCreated => "RouteController failed to create a route",
        };
        condition("NetworkUnavailable", self.is_unavailable(), self.reason(), message)
    }
}

/// A condition that took its status just now.
fn condition(condition_type: &str, holds: bool, reason: &str, message: &str) -> Value {
    let now = Time(clock::now());
    json!({
        "type": condition_type,
        "status": if holds { "True" } else { "False" },
        "reason": reason,
        "message": message,
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    })
}

/// A client for the changes that a cloud provider makes to Nodes.
#[derive(Clone)]
pub struct Nodes(Api<Slim<NodeView>>);

impl Nodes {
    /// Writes as the user of `client`.
    pub fn new(client: Client) -> Self {
        Self(Api::all(client))
    }

    /// Reads a Node from the API server, for a write that cannot wait for a lagging watch.
    pub async fn get(&self, name: &str) -> Result<Entry<NodeView>, NodeError> {
        Ok(entry(self.0.get(name).await?))
    }

    /// Gives a Node its addresses, and then its provider ID and labels while removing the `uninitialized` taint.
    ///
    /// That takes two patches unless the status is already right: the API server ignores `status` in a patch of a Node, and
    /// `spec` in a patch of its status. The status goes first, so that no pod starts on a Node without addresses and a crash
    /// in between leaves a Node that will be initialised again.
    pub async fn initialise(
        &self,
        node: &Entry<NodeView>,
        identity: &Identity,
        options: Initialisation,
    ) -> Result<(), NodeError> {
        let patched = if options.wait_for_routes && node.view.network_unavailable.is_none() {
            Some(self.set_addresses_and_wait_for_routes(&node.view, identity).await?)
        } else {
            self.refresh_addresses(&node.view, identity).await?
        };
        let Entry { view, version, .. } = patched.as_ref().unwrap_or(node);
        if !view.has_taint(UNINITIALIZED) {
            return Ok(());
        }
        let taints: Vec<_> = view.taints.iter().filter(|taint| taint.key != UNINITIALIZED).collect();
        let mut patch = json!({
            "metadata": {"resourceVersion": version, "labels": identity.all_labels(options.beta_labels)},
            "spec": {"taints": taints},
        });
        if options.by_cloud_node != view.is_initialised_by_cloud_node {
            patch["metadata"]["annotations"] =
                json!({INITIALIZED_BY_ANNOTATION: options.by_cloud_node.then_some(CLOUD_NODE)});
        }
        if view.provider_id.is_none() && !identity.provider_id.is_empty() {
            patch["spec"]["providerID"] = identity.provider_id.as_str().into();
        }
        self.merge(view, patch).await
    }

    async fn set_addresses_and_wait_for_routes(
        &self,
        node: &NodeView,
        identity: &Identity,
    ) -> Result<Entry<NodeView>, NodeError> {
        let mut status = json!({"conditions": [NetworkStatus::WaitingForRoutes.condition()]});
        if let Some(addresses) = identity.new_addresses(node)? {
            // Without the directive, a strategic patch merges addresses by type, and a dual-stack Node has two of one type.
            let directive = json!({"$patch": "replace"});
            status["addresses"] = addresses.iter().map(|address| json!(address)).chain([directive]).collect();
        }
        self.patch_status(node, status, Patch::Strategic).await
    }

    /// Writes a Node's addresses if they differ, and in that case returns the patched Node.
    pub async fn refresh_addresses(
        &self,
        node: &NodeView,
        identity: &Identity,
    ) -> Result<Option<Entry<NodeView>>, NodeError> {
        let Some(addresses) = identity.new_addresses(node)? else { return Ok(None) };
        Ok(Some(self.patch_status(node, json!({"addresses": addresses}), Patch::Merge).await?))
    }

    /// Copies the labels for instance type, region and zone from `source` to the other generation, where they differ.
    pub async fn copy_topology_labels(&self, node: &Entry<NodeView>, source: TopologyLabels) -> Result<(), NodeError> {
        let labels = node.view.labels_out_of_step(source);
        if labels.is_empty() {
            return Ok(());
        }
        self.merge(&node.view, json!({"metadata": {"resourceVersion": node.version, "labels": labels}})).await
    }

    /// Has the `cloud-node` controller stop refreshing the addresses of a Node that it initialised.
    pub async fn take_over_from_cloud_node(&self, node: &NodeView) -> Result<(), NodeError> {
        self.annotate(node, INITIALIZED_BY_ANNOTATION, None).await
    }

    /// Sets an annotation, or removes it if `value` is `None`.
    pub async fn annotate(&self, node: &NodeView, key: &str, value: Option<&str>) -> Result<(), NodeError> {
        self.merge(node, json!({"metadata": {"annotations": {key: value}}})).await
    }

    /// Replaces a Node's taints, provided that the Node has not changed since it was read.
    pub async fn set_taints(&self, node: &Entry<NodeView>, taints: &[Taint]) -> Result<(), NodeError> {
        self.merge(&node.view, json!({"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}})).await
    }

    /// Sets a Node's pod ranges. The API server refuses to change ranges that are already set.
    pub async fn set_pod_cidrs(&self, node: &NodeView, ranges: &[IpNet]) -> Result<(), NodeError> {
        let ranges: Vec<_> = ranges.iter().map(IpNet::to_string).collect();
        self.merge(node, json!({"spec": {"podCIDR": ranges.first(), "podCIDRs": ranges}})).await
    }

    /// Sets the `NetworkUnavailable` condition.
    pub async fn set_network_status(&self, node: &NodeView, status: NetworkStatus) -> Result<(), NodeError> {
        self.patch_status(node, json!({"conditions": [status.condition()]}), Patch::Strategic).await?;
        Ok(())
    }

    /// Sets the `VMEventScheduled` condition: true with the event's description, or false without one. The reasons are AKS's.
    pub async fn set_scheduled_event(&self, node: &NodeView, description: Option<&str>) -> Result<(), NodeError> {
        let mut wanted = match description {
            Some(description) => condition(VM_EVENT_SCHEDULED, true, "VMEventScheduled", description),
            None => condition(VM_EVENT_SCHEDULED, false, "NoVMEventScheduled", "The VM has no scheduled event"),
        };
        let keeps_status = node.scheduled_event.is_some() == description.is_some();
        if keeps_status && let Some(fields) = wanted.as_object_mut() {
            fields.remove("lastTransitionTime");
        }
        self.patch_status(node, json!({"conditions": [wanted]}), Patch::Strategic).await?;
        Ok(())
    }

    /// Deletes a Node, provided that it has not changed since it was read.
    pub async fn delete(&self, node: &Entry<NodeView>) -> Result<(), NodeError> {
        let preconditions =
            Preconditions { uid: Some(node.view.uid.to_string()), resource_version: Some(node.version.to_string()) };
        self.0.delete(&node.view.name, &DeleteParams::default().preconditions(preconditions)).await?;
        Ok(())
    }

    async fn merge(&self, node: &NodeView, mut patch: Value) -> Result<(), NodeError> {
        patch["metadata"]["uid"] = json!(node.uid);
        self.0.patch(&node.name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    async fn patch_status(
        &self,
        node: &NodeView,
        status: Value,
        patch_type: fn(Value) -> Patch<Value>,
    ) -> Result<Entry<NodeView>, NodeError> {
        let patch = patch_type(json!({"metadata": {"uid": node.uid}, "status": status}));
        Ok(entry(self.0.patch_status(&node.name, &PatchParams::default(), &patch).await?))
    }
}

fn entry(node: Slim<NodeView>) -> Entry<NodeView> {
    Entry { version: node.version().into(), view: node.view, appeared: None }
}
