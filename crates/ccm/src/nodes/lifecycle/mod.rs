//! `cloud-node-lifecycle`: deletes Nodes whose VM is proved gone, and taints those whose VM is shut down.
//!
//! This file asks Azure and writes to Kubernetes. What to do is decided in [`decision`].

mod decision;
mod dry_run;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clock,
    events::Recorder,
    metrics::UNLABELLED,
    node::{NodeError, NodeView, Nodes},
    watch::{Entry, Index},
};
use azure_ccm_node_identity::{self as identity, Unidentified};
use azure_ccm_vmset::{Condition, Detail, Freshness, Proof, ProviderId, Read};
use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

use self::decision::KeepReason;
pub(crate) use self::{decision::LifecycleAction, dry_run::planned_actions};
use super::{
    ExpectedDeletions,
    queue::{Job, NodeReconciler},
};
use crate::{
    context::{Context, Machines},
    metrics,
};

/// Few enough that the second GET of a proof does not queue behind every Node's first, and that deletions pass the
/// Kubernetes client's rate limit before their proofs expire.
const MAX_CONCURRENT_CHECKS: usize = 96;
/// The share of those that may go to Nodes which have been checked before. While lists are throttled such checks never
/// let up, and would keep a newly NotReady Node waiting.
const MAX_CONCURRENT_RECHECKS: usize = 32;
/// With the batch interval and the time that a check takes, this keeps the gap between answers under a minute.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(55);
/// How old an answer from Azure may be, so that batches close in time can share a list.
const MAX_ANSWER_AGE: Duration = Duration::from_secs(5);
/// A VM that was seen shut down longer ago than this may have been started since.
const MAX_POWER_STATE_AGE: Duration = Duration::from_secs(10);
const UNTAINT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
/// How often to look whether the watch has caught up, when a deletion has found the Node changed.
const CONFLICT_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Work {
    /// The Node is Ready, and still has a shutdown taint.
    RemoveTaints { uid: Arc<str> },
    /// The Node is NotReady, or we have asked Azure to delete its VM. A change of any field makes earlier answers void.
    CheckVm {
        uid: Arc<str>,
        provider_id: Option<Arc<str>>,
        ready_status: Option<bool>,
        ready_changed_at: Option<Timestamp>,
        deletion_expected_since: Option<Instant>,
    },
}

pub(crate) struct Lifecycle {
    machines: Machines,
    index: Index<NodeView>,
    expected_deletions: ExpectedDeletions,
    nodes: Nodes,
    events: Recorder,
    grace_period: Duration,
    /// The time between the checks of one Node.
    check_backoff: Backoff,
    checks: Semaphore,
    rechecks: Semaphore,
    /// The Nodes whose last check got no answer from Azure.
    unknown_nodes: Mutex<HashSet<Box<str>>>,
    is_dry_run: bool,
}

impl NodeReconciler for Lifecycle {
    type Work = Work;
    const NAME: &'static str = "cloud-node-lifecycle";
    const BATCH_INTERVAL: Duration = Duration::from_secs(1);

    fn work_for(&self, name: &str, node: Option<&NodeView>) -> Option<Work> {
        if node.is_none_or(NodeView::is_ready) {
            self.set_unknown(name, false);
        }
        self.work_of(node?)
    }

    async fn reconcile(&self, batch: Vec<Job<Work>>) {
        let (untaints, checks): (Vec<_>, Vec<_>) =
            batch.into_iter().partition(|job| matches!(job.work, Work::RemoveTaints { .. }));
        tokio::join!(join_all(untaints.into_iter().map(|job| self.remove_taints(job))), self.check_all(checks));
    }
}

impl Lifecycle {
    pub(crate) fn new(context: &Context, index: Index<NodeView>, expected_deletions: ExpectedDeletions) -> Self {
        let live_vms = {
            let index = index.clone();
            let expected_deletions = expected_deletions.clone();
            move || {
                let mut nodes = index.all();
                nodes.retain(|node| expected_deletions.since(node).is_none());
                decision::live_vms(&nodes)
            }
        };
        context.machines.registry.inventory().set_live_vms(live_vms);
        Self {
            machines: context.machines.clone(),
            index,
            expected_deletions,
            nodes: Nodes::new(context.clients.controller("node-controller")),
            events: context.recorder("node-controller", "cloud-node-lifecycle-controller"),
            grace_period: context.config.nodes.not_found_grace_period,
            check_backoff: Backoff::new(context.flags.node_monitor_period, MAX_CHECK_INTERVAL),
            checks: Semaphore::new(MAX_CONCURRENT_CHECKS),
            rechecks: Semaphore::new(MAX_CONCURRENT_RECHECKS),
            unknown_nodes: Mutex::default(),
            is_dry_run: context.clients.is_dry_run(),
        }
    }

