//! Shares the Nodes out among several load balancers.

use std::collections::{HashMap, HashSet};

use azure_ccm_arm::network::Family;

use super::pools::addresses;
use super::{World, case::Case};
use crate::{Lookup, Node};

/// For each Node, the entry of the config whose load balancers it is behind.
pub(super) fn node_homes(world: &World<'_>, cases: &[Case<'_>]) -> Vec<Option<usize>> {
    let entries = &world.settings.options.multiple;
    if entries.is_empty() {
        return vec![Some(0); world.nodes.len()];
    }
    let existing: HashSet<_> =
        world.boards.iter().filter(|board| board.document.is_some()).map(|board| board.slot.entry).collect();
    let coming = cases.iter().filter_map(|case| Some(world.boards[case.home?].slot.entry));
    let active: HashSet<_> = coming.chain(existing.iter().copied()).collect();
    let mut holders = HashMap::<_, Vec<_>>::new();
    for (board, family) in world.boards.iter().flat_map(|board| [(board, Family::V4), (board, Family::V6)]) {
        for (address, _) in board.pool(&world.settings.cluster_pool(family)).into_iter().flat_map(addresses) {
            holders.entry(address).or_default().push(board.slot.entry);
        }
    }
    let candidates = |node: &Node, among: &HashSet<usize>| {
        let pick = |is_fit: &dyn Fn(usize) -> bool| {
            Some((0..entries.len()).filter(|at| among.contains(at) && is_fit(*at)).collect::<Vec<_>>())
                .filter(|fit| !fit.is_empty())
        };
        let set = node.set.found().map(|set| set.id.name());
        pick(&|at| set.as_ref().is_some_and(|set| *set == entries[at].primary_vm_set.as_str()))
            .or_else(|| pick(&|at| node.selected_by.contains(&at)))
            .or_else(|| pick(&|at| entries[at].node_selector.is_none()))
            .unwrap_or_default()
    };
    // A Node is not taken from where it is for a load balancer that may never come to be.
    let stays = |node: &Node| {
        let mut holding = node.addresses.iter().filter_map(|address| holders.get(address)).flatten().copied();
        if node.set == Lookup::Pending {
            return holding.next();
        }
        let fit = candidates(node, &existing);
        holding.filter(|entry| fit.contains(entry)).min()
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
        *home = candidates(node, &active).into_iter().min_by_key(|entry| counts[*entry]);
        home.inspect(|entry| counts[*entry] += 1);
    }
    homes
}
