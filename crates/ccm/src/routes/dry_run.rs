//! One sync of the route table for `plan`, through a client that records writes and sends none.

use std::sync::Arc;

use azure_ccm_component::node::NodeView;
use azure_ccm_routes::table::{SyncError, Writer};

use super::{address_search, cluster_state, deleted_node, next_hops::NextHops, table};
use crate::context::Context;

/// A Node that would be left without a route.
pub(crate) struct Unrouted {
    pub(crate) node: Arc<str>,
    pub(crate) reason: String,
}

/// Syncs the table for the Nodes that would stay, once the lifecycle controller has deleted `deleted`.
pub(crate) async fn dry_run(
    context: &Context,
    nodes: &[Arc<NodeView>],
    deleted: &[Arc<NodeView>],
) -> Result<Vec<Unrouted>, SyncError> {
    let Some(table) = table(context) else { return Ok(Vec::new()) };
    let mut next_hops = NextHops::default();
    while !next_hops.has_tried_all(nodes) {
        next_hops.update(&context.machines, nodes).await;
    }
    let mut cluster = cluster_state(nodes, &next_hops);
    cluster.deleted_nodes = deleted.iter().map(|node| deleted_node(node)).collect();

    let mut writer = Writer::new(context.azure.clone(), table.clone());
    let mut synced = writer.sync(&cluster).await?;
    if !synced.unexplained_next_hops.is_empty() {
        let search = address_search(context, &table, nodes, &cluster).without_waiting();
        cluster.unused_addresses = search.find_unused(synced.unexplained_next_hops).await?;
        synced = writer.sync(&cluster).await?;
    }
    writer.sync_tags().await?;

    let unrouted = |node: &Arc<NodeView>| {
        let obstacle = synced.unrouted.get(&*node.name)?;
        let reason = next_hops.error(node).map_or_else(|| obstacle.to_string(), str::to_owned);
        Some(Unrouted { node: Arc::clone(&node.name), reason })
    };
    Ok(nodes.iter().filter(|node| !node.is_unmanaged()).filter_map(unrouted).collect())
}
