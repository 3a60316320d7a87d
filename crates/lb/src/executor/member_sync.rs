//! Has machines and scale set models join and leave NIC-based pools. Each is a write of its own, and none waits for another.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use azure_ccm_arm::ResourceId;
use azure_ccm_vmset::{self as vmset, PoolChange, PoolOutcome, PoolOutcomes, PoolTarget, Skip, Write};
use futures::{StreamExt, stream::SelectAll};
use tokio::time::Instant;

use super::{
    azure::Azure,
    backoff::{Attempts, Reason, is_refusal},
    timers::Timers,
};
use crate::{Failure, FailureKind, diff::backend_pool::PoolsDiff};

/// A change counts as hanging once neither it nor any that was started before it has ended for this long.
const MAX_SILENCE: Duration = Duration::from_mins(2);
/// How long after its retry was due a failed change that is no longer wanted is remembered.
const WITHDRAWN_MEMORY: Duration = Duration::from_mins(5);

#[derive(Default)]
pub(super) struct MemberSync {
    /// What is left to do.
    wanted: BTreeMap<PoolTarget, PoolChange>,
    /// Pools that everything is to leave. Their documents show what is left, so `confirmed` does not count for them.
    detaching: HashSet<ResourceId>,
    /// Whether each target was last found in a pool or out of it. A pool lists NICs, not VMs, and no models at all.
    confirmed: HashMap<PoolTarget, Vec<(ResourceId, bool)>>,
    in_flight: HashMap<PoolTarget, InFlight>,
    /// For each target, the change that was attempted and its backoff.
    attempts: HashMap<PoolTarget, (PoolChange, Attempts)>,
    /// The same for failed changes that are no longer wanted. A leave that is wanted again goes on waiting. Any other change is
    /// tried at once, since a new Service may wait for it, and goes on with this backoff if it fails too.
    withdrawn: HashMap<PoolTarget, (PoolChange, Attempts)>,
    outcomes: SelectAll<PoolOutcomes<'static>>,
    /// For the changes that were started at each time, when one of them last ended. Later ones may be queued behind them.
    last_outcomes: BTreeMap<Instant, Instant>,
}

struct InFlight {
    change: PoolChange,
    began: Instant,
    is_hanging: bool,
    /// Confirmations were forgotten meanwhile, and what this write finds may be older than the reason for that.
    is_outdated: bool,
}

/// A change of one target that has ended.
pub(super) struct MemberOutcome {
    pub(super) change: PoolChange,
    pub(super) took: Duration,
    /// The target is now as the change asks.
    pub(super) is_done: bool,
    /// A write was sent to make the change.
    pub(super) is_written: bool,
    /// Azure answered with an error.
    pub(super) has_failed: bool,
    /// What the target's Node is to be told.
    pub(super) warning: Option<Failure>,
}

pub(super) fn pools_in(change: &PoolChange) -> impl Iterator<Item = &ResourceId> {
    change.join.iter().map(|pool| &pool.id).chain(&change.leave)
}

fn failure(target: &PoolTarget, why: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Azure, format!("cannot set the pools of {}: {why}", target.id()))
}

fn hanging(target: &PoolTarget) -> Failure {
    failure(target, "Azure has not finished its update in two minutes; look at the VM's agent and extensions")
}

