//! The ranges that are in use, and the search for one that is not.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// A multiset of ranges of any size. They may nest or repeat, since others can set a Node's ranges too.
#[derive(Debug, Default)]
pub(super) struct UsedRanges(BTreeMap<(IpAddr, u8), usize>);

/// What a search found, and how many candidates it passed over.
pub(super) struct Found {
    pub(super) range: IpNet,
    pub(super) tries: u64,
}

impl UsedRanges {
    pub(super) fn insert(&mut self, range: IpNet) {
        *self.0.entry(key(range)).or_default() += 1;
    }

    pub(super) fn remove(&mut self, range: IpNet) {
        if let Entry::Occupied(mut holders) = self.0.entry(key(range)) {
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                holders.remove();
            }
        }
    }

    /// The last address of the widest range that covers `range`, or of `range` itself if only parts of it are used.
    /// `None` if `range` is free.
    pub(super) fn blocked_until(&self, range: IpNet) -> Option<IpAddr> {
        let mut covering = (0..=range.prefix_len()).filter_map(|mask| IpNet::new(range.addr(), mask).ok());
        if let Some(wider) = covering.find(|wider| self.0.contains_key(&key(*wider))) {
            return Some(wider.broadcast());
        }
        self.0.range(key(range)..=(range.broadcast(), u8::MAX)).next().map(|_| range.broadcast())
    }

    /// The first free range of size `mask` in `pool` after `previous`, wrapping at the pool's end.
    pub(super) fn find_free(&self, pool: IpNet, mask: u8, previous: Option<IpNet>) -> Option<Found> {
        let first = IpNet::new(pool.network(), mask).ok();
        let after_previous = previous.and_then(|previous| following(previous.broadcast(), mask));
        let mut tries = 0;
        for mut candidate in [after_previous, first] {
            while let Some(range) = candidate.filter(|range| pool.contains(range)) {
                let Some(end) = self.blocked_until(range) else {
                    return Some(Found { range, tries });
                };
                tries += 1;
                candidate = following(end, mask);
            }
        }
        None
    }

    /// The fraction of `pool`'s addresses that is in use.
    pub(super) fn usage(&self, pool: IpNet) -> f64 {
        let mut counted: Option<IpNet> = None;
        let mut usage = 0.0;
        for &(address, mask) in self.0.keys() {
            let Ok(range) = IpNet::new(address, mask) else { continue };
            if range.contains(&pool) {
                return 1.0;
            }
            if pool.contains(&range) && !counted.is_some_and(|outer| outer.contains(&range)) {
                usage += 0.5_f64.powi(i32::from(mask - pool.prefix_len()));
                counted = Some(range);
            }
        }
        usage
    }
}

fn key(range: IpNet) -> (IpAddr, u8) {
    (range.network(), range.prefix_len())
}

/// The first range of size `mask` that starts after `address`.
fn following(address: IpAddr, mask: u8) -> Option<IpNet> {
    let next = match IpNet::new(address, mask).ok()?.broadcast() {
        IpAddr::V4(last) => IpAddr::V4(Ipv4Addr::from_bits(last.to_bits().checked_add(1)?)),
        IpAddr::V6(last) => IpAddr::V6(Ipv6Addr::from_bits(last.to_bits().checked_add(1)?)),
    };
    IpNet::new(next, mask).ok()
}
