//! What a caller says about a request.

use std::{fmt, sync::Arc, time::Duration};

use crate::{Etag, ResourceId};

/// Who goes first when the budget is short. Waiting raises a caller's rank, so none starves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Priority {
    /// Traffic is being lost until this is done. The call may use up a bucket.
    Urgent,
    /// Someone is waiting for this.
    Normal,
    /// Reads of the VMs of NotReady Nodes. All such reads together take at most a third of a bucket.
    Lifecycle,
    /// Nobody is waiting. The call leaves a reserve in each bucket to calls of higher priority and to other clients.
    Background,
}

/// How urgent a request is, how long it may take, and why it is made. One value can serve many requests.
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) priority: Priority,
    pub(crate) timeout: Duration,
    pub(crate) max_queue_wait: Duration,
    pub(crate) retries: bool,
    pub(crate) cause: Option<Arc<Cause>>,
}

impl Call {
    const MAX_DURATION: Duration = Duration::from_hours(24);

    /// A call that may take two minutes, waits and retries included.
    pub fn new(priority: Priority) -> Self {
        Self {
            priority,
            timeout: Duration::from_mins(2),
            max_queue_wait: Self::MAX_DURATION,
            retries: true,
            cause: None,
        }
    }

    /// The time for each request, or page of a list, with its waits and retries.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Self::MAX_DURATION), ..self }
    }

    /// The longest wait for the budget, for a caller that has another way to its answer.
    #[must_use]
    pub fn max_queue_wait(self, max_queue_wait: Duration) -> Self {
        Self { max_queue_wait: max_queue_wait.min(Self::MAX_DURATION), ..self }
    }

    /// Makes one attempt, for a caller that must see every answer or has its own schedule.
    #[must_use]
    pub fn once(self) -> Self {
        Self { retries: false, ..self }
    }

    /// The reason, for the audit log of writes.
    #[must_use]
    pub fn because(self, cause: impl Into<Cause>) -> Self {
        Self { cause: Some(Arc::new(cause.into())), ..self }
    }

    /// How the call ranks among those that wait for the budget.
    pub fn priority(&self) -> Priority {
        self.priority
    }
}

/// Why a write is made.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Cause {
    /// What the write does, in a few words.
    pub action: String,
    /// Every Service, as `namespace/name`, or Node that needs the write.
    pub objects: Vec<Arc<str>>,
}

impl Cause {
    /// A log line names this many objects, and counts the rest.
    const MAX_NAMED: usize = 10;

    /// The cause of a write that `objects` need.
    pub fn new(action: impl Into<String>, objects: impl IntoIterator<Item = impl Into<Arc<str>>>) -> Self {
        Self { action: action.into(), objects: objects.into_iter().map(Into::into).collect() }
    }
}

impl From<String> for Cause {
    fn from(action: String) -> Self {
        Self { action, objects: Vec::new() }
    }
}

impl From<&str> for Cause {
    fn from(action: &str) -> Self {
        action.to_owned().into()
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.action)?;
        let (named, counted) = self.objects.split_at(self.objects.len().min(Self::MAX_NAMED));
        if !named.is_empty() {
            write!(f, " for {}", named.join(", "))?;
        }
        if !counted.is_empty() {
            write!(f, " and {} more", counted.len())?;
        }
        Ok(())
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
