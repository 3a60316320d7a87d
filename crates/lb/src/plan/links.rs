//! Private link services.

use std::collections::{BTreeSet, HashMap, HashSet};

use azure_ccm_arm::{
    GroupId, Kind, Name, ResourceId,
    network::{Family, IpConfiguration, IpConfigurationProperties, PrivateLinkService},
};

use super::{
    Action, Body, Put, Step, World,
    board::Board,
    case::{Case, Front, Halt, is_underway},
    edit::{Edit, Parts},
    origins,
    ownership::{self, CLUSTER, LINK_OWNER},
    subnets,
};
use crate::{
    intent::{LinkIntent, Subject},
    names,
    observed::Source,
    problem::Problem,
};

const MAX_PER_BALANCER: usize = 8;

pub(super) fn on_frontend<'a>(world: &World<'a>, frontend: &ResourceId) -> Option<&'a PrivateLinkService> {
    world.facts.observed.links.all().find(|link| link.properties.frontends.iter().any(|used| used.id == *frontend))
}

fn is_ours(world: &World<'_>, link: &PrivateLinkService) -> bool {
    ownership::read(link, CLUSTER).is_some_and(|cluster| cluster.eq_ignore_ascii_case(&world.settings.cluster))
}

fn unlisted_group(world: &World<'_>, subject: &Subject) -> Option<GroupId> {
    [&subject.claims.link_group, &world.settings.link_group]
        .into_iter()
        .find(|group| !world.observed.links.groups.contains_key(group))
        .cloned()
}

/// Links are for IPv4.
fn wanted<'c, 'a>(case: &'c Case<'a>) -> Option<(&'a LinkIntent, &'c Front<'a>)> {
    Some((case.intent()?.link.as_ref()?, case.fronts.iter().find(|front| front.half.family == Family::V4)?))
}

/// The other Service that sets a link up, if it is still there.
fn other_owner<'a>(world: &World<'a>, link: &PrivateLinkService, subject: &Subject) -> Option<&'a Subject> {
    let owner = ownership::read(link, LINK_OWNER).filter(|owner| subject.key != *owner)?;
    world.facts.subjects.iter().find(|other| other.key == owner && !other.is_leaving()).map(|other| &**other)
}

/// Freezes a Service whose link cannot exist, before anything is made for it.
pub(super) fn check(world: &World<'_>, cases: &mut [Case<'_>]) {
    // Links need NIC-based pools, so there is one load balancer of each kind.
    let count = |board: &Board<'_>| {
        world
            .observed
            .links
            .all()
            .filter(|link| link.properties.frontends.iter().any(|used| used.id.is_within(&board.slot.id)))
            .count()
    };
    let mut counts: HashMap<_, _> =
        world.boards.iter().map(|board| (board.slot.internal, (board.name(), count(board)))).collect();
    let mut promised = HashSet::new();
    for case in cases {
        case.advance(|case| {
            let (subject, group) = (&**case.subject, &case.subject.claims.link_group);
            let Some((intent, front)) = wanted(case) else { return Ok(()) };
            if let Some(group) = unlisted_group(world, subject) {
                return Err(Halt::Unread(Source::Links(group)));
            }
            origins::require_listed(world.observed.links.groups.get(group), group, Source::Links(group.clone()))?;
            origins::subnet(world, &intent.subnet)?;
            let frontend = front.existing.map(|(at, frontend)| world.boards[at].frontend_id(&frontend.name));
            if let Some(link) = frontend.and_then(|frontend| on_frontend(world, &frontend)) {
                return check_existing(world, subject, intent, link);
            }
            let id = intent.name.as_ref().map(|name| group.resource(Kind::PrivateLinkService, name));
            let is_own = |link: &PrivateLinkService| {
                is_ours(world, link) && ownership::read(link, LINK_OWNER).is_some_and(|owner| subject.key == owner)
            };
            if let Some(link) = id.and_then(|id| world.observed.links.get(&id)).filter(|link| !is_own(link)) {
                return Err(Halt::Doubted(Problem::ForeignLink(link.id.clone()), Source::Link(link.id.clone())));
            }
            let is_new =
                front.anchor().is_none_or(|anchor| promised.insert(anchor)) && !world.observed.links.all().any(is_own);
            match counts.get_mut(&subject.claims.internal).filter(|_| is_new) {
                Some((name, MAX_PER_BALANCER..)) => Err(Problem::Limit {
                    resource: name.clone(),
                    most: MAX_PER_BALANCER,
                    what: "private link services",
                }
                .into()),
                Some((_, count)) => {
                    *count += 1;
                    Ok(())
                }
                None => Ok(()),
            }
        });
    }
}

