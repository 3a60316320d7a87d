//! What the lifecycle controller would do about the Nodes as they are now, for `plan` and `explain`.

use std::sync::Arc;

use azure_ccm_arm::Priority;
use azure_ccm_component::{clock, node::NodeView};
use azure_ccm_node_identity::Unidentified;
use azure_ccm_vmset::{Detail, Freshness, ProviderId, Read};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::{LifecycleAction, MAX_CONCURRENT_CHECKS, decision};
use crate::context::Context;

/// The action for each Node that is NotReady or has stale taints, with the Node's name.
pub(crate) async fn planned_actions(context: &Context, nodes: &[Arc<NodeView>]) -> Vec<(Arc<str>, LifecycleAction)> {
    let live_vms = decision::live_vms(nodes);
    context.machines.registry.inventory().set_live_vms(move || live_vms.clone());
    let now = Instant::now();
    let wall_clock = clock::now();
    let read = Read::new(Freshness::Since(now), Priority::Normal);
    let not_ready: Vec<_> =
        nodes.iter().map(Arc::as_ref).filter(|node| !node.is_ready() && decision::is_monitored(node)).collect();
    let ids = context.machines.identify(&not_ready, Detail::State, read).await;

    let check = async |(node, id): (&NodeView, Result<ProviderId, Unidentified>)| {
        let vm = match id {
            Ok(id) => Box::pin(context.machines.registry.examine(&id, read)).await.map_err(Unidentified::from),
            Err(error) => Err(error),
        };
        let grace_ends_at =
            decision::grace_ends_at(node, None, context.config.nodes.not_found_grace_period, now, wall_clock);
        (Arc::clone(&node.name), decision::decide(node, vm, grace_ends_at.is_some_and(|end| end > now)))
    };
    let mut actions: Vec<_> =
        stream::iter(not_ready.into_iter().zip(ids)).map(check).buffered(MAX_CONCURRENT_CHECKS).collect().await;
    let recovered = nodes.iter().filter(|node| decision::has_stale_taints(node));
    actions.extend(recovered.map(|node| (Arc::clone(&node.name), LifecycleAction::RemoveTaints)));
    actions
}
