//! Picks the kind of each machine at run time, so that one cluster can mix them all.

use std::{collections::BTreeMap, sync::Arc};

use azure_ccm_arm::{GroupId, Kind, Name, ResourceId};
use azure_ccm_inventory::{Inventory, Listing, Vm, buffered};
use futures::{
    FutureExt, StreamExt,
    future::join_all,
    stream::{self, SelectAll},
};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    Address, AddressScope, Detail, Error, Existence, Freshness, Machine, ParentSet, PoolChange, PoolOutcomes,
    PoolTarget, PowerStatus, Proof, ProviderId, ProvisioningState, Read, Result, Search, VmAddress, VmSet, Write,
    toolkit,
};

/// How many targets' kinds are looked up at once. Most are answered by the cache.
const MAX_CONCURRENT_LOOKUPS: usize = 16;

/// What has become of a machine.
#[derive(Clone, Debug)]
pub enum Condition {
    /// The machine is gone.
    Gone(Proof),
    /// The machine exists.
    Present {
        /// Whether the machine runs.
        power: PowerStatus,
        /// How the last operation on the machine went.
        provisioning: ProvisioningState,
    },
}

/// The kinds of VM, in the order in which they are asked.
#[derive(Clone)]
pub struct Registry {
    inventory: Inventory,
    kinds: Vec<Arc<dyn VmSet>>,
}

/// Who writes a target's pools.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PoolWriter {
    /// The kind at this index.
    Kind(usize),
    /// The registry itself, for a NIC.
    Registry,
}

impl Registry {
    /// A registry of `kinds` that share `inventory`. The first kind that claims a machine has it.
    pub fn new(inventory: Inventory, kinds: Vec<Arc<dyn VmSet>>) -> Self {
        Self { inventory, kinds }
    }

    /// The kinds, in order.
    pub fn kinds(&self) -> impl Iterator<Item = &dyn VmSet> {
        self.kinds.iter().map(AsRef::as_ref)
    }

    /// The inventory that the kinds share.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// The kind of a machine.
    pub async fn kind_of(&self, id: &ProviderId, read: Read) -> Result<&dyn VmSet> {
        for kind in &self.kinds {
            if kind.claims(id, read).await? {
                return Ok(kind.as_ref());
            }
        }
        Err(Error::Unclaimed(id.vm().clone()))
    }

    /// Whether a machine exists, and in what state.
    pub async fn examine(&self, id: &ProviderId, read: Read) -> Result<Condition> {
        let kind = self.kind_of(id, read).await?;
        match kind.node_exists_by_provider_id(id, read).await? {
            Existence::Absent(proof) if proof.vm() == id.vm() => Ok(Condition::Gone(proof)),
            // A kind has answered with the proof for some other VM.
            Existence::Absent(_) => Err(Error::NotShown(id.vm().clone())),
            Existence::Present => Ok(Condition::Present {
                power: kind.power_status(id, read).await?,
                provisioning: kind.provisioning_state(id, read).await?,
            }),
        }
    }

    /// A machine's size, place, addresses and pools.
    pub async fn machine(&self, id: &ProviderId, read: Read) -> Result<Arc<Machine>> {
        self.kind_of(id, read).await?.machine(id, read).await
    }

    /// The addresses of a machine's primary NIC.
    pub async fn addresses(&self, id: &ProviderId, scope: AddressScope, read: Read) -> Result<Vec<Address>> {
        self.kind_of(id, read).await?.addresses(id, scope, read).await
    }

    /// The set that a machine belongs to.
    pub async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>> {
        if let Some(parent) = self.kind_of(id, read).await?.parent(id, read).await? {
            return Ok(Some(parent));
        }
        // A false 404 may have hidden the VM from its own kind. Now that another kind has read it, the cache shows whose it is.
        let cached = Read::new(Freshness::Any, read.priority);
        self.kind_of(id, cached).await?.parent(id, cached).await
    }

    /// A machine's VM, for a caller that asks about many, one at a time. A cache miss reads the list that shows the VM.
    pub async fn vm_by_list(&self, id: &ProviderId, read: Read) -> Result<Arc<Vm>> {
        let own_listing = self.kinds.iter().find_map(|kind| kind.own_listing(id));
        match own_listing.or_else(|| id.vm().group().map(Listing::Group)) {
            Some(listing) => self.inventory.vm_by_list(id.vm(), &listing, read).await,
            None => self.inventory.vm(id.vm(), read, |_| true).await,
        }
    }

