//! Finds out how many routes a table takes, and which routes Azure refuses on their own.
//!
//! Azure's limit has changed over time, and the error code for it is not documented. So a refused batch is halved until
//! one fits. When a single route is refused, another Node's is tried in its place, which tells a full table from a bad route.

use std::time::Duration;

use azure_ccm_backoff::Backoff;
use tokio::time::Instant;

/// How long a refusal is believed. Locks are lifted and limits are raised, so none is believed for ever.
const REFUSAL_LIFETIME: Backoff = Backoff::new(Duration::from_secs(30), Duration::from_mins(30));

/// What Azure's refusals to grow the table have shown.
#[derive(Debug, Default)]
pub(super) struct Capacity {
    last_refusal: Option<Refusal>,
    /// How many times in a row a refusal has expired and then been repeated.
    expirations: u32,
    /// The smallest number of routes that was refused.
    refused_size: Option<usize>,
    /// A Node whose route was refused on its own, while another Node's is tried in its place.
    suspect: Option<String>,
    is_full: bool,
    /// Nodes whose routes Azure refuses although the table has room.
    refused_nodes: Vec<String>,
}

#[derive(Debug)]
struct Refusal {
    reason: String,
    expires: Instant,
}

impl Capacity {
    /// Forgets all that was learnt if the last refusal has expired. Call it once at the start of each sync.
    pub(super) fn expire(&mut self) {
        match self.retries_at() {
            None => self.expirations = 0,
            Some(expires) if expires <= Instant::now() => {
                *self = Self { expirations: self.expirations.saturating_add(1), ..Self::default() };
            }
            Some(_) => {}
        }
    }

    /// When the refused routes are worth trying again.
    pub(super) fn retries_at(&self) -> Option<Instant> {
        self.last_refusal.as_ref().map(|refusal| refusal.expires)
    }

    /// Azure's error at the last refusal.
    pub(super) fn reason(&self) -> &str {
        self.last_refusal.as_ref().map_or("", |refusal| &refusal.reason)
    }

    /// The number of routes to which a table of `size` routes may grow in the next write.
    pub(super) fn next_limit(&self, size: usize) -> usize {
        match self.refused_size {
            None => usize::MAX,
            Some(_) if self.suspect.is_some() => size + 1,
            Some(refused_size) => size.max((size + refused_size) / 2),
        }
    }

    /// The Nodes to leave out of the next write.
    pub(super) fn skipped_nodes(&self) -> impl Iterator<Item = &String> {
        self.refused_nodes.iter().chain(&self.suspect)
    }

    /// Records that Azure refused to grow the table from `size` to `wanted_size` routes, the last of them for `node`.
    pub(super) fn record_refusal(&mut self, size: usize, wanted_size: usize, node: &str, reason: String) {
        let expires = Instant::now() + REFUSAL_LIFETIME.delay(self.expirations);
        self.last_refusal = Some(Refusal { reason, expires });
        self.refused_size = Some(wanted_size);
        if self.suspect.take().is_some() {
            self.is_full = true;
        } else if wanted_size == size + 1 && !self.is_full {
            self.suspect = Some(node.to_owned());
        }
    }

    /// Records that Azure let the table grow.
    pub(super) fn record_growth(&mut self) {
        if let Some(suspect) = self.suspect.take() {
            self.refused_nodes.push(suspect);
            self.refused_size = None;
        }
    }
}
