//! Starts the changes of NIC-based pools, and follows what they do to the pools.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Call, Cause, Etag, GroupId, Kind, Priority, ResourceId, network::Pool};
use azure_ccm_vmset::{self as vmset, PoolChange, PoolTarget, Write};
use tokio::time::Instant;

use super::{
    Engine, Failures, FinishedWrite, NodeFailure,
    azure::short_name,
    guard::Proposal,
    member_sync::{MemberOutcome, pools_in},
};
use crate::{
    Failure, FailureKind, Node, Settings,
    actual::{Observation, Query},
    diff::backend_pool::PoolKey,
    model::PoolSpec,
    operation::{Operation, OperationKind, Request},
    planner::Plan,
    settings::LbId,
};

const ACTION: &str = "set the backend pools of NICs";
/// A pool that shows no member for this long after its members were found in it has them checked again.
const MAX_POOL_LAG: Duration = Duration::from_secs(10);
/// After this long the Services of such a pool are told. A NIC without an address of the pool's family needs no write, and so
/// counts as done.
const MAX_EMPTY_TIME: Duration = Duration::from_secs(30);

/// What the engine remembers about pools between reconciles.
#[derive(Debug, Default)]
pub(super) struct PoolTracker {
    /// Pools whose members have changed, and whose load balancer has yet to be marked for another read.
    changed: HashSet<ResourceId>,
    /// Pools that instances may name although neither the pool nor a model shows it.
    with_hidden_instances: HashSet<ResourceId>,
    /// The resource groups of the scale sets for whose sake Azure has refused a write. A set without instances has no Node.
    named_groups: BTreeSet<GroupId>,
    /// Pools whose addresses we removed to make room for NICs.
    cleared_for_nics: HashSet<ResourceId>,
    /// Since when each pool has been waiting for someone else to show a member.
    empty_since: HashMap<ResourceId, Instant>,
    /// Load balancers that are being read for drift.
    drift_reads: HashSet<LbId>,
    /// Each load balancer's ETag at its last read for drift. A NIC that leaves a pool changes it.
    drift_etags: HashMap<LbId, Option<Etag>>,
    /// Confirmations were forgotten, so there may be more to do.
    is_wanted_outdated: bool,
}

impl PoolTracker {
    pub(super) fn look_for_drift(&mut self, settings: &Settings) {
        self.drift_reads.extend(settings.load_balancer_refs().iter().map(|reference| reference.lb));
    }

    /// Takes in the resources that a refusal of Azure's names.
    pub(super) fn note_named(&mut self, named: &[ResourceId]) {
        let sets = named.iter().filter(|id| id.kind() == Some(Kind::VirtualMachineScaleSet));
        self.named_groups.extend(sets.filter_map(ResourceId::group));
    }

    pub(super) fn named_groups(&self) -> impl Iterator<Item = &GroupId> {
        self.named_groups.iter()
    }

    pub(super) fn may_have_hidden_instances(&self, pool: &ResourceId) -> bool {
        self.with_hidden_instances.contains(pool)
    }
}

fn no_nic_has_joined(pool: &PoolKey) -> Failure {
    let PoolSpec { name, family, .. } = &pool.spec;
    let message = format!("no NIC has joined backend pool {name}; check that the Nodes' NICs have an {family} address");
    Failure::new(FailureKind::NoMembers, message)
}

impl Engine {
    fn pool_id(&self, key: &PoolKey) -> ResourceId {
        self.planner.inputs().azure.load_balancer(key.lb).pool_id(&key.spec.name)
    }

