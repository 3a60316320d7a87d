//! Takes in changes of Services, Nodes and endpoints.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use azure_ccm_arm::Name;
use azure_ccm_vmset::PoolTarget;
use tokio::time::Instant;

use super::Engine;
use crate::{Node, Service, Stage, Uid, inputs::Endpoints};

/// A change of a Node has every pool compared anew, so this many Nodes weigh as much as one Service's change.
const NODES_PER_CHANGE: usize = 10;

#[derive(Debug, Default)]
pub(super) struct Changes {
    /// When each Service last asked for something else.
    requested_at: HashMap<Uid, Instant>,
    /// The Services that Kubernetes no longer has, or that are no longer ours.
    gone: HashMap<Uid, Existence>,
    /// A Service has asked for something else since the last reconcile.
    has_new_requests: bool,
    /// Endpoints that count from the time given.
    next_endpoints: Option<(Instant, Endpoints)>,
}

/// How far a Service that is gone has been cleaned up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Existence {
    /// The Service was deleted without waiting for its finalizer, and may still have resources in Azure.
    Deleted,
    /// The Service is reported as removed. Its record is kept as the evidence for a removal that may yet be needed.
    Released,
}

impl Changes {
    pub(super) fn requested_at(&self, uid: &Uid) -> Option<Instant> {
        self.requested_at.get(uid).copied()
    }

    pub(super) fn existence(&self, uid: &Uid) -> Option<Existence> {
        self.gone.get(uid).copied()
    }

    pub(super) fn gone(&self) -> Vec<Uid> {
        self.gone.keys().cloned().collect()
    }

    pub(super) fn release(&mut self, uid: &Uid) {
        self.gone.insert(uid.clone(), Existence::Released);
    }
}

impl Engine {
    /// Gives a Service that wants a load balancer, or still has our finalizer.
    pub fn apply_service(&mut self, service: Arc<Service>) {
        let uid = service.uid.clone();
        let inputs = self.planner.inputs();
        let record = inputs.services.get(&uid);
        let before = record.map(|record| &record.parsed.service);
        let was_gone = self.changes.gone.remove(&uid).is_some();
        if before == Some(&service) && !was_gone {
            return;
        }
        if before.is_none_or(|before| !before.is_same_request(&service)) {
            self.changes.requested_at.insert(uid.clone(), Instant::now());
            self.changes.has_new_requests = true;
            self.backoff.service_changed(&uid);
            self.reporter.unsettle();
        }
        if let Some(record) = record.filter(|record| record.parsed.service.annotations_hash != service.annotations_hash)
        {
            self.refresher.force(&inputs, record);
        }
        let turns_local = service.is_local() && before.is_some_and(|before| !before.is_local());
        // What a released Service could not remove is for its successor to take over.
        let namesakes = inputs.services.with_key(&service.key().into()).map(|other| other.parsed.uid());
        let released: Vec<_> = namesakes.filter(|other| self.is_released(other)).cloned().collect();
        // The endpoints of a Service are not followed while it is not Local, so its next ones have to count at once.
        if turns_local {
            self.planner.set_endpoints(service.key().into(), BTreeSet::new());
        }
        self.planner.apply_service(service);
        for other in &released {
            self.planner.hand_over(other, &uid);
            self.drop_service(other);
        }
        self.debounce();
    }

    /// A Service was seen to be deleted, or to stop being ours. Whatever it still has in Azure is removed.
    pub fn delete_service(&mut self, uid: &Uid) {
        let Some(record) = self.planner.inputs().services.get(uid) else { return };
        let service = &record.parsed.service;
        // The evidence that a namesake has handed over must outlast the Service.
        if record.has_made_nothing() && record.history.predecessors_public_ips.is_empty() {
            self.drop_service(uid);
            return;
        }
        self.apply_service(Arc::new(Service { stage: Stage::Deleting, ..Service::clone(service) }));
        self.changes.gone.insert(uid.clone(), Existence::Deleted);
        self.debounce();
    }

    /// A Service is missing from a list, and its deletion was not seen. The cluster may have been restored from a backup, so
    /// what the Service has in Azure stays, as an orphan or for a successor.
    pub fn forget_service(&mut self, uid: &Uid) {
        match self.planner.inputs().services.get(uid) {
            Some(record) if record.parsed.is_deleting() || record.has_made_nothing() => self.delete_service(uid),
            Some(_) => self.drop_service(uid),
            None => {}
        }
    }

