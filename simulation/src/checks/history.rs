//! What each Service has asked for lately. The controllers hear of a change late, so they may still act on the spec
//! before it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use tokio::time::Instant;

use super::STEADY;
use crate::actors::{ServiceSpec, Typo};

/// By the Service's name, so that a Service that is made anew continues its predecessor's record.
#[derive(Debug, Default)]
pub(crate) struct History {
    records: BTreeMap<String, Record>,
    /// Set from the start of an outage until all has come right again. A move that is asked for meanwhile may have to wait.
    pub(crate) delayed_since: Option<Instant>,
}

#[derive(Debug, Default)]
struct Record {
    /// The name prefix of each of the latest Services of this name.
    prefixes: Vec<String>,
    /// Each with the time at which it was written, oldest first.
    specs: Vec<(Instant, ServiceSpec)>,
    /// When it last gave the controllers a reason to change its addresses.
    moved_at: Option<Instant>,
    /// The addresses that it must keep.
    addresses: Vec<IpAddr>,
    /// It has mistyped `azure-pip-retain`, which must not cost it its public IP.
    may_retain: bool,
    /// Every address that it has named as an additional one.
    additional: BTreeSet<IpAddr>,
    /// Every address of another Service that it has pinned.
    pinned: BTreeSet<IpAddr>,
}

const MAX_PREFIXES: usize = 50;

impl Record {
    fn recent_specs(&self) -> impl Iterator<Item = &ServiceSpec> {
        self.specs[first_recent(&self.specs)..].iter().map(|(_, spec)| spec)
    }
}

impl History {
    pub(crate) fn record(&mut self, name: &str, prefix: String, spec: &ServiceSpec) {
        if self.latest(name).is_some_and(|old| !old.asks_for_same_addresses(spec)) {
            self.release_addresses(name);
        }
        let record = self.records.entry(name.into()).or_default();
        if record.prefixes.last() != Some(&prefix) {
            record.prefixes.push(prefix);
            record.prefixes.drain(..record.prefixes.len().saturating_sub(MAX_PREFIXES));
        }
        record.may_retain |= spec.typo.as_ref().is_some_and(Typo::is_in_retention);
        record.additional.extend(spec.additional_address());
        record.pinned.extend(spec.borrowed_pin());
        record.specs.push((Instant::now(), spec.clone()));
        record.specs.drain(..first_recent(&record.specs));
    }

    pub(crate) fn release_addresses(&mut self, name: &str) {
        if let Some(record) = self.records.get_mut(name) {
            record.moved_at = Some(Instant::now());
            record.addresses.clear();
        }
    }

    fn latest(&self, name: &str) -> Option<&ServiceSpec> {
        self.records.get(name)?.specs.last().map(|(_, spec)| spec)
    }

    /// The specs that the controllers may be acting on for the Service that a rule is named after.
    pub(super) fn recent_specs(&self, rule: &str) -> impl Iterator<Item = &ServiceSpec> {
        let is_owner = |record: &&Record| record.prefixes.iter().any(|prefix| rule.starts_with(prefix));
        self.records.values().find(is_owner).into_iter().flat_map(Record::recent_specs)
    }

    /// The specs that the controllers may be acting on for the Service of this name.
    pub(super) fn recent_specs_of(&self, name: &str) -> impl Iterator<Item = &ServiceSpec> {
        self.records.get(name).into_iter().flat_map(Record::recent_specs)
    }

    /// From now on the Service must keep these addresses, unless an earlier wish to move may still be acted on.
    pub(super) fn hold_addresses(&mut self, name: &str, addresses: Vec<IpAddr>) {
        if !self.is_move_delayed(name)
            && let Some(record) = self.records.get_mut(name)
            && record.addresses.is_empty()
            && record.moved_at.is_none_or(|moved| moved.elapsed() > STEADY)
        {
            record.addresses = addresses;
        }
    }

    /// Whether the Service has asked for other addresses during an outage, and may not have got them yet.
    pub(super) fn is_move_delayed(&self, name: &str) -> bool {
        let moved_at = self.records.get(name).and_then(|record| record.moved_at);
        moved_at.zip(self.delayed_since).is_some_and(|(moved_at, delayed_since)| moved_at >= delayed_since)
    }

    /// Every address that some Service has named as an additional one.
    pub(super) fn additional_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.records.values().flat_map(|record| &record.additional).copied()
    }

    pub(super) fn was_additional_of(&self, name: &str, address: IpAddr) -> bool {
        self.records.get(name).is_some_and(|record| record.additional.contains(&address))
    }

    pub(crate) fn once_pinned_by(&self, name: &str) -> impl Iterator<Item = IpAddr> {
        self.records.get(name).into_iter().flat_map(|record| &record.pinned).copied()
    }

    pub(super) fn may_retain(&self, name: &str) -> bool {
        self.records.get(name).is_some_and(|record| record.may_retain)
    }

    /// Whether a Service that may have asked for its public IP to be retained has pinned this address of another.
    pub(super) fn may_retain_as_guest(&self, address: IpAddr) -> bool {
        self.records.values().any(|record| record.may_retain && record.pinned.contains(&address))
    }

    pub(super) fn held_addresses(&self, name: &str) -> &[IpAddr] {
        self.records.get(name).map_or(&[], |record| &record.addresses)
    }
}

/// The index of the spec that was in force [`STEADY`] ago.
fn first_recent(specs: &[(Instant, ServiceSpec)]) -> usize {
    specs.partition_point(|(written, _)| written.elapsed() > STEADY).saturating_sub(1)
}
