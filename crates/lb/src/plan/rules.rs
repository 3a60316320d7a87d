//! Compares one Service's rules and probes with a load balancer's. Fields that we do not set stay as they are.

use std::collections::HashSet;

use azure_ccm_arm::{
    Name,
    network::{Probe, Rule},
};

use super::{
    World,
    board::Board,
    case::{Case, Front},
    edit::{Edit, Parts},
    pools,
};
use crate::{
    Notice,
    intent::{ProbeIntent, RuleIntent},
};

/// Fills in what a Service lacks on its own load balancer, and gives the names of what it wants there.
pub(super) fn ensure(
    world: &World<'_>,
    board: &Board<'_>,
    case: &mut Case<'_>,
    edit: &mut Edit,
) -> (HashSet<Name>, Parts) {
    let (mut rules, mut parts) = (HashSet::new(), Parts::default());
    let (holding, is_published) = (board.holding(case.subject), case.is_published());
    for front in case.fronts.iter().filter(|front| !front.is_replaced) {
        let frontend = &front.frontend;
        parts.frontends.insert(frontend.name.clone());
        if front.existing.is_none_or(|(at, _)| Some(at) != case.home) {
            edit.frontends.push(frontend.clone());
        }
        parts.pools.extend(front.pools.iter().cloned());
        edit.pools.extend(
            front
                .pools
                .first()
                .filter(|name| board.pool(name).is_none())
                .map(|name| pools::new_pool(world, case.subject, name, front.half.family)),
        );
        for wanted in &front.half.rules {
            rules.insert(wanted.name.clone());
            if let Some(intent) = wanted.probe.as_ref().filter(|probe| parts.probes.insert(probe.name.clone())) {
                let held = board.probe(&intent.name);
                let (probe, notice) = probe(intent, held, wanted.frontend_port);
                case.notices.extend(notice.filter(|notice| !case.notices.contains(notice)));
                edit.is_urgent |= held.is_some_and(|held| held.properties.port != probe.properties.port);
                edit.probes.extend((held != Some(&probe)).then_some(probe));
            }
            let held = holding.rules.iter().copied().find(|rule| rule.name == wanted.name);
            let rule = rule(world, board, case.subject.service.sticky, front, wanted, held);
            edit.is_urgent |= held.map_or(is_published && holding.rules.is_empty(), |held| {
                held.properties.probe != rule.properties.probe
            });
            edit.rules.extend((held != Some(&rule)).then_some(rule));
        }
    }
    (rules, parts)
}

fn probe(intent: &ProbeIntent, held: Option<&Probe>, port: u16) -> (Probe, Option<Notice>) {
    let stays_tcp =
        intent.is_implied && held.is_some_and(|held| held.properties.protocol.as_str().eq_ignore_ascii_case("Tcp"));
    let mut probe = held.cloned().unwrap_or_else(|| Probe::new(intent.name.clone(), Default::default()));
    let properties = &mut probe.properties;
    if !stays_tcp {
        properties.protocol = intent.protocol.into();
        let path = intent.path.as_deref().map(Name::from);
        if properties.path.clone().unwrap_or_default() != path.clone().unwrap_or_default() {
            properties.path = path;
        }
    }
    (properties.port, properties.interval) = (Some(intent.port.into()), Some(intent.interval.into()));
    properties.threshold = Some(intent.threshold.into());
    let notice = if stays_tcp {
        Some(Notice::TcpProbeKept(intent.name.clone()))
    } else {
        intent.path_is_default.then_some(Notice::DefaultProbePath(port))
    };
    (probe, notice)
}

fn rule(
    world: &World<'_>,
    board: &Board<'_>,
    sticky: bool,
    front: &Front<'_>,
    intent: &RuleIntent,
    held: Option<&Rule>,
) -> Rule {
    let mut rule = held.cloned().unwrap_or_else(|| Rule::new(intent.name.clone(), Default::default()));
    let properties = &mut rule.properties;
    properties.protocol = intent.protocol.into();
    (properties.frontend_port, properties.backend_port) =
        (Some(intent.frontend_port.into()), Some(intent.backend_port.into()));
    properties.distribution = if sticky { "SourceIP" } else { "Default" }.into();
    board.point(&mut properties.frontend, "frontendIPConfigurations", Some(&front.frontend.name));
    board.point(&mut properties.probe, "probes", intent.probe.as_ref().map(|probe| &probe.name));
    // Azure refuses a rule whose two pool fields disagree.
    if board.point(&mut properties.pool, "backendAddressPools", front.pools.first()) && !properties.pools.is_empty() {
        properties.pools = properties.pool.iter().cloned().collect();
    }
    // Azure leaves out fields that have their default, and that is no difference.
    let set = |field: &mut Option<bool>, value| {
        if held.is_none() || field.unwrap_or_default() != value {
            *field = Some(value);
        }
    };
    set(&mut properties.floating_ip, intent.floating_ip);
    set(&mut properties.disable_outbound_snat, world.settings.options.disable_outbound_snat);
    if intent.protocol == "Tcp" || (held.is_none() && intent.tcp_reset) {
        set(&mut properties.tcp_reset, intent.tcp_reset);
    }
    if held.is_none() || properties.idle_timeout.unwrap_or(4) != i32::from(intent.idle_minutes) {
        properties.idle_timeout = Some(intent.idle_minutes.into());
    }
    rule
}
