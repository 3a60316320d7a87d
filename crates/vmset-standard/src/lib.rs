//! The [`VmSet`] for VMs in availability sets and VMs that stand alone.
//!
//! This crate knows nothing of Kubernetes or of the other kinds. [`Standard`] claims every VM that is a resource of its own, those that
//! answer 404 included, so register it after the kinds that claim some of them.

mod agent_pools;
mod template;
mod vm_deletion;

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{
    Call, Error as AzureError, GroupId, Kind, Name, Operation, ResourceId, Tags,
    compute::{AvailabilitySet, VirtualMachine},
};
use azure_ccm_cache::{Cache, Policy};
use azure_ccm_inventory::{Inventory, Listing, buffered};
use azure_ccm_vmset::{
    Address, AddressScope, DataDisks, Detail, Error, Freshness, ParentSet, PoolChange, PoolOutcome, PoolOutcomes,
    ProviderId, Read, Result, Search, VmSet, Write, scaling::Scaling, toolkit,
};

pub use crate::agent_pools::Deployment;

/// With fewer names to find than this, a GET of the VM of each name costs less than the list.
const MIN_NAMES_TO_LIST: usize = 3;
/// A VM whose host name is not its resource name may be a clone, and has its original looked for. More of them at once than
/// this are a naming scheme, and would cost a GET each.
const MAX_SUSPECTED_CLONES: usize = 10;

/// VMs in availability sets, and VMs that stand alone.
#[derive(Debug)]
pub struct Standard {
    inventory: Inventory,
    availability_set_tags: Cache<ResourceId, Tags, Error>,
    deployment: Option<Deployment>,
}

impl Standard {
    /// Reads VMs through `inventory`, and trusts availability sets by the policy given.
    pub fn new(inventory: Inventory, availability_sets: Policy) -> Self {
        Self { inventory, availability_set_tags: Cache::new(availability_sets), deployment: None }
    }

    /// The same, with the deployment that its agent pools grow by.
    #[must_use]
    pub fn with_deployment(self, deployment: Option<Deployment>) -> Self {
        Self { deployment, ..self }
    }
}

#[async_trait]
impl DataDisks for Standard {
    async fn write_data_disks(&self, machine: &VirtualMachine, call: &Call) -> Result<Operation> {
        toolkit::patch_data_disks(&self.inventory, machine, call).await
    }
}

#[async_trait]
impl VmSet for Standard {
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
        Ok(id.vm().kind() == Some(Kind::VirtualMachine))
    }

    async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>> {
        let vm = self.inventory.vm(id.vm(), read, |_| true).await?;
        let Some(set) = &vm.availability_set else { return Ok(None) };
        let fetch = || async {
            Ok(self.inventory.client().find::<AvailabilitySet>(set, &read.call()).await?.map(|set| set.tags))
        };
        let tags = self.availability_set_tags.get(set, read.freshness, fetch).await?.value;
        let tags = tags.ok_or_else(|| Error::NotShown(set.clone()))?;
        Ok(Some(ParentSet { id: set.clone(), tags: Tags::clone(&tags), has_model: false }))
    }

    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        search: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        let listed = if search == Search::Quick && names.len() < MIN_NAMES_TO_LIST {
            Ok(Arc::default())
        } else {
            self.inventory.list_vms(&Listing::Group(group.clone()), read).await
        };
        // A VM's resource name is enough only once the list has shown that no VM has the host name.
        let is_resource_name_enough = search == Search::Thorough && listed.is_ok();
        let vms = listed.as_deref().map_or(&[][..], Vec::as_slice);
        let in_list: Vec<_> = names.iter().map(|name| (name, toolkit::by_computer_name(vms, name))).collect();
        let may_be_clone =
            |name: &Name, found: &ProviderId| found.vm().name() != *name && !vms.iter().any(|vm| vm.id.name() == *name);
        let suspects = in_list.iter().filter(|(name, found)| matches!(found, Ok(Some(id)) if may_be_clone(name, id)));
        let checks_clones = suspects.take(MAX_SUSPECTED_CLONES + 1).count() <= MAX_SUSPECTED_CLONES;

        let find = async |(name, found): (&Name, Result<Option<ProviderId>>)| {
            let found = found?;
            if found.as_ref().is_some_and(|id| !checks_clones || !may_be_clone(name, id)) {
                return Ok(found);
            }
            // The list may lack the VM of this name, or may not have been read.
            let namesake = self.inventory.find_vm(&group.resource(Kind::VirtualMachine, name), read, |_| true).await;
            let namesake = match namesake {
                // A role that is given VM by VM gets 403 for a VM that does not exist.
                Err(Error::Azure(AzureError::Forbidden(_))) if found.is_some() => None,
                namesake => namesake?,
            };
            match (found, namesake) {
                (Some(_), Some(vm)) => toolkit::by_computer_name(vms.iter().chain([&vm]), name),
                (None, Some(vm)) if is_resource_name_enough || vm.computer_name == *name => {
                    toolkit::provider_id_of(&vm).map(Some)
                }
                (found, _) => listed.clone().map(|_| found),
            }
        };
        buffered(in_list.into_iter().map(find)).await
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let mut vms = toolkit::prefetch_groups(&self.inventory, ids, detail, read).await;
        if detail == Detail::Kind {
            return;
        }
        vms.retain(|vm| self.inventory.known_vm(vm, Freshness::Any).is_some_and(|vm| vm.scale_set.is_none()));
        // Only the list of the whole subscription has the power state and fault domain of these VMs.
        let lists = toolkit::grouped(vms.iter().filter_map(|vm| Some((Listing::Statuses(vm.subscription()?), *vm))));
        for (listing, vms) in lists {
            self.inventory.screen(&listing, &vms, read, toolkit::enough_for(detail)).await;
        }
        if detail.needs_nics() {
            self.inventory.screen_nics(&vms, read).await;
        }
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        toolkit::set_interface_pools(&self.inventory, changes, write.fresh_read(), write).await
    }

    fn change_pools<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        toolkit::change_interface_pools(&self.inventory, changes, write.fresh_read(), write)
    }
}
