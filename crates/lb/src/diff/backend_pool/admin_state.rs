//! Drains Nodes by setting their members of IP-based pools to `adminState: Down`.
//!
//! A member has no tags, so our `Down` looks like an operator's. Each is therefore recorded on its Node before it is written,
//! and the record goes only after the member is back. A member that someone else has set to `Up` or `Down` is left alone.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{AdminState, Family, Pool},
};

use super::{ActualPool, Differ, PoolKey, PoolUsers, ip_based};
use crate::{
    Node,
    actual::{LoadBalancerIndex, Query, ip_members},
    drain::{DrainedPool, NodeDrain, Records, StaysUp},
    inputs::Inputs,
    model::{PoolMembers, PoolSpec},
    operation::{Action, Fingerprint, OperationKind, Request, Urgency},
    settings::LbId,
};

/// The members whose state we have set, or are about to set.
pub(crate) type OwnedMembers = BTreeSet<(DrainedPool, IpAddr)>;

#[derive(Debug, Default)]
pub(crate) struct DrainDiff {
    pub(crate) nodes: BTreeMap<Arc<str>, NodeDrain>,
    /// Carried from one diff to the next, because a record goes with its Node and another Node may take the address.
    pub(crate) owned: OwnedMembers,
    pub(crate) unwritten: OwnedMembers,
    pub(crate) withdrawn: Records,
}

/// One member of the pool as it is about to be.
struct Member<'a> {
    address: IpAddr,
    node: Option<&'a Node>,
    /// `None` if the probe decides.
    state: Option<AdminState>,
    is_recorded: bool,
    is_record_withdrawn: bool,
    is_ours: bool,
}

impl Member<'_> {
    fn is_down(&self) -> bool {
        self.state == Some(AdminState::Down)
    }

    fn is_down_by_others(&self) -> bool {
        self.is_down() && !self.is_ours
    }

    fn wants_draining(&self) -> bool {
        self.node.is_some_and(|node| node.drain.is_draining) && (self.state.is_none() || self.is_down() && self.is_ours)
    }

    /// The Node's name, if the member takes connections unless we take it down.
    fn live_node(&self) -> Option<&Arc<str>> {
        let node = self.node?;
        (node.drain.is_ready && !self.is_down_by_others()).then_some(&node.name)
    }
}

impl DrainDiff {
    fn of(&mut self, node: &Node) -> &mut NodeDrain {
        self.nodes.entry(Arc::clone(&node.name)).or_insert_with(|| NodeDrain::new(Arc::clone(&node.uid)))
    }
}

impl<'a> Differ<'a> {
    /// Runs after the members have been compared, so that one write of a pool carries both kinds of change.
    pub(super) fn drain(&mut self, users: &PoolUsers, to_delete: &BTreeSet<LbId>) {
        let inputs = self.inputs;
        let concerned: Vec<_> = inputs.nodes.all().filter(|node| node.drain.is_of_concern()).collect();
        if concerned.is_empty() && inputs.drain.owned.is_empty() {
            return;
        }
        // A 404 can be false, a load balancer that the config has dropped may come back, and a write under way may be adding
        // a member that is down.
        let is_current =
            |index: &LoadBalancerIndex| index.is_certain() && !inputs.writes.is_writing(&Query::LoadBalancer(index.lb));
        let is_known = |pool: &DrainedPool| {
            inputs.azure.load_balancers().iter().any(|index| is_current(index) && pool.is_on(&index.name()))
        };
        for node in &concerned {
            self.diff.drain.of(node).record.extend(node.drain.record.iter().filter(|pool| !is_known(pool)).cloned());
        }
        self.diff.drain.owned.extend(inputs.drain.owned.iter().filter(|(pool, _)| !is_known(pool)).cloned());

        for index in inputs.azure.load_balancers() {
            for pool in index.pools().iter().filter(|pool| pool.properties.ip_configurations.is_empty()) {
                self.note_owned(index, pool);
                if !to_delete.contains(&index.lb) {
                    self.drain_pool(index, pool, users);
                }
            }
        }
        for node in concerned {
            self.note_withdrawn(node);
        }
    }

    fn note_withdrawn(&mut self, node: &Node) {
        for pool in &node.drain.record {
            let key = (pool.clone(), Arc::clone(&node.uid));
            if self.inputs.drain.withdrawn.contains(&key) || !self.diff.drain.of(node).record.contains(pool) {
                self.diff.drain.withdrawn.insert(key);
            }
        }
    }

