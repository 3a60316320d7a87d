//! Who may reach a Service, as NSG rules without their destinations. `diff::nsg` adds those.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use azure_ccm_arm::{
    Name,
    network::{Access, Family, SecurityRuleProtocol},
};
use ipnet::IpNet;
use md5::{Digest, Md5};
use serde::{Serialize, Serializer};

use super::rules::node_port;
use crate::{
    Service, Warning,
    annotations::{Annotation, Annotations},
    limits::{MAX_NSG_ADDRESSES, MAX_NSG_RULES},
    names::truncate,
    problem::Problem,
};

/// To ignore a misspelling of one of these keys would admit more sources than the user meant.
const ACCESS_KEYS: [Annotation; 6] = [
    Annotation::Internal,
    Annotation::AllowedRanges,
    Annotation::SourceRanges,
    Annotation::AllowedTags,
    Annotation::DenyOthers,
    Annotation::NoNsgRules,
];

/// What a Service wants of the NSG.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SourceRules {
    /// The rules that admit the Service's sources.
    pub allow: Vec<Arc<SecurityRuleSpec>>,
    /// Whether the rest of the virtual network, which Azure's default rules admit, is to be denied.
    pub denies_others: bool,
    /// Floating IP is off, so the rules are for the Nodes' addresses and the node ports.
    pub targets_nodes: bool,
    #[serde(skip)]
    pub(crate) internal: bool,
    /// The Service names its sources, or has tried to.
    #[serde(skip)]
    pub(crate) is_restricted: bool,
    /// The ports that the rules are for.
    #[serde(skip)]
    pub(crate) ports: NsgPorts,
    /// The same sources on the node ports, in each family that needs entries for both its frontend and the Nodes. Azure has no
    /// floating IP for internal IPv6, and always has it for HA ports, whatever the annotation says.
    #[serde(skip)]
    pub(crate) also_on_nodes: BTreeMap<Family, Arc<SourceRules>>,
}

/// Ports by protocol.
pub(crate) type NsgPorts = BTreeMap<SecurityRuleProtocol, BTreeSet<u16>>;

/// An inbound NSG rule without its destinations. Services that want the same one share it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SecurityRuleSpec {
    /// `k8s-azure-lb_allow_<family>_<hash>`, the same with `deny`, or `k8s-azure-lb_deny-all_<family>`. The hash is of the
    /// protocol, the sources and the ports.
    pub name: Name,
    /// The family of the destinations.
    pub family: Family,
    /// Whether the rule allows or denies.
    pub access: Access,
    /// The protocol that the rule matches.
    pub protocol: SecurityRuleProtocol,
    /// Shared, since there can be thousands.
    pub sources: Arc<BTreeSet<NsgSource>>,
    /// The destination ports.
    pub ports: BTreeSet<NsgPort>,
}

/// A source of an NSG rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum NsgSource {
    /// A network in CIDR form.
    Range(IpNet),
    /// A service tag such as `Internet`, a bare address, or `*`.
    Tag(Name),
}

/// A destination port of an NSG rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum NsgPort {
    /// One port.
    Number(u16),
    /// `*`.
    Any,
    /// A range, which only someone's edit can have put in a rule of ours.
    Other(Box<str>),
}

/// The networks that a Service lists.
#[derive(Default)]
struct Ranges {
    /// Merged, since Azure refuses overlapping ones.
    valid: Vec<IpNet>,
    has_invalid: bool,
}

impl SourceRules {
    pub(super) fn read(service: &Service, warnings: &mut Vec<Warning>) -> Result<Self, Problem> {
        let annotations = Annotations::of(service);
        annotations.refuse_near_misses(&ACCESS_KEYS)?;
        match annotations.switch(Annotation::Internal) {
            Ok(internal) => Self::read_as(service, internal, warnings),
            // The Service is frozen, and can still be restricted. Sources that may be meant for an internal address are never
            // applied where they could admit more.
            Err(problem) => {
                Self::read_as(service, true, warnings).ok().filter(|rules| rules.is_restricted).ok_or(problem)
            }
        }
    }

