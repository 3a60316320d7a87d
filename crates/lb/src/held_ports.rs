//! The ports that a Service has on its addresses. A rule in Azure shows whose a port is, but anyone can delete the rule, and
//! the port must not go to a neighbour for that.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::network::{Family, Rule, TransportProtocol};

use crate::{
    Port, ReportedFailure,
    actual::{AzureState, frontends_of, is_forwarded_port, protocols_overlap},
    model::{RuleSpec, ServiceModel},
    spec::ParsedService,
};

/// One port of one address. Port 0 is every port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AddressPort {
    pub(crate) address: IpAddr,
    pub(crate) protocol: TransportProtocol,
    pub(crate) port: u16,
}

/// The ports for which a Service has had a rule, and that it has not given up.
#[derive(Debug, Default)]
pub(crate) struct HeldPorts {
    ports: Vec<AddressPort>,
    is_initialised: bool,
}

impl AddressPort {
    pub(crate) fn of_rule(address: IpAddr, rule: &RuleSpec) -> Self {
        Self { address, protocol: rule.protocol, port: rule.frontend_port }
    }

    pub(crate) fn of_port(address: IpAddr, port: &Port) -> Self {
        Self { address, protocol: port.protocol.in_rule(), port: port.port }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        let is_same_port = self.port == other.port || self.port == 0 || other.port == 0;
        self.address == other.address && is_same_port && protocols_overlap(self.protocol, other.protocol)
    }

    /// Whether a Service asks for this port. One whose request cannot be read keeps all that it has.
    pub(crate) fn is_asked_for_by(self, parsed: &ParsedService) -> bool {
        !parsed.is_deleting() && (parsed.spec.is_err() || asked_for(parsed, self.address).contains(&self))
    }

    fn is_in_model(self, model: &ServiceModel) -> bool {
        let on_address = model.frontends.iter().filter(|frontend| frontend.address == Some(self.address));
        on_address.flat_map(|frontend| frontend.rules.iter()).any(|rule| Self::of_rule(self.address, rule) == self)
    }

    fn has_rule(self, azure: &AzureState) -> bool {
        let Some((index, frontend)) = azure.frontend_with_address(self.address) else { return false };
        index.rules_on(&frontend.name).any(|rule| is_forwarded_port(rule, self.protocol, self.port))
    }
}

impl HeldPorts {
    /// Before a process first plans a Service, it takes the ports that the Service asks for on its published addresses as held.
    pub(crate) fn initialise(&mut self, azure: &AzureState, parsed: &ParsedService) {
        if std::mem::replace(&mut self.is_initialised, true) {
            return;
        }
        let asked = parsed.published_frontend_addresses().flat_map(|address| asked_for(parsed, address));
        let with_own_rules = with_rules_of(azure, parsed);
        // The status of a Service that moves has the old address for longer than its rules do.
        let has_own_rule_anywhere = |asked: &AddressPort| {
            let mut of_family = with_own_rules.iter().filter(|own| own.address.is_ipv4() == asked.address.is_ipv4());
            of_family.any(|own| own.protocol == asked.protocol && own.port == asked.port)
        };
        let (taken, free): (Vec<_>, Vec<_>) =
            asked.filter(|port| !has_own_rule_anywhere(port)).partition(|port| port.has_rule(azure));
        // If no rule shows which port the Service was refused, it is one of those that look free.
        let was_refused = parsed.service.reported == Some(ReportedFailure::PortTaken);
        if !was_refused || !taken.is_empty() {
            self.ports = free;
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = AddressPort> {
        self.ports.iter().copied()
    }

    /// Gives whether a port that has no rule became free, since a neighbour may wait for that.
    pub(crate) fn update(&mut self, azure: &AzureState, parsed: &ParsedService, model: Option<&ServiceModel>) -> bool {
        let with_own_rules = with_rules_of(azure, parsed);
        let is_wanted = |held: &AddressPort| match model {
            Some(model) => held.is_in_model(model),
            None => held.is_asked_for_by(parsed),
        };
        // A port that has a rule is the Service's only if the rule is.
        self.ports.retain(|held| !with_own_rules.contains(held) && !held.has_rule(azure));
        let without_rules = self.ports.len();
        self.ports.retain(is_wanted);
        let has_freed_port = self.ports.len() < without_rules;
        self.ports.extend(with_own_rules.into_iter().filter(is_wanted));
        has_freed_port
    }
}

fn asked_for(parsed: &ParsedService, address: IpAddr) -> Vec<AddressPort> {
    let Ok(spec) = &parsed.spec else {
        return parsed.service.ports.iter().map(|port| AddressPort::of_port(address, port)).collect();
    };
    let of_family = spec.families.iter().filter(|family| family.family == Family::of(address));
    of_family.flat_map(|family| family.rules.iter()).map(|rule| AddressPort::of_rule(address, rule)).collect()
}

fn with_rules_of(azure: &AzureState, parsed: &ParsedService) -> BTreeSet<AddressPort> {
    let mut ports = BTreeSet::new();
    for index in azure.load_balancers() {
        let port_of = |rule: &Rule| {
            let frontend = index.frontend(&frontends_of(rule).next()?)?;
            Some(AddressPort {
                address: azure.frontend_address(frontend)?,
                protocol: rule.properties.protocol.known()?,
                port: u16::try_from(rule.properties.frontend_port?).ok()?,
            })
        };
        ports.extend(index.rules_of(&parsed.name_prefix).filter_map(port_of));
    }
    ports
}
