//! Edits a VM's list of data disks. Nothing here does I/O.

use azure_ccm_arm::{
    ApiProfile, Extensible, ResourceId, SubResource,
    compute::{
        CachingType, DataDisk, DetachOption, DiskCreateOption, ManagedDisk, StorageAccountType, StorageProfile,
        VirtualMachine,
    },
    disks::Disk,
};
use azure_ccm_vmset::ProviderId;

use crate::{Caching, Error, Lun, Options};

const LUN_COUNT: Lun = 64;
const MAX_CACHED_GIB: i64 = 4095;

pub(crate) fn entry<'a>(vm: &'a VirtualMachine, disk: &ResourceId) -> Option<&'a DataDisk> {
    vm.properties.storage_profile.data_disks.iter().find(|entry| entry.managed.id == *disk)
}

pub(crate) fn lun_of(entry: &DataDisk) -> Result<Lun, Error> {
    if entry.to_be_detached == Some(true) {
        return Err(Error::Detaching);
    }
    entry.lun.and_then(|lun| lun.try_into().ok()).ok_or(Error::NotApplied)
}

/// Puts a disk in the list, unless it is there. `max_disks` is how many the VM's size takes, if that is known.
pub(crate) fn attach(
    vm: &mut VirtualMachine,
    disk: &Disk,
    options: &Options,
    max_disks: Option<usize>,
) -> Result<(), Error> {
    if let Some(entry) = entry(vm, &disk.id) {
        let lun = lun_of(entry)?;
        return match options.lun {
            Some(wanted) if wanted != lun => Err(Error::LunConflict(wanted)),
            _ => Ok(()),
        };
    }
    let is_shareable = disk.properties.max_shares > Some(1);
    if !is_shareable && let Some(holder) = disk.holders().find(|holder| !is_same_vm(holder, &vm.id)) {
        return Err(Error::AttachedElsewhere(holder.clone()));
    }
    let storage = &mut vm.properties.storage_profile;
    let lun = choose_lun(storage, options, max_disks.unwrap_or(LUN_COUNT.into()))?;
    let encryption_set = encryption_set(disk, storage);
    storage.data_disks.push(DataDisk {
        name: disk.id.name(),
        lun: Some(lun.into()),
        caching: caching(disk, options).into(),
        create_option: DiskCreateOption::Attach.into(),
        managed: ManagedDisk { id: disk.id.clone(), encryption_set, ..Default::default() },
        write_accelerator: wants_write_accelerator(disk).then_some(true),
        ..Default::default()
    });
    Ok(())
}

fn choose_lun(storage: &StorageProfile, options: &Options, max_disks: usize) -> Result<Lun, Error> {
    if storage.data_disks.len() >= max_disks {
        return Err(Error::Full(max_disks));
    }
    let is_free = |lun: Lun| lun < LUN_COUNT && storage.data_disks.iter().all(|entry| entry.lun != Some(lun.into()));
    match options.lun {
        Some(lun) if is_free(lun) => Ok(lun),
        Some(lun) => Err(Error::LunConflict(lun)),
        None => {
            (0..LUN_COUNT).find(|lun| is_free(*lun) && !options.reserved.contains(lun)).ok_or(Error::Full(max_disks))
        }
    }
}

fn caching(disk: &Disk, options: &Options) -> CachingType {
    let sku = Extensible::<StorageAccountType>::from(disk.sku.name.as_str());
    let is_uncacheable_sku = sku == StorageAccountType::PremiumV2Lrs || sku == StorageAccountType::UltraSsdLrs;
    let is_shareable = disk.properties.max_shares > Some(1);
    if is_uncacheable_sku || is_shareable || disk.properties.size_gib > Some(MAX_CACHED_GIB) {
        return CachingType::None;
    }
    match options.caching {
        Some(Caching::None) => CachingType::None,
        Some(Caching::ReadOnly) | None => CachingType::ReadOnly,
        Some(Caching::ReadWrite) => CachingType::ReadWrite,
    }
}

/// The disk's own encryption set, or else that of the VM's OS disk.
fn encryption_set(disk: &Disk, storage: &StorageProfile) -> Option<SubResource> {
    let own = &disk.properties.encryption.set;
    if own.as_str().is_empty() { storage.os_disk.managed.encryption_set.clone() } else { Some(own.clone().into()) }
}

fn wants_write_accelerator(disk: &Disk) -> bool {
    let tag = disk.tags.get(&"writeacceleratorenabled".into()).and_then(Option::as_deref);
    tag.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Marks a disk to be detached. Azure Stack knows no such mark, so there the disk's entry is removed.
pub(crate) fn detach(vm: &mut VirtualMachine, disk: &ResourceId, force: bool, profile: ApiProfile) {
    let entries = &mut vm.properties.storage_profile.data_disks;
    if profile == ApiProfile::Stack {
        entries.retain(|entry| entry.managed.id != *disk);
        return;
    }
    for entry in entries.iter_mut().filter(|entry| entry.managed.id == *disk) {
        entry.to_be_detached = Some(true);
        if force {
            entry.detach_option = DetachOption::ForceDetach.into();
        }
    }
}

/// A disk names a Uniform instance by `<set>_<number>`, where the instance's own id has the number alone.
pub(crate) fn is_same_vm(holder: &ResourceId, vm: &ResourceId) -> bool {
    holder == vm || ProviderId::of(holder).is_ok_and(|holder| holder.vm() == vm)
}
