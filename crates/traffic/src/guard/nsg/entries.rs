//! Our NSG rules, by destination and by port.
//!
//! Other people's rules are left out. What they open or shut is theirs to decide, and never a reason to refuse.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    ops::RangeInclusive,
};

use azure_ccm_arm::network::{Access, Family, SecurityGroup, SecurityRule, TransportProtocol};

use crate::{
    guard::ownership::is_generated_nsg_rule,
    security_rule::{InboundRule, destination_texts},
    sources::{ANY, Sources, VIRTUAL_NETWORK},
};

/// Indexes into [`Entries::rules`], by priority.
pub(super) type RuleList = Vec<usize>;

/// Our rules in one or two versions of the NSG. A rule whose destinations alone differ is held once.
#[derive(Default)]
pub(super) struct Entries<'a> {
    pub(super) rules: Vec<InboundRule<'a>>,
    by_priority: HashMap<i32, usize>,
}

/// Ports that the same rules cover.
pub(super) struct Span {
    pub(super) ports: RangeInclusive<u16>,
    pub(super) before: RuleList,
    pub(super) after: RuleList,
}

fn is_same_but_for_destinations(left: &SecurityRule, right: &SecurityRule) -> bool {
    let left = &left.properties;
    let right = &right.properties;
    left.access == right.access
        && left.protocol == right.protocol
        && left.source == right.source
        && left.sources == right.sources
        && left.port == right.port
        && left.ports == right.ports
}

impl<'a> Entries<'a> {
    /// Adds one version of the NSG, and gives its rules for each single address.
    pub(super) fn read(&mut self, nsg: &'a SecurityGroup) -> HashMap<IpAddr, RuleList> {
        let ours = nsg.properties.rules.iter().filter(|rule| is_generated_nsg_rule(&rule.name));
        let mut rules: Vec<_> = ours.filter_map(InboundRule::new).collect();
        rules.sort_by_key(|rule| rule.priority);
        let mut by_address = HashMap::<_, RuleList>::new();
        for rule in rules {
            let document = rule.document;
            let index = self.intern(rule);
            for address in destination_texts(document).filter_map(|text| text.parse().ok()) {
                by_address.entry(address).or_default().push(index);
            }
        }
        by_address
    }

    fn intern(&mut self, rule: InboundRule<'a>) -> usize {
        if let Some(&index) = self.by_priority.get(&rule.priority)
            && is_same_but_for_destinations(self.rules[index].document, rule.document)
        {
            return index;
        }
        self.by_priority.insert(rule.priority, self.rules.len());
        self.rules.push(rule);
        self.rules.len() - 1
    }

    /// Cuts the ports wherever one of the rules begins or ends, and gives the spans whose rules differ.
    pub(super) fn changed_spans(&self, before: &[usize], after: &[usize], protocol: TransportProtocol) -> Vec<Span> {
        let ranges = |index: usize| {
            let rule = &self.rules[index];
            let ports = if rule.has_protocol(protocol) { rule.ports.as_slice() } else { &[] };
            ports.iter().filter(|ports| !ports.is_empty())
        };
        let mut starts = BTreeSet::from([0]);
        for ports in before.iter().chain(after).flat_map(|index| ranges(*index)) {
            starts.insert(*ports.start());
            starts.extend(ports.end().checked_add(1));
        }
        let ends = starts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
        let span = |(start, end): (&u16, u16)| Span { ports: *start..=end, before: Vec::new(), after: Vec::new() };
        let mut spans: Vec<_> = starts.iter().zip(ends).map(span).collect();

        let mut fill = |rules: &[usize], list: fn(&mut Span) -> &mut RuleList| {
            for &index in rules {
                for ports in ranges(index) {
                    let first = spans.partition_point(|span| span.ports.start() < ports.start());
                    for span in spans[first..].iter_mut().take_while(|span| span.ports.end() <= ports.end()) {
                        list(span).push(index);
                    }
                }
            }
        };
        fill(before, |span| &mut span.before);
        fill(after, |span| &mut span.after);
        spans.retain(|span| span.before != span.after);
        spans
    }

    pub(super) fn denies(&self, rules: &[usize]) -> bool {
        rules.iter().any(|index| self.rules[*index].access == Access::Deny)
    }

    /// The sources that these rules admit, followed by Azure's default rules.
    pub(super) fn admitted(&self, rules: &[usize], family: Family, is_in_virtual_network: bool) -> Sources {
        let mut admitted = Sources::none(family);
        let mut denied = Sources::none(family);
        for rule in rules.iter().map(|index| &self.rules[*index]) {
            match rule.access {
                Access::Allow => admitted.add(&rule.sources(family).minus(&denied)),
                Access::Deny => denied.add(rule.sources(family)),
            }
        }
        if is_in_virtual_network && !denied.has_tag(ANY) {
            admitted.add(&Sources::tag(family, VIRTUAL_NETWORK).minus(&denied));
        }
        admitted
    }
}
