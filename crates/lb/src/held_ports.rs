//! The ports that a Service has on its addresses. A rule in Azure shows whose a port is, but anyone can delete the rule, and
//! the port must not go to a neighbour for that. The Service's conditions list these ports for the next process.

use std::{collections::BTreeSet, net::IpAddr};

use azure_ccm_arm::network::{Family, Rule, TransportProtocol};

use crate::{
    Port,
    actual::{AzureState, frontends_of, is_forwarded_port, ports_overlap, protocols_overlap},
    inputs::Inputs,
    model::{RuleSpec, ServiceModel},
    spec::ParsedService,
};

/// One port of one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressPort {
    /// The address of a frontend.
    pub address: IpAddr,
    /// The protocol, as a load-balancing rule has it.
    pub protocol: TransportProtocol,
    /// The port. 0 is every port.
    pub port: u16,
}

/// The ports for which a Service has had a rule, and that it has not given up.
#[derive(Debug, Default)]
pub(crate) struct HeldPorts(Vec<AddressPort>);

impl ParsedService {
    /// Whether the Service asks for such a rule in this family. One whose request cannot be read keeps all that it has.
    pub(crate) fn asks_for_rule(&self, family: Family, is_it: impl Fn(&RuleSpec) -> bool) -> bool {
        if self.is_deleting() {
            return false;
        }
        let Ok(spec) = &self.spec else { return true };
        spec.families.iter().any(|asked| asked.family == family && asked.rules.iter().any(&is_it))
    }

    /// Whether the Service asks for the port that a rule forwards.
    pub(crate) fn asks_for_port_of(&self, rule: &Rule, family: Family) -> bool {
        self.asks_for_rule(family, |asked| is_forwarded_port(rule, asked.protocol, asked.frontend_port))
    }
}

impl AddressPort {
    pub(crate) fn of_rule(address: IpAddr, rule: &RuleSpec) -> Self {
        Self { address, protocol: rule.protocol, port: rule.frontend_port }
    }

    pub(crate) fn of_port(address: IpAddr, port: &Port) -> Self {
        Self { address, protocol: port.protocol.in_rule(), port: port.port }
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address == other.address
            && ports_overlap(self.port, other.port)
            && protocols_overlap(self.protocol, other.protocol)
    }

    /// Whether a Service asks for this port, on any address of its family.
    pub(crate) fn is_asked_for_by(self, parsed: &ParsedService) -> bool {
        parsed.asks_for_rule(Family::of(self.address), |rule| Self::of_rule(self.address, rule) == self)
    }

    fn is_in_model(self, model: &ServiceModel) -> bool {
        model.frontends.iter().any(|frontend| frontend.address == Some(self.address) && self.is_among(&frontend.rules))
    }

    fn is_among(self, rules: &[RuleSpec]) -> bool {
        rules.iter().any(|rule| Self::of_rule(self.address, rule) == self)
    }

    /// The rule of a Service that is gone does not count: a restored Service finds its predecessor's there.
    fn has_rule(self, inputs: &Inputs<'_>) -> bool {
        let Some((index, frontend)) = inputs.azure.frontend_with_address(self.address) else { return false };
        let mut rules = index.rules_on(&frontend.name).filter(|rule| is_forwarded_port(rule, self.protocol, self.port));
        rules.any(|rule| !inputs.services.is_of_gone_service(&rule.name))
    }
}

impl HeldPorts {
    /// The ports that an earlier process has listed in a Service's conditions.
    pub(crate) fn reported(parsed: &ParsedService) -> Self {
        Self(parsed.service.reported.held_ports.clone())
    }

    pub(crate) fn all(&self) -> &[AddressPort] {
        &self.0
    }

    /// What the Service holds after a plan, and whether it has freed a port that has no rule, for which a neighbour may wait.
    pub(crate) fn after_plan(
        &self,
        inputs: &Inputs<'_>,
        parsed: &ParsedService,
        model: Option<&ServiceModel>,
    ) -> (Self, bool) {
        let is_wanted = |port: &AddressPort| match model {
            Some(model) => port.is_in_model(model),
            None => port.is_asked_for_by(parsed),
        };
        let mut held = ports_of_rules(inputs.azure, parsed);
        // A port on which someone else has a rule by now is lost.
        let without_rules = self.0.iter().filter(|port| !held.contains(port) && !port.has_rule(inputs));
        let (kept, freed): (Vec<AddressPort>, Vec<AddressPort>) = without_rules.copied().partition(is_wanted);
        held.retain(is_wanted);
        held.extend(kept);
        (Self(held.into_iter().collect()), !freed.is_empty())
    }
}

/// The ports of a Service's rules in Azure.
fn ports_of_rules(azure: &AzureState, parsed: &ParsedService) -> BTreeSet<AddressPort> {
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
