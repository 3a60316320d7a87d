//! Load balancers: one batch of edits for each that stays.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name, Sku,
    network::{Family, LoadBalancer},
};

use super::{
    Action, Batch, Step, Urgency, World,
    board::{Board, name_of, pools_of},
    case::{Case, Halt, is_underway},
    edit::{BalancerBatch, Edit, Parts},
    frontends::{self, Kept},
    links, origins, ownership, retirement, rules,
};
use crate::{names, observed::Source};

struct Editor<'w, 'a> {
    world: &'w World<'a>,
    kept: Kept,
    /// The stem of the Service that each pool of a Local Service is for.
    local_pools: HashMap<Name, &'a Name>,
    /// Frontends that no rule uses, with their board and address.
    unused: Vec<(usize, &'a Name, IpAddr)>,
    /// For each board, the edits with the index of their case.
    edits: Vec<Vec<(usize, Edit)>>,
}

/// Gives the boards that are to be deleted.
pub(super) fn plan<'a>(world: &World<'a>, cases: &mut [Case<'a>], steps: &mut Vec<Step>) -> HashSet<usize> {
    let edits = world.boards.iter().map(|_| Vec::new()).collect();
    let mut editor = Editor {
        world,
        kept: frontends::outlasting(world, cases),
        local_pools: local_pools(world),
        unused: unused_frontends(world),
        edits,
    };
    for (index, case) in cases.iter_mut().enumerate().filter(|(_, case)| case.halted.is_none()) {
        editor.edit(index, case);
    }
    let mut spent = HashSet::new();
    for (index, (board, mut edits)) in world.boards.iter().zip(editor.edits).enumerate() {
        links::clear_the_way(world, board, cases, &mut edits, steps);
        match retirement::plan(world, index, cases, &edits) {
            Some(step) => {
                steps.push(step);
                spent.insert(index);
            }
            None => steps.extend(batch(world, (index, board), cases, edits)),
        }
    }
    spent
}

fn unused_frontends<'a>(world: &World<'a>) -> Vec<(usize, &'a Name, IpAddr)> {
    let all = world
        .boards
        .iter()
        .enumerate()
        .flat_map(|(at, board)| board.frontends().iter().map(move |frontend| (at, frontend)));
    all.filter(|(at, frontend)| world.boards[*at].users(&frontend.name).is_empty())
        .filter_map(|(at, frontend)| Some((at, &frontend.name, origins::frontend_address(world, frontend)?)))
        .collect()
}

/// Two Services can come to one pool name. The older has it, and the other uses the cluster's pool.
fn local_pools<'a>(world: &World<'a>) -> HashMap<Name, &'a Name> {
    let mut owners = HashMap::new();
    let locals = world.facts.subjects.iter().filter(|subject| {
        world.settings.is_multiple() && !subject.is_leaving() && subject.service.health_check_port.is_some()
    });
    for (subject, family) in locals.flat_map(|subject| [(subject, Family::V4), (subject, Family::V6)]) {
        let name = subject.local_pool(family);
        if name.as_str().len() <= names::MAX_LENGTH && !is_cluster_pool(world, &name) {
            owners.entry(name).or_insert(&subject.stem);
        }
    }
    owners
}

pub(super) fn is_cluster_pool(world: &World<'_>, name: &Name) -> bool {
    [Family::V4, Family::V6].into_iter().any(|family| world.settings.cluster_pool(family) == *name)
}

impl Editor<'_, '_> {
    fn edit(&mut self, index: usize, case: &mut Case<'_>) {
        let boards = &self.world.boards;
        let elsewhere = (0..boards.len()).filter(|at| case.home != Some(*at) && boards[*at].document.is_some());
        let mut removals: Vec<_> = elsewhere
            .filter_map(|at| Some((at, self.release(at, case, self.blank(case), &HashSet::new(), &Parts::default())?)))
            .collect();
        case.unfinished |= !removals.is_empty() || case.fronts.iter().any(|front| front.is_replaced);
        case.unreachable |= case.fronts.iter().any(|front| front.is_replaced);
        case.is_balanced = removals.is_empty();
        if let Some(home) = case.home {
            // An address can be on one load balancer only, so a move takes it off the old one first. A Service that turns
            // internal or public has two addresses, and keeps the old until the new works.
            let is_of_its_kind = |at: usize| boards[at].slot.internal == boards[home].slot.internal;
            let is_moving = removals.iter().any(|(at, _)| is_of_its_kind(*at));
            let is_settled = !is_moving && !self.ensure(index, case, home);
            case.is_balanced = is_settled;
            removals.retain(|(at, _)| is_settled || is_of_its_kind(*at));
        }
        let is_writing = |home: usize| self.world.is_writing(&boards[home].slot.id, case.uid());
        case.is_balanced &= !case.home.map_or_else(|| self.world.is_writing_a_balancer_for(case.uid()), is_writing);
        removals.into_iter().for_each(|(at, edit)| self.edits[at].push((index, edit)));
    }

    fn blank(&self, case: &Case<'_>) -> Edit {
        Edit { uid: case.uid().clone(), stem: case.subject.stem.clone(), ..Edit::default() }
    }

