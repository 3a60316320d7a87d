//! Edits a VM's list of data disks. Nothing here does I/O.

use azure_ccm_arm::{
    ResourceId,
    compute::{DataDisk, ManagedDisk, VirtualMachine},
    disks::Disk,
};

use crate::{Caching, Error, Lun, Options};

const LUNS: Lun = 64;
const LARGEST_CACHED_GIB: i64 = 4095;

pub(crate) fn entry<'a>(vm: &'a VirtualMachine, disk: &ResourceId) -> Option<&'a DataDisk> {
    vm.properties.storage_profile.data_disks.iter().find(|entry| entry.managed.id == *disk)
}

pub(crate) fn lun_of(entry: &DataDisk) -> Result<Lun, Error> {
    if entry.to_be_detached == Some(true) {
        return Err(Error::Detaching);
    }
    entry.lun.and_then(|lun| lun.try_into().ok()).ok_or(Error::NotApplied)
}

/// Puts a disk in the list, unless it is there. `room` is how many the VM's size takes, if that is known.
pub(crate) fn attach(
    vm: &mut VirtualMachine,
    disk: &Disk,
    options: &Options,
    room: Option<usize>,
) -> Result<(), Error> {
    if let Some(entry) = entry(vm, &disk.id) {
        let lun = lun_of(entry)?;
        return options.lun.filter(|wanted| *wanted != lun).map_or(Ok(()), |wanted| Err(Error::LunConflict(wanted)));
    }
    if let Some(holder) =
        disk.holders().find(|holder| !is_same_vm(holder, vm)).filter(|_| disk.properties.most_shares <= Some(1))
    {
        return Err(Error::AttachedElsewhere(holder.clone()));
    }
    let (storage, room) = (&mut vm.properties.storage_profile, room.unwrap_or(LUNS.into()));
    if storage.data_disks.len() >= room {
        return Err(Error::Full(room));
    }
    let is_free = |lun: &Lun| *lun < LUNS && storage.data_disks.iter().all(|entry| entry.lun != Some((*lun).into()));
    let lun = match options.lun {
        Some(lun) => Some(lun).filter(is_free).ok_or(Error::LunConflict(lun))?,
        None => (0..LUNS).filter(|lun| !options.reserved.contains(lun)).find(is_free).ok_or(Error::Full(room))?,
    };
    let is_cacheable = disk.properties.size_gib <= Some(LARGEST_CACHED_GIB)
        && disk.sku.name != "PremiumV2_LRS"
        && disk.sku.name != "UltraSSD_LRS";
    let caching = match options.caching.filter(|_| is_cacheable).unwrap_or(if is_cacheable {
        Caching::ReadOnly
    } else {
        Caching::None
    }) {
        Caching::None => "None",
        Caching::ReadOnly => "ReadOnly",
        Caching::ReadWrite => "ReadWrite",
    };
    let own_set = Some(disk.properties.encryption.set.clone()).filter(|id| !id.as_str().is_empty());
    let encryption_set = own_set.map(Into::into).or_else(|| storage.os_disk.managed.encryption_set.clone());
    let is_accelerated = disk
        .tags
        .get(&"writeacceleratorenabled".into())
        .and_then(Option::as_deref)
        .is_some_and(|value| value.eq_ignore_ascii_case("true"));
    storage.data_disks.push(DataDisk {
        name: disk.id.name(),
        lun: Some(lun.into()),
        caching: caching.into(),
        create_option: "Attach".into(),
        managed: ManagedDisk { id: disk.id.clone(), encryption_set, ..Default::default() },
        write_accelerator: is_accelerated.then_some(true),
        ..Default::default()
    });
    Ok(())
}

/// Marks a disk to be detached. Azure Stack knows no such mark, so there its entry is removed.
pub(crate) fn detach(vm: &mut VirtualMachine, disk: &ResourceId, force: bool, is_stack: bool) {
    let disks = &mut vm.properties.storage_profile.data_disks;
    disks.retain(|entry| !is_stack || entry.managed.id != *disk);
    for entry in disks.iter_mut().filter(|entry| entry.managed.id == *disk) {
        entry.to_be_detached = Some(true);
        if force {
            entry.detach_option = "ForceDetach".into();
        }
    }
}

/// A disk names a Uniform instance by `<set>_<number>`, where the instance's own id has the number alone.
pub(crate) fn is_same_vm(holder: &ResourceId, vm: &VirtualMachine) -> bool {
    *holder == vm.id || azure_ccm_vmset::ProviderId::of(holder).is_ok_and(|holder| *holder.vm() == vm.id)
}
