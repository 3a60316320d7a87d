//! What a Service asks for, typed and validated.

mod access;
mod address;
mod link;
mod rules;

use std::{net::IpAddr, sync::Arc};

use azure_ccm_arm::{GroupId, Name, network::Family};

pub(crate) use self::{
    access::{Access, Grant},
    address::{Origin, Pins, PublicOptions},
    link::LinkIntent,
    rules::{ProbeIntent, RuleIntent},
};
use crate::{
    Service, Settings, Stage,
    annotations::{Annotation, Annotations},
    names::{self, Namer},
    problem::{Notice, Problem},
};

/// A Service, with all that follows from it alone.
#[derive(Debug)]
pub(crate) struct Subject {
    pub(crate) service: Arc<Service>,
    pub(crate) key: Name,
    pub(crate) stem: Name,
    local_pools: [Name; 2],
    pub(crate) claims: Claims,
    pub(crate) intent: Result<Intent, Problem>,
    pub(crate) notices: Vec<Notice>,
    /// This process has seen it ask for something else.
    pub(crate) has_changed: bool,
}

/// Where to look for what a Service has. Reading it cannot fail, so that an invalid Service can still be deleted.
#[derive(Debug)]
pub(crate) struct Claims {
    pub(crate) internal: bool,
    pub(crate) address_group: GroupId,
    pub(crate) link_group: GroupId,
    pub(crate) pins: Pins,
    pub(crate) additional: Vec<IpAddr>,
    pub(crate) to_nodes: bool,
}

#[derive(Debug)]
pub(crate) struct Intent {
    pub(crate) halves: Vec<Half>,
    pub(crate) public: PublicOptions,
    pub(crate) access: Access,
    pub(crate) link: Option<LinkIntent>,
    /// The load balancers that its annotation names; none means all.
    pub(crate) candidates: Vec<Name>,
    /// How `azure-load-balancer-internal` is spelt, if upstream would take that for public.
    pub(crate) doubtfully_internal: Option<String>,
}

/// What a Service asks for in one address family.
#[derive(Debug)]
pub(crate) struct Half {
    pub(crate) family: Family,
    pub(crate) frontend: Name,
    pub(crate) origin: Origin,
    pub(crate) rules: Vec<RuleIntent>,
}

impl Subject {
    pub(crate) fn new(settings: &Settings, service: Arc<Service>, has_changed: bool) -> Self {
        let annotations = Annotations(&service.annotations);
        let group = |key, default: &GroupId| {
            annotations
                .text(key)
                .filter(|name| is_name(name))
                .map_or_else(|| default.clone(), |name| GroupId::new(default.subscription.clone(), name))
        };
        let address_group = group(Annotation::AddressGroup, &settings.address_group);
        let claims = Claims {
            internal: annotations.is_on(Annotation::Internal),
            link_group: group(Annotation::LinkGroup, &settings.link_group),
            pins: Pins::read(&service, &address_group),
            to_nodes: annotations.is_on(Annotation::NoFloatingIp),
            address_group,
            additional: annotations
                .list(Annotation::AdditionalAddresses)
                .filter_map(|text| text.parse().ok())
                .collect(),
        };
        let mut notices: Vec<_> = annotations.unknown().collect();
        let intent = Intent::read(settings, &service, &claims, &mut notices);
        Self {
            key: service.key().into(),
            stem: names::stem(&service.uid),
            local_pools: [Family::V4, Family::V6].map(|family| names::local_pool(&service, family)),
            service,
            claims,
            intent,
            notices,
            has_changed,
        }
    }

    /// The pool that it would have to itself.
    pub(crate) fn local_pool(&self, family: Family) -> Name {
        self.local_pools[usize::from(family == Family::V6)].clone()
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.service.stage == Stage::Leaving
    }
}

impl Intent {
    fn read(
        settings: &Settings,
        service: &Service,
        claims: &Claims,
        notices: &mut Vec<Notice>,
    ) -> Result<Self, Problem> {
        let annotations = Annotations(&service.annotations);
        if annotations.list(Annotation::AdditionalAddresses).count() != claims.additional.len() {
            return Err(annotations.invalid(Annotation::AdditionalAddresses, "IP addresses with commas between them"));
        }
        if !claims.internal {
            name(annotations, Annotation::AddressGroup)?;
        }
        let subnet = if claims.internal { name(annotations, Annotation::InternalSubnet)? } else { None };
        let half = |family| {
            let namer = Namer::new(service, family, subnet);
            Ok(Half {
                family,
                frontend: namer.frontend(),
                origin: Origin::read(settings, service, claims, family, subnet, &namer)?,
                rules: rules::read(settings, service, claims.internal, family, &namer)?,
            })
        };
        let halves: Vec<_> = families(service).iter().copied().map(half).collect::<Result<_, Problem>>()?;
        let candidates: Vec<Name> =
            annotations.list(Annotation::Configurations).filter(|_| settings.is_multiple()).map(Into::into).collect();
        if !candidates.is_empty() && halves.iter().any(|half| half.origin.is_pinned()) {
            return Err(Problem::Contradiction("azure-load-balancer-configurations".into(), "a pinned address".into()));
        }
        Ok(Self {
            halves,
            public: PublicOptions::read(annotations),
            access: Access::read(service, claims.internal, notices)?,
            link: LinkIntent::read(settings, service, claims.internal, subnet)?,
            candidates,
            doubtfully_internal: service
                .annotations
                .get(&crate::annotations::Key::from(Annotation::Internal).to_string())
                .filter(|value| claims.internal && *value != "true")
                .cloned(),
        })
    }
}

fn families(service: &Service) -> &[Family] {
    if service.families.is_empty() { &[Family::V4] } else { &service.families }
}

/// Whether it can be one segment of a resource id. Anything else could steer a request to another resource.
fn is_name(text: &str) -> bool {
    text.len() <= 90 && !text.ends_with('.') && text.chars().all(|c| c.is_alphanumeric() || "_.-()".contains(c))
}

fn name(annotations: Annotations<'_>, key: Annotation) -> Result<Option<&str>, Problem> {
    match annotations.text(key) {
        Some(text) if !is_name(text) => Err(annotations.invalid(key, "a name of letters, digits, _ . and -")),
        text => Ok(text),
    }
}