    /// Gives whether there is anything to write.
    fn ensure(&mut self, index: usize, case: &mut Case<'_>, home: usize) -> bool {
        let (world, board, subject) = (self.world, &self.world.boards[home], case.subject);
        for front in &mut case.fronts {
            let (shared, own) = (world.settings.cluster_pool(front.half.family), subject.local_pool(front.half.family));
            let is_serving = board.holding(subject).rules.iter().any(|rule| pools_of(rule).any(|pool| pool == shared));
            front.pools = match self.local_pools.get(&own) {
                // Its rules move over once the pool is there with its members.
                Some(owner) if **owner == subject.stem && is_serving && board.pool(&own).is_none() => vec![shared, own],
                Some(owner) if **owner == subject.stem => vec![own],
                _ => vec![shared],
            };
        }
        let mut edit = self.blank(case);
        let (rules, parts) = rules::ensure(world, board, case, &mut edit);
        let edit = self.release(home, case, edit, &rules, &parts);
        edit.map(|edit| self.edits[home].push((index, edit))).is_some()
    }

    /// Adds to an edit whatever a Service has on a board and does not want. `None` if it would change nothing.
    fn release(
        &self,
        at: usize,
        case: &Case<'_>,
        mut edit: Edit,
        rules: &HashSet<Name>,
        wanted: &Parts,
    ) -> Option<Edit> {
        let (board, subject) = (&self.world.boards[at], &**case.subject);
        let holding = board.holding(subject);
        edit.dropped_rules =
            holding.rules.iter().map(|rule| rule.name.clone()).filter(|name| !rules.contains(name)).collect();

        let is_ours = |name: &Name| {
            names::stem_in(name).is_some() && !frontends::is_kept_by_others(&self.kept, at, name, subject)
        };
        // If someone has removed its rules from a frontend that it shared, its status is the last thing to tie it to that.
        let published =
            self.unused.iter().filter(|(on, _, address)| *on == at && subject.service.published.contains(address));
        let held = board.frontends_held(subject).into_iter().map(|frontend| &frontend.name);
        let frontends = held.chain(published.map(|(_, name, _)| *name)).cloned();
        edit.released.frontends = frontends.filter(|name| !wanted.frontends.contains(name) && is_ours(name)).collect();

        let shared = holding
            .rules
            .iter()
            .filter_map(|rule| rule.properties.probe.as_ref().map(name_of))
            .filter(|name| *name == names::SHARED_PROBE);
        let probes = holding.probes.iter().map(|probe| probe.name.clone()).chain(shared);
        edit.released.probes = probes.filter(|name| !wanted.probes.contains(name)).collect();

        let used = |name: &Name| holding.rules.iter().any(|rule| pools_of(rule).any(|pool| pool == *name));
        let is_own = |name: &Name| {
            board.pool(name).is_some_and(|pool| pool.properties.ip_configurations.is_empty())
                && self.local_pools.get(name).is_none_or(|owner| **owner == subject.stem)
                && !is_cluster_pool(self.world, name)
                && (self.world.settings.is_multiple() || used(name))
        };
        let pools = [Family::V4, Family::V6].map(|family| subject.local_pool(family));
        edit.released.pools = pools.into_iter().filter(|name| !wanted.pools.contains(name) && is_own(name)).collect();

        let changes_rules = edit.adds_or_changes() || !edit.dropped_rules.is_empty();
        let frees = |document: &Arc<LoadBalancer>| {
            let is_any = |parts: &Parts| parts.frontends.len() + parts.probes.len() + parts.pools.len() > 0;
            is_any(&edit.released) && is_any(&Parts::removed_by(document, &[&edit]))
        };
        (changes_rules || board.document.is_some_and(frees)).then_some(edit)
    }
}

fn batch(
    world: &World<'_>,
    (index, board): (usize, &Board<'_>),
    cases: &mut [Case<'_>],
    edits: Vec<(usize, Edit)>,
) -> Option<Step> {
    let settings = world.settings;
    let state = board.document.map(|document| &document.properties.provisioning_state);
    let has_failed = state.is_some_and(|state| *state == azure_ccm_arm::ProvisioningState::Failed);
    let (mut waiters, mut is_home) = (Vec::new(), false);
    for case in cases.iter_mut().filter(|case| case.home == Some(index)) {
        is_home = true;
        case.unreachable |= has_failed;
        if !case.is_published() && case.is_balanced && state.is_some_and(is_underway) {
            case.halt(Halt::Underway(Source::Balancer(board.slot.id.clone())));
        }
        if (has_failed && !case.is_published()) || waiters.is_empty() {
            waiters.push(case.uid().clone());
        }
    }
    let needs_upkeep = is_home
        && board.document.is_some_and(|document| has_failed || ownership::needs_retagging(document, &settings.tagging));
    if edits.is_empty() && !needs_upkeep {
        return None;
    }
    let edits: Vec<_> = edits.into_iter().map(|(_, edit)| edit).collect();
    let causes = edits.iter().map(|edit| edit.uid.clone()).collect();
    let urgency = if edits.iter().any(|edit| edit.is_urgent) { Urgency::Urgent } else { Urgency::Normal };
    let base = board
        .document
        .cloned()
        .unwrap_or_else(|| Arc::new(LoadBalancer { sku: Sku::named("Standard"), ..settings.blank(&board.slot.id) }));
    let batch = BalancerBatch {
        base,
        exists: board.document.is_some(),
        needs_upkeep,
        tagging: settings.tagging.clone(),
        heir: retirement::heir(world, index, cases),
        edits,
    };
    let waiters = if needs_upkeep { waiters } else { Vec::new() };
    Some(Step { urgency, waiters, ..Step::new(Action::Batch(Batch::Balancer(batch)), causes) })
}
