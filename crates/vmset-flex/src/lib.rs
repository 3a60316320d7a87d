//! The [`VmSet`] for Flexible scale sets.
//!
//! Their VMs and NICs are ordinary resources, whose ids look like those of standalone VMs; only a VM's document names
//! its set. This crate knows nothing of Kubernetes or of the other kinds.

mod scaling;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Kind, Name, Operation, ResourceId, compute::VirtualMachine};
use azure_ccm_inventory::{Inventory, Listing, Parent, Policy, Vm, buffered};
use azure_ccm_vmset::{
    DataDisks, Detail, Error, Existence, Freshness, Machine, ParentSet, PoolChange, PoolOutcome, PoolTarget,
    PowerStatus, ProviderId, ProvisioningState, Read, Result, Search, VmSet, Write, scaling::Scaling, toolkit,
};

/// With more sets than this to search, the one list of their group is cheaper.
const MAX_SETS_TO_LIST: usize = 4;

/// Flexible scale sets.
#[derive(Debug)]
pub struct Flex {
    inventory: Inventory,
    /// The same, trusted for as long as a VM's kind is.
    kinds: Inventory,
}

fn set_of(vm: &Vm) -> Option<ResourceId> {
    if let Some(Parent::FlexibleSet(set)) = &vm.parent { Some(set.clone()) } else { None }
}

impl Flex {
    /// Reads through `inventory`, and trusts what it has learnt of a VM's kind by the policy given.
    pub fn new(inventory: Inventory, kinds: Policy) -> Self {
        Self { kinds: inventory.with_policies(kinds, kinds), inventory }
    }

    async fn find_set(&self, vm: &ResourceId, read: Read) -> Result<Option<ResourceId>> {
        match self.kinds.known_vm(vm, Freshness::Ttl) {
            Some(vm) => Ok(set_of(&vm)),
            None => Ok(self.kinds.find_vm(vm, read, |_| true).await?.and_then(|vm| set_of(&vm))),
        }
    }
}

#[async_trait]
impl DataDisks for Flex {
    async fn write_data_disks(&self, machine: &VirtualMachine, call: &Call) -> Result<Operation> {
        toolkit::patch_data_disks(&self.inventory, machine, call).await
    }
}

#[async_trait]
impl VmSet for Flex {
    fn scaling(&self) -> Option<&dyn Scaling> {
        Some(self)
    }

    fn data_disks(&self) -> Option<&dyn DataDisks> {
        Some(self)
    }

    async fn claims(&self, id: &ProviderId, read: Read) -> Result<bool> {
        Ok(id.vm().kind() == Some(Kind::VirtualMachine) && self.find_set(id.vm(), read).await?.is_some())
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
        let Some(set) = self.find_set(id.vm(), read).await? else { return Ok(None) };
        toolkit::scale_set_parent(&self.inventory, &set, read).await
    }

    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        search: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        // The end of a host name encodes nothing, so only a list can find it.
        let mut listings = BTreeSet::new();
        if search == Search::Quick {
            match toolkit::sets_by_prefix(&self.inventory, true, names, group, read).await {
                Ok(sets) => listings.extend(sets.iter().flatten().map(|set| Listing::FlexibleSet(set.id.clone()))),
                Err(error) => return vec![Err(error); names.len()],
            }
        }
        if search == Search::Thorough || listings.len() > MAX_SETS_TO_LIST {
            listings = BTreeSet::from([Listing::Group(group.clone())]);
        }
        let lists = buffered(listings.iter().map(|listing| self.inventory.list_vms(listing, read))).await;
        names.iter().map(|name| toolkit::in_lists(&lists, name)).collect()
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let vms = toolkit::prefetch_groups(&self.inventory, ids, detail, read).await;
        let listing = |vm| set_of(&*self.inventory.known_vm(vm, Freshness::Any)?).map(Listing::FlexibleSet);
        let sets = toolkit::grouped(vms.into_iter().filter_map(|vm| Some((listing(vm)?, vm))));
        buffered(
            sets.iter().map(|(listing, vms)| self.inventory.screen(listing, vms, read, toolkit::enough_for(detail))),
        )
        .await;
        if detail == Detail::Machine {
            self.inventory.screen_nics(&sets.into_values().flatten().collect::<Vec<_>>(), read).await;
        }
    }

    async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        toolkit::models_in_pool(&self.inventory, true, pool, group, read).await
    }

    async fn claims_model(&self, set: &ResourceId, read: Read) -> Result<bool> {
        Ok(set.kind() == Some(Kind::VirtualMachineScaleSet) && self.inventory.scale_set(set, read).await?.flexible)
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        let (inventory, read) = (&self.inventory, write.fresh_read());
        let keyed = async |change: &PoolChange| {
            let set = match &change.target {
                PoolTarget::Machine(id) => self.find_set(id.vm(), read).await?,
                target => Some(target.id().clone()),
            };
            Ok((set.ok_or_else(|| Error::NotShown(change.target.id().clone()))?, change.clone()))
        };
        let keyed = buffered(changes.iter().map(keyed)).await;
        // One list of the group's NICs serves all its sets.
        let machines = toolkit::machines_in(changes);
        inventory.screen_nics(&machines.iter().map(ProviderId::vm).collect::<Vec<_>>(), read).await;
        toolkit::in_groups(keyed, |set, changes| async move {
            let machines = |changes: Vec<PoolChange>| async move {
                toolkit::set_interface_pools(inventory, &changes, read, write).await
            };
            toolkit::with_model_first(inventory, &set, changes, read, write, machines).await
        })
        .await
    }
}
