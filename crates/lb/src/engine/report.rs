//! What the engine tells its caller.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Engine;
use crate::{Notice, Service, Uid, plan::Outcome};

/// What one turn has to tell.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Turn {
    /// One for each Service.
    pub reports: Vec<Report>,
    /// The writes that have ended since the last turn.
    pub written: Vec<Written>,
    /// Nodes, by name, that have just failed to join or leave a pool, and why.
    pub node_failures: Vec<(Arc<str>, String)>,
    /// How many resources look like ours and match no Service.
    pub orphans: usize,
}

/// Where one Service stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The Service as it was judged.
    pub service: Arc<Service>,
    /// How far it has got.
    pub standing: Standing,
    /// What stops it, with the remedy.
    pub failure: Option<Arc<str>>,
    /// The failure is in what it asks for, and no refusal of Azure's.
    pub is_frozen: bool,
    /// What else is amiss.
    pub notices: Vec<Notice>,
}

/// How far a Service has got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its status and finalizer are to stay as they are.
    Pending,
    /// Traffic to these addresses reaches the nodes.
    Served(Vec<IpAddr>),
    /// Nothing of its is left in Azure.
    Cleared,
}

/// A write that has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Written {
    /// What it was for.
    pub purpose: Purpose,
    /// What was written, and for whom, in words.
    pub summary: String,
    /// How long it took.
    pub took: Duration,
    /// No Service or Node has changed since all was last settled: it undoes drift.
    pub is_repair: bool,
    /// Whether it failed.
    pub failed: bool,
}

/// What a write is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Addresses, rules and NSG entries.
    Services,
    /// The members of the cluster's pools.
    Nodes,
    /// The members of a Local Service's pool.
    Endpoints,
    /// Emptying pools.
    Detachment,
    /// Turning NIC-based pools into IP-based ones.
    Migration,
    /// Making or changing a private link service.
    Link,
    /// Deleting one.
    LinkRemoval,
}

const DOUBT_PERIODS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_mins(1));

impl Engine {
    /// No Service is warned on the strength of what was read before it changed: a user may have made the address just
    /// before naming it. After that, the source is read again at intervals that double.
    pub(super) fn weigh_doubts(&mut self, mut outcomes: Vec<Outcome>) -> Vec<Outcome> {
        for (subject, outcome) in self.subjects.iter().zip(&mut outcomes) {
            let (Some(source), Some(changed_at)) = (outcome.doubt.take(), self.changed_at.get(&subject.service.uid))
            else {
                continue;
            };
            let since = self
                .knowledge
                .read_at(&source)
                .and_then(|read_at| Some((read_at, read_at.checked_duration_since(*changed_at)?)));
            let due = since.map(|(read_at, since)| read_at + since.clamp(DOUBT_PERIODS.0, DOUBT_PERIODS.1));
            outcome.problem.take_if(|_| due.is_none());
            match due.filter(|due| *due > Instant::now()) {
                Some(due) => self.wake_at = self.wake_at.min(due),
                None => self.knowledge.refresh(source, Some(subject.service.uid.clone())),
            }
        }
        outcomes
    }

    pub(super) fn conclude(&mut self, outcomes: Vec<Outcome>, mut failures: HashMap<Uid, Arc<str>>) -> Turn {
        let mut turn = Turn { orphans: self.orphans.len(), ..std::mem::take(&mut self.news) };
        let mut outcomes = outcomes.into_iter();
        self.subjects.retain(|subject| {
            let (uid, outcome) = (&subject.service.uid, outcomes.next().unwrap_or_default());
            let is_frozen = outcome.problem.is_some();
            let failure = outcome.problem.map(|problem| problem.to_string().into()).or_else(|| failures.remove(uid));
            // The status is the last record of an old address, so it changes after the clearing up, unless that is stuck.
            let standing = match outcome.reachable_at {
                Some(addresses) if outcome.is_done || failure.is_some() => Standing::Served(addresses),
                None if outcome.is_done => Standing::Cleared,
                _ => Standing::Pending,
            };
            let is_over = standing == Standing::Cleared && self.vanished.remove(uid);
            if is_over {
                self.changed_at.remove(uid);
            }
            turn.reports.push(Report {
                service: Arc::clone(&subject.service),
                standing,
                failure,
                is_frozen,
                notices: outcome.notices,
            });
            !is_over
        });
        let is_at_rest = |report: &Report| report.standing != Standing::Pending || report.is_frozen;
        self.is_settled |= self.is_idle() && turn.reports.iter().all(is_at_rest);
        turn
    }
}
