//! NICs and their public IPs. A VM's own document holds no address.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use azure_ccm_arm::{
    GroupId, Kind, ResourceId,
    network::{Interface, PublicIp},
};
use azure_ccm_cache::Cache;
use serde::de::DeserializeOwned;

use crate::{Error, Freshness, Inventory, Nic, Read, Result, buffered, listing::is_worth_listing};

/// For each backend pool, the NICs of one resource group that name it.
pub(crate) type NicsByPool = BTreeMap<ResourceId, Vec<ResourceId>>;

/// A machine's main address of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address in the virtual network.
    pub private: IpAddr,
    /// The machine's own public address that maps to the private one.
    pub public: Option<IpAddr>,
}

/// A private address that a VM has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmAddress {
    /// The address in the virtual network.
    pub address: IpAddr,
    /// The NIC that has the address.
    pub nic: ResourceId,
    /// The VM that has the NIC.
    pub vm: ResourceId,
}

impl VmAddress {
    /// Every address of a NIC, secondary ones included. Empty for a NIC without a VM.
    fn all_of(nic: &Interface) -> Vec<Self> {
        let named_vm = nic.properties.virtual_machine.as_ref().map(|vm| vm.id.clone());
        let Some(vm) = nic.id.parent().or(named_vm) else { return Vec::new() };
        let configurations = nic.properties.ip_configurations.iter();
        let addresses =
            configurations.filter_map(|configuration| configuration.properties.private_ip.as_ref()?.parse().ok());
        addresses.map(|address| Self { address, nic: nic.id.clone(), vm: vm.clone() }).collect()
    }
}

/// The list that holds a NIC or a public IP: that of the top-level resource which owns it, or else of its group.
fn collection_of(id: &ResourceId, kind: Kind) -> Option<ResourceId> {
    let in_group = id.group()?.collection(kind);
    match std::iter::successors(id.parent(), ResourceId::parent).last() {
        Some(owner) => Some(owner.join(in_group.name())),
        None => Some(in_group),
    }
}

fn address_of(ip: &PublicIp) -> Option<IpAddr> {
    ip.properties.address.as_ref()?.parse().ok()
}

impl Inventory {
    /// A NIC's addresses and pools.
    pub async fn nic(&self, id: &ResourceId, read: Read) -> Result<Arc<Nic>> {
        let fetch = || async { Ok(self.client.find::<Interface>(id, &read.call()).await?.as_ref().map(Nic::from)) };
        self.nics.get(id, read.freshness, fetch).await?.value.ok_or_else(|| Error::NotShown(id.clone()))
    }

    /// The cached record of a NIC, if it is fresh enough. Makes no request.
    pub fn known_nic(&self, id: &ResourceId, freshness: Freshness) -> Option<Arc<Nic>> {
        self.nics.peek(id, freshness)?.value
    }

    /// The NICs in `group` that are resources of their own and name `pool`. One list answers for all pools.
    pub async fn nics_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        let fetch = || async {
            let keep = |nic: Interface| Some((Nic::from(&nic).pools, nic.id));
            let mut by_pool = NicsByPool::new();
            for (pools, nic) in self.client.list(group.collection(Kind::Interface), &read.call(), keep).await? {
                for pool in pools {
                    by_pool.entry(pool).or_default().push(nic.clone());
                }
            }
            Ok(Some(by_pool))
        };
        let by_pool = self.nics_by_pool.get(group, read.freshness, fetch).await?.value.unwrap_or_default();
        Ok(by_pool.get(pool).cloned().unwrap_or_default())
    }

    /// The addresses of VMs that a list of NICs shows. `nics` is the path of the list.
    pub async fn vm_addresses(&self, nics: &ResourceId, read: Read) -> Result<Arc<Vec<VmAddress>>> {
        let fetch = || async {
            let keep = |nic: Interface| Some(VmAddress::all_of(&nic));
            Ok(Some(self.client.list(nics, &read.call(), keep).await?.concat()))
        };
        Ok(self.vm_addresses.get(nics, read.freshness, fetch).await?.value.unwrap_or_default())
    }

    /// A NIC's addresses, with the public ones looked up.
    pub async fn addresses(&self, nic: &Nic, read: Read) -> Result<Vec<Address>> {
        let mut addresses = Vec::with_capacity(nic.addresses.len());
        for address in &nic.addresses {
            let public = match &address.public_ip {
                Some(id) => self.public_address(id, read).await?,
                None => None,
            };
            addresses.push(Address { private: address.private, public });
        }
        Ok(addresses)
    }

    async fn public_address(&self, id: &ResourceId, read: Read) -> Result<Option<IpAddr>> {
        let fetch = || async { Ok(self.client.find::<PublicIp>(id, &read.call()).await?.as_ref().map(address_of)) };
        let cached = self.public_ips.get(id, read.freshness, fetch).await?;
        Ok(cached.value.and_then(|address| *address))
    }

    /// Prefetches the NICs and public IPs of those of `vms` that are cached, by the lists that cost less than GETs.
    pub async fn screen_nics(&self, vms: &[&ResourceId], read: Read) {
        let nics: Vec<_> = vms.iter().filter_map(|vm| self.known_vm(vm, Freshness::Any)?.nic.clone()).collect();
        self.prefetch(&self.nics, Kind::Interface, &nics, read, |nic: &Interface| (&nic.id, nic.into())).await;

        let cached = nics.iter().filter_map(|nic| self.known_nic(nic, read.freshness));
        let ips: Vec<_> =
            cached.flat_map(|nic| nic.addresses.clone()).filter_map(|address| address.public_ip).collect();
        self.prefetch(&self.public_ips, Kind::PublicIPAddress, &ips, read, |ip: &PublicIp| (&ip.id, address_of(ip)))
            .await;
    }

    async fn prefetch<D: DeserializeOwned, V>(
        &self,
        cache: &Cache<ResourceId, V, Error>,
        kind: Kind,
        ids: &[ResourceId],
        read: Read,
        project: fn(&D) -> (&ResourceId, V),
    ) {
        if !cache.policy().retains_for(read.freshness) {
            return;
        }
        let read = read.with(cache.policy().for_prefetch(read.freshness));
        let uncached = ids.iter().filter(|id| cache.peek(id, read.freshness).is_none());
        let mut wanted = BTreeMap::<ResourceId, usize>::new();
        for collection in uncached.filter_map(|id| collection_of(id, kind)) {
            *wanted.entry(collection).or_default() += 1;
        }
        wanted.retain(|collection, count| {
            let last_length = self.network_lists.latest(collection).and_then(|cached| cached.value);
            is_worth_listing(*count, last_length.map_or(0, |length| *length))
        });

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
                tracing::debug!(%collection, %error, "A list failed, so each resource will be read by itself");
            }
        };
        let lists: Vec<_> = wanted.into_keys().map(list).collect();
        buffered(lists).await;
    }
}
