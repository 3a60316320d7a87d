//! The planner's inputs, and which plans each change of them outdates.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{
    Name, ResourceId,
    network::{Pool, PublicIp},
};

use super::{
    Planner,
    affected::{self, Affected},
    groups::Shared,
};
use crate::{
    Node, Service, Settings, Uid,
    actual::{AzureState, Observation, Presence, Query, address_of, ip_members},
    drain::DrainMemory,
    inputs::{Endpoints, Inputs, NsgPortIndex, PoolMemory, ServiceIndex, Writes},
    names,
    node::Nodes,
    operation::{Fingerprint, OperationKind, Requester},
    spec::ParsedService,
    tags,
};

/// What [`Inputs`] borrows from.
#[derive(Debug)]
pub(super) struct State {
    pub(super) settings: Arc<Settings>,
    pub(super) azure: AzureState,
    pub(super) services: ServiceIndex,
    nodes: Nodes,
    endpoints: Endpoints,
    writes: Writes,
    stalled: HashSet<Uid>,
    pools: PoolMemory,
    pub(super) drain: DrainMemory,
    accepted: HashSet<(Query, Fingerprint)>,
    nsg_ports: NsgPortIndex,
}

/// What has to be planned again.
#[derive(Debug, Default)]
pub(super) struct Outdated {
    pub(super) all_services: bool,
    pub(super) services: BTreeSet<Uid>,
    pub(super) nodes: bool,
    pub(super) pools: bool,
    pub(super) nsg_ports: bool,
    /// The capacity that was reserved for `services` may be in use in Azure by now.
    pub(super) capacity: bool,
}

impl State {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        Self {
            azure: AzureState::new(&settings),
            settings,
            services: ServiceIndex::default(),
            nodes: Nodes::default(),
            endpoints: Endpoints::new(),
            writes: Writes::default(),
            stalled: HashSet::new(),
            pools: PoolMemory::default(),
            drain: DrainMemory::default(),
            accepted: HashSet::new(),
            nsg_ports: NsgPortIndex::default(),
        }
    }

    pub(super) fn inputs(&self) -> Inputs<'_> {
        Inputs {
            settings: &self.settings,
            azure: &self.azure,
            services: &self.services,
            nodes: &self.nodes,
            endpoints: &self.endpoints,
            writes: &self.writes,
            stalled: &self.stalled,
            pools: &self.pools,
            drain: &self.drain,
            accepted: &self.accepted,
            nsg_ports: &self.nsg_ports,
        }
    }

    pub(super) fn index_nsg_ports(&mut self) {
        self.nsg_ports = NsgPortIndex::new(&self.azure, &self.nodes, &self.services);
    }
}

impl Outdated {
    pub(super) fn is_empty(&self) -> bool {
        !self.all_services && self.services.is_empty() && !self.nodes && !self.pools
    }
}

impl Planner {
    pub(crate) fn apply_service(&mut self, service: Arc<Service>) {
        let uid = service.uid.clone();
        let is_first_sight = self.state.services.get(&uid).is_none();
        self.state.services.insert(ParsedService::new(&self.state.settings, service));
        if is_first_sight && self.state.services.get(&uid).is_some_and(|record| !record.history.is_new) {
            self.unverified.insert(uid.clone());
        }
        self.outdated.services.insert(uid);
        self.outdated.services.extend(self.plans.over_limit().iter().cloned());
    }

    /// Gives a Service the evidence for removing the public IPs that a deleted Service of the same name had to leave.
    pub(crate) fn hand_over(&mut self, deleted: &Uid, successor: &Uid) {
        let State { services, azure, .. } = &mut self.state;
        let public_ips = services.get(deleted).into_iter().flat_map(|record| record.public_ips(azure));
        let ids: Vec<_> = public_ips.map(|public_ip| public_ip.id.clone()).collect();
        if let Some(record) = services.get_mut(successor) {
            record.history.predecessors_public_ips.extend(ids);
        }
    }

    /// What the Service has in Azure becomes an orphan, or its successor's.
    pub(crate) fn forget_service(&mut self, uid: &Uid) {
        let Some(record) = self.state.services.remove(uid) else { return };
        self.plans.remove_work(&super::age(&record));
        self.outdated.pools |= self.plans.set(uid, None);
        self.outdated.services.extend(self.groups.set(uid, BTreeSet::new()));
        self.outdated.services.extend(self.plans.over_limit().iter().cloned());
        self.capacity.release(uid);
        self.foreign_rule_warnings.remove(uid);
        self.state.stalled.remove(uid);
        if self.state.services.with_key(&record.parsed.key).next().is_none() {
            self.state.endpoints.remove(&record.parsed.key);
            self.state.drain.ready_endpoints.remove(&record.parsed.key);
        }
    }

    /// Gives the Node that had the name before.
    pub(crate) fn apply_node(&mut self, node: impl Into<Arc<Node>>) -> Option<Arc<Node>> {
        self.outdated.nodes = true;
        self.state.nodes.insert(node.into())
    }

    /// `was_deleted` says that the deletion was seen, which is evidence that the Node's addresses may leave the pools.
    pub(crate) fn remove_node(&mut self, name: &str, was_deleted: bool) -> Option<Arc<Node>> {
        self.outdated.nodes = true;
        if was_deleted { self.state.nodes.delete(name) } else { self.state.nodes.forget(name) }
    }

    pub(crate) fn set_endpoints(&mut self, service: Name, nodes: BTreeSet<Arc<str>>) {
        self.outdated.pools = true;
        self.outdated.services.extend(self.groups.sharing(&Shared::ServiceName(service.clone())).cloned());
        if nodes.is_empty() {
            self.state.endpoints.remove(&service);
        } else {
            self.state.endpoints.insert(service, nodes);
        }
    }

