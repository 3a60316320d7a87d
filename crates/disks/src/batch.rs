//! The requests for one VM that are written together, and the outcome of each.

use azure_ccm_arm::{Error as AzureError, ProvisioningState, ResourceId, compute::VirtualMachine, disks::Disk};
use futures::future::join_all;
use tokio::sync::oneshot;

use crate::{
    Error, Lun, Options, data_disks,
    vm_writer::{Edit, VmWriter},
};

#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) attach: Vec<Request<Options, Lun>>,
    pub(crate) detach: Vec<Request<Detach, ()>>,
}

#[derive(Debug)]
pub(crate) struct Detach {
    pub(crate) force: bool,
}

#[derive(Debug)]
pub(crate) struct Request<O, T> {
    pub(crate) disk: ResourceId,
    pub(crate) options: O,
    pub(crate) reply: oneshot::Sender<Result<T, Error>>,
}

impl<O, T> Request<O, T> {
    fn answer(self, outcome: Result<T, Error>) {
        // The caller may have stopped waiting.
        self.reply.send(outcome).ok();
    }
}

/// A request to attach, with the disk as it was read.
struct Attach {
    request: Request<Options, Lun>,
    disk: Disk,
}

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.attach.is_empty() && self.detach.is_empty()
    }

    /// Gives the queue for a request to detach `disk`. That request overrules an earlier one to attach the disk, which would
    /// otherwise be carried out after it.
    pub(crate) fn queue_to_detach(&mut self, disk: &ResourceId) -> &mut Vec<Request<Detach, ()>> {
        for overruled in self.attach.extract_if(.., |request| request.disk == *disk) {
            overruled.answer(Err(Error::Detaching));
        }
        &mut self.detach
    }

    /// Detachments go first, since they make room.
    pub(crate) async fn carry_out(self, vm: &VmWriter<'_>) {
        if !self.detach.is_empty() {
            detach(vm, self.detach).await;
        }
        let attachments = read_disks(vm, self.attach).await;
        if !attachments.is_empty() {
            attach(vm, attachments).await;
        }
    }
}

/// Answers the requests whose disks cannot be read, and gives the others.
async fn read_disks(vm: &VmWriter<'_>, requests: Vec<Request<Options, Lun>>) -> Vec<Attach> {
    let disks = join_all(requests.iter().map(|request| vm.read_disk(&request.disk))).await;
    let mut attachments = Vec::new();
    for (request, disk) in requests.into_iter().zip(disks) {
        let id = request.disk.clone();
        match disk {
            Ok(Some(disk)) => attachments.push(Attach { request, disk: Disk { id, ..disk } }),
            Ok(None) => request.answer(Err(Error::NoSuchDisk(id))),
            Err(error) => request.answer(Err(error)),
        }
    }
    // Requests for a certain LUN choose first.
    attachments.sort_by_key(|attach| attach.request.options.lun.is_none());
    attachments
}

async fn attach(vm: &VmWriter<'_>, attachments: Vec<Attach>) {
    match write_attachments(vm, &attachments).await {
        // One disk may be to blame, and must fail alone.
        Err(error) if is_refusal(&error) && attachments.len() > 1 => {
            for attach in attachments {
                let outcome = write_attachments(vm, std::slice::from_ref(&attach)).await;
                attach.request.answer(outcome.and_then(|mut luns| luns.pop().unwrap_or(Err(Error::NotApplied))));
            }
        }
        Err(error) => {
            for attach in attachments {
                attach.request.answer(Err(error.clone()));
            }
        }
        Ok(luns) => {
            for (attach, lun) in attachments.into_iter().zip(luns) {
                attach.request.answer(lun);
            }
        }
    }
}

/// Attaches disks by one write, and gives the LUN of each.
async fn write_attachments(vm: &VmWriter<'_>, attachments: &[Attach]) -> Result<Vec<Result<Lun, Error>>, Error> {
    let edit = |document: &mut VirtualMachine, max_disks| {
        let add = |attach: &Attach| data_disks::attach(document, &attach.disk, &attach.request.options, max_disks);
        let added: Vec<_> = attachments.iter().map(add).collect();
        // A disk in the list of a VM whose last write failed may not be attached yet.
        let is_unsettled = document.properties.provisioning_state != ProvisioningState::Succeeded;
        Edit { must_write: is_unsettled && added.iter().any(Result::is_ok), output: added }
    };
    let (after, added) = vm.write("attach data disks", edit).await?;
    let lun_of = |(attach, added): (&Attach, Result<(), Error>)| {
        added?;
        data_disks::lun_of(data_disks::entry(&after, &attach.disk.id).ok_or(Error::NotApplied)?)
    };
    Ok(attachments.iter().zip(added).map(lun_of).collect())
}

async fn detach(vm: &VmWriter<'_>, requests: Vec<Request<Detach, ()>>) {
    let written = write_detachments(vm, &requests).await;
    // One disk may be to blame, and must fail alone.
    let is_retried_singly = written.as_ref().is_err_and(is_refusal) && requests.len() > 1;
    for request in requests {
        let outcome = if is_retried_singly {
            let written_alone = write_detachments(vm, std::slice::from_ref(&request)).await;
            outcome_of_detachment(vm, &request.disk, &written_alone).await
        } else {
            outcome_of_detachment(vm, &request.disk, &written).await
        };
        request.answer(outcome);
    }
}

/// Detaches disks by one write, and gives the VM as it is afterwards.
async fn write_detachments(vm: &VmWriter<'_>, requests: &[Request<Detach, ()>]) -> Result<VirtualMachine, Error> {
    let edit = |document: &mut VirtualMachine, _| {
        for request in requests {
            data_disks::detach(document, &request.disk, request.options.force, vm.profile());
        }
        // A detachment that was marked before may be stuck.
        let entries = &document.properties.storage_profile.data_disks;
        Edit { must_write: entries.iter().any(|entry| entry.to_be_detached == Some(true)), output: () }
    };
    let (after, ()) = vm.write("detach data disks", edit).await?;
    Ok(after)
}

async fn outcome_of_detachment(
    vm: &VmWriter<'_>,
    disk: &ResourceId,
    written: &Result<VirtualMachine, Error>,
) -> Result<(), Error> {
    match written {
        Ok(after) if data_disks::entry(after, disk).is_some() => Err(Error::NotApplied),
        Ok(_) => Ok(()),
        // The VM may be gone, or a forced detachment may have overtaken this one.
        Err(_) if vm.has_released(disk).await => Ok(()),
        Err(error) => Err(error.clone()),
    }
}

fn is_refusal(error: &Error) -> bool {
    let Error::Azure(azure_ccm_vmset::Error::Azure(error)) = error else { return false };
    matches!(error, AzureError::Refused(_) | AzureError::Forbidden(_) | AzureError::NotFound { .. })
}
