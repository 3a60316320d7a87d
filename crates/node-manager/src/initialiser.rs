//! Initialises the Node, and then keeps its addresses and beta labels up to date.

use std::{sync::Arc, time::Duration};

use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    health::{Health, Heartbeat},
    node::{Initialisation, NodeError, NodeView, Nodes, TopologyLabels, UNINITIALIZED},
};
use tokio::time::{Instant, timeout_at};

use crate::{
    flags::Flags,
    own_node::OwnNode,
    source::{ReadError, Source},
};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Node(#[from] NodeError),
}

/// Runs for ever.
pub(crate) async fn run(flags: &Flags, own_node: &OwnNode, nodes: &Nodes, source: &Source, health: &Health) {
    let changes = own_node.subscribe().await;
    if own_node.get().is_none() {
        tracing::info!(node = own_node.name(), "Waiting for the Node to register");
    }
    let heartbeat = health.watch("node");
    let mut sync_at = Instant::now();
    let mut failures = 0;
    let mut last_uninitialised_uid = None;
    loop {
        heartbeat.beat();
        let next_beat = Instant::now() + Heartbeat::PERIOD;
        let Some(node) = own_node.get() else {
            timeout_at(next_beat, changes.next()).await.ok();
            continue;
        };
        // A Node that has registered anew, or has been tainted again, does not wait for the next refresh.
        let uninitialised_uid = node.has_taint(UNINITIALIZED).then(|| Arc::clone(&node.uid));
        if uninitialised_uid.is_some() && uninitialised_uid != last_uninitialised_uid {
            sync_at = Instant::now();
            failures = 0;
        }
        last_uninitialised_uid = uninitialised_uid;

        if sync_at > Instant::now() {
            timeout_at(sync_at.min(next_beat), changes.next()).await.ok();
            continue;
        }
        match heartbeat.during(sync(flags, source, nodes, own_node, &node)).await {
            Ok(()) => {
                failures = 0;
                sync_at = Instant::now() + flags.node_status_update_frequency;
            }
            Err(error) => {
                tracing::warn!(node = own_node.name(), %error, "Cannot bring the Node up to date yet");
                sync_at = Instant::now() + BACKOFF.delay(failures);
                failures += 1;
            }
        }
    }
}

async fn sync(
    flags: &Flags,
    source: &Source,
    nodes: &Nodes,
    own_node: &OwnNode,
    seen: &NodeView,
) -> Result<(), SyncError> {
    let identity = source.identity(seen).await?;
    // Reading the identity can take a minute, in which the Node may have been replaced.
    let mut node = own_node.entry().filter(|node| node.view.uid == seen.uid).ok_or(NodeError::Outdated)?;
    let beta_labels = flags.enable_deprecated_beta_topology_labels;
    if node.view.has_taint(UNINITIALIZED) {
        let options = Initialisation { beta_labels, wait_for_routes: flags.wait_routes, by_cloud_node: false };
        nodes.initialise(&node, &identity, options).await?;
        tracing::info!(node = &*seen.name, "Initialised the Node");
        return Ok(());
    }
    // The two programs may list different addresses, and would then overwrite each other's for ever.
    if node.view.is_initialised_by_cloud_node {
        nodes.take_over_from_cloud_node(&node.view).await?;
        node = nodes.get(&node.view.name).await?;
    }
    if let Some(patched) = nodes.refresh_addresses(&node.view, &identity).await? {
        tracing::info!(node = &*seen.name, "The Node's addresses have changed");
        node = patched;
    }
    if beta_labels {
        nodes.copy_topology_labels(&node, TopologyLabels::Stable).await?;
    }
    Ok(())
}
