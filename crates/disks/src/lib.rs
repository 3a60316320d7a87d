//! Attaches and detaches managed data disks, on VMs of every kind, for storage add-ons that link these crates.
//!
//! Requests for one VM are batched. Each write carries the list of disks that was read just before, and is conditional on
//! that read, so a disk that someone else attached is never dropped. This crate knows nothing of Kubernetes.

mod batch;
mod data_disks;
mod error;
mod options;
mod vm_writer;

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::{Kind, Priority, ResourceId};
use azure_ccm_vmset::{Freshness, ProviderId, Read, Registry};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    batch::{Batch, Detach, Request},
    vm_writer::VmWriter,
};
pub use crate::{
    error::Error,
    options::{Attachment, Caching, Lun, Options},
};

/// A pod's volumes are asked for within moments of one another.
const DEBOUNCE: Duration = Duration::from_secs(1);
/// Twice as many disks as any VM takes.
const MAX_WAITING: usize = 128;

/// The data disks of a cluster's VMs. Clones share their queues.
#[derive(Clone, Debug)]
pub struct Disks {
    registry: Registry,
    /// A VM has an entry for as long as a task is writing that VM.
    next_batches: Arc<Mutex<HashMap<ProviderId, Batch>>>,
}

impl Disks {
    /// Works through a registry's inventory and budget.
    pub fn new(registry: Registry) -> Self {
        Self { registry, next_batches: Arc::default() }
    }

    /// Attaches a disk, unless it is attached, and gives its LUN. The write goes on if the future is dropped.
    pub async fn attach(&self, machine: &ProviderId, disk: &ResourceId, options: Options) -> Result<Lun, Error> {
        self.request(machine, disk, options, |batch| &mut batch.attach).await
    }

    /// Detaches a disk, unless it is detached. `force` can lose data that the VM has not flushed.
    pub async fn detach(&self, machine: &ProviderId, disk: &ResourceId, force: bool) -> Result<(), Error> {
        self.request(machine, disk, Detach { force }, |batch| batch.queue_to_detach(disk)).await
    }

    /// Whether a disk is still attached, by the cache. A VM is read again after each write through this value, whether or not
    /// the write succeeds, and when its cache entry has expired, unless Azure is throttling.
    pub async fn attachment(&self, machine: &ProviderId, disk: &ResourceId) -> Result<Attachment, Error> {
        let vm = self.registry.vm_by_list(machine, Read::new(Freshness::Ttl, Priority::Background)).await?;
        Ok(match vm.disks.iter().find(|attached| attached.id == *disk) {
            Some(attached) if attached.is_detaching => Attachment::Detaching,
            Some(attached) => Lun::try_from(attached.lun).map_or(Attachment::Absent, Attachment::Attached),
            None => Attachment::Absent,
        })
    }

    async fn request<O, T>(
        &self,
        machine: &ProviderId,
        disk: &ResourceId,
        options: O,
        queue_in: impl FnOnce(&mut Batch) -> &mut Vec<Request<O, T>>,
    ) -> Result<T, Error> {
        if disk.kind() != Some(Kind::Disk) {
            return Err(Error::NoSuchDisk(disk.clone()));
        }
        let (reply, outcome) = oneshot::channel();
        {
            let mut next_batches = self.next_batches.lock();
            let batch = next_batches.entry(machine.clone()).or_insert_with(|| {
                tokio::spawn(self.clone().serve(machine.clone()));
                Batch::default()
            });
            let queue = queue_in(batch);
            if queue.len() >= MAX_WAITING {
                return Err(Error::Overloaded);
            }
            queue.push(Request { disk: disk.clone(), options, reply });
        }
        outcome.await.unwrap_or(Err(Error::Overloaded))
    }

    async fn serve(self, machine: ProviderId) {
        tokio::time::sleep(DEBOUNCE).await;
        while let Some(batch) = self.take_batch(&machine) {
            Box::pin(batch.carry_out(&VmWriter::new(&self.registry, &machine))).await;
        }
    }

    /// The requests that have gathered for a VM. If there are none, the VM's task must end.
    fn take_batch(&self, machine: &ProviderId) -> Option<Batch> {
        let mut next_batches = self.next_batches.lock();
        let batch = std::mem::take(next_batches.get_mut(machine)?);
        if batch.is_empty() {
            next_batches.remove(machine);
            return None;
        }
        Some(batch)
    }
}