    /// Gives whether the change of ready endpoints calls for a new plan.
    pub(crate) fn set_ready_endpoints(&mut self, service: Name, nodes: BTreeSet<Arc<str>>) -> bool {
        let endpoints = &mut self.state.drain.ready_endpoints;
        let is_same = endpoints.get(&service).map_or(nodes.is_empty(), |before| *before == nodes);
        if nodes.is_empty() {
            endpoints.remove(&service);
        } else {
            endpoints.insert(service, nodes);
        }
        let matters = !is_same && !self.pools.drain.nodes.is_empty();
        self.outdated.pools |= matters;
        matters
    }

    pub(crate) fn observe(&mut self, observation: Observation) {
        match &observation {
            Observation::PublicIp(id, presence) => self.outdate_users_of(id, presence.as_ref()),
            Observation::PoolReferences(..) => self.outdated.pools = true,
            Observation::AddressUse(_) => self.outdated.nodes = true,
            Observation::MemberVms(..) => {}
            Observation::Nsg(_) => {
                self.observe_nsg(observation);
                return;
            }
            Observation::LoadBalancer { lb, presence, .. } => {
                let State { settings, azure, .. } = &self.state;
                let before = azure.load_balancer(*lb).presence().and_then(Presence::document);
                let versions = before.zip(presence.document());
                self.outdate(
                    versions.and_then(|(before, after)| affected::by_load_balancer(settings, azure, before, after)),
                );
                self.outdated.pools = true;
            }
            _ => self.outdated.all_services = true,
        }
        self.state.azure.apply(&self.state.settings, observation);
    }

    fn observe_nsg(&mut self, observation: Observation) {
        let before = self.state.azure.nsg().cloned();
        self.state.azure.apply(&self.state.settings, observation);
        let azure = &self.state.azure;
        self.outdate(before.zip(azure.nsg()).and_then(|(before, after)| affected::by_nsg(azure, &before, after)));
        self.outdated.nsg_ports = true;
    }

    /// `None` outdates every Service. Unfinished Services are always outdated, since their writes were planned from the
    /// previous version of the resource.
    fn outdate(&mut self, affected: Option<Affected>) {
        let Some(Affected { name_prefixes, shared }) = affected else {
            self.outdated.all_services = true;
            return;
        };
        let named = name_prefixes.iter().filter_map(|prefix| self.state.services.with_prefix(prefix));
        let sharing = shared.iter().flat_map(|shared| self.groups.sharing(shared));
        for uid in named.map(|record| record.parsed.uid()).chain(sharing).chain(self.plans.unfinished()) {
            self.outdated.services.insert(uid.clone());
        }
        self.outdated.capacity = true;
    }

    fn outdate_users_of(&mut self, id: &ResourceId, presence: Option<&Presence<PublicIp>>) {
        let State { settings, azure, services, accepted, .. } = &mut self.state;
        let mut shared = vec![Shared::PublicIp(id.clone())];
        let after = presence.and_then(Presence::document).map(AsRef::as_ref);
        for version in [azure.public_ips.get(id), after].into_iter().flatten() {
            shared.extend(address_of(version).map(Shared::Address));
            shared.extend(tags::services(version).into_iter().map(Shared::ServiceName));
        }
        self.outdated.services.extend(shared.iter().flat_map(|shared| self.groups.sharing(shared)).cloned());
        let named_after = names::prefix_in_public_ip(&id.name(), &settings.cluster);
        let named_after = named_after.and_then(|prefix| services.with_prefix_starting_with(&prefix));
        self.outdated.services.extend(named_after.map(|record| record.parsed.uid().clone()));
        if after.is_none() {
            accepted.retain(|(resource, _)| !matches!(resource, Query::PublicIp(accepted) if accepted == id));
        }
    }

    pub(crate) fn begin_write(&mut self, resource: &Query, kind: OperationKind, services: &[Requester]) {
        self.state.writes.begin(resource, kind, services);
    }

    /// A write of this pool may have taken effect.
    pub(crate) fn pool_may_be_written(&mut self, id: &ResourceId, body: &Pool) {
        self.state.drain.note_written(id, body);
    }

    /// The resource has been read since its write.
    pub(crate) fn end_write(&mut self, resource: &Query) {
        self.outdated.services.extend(self.state.writes.end(resource));
    }

    pub(crate) fn set_stalled(&mut self, stalled: HashSet<Uid>) {
        self.outdated.services.extend(stalled.symmetric_difference(&self.state.stalled).cloned());
        self.state.stalled = stalled;
    }

    /// Accepts Azure's own value for a difference that these Services' writes have not changed.
    pub(crate) fn accept<'a>(
        &mut self,
        resource: Query,
        fingerprint: Fingerprint,
        services: impl Iterator<Item = &'a Uid>,
    ) {
        self.state.accepted.insert((resource, fingerprint));
        self.outdated.pools = true;
        self.outdated.services.extend(services.cloned());
    }

    pub(crate) fn edit_pool_memory(&mut self, edit: impl FnOnce(&mut PoolMemory)) {
        let before = self.state.pools.clone();
        edit(&mut self.state.pools);
        self.outdated.pools |= self.state.pools != before;
    }

    /// Forgets the addresses that Nodes gave up, once no pool or NSG rule has them.
    pub(crate) fn forget_removed_addresses(&mut self) {
        let azure = &self.state.azure;
        let pools = azure.load_balancers().iter().flat_map(|index| index.pools());
        let mut addresses: HashSet<_> = pools.flat_map(ip_members).map(|(address, _)| address).collect();
        addresses.extend(azure.nsg().iter().flat_map(|nsg| nsg.destinations()));
        self.state.nodes.retain_former_addresses(|address| addresses.contains(address));
    }
}
