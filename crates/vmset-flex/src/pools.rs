//! Writing the pools of Flexible sets: each set's model, and then the NICs of its VMs.

use std::collections::BTreeMap;

use azure_ccm_arm::ResourceId;
use azure_ccm_inventory::buffered;
use azure_ccm_vmset::{Error, PoolChange, PoolOutcomes, PoolTarget, Read, Result, Write, toolkit};
use futures::{
    StreamExt,
    stream::{self, SelectAll},
};

use crate::Flex;

impl Flex {
    /// Changes the sets side by side.
    pub(crate) async fn change_sets<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        let read = write.fresh_read();
        let sets = buffered(changes.iter().map(|change| self.set_of_target(&change.target, read))).await;
        // One list of the resource group's NICs serves all its sets.
        let targets: Vec<_> = changes.iter().map(|change| change.target.id()).collect();
        self.inventory.screen_nics(&targets, read).await;

        let mut by_set = BTreeMap::<ResourceId, Vec<PoolChange>>::new();
        let mut failed = Vec::new();
        for (change, set) in changes.into_iter().zip(sets) {
            match set {
                Ok(set) => by_set.entry(set).or_default().push(change),
                Err(error) => failed.push((change.target, Err(error))),
            }
        }
        let mut outcomes = SelectAll::new();
        outcomes.push(stream::iter(failed).boxed());
        for (set, changes) in by_set {
            let change_nics = move |changes| toolkit::change_interface_pools(&self.inventory, changes, read, write);
            outcomes.push(self.models.change_model_then_machines(set, changes, None, read, write, change_nics));
        }
        outcomes.boxed()
    }

    async fn set_of_target(&self, target: &PoolTarget, read: Read) -> Result<ResourceId> {
        match target {
            PoolTarget::Machine(id) => {
                self.set_of(id.vm(), read).await?.ok_or_else(|| Error::NotShown(id.vm().clone()))
            }
            model => Ok(model.id().clone()),
        }
    }
}
