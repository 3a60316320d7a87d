//! How a call can fail.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::Name;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed, after the retries that its kind allows.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request budget had no room in time, or Azure throttled the call. Nothing was changed.
    #[error("Azure's request limit is reached for the next {} s", .until.saturating_duration_since(Instant::now()).as_secs())]
    Throttled {
        /// When it is worth asking again.
        until: Instant,
    },
    /// Another operation holds the resource, or displaced ours. Wait, read, then plan again.
    #[error("{fault}")]
    Busy {
        /// Azure's error.
        fault: Arc<Fault>,
        /// How long Azure asked us to wait.
        retry_after: Option<Duration>,
    },
    /// Azure said, with a code that we know, that something does not exist. Azure can be wrong, above all about a
    /// new resource.
    #[error("{fault}")]
    NotFound {
        /// What is missing.
        missing: Missing,
        /// Azure's error.
        fault: Arc<Fault>,
    },
    /// The resource has changed since it was read. Read it again, then plan again.
    #[error("{0}")]
    Changed(Arc<Fault>),
    /// The identity may not do this. Azure's message names the action that it lacks.
    #[error("{0}")]
    Forbidden(Arc<Fault>),
    /// Azure refused the request as it stands. Nothing was changed.
    #[error("{0}")]
    Refused(Arc<Fault>),
    /// Azure accepted a write, and then failed to carry it out. The resource may be left in state `Failed`.
    #[error("the operation failed: {0}")]
    Failed(Arc<Fault>),
    /// No usable answer came. Nothing was changed.
    #[error("Azure is unavailable: {0}")]
    Unavailable(Arc<str>),
    /// A write may or may not have been carried out. Back off, read, then plan again.
    #[error("the outcome of a write is unknown: {0}")]
    UnknownOutcome(Arc<str>),
    /// An answer could not be understood.
    #[error("Azure's answer is malformed: {0}")]
    Malformed(Arc<str>),
    /// There is no token that Azure takes.
    #[error("cannot sign in to Azure: {0}")]
    SignIn(Arc<str>),
    /// The [`WriteGate`](crate::WriteGate) is shut. Nothing was sent.
    #[error("this process may not write at present")]
    Fenced,
    /// The request cannot be made. Nothing was sent.
    #[error("{0}")]
    Invalid(Arc<str>),
}

/// What a 404 says is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// The resource or its parent.
    Resource,
    /// The resource group. A mistyped name looks the same.
    Group,
    /// The subscription, as far as this identity can see. This says nothing about any resource.
    Subscription,
}

impl Error {
    /// What Azure said, if it answered with an error.
    pub fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Busy { fault, .. }
            | Self::NotFound { fault, .. }
            | Self::Changed(fault)
            | Self::Forbidden(fault)
            | Self::Refused(fault)
            | Self::Failed(fault) => Some(fault),
            _ => None,
        }
    }

    /// What Azure said is missing.
    pub fn missing(&self) -> Option<Missing> {
        match self {
            Self::NotFound { missing, .. } => Some(*missing),
            _ => None,
        }
    }

    /// The shortest time to wait before trying again.
    pub fn min_wait(&self) -> Duration {
        match self {
            Self::Throttled { until } => until.saturating_duration_since(Instant::now()),
            Self::Busy { retry_after, .. } => retry_after.unwrap_or_default(),
            _ => Duration::ZERO,
        }
    }
}

/// An error as Azure reported it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Fault {
    /// The HTTP status; that of the poll, for a failed operation.
    pub status: u16,
    /// The code, such as `InvalidResourceReference`. Empty if the answer had none.
    pub code: Name,
    /// The codes of the details and inner errors.
    pub detail_codes: Vec<Name>,
    /// The targets of the error and its details.
    pub targets: Vec<Name>,
    /// The messages of the error and its details.
    pub message: String,
    /// `x-ms-correlation-request-id`, which Azure's activity log and support go by.
    pub correlation_id: Option<String>,
}

impl Fault {
    /// Whether the error or one of its details has this code.
    pub fn has_code(&self, code: &str) -> bool {
        self.code == code || self.detail_codes.iter().any(|detail| detail == code)
    }

    /// The resource ids that the error names, in order. Azure gives them only in prose, so they are a hint of where to
    /// look first, and never a fact.
    pub fn named_ids(&self) -> Vec<crate::ResourceId> {
        let words = self.message.split(|c: char| c.is_whitespace() || "'\",;()[]".contains(c));
        let candidates = self.targets.iter().map(Name::as_str).chain(words);
        candidates.filter_map(|word| word.trim_end_matches(['.', ':']).parse().ok()).collect()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code.as_str() {
            "" => write!(f, "HTTP {}", self.status)?,
            code if self.status < 300 => f.write_str(code)?,
            code => write!(f, "{code} (HTTP {})", self.status)?,
        }
        if self.message.is_empty() { Ok(()) } else { write!(f, ": {}", self.message) }
    }
}
