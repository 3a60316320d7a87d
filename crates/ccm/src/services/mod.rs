//! `service`: feeds Services, Nodes and endpoints to the load balancer engine, and tells Kubernetes what comes of it.
//!
//! | File | Job |
//! |---|---|
//! | `views` | What is kept of Services and EndpointSlices. |
//! | `feed` | Hands each change of those to the engine. |
//! | `members` | The same for Nodes, with the VM and the set of each. |
//! | `vm_lookup` | Looks up the set of one VM. |
//! | `namespaces` | The labels that namespace selectors need. |
//! | `patches` | Writes finalizers and statuses. |
//! | `conditions` | What a Service's conditions are to say. |
//! | `condition_queue` | Writes those that no other patch carries. |
//! | `serving_lists` | The form in which a condition lists the Service's ports. |
//! | `drains` | Records on Nodes which pool members we have taken down. |
//! | `events`, `measures` | Events, and metrics. |
//! | `dry_run` | Runs the engine once, for `plan` and `explain`. |
//! | `dry_run_notes` | What `--dry-run` logs of Services besides writes. |
//! | `ready_endpoints` | Lists where Local Services have ready endpoints, for `plan`, `explain` and `--dry-run`. |
//! | `survey` | Has the engine read Azure, for `prune`. |

mod condition_queue;
mod conditions;
mod drains;
mod dry_run;
mod dry_run_notes;
mod events;
mod feed;
mod measures;
mod members;
mod namespaces;
mod patches;
pub(crate) mod ready_endpoints;
mod serving_lists;
mod survey;
mod views;
mod vm_lookup;

use std::{collections::HashSet, future::pending, sync::Arc};

use azure_ccm_component::{
    health::Heartbeat,
    node::NodeView,
    watch::{Changes, Index, ObjectKey},
};
use azure_ccm_config::LoadBalancerSku;
use azure_ccm_lb::{Engine, Settings};
use kube::{Api, runtime::watcher};
use tokio::time::sleep;

pub(crate) use self::{
    conditions::{Conditions, is_shortfall},
    dry_run::{DryRunResult, dry_run},
    patches::ServicePatch,
    survey::{engine_for_survey, survey},
};
use self::{
    drains::Drains,
    events::Events,
    feed::Feed,
    measures::Measures,
    members::Members,
    patches::Patches,
    views::{ServiceView, SliceView},
};
use crate::context::Context;

pub(crate) async fn run(context: Arc<Context>, nodes: Index<NodeView>) {
    if context.config.load_balancer.sku == LoadBalancerSku::Basic {
        tracing::error!(
            "loadBalancerSku is basic, which Azure has retired: no Service is served, and no load balancer is touched. Upgrade to Standard"
        );
        return pending().await;
    }
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let services = Index::<ServiceView>::default();
    let slices = settings.needs_endpoints().then(Index::<SliceView>::default);
    let watch_slices = async {
        let Some(slices) = slices.clone() else { return pending().await };
        let of_services = watcher::Config::default().labels(views::SERVICE_NAME);
        slices.follow(Api::all(context.clients.unfenced()), of_services).await;
    };
    tokio::select! {
        () = services.clone().follow(Api::all(context.clients.unfenced()), watcher::Config::default()) => {}
        () = watch_slices => {}
        () = dry_run_notes::run(&context, services.clone()), if context.clients.is_dry_run() => {}
        () = control(&context, settings, nodes, services.clone(), slices.clone()) => {}
    }
}

async fn control(
    context: &Arc<Context>,
    settings: Settings,
    nodes: Index<NodeView>,
    services: Index<ServiceView>,
    slices: Option<Index<SliceView>>,
) {
    // Nothing is planned until every watch has finished its first list.
    let node_changes = nodes.subscribe().await;
    let service_changes = services.subscribe().await;
    let slice_changes = match &slices {
        Some(slices) => Some(slices.subscribe().await),
        None => None,
    };
    let heartbeat = context.health.watch("service");
    let mut engine = Engine::new(settings.clone(), context.azure.clone(), context.machines.registry.clone());
    let mut patches = Patches::new(context, services.clone()).await;
    let mut feed = Feed::new(context, &settings, services, slices);
    let mut drains = Drains::new(context, nodes.clone());
    let mut members = Members::new(context.machines.clone(), settings, nodes);
    let mut events = Events::new(Arc::clone(context));
    let mut measures = Measures::new(Arc::clone(context));
    loop {
        heartbeat.beat();
        tokio::select! {
            keys = service_changes.next() => feed.services_changed(keys, &mut engine),
            keys = next_changes(slice_changes.as_ref()) => feed.slices_changed(keys, &mut engine),
            // Until there is a Service, the Nodes are not even copied.
            keys = node_changes.next(), if feed.has_had_services() => members.nodes_changed(keys, &mut engine),
            answers = members.look_up() => members.apply_answers(answers, &mut engine),
            namespace = feed.look_up_namespace() => feed.namespace_changed(&namespace, &mut engine),
            failure = patches.send() => events.warn(&failure.service, &failure.message),
            never = drains.write_records() => match never {},
            () = engine.wait() => {
                // The engine is to see no Service without the Nodes and endpoints that were known before it.
                feed.services_changed(service_changes.take(), &mut engine);
                feed.slices_changed(slice_changes.as_ref().map(Changes::take).unwrap_or_default(), &mut engine);
                if feed.has_had_services() {
                    members.nodes_changed(node_changes.take(), &mut engine);
                }
                let result = engine.reconcile();
                patches.update(&result);
                drains.update(engine.drains(), &result.writes);
                events.record(&result, &members);
                measures.record(&result, engine.orphans().len());
            }
            () = sleep(Heartbeat::PERIOD) => {}
        }
        events.remind();
    }
}

async fn next_changes(changes: Option<&Changes>) -> HashSet<ObjectKey> {
    match changes {
        Some(changes) => changes.next().await,
        None => pending().await,
    }
}
