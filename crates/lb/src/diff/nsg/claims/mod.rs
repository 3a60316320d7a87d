//! What each Service has to say about destinations in the NSG.
//!
//! NSG entries are normally written after the load-balancing rules, so that a change which Azure refuses leaves the old ports
//! open. A restricted Service's are written before its rules, which must never forward more than it admits. Those of a new
//! Service on a managed address or on the Nodes are written at the same time as its rules, which saves the time of one write.

mod admit;
mod release;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Family, Rule},
};

use super::forwarding::{LivePorts, Target, live_ports, port_number, rule_ports};
use crate::{
    Pending, Stage, Uid,
    actual::{LoadBalancerIndex, NsgIndex},
    diff::{Desired, DesiredState, Finding, Findings, load_balancer::are_rules_in_place},
    evidence::{NsgTie, StaleNamedRule},
    inputs::Inputs,
    model::{Blocked, FrontendModel, ServiceModel},
    names,
    spec::{self, NsgPort, NsgPorts, SecurityRuleSpec, SourceRules},
    traceability,
};

#[derive(Debug, Default)]
pub(super) struct ServiceClaims {
    /// `None` stands for the load-balancing rules that are of no Service in the group.
    pub(super) uid: Option<Uid>,
    /// The Service's own, and those of its predecessors.
    pub(super) name_prefixes: Vec<Name>,
    pub(super) is_published: bool,
    pub(super) claims: Vec<Claim>,
    /// NSG rules under upstream's older names that are named after the Service, and are for no address that it has.
    pub(super) stale_named_rules: Vec<StaleNamedRule>,
}

#[derive(Debug)]
pub(super) enum Claim {
    /// The ports of `rules` are to admit exactly its sources.
    Admit { destinations: Arc<[IpAddr]>, rules: Arc<SourceRules>, kind: DestinationKind },
    /// These ports are to stay as they are.
    Keep { destinations: Arc<[IpAddr]>, ports: BTreeSet<u16>, keeps_deny_all: bool },
    /// These Nodes are to be in the same rules for a Service's ports as the other Nodes are.
    Copy { destinations: Arc<[IpAddr]>, rules: Vec<Arc<SecurityRuleSpec>> },
    /// These entries may go, unless another claim needs them.
    Release(NsgTie),
}

/// What else may be behind a destination, which decides how much a deny rule may cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DestinationKind {
    /// Nothing but Services.
    Exclusive,
    /// Anything.
    Shared,
    Nodes,
}

impl Claim {
    pub(super) fn destinations(&self) -> &Arc<[IpAddr]> {
        match self {
            Self::Admit { destinations, .. } | Self::Keep { destinations, .. } | Self::Copy { destinations, .. } => {
                destinations
            }
            Self::Release(tie) => tie.destinations(),
        }
    }
}

pub(super) fn of_group(
    inputs: &Inputs<'_>,
    nsg: &NsgIndex,
    group: &[Desired<'_>],
    findings: &mut Findings,
) -> Vec<ServiceClaims> {
    let mut services = Vec::new();
    for desired in group {
        let mut name_prefixes = desired.predecessors(inputs);
        name_prefixes.push(desired.parsed().name_prefix.clone());
        let mut builder = ClaimsBuilder { inputs, nsg, group, desired, name_prefixes, claims: Vec::new(), findings };
        let stale_named_rules = match builder.build() {
            NamedRules::Keep => Vec::new(),
            NamedRules::MayDrop => builder.stale_named_rules(),
        };
        let mut name_prefixes = builder.gone_owners_of_named_rules();
        name_prefixes.extend(builder.name_prefixes);
        services.push(ServiceClaims {
            uid: Some(desired.uid().clone()),
            name_prefixes,
            is_published: desired.parsed().is_published(),
            claims: builder.claims,
            stale_named_rules,
        });
    }
    let others = of_other_rules(inputs, group, &services);
    services.push(others);
    services
}

/// What may become of a Service's stale rules under upstream's older names.
enum NamedRules {
    Keep,
    MayDrop,
}

struct ClaimsBuilder<'a> {
    inputs: &'a Inputs<'a>,
    nsg: &'a NsgIndex,
    group: &'a [Desired<'a>],
    desired: &'a Desired<'a>,
    name_prefixes: Vec<Name>,
    claims: Vec<Claim>,
    findings: &'a mut Findings,
}

