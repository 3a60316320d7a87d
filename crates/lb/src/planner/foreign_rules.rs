//! Finds the NSG rules of other people that shut out clients which a Service admits, or admit clients which it does not.
//! Such a rule is theirs to decide, so it is reported and left alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use azure_ccm_arm::{
    Name,
    network::{Access, Family, SecurityRuleProtocol, TransportProtocol},
};
use azure_ccm_traffic::{Decision, Documents, Traffic, Verdicts};

use crate::{
    Warning,
    actual::NsgIndex,
    inputs::Inputs,
    model::{FrontendAddress, FrontendModel, NsgPort, NsgSource, RuleSpec, SecurityRuleSpec, ServiceModel},
};

/// Addresses for documentation, which stand for any client on the Internet. No block list is likely to have both.
const INTERNET_V4: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(203, 0, 113, 254)];
const INTERNET_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
/// The priority at which the default rules of every NSG begin.
const FIRST_DEFAULT_PRIORITY: i32 = 65000;

struct Finder<'a> {
    inputs: &'a Inputs<'a>,
    nsg: &'a NsgIndex,
    /// Of other people's rules alone, so that the work does not grow with the number of Services.
    foreign: Traffic<'a>,
}

/// One load-balancing rule's traffic, as the NSG sees it.
struct Flow<'a> {
    destination: IpAddr,
    /// What other people's rules would do with it.
    foreign: Verdicts,
    /// Our own rules for it, each with its priority.
    own: Vec<(i32, &'a SecurityRuleSpec)>,
}

/// The Warnings of each model, in the same order. The models' own NSG entries have to be in place.
pub(super) fn warnings(inputs: &Inputs<'_>, models: &[&ServiceModel]) -> Vec<Vec<Warning>> {
    let nsg = inputs.azure.nsg().filter(|nsg| !nsg.foreign().properties.rules.is_empty());
    let Some(nsg) = nsg else { return vec![Vec::new(); models.len()] };
    let subnets = inputs.azure.subnets.values().filter_map(Option::as_deref).collect();
    let documents = Documents { nsg: Some(nsg.foreign()), subnets, ..Documents::default() };
    let finder = Finder { inputs, nsg, foreign: Traffic::new(&documents, &[]) };
    models.iter().map(|model| finder.warnings(model)).collect()
}

impl Finder<'_> {
    fn warnings(&self, model: &ServiceModel) -> Vec<Warning> {
        let mut shutting = BTreeMap::<Name, (NsgSource, BTreeSet<u16>)>::new();
        let mut opening = BTreeMap::<Name, BTreeSet<u16>>::new();
        for frontend in &model.frontends {
            let admits_the_network =
                matches!(frontend.source, FrontendAddress::Private(_)) && !model.nsg_rules.is_restricted;
            for rule in frontend.rules.iter() {
                let Some(flow) = self.flow(frontend, rule) else { continue };
                let shut = if admits_the_network { flow.shut_network() } else { flow.shut_source() };
                if let Some((source, decision)) = shut {
                    let (_, ports) = shutting.entry(decision.rule.clone()).or_insert_with(|| (source, BTreeSet::new()));
                    ports.insert(rule.frontend_port);
                }
                if let Some(decision) = flow.opening_rule(model, frontend) {
                    opening.entry(decision.rule.clone()).or_default().insert(rule.frontend_port);
                }
            }
        }
        let shut = shutting.into_iter().map(|(rule, (source, ports))| Warning::ShutByNsgRule {
            rule,
            client: source.to_string(),
            ports,
        });
        shut.chain(opening.into_iter().map(|(rule, ports)| Warning::OpenedByNsgRule { rule, ports })).collect()
    }

    /// `None` if no rule of anyone else's applies, and for HA ports, which have no one port to ask about.
    fn flow(&self, frontend: &FrontendModel, rule: &RuleSpec) -> Option<Flow<'_>> {
        if rule.backend_port == 0 {
            return None;
        }
        let port = NsgPort::Number(rule.backend_port);
        let destination = if rule.floating_ip { frontend.address? } else { self.node_for(frontend.family, &port)? };
        let foreign = self.foreign.verdicts(destination, rule.protocol, rule.backend_port)?;
        if foreign.all().all(|decision| decision.priority >= FIRST_DEFAULT_PRIORITY) {
            return None;
        }
        let applies = |(_, spec): &(i32, &SecurityRuleSpec)| {
            let has_protocol = match spec.protocol {
                SecurityRuleProtocol::Tcp => rule.protocol == TransportProtocol::Tcp,
                SecurityRuleProtocol::Udp => rule.protocol == TransportProtocol::Udp,
                _ => true,
            };
            has_protocol && (spec.ports.contains(&port) || spec.ports.contains(&NsgPort::Any))
        };
        let own = self.nsg.rules_for(destination).filter_map(|own| Some((own.priority, &**own.spec(frontend.family)?)));
        Some(Flow { destination, foreign, own: own.filter(applies).collect() })
    }

    /// A Node that stands for all that get the traffic to a node port: one that has an entry for it, if any has.
    fn node_for(&self, family: Family, port: &NsgPort) -> Option<IpAddr> {
        let nodes = self.inputs.nodes;
        let with_port = self.nsg.rules().iter().filter(|entry| entry.ports.contains(port));
        let mut destinations = with_port.flat_map(|entry| &entry.destinations).copied();
        let with_entry = destinations.find(|address| Family::of(*address) == family && nodes.has_address(*address));
        with_entry.or_else(|| nodes.members().find_map(|node| node.address(family)))
    }
}

