//! Whether a Service still needs an address or a rule that it has, or has asked for a change that takes it away.

use std::collections::BTreeSet;

use azure_ccm_arm::{
    ResourceId,
    network::{Family, PublicIp, Rule},
};

use super::{
    Guard, PoolType, Port, Service, ServiceState,
    index::{Owner, Route},
    ownership::{
        has_generated_name, is_named_after, is_tagged_for, name_prefix, retained_from, shares_prefix, tagged_services,
        was_made_for,
    },
};
use crate::documents::{ResolvedFrontend, address_of, frontend_port, id_of};

/// Whether a load-balancing rule takes the connections to one of a Service's ports.
pub(super) fn carries(rule: &Rule, port: &Port) -> bool {
    frontend_port(rule).is_none_or(|number| number == port.port && rule.properties.protocol == port.protocol)
}

/// Whether a Service asks for a rule with this protocol and port.
pub(super) fn asks_for(service: &Service, rule: &Rule) -> bool {
    match frontend_port(rule) {
        None => service.ha_ports,
        Some(_) => !service.ha_ports && service.ports.iter().any(|port| port.has_rule && carries(rule, port)),
    }
}

fn family_of(public_ip: &PublicIp) -> Family {
    Family::from_version(&public_ip.properties.version)
}

/// Whether a public IP has those settings of a Service that Azure cannot change in place.
fn has_settings_of(public_ip: &PublicIp, service: &Service) -> bool {
    let has_ip_tags = service.ip_tags.as_ref().is_none_or(|asked| {
        let held: BTreeSet<_> = public_ip.properties.ip_tags.iter().map(|tag| (&tag.kind, &tag.tag)).collect();
        held == asked.iter().map(|(kind, tag)| (kind, tag)).collect()
    });
    has_prefix_and_group_of(public_ip, service) && has_ip_tags
}

fn has_prefix_and_group_of(public_ip: &PublicIp, service: &Service) -> bool {
    let prefix = service.public_ip_prefixes.iter().find(|(family, _)| *family == family_of(public_ip));
    let has_prefix = id_of(&public_ip.properties.prefix) == prefix.map(|(_, id)| id);
    let is_in_group = service.public_ip_group.is_none() || service.public_ip_group == public_ip.id.group();
    has_prefix && is_in_group
}

impl<'a> Guard<'a> {
    /// Whether the traffic of a rule has to go on. `Owner::Foreign` rules and orphans that nobody takes over always do.
    pub(super) fn is_needed(&self, route: &Route<'_>) -> bool {
        match route.owner {
            Owner::Service(service) => self.needs_route(service, route),
            Owner::Foreign => true,
            Owner::Orphan if self.is_pruned(route) || self.goes_with_successor(route) => false,
            Owner::Orphan => self.claimants_of(&route.frontend).iter().all(|service| self.needs_route(service, route)),
        }
    }

    /// A public IP is named after the Service that made it and tagged with that Service's name. So it ties all of a
    /// predecessor's rules to a successor that is being deleted, also those on other addresses.
    fn goes_with_successor(&self, route: &Route<'_>) -> bool {
        let cluster = &self.cluster.name;
        let is_gone_for_good = |name: &str| {
            let services = self.services_named(name);
            !services.is_empty() && services.iter().all(|service| service.is_deleting())
        };
        let mut made_for_it =
            self.documents.public_ips.iter().filter(|ip| shares_prefix(ip, cluster, &route.rule.name));
        made_for_it.any(|public_ip| {
            let first_user = tagged_services(public_ip, cluster).next();
            first_user.or_else(|| retained_from(public_ip)).is_some_and(is_gone_for_good)
        })
    }

    pub(super) fn needs_route(&self, service: &Service, route: &Route<'_>) -> bool {
        if !service.is_active() {
            return service.state == ServiceState::Frozen;
        }
        asks_for(service, route.rule) && self.needs_frontend(service, route.load_balancer, &route.frontend)
    }

    /// For a Service that is on the frontend, or takes it over.
    pub(super) fn needs_frontend(
        &self,
        service: &Service,
        load_balancer: &ResourceId,
        frontend: &ResolvedFrontend<'_>,
    ) -> bool {
        if !service.is_active() {
            return service.state == ServiceState::Frozen;
        }
        let needs_address = match frontend.public_ip {
            Some(public_ip) => self.needs_public_ip(service, public_ip),
            None if frontend.is_internal() => needs_private_address(service, frontend),
            // The frontend's public IP has not been read, or has been deleted.
            None => !service.internal && service.pins(None, frontend.public_ip_id()),
        };
        needs_address && !self.may_move_off(service, load_balancer, frontend)
    }

