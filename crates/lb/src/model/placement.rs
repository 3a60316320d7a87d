//! Chooses a Service's load balancer, within Azure's limits. Nothing is stored: a Service is where its rules are.

use std::collections::BTreeMap;

use azure_ccm_arm::{Name, ResourceId, network::Rule};
use azure_ccm_config::{LabelSelector, LoadBalancerEntry};

use super::{Allocations, PoolMembers, ResolvedAddress, ServiceModel, allocations::Load, must_stay};
use crate::{
    Service, Settings,
    actual::LoadBalancerIndex,
    history::ServiceRecord,
    inputs::Inputs,
    limits::{
        MAX_BACKENDS, MAX_BACKENDS_PER_FRONTEND, MAX_FRONTENDS, MAX_POOL_MEMBERS, MAX_PRIVATE_LINKS, MAX_RULES_PER_NIC,
    },
    problem::Problem,
    settings::{ConfigurationId, LbId},
    spec::ServiceSpec,
};

pub(super) fn choose(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    spec: &ServiceSpec,
    addresses: &[ResolvedAddress<'_>],
    predecessors: &[Name],
    allocations: &Allocations<'_>,
) -> Result<LbId, Problem> {
    let azure = inputs.azure;
    let current = current_configurations(inputs, record, spec, addresses);
    let candidates = candidates(&inputs.settings.options.multiple, &record.parsed.service, spec, &current)?;
    let of_its_kind = |configuration: &ConfigurationId| LbId { configuration: *configuration, internal: spec.internal };

    let bound_by = |address| bound_to(inputs, record, address, addresses, predecessors, allocations);
    let mut bound: Vec<_> = addresses.iter().filter_map(bound_by).collect();
    bound.dedup();
    match bound[..] {
        [lb] if candidates.contains(&lb.configuration) && lb.internal == spec.internal => return Ok(lb),
        [.., lb] => return Err(why_bound(inputs, record, lb, addresses, predecessors)),
        [] => {}
    }
    if let Some(configuration) = current.iter().find(|configuration| candidates.contains(configuration)) {
        return Ok(of_its_kind(configuration));
    }
    let rule_count: usize = spec.families.iter().map(|family| family.rules.len()).sum();
    let emptiest = |lb: &LbId| {
        let load = load(inputs, allocations, *lb);
        let is_full =
            load.rules + rule_count > MAX_RULES_PER_NIC || load.frontends + spec.families.len() > MAX_FRONTENDS;
        let index = azure.load_balancer(*lb);
        (is_full || index.is_basic(), load.rules > 0, !index.exists(), load.rules)
    };
    candidates.iter().map(of_its_kind).min_by_key(emptiest).ok_or(Problem::NoLoadBalancer)
}

/// Where a Service is, the best sign first. One that turns internal or public stays with its configuration.
fn current_configurations(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    spec: &ServiceSpec,
    addresses: &[ResolvedAddress<'_>],
) -> Vec<ConfigurationId> {
    let with_rules = |internal: bool| {
        let indexes = inputs.azure.load_balancers().iter();
        let of_kind = indexes.filter(move |index| index.lb.internal == internal);
        of_kind.filter(|index| index.has_rules_of(&record.parsed.name_prefix)).map(|index| index.lb)
    };
    let with_frontend = addresses.iter().filter_map(|address| Some(address.existing.as_ref()?.0));
    // A Service that has rules on two load balancers stays on the one that has its address.
    let serving = with_frontend.clone().filter(|lb| with_rules(spec.internal).any(|other| other == *lb));
    // A predecessor's rules still serve the address that a restored Service takes over, and a move would interrupt that.
    let inherited = addresses.iter().filter_map(|address| {
        let (lb, frontend) = address.existing.as_ref()?;
        inputs.azure.load_balancer(*lb).is_frontend_used(frontend).then_some(*lb)
    });
    let in_azure = serving
        .chain(inherited)
        .chain(with_rules(spec.internal))
        .chain(with_frontend)
        .chain(with_rules(!spec.internal));
    in_azure.map(|lb| lb.configuration).chain(record.history.configuration).collect()
}

/// The load balancer that one of a Service's `addresses` ties it to.
fn bound_to(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    address: &ResolvedAddress<'_>,
    addresses: &[ResolvedAddress<'_>],
    predecessors: &[Name],
    allocations: &Allocations<'_>,
) -> Option<LbId> {
    let Some((lb, frontend)) = &address.existing else {
        return allocations.frontends.get(&address.ip()?).map(|(lb, _)| *lb);
    };
    let index = inputs.azure.load_balancer(*lb);
    let parsed = &record.parsed;
    let is_taken_over = |rule: &Rule| is_own_or_inherited(record, predecessors, rule);
    let is_shared = |frontend: &Name| !index.rules_on(frontend).all(is_taken_over);
    // An address can be on one load balancer only, and Azure does not let go of a load balancer's last frontend.
    let has_its_address = |other: &Name| {
        addresses.iter().filter_map(|address| address.existing.as_ref()).any(|(on, name)| on == lb && name == other)
    };
    let leaves_too = |other: &Name| (parsed.is_owner_of(other) || has_its_address(other)) && !is_shared(other);
    let has_last_frontend = || index.frontends().iter().all(|other| other.name == *frontend || leaves_too(&other.name));
    let is_stuck = || has_last_frontend() && must_stay(inputs, index, &parsed.local_pool_names().collect());
    (address.spec.ip_source.is_pinned() || is_shared(frontend) || is_stuck()).then_some(*lb)
}

fn is_own_or_inherited(record: &ServiceRecord, predecessors: &[Name], rule: &Rule) -> bool {
    record.parsed.is_owner_of(&rule.name) || predecessors.iter().any(|prefix| rule.name.starts_with(prefix.as_str()))
}

/// An orphaned rule on the address, or Azure's limit on last frontends, is named as the cause, since no Service shows it.
fn why_bound(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    lb: LbId,
    addresses: &[ResolvedAddress<'_>],
    predecessors: &[Name],
) -> Problem {
    let index = inputs.azure.load_balancer(lb);
    let unpinned = addresses.iter().filter(|address| !address.spec.ip_source.is_pinned());
    let frontends = unpinned.filter_map(|address| address.existing.as_ref()).filter(|(on, _)| *on == lb);
    let is_orphan = |rule: &&Rule| {
        let is_of_predecessor = predecessors.iter().any(|prefix| rule.name.starts_with(prefix.as_str()));
        inputs.services.is_of_gone_service(&rule.name) && !is_of_predecessor
    };
    let is_taken_over = |rule: &Rule| is_own_or_inherited(record, predecessors, rule);
    let has_all_frontends =
        frontends.clone().count() == index.frontends().len() && index.all_rules().all(is_taken_over);
    let own_pools = record.parsed.local_pool_names().collect();
    match frontends.flat_map(|(_, frontend)| index.rules_on(frontend)).find(is_orphan) {
        Some(rule) => Problem::BoundByOrphan(index.name(), rule.name.clone()),
        None if has_all_frontends && must_stay(inputs, index, &own_pools) => Problem::BoundAsLastFrontend(index.name()),
        None => Problem::BoundTo(index.name()),
    }
}

/// The load balancers that a Service's annotation and their selectors allow it to stay on.
pub(crate) fn eligible_load_balancers(
    settings: &Settings,
    service: &Service,
    spec: &ServiceSpec,
) -> Option<Vec<ResourceId>> {
    let references = settings.load_balancer_refs();
    let all: Vec<_> = references.iter().map(|reference| reference.lb.configuration).collect();
    let candidates = candidates(&settings.options.multiple, service, spec, &all).ok()?;
    let eligible = references.iter().filter(|reference| candidates.contains(&reference.lb.configuration));
    Some(eligible.map(|reference| reference.id.clone()).collect())
}

/// The configurations that may take a Service. One that is closed to placement keeps those that are `current` on it.
fn candidates(
    entries: &[LoadBalancerEntry],
    service: &Service,
    spec: &ServiceSpec,
    current: &[ConfigurationId],
) -> Result<Vec<ConfigurationId>, Problem> {
    if entries.is_empty() {
        return Ok(vec![ConfigurationId(0)]);
    }
    let mut selecting = Vec::new();
    let mut without_selector = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let id = ConfigurationId(index);
        let is_named = spec.configurations.iter().any(|name| *name == entry.name.as_str());
        let is_open = entry.allow_service_placement || current.contains(&id);
        if !is_open || !(is_named || spec.configurations.is_empty()) {
            continue;
        }
        match selects(entry, service)? {
            Some(true) => selecting.push(id),
            Some(false) => {}
            None => without_selector.push(id),
        }
    }
    Ok(if selecting.is_empty() { without_selector } else { selecting })
}

/// Whether a configuration's selectors match a Service. `None` if it has none.
fn selects(entry: &LoadBalancerEntry, service: &Service) -> Result<Option<bool>, Problem> {
    let matches = |selector: &LabelSelector, labels: &BTreeMap<String, String>| {
        selector.matches(|key| labels.get(key).map(String::as_str))
    };
    let by_labels = entry.service_label_selector.as_ref().map(|selector| matches(selector, &service.labels));
    if by_labels == Some(false) {
        return Ok(by_labels);
    }
    match (&entry.service_namespace_selector, &service.namespace_labels) {
        (None, _) => Ok(by_labels),
        (Some(selector), _) if selector.is_empty() => Ok(Some(true)),
        (Some(selector), Some(Ok(labels))) => Ok(Some(matches(selector, labels))),
        (Some(_), Some(Err(why))) => Err(Problem::UnknownNamespace(why.clone())),
        (Some(_), None) => Err(Problem::UnknownNamespace("they were not given".into())),
    }
}

/// What a load balancer holds, with what is promised on it.
fn load(inputs: &Inputs<'_>, allocations: &Allocations<'_>, lb: LbId) -> Load {
    let index = inputs.azure.load_balancer(lb);
    let promised = allocations.capacity.promised(lb);
    let links = inputs.azure.private_links.all();
    let links = links.filter(|link| link.properties.frontends.iter().any(|used| used.id.is_within(&index.id)));
    Load {
        frontends: index.frontends().len() + promised.frontends,
        rules: index.rule_count() + promised.rules,
        private_links: links.count() + promised.private_links,
    }
}

/// What a model adds to its load balancer, unless that passes a limit. A Service that asks for no more than it has always fits.
pub(super) fn check_limits(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
) -> Result<Load, Problem> {
    let index = inputs.azure.load_balancer(model.lb);
    if index.is_basic() {
        return Err(Problem::BasicLoadBalancer(index.name()));
    }
    let growth = growth(inputs, record, model, allocations);
    if growth == Load::default() {
        return Ok(growth);
    }
    let before = load(inputs, allocations, model.lb);
    if growth.frontends > 0 {
        check(index, before.frontends + growth.frontends, MAX_FRONTENDS, "frontends")?;
    }
    if growth.private_links > 0 {
        check(index, before.private_links + growth.private_links, MAX_PRIVATE_LINKS, "private link services")?;
    }
    if growth.rules > 0 {
        check_rule_limits(inputs, record, model, allocations, before.rules + growth.rules)?;
    }
    Ok(growth)
}

fn growth(inputs: &Inputs<'_>, record: &ServiceRecord, model: &ServiceModel, allocations: &Allocations<'_>) -> Load {
    let index = inputs.azure.load_balancer(model.lb);
    let prefix = &record.parsed.name_prefix;
    let new_frontends = model.frontends.iter().filter(|frontend| {
        let is_promised = frontend.ip().is_some_and(|ip| allocations.frontends.contains_key(&ip));
        index.frontend(&frontend.name).is_none() && !is_promised
    });
    let wanted_rules: usize = model.frontends.iter().map(|frontend| frontend.rules.len()).sum();
    let replaced_rules: usize = model.predecessors.iter().chain([prefix]).map(|own| index.rules_of(own).count()).sum();
    let new_link =
        model.private_link.iter().filter(|link| link.is_owner && inputs.azure.private_links.get(&link.id).is_none());
    Load {
        frontends: new_frontends.count(),
        rules: wanted_rules.saturating_sub(replaced_rules),
        private_links: new_link.count(),
    }
}

fn check_rule_limits(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    model: &ServiceModel,
    allocations: &Allocations<'_>,
    rule_count: usize,
) -> Result<(), Problem> {
    let Inputs { settings, azure, .. } = inputs;
    let index = azure.load_balancer(model.lb);
    let prefix = &record.parsed.name_prefix;
    // A NIC is behind the public and the internal load balancer at once. Rules that are on their way over count once.
    let mut rules_per_nic = rule_count;
    if settings.has_nic_based_pools() {
        let other = LbId { internal: !model.lb.internal, ..model.lb };
        rules_per_nic += load(inputs, allocations, other).rules - azure.load_balancer(other).rules_of(prefix).count();
    }
    check(index, rules_per_nic, MAX_RULES_PER_NIC, "rules for each node")?;
    for frontend in &model.frontends {
        let members = match &frontend.pool.members {
            PoolMembers::Nodes if !settings.is_multiple() => inputs.nodes.member_count().min(MAX_POOL_MEMBERS),
            PoolMembers::Nodes => index.pool(&frontend.pool.name).map_or(0, |pool| pool.properties.addresses.len()),
            PoolMembers::Endpoints(_) => 0,
        };
        let others = index.rules_on(&frontend.name).filter(|rule| !record.parsed.is_owner_of(&rule.name)).count();
        let on_frontend = members * (frontend.rules.len() + others);
        check(index, on_frontend, MAX_BACKENDS_PER_FRONTEND, "nodes times ports on one address")?;
        check(index, members * rule_count, MAX_BACKENDS, "nodes times rules")?;
    }
    Ok(())
}

fn check(index: &LoadBalancerIndex, count: usize, max: usize, what: &'static str) -> Result<(), Problem> {
    if count > max { Err(Problem::Limit { resource: index.name(), max, what }) } else { Ok(()) }
}
