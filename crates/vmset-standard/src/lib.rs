//! The [`VmSet`] for VMs in availability sets and VMs that stand alone.
//!
//! It knows nothing of Kubernetes or of the other kinds. It claims every VM that is a resource of its own, those that
//! answer 404 included, so register it after the kinds that claim some of them.

mod agent_pools;

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{
    Call, GroupId, Kind, Name, Operation, ResourceId, Tags,
    compute::{AvailabilitySet, VirtualMachine},
};
use azure_ccm_cache::{Cache, Policy};
use azure_ccm_inventory::{Inventory, Listing, Parent, Vm, buffered};
use azure_ccm_vmset::{
    DataDisks, Detail, Error, Existence, Freshness, Machine, ParentSet, PoolChange, PoolOutcome, PowerStatus,
    ProviderId, ProvisioningState, Read, Result, Search, VmSet, Write, scaling::Scaling, toolkit,
};

pub use crate::agent_pools::Deployment;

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

    /// A VM that is named like the Node. Unless it `must_match`, its host name may be another.
    async fn find_by_vm_name(
        &self,
        name: &Name,
        group: &GroupId,
        must_match: bool,
        read: Read,
    ) -> Result<Option<ProviderId>> {
        let vm = self.inventory.find_vm(&group.resource(Kind::VirtualMachine, name), read, |_| true).await?;
        vm.filter(|vm| !must_match || vm.computer_name == *name).map(|vm| toolkit::with_id(&vm)).transpose()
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
    fn scaling(&self) -> Option<&dyn Scaling> {
        Some(self)
    }

    fn data_disks(&self) -> Option<&dyn DataDisks> {
        Some(self)
    }

    async fn claims(&self, id: &ProviderId, _: Read) -> Result<bool> {
        Ok(id.vm().kind() == Some(Kind::VirtualMachine))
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
        let vm = self.inventory.vm(id.vm(), read, |_| true).await?;
        let Some(Parent::AvailabilitySet(set)) = &vm.parent else { return Ok(None) };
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
        let listed = match search == Search::Quick && names.len() < 3 {
            true => Ok(Arc::default()),
            false => self.inventory.list_vms(&Listing::Group(group.clone()), read).await,
        };
        let find = async |name: &Name| {
            if let Some(found) = toolkit::by_computer_name(listed.iter().flat_map(|vms| vms.iter()), name)? {
                return Ok(Some(found));
            }
            // Only once the list has shown that no VM has this host name is the resource's name enough.
            let found = self.find_by_vm_name(name, group, search == Search::Quick || listed.is_err(), read).await?;
            if found.is_some() { Ok(found) } else { listed.clone().map(|_| None) }
        };
        buffered(names.iter().map(find)).await
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let mut vms = toolkit::prefetch_groups(&self.inventory, ids, detail, read).await;
        vms.retain(|vm| {
            let known = self.inventory.known_vm(vm, Freshness::Any);
            known.is_some_and(|vm| !matches!(vm.parent, Some(Parent::FlexibleSet(_))))
        });
        // No list of one group has the power state and fault domain of these VMs.
        for (listing, vms) in
            toolkit::grouped(vms.iter().filter_map(|vm| Some((Listing::Statuses(vm.subscription()?), *vm))))
        {
            if detail != Detail::Kind {
                self.inventory.screen(&listing, &vms, read, toolkit::enough_for(detail)).await;
            }
        }
        if detail == Detail::Machine {
            self.inventory.screen_nics(&vms, read).await;
        }
    }

    async fn models_in_pool(&self, _: &ResourceId, _: &GroupId, _: Read) -> Result<Vec<ResourceId>> {
        Ok(Vec::new())
    }

    async fn claims_model(&self, _: &ResourceId, _: Read) -> Result<bool> {
        Ok(false)
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        toolkit::set_interface_pools(&self.inventory, changes, write.fresh_read(), write).await
    }
}
