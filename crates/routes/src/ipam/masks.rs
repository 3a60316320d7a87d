//! The mask sizes of Nodes' pod ranges.

use ipnet::IpNet;

use crate::Cidrs;

const IPV4_TAG: &str = "kubernetesNodeCIDRMaskIPV4";
const IPV6_TAG: &str = "kubernetesNodeCIDRMaskIPV6";

/// Upstream keeps a bit per range and refuses more. We need no such bound, but a rollback has to start.
const MAX_IPV6_BITS: u8 = 16;

/// The prefix length of a Node's range in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaskSizes {
    /// The prefix length of an IPv4 range.
    pub ipv4: i64,
    /// The prefix length of an IPv6 range.
    pub ipv6: i64,
}

/// A mask that cannot be cut from a cluster's range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a node mask of /{mask} does not fit {pool}: it must be from /{} to /{}", pool.prefix_len(), max_mask(*pool))]
#[non_exhaustive]
pub struct MaskError {
    /// The mask asked for.
    pub mask: i64,
    /// The cluster's range of that family.
    pub pool: IpNet,
}

impl Default for MaskSizes {
    fn default() -> Self {
        Self { ipv4: 24, ipv6: 64 }
    }
}

impl MaskSizes {
    /// The sizes that the tags of a scale set or availability set ask for. A tag that is missing or is no number
    /// means the default. Names match in exact case, as upstream's do.
    pub fn from_tags<'a>(tags: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut sizes = Self::default();
        for (name, value) in tags {
            match (name, value.trim().parse()) {
                (IPV4_TAG, Ok(mask)) => sizes.ipv4 = mask,
                (IPV6_TAG, Ok(mask)) => sizes.ipv6 = mask,
                _ => {}
            }
        }
        sizes
    }

    /// Checks the size of each family that `cluster` has.
    pub fn check(&self, cluster: &Cidrs) -> Result<(), MaskError> {
        cluster.ranges().iter().try_for_each(|pool| self.mask_for(*pool).map(drop))
    }

    /// The prefix length of a range that is cut from `pool`.
    pub(super) fn mask_for(&self, pool: IpNet) -> Result<u8, MaskError> {
        let mask = if pool.addr().is_ipv4() { self.ipv4 } else { self.ipv6 };
        let fitting = pool.prefix_len()..=max_mask(pool);
        u8::try_from(mask).ok().filter(|mask| fitting.contains(mask)).ok_or(MaskError { mask, pool })
    }
}

fn max_mask(pool: IpNet) -> u8 {
    match pool {
        IpNet::V4(_) => pool.max_prefix_len(),
        IpNet::V6(_) => pool.max_prefix_len().min(pool.prefix_len() + MAX_IPV6_BITS),
    }
}
