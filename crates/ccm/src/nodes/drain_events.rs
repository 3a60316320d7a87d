//! Reports which Nodes are draining and why, in events and a metric.
//!
//! The node manager does the draining by probe, but upstream's role for it allows no events.

use std::{collections::HashMap, sync::Arc};

use azure_ccm_component::{
    events::Recorder,
    node::{DrainReason, NodeView},
    watch::{Index, ObjectKey},
};

use crate::metrics;

struct Drain {
    uid: Arc<str>,
    reason: DrainReason,
}

/// Follows `index` for ever.
pub(crate) async fn report_draining(index: Index<NodeView>, events: Recorder) {
    let changes = index.subscribe().await;
    // A drain that began before this process started gets no second event.
    let mut drains: HashMap<ObjectKey, Drain> =
        index.all().iter().filter_map(|node| Some((Arc::clone(&node.name), drain_of(node)?))).collect();
    loop {
        for reason in DrainReason::ALL {
            let count = drains.values().filter(|drain| drain.reason == reason).count();
            metrics::NODES_DRAINING.with_label_values(&[reason.as_str()]).set(count as f64);
        }
        for name in changes.next().await {
            let previous = drains.remove(&name);
            let Some(node) = index.get(&name) else { continue };
            let previous_reason = previous.filter(|drain| drain.uid == node.uid).map(|drain| drain.reason);
            if node.draining() != previous_reason {
                record_change(&node, &events);
            }
            drains.extend(drain_of(&node).map(|drain| (name, drain)));
        }
    }
}

fn drain_of(node: &NodeView) -> Option<Drain> {
    Some(Drain { uid: Arc::clone(&node.uid), reason: node.draining()? })
}

fn record_change(node: &NodeView, events: &Recorder) {
    let Some(reason) = node.draining() else {
        events.normal(node.object_ref(), "NodeDrainEnded", "The Node is no longer draining");
        return;
    };
    let message = match &node.scheduled_event {
        Some(event) => format!("The Node is draining, because {reason}: {event}"),
        None => format!("The Node is draining, because {reason}"),
    };
    events.normal(node.object_ref(), "NodeDraining", message);
}
