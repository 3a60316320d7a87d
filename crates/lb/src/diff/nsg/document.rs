//! Writes the rules of some destinations into the NSG's document. Other destinations, and other people's rules, stay.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Access, Direction, SecurityGroup, SecurityRule},
};

use super::destination::WantedRules;
use crate::{
    actual::{NsgRule, is_in_our_priorities},
    limits::{MAX_NSG_ADDRESSES, MAX_NSG_RULES},
    names,
    problem::Problem,
    spec::{NsgPort, SecurityRuleSpec, sorted_texts},
};

/// New allow rules take the lowest that is free, and new deny rules the highest, so that allow rules come first.
const NEW_PRIORITIES: std::ops::Range<i32> = 500..4096;

#[derive(Default)]
pub(super) struct Edit {
    /// The destinations that leave all our rules, before they join those of `additions`.
    changed: HashSet<IpAddr>,
    additions: BTreeMap<Name, (Arc<SecurityRuleSpec>, Vec<IpAddr>)>,
    /// The name prefixes of the Services whose rules under upstream's older names may be changed.
    pub(super) owners: HashSet<Name>,
    pub(super) dropped_rules: HashSet<Name>,
}

impl Edit {
    pub(super) fn set(&mut self, destinations: &[IpAddr], rules: WantedRules) {
        self.changed.extend(destinations);
        for (name, rule) in rules {
            self.additions.entry(name).or_insert_with(|| (rule, Vec::new())).1.extend(destinations);
        }
    }

    pub(super) fn apply(mut self, base: &SecurityGroup) -> Result<SecurityGroup, Problem> {
        // Rules times destinations can be millions, so that product is checked before any is turned into text.
        let added: usize = self.additions.values().map(|(_, destinations)| destinations.len()).sum();
        check(base, added, Size::of(base).destinations, MAX_NSG_ADDRESSES, "destination addresses")?;

        let mut body = base.clone();
        let rules = &mut body.properties.rules;
        self.set_edited_rules_apart(rules);
        rules.retain_mut(|rule| self.update(rule));
        for (name, (spec, destinations)) in self.additions {
            let mut rule = SecurityRule::new(name, Default::default());
            set_spec(&mut rule, &spec);
            set_destinations(&mut rule, sorted_texts(destinations));
            rules.push(rule);
        }
        assign_priorities(rules);

        let (before, after) = (Size::of(base), Size::of(&body));
        check(base, after.rules, before.rules, MAX_NSG_RULES, "rules")?;
        check(base, after.sources, before.sources, MAX_NSG_ADDRESSES, "source addresses")?;
        check(base, after.destinations, before.destinations, MAX_NSG_ADDRESSES, "destination addresses")?;
        Ok(body)
    }

    /// Undoing someone's edit of a rule would change who reaches its other destinations, which may be an orphan's or another
    /// cluster's. Such a rule keeps the edit and those destinations, under another name.
    fn set_edited_rules_apart(&self, rules: &mut [SecurityRule]) {
        let mut taken: HashSet<Name> = rules.iter().map(|rule| rule.name.clone()).collect();
        taken.extend(self.additions.keys().cloned());
        for rule in rules {
            let Some((wanted, _)) = self.additions.get(&rule.name) else { continue };
            let actual_name = NsgRule::read_spec(rule, wanted.family).map(|actual| actual.name);
            let is_edited = actual_name.as_ref() != Some(&wanted.name);
            let others = self.unchanged_destinations(rule);
            if is_edited && !others.is_empty() {
                let name = names::first_free(actual_name.as_ref().unwrap_or(&rule.name), |name| taken.contains(name));
                taken.insert(name.clone());
                *rule = SecurityRule::new(name, rule.properties.clone());
                set_destinations(rule, others);
            }
        }
    }

    fn unchanged_destinations(&self, rule: &SecurityRule) -> Vec<String> {
        let is_changed = |text: &str| text.parse().is_ok_and(|address| self.changed.contains(&address));
        sorted_texts(NsgRule::destination_texts(rule).filter(|text| !is_changed(text)))
    }

