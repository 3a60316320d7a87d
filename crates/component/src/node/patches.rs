//! Writes to Nodes. Each is conditional, and is a patch, since a view lacks most fields.

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use serde_json::{Value, json};

use super::{Identity, NodeView, ProvidedIpError, UNINITIALIZED, identity::LABELS};
use crate::{
    clients::{describe, status_of},
    clock,
    watch::{Entry, Slim},
};

/// Why a Node was not changed.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    /// It has changed or gone since it was seen.
    #[error("the Node has changed since it was read")]
    Outdated,
    /// The API server refused, or did not answer.
    #[error("{0}")]
    Api(String),
    /// Its kubelet and its machine disagree.
    #[error(transparent)]
    ProvidedIp(#[from] ProvidedIpError),
}

impl From<kube::Error> for NodeError {
    fn from(error: kube::Error) -> Self {
        if matches!(status_of(&error), Some(404 | 409)) { Self::Outdated } else { Self::Api(describe(&error)) }
    }
}

/// What is done at initialisation besides the essentials.
#[derive(Clone, Copy, Debug, Default)]
pub struct Initialisation {
    /// Set the deprecated beta labels too.
    pub beta_labels: bool,
    /// Mark the network unavailable until the route controller has made the Node's routes.
    pub wait_for_routes: bool,
}

/// Writes to Nodes.
#[derive(Clone)]
pub struct Nodes(Api<Slim<NodeView>>);

impl Nodes {
    /// Writes with this client.
    pub fn new(client: Client) -> Self {
        Self(Api::all(client))
    }

    /// Gives a Node its addresses, then its provider ID and labels while lifting the taint. In that order, a crash
    /// between the two leaves a Node that will be initialised again, and no pod starts on one without addresses.
    pub async fn initialise(
        &self,
        node: &Entry<NodeView>,
        identity: &Identity,
        how: Initialisation,
    ) -> Result<(), NodeError> {
        let mut latest = self.refresh_addresses(&node.view, identity).await?;
        if how.wait_for_routes && node.view.network_unavailable.is_none() {
            latest = Some(self.set_network(&node.view, false, "NodeInitialization", "Waiting for cloud routes").await?);
        }
        let (view, version) =
            latest.as_ref().map_or((&node.view, &*node.version), |latest| (&latest.view, latest.version()));
        if !view.has_taint(UNINITIALIZED) {
            return Ok(());
        }
        let taints: Vec<_> = view.taints.iter().filter(|taint| taint.key != UNINITIALIZED).collect();
        let mut patch = json!({"metadata": {"resourceVersion": version, "labels": identity.all_labels(how.beta_labels)}, "spec": {"taints": taints}});
        if view.provider_id.is_none() && !identity.provider_id.is_empty() {
            patch["spec"]["providerID"] = identity.provider_id.as_str().into();
        }
        self.merge(view, patch).await
    }

    /// Writes a Node's addresses if they differ, and then gives the Node as it has become.
    pub async fn refresh_addresses(
        &self,
        node: &NodeView,
        identity: &Identity,
    ) -> Result<Option<Slim<NodeView>>, NodeError> {
        let Some(addresses) = identity.new_addresses(node)? else { return Ok(None) };
        let patch = json!({"metadata": {"uid": node.uid}, "status": {"addresses": addresses}});
        Ok(Some(self.0.patch_status(&node.name, &PatchParams::default(), &Patch::Merge(patch)).await?))
    }

    /// Makes the beta labels follow the stable ones.
    pub async fn mirror_beta_labels(&self, node: &NodeView) -> Result<(), NodeError> {
        let wanted = LABELS.into_iter().filter_map(|(stable, beta)| Some((beta, node.labels.get(stable)?)));
        let differing: BTreeMap<_, _> = wanted.filter(|(beta, value)| node.labels.get(beta) != Some(value)).collect();
        if differing.is_empty() { Ok(()) } else { self.merge(node, json!({"metadata": {"labels": differing}})).await }
    }

    /// Replaces a Node's taints, if nothing about it has changed.
    pub async fn set_taints(&self, node: &Entry<NodeView>, taints: &[Taint]) -> Result<(), NodeError> {
        self.merge(&node.view, json!({"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}})).await
    }

    /// Sets a Node's pod ranges. The API server refuses to change those that are set.
    pub async fn set_pod_cidrs(&self, node: &NodeView, ranges: &[IpNet]) -> Result<(), NodeError> {
        let ranges: Vec<_> = ranges.iter().map(IpNet::to_string).collect();
        self.merge(node, json!({"spec": {"podCIDR": ranges.first(), "podCIDRs": ranges}})).await
    }

    /// Sets the `NetworkUnavailable` condition.
    pub async fn set_network(
        &self,
        node: &NodeView,
        available: bool,
        reason: &str,
        message: &str,
    ) -> Result<Slim<NodeView>, NodeError> {
        let (now, status) = (Time(clock::now()), if available { "False" } else { "True" });
        let condition = json!({"type": "NetworkUnavailable", "status": status, "reason": reason, "message": message, "lastHeartbeatTime": now, "lastTransitionTime": now});
        let patch = json!({"metadata": {"uid": node.uid}, "status": {"conditions": [condition]}});
        Ok(self.0.patch_status(&node.name, &PatchParams::default(), &Patch::Strategic(patch)).await?)
    }

    /// Deletes a Node, if it is the same one and nothing about it has changed.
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
}
