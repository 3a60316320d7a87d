//! Starts the watches once, and the controllers anew with each config.

use std::sync::Arc;

use azure_ccm_autoscaler::Listener;
use azure_ccm_component::{clients::Clients, flags::given, health::Health, node::NodeView, watch::Index};
use kube::{Api, runtime::watcher};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    autoscaler,
    context::Context,
    flags::{Controller, Flags},
    nodes::{self, Initialiser, Ipam, Lifecycle},
    routes, services,
    source::Setup,
};

/// The state that the controllers share, and that outlives a reload of the config.
struct Shared {
    /// The Nodes that pass `--node-filter-requirements`.
    nodes: Index<NodeView>,
    /// Pod ranges and routes need every Node: a Node that the filter hid would lose its routes and its range.
    all_nodes: Index<NodeView>,
    ranges: Arc<nodes::PodRanges>,
    expected_deletions: nodes::ExpectedDeletions,
    listener: Option<Listener>,
}

/// Ends only if a controller or a watch does, which is a fault.
pub(crate) async fn run(flags: Arc<Flags>, clients: Clients, health: Health, mut setup: watch::Receiver<Arc<Setup>>) {
    let mut watches = JoinSet::new();
    let shared = Shared::start(&flags, &clients, &mut watches);
    loop {
        let current = Arc::clone(&setup.borrow_and_update());
        let mut controllers = JoinSet::new();
        if current.disabled {
            tracing::warn!("disableCloudProvider is set: the controllers stay stopped until it is unset");
        } else {
            let context = Arc::new(Context::new(Arc::clone(&flags), clients.clone(), health.clone(), &current));
            start_controllers(&context, &shared, &mut controllers);
        }
        tokio::select! {
            Ok(()) = setup.changed() => controllers.shutdown().await,
            Some(_) = controllers.join_next() => return,
            _ = watches.join_next() => return,
        }
    }
}

impl Shared {
    fn start(flags: &Flags, clients: &Clients, watches: &mut JoinSet<()>) -> Self {
        let mut watch_nodes = |selector: Option<&str>| {
            let index = Index::<NodeView>::default();
            let selection = watcher::Config { label_selector: selector.map(Into::into), ..Default::default() };
            watches.spawn(index.clone().follow(Api::all(clients.unfenced()), selection));
            index
        };
        let listener = match flags.autoscaler.listener() {
            _ if flags.dry_run => None,
            Ok(listener) => listener,
            // The flags were valid at start, but a certificate can have gone since.
            Err(problem) => {
                tracing::error!("{problem}");
                None
            }
        };
        let selector = given(&flags.node_filter_requirements);
        let nodes = watch_nodes(selector);
        let needs_all_nodes = flags.runs(Controller::Route) || flags.runs(Controller::Ipam) || listener.is_some();
        let all_nodes = if selector.is_some() && needs_all_nodes { watch_nodes(None) } else { nodes.clone() };
        Self {
            expected_deletions: nodes::ExpectedDeletions::new(nodes.clone()),
            listener,
            nodes,
            all_nodes,
            ranges: Arc::new(nodes::PodRanges::new(flags)),
        }
    }
}

fn start_controllers(context: &Arc<Context>, shared: &Shared, controllers: &mut JoinSet<()>) {
    let Shared { nodes, all_nodes, .. } = shared;
    let Context { flags, health, .. } = &**context;
    controllers.spawn(crate::metrics::export_caches(context.machines.registry.inventory().clone()));
    if flags.runs(Controller::Node) {
        let initialiser = Initialiser::new(context, nodes.clone());
        controllers.spawn(nodes::run_queue(initialiser, nodes.clone(), health.clone()));
    }
    if flags.runs(Controller::Lifecycle) {
        controllers.spawn(nodes::run_queue(
            Lifecycle::new(context, nodes.clone(), shared.expected_deletions.clone()),
            nodes.clone(),
            health.clone(),
        ));
    }
    if flags.runs(Controller::Lifecycle) || flags.runs(Controller::Service) {
        let events = context.recorder("node-controller", "cloud-node-lifecycle-controller");
        controllers.spawn(nodes::report_draining(nodes.clone(), events));
    }
    if flags.runs(Controller::Ipam) {
        controllers.spawn(Arc::clone(&shared.ranges).export_metrics());
        let ipam = Ipam::new(context, all_nodes, Arc::clone(&shared.ranges));
        controllers.spawn(nodes::run_queue(ipam, all_nodes.clone(), health.clone()));
    }
    if let Some(listener) = shared.listener.clone() {
        controllers.spawn(autoscaler::run(
            Arc::clone(context),
            listener,
            all_nodes.clone(),
            shared.expected_deletions.clone(),
        ));
    }
    if flags.runs(Controller::Service) {
        controllers.spawn(services::run(Arc::clone(context), nodes.clone()));
    }
    if flags.runs(Controller::Route) {
        controllers.spawn(routes::run(Arc::clone(context), all_nodes.clone()));
    }
}
