//! The NSG: which addresses each Service has a say in.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use azure_ccm_arm::network::Rule;

use super::{
    Action, Batch, Step, Urgency, World,
    case::{Case, Halt},
    ledger::{Claim, Ledger},
    origins::frontend_address,
    pools,
};
use crate::{
    names,
    node::Membership,
    observed::{Listing, Source},
    problem::Problem,
};

/// Freezes the Services that need an NSG if there is none, before anything is made for them.
pub(super) fn require_group(world: &World<'_>, cases: &mut [Case<'_>]) {
    for case in cases {
        let is_needed = case.intent().is_some_and(|intent| !intent.access.is_empty());
        case.advance(|_| match &world.settings.security_group {
            None if is_needed => Err(Problem::Unconfigured("securityGroupName").into()),
            Some(id) if is_needed && matches!(world.observed.security_groups.get(id), Some(None)) => {
                Err(Halt::Doubted(Problem::Missing(id.clone()), Source::SecurityGroup(id.clone())))
            }
            Some(id) if !world.observed.security_groups.contains_key(id) => {
                Err(Halt::Unread(Source::SecurityGroup(id.clone())))
            }
            _ => Ok(()),
        });
    }
}

pub(super) fn plan(world: &World<'_>, cases: &mut [Case<'_>], steps: &mut Vec<Step>) {
    let Some(base) =
        world.settings.security_group.as_ref().and_then(|id| world.observed.security_groups.get(id)?.clone())
    else {
        return;
    };
    let mut ledger = Ledger::new(base, world.settings.tagging.clone());
    let nodes: Vec<_> = world.nodes.iter().flat_map(|node| node.addresses.iter().copied()).collect();
    for case in cases.iter() {
        ledger.claims.extend(claims(world, case, &nodes));
    }
    protect_frontends(world, &mut ledger, steps);
    ledger.is_in_use = cases.iter().any(|case| case.intent().is_some());

    let mut causes = ledger.causes();
    if let Some(refused) = ledger.shed_to_limits(&causes) {
        for (uid, problem) in refused {
            cases.iter_mut().filter(|case| *case.uid() == uid).for_each(|case| case.halt(problem.clone().into()));
        }
        causes = ledger.causes();
    }
    let is_writing: HashSet<_> = world.writing.get(&ledger.base.id).into_iter().flatten().collect();
    let has_failed = ledger.base.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed;
    let (wanting, mut waiters, mut urgency) = (causes.iter().collect::<HashSet<_>>(), Vec::new(), Urgency::Normal);
    for case in cases {
        let needs_entries = case.intent().is_some_and(|intent| !intent.access.is_empty());
        let is_unproved = has_failed && !case.is_published() && needs_entries;
        // A write that was planned before an address was this Service's may be taking its entries away.
        let is_at_risk = needs_entries && world.writing.contains_key(&ledger.base.id) && case.has_new_address();
        case.unreachable |=
            is_unproved || is_at_risk || wanting.contains(case.uid()) || is_writing.contains(case.uid());
        if is_unproved || (waiters.is_empty() && ledger.needs_upkeep() && case.intent().is_some()) {
            waiters.push(case.uid().clone());
        }
        if wanting.contains(case.uid()) && case.is_published() && !case.subject.is_leaving() {
            urgency = Urgency::Urgent;
        }
    }
    if !causes.is_empty() || ledger.needs_upkeep() {
        steps.push(Step { waiters, urgency, ..Step::new(Action::Batch(Batch::Security(Arc::new(ledger))), causes) });
    }
}

fn ports_of<'r>(rules: impl Iterator<Item = &'r Rule>) -> impl Iterator<Item = String> {
    rules
        .flat_map(|rule| [rule.properties.frontend_port, rule.properties.backend_port])
        .flatten()
        .map(|port| port.to_string())
}

