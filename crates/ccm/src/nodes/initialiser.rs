//! `cloud-node`: gives new Nodes their provider ID, labels and addresses, and keeps those up to date.

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    clock,
    events::Recorder,
    metrics::UNLABELLED,
    node::{Identity, Initialisation, NodeError, NodeView, Nodes, TopologyLabels, UNINITIALIZED},
    process::host_name,
    watch::{Entry, Index},
};
use azure_ccm_node_identity::{self as identity, Unidentified};
use azure_ccm_vmset::{AddressScope, Detail, Freshness, ProviderId, Read};
use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use super::queue::{Job, NodeReconciler};
use crate::{
    context::{Context, Machines},
    flags::Flags,
    metrics,
};

const MAX_CONCURRENT_NODES: usize = 8;
const FAILURE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_mins(1));
/// Every attempt asks Azure again, so conflicts that a lagging watch causes must not be retried at once.
const CONFLICT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_mins(1));
/// ARM is often a few seconds behind the kubelet, so the first failures raise no Warning.
const QUIET_ATTEMPTS: u32 = 2;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Work {
    Initialise {
        uid: Arc<str>,
        provider_id: Option<Arc<str>>,
    },
    /// Copy the beta labels to the stable ones, as Kubernetes' own `cloud-node` controller does.
    SyncLabels,
    RefreshAddresses,
}

