//! A Service that is made anew under its namespace and name, as by a restore from a backup, has a new UID. It takes over
//! what its predecessor left, so that it keeps its address.

use std::cmp::Reverse;

use azure_ccm_arm::{
    Name,
    network::{Family, PublicIp, Rule},
};

use super::{FrontendAddress, ResolvedAddress};
use crate::{
    actual::{FrontendIp, LoadBalancerIndex, address_of, is_forwarded_port},
    evidence::{is_named_after, managed_for},
    history::ServiceRecord,
    inputs::Inputs,
    names,
    spec::{FamilySpec, FrontendIpSource, PublicIpSource},
};

/// The public IP that was made for an earlier Service of this name, if the Service asks for one like it.
pub(super) fn inherited_public_ip<'a>(
    inputs: &Inputs<'a>,
    record: &ServiceRecord,
    family: Family,
) -> Option<&'a PublicIp> {
    let ServiceRecord { parsed, history } = record;
    let wanted = parsed.spec.as_ref().ok()?.families.iter().find(|wanted| wanted.family == family)?;
    let FrontendIpSource::Public(PublicIpSource::Managed { ip_prefix, .. }) = &wanted.ip_source else { return None };
    let is_candidate = |public_ip: &&PublicIp| {
        let made_for = names::prefix_in_public_ip(&public_ip.name, &inputs.settings.cluster);
        // A Service that was seen to drop its pin on the address has given it up.
        let was_pinned = history.recent.pinned.contains(&FrontendIp::Public(public_ip.id.clone()));
        made_for.is_some_and(|prefix| inputs.services.with_prefix_starting_with(&prefix).is_none())
            && (!was_pinned || history.managed_public_ips.contains(&public_ip.id))
            && Family::from_version(&public_ip.properties.version) == family
            && public_ip.id.group().as_ref() == Some(&parsed.refs.public_ip_group)
            && public_ip.properties.prefix.as_ref().map(|prefix| &prefix.id) == ip_prefix.as_ref()
            && inputs.azure.outside_user(public_ip).is_none()
    };
    let has_best_claim = |public_ip: &&PublicIp| {
        let Some(services) = managed_for(inputs.settings, public_ip) else { return false };
        // The tag names first the Service that the address was made for. The others came by pinning it.
        let is_held_unpinned_by = |key: &Name| {
            let mut others =
                inputs.services.with_key(key).map(|other| &other.parsed).filter(|other| !other.is_deleting());
            others.any(|other| {
                // A restored Service has no status yet.
                let may_have_it = other.has_published(address_of(public_ip)) || !other.is_published();
                may_have_it && other.managed_ids().next().is_some()
            })
        };
        services.first().is_some_and(|first| {
            *first == parsed.key || (parsed.has_published(address_of(public_ip)) && !is_held_unpinned_by(first))
        })
    };
    let served_by = |public_ip: &PublicIp| {
        let (index, frontend) = inputs.azure.frontend_with_public_ip(&public_ip.id)?;
        index.is_frontend_used(&frontend.name).then_some(index.lb)
    };
    // An earlier predecessor may have left one too, so the one that is most in use comes first. One that was moving may have
    // been served by two load balancers, and the addresses of both families must then come from the same.
    let disuse = |public_ip: &&PublicIp| {
        let lb = served_by(public_ip);
        let is_beside_it = |other: &&PublicIp| lb.is_some() && served_by(other) == lb;
        let served_there = inputs.azure.public_ips.tagged_with(&parsed.key).filter(is_beside_it).count();
        let frontend = inputs.azure.frontend_with_public_ip(&public_ip.id);
        let has_own_rules = frontend.is_some_and(|(index, on)| index.is_used_by(&on.name, &parsed.name_prefix));
        let address = address_of(public_ip);
        // On its way to another load balancer, the address has no rule. Its NSG entries show its use after a restart too.
        let was_chosen = history.managed_public_ips.contains(&public_ip.id);
        let has_entries = address.is_some_and(|address| inputs.azure.has_nsg_entries_for(address));
        let use_by_service = (parsed.has_published(address), has_own_rules, was_chosen);
        (Reverse(use_by_service), Reverse(served_there), lb, !has_entries, frontend.is_none())
    };
    let managed = inputs.azure.public_ips.tagged_with(&parsed.key).filter(has_best_claim);
    let retained = inputs.azure.public_ips.retained_from(&parsed.key);
    let returned_to = retained.filter(|public_ip| has_returned_to(inputs, record, wanted, public_ip));
    managed.chain(returned_to).filter(is_candidate).min_by_key(disuse)
}

