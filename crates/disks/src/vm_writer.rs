//! Reads and writes the data disks of one VM.

use std::time::Duration;

use azure_ccm_arm::{
    ApiProfile, Call, Client, Error as AzureError, Priority, ResourceId,
    compute::{StorageProfile, VirtualMachine},
    disks::Disk,
};
use azure_ccm_backoff::Backoff;
use azure_ccm_vmset::{self as vmset, Existence, Freshness, ProviderId, Read, Registry};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::{Error, data_disks};

/// How often a write is planned anew after it has collided with another, or its answer was lost.
const MAX_RETRIES: u32 = 3;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), MAX_RETRY_WAIT);
const MAX_RETRY_WAIT: Duration = Duration::from_mins(1);
const MAX_SIZES_WAIT: Duration = Duration::from_secs(30);
const MAX_RELEASE_CHECK_WAIT: Duration = Duration::from_secs(5);
/// The pause between the two 404s that make a disk count as deleted.
const DELETION_CHECK_PAUSE: Duration = Duration::from_secs(5);

/// What an edit of a VM's data disks reports.
pub(crate) struct Edit<T> {
    /// Whether to write the list even if the edit has not changed it.
    pub(crate) must_write: bool,
    pub(crate) output: T,
}

pub(crate) struct VmWriter<'a> {
    registry: &'a Registry,
    client: &'a Client,
    machine: &'a ProviderId,
    call: Call,
}

impl<'a> VmWriter<'a> {
    pub(crate) fn new(registry: &'a Registry, machine: &'a ProviderId) -> Self {
        Self { registry, client: registry.inventory().client(), machine, call: Call::new(Priority::Normal) }
    }

    pub(crate) fn profile(&self) -> ApiProfile {
        self.client.profile()
    }

    pub(crate) async fn read_disk(&self, id: &ResourceId) -> Result<Option<Disk>, Error> {
        Ok(self.client.disks().get(id, &self.call).await?)
    }

    /// Whether this VM no longer has the disk, for when the VM cannot be written.
    pub(crate) async fn has_released(&self, id: &ResourceId) -> bool {
        let call = self.call.clone().max_queue_wait(MAX_RELEASE_CHECK_WAIT);
        match self.client.disks().get(id, &call).await {
            Ok(Some(disk)) => {
                disk.id == *id && !disk.holders().any(|holder| data_disks::is_same_vm(holder, self.machine.vm()))
            }
            // The 404 may be false, so the VM has to bear it out.
            Ok(None) => match self.read_vm().await {
                Ok(vm) => data_disks::entry(&vm, id).is_none(),
                Err(_) => self.is_vm_gone().await,
            },
            Err(_) => false,
        }
    }

    async fn is_vm_gone(&self) -> bool {
        let read = Read::new(Freshness::Since(Instant::now()), Priority::Normal);
        matches!(self.registry.inventory().existence(self.machine.vm(), read).await, Ok(Existence::Absent(_)))
    }

    /// Reads the VM, edits its disks and writes them. `edit` is also given how many disks the VM takes, if that is known.
    /// Gives the VM as it is afterwards, and the edit's output.
    pub(crate) async fn write<T>(
        &self,
        cause: &str,
        edit: impl Fn(&mut VirtualMachine, Option<usize>) -> Edit<T>,
    ) -> Result<(VirtualMachine, T), Error> {
        let mut has_sent = false;
        let outcome = self.write_with_retries(cause, edit, &mut has_sent).await;
        let is_cache_right = !has_sent && outcome.as_ref().is_ok_and(|(vm, _)| self.cache_agrees_with(vm));
        if !is_cache_right {
            self.refresh_cache().await;
        }
        outcome
    }

