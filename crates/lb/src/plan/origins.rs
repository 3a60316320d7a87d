//! Finds the public IP or the subnet that each address of a Service comes from, and the frontend that has it.

use std::{collections::HashMap, net::IpAddr};

use azure_ccm_arm::{
    GroupId, ResourceId,
    network::{Family, Frontend, PublicIp, Subnet},
};
use ipnet::IpNet;

use super::{
    World, addresses,
    board::{Board, private_address},
    case::{Case, Front, Halt},
    leftovers, ownership,
};
use crate::{
    Notice,
    intent::{Half, Intent, Origin, Subject},
    observed::{Listing, Source},
    problem::Problem,
};

struct Resolver<'w, 'a> {
    world: &'w World<'a>,
    by_address: HashMap<IpAddr, Vec<&'a PublicIp>>,
}

pub(super) fn resolve<'a>(world: &World<'a>, cases: &mut [Case<'a>]) {
    let mut resolver = Resolver { world, by_address: HashMap::new() };
    for (address, public_ip) in
        world.observed.addresses.all().filter_map(|public_ip| Some((address_of(public_ip)?, public_ip)))
    {
        resolver.by_address.entry(address).or_default().push(public_ip);
    }
    for case in cases {
        case.advance(|case| {
            require_groups(world, case.subject)?;
            match case.intent() {
                Some(intent) => resolver.fronts(case, intent),
                None => leftovers::require_all_known(world, case.subject),
            }
        });
    }
}

pub(super) fn address_of(public_ip: &PublicIp) -> Option<IpAddr> {
    public_ip.properties.address.as_ref()?.parse().ok()
}

pub(super) fn frontend_address(world: &World<'_>, frontend: &Frontend) -> Option<IpAddr> {
    match &frontend.properties.public_ip {
        Some(link) => address_of(world.observed.addresses.get(&link.id)?),
        None => private_address(frontend),
    }
}

pub(super) fn subnet<'a>(world: &World<'a>, id: &ResourceId) -> Result<&'a Subnet, Halt> {
    let source = || Source::Subnet(id.clone());
    let read = world.facts.observed.subnets.get(id).ok_or_else(|| Halt::Unread(source()))?;
    read.as_deref().ok_or_else(|| Halt::Doubted(Problem::Missing(id.clone()), source()))
}

/// `None` if the subnet shows no range.
pub(super) fn contains(subnet: &Subnet, address: IpAddr) -> Option<bool> {
    let ranges = subnet.properties.prefix.iter().chain(&subnet.properties.prefixes);
    ranges.filter_map(|range| range.parse::<IpNet>().ok()).map(|range| range.contains(&address)).reduce(|a, b| a || b)
}

pub(super) fn require_listed(listing: Option<&Listing>, group: &GroupId, source: Source) -> Result<(), Halt> {
    match listing {
        None => Err(Halt::Unread(source)),
        Some(Listing::Read) => Ok(()),
        Some(Listing::Missing) => Err(Halt::Doubted(Problem::MissingGroup(group.clone()), source)),
        Some(Listing::Forbidden(why)) => {
            Err(Halt::Doubted(Problem::ForbiddenGroup(group.clone(), why.clone()), source))
        }
    }
}

/// Every group in which a Service may have left a public IP has to be listed.
fn require_groups(world: &World<'_>, subject: &Subject) -> Result<(), Halt> {
    let frontends = world.boards.iter().flat_map(|board| board.frontends_held(subject));
    let in_use = frontends.filter_map(|frontend| frontend.properties.public_ip.as_ref()?.id.group());
    let mut groups =
        [world.settings.address_group.clone(), subject.claims.address_group.clone()].into_iter().chain(in_use);
    groups
        .find(|group| !world.observed.addresses.groups.contains_key(group))
        .map_or(Ok(()), |group| Err(Halt::Unread(Source::Addresses(group))))
}

