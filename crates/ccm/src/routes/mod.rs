//! `route`: keeps the route table in step with the Nodes, and tells each Node whether it is routed.

mod dry_run;
mod next_hops;
mod node_status;
mod stale_routes;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use azure_ccm_arm::{Error, GroupId, Kind};
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    metrics::UNLABELLED,
    node::{NetworkStatus, NodeView},
    watch::Index,
};
use azure_ccm_node_identity::group_of;
use azure_ccm_routes::table::{AddressSearch, ClusterState, DeletedNode, NodeRoutes, SyncError, Synced, Table, Writer};
use azure_ccm_vmset::ProviderId;
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::dry_run::dry_run;
use self::{next_hops::NextHops, node_status::NodeStatus, stale_routes::StaleRouteCheck};
use crate::{
    context::Context,
    metrics::{self, Operation},
};

/// How often the table is read again, to find changes that others made.
const DRIFT_PERIOD: Duration = Duration::from_mins(5);
/// Nodes come in groups and get their ranges one by one, so a short wait lets one write serve many.
const DEBOUNCE: Duration = Duration::from_millis(300);
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// How soon to come back when the table is right but some Node's next hop or condition is not.
const UNFINISHED_RETRY: Duration = Duration::from_secs(2);
const GUARD_RESOURCE: &str = "route_table";

pub(crate) async fn run(context: Arc<Context>, index: Index<NodeView>) {
    let Some(table) = table(&context) else {
        tracing::error!("--configure-cloud-routes is on, but the config has no routeTableName: no route is made");
        return std::future::pending().await;
    };
    // An alert on an increase needs the series to start at zero.
    metrics::GUARD_REFUSALS.with_label_values(&[GUARD_RESOURCE]);
    let changes = index.subscribe().await;
    let heartbeat = context.health.watch("route");
    let backoff = Backoff::new(FIRST_RETRY, context.flags.route_reconciliation_period);
    let mut controller = Controller::new(&context, index, table);
    let mut drift_at = Instant::now() + DRIFT_PERIOD;
    let mut failures = 0;
    loop {
        heartbeat.during(sleep(context.config.routes.update_interval.unwrap_or(DEBOUNCE))).await;
        changes.take();
        let outcome = heartbeat.during(controller.sync()).await;
        if let Some(retry_at) = controller.writer.retries_at() {
            drift_at = drift_at.min(retry_at);
        }
        match outcome {
            Ok(progress) => {
                failures = 0;
                let wake_at = match progress {
                    Progress::Done => drift_at,
                    Progress::Unfinished => drift_at.min(Instant::now() + UNFINISHED_RETRY),
                };
                let next_cause = async {
                    tokio::select! {
                        biased;
                        _ = changes.next() => {}
                        () = controller.stale_routes.needs_sync() => {}
                        () = sleep_until(wake_at) => {}
                    }
                };
                heartbeat.during(next_cause).await;
            }
            // Changes of Nodes do not cut a backoff short: they join the write that ends it.
            Err(error) => {
                let min_wait = if let SyncError::Azure(error) = &error { error.min_wait() } else { Duration::ZERO };
                heartbeat.during(sleep(backoff.delay(failures).max(min_wait))).await;
                failures += 1;
            }
        }
        if drift_at <= Instant::now() {
            controller.invalidate();
            drift_at = Instant::now() + DRIFT_PERIOD;
        }
    }
}

/// The route table that the config names.
pub(crate) fn table(context: &Context) -> Option<Table> {
    let config = &context.config;
    let resources = &config.resources;
    let network_group = |name: &str| GroupId::new(resources.network_subscription_id.as_str(), name);
    let group = network_group(&resources.route_table_resource_group);
    let id = group.resource(Kind::RouteTable, resources.route_table_name.as_ref()?);
    let mut table = Table::new(id, resources.location.as_str().into(), context.flags.cluster_ranges());
    if let (Some(vnet), Some(subnet)) = (&resources.vnet_name, &resources.subnet_name) {
        let vnet = network_group(&resources.vnet_resource_group).resource(Kind::VirtualNetwork, vnet);
        table.subnet = Some(vnet.child("subnets", subnet));
    }
    // Like upstream, this does not tag a table in another group, which is likely to be someone else's.
    if group.name == resources.resource_group.as_str() {
        table.tagging = azure_ccm_connect::tagging(config);
    }
    table.ttl = if config.caches.disabled { Duration::ZERO } else { config.caches.route_table };
    table.pause = config.routes.update_waiting.unwrap_or_default();
    Some(table)
}

/// The cluster as the route table's writer needs it, so far without evidence for any removal.
fn cluster_state(nodes: &[Arc<NodeView>], next_hops: &NextHops) -> ClusterState {
    let routes_of = |node: &NodeView| NodeRoutes::new(node.pod_cidrs.to_vec(), next_hops.addresses(node).cloned());
    let was_routed = |node: &NodeView| !node.is_unmanaged() && node.has_network_status(NetworkStatus::RouteCreated);
    ClusterState {
        nodes: nodes.iter().map(|node| (node.name.to_string(), routes_of(node))).collect(),
        has_had_routes: nodes.iter().any(|node| was_routed(node)),
        ..ClusterState::default()
    }
}

fn deleted_node(node: &NodeView) -> DeletedNode {
    DeletedNode { name: node.name.to_string(), ranges: node.pod_cidrs.to_vec() }
}

