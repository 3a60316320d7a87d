//! Serves cluster-autoscaler, for as long as this process leads.

use std::{collections::HashMap, sync::Arc};

use azure_ccm_autoscaler::{Autoscaler, Listener, Settings};
use azure_ccm_component::{node::NodeView, watch::Index};
use azure_ccm_vmset::ProviderId;

use crate::{context::Context, nodes::ExpectedDeletions};

/// The cluster's Nodes, as the provider needs them.
struct Nodes {
    index: Index<NodeView>,
    expected_deletions: ExpectedDeletions,
}

fn provider_id(node: &NodeView) -> Option<ProviderId> {
    node.provider_id.as_ref()?.parse().ok()
}

impl azure_ccm_autoscaler::Nodes for Nodes {
    fn provider_ids(&self) -> HashMap<ProviderId, Arc<str>> {
        self.index.all().iter().filter_map(|node| provider_id(node).zip(node.provider_id.clone())).collect()
    }

    fn expect_deletion(&self, machines: &[ProviderId]) {
        if machines.is_empty() {
            return;
        }
        for node in self.index.all() {
            if provider_id(&node).is_some_and(|id| machines.contains(&id)) {
                self.expected_deletions.expect(&node);
            }
        }
    }
}

pub(crate) async fn run(
    context: Arc<Context>,
    listener: Listener,
    index: Index<NodeView>,
    expected_deletions: ExpectedDeletions,
) {
    // Cluster-autoscaler deletes a VM that seems to have no Node, so the Nodes must be listed first.
    drop(index.subscribe().await);
    let config = &context.config;
    let mut settings = Settings::new(context.machines.own_group.clone(), context.flags.autoscaler.discovery());
    settings.members_ttl = config.caches.vmss_vms;
    settings.force_delete = config.autoscaler.force_delete;
    settings.fast_delete = config.autoscaler.fast_delete;
    let nodes = Arc::new(Nodes { index, expected_deletions });
    let autoscaler = Autoscaler::new(settings, context.machines.registry.clone(), nodes);
    #[cfg(feature = "simulation")]
    if let Some(callers) = &context.flags.autoscaler.callers_in_process {
        callers.send_replace(Some(autoscaler.clone()));
        return autoscaler.watch().await;
    }
    tokio::join!(autoscaler.watch(), listener.serve(&autoscaler));
}
