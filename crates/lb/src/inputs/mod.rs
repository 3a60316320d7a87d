//! All that a plan depends on. The planner keeps it current, and `model` and `diff` read it.

mod services;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{Name, ResourceId};
use azure_ccm_vmset::PoolTarget;

pub(crate) use self::services::ServiceIndex;
use crate::{
    Node, Pending, Settings, Uid,
    actual::{AzureState, Query},
    drain::DrainMemory,
    history::ServiceRecord,
    node::Nodes,
    operation::{Fingerprint, OperationKind, Requester},
    spec::NsgPort,
};

/// For each Service, by `namespace/name`, the Nodes that its endpoints are on.
pub(crate) type Endpoints = HashMap<Name, BTreeSet<Arc<str>>>;

#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) azure: &'a AzureState,
    pub(crate) services: &'a ServiceIndex,
    pub(crate) nodes: &'a Nodes,
    pub(crate) endpoints: &'a Endpoints,
    pub(crate) writes: &'a Writes,
    /// Services for which an operation has failed, or takes very long.
    pub(crate) stalled: &'a HashSet<Uid>,
    pub(crate) pools: &'a PoolMemory,
    pub(crate) drain: &'a DrainMemory,
    pub(crate) accepted: &'a HashSet<(Query, Fingerprint)>,
    pub(crate) nsg_ports: &'a NsgPortIndex,
}

/// The writes that are under way, or whose resource has not been read since.
#[derive(Debug, Default)]
pub(crate) struct Writes {
    by_resource: HashMap<Query, Vec<Uid>>,
    by_service: HashMap<Uid, Vec<Write>>,
}

/// One Service's part in a write.
#[derive(Debug)]
pub(crate) struct Write {
    pub(crate) resource: Query,
    pub(crate) kind: OperationKind,
    pub(crate) pending: Pending,
}

/// What the executor has learnt about pools by writing them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PoolMemory {
    /// Pools that this process made. It fills those even where pools are preconfigured.
    pub(crate) made: HashSet<ResourceId>,
    /// NIC-based pools that have just got their first rule. `prune` may have been emptying them, and a pool's document lists
    /// a member until its operation ends, so only the VMs can show that one is there to stay.
    pub(crate) unconfirmed: HashSet<ResourceId>,
    /// Machines and models that have failed to leave a pool, or are taking very long to.
    pub(crate) stuck_leavers: HashSet<PoolTarget>,
    /// Pools that were cleared of their addresses for NICs, and that no NIC could join. They get their addresses back.
    pub(crate) refused_nics: HashSet<ResourceId>,
    /// In a dry run no machine changes, so no pool's document does. This says whether each would have NICs by now.
    pub(crate) would_have_nics: HashMap<ResourceId, bool>,
}

/// The ports in the NSG's rules of our kind.
#[derive(Debug, Default)]
pub(crate) struct NsgPortIndex {
    all: HashSet<u16>,
    on_nodes: HashSet<u16>,
    has_entries_on_nodes: bool,
    /// The ports in `on_nodes` that are no Service's node port.
    stray: Vec<u16>,
}

impl<'a> Inputs<'a> {
    /// Whether Azure's own value is accepted for this difference, since writing ours has not changed it.
    pub(crate) fn is_accepted(&self, resource: &Query, fingerprint: Fingerprint) -> bool {
        !self.accepted.is_empty() && self.accepted.contains(&(resource.clone(), fingerprint))
    }

    /// The Nodes that have endpoints of a Service, and belong in pools.
    pub(crate) fn endpoint_nodes(&self, service: &Name) -> impl Iterator<Item = &'a Node> + use<'a> {
        let nodes = self.nodes;
        let names = self.endpoints.get(service).into_iter().flatten();
        names.filter_map(|name| nodes.get(name)).filter(|node| node.is_member())
    }

    /// The node ports that a Service may have entries for: those of its rules, and those that entries on the Nodes show and
    /// no Service has, since one may have dropped them while no process watched.
    pub(crate) fn node_ports_in_azure(&self, record: &ServiceRecord) -> Vec<u16> {
        let mut ports: Vec<_> = record.forwarded_node_ports(self.azure).collect();
        if !self.nsg_ports.stray.is_empty() && self.may_have_node_entries(record) {
            ports.extend(&self.nsg_ports.stray);
        }
        ports
    }

