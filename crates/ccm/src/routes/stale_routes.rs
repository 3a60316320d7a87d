//! Looks for evidence against routes that match no Node, in the background, so that no new route waits for the search.
//!
//! Such routes are those of Nodes that went while no controller was watching, of Nodes that have yet to register again, and
//! of other clusters.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use azure_ccm_arm::Error;
use azure_ccm_backoff::Backoff;
use azure_ccm_routes::table::{AddressSearch, UnusedAddress};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

/// A VM that is being deleted keeps its address for a minute or so. Another cluster's VMs keep theirs for good.
const SEARCH_BACKOFF: Backoff = Backoff::new(Duration::from_secs(15), Duration::from_mins(10));

#[derive(Default)]
pub(super) struct StaleRouteCheck {
    /// Holds at most one search, which is aborted when the controller stops.
    running: JoinSet<Result<Vec<UnusedAddress>, Error>>,
    /// The next hops that the last search was for.
    searched: BTreeSet<IpAddr>,
    /// How many searches have run since a new next hop turned up.
    searches: u32,
    next_search_at: Option<Instant>,
    evidence: Vec<UnusedAddress>,
}

impl StaleRouteCheck {
    /// What the last search found, until a sync has used it.
    pub(super) fn evidence(&mut self) -> Vec<UnusedAddress> {
        if let Some(Ok(outcome)) = self.running.try_join_next() {
            self.finish(outcome);
        }
        self.evidence.clone()
    }

    /// Takes the next hops that a successful sync left unexplained, and starts a search if one is due.
    pub(super) fn after_sync(&mut self, unexplained: &BTreeSet<IpAddr>, new_search: impl FnOnce() -> AddressSearch) {
        self.evidence.clear();
        if unexplained.is_empty() {
            *self = Self::default();
            return;
        }
        if !self.running.is_empty() {
            return;
        }
        if !unexplained.is_subset(&self.searched) {
            self.searches = 0;
            tracing::info!(
                next_hops = unexplained.len(),
                "Some routes match no Node. Each stays while a VM has its next hop"
            );
        } else if self.next_search_at.is_some_and(|time| time > Instant::now()) {
            return;
        }
        self.searched.clone_from(unexplained);
        let search = new_search();
        let addresses = unexplained.clone();
        self.running.spawn(async move { search.find_unused(addresses).await });
    }

    /// Waits until a search has ended or the next one is due. Cancelling this loses nothing.
    pub(super) async fn needs_sync(&mut self) {
        match (self.running.join_next().await, self.next_search_at) {
            (Some(outcome), _) => self.finish(outcome.unwrap_or_else(|_| Ok(Vec::new()))),
            (None, Some(time)) => sleep_until(time).await,
            (None, None) => std::future::pending().await,
        }
    }

    fn finish(&mut self, outcome: Result<Vec<UnusedAddress>, Error>) {
        match outcome {
            Ok(unused) => self.evidence = unused,
            Err(error) => {
                tracing::warn!(%error, "Cannot tell whether routes that match no Node are in use, so they stay")
            }
        }
        self.next_search_at = Some(Instant::now() + SEARCH_BACKOFF.delay(self.searches));
        self.searches += 1;
    }
}
