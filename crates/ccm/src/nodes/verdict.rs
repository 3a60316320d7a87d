//! What the lifecycle controller would do about Nodes as they are now.

use std::sync::Arc;

use azure_ccm_arm::Priority;
use azure_ccm_component::{clock, node::NodeView};
use azure_ccm_connect::identity::{Unidentified, is_unmanaged};
use azure_ccm_vmset::{Condition, Detail, Freshness, Read};
use futures::{StreamExt, stream};
use tokio::time::Instant;

use super::rules;
use crate::context::Context;

pub(crate) enum Verdict {
    /// With the proof.
    Delete(String),
    /// With the power state.
    Taint(String),
    Lift,
    /// It stays, although something is amiss.
    Keep(String),
    /// Azure gave no answer.
    Unknown(String),
}

/// Leaves out the Nodes that there is nothing to say about.
pub(crate) async fn verdicts(context: &Context, nodes: &[Arc<NodeView>]) -> Vec<(Arc<str>, Verdict)> {
    let (ready, unready): (Vec<_>, Vec<_>) = nodes.iter().map(|node| &**node).partition(|node| node.is_ready());
    let asked: Vec<_> = unready.into_iter().filter(|node| !is_unmanaged(node) && !node.deleting).collect();
    let now = (Instant::now(), clock::now());
    let read = Read::new(Freshness::Since(now.0), Priority::Normal);
    let ids = context.machines.identify(&asked, Detail::State, read).await;
    let judge = async |(node, id): (&NodeView, Result<_, Unidentified>)| {
        let is_young =
            rules::matures(node, None, context.config.nodes.not_found_grace_period.min(rules::MAX_GRACE), now)
                .is_some_and(|matures| matures > now.0);
        let verdict =
            match async { Ok::<_, Unidentified>(Box::pin(context.machines.registry.examine(&id?, read)).await?) }.await
            {
                Ok(Condition::Present { power, provisioning }) => {
                    rules::with_shutdown_taints(node, now.1).filter(|_| rules::is_shut_down(power, provisioning))?;
                    Verdict::Taint(format!("its VM is {}", format!("{power:?}").to_lowercase()))
                }
                Ok(Condition::Gone(_)) if node.provider_id.is_none() => {
                    Verdict::Keep("it has no provider ID, and the VM of its name is gone".into())
                }
                Ok(Condition::Gone(_)) if is_young => {
                    Verdict::Keep("Azure does not show its VM, but it is too new for that to count".into())
                }
                Ok(Condition::Gone(proof)) => Verdict::Delete(proof.to_string()),
                Err(Unidentified::Unknown(error)) => Verdict::Unknown(error.to_string()),
                Err(reason) => Verdict::Keep(reason.to_string()),
            };
        Some((Arc::clone(&node.name), verdict))
    };
    let judged: Vec<_> = stream::iter(asked.into_iter().zip(ids)).map(judge).buffered(96).collect().await;
    let lifted = ready
        .into_iter()
        .filter(|node| rules::without_shutdown_taints(node).is_some())
        .map(|node| (Arc::clone(&node.name), Verdict::Lift));
    judged.into_iter().flatten().chain(lifted).collect()
}
