//! When a load balancer is deleted. One that is merely found empty may be someone's preparation, so that alone is no reason.

use std::collections::HashSet;

use azure_ccm_arm::network::{LoadBalancer, Pool};

use super::{
    Action, Step, World,
    balancers::is_cluster_pool,
    board::{Board, frontends_of, other_rules},
    case::Case,
    edit::{Edit, Parts},
    members,
};
use crate::observed::Source;

/// The step that deletes a board, in place of its edits.
pub(super) fn plan(
    world: &World<'_>,
    index: usize,
    cases: &mut [Case<'_>],
    edits: &[(usize, Edit)],
    spared: &mut HashSet<usize>,
) -> Option<Step> {
    let board = &world.boards[index];
    let Some(document) = board.document.filter(|document| is_spent(world, board, document, edits)) else {
        // One 404 may be false.
        if board.document.is_some() || !world.observed.unconfirmed.contains_key(&board.slot.id) {
            spared.remove(&index);
        }
        return None;
    };
    if cases.iter().any(|case| case.home == Some(index)) {
        spared.extend((!document.properties.frontends.is_empty()).then_some(index));
        return None;
    }
    let of_its_kind =
        || cases.iter().enumerate().filter(|(_, case)| case.subject.claims.internal == board.slot.internal);
    // One that has no frontend left goes with the next Service of its kind, or when the one that it was spared for stays away.
    let causes: Vec<_> = if edits.is_empty() {
        of_its_kind().filter(|(_, case)| case.subject.is_leaving() && case.halted.is_none()).map(|(at, _)| at).collect()
    } else {
        edits.iter().map(|(at, _)| *at).collect()
    };
    let is_deserted = spared.contains(&index) && of_its_kind().all(|(_, case)| case.home.is_some());
    if causes.is_empty() && !is_deserted {
        return None;
    }
    causes.iter().for_each(|at| cases[*at].unfinished = true);
    let delete = || Action::delete(Source::Balancer(board.slot.id.clone()), document, Vec::new());
    let action = members::detach_before_deletion(world, board, document).unwrap_or_else(delete);
    Some(Step::new(action, causes.iter().map(|at| cases[*at].uid().clone()).collect()))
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
        && !board.is_basic()
        && !world.settings.options.preconfigured_pools.covers(board.slot.internal)
}
