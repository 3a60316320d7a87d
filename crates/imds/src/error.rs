//! How a read can fail.

use std::time::Duration;

/// Why the metadata service gave no usable answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No answer came.
    #[error("the instance metadata service did not answer: {}", root_cause(.0))]
    Unreachable(reqwest::Error),
    /// The service answered with another status than 200.
    #[error("the instance metadata service answered {status}")]
    #[non_exhaustive]
    Status {
        /// The HTTP status.
        status: u16,
        /// The wait that the service asked for.
        retry_after: Option<Duration>,
    },
    /// The answer is not the document asked for.
    #[error("the instance metadata service sent a malformed document: {0}")]
    Malformed(serde_json::Error),
    /// The answer is larger than any real one.
    #[error("the instance metadata service sent an oversized document")]
    TooLarge,
    /// A required field is blank or makes no sense.
    #[error("the instance metadata has no valid {0} yet")]
    Partial(&'static str),
}

impl Error {
    /// Whether asking again can help. 410 means that the service is being updated.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Status { status, .. } => matches!(status, 408 | 410 | 429 | 500..),
            Self::Unreachable(_) | Self::Malformed(_) | Self::Partial(_) => true,
            Self::TooLarge => false,
        }
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
