//! Sets of addresses and service tags. Each operation takes time in proportion to the number of ranges.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use azure_ccm_arm::{Name, network::Family};
use ipnet::IpNet;

pub(crate) const ANY: &str = "*";
pub(crate) const INTERNET: &str = "Internet";
pub(crate) const VIRTUAL_NETWORK: &str = "VirtualNetwork";
/// Where health probes come from.
pub(crate) const AZURE_LOAD_BALANCER: &str = "AzureLoadBalancer";

const PRIVATE_RANGES: [&str; 5] = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];

/// Addresses of one family, as inclusive ranges that are sorted and do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Ranges(Vec<(u128, u128)>);

impl Ranges {
    fn new(mut ranges: Vec<(u128, u128)>) -> Self {
        ranges.sort();
        let mut merged: Vec<(u128, u128)> = Vec::with_capacity(ranges.len());
        for (first, last) in ranges {
            match merged.last_mut() {
                Some(previous) if first <= previous.1.saturating_add(1) => previous.1 = previous.1.max(last),
                _ => merged.push((first, last)),
            }
        }
        Self(merged)
    }

    fn all(family: Family) -> Self {
        let last = if family == Family::V4 { u32::MAX.into() } else { u128::MAX };
        Self(vec![(0, last)])
    }

    fn union(&self, other: &Self) -> Self {
        Self::new([self.0.as_slice(), &other.0].concat())
    }

    fn minus(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for &(first, last) in &self.0 {
            let skipped = other.0.partition_point(|hole| hole.1 < first);
            let mut next = Some(first);
            for hole in other.0[skipped..].iter().take_while(|hole| hole.0 <= last) {
                if let Some(start) = next
                    && start < hole.0
                {
                    left.push((start, hole.0 - 1));
                }
                next = hole.1.checked_add(1);
            }
            if let Some(start) = next
                && start <= last
            {
                left.push((start, last));
            }
        }
        Self(left)
    }

    fn contains(&self, number: u128) -> bool {
        let index = self.0.partition_point(|range| range.1 < number);
        self.0.get(index).is_some_and(|range| range.0 <= number)
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// Reads an address or a CIDR. Anything else in an NSG rule is a service tag, or `*`.
fn parse_prefix(text: &str) -> Option<IpNet> {
    if text.contains('/') { text.parse().ok() } else { text.parse::<IpAddr>().ok().map(IpNet::from) }
}

/// Sources of one family. Azure does not say in a document what a service tag stands for, so tags compare by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Sources {
    family: Family,
    ranges: Ranges,
    /// [`ANY`] among them covers every tag.
    tags: BTreeSet<Name>,
}

impl Sources {
    pub(crate) fn none(family: Family) -> Self {
        Self { family, ranges: Ranges::default(), tags: BTreeSet::new() }
    }

    pub(crate) fn tag(family: Family, tag: &str) -> Self {
        Self::parse(family, [tag])
    }

    /// Leaves out the prefixes of the other family.
    pub(crate) fn of_prefixes(family: Family, prefixes: impl IntoIterator<Item = IpNet>) -> Self {
        let of_family = prefixes.into_iter().filter(|prefix| Family::of(prefix.addr()) == family);
        let ranges = of_family.map(|prefix| (number(prefix.network()), number(prefix.broadcast())));
        Self { ranges: Ranges::new(ranges.collect()), ..Self::none(family) }
    }

    /// Reads the prefixes of an NSG rule.
    pub(crate) fn parse<'t>(family: Family, texts: impl IntoIterator<Item = &'t str>) -> Self {
        let mut prefixes = Vec::new();
        let mut tags = BTreeSet::new();
        for text in texts {
            if let Some(prefix) = parse_prefix(text) {
                prefixes.push(prefix);
            } else {
                tags.insert(Name::from(text));
            }
        }
        let mut sources = Self { tags, ..Self::of_prefixes(family, prefixes) };
        if sources.has_tag(ANY) {
            sources.ranges = Ranges::all(family);
        }
        sources
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ranges.0.is_empty() && self.tags.is_empty()
    }

