//! Chooses the private address of one address family of an internal Service.

use std::net::IpAddr;

use azure_ccm_arm::{
    ResourceId,
    network::{Family, Frontend, Subnet},
};
use ipnet::IpNet;

use super::{Blocked, FrontendAddress, PrivateIpModel, ResolvedAddress};
use crate::{
    actual::{FrontendIp, LoadBalancerIndex, Query, private_address},
    history::ServiceRecord,
    inputs::Inputs,
    problem::Problem,
    spec::{FamilySpec, PrivateIpSource},
};

pub(super) fn resolve<'a>(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    spec: &'a FamilySpec,
    source: &PrivateIpSource,
) -> Result<ResolvedAddress<'a>, Blocked> {
    let existing = match source.address {
        Some(pinned) => inputs.azure.frontend_with_ip(&FrontendIp::Private(pinned)),
        None => current_frontend(inputs, record, spec, source),
    };
    let mut model = PrivateIpModel { subnet: source.subnet.clone(), zones: Vec::new() };
    let address = match existing {
        Some((_, frontend)) => {
            // A change of `subnetName` in the config moves no address.
            if let Some(subnet) = &frontend.properties.subnet {
                model.subnet = subnet.id.clone();
            }
            private_address(frontend)
        }
        None => new_address(inputs, record, spec.family, source)?,
    };
    Ok(ResolvedAddress {
        spec,
        source: FrontendAddress::Private(model),
        address,
        existing: existing.map(|(index, frontend)| (index.lb, frontend.name.clone())),
    })
}

/// The frontend of a Service that asks for no address in particular.
fn current_frontend<'a>(
    inputs: &Inputs<'a>,
    record: &ServiceRecord,
    spec: &FamilySpec,
    source: &PrivateIpSource,
) -> Option<(&'a LoadBalancerIndex, &'a Frontend)> {
    let ServiceRecord { parsed, history } = record;
    let is_of_family = |frontend: &Frontend| {
        let family = private_address(frontend).map(Family::of);
        family.unwrap_or(Family::from_version(&frontend.properties.version)) == spec.family
    };
    let is_in_subnet =
        |frontend: &Frontend| frontend.properties.subnet.as_ref().is_some_and(|subnet| subnet.id == source.subnet);

    let internal = inputs.azure.load_balancers().iter().filter(|index| index.lb.internal);
    let named =
        internal.flat_map(|index| index.frontends_named_after(&parsed.name_prefix).map(move |own| (index, own)));
    let own = named.filter(|(index, frontend)| {
        let is_placed = is_in_subnet(frontend) || (!source.is_subnet_annotated && frontend.name == spec.frontend_name);
        // A frontend keeps its name when its Service leaves it to others. The address is then theirs.
        let is_left_to_others = index.is_frontend_used(&frontend.name)
            && !index.is_used_by(&frontend.name, &parsed.name_prefix)
            && !parsed.has_published(private_address(frontend));
        is_of_family(frontend) && is_placed && !is_left_to_others
    });

    // The published address may be on a frontend under another Service's name: one that the Service shared, or a
    // predecessor's. It stays the Service's, unless this process saw the Service drop its pin while others are on it.
    let published = parsed.service.published.iter().map(|address| FrontendIp::Private(*address));
    let is_shared = |ip: &FrontendIp| {
        let found = inputs.azure.frontend_with_ip(ip);
        found.is_some_and(|(index, frontend)| index.is_used_by_others(&frontend.name, &parsed.name_prefix))
    };
    let kept = published.filter(|ip| !history.recent.pinned.contains(ip) || !is_shared(ip));
    let shared = kept.filter_map(|ip| inputs.azure.frontend_with_ip(&ip)).filter(|(index, frontend)| {
        let is_gone = |name| inputs.services.is_of_gone_service(name);
        let is_inherited = is_gone(&frontend.name) && index.rules_on(&frontend.name).all(|rule| is_gone(&rule.name));
        let holds_port = history.held_ports.all().iter().any(|held| Some(held.address) == private_address(frontend));
        !parsed.is_owner_of(&frontend.name)
            && is_of_family(frontend)
            && (is_in_subnet(frontend) || !source.is_subnet_annotated)
            && (is_inherited || holds_port || index.is_used_by(&frontend.name, &parsed.name_prefix))
    });
    // While one load balancer seemed absent, a new Service may have been given a second frontend on another.
    own.chain(shared).min_by_key(|(index, frontend)| {
        (!index.is_used_by(&frontend.name, &parsed.name_prefix), !parsed.has_published(private_address(frontend)))
    })
}

/// The address for a new frontend. A Service that has lost its frontend gets its address back, if that is still free.
fn new_address(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    family: Family,
    source: &PrivateIpSource,
) -> Result<Option<IpAddr>, Blocked> {
    let subnet = subnet(inputs, &source.subnet)?;
    if let Some(pinned) = source.address {
        if contains(subnet, pinned) == Some(false) {
            let problem = Problem::OutsideSubnet(pinned, source.subnet.name());
            return Err(Blocked::found_in(Query::Subnet(source.subnet.clone()), problem));
        }
        return Ok(Some(pinned));
    }
    let is_reusable = |address: &IpAddr| {
        Family::of(*address) == family
            && !record.history.recent.additional_addresses.contains(address)
            && contains(subnet, *address) == Some(true)
            && inputs.azure.frontend_with_ip(&FrontendIp::Private(*address)).is_none()
            && !inputs.nodes.has_address(*address)
    };
    Ok(record.parsed.published_frontend_addresses().find(is_reusable))
}

pub(crate) fn subnet<'a>(inputs: &Inputs<'a>, id: &ResourceId) -> Result<&'a Subnet, Blocked> {
    match inputs.azure.subnets.get(id) {
        None => Err(Blocked::Unread(Query::Subnet(id.clone()))),
        Some(None) => Err(Blocked::found_in(Query::Subnet(id.clone()), Problem::Missing(id.clone()))),
        Some(Some(subnet)) => Ok(subnet),
    }
}

/// `None` if the subnet shows no range.
fn contains(subnet: &Subnet, address: IpAddr) -> Option<bool> {
    let texts = subnet.properties.prefix.iter().chain(&subnet.properties.prefixes);
    let ranges: Vec<IpNet> = texts.filter_map(|text| text.parse().ok()).collect();
    (!ranges.is_empty()).then(|| ranges.iter().any(|range| range.contains(&address)))
}
