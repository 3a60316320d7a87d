//! The [`VmSet`] trait, which hides how the kinds of VM differ, and the [`Registry`] that picks one for each machine.
//!
//! This crate knows nothing of Kubernetes, or of which implementations exist. [`toolkit`] has what implementations have
//! in common, and the `conformance` feature has the suite that each must pass.

#[cfg(feature = "conformance")]
pub mod conformance;
mod machine;
mod pace;
mod pool_change;
mod provider_id;
mod registry;
pub mod scaling;
pub mod toolkit;

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Name, Operation, ResourceId, compute::VirtualMachine};
pub use azure_ccm_inventory::{
    Address, Error, Existence, Freshness, PowerStatus, Proof, ProvisioningState, Read, Result, VmAddress,
};
use azure_ccm_inventory::{Inventory, Listing, Vm};
use futures::{StreamExt, stream::FuturesUnordered};

pub use crate::{
    machine::{AddressScope, Detail, Machine, ParentSet, Search},
    pace::{Pace, Pause},
    pool_change::{Pool, PoolChange, PoolOutcome, PoolOutcomes, PoolTarget, Skip, Write},
    provider_id::{InvalidProviderId, ProviderId},
    registry::{Condition, Registry},
};

/// One kind of VM. Every error means "unknown".
#[async_trait]
pub trait VmSet: Send + Sync {
    /// The inventory that this kind reads through. With one, the next four methods need no implementation.
    fn inventory(&self) -> Option<&Inventory> {
        None
    }

    /// Whether the machine exists.
    async fn node_exists_by_provider_id(&self, id: &ProviderId, read: Read) -> Result<Existence> {
        self.inventory().ok_or(NO_INVENTORY)?.existence(id.vm(), read).await
    }

    /// Whether the machine runs.
    async fn power_status(&self, id: &ProviderId, read: Read) -> Result<PowerStatus> {
        Ok(self.inventory().ok_or(NO_INVENTORY)?.vm(id.vm(), read, Vm::tells_state).await?.power)
    }

    /// How the last operation on the machine went.
    async fn provisioning_state(&self, id: &ProviderId, read: Read) -> Result<ProvisioningState> {
        Ok(self.inventory().ok_or(NO_INVENTORY)?.vm(id.vm(), read, Vm::tells_state).await?.provisioning)
    }

    /// The machine's size, place, addresses and pools.
    async fn machine(&self, id: &ProviderId, read: Read) -> Result<Arc<Machine>> {
        toolkit::machine(self.inventory().ok_or(NO_INVENTORY)?, id, read).await.map(Arc::new)
    }

    /// The addresses of the machine's primary NIC. A kind that can tell them for less than a whole
    /// [`machine`](Self::machine) costs implements this method too.
    async fn addresses(&self, id: &ProviderId, _scope: AddressScope, read: Read) -> Result<Vec<Address>> {
        Ok(self.machine(id, read).await?.addresses.clone())
    }

    /// Whether the machine is of this kind. Together with its existence, power status and provisioning state, this must
    /// cost one request at most, and never a list.
    async fn claims(&self, id: &ProviderId, read: Read) -> Result<bool>;

    /// The set that the machine belongs to.
    async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>>;

    /// For each name, the machine in `group` that has that host name. Not finding one proves nothing.
    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        search: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>>;

    /// Announces questions about many machines, so that lists can answer them. `ids` may be of any kind.
    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read);

    /// The list that shows a machine, if the id alone tells that the list of its resource group does not.
    fn own_listing(&self, _id: &ProviderId) -> Option<Listing> {
        None
    }

    /// The paths of the lists that hold the NICs of this kind in `group`, if the group's own list of NICs does not.
    async fn own_nic_lists(&self, _group: &GroupId, _read: Read) -> Result<Vec<ResourceId>> {
        Ok(Vec::new())
    }

    /// Whether a set's model is of this kind.
    async fn claims_model(&self, _set: &ResourceId, _read: Read) -> Result<bool> {
        Ok(false)
    }

    /// The sets of this kind in `group` whose model names `pool`, empty sets included.
    async fn models_in_pool(&self, _pool: &ResourceId, _group: &GroupId, _read: Read) -> Result<Vec<ResourceId>> {
        Ok(Vec::new())
    }

    /// The machines of this kind in `group` whose own document names `pool`. The registry finds those that are in a pool
    /// by a NIC that is a resource of its own.
    async fn machines_in_pool(&self, _pool: &ResourceId, _group: &GroupId, _read: Read) -> Result<Vec<ProviderId>> {
        Ok(Vec::new())
    }

    /// Changes the pools of machines and models that this kind claims, and gives an outcome for each change, in order.
    /// A machine's model joins before the machine does. What is already as asked is not written.
    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>>;

    /// As [`set_pools`](Self::set_pools), but each outcome is given as soon as it is known. By default each change is
    /// made by itself; a kind that can share reads or writes among changes implements this method too.
    fn change_pools<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        let change_one = |change: PoolChange| async move {
            let outcome = self.set_pools(std::slice::from_ref(&change), write).await.pop();
            let outcome = outcome.unwrap_or_else(|| Err(Error::Unclaimed(change.target.id().clone())));
            (change.target, outcome)
        };
        changes.into_iter().map(change_one).collect::<FuturesUnordered<_>>().boxed()
    }

    /// The name of this kind, for people.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>().rsplit("::").next().unwrap_or_default()
    }

    /// How groups of this kind grow and shrink, if they can.
    fn scaling(&self) -> Option<&dyn scaling::Scaling> {
        None
    }

    /// How machines of this kind take data disks, if they can.
    fn data_disks(&self) -> Option<&dyn DataDisks> {
        None
    }
}

const NO_INVENTORY: Error = Error::Unconfigured("this kind of VM implements neither `inventory` nor the method called");

/// Writes a machine's list of data disks.
#[async_trait]
pub trait DataDisks: Send + Sync {
    /// Sends the data disks of `machine` and no other part, provided that the machine is still as it was read. The list
    /// is whole: Azure detaches any disk that is left out.
    async fn write_data_disks(&self, machine: &VirtualMachine, call: &Call) -> Result<Operation>;
}
