//! Takes in what steps have found.

use std::{collections::BTreeSet, sync::Arc};

use azure_ccm_arm::{Error, ResourceId};
use azure_ccm_vmset::{self as vmset, PoolChange, PoolOutcome, PoolTarget, Skip};
use tokio::{task::JoinError, time::Instant};

use super::{
    Engine, Written,
    azure::Found,
    holds::{Key, Party, Setback, Verb, is_refusal},
    inquiry::Inquiry,
    launch::{MEMBERS_AT_ONCE, Running},
};
use crate::{
    observed::Source,
    plan::{Batch, Step},
};

impl Engine {
    pub(super) fn take_in(&mut self, ended: Result<(ResourceId, Found), JoinError>) {
        let (lane, found) = match ended {
            Ok(ended) => ended,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // Only the runtime's shutdown cancels a step.
            Err(_) => return,
        };
        let Some(running) = self.lanes.remove(&lane) else { return };
        // Until what was written has been read, a plan could only ask for that read.
        let read_back = match &found {
            Found::Written(source, Ok(())) if running.holds_up.is_none() => {
                Some(Step::read(source.clone(), running.causes.clone()))
            }
            _ => None,
        };
        self.record(lane.clone(), running, found);
        match read_back {
            Some(read) => self.launch(lane.clone(), Key(Verb::Read, lane), read, false),
            None => _ = self.first_news.get_or_insert_with(Instant::now),
        }
    }

    fn record(&mut self, lane: ResourceId, running: Running, found: Found) {
        let (purpose, summary, took) = (running.purpose, running.summary.clone(), running.began.elapsed());
        let failed = match found {
            Found::Read(source, reading, pause) => {
                self.pause = self.pause.take().or(pause.map(|pause| (pause, Default::default())));
                return match reading {
                    Ok(reading) => {
                        if let Some((_, read)) = &mut self.pause {
                            read.insert(lane);
                        }
                        self.holds.clear(&running.key, &Party::All);
                        self.knowledge.take_in(source, reading, running.began, running.looks_twice);
                    }
                    Err(error) => self.read_failed(source, &running, &error),
                };
            }
            Found::Deleted(source) => {
                self.holds.succeeded(&running.key, Party::All, &running.causes);
                self.knowledge.deleted(source);
                false
            }
            Found::Written(source, outcome) => {
                self.knowledge.written(source, running.causes.clone());
                self.written(running, outcome.as_ref().err());
                outcome.is_err()
            }
            Found::Made(source, reading) => {
                self.knowledge.take_in(source, reading, Instant::now(), false);
                self.written(running, None);
                false
            }
            Found::Members(outcomes) => {
                self.knowledge.members_checked(running.began);
                match self.members_set(&running.key, outcomes) {
                    (false, false) => return,
                    (_, failed) => failed,
                }
            }
            Found::Detached { balancer, pools, outcome } => {
                self.knowledge.written(Source::Balancer(balancer), running.causes.clone());
                self.knowledge.forget_members(&pools);
                match &outcome {
                    Ok(true) => {
                        self.knowledge.observed.detached.extend(pools.into_iter().map(|pool| (pool, true)));
                        self.holds.succeeded(&running.key, Party::All, &running.causes);
                    }
                    Ok(false) => _ = self.holds.clear(&running.key, &Party::All),
                    Err(error) => self.member_failed(&running.key, Party::All, error, explain(&running, error)),
                }
                outcome.is_err()
            }
        };
        self.news.written.push(Written { purpose, summary, took, failed, is_repair: self.is_settled });
    }

    fn read_failed(&mut self, source: Source, running: &Running, error: &Error) {
        self.holds.failed(&running.key, Party::All, error, explain(running, error), &running.waiters);
        self.knowledge.refresh(source, None);
    }

    fn written(&mut self, running: Running, error: Option<&Error>) {
        let Running { key, causes, .. } = &running;
        let Some(error) = error else {
            if running.batch.is_none() || (causes.is_empty() && !running.is_inquiring) {
                return self.holds.succeeded(key, Party::All, causes);
            }
            self.holds.clear(key, &Party::All);
            return causes.iter().for_each(|uid| self.holds.succeeded(key, Party::Service(uid.clone()), &[]));
        };
        let reason = explain(&running, error);
        if is_refusal(error) {
            self.doubt_what_is_named(key, error);
        }
        match &running.batch {
            Some(batch) if is_refusal(error) && !causes.is_empty() => self.batch_refused(&running, batch, error),
            _ => {
                match self.inquiries.get_mut(key).filter(|_| running.is_inquiring && !is_refusal(error)) {
                    Some(inquiry) => inquiry.repeat(causes.clone()),
                    None if is_refusal(error) => drop(self.inquiries.remove(key)),
                    None => {}
                }
                self.holds.failed(key, Party::All, error, reason, causes);
            }
        }
    }

    fn doubt_what_is_named(&mut self, key: &Key, error: &Error) {
        let Some(fault) = error.fault() else { return };
        fault.named_ids().iter().filter(|id| **id != key.1).for_each(|id| self.knowledge.suspect(id));
        if fault.has_code("CannotDeleteLoadBalancerWithPrivateLinkService") {
            self.knowledge.suspect_links();
        }
        // A model may name a pool that shows no member.
        if let Some(Some(balancer)) = self.knowledge.observed.balancers.get(&key.1).filter(|_| key.0 == Verb::Delete) {
            let pools =
                balancer.properties.pools.iter().map(|pool| (key.1.child("backendAddressPools", &pool.name), false));
            self.knowledge.observed.detached.extend(pools);
        }
    }