    /// For a Service that uses the public IP, or takes it over. The Service needs its old public IP until the new one
    /// exists.
    pub(super) fn needs_public_ip(&self, service: &Service, public_ip: &PublicIp) -> bool {
        if !service.is_active() {
            return service.state == ServiceState::Frozen;
        }
        let family = family_of(public_ip);
        let address = address_of(public_ip);
        if service.internal || !service.families.contains(&family) {
            return false;
        }
        if service.pins(address, Some(&public_ip.id)) {
            return true;
        }
        let is_published = service.publishes(address);
        if !is_published && service.published_frontends().any(|published| Family::of(published) == family) {
            return false;
        }
        if self.pinned_public_ip(service, family).is_some() {
            return false;
        }
        let cluster = &self.cluster.name;
        let pins_missing_address = service.pinned_addresses.iter().any(|pinned| Family::of(*pinned) == family)
            || service.pinned_public_ips.iter().any(|id| !self.public_ips().contains_key(id));
        let is_own = was_made_for(public_ip, cluster, service);
        let is_inherited = has_generated_name(public_ip, cluster)
            && is_tagged_for(public_ip, cluster, service)
            && tagged_services(public_ip, cluster).count() == 1;
        if !is_own && !is_inherited {
            // The Service has removed or changed its pin.
            return is_published && pins_missing_address;
        }
        if is_own && is_published && has_settings_of(public_ip, service) {
            return true;
        }
        let is_replacement = |other: &&PublicIp| {
            if other.id == public_ip.id || family_of(other) != family || address_of(other).is_none() {
                return false;
            }
            if was_made_for(other, cluster, service) {
                return has_settings_of(other, service);
            }
            // A Service takes over its predecessor's public IP with the IP tags that it has.
            is_tagged_for(other, cluster, service) && has_prefix_and_group_of(other, service)
        };
        !self.documents.public_ips.iter().any(is_replacement)
    }

    /// The public IP of a family that a Service pins, if that exists.
    pub(super) fn pinned_public_ip(&self, service: &Service, family: Family) -> Option<&'a PublicIp> {
        let by_name = service.pinned_public_ips.iter().filter_map(|id| self.public_ips().get(id).copied());
        let by_address = service.pinned_addresses.iter().filter_map(|address| self.public_ip_at(*address));
        by_name.chain(by_address).find(|public_ip| family_of(public_ip) == family)
    }

    /// An address can be on one load balancer only, so a Service that moves loses its path for a moment.
    fn may_move_off(&self, service: &Service, load_balancer: &ResourceId, frontend: &ResolvedFrontend<'_>) -> bool {
        if service.eligible_load_balancers.as_ref().is_some_and(|eligible| !eligible.contains(load_balancer)) {
            return true;
        }
        if self.cluster.pool_type != PoolType::IpOnSeveralLoadBalancers {
            return false;
        }
        // All families of a Service are on one load balancer, so a pin of one family can move the other.
        let prefix = name_prefix(&service.uid);
        let draws_service = |other: ResolvedFrontend<'_>| {
            other.is_internal() == frontend.is_internal()
                && (other.document.name.starts_with(prefix.as_str())
                    || service.pins(other.address, other.public_ip_id()))
        };
        let mut others = self.load_balancers().iter().filter(|other| other.document.id != *load_balancer);
        others.any(|other| other.frontends().any(draws_service))
    }
}

fn needs_private_address(service: &Service, frontend: &ResolvedFrontend<'_>) -> bool {
    let Some(address) = frontend.address else { return false };
    let family = Family::of(address);
    if !service.internal || !service.families.contains(&family) {
        return false;
    }
    let name = &frontend.document.name;
    let subnet = id_of(&frontend.document.properties.subnet).map(ResourceId::name);
    if let Some(pinned) = service.pinned_addresses.iter().find(|pinned| Family::of(**pinned) == family) {
        return *pinned == address;
    }
    let is_in_asked_subnet = match &service.subnet {
        Some(asked) => subnet.as_ref() == Some(asked),
        // The subnet is in the frontend's name only if an annotation named it.
        None => *name == name_prefix(&service.uid) || *name == *format!("{}-IPv6", name_prefix(&service.uid)),
    };
    is_named_after(name, service) && is_in_asked_subnet && service.publishes(Some(address))
}
