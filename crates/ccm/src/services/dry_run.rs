//! Runs the engine once, to its end, with a client that only records writes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_component::{
    node::NodeView,
    watch::{Index, snapshot},
};
use azure_ccm_lb::{Engine, IdentityMismatch, NodeFailure, Orphan, ServiceStatus, Settings, Stage};
use tokio::time::timeout;

use super::{
    conditions::Conditions,
    feed::Feed,
    members::Members,
    patches::ServicePatch,
    views::{ServiceView, SliceView},
};
use crate::context::Context;

/// With nothing running for this long, what is left is waiting for a retry or for someone else.
const MAX_IDLE: Duration = Duration::from_secs(5);

/// What the Service controller would do.
pub(crate) struct DryRunResult {
    /// Where each Service would stand, in the order of their names.
    pub(crate) statuses: Vec<ServiceStatus>,
    /// What would be written to each Service.
    pub(crate) patches: Vec<(String, ServicePatch)>,
    /// What the running controller manager last said of each Service. A dry run cannot find out what Azure refuses.
    pub(crate) conditions: BTreeMap<String, Conditions>,
    pub(crate) identity_mismatch: Option<IdentityMismatch>,
    pub(crate) node_failures: Vec<NodeFailure>,
    pub(crate) orphans: Vec<Orphan>,
}

/// `deleted` are the Nodes that would be gone by then.
pub(crate) async fn dry_run(
    context: &Context,
    nodes: Index<NodeView>,
    deleted: &BTreeSet<Arc<str>>,
) -> Result<DryRunResult, String> {
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let mut engine = Engine::new(settings.clone(), context.azure.clone(), context.machines.registry.clone());
    let services = snapshot::<ServiceView>(&context.clients, None).await?;
    let feed = feed_services(context, &settings, &services, &mut engine).await?;
    if feed.has_had_services() {
        let mut members = Members::new(context.machines.clone(), settings, nodes.clone());
        members.nodes_changed(nodes.subscribe().await.take(), &mut engine);
        members.apply_answers(members.look_up_all().await, &mut engine);
        deleted.iter().for_each(|name| engine.delete_node(name));
    }
    let (node_failures, identity_mismatch) = run_to_the_end(&mut engine).await;

    let mut statuses: Vec<_> = engine.statuses().cloned().collect();
    statuses.sort_by_cached_key(|status| status.service.key());
    let mut patches = Vec::new();
    let mut conditions = BTreeMap::new();
    for status in &statuses {
        let key = status.service.key();
        let Some(view) = services.get(&key) else { continue };
        conditions.insert(key.clone(), view.conditions.clone());
        if view.service.as_ref().is_some_and(|service| service.stage == Stage::NeedsFinalizer) {
            patches.push((key.clone(), ServicePatch::AddFinalizer));
        }
        patches.extend(ServicePatch::needed(&status.service, &status.progress).map(|patch| (key, patch)));
    }
    Ok(DryRunResult {
        statuses,
        patches,
        conditions,
        identity_mismatch,
        node_failures,
        orphans: engine.orphans().iter().cloned().collect(),
    })
}

pub(super) async fn feed_services(
    context: &Context,
    settings: &Settings,
    services: &Index<ServiceView>,
    engine: &mut Engine,
) -> Result<Feed, String> {
    let slices =
        if settings.needs_endpoints() { Some(snapshot::<SliceView>(&context.clients, None).await?) } else { None };
    let mut feed = Feed::new(context, settings, services.clone(), slices.clone());
    if let Some(slices) = slices {
        feed.slices_changed(slices.subscribe().await.take(), engine);
    }
    feed.services_changed(services.subscribe().await.take(), engine);
    while !feed.namespaces().are_all_fetched() {
        let namespace = feed.look_up_namespace().await;
        feed.namespace_changed(&namespace, engine);
    }
    match feed.namespaces().first_error() {
        Some(why) => Err(format!("cannot read namespaces: {why}")),
        None => Ok(feed),
    }
}

async fn run_to_the_end(engine: &mut Engine) -> (Vec<NodeFailure>, Option<IdentityMismatch>) {
    let mut node_failures = Vec::new();
    loop {
        let result = engine.reconcile();
        node_failures.extend(result.node_failures);
        if !engine.is_idle() {
            engine.wait().await;
            continue;
        }
        let is_decided = engine.statuses().all(|status| status.is_complete() || status.failure.is_some());
        if is_decided || timeout(MAX_IDLE, engine.wait()).await.is_err() {
            return (node_failures, result.identity_mismatch);
        }
    }
}
