//! The claims by which a Service has its sources admitted: at its addresses, or with floating IP off at the Nodes'.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use azure_ccm_arm::network::{Access, Family, Rule, SecurityRuleProtocol, TransportProtocol};

use super::{Claim, ClaimsBuilder, DestinationKind};
use crate::{
    Pending,
    actual::{Query, ip_members, is_forwarded_port, pools_of, protocols_overlap},
    diff::{
        Desired, Finding,
        nsg::forwarding::{LivePorts, Target, in_rule},
        public_ip,
    },
    evidence::NsgTie,
    inputs::Inputs,
    model::{FrontendAddress, FrontendModel, ServiceModel},
    node::Membership,
    spec::{NsgPort, NsgSource, SourceRules},
    traceability,
};

impl ClaimsBuilder<'_> {
    /// A public IP that no frontend has may be on its way out, or have failed, and then takes its address along.
    pub(super) fn is_address_certain(&self, frontend: &FrontendModel) -> bool {
        match &frontend.source {
            FrontendAddress::Public(model) => public_ip::is_usable(self.inputs, &model.id),
            FrontendAddress::Private(_) => true,
        }
    }

    /// Whether the Service's first entries for an address would rest on a frontend that a write under way may be removing.
    pub(super) fn may_lose_frontend(&self, model: &ServiceModel, frontend: &FrontendModel, address: IpAddr) -> bool {
        let Inputs { azure, writes, .. } = self.inputs;
        let parsed = self.desired.parsed();
        let resource = Query::LoadBalancer(model.lb);
        let is_being_changed_for =
            |uid| writes.of(uid).any(|write| write.resource == resource && write.pending != Pending::Settings);
        // A neighbour's write removes no frontend that has a rule of this Service.
        let has_rule_on_it = azure.load_balancer(model.lb).is_used_by(&frontend.name, &parsed.name_prefix);
        let may_be_removed = is_being_changed_for(parsed.uid())
            || (!has_rule_on_it && self.group.iter().any(|member| is_being_changed_for(member.uid())));
        may_be_removed
            && !traceability::is_tied_without_frontend(parsed, frontend)
            && !self.has_entry_for(address, &model.nsg_rules.ports)
    }

    /// The rules that a Service needs on the Nodes' addresses of one family.
    pub(super) fn rules_on_nodes<'r>(
        &self,
        rules: &'r Arc<SourceRules>,
        family: Family,
    ) -> Option<&'r Arc<SourceRules>> {
        if rules.targets_nodes {
            return Some(rules);
        }
        let on_nodes = rules.also_on_nodes.get(&family)?;
        // Without a deny rule, Azure's default admits the virtual network, so no entry is made. Those that exist stay right.
        let addresses = || self.addresses_of(Target::Nodes(family));
        let has_entries = || addresses().iter().any(|address| self.has_entry_for(*address, &on_nodes.ports));
        (on_nodes.denies_others || has_entries()).then_some(on_nodes)
    }

    /// A port that another Service's rule forwards is that Service's to decide.
    pub(super) fn admit_on_address(&mut self, model: &ServiceModel, address: IpAddr, kind: DestinationKind) {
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

    pub(super) fn admit_on_nodes(&mut self, model: &ServiceModel, frontend: &FrontendModel, rules: &Arc<SourceRules>) {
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

    /// A Service that names its sources has them applied at once, also to rules that cannot change just now.
    pub(super) fn narrow(&mut self, target: Target, live: &LivePorts) {
        let Some(asked) = self.desired.parsed().source_rules.as_ref().filter(|rules| rules.is_restricted) else {
            return;
        };
        let mut destinations = self.addresses_of(target).to_vec();
        let kind = match target {
            Target::Frontend(_) => DestinationKind::Exclusive,
            Target::Nodes(_) => DestinationKind::Nodes,
        };
        destinations.retain(|address| self.may_narrow(asked, live, *address));
        // An entry for a private address matters only under the deny rule. Any entry may outlive a frontend that is being removed.
        let is_being_written = self.inputs.writes.is_writing_a_load_balancer_for(self.desired.uid());
        if kind == DestinationKind::Exclusive && (is_being_written || (live.is_internal && !asked.denies_others)) {
            destinations.retain(|address| !self.nsg.positions_for(*address).is_empty());
        }
        // A Node, or an address that has never been ours to guard, gets no new entry this way.
        if kind == DestinationKind::Nodes {
            let is_on_nodes = asked.targets_nodes
                || matches!(target, Target::Nodes(family) if asked.also_on_nodes.contains_key(&family));
            destinations
                .retain(|address| self.has_entry_for(*address, &live.ports) || asked.denies_others && is_on_nodes);
        } else if asked.targets_nodes {
            destinations.retain(|address| self.has_entry_for(*address, &live.ports));
        }
        let rules = Arc::new(asked.with_ports(live.ports.clone()));
        self.claims.push(Claim::Admit { destinations: destinations.into(), rules, kind });
    }

    /// An additional address has no load-balancing rule, so its entries show which ports it has.
    pub(super) fn narrow_additional_addresses(&mut self) {
        let parsed = self.desired.parsed();
        let Some(asked) = parsed.source_rules.as_ref().filter(|rules| rules.is_restricted) else { return };
        for address in parsed.refs.additional_addresses.iter().copied() {
            if !parsed.has_published(Some(address)) || self.inputs.azure.frontend_with_address(address).is_some() {
                continue;
            }
            let is_of_others = |port: u16| {
                let others = self.group.iter().map(Desired::parsed).filter(|other| other.uid() != parsed.uid());
                others
                    .filter(|other| other.has_published(Some(address)))
                    .any(|other| other.port_numbers().contains(&port))
            };
            let has_entry =
                |port: u16| self.nsg.rules_for(address).any(|rule| rule.ports.contains(&NsgPort::Number(port)));
            let mut ports = asked.ports.clone();
            ports.values_mut().for_each(|ports| ports.retain(|port| has_entry(*port) && !is_of_others(*port)));
            ports.retain(|_, ports| !ports.is_empty());
            if !ports.is_empty() {
                let rules = Arc::new(asked.with_ports(ports));
                let kind = self.kind_of_additional(address);
                self.claims.push(Claim::Admit { destinations: Arc::new([address]), rules, kind });
            }
        }
    }

    /// The pool of rules that cannot change goes on following the Nodes, so their entries have to as well.
    pub(super) fn follow_nodes(&mut self, target: Target, live: &LivePorts) {
        let Target::Nodes(family) = target else { return };
        let Inputs { settings, nodes, .. } = self.inputs;
        let has_entry = |address: &IpAddr| Family::of(*address) == family && self.has_entry_for(*address, &live.ports);
        let of_nodes = nodes.all().flat_map(|node| &node.addresses).copied().find(has_entry);
        let departed: Vec<_> = nodes.given_up().filter(has_entry).collect();
        let Some(example) = of_nodes.or(departed.iter().copied().min()) else { return };

        let mut members: BTreeSet<IpAddr> = if settings.is_multiple() {
            let pools =
                self.own_rules().flat_map(|(index, rule)| pools_of(rule).filter_map(move |name| index.pool(&name)));
            pools
                .flat_map(ip_members)
                .map(|(address, _)| address)
                .filter(|address| nodes.has_address(*address))
                .collect()
        } else {
            nodes.members().filter_map(|node| node.address(family)).collect()
        };
        members.retain(|address| Family::of(*address) == family && !has_entry(address));
        if !members.is_empty() {
            self.claims.extend(self.claim_like(example, members.into_iter().collect(), live));
        }
        // The last entry stays until a Node has one too, since nothing else shows what to copy.
        if of_nodes.is_some() && !departed.is_empty() {
            self.claims.push(Claim::Release(NsgTie::to_nodes(nodes, departed.into_iter())));
        }
    }

    /// Gives `destinations` what the Node at `example` has, or is being narrowed to.
    fn claim_like(&self, example: IpAddr, destinations: Arc<[IpAddr]>, live: &LivePorts) -> Option<Claim> {
        let asked = self.desired.parsed().source_rules.as_deref();
        match asked {
            Some(asked) if asked.is_restricted && self.may_narrow(asked, live, example) => {
                let rules = Arc::new(asked.with_ports(live.ports.clone()));
                return Some(Claim::Admit { destinations, rules, kind: DestinationKind::Nodes });
            }
            // Azure's default admits the virtual network.
            Some(asked) if asked.internal && live.is_internal => return None,
            _ => {}
        }
        let asks_for_deny = asked.is_none_or(|rules| rules.denies_others);
        let specs = self.nsg.rules_for(example).filter_map(|rule| rule.spec(Family::of(example)));
        let specs = specs.filter(|spec| spec.access == Access::Allow || asks_for_deny);
        let is_live = |protocol: SecurityRuleProtocol, port: &NsgPort| matches!(port, NsgPort::Number(port) if live.ports.get(&protocol).is_some_and(|ports| ports.contains(port)));
        let rules = specs.filter_map(|spec| spec.for_ports(|port| is_live(spec.protocol, port))).collect();
        Some(Claim::Copy { destinations, rules })
    }

    /// Sources that are meant for an internal address could be far wider on a public one, unless that is open to all.
    fn may_narrow(&self, asked: &SourceRules, live: &LivePorts, address: IpAddr) -> bool {
        let internet = NsgSource::from("Internet");
        let mut specs = self.nsg.rules_for(address).filter_map(|rule| rule.spec(Family::of(address)));
        !asked.internal || live.is_internal || specs.any(|spec| spec.sources.contains(&internet))
    }
}
