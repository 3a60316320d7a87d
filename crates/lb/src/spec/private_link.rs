//! The private link service that a Service asks for.

use std::{collections::BTreeSet, net::Ipv4Addr};

use azure_ccm_arm::{Name, ResourceId, network::Family};
use serde::Serialize;

use super::frontend_ip::subnet_id;
use crate::{
    Protocol, Service, Settings,
    annotations::{Annotation, Annotations},
    limits::MAX_PRIVATE_LINK_SUBSCRIPTIONS,
    problem::Problem,
};

/// The annotations that say more than that there is to be a private link service, and where.
const SETTINGS: [Annotation; 8] = [
    Annotation::PrivateLinkName,
    Annotation::PrivateLinkSubnet,
    Annotation::PrivateLinkAddressCount,
    Annotation::PrivateLinkAddresses,
    Annotation::PrivateLinkFqdns,
    Annotation::PrivateLinkVisibility,
    Annotation::PrivateLinkAutoApproval,
    Annotation::PrivateLinkProxyProtocol,
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct PrivateLinkSpec {
    pub(crate) name: Option<Name>,
    pub(crate) subnet: ResourceId,
    pub(crate) static_addresses: Vec<Ipv4Addr>,
    pub(crate) dynamic_addresses: usize,
    pub(crate) fqdns: BTreeSet<Name>,
    pub(crate) visibility: BTreeSet<Name>,
    pub(crate) auto_approval: BTreeSet<Name>,
    pub(crate) proxy_protocol: bool,
    /// A Service that has settings of its own cannot share another's private link service.
    pub(crate) has_settings: bool,
}

impl PrivateLinkSpec {
    pub(super) fn read(
        settings: &Settings,
        service: &Service,
        internal: bool,
        frontend_subnet: Option<&str>,
    ) -> Result<Option<Self>, Problem> {
        let annotations = Annotations::of(service);
        if !annotations.switch(Annotation::PrivateLinkCreate)? {
            return Ok(None);
        }
        check_possible(settings, service, internal)?;
        annotations.name(Annotation::PrivateLinkGroup)?;

        let count = usize::from(annotations.number(Annotation::PrivateLinkAddressCount, 1..=8)?.unwrap_or(1));
        let static_addresses: Vec<Ipv4Addr> =
            annotations.parsed_list(Annotation::PrivateLinkAddresses, "IPv4 addresses with spaces between them")?;
        let Some(dynamic_addresses) = count.checked_sub(static_addresses.len()) else {
            let expected = format!("at least the number of static addresses, {}", static_addresses.len());
            return Err(annotations.invalid(Annotation::PrivateLinkAddressCount, expected));
        };
        let visibility = if annotations.list(Annotation::PrivateLinkVisibility).any(|item| item == "*") {
            BTreeSet::from(["*".into()])
        } else {
            subscriptions(annotations, Annotation::PrivateLinkVisibility)?
        };
        let subnet = annotations.name(Annotation::PrivateLinkSubnet)?.or(frontend_subnet);
        Ok(Some(Self {
            name: annotations.name(Annotation::PrivateLinkName)?.map(Into::into),
            subnet: subnet_id(settings, subnet)?,
            static_addresses,
            dynamic_addresses,
            fqdns: annotations.list(Annotation::PrivateLinkFqdns).map(Into::into).collect(),
            visibility,
            auto_approval: subscriptions(annotations, Annotation::PrivateLinkAutoApproval)?,
            proxy_protocol: annotations.switch(Annotation::PrivateLinkProxyProtocol)?,
            has_settings: SETTINGS.into_iter().any(|key| annotations.raw(key).is_some()),
        }))
    }
}

fn check_possible(settings: &Settings, service: &Service, internal: bool) -> Result<(), Problem> {
    let impossible = |why| Err(Problem::ImpossiblePrivateLink(why));
    if !settings.capabilities.private_link {
        return Err(Problem::Unsupported("private link services"));
    }
    if !internal && !Annotations::of(service).switch(Annotation::NoFloatingIp)? {
        return impossible("that needs an internal load balancer, or floating IP off");
    }
    if !service.ip_families().contains(&Family::V4) {
        return impossible("Azure has them for IPv4 only");
    }
    if !settings.has_nic_based_pools() {
        return impossible(
            "Azure has none for IP-based pools; set loadBalancerBackendPoolConfigurationType to nodeIPConfiguration",
        );
    }
    if service.ports.iter().any(|port| port.protocol == Protocol::Sctp) {
        return impossible("they carry TCP and UDP only");
    }
    Ok(())
}

fn subscriptions(annotations: Annotations<'_>, key: Annotation) -> Result<BTreeSet<Name>, Problem> {
    let subscriptions: BTreeSet<Name> = annotations.list(key).map(Into::into).collect();
    if subscriptions.len() > MAX_PRIVATE_LINK_SUBSCRIPTIONS {
        return Err(annotations.invalid(key, format!("at most {MAX_PRIVATE_LINK_SUBSCRIPTIONS} subscriptions")));
    }
    Ok(subscriptions)
}
