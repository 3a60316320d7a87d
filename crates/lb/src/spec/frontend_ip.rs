//! Where the address of a Service's frontend is to come from.

use std::net::{IpAddr, Ipv4Addr};

use azure_ccm_arm::{GroupId, Kind, Name, ResourceId, network::Family};

use crate::{
    Service, Settings,
    annotations::{Annotation, Annotations},
    names::{self, Namer},
    problem::Problem,
};

#[derive(Debug)]
pub(crate) enum FrontendIpSource {
    Public(PublicIpSource),
    Private(PrivateIpSource),
}

#[derive(Debug)]
pub(crate) enum PublicIpSource {
    /// A public IP that we make, perhaps from a public IP prefix.
    Managed { ids: Box<ManagedIds>, ip_prefix: Option<ResourceId> },
    /// An existing public IP.
    Named(ResourceId),
    /// The existing public IP that has this address.
    Pinned(IpAddr),
}

#[derive(Debug)]
pub(crate) struct PrivateIpSource {
    pub(crate) subnet: ResourceId,
    pub(crate) is_subnet_annotated: bool,
    /// `None` leaves the choice to Azure.
    pub(crate) address: Option<IpAddr>,
}

/// The ids that a managed public IP may have. [`names::PublicIpNames`] explains them.
#[derive(Debug)]
pub(crate) struct ManagedIds {
    pub(crate) to_create: [ResourceId; 2],
    pub(crate) former: Vec<ResourceId>,
    pub(crate) alternate: ResourceId,
}

/// Every address and public IP that a Service names as its own, whether or not the Service is valid.
#[derive(Debug)]
pub(crate) struct Pins {
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) public_ips: Vec<ResourceId>,
}

impl PrivateIpSource {
    pub(super) fn read(
        settings: &Settings,
        service: &Service,
        family: Family,
        annotated_subnet: Option<&str>,
    ) -> Result<Self, Problem> {
        Ok(Self {
            subnet: subnet_id(settings, annotated_subnet)?,
            is_subnet_annotated: annotated_subnet.is_some(),
            address: pinned_address(service, family)?,
        })
    }
}

impl PublicIpSource {
    /// A public IP's name overrides a prefix, which overrides an address.
    pub(super) fn read(
        settings: &Settings,
        service: &Service,
        family: Family,
        group: &GroupId,
        namer: &Namer,
    ) -> Result<Self, Problem> {
        let annotations = Annotations::of(service);
        let key_for_family = |plain, ipv6| {
            let falls_back = service.ip_families() == [Family::V6] && annotations.text(ipv6).is_none();
            if family == Family::V4 || falls_back { plain } else { ipv6 }
        };
        let name_key = key_for_family(Annotation::PublicIpName, Annotation::PublicIpNameV6);
        if let Some(name) = annotations.name(name_key)? {
            return Ok(Self::Named(group.resource(Kind::PublicIPAddress, name)));
        }
        let ip_prefix =
            ip_prefix(annotations, key_for_family(Annotation::PublicIpPrefix, Annotation::PublicIpPrefixV6))?;
        if ip_prefix.is_none()
            && let Some(address) = pinned_address(service, family)?
        {
            return if is_public(address) { Ok(Self::Pinned(address)) } else { Err(Problem::NotPublic(address)) };
        }
        let names = namer.public_ip(&settings.cluster, ip_prefix.as_ref().map(ResourceId::name).as_ref());
        Ok(Self::Managed { ids: Box::new(ManagedIds::new(group, names)), ip_prefix })
    }
}

impl FrontendIpSource {
    pub(crate) fn is_pinned(&self) -> bool {
        match self {
            Self::Public(source) => !matches!(source, PublicIpSource::Managed { .. }),
            Self::Private(source) => source.address.is_some(),
        }
    }
}

impl ManagedIds {
    pub(crate) fn new(group: &GroupId, names: names::PublicIpNames) -> Self {
        let id = |name: Name| group.resource(Kind::PublicIPAddress, name);
        Self {
            to_create: names.to_create.map(id),
            former: names.former.into_iter().map(id).collect(),
            alternate: id(names.alternate),
        }
    }

    /// The usual id first.
    pub(crate) fn all(&self) -> impl Iterator<Item = &ResourceId> {
        self.to_create.iter().chain(&self.former).chain([&self.alternate])
    }
}

/// The named subnet, or else the config's.
pub(super) fn subnet_id(settings: &Settings, name: Option<&str>) -> Result<ResourceId, Problem> {
    let network = settings.virtual_network.as_ref().ok_or(Problem::Unconfigured("vnetName"))?;
    let name = name.or(settings.subnet.as_deref()).ok_or(Problem::Unconfigured("subnetName"))?;
    Ok(network.child("subnets", name))
}

fn ip_prefix(annotations: Annotations<'_>, key: Annotation) -> Result<Option<ResourceId>, Problem> {
    let Some(text) = annotations.text(key) else { return Ok(None) };
    match text.parse::<ResourceId>() {
        Ok(id) if id.kind() == Some(Kind::PublicIPPrefix) => Ok(Some(id)),
        _ => Err(annotations.invalid(key, "the resource id of a public IP prefix")),
    }
}

fn pinned_address(service: &Service, family: Family) -> Result<Option<IpAddr>, Problem> {
    let annotations = Annotations::of(service);
    let key = if family == Family::V4 { Annotation::Ipv4 } else { Annotation::Ipv6 };
    if let Some(text) = annotations.text(key) {
        return match text.parse() {
            Ok(address) if Family::of(address) == family => Ok(Some(address)),
            _ => Err(annotations.invalid(key, format!("an {family} address"))),
        };
    }
    let text = service.load_balancer_ip.as_deref().unwrap_or_default().trim();
    match text.parse() {
        _ if text.is_empty() => Ok(None),
        Ok(address) if Family::of(address) == family => Ok(Some(address)),
        Ok(address) if service.ip_families().contains(&Family::of(address)) => Ok(None),
        _ => Err(Problem::InvalidValue {
            key: "spec.loadBalancerIP".into(),
            value: names::truncate(text, 100).into(),
            expected: "an IP address of one of the Service's families".into(),
        }),
    }
}

/// Whether Azure could have given this address to a public IP.
pub(crate) fn is_public(address: IpAddr) -> bool {
    const AZURE_HOST: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);
    match address {
        IpAddr::V4(v4) => {
            let is_shared_address_space = matches!(v4.octets(), [100, 64..128, ..]);
            !(v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4 == AZURE_HOST || is_shared_address_space)
        }
        IpAddr::V6(v6) => !(v6.is_unique_local() || v6.is_loopback() || v6.is_unicast_link_local()),
    }
}

impl Pins {
    pub(super) fn read(service: &Service, group: &GroupId) -> Self {
        let annotations = Annotations::of(service);
        let addresses = [
            annotations.text(Annotation::Ipv4),
            annotations.text(Annotation::Ipv6),
            service.load_balancer_ip.as_deref(),
        ];
        let names = [Annotation::PublicIpName, Annotation::PublicIpNameV6].map(|key| annotations.text(key));
        Self {
            addresses: addresses.into_iter().flatten().filter_map(|text| text.trim().parse().ok()).collect(),
            public_ips: names.into_iter().flatten().map(|name| group.resource(Kind::PublicIPAddress, name)).collect(),
        }
    }
}
