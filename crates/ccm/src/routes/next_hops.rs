//! The addresses that routes lead to.
//!
//! They come from Azure, because a kubelet can write any address into its Node. A change of a Node's addresses is only the
//! cue to ask Azure again.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{node::NodeView, watch::ObjectKey};
use azure_ccm_node_identity::Unidentified;
use azure_ccm_vmset::{AddressScope, Detail, Freshness, ProviderId, Read};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::context::Machines;

/// After this long, the routes that are known are written, and the other Nodes wait for the next update.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CONCURRENT_LOOKUPS: usize = 16;
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_mins(2));
/// Another provider's Node may never be found, and each search by name lists every scale set.
const FOREIGN_NODE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_mins(30));
/// A kubelet may use a secondary address for good, so a Node that disagrees with Azure is not looked up for ever.
const MAX_RETRIES_ON_DISAGREEMENT: u32 = 6;
/// A NIC can be given an address of a family that it lacked, and the Node need not show that.
const MISSING_FAMILY_INTERVAL: Duration = Duration::from_mins(4);

/// The last lookup of one Node's VM.
struct Lookup {
    /// The Node as it was at the time.
    node: Arc<NodeView>,
    /// The latest addresses that Azure gave, which outlast a failed lookup.
    addresses: Option<Vec<IpAddr>>,
    error: Option<String>,
    asked_at: Instant,
    /// Set while Azure has not answered, or disagrees with the Node.
    retry_at: Option<Instant>,
    retries: u32,
}

#[derive(Default)]
pub(super) struct NextHops(HashMap<ObjectKey, Lookup>);

impl NextHops {
    /// The addresses of the primary NIC of a Node's VM, if they are known.
    pub(super) fn addresses(&self, node: &NodeView) -> Option<&Vec<IpAddr>> {
        self.lookup(node)?.addresses.as_ref()
    }

    /// Why the last lookup for a Node failed.
    pub(super) fn error(&self, node: &NodeView) -> Option<&str> {
        self.lookup(node)?.error.as_deref()
    }

    /// Whether every Node has been looked up at least once. An update may run out of time before that.
    pub(super) fn has_tried_all(&self, nodes: &[Arc<NodeView>]) -> bool {
        nodes.iter().all(|node| !needs_next_hop(node) || self.lookup(node).is_some())
    }

    /// Whether no lookup is due or waiting for a retry.
    pub(super) fn is_settled(&self, nodes: &[Arc<NodeView>]) -> bool {
        let now = Instant::now();
        self.0.values().all(|lookup| lookup.retry_at.is_none()) && !nodes.iter().any(|node| self.is_due(node, now))
    }

    /// Looks up the Nodes that are new, changed or due for a retry, and forgets those that are gone.
    pub(super) async fn update(&mut self, machines: &Machines, nodes: &[Arc<NodeView>]) {
        let now = Instant::now();
        let uids: HashMap<_, _> =
            nodes.iter().filter(|node| needs_next_hop(node)).map(|node| (&node.name, &node.uid)).collect();
        self.0.retain(|name, lookup| uids.get(name) == Some(&&lookup.node.uid));
        let due: Vec<_> = nodes.iter().filter(|node| self.is_due(node, now)).cloned().collect();

        let read = Read::new(Freshness::Since(now), Priority::Normal);
        let searchable: Vec<_> = due.iter().map(without_foreign_provider_id).collect();
        let ids =
            machines.identify(&searchable.iter().map(Arc::as_ref).collect::<Vec<_>>(), Detail::Addresses, read).await;
        let look_up = |(node, id)| async move { (node, read_addresses(machines, id, read).await) };
        let lookups = stream::iter(due.into_iter().zip(ids)).map(look_up).buffer_unordered(MAX_CONCURRENT_LOOKUPS);
        let answers: Vec<_> = lookups.take_until(sleep(UPDATE_TIMEOUT)).collect().await;
        for (node, answer) in answers {
            self.record(node, answer, now);
        }
    }

    fn lookup(&self, node: &NodeView) -> Option<&Lookup> {
        self.0.get(&node.name).filter(|lookup| lookup.node.uid == node.uid)
    }

