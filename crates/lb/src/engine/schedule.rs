//! Picks the steps that start now: one for each resource, the most urgent first, and none that is backing off.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{Kind, ResourceId};
use azure_ccm_vmset::PoolChange;
use tokio::time::Instant;

use super::{
    Engine,
    holds::{Key, Party, Verb},
};
use crate::{
    Uid,
    observed::Source,
    plan::{Action, Body, Step, Urgency},
};

/// Ten seconds of Azure's write rate, so that a load balancer's write behind them in the budget's queue keeps its patience.
pub(super) const ADDRESSES_AT_ONCE: usize = 100;

/// The machines are one lane, which no resource has.
pub(super) fn members_key() -> Key {
    Key(Verb::Members, ResourceId::default())
}

/// A step's lane, and its key.
fn place(action: &Action) -> (ResourceId, Key) {
    let whole = |verb, id: ResourceId| (id.clone(), Key(verb, id));
    match action {
        Action::Read(source) => whole(Verb::Read, source.path()),
        Action::Put(put) => (
            put.resource.path(),
            Key(if matches!(*put.body, Body::Pool(_)) { Verb::PutPool } else { Verb::Put }, put.id.clone()),
        ),
        Action::Batch(batch) => whole(Verb::Batch, batch.resource().path()),
        Action::Delete { resource, .. } => whole(Verb::Delete, resource.path()),
        Action::Migrate { balancer, .. } => whole(Verb::Put, balancer.clone()),
        Action::Members { .. } => (members_key().1, members_key()),
        Action::Detach { balancer, .. } => (members_key().1, Key(Verb::Members, balancer.clone())),
    }
}

/// What one turn has found so far.
#[derive(Default)]
struct Round {
    failures: HashMap<Uid, Arc<str>>,
    unread: HashSet<ResourceId>,
    /// Load balancers that a write is waiting for.
    reserved: HashSet<ResourceId>,
    keeps_pause: bool,
}

impl Engine {
    /// Gives what each Service that waits for a failed step is to be told.
    pub(super) fn start(&mut self, planned: Vec<Step>) -> HashMap<Uid, Arc<str>> {
        let mut round = Round { unread: self.knowledge.unread_writes().into_keys().collect(), ..Round::default() };
        let planned = self.put_off_second_looks(planned);
        let mut steps: Vec<_> = self.knowledge.reads().chain(planned).map(|step| (place(&step.action), step)).collect();
        steps.sort_by_cached_key(|((lane, key), step)| {
            (key.0 != Verb::Read, step.urgency, !self.is_balancer(lane), self.last_started.get(key).copied())
        });
        self.has_urgent_step = steps.iter().any(|(_, step)| step.urgency == Urgency::Urgent);
        self.inquiries.retain(|inquired, _| steps.iter().any(|((_, key), _)| key == inquired));
        for ((lane, key), step) in steps {
            self.consider(lane, key, step, &mut round);
        }
        let is_writing_a_balancer =
            self.lanes.iter().any(|(lane, running)| running.is_write() && self.is_balancer(lane));
        self.pause.take_if(|_| !round.keeps_pause && !is_writing_a_balancer);
        self.wake_at = self.holds.sweep().map_or(self.wake_at, |next| next.min(self.wake_at));
        round.failures
    }

    fn put_off_second_looks(&mut self, mut planned: Vec<Step>) -> Vec<Step> {
        let unconfirmed = &self.knowledge.observed.unconfirmed;
        let due = |step: &Step| match &step.action {
            Action::Read(source) => unconfirmed.get(&source.path()).copied().filter(|due| *due > Instant::now()),
            _ => None,
        };
        let first = planned.iter().filter_map(due).min();
        planned.retain(|step| due(step).is_none());
        self.awaits_second_look = first.is_some();
        self.wake_at = first.map_or(self.wake_at, |first| first.min(self.wake_at));
        planned
    }

    pub(super) fn is_balancer(&self, lane: &ResourceId) -> bool {
        self.settings.slots.iter().any(|slot| slot.id == *lane)
    }

