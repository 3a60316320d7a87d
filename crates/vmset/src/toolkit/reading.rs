//! Answers that come from the inventory in the same way for every kind.

use std::sync::Arc;

use azure_ccm_arm::{GroupId, Kind, Name, ResourceId};
use azure_ccm_inventory::{Inventory, Listing, ScaleSet, Vm, buffered};

use super::grouped;
use crate::{Detail, Error, Freshness, Machine, ParentSet, ProviderId, Read, Result};

/// What a listed VM must tell, to spare a GET.
pub fn enough_for(detail: Detail) -> fn(&Vm) -> bool {
    match detail {
        Detail::Kind => |_| true,
        Detail::State => Vm::tells_state,
        Detail::Machine => Vm::tells_place,
    }
}

/// A machine, from its VM and its primary NIC.
pub async fn machine(inventory: &Inventory, id: &ProviderId, read: Read) -> Result<Machine> {
    let incomplete = |what| Error::Incomplete { id: id.vm().clone(), what };
    let vm = inventory.vm(id.vm(), read, Vm::tells_place).await?;
    if vm.location == "" {
        return Err(incomplete("location"));
    }
    if vm.zone.is_none() && vm.fault_domain.is_none() && (vm.parent.is_some() || vm.id.parent().is_some()) {
        return Err(incomplete("zone or fault domain"));
    }
    let nic = inventory.nic(vm.nic.as_ref().ok_or_else(|| incomplete("NIC"))?, read).await?;
    if nic.addresses.is_empty() {
        return Err(incomplete("address"));
    }
    Ok(Machine {
        size: vm.size.clone(),
        location: vm.location.clone(),
        zone: vm.zone.clone(),
        // Azure gives none for a VM that stands alone.
        fault_domain: vm.fault_domain.or(vm.zone.is_none().then_some(0)),
        addresses: inventory.addresses(&nic, read).await?,
        pools: nic.pools.clone(),
    })
}

/// A scale set as a machine's parent.
pub async fn scale_set_parent(inventory: &Inventory, set: &ResourceId, read: Read) -> Result<Option<ParentSet>> {
    let set = inventory.scale_set(set, read).await?;
    Ok(Some(ParentSet { id: set.id.clone(), tags: set.tags.clone(), has_model: true }))
}

/// The Flexible, or else the Uniform, sets in `group` whose model names `pool`.
pub async fn models_in_pool(
    inventory: &Inventory,
    flexible: bool,
    pool: &ResourceId,
    group: &GroupId,
    read: Read,
) -> Result<Vec<ResourceId>> {
    let sets = inventory.scale_sets(group, read).await?;
    Ok(sets
        .iter()
        .filter(|set| set.flexible == flexible && set.pools.contains(pool))
        .map(|set| set.id.clone())
        .collect())
}

/// For each host name, the Flexible, or else the Uniform, sets that would give a VM such a name: their prefix, and six
/// characters more. The sets are read again only if some name fits none of either mode.
pub async fn sets_by_prefix(
    inventory: &Inventory,
    flexible: bool,
    names: &[Name],
    group: &GroupId,
    read: Read,
) -> Result<Vec<Vec<Arc<ScaleSet>>>> {
    let fits = |set: &ScaleSet, name: &Name| {
        let prefix = set.computer_name_prefix.as_str();
        name.as_str().len() == prefix.len() + 6 && name.starts_with(prefix)
    };
    let mut sets = inventory.scale_sets(group, read.with(Freshness::Ttl)).await?;
    if !names.iter().all(|name| sets.iter().any(|set| fits(set, name))) {
        sets = inventory.scale_sets(group, read).await.unwrap_or(sets);
    }
    let fitting = |name| sets.iter().filter(|set| set.flexible == flexible && fits(set, name)).cloned().collect();
    Ok(names.iter().map(fitting).collect())
}

/// The ID for a new Node of a VM.
pub fn with_id(vm: &Vm) -> Result<ProviderId> {
    ProviderId::of(&vm.id).map_err(|_| Error::Unclaimed(vm.id.clone()))
}

/// The one VM that has a host name. Among several, as with clones of one image, that of the same resource name wins.
pub fn by_computer_name<'a>(vms: impl IntoIterator<Item = &'a Arc<Vm>>, name: &Name) -> Result<Option<ProviderId>> {
    let mut fitting: Vec<_> = vms.into_iter().filter(|vm| vm.computer_name == *name).collect();
    if fitting.len() > 1 {
        fitting.retain(|vm| vm.id.name() == *name);
        if fitting.len() != 1 {
            return Err(Error::Ambiguous(name.clone()));
        }
    }
    fitting.first().map(|vm| with_id(vm)).transpose()
}

/// As [`by_computer_name`], over several lists. A list that failed matters only if no other has the name.
pub fn in_lists(lists: &[Result<Arc<Vec<Arc<Vm>>>>], name: &Name) -> Result<Option<ProviderId>> {
    let found = by_computer_name(lists.iter().flatten().flat_map(|vms| vms.iter()), name)?;
    let failure = lists.iter().find_map(|list| list.as_ref().err()).filter(|_| found.is_none());
    failure.map_or(Ok(found), |error| Err(error.clone()))
}

/// Learns the kind of those machines that are not in Uniform sets, from their groups' lists where that is cheaper than
/// GETs. Gives their VMs' ids.
pub async fn prefetch_groups<'a>(
    inventory: &Inventory,
    ids: &'a [ProviderId],
    detail: Detail,
    read: Read,
) -> Vec<&'a ResourceId> {
    let vms: Vec<_> = ids.iter().map(ProviderId::vm).filter(|vm| vm.kind() == Some(Kind::VirtualMachine)).collect();
    let groups = grouped(vms.iter().filter_map(|vm| Some((Listing::Group(vm.group()?), *vm))));
    // This list has no power state, so a newer one tells no more about that.
    let read = if detail == Detail::State { read.with(Freshness::Any) } else { read };
    buffered(groups.iter().map(|(listing, vms)| inventory.screen(listing, vms, read, |_| true))).await;
    vms
}
