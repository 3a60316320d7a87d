//! Keeps the Node's draining taint and `VMEventScheduled` condition in step with the events.

use std::time::Duration;

use azure_ccm_backoff::Backoff;
use azure_ccm_component::node::{NodeError, NodeView, Nodes};
use tokio::time::{sleep, timeout};

use super::{Notice, Notices, notice::is_own_taint};
use crate::own_node::OwnNode;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// A patch that hangs must not use up an eviction's notice.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs for ever. What an earlier process left on the Node, as before a reboot, stays until the events have been read.
pub(crate) async fn publish(own_node: &OwnNode, nodes: &Nodes, mut notices: Notices) {
    let changes = own_node.subscribe().await;
    loop {
        let current = notices.clone();
        notices.mark_unchanged();
        converge(own_node, nodes, || current.borrow().clone()).await;
        tokio::select! {
            _ = changes.next() => {}
            Ok(()) = notices.changed() => {}
        }
    }
}

/// For a process that does not poll. Removes the taint of one that did, which would otherwise drain the Node for good.
///
/// A condition without that taint is left alone, because node-problem-detector sets the same one on AKS.
pub(crate) async fn remove_leftovers(own_node: &OwnNode, nodes: &Nodes) {
    own_node.subscribe().await;
    if own_node.get().is_some_and(|node| node.taints.iter().any(is_own_taint)) {
        converge(own_node, nodes, || Some(Notice::default())).await;
    }
}

/// Retries until the Node shows the notice. Each attempt takes the notice that is current then.
async fn converge(own_node: &OwnNode, nodes: &Nodes, current_notice: impl Fn() -> Option<Notice>) {
    for failures in 0.. {
        let Some(notice) = current_notice() else { return };
        if own_node.get().is_none_or(|node| shows(&node, &notice)) {
            return;
        }
        match timeout(WRITE_TIMEOUT, write(own_node.name(), nodes, &notice)).await {
            Ok(Ok(())) => return,
            Ok(Err(NodeError::Outdated)) => {}
            Ok(Err(error)) => tracing::warn!(%error, "Cannot show the VM's scheduled events on the Node"),
            Err(_) => {
                tracing::warn!("Cannot show the VM's scheduled events on the Node: the API server does not answer")
            }
        }
        sleep(BACKOFF.delay(failures)).await;
    }
}

fn shows(node: &NodeView, notice: &Notice) -> bool {
    *notice.apply_to(&node.taints) == *node.taints && node.scheduled_event.as_deref() == notice.description.as_deref()
}

async fn write(name: &str, nodes: &Nodes, notice: &Notice) -> Result<(), NodeError> {
    // A patch of taints needs the latest resource version, which a lagging watch lacks.
    let node = nodes.get(name).await?;
    // The taint goes first, since traffic depends on it.
    let taints = notice.apply_to(&node.view.taints);
    if *taints != *node.view.taints {
        nodes.set_taints(&node, &taints).await?;
    }
    if node.view.scheduled_event.as_deref() != notice.description.as_deref() {
        nodes.set_scheduled_event(&node.view, notice.description.as_deref()).await?;
    }
    Ok(())
}
