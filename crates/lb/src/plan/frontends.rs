//! Gives each address a frontend, and each of its ports to one Service.

use std::collections::{HashMap, HashSet};

use azure_ccm_arm::{
    Name, ResourceId,
    network::{Family, Frontend, FrontendProperties, Rule},
};

use super::{
    World,
    board::{Board, anchor_of},
    case::{Anchor, Case, Front, Halt},
    links, origins,
};
use crate::{
    intent::{Origin, RuleIntent, Subject},
    names,
    observed::Source,
    problem::Problem,
};

/// Frontends by board and name.
pub(super) type Kept = HashMap<(usize, Name), Vec<Name>>;

/// The frontends that Services stand on or may come back to, with the stems of those Services. `is_reserved` says whether one
/// is kept for a Service that asks for its address, and has no rule on it yet.
fn kept(world: &World<'_>, cases: &[Case<'_>], is_reserved: impl Fn(&Board<'_>, &Frontend) -> bool) -> Kept {
    let mut kept = Kept::new();
    for case in cases.iter().filter(|case| !case.subject.is_leaving()) {
        let mut keep = |index, frontend: &Frontend| {
            kept.entry((index, frontend.name.clone())).or_default().push(case.subject.stem.clone())
        };
        if case.halted.is_some() {
            for (index, board) in world.boards.iter().enumerate() {
                board.frontends_in_use(case.subject).for_each(|frontend| keep(index, frontend));
            }
            continue;
        }
        for (index, frontend) in case.fronts.iter().filter_map(|front| front.existing) {
            let board = &world.boards[index];
            if board.frontends_in_use(case.subject).any(|used| used.name == frontend.name)
                || is_reserved(board, frontend)
            {
                keep(index, frontend);
            }
        }
    }
    kept
}

/// The frontends that stay when others let go of them. One that a Service merely pins stays only if the same write gives it
/// that Service's rules: if the pin went first, nothing would tie it to any Service. A link's connections are worth that risk.
pub(super) fn outlasting(world: &World<'_>, cases: &[Case<'_>]) -> Kept {
    kept(world, cases, |board, frontend| links::on_frontend(world, &board.frontend_id(&frontend.name)).is_some())
}

pub(super) fn is_kept_by_others(kept: &Kept, board: usize, frontend: &Name, subject: &Subject) -> bool {
    kept.get(&(board, frontend.clone())).is_some_and(|stems| stems.iter().any(|stem| *stem != subject.stem))
}

struct Assigner<'w, 'a> {
    world: &'w World<'a>,
    kept: Kept,
    /// Frontends that this plan makes.
    made: HashMap<Anchor, Frontend>,
    /// Ports that this plan gives away, by board and frontend.
    given: HashMap<(usize, Name), Vec<&'a RuleIntent>>,
}

pub(super) fn assign<'a>(world: &World<'a>, cases: &mut [Case<'a>]) {
    let mut assigner =
        Assigner { world, kept: kept(world, cases, |_, _| true), made: HashMap::new(), given: HashMap::new() };
    for case in cases {
        if let Some(home) = case.home {
            case.advance(|case| assigner.assign(case, home));
        }
    }
}

