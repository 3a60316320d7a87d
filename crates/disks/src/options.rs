//! How a disk is to be attached, and whether it is.

/// A disk's logical unit number on its VM, from 0 to 63.
pub type Lun = u8;

/// How a disk is to be attached. The default suits most.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The disk's LUN. By default, the lowest that is free.
    pub lun: Option<Lun>,
    /// LUNs that are not to be chosen, such as those that the caller has promised to others.
    pub reserved: Vec<Lun>,
    /// By default `ReadOnly`. A disk that Azure cannot cache always gets `None`.
    pub caching: Option<Caching>,
}

/// How the host caches a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// Nothing is cached.
    None,
    /// Reads are cached.
    ReadOnly,
    /// Reads and writes are cached.
    ReadWrite,
}

/// Whether a VM has a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    /// The disk is attached at this LUN.
    Attached(Lun),
    /// The disk is being detached.
    Detaching,
    /// The VM does not have the disk.
    Absent,
}
