//! Works out the NSG rules of one destination address from all claims on it.
//!
//! Rules are compared by what they admit, not by their form, so that nothing is written for a difference of grouping.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Access, Family, SecurityRuleProtocol},
};

use super::claims::{Claim, DestinationKind};
use crate::{
    actual::NsgRule,
    evidence::NsgTie,
    spec::{NsgPort, NsgSource, SecurityRuleSpec, SourceRules},
};

/// Rules by name. A name is a hash of the rest, so equal names mean equal rules.
pub(super) type WantedRules = BTreeMap<Name, Arc<SecurityRuleSpec>>;

pub(super) struct Destination<'a> {
    family: Family,
    actual: Vec<&'a NsgRule>,
    admissions: Vec<Admission<'a>>,
    /// Rules that the destination is to be in, for ports that no admission decides.
    copies: Vec<&'a Arc<SecurityRuleSpec>>,
    releases: Vec<&'a NsgTie>,
    kept_ports: BTreeSet<u16>,
    /// Some claim needs the deny rule over all ports to stay, if it is there.
    keeps_deny_all: bool,
    /// The Services, by position, that are on the address and whose rules are not being worked out.
    bystanders: BTreeSet<usize>,
}

struct Admission<'a> {
    service: usize,
    rules: &'a SourceRules,
    kind: DestinationKind,
}

impl<'a> Destination<'a> {
    pub(super) fn new(family: Family, actual: Vec<&'a NsgRule>) -> Self {
        Self {
            family,
            actual,
            admissions: Vec::new(),
            copies: Vec::new(),
            releases: Vec::new(),
            kept_ports: BTreeSet::new(),
            keeps_deny_all: false,
            bystanders: BTreeSet::new(),
        }
    }

    /// The claim of a Service that is not chosen for this write only keeps what the Service has.
    pub(super) fn add(&mut self, service: usize, claim: &'a Claim, is_chosen: bool) {
        match claim {
            Claim::Admit { rules, kind, .. } if is_chosen => {
                // A Service that keeps out of the NSG counts on other people's rules, which a deny rule must not shadow.
                if rules.ports.is_empty() {
                    self.bystanders.insert(service);
                }
                self.admissions.push(Admission { service, rules, kind: *kind });
            }
            Claim::Admit { rules, .. } => {
                self.kept_ports.extend(rules.ports.values().flatten());
                self.keeps_deny_all |= rules.denies_others;
                self.bystanders.insert(service);
            }
            Claim::Keep { ports, keeps_deny_all, .. } => {
                self.kept_ports.extend(ports);
                self.keeps_deny_all |= keeps_deny_all;
                self.bystanders.insert(service);
            }
            Claim::Copy { rules, .. } if is_chosen => self.copies.extend(rules),
            Claim::Release(tie) if is_chosen => self.releases.push(tie),
            Claim::Copy { .. } | Claim::Release(_) => {}
        }
    }

    /// The rules that the destination is to be in, unless they admit the same as those that it is in.
    pub(super) fn change(&self) -> Option<WantedRules> {
        if self.admissions.is_empty() && self.copies.is_empty() && self.releases.is_empty() {
            return None;
        }
        let wanted = self.wanted(self.needs_deny_all());
        let has_hand_edited_rule = self.actual.iter().any(|rule| rule.spec(self.family).is_none());
        if has_hand_edited_rule && self.is_wholly_released() {
            return Some(wanted);
        }
        let older_count = self.actual.iter().filter(|rule| rule.has_older_name()).count();
        let is_same = if older_count == 0 {
            self.is_equivalent_to(&wanted)
        } else if older_count == self.actual.len() {
            // Under its older names, upstream denied port by port.
            self.is_equivalent_to(&self.wanted(false))
        } else {
            // An older deny rule comes right after its own allow rules, and so before any that were added since.
            self.is_equivalent_to(&wanted) && !self.actual.iter().any(|rule| rule.has_older_name() && rule.denies())
        };
        (!is_same).then_some(wanted)
    }

    /// The Services for which upstream's deny rule stays over all ports of the Nodes.
    pub(super) fn left_under_deny_all(&self) -> impl Iterator<Item = usize> {
        let is_left =
            |admission: &&Admission<'_>| admission.kind == DestinationKind::Nodes && admission.rules.denies_others;
        let has_deny_all = self.has_deny_all();
        self.admissions
            .iter()
            .filter(move |admission| has_deny_all && is_left(admission))
            .map(|admission| admission.service)
    }

