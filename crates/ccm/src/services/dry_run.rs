//! Runs the engine once, to its end, with a client that only rehearses.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use azure_ccm_arm::ResourceId;
use azure_ccm_component::{
    node::NodeView,
    watch::{Index, snapshot},
};
use azure_ccm_lb::{Engine, Report, Settings, Stage, Standing};
use tokio::time::timeout;

use super::{
    endpoints, guarded,
    members::Members,
    namespaces::Namespaces,
    patches::{self, Change},
    views::{ServiceView, SliceView},
};
use crate::context::Context;

/// With no step running for this long, what is left is waiting for a retry or for someone else.
const LULL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct DryRunResult {
    pub(crate) reports: Vec<Report>,
    /// What would be written to each Service.
    pub(crate) patches: Vec<(String, Change)>,
    pub(crate) node_failures: Vec<(Arc<str>, String)>,
    pub(crate) orphans: Vec<ResourceId>,
}

/// `deleted` are the Nodes that would be gone by then.
pub(crate) async fn rehearse(
    context: &Context,
    nodes: Index<NodeView>,
    deleted: &BTreeSet<Arc<str>>,
) -> Result<DryRunResult, String> {
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let services: Vec<_> = snapshot::<ServiceView>(&context.clients, None)
        .await?
        .all()
        .iter()
        .filter_map(|view| view.service.clone())
        .collect();
    let mut namespaces = Namespaces::new(context, settings.selects_namespaces());
    let mut given = namespaces.label(services.iter().cloned().map(guarded).collect());
    while given.iter().any(|service| service.stage == Stage::Unguarded) {
        namespaces.look_up().await;
        given = namespaces.label(services.iter().cloned().map(guarded).collect());
    }
    if let Some(why) = given.iter().find_map(|service| service.namespace_labels.clone()?.err()) {
        return Err(format!("cannot read namespaces: {why}"));
    }
    let mut engine = Engine::new(settings.clone(), context.azure.clone(), context.machines.registry.clone());
    if settings.is_multiple() {
        engine.set_endpoints(endpoints(&given, &snapshot::<SliceView>(&context.clients, None).await?));
    }
    let mut members = Members::new(context.machines.clone(), settings, nodes.clone());
    members.update(nodes.subscribe().await.take().into_iter().filter(|name| !deleted.contains(name)).collect());
    if !given.is_empty() {
        members.look_up_all().await;
    }
    engine.set_nodes(members.all());
    engine.set_services(given);

    let mut rehearsed = DryRunResult::default();
    loop {
        let turn = engine.turn();
        rehearsed.node_failures.extend(turn.node_failures);
        rehearsed.reports = turn.reports;
        let is_decided = |report: &Report| report.standing != Standing::Pending || report.failure.is_some();
        if !engine.is_idle() {
            engine.wait().await;
        } else if rehearsed.reports.iter().all(is_decided) || timeout(LULL, engine.wait()).await.is_err() {
            break;
        }
    }
    for (report, service) in rehearsed
        .reports
        .iter()
        .filter_map(|report| Some((report, services.iter().find(|service| service.uid == report.service.uid)?)))
    {
        let guard = (service.stage == Stage::Unguarded).then_some(Change::Guard);
        rehearsed.patches.extend(
            guard.into_iter().chain(patches::change(&report.service, report)).map(|change| (service.key(), change)),
        );
    }
    rehearsed.orphans = engine.orphans().cloned().collect();
    Ok(rehearsed)
}
