//! The [`Engine`]: it feeds the planner, carries out what the planner asks for, and reports where each Service stands.
//!
//! One [`Engine::reconcile`] goes through these files in order:
//!
//! | File | Job |
//! |---|---|
//! | `changes` | Takes in Services, Nodes and endpoints. |
//! | `results` | Takes in the reads and writes that have ended. |
//! | `reads` | Starts the reads that are due. |
//! | `writes` | Picks the operations that can start, shows them to the guard, and starts them. |
//! | `members` | The same for the members of NIC-based pools. |
//! | `report` | Works out the statuses that have changed. |
//!
//! `prune` deletes orphans, apart from all that. The other files each hold one piece of state that those use.

mod absence;
mod azure;
mod backoff;
mod bisect;
mod changes;
mod guard;
mod member_sync;
mod members;
mod prune;
mod queue;
mod reads;
mod refresher;
mod report;
mod results;
mod timers;
mod unkept;
mod vacancy;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    sync::Arc,
};

use azure_ccm_arm::Client;
use azure_ccm_traffic::{Path, Traffic};
use azure_ccm_vmset::{Pace, Registry};
use tokio::time::sleep_until;

pub use self::prune::{PruneError, PruneStep};
pub use self::report::{FinishedWrite, GuardRefusal, NodeFailure, ReconcileResult, RetainedPublicIp};
use self::{
    absence::Absence,
    azure::{Azure, path_of},
    backoff::Backoff,
    bisect::Bisect,
    changes::{Changes, Existence},
    guard::Guard,
    member_sync::MemberSync,
    members::PoolTracker,
    queue::Queue,
    refresher::Refresher,
    report::Reporter,
    results::PastWrites,
    timers::Timers,
    unkept::Unkept,
    writes::Fairness,
};
use crate::{
    Failure, NodeDrain, Orphan, ServiceStatus, Settings, Uid,
    planner::{Identity, Plan, Planner},
};

/// Keeps Azure in step with Services and Nodes.
///
/// Give it every Node and Service, then call [`reconcile`](Self::reconcile) whenever [`wait`](Self::wait) returns. Dropping it
/// abandons the operations that are running, which is safe at any point.
pub struct Engine {
    azure: Azure,
    planner: Planner,
    changes: Changes,
    refresher: Refresher,
    absence: Absence,
    queue: Queue,
    past_writes: PastWrites,
    backoff: Backoff,
    bisect: Bisect,
    unkept: Unkept,
    fairness: Fairness,
    guard: Guard,
    member_sync: MemberSync,
    pools: PoolTracker,
    reporter: Reporter,
    timers: Timers,
    /// How many Services' changes the last plan had, which is what a reconcile's cost grows with.
    backlog: usize,
}

/// What each Service is to be told in this reconcile. The first failure that is found for it counts.
#[derive(Debug, Default)]
struct Failures(HashMap<Uid, Failure>);

impl Failures {
    fn add<'a>(&mut self, services: impl IntoIterator<Item = &'a Uid>, failure: &Failure) {
        for uid in services {
            self.0.entry(uid.clone()).or_insert_with(|| failure.clone());
        }
    }
}

impl Engine {
    /// An engine that knows of no Service and no Node.
    pub fn new(mut settings: Settings, client: Client, registry: Registry) -> Self {
        settings.capabilities = client.profile().capabilities();
        settings.is_dry_run = client.is_dry_run();
        let settings = Arc::new(settings);
        Self {
            planner: Planner::new(Arc::clone(&settings)),
            changes: Changes::default(),
            refresher: Refresher::new(),
            absence: Absence::new(),
            queue: Queue::default(),
            past_writes: PastWrites::default(),
            backoff: Backoff::default(),
            bisect: Bisect::default(),
            unkept: Unkept::default(),
            fairness: Fairness::default(),
            guard: Guard::new(&settings),
            member_sync: MemberSync::default(),
            pools: PoolTracker::default(),
            reporter: Reporter::default(),
            timers: Timers::new(),
            backlog: 0,
            azure: Azure { settings, client, registry, pace: Pace::default() },
        }
    }