    fn actual_specs(&self) -> impl Iterator<Item = &'a Arc<SecurityRuleSpec>> {
        self.actual.iter().filter_map(|rule| rule.spec(self.family))
    }

    fn has_deny_all(&self) -> bool {
        self.actual_specs().any(|spec| spec.is_deny_all())
    }

    fn is_wholly_released(&self) -> bool {
        self.releases.iter().any(|tie| tie.covers_every_port())
    }

    /// Upstream's deny rule covers every port of its destinations. It is added only where that harms nobody, and otherwise
    /// each Service gets one for its own ports.
    fn needs_deny_all(&self) -> bool {
        let mut denying = self.admissions.iter().filter(|admission| admission.rules.denies_others);
        if self.has_deny_all() {
            // Entries that are not ours to remove may be another cluster's, and so may the deny rule.
            let has_unknown_entries =
                !self.is_wholly_released() && self.kept().any(|rule| rule.access == Access::Allow);
            return denying.next().is_some() || self.keeps_deny_all || has_unknown_entries;
        }
        let is_only_bystander =
            |admission: &Admission<'_>| self.bystanders.iter().all(|other| *other == admission.service);
        denying.any(|admission| admission.kind == DestinationKind::Exclusive && is_only_bystander(admission))
    }

    fn wanted(&self, has_deny_all: bool) -> WantedRules {
        let mut rules: Vec<_> = self.kept().collect();
        if has_deny_all {
            rules.push(Arc::new(SecurityRuleSpec::deny_all(self.family)));
        }
        for Admission { rules: own, kind, .. } in &self.admissions {
            rules.extend(own.allow.iter().filter(|rule| rule.family == self.family).cloned());
            if has_deny_all && own.needs_virtual_network() {
                rules.extend(own.on_own_ports(
                    self.family,
                    Access::Allow,
                    BTreeSet::from([NsgSource::virtual_network()]),
                ));
            }
            if !has_deny_all && own.denies_others {
                rules.extend(own.on_own_ports(self.family, Access::Deny, BTreeSet::from([NsgSource::any()])));
                // The health probe goes to the node port too, and a Node that fails it gets no traffic at all.
                if *kind == DestinationKind::Nodes {
                    let probes =
                        own.on_own_ports(self.family, Access::Allow, BTreeSet::from([NsgSource::load_balancer()]));
                    rules.extend(probes.into_iter().filter(|rule| rule.protocol != SecurityRuleProtocol::Udp));
                }
            }
        }
        rules.into_iter().map(|rule| (rule.name.clone(), rule)).collect()
    }

    /// What stays of the rules that the destination is in. A Service's own ports are its alone to decide, whoever else would
    /// keep them.
    fn kept(&self) -> impl Iterator<Item = Arc<SecurityRuleSpec>> {
        let stays = move |protocol: SecurityRuleProtocol, port: &NsgPort| match port {
            NsgPort::Number(port) if self.is_admitted(protocol, *port) => false,
            NsgPort::Number(port) => {
                self.kept_ports.contains(port) || !self.releases.iter().any(|tie| tie.covers(*port))
            }
            NsgPort::Any | NsgPort::Other(_) => !self.is_wholly_released(),
        };
        let specs = self.actual_specs().chain(self.copies.iter().copied()).filter(|spec| !spec.is_deny_all());
        specs.filter_map(move |spec| spec.for_ports(|port| stays(spec.protocol, port)))
    }

    fn is_admitted(&self, protocol: SecurityRuleProtocol, port: u16) -> bool {
        let overlaps =
            |other: SecurityRuleProtocol| other == protocol || [other, protocol].contains(&SecurityRuleProtocol::Any);
        let mut own_ports = self.admissions.iter().flat_map(|admission| &admission.rules.ports);
        own_ports.any(|(own_protocol, ports)| overlaps(*own_protocol) && ports.contains(&port))
    }

    fn is_equivalent_to(&self, wanted: &WantedRules) -> bool {
        let actual_names: BTreeSet<&Name> = self.actual_specs().map(|spec| &spec.name).collect();
        if actual_names.into_iter().eq(wanted.keys()) {
            return true;
        }
        let actual = sources_by_port(self.actual_specs());
        let wanted = sources_by_port(wanted.values());
        actual.keys().eq(wanted.keys()) && actual.values().zip(wanted.values()).all(|(a, b)| union(a) == union(b))
    }
}

type SourcesByPort<'a> = BTreeMap<(Access, SecurityRuleProtocol, &'a NsgPort), Vec<&'a BTreeSet<NsgSource>>>;

/// The sets of sources are borrowed, so that the cost is not their size times the number of ports.
fn sources_by_port<'a>(rules: impl Iterator<Item = &'a Arc<SecurityRuleSpec>>) -> SourcesByPort<'a> {
    let mut by_port = SourcesByPort::new();
    for rule in rules {
        for port in &rule.ports {
            by_port.entry((rule.access, rule.protocol, port)).or_default().push(&rule.sources);
        }
    }
    by_port
}

fn union<'a>(sets: &[&'a BTreeSet<NsgSource>]) -> BTreeSet<&'a NsgSource> {
    sets.iter().copied().flatten().collect()
}
