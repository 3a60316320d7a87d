//! The [`VmSet`] trait, which hides how the kinds of VM differ, and the [`Registry`] that picks one for each machine.
//!
//! It knows nothing of Kubernetes, or of which implementations exist. [`toolkit`] has what they have in common, and the
//! `conformance` feature has the suite that each must pass.

#[cfg(feature = "conformance")]
pub mod conformance;
mod provider_id;
mod registry;
pub mod scaling;
pub mod toolkit;
mod vocabulary;

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Name, Operation, ResourceId, compute::VirtualMachine};
pub use azure_ccm_inventory::{
    Address, Error, Existence, Freshness, PowerStatus, Proof, ProvisioningState, Read, Result,
};

pub use crate::{
    provider_id::{InvalidProviderId, ProviderId},
    registry::{Condition, Registry},
    vocabulary::{
        Detail, Machine, Pace, ParentSet, Pause, Pool, PoolChange, PoolOutcome, PoolTarget, Search, Skip, Write,
    },
};

/// One kind of VM. Every error means "unknown".
#[async_trait]
pub trait VmSet: Send + Sync {
    /// Whether the machine is of this kind. With the three questions after it, this must cost one request at most, and
    /// never a list.
    async fn claims(&self, id: &ProviderId, read: Read) -> Result<bool>;

    /// Whether the machine exists.
    async fn node_exists_by_provider_id(&self, id: &ProviderId, read: Read) -> Result<Existence>;

    /// Whether it runs.
    async fn power_status(&self, id: &ProviderId, read: Read) -> Result<PowerStatus>;

    /// How the last operation on it went.
    async fn provisioning_state(&self, id: &ProviderId, read: Read) -> Result<ProvisioningState>;

    /// Its size, place, addresses and pools.
    async fn machine(&self, id: &ProviderId, read: Read) -> Result<Arc<Machine>>;

    /// The set that it belongs to.
    async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>>;

    /// For each name, the machine in `group` that has it as its host name. Not finding one proves nothing.
    async fn find_by_node_names(
        &self,
        names: &[Name],
        group: &GroupId,
        search: Search,
        read: Read,
    ) -> Vec<Result<Option<ProviderId>>>;

    /// Announces questions about many machines, so that lists can answer them. `ids` may be of any kind.
    async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read);

    /// The sets of this kind in `group` whose model names `pool`, empty sets included.
    async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>>;

    /// Whether a set's model is of this kind.
    async fn claims_model(&self, set: &ResourceId, read: Read) -> Result<bool>;

    /// Changes the pools of machines and models that it claims, and gives an outcome for each change. A machine's model
    /// joins before the machine does. What is already as asked is not written.
    async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>>;

    /// What people call this kind.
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

/// Writes a machine's list of data disks.
#[async_trait]
pub trait DataDisks: Send + Sync {
    /// Sends the data disks of `machine`, and nothing else of it, if it is still as it was read. The list is whole: Azure
    /// detaches any disk that is left out.
    async fn write_data_disks(&self, machine: &VirtualMachine, call: &Call) -> Result<Operation>;
}
