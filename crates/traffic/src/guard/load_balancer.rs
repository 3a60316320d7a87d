//! Checks writes of a whole load balancer.

use std::collections::{HashMap, HashSet};

use azure_ccm_arm::{
    Child, Name, ResourceId,
    network::{Family, LoadBalancer, NetworkSku, Rule},
};

use super::{
    Gateway, Guard, Refusal, Service, Violation, backend_pool,
    index::{Owner, Route},
    needs::{asks_for, carries},
    nsg,
    ownership::{is_cluster_pool, is_generated_probe, is_local_pool, is_tagged_for, was_made_for, was_retained_from},
};
use crate::documents::{
    ResolvedFrontend, ResolvedLoadBalancer, backend_port, frontend_port, has_floating_ip, id_of, pool_name,
};

pub(super) fn check_put(guard: &Guard<'_>, id: &ResourceId, document: &LoadBalancer) -> Result<(), Refusal> {
    guard.require_our_load_balancer(id)?;
    let absent = LoadBalancer::default();
    let resolved_absent = ResolvedLoadBalancer::new(&absent, guard.public_ips());
    let before = guard.load_balancer(id).unwrap_or(&resolved_absent);
    let after = ResolvedLoadBalancer::new(document, guard.public_ips());
    let change = Change { guard, id, before, after: &after };

    change.check_losses()?;
    let probes = before.document.properties.probes.iter().filter(|probe| !is_generated_probe(&probe.name));
    require_unchanged("probe", probes, &document.properties.probes)?;
    for pool in &before.document.properties.pools {
        if let Some(written) = after.pool(&pool.name) {
            backend_pool::check_members(guard, id, pool, written)?;
        }
    }
    change.check_gateways()?;
    change.check_gains()
}

pub(super) fn check_delete(guard: &Guard<'_>, id: &ResourceId) -> Result<(), Refusal> {
    guard.require_our_load_balancer(id)?;
    let Some(before) = guard.load_balancer(id) else {
        return Err(Violation::LacksEvidence.because(format!("load balancer {} has not been read", id.name())));
    };
    if before.document.sku.is(NetworkSku::Basic) {
        return Err(Violation::NotOurs.because(format!("load balancer {} is of the Basic SKU", id.name())));
    }
    let absent = LoadBalancer::default();
    let after = ResolvedLoadBalancer::new(&absent, guard.public_ips());
    Change { guard, id, before, after: &after }.check_losses()
}

fn require_unchanged<'p, P: PartialEq + 'p>(
    kind: &str,
    parts: impl IntoIterator<Item = &'p Child<P>>,
    written: &[Child<P>],
) -> Result<(), Refusal> {
    let mut by_name = None;
    for part in parts {
        let by_name = by_name.get_or_insert_with(|| by_name_of(written));
        if by_name.get(&part.name).is_none_or(|written| written.properties != part.properties) {
            return Err(Violation::NotOurs.because(format!("{kind} {} would be changed or removed", part.name)));
        }
    }
    Ok(())
}

fn by_name_of<P>(parts: &[Child<P>]) -> HashMap<&Name, &Child<P>> {
    parts.iter().map(|part| (&part.name, part)).collect()
}

fn describe(frontend: &ResolvedFrontend<'_>, rule: &Rule) -> String {
    let address = frontend.address.map_or_else(|| frontend.document.name.to_string(), |address| address.to_string());
    match frontend_port(rule) {
        Some(port) => format!("{address} {}/{port}", rule.properties.protocol),
        None => format!("every port of {address}"),
    }
}

/// One load balancer, as it is and as it would be.
struct Change<'c, 'a> {
    guard: &'c Guard<'a>,
    id: &'c ResourceId,
    before: &'c ResolvedLoadBalancer<'c>,
    after: &'c ResolvedLoadBalancer<'c>,
}

