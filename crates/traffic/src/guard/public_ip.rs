//! Checks writes of a public IP. An address that is deleted is lost for good.

use azure_ccm_arm::{
    Name, ResourceId,
    network::{Allocation, PublicIp, PublicIpProperties},
};

use super::{
    Guard, Refusal, Service, Violation,
    ownership::{
        DNS_LABEL_TAG, RETAIN_FOR_TAG, has_generated_name, is_tagged_for, is_temporary, tag, tagged_services,
        was_made_for,
    },
};
use crate::documents::{address_of, id_of};

fn find<'a>(guard: &Guard<'a>, id: &ResourceId) -> Option<&'a PublicIp> {
    guard.documents.public_ips.iter().copied().find(|public_ip| public_ip.id == *id)
}

/// The Services that publish a public IP or that its tags name. A pin does not count, since any Service can pin any
/// public IP.
fn users<'a>(guard: &Guard<'a>, public_ip: &PublicIp) -> Vec<&'a Service> {
    let address = address_of(public_ip);
    let tagged: Vec<_> = tagged_services(public_ip, &guard.cluster.name).collect();
    let is_user = |service: &&Service| service.publishes(address) || tagged.iter().any(|name| service.name == **name);
    guard.services.iter().copied().filter(is_user).collect()
}

pub(super) fn check_delete(guard: &Guard<'_>, id: &ResourceId) -> Result<(), Refusal> {
    let name = id.name();
    let cluster = &guard.cluster.name;
    let Some(public_ip) = find(guard, id) else {
        return Err(Violation::LacksEvidence.because(format!("public IP {name} has not been read")));
    };
    if !has_generated_name(public_ip, cluster) || tagged_services(public_ip, cluster).next().is_none() {
        return Err(
            Violation::NotOurs.because(format!("the name or the tags of public IP {name} are not the cluster's"))
        );
    }
    let address = address_of(public_ip);
    let users = users(guard, public_ip);
    let is_pruned = guard.evidence.pruned.contains(id);
    for &service in &users {
        let has_had_it =
            service.publishes(address) || address.is_some_and(|address| service.given_up.contains(&address));
        // A new Service of the same name that never had the address is no reason to keep the public IP, once the
        // Service that had the address has given it up.
        let is_relied_on = is_frontend_address_of(guard, public_ip, service) || service.pins(address, Some(id));
        if is_relied_on && guard.needs_public_ip(service, public_ip) {
            return Err(Violation::CutsService.because(format!("public IP {name} is still needed")).harming([service]));
        }
        if service.retains_public_ip && has_had_it && is_tagged_for(public_ip, cluster, service) {
            let detail = format!("public IP {name} is to be retained");
            return Err(Violation::LacksEvidence.because(detail).harming([service]));
        }
    }
    if !is_pruned && tag(public_ip, &RETAIN_FOR_TAG).is_some() {
        let detail = format!("public IP {name} is to be retained for a Service that has left it");
        return Err(Violation::LacksEvidence.because(detail).harming(users));
    }
    let lets_go = |service: &&Service| {
        let has_moved_on =
            address.is_none_or(|address| service.published.contains(&address) || service.given_up.contains(&address));
        is_tagged_for(public_ip, cluster, service)
            && (service.is_deleting() || (service.is_active() && (has_moved_on || is_temporary(public_ip))))
    };
    if !is_pruned && !users.iter().any(lets_go) {
        let detail = format!("no Service was seen to give up public IP {name}");
        return Err(Violation::LacksEvidence.because(detail).harming(users));
    }
    Ok(())
}

/// Whether a Service publishes a public IP as its own. A frozen Service's annotations may no longer say which of its addresses
/// are additional ones, so there Azure has to show it.
fn is_frontend_address_of(guard: &Guard<'_>, public_ip: &PublicIp, service: &Service) -> bool {
    let cluster = &guard.cluster.name;
    let mut frontends = guard.load_balancers().iter().flat_map(|load_balancer| load_balancer.frontends());
    service.publishes(address_of(public_ip))
        && (service.is_active()
            || is_tagged_for(public_ip, cluster, service)
            || was_made_for(public_ip, cluster, service)
            || frontends.any(|frontend| frontend.public_ip_id() == Some(&public_ip.id)))
}

pub(super) fn check_put(guard: &Guard<'_>, id: &ResourceId, written: &PublicIp) -> Result<(), Refusal> {
    let Some(held) = find(guard, id) else { return Ok(()) };
    let name = id.name();
    let is_managed = tagged_services(held, &guard.cluster.name).next().is_some();
    if !is_managed && !differs_only_in_dns(held, written) {
        return Err(Violation::NotOurs.because(format!("public IP {name} is not the cluster's")));
    }
    let keeps_address = held.properties.version == written.properties.version
        && id_of(&held.properties.prefix) == id_of(&written.properties.prefix)
        && (held.properties.allocation != Allocation::Static || written.properties.allocation == Allocation::Static);
    if !keeps_address {
        let detail = format!("public IP {name} would not keep its address");
        return Err(Violation::CutsService.because(detail).harming(users(guard, held)));
    }
    if dns_label(held) == dns_label(written) {
        return Ok(());
    }
    check_dns_label(guard, held, &dns_label(written), is_managed)
}

fn dns_label(public_ip: &PublicIp) -> Name {
    public_ip.properties.dns.as_ref().map(|dns| dns.label.clone()).unwrap_or_default()
}

/// The DNS label is all that a Service may set on a user's own public IP.
fn differs_only_in_dns(held: &PublicIp, written: &PublicIp) -> bool {
    let properties = |public_ip: &PublicIp| PublicIpProperties { dns: None, ..public_ip.properties.clone() };
    let tags = |public_ip: &PublicIp| {
        let mut tags = public_ip.tags.clone();
        tags.retain(|key, _| !DNS_LABEL_TAG.contains(&key.as_str()));
        tags
    };
    properties(held) == properties(written) && tags(held) == tags(written) && held.sku == written.sku
}

fn check_dns_label(guard: &Guard<'_>, held: &PublicIp, label: &Name, is_managed: bool) -> Result<(), Refusal> {
    let old_label = dns_label(held);
    let claimants = guard.claimants(address_of(held), Some(held));
    let is_asked = claimants.iter().any(|service| service.is_active() && service.dns_label.as_ref() == Some(label));
    let holder = tag(held, &DNS_LABEL_TAG);
    let loses_label = |service: &&Service| {
        let is_holder = holder.map_or(!is_asked, |holder| service.name == *holder);
        is_holder
            && old_label != ""
            && service.dns_label.as_ref() == Some(&old_label)
            && service.publishes(address_of(held))
            && guard.needs_public_ip(service, held)
    };
    let detail = format!("the DNS label of public IP {} would change from {old_label:?} to {label:?}", held.name);
    if let Some(service) = claimants.iter().copied().find(loses_label) {
        return Err(Violation::CutsService.because(detail).harming([service]));
    }
    // A label that moves to a Service's new address is taken off the old one first.
    let is_moving = *label == "" && claimants.iter().any(|service| service.dns_label.as_ref() == Some(&old_label));
    if is_asked || is_moving || (is_managed && *label == "") {
        return Ok(());
    }
    Err(Violation::NotOurs.because(format!("{detail}, which no Service asks for")).harming(claimants))
}
