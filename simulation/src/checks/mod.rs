//! What must hold.

mod budget;
mod settled;
mod traffic;
mod writes;

use tokio::time::Instant;

pub(crate) use self::budget::Warnings;

/// What the checks remember.
#[derive(Debug, Default)]
pub(crate) struct Watchman {
    /// The process that holds the Lease.
    pub(crate) leader: Option<u32>,
    processes: u32,
    /// When an outsider last broke something of ours.
    pub(crate) damaged: Option<Instant>,
    /// Someone has spent quota that the leader could not know of.
    pub(crate) is_quota_shared: bool,
    /// Set while nothing changes but the readiness of Nodes: how many reads Azure has had since.
    pub(crate) reads_at_rest: Option<u32>,
}

impl Watchman {
    /// Gives the number of a new process.
    pub(crate) fn admit_process(&mut self, is_elected: bool) -> u32 {
        self.processes += 1;
        if !is_elected {
            self.leader = Some(self.processes);
        }
        self.processes
    }
}

/// An error with this message, unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if $holds { Ok(()) } else { Err(format!($($message)+)) }
    };
}
use require;
