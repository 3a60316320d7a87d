//! The addresses that routes lead to. They come from Azure, since a kubelet may write any address into its Node; a
//! change of the Node's addresses is the cue to ask again.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{node::NodeView, watch::ObjectKey};
use azure_ccm_connect::identity::{Unidentified, is_unmanaged};
use azure_ccm_vmset::{Detail, Freshness, Read};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::context::Machines;

/// After this, the routes that can be written are, and the other Nodes wait for the next round.
const ROUND: Duration = Duration::from_secs(20);

struct Known {
    /// The Node as it was when it was last asked about.
    node: Arc<NodeView>,
    addresses: Option<Vec<IpAddr>>,
    failure: Option<String>,
    /// Set while Azure has not answered, or disagrees with the Node.
    again: Option<Instant>,
    tries: u32,
}

#[derive(Default)]
pub(super) struct NextHops(HashMap<ObjectKey, Known>);

impl NextHops {
    fn known(&self, node: &NodeView) -> Option<&Known> {
        self.0.get(&node.name).filter(|known| known.node.uid == node.uid)
    }

    pub(super) fn of(&self, node: &NodeView) -> Option<&Vec<IpAddr>> {
        self.known(node)?.addresses.as_ref()
    }

    pub(super) fn is_unasked(&self, node: &NodeView) -> bool {
        self.known(node).is_none() && !node.pod_cidrs.is_empty() && !is_unmanaged(node)
    }

    pub(super) fn failure(&self, node: &NodeView) -> Option<String> {
        self.known(node)?.failure.clone()
    }

    /// Asks about the Nodes that are new, changed or due. Gives whether none is left to ask about.
    pub(super) async fn update(&mut self, machines: &Machines, nodes: &[Arc<NodeView>]) -> bool {
        let now = Instant::now();
        let mut old = std::mem::take(&mut self.0);
        self.0.extend(
            nodes
                .iter()
                .filter_map(|node| old.remove_entry(&node.name).filter(|(_, known)| known.node.uid == node.uid)),
        );
        let is_due = |node: &&Arc<NodeView>| {
            self.known(node).is_none_or(|known| {
                // A Node that gets the addresses which Azure has already given us has not changed.
                let has_moved =
                    !known.node.internal_ips().eq(node.internal_ips()) && !agrees(node, known.addresses.as_deref());
                has_moved
                    || known.again.is_some_and(|time| time <= now)
                    || (known.failure.is_some() && known.node.provider_id != node.provider_id)
            })
        };
        let due: Vec<_> = nodes.iter().filter(is_due).filter(|node| !is_unmanaged(node)).cloned().collect();

        let read = Read::new(Freshness::Since(now), Priority::Normal);
        let ids = machines.identify(&due.iter().map(Arc::as_ref).collect::<Vec<_>>(), Detail::Machine, read).await;
        let mut unanswered = due.len();
        let ask = |(node, id): (Arc<NodeView>, Result<_, Unidentified>)| async move {
            (node, async { Ok::<_, Unidentified>(machines.registry.machine(&id?, read).await?) }.await)
        };
        let answers: Vec<_> = stream::iter(due.into_iter().zip(ids))
            .map(ask)
            .buffer_unordered(16)
            .take_until(sleep(ROUND))
            .collect()
            .await;
        for (node, answer) in answers {
            unanswered -= 1;
            let before = self.0.remove(&node.name);
            let tries = before.as_ref().filter(|known| known.again.is_some()).map_or(0, |known| known.tries + 1);
            let failure = answer.as_ref().err().map(ToString::to_string);
            let found = answer.ok().map(|machine| machine.addresses.iter().map(|address| address.private).collect());
            let addresses: Option<Vec<_>> = found.or(before.and_then(|known| known.addresses));
            // A kubelet may use a secondary address for good, so a disagreement is not pursued for long.
            let is_open = failure.is_some() || (!agrees(&node, addresses.as_deref()) && tries < 6);
            let again =
                is_open.then(|| now + Backoff::new(Duration::from_secs(2), Duration::from_mins(2)).delay(tries));
            self.0.insert(Arc::clone(&node.name), Known { node, addresses, failure, again, tries });
        }
        unanswered == 0 && self.0.values().all(|known| known.again.is_none())
    }
}

fn agrees(node: &NodeView, addresses: Option<&[IpAddr]>) -> bool {
    addresses.is_some_and(|addresses| node.internal_ips().all(|ip| addresses.contains(&ip)))
}
