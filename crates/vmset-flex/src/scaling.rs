//! Flexible sets as node groups.

use std::sync::Arc;

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Name};
use azure_ccm_inventory::{Listing, Vm};
use azure_ccm_vmset::{
    Error, ProviderId, Read, Result,
    scaling::{Group, Pending, Scaling},
    toolkit::scale_sets,
};

use crate::{Flex, set_of};

#[async_trait]
impl Scaling for Flex {
    async fn groups(&self, place: &GroupId, _: &[Name], read: Read) -> Result<Vec<Group>> {
        scale_sets::groups(&self.inventory, place, true, read).await
    }

    async fn current(&self, group: &Group, call: &Call) -> Result<Option<Group>> {
        scale_sets::current(&self.inventory, group, call).await
    }

    async fn members(&self, group: &Group, is_changing: bool, read: Read) -> Result<Vec<Arc<Vm>>> {
        let set = scale_sets::id(group);
        let listing = if is_changing { Listing::FlexibleSet(set.clone()) } else { Listing::Group(group.place.clone()) };
        if !self.inventory.may_list(&listing) {
            return Err(Error::Unconfigured(
                "disableAvailabilitySetNodes hides the VMs of Flexible sets; set enableVmssFlexNodes",
            ));
        }
        Ok(self
            .inventory
            .list_vms(&listing, read)
            .await?
            .iter()
            .filter(|vm| set_of(vm).as_ref() == Some(&set))
            .cloned()
            .collect())
    }

    async fn grow(&self, group: &Group, count: u32, call: &Call) -> Result<Pending> {
        scale_sets::grow(&self.inventory, group, count, call).await
    }

    async fn remove(&self, group: &Group, machines: &[ProviderId], force: bool, call: &Call) -> Result<Pending> {
        scale_sets::remove(&self.inventory, group, machines, force, call).await
    }
}
