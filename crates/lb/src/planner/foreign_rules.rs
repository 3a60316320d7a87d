//! Finds the NSG rules of other people that shut out clients which a Service admits, or admit clients which it does not.
//! Such a rule is theirs to decide, so it is reported and left alone.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use azure_ccm_arm::{
    Name,
    network::{Access, Family},
};
use azure_ccm_traffic::{Decision, Documents, Traffic};

use super::Inputs;
use crate::{
    Warning,
    actual::NsgIndex,
    model::{FrontendAddress, FrontendModel, NsgPort, NsgSource, RuleSpec, ServiceModel},
};

/// Addresses for documentation, which stand for any client on the Internet. No block list is likely to have both.
const INTERNET_V4: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(203, 0, 113, 254)];
const INTERNET_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

struct Finder<'a> {
    inputs: &'a Inputs<'a>,
    nsg: &'a NsgIndex,
    traffic: Traffic<'a>,
    foreign: HashSet<&'a Name>,
}

/// One load-balancing rule's traffic, as the NSG sees it.
struct Flow<'a> {
    rule: &'a RuleSpec,
    destination: IpAddr,
}

/// The Warnings of each model, in the same order. The models' own NSG entries have to be in place.
pub(super) fn warnings(inputs: &Inputs<'_>, models: &[&ServiceModel]) -> Vec<Vec<Warning>> {
    let nsg = inputs.azure.nsg().filter(|nsg| nsg.foreign_rules().next().is_some());
    let Some(nsg) = nsg else { return vec![Vec::new(); models.len()] };
    let subnets = inputs.azure.subnets.values().filter_map(Option::as_deref).collect();
    let documents = Documents { nsg: Some(nsg.document()), subnets, ..Documents::default() };
    let foreign = nsg.foreign_rules().map(|rule| &rule.name).collect();
    let finder = Finder { inputs, nsg, traffic: Traffic::new(&documents, &[]), foreign };
    models.iter().map(|model| finder.warnings(model)).collect()
}

impl Finder<'_> {
    fn warnings(&self, model: &ServiceModel) -> Vec<Warning> {
        let mut shutting = BTreeMap::<Name, (NsgSource, BTreeSet<u16>)>::new();
        let mut opening = BTreeMap::<Name, BTreeSet<u16>>::new();
        for frontend in &model.frontends {
            let allowing = model.nsg_rules.allow.iter().filter(|rule| rule.family == frontend.family);
            let sources: BTreeSet<_> = allowing.flat_map(|rule| rule.sources.iter()).collect();
            for flow in frontend.rules.iter().filter_map(|rule| self.flow(frontend, rule)) {
                let port = flow.rule.frontend_port;
                for source in &sources {
                    if let Some(rule) = self.foreign_rule(&flow, &clients_of(source, frontend.family), Access::Deny) {
                        shutting.entry(rule).or_insert_with(|| ((*source).clone(), BTreeSet::new())).1.insert(port);
                    }
                }
                let unwanted = unwanted_clients(model, frontend, &sources, flow.destination);
                if let Some(rule) = self.foreign_rule(&flow, &unwanted, Access::Allow) {
                    opening.entry(rule).or_default().insert(port);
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

    /// `None` for HA ports, which have no one port to ask about.
    fn flow<'r>(&self, frontend: &FrontendModel, rule: &'r RuleSpec) -> Option<Flow<'r>> {
        if rule.backend_port == 0 {
            return None;
        }
        if rule.floating_ip {
            return Some(Flow { rule, destination: frontend.address? });
        }
        // The Service's own entries show which Nodes get its traffic. One of them stands for all.
        let port = NsgPort::Number(rule.backend_port);
        let with_port = self.nsg.rules().iter().filter(|entry| entry.ports.contains(&port));
        let mut destinations = with_port.flat_map(|entry| &entry.destinations).copied();
        let is_node =
            |address: &IpAddr| Family::of(*address) == frontend.family && self.inputs.nodes.has_address(*address);
        Some(Flow { rule, destination: destinations.find(is_node)? })
    }

    /// The rule of someone else's that decides so, if such rules do for all of `clients`.
    fn foreign_rule(&self, flow: &Flow<'_>, clients: &[IpAddr], access: Access) -> Option<Name> {
        let decide = |client: &IpAddr| -> Option<Decision> {
            let decision =
                self.traffic.decide(*client, flow.destination, flow.rule.protocol, flow.rule.backend_port)?;
            (decision.access == access && self.foreign.contains(&decision.rule)).then_some(decision)
        };
        let mut decisions: Vec<_> = clients.iter().map(decide).collect::<Option<_>>()?;
        decisions.pop().map(|decision| decision.rule)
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

/// Clients that stand for all whom a restricted Service keeps out: the Internet, or on a private address its neighbours.
fn unwanted_clients(
    model: &ServiceModel,
    frontend: &FrontendModel,
    sources: &BTreeSet<&NsgSource>,
    destination: IpAddr,
) -> Vec<IpAddr> {
    let rules = &model.nsg_rules;
    let (everyone, mut clients) = match frontend.source {
        _ if !rules.is_restricted || rules.ports.is_empty() => return Vec::new(),
        FrontendAddress::Public(_) => ("Internet", clients_of(&"Internet".into(), frontend.family)),
        FrontendAddress::Private(_) if rules.denies_others => ("VirtualNetwork", vec![destination]),
        FrontendAddress::Private(_) => return Vec::new(),
    };
    let is_admitted = |client: &IpAddr| {
        sources.iter().any(|source| match source {
            NsgSource::Range(range) => range.contains(client),
            NsgSource::Tag(tag) => *tag == everyone || *tag == "*",
        })
    };
    clients.retain(|client| !is_admitted(client));
    clients
}
