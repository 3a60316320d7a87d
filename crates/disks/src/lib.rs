//! Attaches and detaches managed data disks, on VMs of every kind, for storage add-ons that link these crates.
//!
//! Requests for one VM are gathered and written together. Each write carries the list of disks that was read just before
//! it, and is conditional on that, so a disk that someone else attached is never dropped. It knows nothing of Kubernetes.

mod plan;
mod vocabulary;
mod writer;

use std::{collections::HashMap, sync::Arc, time::Duration};

use azure_ccm_arm::{Kind, Priority, ResourceId};
use azure_ccm_vmset::{Freshness, ProviderId, Read, Registry};
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use crate::vocabulary::{Attachment, Caching, Error, Lun, Options};
use crate::writer::{Ticket, Writer};

/// A pod's volumes are asked for within moments of one another.
const GATHERING: Duration = Duration::from_secs(1);
/// Twice what any VM takes.
const MAX_WAITING: usize = 128;

/// The data disks of a cluster's VMs. Clones share their queues.
#[derive(Clone, Debug)]
pub struct Disks {
    registry: Registry,
    /// A VM has an entry for as long as a task is writing it.
    queues: Arc<Mutex<HashMap<ProviderId, Queue>>>,
}

#[derive(Debug, Default)]
struct Queue {
    attach: Vec<Ticket<Options, Lun>>,
    /// With whether to force it.
    detach: Vec<Ticket<bool, ()>>,
}

impl Disks {
    /// Works through a registry's inventory and budget.
    pub fn new(registry: Registry) -> Self {
        Self { registry, queues: Arc::default() }
    }

    /// Attaches a disk, unless it is attached, and gives its LUN. The write goes on if this is cancelled.
    pub async fn attach(&self, machine: &ProviderId, disk: &ResourceId, options: Options) -> Result<Lun, Error> {
        self.request(machine, disk, options, |queue| &mut queue.attach).await
    }

    /// Detaches a disk, unless it is detached. `force` can lose data that the VM has not flushed.
    pub async fn detach(&self, machine: &ProviderId, disk: &ResourceId, force: bool) -> Result<(), Error> {
        self.request(machine, disk, force, |queue| &mut queue.detach).await
    }

    /// Whether a disk is still attached, as far as is known. What is cached answers, however old it is: a write through this
    /// value, or its failure, reads that VM again.
    pub async fn attachment(&self, machine: &ProviderId, disk: &ResourceId) -> Result<Attachment, Error> {
        let vm = self.registry.vm_by_list(machine, Read::new(Freshness::Any, Priority::Background)).await?;
        Ok(match vm.disks.iter().find(|attached| attached.id == *disk) {
            Some(attached) if attached.is_detaching => Attachment::Detaching,
            Some(attached) => Lun::try_from(attached.lun).map_or(Attachment::Absent, Attachment::Attached),
            None => Attachment::Absent,
        })
    }

    async fn request<W, T>(
        &self,
        machine: &ProviderId,
        disk: &ResourceId,
        wish: W,
        line: fn(&mut Queue) -> &mut Vec<Ticket<W, T>>,
    ) -> Result<T, Error> {
        if disk.kind() != Some(Kind::Disk) {
            return Err(Error::NoSuchDisk(disk.clone()));
        }
        let (answer, answered) = oneshot::channel();
        {
            let mut queues = self.queues.lock();
            let line = line(queues.entry(machine.clone()).or_insert_with(|| {
                tokio::spawn(self.clone().serve(machine.clone()));
                Queue::default()
            }));
            if line.len() >= MAX_WAITING {
                return Err(Error::Overloaded);
            }
            line.push(Ticket { disk: disk.clone(), wish, answer });
        }
        answered.await.unwrap_or(Err(Error::Overloaded))
    }

    async fn serve(self, machine: ProviderId) {
        tokio::time::sleep(GATHERING).await;
        while let Some(Queue { attach, detach }) = self.next_batch(&machine) {
            let writer = Writer::new(&self.registry, &machine);
            // Detachments make room.
            Box::pin(writer.detach(detach)).await;
            Box::pin(writer.attach(attach)).await;
        }
    }

    fn next_batch(&self, machine: &ProviderId) -> Option<Queue> {
        let mut queues = self.queues.lock();
        let batch =
            queues.get_mut(machine).map(std::mem::take).filter(|batch| batch.attach.len() + batch.detach.len() > 0);
        if batch.is_none() {
            queues.remove(machine);
        }
        batch
    }
}
