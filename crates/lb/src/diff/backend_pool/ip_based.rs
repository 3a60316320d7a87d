//! The members of IP-based pools.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Child,
    network::{Pool, PoolAddress},
};

use super::{ActualPool, Differ, EmptyPool};
use crate::{
    Node,
    actual::{Query, ip_members},
    evidence::{DepartedMember, MemberVerdict},
    inputs::Inputs,
    limits::MAX_POOL_MEMBERS,
    model::PoolMembers,
    names,
    operation::{Operation, OperationKind, Request, Urgency},
};

impl Differ<'_> {
    pub(super) fn set_addresses(&mut self, actual: ActualPool<'_>) {
        let inputs = self.inputs;
        let spec = &actual.key.spec;
        let is_local = spec.members != PoolMembers::Nodes;
        if inputs.settings.virtual_network.is_none() {
            let why = "the cloud config has no vnetName, which IP-based pools need; add it";
            return drop(self.diff.empty.insert(actual.key.clone(), EmptyPool::Unfillable(why.into())));
        }
        let nodes: Vec<&Node> = match &spec.members {
            PoolMembers::Nodes => self.placement.behind(actual.key.lb.configuration).collect(),
            PoolMembers::Endpoints(service) => inputs.endpoint_nodes(service).collect(),
        };
        let mut joining: BTreeMap<IpAddr, &Node> =
            nodes.iter().filter_map(|node| Some((node.address(spec.family)?, *node))).collect();
        let has_wanted_member = !joining.is_empty();
        let mut departed = Vec::new();
        for (address, entry) in ip_members(actual.pool) {
            if joining.remove(&address).is_some() {
                continue;
            }
            let is_placed = |node: &Node| is_local || self.placement.is_placed(node);
            match DepartedMember::check(inputs.azure, inputs.nodes, address, &entry.name, is_placed) {
                MemberVerdict::Departed(member) => departed.push(member),
                MemberVerdict::Stays => {}
                MemberVerdict::Unknown => drop(self.diff.reads.insert(Query::VmAddresses)),
            }
        }
        // With every Node excluded, the last members are better than none. Members whose Nodes are gone serve nobody.
        if !has_wanted_member && !inputs.settings.is_multiple() {
            departed.retain(|member| !inputs.nodes.has_address(member.address()));
        }

        // A Local Service with no endpoints has no use for a member, and gets its address all the same.
        if !actual.has_addresses() && (has_wanted_member || !is_local) {
            let state = match self.lack_of_nodes() {
                _ if has_wanted_member || !self.placement.is_complete() => EmptyPool::Filling,
                Some(why) => EmptyPool::Unfillable(why.into()),
                None if nodes.is_empty() => EmptyPool::Unfillable(
                    "no Node is behind its load balancer; check primaryVMSet and nodeSelector in the cloud config"
                        .into(),
                ),
                None => EmptyPool::Unfillable(format!("no Node shows an {} address", spec.family)),
            };
            self.diff.empty.insert(actual.key.clone(), state);
        }
        let entries = entries(actual.pool, &departed, &joining);
        if departed.is_empty() && entries.len() == ip_members(actual.pool).count() {
            return;
        }
        let mut body = actual.pool.clone();
        body.properties.addresses = entries;
        body.properties.virtual_network = inputs.settings.virtual_network.clone().map(Into::into);
        let kind = if is_local { OperationKind::WriteLocalPool } else { OperationKind::WriteClusterPool };
        let departed: HashSet<_> = departed.iter().map(|member| member.address()).collect();
        let leaving = ip_members(actual.pool).filter(|(address, _)| departed.contains(address));
        let joining = joining.values().map(|node| Arc::clone(&node.name));
        let changed = joining.chain(leaving.map(|(_, entry)| entry.name.as_str().into())).collect();
        let mut operation = put(actual, body, kind, changed);
        if is_local && actual.has_addresses() {
            operation.urgency = Urgency::Background;
        }
        self.diff.operations.push((actual.key.clone(), operation));
    }

    /// Makes an IP-based pool ready for NICs. One pool cannot have members of both kinds.
    pub(super) fn clear_addresses(&mut self, actual: ActualPool<'_>) {
        if !self.inputs.nodes.members().any(|node| node.machine.found().is_some()) {
            return;
        }
        let mut body = actual.pool.clone();
        body.properties.addresses.clear();
        body.properties.virtual_network = None;
        self.diff
            .operations
            .push((actual.key.clone(), put(actual, body, OperationKind::WriteClusterPool, Arc::new([]))));
    }
}

/// A pool in the form in which we write it.
pub(super) fn with_same_members(inputs: &Inputs<'_>, pool: &Pool) -> Pool {
    let mut body = pool.clone();
    if let Some(network) = &inputs.settings.virtual_network {
        body.properties.addresses = entries(pool, &[], &BTreeMap::new());
        body.properties.virtual_network = Some(network.clone().into());
    }
    body
}

/// The members that stay, then as many new ones as the pool has room for.
fn entries(pool: &Pool, departed: &[DepartedMember], joining: &BTreeMap<IpAddr, &Node>) -> Vec<Child<PoolAddress>> {
    let departed: HashSet<_> = departed.iter().map(|member| member.address()).collect();
    let staying = ip_members(pool).filter(|(address, _)| !departed.contains(address));
    let mut entries: Vec<_> = staying.map(|(_, entry)| entry.clone()).collect();
    // The virtual network goes on the pool or on each address, never on both.
    for entry in &mut entries {
        entry.properties.virtual_network = None;
        entry.properties.subnet = None;
    }
    let mut taken: HashSet<_> = entries.iter().map(|entry| entry.name.clone()).collect();
    for (address, node) in joining.iter().take(MAX_POOL_MEMBERS.saturating_sub(entries.len())) {
        let name = names::first_free(&names::pool_member(&node.name, *address), |name| taken.contains(name));
        taken.insert(name.clone());
        entries.push(Child::new(name, PoolAddress { address: Some(address.to_string()), ..Default::default() }));
    }
    entries
}

/// Addresses are written through the pool's own path, since a write of the load balancer may ignore them.
pub(super) fn put(actual: ActualPool<'_>, body: Pool, kind: OperationKind, nodes: Arc<[Arc<str>]>) -> Operation {
    let precondition = actual.index.document().unchanged();
    let request = Request::PutPool { id: actual.id(), body: Arc::new(body), precondition, nodes };
    Operation::send(Query::LoadBalancer(actual.key.lb), kind, request, Vec::new())
}