/// A Service that has retained its public IP can return to it without a pin, since it has the generated name. Only the use of
/// that public IP shows whether the Service or its predecessor has.
fn has_returned_to(inputs: &Inputs<'_>, record: &ServiceRecord, wanted: &FamilySpec, public_ip: &PublicIp) -> bool {
    let ServiceRecord { parsed, history } = record;
    if parsed.has_published(address_of(public_ip)) || history.managed_public_ips.contains(&public_ip.id) {
        return true;
    }
    let Some((index, frontend)) = inputs.azure.frontend_with_public_ip(&public_ip.id) else { return false };
    let has_port_of = |other: &ServiceRecord, rule: &Rule| other.parsed.asks_for_port_of(rule, wanted.family);
    // A Service that pins the address may have had any of the rules, unless it has found its predecessor's.
    let may_be_of_neighbour = |rule: &Rule| {
        let rules = || index.rules_on(&frontend.name);
        let finds_its_rule = |other: &ServiceRecord| {
            rules().any(|left| inputs.services.is_of_gone_service(&left.name) && has_port_of(other, left))
        };
        // One that is served has replaced its predecessor's rules, unless it came back with other ports. That is taken to
        // be so if the rule's Service made the frontend: a Service that pins a retained public IP has to make one.
        let made_the_frontend = names::prefix_in(&rule.name) == names::prefix_in(&frontend.name);
        let has_replaced_its_rules =
            |other: &ServiceRecord| !made_the_frontend && rules().any(|own| other.parsed.is_owner_of(&own.name));
        let mut neighbours = inputs.services.pinning(public_ip);
        neighbours.any(|other| has_port_of(other, rule) || !(finds_its_rule(other) || has_replaced_its_rules(other)))
    };
    let is_of_predecessor = |rule: &Rule| {
        let is_of_maker = is_named_after(inputs.settings, &public_ip.name, &rule.name);
        let has_port = wanted.rules.iter().any(|wanted| is_forwarded_port(rule, wanted.protocol, wanted.frontend_port));
        is_of_maker || (has_port && inputs.services.is_of_gone_service(&rule.name) && !may_be_of_neighbour(rule))
    };
    index.rules_on(&frontend.name).any(|rule| parsed.is_owner_of(&rule.name) || is_of_predecessor(rule))
}

/// Whether a managed public IP's tag names this Service first. The rules that its maker has on it are otherwise another's.
pub(crate) fn is_first_user(inputs: &Inputs<'_>, record: &ServiceRecord, public_ip: &PublicIp) -> bool {
    managed_for(inputs.settings, public_ip).is_some_and(|services| services.first() == Some(&record.parsed.key))
}

/// Whether the Service that a public IP is named after had this Service's name.
pub(crate) fn was_made_for_namesake(inputs: &Inputs<'_>, record: &ServiceRecord, public_ip: &PublicIp) -> bool {
    let mut retained = inputs.azure.public_ips.retained_from(&record.parsed.key);
    is_first_user(inputs, record, public_ip) || retained.any(|retained| retained.id == public_ip.id)
}