    pub(super) fn drop_service(&mut self, uid: &Uid) {
        self.planner.forget_service(uid);
        self.guard.service_changed(uid);
        self.changes.requested_at.remove(uid);
        self.changes.gone.remove(uid);
        self.reporter.remove(uid);
        self.debounce();
    }

    /// Gives a Node that is new or has changed.
    pub fn apply_node(&mut self, node: impl Into<Arc<Node>>) {
        let node = node.into();
        let before = self.planner.inputs().nodes.get(&node.name).cloned();
        if before.as_ref() == Some(&*node) {
            return;
        }
        // A VM that is made anew under its old name has a new NIC.
        let is_same_vm = |before: &Node| {
            let has_same_addresses =
                before.addresses.is_empty() || node.addresses.is_empty() || before.addresses == node.addresses;
            before.uid == node.uid
                && before.machine == node.machine
                && before.membership == node.membership
                && has_same_addresses
        };
        if let Some(before) = before.filter(|before| !is_same_vm(before)) {
            self.forget_memberships(&before);
        }
        self.planner.apply_node(node);
        self.nodes_changed();
    }

    /// A Node was seen to be deleted, which is the evidence that takes its addresses out of pools.
    pub fn delete_node(&mut self, name: &str) {
        self.remove_node(name, true);
    }

    /// A Node is missing from a list, and its deletion was not seen. Its addresses leave the pools once no VM has them.
    pub fn forget_node(&mut self, name: &str) {
        self.remove_node(name, false);
    }

    fn remove_node(&mut self, name: &str, was_deleted: bool) {
        if let Some(node) = self.planner.remove_node(name, was_deleted) {
            self.forget_memberships(&node);
        }
        self.nodes_changed();
    }

    fn forget_memberships(&mut self, node: &Node) {
        if let Some(machine) = node.machine.found() {
            self.member_sync.forget_target(&PoolTarget::Machine(machine.clone()));
        }
    }

    fn nodes_changed(&mut self) {
        self.backoff.nodes_changed();
        self.guard.nodes_changed();
        self.reporter.unsettle();
        self.timers.debounce(self.backlog, self.planner.inputs().nodes.member_count() / NODES_PER_CHANGE);
    }

    /// A Node has become Ready. If its VM could not join a pool while it was stopped, it is tried again at once.
    pub fn node_recovered(&mut self, name: &str) {
        let machine = self.planner.inputs().nodes.get(name).and_then(|node| node.machine.found());
        if machine.is_some_and(|machine| self.member_sync.retry_now(&PoolTarget::Machine(machine.clone()))) {
            self.debounce();
        }
    }

    /// Gives the Nodes that have endpoints of the Local Service with this `namespace/name`. A Service's first Nodes count at
    /// once. Other changes are gathered for `loadBalancerBackendPoolUpdateIntervalInSeconds`.
    pub fn set_endpoints(&mut self, service: &str, nodes: BTreeSet<Arc<str>>) {
        let service = Name::from(service);
        if let Some((_, next)) = &mut self.changes.next_endpoints {
            next.remove(&service);
        }
        match self.planner.inputs().endpoints.get(&service) {
            None if nodes.is_empty() => {}
            None => self.apply_endpoints(service, nodes),
            Some(current) if *current == nodes => {}
            Some(_) => {
                let due = Instant::now() + self.azure.settings.options.pool_update_interval;
                let (due, next) = self.changes.next_endpoints.get_or_insert_with(|| (due, HashMap::new()));
                next.insert(service, nodes);
                self.timers.wake_at(*due);
            }
        }
    }

    /// Gives the Nodes that have ready endpoints of the Local Service with this `namespace/name`. The last Node with a
    /// ready endpoint is never drained.
    pub fn set_ready_endpoints(&mut self, service: &str, nodes: BTreeSet<Arc<str>>) {
        if self.planner.set_ready_endpoints(service.into(), nodes) {
            self.backoff.nodes_changed();
            self.reporter.unsettle();
            self.debounce();
        }
    }

    fn apply_endpoints(&mut self, service: Name, nodes: BTreeSet<Arc<str>>) {
        self.planner.set_endpoints(service, nodes);
        self.backoff.nodes_changed();
        self.reporter.unsettle();
        self.debounce();
    }

    pub(super) fn apply_delayed_changes(&mut self) {
        let due = self.changes.next_endpoints.take_if(|(due, _)| self.timers.is_due(*due));
        for (service, nodes) in due.into_iter().flat_map(|(_, next)| next) {
            self.apply_endpoints(service, nodes);
        }
        if std::mem::take(&mut self.changes.has_new_requests) {
            self.refresher.expire(&self.planner.inputs());
        }
    }
}
