//! Flexible sets as node groups.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use azure_ccm_arm::{Call, GroupId, Name};
use azure_ccm_inventory::{Listing, Vm};
use azure_ccm_vmset::{
    Error, ProviderId, Read, Result,
    scaling::{Group, Pending, Scaling},
    toolkit::scale_sets,
};

use crate::{Flex, model_listing, state_listing};

#[async_trait]
impl Scaling for Flex {
    async fn groups(&self, resource_group: &GroupId, _: &[Name], read: Read) -> Result<Vec<Group>> {
        Ok(self.sets(resource_group, read).await?.into_iter().filter_map(scale_sets::as_group).collect())
    }

    async fn current(&self, group: &Group, call: &Call) -> Result<Option<Group>> {
        scale_sets::current(&self.inventory, group, call).await
    }

    async fn members(&self, group: &Group, is_changing: bool, read: Read) -> Result<Vec<Arc<Vm>>> {
        let set = group.scale_set_id();
        let whole_group = Listing::Group(group.resource_group.clone());
        if !self.inventory.may_list(&whole_group) {
            return Err(Error::Unconfigured(
                "disableAvailabilitySetNodes hides the VMs of Flexible sets; set enableVmssFlexNodes",
            ));
        }
        if !is_changing {
            let vms = self.inventory.list_vms(&whole_group, read).await?;
            return Ok(vms.iter().filter(|vm| vm.scale_set.as_ref() == Some(&set)).cloned().collect());
        }

        let unclaimed = || Error::Unclaimed(set.clone());
        let models = self.inventory.list_vms(&model_listing(&set).ok_or_else(unclaimed)?, read).await?;
        let states = self.inventory.list_vms(&state_listing(&set).ok_or_else(unclaimed)?, read).await?;
        let states: HashMap<_, _> = states.iter().map(|vm| (&vm.id, vm)).collect();
        Ok(models.iter().map(|vm| Arc::clone(states.get(&vm.id).unwrap_or(&vm))).collect())
    }

    async fn grow(&self, group: &Group, count: u32, call: &Call) -> Result<Pending> {
        scale_sets::grow(&self.inventory, group, count, call).await
    }

    async fn remove(&self, group: &Group, machines: &[ProviderId], force: bool, call: &Call) -> Result<Pending> {
        scale_sets::remove(&self.inventory, group, machines, force, call).await
    }
}
