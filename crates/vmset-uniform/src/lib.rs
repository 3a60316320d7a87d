//! The [`VmSet`] for Uniform scale sets.
//!
//! Their instances and NICs are children of the set, and an instance's id is in its host name. This crate knows nothing
//! of Kubernetes or of the other kinds.

mod disks;
mod names;
mod pools;
mod scaling;

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{GroupId, Kind, Name, ResourceId};
use azure_ccm_inventory::{Inventory, Listing, Vm, buffered};
use azure_ccm_vmset::{
    DataDisks, Detail, Error, Existence, Machine, ParentSet, PoolChange, PoolOutcome, PoolTarget, PowerStatus,
    ProviderId, ProvisioningState, Read, Result, Search, VmSet, Write, scaling::Scaling, toolkit,
};

/// Uniform scale sets.
#[derive(Debug)]
pub struct Uniform {
    inventory: Inventory,
    batch_size: usize,
}

fn set_of(vm: &ResourceId) -> Option<ResourceId> {
    vm.parent().filter(|_| vm.kind() == Some(Kind::VirtualMachineScaleSetVM))
}

impl Uniform {
    /// Reads through `inventory`. A set tagged `aks-managed-coordination` is sent `batch_size` instance writes at once;
    /// any other, one at a time.
    pub fn new(inventory: Inventory, batch_size: usize) -> Self {
        Self { inventory, batch_size }
    }

    async fn screen(&self, vms: &[&ResourceId], detail: Detail, read: Read) {
        let sets = toolkit::grouped(vms.iter().filter_map(|vm| Some((Listing::UniformSet(set_of(vm)?), *vm))));
        buffered(
            sets.iter().map(|(listing, vms)| self.inventory.screen(listing, vms, read, toolkit::enough_for(detail))),
        )
        .await;
    }
}

#[async_trait]
impl VmSet for Uniform {
    fn scaling(&self) -> Option<&dyn Scaling> {
        Some(self)
    }

    fn data_disks(&self) -> Option<&dyn DataDisks> {
        Some(self)
    }

    async fn claims(&self, id: &ProviderId, _: Read) -> Result<bool> {
        Ok(id.vm().kind() == Some(Kind::VirtualMachineScaleSetVM))
    }

    async fn node_exists_by_provider_id(&self, id: &ProviderId, read: Read) -> Result<Existence> {
        self.inventory.existence(id.vm(), read).await
    }

    async fn power_status(&self, id: &ProviderId, read: Read) -> Result<PowerStatus> {
        Ok(self.inventory.vm(id.vm(), read, Vm::tells_state).await?.power)
    }

    async fn provisioning_state(&self, id: &ProviderId, read: Read) -> Result<ProvisioningState> {
        Ok(self.inventory.vm(id.vm(), read, Vm::tells_state).await?.provisioning)
    }

    async fn machine(&self, id: &ProviderId, read: Read) -> Result<Arc<Machine>> {
        toolkit::machine(&self.inventory, id, read).await.map(Arc::new)
    }

    async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>> {
        let Some(set) = set_of(id.vm()) else { return Ok(None) };
        toolkit::scale_set_parent(&self.inventory, &set, read).await
    }

    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        search: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        let found = match search {
            Search::Quick => self.find_by_instance_number(names, group, read).await,
            Search::Thorough => self.find_in_every_set(names, group, read).await,
        };
        found.unwrap_or_else(|error| vec![Err(error); names.len()])
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let vms: Vec<_> = ids.iter().map(ProviderId::vm).filter(|vm| set_of(vm).is_some()).collect();
        if detail != Detail::Kind {
            self.screen(&vms, detail, read).await;
        }
        if detail == Detail::Machine {
            self.inventory.screen_nics(&vms, read).await;
        }
    }

    async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        toolkit::models_in_pool(&self.inventory, false, pool, group, read).await
    }

    async fn claims_model(&self, set: &ResourceId, read: Read) -> Result<bool> {
        Ok(set.kind() == Some(Kind::VirtualMachineScaleSet) && !self.inventory.scale_set(set, read).await?.flexible)
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        let read = write.fresh_read();
        let keyed = |change: &PoolChange| {
            let id = change.target.id();
            let set = if let PoolTarget::Model(set) = &change.target { Some(set.clone()) } else { set_of(id) };
            Ok((set.ok_or_else(|| Error::Unclaimed(id.clone()))?, change.clone()))
        };
        toolkit::in_groups(changes.iter().map(keyed).collect::<Vec<_>>(), |set, changes| async move {
            let instances = |changes| self.set_instance_pools(&set, changes, read, write);
            toolkit::with_model_first(&self.inventory, &set, changes, read, write, instances).await
        })
        .await
    }
}