    /// Gives whether the rule stays.
    fn update(&mut self, rule: &mut SecurityRule) -> bool {
        if self.dropped_rules.contains(&rule.name) {
            return false;
        }
        let addition = self.additions.remove(&rule.name);
        let is_ours = match names::prefix_in(&rule.name) {
            Some(owner) => self.owners.contains(&owner),
            None => rule.name.starts_with(SecurityRuleSpec::NAME_PREFIX) && is_in_our_priorities(rule),
        };
        if !is_ours && addition.is_none() {
            return true;
        }
        let before = sorted_texts(NsgRule::destination_texts(rule));
        let mut after = self.unchanged_destinations(rule);
        if let Some((spec, destinations)) = addition {
            after.extend(destinations.iter().map(IpAddr::to_string));
            after.sort();
            // Someone has edited the rule, or moved it out of our priorities.
            if NsgRule::read_spec(rule, spec.family).is_none_or(|actual| actual.name != spec.name) {
                set_spec(rule, &spec);
            }
            if !is_in_our_priorities(rule) {
                rule.properties.priority = None;
            }
        }
        if after == before {
            return true;
        }
        let stays = !after.is_empty();
        set_destinations(rule, after);
        stays
    }
}

/// One item goes in Azure's singular field, and several in the plural.
fn set_list(one: &mut Option<String>, many: &mut Vec<String>, mut items: Vec<String>) {
    *one = if items.len() == 1 { items.pop() } else { None };
    *many = items;
}

fn set_destinations(rule: &mut SecurityRule, destinations: Vec<String>) {
    set_list(&mut rule.properties.destination, &mut rule.properties.destinations, destinations);
}

fn set_spec(rule: &mut SecurityRule, spec: &SecurityRuleSpec) {
    let properties = &mut rule.properties;
    properties.access = spec.access.into();
    properties.direction = Direction::Inbound.into();
    properties.protocol = spec.protocol.into();
    properties.source_port = Some("*".into());
    properties.source_ports.clear();
    set_list(&mut properties.source, &mut properties.sources, sorted_texts(spec.sources.iter()));
    // Upstream writes even a single port in the plural field, where Azure does not take `*`.
    if spec.ports.contains(&NsgPort::Any) {
        set_list(&mut properties.port, &mut properties.ports, vec![NsgPort::Any.to_string()]);
    } else {
        properties.port = None;
        properties.ports = sorted_texts(&spec.ports);
    }
}

fn assign_priorities(rules: &mut [SecurityRule]) {
    let taken: HashSet<_> = rules.iter().filter_map(|rule| rule.properties.priority).collect();
    let mut free = NEW_PRIORITIES.filter(|priority| !taken.contains(priority));
    for rule in rules.iter_mut().filter(|rule| rule.name.starts_with(SecurityRuleSpec::NAME_PREFIX)) {
        let properties = &mut rule.properties;
        if properties.priority.is_none() {
            properties.priority = if properties.access == Access::Allow { free.next() } else { free.next_back() };
        }
    }
}

/// What counts against Azure's limits.
struct Size {
    rules: usize,
    sources: usize,
    destinations: usize,
}

impl Size {
    fn of(nsg: &SecurityGroup) -> Self {
        let rules = &nsg.properties.rules;
        Self {
            rules: rules.len(),
            sources: rules.iter().map(|rule| rule.properties.sources.len().max(1)).sum(),
            destinations: rules.iter().map(|rule| rule.properties.destinations.len().max(1)).sum(),
        }
    }
}

/// An NSG that is over a limit already may still shrink.
fn check(nsg: &SecurityGroup, after: usize, before: usize, max: usize, what: &'static str) -> Result<(), Problem> {
    if after > max && after > before { Err(Problem::Limit { resource: nsg.name.clone(), max, what }) } else { Ok(()) }
}