impl MemberSync {
    pub(super) fn set_wanted(&mut self, diff: &PoolsDiff) {
        let detaching: HashSet<_> = diff.detaching.keys().cloned().collect();
        let detached_before = std::mem::replace(&mut self.detaching, detaching);
        // A NIC leaves under its own id and joins under its machine's, so a leave does not undo the join's confirmation.
        let turned: HashSet<_> = detached_before.symmetric_difference(&self.detaching).cloned().collect();
        if !turned.is_empty() {
            self.forget_pools(|pool| turned.contains(pool));
        }
        self.wanted.clear();
        for change in diff.memberships.values() {
            let mut change = change.clone();
            let known = self.confirmed.get(&change.target).map_or(&[][..], Vec::as_slice);
            let is_known =
                |pool: &ResourceId, is_in: bool| known.iter().any(|(id, state)| id == pool && *state == is_in);
            change.join.retain(|pool| !is_known(&pool.id, true));
            change.leave.retain(|pool| self.detaching.contains(pool) || !is_known(pool, false));
            if !change.join.is_empty() || !change.leave.is_empty() {
                self.wanted.insert(change.target.clone(), change);
            }
        }
        // While the references to a pool are read anew, its leavers drop out of the diff, and have failed none the less.
        let is_unread = |change: &PoolChange| {
            change.leave.iter().any(|pool| diff.reads.contains(&crate::actual::Query::PoolReferences(pool.clone())))
        };
        let is_wanted = |change: &PoolChange| self.wanted.get(&change.target) == Some(change);
        let unwanted = self.attempts.extract_if(|_, (change, _)| !is_wanted(change) && !is_unread(change));
        self.withdrawn.extend(unwanted.filter(|(_, (_, attempts))| attempts.failure().is_some()));
        self.withdrawn.retain(|_, (_, attempts)| attempts.retry_at().elapsed() < WITHDRAWN_MEMORY);
        self.attempts.extend(self.withdrawn.extract_if(|_, (change, _)| change.join.is_empty() && is_wanted(change)));

        // Thousands of joins may be queued for a pool that is now to be emptied, or leaves for one that is needed again.
        let is_joined = |pool: &&ResourceId| {
            diff.memberships.values().flat_map(|change| &change.join).any(|joined| joined.id == **pool)
        };
        let needed_again: Vec<_> = detached_before.difference(&self.detaching).filter(is_joined).collect();
        let is_unwanted = |running: &InFlight| {
            let change = &running.change;
            let is_still_wanted = |pool: &vmset::Pool| {
                diff.memberships.get(&change.target).is_some_and(|wanted| wanted.join.contains(pool))
            };
            change.join.iter().any(|pool| self.detaching.contains(&pool.id) && !is_still_wanted(pool))
                || change.leave.iter().any(|pool| needed_again.contains(&pool))
        };
        if self.in_flight.values().any(|running| !running.is_hanging && is_unwanted(running)) {
            self.outcomes.clear();
            self.in_flight.clear();
        }
    }

    /// The changes that can start now. While a pool `awaits_refresh`, it still shows the members that have left it.
    pub(super) fn due(&self, timers: &mut Timers, awaits_refresh: bool) -> Vec<PoolChange> {
        let idle = self.wanted.values().filter(|change| !self.in_flight.contains_key(&change.target));
        let is_due = |change: &&PoolChange| match self.attempts.get(&change.target) {
            Some((_, attempts)) if attempts.repeats() > 0 && awaits_refresh && change.join.is_empty() => false,
            Some((_, attempts)) => timers.is_due(attempts.retry_at()),
            None => true,
        };
        idle.filter(is_due).cloned().collect()
    }

    pub(super) fn start(&mut self, azure: &Azure, changes: Vec<PoolChange>, write: Write) {
        let began = Instant::now();
        for change in &changes {
            let running = InFlight { change: change.clone(), began, is_hanging: false, is_outdated: false };
            self.in_flight.insert(change.target.clone(), running);
        }
        self.outcomes.push(azure.registry.change_pools(changes, write));
    }

    /// Backs off from a change that the guard has refused.
    pub(super) fn refused(&mut self, change: PoolChange, failure: Failure) {
        let before = self.attempts.get(&change.target).map(|(_, attempts)| attempts);
        let attempts = Attempts::after_refusal(before, Reason::Refused, failure);
        self.attempts.insert(change.target.clone(), (change, attempts));
    }

