//! The loop.

use std::time::Duration;

use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clients::Clients,
    health::{Health, Heartbeat},
    node::{Initialisation, NodeError, NodeView, Nodes, UNINITIALIZED},
    watch::Index,
};
use kube::{Api, runtime::watcher};
use tokio::time::{Instant, timeout_at};

use crate::{
    flags::Flags,
    source::{Source, Unknown},
};

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Unknown(#[from] Unknown),
    #[error(transparent)]
    Node(#[from] NodeError),
}

pub(crate) async fn run(flags: &Flags, clients: &Clients, source: &Source, health: &Health) {
    let (name, index) = (flags.node_name(), Index::<NodeView>::default());
    tokio::spawn(
        index
            .clone()
            .follow(Api::all(clients.unfenced()), watcher::Config::default().fields(&format!("metadata.name={name}"))),
    );
    let changes = index.subscribe().await;
    if index.get(&name).is_none() {
        tracing::info!(node = name, "Waiting for the Node to register");
    }
    let (heartbeat, nodes) = (health.watch("node"), Nodes::new(clients.own()));
    let (mut due, mut failures, mut last_seen) = (Instant::now(), 0, None);
    loop {
        heartbeat.beat();
        let node = index.get(&name);
        // A Node that has registered anew, or has been tainted again, is seen to at once.
        let seen = node.as_ref().map(|node| (node.uid.clone(), node.has_taint(UNINITIALIZED)));
        if seen != last_seen && seen.as_ref().is_some_and(|(_, is_tainted)| *is_tainted) {
            (due, failures) = (Instant::now(), 0);
        }
        last_seen = seen;

        let idle_until = Instant::now() + Heartbeat::PERIOD;
        let Some(view) = node.as_ref().filter(|_| due <= Instant::now()) else {
            timeout_at(if node.is_some() { due.min(idle_until) } else { idle_until }, changes.next()).await.ok();
            continue;
        };
        let pause = match heartbeat.during(sync(flags, source, &nodes, &index, view)).await {
            Ok(()) => {
                failures = 0;
                flags.node_status_update_frequency
            }
            Err(error) => {
                tracing::warn!(node = name, %error, "Cannot bring the Node up to date yet");
                failures += 1;
                Backoff::new(Duration::from_millis(500), Duration::from_secs(30)).delay(failures)
            }
        };
        due = Instant::now() + pause;
    }
}

async fn sync(
    flags: &Flags,
    source: &Source,
    nodes: &Nodes,
    index: &Index<NodeView>,
    seen: &NodeView,
) -> Result<(), Failure> {
    let identity = source.identity(seen).await?;
    let node = index.entry(&seen.name).filter(|node| node.view.uid == seen.uid).ok_or(NodeError::Outdated)?;
    let beta_labels = flags.enable_deprecated_beta_topology_labels;
    if node.view.has_taint(UNINITIALIZED) {
        nodes.initialise(&node, &identity, Initialisation { beta_labels, wait_for_routes: flags.wait_routes }).await?;
        tracing::info!(node = &*seen.name, "Initialised the Node");
        return Ok(());
    }
    if nodes.refresh_addresses(&node.view, &identity).await?.is_some() {
        tracing::info!(node = &*seen.name, "The Node's addresses have changed");
    }
    if beta_labels {
        nodes.copy_topology_labels(&node, azure_ccm_component::node::TopologyLabels::Stable).await?;
    }
    Ok(())
}