    fn consider(&mut self, lane: ResourceId, key: Key, mut step: Step, round: &mut Round) {
        let is_balancer_write = key.0 != Verb::Read && self.is_balancer(&lane);
        let whole = self.holds.want(&key, &Party::All).map(|hold| (hold.is_on(), hold.is_brief(), hold.reason.clone()));
        if let Some((_, _, Some(reason))) = &whole {
            round.failures.extend(step.causes.iter().chain(&step.waiters).map(|uid| (uid.clone(), Arc::clone(reason))));
        }
        let has_work = self.drop_held_parts(&key, &mut step, round);
        if let Some((true, is_brief, _)) = whole {
            round.keeps_pause |= is_balancer_write && is_brief;
            return;
        }
        if !has_work {
            return;
        }
        if let Action::Detach { balancer, .. } = &step.action {
            step.holds_up = Some(balancer.clone());
        }
        let is_held_up =
            is_balancer_write && self.lanes.values().any(|running| running.holds_up.as_ref() == Some(&lane));
        // A detachment needs joins to go on, and must not be waited for with them paused.
        round.keeps_pause |= is_balancer_write && !is_held_up;
        let is_taken =
            |id: &ResourceId| self.lanes.contains_key(id) || round.unread.contains(id) || round.reserved.contains(id);
        let is_blocked = if key.0 == Verb::Read {
            self.lanes.contains_key(&lane)
        } else {
            is_taken(&lane) || is_held_up || step.holds_up.as_ref().is_some_and(is_taken)
        };
        if is_balancer_write {
            round.reserved.insert(lane.clone());
        }
        let is_address = lane.kind() == Some(Kind::PublicIPAddress) && step.urgency != Urgency::Urgent;
        if is_blocked || (is_address && self.lanes.len() >= ADDRESSES_AT_ONCE) {
            return;
        }
        if is_balancer_write && !self.is_read_under_pause(&lane) {
            return self.read_under_pause(lane, step, round);
        }
        self.launch(lane, key, step, false);
    }

    /// Tells the Services whose parts are backing off, and gives whether anything is left to do.
    fn drop_held_parts(&mut self, key: &Key, step: &mut Step, round: &mut Round) -> bool {
        match &mut step.action {
            Action::Batch(batch) => {
                let mut has_work = batch.needs_upkeep();
                for uid in &step.causes {
                    let hold = self.holds.want(key, &Party::Service(uid.clone()));
                    round
                        .failures
                        .extend(hold.and_then(|hold| hold.reason.clone()).map(|reason| (uid.clone(), reason)));
                    has_work |= hold.is_none_or(|hold| !hold.is_on());
                }
                has_work
            }
            Action::Members { changes, .. } => {
                let mut reason = None;
                let mut is_due = |change: &PoolChange| {
                    let hold = self.holds.want(key, &Party::Member(change.target.clone()));
                    reason = reason.take().or_else(|| hold?.reason.clone());
                    hold.is_none_or(|hold| !hold.is_on()).then_some(hold.is_some())
                };
                // Machines that failed before go last, so that they never crowd out the others.
                let mut due: Vec<_> = changes.drain(..).filter_map(|change| Some((is_due(&change)?, change))).collect();
                due.sort_by_key(|(has_failed, _)| *has_failed);
                if let Some(reason) = reason.filter(|_| due.iter().all(|(has_failed, _)| *has_failed)) {
                    round.failures.extend(step.waiters.iter().map(|uid| (uid.clone(), Arc::clone(&reason))));
                }
                changes.extend(due.into_iter().map(|(_, change)| change));
                !changes.is_empty()
            }
            _ => true,
        }
    }

    /// Each join changes a load balancer's ETag, scale sets' own too. So joins are held up, and it is read just before it is written.
    fn is_read_under_pause(&self, balancer: &ResourceId) -> bool {
        !self.settings.pools_by_nic()
            || !self.knowledge.is_present(&Source::Balancer(balancer.clone()))
            || self.pause.as_ref().is_some_and(|(_, read)| read.contains(balancer))
    }

    fn read_under_pause(&mut self, lane: ResourceId, write: Step, round: &mut Round) {
        let (key, waiters) = (Key(Verb::Read, lane.clone()), [write.causes, write.waiters].concat());
        if let Some(hold) = self.holds.want(&key, &Party::All).filter(|hold| hold.is_on()) {
            round.failures.extend(
                hold.reason.iter().flat_map(|reason| waiters.iter().map(|uid| (uid.clone(), Arc::clone(reason)))),
            );
            return;
        }
        // One read at a time asks for the pause, since a second would wait for the first's to end.
        if self.pause.is_some()
            || !self.lanes.keys().any(|other| self.is_balancer(other) && !self.lanes[other].is_write())
        {
            let step = Step {
                urgency: write.urgency.min(Urgency::Normal),
                ..Step::read(Source::Balancer(lane.clone()), waiters)
            };
            self.launch(lane, key, step, self.pause.is_none());
        }
    }
}
