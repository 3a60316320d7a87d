//! The [`VmSet`] for Flexible scale sets.
//!
//! Their VMs and NICs are ordinary resources, whose ids look like those of standalone VMs; only a VM's document names
//! its set. This crate knows nothing of Kubernetes or of the other kinds.

mod pools;
mod scaling;

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use azure_ccm_arm::{
    Call, GroupId, Kind, Name, Operation, ResourceId,
    compute::{OrchestrationMode, VirtualMachine},
};
use azure_ccm_inventory::{Inventory, ListRequest, Listing, Policy, ScaleSet, buffered};
use azure_ccm_vmset::{
    Address, AddressScope, DataDisks, Detail, Freshness, ParentSet, PoolChange, PoolOutcome, PoolOutcomes, ProviderId,
    Read, Result, Search, VmSet, Write,
    scaling::Scaling,
    toolkit::{self, ModelWriter, scale_sets},
};
use futures::{FutureExt, StreamExt};

/// With more sets than this to search, the one list of their resource group is cheaper.
const MAX_SETS_TO_LIST: usize = 4;

/// Flexible scale sets.
#[derive(Debug)]
pub struct Flex {
    inventory: Inventory,
    /// The same inventory, with the longer time for which a VM's set is trusted.
    memberships: Inventory,
    models: ModelWriter,
}

fn is_flexible(set: &ScaleSet) -> bool {
    set.mode == OrchestrationMode::Flexible
}

fn vms_of(set: &ResourceId) -> Option<ListRequest> {
    let vms = set.group()?.collection(Kind::VirtualMachine);
    Some(ListRequest::new(vms).query("$filter", format!("'virtualMachineScaleSet/id' eq '{set}'")))
}

/// The list of a set's VMs with their models, and without their power states.
fn model_listing(set: &ResourceId) -> Option<Listing> {
    vms_of(set).map(Listing::from)
}

/// The list of a set's VMs with their power states. Azure may leave the models out of this one, so it is read only for
/// VMs whose models are known.
fn state_listing(set: &ResourceId) -> Option<Listing> {
    vms_of(set).map(|request| request.with_instance_view().into())
}

impl Flex {
    /// Reads through `inventory`, and trusts what it has learnt of a VM's set by the policy `memberships`.
    pub fn new(inventory: Inventory, memberships: Policy) -> Self {
        Self {
            memberships: inventory.with_policies(memberships, memberships),
            models: ModelWriter::new(inventory.clone()),
            inventory,
        }
    }

    /// The Flexible set that a VM is in. A VM never changes its set, so a cached answer does whatever `read` asks.
    async fn set_of(&self, vm: &ResourceId, read: Read) -> Result<Option<ResourceId>> {
        let record = match self.memberships.known_vm(vm, Freshness::Ttl) {
            Some(record) => Some(record),
            None => self.memberships.find_vm(vm, read, |_| true).await?,
        };
        Ok(record.and_then(|record| record.scale_set.clone()))
    }

    async fn sets(&self, group: &GroupId, read: Read) -> Result<Vec<Arc<ScaleSet>>> {
        let sets = self.inventory.scale_sets(group, read).await?;
        Ok(sets.iter().filter(|set| is_flexible(set)).cloned().collect())
    }

    /// The lists in which to look for host names. The end of a host name encodes nothing, so only a list can find it.
    async fn listings_for(&self, names: &[Name], group: &GroupId, search: Search, read: Read) -> Result<Vec<Listing>> {
        if search == Search::Quick {
            let fitting = scale_sets::by_host_name(&self.inventory, names, group, read).await?;
            let sets = fitting.iter().flatten().filter(|set| is_flexible(set));
            let listings: BTreeSet<_> = sets.filter_map(|set| model_listing(&set.id)).collect();
            if listings.len() <= MAX_SETS_TO_LIST {
                return Ok(listings.into_iter().collect());
            }
        }
        Ok(vec![Listing::Group(group.clone())])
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

    async fn claims(&self, id: &ProviderId, read: Read) -> Result<bool> {
        Ok(id.vm().kind() == Some(Kind::VirtualMachine) && self.set_of(id.vm(), read).await?.is_some())
    }

    async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>> {
        let Some(set) = self.set_of(id.vm(), read).await? else { return Ok(None) };
        scale_sets::parent(&self.inventory, &set, read).await.map(Some)
    }

    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        search: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>> {
        match self.listings_for(names, group, search, read).await {
            Ok(listings) => toolkit::find_in_lists(&self.inventory, &listings, names, read).await,
            Err(error) => vec![Err(error); names.len()],
        }
    }

    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read) {
        let vms = toolkit::prefetch_groups(&self.inventory, ids, detail, read).await;
        if detail == Detail::Kind {
            return;
        }
        let listing_of = |vm| state_listing(self.inventory.known_vm(vm, Freshness::Any)?.scale_set.as_ref()?);
        let lists = toolkit::grouped(vms.into_iter().filter_map(|vm| Some((listing_of(vm)?, vm))));
        let is_enough = toolkit::enough_for(detail);
        buffered(lists.iter().map(|(listing, vms)| self.inventory.screen(listing, vms, read, is_enough))).await;
        if detail.needs_nics() {
            self.inventory.screen_nics(&lists.into_values().flatten().collect::<Vec<_>>(), read).await;
        }
    }

    async fn claims_model(&self, set: &ResourceId, read: Read) -> Result<bool> {
        Ok(set.kind() == Some(Kind::VirtualMachineScaleSet)
            && is_flexible(&*self.inventory.scale_set(set, read).await?))
    }

    async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>> {
        let sets = scale_sets::or_no_sets(self.sets(group, read).await)?;
        Ok(sets.iter().filter(|set| set.pools.contains(pool)).map(|set| set.id.clone()).collect())
    }

    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>> {
        toolkit::outcomes_in_order(changes, self.change_pools(changes.to_vec(), write)).await
    }

    fn change_pools<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        self.change_sets(changes, write).flatten_stream().boxed()
    }
}
