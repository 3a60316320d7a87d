//! `node-ipam`: gives each Node its pod ranges.

use std::{collections::HashSet, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    events::Recorder,
    node::{NodeError, NodeView, Nodes},
    watch::{Index, ObjectKey},
};
use azure_ccm_node_identity::Unidentified;
use azure_ccm_routes::ipam::{Allocator, MaskSizes, OfferError};
use azure_ccm_vmset::{Detail, Freshness, ProviderId, Read};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::queue::{Job, NodeReconciler};
use crate::{
    context::{Context, Machines},
    flags::{AllocatorType, Flags},
    metrics,
};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));
const MAX_CONCURRENT_NODES: usize = 16;
const METRICS_PERIOD: Duration = Duration::from_secs(5);

/// Which Node has which range. This outlives a reload of the config, because a patch that the reload cut off may yet land.
pub(crate) struct PodRanges {
    allocator: Mutex<Allocator>,
    /// The Nodes that the allocator knows.
    nodes: Mutex<HashSet<ObjectKey>>,
}

impl PodRanges {
    pub(crate) fn new(flags: &Flags) -> Self {
        let allocator = Allocator::new(&flags.cluster_ranges(), &flags.service_ranges());
        Self { allocator: Mutex::new(allocator), nodes: Mutex::default() }
    }

    fn observe(&self, name: &str, node: Option<&NodeView>) {
        match node {
            Some(node) => {
                self.allocator.lock().observe(name, &node.uid, &node.pod_cidrs);
                self.nodes.lock().insert(Arc::clone(&node.name));
            }
            None => {
                self.allocator.lock().forget(name);
                self.nodes.lock().remove(name);
            }
        }
    }

    /// Frees the ranges of Nodes that went while no controller was running.
    fn forget_missing(&self, index: &Index<NodeView>) {
        let known = self.nodes.lock().clone();
        for name in known.iter().filter(|name| index.get(name).is_none()) {
            self.observe(name, None);
        }
    }

    /// Keeps the allocator's metrics up to date, for ever.
    pub(crate) async fn export_metrics(self: Arc<Self>) {
        loop {
            let pools = self.allocator.lock().stats();
            for pool in pools {
                let label = [pool.range.to_string()];
                let allocated = metrics::RANGES_ALLOCATED.with_label_values(&label);
                allocated.inc_by(pool.allocations.saturating_sub(allocated.get()));
                let released = metrics::RANGES_RELEASED.with_label_values(&label);
                released.inc_by(pool.releases.saturating_sub(released.get()));
                metrics::RANGE_USAGE.with_label_values(&label).set(pool.usage);
            }
            sleep(METRICS_PERIOD).await;
        }
    }
}

/// Where the size of a Node's ranges comes from.
#[derive(Clone, Copy, PartialEq)]
enum MaskSource {
    Flags(MaskSizes),
    /// The tags of the VM's scale set or availability set.
    Tags,
}

/// The Node with this UID has no pod range.
#[derive(Clone, PartialEq)]
pub(crate) struct NeedsRanges {
    uid: Arc<str>,
}

