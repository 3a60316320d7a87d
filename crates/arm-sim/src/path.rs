//! Taking ARM's paths and ids apart, for the simulator and for the programs that check it. The client's own `ResourceId`
//! is not used, so that the client cannot share a mistake with them.

use crate::store::CHILD_COLLECTIONS;

/// The path after the provider in lower case, with `*` for names: `loadbalancers/*/probes`.
pub fn shape(path: &str) -> String {
    let path = path.to_lowercase();
    let after_provider = path.split_once("/providers/").map_or("", |(_, tail)| tail).split('/').skip(1);
    let segments = after_provider.enumerate().map(|(index, segment)| if index % 2 == 0 { segment } else { "*" });
    segments.collect::<Vec<_>>().join("/")
}

/// What follows the last slash: for an id, the resource's name.
pub fn last_segment(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// What precedes the last slash: for the path of an action, the resource's id.
pub fn without_last_segment(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(before, _)| before)
}

/// The id without its last type and name.
pub fn parent_id(id: &str) -> &str {
    without_last_segment(without_last_segment(id))
}

/// The id of the resource that lies directly in the group, and is or holds what `path` names.
pub fn top_level_id(path: &str) -> &str {
    path.match_indices('/').nth(8).map_or(path, |(end, _)| &path[..end])
}

/// The id of the stored document that holds the resource `id`: the parent's, for an [embedded](embedded_collection) child.
pub fn document_id(id: &str) -> &str {
    if embedded_collection(&shape(id)).is_some() { top_level_id(id) } else { id }
}

/// The subscription's id, without the path before it.
pub fn subscription(path: &str) -> &str {
    path.split('/').nth(2).unwrap_or_default()
}

/// The name of the resource group, if the path lies in one.
pub fn group(path: &str) -> Option<&str> {
    let mut segments = path.split('/').skip(3);
    if segments.next()?.eq_ignore_ascii_case("resourceGroups") { segments.next() } else { None }
}

/// For the [`shape`] of a child that is stored within its parent's document, or of a list of such children: the name of
/// their array.
pub fn embedded_collection(shape: &str) -> Option<&'static str> {
    let (_, below_parent) = shape.split_once("/*/")?;
    let name = below_parent.trim_end_matches("/*");
    CHILD_COLLECTIONS.into_iter().chain(["privateEndpointConnections"]).find(|known| known.eq_ignore_ascii_case(name))
}

pub(crate) fn is_network(id: &str) -> bool {
    id.split('/').nth(6).is_some_and(|provider| provider.eq_ignore_ascii_case("Microsoft.Network"))
}
