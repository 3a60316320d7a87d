//! The least that any controller manager could need, given Azure's limits and the simulator's times. Kubernetes, sign-in
//! and the polls of operations are taken to cost nothing.

use std::time::Duration;

pub(crate) const LATENCY: Duration = Duration::from_millis(30);
pub(crate) const OPERATION: Duration = Duration::from_secs(1);
pub(crate) const PAGE: usize = 100;
/// The front door's bucket of writes, and the time in which it gains one.
const WRITES: (usize, Duration) = (200, Duration::from_millis(100));
const RULES_OF_A_BALANCER: usize = 300;

#[derive(Clone, Copy)]
pub(crate) struct Floor {
    pub(crate) time: Duration,
    pub(crate) requests: usize,
}

/// Each set's instances and NICs are listed, page after page, and all lists side by side.
pub(crate) fn nodes(sets: &[usize]) -> Floor {
    let pages = || sets.iter().map(|size| size.div_ceil(PAGE));
    Floor { time: LATENCY * pages().max().unwrap_or(0) as u32, requests: 2 * pages().sum::<usize>() }
}

/// One write for each public IP, load balancer and pool, and one for the NSG. A pool has to wait for its load balancer, and
/// that for a public IP. The NSG can be written beside the last of them.
pub(crate) fn services(count: usize, local: usize, takes_inline_members: bool) -> Floor {
    let balancers = count.div_ceil(RULES_OF_A_BALANCER);
    let pools = if takes_inline_members { 0 } else { balancers + local };
    let writes = count + balancers + pools + 1;
    let in_a_row = OPERATION * (2 + pools.div_ceil(crate::run::BALANCERS.len())) as u32;
    Floor { time: in_a_row.max(WRITES.1 * writes.saturating_sub(WRITES.0) as u32 + OPERATION), requests: writes }
}