impl<'a> Assigner<'_, 'a> {
    fn assign(&mut self, case: &mut Case<'a>, home: usize) -> Result<(), Halt> {
        let (board, subject) = (&self.world.boards[home], &**case.subject);
        let mut own_names: HashSet<_> =
            case.fronts.iter().filter_map(|front| Some(front.existing?.1.name.clone())).collect();
        for front in &mut case.fronts {
            let shared = front.anchor().and_then(|anchor| self.made.get(&anchor));
            front.frontend = match front.existing.filter(|(at, _)| *at == home).map(|(_, frontend)| frontend).or(shared)
            {
                Some(frontend) => Frontend::new(frontend.name.clone(), frontend.properties.clone()),
                None => {
                    let is_others = |name: &Name| {
                        board.is_shared(name, subject) || is_kept_by_others(&self.kept, home, name, subject)
                    };
                    let name = names::free(&front.half.frontend, |name| {
                        board.frontend(name).is_some() && (own_names.contains(name) || is_others(name))
                    });
                    own_names.insert(name.clone());
                    self.new_frontend(subject, board, front, name)?
                }
            };
            if let Some(zones) = shared.map(|shared| shared.zones.clone()) {
                front.frontend.zones = zones;
            }
            self.require_ports(subject, home, front)?;
        }
        for front in &case.fronts {
            self.made.extend(front.anchor().map(|anchor| (anchor, front.frontend.clone())));
            self.given.entry((home, front.frontend.name.clone())).or_default().extend(&front.half.rules);
        }
        Ok(())
    }

    fn new_frontend(
        &self,
        subject: &Subject,
        board: &Board<'_>,
        front: &Front<'_>,
        name: Name,
    ) -> Result<Frontend, Halt> {
        let (world, family) = (self.world, front.half.family);
        let Origin::Private { subnet: subnet_id, address, .. } = &front.half.origin else {
            return Ok(Frontend::new(
                name,
                FrontendProperties { public_ip: front.public_ip.clone().map(Into::into), ..Default::default() },
            ));
        };
        let subnet = origins::subnet(world, subnet_id)?;
        if let Some(address) = address.filter(|address| origins::contains(subnet, *address) == Some(false)) {
            return Err(Halt::Doubted(
                Problem::OutsideSubnet(address, subnet_id.name()),
                Source::Subnet(subnet_id.clone()),
            ));
        }
        // A Service that has lost its frontend, or is moving, gets its address back if that is still free.
        let is_free = |address| {
            let holder = world.boards.iter().find_map(|board| board.frontend_at(&Anchor::Private(address)));
            !self.made.contains_key(&Anchor::Private(address))
                && holder.is_none_or(|holder| front.existing.is_some_and(|(_, own)| own.id == holder.id))
        };
        let mut former =
            subject.service.published.iter().copied().filter(|address| !subject.claims.additional.contains(address));
        let address = address.or_else(|| {
            former.find(|address| {
                Family::of(*address) == family && origins::contains(subnet, *address) == Some(true) && is_free(*address)
            })
        });
        let properties = FrontendProperties {
            subnet: Some(subnet_id.clone().into()),
            allocation: if address.is_some() { "Static" } else { "Dynamic" }.into(),
            private_ip: address.map(|address| address.to_string()),
            version: if family == Family::V6 { family.as_str().into() } else { Default::default() },
            ..Default::default()
        };
        // Azure never lets the zones of a frontend change.
        let zones = board.frontend(&name).map_or_else(|| zones(world), |replaced| Ok(replaced.zones.clone()))?;
        Ok(Frontend { zones, ..Frontend::new(name, properties) })
    }

    fn require_ports(&self, subject: &Subject, home: usize, front: &Front<'_>) -> Result<(), Halt> {
        let (board, name) = (&self.world.boards[home], &front.frontend.name);
        let is_standing =
            board.frontend(name).is_some_and(|standing| anchor_of(standing) == anchor_of(&front.frontend));
        let held = if is_standing { board.users(name) } else { &[] };
        let given = self.given.get(&(home, name.clone())).map_or(&[][..], Vec::as_slice);
        for wanted in &front.half.rules {
            let port = i32::from(wanted.frontend_port);
            if held.iter().any(|rule| {
                rule.name.starts_with(subject.stem.as_str())
                    && rule.properties.frontend_port == Some(port)
                    && rule.properties.protocol.as_str() == wanted.protocol
            }) {
                continue;
            }
            let is_others = |rule: &&&Rule| {
                !rule.name.starts_with(subject.stem.as_str()) && occupies(rule, wanted) && !self.is_going(rule, front)
            };
            if let Some(rule) = held.iter().find(is_others) {
                return Err(Halt::Doubted(
                    Problem::PortTaken(port, rule.name.clone()),
                    Source::Balancer(board.slot.id.clone()),
                ));
            }
            if let Some(other) = given.iter().find(|other| {
                overlap(&other.protocol.into(), other.frontend_port.into()..=other.frontend_port.into(), wanted)
            }) {
                return Err(Problem::PortTaken(port, other.name.clone()).into());
            }
        }
        Ok(())
    }

    /// Whether the Service of a rule no longer wants it. Its port can then change hands in one write.
    fn is_going(&self, rule: &Rule, front: &Front<'_>) -> bool {
        let Some(owner) = names::stem_in(&rule.name).and_then(|stem| self.world.by_stem.get(&stem).copied()) else {
            return false;
        };
        let is_wanted = |intent: &crate::intent::Intent| {
            let halves = intent.halves.iter().filter(|half| half.family == front.half.family);
            halves.flat_map(|half| &half.rules).any(|wanted| occupies(rule, wanted))
        };
        owner.is_leaving() || owner.intent.as_ref().is_ok_and(|intent| !is_wanted(intent))
    }
}

fn occupies(rule: &Rule, wanted: &RuleIntent) -> bool {
    let properties = &rule.properties;
    let range = properties.frontend_port_start.zip(properties.frontend_port_end).filter(|(_, last)| *last > 0);
    range
        .or(properties.frontend_port.map(|port| (port, port)))
        .is_some_and(|(first, last)| overlap(&properties.protocol.as_str().into(), first..=last, wanted))
}

fn overlap(protocol: &Name, ports: std::ops::RangeInclusive<i32>, wanted: &RuleIntent) -> bool {
    let protocols_meet = *protocol == wanted.protocol || *protocol == "All" || wanted.protocol == "All";
    protocols_meet && (ports.contains(&0) || wanted.frontend_port == 0 || ports.contains(&wanted.frontend_port.into()))
}

/// The zones of a new address.
pub(super) fn zones(world: &World<'_>) -> Result<Vec<String>, Halt> {
    if world.settings.edge_zone.is_some() {
        return Ok(Vec::new());
    }
    let provider = || ResourceId::provider(&world.settings.machine_group.subscription, "Microsoft.Compute");
    world.observed.zones.clone().ok_or_else(|| Halt::Unread(Source::Zones(provider())))
}