    fn members(&self, name: &DrainedPool, pool: &Pool) -> Vec<Member<'a>> {
        let inputs = self.inputs;
        let mut members = Vec::new();
        for (address, entry) in ip_members(pool) {
            // While two Nodes show one address, the one that is not draining has the VM.
            let node = inputs.nodes.with_address(address).min_by_key(|node| node.drain.is_draining);
            let is_recorded = inputs.nodes.with_address(address).any(|node| node.drain.record.contains(name));
            let is_withdrawn = |node: &Node| {
                node.drain.record.contains(name)
                    && inputs.drain.withdrawn.contains(&(name.clone(), Arc::clone(&node.uid)))
            };
            let state = entry.properties.admin_state.known().filter(|state| *state != AdminState::None);
            let key = (name.clone(), address);
            let was_down_already = state == Some(AdminState::Down) && inputs.drain.unwritten.contains(&key);
            members.push(Member {
                address,
                node,
                state,
                is_recorded,
                is_record_withdrawn: inputs.nodes.with_address(address).any(is_withdrawn),
                is_ours: (is_recorded || inputs.drain.owned.contains(&key)) && !was_down_already,
            });
        }
        members
    }

    /// Keeps the record of each of our members that is down, or that a write under way may take down.
    fn note_owned(&mut self, index: &LoadBalancerIndex, pool: &Pool) {
        let name = DrainedPool::new(&index.name(), &pool.name);
        let is_being_written = self.inputs.writes.is_writing(&Query::LoadBalancer(index.lb));
        for member in self.members(&name, pool) {
            let key = (name.clone(), member.address);
            if (member.is_recorded || member.is_down()) && self.inputs.drain.unwritten.contains(&key) {
                self.diff.drain.unwritten.insert(key);
            }
            if !member.is_ours || !(member.is_down() || is_being_written) {
                continue;
            }
            self.own(&name, &member);
            if let Some(node) = member.node
                && member.is_down()
            {
                self.diff.drain.of(node).down.insert(name.clone());
            }
        }
    }

    fn own(&mut self, name: &DrainedPool, member: &Member<'_>) {
        if member.is_ours {
            self.diff.drain.owned.insert((name.clone(), member.address));
        }
        if let Some(node) = member.node {
            self.diff.drain.of(node).record.insert(name.clone());
        }
    }

    fn drain_pool(&mut self, index: &LoadBalancerIndex, pool: &Pool, users: &PoolUsers) {
        let inputs = self.inputs;
        let Some(key) = key_of(inputs, index, pool, users) else { return };
        let planned = self.diff.operations.iter().position(|(of, _)| *of == key);
        let (mut body, mut changed_nodes) = match planned.map(|position| &self.diff.operations[position].1.action) {
            Some(Action::Send(Request::PutPool { body, nodes, .. })) => (Pool::clone(body), nodes.to_vec()),
            Some(_) => return,
            None => (ip_based::with_same_members(inputs, pool), Vec::new()),
        };
        let name = DrainedPool::new(&index.name(), &pool.name);
        let members = self.members(&name, &body);
        let is_preconfigured = key.spec.members == PoolMembers::Nodes
            && inputs.settings.options.preconfigured_pools.covers(index.lb.internal)
            && !inputs.pools.made.contains(&index.pool_id(&pool.name));
        let verdicts = match users.get(&key) {
            Some(services) if !is_preconfigured => {
                let records = services.iter().filter_map(|uid| inputs.services.get(uid));
                let local = records.filter(|record| record.parsed.service.is_local());
                let endpoints =
                    local.filter_map(|record| inputs.drain.ready_endpoints.get_key_value(&record.parsed.key));
                choose(&members, &endpoints.collect::<Vec<_>>())
            }
            _ => HashMap::new(),
        };

        let mut changes = BTreeMap::new();
        for member in &members {
            let verdict = verdicts.get(&member.address);
            if let (Some(Err(why)), Some(node)) = (verdict, member.node) {
                self.diff.drain.of(node).stays_up.insert(name.clone(), why.clone());
            }
            if member.is_record_withdrawn && !member.is_down() {
                continue;
            }
            let state = if verdict == Some(&Ok(())) {
                self.own(&name, member);
                if !member.is_ours {
                    self.diff.drain.unwritten.insert((name.clone(), member.address));
                }
                // A dry run writes no record, and is to show what would follow it.
                let may_be_written = member.is_recorded || inputs.settings.is_dry_run;
                (may_be_written && !member.is_down()).then_some(AdminState::Down)
            } else {
                (member.is_ours && member.is_down()).then_some(AdminState::None)
            };
            let Some(state) = state else { continue };
            changes.insert(member.address, state);
            changed_nodes.extend(member.node.map(|node| Arc::clone(&node.name)));
        }
        let fingerprint = Fingerprint::of(&(&name, changes.keys().collect::<Vec<_>>()));
        let only_takes_down = planned.is_none() && changes.values().all(|state| *state == AdminState::Down);
        if changes.is_empty() || only_takes_down && inputs.is_accepted(&Query::LoadBalancer(index.lb), fingerprint) {
            return;
        }
        for entry in &mut body.properties.addresses {
            let address = entry.properties.address.as_ref().and_then(|text| text.parse::<IpAddr>().ok());
            if let Some(state) = address.and_then(|address| changes.get(&address)) {
                entry.properties.admin_state = (*state).into();
            }
        }
        let kind = match key.spec.members {
            PoolMembers::Nodes => OperationKind::WriteClusterPool,
            PoolMembers::Endpoints(_) => OperationKind::WriteLocalPool,
        };
        let actual = ActualPool { key: &key, index, pool, has_nics: false };
        let mut operation = ip_based::put(actual, body, kind, changed_nodes.into());
        operation.urgency = Urgency::Urgent;
        // If Azure drops the field, the probes do the draining, and the pool is not written for ever.
        operation.cosmetic = only_takes_down.then_some(fingerprint);
        match planned {
            Some(position) => self.diff.operations[position].1 = operation,
            None => self.diff.operations.push((key, operation)),
        }
    }
}

