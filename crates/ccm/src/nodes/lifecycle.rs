//! `cloud-node-lifecycle`: deletes Nodes whose VM is proved gone, and taints those whose VM is shut down.

use std::{collections::HashSet, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_component::{
    clock,
    events::Recorder,
    metrics::UNLABELLED,
    node::{self, NodeError, NodeView, Nodes},
    watch::{Entry, Index},
};
use azure_ccm_connect::identity::{Unidentified, is_unmanaged};
use azure_ccm_vmset::{Condition, Detail, Freshness, Proof, ProviderId, Read};
use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

use super::{
    Departures,
    chore::{Chore, Job},
    rules,
};
use crate::{
    context::{Context, Machines},
    metrics,
};

/// Few enough that the second GET of a proof does not queue behind every first one, and that deletions get through the
/// client's rate limit while their proofs are good.
const MAX_QUESTIONS: usize = 96;
/// Questions that have been asked before. While lists are throttled they never let up, and a proof waits behind each of them.
const MAX_REPEATS: usize = 32;
/// How old a reading may be, so that batches close in time can share a list.
const OLDEST_READING: Duration = Duration::from_secs(5);
/// A VM that was seen shut down longer ago than this may have been started since.
const TAINT_VALIDITY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Need {
    /// The Node is Ready, and still tainted.
    Lift(Arc<str>),
    /// One spell of one Node's being NotReady, or of its VM's being deleted by us.
    Ask {
        uid: Arc<str>,
        provider_id: Option<Arc<str>>,
        ready: Option<(Option<bool>, Option<Timestamp>)>,
        departing: Option<Instant>,
    },
}

pub(crate) struct Lifecycle {
    pub(super) machines: Machines,
    pub(super) index: Index<NodeView>,
    pub(super) departures: Departures,
    pub(super) nodes: Nodes,

    pub(super) events: Recorder,
    pub(super) grace: Duration,
    pub(super) period: Duration,
    pub(super) questions: Semaphore,
    pub(super) repeats: Semaphore,
    /// The Nodes of whose VM the last question brought no answer.
    pub(super) unknown: Mutex<HashSet<Box<str>>>,
    pub(super) is_dry_run: bool,
}

impl Chore for Lifecycle {
    type Need = Need;
    const NAME: &'static str = "cloud-node-lifecycle";
    const TICK: Duration = Duration::from_secs(1);

    fn need(&self, key: &str, node: Option<&NodeView>) -> Option<Need> {
        if node.is_none_or(NodeView::is_ready) {
            self.note_unknown(key, false);
        }
        self.need_of(node?)
    }

    async fn run(&self, batch: Vec<Job<Need>>) {
        let (lifts, asks): (Vec<_>, Vec<_>) = batch.into_iter().partition(|job| matches!(job.need, Need::Lift(_)));
        tokio::join!(join_all(lifts.into_iter().map(|job| self.lift(job))), self.ask_all(asks));
    }
}

impl Lifecycle {
    pub(crate) fn new(context: &Context, index: Index<NodeView>, departures: Departures) -> Self {
        Self {
            machines: context.machines.clone(),
            index,
            departures,
            nodes: Nodes::new(context.clients.controller("node-controller")),
            events: context.recorder("node-controller", "cloud-node-lifecycle-controller"),
            grace: context.config.nodes.not_found_grace_period.min(rules::MAX_GRACE),
            period: context.flags.node_monitor_period,
            questions: Semaphore::new(MAX_QUESTIONS),
            repeats: Semaphore::new(MAX_REPEATS),
            unknown: Mutex::default(),
            is_dry_run: context.clients.is_dry_run(),
        }
    }

    fn need_of(&self, node: &NodeView) -> Option<Need> {
        let uid = Arc::clone(&node.uid);
        let departing = self.departures.since(node);
        if node.is_ready() && departing.is_none() {
            return rules::without_shutdown_taints(node).map(|_| Need::Lift(uid));
        }
        let ready = node.ready.as_ref().map(|node::Condition { holds, since, .. }| (*holds, *since));
        (!is_unmanaged(node) && !node.deleting).then(|| Need::Ask {
            uid,
            provider_id: node.provider_id.clone(),
            ready,
            departing,
        })
    }

    fn note_unknown(&self, node: &str, is_unknown: bool) {
        let mut unknown = self.unknown.lock();
        if is_unknown {
            unknown.insert(node.into())
        } else {
            unknown.remove(node)
        };
        metrics::NODES_UNKNOWN.with_label_values(UNLABELLED).set(unknown.len() as f64);
    }

    /// The Node as it is now, if it still has the job's need.
    fn current(&self, job: &Job<Need>) -> Option<Entry<NodeView>> {
        self.index.entry(&job.node.name).filter(|entry| self.need_of(&entry.view).as_ref() == Some(&job.need))
    }

    async fn lift(&self, job: Job<Need>) {
        let Some((taints, node)) =
            self.current(&job).and_then(|node| Some((rules::without_shutdown_taints(&node.view)?, node)))
        else {
            return;
        };
        match self.nodes.set_taints(&node, &taints).await {
            Ok(()) => {
                return tracing::info!(node = &*job.node.name, "The Node is Ready, so its shutdown taints are lifted");
            }
            Err(NodeError::Outdated) => {}
            Err(error) => tracing::warn!(node = &*job.node.name, %error, "Cannot lift the shutdown taints"),
        }
        let time = Instant::now() + rules::interval(Duration::from_millis(500), job.turns.min(4));
        job.again_at(time);
    }

    async fn ask_all(&self, jobs: Vec<Job<Need>>) {
        let now = (Instant::now(), clock::now());
        let matures = |job: &Job<Need>| {
            let appeared = self.index.entry(&job.node.name).and_then(|entry| entry.appeared);
            rules::matures(&job.node, appeared, self.grace, now)
        };
        let matures: Vec<_> = jobs.iter().map(matures).collect();
        // One instant for the batch: after each Node became NotReady, and after each that is mature became so.
        let lately =
            |job: &Job<Need>| job.began.checked_sub((rules::interval(self.period, job.turns) / 10).min(OLDEST_READING));
        let bounds = jobs.iter().flat_map(|job| [Some(job.arose), lately(job)]).chain(matures.iter().copied());
        let Some(since) = bounds.flatten().filter(|bound| *bound <= now.0).max() else { return };
        let read = Read::new(Freshness::Since(since), Priority::Lifecycle);

        let nodes: Vec<_> = jobs.iter().map(|job| &*job.node).collect();
        // A search by name can cost a list of every set, and what it finds proves nothing, so old answers will do.
        let ids = azure_ccm_connect::identity::identify(
            &self.machines.registry,
            &self.machines.own_group,
            &nodes,
            read.with(Freshness::Ttl),
        )
        .await;
        self.machines.registry.prefetch(&ids.iter().flatten().cloned().collect::<Vec<_>>(), Detail::State, read).await;
        let ask = |((job, id), matures): ((Job<Need>, _), Option<Instant>)| {
            self.ask(job, id, read, matures.filter(|matures| *matures > since))
        };
        join_all(jobs.into_iter().zip(ids).zip(matures).map(ask)).await;
    }

    /// `matures` is set while the Node is too young for a reading to count against it.
    async fn ask(
        &self,
        job: Job<Need>,
        id: Result<ProviderId, Unidentified>,
        read: Read,
        mut matures: Option<Instant>,
    ) {
        let _repeat = if job.turns > 0 { Some(self.repeats.acquire().await) } else { None };
        let _turn = self.questions.acquire().await;
        if self.current(&job).is_none() {
            return;
        }
        let node = &*job.node.name;
        let answer = async { Ok::<_, Unidentified>(Box::pin(self.examine(&id?, read, &mut matures)).await?) }.await;
        let label = answer
            .as_ref()
            .map_or("unknown", |condition| if matches!(condition, Condition::Gone(_)) { "gone" } else { "present" });
        metrics::NODE_QUESTIONS.with_label_values(&[label]).inc();
        self.note_unknown(node, answer.is_err() && self.current(&job).is_some());

        let mut next = job.began + rules::interval(self.period, job.turns);
        match answer {
            Ok(Condition::Present { power, provisioning })
                if rules::is_shut_down(power, provisioning) && !job.node.is_ready() =>
            {
                self.taint(&job, read).await
            }
            Ok(Condition::Present { .. }) => {}
            Ok(Condition::Gone(_)) if job.node.provider_id.is_none() => {
                self.warn(&job, "the Node has no provider ID, and the VM of its name is gone")
            }
            Ok(Condition::Gone(proof)) => match matures {
                Some(matures) => {
                    tracing::info!(node, "Azure does not show the VM, but the Node is too new for that to count");
                    next = next.min(matures + Self::TICK);
                }
                None => {
                    Box::pin(self.delete(&job, &proof)).await;
                    next = next.max(Instant::now() + Self::TICK * 2);
                }
            },
            Err(Unidentified::Unknown(error)) => {
                tracing::warn!(node, %error, "The state of the VM is unknown, so the Node stays as it is");
                if let azure_ccm_vmset::Error::Azure(error @ azure_ccm_arm::Error::Throttled { .. }) = error {
                    next = Instant::now() + error.min_wait().min(Duration::from_mins(1));
                }
            }
            Err(Unidentified::NoSuchName(_)) if matures.is_some() => {}
            Err(reason) => self.warn(&job, reason),
        }
        job.again_at(next);
    }

    /// A Node that comes of age while its VM is found gone is asked about again at once. Its next turn could be far off, behind
    /// routine questions about Nodes that are alive.
    async fn examine(
        &self,
        id: &ProviderId,
        read: Read,
        matures: &mut Option<Instant>,
    ) -> azure_ccm_vmset::Result<Condition> {
        let condition = self.machines.registry.examine(id, read).await?;
        match matures.take_if(|matures| matches!(condition, Condition::Gone(_)) && *matures <= Instant::now()) {
            Some(matured) => self.machines.registry.examine(id, read.with(Freshness::Since(matured))).await,
            None => Ok(condition),
        }
    }

    fn warn(&self, job: &Job<Need>, reason: impl std::fmt::Display) {
        self.events.warning(
            job.node.object_ref(),
            "VirtualMachineUnknown",
            format!("The Node is NotReady and is kept: {reason}"),
        );
    }

    async fn taint(&self, job: &Job<Need>, read: Read) {
        let tainted = |node: &NodeView| rules::with_shutdown_taints(node, clock::now());
        if tainted(&job.node).is_none() {
            return;
        }
        let Freshness::Since(since) = read.freshness else { return };
        if since.elapsed() > TAINT_VALIDITY {
            let Some(id) = job.node.provider_id.as_ref().and_then(|id| id.parse().ok()) else { return };
            let again = self.machines.registry.examine(&id, read.with(Freshness::Since(Instant::now()))).await;
            if !matches!(again, Ok(Condition::Present { power, provisioning }) if rules::is_shut_down(power, provisioning))
            {
                return;
            }
        }
        let Some((taints, node)) = self.current(job).and_then(|node| Some((tainted(&node.view)?, node))) else {
            return;
        };
        match self.nodes.set_taints(&node, &taints).await {
            Ok(()) => tracing::info!(node = &*job.node.name, "The VM is shut down, so the Node is tainted"),
            Err(NodeError::Outdated) => {}
            Err(error) => {
                tracing::warn!(node = &*job.node.name, %error, "Cannot taint the Node of a VM that is shut down")
            }
        }
    }

    async fn delete(&self, job: &Job<Need>, proof: &Proof) {
        let subject = job.node.object_ref();
        while let Some(node) = self.current(job).filter(|_| Instant::now() < proof.expires()) {
            match timeout_at(proof.expires(), self.nodes.delete(&node)).await {
                Ok(Ok(())) if self.is_dry_run => {
                    return tracing::info!(node = subject.name, %proof, "The Node would be deleted");
                }
                Ok(Ok(())) => {
                    tracing::info!(target: "audit", node = subject.name, uid = subject.uid, cause = %proof, correlation_id = proof.correlation_id(), "Deleted a Node");
                    metrics::NODES_DELETED.with_label_values(UNLABELLED).inc();
                    return self.events.normal(
                        subject,
                        "DeletingNode",
                        format!("Deleting node {} because its VM is gone: {proof}", job.node.name),
                    );
                }
                Ok(Err(NodeError::Outdated)) => sleep(Duration::from_millis(500)).await,
                Ok(Err(error)) => {
                    return self.events.warning(
                        subject,
                        "DeletingNodeFailed",
                        format!("Failed deleting node {}: {error}", job.node.name),
                    );
                }
                Err(_) => {
                    return tracing::warn!(
                        node = subject.name,
                        "The proof ran out before the API server answered; Azure will be asked again"
                    );
                }
            }
        }
    }
}
