//! Turns a step that may start into work, and starts it.

use std::time::Duration;

use azure_ccm_arm::{Call, Priority, ResourceId};
use tokio::time::Instant;

use super::{
    Engine, Purpose,
    azure::Work,
    holds::{Key, Party, Setback, Verb},
};
use crate::{
    Uid,
    observed::Source,
    plan::{Action, Batch, Body, Step, Urgency},
};

/// A few machines join first, so that an address can be published while the rest follow.
const FIRST_MEMBERS: usize = 5;

/// A Node that joins meanwhile waits for this many.
pub(super) const MEMBERS_AT_ONCE: usize = 200;

/// A write that has waited this long for the budget is planned anew, so that nothing stale is sent.
const MAX_QUEUE_WAIT: Duration = Duration::from_secs(15);

pub(super) struct Running {
    pub(super) key: Key,
    pub(super) causes: Vec<Uid>,
    pub(super) waiters: Vec<Uid>,
    /// Kept so that a refusal can be traced.
    pub(super) batch: Option<Batch>,
    pub(super) is_inquiring: bool,
    /// It is a read that asks again before it believes a 404.
    pub(super) looks_twice: bool,
    pub(super) purpose: Purpose,
    pub(super) summary: String,
    pub(super) began: Instant,
    pub(super) holds_up: Option<ResourceId>,
}

impl Running {
    pub(super) fn is_write(&self) -> bool {
        self.key.0 != Verb::Read
    }
}

impl Engine {
    /// The Services to put in a batch, and whether that is to find a culprit. Those that were refused before are never
    /// mixed with others.
    fn choose(&mut self, key: &Key, step: &Step) -> (Vec<Uid>, bool) {
        let (mut fresh, mut refused, mut culprits, mut repeated) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for uid in step.causes.iter().filter(|uid| self.inquiries.get(key).is_none_or(|inquiry| !inquiry.covers(uid))) {
            match self.holds.want(key, &Party::Service(uid.clone())) {
                Some(hold) if hold.is_on() && hold.setback == Setback::Repeat => repeated.push(uid.clone()),
                Some(hold) if hold.is_on() => {}
                Some(hold) if hold.setback == Setback::Refusal => refused.push(uid.clone()),
                Some(hold) if hold.setback == Setback::OwnRefusal => culprits.push((hold.until, uid.clone())),
                _ => fresh.push(uid.clone()),
            }
        }
        // They call for no write, but go along with one: a change that takes two Services would never be made by turns.
        if !fresh.is_empty() {
            fresh.extend(repeated);
        }
        if fresh.is_empty() || step.urgency != Urgency::Urgent {
            if let Some(batch) = self.inquiries.get_mut(key).and_then(|inquiry| inquiry.next(&step.causes)) {
                return (batch, true);
            }
            self.inquiries.remove(key);
        }
        let culprit = culprits.into_iter().min().map(|(_, uid)| uid).into_iter().collect();
        ([fresh, refused, culprit].into_iter().find(|batch| !batch.is_empty()).unwrap_or_default(), false)
    }

