//! Pod CIDR allocation. `RangeAllocator` and `CloudAllocator` are this one [`Allocator`]; they differ in where a
//! Node's [`MaskSizes`] come from.
//!
//! No two Nodes overlap because a range is taken from the moment it is offered, and is freed only by an observation:
//! the Node is gone, or has other ranges. The outcome of a patch frees nothing, as a patch that failed may have landed.

mod masks;
mod taken;

use std::collections::HashMap;

use ipnet::IpNet;

pub use self::masks::{MaskError, MaskSizes};
use self::taken::Taken;
use crate::Cidrs;

/// Hands out pod ranges. Show it every Node before the first [`offer`](Self::offer), and every change after.
#[derive(Debug)]
pub struct Allocator {
    pools: Vec<Pool>,
    taken: Taken,
    nodes: HashMap<String, Holder>,
}

#[derive(Debug)]
struct Pool {
    range: IpNet,
    previous: Option<IpNet>,
    allocations: u64,
    releases: u64,
}

#[derive(Debug)]
struct Holder {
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
    /// The range.
    pub range: IpNet,
    /// How many ranges Nodes have taken from it, those found at start included.
    pub allocations: u64,
    /// How many have come back.
    pub releases: u64,
    /// The fraction of its addresses that is taken.
    pub usage: f64,
}

impl Allocator {
    /// An allocator over `cluster` that keeps clear of `services`.
    pub fn new(cluster: &Cidrs, services: &Cidrs) -> Self {
        let mut taken = Taken::default();
        services.ranges().iter().for_each(|range| taken.insert(*range));
        let pools = cluster.ranges().iter().map(|&range| Pool { range, previous: None, allocations: 0, releases: 0 });
        Self { pools: pools.collect(), taken, nodes: HashMap::new() }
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
        ranges.iter().for_each(|range| self.take(*range));
        let state = if ranges.is_empty() { State::Waiting } else { State::Assigned };
        self.nodes.insert(name.to_owned(), Holder { uid: uid.to_owned(), held: ranges.to_vec(), state });
    }

    /// Records that a Node is gone, and says whether that freed anything.
    pub fn forget(&mut self, name: &str) -> bool {
        let held = self.nodes.remove(name).map(|node| node.held).unwrap_or_default();
        for range in &held {
            self.taken.remove(*range);
            self.pools.iter_mut().filter(|pool| pool.range.contains(range)).for_each(|pool| pool.releases += 1);
        }
        !held.is_empty()
    }

    /// Sets ranges aside for a Node that has none, or repeats its earlier offer. The patch that applies them must be
    /// conditional on the Node's UID.
    pub fn offer(&mut self, name: &str, uid: &str, sizes: MaskSizes) -> Result<Offer, OfferError> {
        let node = self.nodes.get(name).filter(|node| node.uid == uid).ok_or(OfferError::NotWaiting)?;
        match &node.state {
            State::Assigned => return Err(OfferError::NotWaiting),
            State::Offered(ranges) if ranges.iter().all(|range| has_one_holder(&mut self.taken, *range)) => {
                return Ok(Offer { ranges: ranges.clone(), tries: Vec::new() });
            }
            State::Offered(_) | State::Waiting => {}
        }

        let mut offer = Offer { ranges: Vec::new(), tries: Vec::new() };
        for pool in &self.pools {
            let mask = sizes.within(pool.range)?;
            let found = self.taken.find_free(pool.range, mask, pool.previous);
            let found = found.ok_or(OfferError::Exhausted { pool: pool.range, mask })?;
            offer.ranges.push(found.range);
            offer.tries.push(found.tries);
        }
        offer.ranges.iter().for_each(|range| self.take(*range));
        self.pools.iter_mut().zip(&offer.ranges).for_each(|(pool, range)| pool.previous = Some(*range));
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
            usage: self.taken.usage(range),
        };
        self.pools.iter().map(stats).collect()
    }

    fn take(&mut self, range: IpNet) {
        self.taken.insert(range);
        self.pools.iter_mut().filter(|pool| pool.range.contains(&range)).for_each(|pool| pool.allocations += 1);
    }
}

/// False once somebody else has given a part of an offered range to another Node.
fn has_one_holder(taken: &mut Taken, range: IpNet) -> bool {
    taken.remove(range);
    let alone = taken.blocked_until(range).is_none();
    taken.insert(range);
    alone
}
