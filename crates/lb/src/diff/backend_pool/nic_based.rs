//! The members of NIC-based pools.

use std::collections::BTreeSet;

use azure_ccm_arm::{ResourceId, network::Pool};
use azure_ccm_vmset::{self as vmset, PoolChange, PoolTarget};

use super::{ActualPool, Differ, EmptyPool};
use crate::{Lookup, actual::LoadBalancerIndex, evidence::ExcludedMember, settings::LbId};

impl Differ<'_> {
    pub(super) fn set_nics(&mut self, actual: ActualPool<'_>) {
        let nodes = self.inputs.nodes;
        self.join_nodes(actual, &BTreeSet::new());
        for excluded in ExcludedMember::all(nodes) {
            self.change_of(excluded.target().clone()).leave.push(actual.id());
        }
        if actual.has_nics {
            if self.inputs.pools.unconfirmed.contains(&actual.id()) {
                self.diff.empty.insert(actual.key.clone(), EmptyPool::Filling);
            }
            return;
        }
        let state = match self.lack_of_nodes() {
            Some(why) => EmptyPool::Unfillable(why.into()),
            None if nodes.members().all(|node| node.machine == Lookup::Nothing) => {
                EmptyPool::Unfillable("no VM is found for any Node".into())
            }
            None => EmptyPool::Filling,
        };
        self.diff.empty.insert(actual.key.clone(), state);
    }

    fn join_nodes(&mut self, actual: ActualPool<'_>, except: &BTreeSet<PoolTarget>) {
        let pool = vmset::Pool { id: actual.id(), family: actual.key.spec.family };
        let is_unconfirmed = self.inputs.pools.unconfirmed.contains(&pool.id);
        let listed = if is_unconfirmed { BTreeSet::new() } else { listed_members(actual.pool) };
        let mut targets = BTreeSet::new();
        for node in self.inputs.nodes.members() {
            let Some(machine) = node.machine.found() else { continue };
            let target = PoolTarget::Machine(machine.clone());
            // Only the instances of a Uniform set are listed as machines. For those, only the model is left to check.
            match machine.vm().parent() {
                Some(set) if listed.contains(&target) => targets.insert(PoolTarget::Model(set)),
                _ => targets.insert(target),
            };
            // A machine takes its model along, and joins even if that write fails. The model then has to be tried again.
            if actual.has_nics
                && let Some(set) = node.set.found().filter(|set| set.has_model)
            {
                targets.insert(PoolTarget::Model(set.id.clone()));
            }
        }
        for target in targets.difference(except) {
            self.change_of(target.clone()).join.push(pool.clone());
        }
    }

    /// Has every NIC and model leave a pool that is to be IP-based, and gives whether none is left.
    pub(super) fn detach_for_addresses(&mut self, actual: ActualPool<'_>, references: Vec<PoolTarget>) -> bool {
        let mut members = listed_members(actual.pool);
        members.extend(references);
        if members.is_empty() {
            return true;
        }
        let is_stuck = |member: &PoolTarget| self.inputs.pools.stuck_leavers.contains(member);
        let stuck: BTreeSet<_> = members.iter().filter(|member| is_stuck(member)).cloned().collect();
        if actual.has_addresses() {
            // After a migration only a model shows a later process that instances may be left, so the models go last.
            let is_model = |member: &PoolTarget| matches!(member, PoolTarget::Model(_));
            if members.iter().any(|member| !is_model(member) && !is_stuck(member)) {
                members.retain(|member| !is_model(member));
            }
        } else if !stuck.is_empty() {
            // The pool takes no address until the last NIC has left. The Nodes come back for as long as one cannot leave.
            self.join_nodes(actual, &stuck);
            members = stuck;
        }
        self.leave(actual.key.lb, &actual.id(), members);
        false
    }

    /// Azure refuses to delete a load balancer that a scale set names, even a set with no instances.
    pub(super) fn detach_for_deletion(&mut self, index: &LoadBalancerIndex) {
        let is_cluster_pool = |pool: &&Pool| self.inputs.settings.cluster_pool_family(&pool.name).is_some();
        for pool in index.pools().iter().filter(is_cluster_pool).collect::<Vec<_>>() {
            let id = index.pool_id(&pool.name);
            if self.would_be_detached(&id) {
                continue;
            }
            let Some(references) = self.references(&id) else {
                self.diff.detaching.insert(id, index.lb);
                continue;
            };
            let mut members = listed_members(pool);
            members.extend(references);
            // Azure itself takes a NIC that is a resource of its own out of a load balancer that is deleted, so the deletion
            // does not wait for one that is stuck. Its change stays wanted, or its failures would be forgotten.
            let is_stuck_nic = |member: &PoolTarget| {
                matches!(member, PoolTarget::Interface(_)) && self.inputs.pools.stuck_leavers.contains(member)
            };
            let (stuck_nics, members): (BTreeSet<_>, BTreeSet<_>) = members.into_iter().partition(is_stuck_nic);
            for nic in stuck_nics {
                self.change_of(nic).leave.push(id.clone());
            }
            if !members.is_empty() {
                self.leave(index.lb, &id, members);
            }
        }
    }

    fn leave(&mut self, lb: LbId, pool: &ResourceId, members: BTreeSet<PoolTarget>) {
        self.diff.detaching.insert(pool.clone(), lb);
        for member in members {
            self.change_of(member).leave.push(pool.clone());
        }
    }

    fn change_of(&mut self, target: PoolTarget) -> &mut PoolChange {
        let new = || PoolChange { target: target.clone(), join: Vec::new(), leave: Vec::new() };
        self.diff.memberships.entry(target.clone()).or_insert_with(new)
    }
}

fn listed_members(pool: &Pool) -> BTreeSet<PoolTarget> {
    pool.properties.ip_configurations.iter().filter_map(|member| PoolTarget::owning(&member.id)).collect()
}
