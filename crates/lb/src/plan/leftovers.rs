//! A list can lag and a 404 can be false. Before a Service is let go or moved, this makes sure that nothing of its is unseen.

use azure_ccm_arm::{GroupId, Kind, ResourceId, network::Family};

use super::{
    World,
    case::{Case, Halt},
    origins::require_listed,
};
use crate::{
    intent::{Origin, Subject},
    names::{self, Namer},
    observed::{Listing, Source},
};

/// A Service that is leaving, or is published and nowhere to be seen, may be on a load balancer that only seems absent.
pub(super) fn require_whereabouts(world: &World<'_>, case: &Case<'_>) -> Result<(), Halt> {
    let is_seen = || world.boards.iter().any(|board| !board.holding(case.subject).rules.is_empty());
    let mut ids = world.boards.iter().map(|board| &board.slot.id);
    match ids.find(|id| world.observed.unconfirmed.contains_key(*id)) {
        Some(id) if case.subject.is_leaving() || (case.is_published() && !is_seen()) => {
            Err(Halt::Unread(Source::Balancer(id.clone())))
        }
        _ => Ok(()),
    }
}

/// Every public IP that may have been made for a Service that is leaving, whatever it asks for by now.
pub(super) fn require_all_known(world: &World<'_>, subject: &Subject) -> Result<(), Halt> {
    let (observed, group) = (world.observed, &subject.claims.address_group);
    let listing = observed.addresses.groups.get(group);
    if listing != Some(&Listing::Read) {
        // Only a frontend shows that something was made there.
        let matters = matches!(listing, Some(Listing::Forbidden(_)))
            && managed(subject).next().is_some()
            && was_served_from(world, subject, group);
        return if matters { require_listed(listing, group, Source::Addresses(group.clone())) } else { Ok(()) };
    }
    let is_early = observed.listed_early.contains(group);
    if is_early && observed.have_lists_caught_up {
        return Err(Halt::Unread(Source::Addresses(group.clone())));
    }
    let by_default = if is_early { default_ids(world, subject) } else { Vec::new() };
    let mut unread = managed(subject).chain(&by_default).filter(|id| !observed.addresses.documents.contains_key(*id));
    let is_its = |id: &&ResourceId| names::is_address_of(&id.name(), &world.settings.cluster, &subject.stem);
    let doubtful = unread.next().or_else(|| observed.unconfirmed.keys().filter(is_its).min());
    doubtful.map_or(Ok(()), |id| Err(Halt::Unread(Source::Address(id.clone()))))
}

fn managed(subject: &Subject) -> impl Iterator<Item = &ResourceId> {
    subject.intent.iter().flat_map(|intent| &intent.halves).filter_map(|half| match &half.origin {
        Origin::Managed { ids, .. } => ids.first(),
        _ => None,
    })
}

/// What it would have been given when it asked for no address in particular.
fn default_ids(world: &World<'_>, subject: &Subject) -> Vec<ResourceId> {
    let service = &subject.service;
    let is_pinned_down = service.families.len() < 2 && !service.published.is_empty();
    let names = Namer::new(service, Family::V4, None).addresses(&world.settings.cluster, None);
    let of_each_family = names.into_iter().take(if is_pinned_down { 1 } else { 2 });
    of_each_family.map(|name| subject.claims.address_group.resource(Kind::PublicIPAddress, name)).collect()
}

fn was_served_from(world: &World<'_>, subject: &Subject, group: &GroupId) -> bool {
    let frontends = world.boards.iter().flat_map(|board| &board.holding(subject).frontends);
    frontends.filter_map(|frontend| frontend.properties.public_ip.as_ref()?.id.group()).any(|used| used == *group)
}