    fn read_as(service: &Service, internal: bool, warnings: &mut Vec<Warning>) -> Result<Self, Problem> {
        let annotations = Annotations::of(service);
        let disables_floating_ip = annotations.switch(Annotation::NoFloatingIp)?;
        if annotations.switch(Annotation::NoNsgRules)? {
            return Ok(Self { targets_nodes: disables_floating_ip, internal, ..Self::default() });
        }
        let ranges = Ranges::read(service, warnings)?;
        let mut tags = service_tags(annotations)?;
        // A mistyped range fails closed.
        let denies_others =
            ranges.has_invalid || (!ranges.valid.is_empty() && annotations.switch(Annotation::DenyOthers)?);
        // A rule for HA ports keeps floating IP, so a deny rule on the Nodes alone would leave its frontend open.
        let has_ha_ports = internal && annotations.switch(Annotation::HaPorts) == Ok(true);
        let targets_nodes = disables_floating_ip && !(has_ha_ports && denies_others);
        let mut ports = NsgPorts::new();
        for port in &service.ports {
            let number = if targets_nodes { node_port(port)? } else { port.port };
            ports.entry(port.protocol.in_nsg()).or_default().insert(number);
        }
        check_limits(service, ports.len(), tags.len(), ranges.valid.len())?;

        let is_restricted = !ranges.valid.is_empty() || !tags.is_empty() || ranges.has_invalid;
        if !is_restricted && !internal {
            tags.insert("Internet".into());
        }
        let mut rules = Self {
            allow: Vec::new(),
            denies_others,
            targets_nodes,
            internal,
            is_restricted,
            ports,
            also_on_nodes: BTreeMap::new(),
        };
        // An additional address may be of a family that the Service lacks, so both families get their rules.
        let tags: Vec<_> = tags.iter().map(|tag| Arc::new(BTreeSet::from([tag.as_str().into()]))).collect();
        for family in [Family::V4, Family::V6] {
            for tag in &tags {
                let for_tag = rules.on_own_ports(family, Access::Allow, Arc::clone(tag));
                rules.allow.extend(for_tag);
            }
            let of_family = ranges.valid.iter().filter(|range| Family::of(range.addr()) == family);
            let sources: BTreeSet<_> = of_family.copied().map(NsgSource::Range).collect();
            if !sources.is_empty() {
                let for_ranges = rules.on_own_ports(family, Access::Allow, sources);
                rules.allow.extend(for_ranges);
            }
        }
        let mut families_on_nodes = service.ip_families().to_vec();
        if !(has_ha_ports && disables_floating_ip) {
            families_on_nodes.retain(|family| *family == Family::V6 && internal && !has_ha_ports);
        }
        if is_restricted && !targets_nodes && !families_on_nodes.is_empty() {
            let mut node_ports = NsgPorts::new();
            for port in &service.ports {
                if let Some(number) = port.node_port {
                    node_ports.entry(port.protocol.in_nsg()).or_default().insert(number);
                }
            }
            let on_nodes = Arc::new(Self { targets_nodes: true, ..rules.with_ports(node_ports) });
            rules.also_on_nodes = families_on_nodes.into_iter().map(|family| (family, Arc::clone(&on_nodes))).collect();
        }
        Ok(rules)
    }

    pub(crate) fn needs_nsg(&self) -> bool {
        !self.allow.is_empty() || self.denies_others
    }

    /// Whether the Service counts on Azure's default rule for the virtual network. Under a neighbour's deny rule it then
    /// needs a rule of its own.
    pub(crate) fn needs_virtual_network(&self) -> bool {
        self.internal && !self.denies_others
    }

    /// The same sources, for other ports.
    pub(crate) fn with_ports(&self, ports: NsgPorts) -> Self {
        let mut rules = Self { allow: Vec::new(), ports, also_on_nodes: BTreeMap::new(), ..*self };
        let first_protocol = self.ports.keys().next();
        for rule in self.allow.iter().filter(|rule| Some(&rule.protocol) == first_protocol) {
            let for_ports = rules.on_own_ports(rule.family, Access::Allow, Arc::clone(&rule.sources));
            rules.allow.extend(for_ports);
        }
        rules
    }

    /// One rule for each protocol of the Service.
    pub(crate) fn on_own_ports(
        &self,
        family: Family,
        access: Access,
        sources: impl Into<Arc<BTreeSet<NsgSource>>>,
    ) -> Vec<Arc<SecurityRuleSpec>> {
        let sources = sources.into();
        let rule = |(protocol, ports): (&SecurityRuleProtocol, &BTreeSet<u16>)| {
            let ports = ports.iter().copied().map(NsgPort::Number).collect();
            Arc::new(SecurityRuleSpec::new(family, access, *protocol, Arc::clone(&sources), ports))
        };
        self.ports.iter().map(rule).collect()
    }
}

/// Checked before the rules are made, since they are the product of sources and protocols.
fn check_limits(service: &Service, protocols: usize, tags: usize, ranges: usize) -> Result<(), Problem> {
    let limit = |max, what| Err(Problem::Limit { resource: "the NSG".into(), max, what });
    if tags * protocols * service.ip_families().len() > MAX_NSG_RULES {
        return limit(MAX_NSG_RULES, "rules");
    }
    if ranges * protocols > MAX_NSG_ADDRESSES {
        return limit(MAX_NSG_ADDRESSES, "source addresses");
    }
    Ok(())
}

/// An annotation that names no tag is an error: taking it for "none" would open the Service to the Internet.
fn service_tags(annotations: Annotations<'_>) -> Result<BTreeSet<Name>, Problem> {
    let tags: BTreeSet<Name> = annotations.list(Annotation::AllowedTags).map(Into::into).collect();
    // Users also list networks here, which Azure takes as well.
    let is_sound = |tag: &Name| tag.as_str().chars().all(|c| c.is_ascii_alphanumeric() || "._-:/*".contains(c));
    let is_annotated = annotations.raw(Annotation::AllowedTags).is_some();
    if is_annotated && (tags.is_empty() || !tags.iter().all(is_sound)) {
        return Err(annotations.invalid(Annotation::AllowedTags, "service tags with commas between them, or remove it"));
    }
    Ok(tags)
}

