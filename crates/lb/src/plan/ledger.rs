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

use super::grants;
use crate::{
    Uid,
    intent::{Access, Grant, Subject},
    problem::Problem,
};

const MAX_RULES: usize = 1_000;
const MAX_ADDRESSES: usize = 4_000;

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
    pub(super) knows_all_balancers: bool,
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
        let held = grants::read(&base.properties.rules);
        Self {
            base,
            tagging,
            held,
            claims: Vec::new(),
            unswept: HashSet::new(),
            knows_all_balancers: true,
            knows_all_public_addresses: true,
            is_in_use: false,
        }
    }

    pub(super) fn needs_upkeep(&self) -> bool {
        self.is_in_use
            && (self.base.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed
                || self.tagging.apply(&mut self.base.tags.clone()))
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

    fn is_off_the_frontends(&self, address: &IpAddr) -> bool {
        let is_private = match address {
            IpAddr::V4(v4) => v4.is_private(),
            IpAddr::V6(v6) => v6.is_unique_local(),
        };
        self.knows_all_balancers && !self.unswept.contains(address) && (self.knows_all_public_addresses || is_private)
    }

    /// Whether it has entries for an address that no claim and no known frontend has.
    pub(super) fn has_unclaimed(&self) -> bool {
        let claimed: HashSet<_> =
            self.claims.iter().flat_map(|claim| claim.current.iter().chain(&claim.former)).collect();
        self.held.keys().any(|address| !claimed.contains(address) && !self.unswept.contains(address))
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
        let is_stray = |address: &IpAddr| !claims.contains_key(address) && self.is_off_the_frontends(address);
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
        let mut document = SecurityGroup::clone(&self.base);
        self.tagging.apply(&mut document.tags);
        grants::write(&mut document.properties.rules, &self.changes(left_out).grants);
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
            [(MAX_RULES, "rules"), (MAX_ADDRESSES, "source addresses"), (MAX_ADDRESSES, "destination addresses")];
        let mut all = sizes(&self.document(left_out)).into_iter().zip(sizes(&self.base)).zip(limits);
        let (_, (most, what)) = all.find(|((after, before), (most, _))| after > most && after > before)?;
        Some(Problem::Limit { resource: self.base.name.clone(), most, what })
    }
}
