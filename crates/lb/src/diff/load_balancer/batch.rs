//! Puts the changes of many Services into one write of a load balancer, or into its deletion.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{
    Child, Name, ProvisioningState, ResourceId, Tagging,
    network::{LoadBalancer, Pool, Rule},
};

use super::{LoadBalancerChange, PartNames};
use crate::{
    Uid,
    actual::{LoadBalancerIndex, Query, frontends_of, name_of, non_balancing_rules, pools_of},
    diff::user_tags,
    inputs::Inputs,
    model,
    operation::{Action, Operation, OperationKind, Request, Urgency},
    tags,
};

#[derive(Clone, Debug)]
pub(crate) struct LoadBalancerBatch {
    base: Arc<LoadBalancer>,
    exists: bool,
    /// `None` leaves the tags as they are.
    tagging: Option<Tagging>,
    changes: Vec<Arc<LoadBalancerChange>>,
    /// The load balancer is to be written even with no Service's change: for its tags, or because its last write failed.
    pub(crate) needs_upkeep: bool,
}

/// What is to be written of one load balancer.
#[derive(Debug, Default)]
pub(crate) struct LoadBalancerOperations {
    pub(crate) write: Option<Operation>,
    /// It may start once nothing names the load balancer's pools any more.
    pub(crate) deletion: Option<Operation>,
}

/// `placed` are the Services whose model has this load balancer. `is_held_up` says whether one of them may never come.
pub(crate) fn operations<'a>(
    inputs: &Inputs<'_>,
    index: &LoadBalancerIndex,
    changes: Vec<Arc<LoadBalancerChange>>,
    placed: impl Iterator<Item = &'a Uid> + Clone,
    is_held_up: impl Fn(&Uid) -> bool,
) -> LoadBalancerOperations {
    let resource = Query::LoadBalancer(index.lb);
    if !would_be_deleted(inputs, index, &changes) {
        let changes = without_last_move(index, changes);
        return LoadBalancerOperations { write: write(inputs, index, changes, placed), deletion: None };
    }
    // A Service that is on its way takes the place of the last frontend in one write, which spares every Node a leave and a
    // join. One that is stuck is not waited for: it may need what the last frontend holds, such as a DNS label.
    let (adding, removing): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.adds_or_changes());
    let mut deletion = None;
    if placed.clone().all(is_held_up) {
        let request = Request::DeleteLoadBalancer(Arc::clone(index.document()));
        let services = removing.iter().map(|change| change.service.clone()).collect();
        deletion = Some(Operation::send(resource, OperationKind::DeleteLoadBalancer, request, services));
    }
    let write = if adding.is_empty() { None } else { write(inputs, index, changes.clone(), placed) };
    LoadBalancerOperations { write, deletion }
}

/// Whether the changes that add nothing would take a load balancer's last frontend, and it can go with that. One that is merely
/// found with no frontend may be someone's preparation, so that alone is no reason to delete it.
pub(crate) fn would_be_deleted(
    inputs: &Inputs<'_>,
    index: &LoadBalancerIndex,
    changes: &[Arc<LoadBalancerChange>],
) -> bool {
    let removing: Vec<_> = changes.iter().map(AsRef::as_ref).filter(|change| !change.adds_or_changes()).collect();
    let frontend_count = index.frontends().len();
    if frontend_count == 0
        || removing.iter().map(|change| change.released.frontends.len()).sum::<usize>() < frontend_count
    {
        return false;
    }
    let removed = removed_by(index.document(), &removing);
    index.frontends().iter().all(|frontend| removed.frontends.contains(&frontend.name))
        && !model::must_stay(inputs, index, &removed.pools)
}

/// If all Services take their addresses off a load balancer that has to stay, one address cannot go. That Service's change is
/// left out, so that it still has its rules when it finds itself bound to the load balancer.
fn without_last_move(
    index: &LoadBalancerIndex,
    mut changes: Vec<Arc<LoadBalancerChange>>,
) -> Vec<Arc<LoadBalancerChange>> {
    let is_move = |change: &Arc<LoadBalancerChange>| !change.moving_frontends.is_empty();
    let moves: Vec<_> = changes.iter().filter(|change| is_move(change)).map(AsRef::as_ref).collect();
    let moving: HashSet<_> = moves.iter().flat_map(|change| &change.moving_frontends).collect();
    let takes_all = moves.len() > 1 && index.frontends().iter().all(|frontend| moving.contains(&frontend.name));
    if takes_all && let Some(first) = changes.iter().position(is_move) {
        changes.remove(first);
    }
    changes
}

