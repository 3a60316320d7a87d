//! Keeps the groups in memory fresh.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering,
    time::Duration,
};

use azure_ccm_arm::{Call, Error as AzureError, Name, Priority};
use azure_ccm_backoff::Backoff;
use azure_ccm_inventory::buffered;
use azure_ccm_vmset::{Error, Freshness, Read, Result};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    Autoscaler,
    group::{GroupRef, KindIndex, ListReason, NodeGroup, SCAN_INTERVAL},
};

const GROUP_LIST_PERIOD: Duration = Duration::from_mins(1);
/// How soon the groups are listed again while no list has succeeded.
const FIRST_LIST_BACKOFF: Backoff = Backoff::new(SCAN_INTERVAL, GROUP_LIST_PERIOD);

impl Autoscaler {
    /// Reads Azure until the future is dropped: the groups once a minute, and the instances of each group while it is
    /// changing or when their TTL is up. While reads fail, the old answers stand.
    pub async fn watch(&self) {
        tokio::join!(self.watch_groups(), self.watch_members(), self.watch_sizes());
    }

    async fn watch_groups(&self) {
        let mut warned_of = BTreeSet::new();
        let mut lists: u32 = 0;
        loop {
            let began = Instant::now();
            match self.find_groups(began).await {
                Ok(found) => self.replace_groups(found, began, &mut warned_of),
                Err(error) => tracing::warn!(%error, "Cannot list the node groups; what was known stands"),
            }
            self.0.wake.notify_one();
            let has_groups = self.0.groups.lock().is_some();
            sleep_until(began + if has_groups { GROUP_LIST_PERIOD } else { FIRST_LIST_BACKOFF.delay(lists) }).await;
            lists = lists.saturating_add(1);
        }
    }

    /// Everything in the resource group that can be scaled, by name.
    async fn find_groups(&self, began: Instant) -> Result<BTreeMap<Name, GroupRef>> {
        let settings = &self.0.settings;
        let read = Read::new(Freshness::Since(began), Priority::Normal);
        let mut found = BTreeMap::new();
        for (index, kind) in self.0.registry.kinds().enumerate() {
            let Some(scaling) = kind.scaling() else { continue };
            let names: Vec<_> = settings.discovery.names().filter(|name| !found.contains_key(*name)).cloned().collect();
            for group in scaling.groups(&settings.resource_group, &names, read).await? {
                found.insert(group.name.clone(), GroupRef { kind: KindIndex(index), group });
            }
        }
        // A list can leave out what exists, so a known set that is not in the list is asked for by name.
        let is_unlisted = |known: &NodeGroup| known.is_scale_set() && !found.contains_key(&known.azure.group.name);
        for GroupRef { kind, group } in self.filter_map_groups(|known| is_unlisted(known).then(|| known.azure.clone()))
        {
            if let Some(group) = self.scaling(kind)?.current(&group, &read.call()).await? {
                found.insert(group.name.clone(), GroupRef { kind, group });
            }
        }
        Ok(found)
    }

    /// Keeps those of `found` that are node groups. Each name is warned of once.
    fn replace_groups(&self, found: BTreeMap<Name, GroupRef>, read_at: Instant, warned_of: &mut BTreeSet<Name>) {
        let settings = &self.0.settings;
        for name in settings.discovery.names() {
            if !found.contains_key(name) && warned_of.insert(name.clone()) {
                tracing::warn!(group = %name, place = %settings.resource_group, "No scale set or agent pool has this name");
            }
        }
        let mut groups = self.0.groups.lock();
        let mut previous = groups.take().unwrap_or_default();
        let groups = groups.insert(BTreeMap::new());
        for (name, azure) in found {
            let limits = match settings.discovery.limits(&name, azure.group.set.as_ref().map(|set| &set.tags)) {
                Ok(Some(limits)) if azure.group.set.is_some() => limits,
                // An agent pool is known by its VMs, and would be lost with the last.
                Ok(Some(limits)) => (*limits.start()).max(1)..=(*limits.end()).max(1),
                Err(error) if warned_of.insert(name.clone()) => {
                    tracing::warn!(group = %name, %error, "The set is no node group until it has the tags min and max");
                    continue;
                }
                Ok(None) | Err(_) => continue,
            };
            let group = match previous.remove(&name) {
                Some(mut known) if known.azure.kind == azure.kind => {
                    known.update(azure.group, read_at);
                    known.limits = limits;
                    known
                }
                _ => NodeGroup::new(azure, limits, read_at),
            };
            groups.insert(name, group);
        }
    }

    async fn watch_members(&self) {
        // The next round repeats a read that has failed.
        let call = Call::new(Priority::Normal).max_queue_wait(SCAN_INTERVAL).once();
        loop {
            timeout(SCAN_INTERVAL, self.0.wake.notified()).await.ok();

            let stale = self.filter_map_groups(|group| group.needs_reading().then(|| group.azure.clone()));
            let reads = buffered(stale.iter().map(|azure| self.read_group(azure, &call))).await;

            let began = Instant::now();
            let ttl = self.0.settings.members_ttl;
            let due =
                self.filter_map_groups(|group| group.list_reason(ttl).map(|reason| (group.azure.clone(), reason)));
            let lists = buffered(due.into_iter().map(|(azure, reason)| self.list_members(azure, reason, began))).await;

            let read_error = reads.into_iter().find_map(Result::err);
            if let Some(error) = read_error.or_else(|| lists.into_iter().find_map(Result::err)) {
                tracing::warn!(%error, "Cannot read some node groups; what was known stands");
            }
            if self.0.groups.lock().as_ref().is_some_and(|groups| groups.values().all(NodeGroup::is_loaded)) {
                self.0.is_loaded.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Reads a group as it is now, and remembers that.
    pub(crate) async fn read_group(&self, azure: &GroupRef, call: &Call) -> Result<GroupRef> {
        let began = Instant::now();
        let found = self.scaling(azure.kind)?.current(&azure.group, call).await?;
        let group = found.ok_or_else(|| Error::NotShown(azure.group.scale_set_id()))?;
        self.edit_group(&azure.group.name, |known| known.update(group.clone(), began));
        Ok(GroupRef { kind: azure.kind, group })
    }

    /// Lists a group's members, and remembers them. Groups with the same `began` can share a list.
    pub(crate) async fn list_members(&self, azure: GroupRef, reason: ListReason, began: Instant) -> Result<()> {
        let read = match reason {
            ListReason::First | ListReason::Changing => Read::new(Freshness::Since(began), Priority::Normal),
            ListReason::Expired => {
                let since = began.checked_sub(GROUP_LIST_PERIOD).unwrap_or(began);
                Read::new(Freshness::Since(since), Priority::Background)
            }
        };
        let is_changing = reason == ListReason::Changing;
        let listed = if azure.group.capacity == 0 && !is_changing {
            Ok(Vec::new())
        } else {
            self.scaling(azure.kind)?.members(&azure.group, is_changing, read).await
        };
        self.edit_group(&azure.group.name, |known| match &listed {
            Ok(vms) => known.update_members(vms, began),
            Err(Error::Azure(AzureError::Throttled { .. })) => {}
            Err(_) => known.note_failed_list(),
        });
        listed.map(drop)
    }
}
