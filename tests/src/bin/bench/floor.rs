//! The least that any controller manager could need, given Azure's limits and its typical times. Kubernetes, sign-in and
//! the polls of operations are taken to cost nothing.

use std::time::Duration;

use azure_ccm_arm_sim::Knobs;
use clap::ValueEnum;

use crate::setup::{LOAD_BALANCERS, Size};

const PAGE_SIZE: usize = 100;
/// The size of a subscription's bucket of writes.
const WRITE_BURST: usize = 200;
/// The time in which that bucket gains one write.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_RULES_PER_LOAD_BALANCER: usize = 300;
/// How long a network operation runs: the median of the recordings, and the fixed time too.
const OPERATION_TIME: Duration = Duration::from_secs(1);
const FIXED_LATENCY: Duration = Duration::from_millis(30);

/// How long the simulated Azure takes.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Speed {
    /// Each kind of call and operation takes as long as it did in recordings of Azure
    Recorded,
    /// Every call takes 30 ms and every operation one second
    Fixed,
}

impl Speed {
    pub(crate) fn apply(self, knobs: &mut Knobs) {
        knobs.recorded_speed = self == Self::Recorded;
        knobs.latency = FIXED_LATENCY;
        knobs.operation_time = OPERATION_TIME;
        knobs.page_size = PAGE_SIZE;
    }

    fn compute_read(self) -> Duration {
        match self {
            Self::Recorded => Duration::from_millis(317),
            Self::Fixed => FIXED_LATENCY,
        }
    }

    /// From sending a network write to receiving its answer.
    fn write_answered(self) -> Duration {
        match self {
            Self::Recorded => Duration::from_millis(491),
            Self::Fixed => FIXED_LATENCY,
        }
    }

    /// From sending a network write to the end of its operation.
    fn write_finished(self) -> Duration {
        self.write_answered() / 2 + OPERATION_TIME
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Floor {
    pub(crate) time: Duration,
    pub(crate) requests: usize,
}

/// Each scale set's instances and NICs are listed, page after page, and all lists side by side.
pub(crate) fn nodes(set_sizes: &[usize], speed: Speed) -> Floor {
    let pages: Vec<_> = set_sizes.iter().map(|size| size.div_ceil(PAGE_SIZE)).collect();
    let longest_list = pages.iter().copied().max().unwrap_or(0);
    Floor { time: speed.compute_read() * longest_list as u32, requests: 2 * pages.iter().sum::<usize>() }
}

/// One write for each public IP, load balancer and pool, and one for the NSG. A pool has to wait for its load balancer, and
/// that for a public IP. The NSG can be written beside the last of them.
pub(crate) fn services(size: Size, takes_inline_members: bool, speed: Speed) -> Floor {
    let load_balancers = size.services.div_ceil(MAX_RULES_PER_LOAD_BALANCER);
    let pool_writes = if takes_inline_members { 0 } else { load_balancers + size.local_services };
    let writes = size.services + load_balancers + pool_writes + 1;

    // Azure answers the write of a load balancer that has no members yet as already finished.
    let load_balancer_write = if takes_inline_members { speed.write_finished() } else { speed.write_answered() };
    let pool_writes_in_a_row = pool_writes.div_ceil(LOAD_BALANCERS.len()) as u32;
    let longest_chain = speed.write_finished() + load_balancer_write + speed.write_finished() * pool_writes_in_a_row;
    let rate_limited = WRITE_INTERVAL * writes.saturating_sub(WRITE_BURST) as u32 + speed.write_finished();
    Floor { time: longest_chain.max(rate_limited), requests: writes }
}

/// To create one more Service, its public IP is written, and then the load balancer and the NSG side by side. To delete it,
/// the same three are written in the other order.
pub(crate) fn one_service(speed: Speed) -> Floor {
    Floor { time: speed.write_finished() * 2, requests: 3 }
}

/// A new Node takes one write of its load balancer's pool.
pub(crate) fn one_node(speed: Speed) -> Floor {
    Floor { time: speed.write_finished(), requests: 1 }
}
