//! Finds the Services that have to be planned together, because they share something or may come to.
//!
//! Most Services share nothing and are a group of one. That is why a change costs work in proportion to what it touches.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use azure_ccm_arm::{Name, ResourceId};

use crate::{Uid, actual::address_of, history::ServiceRecord, inputs::Inputs, multimap::MultiMap};

/// Something that Services can share.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Shared {
    /// `namespace/name`, by which tags name a Service and its successor alike.
    ServiceName(Name),
    Address(IpAddr),
    PublicIp(ResourceId),
    LocalPool(Name),
    PrivateLinkName(Name),
    /// The Nodes' addresses, as destinations in the NSG.
    Nodes,
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    by_service: HashMap<Uid, BTreeSet<Shared>>,
    by_shared: MultiMap<Shared, Uid>,
}

impl Groups {
    pub(super) fn sharing(&self, shared: &Shared) -> impl Iterator<Item = &Uid> + use<'_> {
        self.by_shared.get(shared)
    }

    /// Sets what a Service shares. Gives the Services with which it no longer shares something.
    pub(super) fn set(&mut self, uid: &Uid, now: BTreeSet<Shared>) -> Vec<Uid> {
        let before = self.by_service.remove(uid).unwrap_or_default();
        let mut former_neighbours = Vec::new();
        for shared in before.difference(&now) {
            self.by_shared.remove(shared, uid);
            former_neighbours.extend(self.by_shared.get(shared).cloned());
        }
        for shared in now.difference(&before) {
            self.by_shared.insert(shared.clone(), uid.clone());
        }
        if !now.is_empty() {
            self.by_service.insert(uid.clone(), now);
        }
        former_neighbours
    }

    /// A Service with all that it is connected to, directly or through others.
    pub(super) fn group_of(&self, uid: &Uid) -> BTreeSet<Uid> {
        let mut group = BTreeSet::from([uid.clone()]);
        let mut visited = HashSet::new();
        let mut to_visit = vec![uid];
        while let Some(member) = to_visit.pop() {
            for shared in self.by_service.get(member).into_iter().flatten() {
                let sharing = self.by_shared.get(shared);
                if sharing.clone().nth(1).is_some() && visited.insert(shared) {
                    to_visit.extend(sharing.filter(|other| group.insert((*other).clone())));
                }
            }
        }
        group
    }
}

/// All that a Service has, asks for or has lately had.
pub(super) fn shared_by(inputs: &Inputs<'_>, record: &ServiceRecord) -> BTreeSet<Shared> {
    let Inputs { settings, azure, .. } = inputs;
    let ServiceRecord { parsed, history } = record;
    let refs = &parsed.refs;
    let mut addresses: Vec<IpAddr> = parsed.service.published.clone();
    addresses.extend(refs.pins.addresses.iter().chain(&refs.additional_addresses));
    addresses.extend(history.recent.frontend_addresses.iter().chain(&history.recent.additional_addresses));
    addresses.extend(&history.recent.awaited_private_addresses);
    let mut public_ips: Vec<&ResourceId> = refs.pins.public_ips.iter().chain(&history.recent.public_ips).collect();
    public_ips.extend(azure.public_ips.tagged_with(&parsed.key).map(|public_ip| &public_ip.id));
    for frontend in azure.load_balancers().iter().flat_map(|index| record.frontends_on(index)) {
        addresses.extend(azure.frontend_address(frontend));
        public_ips.extend(frontend.properties.public_ip.as_ref().map(|public_ip| &public_ip.id));
    }
    addresses.extend(public_ips.iter().filter_map(|id| address_of(azure.public_ips.get(id)?)));

    let mut shared = BTreeSet::from([Shared::ServiceName(parsed.key.clone())]);
    shared.extend(addresses.into_iter().map(Shared::Address));
    shared.extend(public_ips.into_iter().cloned().map(Shared::PublicIp));
    if settings.is_multiple() {
        shared.extend(parsed.local_pool_names().map(Shared::LocalPool));
    }
    let private_link = parsed.spec.as_ref().ok().and_then(|spec| spec.private_link.as_ref());
    shared.extend(private_link.and_then(|link| link.name.clone()).map(Shared::PrivateLinkName));
    if inputs.may_have_node_entries(record) {
        shared.insert(Shared::Nodes);
    }
    shared
}