#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error(transparent)]
    Machine(#[from] Unidentified),
    #[error(transparent)]
    Metadata(#[from] azure_ccm_imds::Error),
    #[error(transparent)]
    Node(#[from] NodeError),
}

/// With `useInstanceMetadata`, the Node that this process runs on is read from instance metadata, not from ARM.
struct LocalNode {
    name: String,
    metadata: azure_ccm_imds::Client,
}

impl LocalNode {
    fn new(context: &Context) -> Option<Self> {
        if !context.config.nodes.use_instance_metadata {
            return None;
        }
        let name = std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty()).unwrap_or_else(host_name);
        let metadata = azure_ccm_imds::Client::new(context.flags.instance_metadata_endpoint.clone()).ok()?;
        Some(Self { name: name.to_lowercase(), metadata })
    }
}

pub(crate) struct Initialiser {
    flags: Arc<Flags>,
    machines: Machines,
    index: Index<NodeView>,
    nodes: Nodes,
    events: Recorder,
    local_node: Option<LocalNode>,
}

impl NodeReconciler for Initialiser {
    type Work = Work;
    const NAME: &'static str = "cloud-node";
    const BATCH_INTERVAL: Duration = Duration::from_millis(500);

    fn work_for(&self, _name: &str, node: Option<&NodeView>) -> Option<Work> {
        let node = node?;
        if self.flags.leaves_to_node_manager(node) {
            None
        } else if node.has_taint(UNINITIALIZED) {
            Some(Work::Initialise { uid: Arc::clone(&node.uid), provider_id: node.provider_id.clone() })
        } else if node.is_outside_azure() {
            None
        } else if !node.labels_out_of_step(TopologyLabels::Beta).is_empty() {
            Some(Work::SyncLabels)
        } else {
            // Any other Node may have a node manager, which would write a different list of addresses.
            node.is_initialised_by_cloud_node.then_some(Work::RefreshAddresses)
        }
    }

    fn initial_delay(&self, work: &Work) -> Duration {
        match work {
            Work::RefreshAddresses => self.flags.node_status_update_frequency,
            Work::Initialise { .. } | Work::SyncLabels => Duration::ZERO,
        }
    }

    async fn reconcile(&self, batch: Vec<Job<Work>>) {
        let (new_nodes, others): (Vec<_>, Vec<_>) =
            batch.into_iter().partition(|job| matches!(job.work, Work::Initialise { .. }));
        // VM names and instance ids are reused, so an answer from before the Node was seen may describe another VM.
        let since = new_nodes.iter().map(|job| if job.attempts == 0 { job.queued_at } else { job.started_at }).max();
        let fresh = Read::new(since.map_or(Freshness::Ttl, Freshness::Since), Priority::Normal);
        let cached = Read::new(Freshness::Ttl, Priority::Background);
        tokio::join!(
            self.run_jobs(new_nodes, Detail::Machine, fresh),
            self.run_jobs(others, Detail::Addresses, cached)
        );
    }
}

impl Initialiser {
    pub(crate) fn new(context: &Context, index: Index<NodeView>) -> Self {
        Self {
            flags: Arc::clone(&context.flags),
            machines: context.machines.clone(),
            index,
            nodes: Nodes::new(context.clients.controller("node-controller")),
            events: context.recorder("node-controller", "cloud-node-controller"),
            local_node: LocalNode::new(context),
        }
    }

    fn metadata_for(&self, node: &NodeView) -> Option<&azure_ccm_imds::Client> {
        let local = self.local_node.as_ref()?;
        (*local.name == *node.name && !node.is_outside_azure()).then_some(&local.metadata)
    }

    fn needs_arm(&self, job: &Job<Work>) -> bool {
        job.work != Work::SyncLabels && !job.node.is_outside_azure() && self.metadata_for(&job.node).is_none()
    }

    /// Jobs that need nothing from ARM do not wait for its lists.
    async fn run_jobs(&self, jobs: Vec<Job<Work>>, detail: Detail, read: Read) {
        let (with_arm, without_arm): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| self.needs_arm(job));
        let without_arm =
            stream::iter(without_arm).for_each_concurrent(MAX_CONCURRENT_NODES, |job| self.run_job(job, None, read));
        let with_arm = async {
            let nodes: Vec<_> = with_arm.iter().map(|job| &*job.node).collect();
            let ids = self.machines.identify(&nodes, detail, read).await;
            stream::iter(with_arm.into_iter().zip(ids))
                .for_each_concurrent(MAX_CONCURRENT_NODES, |(job, id)| self.run_job(job, Some(id), read))
                .await;
        };
        tokio::join!(without_arm.boxed(), with_arm);
    }

    async fn run_job(&self, job: Job<Work>, id: Option<Result<ProviderId, Unidentified>>, read: Read) {
        let outcome = match id.transpose() {
            Ok(id) => self.sync(&job, id.as_ref(), read).await,
            Err(error) => Err(error.into()),
        };
        let node = &*job.node.name;
        let next_refresh = job.started_at + self.flags.node_status_update_frequency;
        let retry_at = job.started_at + FAILURE_BACKOFF.delay(job.attempts);
        let requeue_at = match (outcome, &job.work) {
            (Ok(()), Work::RefreshAddresses) => next_refresh,
            (Ok(()), _) => return,
            (Err(SyncError::Node(NodeError::Outdated)), _) => Instant::now() + CONFLICT_BACKOFF.delay(job.attempts),
            (Err(error), Work::RefreshAddresses) => {
                tracing::warn!(node, %error, "Cannot refresh the Node's addresses");
                next_refresh
            }
            (Err(error), Work::SyncLabels) => {
                tracing::warn!(node, %error, "Cannot bring the Node's topology labels into step");
                retry_at
            }
            (Err(error), Work::Initialise { .. }) => {
                if job.attempts < QUIET_ATTEMPTS {
                    tracing::info!(node, %error, "Cannot initialise the Node yet");
                } else {
                    self.events.warning(job.node.object_ref(), "InitializationFailed", error);
                }
                retry_at
            }
        };
        job.requeue_at(requeue_at);
    }

    async fn sync(&self, job: &Job<Work>, id: Option<&ProviderId>, read: Read) -> Result<(), SyncError> {
        if job.work == Work::SyncLabels {
            return Ok(self.nodes.copy_topology_labels(&self.current(job)?, TopologyLabels::Beta).await?);
        }
        let mut identity = self.read_identity(job, id, read).await?;
        if may_be_outdated(&identity, job, &self.current(job)?.view) {
            identity = self.read_identity(job, id, read.with(Freshness::Since(Instant::now()))).await?;
        }
        let node = self.current(job)?;
        identity.drop_addresses_not_provided(&node.view).map_err(NodeError::from)?;
        if job.work == Work::RefreshAddresses {
            self.nodes.refresh_addresses(&node.view, &identity).await?;
            return Ok(());
        }
        self.initialise(&node, &identity).await
    }

    /// The job's Node as it is now, unless it has been replaced or given another provider ID.
    fn current(&self, job: &Job<Work>) -> Result<Entry<NodeView>, NodeError> {
        let is_same = |node: &NodeView| node.uid == job.node.uid && node.provider_id == job.node.provider_id;
        self.index.entry(&job.node.name).filter(|entry| is_same(&entry.view)).ok_or(NodeError::Outdated)
    }

    async fn read_identity(&self, job: &Job<Work>, id: Option<&ProviderId>, read: Read) -> Result<Identity, SyncError> {
        let node = &*job.node;
        if let Some(id) = id {
            let registry = &self.machines.registry;
            if job.work == Work::RefreshAddresses {
                let addresses = registry.addresses(id, AddressScope::All, read).await.map_err(Unidentified::from)?;
                return Ok(identity::from_addresses(node, &addresses));
            }
            let machine = registry.machine(id, read).await.map_err(Unidentified::from)?;
            return Ok(identity::from_machine(node, id, &machine));
        }
        let Some(metadata) = self.metadata_for(node) else { return Ok(Identity::default()) };
        let instance = metadata.instance(Duration::ZERO).await?;
        Ok(identity::from_instance(node, &instance).map_err(Unidentified::from)?)
    }

    async fn initialise(&self, node: &Entry<NodeView>, identity: &Identity) -> Result<(), SyncError> {
        if !node.view.has_taint(UNINITIALIZED) {
            return Ok(());
        }
        let options = Initialisation { beta_labels: true, wait_for_routes: false, by_cloud_node: true };
        self.nodes.initialise(node, identity, options).await?;

        self.events.normal(node.view.object_ref(), "Synced", "Node synced successfully");
        let age = node.view.created.map_or(0.0, |created| clock::now().duration_since(created).as_secs_f64());
        metrics::NODE_SYNC_DELAY.with_label_values(UNLABELLED).observe(age);
        metrics::TAINT_REMOVAL_DELAY.with_label_values(UNLABELLED).observe(age);
        Ok(())
    }
}