impl ClaimsBuilder<'_> {
    fn build(&mut self) -> NamedRules {
        let live = live_ports(self.inputs, self.desired.record);
        self.keep_for_unread_rules();
        match &self.desired.state {
            DesiredState::Model(model) => self.for_model(model, &live),
            // A deny rule outlasts the load-balancing rules that it guards. Other entries need not wait for those to go.
            DesiredState::Removed if live.keys().any(|target| self.is_denied(*target)) => {
                live.iter().for_each(|(target, live)| self.keep(*target, live));
                // The entries of an address without rules go now, before its public IP, which is all that ties them.
                self.release(true);
                NamedRules::Keep
            }
            DesiredState::Removed => {
                self.release(true);
                NamedRules::MayDrop
            }
            DesiredState::Unchanged(blocked) => {
                self.keep_published();
                let is_frozen =
                    matches!(blocked, Blocked::Frozen { .. }) && self.desired.parsed().service.stage == Stage::Active;
                for (target, live) in &live {
                    self.keep(*target, live);
                    if is_frozen {
                        self.narrow(*target, live);
                        self.follow_nodes(*target, live);
                    }
                }
                if is_frozen {
                    self.narrow_additional_addresses();
                    self.release_departed_nodes_without_rules(&live);
                }
                NamedRules::Keep
            }
        }
    }

    /// A write that has not been read back may have made rules, which a deny rule has to go on guarding.
    fn keep_for_unread_rules(&mut self) {
        if !self.inputs.writes.is_writing_rules_for(self.desired.uid()) {
            return;
        }
        let record = self.desired.record;
        let recent = &record.history.recent;
        let mut targets: Vec<_> = recent.frontend_addresses.iter().copied().map(Target::Frontend).collect();
        if self.inputs.may_have_node_entries(record) {
            targets.extend([Family::V4, Family::V6].map(Target::Nodes));
        }
        targets.retain(|target| self.is_denied(*target));
        for target in targets {
            let is_frontend = matches!(target, Target::Frontend(_));
            let ports = if is_frontend { recent.ports.clone() } else { recent.node_ports.clone() };
            self.claims.push(Claim::Keep {
                destinations: self.addresses_of(target),
                ports,
                keeps_deny_all: is_frontend,
            });
        }
    }

    fn for_model(&mut self, model: &ServiceModel, live: &BTreeMap<Target, LivePorts>) -> NamedRules {
        let rules = &model.nsg_rules;
        let is_in_place = are_rules_in_place(self.inputs, self.desired.parsed(), model);
        // An entry that is made ahead of its rule can be tied to the Service later only by a managed address or a Node's.
        let is_managed = model.frontends.iter().all(FrontendModel::has_managed_public_ip);
        let is_new = live.is_empty() && model.additional_addresses.is_empty() && (is_managed || rules.targets_nodes);
        if !(is_in_place || is_new || rules.is_restricted) {
            self.keep_published();
            for (target, live) in live {
                self.keep(*target, live);
                self.follow_nodes(*target, live);
            }
            // A frontend that has lost its rules waits for its entries to go, and the new rules may wait for that frontend.
            self.release(false);
            return NamedRules::Keep;
        }

        let mut admitted = BTreeMap::new();
        for frontend in &model.frontends {
            if let Some(on_nodes) = self.rules_on_nodes(rules, frontend.family) {
                admitted.insert(Target::Nodes(frontend.family), on_nodes);
                self.admit_on_nodes(model, frontend, on_nodes);
            }
            if !rules.targets_nodes
                && let Some(address) = frontend.address
                && traceability::is_traceable(self.desired.parsed(), frontend)
                && self.is_address_certain(frontend)
            {
                if self.may_lose_frontend(model, frontend, address) {
                    let target = Target::Frontend(address);
                    live.get(&target).into_iter().for_each(|live| self.keep(target, live));
                    if rules.needs_nsg() {
                        self.findings.push((self.desired.uid().clone(), Finding::Waits(Pending::NsgRules)));
                    }
                    continue;
                }
                admitted.insert(Target::Frontend(address), rules);
                self.admit_on_address(model, address, DestinationKind::Exclusive);
            }
        }
        for address in &model.additional_addresses {
            if is_in_place || self.desired.parsed().has_published(Some(*address)) {
                self.admit_on_address(model, *address, self.kind_of_additional(*address));
            }
        }
        // Rules that are still to go, or to change, keep their ports open until they have.
        for (target, live) in live {
            let mut ports = live.ports.clone();
            if let Some(rules) = admitted.get(target) {
                for (protocol, ports) in &mut ports {
                    ports.retain(|port| !rules.ports.get(protocol).is_some_and(|own| own.contains(port)));
                }
                ports.retain(|_, ports| !ports.is_empty());
            }
            let is_outdated = !is_in_place || self.has_unwanted_rules(model);
            if is_outdated && !ports.is_empty() {
                let outdated = LivePorts { ports, is_internal: live.is_internal };
                self.keep(*target, &outdated);
                self.narrow(*target, &outdated);
            }
        }
        self.release(is_in_place);
        if is_in_place { NamedRules::MayDrop } else { NamedRules::Keep }
    }

    fn kind_of_additional(&self, address: IpAddr) -> DestinationKind {
        let is_exclusive = spec::is_public(address) && self.inputs.azure.frontend_with_address(address).is_none();
        if is_exclusive { DestinationKind::Exclusive } else { DestinationKind::Shared }
    }

    /// A rule under one of upstream's older names outlives its Service in a restore. On an address and a port that this Service
    /// has, the rule is this Service's to change, or it would hold the port open.
    fn gone_owners_of_named_rules(&self) -> Vec<Name> {
        let Inputs { azure, services, nodes, .. } = self.inputs;
        if !self.nsg.has_older_names() {
            return Vec::new();
        }
        let ports = self.desired.parsed().port_numbers();
        let is_ours =
            |address: &&IpAddr| nodes.has_address(**address) || azure.frontend_with_address(**address).is_some();
        let claims = self.claims.iter().filter(|claim| !matches!(claim, Claim::Keep { .. }));
        let destinations = claims.flat_map(|claim| claim.destinations().iter()).filter(is_ours);
        let rules = destinations.flat_map(|address| self.nsg.rules_for(*address));
        let on_own_ports = rules.filter(|rule| ports.iter().any(|port| rule.ports.contains(&NsgPort::Number(*port))));
        let owners = on_own_ports.filter_map(|rule| rule.owner.clone());
        owners.filter(|owner| services.with_prefix(owner).is_none()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn has_unwanted_rules(&self, model: &ServiceModel) -> bool {
        let wanted: usize = model.frontends.iter().map(|frontend| frontend.rules.len()).sum();
        let indexes = self.inputs.azure.load_balancers().iter();
        indexes.map(|index| index.rules_of(&self.desired.parsed().name_prefix).count()).sum::<usize>() > wanted
    }

    fn has_entry_for(&self, address: IpAddr, ports: &NsgPorts) -> bool {
        let mut ports = ports.values().flatten().map(|port| NsgPort::Number(*port));
        ports.any(|port| self.nsg.rules_for(address).any(|rule| rule.ports.contains(&port)))
    }

    fn keep(&mut self, target: Target, live: &LivePorts) {
        let asks_for_deny = self.desired.parsed().source_rules.as_ref().is_none_or(|rules| rules.denies_others);
        self.claims.push(Claim::Keep {
            destinations: self.addresses_of(target),
            ports: live.ports.values().flatten().copied().collect(),
            // On the Nodes, a Service that never asked for the deny rule must not hold on to another's.
            keeps_deny_all: matches!(target, Target::Frontend(_)) || asks_for_deny,
        });
    }

    /// Additional addresses have no rule, and a load balancer may only seem absent, so the status counts too.
    fn keep_published(&mut self) {
        let parsed = self.desired.parsed();
        if parsed.is_published() {
            let destinations = parsed.service.published.as_slice().into();
            self.claims.push(Claim::Keep { destinations, ports: parsed.port_numbers(), keeps_deny_all: true });
        }
    }

    fn is_own(&self, name: &Name) -> bool {
        self.name_prefixes.iter().any(|prefix| name.starts_with(prefix.as_str()))
    }

    fn own_rules(&self) -> impl Iterator<Item = (&LoadBalancerIndex, &Rule)> {
        let indexes = self.inputs.azure.load_balancers().iter();
        indexes.flat_map(|index| index.rules_of(&self.desired.parsed().name_prefix).map(move |rule| (index, rule)))
    }

    fn addresses_of(&self, target: Target) -> Arc<[IpAddr]> {
        match target {
            Target::Frontend(address) => Arc::new([address]),
            Target::Nodes(family) => {
                let addresses = self.inputs.nodes.all().flat_map(|node| &node.addresses).copied();
                addresses.filter(|address| Family::of(*address) == family).collect()
            }
        }
    }

    fn is_denied(&self, target: Target) -> bool {
        self.addresses_of(target).iter().any(|address| self.nsg.rules_for(*address).any(|rule| rule.denies()))
    }
}

/// Rules of Services that are gone, and other people's, keep the ports that they forward. So do a predecessor's, until its
/// successor has replaced them.
fn of_other_rules(inputs: &Inputs<'_>, group: &[Desired<'_>], services: &[ServiceClaims]) -> ServiceClaims {
    let is_other = |rule: &&Rule| !group.iter().any(|desired| desired.parsed().is_owner_of(&rule.name));
    let claims = services.iter().flat_map(|service| &service.claims);
    let claimed: BTreeSet<IpAddr> = claims.flat_map(|claim| claim.destinations().iter().copied()).collect();
    let (nodes, addresses): (Vec<_>, Vec<_>) =
        claimed.into_iter().partition(|address| inputs.nodes.has_address(*address));
    let mut claims = Vec::new();
    for address in addresses {
        let Some((index, frontend)) = inputs.azure.frontend_with_address(address) else { continue };
        let rules: Vec<_> = index.rules_on(&frontend.name).filter(is_other).collect();
        if !rules.is_empty() {
            claims.push(Claim::Keep {
                destinations: Arc::new([address]),
                ports: rules.iter().flat_map(|rule| rule_ports(rule)).collect(),
                keeps_deny_all: rules.iter().any(|rule| names::prefix_in(&rule.name).is_some()),
            });
        }
    }
    if !nodes.is_empty() {
        let rules = inputs.azure.load_balancers().iter().flat_map(|index| index.all_rules());
        let to_nodes = rules.filter(|rule| rule.properties.floating_ip != Some(true)).filter(is_other);
        let ports = to_nodes.filter_map(|rule| port_number(rule.properties.backend_port)).collect();
        claims.push(Claim::Keep { destinations: nodes.into(), ports, keeps_deny_all: false });
    }
    ServiceClaims { claims, ..ServiceClaims::default() }
}
