//! `service`: feeds Services, Nodes and endpoints to the load balancer engine, and tells Kubernetes what comes of it.

mod dry_run;
mod members;
mod namespaces;
mod patches;
mod progress;
mod views;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use azure_ccm_component::{
    health::Heartbeat,
    node::NodeView,
    watch::{Changes, Index},
};
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::{Engine, Service, Settings, Stage};
use kube::{Api, runtime::watcher};
use tokio::time::{sleep, timeout};

pub(crate) use self::{
    dry_run::{DryRunResult, rehearse},
    patches::Change as Patch,
};
use self::{
    members::Members,
    namespaces::Namespaces,
    patches::Patches,
    progress::Progress,
    views::{ServiceView, SliceView},
};
use crate::context::Context;

/// Changes come in groups, and one plan serves a group. A plan's cost grows with the Services, and so does the wait.
const GATHERING: (Duration, Duration) = (Duration::from_millis(50), Duration::from_micros(400));

pub(crate) async fn run(context: Arc<Context>, nodes: Index<NodeView>) {
    if context.config.load_balancer.sku == LoadBalancerSku::Basic {
        tracing::error!(
            "loadBalancerSku is basic, which Azure has retired: no Service is served, and no load balancer is touched. Upgrade to Standard"
        );
        return std::future::pending().await;
    }
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let (services, slices) =
        (Index::<ServiceView>::default(), settings.is_multiple().then(Index::<SliceView>::default));
    let watch_slices = async {
        match slices.clone() {
            Some(slices) => {
                slices
                    .follow(
                        Api::all(context.clients.unfenced()),
                        watcher::Config::default().labels(views::SERVICE_NAME),
                    )
                    .await
            }
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        () = services.clone().follow(Api::all(context.clients.unfenced()), watcher::Config::default()) => {}
        () = watch_slices => {}
        () = control(&context, settings, nodes, &services, slices.as_ref()) => {}
    }
}

async fn control(
    context: &Arc<Context>,
    settings: Settings,
    nodes: Index<NodeView>,
    services: &Index<ServiceView>,
    slices: Option<&Index<SliceView>>,
) {
    // Nothing is planned until every watch is whole: what is missing from a list would be taken out of Azure.
    let (node_changes, service_changes) = (nodes.subscribe().await, services.subscribe().await);
    let slice_changes = match slices {
        Some(slices) => Some(slices.subscribe().await),
        None => None,
    };
    let heartbeat = context.health.watch("service");
    let mut engine = Engine::new(settings.clone(), context.azure.clone(), context.machines.registry.clone());
    let mut namespaces = Namespaces::new(context, settings.selects_namespaces());
    let mut members = Members::new(context.machines.clone(), settings, nodes);
    let (mut patches, mut progress) = (Patches::new(context, services.clone()), Progress::new(Arc::clone(context)));
    let (mut given, mut has_nodes) = (Vec::new(), false);
    let mut due = Due { services: true, nodes: false, endpoints: true, turn: true };
    loop {
        heartbeat.beat();

        due.services |= !service_changes.take().is_empty();
        if due.services {
            let all = services.all().into_iter().filter_map(|view| view.service.clone());
            let now =
                namespaces.label(if context.clients.is_dry_run() { all.map(guarded).collect() } else { all.collect() });
            if now != given {
                (given, due.endpoints) = (now, true);
                due.turn |= engine.set_services(given.iter().cloned());
            }
        }
        // Until there is a Service, the Nodes are not even copied.
        members.is_needed |= !given.is_empty();
        if members.is_needed {
            let (changed, recovered) = members.update(node_changes.take());
            due.nodes |= changed || !std::mem::replace(&mut has_nodes, true);
            due.turn |= recovered.iter().filter(|node| engine.node_recovered(node)).count() > 0;
        }
        if let Some(slices) = slices.filter(|_| due.endpoints) {
            engine.set_endpoints(endpoints(&given, slices));
        }
        if due.nodes {
            engine.set_nodes(members.all());
        }
        if due.turn || due.nodes {
            let turn = engine.turn();
            patches.want(&turn.reports);
            progress.tell(&turn, &members);
        }

        due = Due::default();
        tokio::select! {
            () = engine.wait() => due.turn = true,
            _ = service_changes.next() => due.services = true,
            keys = node_changes.next(), if members.is_needed => members.unseen = keys,
            () = changed_slices(slice_changes.as_ref()) => due.endpoints = true,
            () = members.look_up() => due.nodes = true,
            () = namespaces.look_up() => due.services = true,
            () = patches.send(&mut progress) => {}
            () = sleep(Heartbeat::PERIOD) => {}
        }
        if due.services || due.endpoints || !members.unseen.is_empty() {
            let gathering = GATHERING.0 + GATHERING.1 * given.len().min(1000) as u32;
            timeout(gathering, patches.send(&mut progress)).await.ok();
        }
    }
}

/// No finalizer is added in a dry run, and what would follow it is to be shown all the same.
fn guarded(mut service: Arc<Service>) -> Arc<Service> {
    if service.stage == Stage::Unguarded {
        Arc::make_mut(&mut service).stage = Stage::Wanted;
    }
    service
}

/// What the engine has to be given anew.
#[derive(Default)]
struct Due {
    services: bool,
    nodes: bool,
    endpoints: bool,
    turn: bool,
}

async fn changed_slices(changes: Option<&Changes>) {
    match changes {
        Some(changes) => drop(changes.next().await),
        None => std::future::pending().await,
    }
}

fn endpoints(services: &[Arc<Service>], slices: &Index<SliceView>) -> HashMap<String, BTreeSet<Arc<str>>> {
    let locals = services.iter().filter(|service| service.health_check_port.is_some());
    let mut all: HashMap<_, _> = locals.map(|service| (service.key(), BTreeSet::new())).collect();
    for slice in slices.all() {
        if let Some(nodes) = all.get_mut(&slice.service) {
            nodes.extend(slice.nodes.iter().cloned());
        }
    }
    all
}