    /// Works out what is left to do about members, and which Services that holds up.
    pub(super) fn watch_pools(&mut self, plan: &Plan, failures: &mut Failures) {
        if std::mem::take(&mut self.pools.is_wanted_outdated) || plan.have_pools_changed {
            self.member_sync.set_wanted(self.planner.pools());
        }
        for (target, failure) in self.member_sync.note_hanging(&mut self.timers) {
            self.warn_node(&target, failure);
        }
        if !self.member_sync.is_busy() {
            self.refresh_changed_pools();
        }
        let mut decided = self.planner.inputs().pools.unconfirmed.clone();
        decided.retain(|pool| self.member_sync.has_confirmed_machine(pool) || !self.member_sync.is_progressing(pool));
        if !decided.is_empty() {
            self.planner.edit_pool_memory(|memory| memory.unconfirmed.retain(|pool| !decided.contains(pool)));
        }
        let stuck = self.member_sync.stuck_leavers();
        if stuck != self.planner.inputs().pools.stuck_leavers {
            self.planner.edit_pool_memory(|memory| memory.stuck_leavers = stuck);
        }
        for (pool, lb) in &self.planner.pools().detaching {
            if let Some(failure) = self.member_sync.failure_in(pool) {
                failures.add(plan.detaching.get(lb).into_iter().flatten(), &failure);
            }
        }

        let empty: Vec<_> = self.planner.pools().empty.keys().map(|key| (key.clone(), self.pool_id(key))).collect();
        self.pools.empty_since.retain(|id, _| empty.iter().any(|(_, pool)| pool == id));
        for (key, id) in empty {
            if !self.member_sync.is_progressing(&id) {
                self.watch_empty_pool(&key, id.clone(), failures);
            }
            let is_preconfigured = self.azure.settings.options.preconfigured_pools.covers(key.lb.internal);
            if let Some(since) = self.pools.empty_since.get(&id)
                && !is_preconfigured
                && self.timers.is_due(*since + MAX_EMPTY_TIME)
            {
                let failure = self.member_sync.failure_in(&id).unwrap_or_else(|| no_nic_has_joined(&key));
                failures.add(self.planner.users_of(&key), &failure);
            }
        }
    }

    /// For a pool that has no member, and that no VM is joining.
    fn watch_empty_pool(&mut self, key: &PoolKey, id: ResourceId, failures: &mut Failures) {
        let is_confirmed = self.member_sync.has_confirmed_join(&id);
        if !is_confirmed && let Some(failure) = self.member_sync.failure_in(&id) {
            failures.add(self.planner.users_of(key), &failure);
            if self.pools.cleared_for_nics.remove(&id) {
                tracing::error!(pool = %id, %failure, "No NIC can join the pool, so it gets its addresses back until the next start");
                self.planner.edit_pool_memory(|memory| {
                    memory.refused_nics.insert(id);
                });
            }
            return;
        }
        if !is_confirmed && !self.azure.settings.options.preconfigured_pools.covers(key.lb.internal) {
            return;
        }
        let query = Query::LoadBalancer(key.lb);
        let since = *self.pools.empty_since.entry(id.clone()).or_insert_with(Instant::now);
        if self.timers.is_due(self.refresher.recheck_at(&query, since)) && !self.queue.is_busy(&query) {
            self.refresher.invalidate(query);
            if since.elapsed() > MAX_POOL_LAG {
                self.check_members_again(|pool| *pool == id);
            }
        }
    }

    fn check_members_again(&mut self, is_checked: impl Fn(&ResourceId) -> bool) {
        self.member_sync.forget_pools(is_checked);
        self.pools.is_wanted_outdated = true;
    }

    fn refresh_changed_pools(&mut self) {
        for pool in std::mem::take(&mut self.pools.changed) {
            let Some(lb) = self.azure.settings.load_balancer_of(&pool) else { continue };
            self.refresher.invalidate(Query::LoadBalancer(lb));
            if !self.planner.pools().detaching.contains_key(&pool) {
                self.forget_references(pool);
            } else if self.azure.client.is_dry_run() && self.member_sync.failure_in(&pool).is_none() {
                self.planner.edit_pool_memory(|memory| {
                    memory.would_have_nics.insert(pool, false);
                });
            } else {
                self.refresher.invalidate(Query::PoolReferences(pool));
            }
        }
    }

    fn forget_references(&mut self, pool: ResourceId) {
        if self.planner.inputs().azure.pool_references.contains_key(&pool) {
            self.planner.observe(Observation::PoolReferences(pool, None));
        }
    }

