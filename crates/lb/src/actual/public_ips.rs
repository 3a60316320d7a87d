//! Public IPs, indexed by address and by the Services that their tags name.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::{GroupId, Name, ProvisioningState, ResourceId, network::PublicIp};

use super::{Collection, Listing, Presence};
use crate::{multimap::MultiMap, spec::IpTags, tags};

#[derive(Debug, Default)]
pub(crate) struct PublicIps {
    collection: Collection<PublicIp>,
    by_address: MultiMap<IpAddr, ResourceId>,
    by_tagged_service: MultiMap<Name, ResourceId>,
    by_retaining_service: MultiMap<Name, ResourceId>,
    failed: BTreeSet<ResourceId>,
}

pub(crate) fn address_of(public_ip: &PublicIp) -> Option<IpAddr> {
    public_ip.properties.address.as_ref()?.parse().ok()
}

/// Empty if there is none.
pub(crate) fn dns_label_of(public_ip: &PublicIp) -> &str {
    public_ip.properties.dns.as_ref().map_or("", |dns| dns.label.as_str())
}

pub(crate) fn ip_tags_of(public_ip: &PublicIp) -> IpTags {
    public_ip.properties.ip_tags.iter().map(|tag| (tag.kind.clone(), tag.tag.clone())).collect()
}

impl PublicIps {
    pub(crate) fn collection(&self) -> &Collection<PublicIp> {
        &self.collection
    }

    pub(crate) fn get(&self, id: &ResourceId) -> Option<&PublicIp> {
        self.collection.get(id)
    }

    pub(crate) fn with_address(&self, address: IpAddr) -> impl Iterator<Item = &PublicIp> {
        self.by_address.get(&address).filter_map(|id| self.get(id))
    }

    /// The public IPs of any cluster whose tag names this `namespace/name`.
    pub(crate) fn tagged_with(&self, service: &Name) -> impl Iterator<Item = &PublicIp> + use<'_> {
        self.by_tagged_service.get(service).filter_map(|id| self.get(id))
    }

    /// The public IPs that a Service of this `namespace/name` has retained.
    pub(crate) fn retained_from(&self, service: &Name) -> impl Iterator<Item = &PublicIp> + use<'_> {
        self.by_retaining_service.get(service).filter_map(|id| self.get(id))
    }

    /// The public IPs in state `Failed`.
    pub(crate) fn failed(&self) -> impl Iterator<Item = &PublicIp> {
        self.failed.iter().filter_map(|id| self.get(id))
    }

    pub(super) fn set(&mut self, id: ResourceId, presence: Option<Presence<PublicIp>>) {
        let new = presence.as_ref().and_then(Presence::document).cloned();
        let replaced = self.collection.set(id.clone(), presence);
        if let Some(old) = replaced.as_ref().and_then(Presence::document) {
            if let Some(address) = address_of(old) {
                self.by_address.remove(&address, &id);
            }
            for service in tags::services(old) {
                self.by_tagged_service.remove(&service, &id);
            }
            if let Some(service) = tags::RETAINED_FROM.read(old) {
                self.by_retaining_service.remove(&service.into(), &id);
            }
        }
        self.failed.remove(&id);
        let Some(new) = new else { return };
        if new.properties.provisioning_state == ProvisioningState::Failed {
            self.failed.insert(id.clone());
        }
        if let Some(address) = address_of(&new) {
            self.by_address.insert(address, id.clone());
        }
        for service in tags::services(&new) {
            self.by_tagged_service.insert(service, id.clone());
        }
        if let Some(service) = tags::RETAINED_FROM.read(&new) {
            self.by_retaining_service.insert(service.into(), id);
        }
    }

    pub(super) fn set_listing(&mut self, group: GroupId, listing: Option<Listing>) {
        self.collection.set_listing(group, listing);
    }
}
