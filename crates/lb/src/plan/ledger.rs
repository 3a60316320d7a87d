//! The NSG's rules, worked out address by address from all the Services that have a say in each.
//!
//! Rules are compared by what they admit, not by their shape, so that nothing is written for a difference of form.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name, ResourceId, Tagging,
    network::{Family, SecurityGroup, SecurityRule},
};

use crate::{
    Uid,
    intent::{Access, Grant, Subject},
    problem::Problem,
};

const PREFIX: &str = "k8s-azure-lb";
const PRIORITIES: std::ops::RangeInclusive<i32> = 500..=4096;
const MOST_RULES: usize = 1_000;
const MOST_ADDRESSES: usize = 4_000;

/// A say in what reaches some addresses.
pub(super) struct Claim {
    /// `None` asks only that `ports` stay as they are.
    subject: Option<Arc<Subject>>,
    current: HashSet<IpAddr>,
    /// Addresses that may have entries of its, and are to have none unless they are current.
    former: Vec<IpAddr>,
    ports: BTreeSet<String>,
}

pub(crate) struct Ledger {
    pub(super) base: Arc<SecurityGroup>,
    tagging: Tagging,
    held: HashMap<IpAddr, BTreeSet<Arc<Grant>>>,
    pub(super) claims: Vec<Claim>,
    pub(super) unswept: HashSet<IpAddr>,
    pub(super) knows_all_public_addresses: bool,
    pub(super) is_in_use: bool,
}

/// The new grants of the addresses that change, and the Services that they change for.
#[derive(Default)]
struct Changes<'a> {
    grants: BTreeMap<IpAddr, BTreeSet<Grant>>,
    causes: HashSet<&'a Uid>,
}

/// One source reaching, or not reaching, one port.
type Atom<'a> = (bool, &'a Name, &'a str, &'a str);

fn atoms<'a>(grants: impl IntoIterator<Item = &'a Grant>) -> HashSet<Atom<'a>> {
    let of = |grant: &'a Grant| {
        grant.sources.iter().flat_map(move |source| {
            grant.ports.iter().map(move |port| (grant.allows, &grant.protocol, &**source, &**port))
        })
    };
    grants.into_iter().flat_map(of).collect()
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
    let is_plain = properties.direction == "Inbound" && properties.source_port.as_deref() == Some("*");
    Grant {
        family,
        allows: properties.access == "Allow",
        protocol: if is_plain { properties.protocol.clone() } else { Name::default() },
        sources: either(properties.source.as_ref(), &properties.sources),
        ports: either(properties.port.as_ref(), &properties.ports),
    }
}

impl Claim {
    pub(super) fn standing(addresses: Vec<IpAddr>, ports: BTreeSet<String>) -> Self {
        Self { subject: None, current: HashSet::new(), former: addresses, ports }
    }

    pub(super) fn settled(
        subject: Arc<Subject>,
        current: Vec<IpAddr>,
        former: Vec<IpAddr>,
        ports: BTreeSet<String>,
    ) -> Self {
        Self { subject: Some(subject), current: current.into_iter().collect(), former, ports }
    }

    fn uid(&self) -> Option<&Uid> {
        self.subject.as_ref().map(|subject| &subject.service.uid)
    }

    fn access(&self) -> Option<&Access> {
        Some(&self.subject.as_ref()?.intent.as_ref().ok()?.access)
    }

    fn access_to(&self, address: IpAddr) -> Option<&Access> {
        self.access().filter(|_| self.current.contains(&address))
    }
}

impl Ledger {
    pub(super) fn new(base: Arc<SecurityGroup>, tagging: Tagging) -> Self {
        let mut held = HashMap::<_, BTreeSet<_>>::new();
        for rule in base.properties.rules.iter().filter(|rule| is_owned(rule)) {
            let [v4, v6] = [Family::V4, Family::V6].map(|family| Arc::new(grant_in(rule, family)));
            for address in destinations(rule).iter().filter_map(|text| text.parse::<IpAddr>().ok()) {
                held.entry(address).or_default().insert(Arc::clone(if address.is_ipv4() { &v4 } else { &v6 }));
            }
        }
        Self {
            base,
            tagging,
            held,
            claims: Vec::new(),
            unswept: HashSet::new(),
            knows_all_public_addresses: true,
            is_in_use: false,
        }
    }

