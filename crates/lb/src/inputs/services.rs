//! All Services, indexed by the ways in which Azure's resources refer to them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use azure_ccm_arm::{Name, ResourceId, network::PublicIp};

use crate::{
    Uid,
    actual::{AzureState, FrontendIp, address_of},
    history::{History, ServiceRecord},
    multimap::MultiMap,
    names,
    spec::ParsedService,
};

#[derive(Debug, Default)]
pub(crate) struct ServiceIndex {
    /// Boxed, since a record is large and up to half of a map's slots are empty.
    records: HashMap<Uid, Box<ServiceRecord>>,
    by_prefix: BTreeMap<Name, Uid>,
    /// A Service that is being cleaned up can have a successor of the same name already.
    by_key: MultiMap<Name, Uid>,
    /// Services that are being deleted pin nothing.
    by_pinned_address: MultiMap<IpAddr, Uid>,
    by_pinned_public_ip: MultiMap<ResourceId, Uid>,
}

impl ServiceIndex {
    pub(crate) fn get(&self, uid: &Uid) -> Option<&ServiceRecord> {
        self.records.get(uid).map(Box::as_ref)
    }

    pub(crate) fn get_mut(&mut self, uid: &Uid) -> Option<&mut ServiceRecord> {
        self.records.get_mut(uid).map(Box::as_mut)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &ServiceRecord> {
        self.records.values().map(Box::as_ref)
    }

    pub(crate) fn len(&self) -> usize {
        self.records.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(crate) fn with_prefix(&self, prefix: &Name) -> Option<&ServiceRecord> {
        self.get(self.by_prefix.get(prefix)?)
    }

    /// Whether a rule or a frontend is named after a Service that does not exist.
    pub(crate) fn is_of_gone_service(&self, name: &Name) -> bool {
        names::prefix_in(name).is_some_and(|prefix| self.with_prefix(&prefix).is_none())
    }

    /// A long name of a public IP has room for only the start of its Service's prefix.
    pub(crate) fn with_prefix_starting_with(&self, start: &Name) -> Option<&ServiceRecord> {
        let (prefix, uid) = self.by_prefix.range(start.clone()..).next()?;
        if prefix.starts_with(start.as_str()) { self.get(uid) } else { None }
    }

    pub(crate) fn with_key(&self, key: &Name) -> impl Iterator<Item = &ServiceRecord> + use<'_> {
        self.by_key.get(key).filter_map(|uid| self.get(uid))
    }

    /// The Services that pin a public IP, by its name or by its address.
    pub(crate) fn pinning(&self, public_ip: &PublicIp) -> impl Iterator<Item = &ServiceRecord> + use<'_> {
        let mut uids: BTreeSet<_> = self.by_pinned_public_ip.get(&public_ip.id).collect();
        if let Some(address) = address_of(public_ip) {
            uids.extend(self.by_pinned_address.get(&address));
        }
        uids.into_iter().filter_map(|uid| self.get(uid))
    }

    pub(crate) fn pinning_ip(
        &self,
        azure: &AzureState,
        ip: &FrontendIp,
    ) -> impl Iterator<Item = &ServiceRecord> + use<'_> {
        let records: Vec<_> = match ip {
            FrontendIp::Public(id) => {
                azure.public_ips.get(id).into_iter().flat_map(|found| self.pinning(found)).collect()
            }
            FrontendIp::Private(address) => {
                self.by_pinned_address.get(address).filter_map(|uid| self.get(uid)).collect()
            }
        };
        records.into_iter()
    }

    /// A Service that is known already keeps its history.
    pub(crate) fn insert(&mut self, parsed: ParsedService) {
        let uid = parsed.uid().clone();
        let mut history = match self.remove(&uid) {
            Some(before) => before.history,
            None => History::begin(&parsed),
        };
        history.note_request(&parsed);
        self.by_prefix.insert(parsed.name_prefix.clone(), uid.clone());
        self.by_key.insert(parsed.key.clone(), uid.clone());
        if !parsed.is_deleting() {
            for address in &parsed.refs.pins.addresses {
                self.by_pinned_address.insert(*address, uid.clone());
            }
            for id in &parsed.refs.pins.public_ips {
                self.by_pinned_public_ip.insert(id.clone(), uid.clone());
            }
        }
        self.records.insert(uid, Box::new(ServiceRecord { parsed, history }));
    }

    pub(crate) fn remove(&mut self, uid: &Uid) -> Option<ServiceRecord> {
        let record = self.records.remove(uid)?;
        let parsed = &record.parsed;
        self.by_prefix.remove(&parsed.name_prefix);
        self.by_key.remove(&parsed.key, uid);
        for address in &parsed.refs.pins.addresses {
            self.by_pinned_address.remove(address, uid);
        }
        for id in &parsed.refs.pins.public_ips {
            self.by_pinned_public_ip.remove(id, uid);
        }
        Some(*record)
    }
}
