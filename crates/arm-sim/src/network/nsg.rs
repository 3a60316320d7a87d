//! Network security groups.

use std::collections::HashSet;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    answer::{Outcome, require},
    json::{children, either, text},
};

const MAX_RULES: usize = 1000;

pub(super) fn check_rules(rules: &[Value]) -> Outcome<()> {
    require(rules.len() <= MAX_RULES, "SecurityRuleCountLimitReached", "this many rules")?;
    let mut priorities = HashSet::new();
    for rule in rules {
        let name = text(&rule["name"]);
        let priority = rule["properties"]["priority"].as_u64().unwrap_or_default();
        require(priorities.insert((priority, text(&rule["properties"]["direction"]))), "SecurityRuleConflict", name)?;
        require((100..=4096).contains(&priority), "SecurityRuleInvalidPriority", name)?;
        in_one_form(rule, "destinationPortRange", "destinationPortRanges")?;
        for side in ["source", "destination"] {
            if !children(rule, &format!("{side}ApplicationSecurityGroups")).is_empty() {
                continue;
            }
            let prefixes = in_one_form(rule, &format!("{side}AddressPrefix"), &format!("{side}AddressPrefixes"))?;
            require(!overlap(&prefixes), "OverlappingSubnetsNotPermittedInSecurityRule", name)?;
        }
    }
    Ok(())
}

/// The values of a field, which must be written in the singular or in the plural, and not in both.
fn in_one_form<'a>(rule: &'a Value, singular: &str, plural: &str) -> Outcome<Vec<&'a str>> {
    let has_singular = !text(&rule["properties"][singular]).is_empty();
    let has_plural = !children(rule, plural).is_empty();
    require(has_singular != has_plural, "SecurityRuleParameterContainsUnsupportedValue", singular)?;
    Ok(either(rule, singular, plural).collect())
}

fn overlap(prefixes: &[&str]) -> bool {
    let mut ranges: Vec<IpNet> = prefixes.iter().filter_map(|prefix| prefix.parse().ok()).collect();
    // In this order, a range that contains any other contains the next.
    ranges.sort_by_key(|range| (range.network(), range.prefix_len()));
    ranges.windows(2).any(|pair| pair[0].contains(&pair[1]))
}

/// The rules that every group has below those of its owner.
pub(super) fn default_rules() -> Value {
    let rules = [
        ("AllowVnetInBound", 65000, "Inbound", "Allow", "VirtualNetwork", "VirtualNetwork"),
        ("AllowAzureLoadBalancerInBound", 65001, "Inbound", "Allow", "AzureLoadBalancer", "*"),
        ("DenyAllInBound", 65500, "Inbound", "Deny", "*", "*"),
        ("AllowVnetOutBound", 65000, "Outbound", "Allow", "VirtualNetwork", "VirtualNetwork"),
        ("AllowInternetOutBound", 65001, "Outbound", "Allow", "*", "Internet"),
        ("DenyAllOutBound", 65500, "Outbound", "Deny", "*", "*"),
    ];
    let document = |(name, priority, direction, access, source, destination)| {
        json!({"name": name, "properties": {
            "priority": priority,
            "direction": direction,
            "access": access,
            "protocol": "*",
            "sourceAddressPrefix": source,
            "sourcePortRange": "*",
            "destinationAddressPrefix": destination,
            "destinationPortRange": "*",
        }})
    };
    rules.into_iter().map(document).collect()
}
