//! The [`VmSet`] for Uniform scale sets.
//!
//! Their instances and NICs are child resources of the set, and an instance's id is encoded in its host name. This crate
//! knows nothing of Kubernetes or of the other kinds.

mod disks;
mod names;
mod pools;
mod scaling;

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{GroupId, Kind, Name, ResourceId, compute::OrchestrationMode};
use azure_ccm_inventory::{Inventory, ListRequest, Listing, ScaleSet, buffered};
use azure_ccm_vmset::{
    Address, AddressScope, DataDisks, Detail, ParentSet, PoolChange, PoolOutcome, PoolOutcomes, ProviderId, Read,
    Result, Search, VmSet, Write,
    scaling::Scaling,
    toolkit::{self, scale_sets},
};

use crate::pools::InstancePools;

/// Uniform scale sets.
#[derive(Debug)]
pub struct Uniform {
    inventory: Inventory,
    pools: InstancePools,
    lists_instance_views: bool,
}

/// The set of which `vm` is an instance.
fn set_of(vm: &ResourceId) -> Option<ResourceId> {
    if vm.kind() == Some(Kind::VirtualMachineScaleSetVM) { vm.parent() } else { None }
}

fn is_uniform(set: &ScaleSet) -> bool {
    set.mode == OrchestrationMode::Uniform
}

fn instances_of(set: &ResourceId) -> ListRequest {
    ListRequest::new(set.join("virtualMachines"))
}

impl Uniform {
    /// Reads through `inventory`. A set tagged `aks-managed-coordination` is sent `batch_size` instance writes at once;
    /// any other set, one at a time.
    pub fn new(inventory: Inventory, batch_size: usize) -> Self {
        Self { pools: InstancePools::new(inventory.clone(), batch_size), inventory, lists_instance_views: true }
    }

    /// Whether lists of instances ask for power states, as they do by default. If not, each power state costs a GET.
    #[must_use]
    pub fn list_instance_views(self, lists_instance_views: bool) -> Self {
        Self { lists_instance_views, ..self }
    }

    fn listing(&self, set: &ResourceId) -> Listing {
        let request = instances_of(set);
        if self.lists_instance_views { request.with_instance_view().into() } else { request.into() }
    }

    async fn sets(&self, group: &GroupId, read: Read) -> Result<Vec<Arc<ScaleSet>>> {
        let sets = self.inventory.scale_sets(group, read).await?;
        Ok(sets.iter().filter(|set| is_uniform(set)).cloned().collect())
    }

    async fn prefetch_instances(&self, vms: &[&ResourceId], detail: Detail, read: Read) {
        let lists = toolkit::grouped(vms.iter().filter_map(|vm| Some((self.listing(&set_of(vm)?), *vm))));
        let is_enough = toolkit::enough_for(detail);
        buffered(lists.iter().map(|(listing, vms)| self.inventory.screen(listing, vms, read, is_enough))).await;
    }
}

#[async_trait]
impl VmSet for Uniform {
    fn inventory(&self) -> Option<&Inventory> {
        Some(&self.inventory)
    }

    fn scaling(&self) -> Option<&dyn Scaling> {
        Some(self)
    }

    fn data_disks(&self) -> Option<&dyn DataDisks> {
        Some(self)
    }

    async fn addresses(&self, id: &ProviderId, scope: AddressScope, read: Read) -> Result<Vec<Address>> {
        toolkit::addresses(&self.inventory, id, scope, read).await
    }

    async fn claims(&self, id: &ProviderId, _: Read) -> Result<bool> {
        Ok(set_of(id.vm()).is_some())
    }

    async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>> {
        let Some(set) = set_of(id.vm()) else { return Ok(None) };
        scale_sets::parent(&self.inventory, &set, read).await.map(Some)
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
        // An instance's id alone tells its kind and its parent.
        if detail == Detail::Kind {
            return;
        }
        let vms: Vec<_> = ids.iter().map(ProviderId::vm).filter(|vm| set_of(vm).is_some()).collect();
        self.prefetch_instances(&vms, detail, read).await;
        if detail.needs_nics() {
            self.inventory.screen_nics(&vms, read).await;
        }
    }

    fn own_listing(&self, id: &ProviderId) -> Option<Listing> {
        set_of(id.vm()).map(|set| self.listing(&set))
    }

    async fn own_nic_lists(&self, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        let sets = scale_sets::or_no_sets(self.sets(group, read).await)?;
        Ok(sets.iter().map(|set| set.id.join("networkInterfaces")).collect())
    }

    async fn claims_model(&self, set: &ResourceId, read: Read) -> Result<bool> {
        Ok(set.kind() == Some(Kind::VirtualMachineScaleSet) && is_uniform(&*self.inventory.scale_set(set, read).await?))
    }

    async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        let sets = scale_sets::or_no_sets(self.sets(group, read).await)?;
        Ok(sets.iter().filter(|set| set.pools.contains(pool)).map(|set| set.id.clone()).collect())
    }

    async fn machines_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ProviderId>> {
        let sets = scale_sets::or_no_sets(self.sets(group, read).await)?;
        let mut machines = Vec::new();
        for instances in buffered(sets.iter().map(|set| self.pools.instances_in(pool, &set.id, read))).await {
            machines.extend(instances?);
        }
        Ok(machines)
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        toolkit::outcomes_in_order(changes, self.change_pools(changes.to_vec(), write)).await
    }

    fn change_pools<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        self.pools.change(changes, write)
    }
}
