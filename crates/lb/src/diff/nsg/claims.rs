//! What each Service has to say about destinations in the NSG.
//!
//! NSG entries are normally written after the load-balancing rules, so that a change which Azure refuses leaves the old ports
//! open. A restricted Service's are written before its rules, which must never forward more than it admits. Those of a new
//! Service on a managed address or on the Nodes are written at the same time as its rules, which saves the time of one write.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Family, Rule, TransportProtocol},
};

use super::forwarding::{LivePorts, Target, in_rule, live_ports, port_number, rule_ports};
use crate::{
    Pending, Stage, Uid,
    actual::{AddressUse, NsgIndex, Query, address_of, ip_members, is_forwarded_port, pools_of, protocols_overlap},
    diff::{Desired, DesiredState, Finding, Findings, load_balancer::are_rules_in_place, public_ip},
    evidence::{self, NsgTie, StaleNamedRule},
    model::{Blocked, FrontendAddress, FrontendModel, ServiceModel},
    names,
    node::Membership,
    planner::Inputs,
    spec::{self, NsgPort, NsgPorts, NsgSource, SourceRules},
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
            Self::Admit { destinations, .. } | Self::Keep { destinations, .. } => destinations,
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
        let may_drop_named_rules = builder.build();
        let stale_named_rules = if may_drop_named_rules { builder.stale_named_rules() } else { Vec::new() };
        services.push(ServiceClaims {
            uid: Some(desired.uid().clone()),
            name_prefixes: builder.name_prefixes,
            is_published: desired.parsed().is_published(),
            claims: builder.claims,
            stale_named_rules,
        });
    }
    let others = of_other_rules(inputs, group, &services);
    services.push(others);
    services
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
    /// Gives whether the Service's stale rules under upstream's older names may be deleted now.
    fn build(&mut self) -> bool {
        let live = live_ports(self.inputs, self.desired.record);
        self.keep_for_unread_rules();
        match &self.desired.state {
            DesiredState::Model(model) => self.for_model(model, &live),
            // A deny rule outlasts the load-balancing rules that it guards. Other entries need not wait for those to go.
            DesiredState::Removed if live.keys().any(|target| self.is_denied(*target)) => {
                live.iter().for_each(|(target, live)| self.keep(*target, live));
                // The entries of an address without rules go now, before its public IP, which is all that ties them.
                self.release(true);
                false
            }
            DesiredState::Removed => {
                self.release(true);
                true
            }
            DesiredState::Unchanged(blocked) => {
                self.keep_published();
                let is_frozen =
                    matches!(blocked, Blocked::Frozen { .. }) && self.desired.parsed().service.stage == Stage::Active;
                for (target, live) in &live {
                    self.keep(*target, live);
                    if is_frozen {
                        self.narrow(*target, live);
                    }
                }
                false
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

    fn for_model(&mut self, model: &ServiceModel, live: &BTreeMap<Target, LivePorts>) -> bool {
        let rules = &model.nsg_rules;
        let is_in_place = are_rules_in_place(self.inputs, self.desired.parsed(), model);
        // An entry that is made ahead of its rule can be tied to the Service later only by a managed address or a Node's.
        let is_managed = model
            .frontends
            .iter()
            .all(|frontend| !frontend.is_pinned && matches!(frontend.source, FrontendAddress::Public(_)));
        let is_new = live.is_empty() && model.additional_addresses.is_empty() && (is_managed || rules.targets_nodes);
        if !(is_in_place || is_new || rules.is_restricted) {
            self.keep_published();
            live.iter().for_each(|(target, live)| self.keep(*target, live));
            // A frontend that has lost its rules waits for its entries to go, and the new rules may wait for that frontend.
            if live.is_empty() {
                self.release(false);
            }
            return false;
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
                admitted.insert(Target::Frontend(address), rules);
                self.admit_on_address(model, address, DestinationKind::Exclusive);
            }
        }
        for address in &model.additional_addresses {
            if is_in_place || self.desired.parsed().has_published(Some(*address)) {
                let is_exclusive =
                    spec::is_public(*address) && self.inputs.azure.frontend_with_address(*address).is_none();
                let kind = if is_exclusive { DestinationKind::Exclusive } else { DestinationKind::Shared };
                self.admit_on_address(model, *address, kind);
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
        is_in_place
    }

    /// A public IP that no frontend has may be on its way out, or have failed, and then takes its address along.
    fn is_address_certain(&self, frontend: &FrontendModel) -> bool {
        match &frontend.source {
            FrontendAddress::Public(model) => public_ip::is_usable(self.inputs, &model.id),
            FrontendAddress::Private(_) => true,
        }
    }

    /// The rules that a Service needs on the Nodes' addresses of one family.
    fn rules_on_nodes<'r>(&self, rules: &'r Arc<SourceRules>, family: Family) -> Option<&'r Arc<SourceRules>> {
        if rules.targets_nodes {
            return Some(rules);
        }
        let (Some(on_nodes), Family::V6) = (&rules.on_ipv6_nodes, family) else { return None };
        // Without a deny rule, Azure's default admits the virtual network, so no entry is made. Those that exist stay right.
        let addresses = || self.addresses_of(Target::Nodes(family));
        let has_entries = || addresses().iter().any(|address| self.has_entry_for(*address, &on_nodes.ports));
        (on_nodes.denies_others || has_entries()).then_some(on_nodes)
    }

    fn has_unwanted_rules(&self, model: &ServiceModel) -> bool {
        let wanted: usize = model.frontends.iter().map(|frontend| frontend.rules.len()).sum();
        let indexes = self.inputs.azure.load_balancers().iter();
        indexes.map(|index| index.rules_of(&self.desired.parsed().name_prefix).count()).sum::<usize>() > wanted
    }

    /// A port that another Service's rule forwards is that Service's to decide.
    fn admit_on_address(&mut self, model: &ServiceModel, address: IpAddr, kind: DestinationKind) {
        let mut foreign_rules: Vec<&Rule> = Vec::new();
        if let Some((index, frontend)) = self.inputs.azure.frontend_with_address(address) {
            foreign_rules.extend(index.rules_on(&frontend.name).filter(|rule| !self.is_own(&rule.name)));
        }
        let others = self.group.iter().filter(|other| other.uid() != self.desired.uid()).filter_map(Desired::model);
        let frontends = others.flat_map(|model| &model.frontends).filter(|frontend| frontend.address == Some(address));
        let planned_rules: Vec<_> = frontends.flat_map(|frontend| frontend.rules.iter()).collect();
        let is_foreign = |protocol: TransportProtocol, port: u16| {
            let is_planned = planned_rules.iter().any(|rule| {
                protocols_overlap(rule.protocol, protocol) && (rule.frontend_port == port || rule.frontend_port == 0)
            });
            is_planned || foreign_rules.iter().any(|rule| is_forwarded_port(rule, protocol, port))
        };
        let mut ports = model.nsg_rules.ports.clone();
        for (protocol, ports) in &mut ports {
            ports.retain(|port| !is_foreign(in_rule(*protocol), *port));
        }
        ports.retain(|_, ports| !ports.is_empty());
        let mut rules = Arc::clone(&model.nsg_rules);
        if ports != rules.ports {
            rules = Arc::new(rules.with_ports(ports));
        }
        // A port that is changing hands goes without a rule for a moment, while its entries change.
        let own_frontends = model.frontends.iter().filter(|frontend| frontend.address == Some(address));
        let mut own_rules = own_frontends.flat_map(|frontend| frontend.rules.iter());
        if rules.is_restricted && own_rules.any(|rule| is_foreign(rule.protocol, rule.frontend_port)) {
            self.findings.push((self.desired.uid().clone(), Finding::Waits(Pending::NsgRules)));
        }
        self.claims.push(Claim::Admit { destinations: Arc::new([address]), rules, kind });
    }

    fn admit_on_nodes(&mut self, model: &ServiceModel, frontend: &FrontendModel, rules: &Arc<SourceRules>) {
        let Inputs { settings, azure, nodes, .. } = self.inputs;
        let is_of_family = |address: &IpAddr| Family::of(*address) == frontend.family;
        let pools = [&frontend.pool].into_iter().chain(&frontend.next_pool);
        let pools = pools.filter_map(|pool| azure.load_balancer(model.lb).pool(&pool.name));
        // Until its rules have moved to another pool, the members of the old one are sent the Service's traffic.
        let to_nodes = self.own_rules().filter(|(_, rule)| rule.properties.floating_ip != Some(true));
        let in_use = to_nodes.flat_map(|(index, rule)| pools_of(rule).filter_map(move |name| index.pool(&name)));
        let in_pools = pools.chain(in_use).flat_map(ip_members).map(|(address, _)| address).filter(is_of_family);
        // A pool keeps a member that no Node shows until that is known to be gone, and the member keeps its entries.
        let (mut members, unknown): (BTreeSet<_>, BTreeSet<_>) =
            in_pools.partition(|address| nodes.has_address(*address));
        if settings.has_nic_based_pools() {
            members.extend(nodes.members().flat_map(|node| &node.addresses).copied().filter(is_of_family));
        } else if !settings.is_multiple() {
            members.extend(nodes.members().filter_map(|node| node.address(frontend.family)));
        }
        // Whether a Node that we leave alone is in the pool is not ours to say, but it admits no more than the others.
        let untouched = nodes.all().filter(|node| node.membership == Membership::Untouched);
        let has_entries = |address: &IpAddr| self.has_entry_for(*address, &rules.ports);
        members.extend(untouched.flat_map(|node| &node.addresses).copied().filter(is_of_family).filter(has_entries));
        members.extend(unknown.into_iter().filter(has_entries));
        // Among several load balancers a Node can be out of a pool for a moment, and its node port must not open meanwhile.
        if settings.is_multiple() && (rules.denies_others || members.is_empty()) {
            members.extend(nodes.members().filter_map(|node| node.address(frontend.family)).filter(has_entries));
        }
        let rules = Arc::clone(rules);
        self.claims.push(Claim::Admit {
            destinations: members.into_iter().collect(),
            rules,
            kind: DestinationKind::Nodes,
        });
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

    /// A Service that names its sources has them applied at once, also to rules that cannot change just now.
    fn narrow(&mut self, target: Target, live: &LivePorts) {
        let Some(asked) = self.desired.parsed().source_rules.as_ref().filter(|rules| rules.is_restricted) else {
            return;
        };
        let mut destinations = self.addresses_of(target).to_vec();
        let kind = match target {
            Target::Frontend(_) => DestinationKind::Exclusive,
            Target::Nodes(_) => DestinationKind::Nodes,
        };
        // Sources that are meant for an internal address could be far wider on a public one.
        let internet = NsgSource::from("Internet");
        let is_open = |address: &IpAddr| {
            let mut specs = self.nsg.rules_for(*address).filter_map(|rule| rule.spec(Family::of(*address)));
            specs.any(|spec| spec.sources.contains(&internet))
        };
        if asked.internal && !live.is_internal {
            destinations.retain(is_open);
        }
        // A Node, or an address that has never been ours to guard, gets no new entry this way.
        if kind == DestinationKind::Nodes {
            let is_on_nodes =
                asked.targets_nodes || (asked.on_ipv6_nodes.is_some() && target == Target::Nodes(Family::V6));
            destinations
                .retain(|address| self.has_entry_for(*address, &live.ports) || asked.denies_others && is_on_nodes);
        } else if asked.targets_nodes {
            destinations.retain(|address| self.has_entry_for(*address, &live.ports));
        }
        let rules = Arc::new(asked.with_ports(live.ports.clone()));
        self.claims.push(Claim::Admit { destinations: destinations.into(), rules, kind });
    }

    /// `with_additional` also lets go of the additional addresses that are still in the status.
    fn release(&mut self, with_additional: bool) {
        let Inputs { settings, azure, nodes, .. } = self.inputs;
        let record = self.desired.record;
        let parsed = &record.parsed;
        let recent = &record.history.recent;
        let mut ports = parsed.port_numbers();
        ports.extend(&recent.ports);
        ports.extend(self.own_rules().flat_map(|(_, rule)| rule_ports(rule)));
        let ports = Arc::new(ports);

        let mut additional: BTreeSet<IpAddr> = recent.additional_addresses.clone();
        additional.extend(&parsed.refs.additional_addresses);
        let mut own = recent.frontend_addresses.clone();
        let frontends = azure.load_balancers().iter().flat_map(|index| record.frontends_on(index));
        own.extend(frontends.filter_map(|frontend| azure.frontend_address(frontend)));
        own.extend(
            self.desired.model().iter().flat_map(|model| &model.frontends).filter_map(|frontend| frontend.address),
        );
        own.extend(parsed.service.published.iter().filter(|address| !additional.contains(address)));
        let is_its_own = |public_ip: &&azure_ccm_arm::network::PublicIp| {
            let is_tagged =
                evidence::managed_for(settings, public_ip).is_some_and(|services| services.contains(&parsed.key));
            is_tagged && evidence::is_given_up(public_ip, record)
        };
        own.extend(record.public_ips(azure).into_iter().filter(is_its_own).filter_map(address_of));
        // A Service that was refused an address has never had a say in it.
        let has_had =
            |address: &IpAddr| recent.additional_addresses.contains(address) || parsed.has_published(Some(*address));
        additional.retain(|address| has_had(address) && !own.contains(address));
        if !with_additional {
            own.retain(|address| {
                azure.frontend_with_address(*address).is_some() || !parsed.has_published(Some(*address))
            });
            additional.retain(|address| !parsed.has_published(Some(*address)));
        }
        for (addresses, is_additional) in [(own, false), (additional, true)] {
            for address in addresses.into_iter().filter(|address| !self.nsg.positions_for(*address).is_empty()) {
                self.release_address(address, is_additional, &ports);
            }
        }
        if !self.inputs.may_have_node_entries(record) {
            return;
        }
        // A load balancer that only seems absent may have rules that send traffic to the Nodes.
        if let Some(lb) = azure.doubtful_load_balancer() {
            return self.wait_for(Query::LoadBalancer(lb));
        }
        self.claims.push(Claim::Release(NsgTie::to_nodes(nodes, self.nsg.destinations())));
        self.release_former_nodes();
    }

    fn release_address(&mut self, address: IpAddr, is_additional: bool, ports: &Arc<BTreeSet<u16>>) {
        let azure = self.inputs.azure;
        // A load balancer that only seems absent may have rules on an address that no other one has.
        let Some(lb) = azure.doubtful_load_balancer().filter(|_| azure.frontend_with_address(address).is_none()) else {
            return self.claims.push(Claim::Release(NsgTie::to_address(azure, address, is_additional, ports)));
        };
        let mut wanted = self.desired.model().into_iter().flat_map(|model| &model.frontends);
        if !wanted.any(|frontend| frontend.address == Some(address)) {
            self.findings.push((self.desired.uid().clone(), Finding::WaitsForRead(Pending::Cleanup, Query::LoadBalancer(lb))));
        }
    }

    /// An address that no Node has, in a rule for the Service's node ports or for others that are on the Nodes, may be that of a
    /// Node which went while no process watched. It may also be a Node of another cluster.
    fn release_former_nodes(&mut self) {
        let Inputs { azure, nodes, .. } = self.inputs;
        let parsed = self.desired.parsed();
        let mut node_ports = self.desired.record.history.recent.node_ports.clone();
        node_ports.extend(self.inputs.node_ports_in_azure(self.desired.record));
        node_ports.extend(self.inputs.ports_on_nodes());
        let is_node_port = |port: &NsgPort| matches!(port, NsgPort::Number(number) if node_ports.contains(number));
        let rules = self.nsg.rules().iter().filter(|rule| rule.ports.iter().any(is_node_port));
        let is_unknown = |address: &IpAddr| {
            !nodes.has_address(*address)
                && !nodes.was_given_up(*address)
                && azure.frontend_with_address(*address).is_none()
                && !parsed.has_published(Some(*address))
                && !parsed.refs.additional_addresses.contains(address)
                && !self.desired.record.history.recent.additional_addresses.contains(address)
        };
        let unknown: BTreeSet<_> = rules.flat_map(|rule| &rule.destinations).copied().filter(is_unknown).collect();
        let unknown: Vec<_> = unknown.into_iter().collect();
        let is_undecided =
            |address: &IpAddr| matches!(azure.address_use.get(address), None | Some(AddressUse::SeemsVacant));
        if unknown.iter().any(is_undecided) {
            self.wait_for(Query::VmAddresses);
            // After a restart, the Nodes' entries may be all that shows whose the rule is.
            let mut ports = node_ports.clone();
            let undecided: Vec<_> = unknown.iter().filter(|address| is_undecided(address)).collect();
            ports.retain(|port| {
                let mut rules = undecided.iter().flat_map(|address| self.nsg.rules_for(**address));
                rules.any(|rule| rule.ports.contains(&NsgPort::Number(*port)))
            });
            let destinations = nodes.all().flat_map(|node| &node.addresses).copied().collect();
            self.claims.push(Claim::Keep { destinations, ports, keeps_deny_all: false });
        }
        self.claims.push(Claim::Release(NsgTie::to_vacant(azure, &unknown, &Arc::new(node_ports))));
    }

    /// A release that waits for a read holds up the finalizer, and no address.
    fn wait_for(&mut self, query: Query) {
        let pending = if self.desired.parsed().is_deleting() { Pending::Cleanup } else { Pending::Settings };
        self.findings.push((self.desired.uid().clone(), Finding::WaitsForRead(pending, query)));
    }

    fn stale_named_rules(&self) -> Vec<StaleNamedRule> {
        let current = self.claims.iter().filter(|claim| !matches!(claim, Claim::Release(_)));
        let current: Vec<_> = current.map(Claim::destinations).collect();
        let is_current = |address: &IpAddr| current.iter().any(|destinations| destinations.contains(address));
        self.name_prefixes.iter().flat_map(|prefix| StaleNamedRule::all(self.nsg, prefix, is_current)).collect()
    }

    fn is_own(&self, name: &Name) -> bool {
        self.name_prefixes.iter().any(|prefix| name.starts_with(prefix.as_str()))
    }

    fn own_rules(&self) -> impl Iterator<Item = (&crate::actual::LoadBalancerIndex, &Rule)> {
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
