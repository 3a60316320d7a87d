//! A keyed cache in which every read says how fresh its answer must be.
//!
//! It fills on demand, makes one fetch for concurrent misses of a key, remembers absence and failure briefly,
//! serves old values while the source throttles, and forgets keys that nobody asks for.
//! It knows nothing of Azure or Kubernetes.

mod cache;
mod entry;
mod failure;
mod policy;
mod snapshot;
mod usage;

pub use cache::{Cache, Mark};
pub use policy::{FetchError, Freshness, Policy};
pub use snapshot::Snapshot;
pub use usage::Usage;
