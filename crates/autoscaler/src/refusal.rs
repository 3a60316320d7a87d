//! Why a request is refused, and the gRPC status for each reason.

use std::ops::RangeInclusive;

use azure_ccm_arm::{Error as AzureError, Name};
use azure_ccm_vmset::Error;
use tonic::{Code, Status};

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the node groups have not been read from Azure yet")]
    NotLoaded,
    #[error("there is no node group {0}")]
    NoSuchGroup(Name),
    #[error("the delta must be more than 0")]
    DeltaNotPositive,
    #[error("the delta must be less than 0")]
    DeltaNotNegative,
    #[error("that would take the group to {size} nodes, outside its limits of {} to {}", .limits.start(), .limits.end())]
    OutOfLimits { size: i64, limits: RangeInclusive<u32> },
    #[error("{0:?} is not a node of this group")]
    ForeignNode(String),
    #[error("that would take the target below the {0} VMs that exist; delete nodes instead")]
    WouldDelete(usize),
    #[error("the group takes one change at a time, and its last has not ended")]
    Busy,
    #[error("Azure's list lacks {0:?}, and Azure is slow to answer whether it exists")]
    SlowRead(String),
    #[error("the server is stopping")]
    Stopping,
    #[error(transparent)]
    Azure(#[from] Error),
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match &refusal {
            Refusal::NoSuchGroup(_) | Refusal::Azure(Error::NotShown(_)) => Code::NotFound,
            Refusal::DeltaNotPositive | Refusal::DeltaNotNegative | Refusal::ForeignNode(_) => Code::InvalidArgument,
            Refusal::OutOfLimits { .. } | Refusal::WouldDelete(_) => Code::OutOfRange,
            Refusal::Azure(Error::Azure(AzureError::Throttled { .. })) => Code::ResourceExhausted,
            Refusal::Azure(Error::Azure(AzureError::Forbidden(_))) => Code::PermissionDenied,
            Refusal::Azure(Error::Azure(AzureError::Refused(_)) | Error::Unconfigured(_)) => Code::FailedPrecondition,
            Refusal::NotLoaded | Refusal::Busy | Refusal::SlowRead(_) | Refusal::Stopping | Refusal::Azure(_) => {
                Code::Unavailable
            }
        };
        Self::new(code, refusal.to_string())
    }
}
