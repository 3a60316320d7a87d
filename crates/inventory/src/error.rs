//! Why a question about a machine has no answer.

use azure_ccm_arm::{Name, ResourceId};
use azure_ccm_cache::FetchError;
use tokio::time::Instant;

/// The answer to a question about a machine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Every one of these means "unknown". None is evidence that a VM is gone.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The config forbids the request, or lacks a setting for it.
    #[error("{0}")]
    Unconfigured(&'static str),
    /// A call failed.
    #[error(transparent)]
    Azure(#[from] azure_ccm_arm::Error),
    /// Azure does not show the resource at present.
    #[error("Azure does not show {0}")]
    NotShown(ResourceId),
    /// Azure's answer lacks something that is needed.
    #[error("Azure shows no {what} for {id}")]
    Incomplete {
        /// The id that was asked for.
        id: ResourceId,
        /// What the answer lacks.
        what: &'static str,
    },
    /// Azure answers 404 for VMs that are known to be alive, so its other 404s cannot be trusted.
    #[error("Azure answers 404 for the VM, but also for VMs that are known to be alive")]
    NoWitness,
    /// Several VMs fit a host name.
    #[error("more than one VM has the computer name {0}; give the kubelet its --provider-id")]
    Ambiguous(Name),
    /// No registered kind of VM takes the resource for its own.
    #[error("{0} is not of any known kind of VM")]
    Unclaimed(ResourceId),
}

impl FetchError for Error {
    fn throttled_until(&self) -> Option<Instant> {
        match self {
            Self::Azure(azure_ccm_arm::Error::Throttled { until }) => Some(*until),
            _ => None,
        }
    }
}
