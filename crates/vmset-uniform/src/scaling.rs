//! Uniform sets as node groups.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Name};
use azure_ccm_inventory::Vm;
use azure_ccm_vmset::{
    ProviderId, Read, Result,
    scaling::{Group, MemberWritePause, Pending, Scaling},
    toolkit::scale_sets,
};

use crate::Uniform;

#[async_trait]
impl Scaling for Uniform {
    async fn groups(&self, resource_group: &GroupId, _: &[Name], read: Read) -> Result<Vec<Group>> {
        Ok(self.sets(resource_group, read).await?.into_iter().filter_map(scale_sets::as_group).collect())
    }

    async fn current(&self, group: &Group, call: &Call) -> Result<Option<Group>> {
        scale_sets::current(&self.inventory, group, call).await
    }

    async fn members(&self, group: &Group, _: bool, read: Read) -> Result<Vec<Arc<Vm>>> {
        Ok(self.inventory.list_vms(&self.listing(&group.scale_set_id()), read).await?.to_vec())
    }

    async fn grow(&self, group: &Group, count: u32, call: &Call) -> Result<Pending> {
        scale_sets::grow(&self.inventory, group, count, call).await
    }

    /// The write of an instance changes the ETag of its set.
    async fn pause_member_writes(&self, group: &Group) -> Option<MemberWritePause> {
        Some(self.pools.pause(&group.scale_set_id()).await)
    }

    async fn remove(&self, group: &Group, machines: &[ProviderId], force: bool, call: &Call) -> Result<Pending> {
        scale_sets::remove(&self.inventory, group, machines, force, call).await
    }
}
