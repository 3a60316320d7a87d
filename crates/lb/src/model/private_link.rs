//! Chooses a Service's private link service, and freezes a Service whose link cannot exist before anything is made for it.

use azure_ccm_arm::{
    GroupId, Kind, Name, ResourceId,
    network::{Family, PrivateLinkService},
};

use super::{Allocations, Blocked, FrontendModel, PrivateLinkModel, ServiceModel, private_ip, require_listed};
use crate::{
    Settings,
    actual::{Presence, Query},
    history::ServiceRecord,
    inputs::Inputs,
    names,
    problem::Problem,
    spec::{ParsedService, PrivateLinkSpec, ServiceSpec},
    tags,
};

pub(crate) fn is_ours(settings: &Settings, link: &PrivateLinkService) -> bool {
    tags::names_cluster(link, &settings.cluster) == Some(true)
}

/// A group in which a Service may have a private link service, and that has not been listed.
pub(crate) fn unlisted_group(inputs: &Inputs<'_>, parsed: &ParsedService) -> Option<GroupId> {
    if !inputs.settings.capabilities.private_link {
        return None;
    }
    let groups = [&parsed.refs.private_link_group, &inputs.settings.private_link_group];
    groups.into_iter().find(|group| inputs.azure.private_links.listing(group).is_none()).cloned()
}

pub(super) fn resolve(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    spec: &ServiceSpec,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
) -> Result<Option<PrivateLinkModel>, Blocked> {
    let parsed = &record.parsed;
    let ipv4 = model.frontends.iter().find(|frontend| frontend.family == Family::V4);
    let (Some(link_spec), Some(frontend)) = (&spec.private_link, ipv4) else { return Ok(None) };
    if let Some(group) = unlisted_group(inputs, parsed) {
        return Err(Blocked::Unread(Query::PrivateLinks(group)));
    }
    let group = &parsed.refs.private_link_group;
    require_listed(inputs.azure.private_links.listing(group), group, Query::PrivateLinks(group.clone()))?;
    private_ip::subnet(inputs, &link_spec.subnet)?;

    let frontend_id = inputs.azure.load_balancer(model.lb).frontend_id(&frontend.name);
    let actual = if frontend.exists { inputs.azure.private_link_on(&frontend_id) } else { None };
    let (id, is_owner) = match (actual, allocations.private_links.get(&frontend_id)) {
        (Some(link), promised) => (link.id.clone(), owns(inputs, parsed, link_spec, link)? && promised.is_none()),
        (None, Some(promised)) => (promised.clone(), false),
        (None, None) => {
            require_neighbours_consent(inputs, record, model, frontend)?;
            let name = link_spec.name.clone().unwrap_or_else(|| names::private_link(&frontend.name));
            let id = group.resource(Kind::PrivateLinkService, name);
            require_free(inputs, parsed, &id, link_spec.name.is_some())?;
            (id, link_spec.has_settings || !is_left_to_neighbour(inputs, record, model, allocations))
        }
    };
    Ok(Some(PrivateLinkModel { id, frontend: frontend_id, is_owner, spec: link_spec.clone() }))
}

/// A private link service carries every port of its frontend. A Service that pins the address has chosen to share that, and
/// one whose own address another Service has come to pin has not.
fn require_neighbours_consent(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    frontend: &FrontendModel,
) -> Result<(), Problem> {
    let Some(ip) = frontend.ip() else { return Ok(()) };
    let pinning: Vec<_> = inputs.services.pinning_ip(inputs.azure, &ip).map(|other| other.parsed.uid()).collect();
    let rules = inputs.azure.load_balancer(model.lb).rules_on(&frontend.name);
    let neighbours = rules.filter_map(|rule| inputs.services.with_prefix(&names::prefix_in(&rule.name)?));
    let mut others = neighbours.map(|other| &other.parsed).filter(|other| other.uid() != record.parsed.uid());
    let consents = |other: &ParsedService| {
        pinning.contains(&other.uid())
            || other.is_deleting()
            || other.spec.as_ref().is_ok_and(|spec| spec.private_link.is_some())
    };
    match others.find(|other| !consents(other)) {
        Some(other) if frontend.exists => Err(Problem::PrivateLinkUnasked(other.key.clone())),
        _ => Ok(()),
    }
}