    /// Announces questions about many machines, so that lists can answer them.
    pub async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        join_all(self.kinds.iter().map(|kind| kind.prefetch(ids, detail, read))).await;
    }

    /// For each name, the machine in `group` that has that host name. One kind's error does not hide a machine of
    /// another kind.
    pub async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        let quick = self.kinds.iter().map(|kind| (kind, Search::Quick));
        // The last kinds are the cheapest to search thoroughly.
        let thorough = self.kinds.iter().rev().map(|kind| (kind, Search::Thorough));
        let searches: Vec<_> = quick.chain(thorough).collect();

        let mut found = vec![Ok(None); names.len()];
        for (kind, search) in searches {
            let is_settled = |index: usize| matches!(found[index], Ok(Some(_)) | Err(Error::Ambiguous(_)));
            let open: Vec<_> = (0..names.len()).filter(|index| !is_settled(*index)).collect();
            if open.is_empty() {
                break;
            }
            let open_names: Vec<_> = open.iter().map(|index| names[*index].clone()).collect();
            let answers = kind.find_by_node_names(&open_names, group, search, read).await;
            for (index, answer) in open.into_iter().zip(answers) {
                if !matches!(answer, Ok(None)) {
                    found[index] = answer;
                }
            }
        }
        found
    }

    /// Every private address of the VMs of any kind in `group`, from lists of NICs. Scale sets that may not be
    /// listed are left out, and any other failure of a list is an error.
    pub async fn vm_addresses(&self, group: &GroupId, read: Read) -> Result<Vec<VmAddress>> {
        let mut lists = vec![group.collection(Kind::Interface)];
        for kind in &self.kinds {
            lists.extend(kind.own_nic_lists(group, read).await?);
        }
        let mut addresses = Vec::new();
        for listed in buffered(lists.iter().map(|list| self.inventory.vm_addresses(list, read))).await {
            addresses.extend_from_slice(&listed?);
        }
        Ok(addresses)
    }

    /// The sets in `group` whose model names `pool`, empty sets included.
    pub async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        let mut models = Vec::new();
        for kind in &self.kinds {
            models.extend(kind.models_in_pool(pool, group, read).await?);
        }
        Ok(models)
    }

    /// The machines and NICs in `group` whose own document names `pool`, whatever the pool lists: after
    /// `migrateToIpBased`, instances go on naming a pool that no longer lists them.
    ///
    /// This costs a list of the group's NICs, and one of each set whose instances hold their own pools. The lists answer
    /// for every pool.
    pub async fn machines_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<PoolTarget>> {
        let nics = self.inventory.nics_in_pool(pool, group, read).await?;
        let mut targets: Vec<_> = nics.into_iter().map(PoolTarget::Interface).collect();
        for kind in &self.kinds {
            targets.extend(kind.machines_in_pool(pool, group, read).await?.into_iter().map(PoolTarget::Machine));
        }
        Ok(targets)
    }

    /// Changes the pools of targets of any kind. Yields one outcome for each change, as soon as that target's own write
    /// has ended; a target that hangs or is refused holds up no other.
    ///
    /// The work starts at the first poll, goes on whether or not the stream is polled again, and stops when the stream is
    /// dropped. Calls may overlap, provided that no target is in two at once.
    pub fn change_pools(&self, changes: Vec<PoolChange>, write: Write) -> PoolOutcomes<'static> {
        let registry = self.clone();
        let start = async move {
            let (sender, mut receiver) = mpsc::channel(changes.len().max(1));
            // Writes hold places in queues that other calls share, so they must not depend on this caller's polling.
            let work = async move {
                let mut outcomes = registry.dispatch(changes, &write).await;
                while let Some(outcome) = outcomes.next().await {
                    if sender.send(outcome).await.is_err() {
                        break;
                    }
                }
            };
            let task = AbortOnDropHandle::new(tokio::spawn(work.in_current_span()));
            stream::poll_fn(move |context| {
                let _keeps_running = &task;
                receiver.poll_recv(context)
            })
        };
        start.flatten_stream().boxed()
    }

    /// Hands each change to its writer as soon as that is known. Changes whose writer is known at the same time go together.
    async fn dispatch<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        let read = Read::new(Freshness::Ttl, write.call.priority());
        let mut machines = Vec::new();
        for change in &changes {
            if let PoolTarget::Machine(id) = &change.target {
                machines.push(id.clone());
            }
        }
        self.prefetch(&machines, Detail::Kind, read).await;

        let max_batch = changes.len().max(1);
        stream::iter(changes)
            .map(move |change| async move { (self.writer_of(&change.target, read).await, change) })
            .buffer_unordered(MAX_CONCURRENT_LOOKUPS)
            .ready_chunks(max_batch)
            .flat_map_unordered(None, move |batch| self.start_batch(batch, write))
            .boxed()
    }

    async fn writer_of(&self, target: &PoolTarget, read: Read) -> Result<PoolWriter> {
        for (index, kind) in self.kinds.iter().enumerate() {
            let is_claimed = match target {
                PoolTarget::Machine(id) => kind.claims(id, read).await?,
                PoolTarget::Model(set) => kind.claims_model(set, read).await?,
                PoolTarget::Interface(_) => return Ok(PoolWriter::Registry),
            };
            if is_claimed {
                return Ok(PoolWriter::Kind(index));
            }
        }
        Err(Error::Unclaimed(target.id().clone()))
    }

    fn start_batch<'a>(&'a self, batch: Vec<(Result<PoolWriter>, PoolChange)>, write: &'a Write) -> PoolOutcomes<'a> {
        let mut by_writer = BTreeMap::<PoolWriter, Vec<PoolChange>>::new();
        let mut failed = Vec::new();
        for (writer, change) in batch {
            match writer {
                Ok(writer) => by_writer.entry(writer).or_default().push(change),
                Err(error) => failed.push((change.target, Err(error))),
            }
        }
        let mut outcomes = SelectAll::new();
        outcomes.push(stream::iter(failed).boxed());
        for (writer, changes) in by_writer {
            outcomes.push(match writer {
                PoolWriter::Kind(index) => self.kinds[index].change_pools(changes, write),
                PoolWriter::Registry => {
                    toolkit::change_interface_pools(&self.inventory, changes, write.fresh_read(), write)
                }
            });
        }
        outcomes.boxed()
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registry").field("kinds", &self.kinds.len()).finish_non_exhaustive()
    }
}
