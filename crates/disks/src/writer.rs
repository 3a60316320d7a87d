//! Carries out one batch on one VM.

use std::time::Duration;

use azure_ccm_arm::{
    ApiProfile, Call, Client, Error as AzureError, Priority, ResourceId, compute::VirtualMachine, disks::Disk,
};
use azure_ccm_vmset::{self as vmset, Freshness, ProviderId, Read, Registry};
use futures::future::join_all;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use crate::{Error, Lun, Options, plan};

/// How often a write is planned anew after it has collided with another, or its answer was lost.
const ATTEMPTS: u32 = 4;

#[derive(Debug)]
pub(crate) struct Ticket<W, T> {
    pub(crate) disk: ResourceId,
    pub(crate) wish: W,
    pub(crate) answer: oneshot::Sender<Result<T, Error>>,
}

impl<W, T> Ticket<W, T> {
    fn close(self, outcome: Result<T, Error>) {
        // Its caller may have stopped waiting.
        self.answer.send(outcome).ok();
    }
}

pub(crate) struct Writer<'a> {
    registry: &'a Registry,
    client: &'a Client,
    machine: &'a ProviderId,
    call: Call,
}

fn is_refusal(error: &Error) -> bool {
    matches!(
        error,
        Error::Azure(vmset::Error::Azure(
            AzureError::Refused(_) | AzureError::Forbidden(_) | AzureError::NotFound { .. }
        ))
    )
}

impl<'a> Writer<'a> {
    pub(crate) fn new(registry: &'a Registry, machine: &'a ProviderId) -> Self {
        Self { registry, client: registry.inventory().client(), machine, call: Call::new(Priority::Normal) }
    }

    pub(crate) async fn attach(&self, tickets: Vec<Ticket<Options, Lun>>) {
        let disks = join_all(tickets.iter().map(|ticket| self.client.disks().get(&ticket.disk, &self.call))).await;
        let mut batch = Vec::new();
        for (ticket, disk) in tickets.into_iter().zip(disks) {
            match disk.map_err(Error::from).and_then(|disk| disk.ok_or_else(|| Error::NoSuchDisk(ticket.disk.clone())))
            {
                Ok(disk) => batch.push((Disk { id: ticket.disk.clone(), ..disk }, ticket)),
                Err(error) => ticket.close(Err(error)),
            }
        }
        // Those that must have a certain LUN choose first.
        batch.sort_by_key(|(_, ticket)| ticket.wish.lun.is_none());
        let mut batches = vec![batch];
        while let Some(batch) = batches.pop().filter(|batch| !batch.is_empty()) {
            let edit = |vm: &mut VirtualMachine, room| {
                batch.iter().map(|(disk, ticket)| plan::attach(vm, disk, &ticket.wish, room)).collect::<Vec<_>>()
            };
            match self.write("attach", edit).await {
                // One disk may be to blame, and must fail alone.
                Err(error) if is_refusal(&error) && batch.len() > 1 => {
                    batches.extend(batch.into_iter().rev().map(|one| vec![one]))
                }
                Err(error) => batch.into_iter().for_each(|(_, ticket)| ticket.close(Err(error.clone()))),
                Ok((vm, planned)) => {
                    for ((_, ticket), planned) in batch.into_iter().zip(planned) {
                        let lun = planned
                            .and_then(|()| plan::lun_of(plan::entry(&vm, &ticket.disk).ok_or(Error::NotApplied)?));
                        ticket.close(lun);
                    }
                }
            }
        }
    }

    pub(crate) async fn detach(&self, tickets: Vec<Ticket<bool, ()>>) {
        if tickets.is_empty() {
            return;
        }
        let is_stack = self.client.profile() == ApiProfile::Stack;
        let edit = |vm: &mut VirtualMachine, _| {
            tickets.iter().for_each(|ticket| plan::detach(vm, &ticket.disk, ticket.wish, is_stack));
            Vec::new()
        };
        let outcome = self.write("detach", edit).await;
        for ticket in tickets {
            let detached = match &outcome {
                Ok((vm, _)) => plan::entry(vm, &ticket.disk).map_or(Ok(()), |_| Err(Error::NotApplied)),
                // The VM may be gone, or a forced detachment may have overtaken ours. Only the disk can say so.
                Err(error) => self.is_released(&ticket.disk).await.then_some(()).ok_or_else(|| error.clone()),
            };
            ticket.close(detached);
        }
    }

    async fn is_released(&self, disk: &ResourceId) -> bool {
        let vm = VirtualMachine { id: self.machine.vm().clone(), ..Default::default() };
        let is_free = |found: Disk| found.id == *disk && !found.holders().any(|holder| plan::is_same_vm(holder, &vm));
        self.client
            .disks()
            .get(disk, &self.call.clone().max_queue_wait(Duration::from_secs(5)))
            .await
            .is_ok_and(|found| found.is_none_or(is_free))
    }