fn check_existing(
    world: &World<'_>,
    subject: &Subject,
    intent: &LinkIntent,
    link: &PrivateLinkService,
) -> Result<(), Halt> {
    if !is_ours(world, link) {
        return Err(Halt::Doubted(Problem::ForeignLink(link.id.clone()), Source::Link(link.id.clone())));
    }
    match other_owner(world, link, subject) {
        Some(owner) if intent.has_settings => Err(Problem::LinkTaken(link.name.clone(), owner.key.to_string()).into()),
        _ if intent.name.as_ref().is_some_and(|name| *name != link.name) => {
            Err(Problem::LinkRenamed(link.name.clone()).into())
        }
        _ => Ok(()),
    }
}

/// Takes out the edits that would remove or replace a frontend that a link hangs on, and deletes such links as are ours.
pub(super) fn clear_the_way(
    world: &World<'_>,
    board: &Board<'_>,
    cases: &mut [Case<'_>],
    edits: &mut Vec<(usize, Edit)>,
    steps: &mut Vec<Step>,
) {
    let Some(document) = board.document.filter(|_| !edits.is_empty()) else { return };
    let removed = Parts::removed_by(document, &edits.iter().map(|(_, edit)| edit).collect::<Vec<_>>()).frontends;
    edits.retain(|(index, edit)| {
        let case = &mut cases[*index];
        let replaced =
            edit.frontends.iter().map(|frontend| &frontend.name).filter(|name| board.frontend(name).is_some());
        let going: Vec<_> = edit.released.frontends.intersection(&removed).chain(replaced).collect();
        // A frontend that another Service's edit keeps would go in a write that leaves that edit out.
        let unlisted = unlisted_group(world, case.subject);
        if going.is_empty() && (edit.released.frontends.is_empty() || unlisted.is_none()) {
            return true;
        }
        let link = going.iter().find_map(|name| on_frontend(world, &board.frontend_id(name)));
        let is_being_linked = world
            .writing
            .iter()
            .any(|(id, causes)| id.kind() == Some(Kind::PrivateLinkService) && causes.contains(case.uid()));
        let halt = match (unlisted, link) {
            (Some(group), _) => Halt::Unread(Source::Links(group)),
            (None, Some(link)) if is_ours(world, link) => {
                let connections = link
                    .properties
                    .connections
                    .iter()
                    .map(|connection| connection.id.clone())
                    .filter(|id| id.is_within(&link.id));
                steps.push(Step::new(
                    Action::delete(Source::Link(link.id.clone()), link, connections.collect()),
                    vec![case.uid().clone()],
                ));
                Halt::Waiting
            }
            (None, Some(link)) => Halt::Doubted(Problem::ForeignLink(link.id.clone()), Source::Link(link.id.clone())),
            (None, None) if is_being_linked => Halt::Waiting,
            (None, None) => return true,
        };
        case.halt(halt);
        false
    });
}

pub(super) fn plan(world: &World<'_>, cases: &mut [Case<'_>], steps: &mut Vec<Step>) {
    let mut claimed = HashSet::new();
    // Of Services that share a frontend, one with settings makes the link.
    let (tuned, plain): (Vec<_>, Vec<_>) =
        cases.iter_mut().partition(|case| wanted(case).is_some_and(|(intent, _)| intent.has_settings));
    for case in tuned.into_iter().chain(plain) {
        let (Some((intent, front)), Some(home), true) = (wanted(case), case.home, case.is_balanced) else { continue };
        let frontend = world.boards[home].frontend_id(&front.frontend.name);
        let held = on_frontend(world, &frontend);
        let is_sharing = held.is_some_and(|link| {
            !intent.has_settings && ownership::read(link, LINK_OWNER).is_some_and(|owner| case.subject.key != owner)
        });
        if is_sharing || !claimed.insert(frontend.clone()) {
            case.unreachable |= held.is_none();
            continue;
        }
        let name = || {
            intent
                .name
                .clone()
                .unwrap_or_else(|| names::cut(&format!("pls-{}", front.frontend.name), names::MAX_LENGTH).into())
        };
        let id = held.map_or_else(
            || case.subject.claims.link_group.resource(Kind::PrivateLinkService, name()),
            |link| link.id.clone(),
        );
        if let Some(taken) = world.observed.links.get(&id).filter(|_| held.is_none()) {
            case.halt(Halt::Doubted(Problem::ForeignLink(taken.id.clone()), Source::Link(id)));
            continue;
        }
        let document = document(world, case.subject, intent, held, &id, frontend);
        let state = &document.properties.provisioning_state;
        if is_underway(state) && !world.writing.contains_key(&id) {
            case.halt(Halt::Underway(Source::Link(id)));
        } else if held != Some(&document) || *state == azure_ccm_arm::ProvisioningState::Failed {
            case.unreachable |= held.is_none() || *state == azure_ccm_arm::ProvisioningState::Failed;
            case.unfinished = true;
            let put = subnets::open(world, &intent.subnet)
                .unwrap_or_else(|| Put::whole(Source::Link(id), held, Body::Link(document)));
            steps.push(Step::new(Action::Put(put), vec![case.uid().clone()]));
        }
    }
}

