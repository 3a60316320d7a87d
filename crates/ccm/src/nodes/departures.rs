//! Nodes whose VMs this process has asked Azure to delete.
//!
//! Such a Node would stay Ready for most of a minute. Knowing of it is a reason to ask Azure at once, and no more than that:
//! its deletion takes the same proof as any other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_component::{node::NodeView, watch::Index};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

const MEMORY: Duration = Duration::from_mins(10);

#[derive(Clone)]
pub(crate) struct Departures {
    index: Index<NodeView>,
    /// By UID.
    since: Arc<Mutex<HashMap<Arc<str>, Instant>>>,
}

impl Departures {
    /// `index` is the one that the lifecycle controller follows.
    pub(crate) fn new(index: Index<NodeView>) -> Self {
        Self { index, since: Arc::default() }
    }

    pub(crate) fn expect(&self, node: &NodeView) {
        let (departures, name, uid, now) =
            (self.clone(), Arc::clone(&node.name), Arc::clone(&node.uid), Instant::now());
        self.since.lock().insert(Arc::clone(&uid), now);
        self.index.announce(&name);
        tokio::spawn(async move {
            sleep(MEMORY).await;
            departures.since.lock().retain(|other, since| *other != uid || *since > now);
            departures.index.announce(&name);
        });
    }

    pub(crate) fn since(&self, node: &NodeView) -> Option<Instant> {
        self.since.lock().get(&node.uid).copied()
    }
}
