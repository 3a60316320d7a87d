//! An NSG rule, parsed once, since the checks ask about it for every Service and Node.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm_sim::json::{children, either, text};
use ipnet::IpNet;
use serde_json::Value;

pub(super) struct SecurityRule {
    pub(super) is_allow: bool,
    pub(super) sources: Prefixes,
    pub(super) destinations: Prefixes,
    protocol: String,
    /// `None` is every port.
    ports: Option<BTreeSet<u16>>,
}

/// The sources or the destinations of a rule.
#[derive(Default)]
pub(super) struct Prefixes {
    addresses: BTreeSet<IpAddr>,
    ranges: Vec<IpNet>,
    /// With `*`.
    tags: Vec<String>,
}

impl SecurityRule {
    /// By priority.
    pub(super) fn all_of(nsg: &Value) -> Vec<Self> {
        let mut rules: Vec<_> = children(nsg, "securityRules").iter().collect();
        rules.sort_by_cached_key(|rule| rule["properties"]["priority"].as_u64());
        rules.into_iter().map(Self::new).collect()
    }

    fn new(rule: &Value) -> Self {
        let ports = either(rule, "destinationPortRange", "destinationPortRanges");
        Self {
            is_allow: rule["properties"]["access"] == "Allow",
            sources: Prefixes::new(either(rule, "sourceAddressPrefix", "sourceAddressPrefixes")),
            destinations: Prefixes::new(either(rule, "destinationAddressPrefix", "destinationAddressPrefixes")),
            protocol: text(&rule["properties"]["protocol"]).into(),
            ports: ports.map(|port| port.parse().ok()).collect(),
        }
    }

    pub(super) fn takes(&self, protocol: &str, port: u16) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port)) && ["*", protocol].contains(&&*self.protocol)
    }
}

impl Prefixes {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let mut prefixes = Self::default();
        for text in texts {
            if let Ok(address) = text.parse() {
                prefixes.addresses.insert(address);
            } else if let Ok(range) = text.parse() {
                prefixes.ranges.push(range);
            } else {
                prefixes.tags.push(text.into());
            }
        }
        prefixes
    }

    pub(super) fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|held| held == tag)
    }

    pub(super) fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
            || self.has_tag("*")
            || self.ranges.iter().any(|range| range.contains(&address))
    }
}