impl Ranges {
    fn read(service: &Service, warnings: &mut Vec<Warning>) -> Result<Self, Problem> {
        let annotations = Annotations::of(service);
        let lists = [Annotation::AllowedRanges, Annotation::SourceRanges].map(|key| annotations.trimmed(key));
        let annotated: Vec<_> = lists.into_iter().flatten().flat_map(|list| list.split(',')).collect();
        if service.source_ranges.is_empty() {
            return Ok(Self::parse(annotated, |text| warnings.push(Warning::InvalidAllowedRange(text))));
        }
        if !matches!(annotated[..], [] | [""]) {
            return Err(Problem::Contradiction("spec.loadBalancerSourceRanges", "the annotation of allowed ranges"));
        }
        let in_spec = service.source_ranges.iter().map(String::as_str).collect();
        Ok(Self::parse(in_spec, |text| warnings.push(Warning::InvalidSourceRange(text))))
    }

    fn parse(texts: Vec<&str>, warn: impl FnOnce(String)) -> Self {
        let mut valid = Vec::new();
        let mut first_invalid = None;
        for text in texts {
            match text.trim().parse::<IpNet>() {
                Ok(range) if range == range.trunc() => valid.push(range),
                _ => first_invalid = first_invalid.or(Some(text)),
            }
        }
        if let Some(text) = first_invalid {
            warn(truncate(text, 100).to_owned());
        }
        Self { valid: IpNet::aggregate(&valid), has_invalid: first_invalid.is_some() }
    }
}

impl SecurityRuleSpec {
    pub(crate) const NAME_PREFIX: &str = "k8s-azure-lb";

    pub(crate) fn new(
        family: Family,
        access: Access,
        protocol: SecurityRuleProtocol,
        sources: Arc<BTreeSet<NsgSource>>,
        ports: BTreeSet<NsgPort>,
    ) -> Self {
        let mut rule = Self { name: Name::default(), family, access, protocol, sources, ports };
        let hash = || {
            let sources = sorted_texts(rule.sources.iter()).join(",");
            let ports = sorted_texts(&rule.ports).join(",");
            u128::from_be_bytes(Md5::digest(format!("{protocol}_{sources}_{ports}")).into())
        };
        let tail = match access {
            Access::Deny if rule.is_deny_all() => format!("deny-all_{family}"),
            Access::Deny => format!("deny_{family}_{:032x}", hash()),
            Access::Allow => format!("allow_{family}_{:032x}", hash()),
        };
        rule.name = format!("{}_{tail}", Self::NAME_PREFIX).into();
        rule
    }

    /// Upstream's deny rule, which covers every port.
    pub(crate) fn deny_all(family: Family) -> Self {
        let sources = Arc::new([NsgSource::any()].into());
        Self::new(family, Access::Deny, SecurityRuleProtocol::Any, sources, [NsgPort::Any].into())
    }

    pub(crate) fn is_deny_all(&self) -> bool {
        self.access == Access::Deny
            && self.protocol == SecurityRuleProtocol::Any
            && self.ports.iter().eq([&NsgPort::Any])
            && self.sources.iter().eq([&NsgSource::any()])
    }

    /// The rule for those of its ports that `keep` picks. `None` if there are none.
    pub(crate) fn for_ports(self: &Arc<Self>, keep: impl Fn(&NsgPort) -> bool) -> Option<Arc<Self>> {
        let ports: BTreeSet<_> = self.ports.iter().filter(|port| keep(port)).cloned().collect();
        if ports.is_empty() {
            return None;
        }
        if ports.len() == self.ports.len() {
            return Some(Arc::clone(self));
        }
        Some(Arc::new(Self::new(self.family, self.access, self.protocol, Arc::clone(&self.sources), ports)))
    }
}

/// Upstream sorts sources, destinations and ports as text, also for the hash in a rule's name.
pub(crate) fn sorted_texts<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    let mut texts: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    texts.sort();
    texts
}

impl NsgSource {
    pub(crate) fn any() -> Self {
        Self::Tag("*".into())
    }

    /// The source of Azure's health probes.
    pub(crate) fn load_balancer() -> Self {
        Self::Tag("AzureLoadBalancer".into())
    }

    pub(crate) fn virtual_network() -> Self {
        Self::Tag("VirtualNetwork".into())
    }
}

impl From<&str> for NsgSource {
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Tag(text.into()), Self::Range)
    }
}

impl From<&str> for NsgPort {
    fn from(text: &str) -> Self {
        match text.parse() {
            Ok(number) => Self::Number(number),
            Err(_) if text == "*" => Self::Any,
            Err(_) => Self::Other(text.into()),
        }
    }
}

impl fmt::Display for NsgSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Tag(tag) => tag.fmt(f),
        }
    }
}

impl fmt::Display for NsgPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Any => f.write_str("*"),
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl Serialize for NsgSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for NsgPort {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
