//! The private link service that a Service asks for.

use std::{collections::BTreeSet, net::Ipv4Addr};

use azure_ccm_arm::{Name, ResourceId, network::Family};

use super::{address::subnet_id, families, name};
use crate::{
    Protocol, Service, Settings,
    annotations::{Annotation, Annotations},
    problem::Problem,
};

const MAX_SUBSCRIPTIONS: usize = 100;

#[derive(Debug)]
pub(crate) struct LinkIntent {
    pub(crate) name: Option<Name>,
    pub(crate) subnet: ResourceId,
    pub(crate) static_addresses: Vec<Ipv4Addr>,
    pub(crate) dynamic_addresses: usize,
    pub(crate) fqdns: BTreeSet<Name>,
    pub(crate) visibility: BTreeSet<Name>,
    pub(crate) auto_approval: BTreeSet<Name>,
    pub(crate) proxy_protocol: bool,
    /// It says more than that there is to be a link, and so cannot share another Service's.
    pub(crate) has_settings: bool,
}

impl LinkIntent {
    pub(super) fn read(
        settings: &Settings,
        service: &Service,
        internal: bool,
        frontend_subnet: Option<&str>,
    ) -> Result<Option<Self>, Problem> {
        use Annotation as A;
        let annotations = Annotations(&service.annotations);
        if !annotations.is_on(A::LinkCreate) {
            return Ok(None);
        }
        let obstacles = [
            (
                !internal && !annotations.is_on(A::NoFloatingIp),
                "that needs an internal load balancer, or floating IP off",
            ),
            (!families(service).contains(&Family::V4), "Azure has them for IPv4 only"),
            (
                !settings.pools_by_nic(),
                "Azure has none for IP-based pools; set loadBalancerBackendPoolConfigurationType to nodeIPConfiguration",
            ),
            (service.ports.iter().any(|port| port.protocol == Protocol::Sctp), "they carry TCP and UDP only"),
        ];
        if let Some((_, why)) = obstacles.into_iter().find(|(applies, _)| *applies) {
            return Err(Problem::ImpossibleLink(why));
        }
        name(annotations, A::LinkGroup)?;
        let count = usize::from(annotations.number(A::LinkAddressCount, 1..=8)?.unwrap_or(1));
        let static_addresses: Vec<Ipv4Addr> = annotations
            .list(A::LinkAddresses)
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map_err(|_| annotations.invalid(A::LinkAddresses, "IPv4 addresses with spaces between them"))?;
        let too_few = || {
            annotations.invalid(
                A::LinkAddressCount,
                format!("at least the number of static addresses, {}", static_addresses.len()),
            )
        };
        let subscriptions = |key| {
            let all: BTreeSet<Name> = annotations.list(key).map(Into::into).collect();
            if all.len() <= MAX_SUBSCRIPTIONS {
                Ok(all)
            } else {
                Err(annotations.invalid(key, format!("at most {MAX_SUBSCRIPTIONS} subscriptions")))
            }
        };
        let is_public = annotations.list(A::LinkVisibility).any(|item| item == "*");
        let settings_keys = [
            A::LinkName,
            A::LinkSubnet,
            A::LinkAddressCount,
            A::LinkAddresses,
            A::LinkFqdns,
            A::LinkVisibility,
            A::LinkAutoApproval,
            A::LinkProxyProtocol,
        ];
        Ok(Some(Self {
            name: name(annotations, A::LinkName)?.map(Into::into),
            subnet: subnet_id(settings, name(annotations, A::LinkSubnet)?.or(frontend_subnet))?,
            dynamic_addresses: count.checked_sub(static_addresses.len()).ok_or_else(too_few)?,
            static_addresses,
            fqdns: annotations.list(A::LinkFqdns).map(Into::into).collect(),
            visibility: if is_public { ["*".into()].into() } else { subscriptions(A::LinkVisibility)? },
            auto_approval: subscriptions(A::LinkAutoApproval)?,
            proxy_protocol: annotations.is_on(A::LinkProxyProtocol),
            has_settings: settings_keys.into_iter().any(|key| annotations.given(key).is_some()),
        }))
    }
}
