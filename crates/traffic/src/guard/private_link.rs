//! Checks writes of a private link service. One that is deleted takes its alias and its consumers' connections along.

use azure_ccm_arm::{Name, ResourceId, network::PrivateLinkService};

use super::{
    Guard, PrivateLink, Refusal, Service, Violation,
    index::Owner,
    ownership::{LINK_OWNER_TAG, cluster_tag, is_cluster_in_tag, tag},
};

fn find<'a>(guard: &Guard<'a>, id: &ResourceId) -> Option<&'a PrivateLinkService> {
    guard.documents.private_link_services.iter().copied().find(|link| link.id == *id)
}

fn require_ours(guard: &Guard<'_>, link: &PrivateLinkService) -> Result<(), Refusal> {
    if cluster_tag(link).is_some_and(|tagged| is_cluster_in_tag(tagged, &guard.cluster.name)) {
        return Ok(());
    }
    Err(Violation::NotOurs.because(format!("private link service {} is not the cluster's", link.name)))
}

pub(super) fn check_delete(guard: &Guard<'_>, id: &ResourceId) -> Result<(), Refusal> {
    let name = id.name();
    let Some(link) = find(guard, id) else {
        return Err(Violation::LacksEvidence.because(format!("private link service {name} has not been read")));
    };
    require_ours(guard, link)?;
    let owners = guard.services_named(tag(link, &LINK_OWNER_TAG).unwrap_or_default());
    let mut is_tied = !owners.is_empty() || guard.evidence.pruned.contains(id);
    for reference in &link.properties.frontends {
        let load_balancer = reference.id.parent().unwrap_or_default();
        let frontend = guard.load_balancer(&load_balancer).and_then(|found| found.frontend(&reference.id.name()));
        let Some(frontend) = frontend else { continue };
        let mut services = guard.claimants_of(&frontend);
        let mut served = Vec::new();
        for route in guard.routes().iter().filter(|route| std::ptr::eq(route.frontend.document, frontend.document)) {
            served.extend(route.service());
        }
        if let Owner::Service(service) = guard.owner(&frontend.document.name) {
            services.push(service);
        }
        is_tied |= !services.is_empty() || !served.is_empty();
        // Taking the annotation away does not delete the link, so its owner needs it as long as the frontend.
        let uses_link =
            |service: &Service| service.private_link.is_some() || owners.iter().any(|o| o.uid == service.uid);
        served.retain(|service| uses_link(service) && guard.needs_frontend(service, &load_balancer, &frontend));
        if !served.is_empty() {
            let detail = format!("private link service {name} is still needed");
            return Err(Violation::CutsService.because(detail).harming(served));
        }
    }
    if is_tied {
        return Ok(());
    }
    Err(Violation::LacksEvidence.because(format!("private link service {name} is tied to no Service")))
}

pub(super) fn check_put(guard: &Guard<'_>, id: &ResourceId, written: &PrivateLinkService) -> Result<(), Refusal> {
    let absent = PrivateLinkService::default();
    let held = find(guard, id);
    if let Some(held) = held {
        require_ours(guard, held)?;
        let stays_on = |frontend: &ResourceId| written.properties.frontends.iter().any(|kept| kept.id == *frontend);
        if !held.properties.frontends.iter().all(|frontend| stays_on(&frontend.id)) {
            check_delete(guard, id)?;
        }
    }
    let before = &held.unwrap_or(&absent).properties;
    let after = &written.properties;
    let owners = guard.services_named(tag(written, &LINK_OWNER_TAG).unwrap_or_default());
    let require_asked = |before: &[Name], after: &[Name], list: fn(&PrivateLink) -> &[Name]| {
        let asked = || owners.iter().filter_map(|owner| owner.private_link.as_ref()).flat_map(list);
        match after.iter().find(|added| !before.contains(added) && !asked().any(|name| name == *added)) {
            Some(added) => {
                let detail = format!("private link service {} would admit subscription {added}", id.name());
                Err(Violation::AdmitsSource.because(detail).harming(owners.iter().copied()))
            }
            None => Ok(()),
        }
    };
    require_asked(&before.visibility.subscriptions, &after.visibility.subscriptions, |link| &link.visibility)?;
    require_asked(&before.auto_approval.subscriptions, &after.auto_approval.subscriptions, |link| &link.auto_approval)
}