/// A search for next hops that starts in the resource groups of the Nodes' VMs.
fn address_search(context: &Context, table: &Table, nodes: &[Arc<NodeView>], cluster: &ClusterState) -> AddressSearch {
    let own_group = &context.machines.own_group;
    let mut groups = BTreeSet::from([own_group.clone()]);
    for node in nodes.iter().filter(|node| !node.is_unmanaged()) {
        let id = node.provider_id.as_ref().and_then(|id| id.parse::<ProviderId>().ok());
        groups.insert(id.and_then(|id| id.vm().group()).unwrap_or_else(|| group_of(node, own_group)));
    }
    AddressSearch::new(context.azure.clone(), table.clone(), groups, &cluster.nodes)
}

enum Progress {
    Done,
    /// Some Node's next hop is still unknown, or its condition could not be written.
    Unfinished,
}

struct Controller<'a> {
    context: &'a Context,
    index: Index<NodeView>,
    table: Table,
    writer: Writer,
    next_hops: NextHops,
    node_status: NodeStatus,
    stale_routes: StaleRouteCheck,
    /// The Nodes as they were at the last sync, among which deletions are noticed.
    last_nodes: Vec<Arc<NodeView>>,
    /// The Nodes whose deletion was seen, until a sync has removed their routes.
    deleted_nodes: Vec<DeletedNode>,
    /// The cluster that the table was last made to match, and the result.
    last_sync: Option<(ClusterState, Synced)>,
}

impl<'a> Controller<'a> {
    fn new(context: &'a Context, index: Index<NodeView>, table: Table) -> Self {
        Self {
            context,
            last_nodes: index.all(),
            index,
            writer: Writer::new(context.azure.clone(), table.clone()),
            table,
            next_hops: NextHops::default(),
            node_status: NodeStatus::new(context),
            stale_routes: StaleRouteCheck::default(),
            deleted_nodes: Vec::new(),
            last_sync: None,
        }
    }

    /// Makes the next sync read the table again.
    fn invalidate(&mut self) {
        self.writer.invalidate();
        self.last_sync = None;
    }

    async fn sync(&mut self) -> Result<Progress, SyncError> {
        let nodes = self.index.all();
        self.note_deletions(&nodes);
        self.next_hops.update(&self.context.machines, &nodes).await;
        let mut cluster = cluster_state(&nodes, &self.next_hops);
        cluster.deleted_nodes.clone_from(&self.deleted_nodes);
        cluster.unused_addresses = self.stale_routes.evidence();

        let (synced, is_new) = match self.last_sync.take() {
            Some((matched, synced)) if matched == cluster => (synced, false),
            _ => (self.sync_table(&cluster, &nodes).await?, true),
        };
        self.deleted_nodes.clear();
        let search = || address_search(self.context, &self.table, &nodes, &cluster);
        self.stale_routes.after_sync(&synced.unexplained_next_hops, search);

        let conditions_written = self.node_status.update(&nodes, &synced, &self.next_hops).await;
        if is_new && let Err(error) = self.writer.sync_tags().await {
            report_failure(&error, "Cannot set the route table's tags");
        }
        self.last_sync = Some((cluster, synced));
        if conditions_written && self.next_hops.is_settled(&nodes) {
            Ok(Progress::Done)
        } else {
            Ok(Progress::Unfinished)
        }
    }

    /// A Node that is merely missing from a new list, as after a restore of etcd, may be about to register again.
    fn note_deletions(&mut self, nodes: &[Arc<NodeView>]) {
        let present: BTreeSet<_> = nodes.iter().map(|node| &node.uid).collect();
        for node in std::mem::replace(&mut self.last_nodes, nodes.to_vec()) {
            if !present.contains(&node.uid) && self.index.was_deleted(&node.uid) {
                self.deleted_nodes.push(deleted_node(&node));
            }
        }
    }

    async fn sync_table(&mut self, cluster: &ClusterState, nodes: &[Arc<NodeView>]) -> Result<Synced, SyncError> {
        metrics::ROUTE_SYNCS.with_label_values(UNLABELLED).inc();
        // The source is the controller. Upstream's label for each Node would make a series for each.
        let operation = |request| Operation::new(&self.context.config, request, "route_controller");
        let create = operation("routes_create_route");
        let delete = operation("routes_delete_route");
        let started_at = Instant::now();
        let outcome = self.writer.sync(cluster).await;
        match &outcome {
            Ok(synced) => {
                for _ in &synced.written {
                    create.succeeded(started_at.elapsed());
                }
                for _ in 0..synced.removed {
                    delete.succeeded(started_at.elapsed());
                }
            }
            Err(error) => {
                create.failed();
                report_failure(error, "Cannot bring the route table up to date");
                if !matches!(error, SyncError::Azure(Error::Throttled { .. } | Error::Busy { .. })) {
                    self.node_status.warn_unrouted(nodes, &error.to_string());
                }
                self.node_status.mark_unrouted(nodes, self.writer.unwritten()).await;
            }
        }
        outcome
    }
}

fn report_failure(error: &SyncError, message: &str) {
    if let SyncError::Guard(_) = error {
        metrics::GUARD_REFUSALS.with_label_values(&[GUARD_RESOURCE]).inc();
        tracing::error!(%error, "{message}");
    } else {
        tracing::warn!(%error, "{message}");
    }
}
