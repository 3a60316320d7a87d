//! What a Service asks for, typed and validated. Nothing here knows of Azure's state or of other Services.

mod frontend_ip;
mod gateway;
mod nsg;
mod private_link;
mod public_ip;
mod rules;

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use azure_ccm_arm::{GroupId, Name, network::Family};

pub(crate) use self::{
    frontend_ip::{FrontendIpSource, ManagedIds, Pins, PrivateIpSource, PublicIpSource, is_public},
    gateway::GatewaySpec,
    nsg::{NsgPorts, sorted_texts},
    private_link::PrivateLinkSpec,
    public_ip::{IpTags, PublicIpOptions},
    rules::{DEFAULT_TIMING, MAX_PROBE_SECONDS},
};
pub use self::{
    nsg::{NsgPort, NsgSource, SecurityRuleSpec, SourceRules},
    rules::{ProbeSpec, RuleSpec},
};
use crate::{
    Service, Settings, Stage, Uid, Warning,
    annotations::{Annotation, Annotations},
    names::{self, Namer},
    problem::Problem,
};

/// To ignore a misspelling of one of these keys would cost the Service its address, or let traffic bypass its gateway.
const ADDRESS_KEYS: [Annotation; 10] = [
    Annotation::InternalSubnet,
    Annotation::Ipv4,
    Annotation::Ipv6,
    Annotation::PublicIpName,
    Annotation::PublicIpNameV6,
    Annotation::PublicIpPrefix,
    Annotation::PublicIpPrefixV6,
    Annotation::PublicIpGroup,
    Annotation::RetainPublicIp,
    Annotation::Gateway,
];

/// A Service, with all that follows from it alone.
#[derive(Debug)]
pub(crate) struct ParsedService {
    pub(crate) service: Arc<Service>,
    /// `namespace/name`, as tags have it.
    pub(crate) key: Name,
    pub(crate) name_prefix: Name,
    pub(crate) refs: CleanupRefs,
    pub(crate) spec: Result<ServiceSpec, Problem>,
    /// Kept apart from `spec`, so that a mistake in another annotation does not stop a Service from narrowing its sources.
    pub(crate) source_rules: Option<Arc<SourceRules>>,
    pub(crate) warnings: Vec<Warning>,
}

/// Where to look for what a Service has. Reading these cannot fail, so that an invalid Service can still be deleted.
#[derive(Debug)]
pub(crate) struct CleanupRefs {
    pub(crate) public_ip_group: GroupId,
    pub(crate) private_link_group: GroupId,
    pub(crate) pins: Pins,
    pub(crate) additional_addresses: Vec<IpAddr>,
    /// The DNS label as it is written.
    pub(crate) dns_label: Option<Name>,
    /// Floating IP is off, or its annotation cannot be understood.
    pub(crate) may_target_nodes: bool,
    /// `azure-pip-retain` is on, or cannot be understood: a typo must not cost the address.
    pub(crate) retains_public_ip: bool,
}

/// A valid request for a load balancer.
#[derive(Debug)]
pub(crate) struct ServiceSpec {
    pub(crate) internal: bool,
    /// How `azure-load-balancer-internal` is spelt, if upstream would take that for public.
    pub(crate) doubtful_internal_spelling: Option<String>,
    pub(crate) families: Vec<FamilySpec>,
    pub(crate) public_ip: PublicIpOptions,
    pub(crate) gateway: GatewaySpec,
    pub(crate) source_rules: Arc<SourceRules>,
    pub(crate) additional_addresses: Vec<IpAddr>,
    pub(crate) private_link: Option<PrivateLinkSpec>,
    /// The configurations that the Service's annotation names; none means all.
    pub(crate) configurations: Vec<Name>,
}

/// What a Service asks for in one address family.
#[derive(Debug)]
pub(crate) struct FamilySpec {
    pub(crate) family: Family,
    pub(crate) frontend_name: Name,
    pub(crate) ip_source: FrontendIpSource,
    pub(crate) rules: Arc<[RuleSpec]>,
}

impl ParsedService {
    pub(crate) fn new(settings: &Settings, service: Arc<Service>) -> Self {
        let refs = CleanupRefs::read(settings, &service);
        let mut warnings: Vec<_> = Annotations::of(&service).unknown().collect();
        let source_rules = SourceRules::read(&service, &mut warnings).map(Arc::new);
        let spec = ServiceSpec::read(settings, &service, &refs, source_rules.clone(), &mut warnings);
        Self {
            key: service.key().into(),
            name_prefix: service.name_prefix(),
            service,
            refs,
            spec,
            source_rules: source_rules.ok(),
            warnings,
        }
    }

    pub(crate) fn uid(&self) -> &Uid {
        &self.service.uid
    }

    pub(crate) fn is_deleting(&self) -> bool {
        self.service.stage == Stage::Deleting
    }

    pub(crate) fn is_published(&self) -> bool {
        !self.service.published.is_empty()
    }

    pub(crate) fn has_published(&self, address: Option<IpAddr>) -> bool {
        address.is_some_and(|address| self.service.published.contains(&address))
    }

