//! Keeps the groups in memory fresh.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use azure_ccm_arm::{Call, Name, Priority};
use azure_ccm_inventory::buffered;
use azure_ccm_vmset::{
    Error, Freshness, Read, Result,
    scaling::{Group, Scaling},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Autoscaler,
    group::{NodeGroup, TICK},
};

const LIST_PERIOD: Duration = Duration::from_mins(1);

impl Autoscaler {
    /// Reads Azure for as long as it runs: the groups once a minute, and the instances of each while it is changing or when
    /// their time is up. While that fails, the old answers stand.
    pub async fn watch(&self) {
        tokio::join!(self.watch_groups(), self.watch_members(), self.read_sizes());
    }

    pub(crate) fn kind(&self, index: usize) -> Result<&dyn Scaling> {
        self.0
            .registry
            .kinds()
            .nth(index)
            .and_then(|kind| kind.scaling())
            .ok_or(Error::Unconfigured("this kind of VM cannot be scaled"))
    }

    fn each<T>(&self, pick: impl FnMut(&NodeGroup) -> Option<T>) -> Vec<T> {
        self.0.groups.lock().iter().flat_map(BTreeMap::values).filter_map(pick).collect()
    }

    pub(crate) fn edit<T>(&self, name: &Name, edit: impl FnOnce(&mut NodeGroup) -> T) -> Option<T> {
        self.0.groups.lock().as_mut()?.get_mut(name).map(edit)
    }

    async fn watch_groups(&self) {
        let mut warned = BTreeSet::new();
        loop {
            let began = Instant::now();
            let pause = match self.list_groups(began, &mut warned).await {
                Ok(()) => LIST_PERIOD,
                Err(error) => {
                    tracing::warn!(%error, "Cannot list the node groups; what was known stands");
                    if self.0.groups.lock().is_some() { LIST_PERIOD } else { TICK }
                }
            };
            self.0.wake.notify_one();
            tokio::time::sleep_until(began + pause).await;
        }
    }

    async fn list_groups(&self, began: Instant, warned: &mut BTreeSet<Name>) -> Result<()> {
        let (settings, read) = (&self.0.settings, Read::new(Freshness::Since(began), Priority::Normal));
        let mut found = BTreeMap::new();
        for (index, kind) in self
            .0
            .registry
            .kinds()
            .enumerate()
            .filter_map(|(index, kind)| Some((index, kind.scaling()?)))
            .collect::<Vec<_>>()
        {
            let sought: Vec<_> =
                settings.discovery.names().filter(|name| !found.contains_key(*name)).cloned().collect();
            found.extend(
                kind.groups(&settings.place, &sought, read)
                    .await?
                    .into_iter()
                    .map(|group| (group.name.clone(), (index, group))),
            );
        }
        // A list can leave out what exists, so a set that is not in it is asked for by name.
        for (index, group) in self.each(|known| {
            (known.group.set.is_some() && !found.contains_key(&known.group.name))
                .then(|| (known.kind, known.group.clone()))
        }) {
            found.extend(
                self.kind(index)?
                    .current(&group, &read.call())
                    .await?
                    .map(|group| (group.name.clone(), (index, group))),
            );
        }
        for name in
            settings.discovery.names().filter(|name| !found.contains_key(*name) && warned.insert((*name).clone()))
        {
            tracing::warn!(group = %name, place = %settings.place, "No scale set or agent pool has this name");
        }
        let mut groups = self.0.groups.lock();
        let mut before = groups.take().unwrap_or_default();
        let mut after = BTreeMap::new();
        for (name, (kind, group)) in found {
            let limits = match settings.discovery.limits(&name, group.set.as_ref().map(|set| &set.tags)) {
                // A pool is known by its VMs, and would be lost with the last.
                Some(Ok(limits)) if group.set.is_none() => (*limits.start()).max(1)..=(*limits.end()).max(1),
                Some(Ok(limits)) => limits,
                Some(Err(error)) if warned.insert(name.clone()) => {
                    tracing::warn!(group = %name, %error, "The set is no node group until it has the tags min and max");
                    continue;
                }
                _ => continue,
            };
            let mut known = before
                .remove(&name)
                .filter(|known| known.kind == kind)
                .unwrap_or_else(|| NodeGroup::new(kind, group.clone(), limits.clone(), began));
            known.update(group, began);
            known.limits = limits;
            after.insert(name, known);
        }
        *groups = Some(after);
        Ok(())
    }