    fn is_due(&self, node: &NodeView, now: Instant) -> bool {
        if !needs_next_hop(node) {
            return false;
        }
        let Some(lookup) = self.lookup(node) else { return true };
        // A Node that is only now given the addresses which Azure has already told us has not moved.
        let has_moved =
            !lookup.node.internal_ips().eq(node.internal_ips()) && !agrees(node, lookup.addresses.as_deref());
        let has_new_provider_id = lookup.error.is_some() && lookup.node.provider_id != node.provider_id;
        let may_have_new_family = lookup.asked_at + MISSING_FAMILY_INTERVAL <= now
            && lookup.addresses.as_ref().is_some_and(|addresses| lacks_a_family(node, addresses));
        has_moved || has_new_provider_id || may_have_new_family || lookup.retry_at.is_some_and(|time| time <= now)
    }

    fn record(&mut self, node: Arc<NodeView>, answer: Result<Vec<IpAddr>, Unidentified>, asked_at: Instant) {
        let previous = self.0.remove(&node.name);
        let retries = match &previous {
            Some(previous) if previous.retry_at.is_some() => previous.retries + 1,
            _ => 0,
        };
        let is_elsewhere = node.has_foreign_provider_id() && matches!(answer, Err(Unidentified::NoSuchName(_)));
        let backoff = if is_elsewhere { FOREIGN_NODE_BACKOFF } else { BACKOFF };
        let (addresses, error) = match answer {
            Ok(addresses) => (Some(addresses), None),
            Err(error) => (previous.and_then(|previous| previous.addresses), Some(error.to_string())),
        };
        let disagrees = !agrees(&node, addresses.as_deref()) && retries < MAX_RETRIES_ON_DISAGREEMENT;
        let retry_at = (error.is_some() || disagrees).then(|| asked_at + backoff.delay(retries));
        self.0.insert(Arc::clone(&node.name), Lookup { node, addresses, error, asked_at, retry_at, retries });
    }
}

/// An Azure Node is looked up even before it has a range, so that its route need not wait for Azure then.
fn needs_next_hop(node: &NodeView) -> bool {
    let may_never_need_one = node.has_foreign_provider_id() && node.pod_cidrs.is_empty();
    !node.is_unmanaged() && !may_never_need_one
}

/// k3s gives Azure VMs provider IDs of its own. Without its provider ID, such a Node is found by name.
fn without_foreign_provider_id(node: &Arc<NodeView>) -> Arc<NodeView> {
    if !node.has_foreign_provider_id() {
        return Arc::clone(node);
    }
    Arc::new(NodeView { provider_id: None, ..NodeView::clone(node) })
}

async fn read_addresses(
    machines: &Machines,
    id: Result<ProviderId, Unidentified>,
    read: Read,
) -> Result<Vec<IpAddr>, Unidentified> {
    let addresses = machines.registry.addresses(&id?, AddressScope::Private, read).await?;
    Ok(addresses.iter().map(|address| address.private).collect())
}

/// Whether every `InternalIP` of the Node is among the addresses that Azure gave.
fn agrees(node: &NodeView, addresses: Option<&[IpAddr]>) -> bool {
    addresses.is_some_and(|addresses| node.internal_ips().all(|ip| addresses.contains(&ip)))
}

/// Whether one of the Node's pod ranges has no next hop among `addresses`.
fn lacks_a_family(node: &NodeView, addresses: &[IpAddr]) -> bool {
    node.pod_cidrs.iter().any(|range| !addresses.iter().any(|address| address.is_ipv4() == range.addr().is_ipv4()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_is_looked_up_again_only_while_it_lacks_the_family_of_a_pod_range() {
        let pod_cidrs = ["10.244.0.0/24", "fd00:10::/64"].map(|range| range.parse().unwrap()).into();
        let node = Arc::new(NodeView { pod_cidrs, ..NodeView::default() });
        let addresses: [IpAddr; 2] = ["10.0.0.4", "fd00::4"].map(|address| address.parse().unwrap());
        let now = Instant::now();
        let later = now + Duration::from_mins(5);
        let mut next_hops = NextHops::default();

        next_hops.record(Arc::clone(&node), Ok(addresses[..1].into()), now);
        assert!(!next_hops.is_due(&node, now));
        assert!(next_hops.is_due(&node, later));

        next_hops.record(Arc::clone(&node), Ok(addresses.into()), now);
        assert!(!next_hops.is_due(&node, later));
    }
}
