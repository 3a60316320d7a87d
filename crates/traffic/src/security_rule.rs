//! Reads an inbound NSG rule.

use std::{cell::OnceCell, ops::RangeInclusive};

use azure_ccm_arm::network::{Access, Direction, Family, SecurityRule, SecurityRuleProtocol, TransportProtocol};

use crate::sources::{ANY, Sources};

/// An inbound rule that applies whatever the client's own port is. Its sources are parsed when first needed.
pub(crate) struct InboundRule<'a> {
    pub(crate) document: &'a SecurityRule,
    pub(crate) access: Access,
    pub(crate) priority: i32,
    pub(crate) ports: Vec<RangeInclusive<u16>>,
    v4_sources: OnceCell<Sources>,
    v6_sources: OnceCell<Sources>,
}

impl<'a> InboundRule<'a> {
    /// `None` for an outbound rule, and for one that looks at source ports, which clients choose at random.
    pub(crate) fn new(document: &'a SecurityRule) -> Option<Self> {
        let properties = &document.properties;
        let mut source_ports = one_or_many(&properties.source_port, &properties.source_ports).filter_map(parse_ports);
        let takes_any_source_port = source_ports.any(|ports| *ports.start() <= 1024 && *ports.end() == u16::MAX);
        if properties.direction != Direction::Inbound || !takes_any_source_port {
            return None;
        }
        Some(Self {
            document,
            access: properties.access.known()?,
            priority: properties.priority?,
            ports: one_or_many(&properties.port, &properties.ports).filter_map(parse_ports).collect(),
            v4_sources: OnceCell::new(),
            v6_sources: OnceCell::new(),
        })
    }

    pub(crate) fn sources(&self, family: Family) -> &Sources {
        let cell = if family == Family::V4 { &self.v4_sources } else { &self.v6_sources };
        cell.get_or_init(|| Sources::parse(family, source_texts(self.document)))
    }

    /// `All` stands for what is neither TCP nor UDP, such as SCTP, which only a rule for `*` matches.
    pub(crate) fn has_protocol(&self, protocol: TransportProtocol) -> bool {
        matches!(
            (self.document.properties.protocol.known(), protocol),
            (Some(SecurityRuleProtocol::Any), _)
                | (Some(SecurityRuleProtocol::Tcp), TransportProtocol::Tcp)
                | (Some(SecurityRuleProtocol::Udp), TransportProtocol::Udp)
        )
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|ports| ports.contains(&port))
    }
}

pub(crate) fn source_texts(rule: &SecurityRule) -> impl Iterator<Item = &str> {
    one_or_many(&rule.properties.source, &rule.properties.sources)
}

pub(crate) fn destination_texts(rule: &SecurityRule) -> impl Iterator<Item = &str> {
    one_or_many(&rule.properties.destination, &rule.properties.destinations)
}

/// Azure has a singular and a plural field for each list of a rule.
fn one_or_many<'a>(one: &'a Option<String>, many: &'a [String]) -> impl Iterator<Item = &'a str> {
    one.iter().chain(many).map(|text| text.trim()).filter(|text| !text.is_empty())
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    if text == ANY {
        return Some(0..=u16::MAX);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