/// Whether the Node has an address that `identity` lacks and that may be newer than Azure's answer. That happens when a new
/// VM takes over the Node.
fn may_be_outdated(identity: &Identity, job: &Job<Work>, current: &NodeView) -> bool {
    let is_known = |ip| identity.addresses.iter().any(|known| known.address.parse() == Ok(ip));
    if current.internal_ips().all(is_known) {
        return false;
    }
    let answer_was_cached = job.work == Work::RefreshAddresses;
    let changed_meanwhile = !current.internal_ips().eq(job.node.internal_ips());
    answer_was_cached || changed_meanwhile
}

#[cfg(test)]
mod tests {
    use azure_ccm_arm::GroupId;
    use azure_ccm_arm_sim::{GROUP, SUBSCRIPTION, Sim};
    use azure_ccm_component::health::Health;
    use azure_ccm_vmset::{Registry, conformance};
    use clap::Parser;
    use http::StatusCode;
    use kube::Api;
    use serde_json::json;
    use tokio::time::timeout;

    use super::*;
    use crate::nodes::{recording_api_server, run_queue};

    #[tokio::test(start_paused = true)]
    async fn a_new_node_whose_patches_keep_conflicting_is_tried_about_once_a_minute() {
        let sim = Sim::new();
        let vm = sim.add_vm("vm", "vm");
        let node = json!({
            "metadata": {"name": vm.node_name, "uid": "the-uid", "resourceVersion": "7", "creationTimestamp": clock::now()},
            "spec": {"providerID": vm.provider_id(), "taints": [{"key": UNINITIALIZED, "effect": "NoSchedule"}]},
        });
        let (client, writes) = recording_api_server::connect(node, StatusCode::CONFLICT);
        let inventory = conformance::inventory(&sim);
        let kinds = azure_ccm_connect::built_in_kinds(&Default::default(), &inventory);
        let index = Index::default();
        let initialiser = Initialiser {
            flags: Arc::new(Flags::parse_from(["cloud-controller-manager"])),
            machines: Machines {
                registry: Registry::new(inventory, kinds),
                own_group: GroupId::new(SUBSCRIPTION, GROUP),
            },
            index: index.clone(),
            nodes: Nodes::new(client.clone()),
            events: Recorder::new(client.clone(), "test"),
            local_node: None,
        };
        tokio::spawn(index.clone().follow(Api::all(client), Default::default()));
        let running = run_queue(initialiser, index, Health::default());
        timeout(Duration::from_mins(15), running).await.expect_err("the controller has stopped");

        let late = writes.lock().iter().filter(|(at, ..)| *at > Duration::from_mins(5)).count();
        assert!((5..=20).contains(&late), "{late} patches in ten minutes");
    }
}
