//! `cloud-node`: gives new Nodes their provider ID, labels and addresses, and keeps those addresses fresh.

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clock,
    events::Recorder,
    metrics::UNLABELLED,
    node::{Identity, Initialisation, NodeError, NodeView, Nodes, UNINITIALIZED},
    process::host_name,
    watch::{Index, ObjectKey},
};
use azure_ccm_connect::identity::{self, Unidentified, is_unmanaged};
use azure_ccm_vmset::{Detail, Freshness, ProviderId, Read};
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::chore::{Chore, Job};
use crate::{
    context::{Context, Machines},
    metrics,
};

/// The UIDs of the Nodes that this process initialised. Any other may have a node manager, whose addresses would differ.
pub(crate) type Initialised = Mutex<HashMap<ObjectKey, Arc<str>>>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Need {
    Initialise { uid: Arc<str>, provider_id: Option<Arc<str>> },
    Refresh,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Machine(#[from] Unidentified),
    #[error(transparent)]
    Metadata(#[from] azure_ccm_imds::Error),
    #[error(transparent)]
    Node(#[from] NodeError),
}

pub(crate) struct Initialiser {
    machines: Machines,
    index: Index<NodeView>,
    nodes: Nodes,
    events: Recorder,
    initialised: Arc<Initialised>,
    refresh_period: Duration,
    /// With `useInstanceMetadata`, the Node that we run on, and where to ask about it.
    local: Option<(String, azure_ccm_imds::Client)>,
}

impl Chore for Initialiser {
    type Need = Need;
    const NAME: &'static str = "cloud-node";
    const TICK: Duration = Duration::from_millis(500);

    fn need(&self, key: &str, node: Option<&NodeView>) -> Option<Need> {
        let mut initialised = self.initialised.lock();
        if initialised.get(key) != node.map(|node| &node.uid) {
            initialised.remove(key);
        }
        let node = node?;
        match node.has_taint(UNINITIALIZED) {
            true => Some(Need::Initialise { uid: Arc::clone(&node.uid), provider_id: node.provider_id.clone() }),
            false => (initialised.contains_key(key) && !is_unmanaged(node)).then_some(Need::Refresh),
        }
    }

    fn delay(&self, need: &Need) -> Duration {
        if *need == Need::Refresh { self.refresh_period } else { Duration::ZERO }
    }

    async fn run(&self, batch: Vec<Job<Need>>) {
        let (refreshes, new): (Vec<_>, Vec<_>) = batch.into_iter().partition(|job| job.need == Need::Refresh);
        // Names and instance ids are reused, so nothing counts that was read before the Node was seen.
        let since = new.iter().map(|job| if job.turns == 0 { job.arose } else { job.began }).max();
        let read = Read::new(since.map_or(Freshness::Ttl, Freshness::Since), Priority::Normal);
        tokio::join!(
            self.serve_all(new, read),
            self.serve_all(refreshes, Read::new(Freshness::Ttl, Priority::Background))
        );
    }
}

impl Initialiser {
    pub(crate) fn new(context: &Context, index: Index<NodeView>, initialised: Arc<Initialised>) -> Self {
        let local = context.config.nodes.use_instance_metadata.then(|| {
            let name = std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty()).unwrap_or_else(host_name);
            Some((
                name.to_lowercase(),
                azure_ccm_imds::Client::new(context.flags.instance_metadata_endpoint.clone()).ok()?,
            ))
        });
        Self {
            machines: context.machines.clone(),
            index,
            nodes: Nodes::new(context.clients.controller("node-controller")),
            events: context.recorder("node-controller", "cloud-node-controller"),
            initialised,
            refresh_period: context.flags.node_status_update_frequency,
            local: local.flatten(),
        }
    }

    fn metadata_for(&self, node: &NodeView) -> Option<&azure_ccm_imds::Client> {
        self.local.as_ref().filter(|(name, _)| **name == *node.name).map(|(_, client)| client)
    }

    async fn serve_all(&self, jobs: Vec<Job<Need>>, read: Read) {
        let (by_arm, others): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| !is_unmanaged(&job.node) && self.metadata_for(&job.node).is_none());
        let others = stream::iter(others).for_each_concurrent(8, |job| self.serve(job, None, read)).boxed();
        let by_arm = async {
            let ids = self
                .machines
                .identify(&by_arm.iter().map(|job| &*job.node).collect::<Vec<_>>(), Detail::Machine, read)
                .await;
            stream::iter(by_arm.into_iter().zip(ids))
                .for_each_concurrent(8, |(job, id)| self.serve(job, Some(id), read))
                .await;
        };
        tokio::join!(others, by_arm);
    }

    async fn serve(&self, job: Job<Need>, id: Option<Result<ProviderId, Unidentified>>, read: Read) {
        let outcome = async {
            let id = id.transpose()?;
            let mut identity = self.identity(&job.node, id.as_ref(), read).await?;
            if self.index.get(&job.node.name).is_some_and(|node| may_be_outdated(&identity, &job, &node)) {
                identity = self.identity(&job.node, id.as_ref(), read.with(Freshness::Since(Instant::now()))).await?;
            }
            self.write(&job, &identity).await
        }
        .await;
        let node = &*job.node.name;
        let time = match (outcome, &job.need) {
            (Ok(()), Need::Initialise { .. }) => return,
            // Each turn asks Azure anew, and a watch that lags would make them many.
            (Err(Failure::Node(NodeError::Outdated)), _) => {
                Instant::now() + Backoff::new(Duration::from_millis(250), Duration::from_secs(10)).delay(job.turns)
            }
            (outcome, Need::Refresh) => {
                outcome.unwrap_or_else(|error| tracing::warn!(node, %error, "Cannot refresh the Node's addresses"));
                job.began + self.refresh_period
            }
            (Err(error), Need::Initialise { .. }) => {
                // Azure is often a few seconds behind the kubelet.
                if job.turns >= 2 {
                    self.events.warning(job.node.object_ref(), "InitializationFailed", error);
                } else {
                    tracing::info!(node, %error, "Cannot initialise the Node yet");
                }
                job.began + Backoff::new(Duration::from_secs(2), Duration::from_mins(1)).delay(job.turns)
            }
        };
        job.again_at(time);
    }

    async fn identity(&self, node: &NodeView, id: Option<&ProviderId>, read: Read) -> Result<Identity, Failure> {
        if let Some(id) = id {
            let machine = self.machines.registry.machine(id, read).await.map_err(Unidentified::from)?;
            return Ok(identity::from_machine(node, id, &machine));
        }
        match self.metadata_for(node).filter(|_| !is_unmanaged(node)) {
            Some(metadata) => {
                Ok(identity::from_instance(node, &metadata.instance(Duration::ZERO).await?)
                    .map_err(Unidentified::from)?)
            }
            None => Ok(Identity::default()),
        }
    }

    async fn write(&self, job: &Job<Need>, identity: &Identity) -> Result<(), Failure> {
        let is_same = |node: &NodeView| node.uid == job.node.uid && node.provider_id == job.node.provider_id;
        let node = self.index.entry(&job.node.name).filter(|node| is_same(&node.view)).ok_or(NodeError::Outdated)?;
        if job.need == Need::Refresh {
            self.nodes.refresh_addresses(&node.view, identity).await?;
            return Ok(());
        }
        if !node.view.has_taint(UNINITIALIZED) {
            return Ok(());
        }
        // Before the write, since the watch may show its effect before its answer comes.
        self.initialised.lock().insert(Arc::clone(&node.view.name), Arc::clone(&node.view.uid));
        self.nodes.initialise(&node, identity, Initialisation { beta_labels: true, wait_for_routes: false }).await?;

        tracing::info!(node = &*node.view.name, "Initialised a Node");
        let age = node.view.created.map_or(0.0, |created| clock::now().duration_since(created).as_secs_f64());
        for histogram in [&metrics::NODE_SYNC_DELAY, &metrics::TAINT_REMOVAL_DELAY] {
            histogram.with_label_values(UNLABELLED).observe(age);
        }
        Ok(())
    }
}

/// Whether an answer lacks an address that the Node may have been given since Azure was read, as when a new VM takes it over.
fn may_be_outdated(identity: &Identity, job: &Job<Need>, node: &NodeView) -> bool {
    let is_known = |ip| identity.addresses.iter().any(|known| known.address.parse() == Ok(ip));
    !node.internal_ips().all(is_known)
        && (job.need == Need::Refresh || !node.internal_ips().eq(job.node.internal_ips()))
}