/// Whether a Service sets up the private link service that its frontend has.
fn owns(
    inputs: &Inputs<'_>,
    parsed: &ParsedService,
    spec: &PrivateLinkSpec,
    link: &PrivateLinkService,
) -> Result<bool, Blocked> {
    if !is_ours(inputs.settings, link) {
        return Err(foreign(link));
    }
    let other_owner = tags::PRIVATE_LINK_OWNER.read(link).map(Name::from).filter(|owner| *owner != parsed.key);
    if let Some(owner) = &other_owner {
        let is_still_there = inputs.services.with_key(owner).any(|other| !other.parsed.is_deleting());
        if is_still_there && spec.has_settings {
            return Err(Problem::PrivateLinkTaken(link.name.clone(), owner.clone()).into());
        }
    }
    if spec.name.as_ref().is_some_and(|name| *name != link.name) {
        return Err(Problem::PrivateLinkRenamed(link.name.clone()).into());
    }
    Ok(other_owner.is_none() || spec.has_settings)
}

/// A name that a user chose may be anyone's, and a PUT would overwrite theirs. One of the Service's own is about to be
/// deleted with the frontend that it is on.
fn require_free(inputs: &Inputs<'_>, parsed: &ParsedService, id: &ResourceId, is_chosen: bool) -> Result<(), Blocked> {
    match inputs.azure.private_links.presence(id) {
        Some(Presence::Present(link)) => {
            let owner = tags::PRIVATE_LINK_OWNER.read(link);
            let is_own = is_ours(inputs.settings, link) && owner.is_some_and(|owner| parsed.key == owner);
            if is_own { require_frontend_can_go(inputs, parsed, link) } else { Err(foreign(link)) }
        }
        None if is_chosen => Err(Blocked::Unread(Query::PrivateLink(id.clone()))),
        _ => Ok(()),
    }
}

/// A frontend stays for as long as others have rules on it, and its private link service with it.
fn require_frontend_can_go(
    inputs: &Inputs<'_>,
    parsed: &ParsedService,
    link: &PrivateLinkService,
) -> Result<(), Blocked> {
    for index in inputs.azure.load_balancers() {
        let mut frontends = link.properties.frontends.iter().filter(|frontend| frontend.id.is_within(&index.id));
        if frontends.any(|frontend| index.is_used_by_others(&frontend.id.name(), &parsed.name_prefix)) {
            let problem = Problem::PrivateLinkStays(link.name.clone());
            return Err(Blocked::found_in(Query::LoadBalancer(index.lb), problem));
        }
    }
    Ok(())
}

/// Of Services that share a frontend, one with settings makes the private link service.
fn is_left_to_neighbour(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
) -> bool {
    let has_settings = |other: &ServiceRecord| {
        let link = other.parsed.spec.as_ref().ok().and_then(|spec| spec.private_link.as_ref());
        other.parsed.uid() != record.parsed.uid() && link.is_some_and(|link| link.has_settings)
    };
    if allocations.group.len() == 1 {
        return false;
    }
    let mut ips = model.frontends.iter().filter_map(|frontend| frontend.ip());
    ips.any(|ip| {
        let mut neighbours = inputs.services.pinning_ip(inputs.azure, &ip);
        let is_held_up = |uid| inputs.stalled.contains(uid) || allocations.held_up.cannot_make_link.contains(uid);
        neighbours.any(|other| has_settings(other) && !is_held_up(other.parsed.uid()))
    })
}

fn foreign(link: &PrivateLinkService) -> Blocked {
    Blocked::found_in(Query::PrivateLink(link.id.clone()), Problem::ForeignPrivateLink(link.id.clone()))
}