    /// Suspects first the Services that the error names, and else splits the batch.
    fn batch_refused(&mut self, running: &Running, batch: &Batch, error: &Error) {
        let Running { key, causes, .. } = running;
        let mut named = batch.concerned_with(&error.fault().map(azure_ccm_arm::Fault::named_ids).unwrap_or_default());
        named.retain(|uid| causes.contains(uid));
        let inquiry = self.inquiries.get_mut(key);
        let (blamed, setback) = match inquiry {
            _ if causes.len() == 1 => (causes.clone(), Setback::OwnRefusal),
            inquiry if (1..causes.len()).contains(&named.len()) => {
                if let Some(inquiry) = inquiry {
                    inquiry.repeat(causes.iter().filter(|uid| !named.contains(uid)).cloned().collect());
                }
                (named, Setback::OwnRefusal)
            }
            Some(inquiry) => (if inquiry.split(causes) { Vec::new() } else { causes.clone() }, Setback::Refusal),
            None => return drop(self.inquiries.insert(key.clone(), Inquiry::open(causes, batch.exists()))),
        };
        let reason: Arc<str> = format!("Azure refuses its change of {}: {error}", key.1.name()).into();
        for uid in blamed {
            self.holds.refused(key, Party::Service(uid), setback, Arc::clone(&reason), &[]);
        }
    }

    /// Gives whether anything was written, and whether anything failed.
    fn members_set(&mut self, key: &Key, outcomes: Vec<(PoolChange, vmset::Result<PoolOutcome>)>) -> (bool, bool) {
        let (count, mut wrote, mut failed) = (outcomes.len(), false, false);
        let mut balancers = BTreeSet::new();
        for (change, outcome) in outcomes {
            let party = Party::Member(change.target.clone());
            let reason = |why: &dyn std::fmt::Display| -> Arc<str> {
                format!("cannot set the pools of {}: {why}", change.target.id()).into()
            };
            let (reason, is_told) = match &outcome {
                Ok(PoolOutcome::Skipped(skip)) => {
                    self.holds.refused(key, party, Setback::OwnRefusal, reason(skip), &[]);
                    (reason(skip), matches!(skip, Skip::FailedInterface | Skip::OnOtherLoadBalancer))
                }
                // A machine that Azure does not show has not thereby left: the 404 may be false.
                Err(error) => {
                    self.member_failed(key, party, error, reason(error));
                    failed |= matches!(error, vmset::Error::Azure(_));
                    (reason(error), matches!(error, vmset::Error::Azure(error) if is_refusal(error)))
                }
                Ok(_) => {
                    wrote |= matches!(outcome, Ok(PoolOutcome::Written));
                    balancers.extend(
                        change.join.iter().map(|pool| &pool.id).chain(&change.leave).filter_map(ResourceId::parent),
                    );
                    self.holds.clear(key, &party);
                    self.note_membership(change);
                    continue;
                }
            };
            let is_its =
                |node: &&crate::Node| node.machine.found().is_some_and(|machine| machine.vm() == change.target.id());
            if is_told {
                self.news.node_failures.extend(
                    self.nodes.iter().flatten().find(is_its).map(|node| (Arc::clone(&node.name), reason.to_string())),
                );
            }
        }
        balancers
            .into_iter()
            .filter(|_| wrote)
            .for_each(|balancer| self.knowledge.refresh(Source::Balancer(balancer), None));
        // Checking costs lists, whatever the number of machines, so it goes in larger steps than writing does.
        self.members_at_once = if wrote || count < MEMBERS_AT_ONCE { MEMBERS_AT_ONCE } else { count * 8 };
        (wrote, failed)
    }

    fn note_membership(&mut self, PoolChange { target, join, leave }: PoolChange) {
        let memberships = &mut self.knowledge.observed.memberships;
        if !join.is_empty() {
            // A machine that joins takes its model along.
            let has_left = |known: &Vec<(ResourceId, bool)>| known.iter().any(|(_, is_in)| !is_in);
            memberships.retain(|target, known| !matches!(target, PoolTarget::Model(_)) || !has_left(known));
        }
        let known = memberships.entry(target).or_default();
        for (pool, is_in) in
            join.into_iter().map(|pool| (pool.id, true)).chain(leave.into_iter().map(|pool| (pool, false)))
        {
            known.retain(|(other, _)| *other != pool);
            known.push((pool, is_in));
        }
    }

    fn member_failed(&mut self, key: &Key, party: Party, error: &vmset::Error, reason: Arc<str>) {
        match error {
            vmset::Error::Azure(error) => self.holds.failed(key, party, error, reason, &[]),
            _ => self.holds.refused(key, party, Setback::OwnRefusal, reason, &[]),
        }
    }
}

fn explain(running: &Running, error: &dyn std::fmt::Display) -> Arc<str> {
    tracing::warn!(step = running.summary, %error, "A step failed");
    let what = running.summary.split_once(" for ").map_or(running.summary.as_str(), |(what, _)| what);
    format!("cannot {what}: {error}").into()
}
