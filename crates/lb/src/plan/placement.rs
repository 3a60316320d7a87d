//! Chooses each Service's load balancer, within Azure's limits. Nothing is stored: a Service is where its rules are.

use std::collections::HashMap;

use azure_ccm_config::{LabelSelector, LoadBalancerEntry};

use super::{
    World,
    case::{Anchor, Case, Front, Halt},
};
use crate::{Service, intent::Intent, node::Membership, problem::Problem};

const MAX_FRONTENDS: usize = 600;
const MAX_RULES_PER_NIC: usize = 300;
const MAX_BACKENDS_PER_FRONTEND: usize = 10_000;
const MAX_BACKENDS: usize = 500_000;
pub(super) const MAX_MEMBERS: usize = 5_000;

/// What a load balancer holds, with what has been placed on it so far.
#[derive(Clone, Copy)]
struct Load {
    exists: bool,
    frontends: usize,
    rules: usize,
}

struct Placer<'w, 'a> {
    world: &'w World<'a>,
    loads: Vec<Load>,
    anchors: HashMap<Anchor, usize>,
    eligible_nodes: usize,
}

pub(super) fn place<'a>(world: &World<'a>, cases: &mut [Case<'a>]) {
    let loads = world.boards.iter().map(|board| Load {
        exists: board.document.is_some(),
        frontends: board.frontends().len(),
        rules: board.rule_count(),
    });
    let is_eligible =
        |node: &&crate::Node| if world.settings.pools_by_nic() { node.by_nic == Membership::In } else { node.by_ip };
    let mut placer = Placer {
        world,
        loads: loads.collect(),
        anchors: HashMap::new(),
        eligible_nodes: world.nodes.iter().filter(is_eligible).count(),
    };
    // Those that have a place come first, so that the others see where they are.
    let (placed, unplaced): (Vec<_>, Vec<_>) = cases.iter_mut().partition(|case| placer.current(case).next().is_some());
    for case in placed.into_iter().chain(unplaced) {
        if let Some(intent) = case.intent() {
            case.advance(|case| placer.place(case, intent));
        }
    }
}

impl Placer<'_, '_> {
    fn of_its_kind(&self, case: &Case<'_>) -> impl Iterator<Item = usize> {
        let internal = case.subject.claims.internal;
        (0..self.loads.len()).filter(move |index| self.world.boards[*index].slot.internal == internal)
    }

    fn current(&self, case: &Case<'_>) -> impl Iterator<Item = usize> {
        self.of_its_kind(case).filter(move |index| {
            let board = &self.world.boards[*index];
            !board.holding(case.subject).rules.is_empty()
                || case.fronts.iter().any(|front| front.existing.is_some_and(|(at, _)| at == *index))
                || self.world.is_writing(&board.slot.id, case.uid())
                || self.world.memory.homes.get(case.uid()) == Some(index)
        })
    }

    fn place(&mut self, case: &mut Case<'_>, intent: &Intent) -> Result<(), Halt> {
        let present: Vec<_> = self.current(case).map(|index| self.world.boards[index].slot.entry).collect();
        let entries = candidates(&self.world.settings.options.multiple, &case.subject.service, intent, &present)?;
        let is_candidate = |index: &usize| entries.contains(&self.world.boards[*index].slot.entry);
        let mut bound: Vec<_> = case.fronts.iter().filter_map(|front| self.bound(case, front)).collect();
        bound.dedup();
        let home = match bound[..] {
            [index] if is_candidate(&index) => index,
            [.., index] => return Err(Problem::BoundTo(self.world.boards[index].name()).into()),
            [] => {
                let emptiest = |index: &usize| {
                    let load = self.loads[*index];
                    (self.grown(case, *index).is_err(), load.rules > 0, !load.exists, load.rules)
                };
                let stays = self.current(case).find(is_candidate);
                stays
                    .or_else(|| self.of_its_kind(case).filter(is_candidate).min_by_key(emptiest))
                    .ok_or(Problem::NoBalancer)?
            }
        };
        self.loads[home] = self.grown(case, home)?;
        self.anchors.extend(case.fronts.iter().filter_map(Front::anchor).map(|anchor| (anchor, home)));
        case.home = Some(home);
        Ok(())
    }

    /// The load balancer that an address ties a Service to.
    fn bound(&self, case: &Case<'_>, front: &Front<'_>) -> Option<usize> {
        match front.existing {
            Some((index, frontend)) => (front.half.origin.is_pinned()
                || self.world.boards[index].is_shared(&frontend.name, case.subject))
            .then_some(index),
            None => self.anchors.get(&front.anchor()?).copied(),
        }
    }