    async fn write_with_retries<T>(
        &self,
        cause: &str,
        edit: impl Fn(&mut VirtualMachine, Option<usize>) -> Edit<T>,
        has_sent: &mut bool,
    ) -> Result<(VirtualMachine, T), Error> {
        let mut retries = 0;
        let mut missing_once = Vec::new();
        let mut deleted_disks = Vec::new();
        loop {
            let before = self.read_vm().await?;
            let mut vm = before.clone();
            vm.properties.storage_profile.data_disks.retain(|entry| !deleted_disks.contains(&entry.managed.id));
            let Edit { must_write, output } = edit(&mut vm, self.max_disks(&before).await);
            if vm == before && !must_write {
                return Ok((before, output));
            }
            *has_sent = true;
            let error = match self.send(&vm, cause).await {
                Ok(()) => return Ok((self.read_vm().await?, output)),
                Err(vmset::Error::Azure(error)) => error,
                Err(error) => return Err(error.into()),
            };
            match error {
                AzureError::Changed(_) | AzureError::Busy { .. } | AzureError::UnknownOutcome(_)
                    if retries < MAX_RETRIES =>
                {
                    sleep(error.min_wait().max(RETRY_BACKOFF.delay(retries)).min(MAX_RETRY_WAIT)).await;
                    retries += 1;
                }
                AzureError::NotFound { .. } if deleted_disks.is_empty() => {
                    let mut missing = self.find_missing_disks(&before).await;
                    missing.retain(|disk| missing_once.is_empty() || missing_once.contains(disk));
                    if missing.is_empty() {
                        return Err(error.into());
                    }
                    // A false 404 must not detach a disk that is in use, so the same write is tried once more.
                    if missing_once.is_empty() {
                        missing_once = missing;
                        sleep(DELETION_CHECK_PAUSE).await;
                    } else {
                        deleted_disks = missing;
                    }
                }
                _ => return Err(error.into()),
            }
        }
    }

    async fn read_vm(&self) -> Result<VirtualMachine, Error> {
        let id = self.machine.vm();
        let Some(vm) = self.client.find::<VirtualMachine>(id, &self.call).await? else {
            return Err(vmset::Error::NotShown(id.clone()).into());
        };
        // Writing back a list that the answer left out would detach every disk.
        if vm.properties.storage_profile == StorageProfile::default() {
            return Err(vmset::Error::Incomplete { id: id.clone(), what: "storage profile" }.into());
        }
        Ok(VirtualMachine { id: id.clone(), ..vm })
    }

    async fn send(&self, vm: &VirtualMachine, cause: &str) -> vmset::Result<()> {
        let kind = self.registry.kind_of(self.machine, Read::new(Freshness::Any, Priority::Normal)).await?;
        let disks = kind.data_disks().ok_or_else(|| vmset::Error::Unclaimed(vm.id.clone()))?;
        let operation = disks.write_data_disks(vm, &self.call.clone().because(cause)).await?;
        Ok(operation.finish().await?)
    }

    /// `None` if the sizes cannot be read. Azure then refuses a disk too many.
    async fn max_disks(&self, vm: &VirtualMachine) -> Option<usize> {
        let sizes = self.registry.inventory().sizes(&vm.location, Read::new(Freshness::Any, Priority::Normal));
        let sizes = timeout(MAX_SIZES_WAIT, sizes).await.ok()?.ok()?;
        sizes.get(&vm.properties.hardware_profile.vm_size).or_else(|| sizes.get(&vm.sku.name))?.max_data_disks
    }

    /// A disk that was deleted while it was in the list makes Azure refuse every write of that list.
    async fn find_missing_disks(&self, vm: &VirtualMachine) -> Vec<ResourceId> {
        let entries = vm.properties.storage_profile.data_disks.iter();
        let managed: Vec<_> = entries.map(|entry| &entry.managed.id).filter(|id| !id.as_str().is_empty()).collect();
        let disks = join_all(managed.iter().map(|id| self.read_disk(id))).await;
        managed.into_iter().zip(disks).filter(|(_, disk)| matches!(disk, Ok(None))).map(|(id, _)| id.clone()).collect()
    }

    fn cache_agrees_with(&self, vm: &VirtualMachine) -> bool {
        let Some(cached) = self.registry.inventory().known_vm(&vm.id, Freshness::Any) else { return true };
        let listed = vm.properties.storage_profile.data_disks.iter().map(|entry| &entry.managed.id);
        cached.disks.iter().map(|disk| &disk.id).eq(listed)
    }

    /// Reads this VM alone again, so that the next question about it does not cost a list.
    async fn refresh_cache(&self) {
        let inventory = self.registry.inventory();
        let id = self.machine.vm();
        inventory.invalidate(id);
        let read = Read::new(Freshness::Since(Instant::now()), Priority::Normal);
        if let Err(error) = inventory.find_vm(id, read, |_| true).await {
            tracing::debug!(%id, %error, "The VM will be read when it is next asked about");
        }
    }
}