fn write<'a>(
    inputs: &Inputs<'_>,
    index: &LoadBalancerIndex,
    changes: Vec<Arc<LoadBalancerChange>>,
    placed: impl Iterator<Item = &'a Uid> + Clone,
) -> Option<Operation> {
    let resource = Query::LoadBalancer(index.lb);
    let document = index.document();
    let is_in_use = index.exists() && placed.clone().next().is_some();
    let has_failed = is_in_use && document.properties.provisioning_state == ProvisioningState::Failed;
    let tagging = &inputs.settings.tagging;
    let outdated_tags = if is_in_use { user_tags::outdated(inputs, &resource, &document.tags, tagging) } else { None };
    let needs_upkeep = has_failed || outdated_tags.is_some();
    if changes.is_empty() && !needs_upkeep {
        return None;
    }
    let is_urgent = changes.iter().any(|change| change.is_urgent);
    let services = changes.iter().map(|change| change.service.clone()).collect();
    let batch = LoadBalancerBatch {
        base: Arc::clone(document),
        exists: index.exists(),
        tagging: (!index.exists() || (outdated_tags.is_some() && !has_failed)).then(|| tagging.clone()),
        changes,
        needs_upkeep,
    };
    let mut operation =
        Operation::new(resource, OperationKind::WriteLoadBalancer, Action::LoadBalancerBatch(batch), services);
    if is_urgent {
        operation.urgency = Urgency::Urgent;
    }
    if has_failed {
        operation.waiters = placed.cloned().collect();
    } else if needs_upkeep {
        operation.waiters = placed.take(1).cloned().collect();
        operation.cosmetic = outdated_tags;
    }
    Some(operation)
}

/// The parts that go when these changes are made together.
fn removed_by(base: &LoadBalancer, changes: &[&LoadBalancerChange]) -> PartNames {
    let mut removed = PartNames::default();
    for change in changes {
        removed.frontends.extend(change.released.frontends.iter().cloned());
        removed.pools.extend(change.released.pools.iter().cloned());
        removed.probes.extend(change.released.probes.iter().cloned());
    }
    if removed.frontends.is_empty() && removed.pools.is_empty() && removed.probes.is_empty() {
        return removed;
    }
    let new_rules = changes.iter().flat_map(|change| &change.rules);
    let mut replaced: HashSet<&Name> = new_rules.clone().map(|rule| &rule.name).collect();
    replaced.extend(changes.iter().flat_map(|change| &change.dropped_rules));
    let old_rules = base.properties.rules.iter().filter(|rule| !replaced.contains(&rule.name));
    for rule in old_rules.chain(new_rules).chain(non_balancing_rules(&base.properties)) {
        removed.keep_parts_of(rule);
    }
    for frontend in changes.iter().flat_map(|change| &change.frontends) {
        removed.frontends.remove(&frontend.name);
    }
    removed
}

impl PartNames {
    fn keep_parts_of(&mut self, rule: &Rule) {
        for frontend in frontends_of(rule) {
            self.frontends.remove(&frontend);
        }
        for pool in pools_of(rule) {
            self.pools.remove(&pool);
        }
        if let Some(probe) = &rule.properties.probe {
            self.probes.remove(&name_of(probe));
        }
    }
}

impl LoadBalancerBatch {
    pub(crate) fn exists(&self) -> bool {
        self.exists
    }

    /// The write that makes the changes of the `chosen` Services alone.
    pub(crate) fn request(&self, chosen: &HashSet<&Uid>) -> Request {
        let changes: Vec<_> =
            self.changes.iter().map(AsRef::as_ref).filter(|change| chosen.contains(&change.service.uid)).collect();
        let mut removed = removed_by(&self.base, &changes);
        let frontends = &self.base.properties.frontends;
        let adds_frontend = changes.iter().any(|change| !change.frontends.is_empty());
        let is_moving = |name: &Name| changes.iter().any(|change| change.moving_frontends.contains(name));
        // Azure refuses a write that takes a load balancer's last frontend. The one that stays should hold up no move.
        if !adds_frontend
            && frontends.iter().all(|frontend| removed.frontends.contains(&frontend.name))
            && let Some(last) = frontends.iter().min_by_key(|frontend| is_moving(&frontend.name))
        {
            removed.frontends.remove(&last.name);
        }
        let dropped_rules = changes.iter().flat_map(|change| &change.dropped_rules).cloned().collect();

        let mut body = LoadBalancer::clone(&self.base);
        let properties = &mut body.properties;
        merge(&mut properties.frontends, &removed.frontends, changes.iter().flat_map(|change| &change.frontends));
        merge(&mut properties.pools, &removed.pools, changes.iter().flat_map(|change| &change.pools));
        merge(&mut properties.probes, &removed.probes, changes.iter().flat_map(|change| &change.probes));
        merge(&mut properties.rules, &dropped_rules, changes.iter().flat_map(|change| &change.rules));
        properties.pools.iter_mut().for_each(Pool::omit_nic_members);
        if let Some(tagging) = &self.tagging {
            tags::apply_user_tags(&mut body.tags, tagging);
        }
        Request::PutLoadBalancer { body: Arc::new(body), base: self.exists.then(|| Arc::clone(&self.base)) }
    }

    /// The Services whose changes concern one of these resources.
    pub(crate) fn concerned_with(&self, ids: &[ResourceId]) -> Vec<Uid> {
        let concerned = self.changes.iter().filter(|change| ids.iter().any(|id| change.concerns(id)));
        concerned.map(|change| change.service.uid.clone()).collect()
    }
}

fn merge<'a, P: Clone + 'a>(
    parts: &mut Vec<Child<P>>,
    removed: &HashSet<Name>,
    written: impl Iterator<Item = &'a Child<P>>,
) {
    parts.retain(|part| !removed.contains(&part.name));
    let mut positions: HashMap<_, _> =
        parts.iter().enumerate().map(|(position, part)| (part.name.clone(), position)).collect();
    for part in written {
        match positions.get(&part.name) {
            Some(position) => parts[*position] = part.clone(),
            None => {
                positions.insert(part.name.clone(), parts.len());
                parts.push(part.clone());
            }
        }
    }
}