    pub(super) fn needs_upkeep(&self) -> bool {
        self.is_in_use
            && (self.base.properties.provisioning_state == "Failed" || self.tagging.apply(&mut self.base.tags.clone()))
    }

    /// The Services that want a change, in the order of their claims.
    pub(super) fn causes(&self) -> Vec<Uid> {
        let causes = self.changes(&HashSet::new()).causes;
        self.claims.iter().filter_map(Claim::uid).filter(|uid| causes.contains(uid)).cloned().collect()
    }

    pub(super) fn concerned_with(&self, ids: &[ResourceId]) -> Vec<Uid> {
        let names: HashSet<_> = ids.iter().map(ResourceId::name).collect();
        let is_named = |access: &Access| {
            [Family::V4, Family::V6]
                .into_iter()
                .flat_map(|family| access.grants(family, true))
                .any(|grant| names.contains(&grant.rule_name()))
        };
        self.claims
            .iter()
            .filter(|claim| claim.access().is_some_and(is_named))
            .filter_map(Claim::uid)
            .cloned()
            .collect()
    }

    fn changes(&self, left_out: &HashSet<&Uid>) -> Changes<'_> {
        let is_settled = |claim: &&Claim| claim.uid().is_some_and(|uid| !left_out.contains(uid));
        let mut claims = HashMap::<_, Vec<&Claim>>::new();
        for claim in &self.claims {
            for address in
                claim.current.iter().chain(claim.former.iter().filter(|address| !claim.current.contains(address)))
            {
                claims.entry(*address).or_default().push(claim);
            }
        }
        let mut changes = Changes::default();
        for (address, claims) in &claims {
            let (settled, standing): (Vec<_>, Vec<_>) = claims.iter().copied().partition(is_settled);
            if !settled.is_empty() {
                self.settle(*address, &settled, &standing, &mut changes);
            }
        }
        // Addresses that nobody claims go along with any write. They call for one only when they may be the own of a Service
        // that is changing or leaving, or are in a Service's rules for the nodes.
        let is_private = |address: &IpAddr| {
            matches!(address, IpAddr::V4(v4) if v4.is_private())
                || matches!(address, IpAddr::V6(v6) if v6.is_unique_local())
        };
        let is_stray = |address: &IpAddr| {
            !claims.contains_key(address)
                && !self.unswept.contains(address)
                && (self.knows_all_public_addresses || is_private(address))
        };
        for (address, held) in self.held.iter().filter(|(address, _)| is_stray(address)) {
            changes.grants.insert(*address, BTreeSet::new());
            let may_own = |claim: &&Claim| {
                let Some(subject) = &claim.subject else { return false };
                subject.is_leaving()
                    || subject.has_changed
                    || (subject.claims.to_nodes && held.iter().any(|grant| !grant.ports.is_disjoint(&claim.ports)))
            };
            let suspects = self.claims.iter().filter(is_settled).filter(may_own);
            // All that are leaving wait for it; of the others, one is enough.
            let (leaving, staying): (Vec<_>, Vec<_>) =
                suspects.partition(|claim| claim.subject.as_ref().is_some_and(|subject| subject.is_leaving()));
            changes.causes.extend(leaving.into_iter().chain(staying.into_iter().take(1)).filter_map(Claim::uid));
        }
        changes
    }

    fn settle<'a>(&self, address: IpAddr, settled: &[&'a Claim], standing: &[&Claim], changes: &mut Changes<'a>) {
        let family = Family::of(address);
        let held: Vec<&Grant> = self.held.get(&address).into_iter().flatten().map(|grant| &**grant).collect();
        let is_denied = settled.iter().any(|claim| claim.access_to(address).is_some_and(|access| access.denies_others))
            || (!standing.is_empty() && held.iter().any(|grant| !grant.allows));
        let deny = is_denied.then(|| Grant::deny(family));
        let wishes = |claim: &'a Claim| {
            claim.access_to(address).into_iter().flat_map(move |access| access.grants(family, is_denied))
        };
        let keep = |grant: &&Grant| {
            let ports: BTreeSet<_> = grant
                .ports
                .iter()
                .filter(|port| standing.iter().any(|claim| claim.ports.contains(*port)))
                .cloned()
                .collect();
            (grant.allows && grant.protocol != "" && !ports.is_empty()).then(|| Grant { ports, ..Grant::clone(grant) })
        };
        let kept: Vec<_> = held.iter().filter_map(keep).collect();
        let wanted: BTreeSet<&Grant> =
            settled.iter().flat_map(|claim| wishes(claim)).chain(&kept).chain(&deny).collect();
        if wanted.iter().eq(&held) {
            return;
        }
        let (present, needed) = (atoms(held), atoms(wanted.iter().copied()));
        if present == needed {
            return;
        }
        let has_surplus = !present.is_subset(&needed);
        let lacks = |claim: &'a Claim| {
            !atoms(
                wishes(claim)
                    .chain(deny.iter().filter(|_| claim.access_to(address).is_some_and(|access| access.denies_others))),
            )
            .is_subset(&present)
        };
        changes
            .causes
            .extend(settled.iter().filter(|claim| has_surplus || lacks(claim)).filter_map(|claim| claim.uid()));
        changes.grants.insert(address, wanted.into_iter().cloned().collect());
    }

    pub(super) fn document(&self, left_out: &HashSet<&Uid>) -> SecurityGroup {
        let changed = self.changes(left_out).grants;
        let mut added = BTreeMap::<&Grant, Vec<String>>::new();
        for (address, grant) in
            changed.iter().flat_map(|(address, grants)| grants.iter().map(move |grant| (address, grant)))
        {
            added.entry(grant).or_default().push(address.to_string());
        }
        let mut added: BTreeMap<_, _> =
            added.into_iter().map(|(grant, addresses)| (grant.rule_name(), (grant, addresses))).collect();
        let mut document = SecurityGroup::clone(&self.base);
        self.tagging.apply(&mut document.tags);
        let rules = &mut document.properties.rules;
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
            properties.priority = if properties.access == "Allow" { free.next() } else { free.next_back() };
        }
        document
    }

    /// If the changes of all `causes` would pass one of Azure's limits, withdraws those that do not fit, and gives them.
    pub(super) fn shed_to_limits(&mut self, causes: &[Uid]) -> Option<Vec<(Uid, Problem)>> {
        let mut left_out: HashSet<_> = causes.iter().collect();
        if causes.is_empty() || self.passed_limit(&HashSet::new()).is_none() {
            return None;
        }
        let mut refused = Vec::new();
        for uid in causes {
            left_out.remove(uid);
            if let Some(problem) = self.passed_limit(&left_out) {
                left_out.insert(uid);
                refused.push((uid.clone(), problem));
            }
        }
        for claim in self.claims.iter_mut().filter(|claim| claim.uid().is_some_and(|uid| left_out.contains(uid))) {
            claim.subject = None;
        }
        Some(refused)
    }

    fn passed_limit(&self, left_out: &HashSet<&Uid>) -> Option<Problem> {
        let sizes = |group: &SecurityGroup| {
            let rules = &group.properties.rules;
            let sum = |count: fn(&SecurityRule) -> usize| rules.iter().map(count).sum::<usize>();
            [
                rules.len(),
                sum(|rule| rule.properties.sources.len().max(1)),
                sum(|rule| rule.properties.destinations.len().max(1)),
            ]
        };
        let limits =
            [(MOST_RULES, "rules"), (MOST_ADDRESSES, "source addresses"), (MOST_ADDRESSES, "destination addresses")];
        let mut all = sizes(&self.document(left_out)).into_iter().zip(sizes(&self.base)).zip(limits);
        let (_, (most, what)) = all.find(|((after, before), (most, _))| after > most && after > before)?;
        Some(Problem::Limit { resource: self.base.name.clone(), most, what })
    }
}

fn one_or_many(items: &BTreeSet<String>) -> (Option<String>, Vec<String>) {
    if items.len() == 1 { (items.first().cloned(), Vec::new()) } else { (None, items.iter().cloned().collect()) }
}

fn shape(rule: &mut SecurityRule, grant: &Grant) {
    let properties = &mut rule.properties;
    properties.access = if grant.allows { "Allow" } else { "Deny" }.into();
    (properties.direction, properties.protocol, properties.source_port) =
        ("Inbound".into(), grant.protocol.clone(), Some("*".into()));
    (properties.source, properties.sources) = one_or_many(&grant.sources);
    (properties.port, properties.ports) =
        if grant.allows { (None, grant.ports.iter().cloned().collect()) } else { one_or_many(&grant.ports) };
}
