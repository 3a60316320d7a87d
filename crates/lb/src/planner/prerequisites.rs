//! What has to be read before a Service is planned. A list can lag and a 404 can be false, so before a Service loses
//! its finalizer or is moved, this makes sure that all of its resources have been read.

use azure_ccm_arm::{GroupId, ResourceId, network::Family};

use crate::{
    Settings,
    actual::{AzureState, Listing, LoadBalancerIndex, Presence, Query},
    evidence::{has_generated_name, is_named_after},
    history::ServiceRecord,
    inputs::Inputs,
    model::{Blocked, require_listed},
    names::Namer,
    problem::Problem,
    spec::ManagedIds,
};

/// What is read even with no Service, since orphans are reported. Any Service may have parts in any of these resources.
pub(super) fn unread_basics(settings: &Settings, azure: &AzureState) -> Vec<Query> {
    let unread = azure.load_balancers().iter().filter(|index| index.presence().is_none());
    let mut queries: Vec<_> = unread.map(|index| Query::LoadBalancer(index.lb)).collect();
    if settings.nsg().is_some() && !azure.is_nsg_read() {
        queries.push(Query::Nsg);
    }
    if azure.public_ips.collection().listing(&settings.public_ip_group).is_none() {
        queries.push(Query::PublicIps(settings.public_ip_group.clone()));
    }
    queries
}

pub(super) fn check(inputs: &Inputs<'_>, record: &ServiceRecord) -> Result<(), Blocked> {
    require_load_balancers(inputs, record)?;
    require_public_ips(inputs, record)?;
    if record.parsed.is_deleting() {
        require_possible_public_ips(inputs, record)?;
    }
    Ok(())
}

/// A Service that is being deleted, or is nowhere to be seen although it or a predecessor has been served, may be on a load
/// balancer that only seems absent, or on one that the cloud config no longer names.
fn require_load_balancers(inputs: &Inputs<'_>, record: &ServiceRecord) -> Result<(), Blocked> {
    let ServiceRecord { parsed, history } = record;
    let indexes = inputs.azure.load_balancers();
    let is_seen = indexes.iter().any(|index| index.has_rules_of(&parsed.name_prefix));
    let has_predecessor = || {
        let public_ips = &inputs.azure.public_ips;
        // Only the rules on a retained public IP show whether a predecessor had returned to it.
        let retained = public_ips.retained_from(&parsed.key);
        let with_unseen_rules =
            retained.filter(|public_ip| inputs.azure.frontend_with_public_ip(&public_ip.id).is_none());
        let mut tagged = public_ips.tagged_with(&parsed.key).chain(with_unseen_rules);
        tagged.any(|public_ip| !is_named_after(inputs.settings, &public_ip.name, &parsed.name_prefix))
    };
    let may_be_hidden_on = |index: &LoadBalancerIndex| {
        if parsed.is_deleting() {
            !history.is_new || history.configuration == Some(index.lb.configuration)
        } else {
            !is_seen && (parsed.is_published() || has_predecessor())
        }
    };
    if let Some(index) = indexes.iter().find(|index| !index.is_certain() && may_be_hidden_on(index)) {
        return Err(Blocked::Unread(Query::LoadBalancer(index.lb)));
    }
    if parsed.is_deleting()
        && let Some(index) = indexes.iter().find(|index| index.may_be_unlisted)
        && record.may_have_unseen_load_balancer(inputs.azure)
    {
        return Err(Blocked::Unread(Query::LoadBalancer(index.lb)));
    }
    let mut others = inputs.azure.other_load_balancers.iter().flatten();
    match others.find(|other| other.name_prefixes.contains(&parsed.name_prefix)) {
        Some(other) if !is_seen => {
            Err(Blocked::found_in(Query::OtherLoadBalancers, Problem::OnUnconfiguredLoadBalancer(other.name.clone())))
        }
        _ => Ok(()),
    }
}

/// Every group in which a Service has or wants a public IP is listed, and every public IP on its frontends is read.
fn require_public_ips(inputs: &Inputs<'_>, record: &ServiceRecord) -> Result<(), Blocked> {
    let public_ips = inputs.azure.public_ips.collection();
    let annotated_group = &record.parsed.refs.public_ip_group;
    if public_ips.listing(annotated_group).is_none() {
        return Err(Blocked::Unread(Query::PublicIps(annotated_group.clone())));
    }
    for id in attached_public_ips(inputs, record).filter(|id| public_ips.presence(id).is_none()) {
        let Some(group) = id.group() else { continue };
        match public_ips.listing(&group) {
            None => return Err(Blocked::Unread(Query::PublicIps(group))),
            Some(listing) if listing.is_listed() => return Err(Blocked::Unread(Query::PublicIp(id.clone()))),
            // The frontend may be all that shows the Service to have this public IP, which would be left behind without it.
            Some(listing @ Listing::Forbidden(_)) if has_generated_name(inputs.settings, id) => {
                return require_listed(Some(listing), &group, Query::PublicIps(group.clone()));
            }
            Some(_) => {}
        }
    }
    Ok(())
}