    /// Waits until there is something to reconcile. It loses nothing if it is cancelled.
    pub async fn wait(&mut self) {
        loop {
            tokio::select! {
                biased;
                () = sleep_until(self.timers.next()) => return,
                Some(finished) = self.queue.next() => self.finish(finished),
                Some(outcome) = self.member_sync.next() => self.member_changed(outcome),
                Some((resource, outcome)) = self.past_writes.next_verified() => self.deletion_verified(resource, outcome),
            }
            if self.queue.len() == 0 && !self.member_sync.is_busy() {
                self.timers.wake_now();
            } else {
                self.debounce();
            }
        }
    }

    /// Plans what has changed, starts the reads and writes that can start, and gives what is new since the last call.
    pub fn reconcile(&mut self) -> ReconcileResult {
        if self.timers.begin_reconcile() {
            self.look_for_drift();
        }
        self.apply_delayed_changes();
        let plan = self.plan();

        let mut failures = Failures::default();
        self.watch_pools(&plan, &mut failures);
        self.start_reads(&plan, &mut failures);
        if plan.identity == Identity::Matches {
            self.start_writes(&plan, &mut failures);
            self.start_member_changes();
        }
        if let Some(retry_at) = self.backoff.sweep() {
            self.timers.wake_at(retry_at);
        }

        self.keep_failures_during_reads(&plan, &mut failures);
        self.planner.set_stalled(failures.0.keys().cloned().collect());
        self.report(plan, failures);
        if self.planner.is_outdated() {
            self.debounce();
        }
        self.reporter.take_result()
    }

    /// Whether no read or write runs, and none is about to. What is left then waits for a retry, or for someone else.
    pub fn is_idle(&self) -> bool {
        self.queue.len() == 0 && !self.member_sync.is_busy() && !self.timers.is_work_near()
    }

    /// Where each Service stood at the last reconcile.
    pub fn statuses(&self) -> impl Iterator<Item = &ServiceStatus> {
        self.reporter.statuses()
    }

    /// What looks like a Service's, and matches none.
    pub fn orphans(&self) -> &BTreeSet<Orphan> {
        self.reporter.orphans()
    }

    /// By name, the Nodes that are being drained by `adminState`, or still have a record of that.
    pub fn drains(&self) -> &BTreeMap<Arc<str>, NodeDrain> {
        &self.planner.pools().drain.nodes
    }

    /// The ways by which traffic reaches the Nodes for a Service, as Azure was last read.
    pub fn paths_of(&self, service: &Uid) -> Vec<Path> {
        let inputs = self.planner.inputs();
        let documents = guard::documents(&inputs);
        let addresses: Vec<_> = inputs.nodes.all().flat_map(|node| node.addresses.iter().copied()).collect();
        Traffic::new(&documents, &addresses).paths_of(service.as_str())
    }

    fn debounce(&mut self) {
        self.timers.debounce(self.backlog, self.queue.len() + self.member_sync.len());
    }

    fn look_for_drift(&mut self) {
        for forgotten in self.refresher.look_for_drift(&self.planner.inputs()) {
            self.planner.observe(forgotten);
        }
        self.absence.forget_old();
        self.planner.forget_removed_addresses();
        self.guard.nodes_changed();
        self.pools.look_for_drift(&self.azure.settings);
        self.fairness = Fairness::default();
    }

    /// Plans, and plans again if that shows a difference which Azure will not let us mend.
    fn plan(&mut self) -> Plan {
        let mut plan = self.planner.plan();
        let writes = self.planner.inputs().writes;
        let hopeless =
            self.unkept.take_hopeless(plan.operations.iter().map(AsRef::as_ref), plan.reads.is_empty(), |query| {
                writes.is_writing(query)
            });
        if !hopeless.is_empty() {
            for (operation, fingerprint) in hopeless {
                let resource = path_of(&self.azure.settings, &operation.resource);
                tracing::warn!(%resource, "Azure does not keep a tag or a setting as it is written, so its own value is accepted");
                self.planner.accept(operation.resource.clone(), fingerprint, operation.affected());
            }
            let first = std::mem::replace(&mut plan, self.planner.plan());
            plan.changed.extend(first.changed);
            plan.have_pools_changed |= first.have_pools_changed;
        }
        plan.changed.iter().for_each(|uid| self.guard.service_changed(uid));
        self.backlog = plan.operations.iter().map(|operation| operation.services.len()).sum();
        plan
    }

    fn is_released(&self, uid: &Uid) -> bool {
        self.changes.existence(uid) == Some(Existence::Released)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("services", &self.planner.inputs().services.len())
            .field("running", &self.queue.len())
            .finish_non_exhaustive()
    }
}
