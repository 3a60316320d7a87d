//! Where a Service's address comes from.

use std::net::{IpAddr, Ipv4Addr};

use azure_ccm_arm::{GroupId, Kind, ResourceId, network::Family};

use super::{Claims, families, is_name, name};
use crate::{
    Service, Settings,
    annotations::{Annotation, Annotations},
    names::Namer,
    problem::Problem,
};

#[derive(Debug)]
pub(crate) enum Origin {
    /// A public IP that we make. The first of `ids` is the proper one.
    Managed { ids: Vec<ResourceId>, prefix: Option<ResourceId> },
    /// An existing public IP.
    Named(ResourceId),
    /// The existing public IP that has this address.
    Pinned(IpAddr),
    /// An address in a subnet.
    Private { subnet: ResourceId, is_annotated: bool, address: Option<IpAddr> },
}

/// Every address and public IP that a Service names, whether or not it is valid.
#[derive(Debug)]
pub(crate) struct Pins {
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) public_ips: Vec<ResourceId>,
}

/// `None` leaves a property as it is.
#[derive(Debug)]
pub(crate) struct PublicOptions {
    pub(crate) dns_label: Option<String>,
    pub(crate) tags: Vec<(String, String)>,
    pub(crate) ip_tags: Option<Vec<(String, String)>>,
}

impl Origin {
    pub(super) fn read(
        settings: &Settings,
        service: &Service,
        claims: &Claims,
        family: Family,
        subnet: Option<&str>,
        namer: &Namer,
    ) -> Result<Self, Problem> {
        let annotations = Annotations(&service.annotations);
        if claims.internal {
            return Ok(Self::Private {
                subnet: subnet_id(settings, subnet)?,
                is_annotated: subnet.is_some(),
                address: pinned(service, family)?,
            });
        }
        let key = |v4, v6| {
            let falls_back = families(service) == [Family::V6] && annotations.text(v6).is_none();
            if family == Family::V4 || falls_back { v4 } else { v6 }
        };
        let id = |name: &str| claims.address_group.resource(Kind::PublicIPAddress, name);
        if let Some(name) = name(annotations, key(Annotation::AddressName, Annotation::AddressNameV6))? {
            return Ok(Self::Named(id(name)));
        }
        let prefix = prefix(annotations, key(Annotation::Prefix, Annotation::PrefixV6))?;
        match if prefix.is_some() { None } else { pinned(service, family)? } {
            Some(address) if is_public(address) => Ok(Self::Pinned(address)),
            Some(address) => Err(Problem::NotPublic(address)),
            None => {
                let names = namer.addresses(&settings.cluster, prefix.as_ref().map(ResourceId::name).as_ref());
                Ok(Self::Managed { ids: names.iter().map(|name| id(name.as_str())).collect(), prefix })
            }
        }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        !matches!(self, Self::Managed { .. } | Self::Private { address: None, .. })
    }
}

/// The named subnet, or else the config's.
pub(super) fn subnet_id(settings: &Settings, name: Option<&str>) -> Result<ResourceId, Problem> {
    let network = settings.network.as_ref().ok_or(Problem::Unconfigured("vnetName"))?;
    Ok(network.child("subnets", name.or(settings.subnet.as_deref()).ok_or(Problem::Unconfigured("subnetName"))?))
}

fn prefix(annotations: Annotations<'_>, key: Annotation) -> Result<Option<ResourceId>, Problem> {
    let parse = |text: &str| {
        let id = text
            .parse::<ResourceId>()
            .ok()
            .filter(|id| id.kind() == Some(Kind::PublicIPPrefix) && is_name(id.name().as_str()));
        id.ok_or_else(|| annotations.invalid(key, "the resource id of a public IP prefix"))
    };
    annotations.text(key).map(parse).transpose()
}

fn pinned(service: &Service, family: Family) -> Result<Option<IpAddr>, Problem> {
    let annotations = Annotations(&service.annotations);
    let key = if family == Family::V4 { Annotation::Ipv4 } else { Annotation::Ipv6 };
    if let Some(text) = annotations.text(key) {
        let address = text.parse().ok().filter(|address| Family::of(*address) == family);
        return address.map(Some).ok_or_else(|| annotations.invalid(key, format!("an {} address", family.as_str())));
    }
    let Some(text) = service.load_balancer_ip.as_deref().map(str::trim).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let invalid =
        |_| Problem::Value { key: "spec.loadBalancerIP".into(), value: text.into(), expected: "an IP address".into() };
    Ok(Some(text.parse().map_err(invalid)?).filter(|address| Family::of(*address) == family))
}

fn is_public(address: IpAddr) -> bool {
    const AZURE_HOST: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);
    match address {
        IpAddr::V4(v4) => {
            !(v4.is_private()
                || v4.is_loopback()
                || v4.is_link_local()
                || v4 == AZURE_HOST
                || matches!(v4.octets(), [100, 64..128, ..]))
        }
        IpAddr::V6(v6) => !(v6.is_unique_local() || v6.is_loopback() || v6.is_unicast_link_local()),
    }
}

impl Pins {
    pub(super) fn read(service: &Service, group: &GroupId) -> Self {
        let annotations = Annotations(&service.annotations);
        let addresses = [
            annotations.text(Annotation::Ipv4),
            annotations.text(Annotation::Ipv6),
            service.load_balancer_ip.as_deref(),
        ];
        let names = [Annotation::AddressName, Annotation::AddressNameV6].map(|key| annotations.text(key));
        Self {
            addresses: addresses.into_iter().flatten().filter_map(|text| text.trim().parse().ok()).collect(),
            public_ips: names.into_iter().flatten().map(|name| group.resource(Kind::PublicIPAddress, name)).collect(),
        }
    }
}

impl PublicOptions {
    pub(super) fn read(annotations: Annotations<'_>) -> Self {
        Self {
            dns_label: annotations.given(Annotation::DnsLabel).map(Into::into),
            tags: annotations.pairs(Annotation::AddressTags),
            ip_tags: annotations.given(Annotation::IpTags).map(|_| annotations.pairs(Annotation::IpTags)),
        }
    }
}
