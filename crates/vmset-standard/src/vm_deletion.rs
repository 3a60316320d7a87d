//! Deleting a VM of an agent pool, with the NIC and the OS disk that would outlive it.

use std::time::Duration;

use azure_ccm_arm::{Call, Client, Error as AzureError, Operation, compute::VirtualMachine};
use azure_ccm_backoff::Backoff;
use azure_ccm_vmset::{ProviderId, Result};
use tokio::time::{Instant, sleep};

/// Nobody waits for the deletion of a deleted VM's NIC and disk, and giving up would leak them.
const CLEANUP_TIMEOUT: Duration = Duration::from_mins(10);
const CLEANUP_BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(2));

/// A deletion that Azure has accepted, and the VM as it was before.
pub(crate) struct VmDeletion {
    operation: Operation,
    vm: VirtualMachine,
}

impl VmDeletion {
    /// `None` if the VM is gone already.
    pub(crate) async fn start(client: &Client, machine: &ProviderId, force: bool, call: &Call) -> Result<Option<Self>> {
        let Some(vm) = client.find(machine.vm(), call).await? else { return Ok(None) };
        let operation = client.delete_vm(machine.vm(), force, call).await?;
        Ok(Some(Self { operation, vm }))
    }

    /// Waits for the VM to go, and deletes its NIC and OS disk. Its data disks are volumes, and stay.
    pub(crate) async fn finish(self, client: &Client, call: &Call) -> Result<()> {
        self.operation.finish().await?;
        let call = &call.clone().max_queue_wait(Duration::MAX).timeout(CLEANUP_TIMEOUT);
        let mut outcome = Ok(());
        if let Some(nic) = self.vm.properties.network_profile.primary() {
            outcome = with_retries(|| async { client.delete_interface(nic, call).await?.finish().await }).await;
        }
        let disk = &self.vm.properties.storage_profile.os_disk;
        if disk.ephemeral.is_none() && !disk.managed.id.as_str().is_empty() {
            outcome = outcome.and(with_retries(|| async { client.disks().delete(&disk.managed.id, call).await }).await);
        }
        Ok(outcome?)
    }
}

/// Refusals are retried too: Azure may keep a NIC reserved for three minutes after its VM has gone.
async fn with_retries<F: Future<Output = Result<(), AzureError>>>(delete: impl Fn() -> F) -> Result<(), AzureError> {
    let began = Instant::now();
    let mut retries = 0;
    loop {
        match delete().await {
            Err(error) if began.elapsed() < CLEANUP_TIMEOUT && !matches!(error, AzureError::Fenced) => {
                sleep(error.min_wait().max(CLEANUP_BACKOFF.delay(retries))).await;
                retries += 1;
            }
            outcome => return outcome,
        }
    }
}
