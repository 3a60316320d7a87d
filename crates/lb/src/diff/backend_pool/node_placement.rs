//! Shares the Nodes out among several load balancers. Nothing is stored: a Node is where its address is.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use azure_ccm_arm::network::Family;
use azure_ccm_config::LoadBalancerEntry;

use crate::{Lookup, Node, actual::ip_members, inputs::Inputs, settings::ConfigurationId};

/// Each Node that belongs in the pools, with the configuration whose load balancers it is behind.
pub(super) struct NodePlacement<'a> {
    nodes: Vec<(&'a Node, Option<ConfigurationId>)>,
    is_multiple: bool,
}

impl<'a> NodePlacement<'a> {
    /// `needed` are the configurations that Services are on, or are coming to.
    pub(super) fn new(inputs: &Inputs<'a>, needed: impl Iterator<Item = ConfigurationId>) -> Self {
        let entries = &inputs.settings.options.multiple;
        if entries.is_empty() {
            let nodes = inputs.nodes.members().map(|node| (node, Some(ConfigurationId(0)))).collect();
            return Self { nodes, is_multiple: false };
        }
        let indexes = inputs.azure.load_balancers().iter();
        let existing: BTreeSet<_> =
            indexes.filter(|index| index.exists()).map(|index| index.lb.configuration).collect();
        let active: BTreeSet<_> = needed.chain(existing.iter().copied()).collect();
        let holders = holders(inputs);

        // A Node is not taken from where it is for a load balancer that may never come to be.
        let current = |node: &Node| {
            let mut holding = node.addresses.iter().filter_map(|address| holders.get(address)).flatten().copied();
            if node.set == Lookup::Pending {
                return holding.next();
            }
            candidates(entries, node, &existing).find(|candidate| holding.clone().any(|held| held == *candidate))
        };
        let mut nodes: Vec<_> = inputs.nodes.members().map(|node| (node, current(node))).collect();
        let mut counts = vec![0_usize; entries.len()];
        for configuration in nodes.iter().filter_map(|(_, configuration)| *configuration) {
            counts[configuration.0] += 1;
        }
        for (node, placed) in nodes.iter_mut().filter(|(node, placed)| placed.is_none() && node.set != Lookup::Pending)
        {
            *placed = candidates(entries, node, &active).min_by_key(|candidate| counts[candidate.0]);
            if let Some(configuration) = placed {
                counts[configuration.0] += 1;
            }
        }
        Self { nodes, is_multiple: true }
    }

    pub(super) fn behind(&self, configuration: ConfigurationId) -> impl Iterator<Item = &'a Node> {
        self.nodes.iter().filter(move |(_, placed)| *placed == Some(configuration)).map(|(node, _)| *node)
    }

    /// Whether it is known where a Node belongs. Among several load balancers that takes the Node's set.
    pub(super) fn is_placed(&self, node: &Node) -> bool {
        !self.is_multiple || node.set != Lookup::Pending
    }

    pub(super) fn is_complete(&self) -> bool {
        self.nodes.iter().all(|(node, _)| self.is_placed(node))
    }
}

/// The configurations in whose cluster pools each address is.
fn holders(inputs: &Inputs<'_>) -> HashMap<IpAddr, Vec<ConfigurationId>> {
    let mut holders = HashMap::<_, Vec<_>>::new();
    for index in inputs.azure.load_balancers() {
        let pools = [Family::V4, Family::V6].map(|family| index.pool(inputs.settings.cluster_pool(family)));
        for (address, _) in pools.into_iter().flatten().flat_map(ip_members) {
            holders.entry(address).or_default().push(index.lb.configuration);
        }
    }
    holders
}

/// How a configuration comes by a Node, the best way first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    PrimaryVmSet,
    NodeSelector,
    NoSelector,
}

/// Those of the configurations `among` that match a Node best.
fn candidates(
    entries: &[LoadBalancerEntry],
    node: &Node,
    among: &BTreeSet<ConfigurationId>,
) -> impl Iterator<Item = ConfigurationId> {
    let set = node.set.found().and_then(|set| set.id.as_str().rsplit('/').next());
    let match_of = move |id: &ConfigurationId| {
        let entry = &entries[id.0];
        if set.is_some_and(|set| set.eq_ignore_ascii_case(&entry.primary_vm_set)) {
            Some(Match::PrimaryVmSet)
        } else if node.selected_by.contains(id) {
            Some(Match::NodeSelector)
        } else {
            entry.node_selector.is_none().then_some(Match::NoSelector)
        }
    };
    let best = among.iter().filter_map(match_of).min();
    among.iter().copied().filter(move |id| best.is_some() && match_of(id) == best)
}
