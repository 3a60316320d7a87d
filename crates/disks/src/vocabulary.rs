//! What callers ask for, and what they are told.

use azure_ccm_arm::ResourceId;

/// A disk's logical unit number on its VM, from 0 to 63.
pub type Lun = u8;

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
    /// Another VM has it. Whether that may be ended is for the caller to say.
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

/// How a disk is to be attached. The default suits most.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Without one, it gets the lowest that is free.
    pub lun: Option<Lun>,
    /// LUNs that are not to be chosen, such as those that the caller has promised to others.
    pub reserved: Vec<Lun>,
    /// Without one it is `ReadOnly`, or `None` for disks that cannot be cached.
    pub caching: Option<Caching>,
}

/// How the host caches a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// Not at all.
    None,
    /// Reads.
    ReadOnly,
    /// Reads and writes.
    ReadWrite,
}

/// Whether a VM has a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// It has, at this LUN.
    Attached(Lun),
    /// The disk is on its way out.
    Detaching,
    /// It has not.
    Absent,
}