/// The name prefixes of the Services that made the public IPs which a Service would inherit.
pub(crate) fn predecessors_by_public_ip(inputs: &Inputs<'_>, record: &ServiceRecord) -> Vec<Name> {
    let inherited = record.parsed.managed_ids().filter_map(|(family, _)| inherited_public_ip(inputs, record, family));
    let frontends =
        inherited.filter(|public_ip| was_made_for_namesake(inputs, record, public_ip)).filter_map(|public_ip| {
            let (index, frontend) = inputs.azure.frontend_with_public_ip(&public_ip.id)?;
            let parts = index.rules_on(&frontend.name).map(|rule| &rule.name).chain([&frontend.name]);
            let mut prefixes = parts.filter_map(names::prefix_in);
            prefixes.find(|prefix| is_named_after(inputs.settings, &public_ip.name, prefix))
        });
    frontends.collect()
}

/// The name prefixes of the Services that are gone, and whose rules on these addresses the Service takes over.
pub(super) fn predecessors(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    addresses: &[ResolvedAddress<'_>],
) -> Vec<Name> {
    let mut predecessors = Vec::new();
    for address in addresses {
        let Some((lb, frontend)) = &address.existing else { continue };
        let index = inputs.azure.load_balancer(*lb);
        let public_ip = match &address.source {
            FrontendAddress::Public(model) => inputs.azure.public_ips.get(&model.id),
            FrontendAddress::Private(_) => None,
        };
        // Only a managed public IP says by name whose it is, as far as its tag has room. Otherwise the same port is the tie.
        let key = &record.parsed.key;
        let services = public_ip.and_then(|public_ip| managed_for(inputs.settings, public_ip));
        let tagged_instead = services.as_deref().filter(|services| !services.contains(key));
        let is_its_alone =
            !address.spec.ip_source.is_pinned() && services.as_ref().is_some_and(|services| *services == [key.clone()]);
        for rule in index.rules_on(frontend) {
            let Some(prefix) = names::prefix_in(&rule.name) else { continue };
            if inputs.services.with_prefix(&prefix).is_some() || predecessors.contains(&prefix) {
                continue;
            }
            let mut wanted = address.spec.rules.iter();
            let has_wanted_port = wanted.any(|wanted| is_forwarded_port(rule, wanted.protocol, wanted.frontend_port));
            let is_makers =
                public_ip.is_some_and(|public_ip| is_named_after(inputs.settings, &public_ip.name, &prefix));
            let made_the_address = is_makers
                && !address.spec.ip_source.is_pinned()
                && public_ip.is_some_and(|public_ip| was_made_for_namesake(inputs, record, public_ip));
            let may_be_of =
                |tagged: &Name| may_have_left(inputs, tagged, index, frontend, &prefix, address.spec.family);
            // The tag always has room for the Service that the public IP was made for.
            let may_be_anothers = || tagged_instead.is_some_and(|tagged| is_makers || tagged.iter().any(may_be_of));
            if (has_wanted_port || made_the_address || is_its_alone) && !may_be_anothers() {
                predecessors.push(prefix);
            }
        }
    }
    predecessors
}

/// Whether the rules with this prefix on a frontend may be those of the predecessor of the Service `key`. Any may be while no
/// such Service exists, and none once it has rules of its own there.
fn may_have_left(
    inputs: &Inputs<'_>,
    key: &Name,
    index: &LoadBalancerIndex,
    frontend: &Name,
    prefix: &Name,
    family: Family,
) -> bool {
    let awaits_them = |ServiceRecord { parsed, .. }: &ServiceRecord| {
        // A Service whose annotations cannot be read asks for every rule, so its ports count too.
        let has_port_of = |rule: &Rule| {
            parsed.service.ports.iter().any(|port| is_forwarded_port(rule, port.protocol.in_rule(), port.port))
        };
        let mut left = index.rules_on(frontend).filter(|rule| names::prefix_in(&rule.name).as_ref() == Some(prefix));
        !index.is_used_by(frontend, &parsed.name_prefix)
            && left.any(|rule| parsed.asks_for_port_of(rule, family) && has_port_of(rule))
    };
    let mut records = inputs.services.with_key(key).peekable();
    records.peek().is_none() || records.any(awaits_them)
}
