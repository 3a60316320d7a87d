//! The claims by which a Service lets go of NSG entries, each with the evidence that they are this cluster's.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use super::{Claim, ClaimsBuilder, LivePorts, Target};
use crate::{
    Pending,
    actual::{Query, address_of},
    diff::{
        Desired, Finding,
        nsg::forwarding::{port_number, rule_ports},
    },
    evidence::{self, NsgTie, StaleNamedRule},
    inputs::Inputs,
    spec::{self, NsgPort, SecurityRuleSpec},
    tags,
};

impl ClaimsBuilder<'_> {
    /// `with_published` also releases the additional addresses, and those without a frontend, that are still in the status.
    pub(super) fn release(&mut self, with_published: bool) {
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
        let has_had = |address: &IpAddr| {
            recent.additional_addresses.contains(address)
                || parsed.has_published(Some(*address))
                || self.has_own_entries(*address)
        };
        additional.retain(|address| has_had(address) && !own.contains(address));
        if !with_published {
            own.retain(|address| {
                azure.frontend_with_address(*address).is_some() || !parsed.has_published(Some(*address))
            });
            additional.retain(|address| !parsed.has_published(Some(*address)));
        }
        for (addresses, is_additional) in [(own, false), (additional, true)] {
            for address in addresses.into_iter().filter(|address| !self.nsg.positions_for(*address).is_empty()) {
                let is_only_reported = recent.reported_addresses.contains(&address)
                    && azure.frontend_with_address(address).is_none()
                    && azure.public_ips.with_address(address).next().is_none();
                self.release_address(address, is_additional || is_only_reported, &ports);
            }
        }
        if !self.inputs.may_have_node_entries(record) {
            return;
        }
        // A load balancer that only seems absent may have rules that send traffic to the Nodes.
        if let Some(lb) = azure.uncertain_load_balancer() {
            return self.wait_for(Query::LoadBalancer(lb));
        }
        self.claims.push(Claim::Release(NsgTie::to_nodes(nodes, self.nsg.destinations())));
        self.release_former_nodes();
    }

    /// For a frozen Service. Entries are written ahead of their rules, and nothing else removes those of a Node that has gone since.
    pub(super) fn release_departed_nodes_without_rules(&mut self, live: &BTreeMap<Target, LivePorts>) {
        let Inputs { azure, nodes, .. } = self.inputs;
        let has_no_rules = live.is_empty() && azure.uncertain_load_balancer().is_none();
        if has_no_rules && self.inputs.may_have_node_entries(self.desired.record) {
            let departed = nodes.given_up().filter(|address| !nodes.has_address(*address));
            self.claims.push(Claim::Release(NsgTie::to_nodes(nodes, departed)));
        }
    }

    /// Whether an additional address is in the very rules that the Service asks for. A process may have written those entries
    /// and ended before it published the address.
    fn has_own_entries(&self, address: IpAddr) -> bool {
        let Inputs { settings, azure, .. } = self.inputs;
        let Some(asked) = &self.desired.parsed().source_rules else { return false };
        let is_in_rule = |own: &Arc<SecurityRuleSpec>| self.nsg.rules_for(address).any(|rule| rule.name == own.name);
        let is_of_other_cluster = |public_ip| tags::names_cluster(public_ip, &settings.cluster) == Some(false);
        // Such entries are written only once the Service has its rules.
        let has_been_served = self.desired.parsed().is_published() || self.own_rules().next().is_some();
        has_been_served
            && spec::is_public(address)
            && asked.allow.iter().any(is_in_rule)
            && !azure.public_ips.with_address(address).any(is_of_other_cluster)
    }

    fn release_address(&mut self, address: IpAddr, may_be_shared: bool, ports: &Arc<BTreeSet<u16>>) {
        let azure = self.inputs.azure;
        // A load balancer that only seems absent may have rules on an address that no other one has.
        let (Some(lb), None) = (azure.uncertain_load_balancer(), azure.frontend_with_address(address)) else {
            return self.claims.push(Claim::Release(NsgTie::to_address(azure, address, may_be_shared, ports)));
        };
        let mut wanted = self.desired.model().into_iter().flat_map(|model| &model.frontends);
        if !wanted.any(|frontend| frontend.address == Some(address)) {
            self.findings
                .push((self.desired.uid().clone(), Finding::WaitsForRead(Pending::Cleanup, Query::LoadBalancer(lb))));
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
                && azure.public_ips.with_address(*address).next().is_none()
                && !parsed.has_published(Some(*address))
                && !parsed.refs.additional_addresses.contains(address)
                && !self.desired.record.history.recent.additional_addresses.contains(address)
        };
        let unknown: BTreeSet<_> = rules.flat_map(|rule| &rule.destinations).copied().filter(is_unknown).collect();
        self.release_idle_ports(&unknown, &node_ports);
        let unknown: Vec<_> = unknown.into_iter().collect();
        let is_undecided = |address: &IpAddr| azure.is_use_undecided(*address);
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

    /// The VM of a Node that was deleted unseen may live on, or be slow to go. It keeps the entries of the ports that are in use.
    fn release_idle_ports(&mut self, unknown: &BTreeSet<IpAddr>, node_ports: &BTreeSet<u16>) {
        let Inputs { azure, nodes, writes, .. } = self.inputs;
        let may_be_getting_rules = self.group.iter().any(|member| writes.is_writing_rules_for(member.uid()));
        if unknown.is_empty() || may_be_getting_rules {
            return;
        }
        let rules = azure.load_balancers().iter().flat_map(|index| index.all_rules());
        let mut in_use: BTreeSet<u16> = rules.filter_map(|rule| port_number(rule.properties.backend_port)).collect();
        let staying = self.group.iter().map(Desired::parsed).filter(|parsed| !parsed.is_deleting());
        in_use.extend(staying.flat_map(|parsed| parsed.port_numbers()));
        let idle_ports = node_ports.difference(&in_use).copied().collect();
        self.claims.push(Claim::Release(NsgTie::to_former_nodes(azure, nodes, unknown, idle_ports)));
    }

    /// A release that waits for a read holds up the finalizer, and no address.
    fn wait_for(&mut self, query: Query) {
        let pending = if self.desired.parsed().is_deleting() { Pending::Cleanup } else { Pending::Settings };
        self.findings.push((self.desired.uid().clone(), Finding::WaitsForRead(pending, query)));
    }

    pub(super) fn stale_named_rules(&self) -> Vec<StaleNamedRule> {
        let current = self.claims.iter().filter(|claim| !matches!(claim, Claim::Release(_)));
        let current: Vec<_> = current.map(Claim::destinations).collect();
        let is_current = |address: &IpAddr| current.iter().any(|destinations| destinations.contains(address));
        self.name_prefixes.iter().flat_map(|prefix| StaleNamedRule::all(self.nsg, prefix, is_current)).collect()
    }
}
