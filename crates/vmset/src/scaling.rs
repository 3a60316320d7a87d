//! Groups of machines that grow and shrink.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Kind, Name, ResourceId};
pub use azure_ccm_inventory::{Model, ScaleSet, Vm};
use futures::future::BoxFuture;

use crate::{ProviderId, Read, Result};

/// A scale set or an agent pool, as it was read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    /// The resource group that holds its machines.
    pub resource_group: GroupId,
    /// The name of the scale set or agent pool.
    pub name: Name,
    /// How many machines it is meant to have.
    pub capacity: u32,
    /// The scale set, if it is one. A group that is not has no tags and no model, its capacity is a count of its members,
    /// and it takes one change at a time.
    pub set: Option<Arc<ScaleSet>>,
}

impl Group {
    /// A group of `capacity` machines. `set` is `None` for an agent pool.
    pub fn new(resource_group: GroupId, name: Name, capacity: u32, set: Option<Arc<ScaleSet>>) -> Self {
        Self { resource_group, name, capacity, set }
    }

    /// The id that the group has if it is a scale set.
    pub fn scale_set_id(&self) -> ResourceId {
        self.resource_group.resource(Kind::VirtualMachineScaleSet, &self.name)
    }

    /// Whether a VM's own record shows it to be a member.
    pub fn has_vm(&self, vm: &Vm) -> bool {
        match &self.set {
            Some(set) => vm.id.is_within(&set.id) || vm.scale_set.as_ref() == Some(&set.id),
            None => vm.is_in_agent_pool(&self.name),
        }
    }
}

/// The rest of a change that Azure has accepted.
pub type Pending = BoxFuture<'static, Result<()>>;

/// Holds up writes to the machines of a group until it is dropped.
pub type MemberWritePause = Box<dyn Send>;

/// How groups of one kind are read and changed.
#[async_trait]
pub trait Scaling: Send + Sync {
    /// The groups in a resource group. A kind whose groups can be found only by name gives those in `names`.
    async fn groups(&self, resource_group: &GroupId, names: &[Name], read: Read) -> Result<Vec<Group>>;

    /// One group as it is now. `None` if it is gone.
    async fn current(&self, group: &Group, call: &Call) -> Result<Option<Group>>;

    /// A group's machines. Unless the group `is_changing`, a list that serves many groups will do, even one without
    /// power states.
    async fn members(&self, group: &Group, is_changing: bool, read: Read) -> Result<Vec<Arc<Vm>>>;

    /// Adds machines to a group, if it is still as [`current`](Self::current) gave it. There is no way to ask for fewer.
    async fn grow(&self, group: &Group, count: u32, call: &Call) -> Result<Pending>;

    /// Holds up this process's pool changes of the group's machines, if each of those makes [`grow`](Self::grow) fail.
    async fn pause_member_writes(&self, _group: &Group) -> Option<MemberWritePause> {
        None
    }

    /// Deletes exactly these machines of a group, and lowers its capacity with them.
    async fn remove(&self, group: &Group, machines: &[ProviderId], force: bool, call: &Call) -> Result<Pending>;
}
