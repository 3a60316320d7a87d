//! Scale sets of both modes: one list for each group.

use std::sync::Arc;

use azure_ccm_arm::{GroupId, Kind, ResourceId, compute};

use crate::{Error, Inventory, Read, Result, ScaleSet};

impl Inventory {
    /// The scale sets that a group's list shows, each of which is then known by its id.
    pub async fn scale_sets(&self, group: &GroupId, read: Read) -> Result<Arc<Vec<Arc<ScaleSet>>>> {
        let fetch = || async {
            let mark = self.scale_sets.mark();
            let keep = |document: compute::ScaleSet| {
                let set = Arc::new(ScaleSet::from(document));
                self.scale_sets.fill(&set.id, Arc::clone(&set), mark);
                set.id.group().is_some().then_some(set)
            };
            Ok(Some(self.client.list(group.collection(Kind::VirtualMachineScaleSet), &read.list_call(), keep).await?))
        };
        Ok(self.scale_set_lists.get(group, read.freshness, fetch).await?.value.unwrap_or_default())
    }

    /// One scale set: from its group's list, or by a GET if that fails or lacks it.
    pub async fn scale_set(&self, id: &ResourceId, read: Read) -> Result<Arc<ScaleSet>> {
        if self.scale_sets.peek(id, read.freshness).is_none()
            && let Some(group) = id.group()
            && let Ok(listed) = self.scale_sets(&group, read).await
            && let Some(set) = listed.iter().find(|set| set.id == *id)
        {
            return Ok(Arc::clone(set));
        }
        let fetch = || async { Ok(self.client.find::<compute::ScaleSet>(id, &read.call()).await?.map(ScaleSet::from)) };
        self.scale_sets.get(id, read.freshness, fetch).await?.value.ok_or_else(|| Error::NotShown(id.clone()))
    }
}
