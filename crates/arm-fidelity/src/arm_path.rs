//! Taking ARM's paths apart. The client's own `ResourceId` is not used here, since the client is what is being checked.

/// The path after the provider in lower case, with `*` for names: `loadbalancers/*/probes`.
pub(crate) fn shape(path: &str) -> String {
    let path = path.to_lowercase();
    let after_provider = path.split_once("/providers/").map_or("", |(_, tail)| tail).split('/').skip(1);
    let segments = after_provider.enumerate().map(|(index, segment)| if index % 2 == 0 { segment } else { "*" });
    segments.collect::<Vec<_>>().join("/")
}

/// The last segment.
pub(crate) fn name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The path without its last segment.
pub(crate) fn without_name(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(before, _)| before)
}

/// The id of a resource's parent.
pub(crate) fn parent(id: &str) -> &str {
    without_name(without_name(id))
}

/// The id of the resource that lies directly in the group, and is or holds what `path` names.
pub(crate) fn top_level(path: &str) -> &str {
    path.match_indices('/').nth(8).map_or(path, |(end, _)| &path[..end])
}

pub(crate) fn subscription(path: &str) -> &str {
    path.split('/').nth(2).unwrap_or_default()
}

pub(crate) fn group(path: &str) -> Option<&str> {
    let mut segments = path.split('/').skip(3);
    if segments.next()?.eq_ignore_ascii_case("resourceGroups") { segments.next() } else { None }
}

/// For a child that lies within its parent's document, or a list of such children: the name of their array.
pub(crate) fn embedded_collection(path: &str) -> Option<&'static str> {
    const COLLECTIONS: [&str; 10] = [
        "backendAddressPools",
        "frontendIPConfigurations",
        "inboundNatPools",
        "inboundNatRules",
        "ipConfigurations",
        "loadBalancingRules",
        "outboundRules",
        "probes",
        "routes",
        "securityRules",
    ];
    let shape = shape(path);
    let (_, below_parent) = shape.split_once("/*/")?;
    COLLECTIONS.into_iter().find(|known| known.eq_ignore_ascii_case(below_parent.trim_end_matches("/*")))
}

/// The id of the document that holds the resource `id`: the parent's, for an embedded child.
pub(crate) fn document_of(id: &str) -> &str {
    if embedded_collection(id).is_some() { top_level(id) } else { id }
}
