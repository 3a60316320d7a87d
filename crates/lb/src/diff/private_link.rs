//! Private link services.

use std::{collections::BTreeSet, sync::Arc};

use azure_ccm_arm::{
    Name, ProvisioningState, ResourceId,
    network::{Allocation, Family, IpConfiguration, IpConfigurationProperties, PrivateLinkService},
};

use super::{Desired, Finding, Findings, load_balancer::Changes, subnet, user_tags};
use crate::{
    Pending,
    actual::Query,
    inputs::Inputs,
    model::{self, Blocked, PrivateLinkModel},
    names,
    operation::{Fingerprint, Operation, OperationKind, Request, Requester},
    problem::Problem,
    spec::{ParsedService, PrivateLinkSpec},
    tags,
};

/// Takes out of `changes` those that have to wait until a private link service is gone.
pub(super) fn diff(
    inputs: &Inputs<'_>,
    group: &[Desired<'_>],
    changes: &mut Changes,
    findings: &mut Findings,
) -> Vec<Operation> {
    let mut operations = Vec::new();
    for desired in group {
        let uid = desired.uid();
        let mut must_wait = false;
        for frontend in changes.going_frontends(uid) {
            match remove_from(inputs, desired.parsed(), frontend) {
                Ok(None) => continue,
                Ok(Some(operation)) => operations.push(operation),
                Err(finding) => findings.push((uid.clone(), finding)),
            }
            must_wait = true;
        }
        if must_wait {
            changes.hold_back(uid, findings);
        }
        let Some(link) = desired.model().and_then(|model| model.private_link.as_ref()) else { continue };
        if !changes.are_rules_in_place(uid) {
            continue;
        }
        // Only the write waits for this read: a Service without a model would not count towards the limit of links.
        if !desired.record.history.is_new && inputs.azure.private_links.may_be_unlisted(&link.id) {
            let query = Query::PrivateLink(link.id.clone());
            findings.push((uid.clone(), Finding::WaitsForRead(Pending::PrivateLink, query)));
            continue;
        }
        match ensure(inputs, desired.parsed(), link) {
            Ok(operation) => operations.extend(operation),
            Err(finding) => findings.push((uid.clone(), finding)),
        }
    }
    operations
}

/// Azure refuses to remove or replace a frontend that has a private link service.
fn remove_from(
    inputs: &Inputs<'_>,
    parsed: &ParsedService,
    frontend: &ResourceId,
) -> Result<Option<Operation>, Finding> {
    if let Some(group) = model::unlisted_private_link_group(inputs, parsed) {
        return Err(Finding::Blocked(Blocked::Unread(Query::PrivateLinks(group))));
    }
    let Some(link) = inputs.azure.private_link_on(frontend) else {
        let is_being_made = inputs.writes.of(parsed.uid()).any(|write| write.kind == OperationKind::WritePrivateLink);
        return if is_being_made { Err(Finding::Waits(Pending::Cleanup)) } else { Ok(None) };
    };
    let resource = Query::PrivateLink(link.id.clone());
    if !model::is_our_private_link(inputs.settings, link) {
        return Err(Finding::Blocked(Blocked::found_in(resource, Problem::ForeignPrivateLink(link.id.clone()))));
    }
    let request = Request::DeletePrivateLink(Arc::new(link.clone()));
    let service = Requester::new(parsed.uid(), Pending::Cleanup);
    Ok(Some(Operation::send(resource, OperationKind::DeletePrivateLink, request, vec![service])))
}

fn ensure(inputs: &Inputs<'_>, parsed: &ParsedService, link: &PrivateLinkModel) -> Result<Option<Operation>, Finding> {
    let resource = Query::PrivateLink(link.id.clone());
    let actual = inputs.azure.private_links.get(&link.id);
    let is_on_frontend =
        actual.is_some_and(|actual| actual.properties.frontends.iter().any(|on| on.id == link.frontend));
    if !link.is_owner {
        return if is_on_frontend { Ok(None) } else { Err(Finding::Waits(Pending::PrivateLink)) };
    }
    if actual.is_some() && !is_on_frontend {
        // The Service's link on its old frontend has this name, and goes when that frontend does.
        return Err(Finding::Waits(Pending::PrivateLink));
    }
    let state = actual.map(|actual| &actual.properties.provisioning_state);
    if state.is_some_and(|state| state.is_in_progress()) && !inputs.writes.is_writing(&resource) {
        return Err(Finding::WaitsForOthers(Pending::PrivateLink, resource));
    }
    let body = document(inputs, parsed, link, actual);
    let mut service = Requester::new(parsed.uid(), Pending::PrivateLink);
    let mut cosmetic = None;
    if let Some(actual) = actual.filter(|actual| actual.properties.provisioning_state != ProvisioningState::Failed) {
        let wanted = (user_tags::differences(&actual.tags, &body.tags), actual.properties != body.properties);
        let fingerprint = Fingerprint::of(&(wanted, &link.spec));
        if *actual == body || inputs.is_accepted(&resource, fingerprint) {
            return Ok(None);
        }
        service.pending = Pending::Settings;
        cosmetic = Some(fingerprint);
    }
    let subnet = model::subnet(inputs, &link.spec.subnet).map_err(Finding::Blocked)?;
    if let Some(operation) = subnet::disable_policies(&link.spec.subnet, subnet, service.clone()) {
        return Ok(Some(operation));
    }
    let request = Request::PutPrivateLink(Arc::new(body));
    Ok(Some(Operation {
        cosmetic,
        ..Operation::send(resource, OperationKind::WritePrivateLink, request, vec![service])
    }))
}

fn document(
    inputs: &Inputs<'_>,
    parsed: &ParsedService,
    link: &PrivateLinkModel,
    actual: Option<&PrivateLinkService>,
) -> PrivateLinkService {
    let settings = inputs.settings;
    let spec = &link.spec;
    let mut body = actual.cloned().unwrap_or_else(|| settings.new_resource(&link.id));
    tags::CLUSTER.write(&mut body, Some(&settings.cluster));
    tags::PRIVATE_LINK_OWNER.write(&mut body, Some(parsed.key.as_str()));
    tags::apply_user_tags(&mut body.tags, &settings.tagging);
    let properties = &mut body.properties;
    if actual.is_none() {
        properties.frontends = vec![link.frontend.clone().into()];
    }
    let nat_addresses = nat_addresses(spec, &body.name);
    if comparable(&properties.ip_configurations) != comparable(&nat_addresses) {
        properties.ip_configurations = nat_addresses;
    }
    set_list(&mut properties.fqdns, &spec.fqdns);
    set_list(&mut properties.visibility.subscriptions, &spec.visibility);
    set_list(&mut properties.auto_approval.subscriptions, &spec.auto_approval);
    if properties.proxy_protocol.unwrap_or_default() != spec.proxy_protocol {
        properties.proxy_protocol = Some(spec.proxy_protocol);
    }
    body
}

/// The order of a list is no difference.
fn set_list(list: &mut Vec<Name>, wanted: &BTreeSet<Name>) {
    if list.iter().cloned().collect::<BTreeSet<_>>() != *wanted {
        *list = wanted.iter().cloned().collect();
    }
}

fn nat_addresses(spec: &PrivateLinkSpec, link: &Name) -> Vec<IpConfiguration> {
    let fixed = spec.static_addresses.iter().map(|address| (format!("static-{address}"), Some(address.to_string())));
    let dynamic = (0..spec.dynamic_addresses).map(|number| (format!("dynamic-{number}"), None));
    let mut configurations = Vec::new();
    for (tail, private_ip) in fixed.chain(dynamic) {
        let allocation = if private_ip.is_some() { Allocation::Static } else { Allocation::Dynamic };
        let properties = IpConfigurationProperties {
            primary: Some(configurations.is_empty()),
            allocation: allocation.into(),
            private_ip,
            version: Family::V4.into(),
            subnet: Some(spec.subnet.clone().into()),
            ..Default::default()
        };
        configurations.push(IpConfiguration::new(names::nat_address(&spec.subnet.name(), link, &tail), properties));
    }
    configurations
}

/// What counts when NAT addresses are compared: not their names, nor what Azure chose for the dynamic ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ComparableAddress<'a> {
    subnet: Option<&'a ResourceId>,
    static_address: Option<&'a String>,
    is_static_primary: bool,
}

fn comparable(addresses: &[IpConfiguration]) -> Vec<ComparableAddress<'_>> {
    let mut all = Vec::new();
    for properties in addresses.iter().map(|address| &address.properties) {
        let is_static = properties.allocation == Allocation::Static;
        all.push(ComparableAddress {
            subnet: properties.subnet.as_ref().map(|subnet| &subnet.id),
            static_address: if is_static { properties.private_ip.as_ref() } else { None },
            is_static_primary: is_static && properties.primary == Some(true),
        });
    }
    all.sort();
    all
}