    fn work_of(&self, node: &NodeView) -> Option<Work> {
        let uid = Arc::clone(&node.uid);
        let deletion_expected_since = self.expected_deletions.since(node);
        if node.is_ready() && deletion_expected_since.is_none() {
            return decision::has_stale_taints(node).then_some(Work::RemoveTaints { uid });
        }
        if !decision::is_monitored(node) {
            return None;
        }
        Some(Work::CheckVm {
            uid,
            provider_id: node.provider_id.clone(),
            ready_status: node.ready.as_ref().and_then(|ready| ready.holds),
            ready_changed_at: node.ready.as_ref().and_then(|ready| ready.since),
            deletion_expected_since,
        })
    }

    /// The job's Node as it is now, if it still needs the job's work.
    fn current(&self, job: &Job<Work>) -> Option<Entry<NodeView>> {
        self.index.entry(&job.node.name).filter(|entry| self.work_of(&entry.view).as_ref() == Some(&job.work))
    }

    fn set_unknown(&self, node: &str, is_unknown: bool) {
        let mut unknown_nodes = self.unknown_nodes.lock();
        if is_unknown {
            unknown_nodes.insert(node.into());
        } else {
            unknown_nodes.remove(node);
        }
        metrics::NODES_UNKNOWN.with_label_values(UNLABELLED).set(unknown_nodes.len() as f64);
    }

    async fn remove_taints(&self, job: Job<Work>) {
        let Some(node) = self.current(&job) else { return };
        match self.nodes.set_taints(&node, &decision::without_shutdown_taints(&node.view)).await {
            Ok(()) => {
                tracing::info!(node = &*job.node.name, "The Node is Ready, so its shutdown taints are lifted");
                return;
            }
            Err(NodeError::Outdated) => {}
            Err(error) => tracing::warn!(node = &*job.node.name, %error, "Cannot lift the shutdown taints"),
        }
        let retry_at = Instant::now() + UNTAINT_BACKOFF.delay(job.attempts);
        job.requeue_at(retry_at);
    }

    /// Checks the VMs of a batch, with one list for those of the same set.
    async fn check_all(&self, jobs: Vec<Job<Work>>) {
        let now = Instant::now();
        let wall_clock = clock::now();
        let grace_end_of = |job: &Job<Work>| {
            let appeared = self.index.entry(&job.node.name).and_then(|entry| entry.appeared);
            decision::grace_ends_at(&job.node, appeared, self.grace_period, now, wall_clock)
        };
        let grace_ends: Vec<_> = jobs.iter().map(grace_end_of).collect();

        // A shared list must be new enough for every Node, and newer than the end of each grace period that is over.
        let past_grace_ends = grace_ends.iter().flatten().copied().filter(|end| *end <= now);
        let Some(since) = jobs.iter().map(|job| self.oldest_usable_answer(job)).chain(past_grace_ends).max() else {
            return;
        };
        let read = Read::new(Freshness::Since(since), Priority::Lifecycle);

        // A search by name can cost a list of every set, and what it finds proves nothing, so cached answers will do.
        let Machines { registry, own_group } = &self.machines;
        let nodes: Vec<_> = jobs.iter().map(|job| &*job.node).collect();
        let ids = identity::identify(registry, own_group, &nodes, read.with(Freshness::Ttl)).await;
        let known_ids: Vec<_> = ids.iter().flatten().cloned().collect();
        registry.prefetch(&known_ids, Detail::State, read).await;

        let checks = jobs
            .into_iter()
            .zip(ids)
            .zip(grace_ends)
            .map(|((job, id), grace_ends_at)| self.check(job, id, since, grace_ends_at.filter(|end| *end > since)));
        join_all(checks).await;
    }

    /// An answer must be newer than the Node's turning NotReady, and recent compared with the interval between its checks.
    fn oldest_usable_answer(&self, job: &Job<Work>) -> Instant {
        let max_age = MAX_ANSWER_AGE.min(self.check_backoff.delay(job.attempts) / 10);
        job.started_at.checked_sub(max_age).map_or(job.queued_at, |recent| recent.max(job.queued_at))
    }

    /// Checks one VM with answers no older than `since`. `grace_ends_at` is set if the grace period ends after that.
    async fn check(
        &self,
        job: Job<Work>,
        id: Result<ProviderId, Unidentified>,
        since: Instant,
        mut grace_ends_at: Option<Instant>,
    ) {
        let _recheck_permit = if job.attempts > 0 { Some(self.rechecks.acquire().await) } else { None };
        let _check_permit = self.checks.acquire().await;
        if self.current(&job).is_none() {
            return;
        }
        let mut vm = self.examine(id.clone(), since).await;
        // The grace period may have ended during that read. The Node's next check could be far off, behind routine checks
        // of living Nodes, so the VM is read again now.
        if matches!(vm, Ok(Condition::Gone(_)))
            && let Some(ended_at) = grace_ends_at.take_if(|end| *end <= Instant::now())
        {
            vm = self.examine(id.clone(), ended_at).await;
        }
        self.record_answer(&job, &vm);

        let mut action = decision::decide(&job.node, vm, grace_ends_at.is_some());
        if matches!(action, LifecycleAction::Taint(_)) && since.elapsed() > MAX_POWER_STATE_AGE {
            action = decision::decide(&job.node, self.examine(id, Instant::now()).await, grace_ends_at.is_some());
        }
        let next_check = self.carry_out(&job, action, grace_ends_at).await;
        job.requeue_at(next_check);
    }

