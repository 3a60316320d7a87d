//! One Service's changes to one load balancer, and the document that any choice of such changes makes.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{
    Child, Name, ResourceId, Tagging,
    network::{Frontend, LoadBalancer, Pool, Probe, Rule},
};

use super::{
    board::{frontends_of, name_of, other_rules, pools_of},
    ownership,
};
use crate::Uid;

#[derive(Default)]
pub(super) struct Edit {
    pub(super) uid: Uid,
    pub(super) stem: Name,
    /// Parts to add, or to replace by name.
    pub(super) frontends: Vec<Frontend>,
    pub(super) pools: Vec<Pool>,
    pub(super) probes: Vec<Probe>,
    pub(super) rules: Vec<Rule>,
    pub(super) dropped_rules: Vec<Name>,
    /// Parts that go if no rule is left that uses them.
    pub(super) released: Parts,
    pub(super) is_urgent: bool,
}

/// The names of parts that rules refer to.
#[derive(Default)]
pub(super) struct Parts {
    pub(super) frontends: HashSet<Name>,
    pub(super) pools: HashSet<Name>,
    pub(super) probes: HashSet<Name>,
}

pub(crate) struct BalancerBatch {
    pub(super) base: Arc<LoadBalancer>,
    pub(super) exists: bool,
    pub(super) needs_upkeep: bool,
    pub(super) tagging: Tagging,
    /// The Service that it is kept for, if these edits take its last frontend.
    pub(super) heir: Option<Name>,
    pub(super) edits: Vec<Edit>,
}

impl Edit {
    pub(super) fn adds_or_changes(&self) -> bool {
        self.frontends.len() + self.pools.len() + self.probes.len() + self.rules.len() > 0
    }

    pub(super) fn concerns(&self, id: &ResourceId) -> bool {
        let mut links = self
            .frontends
            .iter()
            .flat_map(|frontend| frontend.properties.public_ip.iter().chain(&frontend.properties.subnet));
        id.name().starts_with(self.stem.as_str()) || links.any(|link| link.id == *id)
    }
}

impl Parts {
    pub(super) fn used_by<'r>(rules: impl Iterator<Item = &'r Rule>) -> Self {
        let mut used = Self::default();
        for rule in rules {
            used.frontends.extend(frontends_of(rule));
            used.pools.extend(pools_of(rule));
            used.probes.extend(rule.properties.probe.iter().map(name_of));
        }
        used
    }

    /// What goes when these edits are made together.
    pub(super) fn removed_by(base: &LoadBalancer, edits: &[&Edit]) -> Self {
        let new = edits.iter().flat_map(|edit| &edit.rules);
        let gone: HashSet<_> =
            edits.iter().flat_map(|edit| &edit.dropped_rules).chain(new.clone().map(|rule| &rule.name)).collect();
        let old = base.properties.rules.iter().filter(|rule| !gone.contains(&rule.name));
        let mut used = Self::used_by(old.chain(new).chain(other_rules(&base.properties)));
        used.frontends.extend(edits.iter().flat_map(|edit| &edit.frontends).map(|frontend| frontend.name.clone()));
        let unused = |of: fn(&Self) -> &HashSet<Name>| {
            edits.iter().flat_map(|edit| of(&edit.released).difference(of(&used))).cloned().collect()
        };
        Self {
            frontends: unused(|parts| &parts.frontends),
            pools: unused(|parts| &parts.pools),
            probes: unused(|parts| &parts.probes),
        }
    }
}

impl BalancerBatch {
    pub(super) fn document(&self, left_out: &HashSet<&Uid>) -> LoadBalancer {
        let edits: Vec<_> = self.edits.iter().filter(|edit| !left_out.contains(&edit.uid)).collect();
        let removed = Parts::removed_by(&self.base, &edits);
        let dropped = edits.iter().flat_map(|edit| &edit.dropped_rules).cloned().collect();
        let mut document = LoadBalancer::clone(&self.base);
        let properties = &mut document.properties;
        merge(&mut properties.frontends, &removed.frontends, edits.iter().flat_map(|edit| &edit.frontends));
        merge(&mut properties.pools, &removed.pools, edits.iter().flat_map(|edit| &edit.pools));
        merge(&mut properties.probes, &removed.probes, edits.iter().flat_map(|edit| &edit.probes));
        merge(&mut properties.rules, &dropped, edits.iter().flat_map(|edit| &edit.rules));
        let new_heir = self.heir.as_ref().filter(|_| !removed.frontends.is_empty()).map(Name::as_str);
        ownership::retag_balancer(&mut document, &self.tagging, new_heir.or(ownership::heir(&self.base)));
        document
    }
}

fn merge<'p, P: Clone + 'p>(
    parts: &mut Vec<Child<P>>,
    removed: &HashSet<Name>,
    written: impl Iterator<Item = &'p Child<P>>,
) {
    parts.retain(|part| !removed.contains(&part.name));
    let mut places: HashMap<_, _> = parts.iter().enumerate().map(|(place, part)| (part.name.clone(), place)).collect();
    for part in written {
        match places.get(&part.name) {
            Some(place) => parts[*place] = part.clone(),
            None => {
                places.insert(part.name.clone(), parts.len());
                parts.push(part.clone());
            }
        }
    }
}
