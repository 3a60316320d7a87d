//! Draining by `adminState`, as Nodes show it: the annotation that records which members are ours to bring back, and events.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    future::pending,
    sync::Arc,
    time::Duration,
};

use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    events::Recorder,
    node::{ADMIN_STATE_ANNOTATION, NodeError, NodeView, Nodes},
    watch::Index,
};
use azure_ccm_lb::{DrainedPool, FinishedWrite, NodeDrain, OperationKind};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::context::Context;

const MAX_IN_FLIGHT: usize = 8;
/// The watch shows a patch long before this. If it does not, the patch was undone.
const WATCH_LAG: Duration = Duration::from_secs(10);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_mins(1));
const FAILED: &str = "LoadBalancerAdminStateUpdateFailed";

pub(super) struct Drains {
    client: Nodes,
    index: Index<NodeView>,
    events: Recorder,
    drains: BTreeMap<Arc<str>, NodeDrain>,
    /// The Nodes whose annotation is not as the engine wants it.
    wanted: HashMap<Arc<str>, Wanted>,
    in_flight: HashSet<Arc<str>>,
    sending: JoinSet<Sent>,
}

struct Sent {
    node: Arc<NodeView>,
    record: Option<String>,
    outcome: Result<(), NodeError>,
}

struct Wanted {
    node: Arc<NodeView>,
    record: Option<String>,
    due: Instant,
    failures: u32,
}

impl Drains {
    pub(super) fn new(context: &Context, index: Index<NodeView>) -> Self {
        Self {
            // Kubernetes' role for the Service controller may not patch Nodes.
            client: Nodes::new(context.clients.controller("node-controller")),
            index,
            events: context.recorder("service-controller", "service-controller"),
            drains: BTreeMap::new(),
            wanted: HashMap::new(),
            in_flight: HashSet::new(),
            sending: JoinSet::new(),
        }
    }

    pub(super) fn update(&mut self, drains: &BTreeMap<Arc<str>, NodeDrain>, writes: &[FinishedWrite]) {
        let mut earlier = std::mem::take(&mut self.wanted);
        for (name, drain) in drains {
            let Some(node) = self.index.get(name).filter(|node| node.uid == drain.uid) else { continue };
            self.announce(&node, drain);
            if writes.iter().any(|write| is_failed_pool_write(write) && write.cause.objects.contains(name)) {
                let message =
                    "A write of a backend pool has failed and will be tried again; the log has Azure's answer";
                self.events.warning(node.object_ref(), FAILED, message);
            }
            let record = drain.record();
            if node.admin_state_down.as_deref() != record.as_deref() {
                let same = earlier.remove(name).filter(|same| same.record == record && same.node.uid == node.uid);
                let wanted = same.unwrap_or(Wanted { node, record, due: Instant::now(), failures: 0 });
                self.wanted.insert(Arc::clone(name), wanted);
            }
        }
        self.drains.clone_from(drains);
    }

    fn announce(&self, node: &NodeView, now: &NodeDrain) {
        let before = self.drains.get(&node.name).filter(|before| before.uid == now.uid);
        let was_down = |pool: &&DrainedPool| before.is_some_and(|before| before.down.contains(*pool));
        for pool in now.down.iter().filter(|pool| !was_down(pool)) {
            let message = format!("The Node gets no new connections through backend pool {pool}");
            self.events.normal(node.object_ref(), "LoadBalancerAdminStateDown", message);
        }
        for pool in before.iter().flat_map(|before| before.down.difference(&now.down)) {
            let message = format!("The Node is no longer held down in backend pool {pool}");
            self.events.normal(node.object_ref(), "LoadBalancerAdminStateNone", message);
        }
        for (pool, why) in &now.stays_up {
            if before.and_then(|before| before.stays_up.get(pool)) != Some(why) {
                let message =
                    format!("The Node is draining, and stays in rotation in backend pool {pool}, since {why}");
                self.events.warning(node.object_ref(), "LoadBalancerAdminStateWithheld", message);
            }
        }
    }

    /// Writes the annotations as they fall due. It loses nothing if it is cancelled.
    pub(super) async fn write_records(&mut self) -> Infallible {
        loop {
            let next = self.next_due();
            tokio::select! {
                Some(Ok(sent)) = self.sending.join_next() => self.sent(sent),
                name = when_due(next) => self.send(name),
            }
        }
    }

    fn next_due(&self) -> Option<(Instant, Arc<str>)> {
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            return None;
        }
        let waiting = self.wanted.iter().filter(|(name, _)| !self.in_flight.contains(*name));
        waiting.map(|(name, wanted)| (wanted.due, Arc::clone(name))).min()
    }

    fn send(&mut self, name: Arc<str>) {
        let Some(wanted) = self.wanted.get(&name) else { return };
        let client = self.client.clone();
        let node = Arc::clone(&wanted.node);
        let record = wanted.record.clone();
        self.in_flight.insert(name);
        self.sending.spawn(async move {
            let outcome = client.annotate(&node, ADMIN_STATE_ANNOTATION, record.as_deref()).await;
            Sent { node, record, outcome }
        });
    }

    fn sent(&mut self, Sent { node, record, outcome }: Sent) {
        self.in_flight.remove(&node.name);
        let Some(wanted) = self.wanted.get_mut(&node.name).filter(|wanted| wanted.record == record) else { return };
        match outcome {
            Ok(()) | Err(NodeError::Outdated) => wanted.due = Instant::now() + WATCH_LAG,
            Err(error) => {
                wanted.failures += 1;
                wanted.due = Instant::now() + RETRIES.delay(wanted.failures);
                let message = format!("Cannot write the annotation {ADMIN_STATE_ANNOTATION}: {error}");
                self.events.warning(node.object_ref(), FAILED, message);
            }
        }
    }
}

fn is_failed_pool_write(write: &FinishedWrite) -> bool {
    write.has_failed && matches!(write.kind, OperationKind::WriteClusterPool | OperationKind::WriteLocalPool)
}

async fn when_due(next: Option<(Instant, Arc<str>)>) -> Arc<str> {
    let Some((due, name)) = next else { return pending().await };
    sleep_until(due).await;
    name
}