    /// Waits for a change to end. It loses nothing if it is cancelled, and gives `None` at once if none runs.
    pub(super) async fn next(&mut self) -> Option<MemberOutcome> {
        let (target, outcome) = self.outcomes.next().await?;
        let InFlight { change, began, is_outdated, .. } = self.in_flight.remove(&target)?;
        self.last_outcomes.insert(began, Instant::now());
        // A change that needs no write says nothing of whether writes still fail.
        let withdrawn = match outcome {
            Ok(PoolOutcome::Unchanged) => None,
            _ => self.withdrawn.remove(&target).filter(|_| outcome.is_err()),
        };
        let before = self.attempts.remove(&target).or(withdrawn).map(|(_, attempts)| attempts);
        let mut warning = None;
        let attempts = match &outcome {
            Ok(PoolOutcome::Skipped(skip)) => {
                let failure = failure(&target, skip);
                if matches!(skip, Skip::FailedInterface | Skip::OnOtherLoadBalancer) {
                    warning = Some(failure.clone());
                }
                Some(Attempts::after_refusal(before.as_ref(), Reason::Refused, failure))
            }
            Ok(done) => self.succeeded(&change, *done, before.as_ref(), is_outdated),
            Err(vmset::Error::Azure(error)) => {
                let failure =
                    Failure { code: error.fault().map(|fault| fault.code.clone()), ..failure(&target, error) };
                if is_refusal(error) {
                    warning = Some(failure.clone());
                }
                Some(Attempts::after_error(before.as_ref(), error, failure))
            }
            // A machine that Azure does not show has not thereby left: the 404 may be false.
            Err(error) => Some(Attempts::after_refusal(before.as_ref(), Reason::Refused, failure(&target, error))),
        };
        self.attempts.extend(attempts.map(|attempts| (target, (change.clone(), attempts))));
        Some(MemberOutcome {
            change,
            took: began.elapsed(),
            is_done: matches!(outcome, Ok(done) if !matches!(done, PoolOutcome::Skipped(_))),
            is_written: matches!(outcome, Ok(PoolOutcome::Written)),
            has_failed: matches!(outcome, Err(vmset::Error::Azure(_))),
            warning,
        })
    }

    fn succeeded(
        &mut self,
        change: &PoolChange,
        outcome: PoolOutcome,
        before: Option<&Attempts>,
        is_outdated: bool,
    ) -> Option<Attempts> {
        let target = &change.target;
        let undone = || failure(target, "it keeps showing in a pool that it has left");
        // A write for several pools may have done only what was possible. Asking again tells.
        let may_be_partial = outcome == PoolOutcome::Written && !change.join.is_empty() && pools_in(change).count() > 1;
        if is_outdated || (may_be_partial && before.is_none_or(|before| before.repeats() == 0)) {
            return Some(Attempts::after_success(before, 1, undone));
        }
        if self.wanted.get(target) == Some(change) {
            self.wanted.remove(target);
        }
        if !change.join.is_empty() {
            // When a VM joins a pool, its scale set's model may join too, so no model counts as confirmed to have left.
            let is_left_model = |target: &PoolTarget, known: &[(ResourceId, bool)]| {
                matches!(target, PoolTarget::Model(_)) && known.iter().any(|(_, is_in)| !is_in)
            };
            if !matches!(target, PoolTarget::Model(_)) && outcome == PoolOutcome::Written {
                self.confirmed.retain(|other, known| !is_left_model(other, known));
            }
        }
        let known = self.confirmed.entry(target.clone()).or_default();
        known.retain(|(pool, _)| pools_in(change).all(|changed| changed != pool));
        known.extend(change.join.iter().map(|pool| (pool.id.clone(), true)));
        known.extend(change.leave.iter().map(|pool| (pool.clone(), false)));
        // The pool's document may go on showing the member until it is read again.
        change
            .leave
            .iter()
            .any(|pool| self.detaching.contains(pool))
            .then(|| Attempts::after_success(before, 0, undone))
    }