impl Change<'_, '_> {
    fn check_losses(&self) -> Result<(), Refusal> {
        let held = &self.before.document.properties;
        let written = &self.after.document.properties;
        let is_foreign = |name: &Name| matches!(self.guard.owner(name), Owner::Foreign);
        require_unchanged("rule", held.rules.iter().filter(|rule| is_foreign(&rule.name)), &written.rules)?;
        require_unchanged("inbound NAT rule", &held.nat_rules, &written.nat_rules)?;
        require_unchanged("inbound NAT pool", &held.nat_pools, &written.nat_pools)?;
        require_unchanged("outbound rule", &held.outbound_rules, &written.outbound_rules)?;

        let mut by_port = HashMap::<_, Vec<_>>::new();
        for rule in self.after.rules() {
            by_port.entry(frontend_port(rule)).or_default().push(rule);
        }
        let by_name = by_name_of(&written.rules);
        for route in self.guard.routes().iter().filter(|route| route.load_balancer == self.id) {
            let continues = |rule: &&Rule| self.continues(route, rule);
            let mut on_same_port = by_port.get(&frontend_port(route.rule)).into_iter().flatten();
            if !by_name.get(&route.rule.name).is_some_and(continues) && !on_same_port.any(continues) {
                self.check_lost_route(route)?;
            }
        }
        self.check_lost_frontends()?;
        for pool in held.pools.iter().filter(|pool| self.after.pool(&pool.name).is_none()) {
            backend_pool::check_removal(self.guard, self.id, pool)?;
        }
        Ok(())
    }

    /// Whether a written rule goes on carrying the traffic of `route`, for the same Service or for its successor.
    fn continues(&self, route: &Route<'_>, written: &Rule) -> bool {
        let is_same_port = frontend_port(written) == frontend_port(route.rule)
            && written.properties.protocol == route.rule.properties.protocol;
        let is_same_address =
            self.after.frontend_of(written).is_some_and(|frontend| route.frontend.is_continued_by(&frontend));
        let keeps_pool = self.after.pool_of(written).is_some() || self.before.pool_of(route.rule).is_none();
        let is_same_owner = || match (route.owner, self.guard.owner(&written.name)) {
            (Owner::Service(old), Owner::Service(new)) => old.uid == new.uid,
            (Owner::Orphan, Owner::Service(new)) => {
                self.guard.claimants_of(&route.frontend).iter().any(|claimant| claimant.uid == new.uid)
            }
            _ => false,
        };
        is_same_port && is_same_address && keeps_pool && (written.name == route.rule.name || is_same_owner())
    }

    fn check_lost_route(&self, route: &Route<'_>) -> Result<(), Refusal> {
        if !self.guard.is_needed(route) {
            return Ok(());
        }
        let detail =
            format!("rule {} would no longer serve {}", route.rule.name, describe(&route.frontend, route.rule));
        Err(match route.owner {
            Owner::Service(service) => Violation::CutsService.because(detail).harming([service]),
            Owner::Foreign => Violation::NotOurs.because(detail),
            Owner::Orphan => match self.guard.claimants_of(&route.frontend) {
                successors if successors.is_empty() => Violation::LacksEvidence.because(detail),
                successors => Violation::CutsService.because(detail).harming(successors),
            },
        })
    }

    /// A frontend with a generated name and no rules carries nothing, but it can hold a Service's address.
    fn check_lost_frontends(&self) -> Result<(), Refusal> {
        let held = &self.before.document.properties;
        let foreign_rules = held.nat_rules.iter().chain(&held.nat_pools).chain(&held.outbound_rules);
        let references =
            foreign_rules.flat_map(|rule| rule.properties.frontend.iter().chain(&rule.properties.frontends));
        let used_by_others: HashSet<_> = references.map(|reference| reference.id.name()).collect();
        for frontend in self.before.frontends() {
            let name = &frontend.document.name;
            if self.after.frontend(name).is_some_and(|written| frontend.is_continued_by(&written)) {
                continue;
            }
            let detail = format!("frontend {name} would lose its address");
            match self.guard.owner(name) {
                Owner::Foreign => return Err(Violation::NotOurs.because(detail)),
                _ if used_by_others.contains(name) => return Err(Violation::NotOurs.because(detail)),
                Owner::Service(service)
                    if service.publishes(frontend.address)
                        && self.guard.needs_frontend(service, self.id, &frontend)
                        && (frontend.is_internal() || service.ports.iter().all(|port| !port.has_rule))
                        && !self.after.frontends().any(|written| frontend.is_continued_by(&written)) =>
                {
                    return Err(Violation::CutsService.because(detail).harming([service]));
                }
                Owner::Service(_) | Owner::Orphan => {}
            }
        }
        Ok(())
    }