    async fn examine(&self, id: Result<ProviderId, Unidentified>, since: Instant) -> Result<Condition, Unidentified> {
        let read = Read::new(Freshness::Since(since), Priority::Lifecycle);
        // Boxed, because thousands of checks may be waiting for a permit and each would hold room for this future.
        Ok(Box::pin(self.machines.registry.examine(&id?, read)).await?)
    }

    fn record_answer(&self, job: &Job<Work>, vm: &Result<Condition, Unidentified>) {
        let answer = match vm {
            Ok(Condition::Present { .. }) => "present",
            Ok(Condition::Gone(_)) => "gone",
            Err(_) => "unknown",
        };
        metrics::NODE_QUESTIONS.with_label_values(&[answer]).inc();
        self.set_unknown(&job.node.name, vm.is_err() && self.current(job).is_some());
    }

    /// Returns the time of the Node's next check.
    async fn carry_out(&self, job: &Job<Work>, action: LifecycleAction, grace_ends_at: Option<Instant>) -> Instant {
        let node = &*job.node.name;
        let mut next_check = job.started_at + self.check_backoff.delay(job.attempts);
        match action {
            LifecycleAction::Nothing | LifecycleAction::RemoveTaints => {}
            LifecycleAction::Taint(_) => self.taint(job).await,
            LifecycleAction::Delete(proof) => {
                Box::pin(self.delete(job, &proof)).await;
                // The watch needs a moment to show the deletion.
                next_check = next_check.max(Instant::now() + Self::BATCH_INTERVAL * 2);
            }
            LifecycleAction::Keep(reason @ KeepReason::GracePeriod) => {
                tracing::info!(node, "The Node is NotReady and is kept: {reason}");
                if let Some(end) = grace_ends_at {
                    next_check = next_check.min(end + Self::BATCH_INTERVAL);
                }
            }
            LifecycleAction::Keep(reason) => {
                let message = format!("The Node is NotReady and is kept: {reason}");
                self.events.warning(job.node.object_ref(), "VirtualMachineUnknown", message);
            }
            LifecycleAction::Unknown(error) => {
                tracing::warn!(node, %error, "The state of the VM is unknown, so the Node stays as it is");
                if let azure_ccm_vmset::Error::Azure(error @ azure_ccm_arm::Error::Throttled { .. }) = error {
                    next_check = Instant::now() + error.min_wait().min(Duration::from_mins(1));
                }
            }
        }
        next_check
    }

    async fn taint(&self, job: &Job<Work>) {
        let Some(node) = self.current(job) else { return };
        let taints = decision::with_shutdown_taints(&node.view, clock::now());
        if *taints == *node.view.taints {
            return;
        }
        let name = &*job.node.name;
        match self.nodes.set_taints(&node, &taints).await {
            Ok(()) => tracing::info!(node = name, "The VM is shut down, so the Node is tainted"),
            Err(NodeError::Outdated) => {}
            Err(error) => tracing::warn!(node = name, %error, "Cannot taint the Node of a VM that is shut down"),
        }
    }

    /// Tries for as long as the proof is valid and the Node stays NotReady.
    async fn delete(&self, job: &Job<Work>, proof: &Proof) {
        let name = &*job.node.name;
        let mut outdated_version = None;
        while Instant::now() < proof.expires()
            && let Some(node) = self.current(job)
        {
            if outdated_version.as_ref() == Some(&node.version) {
                sleep(CONFLICT_DELAY).await;
                continue;
            }
            match timeout_at(proof.expires(), self.nodes.delete(&node)).await {
                Ok(Ok(())) => {
                    self.report_deletion(&job.node, proof);
                    return;
                }
                Ok(Err(NodeError::Outdated)) => outdated_version = Some(node.version),
                Ok(Err(error)) => {
                    let message = format!("Failed deleting node {name}: {error}");
                    self.events.warning(job.node.object_ref(), "DeletingNodeFailed", message);
                    return;
                }
                Err(_) => {
                    tracing::warn!(
                        node = name,
                        "The proof expired before the API server answered; Azure will be asked again"
                    );
                }
            }
        }
    }

    fn report_deletion(&self, node: &NodeView, proof: &Proof) {
        let name = &*node.name;
        if self.is_dry_run {
            tracing::info!(node = name, %proof, "The Node would be deleted");
            return;
        }
        let correlation_id = proof.correlation_id();
        tracing::info!(target: "audit", node = name, uid = &*node.uid, cause = %proof, correlation_id, "Deleted a Node");
        metrics::NODES_DELETED.with_label_values(UNLABELLED).inc();
        let message = format!("Deleting node {name} because its VM is gone: {proof}");
        self.events.normal(node.object_ref(), "DeletingNode", message);
    }
}