    /// The addresses in the status that a frontend has or had: all but the additional ones.
    pub(crate) fn published_frontend_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.service.published.iter().copied().filter(|address| !self.refs.additional_addresses.contains(address))
    }

    /// Whether a frontend, rule or probe of this name is the Service's.
    pub(crate) fn is_owner_of(&self, name: &Name) -> bool {
        name.starts_with(self.name_prefix.as_str())
    }

    /// The Service's ports and node ports.
    pub(crate) fn port_numbers(&self) -> BTreeSet<u16> {
        self.service.ports.iter().flat_map(|port| [Some(port.port), port.node_port]).flatten().collect()
    }

    /// For each family in which the Service asks for a managed public IP, the ids that it may have.
    pub(crate) fn managed_ids(&self) -> impl Iterator<Item = (Family, &ManagedIds)> {
        self.spec.iter().flat_map(|spec| &spec.families).filter_map(|family| match &family.ip_source {
            FrontendIpSource::Public(PublicIpSource::Managed { ids, .. }) => Some((family.family, &**ids)),
            _ => None,
        })
    }

    /// The names that pools of the Service's own would have.
    pub(crate) fn local_pool_names(&self) -> impl Iterator<Item = Name> {
        [Family::V4, Family::V6].into_iter().filter_map(|family| names::local_pool(&self.service, family))
    }
}

impl CleanupRefs {
    fn read(settings: &Settings, service: &Service) -> Self {
        let annotations = Annotations::of(service);
        let group = |key, default: &GroupId| match annotations.name(key) {
            Ok(Some(name)) => GroupId::new(default.subscription.clone(), name),
            _ => default.clone(),
        };
        let public_ip_group = group(Annotation::PublicIpGroup, &settings.public_ip_group);
        let additional = annotations.list(Annotation::AdditionalAddresses);
        Self {
            pins: Pins::read(service, &public_ip_group),
            public_ip_group,
            private_link_group: group(Annotation::PrivateLinkGroup, &settings.private_link_group),
            additional_addresses: additional.filter_map(|text| text.parse().ok()).collect(),
            dns_label: annotations.text(Annotation::DnsLabel).map(Name::from),
            may_target_nodes: annotations.switch(Annotation::NoFloatingIp) != Ok(false),
            retains_public_ip: annotations.switch(Annotation::RetainPublicIp) != Ok(false)
                || annotations.refuse_near_misses(&[Annotation::RetainPublicIp]).is_err(),
        }
    }
}

impl ServiceSpec {
    fn read(
        settings: &Settings,
        service: &Service,
        refs: &CleanupRefs,
        source_rules: Result<Arc<SourceRules>, Problem>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self, Problem> {
        let annotations = Annotations::of(service);
        annotations.check_switches(service)?;
        annotations.refuse_near_misses(&ADDRESS_KEYS)?;
        check_capabilities(settings, service)?;
        let internal = annotations.switch(Annotation::Internal)?;
        let mut subnet = None;
        let mut public_ip = PublicIpOptions::default();
        let mut doubtful_internal_spelling = None;
        if internal {
            subnet = annotations.name(Annotation::InternalSubnet)?;
            let spelling = annotations.raw(Annotation::Internal).filter(|spelling| *spelling != "true");
            doubtful_internal_spelling = spelling.map(str::to_owned);
            warnings.extend(doubtful_internal_spelling.clone().map(Warning::InternalSpelling));
        } else {
            annotations.name(Annotation::PublicIpGroup)?;
            public_ip = PublicIpOptions::read(annotations, warnings)?;
        }

        let mut families = Vec::new();
        for &family in service.ip_families() {
            let namer = Namer::new(service, family, subnet);
            let ip_source = if internal {
                FrontendIpSource::Private(PrivateIpSource::read(settings, service, family, subnet)?)
            } else {
                FrontendIpSource::Public(PublicIpSource::read(
                    settings,
                    service,
                    family,
                    &refs.public_ip_group,
                    &namer,
                )?)
            };
            let rules = rules::read(settings, service, internal, family, &namer)?;
            families.push(FamilySpec { family, frontend_name: namer.frontend(), ip_source, rules: rules.into() });
        }

        let mut configurations = Vec::new();
        if settings.is_multiple() {
            let names: Vec<String> = annotations.parsed_list(Annotation::Configurations, "names with commas")?;
            configurations = names.into_iter().map(Name::from).collect();
        }
        if !configurations.is_empty() && families.iter().any(|family| family.ip_source.is_pinned()) {
            return Err(Problem::Contradiction("azure-load-balancer-configurations", "a pinned address"));
        }
        Ok(Self {
            internal,
            doubtful_internal_spelling,
            families,
            public_ip,
            gateway: GatewaySpec::read(settings, annotations, internal)?,
            source_rules: source_rules?,
            additional_addresses: annotations
                .parsed_list(Annotation::AdditionalAddresses, "IP addresses with commas between them")?,
            private_link: PrivateLinkSpec::read(settings, service, internal, subnet)?,
            configurations,
        })
    }
}

fn check_capabilities(settings: &Settings, service: &Service) -> Result<(), Problem> {
    if !settings.capabilities.ipv6 && service.families.contains(&Family::V6) {
        return Err(Problem::Unsupported("IPv6 load balancers"));
    }
    if !settings.capabilities.ip_based_pools && !settings.has_nic_based_pools() {
        return Err(Problem::Unsupported("IP-based pools, which loadBalancerBackendPoolConfigurationType asks for"));
    }
    Ok(())
}