    /// The ports that the Nodes' addresses have NSG entries for.
    pub(crate) fn ports_on_nodes(&self) -> impl Iterator<Item = u16> + use<'a> {
        self.nsg_ports.on_nodes.iter().copied()
    }

    /// Whether a Service has, or may have left, NSG entries for the addresses of Nodes.
    pub(crate) fn may_have_node_entries(&self, record: &ServiceRecord) -> bool {
        let ServiceRecord { parsed, history } = record;
        let ports = self.nsg_ports;
        let has_node_ports = parsed.service.ports.iter().any(|port| port.node_port.is_some());
        // A Service may have lost node ports while no process watched, as one does that becomes a ClusterIP Service.
        let may_have_lost_some =
            parsed.is_deleting() && (!ports.stray.is_empty() || (!has_node_ports && ports.has_entries_on_nodes));
        let denies_on_nodes =
            parsed.source_rules.as_ref().is_some_and(|rules| rules.denies_others && !rules.also_on_nodes.is_empty());
        parsed.refs.may_target_nodes
            || denies_on_nodes
            || history.recent.node_ports.iter().any(|port| ports.all.contains(port))
            || may_have_lost_some
            || history.recent.ports.iter().any(|port| ports.on_nodes.contains(port))
            || record.forwarded_node_ports(self.azure).any(|port| ports.all.contains(&port))
    }
}

impl NsgPortIndex {
    pub(crate) fn new(azure: &AzureState, nodes: &Nodes, services: &ServiceIndex) -> Self {
        let mut index = Self::default();
        for rule in azure.nsg().iter().flat_map(|nsg| nsg.rules()) {
            let numbers = rule.ports.iter().filter_map(|port| match port {
                NsgPort::Number(number) => Some(*number),
                NsgPort::Any | NsgPort::Other(_) => None,
            });
            index.all.extend(numbers.clone());
            if rule.destinations.iter().any(|address| nodes.has_address(*address) || nodes.was_given_up(*address)) {
                index.has_entries_on_nodes = true;
                index.on_nodes.extend(numbers);
            }
        }
        if index.has_entries_on_nodes {
            let ports = services.all().flat_map(|record| &record.parsed.service.ports);
            let node_ports: HashSet<_> = ports.filter_map(|port| port.node_port).collect();
            index.stray = index.on_nodes.difference(&node_ports).copied().collect();
        }
        index
    }
}

impl Writes {
    pub(crate) fn is_writing(&self, resource: &Query) -> bool {
        self.by_resource.contains_key(resource)
    }

    pub(crate) fn of(&self, service: &Uid) -> impl Iterator<Item = &Write> + use<'_> {
        self.by_service.get(service).into_iter().flatten()
    }

    pub(crate) fn is_writing_a_load_balancer_for(&self, service: &Uid) -> bool {
        self.of(service).any(|write| matches!(write.resource, Query::LoadBalancer(_)))
    }

    pub(crate) fn is_writing_rules_for(&self, service: &Uid) -> bool {
        self.of_rules_for(service).is_some()
    }

    /// The load balancer on which a Service's rules are being written.
    pub(crate) fn of_rules_for(&self, service: &Uid) -> Option<&Query> {
        let of_rules = self.of(service).filter(|write| write.pending == Pending::Rules);
        of_rules.map(|write| &write.resource).find(|resource| matches!(resource, Query::LoadBalancer(_)))
    }

    /// The Services that a write of this resource is for.
    pub(crate) fn services_of(&self, resource: &Query) -> &[Uid] {
        self.by_resource.get(resource).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn begin(&mut self, resource: &Query, kind: OperationKind, services: &[Requester]) {
        self.by_resource
            .entry(resource.clone())
            .or_default()
            .extend(services.iter().map(|service| service.uid.clone()));
        for service in services {
            let write = Write { resource: resource.clone(), kind, pending: service.pending };
            self.by_service.entry(service.uid.clone()).or_default().push(write);
        }
    }

    /// Gives the Services that the write was for.
    pub(crate) fn end(&mut self, resource: &Query) -> Vec<Uid> {
        let services = self.by_resource.remove(resource).unwrap_or_default();
        for uid in &services {
            let Some(writes) = self.by_service.get_mut(uid) else { continue };
            writes.retain(|write| write.resource != *resource);
            if writes.is_empty() {
                self.by_service.remove(uid);
            }
        }
        services
    }
}