    /// Gives the targets that have just come to count as hanging, each with what its Node is to be told.
    pub(super) fn note_hanging(&mut self, timers: &mut Timers) -> Vec<(PoolTarget, Failure)> {
        let mut newly_hanging = Vec::new();
        self.last_outcomes.retain(|_, ended| ended.elapsed() <= MAX_SILENCE);
        for (target, running) in self.in_flight.iter_mut().filter(|(_, running)| !running.is_hanging) {
            let earlier = self.last_outcomes.range(..=running.began).map(|(_, ended)| *ended);
            let silent_since = earlier.fold(running.began, Instant::max);
            if timers.is_due(silent_since + MAX_SILENCE) {
                running.is_hanging = true;
                newly_hanging.push((target.clone(), hanging(target)));
            }
        }
        newly_hanging
    }

    pub(super) fn stuck_leavers(&self) -> HashSet<PoolTarget> {
        let failed =
            self.attempts.values().filter(|(_, attempts)| attempts.failure().is_some()).map(|(change, _)| change);
        let hanging = self.in_flight.values().filter(|running| running.is_hanging).map(|running| &running.change);
        failed.chain(hanging).filter(|change| !change.leave.is_empty()).map(|change| change.target.clone()).collect()
    }

    /// Whether any change runs that does not hang.
    pub(super) fn is_busy(&self) -> bool {
        self.in_flight.values().any(|running| !running.is_hanging)
    }

    /// How many changes run.
    pub(super) fn len(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether a machine is joining a pool of this load balancer, and does not hang.
    pub(super) fn is_joining(&self, load_balancer: &ResourceId) -> bool {
        let running = self.in_flight.values().filter(|running| !running.is_hanging);
        running.flat_map(|running| &running.change.join).any(|pool| pool.id.is_within(load_balancer))
    }

    /// Whether a change of this pool runs, or is to be tried, that has not failed so far.
    pub(super) fn is_progressing(&self, pool: &ResourceId) -> bool {
        let mut changes = self.wanted.values().filter(|change| pools_in(change).any(|changed| changed == pool));
        changes.any(|change| self.failure_of(&change.target).is_none())
    }

    /// Why a target cannot join or leave this pool.
    pub(super) fn failure_in(&self, pool: &ResourceId) -> Option<Failure> {
        let mut changes = self.wanted.values().filter(|change| pools_in(change).any(|changed| changed == pool));
        changes.find_map(|change| self.failure_of(&change.target))
    }

    fn failure_of(&self, target: &PoolTarget) -> Option<Failure> {
        if self.in_flight.get(target).is_some_and(|running| running.is_hanging) {
            return Some(hanging(target));
        }
        self.attempts.get(target)?.1.failure().cloned()
    }

    /// Whether a VM or a scale set model is confirmed to be in this pool.
    pub(super) fn has_confirmed_join(&self, pool: &ResourceId) -> bool {
        self.confirmed.values().flatten().any(|(id, is_in)| *is_in && id == pool)
    }

    /// As [`Self::has_confirmed_join`], without the models, which carry no traffic.
    pub(super) fn has_confirmed_machine(&self, pool: &ResourceId) -> bool {
        let machines = self.confirmed.iter().filter(|(target, _)| matches!(target, PoolTarget::Machine(_)));
        machines.flat_map(|(_, known)| known).any(|(id, is_in)| *is_in && id == pool)
    }

    /// Ends a target's backoff. Gives whether it had one.
    pub(super) fn retry_now(&mut self, target: &PoolTarget) -> bool {
        self.withdrawn.remove(target);
        self.attempts.remove(target).is_some()
    }

    pub(super) fn forget_target(&mut self, target: &PoolTarget) {
        self.confirmed.remove(target);
        self.withdrawn.remove(target);
        self.attempts.remove(target);
        if let Some(running) = self.in_flight.get_mut(target) {
            running.is_outdated = true;
        }
    }

    /// Has the members of these pools checked again.
    pub(super) fn forget_pools(&mut self, is_forgotten: impl Fn(&ResourceId) -> bool) {
        self.confirmed.retain(|_, known| {
            known.retain(|(pool, _)| !is_forgotten(pool));
            !known.is_empty()
        });
        for running in self.in_flight.values_mut() {
            running.is_outdated |= pools_in(&running.change).any(&is_forgotten);
        }
    }
}