    async fn watch_members(&self) {
        loop {
            timeout(TICK, self.0.wake.notified()).await.ok();
            let ended = self
                .each(|known| (known.needs_reading && known.pending == 0).then(|| (known.kind, known.group.clone())));
            let mut outcomes = buffered(ended.into_iter().map(|(kind, group)| async move {
                self.read_group(kind, &group, &Call::new(Priority::Normal).max_queue_wait(TICK)).await.map(drop)
            }))
            .await;
            let began = Instant::now();
            let due = self.each(|known| {
                known
                    .needs_listing(self.0.settings.members_ttl)
                    .then(|| (known.kind, known.group.clone(), known.is_changing(), known.members.is_none()))
            });
            outcomes.extend(
                buffered(due.into_iter().map(|(kind, group, is_changing, is_new)| {
                    self.list_members(kind, group, is_changing, is_new, began)
                }))
                .await,
            );
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                tracing::warn!(%error, "Cannot read some node groups; what was known stands");
            }
            self.0.is_loaded.fetch_or(
                self.0
                    .groups
                    .lock()
                    .as_ref()
                    .is_some_and(|groups| groups.values().all(|known| known.members.is_some() || known.has_failed)),
                std::sync::atomic::Ordering::Relaxed,
            );
        }
    }

    /// The group as it is now.
    pub(crate) async fn read_group(&self, kind: usize, group: &Group, call: &Call) -> Result<Group> {
        let began = Instant::now();
        let found = self.kind(kind)?.current(group, call).await?;
        let found = found.ok_or_else(|| Error::NotShown(group.scale_set_id()))?;
        self.edit(&group.name, |known| known.update(found.clone(), began));
        Ok(found)
    }

    pub(crate) async fn list_members(
        &self,
        kind: usize,
        group: Group,
        is_changing: bool,
        is_new: bool,
        began: Instant,
    ) -> Result<()> {
        // Groups at rest can share a list of the last minute, and an empty one needs none.
        let since = if is_changing || is_new { began } else { began.checked_sub(LIST_PERIOD).unwrap_or(began) };
        let read = Read::new(
            Freshness::Since(since),
            if is_changing || is_new { Priority::Normal } else { Priority::Background },
        );
        let listed = if group.capacity == 0 && !is_changing {
            Ok(Vec::new())
        } else {
            self.kind(kind)?.members(&group, is_changing, read).await
        };
        self.edit(&group.name, |known| match &listed {
            Ok(vms) => known.take_members(vms, began),
            Err(error) => known.has_failed |= !matches!(error, Error::Azure(azure_ccm_arm::Error::Throttled { .. })),
        });
        listed.map(drop)
    }

    async fn read_sizes(&self) {
        let mut pause = Duration::from_millis(100);
        loop {
            sleep(pause).await;
            let Some(location) = self.each(|known| Some(known.group.set.as_ref()?.model.location.clone())).pop() else {
                pause = (pause * 2).min(TICK);
                continue;
            };
            match self.0.registry.inventory().sizes(&location, Read::new(Freshness::Any, Priority::Normal)).await {
                Ok(_) => return,
                Err(error) => {
                    tracing::warn!(%error, "Cannot read the sizes of VMs, so no group can grow from zero yet")
                }
            }
            pause = (pause * 2).clamp(TICK, 5 * LIST_PERIOD);
        }
    }
}