    /// A gateway is a firewall, so only a Service on the frontend may have it removed or changed.
    fn check_gateways(&self) -> Result<(), Refusal> {
        for frontend in self.before.frontends() {
            let Some(held) = id_of(&frontend.document.properties.gateway) else { continue };
            let Some(written) = self.after.frontends().find(|written| frontend.is_continued_by(written)) else {
                continue;
            };
            let asked = match id_of(&written.document.properties.gateway) {
                Some(gateway) if gateway == held => continue,
                Some(gateway) => Gateway::Chained(gateway.clone()),
                None => Gateway::Unchained,
            };
            let services = self.guard.claimants_of(&frontend);
            if !services.iter().any(|service| service.is_active() && service.gateway == asked) {
                let detail = format!("frontend {} would no longer pass gateway {held}", frontend.document.name);
                return Err(Violation::AdmitsSource.because(detail).harming(services));
            }
        }
        Ok(())
    }

    fn check_gains(&self) -> Result<(), Refusal> {
        let by_name = by_name_of(self.before.rules());
        let mut new_paths = Vec::new();
        for rule in self.after.rules() {
            let Some(frontend) = self.after.frontend_of(rule) else { continue };
            let held = by_name.get(&rule.name).copied().filter(|held| {
                let held_frontend = self.before.frontend_of(held);
                frontend_port(held) == frontend_port(rule)
                    && held.properties.protocol == rule.properties.protocol
                    && held_frontend.is_some_and(|held| held.is_continued_by(&frontend))
            });
            let has_same_backend = |held: &Rule| {
                backend_port(held) == backend_port(rule)
                    && has_floating_ip(held) == has_floating_ip(rule)
                    && pool_name(held) == pool_name(rule)
            };
            if held.is_some_and(has_same_backend) {
                continue;
            }
            let refuse = |violation: Violation, why: &str| {
                violation.because(format!("rule {} for {} {why}", rule.name, describe(&frontend, rule)))
            };
            let Owner::Service(service) = self.guard.owner(&rule.name) else {
                return Err(refuse(Violation::AdmitsSource, "is for no Service"));
            };
            if held.is_none()
                && let Err(why) = self.may_listen(service, &frontend, rule)
            {
                return Err(refuse(Violation::AdmitsSource, why).harming([service]));
            }
            if held.is_none_or(|held| {
                backend_port(held) != backend_port(rule) || has_floating_ip(held) != has_floating_ip(rule)
            }) {
                let pool = self.before.pool_of(rule);
                new_paths.push(nsg::NewPath { service, frontend, rule, pool });
            }
            if !self.leads_to(service, &frontend, rule) {
                return Err(refuse(Violation::CutsService, "does not lead to its Service").harming([service]));
            }
        }
        nsg::check_new_paths(self.guard, &new_paths)
    }

    /// Whether a Service may newly be served at a frontend, or else why not.
    fn may_listen(&self, service: &Service, frontend: &ResolvedFrontend<'_>, rule: &Rule) -> Result<(), &'static str> {
        if !service.is_active() || !asks_for(service, rule) {
            return Err("was not asked for");
        }
        if service.internal != frontend.is_internal() {
            return Err(if service.internal {
                "is public, for an internal Service"
            } else {
                "is internal, for a public Service"
            });
        }
        if let Gateway::Chained(gateway) = &service.gateway
            && !service.internal
            && id_of(&frontend.document.properties.gateway) != Some(gateway)
        {
            return Err("does not pass the Service's gateway");
        }
        let cluster = &self.guard.cluster.name;
        let is_entitled = frontend.public_ip.is_none_or(|public_ip| {
            service.pins(frontend.address, Some(&public_ip.id))
                || service.publishes(frontend.address)
                || was_made_for(public_ip, cluster, service)
                || is_tagged_for(public_ip, cluster, service)
                || was_retained_from(public_ip, cluster, service)
        });
        if is_entitled { Ok(()) } else { Err("is on an address that is not the Service's") }
    }

    /// Whether kube-proxy would hand the rule's packets to the Service.
    fn leads_to(&self, service: &Service, frontend: &ResolvedFrontend<'_>, rule: &Rule) -> bool {
        let has_right_pool = pool_name(rule)
            .is_some_and(|pool| is_cluster_pool(&pool, &self.guard.cluster.name) || is_local_pool(&pool, service));
        if frontend_port(rule).is_none() {
            return has_right_pool;
        }
        // Azure has no floating IP for internal IPv6.
        let is_internal_v6 = frontend.is_internal() && frontend.family() == Some(Family::V6);
        let mut ports = service.ports.iter().filter(|port| carries(rule, port));
        let has_right_port = if has_floating_ip(rule) {
            !service.disables_floating_ip && backend_port(rule) == frontend_port(rule)
        } else {
            (service.disables_floating_ip || is_internal_v6) && ports.any(|port| port.node_port == backend_port(rule))
        };
        has_right_pool && has_right_port
    }
}
