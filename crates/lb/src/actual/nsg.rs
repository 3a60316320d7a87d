//! The NSG's rules that a cloud controller manager made, indexed by destination.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Access, Direction, Family, SecurityGroup, SecurityRule},
};

use crate::{
    names::prefix_in,
    spec::{NsgPort, NsgSource, SecurityRuleSpec},
};

/// Upstream treats a rule with any other priority as someone else's, whatever the rule's name.
const OUR_PRIORITIES: RangeInclusive<i32> = 500..=4096;

#[derive(Debug)]
pub(crate) struct NsgIndex {
    document: Arc<SecurityGroup>,
    rules: Vec<NsgRule>,
    /// The NSG with only the rules that no cloud controller manager made.
    foreign: SecurityGroup,
    /// Positions in `rules`.
    by_destination: HashMap<IpAddr, Vec<usize>>,
    by_owner: HashMap<Name, Vec<usize>>,
}

/// A rule under one of upstream's names. Another cluster may have made it, or have destinations in it.
#[derive(Debug)]
pub(crate) struct NsgRule {
    pub(crate) name: Name,
    /// Before 2024 upstream named each rule after one Service. This is that Service's name prefix.
    pub(crate) owner: Option<Name>,
    pub(crate) priority: i32,
    pub(crate) destinations: Vec<IpAddr>,
    /// The rule also has a destination such as `*`, which is no single address.
    pub(crate) has_wide_destination: bool,
    pub(crate) ports: BTreeSet<NsgPort>,
    /// One for each family among the destinations. Empty if someone has edited the rule into a form that we never
    /// write.
    specs: Vec<Arc<SecurityRuleSpec>>,
}

pub(crate) fn is_in_our_priorities(rule: &SecurityRule) -> bool {
    rule.properties.priority.is_some_and(|priority| OUR_PRIORITIES.contains(&priority))
}

/// Azure has a singular and a plural field for each list, and one of the two is empty.
fn either<'a>(one: &'a Option<String>, many: &'a [String]) -> impl Iterator<Item = &'a str> {
    one.iter().chain(many).map(String::as_str).filter(|item| !item.is_empty())
}

impl NsgIndex {
    pub(super) fn new(document: Arc<SecurityGroup>) -> Self {
        let mut rules = Vec::new();
        let mut foreign = SecurityGroup::default();
        for rule in &document.properties.rules {
            match NsgRule::read(rule) {
                Some(rule) => rules.push(rule),
                None => foreign.properties.rules.push(rule.clone()),
            }
        }
        let mut by_destination = HashMap::<_, Vec<_>>::new();
        let mut by_owner = HashMap::<_, Vec<_>>::new();
        for (position, rule) in rules.iter().enumerate() {
            for destination in &rule.destinations {
                by_destination.entry(*destination).or_default().push(position);
            }
            if let Some(owner) = &rule.owner {
                by_owner.entry(owner.clone()).or_default().push(position);
            }
        }
        Self { document, rules, foreign, by_destination, by_owner }
    }

    pub(crate) fn document(&self) -> &Arc<SecurityGroup> {
        &self.document
    }

    pub(crate) fn rules(&self) -> &[NsgRule] {
        &self.rules
    }

    /// The NSG as it would be without the rules that a cloud controller manager made.
    pub(crate) fn foreign(&self) -> &SecurityGroup {
        &self.foreign
    }

    pub(crate) fn destinations(&self) -> impl Iterator<Item = IpAddr> {
        self.by_destination.keys().copied()
    }

    /// Positions in [`Self::rules`].
    pub(crate) fn positions_for(&self, destination: IpAddr) -> &[usize] {
        self.by_destination.get(&destination).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn rules_for(&self, destination: IpAddr) -> impl Iterator<Item = &NsgRule> {
        self.positions_for(destination).iter().map(|position| &self.rules[*position])
    }

    pub(crate) fn has_older_names(&self) -> bool {
        !self.by_owner.is_empty()
    }

    pub(crate) fn rules_named_after(&self, prefix: &Name) -> impl Iterator<Item = &NsgRule> {
        self.by_owner.get(prefix).into_iter().flatten().map(|position| &self.rules[*position])
    }
}

impl NsgRule {
    /// Whether the rule is named after a Service, as upstream's were before 2024.
    pub(crate) fn has_older_name(&self) -> bool {
        self.owner.is_some()
    }

    fn read(rule: &SecurityRule) -> Option<Self> {
        let owner = prefix_in(&rule.name);
        let has_current_name = rule.name.starts_with(SecurityRuleSpec::NAME_PREFIX) && is_in_our_priorities(rule);
        if owner.is_none() && !has_current_name {
            return None;
        }
        let properties = &rule.properties;
        let destinations: Vec<IpAddr> = Self::destination_texts(rule).filter_map(|text| text.parse().ok()).collect();
        let families: BTreeSet<_> = destinations.iter().copied().map(Family::of).collect();
        Some(Self {
            name: rule.name.clone(),
            owner,
            priority: properties.priority.unwrap_or(i32::MAX),
            has_wide_destination: Self::destination_texts(rule).count() > destinations.len(),
            destinations,
            ports: either(&properties.port, &properties.ports).map(NsgPort::from).collect(),
            specs: families.into_iter().filter_map(|family| Self::read_spec(rule, family)).map(Arc::new).collect(),
        })
    }

    pub(crate) fn destination_texts(rule: &SecurityRule) -> impl Iterator<Item = &str> {
        either(&rule.properties.destination, &rule.properties.destinations)
    }

    /// What a rule does for destinations of one family. `None` unless it is of the form that we write.
    pub(crate) fn read_spec(rule: &SecurityRule, family: Family) -> Option<SecurityRuleSpec> {
        let properties = &rule.properties;
        if properties.direction != Direction::Inbound || properties.source_port.as_deref() != Some("*") {
            return None;
        }
        let sources = either(&properties.source, &properties.sources).map(NsgSource::from).collect();
        let ports = either(&properties.port, &properties.ports).map(NsgPort::from).collect();
        let access = properties.access.known()?;
        Some(SecurityRuleSpec::new(family, access, properties.protocol.known()?, Arc::new(sources), ports))
    }

    pub(crate) fn spec(&self, family: Family) -> Option<&Arc<SecurityRuleSpec>> {
        self.specs.iter().find(|spec| spec.family == family)
    }

    pub(crate) fn denies(&self) -> bool {
        self.specs.iter().any(|spec| spec.access == Access::Deny)
    }
}
