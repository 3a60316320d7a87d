//! Keeps the sizes of the scale sets' VMs in memory, since templates need them.

use std::{collections::BTreeSet, time::Duration};

use azure_ccm_arm::{Name, Priority};
use azure_ccm_backoff::Backoff;
use azure_ccm_vmset::{Freshness, Read};
use tokio::time::{Instant, sleep};

use crate::{Autoscaler, group::SCAN_INTERVAL};

/// How soon the groups are looked through for an unknown size. That is soon at the start, when none is known.
const ROUND_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), SCAN_INTERVAL);
const FAILURE_BACKOFF: Backoff = Backoff::new(SCAN_INTERVAL, Duration::from_mins(5));
/// How soon the list is read again for a size that it lacked. Azure may never list a retired size.
const UNLISTED_BACKOFF: Backoff = Backoff::new(Duration::from_mins(10), Duration::from_hours(12));

impl Autoscaler {
    /// Reads the list of sizes whenever a scale set has an unknown size, until the future is dropped.
    pub(crate) async fn watch_sizes(&self) {
        let mut unlisted = BTreeSet::new();
        let mut rereads = 0;
        let mut reread_at = Instant::now();
        let mut rounds = 0;
        loop {
            sleep(ROUND_BACKOFF.delay(rounds)).await;
            rounds = rounds.saturating_add(1);
            let unknown = self.unknown_sizes();
            if !unknown.is_subset(&unlisted) {
                rereads = 0;
            } else if unknown.is_empty() || Instant::now() < reread_at {
                continue;
            }
            let locations: BTreeSet<_> = unknown.iter().map(|(location, _)| location).collect();
            for location in locations {
                self.read_sizes(location).await;
            }
            unlisted = unknown;
            reread_at = Instant::now() + UNLISTED_BACKOFF.delay(rereads);
            rereads = rereads.saturating_add(1);
        }
    }

    /// The region and size of each scale set whose size is not known.
    fn unknown_sizes(&self) -> BTreeSet<(Name, Name)> {
        let inventory = self.0.registry.inventory();
        let sets = self.filter_map_groups(|group| group.azure.group.set.clone());
        let models = sets.iter().map(|set| &set.model);
        models
            .filter(|model| inventory.known_sizes(&model.location).is_none_or(|sizes| sizes.get(&model.size).is_none()))
            .map(|model| (model.location.clone(), model.size.clone()))
            .collect()
    }

    /// Tries until the list has been read.
    async fn read_sizes(&self, location: &Name) {
        let mut retries = 0;
        loop {
            let read = Read::new(Freshness::Since(Instant::now()), Priority::Normal);
            let Err(error) = self.0.registry.inventory().sizes(location, read).await else { return };
            tracing::warn!(%error, "Cannot read the sizes of VMs, so a group may be unable to grow from zero");
            sleep(FAILURE_BACKOFF.delay(retries)).await;
            retries = retries.saturating_add(1);
        }
    }
}
