//! Route names, which are the only mark of ownership that a route can carry.

use ipnet::IpNet;

const SEPARATOR: &str = "____";
const MAX_NAME: usize = 80;

/// Upstream's name for a route: `n1____102441024` for Node `n1` and 10.244.1.0/24.
///
/// A name that is too long for Azure loses the end of its second part, which upstream does not read.
pub(super) fn route_name(node: &str, range: IpNet) -> Option<String> {
    let room = MAX_NAME.checked_sub(node.len() + SEPARATOR.len()).filter(|room| *room > 0)?;
    let digits: String = range.to_string().chars().filter(char::is_ascii_hexdigit).take(room).collect();
    Some(format!("{node}{SEPARATOR}{digits}"))
}

/// The Node in a name of that form.
pub(super) fn node_of(route: &str) -> Option<&str> {
    let (node, digits) = route.split_once(SEPARATOR)?;
    (!node.is_empty() && !digits.is_empty() && digits.chars().all(|c| c.is_ascii_hexdigit())).then_some(node)
}
