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
    routes,
    run::DRAIN_TIME,
    services,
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
        // A write that arrived after the new controllers had read Azure could create an address for a Service that has gone.
        if !clients.fence().wait_for_writes(DRAIN_TIME).await {
            tracing::warn!("The controllers start again although an earlier write has no answer yet");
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

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, time::Duration};

    use azure_ccm_arm::{Call, Client, Precondition, Priority, ResourceId, Transport};
    use azure_ccm_arm_sim::{GROUP, SUBSCRIPTION, Sim, network_id};
    use azure_ccm_component::fence::Fence;
    use kube::client::Body;
    use parking_lot::Mutex;
    use serde_json::json;
    use tokio::time::{sleep, timeout};
    use tower::{ServiceExt, service_fn};

    use super::*;
    use crate::source::Source;

    #[tokio::test(start_paused = true)]
    async fn new_controllers_start_only_once_the_writes_of_the_old_ones_have_arrived() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let config = json!({"subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": "eastus",
            "tenantId": "tenant", "aadClientId": "client", "aadClientSecret": "secret"});
        std::fs::write(&file, config.to_string()).unwrap();
        let config_flag = format!("--cloud-config={}", file.path().display());
        let arguments =
            ["program", &config_flag, "--controllers=service", "--instance-metadata-endpoint=http://127.0.0.1:1"];
        let flags: Arc<Flags> =
            Arc::new(azure_ccm_component::flags::parse(&[], arguments.map(Into::into)).unwrap().flags);

        let sim = Sim::new();
        let table: ResourceId = network_id("routeTables", "late").parse().unwrap();
        let azure = sim.clone();
        let slow_writes = service_fn(move |request: http::Request<_>| {
            let azure = azure.clone();
            async move {
                if request.method() == http::Method::PUT {
                    sleep(Duration::from_secs(3)).await;
                }
                azure.oneshot(request).await
            }
        });
        // Each start of the Service controller lists the Services.
        let had_arrived_at_starts = Arc::new(Mutex::new(Vec::new()));
        let (starts, path) = (Arc::clone(&had_arrived_at_starts), table.to_string());
        let api = service_fn(move |request: http::Request<Body>| {
            if request.uri().path().ends_with("/services") {
                starts.lock().push(!sim.get(&path).is_null());
            }
            std::future::pending::<Result<http::Response<Body>, Infallible>>()
        });
        let fence = Fence::new(false);
        let clients = flags.kube.guard(kube::Client::new(api, "default"), fence.clone());
        let mut source = Source::new(&flags, &clients, Transport::from_service(slow_writes), fence);
        let (publisher, setup) = watch::channel(Arc::new(source.first().await.unwrap()));
        let client = Client::new(setup.borrow().settings.clone());
        tokio::spawn(run(flags, clients, Health::default(), setup));

        let (body, call) = (json!({"location": "eastus"}), Call::new(Priority::Normal));
        let write = client.put(&table, &body, Precondition::None, &call);
        assert!(timeout(Duration::from_secs(1), write).await.is_err());
        publisher.send_modify(|_| {});
        sleep(Duration::from_secs(5)).await;
        assert_eq!(*had_arrived_at_starts.lock(), [false, true]);
    }
}