    pub(super) fn start_member_changes(&mut self) {
        let settings = &self.azure.settings;
        let inputs = self.planner.inputs();
        // A load balancer's pools keep their members only through an ordinary write of it.
        let unsettled = self.queue.writes().filter_map(|write| match write.operation.resource {
            Query::LoadBalancer(lb) if write.operation.kind != OperationKind::WriteLoadBalancer => Some(lb),
            _ => None,
        });
        let unsettled: Vec<_> = unsettled.map(|lb| settings.load_balancer_id(lb)).collect();
        let is_being_read = |(pool, lb): (&ResourceId, &LbId)| {
            let queries = [Query::LoadBalancer(*lb), Query::PoolReferences(pool.clone())];
            queries.iter().any(|query| self.queue.is_busy(query) || self.refresher.is_stale(query))
        };
        let awaits_refresh = self.member_sync.is_busy() || self.planner.pools().detaching.iter().any(is_being_read);
        let mut changes = self.member_sync.due(&mut self.timers, awaits_refresh);
        changes.retain(|change| !pools_in(change).any(|pool| unsettled.iter().any(|lb| pool.is_within(lb))));

        let (leaving, mut allowed): (Vec<_>, Vec<_>) = changes.into_iter().partition(|change| !change.leave.is_empty());
        let proposals: Vec<_> = leaving.iter().map(Proposal::Members).collect();
        let refusals = self.guard.check(&inputs, &proposals);
        let mut first_refusal = None;
        for (change, refusal) in leaving.into_iter().zip(refusals) {
            match refusal {
                Some(failure) => {
                    first_refusal.get_or_insert_with(|| failure.clone());
                    self.member_sync.refused(change, failure);
                }
                None => allowed.push(change),
            }
        }
        if let Some(failure) = first_refusal {
            self.reporter.guard_refused(OperationKind::WriteMembers, &ACTION.into(), &failure);
            self.debounce();
        }
        let detaching = &self.planner.pools().detaching;
        let must_leave = |change: &PoolChange| change.leave.iter().any(|pool| detaching.contains_key(pool));
        let (detachments, others): (Vec<_>, Vec<_>) = allowed.into_iter().partition(must_leave);
        for (changes, spares_stopped) in [(detachments, false), (others, true)] {
            if changes.is_empty() {
                continue;
            }
            let call = Call::new(Priority::Normal).because(Cause::new(ACTION, self.nodes_of(&changes)));
            let mut write = Write::new(call, self.azure.pace.clone());
            write.spares_stopped = spares_stopped;
            self.member_sync.start(&self.azure, changes, write);
        }
    }

    fn nodes_of(&self, changes: &[PoolChange]) -> Vec<Arc<str>> {
        let vms: HashSet<_> = changes.iter().map(|change| change.target.id()).collect();
        let nodes = self.planner.inputs().nodes.all();
        let changed = nodes.filter(|node| node.machine.found().is_some_and(|machine| vms.contains(machine.vm())));
        changed.map(|node| Arc::clone(&node.name)).collect()
    }

    pub(super) fn member_changed(&mut self, outcome: MemberOutcome) {
        let MemberOutcome { change, took, is_done, is_written, has_failed, warning } = outcome;
        if is_written || has_failed {
            let cause = Cause::new(ACTION, [short_name(change.target.id())]);
            let is_repair = self.reporter.is_settled();
            self.reporter.write_finished(FinishedWrite {
                kind: OperationKind::WriteMembers,
                cause,
                took,
                is_repair,
                has_failed,
            });
        }
        if let Some(warning) = warning {
            self.warn_node(&change.target, warning);
        }
        // The pool came to be needed again while this NIC was leaving, and its machine may have been found in it meanwhile.
        if matches!(change.target, PoolTarget::Interface(_)) && (is_written || has_failed) {
            let detaching = &self.planner.pools().detaching;
            let needed: Vec<_> = change.leave.iter().filter(|pool| !detaching.contains_key(pool)).collect();
            if !needed.is_empty() {
                self.check_members_again(|pool| needed.contains(&pool));
            }
        }
        if !is_done {
            return;
        }
        let detaching = &self.planner.pools().detaching;
        self.pools.changed.extend(pools_in(&change).filter(|pool| is_written || detaching.contains_key(pool)).cloned());
        if matches!(change.target, PoolTarget::Model(_)) {
            return;
        }
        // A Service that waits for a first member does not wait for the rest.
        for pool in change.join {
            self.pools.cleared_for_nics.remove(&pool.id);
            let Some(key) = self.planner.pools().empty.keys().find(|key| self.pool_id(key) == pool.id) else {
                continue;
            };
            if self.azure.client.is_dry_run() {
                self.planner.edit_pool_memory(|memory| {
                    memory.would_have_nics.insert(pool.id, true);
                });
            } else {
                self.refresher.invalidate(Query::LoadBalancer(key.lb));
            }
        }
    }

    /// Has a Node told that its VM or its set cannot be looked up, if that keeps the Node out of its pools.
    pub fn node_lookup_failed(&mut self, name: &str, error: &vmset::Error) {
        let inputs = self.planner.inputs();
        let is_kept_out =
            |node: &&Node| node.is_member() && (node.machine.found().is_none() || inputs.settings.is_multiple());
        let Some(node) = inputs.nodes.get(name).filter(is_kept_out) else { return };
        let failure = Failure::new(FailureKind::Azure, format!("cannot look up the Node's VM or its set: {error}"));
        self.reporter.node_failed(NodeFailure { node: Arc::clone(&node.name), failure });
        self.debounce();
    }

