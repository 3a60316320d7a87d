//! Why a disk was not attached or detached.

use azure_ccm_arm::ResourceId;

use crate::Lun;

/// Why one disk was not attached or detached. Others in its batch are not affected.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Azure failed or refused.
    #[error(transparent)]
    Azure(#[from] azure_ccm_vmset::Error),
    /// There is no such managed disk.
    #[error("there is no managed disk {0}")]
    NoSuchDisk(ResourceId),
    /// Another VM has the disk. Only the caller can say whether the disk may be taken from that VM.
    #[error("the disk is attached to {0}")]
    AttachedElsewhere(ResourceId),
    /// The VM has as many disks as its size takes.
    #[error("the VM is full: it takes {0} data disks")]
    Full(usize),
    /// The LUN that was asked for is another disk's, or this disk has another.
    #[error("the disk cannot have LUN {0}")]
    LunConflict(Lun),
    /// A detachment has begun and not ended.
    #[error("the disk is being detached")]
    Detaching,
    /// Azure accepted the write, and does not show its result.
    #[error("Azure does not show the change")]
    NotApplied,
    /// Too many requests are waiting for this VM, or the runtime is shutting down.
    #[error("the request was not taken up")]
    Overloaded,
}

impl From<azure_ccm_arm::Error> for Error {
    fn from(error: azure_ccm_arm::Error) -> Self {
        Self::Azure(error.into())
    }
}
