//! Route names, which are the only mark of ownership that a route can carry.
//!
//! A name is `<node part>____<range part>`, and Azure allows 80 characters. Upstream reads only the node part.

use std::borrow::Cow;

use ipnet::IpNet;
use sha2::{Digest, Sha256};

const SEPARATOR: &str = "____";
const MAX_NAME: usize = 80;
/// Leaves one character for the range part.
const MAX_NODE_PART: usize = MAX_NAME - SEPARATOR.len() - 1;
/// How much of a longer Node name is kept, in front of its hash.
const KEPT_OF_LONG_NAME: usize = 50;
const HASH_DIGITS: usize = 16;

/// The names that a route may be given, the preferred one first.
///
/// The first is upstream's, `n1____102441024` for Node `n1` and 10.244.1.0/24, if that fits. The last always fits. It
/// also serves when upstream's name is taken, as 10.1.11.0/24 and 10.11.1.0/24 have the same digits.
pub(super) fn candidates(node: &str, range: IpNet) -> impl Iterator<Item = String> {
    let prefix = format!("{}{SEPARATOR}", node_part(node));
    let digits: String = range.to_string().chars().filter(char::is_ascii_hexdigit).collect();
    let upstream = format!("{prefix}{digits}");

    // The family comes first, so that a dual-stack Node's two names differ even with room for one character.
    let family = if range.addr().is_ipv4() { '4' } else { '6' };
    let hashed = format!("{prefix}{family}{}", hash(&range.to_string())).chars().take(MAX_NAME).collect();
    [upstream, hashed].into_iter().filter(|name| name.len() <= MAX_NAME)
}

/// What stands for a Node in the names of its routes: its name, or the start and a hash of a name that is too long.
pub(super) fn node_part(node: &str) -> Cow<'_, str> {
    if node.len() <= MAX_NODE_PART {
        return node.into();
    }
    let start: String = node.chars().take(KEPT_OF_LONG_NAME).collect();
    format!("{start}-{}", hash(node)).into()
}

/// The node part of a route's name, if the name has the form that we and upstream generate.
pub(super) fn parse_node_part(route: &str) -> Option<&str> {
    let (node, range) = route.split_once(SEPARATOR)?;
    let is_generated = !node.is_empty() && !range.is_empty() && range.chars().all(|c| c.is_ascii_hexdigit());
    is_generated.then_some(node)
}

fn hash(text: &str) -> String {
    Sha256::digest(text).iter().take(HASH_DIGITS / 2).map(|byte| format!("{byte:02x}")).collect()
}
