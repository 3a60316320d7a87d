//! Deleting a VM of an agent pool, with the NIC and the OS disk that would outlive it.

use std::time::Duration;

use azure_ccm_arm::{
    Call, Client, Error, Operation, ResourceId,
    compute::{DeleteOption, VirtualMachine},
};
use azure_ccm_backoff::Backoff;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

/// The agent pool cannot grow while a deletion is tried again, so this is short.
const START_TIMEOUT: Duration = Duration::from_mins(1);
/// Azure may keep a NIC reserved for three minutes after its VM has gone.
const CLEANUP_TIMEOUT: Duration = Duration::from_mins(10);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(2));

/// A deletion that Azure has accepted, and the VM as it was before.
pub(crate) struct VmDeletion {
    operation: Operation,
    vm: VirtualMachine,
}

impl VmDeletion {
    /// A 404 is an error like any other, since Azure has just listed the VM.
    pub(crate) async fn start(client: &Client, id: &ResourceId, force: bool, call: &Call) -> Result<Self, Error> {
        let vm: VirtualMachine = client.get(id, call).await?;
        // With these options Azure deletes the NIC and the disk, even if this process stops. The deletion does not wait for the update.
        if let Some(body) = delete_options_patch(&vm)
            && let Err(error) = client.patch(id, &body, vm.unchanged(), call).await
        {
            tracing::warn!(%id, %error, "Cannot set the VM's delete options; its NIC and OS disk will be deleted after it");
        }
        let operation = client.delete_vm(id, force, call).await?;
        Ok(Self { operation, vm })
    }

    /// For a deletion that could not be started, although cluster-autoscaler has been told that it is under way.
    pub(crate) async fn start_again(client: &Client, id: &ResourceId, force: bool, call: &Call) -> Result<Self, Error> {
        with_retries(START_TIMEOUT, || Self::start(client, id, force, call)).await
    }

    /// Waits for the VM to go, and deletes its NIC and OS disk, in case Azure has not. Its data disks are volumes, and stay.
    pub(crate) async fn finish(self, client: &Client, call: &Call) -> Result<(), Error> {
        self.operation.finish().await?;
        let call = &call.clone().max_queue_wait(Duration::MAX).timeout(CLEANUP_TIMEOUT);
        let mut outcome = Ok(());
        if let Some(nic) = self.vm.properties.network_profile.primary() {
            let delete = || async { client.delete_interface(nic, call).await?.finish().await };
            outcome = with_retries(CLEANUP_TIMEOUT, delete).await;
        }
        if let Some(disk) = lasting_os_disk(&self.vm) {
            outcome = outcome.and(with_retries(CLEANUP_TIMEOUT, || client.disks().delete(disk, call)).await);
        }
        outcome
    }
}

/// A VM's OS disk, if that is a managed disk which does not live on the host.
fn lasting_os_disk(vm: &VirtualMachine) -> Option<&ResourceId> {
    let disk = &vm.properties.storage_profile.os_disk;
    (disk.ephemeral.is_none() && !disk.managed.id.as_str().is_empty()).then_some(&disk.managed.id)
}

/// The PATCH that has Azure delete a VM's primary NIC and OS disk with the VM. `None` if Azure will do so already, or has no
/// delete options: a version of the API that has them shows one for every OS disk.
fn delete_options_patch(vm: &VirtualMachine) -> Option<Value> {
    vm.properties.storage_profile.os_disk.delete_option.known()?;
    let mut wanted = vm.properties.clone();
    if lasting_os_disk(vm).is_some() {
        wanted.storage_profile.os_disk.delete_option = DeleteOption::Delete.into();
    }
    let primary = vm.properties.network_profile.primary();
    for nic in wanted.network_profile.interfaces.iter_mut().filter(|nic| Some(&nic.id) == primary) {
        nic.properties.delete_option = DeleteOption::Delete.into();
    }
    if wanted == vm.properties {
        return None;
    }
    let storage_profile = json!({"osDisk": wanted.storage_profile.os_disk});
    Some(json!({"properties": {"storageProfile": storage_profile, "networkProfile": wanted.network_profile}}))
}

/// Tries a request again until `timeout` is up, also after a refusal.
async fn with_retries<T, F>(timeout: Duration, send: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let began = Instant::now();
    let mut retries = 0;
    loop {
        match send().await {
            Err(error) if began.elapsed() < timeout && !matches!(error, Error::Fenced) => {
                sleep(error.min_wait().max(RETRY_BACKOFF.delay(retries))).await;
                retries += 1;
            }
            outcome => return outcome,
        }
    }
}
