//! Reads this VM's events once a second, and acknowledges them if the user has opted in.

use std::{collections::HashSet, time::Duration};

use azure_ccm_component::{
    clock,
    health::Health,
    node::{DRAINING_TAINT, NodeView},
};
use azure_ccm_imds::{Client, Error, EventKind, ScheduledEvent};
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{Notice, notice::Policy};
use crate::{flags::Flags, own_node::OwnNode};

/// Azure's recommendation, since an eviction has only 30 seconds of notice.
const POLL_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Poller {
    metadata: Client,
    policy: Policy,
    own_node: OwnNode,
    vm_name: Option<String>,
    /// This VM's events in the last answer that could be read.
    events: Option<Vec<ScheduledEvent>>,
    is_failing: bool,
    /// Since when the API server has shown the Node with the draining taint.
    tainted_since: Option<Instant>,
    has_seen_node: bool,
    acknowledged_ids: HashSet<String>,
}

impl Poller {
    pub(crate) fn new(flags: &Flags, metadata: Client, own_node: OwnNode) -> Self {
        Self {
            metadata,
            policy: Policy {
                drain_time: flags.scheduled_events_drain_time,
                acknowledges: flags.acknowledge_scheduled_events,
            },
            own_node,
            vm_name: None,
            events: None,
            is_failing: false,
            tainted_since: None,
            has_seen_node: false,
            acknowledged_ids: HashSet::new(),
        }
    }

    /// Polls for ever.
    pub(crate) async fn run(mut self, notices: watch::Sender<Option<Notice>>, health: &Health) {
        let heartbeat = health.watch("scheduled-events");
        let mut ticks = interval(POLL_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            heartbeat.during(self.poll()).await;
            // After a failed poll the earlier events stand, and one of them may have come near enough to drain for.
            let Some(events) = &self.events else { continue };
            let notice = Notice::new(events, self.policy, clock::now().into());
            if notices.borrow().as_ref() != Some(&notice) {
                let events = notice.description.as_deref().unwrap_or("none");
                tracing::info!(events, draining = notice.drains_for.is_some(), "The VM's scheduled events");
                notices.send_replace(Some(notice));
            }
            self.acknowledge().await;
        }
    }

    async fn poll(&mut self) {
        match self.read_own_events().await {
            Ok(events) => {
                self.acknowledged_ids.retain(|id| events.iter().any(|event| event.id == *id));
                self.events = Some(events);
                if self.is_failing {
                    tracing::info!("Scheduled Events can be read again");
                }
                self.is_failing = false;
            }
            Err(error) => {
                if !self.is_failing {
                    tracing::warn!(%error, "Cannot read Scheduled Events, so what was last read stands");
                }
                self.is_failing = true;
            }
        }
    }

    async fn read_own_events(&mut self) -> Result<Vec<ScheduledEvent>, Error> {
        let vm_name = match &self.vm_name {
            Some(name) => name,
            None => self.vm_name.insert(self.metadata.vm_name().await?),
        };
        let mut events = self.metadata.scheduled_events().await?;
        events.retain(|event| event.affects(vm_name));
        Ok(events)
    }

    /// The drain time counts from when the taint shows in the API server, because draining by `adminState` starts only then.
    fn is_drained(&mut self, node: Option<&NodeView>) -> bool {
        if !node.is_some_and(|node| node.has_taint(DRAINING_TAINT)) {
            self.tainted_since = None;
            return false;
        }
        self.tainted_since.get_or_insert_with(Instant::now).elapsed() >= self.policy.drain_time
    }

    async fn acknowledge(&mut self) {
        let node = self.own_node.get();
        let is_drained = self.is_drained(node.as_deref());
        // The Node of a VM that is being deleted can go during the notice, and this process is then stopped with its pod.
        let is_node_deleted = self.has_seen_node && node.is_none();
        self.has_seen_node |= node.is_some();
        if self.is_failing {
            return;
        }
        for event in self.events.iter().flatten() {
            let is_due = is_drained || (is_node_deleted && event.kind == EventKind::Terminate);
            if !is_due || !self.policy.will_acknowledge(event) || self.acknowledged_ids.contains(&event.id) {
                continue;
            }
            match self.metadata.acknowledge(event).await {
                Ok(()) => {
                    tracing::info!(target: "audit", event = event.id, kind = %event.kind, "Acknowledged a scheduled event");
                    self.acknowledged_ids.insert(event.id.clone());
                }
                Err(error) => tracing::warn!(event = event.id, %error, "Cannot acknowledge a scheduled event"),
            }
        }
    }
}
