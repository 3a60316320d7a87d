//! When a load balancer is deleted. One that is merely found empty may be someone's preparation, so that alone is no reason. One that
//! we empty, and keep for a Service that is on its way, is tagged as that Service's, as a public IP would be.

use azure_ccm_arm::{
    Name,
    network::{LoadBalancer, Pool},
};

use super::{
    Action, Step, World,
    balancers::is_cluster_pool,
    board::{Board, frontends_of, other_rules},
    case::Case,
    edit::{Edit, Parts},
    members, ownership,
};
use crate::observed::Source;

/// The step that deletes a board, in place of its edits.
pub(super) fn plan(world: &World<'_>, index: usize, cases: &mut [Case<'_>], edits: &[(usize, Edit)]) -> Option<Step> {
    let board = &world.boards[index];
    let document = board.document.filter(|document| is_spent(world, board, document, edits))?;
    if cases.iter().any(|case| case.home == Some(index)) {
        return None;
    }
    let is_of_its_kind = |case: &Case<'_>| case.subject.claims.internal == board.slot.internal;
    let is_deserted = ownership::heir(document).is_some()
        && cases.iter().all(|case| !is_of_its_kind(case) || case.home.is_some() || case.subject.is_leaving());
    // One that has no frontend left goes with the next Service of its kind. Nothing is planned after the last of any kind.
    let is_last_chance = is_deserted && cases.iter().all(|case| case.subject.is_leaving());
    let takes_it_along = |case: &Case<'_>| {
        case.subject.is_leaving() && case.halted.is_none() && (is_of_its_kind(case) || is_last_chance)
    };
    let causes: Vec<_> = if edits.is_empty() {
        (0..cases.len()).filter(|at| takes_it_along(&cases[*at])).collect()
    } else {
        edits.iter().map(|(at, _)| *at).collect()
    };
    if causes.is_empty() && !is_deserted {
        return None;
    }
    causes.iter().for_each(|at| cases[*at].unfinished = true);
    let delete = || Action::delete(Source::Balancer(board.slot.id.clone()), document, Vec::new());
    let action = members::detach_before_deletion(world, board, document).unwrap_or_else(delete);
    Some(Step::new(action, causes.iter().map(|at| cases[*at].uid().clone()).collect()))
}

/// The Service that a board is kept for, should a write leave it with no frontend.
pub(super) fn heir(world: &World<'_>, index: usize, cases: &[Case<'_>]) -> Option<Name> {
    let board = &world.boards[index];
    let oldest = cases.iter().find(|case| case.home == Some(index)).filter(|_| may_ever_go(world, board))?;
    Some(oldest.subject.key.clone())
}

fn may_ever_go(world: &World<'_>, board: &Board<'_>) -> bool {
    !board.is_basic() && !world.settings.options.preconfigured_pools.covers(board.slot.internal)
}

/// Whether these edits would leave a load balancer with nothing that anyone needs.
fn is_spent(world: &World<'_>, board: &Board<'_>, document: &LoadBalancer, edits: &[(usize, Edit)]) -> bool {
    let properties = &document.properties;
    if edits.iter().map(|(_, edit)| edit.released.frontends.len()).sum::<usize>() < properties.frontends.len() {
        return false;
    }
    let removed = Parts::removed_by(document, &edits.iter().map(|(_, edit)| edit).collect::<Vec<_>>());
    let is_others = |pool: &Pool| {
        // Upstream leaves the pools of deleted Local Services behind.
        let is_leftover = world.settings.is_multiple() && pool.properties.ip_configurations.is_empty();
        !is_cluster_pool(world, &pool.name) && !removed.pools.contains(&pool.name) && !is_leftover
    };
    properties.frontends.iter().all(|frontend| removed.frontends.contains(&frontend.name))
        && other_rules(properties).flat_map(frontends_of).next().is_none()
        && !properties.pools.iter().any(is_others)
        && may_ever_go(world, board)
}
