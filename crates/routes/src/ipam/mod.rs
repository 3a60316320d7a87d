//! Pod CIDR allocation. `RangeAllocator` and `CloudAllocator` are this one [`Allocator`]; they differ in where a
//! Node's [`MaskSizes`] come from.
//!
//! No two Nodes overlap because a range is taken from the moment it is offered, and is freed only by an observation:
//! the Node is gone, or has other ranges. The outcome of a patch frees nothing, as a patch that failed may have landed.

mod masks;
mod used_ranges;

use std::collections::HashMap;

use ipnet::IpNet;

pub use self::masks::{MaskError, MaskSizes};
use self::used_ranges::UsedRanges;
use crate::Cidrs;

/// Hands out pod ranges. Call [`observe`](Self::observe) for every Node before the first [`offer`](Self::offer), and for
/// every change after that.
#[derive(Debug)]
pub struct Allocator {
    pools: Vec<Pool>,
    used: UsedRanges,
    nodes: HashMap<String, NodeRanges>,
}

#[derive(Debug)]
struct Pool {
    range: IpNet,
    /// The range that was handed out last. The next search starts after it.
    previous: Option<IpNet>,
    allocations: u64,
    releases: u64,
}

#[derive(Debug)]
struct NodeRanges {
    uid: String,
    /// What the Node has, or may have by now.
    held: Vec<IpNet>,
    state: State,
}

#[derive(Debug, PartialEq)]
enum State {
    Waiting,
    Offered(Vec<IpNet>),
    Assigned,
}

/// Ranges set aside for one Node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// One for each of the cluster's ranges, in their order.
    pub ranges: Vec<IpNet>,
    /// How many taken candidates each search passed over. Empty when an earlier offer is repeated.
    pub tries: Vec<u64>,
}

/// Why a Node got no offer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OfferError {
    /// One family has no room. The other gives nothing either, since a Node's ranges can be set only once.
    #[error("{pool} has no free /{mask} left")]
    Exhausted {
        /// The cluster's range.
        pool: IpNet,
        /// The size asked for.
        mask: u8,
    },
    /// The size does not fit.
    #[error(transparent)]
    Mask(#[from] MaskError),
    /// The Node was never observed, is gone, or has its ranges.
    #[error("the Node is not waiting for a range")]
    NotWaiting,
}

/// The figures of one of the cluster's ranges.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PoolStats {
    /// One of the ranges of `--cluster-cidr`.
    pub range: IpNet,
    /// How many ranges Nodes have taken from it, those found at start included.
    pub allocations: u64,
    /// How many ranges Nodes have given back.
    pub releases: u64,
    /// The fraction of the range's addresses that is in use.
    pub usage: f64,
}

impl Allocator {
    /// An allocator over `cluster` that keeps clear of `services`.
    pub fn new(cluster: &Cidrs, services: &Cidrs) -> Self {
        let mut used = UsedRanges::default();
        for range in services.ranges() {
            used.insert(*range);
        }
        let pools = cluster.ranges().iter().map(|&range| Pool { range, previous: None, allocations: 0, releases: 0 });
        Self { pools: pools.collect(), used, nodes: HashMap::new() }
    }

    /// Records a Node as the API server shows it.
    pub fn observe(&mut self, name: &str, uid: &str, ranges: &[IpNet]) {
        if let Some(known) = self.nodes.get_mut(name).filter(|known| known.uid == uid) {
            if ranges.is_empty() {
                return;
            }
            if known.held == ranges {
                known.state = State::Assigned;
                return;
            }
        }
        self.forget(name);
        self.take(ranges);
        let state = if ranges.is_empty() { State::Waiting } else { State::Assigned };
        self.nodes.insert(name.to_owned(), NodeRanges { uid: uid.to_owned(), held: ranges.to_vec(), state });
    }

    /// Records that a Node is gone, and says whether that freed anything.
    pub fn forget(&mut self, name: &str) -> bool {
        let held = self.nodes.remove(name).map(|node| node.held).unwrap_or_default();
        for range in &held {
            self.used.remove(*range);
            if let Some(pool) = self.pool_of(*range) {
                pool.releases += 1;
            }
        }
        !held.is_empty()
    }

    /// Sets ranges aside for a Node that has none, or repeats its earlier offer. The patch that applies them must be
    /// conditional on the Node's UID.
    pub fn offer(&mut self, name: &str, uid: &str, sizes: MaskSizes) -> Result<Offer, OfferError> {
        let node = self.nodes.get(name).filter(|node| node.uid == uid).ok_or(OfferError::NotWaiting)?;
        match &node.state {
            State::Assigned => return Err(OfferError::NotWaiting),
            State::Offered(ranges) if ranges.iter().all(|range| is_used_once(&mut self.used, *range)) => {
                return Ok(Offer { ranges: ranges.clone(), tries: Vec::new() });
            }
            State::Offered(_) | State::Waiting => {}
        }

        let mut offer = Offer { ranges: Vec::new(), tries: Vec::new() };
        for pool in &self.pools {
            let mask = sizes.mask_for(pool.range)?;
            let found = self.used.find_free(pool.range, mask, pool.previous);
            let found = found.ok_or(OfferError::Exhausted { pool: pool.range, mask })?;
            offer.ranges.push(found.range);
            offer.tries.push(found.tries);
        }
        self.take(&offer.ranges);
        for (pool, range) in self.pools.iter_mut().zip(&offer.ranges) {
            pool.previous = Some(*range);
        }
        if let Some(node) = self.nodes.get_mut(name) {
            node.held.extend(&offer.ranges);
            node.state = State::Offered(offer.ranges.clone());
        }
        Ok(offer)
    }

    /// The figures of each of the cluster's ranges.
    pub fn stats(&self) -> Vec<PoolStats> {
        let stats = |&Pool { range, allocations, releases, .. }: &Pool| PoolStats {
            range,
            allocations,
            releases,
            usage: self.used.usage(range),
        };
        self.pools.iter().map(stats).collect()
    }

    fn take(&mut self, ranges: &[IpNet]) {
        for range in ranges {
            self.used.insert(*range);
            if let Some(pool) = self.pool_of(*range) {
                pool.allocations += 1;
            }
        }
    }

    fn pool_of(&mut self, range: IpNet) -> Option<&mut Pool> {
        self.pools.iter_mut().find(|pool| pool.range.contains(&range))
    }
}

/// False once somebody else has given a part of an offered range to another Node.
fn is_used_once(used: &mut UsedRanges, range: IpNet) -> bool {
    used.remove(range);
    let is_otherwise_free = used.blocked_until(range).is_none();
    used.insert(range);
    is_otherwise_free
}
