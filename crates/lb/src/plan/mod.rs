//! The planner: from what Services ask for and what Azure holds, to the steps that bring the two together.
//!
//! It does no I/O and reads no clock. Each phase deals with all Services, oldest first, and may halt one. A halted Service
//! keeps what it has, and no later phase takes anything from it.

mod addresses;
mod balancers;
mod board;
mod case;
mod edit;
mod frontends;
mod grants;
mod homes;
mod ledger;
mod leftovers;
mod links;
mod members;
mod origins;
mod ownership;
mod placement;
mod pools;
mod retirement;
mod rules;
mod security;
mod step;
mod subnets;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{Name, ResourceId};

use self::{
    board::Board,
    case::{Case, Halt},
};
pub(crate) use self::{
    case::Outcome,
    step::{Action, Batch, Body, Put, Step, Urgency},
};
use crate::{
    Node, Settings, Uid,
    intent::Subject,
    observed::{Observed, Source},
};

/// For each Service, by `namespace/name`, the Nodes that its endpoints are on.
pub(crate) type Endpoints = HashMap<String, BTreeSet<Arc<str>>>;

/// All that a plan depends on.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) settings: &'a Settings,
    /// Oldest first.
    pub(crate) subjects: &'a [Arc<Subject>],
    pub(crate) nodes: &'a [Node],
    pub(crate) endpoints: &'a Endpoints,
    pub(crate) observed: &'a Observed,
    /// Resources that are being written, or have not been read since, and for which Services.
    pub(crate) writing: &'a HashMap<ResourceId, Vec<Uid>>,
    pub(crate) memory: &'a Memory,
}

/// What one plan leaves to the next. Boards are given by their index.
#[derive(Default)]
pub(crate) struct Memory {
    /// Where Services were put, so that one that waits for its address keeps its room.
    homes: HashMap<Uid, usize>,
}

pub(crate) struct Plan {
    /// Several may concern one resource, or one that is being written. The engine picks among them.
    pub(crate) steps: Vec<Step>,
    /// One for each subject.
    pub(crate) outcomes: Vec<Outcome>,
    /// What looks like ours, and matches no Service.
    pub(crate) orphans: BTreeSet<ResourceId>,
    pub(crate) memory: Memory,
}

/// The facts, indexed.
struct World<'a> {
    facts: Facts<'a>,
    /// One for each slot of the settings.
    boards: Vec<Board<'a>>,
    by_stem: HashMap<&'a Name, &'a Subject>,
    being_written: HashSet<&'a Uid>,
}

impl<'a> std::ops::Deref for World<'a> {
    type Target = Facts<'a>;

    fn deref(&self) -> &Facts<'a> {
        &self.facts
    }
}

pub(crate) fn plan(facts: Facts<'_>) -> Plan {
    let mut cases: Vec<_> = facts.subjects.iter().map(Case::new).collect();
    let (mut steps, mut orphans) = (Vec::new(), BTreeSet::new());
    let unread = unread_foundations(facts);
    if cases.is_empty() {
        // A cluster with no Service reads nothing.
    } else if unread.is_empty() {
        let world = World::new(facts);
        cases.iter_mut().for_each(|case| case.advance(|case| leftovers::require_whereabouts(&world, case)));
        origins::resolve(&world, &mut cases);
        security::require_group(&world, &mut cases);
        links::check(&world, &mut cases);
        placement::place(&world, &mut cases);
        frontends::assign(&world, &mut cases);
        addresses::plan(&world, &mut cases, &mut steps);
        let spent = balancers::plan(&world, &mut cases, &mut steps);
        pools::plan(&world, &mut cases, &spent, &mut steps);
        links::plan(&world, &mut cases, &mut steps);
        subnets::mend(&world, &mut steps);
        security::plan(&world, &mut cases, &mut steps);
        for case in cases.iter_mut().filter(|case| world.being_written.contains(case.uid())) {
            case.unfinished = true;
        }
        orphans = world.orphans();
    } else {
        let everyone: Vec<_> = cases.iter().map(|case| case.uid().clone()).collect();
        steps.extend(unread.into_iter().map(|source| Step::read(source, everyone.clone())));
        cases.iter_mut().for_each(|case| case.halt(Halt::Waiting));
    }
    let mut reads = BTreeMap::<_, Vec<_>>::new();
    for case in &cases {
        if let Some(Halt::Unread(source)) = &case.halted {
            reads.entry(source.clone()).or_default().push(case.uid().clone());
        }
    }
    steps.extend(reads.into_iter().map(|(source, waiters)| Step::read(source, waiters)));
    let homes = cases.iter().filter_map(|case| Some((case.uid().clone(), case.home?))).collect();
    Plan { steps, outcomes: cases.into_iter().map(Case::outcome).collect(), orphans, memory: Memory { homes } }
}

/// Any Service may have something on any load balancer, so nothing is planned until all have been read.
fn unread_foundations(facts: Facts<'_>) -> Vec<Source> {
    let unread = facts.settings.slots.iter().filter(|slot| !facts.observed.balancers.contains_key(&slot.id));
    unread.map(|slot| Source::Balancer(slot.id.clone())).collect()
}

impl<'a> World<'a> {
    fn new(facts: Facts<'a>) -> Self {
        let board = |slot: &'a crate::settings::Slot| {
            Board::new(slot, facts.observed.balancers.get(&slot.id).and_then(Option::as_ref))
        };
        Self {
            facts,
            boards: facts.settings.slots.iter().map(board).collect(),
            by_stem: facts.subjects.iter().map(|subject| (&subject.stem, &**subject)).collect(),
            being_written: facts.writing.values().flatten().collect(),
        }
    }

    fn is_writing(&self, resource: &ResourceId, uid: &Uid) -> bool {
        self.being_written.contains(uid) && self.writing.get(resource).is_some_and(|causes| causes.contains(uid))
    }

    fn is_writing_a_balancer_for(&self, uid: &Uid) -> bool {
        self.boards.iter().any(|board| self.is_writing(&board.slot.id, uid))
    }

    fn orphans(&self) -> BTreeSet<ResourceId> {
        let keys: HashSet<_> = self.subjects.iter().map(|subject| &subject.key).collect();
        let is_orphan = |users: Vec<Name>| !users.iter().any(|user| keys.contains(user));
        let addresses = self
            .observed
            .addresses
            .all()
            .filter(|address| ownership::users(self.settings, address).is_some_and(is_orphan));
        let holdings =
            self.boards.iter().flat_map(Board::holdings).filter(|(stem, _)| !self.by_stem.contains_key(stem));
        let rules = holdings.flat_map(|(_, holding)| &holding.rules).map(|rule| rule.id.clone());
        let is_unknown = |name| crate::names::stem_in(name).is_some_and(|stem| !self.by_stem.contains_key(&stem));
        let unused = self
            .boards
            .iter()
            .flat_map(|board| board.frontends().iter().filter(|frontend| board.users(&frontend.name).is_empty()));
        let frontends = unused.filter(|frontend| is_unknown(&frontend.name)).map(|frontend| frontend.id.clone());
        addresses.map(|address| address.id.clone()).chain(rules).chain(frontends).collect()
    }
}
