//! The results of planning, kept until something that they depend on changes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::group::{GroupWork, ServicePlan};
use crate::{
    Pending, Uid,
    actual::Query,
    diff::{self, backend_pool::PoolUsers, load_balancer::LoadBalancerChange},
    inputs::Inputs,
    model::ServiceModel,
    multimap::MultiMap,
    operation::Operation,
    problem::Problem,
    settings::LbId,
};

/// Oldest first. Of Services that are created in the same second, the first by name comes first.
pub(super) type Age = (i64, azure_ccm_arm::Name, Uid);

#[derive(Debug, Default)]
pub(super) struct Plans {
    by_service: HashMap<Uid, ServicePlan>,
    /// Under each group's oldest Service. A group with nothing to write has no entry.
    work: BTreeMap<Age, GroupWork>,
    readers: MultiMap<Query, Uid>,
    rechecks: BTreeMap<Uid, Query>,
    /// The Services whose model has each load balancer.
    placed: MultiMap<LbId, Uid>,
    pool_users: PoolUsers,
    /// Services that are frozen by a limit, which any other Service's change may make room under.
    over_limit: BTreeSet<Uid>,
    /// Services that have no model, or wait for more than their public IPs.
    unfinished: BTreeSet<Uid>,
}

/// The writes of resources that many groups share.
#[derive(Debug, Default)]
pub(super) struct SharedOperations {
    pub(super) writes: Vec<Operation>,
    /// Each may start once the load balancer's pools are detached.
    pub(super) deletions: BTreeMap<LbId, Operation>,
}

impl Plans {
    pub(super) fn get(&self, uid: &Uid) -> Option<&ServicePlan> {
        self.by_service.get(uid)
    }

    pub(super) fn pool_users(&self) -> &PoolUsers {
        &self.pool_users
    }

    pub(super) fn over_limit(&self) -> &BTreeSet<Uid> {
        &self.over_limit
    }

    pub(super) fn unfinished(&self) -> &BTreeSet<Uid> {
        &self.unfinished
    }

    pub(super) fn rechecks(&self) -> &BTreeMap<Uid, Query> {
        &self.rechecks
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = (&Query, Vec<Uid>)> {
        self.readers.keys().map(|query| (query, self.readers.get(query).cloned().collect()))
    }

    pub(super) fn own_operations(&self) -> impl Iterator<Item = &Arc<Operation>> {
        self.work.values().flat_map(|work| &work.operations)
    }

    pub(super) fn set_work(&mut self, oldest: Age, work: GroupWork) {
        if !work.is_empty() {
            self.work.insert(oldest, work);
        }
    }

    pub(super) fn remove_work(&mut self, oldest: &Age) {
        self.work.remove(oldest);
    }

    /// Replaces or removes a Service's plan. Gives whether that changes which pools are needed.
    pub(super) fn set(&mut self, uid: &Uid, plan: Option<ServicePlan>) -> bool {
        let before = self.by_service.remove(uid).unwrap_or_default();
        for query in &before.reads {
            self.readers.remove(query, uid);
        }
        if let Some(model) = &before.model {
            self.placed.remove(&model.lb, uid);
        }
        self.rechecks.remove(uid);
        self.over_limit.remove(uid);
        self.unfinished.remove(uid);
        let pools = plan.as_ref().map_or(&[][..], |plan| &plan.pools);
        let mut changes_pools = false;
        for key in before.pools.iter().filter(|key| !pools.contains(key)) {
            let Some(users) = self.pool_users.get_mut(key) else { continue };
            users.remove(uid);
            if users.is_empty() {
                self.pool_users.remove(key);
                changes_pools = true;
            }
        }
        for key in pools.iter().filter(|key| !before.pools.contains(key)) {
            let users = self.pool_users.entry(key.clone()).or_default();
            changes_pools |= users.is_empty();
            users.insert(uid.clone());
        }

        let Some(plan) = plan else { return changes_pools };
        for query in &plan.reads {
            self.readers.insert(query.clone(), uid.clone());
        }
        if let Some(model) = &plan.model {
            self.placed.insert(model.lb, uid.clone());
        }
        self.rechecks.extend(plan.recheck.clone().map(|query| (uid.clone(), query)));
        if matches!(plan.problem, Some(Problem::Limit { .. })) {
            self.over_limit.insert(uid.clone());
        }
        if plan.model.is_none()
            || plan.problem.is_some()
            || plan.pending.iter().any(|pending| *pending != Pending::PublicIp)
        {
            self.unfinished.insert(uid.clone());
        }
        self.by_service.insert(uid.clone(), plan);
        changes_pools
    }

    /// Puts the groups' changes of each load balancer, and of the NSG, into one write.
    pub(super) fn shared_operations(&self, inputs: &Inputs<'_>) -> SharedOperations {
        let mut shared = SharedOperations::default();
        for index in inputs.azure.load_balancers() {
            let operations = diff::load_balancer::operations(
                inputs,
                index,
                self.changes_of(index.lb),
                self.placed.get(&index.lb),
                |uid| self.is_held_up(inputs, uid),
            );
            shared.writes.extend(operations.write);
            shared.deletions.extend(operations.deletion.map(|deletion| (index.lb, deletion)));
        }
        let nsg_changes = self.work.values().filter_map(|work| work.nsg_changes.clone()).collect();
        let mut with_model = inputs.azure.load_balancers().iter().flat_map(|index| self.placed.get(&index.lb));
        shared.writes.extend(diff::nsg::operation(inputs, nsg_changes, with_model.next()));
        shared.writes.extend(diff::public_ip::repairs_of_orphans(inputs));
        shared.writes.extend(diff::subnet::repairs(inputs.azure));
        shared
    }

    fn changes_of(&self, lb: LbId) -> Vec<Arc<LoadBalancerChange>> {
        let changes = self.work.values().flat_map(|work| &work.load_balancer_changes);
        changes.filter(|change| change.lb == lb).cloned().collect()
    }

    /// Whether a Service may never get to the load balancer that it is placed on, if that one waits for it.
    fn is_held_up(&self, inputs: &Inputs<'_>, uid: &Uid) -> bool {
        let Some(plan) = self.get(uid) else { return false };
        inputs.stalled.contains(uid)
            || plan.problem.is_some()
            || plan.model.as_ref().is_some_and(|model| self.has_awaited_last_frontend(inputs, model))
    }

    /// Whether an address is still the last frontend of another load balancer, which waits for a Service to take its place. Two
    /// Services that swap load balancers would wait for each other.
    fn has_awaited_last_frontend(&self, inputs: &Inputs<'_>, model: &ServiceModel) -> bool {
        inputs.azure.load_balancers().iter().any(|index| {
            index.lb != model.lb
                && self.placed.get(&index.lb).next().is_some()
                && diff::load_balancer::holds_address_of(index, model)
                && diff::load_balancer::would_be_deleted(inputs, index, &self.changes_of(index.lb))
        })
    }
}
