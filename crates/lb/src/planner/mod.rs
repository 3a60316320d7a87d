//! Keeps a plan for all Services current. It does no I/O and reads no clock.
//!
//! The planner is told of each change, notes which Services that outdates (`state`, `affected`), finds the groups that those are in
//! (`groups`), plans each such group anew (`group`), and keeps every other result (`plans`).

mod affected;
mod foreign_rules;
mod group;
mod groups;
mod identity;
mod orphans;
mod plans;
mod prerequisites;
mod prunable;
mod state;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

pub(crate) use self::{group::ServicePlan, identity::Identity};
use self::{
    groups::{Groups, Shared},
    plans::{Age, Plans},
    state::{Outdated, State},
};
pub use self::{
    identity::IdentityMismatch,
    orphans::{Orphan, OrphanKind},
    prunable::OrphanGroup,
};
use crate::{
    Pending, Settings, Uid, Warning,
    actual::{Presence, Query},
    diff::backend_pool::{self, EmptyPool, PoolKey, PoolsDiff},
    history::ServiceRecord,
    inputs::Inputs,
    model::Capacity,
    operation::{Operation, Urgency},
    settings::LbId,
};

#[derive(Debug)]
pub(crate) struct Planner {
    state: State,
    outdated: Outdated,
    groups: Groups,
    capacity: Capacity,
    plans: Plans,
    pools: PoolsDiff,
    /// The load balancers for whose deletion `pools` was worked out.
    to_delete: BTreeSet<LbId>,
    /// Services that have yet to be checked against the cluster's name.
    unverified: BTreeSet<Uid>,
    /// What other people's NSG rules did to each Service when its own were last in place.
    foreign_rule_warnings: HashMap<Uid, Vec<Warning>>,
}

/// What can be done now.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) identity: Identity,
    /// The reads that are needed, each with the Services that wait for it.
    pub(crate) reads: BTreeMap<Query, Vec<Uid>>,
    /// Several may concern one resource, or one that is being written. The executor picks among them.
    pub(crate) operations: Vec<Arc<Operation>>,
    /// The Services that wait for machines to leave the pools of each load balancer.
    pub(crate) detaching: BTreeMap<LbId, Vec<Uid>>,
    /// The Services whose status may have changed since the last plan.
    pub(crate) changed: HashSet<Uid>,
    pub(crate) have_pools_changed: bool,
}

fn age(record: &ServiceRecord) -> Age {
    (record.parsed.service.created, record.parsed.key.clone(), record.parsed.uid().clone())
}

