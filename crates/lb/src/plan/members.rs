//! NIC-based pools, whose membership is written on each machine.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use azure_ccm_arm::{
    ResourceId,
    network::{LoadBalancer, Pool},
};
use azure_ccm_vmset::{self as vmset, PoolChange, PoolTarget};

use super::{Action, Step, World, balancers::is_cluster_pool, board::Board, case::Case, pools::Demand};
use crate::{Lookup, node::Membership};

pub(super) fn plan(world: &World<'_>, cases: &mut [Case<'_>], demands: &[Demand], steps: &mut Vec<Step>) {
    if demands.is_empty() {
        return;
    }
    let mut changes = BTreeMap::<PoolTarget, PoolChange>::new();
    let (mut waiters, mut awaited) = (Vec::new(), false);
    let leavers = leavers(world);
    let joiners: Vec<_> = world.nodes.iter().filter(|node| node.by_nic == Membership::In).collect();
    for demand in demands {
        let board = &world.boards[demand.board];
        let pool = vmset::Pool { id: board.pool_id(&demand.name), family: demand.family };
        let shown: HashSet<_> = board.pool(&demand.name).into_iter().flat_map(targets).collect();
        let mut is_open = joiners.iter().any(|node| node.machine == Lookup::Pending);
        let mut change = |target: PoolTarget, is_in: bool| {
            if world.observed.membership(&target, &pool.id) == Some(is_in) {
                return false;
            }
            let change = changes.entry(target.clone()).or_insert_with(|| PoolChange {
                target,
                join: Vec::new(),
                leave: Vec::new(),
            });
            if !is_in {
                change.leave.push(pool.id.clone());
            } else if !change.join.contains(&pool) {
                change.join.push(pool.clone());
            }
            true
        };
        for machine in joiners.iter().filter_map(|node| node.machine.found()) {
            let target = PoolTarget::Machine(machine.clone());
            // Only the instances of a scale set show as machines, and for those only the model is left to check.
            let is_shown = shown.contains(&target) && world.observed.membership(&target, &pool.id) != Some(false);
            is_open |= change(machine.vm().parent().filter(|_| is_shown).map_or(target, PoolTarget::Model), true);
        }
        for target in &leavers {
            change(target.clone(), false);
        }
        let is_awaited = shown.is_empty() && is_open;
        awaited |= is_awaited;
        let told = demand.wait(cases, is_awaited);
        waiters.extend(told.into_iter().filter(|_| is_awaited));
    }
    if !changes.is_empty() {
        steps.push(Step {
            waiters,
            ..Step::new(Action::Members { changes: changes.into_values().collect(), awaited }, Vec::new())
        });
    }
}

/// A machine leaves only while its Node exists and is excluded: a model adds VMs before their Nodes register. A model
/// leaves when all its Nodes do. Nothing leaves if nothing would stay.
fn leavers(world: &World<'_>) -> BTreeSet<PoolTarget> {
    let (out, staying): (Vec<_>, Vec<_>) = world.nodes.iter().partition(|node| node.by_nic == Membership::Out);
    if !staying.iter().any(|node| node.by_nic == Membership::In) {
        return BTreeSet::new();
    }
    let mut leavers: BTreeSet<_> =
        out.iter().filter_map(|node| node.machine.found()).cloned().map(PoolTarget::Machine).collect();
    if !out.is_empty() && staying.iter().all(|node| node.set != Lookup::Pending) {
        let needed: HashSet<_> = staying.iter().filter_map(|node| node.set.found()).map(|set| &set.id).collect();
        let sets =
            out.iter().filter_map(|node| node.set.found()).filter(|set| set.has_model && !needed.contains(&set.id));
        leavers.extend(sets.map(|set| PoolTarget::Model(set.id.clone())));
    }
    leavers
}

fn targets(pool: &Pool) -> impl Iterator<Item = PoolTarget> {
    pool.properties.ip_configurations.iter().filter_map(|link| PoolTarget::owning(&link.id))
}

fn detach<'p>(board: &Board<'_>, pools: impl Iterator<Item = &'p Pool> + Clone) -> Action {
    let members: BTreeSet<_> = pools.clone().flat_map(targets).collect();
    let pools: Vec<ResourceId> = pools.map(|pool| board.pool_id(&pool.name)).collect();
    Action::Detach { balancer: board.slot.id.clone(), pools, members: members.into_iter().collect() }
}

/// Azure refuses to delete a load balancer that a scale set names, even one with no instances.
pub(super) fn detach_before_deletion(world: &World<'_>, board: &Board<'_>, document: &LoadBalancer) -> Option<Action> {
    let is_attached = |pool: &&Pool| {
        let is_likely = world.settings.pools_by_nic() || !pool.properties.ip_configurations.is_empty();
        is_cluster_pool(world, &pool.name)
            && world.observed.detached.get(&board.pool_id(&pool.name)).map_or(is_likely, |is_detached| !is_detached)
    };
    let pools = document.properties.pools.iter().filter(is_attached);
    pools.clone().next().map(|_| detach(board, pools))
}

/// Makes a NIC-based pool ready for addresses. Without Azure's migration, the pool is empty for a while.
pub(super) fn convert(world: &World<'_>, board: &Board<'_>, pool: &Pool) -> Action {
    if world.settings.options.enable_migrate_to_ip_based {
        Action::Migrate { balancer: board.slot.id.clone(), pools: vec![pool.name.clone()] }
    } else {
        detach(board, std::iter::once(pool))
    }
}