#[derive(Debug, thiserror::Error)]
enum AssignError {
    #[error("cannot read the tags of the Node's set: {0}")]
    Tags(#[from] Unidentified),
    #[error(transparent)]
    Offer(#[from] OfferError),
    #[error(transparent)]
    Node(#[from] NodeError),
}

pub(crate) struct Ipam {
    ranges: Arc<PodRanges>,
    machines: Machines,
    nodes: Nodes,
    events: Recorder,
    mask_source: MaskSource,
    /// The ranges of `--cluster-cidr`, as the values of a metric's label.
    cluster_ranges: Vec<String>,
}

impl NodeReconciler for Ipam {
    type Work = NeedsRanges;
    const NAME: &'static str = "node-ipam";
    const BATCH_INTERVAL: Duration = Duration::from_millis(100);

    fn work_for(&self, name: &str, node: Option<&NodeView>) -> Option<NeedsRanges> {
        self.ranges.observe(name, node);
        let node = node?;
        let awaits_provider_id =
            self.mask_source == MaskSource::Tags && node.provider_id.is_none() && !node.is_unmanaged();
        if !node.pod_cidrs.is_empty() || node.deleting || awaits_provider_id {
            return None;
        }
        Some(NeedsRanges { uid: Arc::clone(&node.uid) })
    }

    async fn reconcile(&self, batch: Vec<Job<NeedsRanges>>) {
        if self.mask_source == MaskSource::Tags {
            let ids: Vec<ProviderId> =
                batch.iter().filter_map(|job| job.node.provider_id.as_ref()?.parse().ok()).collect();
            self.machines.registry.prefetch(&ids, Detail::Kind, Read::new(Freshness::Ttl, Priority::Normal)).await;
        }
        stream::iter(batch).for_each_concurrent(MAX_CONCURRENT_NODES, |job| self.run_job(job)).await;
    }
}

impl Ipam {
    pub(crate) fn new(context: &Context, index: &Index<NodeView>, ranges: Arc<PodRanges>) -> Self {
        ranges.forget_missing(index);
        let flags = &context.flags;
        Self {
            ranges,
            machines: context.machines.clone(),
            nodes: Nodes::new(context.clients.controller("node-controller")),
            events: context.recorder("node-controller", "cidrAllocator"),
            mask_source: match flags.cidr_allocator_type {
                AllocatorType::Range => MaskSource::Flags(flags.mask_sizes()),
                AllocatorType::Cloud => MaskSource::Tags,
            },
            cluster_ranges: flags.cluster_ranges().ranges().iter().map(ToString::to_string).collect(),
        }
    }

    async fn run_job(&self, job: Job<NeedsRanges>) {
        match self.assign(&job.node).await {
            Ok(()) | Err(AssignError::Offer(OfferError::NotWaiting)) => return,
            Err(AssignError::Node(NodeError::Outdated)) => {}
            Err(error @ AssignError::Offer(_)) => self.events.warning(job.node.object_ref(), "CIDRNotAvailable", error),
            Err(error) => self.events.warning(job.node.object_ref(), "CIDRAssignmentFailed", error),
        }
        let retry_at = Instant::now() + BACKOFF.delay(job.attempts);
        job.requeue_at(retry_at);
    }

    async fn assign(&self, node: &NodeView) -> Result<(), AssignError> {
        let sizes = match self.mask_source {
            MaskSource::Flags(sizes) => sizes,
            MaskSource::Tags => self.sizes_from_tags(node).await?,
        };
        let offer = self.ranges.allocator.lock().offer(&node.name, &node.uid, sizes)?;
        for (range, tries) in self.cluster_ranges.iter().zip(offer.tries) {
            metrics::RANGE_TRIES.with_label_values(&[range]).observe(tries as f64);
        }
        self.nodes.set_pod_cidrs(node, &offer.ranges).await?;
        tracing::info!(node = &*node.name, ranges = ?offer.ranges, "Gave a Node its pod ranges");
        Ok(())
    }

    /// A Node's range can never be changed, so a failed read is retried and does not fall back to the default size.
    async fn sizes_from_tags(&self, node: &NodeView) -> Result<MaskSizes, Unidentified> {
        let id = match &node.provider_id {
            Some(id) if !node.is_outside_azure() => id.parse()?,
            _ => return Ok(MaskSizes::default()),
        };
        let parent = self.machines.registry.parent(&id, Read::new(Freshness::Ttl, Priority::Normal)).await?;
        let tags = parent.map(|parent| parent.tags).unwrap_or_default();
        Ok(MaskSizes::from_tags(tags.iter().map(|(key, value)| (key.as_str(), value.as_deref().unwrap_or_default()))))
    }
}
