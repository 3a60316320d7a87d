//! `route`: keeps the route table in step with the Nodes, and tells each whether it is routed.

mod next_hops;

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::{GroupId, Kind};
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{
    events::Recorder,
    health::Heartbeat,
    metrics::UNLABELLED,
    node::{NetworkStatus, NodeError, NodeView, Nodes},
    watch::{Index, ObjectKey},
};
use azure_ccm_connect::identity::is_unmanaged;
use azure_ccm_routes::table::{self, NodeRoutes, Obstacle, Synced, Table, Writer};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use self::next_hops::NextHops;
use crate::{
    context::Context,
    metrics::{self, Operation},
};

const DRIFT_PERIOD: Duration = Duration::from_mins(5);
/// Nodes come in groups, and get their ranges one by one.
const GATHERING: Duration = Duration::from_millis(300);

pub(crate) async fn run(context: Arc<Context>, index: Index<NodeView>) {
    let Some(table) = table(&context) else {
        tracing::error!("--configure-cloud-routes is on, but the config has no routeTableName: no route is made");
        return std::future::pending().await;
    };
    let changes = index.subscribe().await;
    let heartbeat = context.health.watch("route");
    let mut controller = Controller {
        writer: Writer::new(context.azure.clone(), table),
        next_hops: NextHops::default(),
        nodes: Nodes::new(context.clients.controller("route-controller")),
        events: context.recorder("route-controller", "route_controller"),
        reported: HashMap::new(),
        synced: None,
        context: &context,
    };
    let (mut drift_at, mut retry_at, mut failures) = (Instant::now() + DRIFT_PERIOD, Some(Instant::now()), 0);
    loop {
        heartbeat.beat();
        let wake = retry_at.unwrap_or(drift_at).min(drift_at).min(Instant::now() + Heartbeat::PERIOD);
        let mut is_due = match timeout_at(wake, changes.next()).await {
            // Changes do not cut a backoff short: they join the write that ends it.
            Ok(_) => failures == 0,
            Err(_) => retry_at.is_some_and(|time| time <= Instant::now()),
        };
        if drift_at <= Instant::now() {
            controller.writer.forget();
            (drift_at, controller.synced, is_due) = (Instant::now() + DRIFT_PERIOD, None, true);
        }
        if !is_due {
            continue;
        }
        heartbeat.during(sleep(context.config.routes.update_interval.unwrap_or(GATHERING))).await;
        changes.take();
        let pause = match heartbeat.during(controller.sync(index.all())).await {
            Ok(is_complete) => {
                failures = 0;
                (!is_complete).then_some(Duration::from_secs(2))
            }
            Err(least) => {
                failures += 1;
                Some(
                    Backoff::new(Duration::from_millis(500), context.flags.route_reconciliation_period)
                        .delay(failures)
                        .max(least),
                )
            }
        };
        retry_at = pause.map(|pause| Instant::now() + pause);
        drift_at = controller.writer.retries_at().map_or(drift_at, |time| time.min(drift_at));
    }
}

/// One sync, for a client that only rehearses. Gives the Nodes that would have no route, and why.
pub(crate) async fn rehearse(
    context: &Context,
    nodes: &[Arc<NodeView>],
) -> Result<Vec<(String, String)>, azure_ccm_arm::Error> {
    let Some(table) = table(context) else { return Ok(Vec::new()) };
    let mut next_hops = NextHops::default();
    // A round ends after a time, with the Nodes that it did not get to neither known nor failed.
    while !next_hops.update(&context.machines, nodes).await && nodes.iter().any(|node| next_hops.is_unasked(node)) {}
    let synced = Writer::new(context.azure.clone(), table).sync(&wanted(nodes, &next_hops)).await?;
    let obstacle = |node: &Arc<NodeView>| {
        let obstacle = synced.unrouted.get(&*node.name).filter(|_| !is_unmanaged(node))?;
        Some((node.name.to_string(), next_hops.failure(node).unwrap_or_else(|| obstacle.to_string())))
    };
    Ok(nodes.iter().filter_map(obstacle).collect())
}

fn wanted(nodes: &[Arc<NodeView>], next_hops: &NextHops) -> table::Nodes {
    nodes
        .iter()
        .map(|node| (node.name.to_string(), NodeRoutes::new(node.pod_cidrs.to_vec(), next_hops.of(node).cloned())))
        .collect()
}

pub(crate) fn table(context: &Context) -> Option<Table> {
    let (config, resources) = (&context.config, &context.config.resources);
    let group = GroupId::new(resources.network_subscription_id.as_str(), resources.route_table_resource_group.as_str());
    let id = group.resource(Kind::RouteTable, resources.route_table_name.as_ref()?);
    let mut table = Table::new(id, resources.location.as_str().into(), context.flags.cluster_ranges());
    if group.name == resources.resource_group.as_str() {
        table.tagging = azure_ccm_connect::tagging(config);
    }
    table.ttl = if config.caches.disabled { Duration::ZERO } else { config.caches.route_table };
    table.pause = config.routes.update_waiting.unwrap_or_default();
    Some(table)
}

