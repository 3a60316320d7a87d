//! Gives `prune` an engine that knows Azure, and the Services as they were after Azure was read.

use azure_ccm_component::{node::NodeView, watch::snapshot};
use azure_ccm_lb::{Engine, Settings};

use super::{dry_run::feed_services, members::Members, views::ServiceView};
use crate::context::Context;

/// A list calls for another only if it has a new Service, and that names something which has not been read.
const MAX_LISTS: usize = 10;

/// An engine that has the Nodes and the Services, and has read nothing of Azure.
pub(crate) async fn engine_for_survey(context: &Context) -> Result<Engine, String> {
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let mut engine = Engine::new(settings.clone(), context.azure.clone(), context.machines.registry.clone());
    let nodes = snapshot::<NodeView>(&context.clients, None).await?;
    let mut members = Members::new(context.machines.clone(), settings, nodes.clone());
    members.nodes_changed(nodes.subscribe().await.take(), &mut engine);
    list_services(context, &mut engine).await?;
    Ok(engine)
}

/// Reads Azure and then lists the Services, so that the parts of a Service that is being made never look like orphans.
pub(crate) async fn survey(context: &Context, engine: &mut Engine) -> Result<(), String> {
    engine.survey().await.map_err(|error| error.to_string())?;
    for _ in 0..MAX_LISTS {
        list_services(context, engine).await?;
        if !engine.survey().await.map_err(|error| error.to_string())? {
            return Ok(());
        }
    }
    Err("the Services keep changing; try again later".into())
}

/// A Service that has gone since the last list stays known, since the controller manager may be removing its parts.
async fn list_services(context: &Context, engine: &mut Engine) -> Result<(), String> {
    let settings = Settings::new(&context.config, &context.flags.cluster_name);
    let services = snapshot::<ServiceView>(&context.clients, None).await?;
    feed_services(context, &settings, &services, engine).await.map(drop)
}