/// The NSG follows the load balancer: until a Service's rules are as it wants them, its entries stay as they are.
fn claims(world: &World<'_>, case: &Case<'_>, nodes: &[IpAddr]) -> Vec<Claim> {
    let subject = &**case.subject;
    let rules = || world.boards.iter().flat_map(|board| &board.holding(subject).rules).copied();
    let own_ports = subject.service.ports.iter().flat_map(|port| [Some(port.port), port.node_port]).flatten();
    let ports: BTreeSet<_> = own_ports.map(|port| port.to_string()).chain(ports_of(rules())).collect();
    let held = |board: &'_ super::Board<'_>| {
        board
            .frontends_held(subject)
            .into_iter()
            .filter_map(|frontend| frontend_address(world, frontend))
            .collect::<Vec<_>>()
    };
    let known = subject.service.published.iter().chain(&subject.claims.additional).copied();
    let mut former: Vec<_> = known.chain(case.fronts.iter().filter_map(|front| front.address)).collect();
    if case.halted.is_some() || !case.is_balanced {
        former.extend(world.boards.iter().flat_map(held));
        if subject.claims.to_nodes || rules().any(|rule| rule.properties.floating_ip != Some(true)) {
            former.extend(nodes);
        }
        return vec![Claim::standing(former, ports)];
    }
    let mut claims = Vec::new();
    let mut current = Vec::new();
    if let Some(home) = case.home.map(|home| &world.boards[home]) {
        current.extend(&subject.claims.additional);
        for front in case.fronts.iter().filter(|front| !front.is_replaced) {
            let of_family = |membership| {
                let members = world
                    .nodes
                    .iter()
                    .filter(move |node| node.by_nic == membership)
                    .flat_map(|node| node.addresses.iter().copied());
                members.filter(|address| azure_ccm_arm::network::Family::of(*address) == front.half.family)
            };
            if !subject.claims.to_nodes {
                current.extend(front.address);
            } else if world.settings.pools_by_nic() {
                current.extend(of_family(Membership::In));
                claims.push(Claim::standing(of_family(Membership::AsItIs).collect(), ports.clone()));
            } else {
                current.extend(
                    front
                        .pools
                        .iter()
                        .filter_map(|name| home.pool(name))
                        .flat_map(pools::addresses)
                        .map(|(address, _)| address),
                );
            }
        }
        // While it turns internal or public, the old address goes on working.
        let elsewhere = world
            .boards
            .iter()
            .filter(|board| board.slot.id != home.slot.id && !board.holding(subject).rules.is_empty());
        claims.push(Claim::standing(elsewhere.flat_map(held).collect(), ports.clone()));
    }
    claims.push(Claim::settled(Arc::clone(case.subject), current, former, ports));
    claims
}

/// No frontend's address is swept, and rules of Services that we do not know keep their ports.
fn protect_frontends(world: &World<'_>, ledger: &mut Ledger, steps: &mut Vec<Step>) {
    for (board, frontend) in
        world.boards.iter().flat_map(|board| board.frontends().iter().map(move |frontend| (board, frontend)))
    {
        if let Some(address) = frontend_address(world, frontend) {
            ledger.unswept.insert(address);
            let is_orphan =
                |rule: &&Rule| names::stem_in(&rule.name).is_some_and(|stem| !world.by_stem.contains_key(&stem));
            let ports: BTreeSet<_> = ports_of(board.users(&frontend.name).iter().copied().filter(is_orphan)).collect();
            if !ports.is_empty() {
                ledger.claims.push(Claim::standing(vec![address], ports));
            }
        } else if let Some((id, group)) =
            frontend.properties.public_ip.as_ref().and_then(|link| Some((&link.id, link.id.group()?)))
        {
            ledger.knows_all_public_addresses = false;
            let source = match world.observed.addresses.groups.get(&group) {
                None => Some(Source::Addresses(group)),
                Some(Listing::Read) if !world.observed.addresses.documents.contains_key(id) => {
                    Some(Source::Address(id.clone()))
                }
                Some(_) => None,
            };
            steps.extend(source.map(|source| Step::read(source, Vec::new())));
        }
    }
    // A load balancer that only seems absent may have frontends.
    let doubtful: Vec<_> = world
        .boards
        .iter()
        .map(|board| &board.slot.id)
        .filter(|id| world.observed.unconfirmed.contains_key(*id))
        .collect();
    ledger.knows_all_balancers = doubtful.is_empty();
    if !ledger.knows_all_balancers && ledger.has_unclaimed() {
        steps.extend(doubtful.into_iter().map(|id| Step::read(Source::Balancer(id.clone()), Vec::new())));
    }
}
