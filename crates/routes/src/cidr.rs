//! The values of `--cluster-cidr` and `--service-cluster-ip-range`.

use std::str::FromStr;

use ipnet::IpNet;

/// At most one range of each address family, in the order given: `10.244.0.0/16,fd00::/48`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cidrs(Vec<IpNet>);

/// Why a list of ranges was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CidrsError {
    /// One item is not a CIDR.
    #[error("{0:?} is not a CIDR such as 10.244.0.0/16 or fd00::/48")]
    Malformed(String),
    /// Two items are of one family.
    #[error("{0} and {1} are of the same address family; give at most one range of each")]
    SameFamily(IpNet, IpNet),
}

impl Cidrs {
    /// The ranges, without host bits.
    pub fn ranges(&self) -> &[IpNet] {
        &self.0
    }

    /// Whether `range` lies wholly inside one of the ranges.
    pub fn contains(&self, range: &IpNet) -> bool {
        self.0.iter().any(|outer| outer.contains(range))
    }
}

impl FromStr for Cidrs {
    type Err = CidrsError;

    fn from_str(text: &str) -> Result<Self, CidrsError> {
        let mut ranges: Vec<IpNet> = Vec::new();
        if text.trim().is_empty() {
            return Ok(Self(ranges));
        }
        for item in text.split(',').map(str::trim) {
            let range = item.parse::<IpNet>().map_err(|_| CidrsError::Malformed(item.to_owned()))?.trunc();
            if let Some(other) = ranges.iter().find(|other| other.addr().is_ipv4() == range.addr().is_ipv4()) {
                return Err(CidrsError::SameFamily(*other, range));
            }
            ranges.push(range);
        }
        Ok(Self(ranges))
    }
}