impl Flow<'_> {
    fn own(&self, access: Access) -> impl Iterator<Item = &(i32, &SecurityRuleSpec)> {
        self.own.iter().filter(move |(_, spec)| spec.access == access)
    }

    /// The priority before which a rule has to come, to overrule all of ours that have this access, and the default ones.
    fn first_priority(&self, access: Access) -> i32 {
        self.own(access).map(|(priority, _)| *priority).min().unwrap_or(FIRST_DEFAULT_PRIORITY)
    }

    /// The rule that decides so ahead of `priority`, if such rules do for all of `clients`.
    fn overruling(&self, clients: &[IpAddr], access: Access, priority: i32) -> Option<&Decision> {
        let overrules = |decision: &&Decision| decision.access == access && decision.priority < priority;
        let decisions = clients.iter().map(|client| self.foreign.for_client(*client).filter(overrules));
        decisions.collect::<Option<Vec<_>>>()?.pop()
    }

    fn shut_source(&self) -> Option<(NsgSource, &Decision)> {
        let first_denial = self.foreign.all().find(|decision| decision.access == Access::Deny)?;
        for (priority, spec) in self.own(Access::Allow).filter(|(priority, _)| first_denial.priority < *priority) {
            for source in spec.sources.iter() {
                if let Some(decision) = self.overruling(&clients_of(source, spec.family), Access::Deny, *priority) {
                    return Some((source.clone(), decision));
                }
            }
        }
        None
    }

    /// An owner may well open an internal address to a part of the network alone, so it is shut only if nobody is let in.
    fn shut_network(&self) -> Option<(NsgSource, &Decision)> {
        let denial = self.overruling(&[self.destination], Access::Deny, self.first_priority(Access::Allow))?;
        let mut earlier = self.foreign.all().filter(|decision| decision.priority < denial.priority);
        let has_all =
            |source: &String| source == "*" || NsgSource::from(source.as_str()) == NsgSource::virtual_network();
        let is_shut = denial.sources.iter().any(has_all) && !earlier.any(Decision::admits_clients);
        is_shut.then(|| (NsgSource::virtual_network(), denial))
    }

    fn opening_rule(&self, model: &ServiceModel, frontend: &FrontendModel) -> Option<&Decision> {
        let rules = &model.nsg_rules;
        // These stand for all whom a restricted Service keeps out: the Internet, or on a private address its neighbours.
        let (everyone, mut clients) = match frontend.source {
            _ if !rules.is_restricted || rules.ports.is_empty() => return None,
            FrontendAddress::Public(_) => ("Internet", clients_of(&"Internet".into(), frontend.family)),
            FrontendAddress::Private(_) if rules.denies_others => ("VirtualNetwork", vec![self.destination]),
            FrontendAddress::Private(_) => return None,
        };
        let first_denial = self.first_priority(Access::Deny);
        if !self.foreign.all().any(|decision| decision.access == Access::Allow && decision.priority < first_denial) {
            return None;
        }
        let is_admitted = |client: &IpAddr| {
            self.own(Access::Allow).flat_map(|(_, spec)| spec.sources.iter()).any(|source| match source {
                NsgSource::Range(range) => range.contains(client),
                NsgSource::Tag(tag) => *tag == everyone || *tag == "*",
            })
        };
        clients.retain(|client| !is_admitted(client));
        self.overruling(&clients, Access::Allow, first_denial)
    }
}

/// Clients that stand for a source. There are none for a service tag whose ranges only Azure knows.
fn clients_of(source: &NsgSource, family: Family) -> Vec<IpAddr> {
    match source {
        NsgSource::Range(range) => vec![range.network(), range.broadcast()],
        NsgSource::Tag(tag) if *tag != "Internet" => Vec::new(),
        NsgSource::Tag(_) if family == Family::V4 => INTERNET_V4.map(IpAddr::V4).into(),
        NsgSource::Tag(_) => vec![INTERNET_V6.into()],
    }
}