/// `None` for an empty pool that is neither the cluster's nor in use by a Service.
fn key_of(inputs: &Inputs<'_>, index: &LoadBalancerIndex, pool: &Pool, users: &PoolUsers) -> Option<PoolKey> {
    let key = |family, members| PoolKey { lb: index.lb, spec: PoolSpec { name: pool.name.clone(), family, members } };
    if let Some(family) = inputs.settings.cluster_pool_family(&pool.name) {
        return Some(key(family, PoolMembers::Nodes));
    }
    if let Some(used) = users.keys().find(|key| key.lb == index.lb && key.spec.name == pool.name) {
        return Some(used.clone());
    }
    // The pool of a Service that is gone may still have a member that we took down.
    let (address, _) = ip_members(pool).next()?;
    Some(key(Family::of(address), PoolMembers::Endpoints(pool.name.clone())))
}

/// Says of each member whose Node is draining whether it may be down. `endpoints` are the Nodes with ready endpoints of each
/// Local Service that uses the pool.
fn choose(members: &[Member<'_>], endpoints: &[(&Name, &BTreeSet<Arc<str>>)]) -> HashMap<IpAddr, Result<(), StaysUp>> {
    let mut live: HashSet<_> = members.iter().filter_map(Member::live_node).collect();
    let mut down_count = members.iter().filter(|member| member.is_down_by_others()).count();
    let mut candidates: Vec<_> = members.iter().filter(|member| member.wants_draining()).collect();
    // Those that were chosen before keep their places.
    candidates.sort_by_key(|member| (!member.is_down(), !member.is_ours, member.address));

    let mut verdicts = HashMap::new();
    for member in candidates {
        let Some(Node { name, .. }) = member.node else { continue };
        let is_other = |other: &Arc<str>| other != name && live.contains(other);
        let needing = endpoints.iter().find(|(_, nodes)| nodes.contains(name) && !nodes.iter().any(is_other));
        let verdict = if !live.iter().any(|other| *other != name) {
            Err(StaysUp::LastLiveMember)
        } else if let Some((service, _)) = needing {
            Err(StaysUp::LastWithEndpoints(Name::clone(service)))
        } else if 2 * (down_count + 1) > members.len() {
            Err(StaysUp::TooManyDown)
        } else {
            live.remove(name);
            down_count += 1;
            Ok(())
        };
        verdicts.insert(member.address, verdict);
    }
    verdicts
}
