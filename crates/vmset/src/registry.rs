//! Picks the kind of each machine at run time, so that one cluster can mix them all.

use std::sync::Arc;

use azure_ccm_arm::{GroupId, Name, ResourceId};
use azure_ccm_inventory::{Inventory, buffered};
use futures::future::join_all;

use crate::{
    Detail, Error, Existence, Freshness, Machine, ParentSet, PoolChange, PoolOutcome, PoolTarget, PowerStatus, Proof,
    ProviderId, ProvisioningState, Read, Result, Search, VmSet, Write, toolkit,
};

/// What has become of a machine.
#[derive(Clone, Debug)]
pub enum Condition {
    /// It is gone.
    Gone(Proof),
    /// It exists.
    Present {
        /// Whether it runs.
        power: PowerStatus,
        /// How the last operation on it went.
        provisioning: ProvisioningState,
    },
}

/// The kinds of VM, in the order in which they are asked.
#[derive(Clone)]
pub struct Registry {
    inventory: Inventory,
    kinds: Vec<Arc<dyn VmSet>>,
}

impl Registry {
    /// A registry. The first kind that claims a machine has it.
    pub fn new(inventory: Inventory, kinds: Vec<Arc<dyn VmSet>>) -> Self {
        Self { inventory, kinds }
    }

    /// The kinds, in order.
    pub fn kinds(&self) -> impl Iterator<Item = &dyn VmSet> {
        self.kinds.iter().map(AsRef::as_ref)
    }

    /// The inventory that they share.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// The kind of a machine.
    pub async fn kind_of(&self, id: &ProviderId, read: Read) -> Result<&dyn VmSet> {
        Ok(self.kinds[self.index_of(&PoolTarget::Machine(id.clone()), read).await?].as_ref())
    }

    async fn index_of(&self, target: &PoolTarget, read: Read) -> Result<usize> {
        for (index, kind) in self.kinds.iter().enumerate() {
            let claimed = match target {
                PoolTarget::Machine(id) => kind.claims(id, read).await?,
                PoolTarget::Model(set) => kind.claims_model(set, read).await?,
                PoolTarget::Interface(_) => return Ok(self.kinds.len()),
            };
            if claimed {
                return Ok(index);
            }
        }
        Err(Error::Unclaimed(target.id().clone()))
    }

    /// Whether a machine exists, and in what state.
    pub async fn examine(&self, id: &ProviderId, read: Read) -> Result<Condition> {
        let kind = self.kind_of(id, read).await?;
        match kind.node_exists_by_provider_id(id, read).await? {
            Existence::Absent(proof) if proof.vm() == id.vm() => Ok(Condition::Gone(proof)),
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

    /// The set that a machine belongs to.
    pub async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>> {
        self.kind_of(id, read).await?.parent(id, read).await
    }

    /// Announces questions about many machines, so that lists can answer them.
    pub async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        join_all(self.kinds.iter().map(|kind| kind.prefetch(ids, detail, read))).await;
    }

    /// For each name, the machine in `group` that has it as its host name. One kind's error does not hide a machine of
    /// another.
    pub async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        let mut found = vec![Ok(None); names.len()];
        // The last kinds are the cheapest to search thoroughly.
        let quick = self.kinds.iter().map(|kind| (kind, Search::Quick));
        let searches: Vec<_> = quick.chain(self.kinds.iter().rev().map(|kind| (kind, Search::Thorough))).collect();
        for (kind, search) in searches {
            let is_open = |at: &usize| !matches!(found[*at], Ok(Some(_)) | Err(Error::Ambiguous(_)));
            let open: Vec<_> = (0..names.len()).filter(is_open).collect();
            if open.is_empty() {
                break;
            }
            let asked: Vec<_> = open.iter().map(|at| names[*at].clone()).collect();
            for (at, answer) in open.into_iter().zip(kind.find_by_node_names(&asked, group, search, read).await) {
                if !matches!(answer, Ok(None)) {
                    found[at] = answer;
                }
            }
        }
        found
    }

    /// The sets in `group` whose model names `pool`, empty sets included.
    pub async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        let mut models = Vec::new();
        for kind in &self.kinds {
            models.extend(kind.models_in_pool(pool, group, read).await?);
        }
        Ok(models)
    }

    /// Changes the pools of targets of any kind, and gives an outcome for each change. None holds up another.
    pub async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        let read = Read::new(Freshness::Ttl, write.call.priority());
        self.prefetch(&toolkit::machines_in(changes), Detail::Kind, read).await;
        let owners = buffered(changes.iter().map(|change| self.index_of(&change.target, read))).await;
        let owned = changes.iter().zip(owners).map(|(change, owner)| owner.map(|owner| (owner, change.clone())));
        toolkit::in_groups(owned, |owner, changes| async move {
            match self.kinds.get(owner) {
                Some(kind) => kind.set_pools(&changes, write).await,
                None => toolkit::set_interface_pools(&self.inventory, &changes, write.fresh_read(), write).await,
            }
        })
        .await
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registry").field("kinds", &self.kinds.len()).finish_non_exhaustive()
    }
}
