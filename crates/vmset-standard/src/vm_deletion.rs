//! Deleting a VM of an agent pool, with the NIC and the OS disk that would outlive it.

use std::time::Duration;

use azure_ccm_arm::{
    Call, Client, Error, Operation, ResourceId,
    compute::{DeleteOption, VirtualMachine, VirtualMachineProperties},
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
        let wanted = with_delete_options(&vm);
        if let Some(wanted) = &wanted
            && let Err(error) = client.patch(id, &delete_options_body(wanted), vm.unchanged(), call).await
        {
            tracing::warn!(%id, %error, "Cannot set the VM's delete options; its NIC and OS disk will be deleted after it");
        }
        let sent = client.delete_vm(id, force, call).await;
        // The owner of a VM that stays, as one does that has a lock, may count on its disk outliving it.
        if wanted.is_some()
            && sent.as_ref().is_err_and(|error| !matches!(error, Error::UnknownOutcome(_)))
            && let Err(error) = restore_delete_options(client, id, &vm.properties, call).await
        {
            tracing::warn!(%id, %error, "Cannot restore the delete options of a VM that Azure has not deleted");
        }
        Ok(Self { operation: sent?, vm })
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

/// A VM's properties with which Azure deletes its primary NIC and OS disk with it. `None` if Azure will do so already, or has no
/// delete options: a version of the API that has them shows one for every OS disk.
fn with_delete_options(vm: &VirtualMachine) -> Option<VirtualMachineProperties> {
    vm.properties.storage_profile.os_disk.delete_option.known()?;
    let mut wanted = vm.properties.clone();
    if lasting_os_disk(vm).is_some() {
        wanted.storage_profile.os_disk.delete_option = DeleteOption::Delete.into();
    }
    let primary = vm.properties.network_profile.primary();
    for nic in wanted.network_profile.interfaces.iter_mut().filter(|nic| Some(&nic.id) == primary) {
        nic.properties.delete_option = DeleteOption::Delete.into();
    }
    (wanted != vm.properties).then_some(wanted)
}

fn delete_options_body(vm: &VirtualMachineProperties) -> Value {
    json!({"properties": {"storageProfile": {"osDisk": vm.storage_profile.os_disk}, "networkProfile": vm.network_profile}})
}

/// Gives a VM the delete options that it had `before`.
async fn restore_delete_options(
    client: &Client,
    id: &ResourceId,
    before: &VirtualMachineProperties,
    call: &Call,
) -> Result<(), Error> {
    let vm: VirtualMachine = client.get(id, call).await?;
    let mut wanted = vm.properties.clone();
    wanted.storage_profile.os_disk.delete_option = before.storage_profile.os_disk.delete_option.clone();
    for nic in &mut wanted.network_profile.interfaces {
        let Some(old) = before.network_profile.interfaces.iter().find(|old| old.id == nic.id) else { continue };
        if old.properties.delete_option != nic.properties.delete_option {
            nic.properties.delete_option = old.properties.delete_option.known().unwrap_or(DeleteOption::Detach).into();
        }
    }
    if wanted != vm.properties {
        // Cluster-autoscaler is waiting for its answer, so the update is not followed to its end.
        drop(client.patch(id, &delete_options_body(&wanted), vm.unchanged(), call).await?);
    }
    Ok(())
}

/// Tries a request again until `timeout` is up, also after a refusal, unless a role is missing.
async fn with_retries<T, F>(timeout: Duration, send: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let began = Instant::now();
    let mut retries = 0;
    loop {
        match send().await {
            Err(error) if began.elapsed() < timeout && !matches!(error, Error::Fenced | Error::Forbidden(_)) => {
                sleep(error.min_wait().max(RETRY_BACKOFF.delay(retries))).await;
                retries += 1;
            }
            outcome => return outcome,
        }
    }
}
