//! What a caller says about a request.

use std::{sync::Arc, time::Duration};

use crate::{Etag, ResourceId};

/// Who goes first when the budget is short. Waiting raises a caller's rank, so none starves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Priority {
    /// Traffic is being lost until this is done. It may use up a bucket.
    Urgent,
    /// Someone is waiting for this.
    Normal,
    /// Asking after machines that seem unwell. All such reads together take at most a third of a bucket.
    Lifecycle,
    /// Nobody is waiting. It stops early, leaving a reserve to the others and to other clients.
    Background,
}

/// How urgent a request is, how long it may take, and why it is made. One value can serve many requests.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) priority: Priority,
    pub(crate) timeout: Duration,
    pub(crate) patience: Duration,
    pub(crate) retries: bool,
    pub(crate) cause: Option<Arc<str>>,
}

impl Call {
    const LONGEST: Duration = Duration::from_hours(24);

    /// A call that may take two minutes, waits and retries included.
    pub fn new(priority: Priority) -> Self {
        Self { priority, timeout: Duration::from_mins(2), patience: Self::LONGEST, retries: true, cause: None }
    }

    /// The time for each request, or page of a list, with its waits and retries.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Self::LONGEST), ..self }
    }

    /// The longest wait for the budget, for a caller that has another way to its answer.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: patience.min(Self::LONGEST), ..self }
    }

    /// Makes one attempt, for a caller that must see every answer or has its own schedule.
    #[must_use]
    pub fn once(self) -> Self {
        Self { retries: false, ..self }
    }

    /// The reason, for the audit log of writes.
    #[must_use]
    pub fn because(self, cause: impl Into<Arc<str>>) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    /// Its priority.
    pub fn priority(&self) -> Priority {
        self.priority
    }
}

/// The condition under which Azure is to carry out a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Precondition {
    /// None: for resources that have no ETag.
    None,
    /// The resource still has this ETag.
    Unchanged(Etag),
    /// The resource does not exist.
    Absent,
}

/// A path with its query.
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) path: ResourceId,
    pub(crate) query: Vec<(&'static str, String)>,
}

impl Target {
    /// Adds a query parameter. The client chooses `api-version` unless it is given here.
    #[must_use]
    pub fn query(mut self, key: &'static str, value: impl Into<String>) -> Self {
        self.query.push((key, value.into()));
        self
    }
}

impl From<ResourceId> for Target {
    fn from(path: ResourceId) -> Self {
        Self { path, query: Vec::new() }
    }
}

impl From<&ResourceId> for Target {
    fn from(path: &ResourceId) -> Self {
        path.clone().into()
    }
}