    pub(crate) fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|held| *held == *tag)
    }

    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        Family::of(address) == self.family && self.ranges.contains(number(address))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.ranges = self.ranges.union(&other.ranges);
        self.tags.extend(other.tags.iter().cloned());
    }

    pub(crate) fn minus(&self, other: &Self) -> Self {
        let tags = if other.has_tag(ANY) { BTreeSet::new() } else { &self.tags - &other.tags };
        Self { family: self.family, ranges: self.ranges.minus(&other.ranges), tags }
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        if self.has_tag(ANY) { other.clone() } else { self.minus(&self.minus(other)) }
    }

    fn address(&self, number: u128) -> IpAddr {
        match u32::try_from(number) {
            Ok(bits) if self.family == Family::V4 => IpAddr::V4(bits.into()),
            _ => IpAddr::V6(number.into()),
        }
    }
}

/// Names one of the sources, as an example in a message.
impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.tags.first(), self.ranges.0.first()) {
            (Some(tag), _) => write!(f, "{tag}"),
            (None, Some(&(first, last))) => write!(f, "{} to {}", self.address(first), self.address(last)),
            (None, None) => f.write_str("nobody"),
        }
    }
}

/// What the tags `VirtualNetwork` and `Internet` are taken to mean.
///
/// Peered and on-premises networks belong to `VirtualNetwork` and show in no document that we read. So every private
/// range counts as part of it, beside the known subnets, and the rest is `Internet`.
pub(crate) struct AddressSpace {
    v4: Sources,
    v6: Sources,
}

impl AddressSpace {
    pub(crate) fn new(mut subnets: Vec<IpNet>) -> Self {
        subnets.extend(PRIVATE_RANGES.iter().filter_map(|text| text.parse::<IpNet>().ok()));
        Self { v4: Sources::of_prefixes(Family::V4, subnets.clone()), v6: Sources::of_prefixes(Family::V6, subnets) }
    }

    fn virtual_network(&self, family: Family) -> &Sources {
        if family == Family::V4 { &self.v4 } else { &self.v6 }
    }

    pub(crate) fn is_in_virtual_network(&self, address: IpAddr) -> bool {
        self.virtual_network(Family::of(address)).contains(address)
    }

    /// Adds the addresses that `VirtualNetwork` and `Internet` stand for.
    pub(crate) fn expand(&self, sources: &Sources) -> Sources {
        let inside = &self.virtual_network(sources.family).ranges;
        let mut expanded = sources.clone();
        if sources.has_tag(VIRTUAL_NETWORK) {
            expanded.ranges = expanded.ranges.union(inside);
        }
        if sources.has_tag(INTERNET) {
            expanded.ranges = expanded.ranges.union(&Ranges::all(sources.family).minus(inside));
        }
        expanded
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Ranges at either end of the numbers, where arithmetic overflows.
    fn ranges() -> impl Strategy<Value = Vec<(u128, u128)>> {
        let range = (0_u128..24, 0_u128..8, any::<bool>()).prop_map(|(offset, length, is_high)| {
            if is_high { (u128::MAX - offset - length, u128::MAX - offset) } else { (offset, offset + length) }
        });
        prop::collection::vec(range, 0..8)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn union_and_difference_agree_with_membership(left in ranges(), right in ranges()) {
            let has = |ranges: &[(u128, u128)], number| ranges.iter().any(|range| (range.0..=range.1).contains(&number));
            let union = Ranges::new(left.clone()).union(&Ranges::new(right.clone()));
            let difference = Ranges::new(left.clone()).minus(&Ranges::new(right.clone()));
            for number in (0..40).chain(u128::MAX - 40..=u128::MAX) {
                prop_assert_eq!(union.contains(number), has(&left, number) || has(&right, number));
                prop_assert_eq!(difference.contains(number), has(&left, number) && !has(&right, number));
            }
            prop_assert_eq!(Ranges::new(difference.0.clone()), difference);
        }
    }
}
