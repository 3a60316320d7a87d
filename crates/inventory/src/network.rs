//! NICs and their public IPs. A VM's own document holds no address.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use azure_ccm_arm::{
    Kind, ResourceId,
    network::{Interface, PublicIp},
};
use azure_ccm_cache::Cache;

use crate::{Error, Freshness, Inventory, Nic, Read, Result, buffered, is_worth_listing};

/// A machine's main address of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address in the virtual network.
    pub private: IpAddr,
    /// The machine's own public address for it.
    pub public: Option<IpAddr>,
}

/// The list that holds a NIC or a public IP: that of its Uniform set, or else of its group.
fn collection_of(id: &ResourceId, kind: Kind) -> Option<ResourceId> {
    let in_group = id.group()?.collection(kind);
    let top = std::iter::successors(id.parent(), ResourceId::parent).last();
    Some(top.map_or(in_group.clone(), |set| set.join(in_group.name())))
}

fn address_of(ip: &PublicIp) -> Option<IpAddr> {
    ip.properties.address.as_ref()?.parse().ok()
}

impl Inventory {
    /// A NIC.
    pub async fn nic(&self, id: &ResourceId, read: Read) -> Result<Arc<Nic>> {
        let fetch = || async { Ok(self.client.find::<Interface>(id, &read.call()).await?.as_ref().map(Nic::from)) };
        self.nics.get(id, read.freshness, fetch).await?.value.ok_or_else(|| Error::NotShown(id.clone()))
    }

    /// What is held about a NIC, if it is fresh enough. Makes no request.
    pub fn known_nic(&self, id: &ResourceId, freshness: Freshness) -> Option<Arc<Nic>> {
        self.nics.peek(id, freshness)?.value
    }

    /// A NIC's addresses, with the public ones looked up.
    pub async fn addresses(&self, nic: &Nic, read: Read) -> Result<Vec<Address>> {
        let mut addresses = Vec::with_capacity(nic.addresses.len());
        for address in &nic.addresses {
            let mut public = None;
            if let Some(id) = &address.public_ip {
                let fetch =
                    || async { Ok(self.client.find::<PublicIp>(id, &read.call()).await?.as_ref().map(address_of)) };
                public = self.public_ips.get(id, read.freshness, fetch).await?.value.and_then(|address| *address);
            }
            addresses.push(Address { private: address.private, public });
        }
        Ok(addresses)
    }

    /// Reads the lists that cost less than a GET for the NIC of each of these VMs, as far as the VMs are known.
    pub async fn screen_nics(&self, vms: &[&ResourceId], read: Read) {
        let nics: Vec<_> = vms.iter().filter_map(|vm| self.known_vm(vm, Freshness::Any)?.nic.clone()).collect();
        self.screen_network(&self.nics, Kind::Interface, &nics, read, |nic: &Interface| (&nic.id, nic.into())).await;

        let known = nics.iter().filter_map(|nic| self.known_nic(nic, read.freshness));
        let ips: Vec<_> = known.flat_map(|nic| nic.addresses.clone()).filter_map(|address| address.public_ip).collect();
        self.screen_network(&self.public_ips, Kind::PublicIPAddress, &ips, read, |ip: &PublicIp| {
            (&ip.id, address_of(ip))
        })
        .await;
    }

    async fn screen_network<D: serde::de::DeserializeOwned, V>(
        &self,
        cache: &Cache<ResourceId, V, Error>,
        kind: Kind,
        ids: &[ResourceId],
        read: Read,
        project: fn(&D) -> (&ResourceId, V),
    ) {
        let mut wanted = BTreeMap::<_, usize>::new();
        for id in ids
            .iter()
            .filter(|id| cache.policy().retains_for(read.freshness) && cache.peek(id, read.freshness).is_none())
        {
            *wanted.entry(collection_of(id, kind)).or_default() += 1;
        }
        let list = |collection: ResourceId| async move {
            let fetch = || async {
                let mark = cache.mark();
                let keep = |document: D| {
                    let (id, value) = project(&document);
                    cache.fill(id, Arc::new(value), mark);
                    Some(())
                };
                Ok(Some(self.client.list(&collection, &read.list_call(), keep).await?.len()))
            };
            if let Err(error) = self.network_lists.get(&collection, read.freshness, fetch).await {
                tracing::debug!(%collection, %error, "A list failed; single reads stand in");
            }
        };
        let last_length = |collection: &ResourceId| {
            self.network_lists.latest(collection).and_then(|held| held.value).map_or(0, |length| *length)
        };
        let worthwhile: Vec<_> = wanted
            .into_iter()
            .filter_map(|(collection, count)| {
                collection.filter(|collection| is_worth_listing(count, last_length(collection)))
            })
            .map(list)
            .collect();
        buffered(worthwhile).await;
    }
}