impl Planner {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self {
            state: State::new(settings),
            outdated: Outdated::default(),
            groups: Groups::default(),
            capacity: Capacity::default(),
            plans: Plans::default(),
            pools: PoolsDiff::default(),
            to_delete: BTreeSet::new(),
            unverified: BTreeSet::new(),
            foreign_rule_warnings: HashMap::new(),
        }
    }

    pub(crate) fn inputs(&self) -> Inputs<'_> {
        self.state.inputs()
    }

    pub(crate) fn is_outdated(&self) -> bool {
        !self.outdated.is_empty()
    }

    pub(crate) fn has_read_basics(&self) -> bool {
        prerequisites::unread_basics(&self.state.settings, &self.state.azure).is_empty()
    }

    pub(crate) fn service_plan(&self, uid: &Uid) -> Option<&ServicePlan> {
        self.plans.get(uid)
    }

    pub(crate) fn warnings_of(&self, uid: &Uid) -> Vec<Warning> {
        let own = self.plans.get(uid).into_iter().flat_map(|plan| &plan.warnings);
        own.chain(self.foreign_rule_warnings.get(uid).into_iter().flatten()).cloned().collect()
    }

    pub(crate) fn rechecks(&self) -> &BTreeMap<Uid, Query> {
        self.plans.rechecks()
    }

    pub(crate) fn pools(&self) -> &PoolsDiff {
        &self.pools
    }

    pub(crate) fn users_of(&self, pool: &PoolKey) -> impl Iterator<Item = &Uid> + use<'_> {
        self.plans.pool_users().get(pool).into_iter().flatten()
    }

    /// A pool that a Service's rules are to use, and that has no member.
    pub(crate) fn empty_pool_of(&self, uid: &Uid) -> Option<(&PoolKey, &EmptyPool)> {
        if self.pools.empty.is_empty() {
            return None;
        }
        let model = self.plans.get(uid)?.model.as_ref()?;
        let mut keys = model.frontends.iter().map(|frontend| PoolKey { lb: model.lb, spec: frontend.pool.clone() });
        keys.find_map(|key| self.pools.empty.get_key_value(&key))
    }

    pub(crate) fn orphans(&self, is_cleared: impl Fn(&ServiceRecord) -> bool) -> BTreeSet<Orphan> {
        orphans::find(&self.inputs(), is_cleared)
    }

    pub(crate) fn plan(&mut self) -> Plan {
        let mut plan = Plan {
            identity: Identity::Matches,
            reads: BTreeMap::new(),
            operations: Vec::new(),
            detaching: BTreeMap::new(),
            changed: HashSet::new(),
            have_pools_changed: false,
        };
        let unread = prerequisites::unread_basics(&self.state.settings, &self.state.azure);
        if !unread.is_empty() {
            self.wait_for_basics(unread, &mut plan);
            return plan;
        }
        plan.changed = self.plan_services();
        self.look_at_foreign_rules(&plan.changed);
        let mut shared = self.plans.shared_operations(&self.inputs());
        self.plan_pools(shared.deletions.keys().copied().collect(), &mut plan);

        let inputs = self.state.inputs();
        if !inputs.services.is_empty() {
            plan.identity = identity::check(&inputs, &mut self.unverified);
        }
        plan.reads.extend(self.plans.reads().map(|(query, waiters)| (query.clone(), waiters)));
        if let Identity::Unread(query) = &plan.identity {
            plan.reads.insert(query.clone(), self.all_uids());
        }
        let link_group = &inputs.settings.private_link_group;
        if inputs.settings.capabilities.private_link && inputs.azure.private_links.listing(link_group).is_none() {
            plan.reads.entry(Query::PrivateLinks(link_group.clone())).or_default();
        }
        for lb in self.pools.detaching.values() {
            let waiters = match shared.deletions.remove(lb) {
                Some(deletion) => deletion.affected().cloned().collect(),
                None => self.first_user_on(*lb),
            };
            plan.detaching.entry(*lb).or_insert(waiters);
        }
        for query in &self.pools.reads {
            let lb = match query {
                Query::PoolReferences(pool) => inputs.settings.load_balancer_of(pool),
                _ => None,
            };
            let waiters = lb.map(|lb| plan.detaching.get(&lb).cloned().unwrap_or_else(|| self.first_user_on(lb)));
            plan.reads.entry(query.clone()).or_default().extend(waiters.into_iter().flatten());
        }
        plan.operations.extend(shared.deletions.into_values().chain(shared.writes).map(Arc::new));
        plan.operations
            .extend(self.pools.operations.iter().map(|(key, operation)| Arc::new(self.with_waiters(key, operation))));
        plan.operations.extend(self.plans.own_operations().cloned());
        plan
    }

    fn wait_for_basics(&mut self, unread: Vec<Query>, plan: &mut Plan) {
        plan.reads.extend(unread.into_iter().map(|query| (query, self.all_uids())));
        // Each of these reads outdates every Service when it ends, so the marks can be dropped here.
        for uid in std::mem::take(&mut self.outdated).services {
            self.plans.set(&uid, Some(ServicePlan { pending: [Pending::Read].into(), ..ServicePlan::default() }));
            plan.changed.insert(uid);
        }
    }

    fn all_uids(&self) -> Vec<Uid> {
        self.state.services.all().map(|record| record.parsed.uid().clone()).collect()
    }

    fn first_user_on(&self, lb: LbId) -> Vec<Uid> {
        let users = self.plans.pool_users().iter().filter(|(key, _)| key.lb == lb).flat_map(|(_, users)| users);
        users.take(1).cloned().collect()
    }

    /// If the pool is empty, every Service that uses it is told when its write fails. Otherwise only one Service is
    /// told.
    fn with_waiters(&self, pool: &PoolKey, operation: &Operation) -> Operation {
        let mut operation = operation.clone();
        if !self.pools.empty.contains_key(pool) {
            operation.waiters = self.users_of(pool).take(1).cloned().collect();
            return operation;
        }
        operation.waiters = self.users_of(pool).cloned().collect();
        let is_published = |uid: &Uid| self.state.services.get(uid).is_some_and(|record| record.parsed.is_published());
        if operation.waiters.iter().any(is_published) {
            operation.urgency = Urgency::Urgent;
        }
        operation
    }

    /// Gives the Services that were planned.
    fn plan_services(&mut self) -> HashSet<Uid> {
        let Outdated { all_services, mut services, nodes, pools, nsg_ports, capacity } =
            std::mem::take(&mut self.outdated);
        // Whether a Node may be drained depends on the Local Services that use its pools.
        let may_change_drains = !services.is_empty() && !self.pools.drain.nodes.is_empty();
        self.outdated.pools = pools || nodes || may_change_drains;
        if all_services || nodes || nsg_ports {
            self.state.index_nsg_ports();
        }
        if nodes {
            services.extend(self.groups.sharing(&Shared::Nodes).cloned());
            services.extend(self.plans.over_limit().iter().cloned());
            // An additional address must not be a Node's.
            let with_additional =
                self.state.services.all().filter(|record| !record.parsed.refs.additional_addresses.is_empty());
            services.extend(with_additional.map(|record| record.parsed.uid().clone()));
        }
        if all_services {
            services.extend(self.all_uids());
            // The capacity that was reserved for Services may be in use in Azure by now, and would count twice.
            self.capacity = Capacity::default();
        } else if capacity {
            services.iter().for_each(|uid| self.capacity.release(uid));
        }

        let inputs = self.state.inputs();
        let mut former_neighbours = Vec::new();
        for record in services.iter().filter_map(|uid| inputs.services.get(uid)) {
            former_neighbours.extend(self.groups.set(record.parsed.uid(), groups::shared_by(&inputs, record)));
        }
        services.extend(former_neighbours);
        let mut oldest_first: Vec<_> = services.iter().filter_map(|uid| inputs.services.get(uid)).map(age).collect();
        oldest_first.sort();

        let mut planned = HashSet::new();
        for (_, _, uid) in oldest_first {
            if !planned.contains(&uid) {
                let group = self.groups.group_of(&uid);
                self.plan_group(&group);
                planned.extend(group);
            }
        }
        planned
    }

    fn plan_group(&mut self, group: &BTreeSet<Uid>) {
        let inputs = self.state.inputs();
        let mut records: Vec<_> = group.iter().filter_map(|uid| inputs.services.get(uid)).collect();
        records.sort_by_cached_key(|record| age(record));
        let ages: Vec<_> = records.iter().map(|record| age(record)).collect();
        let (plans, work) = group::plan(&inputs, records, &mut self.capacity);
        for age in &ages {
            self.plans.remove_work(age);
        }
        if let Some(oldest) = ages.into_iter().next() {
            self.plans.set_work(oldest, work);
        }
        for (uid, plan) in plans {
            self.update_held_ports(&uid, &plan);
            self.update_history(&uid, &plan);
            self.outdated.pools |= self.plans.set(&uid, Some(plan));
        }
    }

    fn update_held_ports(&mut self, uid: &Uid, plan: &ServicePlan) {
        let inputs = self.state.inputs();
        let Some(ServiceRecord { parsed, history }) = inputs.services.get(uid) else { return };
        let (held_ports, has_freed_port) = history.held_ports.after_plan(&inputs, parsed, plan.model.as_deref());
        if let Some(record) = self.state.services.get_mut(uid) {
            record.history.held_ports = held_ports;
        }
        if has_freed_port {
            self.outdated.services.insert(uid.clone());
        }
    }

    fn update_history(&mut self, uid: &Uid, plan: &ServicePlan) {
        let inputs = self.state.inputs();
        let node_ports = inputs.services.get(uid).map(|record| inputs.node_ports_in_azure(record));
        if let Some((record, node_ports)) = self.state.services.get_mut(uid).zip(node_ports) {
            record.history.recent.node_ports.extend(node_ports);
            record.note_addresses_of_deletion(&self.state.azure);
            if plan.model.is_none() {
                record.note_awaited_addresses(&self.state.settings, &self.state.azure);
            }
        }
        let Some(model) = &plan.model else { return };
        let inputs = self.state.inputs();
        let mut replacements = model.public_ips().filter_map(|(_, public_ip)| public_ip.replacement.as_ref());
        let asks_for_replacement = replacements.any(|id| {
            inputs.azure.public_ips.get(id).is_none() && !inputs.writes.is_writing(&Query::PublicIp(id.clone()))
        });
        let Some(ServiceRecord { parsed, history }) = self.state.services.get_mut(uid) else { return };
        let is_published =
            model.ingress().is_some_and(|ingress| ingress.iter().all(|address| parsed.has_published(Some(*address))));
        let azure = &self.state.azure;
        let mut elsewhere = azure.load_balancers().iter().filter(|index| index.lb != model.lb);
        let has_frontend_elsewhere = elsewhere
            .any(|index| index.has_parts_of(&parsed.name_prefix) || history.has_left_last_frontend(azure, index));
        let public_ips = self.state.azure.public_ips.collection();
        let may_have_unseen_public_ip =
            history.recent.public_ips.iter().any(|id| matches!(public_ips.presence(id), Some(Presence::SeemsAbsent)));
        if plan.pending.is_empty() && is_published && !has_frontend_elsewhere && !may_have_unseen_public_ip {
            history.settle(parsed, model);
        } else {
            history.note_model(model);
        }
        history.note_former_addresses(&self.state.azure, parsed, model);
        if asks_for_replacement {
            history.requested_ip_tags.clone_from(&model.public_ip_options.ip_tags);
        }
    }

    fn look_at_foreign_rules(&mut self, services: &HashSet<Uid>) {
        let mut uids = Vec::new();
        let mut models = Vec::new();
        for (uid, plan) in services.iter().filter_map(|uid| Some((uid, self.plans.get(uid)?))) {
            let is_under_way = [Pending::Read, Pending::PublicIp, Pending::Rules, Pending::NsgRules]
                .iter()
                .any(|pending| plan.pending.contains(pending));
            if is_under_way {
                continue;
            }
            self.foreign_rule_warnings.remove(uid);
            if let Some(model) = &plan.model {
                uids.push(uid.clone());
                models.push(model.as_ref());
            }
        }
        if !models.is_empty() {
            let warnings = foreign_rules::warnings(&self.state.inputs(), &models);
            self.foreign_rule_warnings.extend(uids.into_iter().zip(warnings).filter(|(_, found)| !found.is_empty()));
        }
    }

    fn plan_pools(&mut self, to_delete: BTreeSet<LbId>, plan: &mut Plan) {
        if !std::mem::take(&mut self.outdated.pools) && to_delete == self.to_delete {
            return;
        }
        let diff = backend_pool::diff(&self.inputs(), self.plans.pool_users(), &to_delete);
        for key in diff.empty.keys().chain(self.pools.empty.keys()) {
            if diff.empty.get(key) != self.pools.empty.get(key) {
                plan.changed.extend(self.users_of(key).cloned());
            }
        }
        self.state.drain.owned.clone_from(&diff.drain.owned);
        self.state.drain.unwritten.clone_from(&diff.drain.unwritten);
        self.state.drain.withdrawn.clone_from(&diff.drain.withdrawn);
        self.pools = diff;
        self.to_delete = to_delete;
        plan.have_pools_changed = true;
    }
}
