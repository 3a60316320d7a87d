//! `node-ipam`: gives each Node its pod ranges.

use std::{collections::HashSet, sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    events::Recorder,
    node::{NodeError, NodeView, Nodes},
    watch::{Index, ObjectKey},
};
use azure_ccm_connect::identity::{Unidentified, is_unmanaged};
use azure_ccm_routes::ipam::{Allocator, MaskSizes, OfferError};
use azure_ccm_vmset::{Detail, Freshness, ProviderId, Read};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::chore::{Chore, Job};
use crate::{
    context::{Context, Machines},
    flags::{AllocatorType, Flags},
    metrics,
};

/// The allocator, and the Nodes that it has seen. It outlives a reload, since a patch that was cut off may yet land.
pub(crate) struct Ranges(Mutex<(Allocator, HashSet<ObjectKey>)>);

impl Ranges {
    pub(crate) fn new(flags: &Flags) -> Self {
        Self(Mutex::new((Allocator::new(&flags.cluster_ranges(), &flags.service_ranges()), HashSet::new())))
    }

    fn observe(&self, key: &str, node: Option<&NodeView>) {
        let (allocator, seen) = &mut *self.0.lock();
        match node {
            Some(node) => {
                allocator.observe(key, &node.uid, &node.pod_cidrs);
                seen.insert(Arc::clone(&node.name));
            }
            None => {
                allocator.forget(key);
                seen.remove(key);
            }
        }
    }

    async fn export(self: Arc<Self>) {
        while Arc::strong_count(&self) > 1 {
            for pool in self.0.lock().0.stats() {
                let label = [pool.range.to_string()];
                for (counter, total) in
                    [(&metrics::RANGES_ALLOCATED, pool.allocations), (&metrics::RANGES_RELEASED, pool.releases)]
                {
                    let counter = counter.with_label_values(&label);
                    counter.inc_by(total.saturating_sub(counter.get()));
                }
                metrics::RANGE_USAGE.with_label_values(&label).set(pool.usage);
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }
}

pub(crate) struct Ipam {
    ranges: Arc<Ranges>,
    machines: Machines,
    nodes: Nodes,
    events: Recorder,
    /// `None` if the tags of each Node's set say.
    sizes: Option<MaskSizes>,
    labels: Vec<String>,
    _exporter: tokio::task::JoinSet<()>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("cannot read the tags of the Node's set: {0}")]
    Tags(#[from] Unidentified),
    #[error(transparent)]
    Offer(#[from] OfferError),
    #[error(transparent)]
    Node(#[from] NodeError),
}

impl Chore for Ipam {
    /// The Node's UID.
    type Need = Arc<str>;
    const NAME: &'static str = "node-ipam";
    const TICK: Duration = Duration::from_millis(100);

    fn need(&self, key: &str, node: Option<&NodeView>) -> Option<Arc<str>> {
        self.ranges.observe(key, node);
        let can_tell = |node: &NodeView| self.sizes.is_some() || node.provider_id.is_some() || is_unmanaged(node);
        node.filter(|node| node.pod_cidrs.is_empty() && !node.deleting && can_tell(node))
            .map(|node| Arc::clone(&node.uid))
    }

    async fn run(&self, batch: Vec<Job<Arc<str>>>) {
        if self.sizes.is_none() {
            let ids: Vec<ProviderId> =
                batch.iter().filter_map(|job| job.node.provider_id.as_ref()?.parse().ok()).collect();
            self.machines.registry.prefetch(&ids, Detail::Kind, Read::new(Freshness::Ttl, Priority::Normal)).await;
        }
        stream::iter(batch).for_each_concurrent(16, |job| self.serve(job)).await;
    }
}

impl Ipam {
    pub(crate) fn new(context: &Context, index: &Index<NodeView>, ranges: Arc<Ranges>) -> Self {
        let seen = ranges.0.lock().1.clone();
        seen.iter().filter(|key| index.get(key).is_none()).for_each(|key| ranges.observe(key, None));
        let mut exporter = tokio::task::JoinSet::new();
        exporter.spawn(Arc::clone(&ranges).export());
        let flags = &context.flags;
        Self {
            ranges,
            machines: context.machines.clone(),
            nodes: Nodes::new(context.clients.controller("node-controller")),
            events: context.recorder("node-controller", "cidrAllocator"),
            sizes: (flags.cidr_allocator_type == AllocatorType::Range).then(|| flags.mask_sizes()),
            labels: flags.cluster_ranges().ranges().iter().map(ToString::to_string).collect(),
            _exporter: exporter,
        }
    }

    async fn serve(&self, job: Job<Arc<str>>) {
        match self.assign(&job).await {
            Ok(()) | Err(Failure::Offer(OfferError::NotWaiting)) => return,
            Err(Failure::Node(NodeError::Outdated)) => {}
            Err(error @ Failure::Offer(_)) => self.events.warning(job.node.object_ref(), "CIDRNotAvailable", error),
            Err(error) => self.events.warning(job.node.object_ref(), "CIDRAssignmentFailed", error),
        }
        let time = Instant::now() + Backoff::new(Duration::from_secs(1), Duration::from_secs(15)).delay(job.turns);
        job.again_at(time);
    }

    async fn assign(&self, job: &Job<Arc<str>>) -> Result<(), Failure> {
        let node = &job.node;
        let sizes = match self.sizes {
            Some(sizes) => sizes,
            None => self.tagged_sizes(job).await?,
        };
        let offer = self.ranges.0.lock().0.offer(&node.name, &node.uid, sizes)?;
        for (label, tries) in self.labels.iter().zip(offer.tries) {
            metrics::RANGE_TRIES.with_label_values(&[label]).observe(tries as f64);
        }
        self.nodes.set_pod_cidrs(node, &offer.ranges).await?;
        tracing::info!(node = &*node.name, ranges = ?offer.ranges, "Gave a Node its pod ranges");
        Ok(())
    }

    /// A range can never be changed, so an error waits and does not mean the default size.
    async fn tagged_sizes(&self, job: &Job<Arc<str>>) -> Result<MaskSizes, Unidentified> {
        let Some(id) = job.node.provider_id.as_ref().filter(|_| !is_unmanaged(&job.node)) else {
            return Ok(MaskSizes::default());
        };
        let (id, read) = (id.parse()?, Read::new(Freshness::Ttl, Priority::Normal));
        let tags = self.machines.registry.parent(&id, read).await?.map(|parent| parent.tags).unwrap_or_default();
        Ok(MaskSizes::from_tags(tags.iter().map(|(key, value)| (key.as_str(), value.as_deref().unwrap_or_default()))))
    }
}
