//! Reads grants from an NSG's rules, and writes them back. Rules that are not ours stay as they are.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Family, SecurityRule},
};

use crate::intent::Grant;

const PREFIX: &str = "k8s-azure-lb";
const PRIORITIES: std::ops::RangeInclusive<i32> = 500..=4096;

/// What our rules grant on each address.
pub(super) fn read(rules: &[SecurityRule]) -> HashMap<IpAddr, BTreeSet<Arc<Grant>>> {
    let mut held = HashMap::<_, BTreeSet<_>>::new();
    for rule in rules.iter().filter(|rule| is_owned(rule)) {
        let [v4, v6] = [Family::V4, Family::V6].map(|family| Arc::new(grant_in(rule, family)));
        for address in destinations(rule).iter().filter_map(|text| text.parse::<IpAddr>().ok()) {
            held.entry(address).or_default().insert(Arc::clone(if address.is_ipv4() { &v4 } else { &v6 }));
        }
    }
    held
}

/// Gives each of the `changed` addresses just these grants.
pub(super) fn write(rules: &mut Vec<SecurityRule>, changed: &BTreeMap<IpAddr, BTreeSet<Grant>>) {
    let mut added = BTreeMap::<&Grant, Vec<String>>::new();
    for (address, grant) in
        changed.iter().flat_map(|(address, grants)| grants.iter().map(move |grant| (address, grant)))
    {
        added.entry(grant).or_default().push(address.to_string());
    }
    let mut added: BTreeMap<_, _> =
        added.into_iter().map(|(grant, addresses)| (grant.rule_name(), (grant, addresses))).collect();
    rules.retain_mut(|rule| {
        let addition = added.remove(&rule.name);
        if !is_owned(rule) && addition.is_none() {
            return true;
        }
        let before = destinations(rule);
        let mut after = before.clone();
        after.retain(|text| text.parse().map_or(true, |address| !changed.contains_key(&address)));
        if let Some((grant, addresses)) = addition {
            after.extend(addresses);
            if grant_in(rule, grant.family) != *grant {
                shape(rule, grant);
            }
            // One of our rules that was moved out of our range is brought back.
            rule.properties.priority.take_if(|priority| !PRIORITIES.contains(priority));
        }
        if after != before {
            (rule.properties.destination, rule.properties.destinations) = one_or_many(&after);
        }
        !after.is_empty() || before.is_empty()
    });
    for (name, (grant, addresses)) in added {
        let mut rule = SecurityRule::new(name, Default::default());
        shape(&mut rule, grant);
        (rule.properties.destination, rule.properties.destinations) = one_or_many(&addresses.into_iter().collect());
        rules.push(rule);
    }
    let taken: HashSet<_> = rules.iter().filter_map(|rule| rule.properties.priority).collect();
    let mut free = (*PRIORITIES.start()..*PRIORITIES.end()).filter(|priority| !taken.contains(priority));
    for properties in rules
        .iter_mut()
        .filter(|rule| rule.name.starts_with(PREFIX))
        .map(|rule| &mut rule.properties)
        .filter(|properties| properties.priority.is_none())
    {
        properties.priority =
            if properties.access.as_str().eq_ignore_ascii_case("Allow") { free.next() } else { free.next_back() };
    }
}

fn is_owned(rule: &SecurityRule) -> bool {
    rule.name.starts_with(PREFIX) && rule.properties.priority.is_some_and(|priority| PRIORITIES.contains(&priority))
}

fn either(one: Option<&String>, many: &[String]) -> BTreeSet<String> {
    one.into_iter().chain(many).filter(|item| !item.is_empty()).cloned().collect()
}

fn destinations(rule: &SecurityRule) -> BTreeSet<String> {
    either(rule.properties.destination.as_ref(), &rule.properties.destinations)
}

fn grant_in(rule: &SecurityRule, family: Family) -> Grant {
    let properties = &rule.properties;
    let is_plain =
        properties.direction.as_str().eq_ignore_ascii_case("Inbound") && properties.source_port.as_deref() == Some("*");
    Grant {
        family,
        allows: properties.access.as_str().eq_ignore_ascii_case("Allow"),
        protocol: if is_plain { properties.protocol.as_str().into() } else { Name::default() },
        sources: either(properties.source.as_ref(), &properties.sources),
        ports: either(properties.port.as_ref(), &properties.ports),
    }
}

fn one_or_many(items: &BTreeSet<String>) -> (Option<String>, Vec<String>) {
    if items.len() == 1 { (items.first().cloned(), Vec::new()) } else { (None, items.iter().cloned().collect()) }
}

fn shape(rule: &mut SecurityRule, grant: &Grant) {
    let properties = &mut rule.properties;
    properties.access = if grant.allows { "Allow" } else { "Deny" }.into();
    (properties.direction, properties.protocol, properties.source_port) =
        ("Inbound".into(), grant.protocol.as_str().into(), Some("*".into()));
    (properties.source, properties.sources) = one_or_many(&grant.sources);
    (properties.port, properties.ports) =
        if grant.allows { (None, grant.ports.iter().cloned().collect()) } else { one_or_many(&grant.ports) };
}