    pub(super) fn launch(&mut self, lane: ResourceId, key: Key, step: Step, pauses: bool) {
        let (causes, is_inquiring) =
            if key.0 == Verb::Batch { self.choose(&key, &step) } else { (step.causes.clone(), false) };
        let (mut batch, mut waiters, mut purpose) = (None, step.waiters, Purpose::Services);
        let work = match step.action {
            Action::Read(source) => {
                waiters.extend(self.knowledge.began_reading(&source));
                Work::Read { is_expected: self.knowledge.expects(&source), source, pauses }
            }
            Action::Put(put) => {
                purpose = match &*put.body {
                    Body::Pool(pool)
                        if self.settings.is_multiple() && !pool.name.starts_with(&self.settings.cluster) =>
                    {
                        Purpose::Endpoints
                    }
                    Body::Pool(_) => Purpose::Nodes,
                    Body::Link(_) | Body::Subnet(_) => Purpose::Link,
                    _ => purpose,
                };
                Work::Put(put)
            }
            Action::Batch(all) => {
                let put = batch.insert(all).put(&step.causes, &causes);
                self.note_new_pools(&lane, &put.body);
                Work::Put(put)
            }
            Action::Delete { resource, precondition, dependents } => {
                purpose = if matches!(resource, Source::Link(_)) { Purpose::LinkRemoval } else { purpose };
                Work::Delete { resource, precondition, dependents }
            }
            Action::Migrate { balancer, pools } => {
                purpose = Purpose::Migration;
                Work::Migrate { balancer, pools }
            }
            Action::Members { mut changes, awaited } => {
                purpose = Purpose::Nodes;
                let is_first = awaited && self.members_at_once == 0;
                changes.truncate(if is_first { FIRST_MEMBERS } else { self.members_at_once.max(MEMBERS_AT_ONCE) });
                for pool in changes.iter().flat_map(|change| &change.join) {
                    self.knowledge.observed.detached.remove(&pool.id);
                }
                Work::Members(changes)
            }
            Action::Detach { balancer, pools, mut members } => {
                (purpose, self.members_at_once) = (Purpose::Detachment, 0);
                let is_last = members.len() <= MEMBERS_AT_ONCE;
                members.truncate(MEMBERS_AT_ONCE);
                Work::Detach { balancer, pools, members, is_last }
            }
        };
        let (summary, looks_twice) =
            (self.describe(&work, &causes), matches!(work, Work::Read { is_expected: true, .. }));
        let priority = match (step.urgency, &work) {
            (Urgency::Urgent, _) => Priority::Urgent,
            (Urgency::Bulk, Work::Read { source: Source::Addresses(_) | Source::Links(_), .. }) => Priority::Background,
            _ => Priority::Normal,
        };
        let (azure, call, its_lane) = (
            self.azure.clone(),
            Call::new(priority).max_queue_wait(MAX_QUEUE_WAIT).because(summary.as_str()),
            lane.clone(),
        );
        self.tasks.spawn(async move { (its_lane, Box::pin(azure.perform(work, call)).await) });
        let began = Instant::now();
        if self.is_balancer(&lane) {
            self.last_started.insert(key.clone(), began);
        }
        self.lanes.insert(
            lane,
            Running {
                key,
                causes,
                waiters,
                batch,
                is_inquiring,
                looks_twice,
                purpose,
                summary,
                began,
                holds_up: step.holds_up,
            },
        );
    }

    fn note_new_pools(&mut self, balancer: &ResourceId, body: &Body) {
        if let Body::Balancer(document) = body {
            let new = document.properties.pools.iter().filter(|pool| pool.id == ResourceId::default());
            self.knowledge
                .observed
                .made_pools
                .extend(new.map(|pool| balancer.child("backendAddressPools", &pool.name)));
        }
    }

    /// For the audit log.
    fn describe(&self, work: &Work, causes: &[Uid]) -> String {
        const NAMED: usize = 10;
        let short = |id: &ResourceId| {
            id.as_str().rsplit_once("/Microsoft.Network/").map_or(id.as_str(), |(_, rest)| rest).to_owned()
        };
        let what = match work {
            Work::Read { source, .. } => return format!("read {}", short(&source.path())),
            Work::Put(put) => format!("write {}", short(&put.id)),
            Work::Delete { resource, dependents, .. } if dependents.is_empty() => {
                format!("delete {}", short(&resource.path()))
            }
            Work::Delete { resource, .. } => format!("disconnect {}", short(&resource.path())),
            Work::Migrate { balancer, .. } => format!("migrate the pools of {}", short(balancer)),
            Work::Members(changes) => format!("set the pools of {} machines and models", changes.len()),
            Work::Detach { balancer, .. } => format!("empty the pools of {}", short(balancer)),
        };
        let named =
            self.subjects.iter().filter(|subject| causes.iter().take(NAMED).any(|uid| *uid == subject.service.uid));
        let names = named.map(|subject| subject.key.as_str()).collect::<Vec<_>>().join(", ");
        match causes.len() {
            0 => what,
            1..=NAMED => format!("{what} for {names}"),
            count => format!("{what} for {names} and {} more", count - NAMED),
        }
    }
}