    /// The load with a Service on it. One that asks for no more than it has always fits.
    fn grown(&self, case: &Case<'_>, index: usize) -> Result<Load, Problem> {
        let (board, load, settings) = (&self.world.boards[index], self.loads[index], self.world.settings);
        if board.is_basic() {
            return Err(Problem::BasicBalancer(board.name()));
        }
        let holding = board.holding(case.subject);
        let is_new = |front: &&Front<'_>| {
            front.existing.is_none_or(|(at, _)| at != index)
                && front.anchor().is_none_or(|anchor| !self.anchors.contains_key(&anchor))
        };
        let frontends =
            case.fronts.iter().filter(is_new).count().min(case.fronts.len().saturating_sub(holding.frontends.len()));
        let rules =
            case.fronts.iter().map(|front| front.half.rules.len()).sum::<usize>().saturating_sub(holding.rules.len());
        let grown = Load { exists: load.exists, frontends: load.frontends + frontends, rules: load.rules + rules };
        let limit = |is_passed, most, what| {
            if is_passed { Err(Problem::Limit { resource: board.name(), most, what }) } else { Ok(()) }
        };
        limit(frontends > 0 && grown.frontends > MAX_FRONTENDS, MAX_FRONTENDS, "frontends")?;
        if rules == 0 {
            return Ok(grown);
        }
        // A NIC is behind the public and the internal load balancer at once. Rules that are on their way over count once.
        let twins = self
            .world
            .boards
            .iter()
            .zip(&self.loads)
            .filter(|(other, _)| settings.pools_by_nic() && other.slot.internal != board.slot.internal);
        let on_twin: usize =
            twins.map(|(twin, load)| load.rules.saturating_sub(twin.holding(case.subject).rules.len())).sum();
        limit(grown.rules + on_twin > MAX_RULES_PER_NIC, MAX_RULES_PER_NIC, "rules for each node")?;
        for front in &case.fronts {
            let members = if settings.is_multiple() {
                board
                    .pool(&settings.cluster_pool(front.half.family))
                    .filter(|_| case.subject.service.health_check_port.is_none())
                    .map_or(0, |pool| pool.properties.addresses.len())
            } else {
                self.eligible_nodes.min(MAX_MEMBERS)
            };
            let users = front.existing.map_or(&[][..], |(at, frontend)| self.world.boards[at].users(&frontend.name));
            let on_frontend = front.half.rules.len()
                + users.iter().filter(|rule| !rule.name.starts_with(case.subject.stem.as_str())).count();
            limit(
                members * on_frontend > MAX_BACKENDS_PER_FRONTEND,
                MAX_BACKENDS_PER_FRONTEND,
                "nodes times ports on one address",
            )?;
            limit(members * grown.rules > MAX_BACKENDS, MAX_BACKENDS, "nodes times rules")?;
        }
        Ok(grown)
    }
}

/// The entries of the config that may take a Service. One that is closed to placement keeps those `present` on it.
fn candidates(
    entries: &[LoadBalancerEntry],
    service: &Service,
    intent: &Intent,
    present: &[usize],
) -> Result<Vec<usize>, Problem> {
    if entries.is_empty() {
        return Ok(vec![0]);
    }
    let (mut selecting, mut open) = (Vec::new(), Vec::new());
    let is_named = |entry: &LoadBalancerEntry| {
        intent.candidates.is_empty() || intent.candidates.iter().any(|name| *name == entry.name.as_str())
    };
    for (index, entry) in entries
        .iter()
        .enumerate()
        .filter(|(index, entry)| is_named(entry) && (entry.allow_service_placement || present.contains(index)))
    {
        let matches = |selector: &LabelSelector, labels: &std::collections::BTreeMap<String, String>| {
            selector.matches(|key| labels.get(key).map(String::as_str))
        };
        let by_label = entry.service_label_selector.as_ref().map(|selector| matches(selector, &service.labels));
        if by_label == Some(false) {
            continue;
        }
        let by_namespace = match (&entry.service_namespace_selector, &service.namespace_labels) {
            (None, _) => None,
            (Some(selector), _) if selector.is_empty() => Some(true),
            (Some(selector), Some(Ok(labels))) => Some(matches(selector, labels)),
            (Some(_), Some(Err(why))) => return Err(Problem::UnknownNamespace(why.clone())),
            (Some(_), None) => return Err(Problem::UnknownNamespace("they were not given".into())),
        };
        match by_namespace.or(by_label) {
            Some(true) => selecting.push(index),
            Some(false) => {}
            None => open.push(index),
        }
    }
    Ok(if selecting.is_empty() { open } else { selecting })
}