    async fn read(&self) -> Result<VirtualMachine, Error> {
        let id = self.machine.vm();
        let vm = self
            .client
            .find::<VirtualMachine>(id, &self.call)
            .await?
            .ok_or_else(|| vmset::Error::NotShown(id.clone()))?;
        // Writing back a list that the answer left out would detach every disk.
        if vm.properties.storage_profile == Default::default() {
            return Err(vmset::Error::Incomplete { id: id.clone(), what: "storage profile" }.into());
        }
        Ok(VirtualMachine { id: id.clone(), ..vm })
    }

    /// Reads the VM, edits its disks and writes them. Gives the VM as it then is, and what the edit said.
    async fn write(
        &self,
        cause: &str,
        edit: impl Fn(&mut VirtualMachine, Option<usize>) -> Vec<Result<(), Error>>,
    ) -> Result<(VirtualMachine, Vec<Result<(), Error>>), Error> {
        let (mut attempt, mut deleted, mut has_sent) = (0, Vec::new(), false);
        let outcome = loop {
            attempt += 1;
            let before = match self.read().await {
                Ok(before) => before,
                Err(error) => break Err(error),
            };
            let mut vm = before.clone();
            vm.properties.storage_profile.data_disks.retain(|entry| !deleted.contains(&entry.managed.id));
            let planned = edit(&mut vm, self.room(&before).await);
            // A disk in the list of a VM whose last write failed may not be there yet, and one that is marked may be stuck.
            let is_marked = planned.is_empty()
                && vm.properties.storage_profile.data_disks.iter().any(|entry| entry.to_be_detached == Some(true));
            let is_unsettled = planned.iter().any(Result::is_ok)
                && before.properties.provisioning_state != azure_ccm_arm::ProvisioningState::Succeeded;
            if vm == before && !is_marked && !is_unsettled {
                break Ok((before, planned));
            }
            has_sent = true;
            match self.send(&vm, cause).await {
                Ok(()) => break self.read().await.map(|after| (after, planned)),
                Err(vmset::Error::Azure(
                    error @ (AzureError::Changed(_) | AzureError::Busy { .. } | AzureError::UnknownOutcome(_)),
                )) if attempt < ATTEMPTS => {
                    sleep(error.min_wait().max(Duration::from_secs(attempt.into())).min(Duration::from_mins(1))).await;
                }
                Err(error @ vmset::Error::Azure(AzureError::NotFound { .. })) if deleted.is_empty() => {
                    deleted = self.deleted_disks(&before).await;
                    if deleted.is_empty() {
                        break Err(error.into());
                    }
                }
                Err(error) => break Err(error.into()),
            }
        };
        self.refresh(has_sent, outcome.as_ref().ok().map(|(vm, _)| vm)).await;
        outcome
    }

    async fn send(&self, vm: &VirtualMachine, cause: &str) -> vmset::Result<()> {
        let kind = self.registry.kind_of(self.machine, Read::new(Freshness::Any, Priority::Normal)).await?;
        let disks = kind.data_disks().ok_or_else(|| vmset::Error::Unclaimed(vm.id.clone()))?;
        Ok(disks
            .write_data_disks(vm, &self.call.clone().because(format!("{cause} data disks")))
            .await?
            .finish()
            .await?)
    }

    /// If the sizes cannot be read, Azure's refusal stands in.
    async fn room(&self, vm: &VirtualMachine) -> Option<usize> {
        let sizes = self.registry.inventory().sizes(&vm.location, Read::new(Freshness::Any, Priority::Normal));
        let sizes = tokio::time::timeout(Duration::from_secs(30), sizes).await.ok()?.ok()?;
        sizes.get(&vm.properties.hardware_profile.vm_size).or_else(|| sizes.get(&vm.sku.name))?.max_data_disks
    }

    /// A disk that was deleted while it was in the list makes Azure refuse every write of that list.
    async fn deleted_disks(&self, vm: &VirtualMachine) -> Vec<ResourceId> {
        let ids = vm
            .properties
            .storage_profile
            .data_disks
            .iter()
            .map(|entry| &entry.managed.id)
            .filter(|id| !id.as_str().is_empty());
        let found = join_all(ids.clone().map(|id| self.client.disks().get(id, &self.call))).await;
        ids.zip(found).filter(|(_, found)| matches!(found, Ok(None))).map(|(id, _)| id.clone()).collect()
    }

    /// Brings the cache up to date with this VM alone.
    async fn refresh(&self, has_sent: bool, seen: Option<&VirtualMachine>) {
        let (inventory, id) = (self.registry.inventory(), self.machine.vm());
        let agrees = |vm: &VirtualMachine| {
            let listed = vm.properties.storage_profile.data_disks.iter().map(|entry| &entry.managed.id);
            inventory
                .known_vm(id, Freshness::Any)
                .is_none_or(|known| known.disks.iter().map(|disk| &disk.id).eq(listed))
        };
        if has_sent || !seen.is_some_and(agrees) {
            inventory.invalidate(id);
            if let Err(error) =
                inventory.find_vm(id, Read::new(Freshness::Since(Instant::now()), Priority::Normal), |_| true).await
            {
                tracing::debug!(%id, %error, "The VM will be read when it is next asked about");
            }
        }
    }
}