impl<'a> Resolver<'_, 'a> {
    fn require_open(&self, group: &GroupId) -> Result<(), Halt> {
        require_listed(self.world.observed.addresses.groups.get(group), group, Source::Addresses(group.clone()))
    }

    fn require_read(&self, id: &ResourceId) -> Result<Option<&'a PublicIp>, Halt> {
        self.world
            .facts
            .observed
            .addresses
            .documents
            .get(id)
            .map(Option::as_deref)
            .ok_or_else(|| Halt::Unread(Source::Address(id.clone())))
    }

    fn fronts(&self, case: &mut Case<'a>, intent: &'a Intent) -> Result<(), Halt> {
        let (subject, boards) = (&**case.subject, &self.world.boards);
        if let Some(spelling) = &intent.doubtfully_internal {
            let is_public = |board: &Board<'_>| {
                !board.slot.internal && board.holding(subject).rules.len() + board.holding(subject).frontends.len() > 0
            };
            if boards.iter().any(is_public) {
                return Err(Problem::AmbiguouslyInternal(spelling.clone()).into());
            }
        }
        for half in &intent.halves {
            let mut front = Front::new(half);
            front.public_ip = self.public_ip(subject, half, &case.fronts)?;
            let mut of_its_kind =
                boards.iter().enumerate().filter(|(_, board)| board.slot.internal == subject.claims.internal);
            front.existing = of_its_kind.find_map(|(index, board)| {
                let frontend = front
                    .anchor()
                    .map_or_else(|| own_frontend(board, subject, half), |anchor| board.frontend_at(&anchor));
                Some((index, frontend?))
            });
            match front.public_ip.clone() {
                Some(id) if front.existing.is_some() => {
                    self.inspect(case, intent, &mut front, self.require_read(&id)?)?
                }
                Some(id) => self.inspect(case, intent, &mut front, self.world.facts.observed.addresses.get(&id))?,
                None => front.address = front.existing.and_then(|(_, frontend)| private_address(frontend)),
            }
            case.fronts.push(front);
        }
        Ok(())
    }

    fn public_ip(&self, subject: &Subject, half: &Half, earlier: &[Front<'_>]) -> Result<Option<ResourceId>, Halt> {
        let (group, addresses) = (&subject.claims.address_group, &self.world.observed.addresses);
        let id = match &half.origin {
            Origin::Private { .. } => return Ok(None),
            Origin::Named(id) => {
                self.require_open(group)?;
                &self
                    .require_read(id)?
                    .ok_or_else(|| Halt::Doubted(Problem::Missing(id.clone()), Source::Address(id.clone())))?
                    .id
            }
            Origin::Pinned(address) => {
                self.require_open(group)?;
                let found = self
                    .by_address
                    .get(address)
                    .into_iter()
                    .flatten()
                    .find(|found| found.id.group().as_ref() == Some(group));
                &found
                    .ok_or_else(|| {
                        Halt::Doubted(Problem::NoSuchAddress(group.clone(), *address), Source::Addresses(group.clone()))
                    })?
                    .id
            }
            Origin::Managed { ids, .. } => {
                self.require_open(group)?;
                let is_of_family = |id: &&ResourceId| {
                    addresses
                        .get(id)
                        .is_some_and(|found| Family::from_version(&found.properties.version) == half.family)
                };
                let is_free = |id: &&ResourceId| {
                    addresses.get(id).is_none() && earlier.iter().all(|front| front.public_ip.as_ref() != Some(id))
                };
                ids.iter().find(is_of_family).or_else(|| ids.iter().find(is_free)).unwrap_or(&ids[0])
            }
        };
        Ok(Some(id.clone()))
    }

    fn inspect(
        &self,
        case: &mut Case<'a>,
        intent: &Intent,
        front: &mut Front<'a>,
        public_ip: Option<&PublicIp>,
    ) -> Result<(), Halt> {
        let (world, subject) = (self.world, &**case.subject);
        let Some(public_ip) = public_ip else { return Ok(()) };
        let properties = &public_ip.properties;
        let users = ownership::users(world.settings, public_ip);
        let doubted = |problem| Err(Halt::Doubted(problem, Source::Address(public_ip.id.clone())));
        let unfit = |why| doubted(Problem::UnfitAddress(public_ip.name.clone(), why));
        if Family::from_version(&properties.version) != front.half.family {
            return unfit("is of the other address family");
        }
        if users.is_none() && front.existing.is_none() {
            if public_ip.sku.name != "Standard" {
                return unfit("is not of the Standard SKU");
            }
            if properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed {
                return unfit("is in state Failed");
            }
        }
        if let Some(user) = addresses::outside_user(world, public_ip) {
            return doubted(Problem::AddressInUse(public_ip.name.clone(), user.clone()));
        }
        front.address = address_of(public_ip);
        let has_other_tags =
            intent.public.ip_tags.as_ref().is_some_and(|wanted| !addresses::has_ip_tags(public_ip, wanted));
        if let Some(users) = users.filter(|_| has_other_tags && !world.settings.options.enable_ip_tag_mutation) {
            let is_shared =
                front.existing.is_some_and(|(board, frontend)| world.boards[board].is_shared(&frontend.name, subject));
            let is_pinned = |other: &std::sync::Arc<Subject>| addresses::is_pinned_by(other, public_ip);
            front.is_replaced = users == [subject.key.clone()] && !is_shared && !world.subjects.iter().any(is_pinned);
            if !front.is_replaced {
                case.notices.push(Notice::IpTagsKept(public_ip.name.clone()));
            }
        }
        Ok(())
    }
}

/// The internal frontend that a Service was given when it asked for no address in particular.
fn own_frontend<'a>(board: &Board<'a>, subject: &Subject, half: &Half) -> Option<&'a Frontend> {
    let Origin::Private { subnet, is_annotated, .. } = &half.origin else { return None };
    let fits = |frontend: &&Frontend| {
        let properties = &frontend.properties;
        let family = private_address(frontend).map_or_else(|| Family::from_version(&properties.version), Family::of);
        // A change of `subnetName` in the config moves no address.
        let is_placed = properties.subnet.as_ref().is_some_and(|link| link.id == *subnet)
            || (!is_annotated && frontend.name == half.frontend);
        family == half.family && is_placed
    };
    let is_used = |frontend: &&Frontend| {
        board.users(&frontend.name).iter().any(|rule| rule.name.starts_with(subject.stem.as_str()))
    };
    board.holding(subject).frontends.iter().copied().filter(fits).max_by_key(is_used)
}
