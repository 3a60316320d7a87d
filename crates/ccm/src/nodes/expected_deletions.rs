//! Nodes whose VMs this process has asked Azure to delete.
//!
//! Such a Node would stay Ready for most of a minute. Expecting its deletion only makes the lifecycle controller ask Azure
//! at once: deleting the Node takes the same proof as for any other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_component::{node::NodeView, watch::Index};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// After this long, the deletion of the VM is taken to have failed.
const LIFETIME: Duration = Duration::from_mins(10);

/// Clones share what is expected.
#[derive(Clone)]
pub(crate) struct ExpectedDeletions {
    index: Index<NodeView>,
    since_by_uid: Arc<Mutex<HashMap<Arc<str>, Instant>>>,
}

impl ExpectedDeletions {
    /// `index` is the one that the lifecycle controller follows.
    pub(crate) fn new(index: Index<NodeView>) -> Self {
        Self { index, since_by_uid: Arc::default() }
    }

    /// Has the lifecycle controller check this Node's VM, even while the Node is Ready.
    pub(crate) fn expect(&self, node: &NodeView) {
        let now = Instant::now();
        self.since_by_uid.lock().insert(Arc::clone(&node.uid), now);
        self.index.announce(&node.name);
        tokio::spawn(self.clone().expire(Arc::clone(&node.name), Arc::clone(&node.uid), now));
    }

    /// Since when the deletion of this Node's VM has been expected.
    pub(crate) fn since(&self, node: &NodeView) -> Option<Instant> {
        self.since_by_uid.lock().get(&node.uid).copied()
    }

    async fn expire(self, name: Arc<str>, uid: Arc<str>, since: Instant) {
        sleep(LIFETIME).await;
        let mut expected = self.since_by_uid.lock();
        // A later request to delete the same VM has a timer of its own.
        if expected.get(&uid) == Some(&since) {
            expected.remove(&uid);
        }
        drop(expected);
        self.index.announce(&name);
    }
}