fn attached_public_ips<'a>(inputs: &Inputs<'a>, record: &'a ServiceRecord) -> impl Iterator<Item = &'a ResourceId> {
    let frontends = inputs.azure.load_balancers().iter().flat_map(|index| record.frontends_on(index));
    frontends.filter_map(|frontend| Some(&frontend.properties.public_ip.as_ref()?.id))
}

/// Every public IP that may have been made for a Service that is being deleted, whatever the Service asks for by now.
fn require_possible_public_ips(inputs: &Inputs<'_>, record: &ServiceRecord) -> Result<(), Blocked> {
    let ServiceRecord { parsed, history } = record;
    let public_ips = inputs.azure.public_ips.collection();
    let group = &parsed.refs.public_ip_group;
    for group in [group, &inputs.settings.public_ip_group] {
        let listing = public_ips.listing(group);
        if matches!(listing, Some(Listing::Forbidden(_))) && may_have_public_ip_in(inputs, record, group) {
            return require_listed(listing, group, Query::PublicIps(group.clone()));
        }
    }
    let listing = public_ips.listing(group);
    if !listing.is_some_and(Listing::is_listed) {
        return Ok(());
    }
    let mut possible: Vec<ResourceId> = attached_public_ips(inputs, record).cloned().collect();
    possible.retain(|id| public_ips.presence(id).is_some());
    // A public IP that this process tried to make has been read since.
    possible.extend(history.recent.public_ips.iter().filter(|id| public_ips.presence(id).is_some()).cloned());
    if !history.is_new {
        let is_found = |ids: &ManagedIds| ids.all().any(|id| public_ips.get(id).is_some());
        possible
            .extend(parsed.managed_ids().filter(|(_, ids)| !is_found(ids)).map(|(_, ids)| ids.to_create[0].clone()));
        if listing == Some(&Listing::ListedEarly) {
            possible.extend(default_ids(inputs.settings, record, group));
        }
    }
    let is_doubtful = |id: &ResourceId| matches!(public_ips.presence(id), None | Some(Presence::SeemsAbsent));
    match possible.into_iter().find(is_doubtful) {
        Some(id) => Err(Blocked::Unread(Query::PublicIp(id))),
        None => Ok(()),
    }
}

/// Whether a public IP may have been made for a Service in a group that may not be read now.
fn may_have_public_ip_in(inputs: &Inputs<'_>, record: &ServiceRecord, group: &GroupId) -> bool {
    let ServiceRecord { parsed, history } = record;
    let is_in_group = |id: &ResourceId| id.group().as_ref() == Some(group);
    if history.has_asked_for_public_ip_in(inputs.settings, inputs.azure, group) || history.had_public_ip_to_delete {
        return true;
    }
    if history.is_new {
        return false;
    }
    // An earlier process may have made one, whatever the Service asks for by now.
    if *group == inputs.settings.public_ip_group {
        return true;
    }
    // A group in an annotation may be a typo, which must not keep the Service from going. It counts if a frontend shows it in use.
    let frontends = inputs.azure.load_balancers().iter().flat_map(|index| index.frontends());
    let mut public_ips = frontends.filter_map(|frontend| frontend.properties.public_ip.as_ref());
    parsed.managed_ids().next().is_some() && public_ips.any(|public_ip| is_in_group(&public_ip.id))
}

/// What a Service would have been given while it asked for no address in particular.
fn default_ids(settings: &Settings, record: &ServiceRecord, group: &GroupId) -> Vec<ResourceId> {
    let service = &record.parsed.service;
    let ids_of = |family| ManagedIds::new(group, Namer::new(service, family, None).public_ip(&settings.cluster, None));
    let [usual, _] = ids_of(Family::V4).to_create;
    let has_always_had_one_family = service.families.len() < 2 && !service.published.is_empty();
    if has_always_had_one_family {
        return vec![usual];
    }
    let with_suffix = ids_of(Family::V6).to_create.into_iter().find(|id| *id != usual);
    [usual].into_iter().chain(with_suffix).collect()
}
