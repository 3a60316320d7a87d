//! Answers that come from the inventory in the same way for every kind.

use std::{collections::BTreeMap, sync::Arc};

use azure_ccm_arm::{Kind, Name, ResourceId};
use azure_ccm_inventory::{Inventory, Listing, Nic, Vm, buffered};

use crate::{Address, AddressScope, Detail, Error, Freshness, Machine, ProviderId, Read, Result};

/// The test of whether a VM's record from a list has all of `detail`, and so spares a GET.
pub fn enough_for(detail: Detail) -> fn(&Vm) -> bool {
    match detail {
        Detail::Kind | Detail::Addresses => |_| true,
        Detail::State => Vm::tells_state,
        Detail::Machine => Vm::tells_place,
    }
}

/// Gathers machines by the list or set that serves them.
pub fn grouped<K: Ord, T>(items: impl IntoIterator<Item = (K, T)>) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<K, Vec<T>>::new();
    for (key, item) in items {
        groups.entry(key).or_default().push(item);
    }
    groups
}

/// A machine, from its VM and its primary NIC.
pub async fn machine(inventory: &Inventory, id: &ProviderId, read: Read) -> Result<Machine> {
    let vm = inventory.vm(id.vm(), read, Vm::tells_place).await?;
    if vm.location == "" {
        return Err(incomplete(id, "location"));
    }
    let nic = primary_nic(inventory, id, &vm, read).await?;
    // Azure shows no fault domain for most standalone VMs, and may show none for the VMs of a Flexible set.
    let fault_domain = if vm.zone.is_none() { Some(vm.fault_domain.unwrap_or(0)) } else { vm.fault_domain };
    Ok(Machine {
        size: vm.size.clone(),
        location: vm.location.clone(),
        zone: vm.zone.clone(),
        fault_domain,
        addresses: inventory.addresses(&nic, read).await?,
        pools: nic.pools.clone(),
    })
}

/// A machine's addresses. Unlike [`machine`], this needs no GET of a VM that a list has shown.
pub async fn addresses(
    inventory: &Inventory,
    id: &ProviderId,
    scope: AddressScope,
    read: Read,
) -> Result<Vec<Address>> {
    let vm = inventory.vm(id.vm(), read, |_| true).await?;
    let nic = primary_nic(inventory, id, &vm, read).await?;
    match scope {
        AddressScope::Private => {
            Ok(nic.addresses.iter().map(|address| Address { private: address.private, public: None }).collect())
        }
        AddressScope::All => inventory.addresses(&nic, read).await,
    }
}

async fn primary_nic(inventory: &Inventory, id: &ProviderId, vm: &Vm, read: Read) -> Result<Arc<Nic>> {
    let nic = inventory.nic(vm.nic.as_ref().ok_or_else(|| incomplete(id, "NIC"))?, read).await?;
    if nic.addresses.is_empty() {
        return Err(incomplete(id, "address"));
    }
    Ok(nic)
}

fn incomplete(id: &ProviderId, what: &'static str) -> Error {
    Error::Incomplete { id: id.vm().clone(), what }
}

/// The provider ID for a new Node of a VM.
pub fn provider_id_of(vm: &Vm) -> Result<ProviderId> {
    ProviderId::of(&vm.id).map_err(|_| Error::Unclaimed(vm.id.clone()))
}

/// The one VM that has a host name. Among several, as with clones of one image, the VM of that resource name wins. So does one
/// of that name whose host name is not shown, as when it was made from the disk of the other.
pub fn by_computer_name<'a>(vms: impl IntoIterator<Item = &'a Arc<Vm>>, name: &Name) -> Result<Option<ProviderId>> {
    let may_have_it = |vm: &&Arc<Vm>| vm.computer_name == *name || (vm.computer_name == "" && vm.id.name() == *name);
    let mut matching: Vec<_> = vms.into_iter().filter(may_have_it).collect();
    if matching.iter().all(|vm| vm.computer_name == "") {
        return Ok(None);
    }
    if matching.len() > 1 {
        matching.retain(|vm| vm.id.name() == *name);
        if matching.len() != 1 {
            return Err(Error::Ambiguous(name.clone()));
        }
    }
    matching.first().map(|vm| provider_id_of(vm)).transpose()
}

/// Reads `listings`, and looks in them for each host name. A list that failed matters only for a name that no other has.
pub async fn find_in_lists(
    inventory: &Inventory,
    listings: &[Listing],
    names: &[Name],
    read: Read,
) -> Vec<Result<Option<ProviderId>>> {
    let lists = buffered(listings.iter().map(|listing| inventory.list_vms(listing, read))).await;
    let failure = lists.iter().find_map(|list| list.as_ref().err());
    let find = |name| match (by_computer_name(lists.iter().flatten().flat_map(|vms| vms.iter()), name)?, failure) {
        (None, Some(error)) => Err(error.clone()),
        (found, _) => Ok(found),
    };
    names.iter().map(find).collect()
}

/// Prefetches the models of those machines that are top-level resources, from the lists of their resource groups where
/// that costs less than GETs. Gives the ids of those machines.
pub async fn prefetch_groups<'a>(
    inventory: &Inventory,
    ids: &'a [ProviderId],
    detail: Detail,
    read: Read,
) -> Vec<&'a ResourceId> {
    let vms: Vec<_> = ids.iter().map(ProviderId::vm).filter(|vm| vm.kind() == Some(Kind::VirtualMachine)).collect();
    let groups = grouped(vms.iter().filter_map(|vm| Some((Listing::Group(vm.group()?), *vm))));
    // A group's list has no power state, so a newer list tells no more about state than an old one.
    let read = if detail == Detail::State { read.with(Freshness::Any) } else { read };
    buffered(groups.iter().map(|(listing, vms)| inventory.screen(listing, vms, read, |_| true))).await;
    vms
}
