//! The answer to a read.

use std::sync::Arc;

use tokio::time::Instant;

/// The answer to a read. Later writes to the cache do not change it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Snapshot<V> {
    /// `None` if the source said that there is no such thing.
    pub value: Option<Arc<V>>,
    /// When the fetch began: the answer was true at some moment since.
    pub read_at: Instant,
    /// The answer has outlived its time, and is served because the source is throttling.
    pub stale: bool,
}

impl<V> Snapshot<V> {
    pub(crate) fn new(value: Option<Arc<V>>, read_at: Instant) -> Self {
        Self { value, read_at, stale: false }
    }
}

impl<V> Clone for Snapshot<V> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), read_at: self.read_at, stale: self.stale }
    }
}