    fn warn_node(&mut self, target: &PoolTarget, failure: Failure) {
        let mut nodes = self.planner.inputs().nodes.all();
        match nodes.find(|node| node.machine.found().is_some_and(|machine| machine.vm() == target.id())) {
            Some(node) => self.reporter.node_failed(NodeFailure { node: Arc::clone(&node.name), failure }),
            None => tracing::warn!(%failure, "A scale set or a NIC cannot join or leave a pool"),
        }
    }

    /// Called just before a request is sent, since its answer may be lost.
    pub(super) fn note_pool_write(&mut self, request: &Request) {
        match request {
            Request::PutLoadBalancer { body, .. } => {
                let new = body.properties.pools.iter().filter(|pool| pool.id == ResourceId::default());
                let made: Vec<_> = new.map(|pool| body.id.child("backendAddressPools", &pool.name)).collect();
                if !made.is_empty() {
                    self.check_members_again(|pool| made.contains(pool));
                    self.planner.edit_pool_memory(|memory| memory.made.extend(made));
                }
            }
            Request::PutPool { id, body, .. }
                if self.azure.settings.has_nic_based_pools() && body.properties.addresses.is_empty() =>
            {
                self.check_members_again(|pool| pool == id);
                self.pools.cleared_for_nics.insert(id.clone());
            }
            _ => {}
        }
    }

    pub(super) fn pool_written(&mut self, operation: &Operation) {
        if let Query::LoadBalancer(lb) = operation.resource
            && operation.kind == OperationKind::MigratePool
        {
            self.look_for_hidden_members(lb);
        }
    }

    /// Schedules another read of the scale set models and instances that refer to a load balancer's pools.
    pub(super) fn look_for_hidden_members(&mut self, lb: LbId) {
        let inputs = self.planner.inputs();
        let index = inputs.azure.load_balancer(lb);
        let of_nodes = index.pools().iter().filter(|pool| inputs.settings.cluster_pool_family(&pool.name).is_some());
        for pool in of_nodes.map(|pool| index.pool_id(&pool.name)).collect::<Vec<_>>() {
            self.pools.with_hidden_instances.insert(pool.clone());
            self.refresher.invalidate(Query::PoolReferences(pool));
        }
    }

    /// The cluster's pools on the load balancer of `query` that have NICs and no rule.
    pub(super) fn unused_nic_pools(&self, query: &Query) -> Vec<ResourceId> {
        let Query::LoadBalancer(lb) = query else { return Vec::new() };
        let inputs = self.planner.inputs();
        let index = inputs.azure.load_balancer(*lb);
        let is_unused = |pool: &&Pool| {
            inputs.settings.cluster_pool_family(&pool.name).is_some()
                && !pool.properties.ip_configurations.is_empty()
                && index.rules_using_pool(&pool.name) == 0
        };
        index.pools().iter().filter(is_unused).map(|pool| index.pool_id(&pool.name)).collect()
    }

    pub(super) fn confirm_pools_that_came_into_use(&mut self, lb: LbId, mut unused_before: Vec<ResourceId>) {
        let index = self.planner.inputs().azure.load_balancer(lb);
        unused_before.retain(|pool| index.rules_using_pool(&pool.name()) > 0);
        if !unused_before.is_empty() {
            self.check_members_again(|pool| unused_before.contains(pool));
            self.planner.edit_pool_memory(|memory| memory.unconfirmed.extend(unused_before));
        }
    }

    pub(super) fn load_balancer_read(&mut self, lb: LbId) {
        let inputs = self.planner.inputs();
        let index = inputs.azure.load_balancer(lb);
        let id = index.id.clone();
        let etag = index.document().etag.clone();
        let is_gone =
            |pool: &&ResourceId| pool.is_within(&id) && index.is_certain() && index.pool(&pool.name()).is_none();
        let known = inputs.azure.pool_references.keys().chain(&inputs.pools.made);
        let gone: HashSet<_> = known.filter(is_gone).cloned().collect();

        if self.pools.drift_reads.remove(&lb) && self.pools.drift_etags.insert(lb, etag.clone()) != Some(etag) {
            self.check_members_again(|pool| pool.is_within(&id));
        }
        if gone.is_empty() {
            return;
        }
        self.check_members_again(|pool| gone.contains(pool));
        self.pools.with_hidden_instances.retain(|pool| !gone.contains(pool));
        self.planner.edit_pool_memory(|memory| {
            memory.made.retain(|pool| !gone.contains(pool));
            memory.refused_nics.retain(|pool| !gone.contains(pool));
        });
        gone.into_iter().for_each(|pool| self.forget_references(pool));
    }
}
