//! Tells Nodes whether they are routed: the `NetworkUnavailable` condition, and a Warning for each missing route.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use azure_ccm_component::{
    events::Recorder,
    node::{NetworkStatus, NodeError, NodeView, Nodes},
    watch::ObjectKey,
};
use azure_ccm_routes::table::{Obstacle, Synced};
use futures::{StreamExt, stream};

use super::next_hops::NextHops;
use crate::context::Context;

const MAX_CONCURRENT_PATCHES: usize = 16;

pub(super) struct NodeStatus {
    nodes: Nodes,
    events: Recorder,
    /// The last Warning of each Node that lacks a route. A Warning is raised only when its reason changes.
    warnings: HashMap<ObjectKey, String>,
}

impl NodeStatus {
    pub(super) fn new(context: &Context) -> Self {
        Self {
            nodes: Nodes::new(context.clients.controller("route-controller")),
            events: context.recorder("route-controller", "route_controller"),
            warnings: HashMap::new(),
        }
    }

    /// Writes the conditions that follow from a sync. Returns whether all of them could be written.
    pub(super) async fn update(&mut self, nodes: &[Arc<NodeView>], synced: &Synced, next_hops: &NextHops) -> bool {
        self.warnings.retain(|name, _| synced.unrouted.contains_key(&**name));
        let mut patches = Vec::new();
        for node in nodes.iter().filter(|node| !node.pod_cidrs.is_empty()) {
            if let Some(status) = self.status_of(node, synced, next_hops)
                && !node.has_network_status(status)
            {
                patches.push((Arc::clone(node), status));
            }
        }
        self.patch(patches).await
    }

    /// Keeps pods off the Nodes whose first routes could not be written. A Node that has been routed is left as it is.
    pub(super) async fn mark_unrouted(&self, nodes: &[Arc<NodeView>], unwritten: &BTreeSet<String>) {
        let is_marked = |node: &NodeView| {
            node.has_network_status(NetworkStatus::RouteCreated)
                || node.has_network_status(NetworkStatus::NoRouteCreated)
        };
        let waiting = nodes.iter().filter(|node| unwritten.contains(&*node.name) && !is_marked(node));
        self.patch(waiting.map(|node| (Arc::clone(node), NetworkStatus::NoRouteCreated)).collect()).await;
    }

    /// Returns whether every condition could be written.
    async fn patch(&self, patches: Vec<(Arc<NodeView>, NetworkStatus)>) -> bool {
        let client = &self.nodes;
        let patch = |(node, status): (Arc<NodeView>, NetworkStatus)| async move {
            match client.set_network_status(&node, status).await {
                Ok(()) | Err(NodeError::Outdated) => true,
                Err(error) => {
                    tracing::warn!(node = &*node.name, %error, "Cannot set the NetworkUnavailable condition");
                    false
                }
            }
        };
        let written: Vec<_> = stream::iter(patches).map(patch).buffer_unordered(MAX_CONCURRENT_PATCHES).collect().await;
        !written.contains(&false)
    }

    /// Warns every Node that is still waiting for its routes, after a sync that failed as a whole.
    pub(super) fn warn_unrouted(&mut self, nodes: &[Arc<NodeView>], reason: &str) {
        for node in nodes {
            if !node.pod_cidrs.is_empty() && !node.has_network_status(NetworkStatus::RouteCreated) {
                self.warn(node, reason);
            }
        }
    }

    /// The Node's condition, or `None` to leave it as it is. Raises the Warning of a Node that lacks a route.
    fn status_of(&mut self, node: &NodeView, synced: &Synced, next_hops: &NextHops) -> Option<NetworkStatus> {
        match synced.unrouted.get(&*node.name) {
            None => Some(NetworkStatus::RouteCreated),
            // Upstream says this of unmanaged Nodes too, so that they are not tainted for a route that nobody will make.
            Some(_) if node.is_unmanaged() => Some(NetworkStatus::RouteCreated),
            Some(Obstacle::UnknownNextHop(_)) => {
                // With no error, Azure has yet to be asked about this Node.
                self.warn(node, next_hops.error(node)?);
                // Another provider's Node may not be in Azure at all, and the condition would keep pods off it.
                if node.has_foreign_provider_id() { None } else { Some(NetworkStatus::NoRouteCreated) }
            }
            Some(obstacle) => {
                self.warn(node, &obstacle.to_string());
                Some(NetworkStatus::NoRouteCreated)
            }
        }
    }

    fn warn(&mut self, node: &NodeView, reason: &str) {
        if self.warnings.get(&node.name).is_some_and(|last| last == reason) {
            return;
        }
        let message = format!("Could not create a route for node {}: {reason}", node.name);
        self.events.warning(node.object_ref(), "FailedToCreateRoute", message);
        self.warnings.insert(Arc::clone(&node.name), reason.to_owned());
    }
}