fn document(
    world: &World<'_>,
    subject: &Subject,
    intent: &LinkIntent,
    held: Option<&PrivateLinkService>,
    id: &ResourceId,
    frontend: ResourceId,
) -> PrivateLinkService {
    let mut link = held.cloned().unwrap_or_else(|| world.settings.blank(id));
    ownership::write(&mut link, CLUSTER, Some(&world.settings.cluster));
    ownership::write(&mut link, LINK_OWNER, Some(subject.key.as_str()));
    ownership::retag(&mut link.tags, &world.settings.tagging);
    let properties = &mut link.properties;
    if held.is_none() {
        properties.frontends = vec![frontend.into()];
    }
    let addresses = nat_addresses(intent, &link.name);
    if essence(&properties.ip_configurations) != essence(&addresses) {
        properties.ip_configurations = addresses;
    }
    let lists = [
        (&mut properties.fqdns, &intent.fqdns),
        (&mut properties.visibility.subscriptions, &intent.visibility),
        (&mut properties.auto_approval.subscriptions, &intent.auto_approval),
    ];
    for (list, wanted) in lists {
        if list.iter().cloned().collect::<BTreeSet<_>>() != *wanted {
            *list = wanted.iter().cloned().collect();
        }
    }
    if properties.proxy_protocol.unwrap_or_default() != intent.proxy_protocol {
        properties.proxy_protocol = Some(intent.proxy_protocol);
    }
    link
}

fn nat_addresses(intent: &LinkIntent, link: &Name) -> Vec<IpConfiguration> {
    let fixed = intent.static_addresses.iter().map(|address| (format!("static-{address}"), Some(address.to_string())));
    let all = fixed.chain((0..intent.dynamic_addresses).map(|number| (format!("dynamic-{number}"), None)));
    let configuration = |(place, (tail, private_ip)): (usize, (String, Option<String>))| {
        let properties = IpConfigurationProperties {
            primary: Some(place == 0),
            allocation: if private_ip.is_some() { "Static" } else { "Dynamic" }.into(),
            private_ip,
            version: Family::V4.as_str().into(),
            subnet: Some(intent.subnet.clone().into()),
            ..Default::default()
        };
        IpConfiguration::new(names::nat_address(&intent.subnet.name(), link, &tail), properties)
    };
    all.enumerate().map(configuration).collect()
}

/// A static address, and whether it is the primary one.
type Fixed<'a> = (&'a String, bool);

/// What counts when NAT addresses are compared: not their names, nor what Azure chose for the dynamic ones.
fn essence(addresses: &[IpConfiguration]) -> Vec<(Option<&ResourceId>, Option<Fixed<'_>>)> {
    let mut all = Vec::new();
    for properties in addresses.iter().map(|address| &address.properties) {
        let fixed =
            properties.private_ip.as_ref().filter(|_| properties.allocation.as_str().eq_ignore_ascii_case("Static"));
        all.push((
            properties.subnet.as_ref().map(|link| &link.id),
            fixed.map(|address| (address, properties.primary == Some(true))),
        ));
    }
    all.sort();
    all
}
