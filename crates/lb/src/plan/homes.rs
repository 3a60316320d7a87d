//! Shares the Nodes out among several load balancers.

use std::collections::{BTreeSet, HashMap};

use azure_ccm_arm::network::Family;
use azure_ccm_config::LoadBalancerEntry;

use super::pools::addresses;
use super::{World, case::Case};
use crate::{Lookup, Node};

/// For each Node, the entry of the config whose load balancers it is behind.
pub(super) fn node_homes(world: &World<'_>, cases: &[Case<'_>]) -> Vec<Option<usize>> {
    let entries = &world.settings.options.multiple;
    if entries.is_empty() {
        return vec![Some(0); world.nodes.len()];
    }
    let existing: BTreeSet<_> =
        world.boards.iter().filter(|board| board.document.is_some()).map(|board| board.slot.entry).collect();
    let coming = cases.iter().filter_map(|case| Some(world.boards[case.home?].slot.entry));
    let active: BTreeSet<_> = coming.chain(existing.iter().copied()).collect();
    let mut holders = HashMap::<_, Vec<_>>::new();
    for (board, family) in world.boards.iter().flat_map(|board| [(board, Family::V4), (board, Family::V6)]) {
        for (address, _) in board.pool(&world.settings.cluster_pool(family)).into_iter().flat_map(addresses) {
            holders.entry(address).or_default().push(board.slot.entry);
        }
    }

    // A Node is not taken from where it is for a load balancer that may never come to be.
    let stays = |node: &Node| {
        let mut holding = node.addresses.iter().filter_map(|address| holders.get(address)).flatten().copied();
        if node.set == Lookup::Pending {
            return holding.next();
        }
        candidates(entries, node, &existing).find(|entry| holding.clone().any(|held| held == *entry))
    };
    let mut homes: Vec<_> = world.nodes.iter().map(|node| stays(node).filter(|_| node.by_ip)).collect();
    let mut counts = vec![0_usize; entries.len()];
    homes.iter().flatten().for_each(|entry| counts[*entry] += 1);
    for (node, home) in world
        .nodes
        .iter()
        .zip(&mut homes)
        .filter(|(node, home)| home.is_none() && node.by_ip && node.set != Lookup::Pending)
    {
        *home = candidates(entries, node, &active).min_by_key(|entry| counts[*entry]);
        home.inspect(|entry| counts[*entry] += 1);
    }
    homes
}

/// Those entries that have the best claim to a Node: by its set, else by their selectors, else by having none.
fn candidates(entries: &[LoadBalancerEntry], node: &Node, among: &BTreeSet<usize>) -> impl Iterator<Item = usize> {
    let set = node.set.found().and_then(|set| set.id.as_str().rsplit('/').next());
    let claim = move |at: &usize| {
        let is_primary = set.is_some_and(|set| set.eq_ignore_ascii_case(&entries[*at].primary_vm_set));
        [is_primary, node.selected_by.contains(at), entries[*at].node_selector.is_none()].iter().position(|has| *has)
    };
    let best = among.iter().filter_map(claim).min();
    among.iter().copied().filter(move |at| best.is_some() && claim(at) == best)
}