struct Controller<'a> {
    context: &'a Context,
    writer: Writer,
    next_hops: NextHops,
    nodes: Nodes,
    events: Recorder,
    /// The last Warning of each Node that has one.
    reported: HashMap<ObjectKey, String>,
    /// What the table was last made to match, and with what result.
    synced: Option<(table::Nodes, Synced)>,
}

impl Controller<'_> {
    /// Gives whether nothing is left to try again, or the least wait after a failure.
    async fn sync(&mut self, nodes: Vec<Arc<NodeView>>) -> Result<bool, Duration> {
        let hops_known = self.next_hops.update(&self.context.machines, &nodes).await;
        let wanted = wanted(&nodes, &self.next_hops);

        let synced = match self.synced.take().filter(|(matched, _)| *matched == wanted) {
            Some((_, synced)) => synced,
            None => self.write(&wanted, &nodes).await?,
        };
        let all_told = self.tell(&nodes, &synced).await;
        self.synced = Some((wanted, synced));
        Ok(hops_known && all_told)
    }

    async fn write(&mut self, wanted: &table::Nodes, nodes: &[Arc<NodeView>]) -> Result<Synced, Duration> {
        metrics::ROUTE_SYNCS.with_label_values(UNLABELLED).inc();
        // One write serves many Nodes, and a label for each would make a series for each.
        let [create, delete] = ["routes_create_route", "routes_delete_route"]
            .map(|request| Operation::new(&self.context.config, request, "route_controller"));
        let began = Instant::now();
        let error = match self.writer.sync(wanted).await {
            Ok(synced) => {
                synced.written.iter().for_each(|_| create.succeeded(began.elapsed()));
                (0..synced.removed).for_each(|_| delete.succeeded(began.elapsed()));
                return Ok(synced);
            }
            Err(error) => error,
        };
        create.failed();
        tracing::warn!(%error, "Cannot bring the route table up to date");
        for node in nodes.iter().filter(|node| !node.pod_cidrs.is_empty() && !has_condition(node, true)) {
            if !matches!(error, azure_ccm_arm::Error::Throttled { .. } | azure_ccm_arm::Error::Busy { .. }) {
                self.report(node, error.to_string());
            }
        }
        Err(error.min_wait())
    }

    fn report(&mut self, node: &NodeView, reason: String) {
        if self.reported.get(&node.name) != Some(&reason) {
            self.events.warning(
                node.object_ref(),
                "FailedToCreateRoute",
                format!("Could not create a route for node {}: {reason}", node.name),
            );
            self.reported.insert(Arc::clone(&node.name), reason);
        }
    }

    /// Gives whether every condition is as it should be.
    async fn tell(&mut self, nodes: &[Arc<NodeView>], synced: &Synced) -> bool {
        self.reported.retain(|name, _| synced.unrouted.contains_key(&**name));
        let mut patches = Vec::new();
        for node in nodes.iter().filter(|node| !node.pod_cidrs.is_empty()) {
            let obstacle = synced.unrouted.get(&*node.name).filter(|_| !is_unmanaged(node));
            match (obstacle, self.next_hops.failure(node)) {
                // Its turn has not come yet.
                (Some(Obstacle::UnknownNextHop(_)), None) => continue,
                (Some(Obstacle::UnknownNextHop(_)), Some(failure)) => self.report(node, failure),
                (Some(obstacle), _) => self.report(node, obstacle.to_string()),
                (None, _) => {}
            }
            if !has_condition(node, obstacle.is_none()) {
                patches.push((Arc::clone(node), obstacle.is_none()));
            }
        }
        let nodes = &self.nodes;
        let patch = |(node, routed): (Arc<NodeView>, bool)| async move {
            let error = nodes
                .set_network_status(&node, network_status(routed))
                .await
                .err()
                .filter(|error| !matches!(error, NodeError::Outdated));
            error
                .inspect(
                    |error| tracing::warn!(node = &*node.name, %error, "Cannot set the NetworkUnavailable condition"),
                )
                .is_none()
        };
        stream::iter(patches)
            .map(patch)
            .buffer_unordered(16)
            .fold(true, |all, one| std::future::ready(all && one))
            .await
    }
}

fn network_status(routed: bool) -> NetworkStatus {
    if routed { NetworkStatus::RouteCreated } else { NetworkStatus::NoRouteCreated }
}

fn has_condition(node: &NodeView, routed: bool) -> bool {
    node.has_network_status(network_status(routed))
}
