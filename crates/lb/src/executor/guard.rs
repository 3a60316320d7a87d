//! Shows each write to the guard before it is sent. The guard is in a crate of its own, and shares no logic with the planner:
//! this file only tells it what the Services ask for and what Azure holds.

use std::collections::{BTreeSet, HashMap};

use azure_ccm_arm::{Name, network::Access};
use azure_ccm_config::LoadBalancerEntry;
use azure_ccm_traffic as traffic;
use azure_ccm_vmset::PoolChange;

use crate::{
    Failure, FailureKind, Orphan, Settings, Uid,
    actual::{AddressUse, address_of},
    evidence::{ExcludedMember, former_nodes},
    history::ServiceRecord,
    inputs::Inputs,
    model,
    node::Membership,
    operation::Request,
    spec::{FrontendIpSource, GatewaySpec, NsgSource, PublicIpSource, ServiceSpec, SourceRules},
};

/// What the guard is told, kept from one write to the next.
#[derive(Debug)]
pub(super) struct Guard {
    cluster: traffic::Cluster,
    services: HashMap<Uid, traffic::Service>,
    nodes: Option<Vec<traffic::Node>>,
    /// The orphans that `prune` was told to delete.
    pruned: BTreeSet<Orphan>,
}

/// A write to check.
#[derive(Clone, Copy)]
pub(super) enum Proposal<'a> {
    Request(&'a Request),
    Members(&'a PoolChange),
}

impl Guard {
    pub(super) fn new(settings: &Settings) -> Self {
        let pool_type = match (settings.has_nic_based_pools(), settings.is_multiple()) {
            (true, _) => traffic::PoolType::Nic,
            (false, false) => traffic::PoolType::Ip,
            (false, true) => traffic::PoolType::IpOnSeveralLoadBalancers,
        };
        let load_balancers = settings.load_balancers().cloned().collect();
        let name = settings.cluster.as_str().into();
        let cluster = traffic::Cluster { name, load_balancers, pool_type, configurations: configurations(settings) };
        Self { cluster, services: HashMap::new(), nodes: None, pruned: BTreeSet::new() }
    }

    pub(super) fn service_changed(&mut self, uid: &Uid) {
        self.services.remove(uid);
    }

    pub(super) fn set_pruned(&mut self, orphans: BTreeSet<Orphan>) {
        self.pruned = orphans;
    }

    pub(super) fn nodes_changed(&mut self) {
        self.nodes = None;
    }

    /// Gives, for each proposal, why the guard refuses it.
    pub(super) fn check(&mut self, inputs: &Inputs<'_>, proposals: &[Proposal<'_>]) -> Vec<Option<Failure>> {
        if proposals.is_empty() {
            return Vec::new();
        }
        if self.services.len() < inputs.services.len() {
            for record in inputs.services.all() {
                self.services.entry(record.parsed.uid().clone()).or_insert_with(|| service(inputs, record));
            }
        }
        if proposals.iter().any(|proposal| matches!(proposal, Proposal::Request(Request::PutPool { .. }))) {
            self.update_endpoints(inputs);
        }
        let services: Vec<_> = self.services.values().collect();
        let nodes = self.nodes.get_or_insert_with(|| nodes(inputs));
        let documents = documents(inputs);
        let mut evidence = evidence(inputs);
        evidence.pruned.extend(self.pruned.iter().map(|orphan| orphan.id.clone()));
        evidence.pruned_addresses.extend(self.pruned.iter().filter_map(|orphan| orphan.destination));
        let guard = traffic::Guard::new(&self.cluster, &documents, &services, nodes, &evidence);
        let verdict = |proposal: &Proposal<'_>| match proposal {
            Proposal::Request(request) => write(request).map_or(Ok(()), |write| guard.check(write)),
            Proposal::Members(change) => {
                let members = [change.target.id().clone()];
                change
                    .leave
                    .iter()
                    .try_for_each(|pool| guard.check(traffic::Write::LeaveBackendPool { pool, members: &members }))
            }
        };
        let failure = |refusal: traffic::Refusal| Failure {
            code: Some(refusal.violation.as_str().into()),
            ..Failure::new(
                FailureKind::Guard,
                format!("the guard refused a write, which is a fault in this program: {refusal}"),
            )
        };
        proposals.iter().map(|proposal| verdict(proposal).err().map(failure)).collect()
    }

    /// Endpoints and Nodes change more often than their Service does, and matter only to the write of a pool.
    fn update_endpoints(&mut self, inputs: &Inputs<'_>) {
        for service in self.services.values_mut() {
            let nodes = inputs.endpoint_nodes(&service.name);
            service.endpoint_addresses = nodes.flat_map(|node| &node.addresses).copied().collect();
        }
    }
}

fn configurations(settings: &Settings) -> Vec<traffic::Configuration> {
    let configuration = |(position, entry): (usize, &LoadBalancerEntry)| {
        let own = settings.load_balancer_refs().iter().filter(|reference| reference.lb.configuration.0 == position);
        traffic::Configuration {
            load_balancers: own.map(|reference| reference.id.clone()).collect(),
            primary_vm_set: Name::from(entry.primary_vm_set.as_str()),
            has_node_selector: entry.node_selector.is_some(),
        }
    };
    settings.options.multiple.iter().enumerate().map(configuration).collect()
}

/// `None` for the writes that cannot change who reaches what.
fn write(request: &Request) -> Option<traffic::Write<'_>> {
    let id = request.id();
    Some(match request {
        Request::PutPublicIp(body) => traffic::Write::PutPublicIp(id, body),
        Request::DeletePublicIp(_) => traffic::Write::DeletePublicIp(id),
        Request::PutLoadBalancer { body, .. } => traffic::Write::PutLoadBalancer(id, body),
        Request::DeleteLoadBalancer(_) => traffic::Write::DeleteLoadBalancer(id),
        Request::PutPool { body, .. } => traffic::Write::PutBackendPool(id, body),
        Request::PutNsg(body) => traffic::Write::PutNsg(body),
        Request::PutPrivateLink(body) => traffic::Write::PutPrivateLinkService(id, body),
        Request::DeletePrivateLink(_) => traffic::Write::DeletePrivateLinkService(id),
        Request::MigratePool { .. } | Request::PutSubnet { .. } => return None,
    })
}

pub(super) fn documents<'a>(inputs: &Inputs<'a>) -> traffic::Documents<'a> {
    let azure = inputs.azure;
    let existing = azure.load_balancers().iter().filter(|index| index.exists());
    traffic::Documents {
        load_balancers: existing.map(|index| &**index.document()).collect(),
        public_ips: azure.public_ips.collection().all().collect(),
        nsg: azure.nsg().map(|nsg| &**nsg.document()),
        private_link_services: azure.private_links.all().collect(),
        subnets: azure.subnets.values().filter_map(Option::as_deref).collect(),
    }
}

fn nodes(inputs: &Inputs<'_>) -> Vec<traffic::Node> {
    let node = |node: &crate::Node| traffic::Node {
        name: Name::from(&*node.name),
        addresses: node.addresses.clone(),
        is_member: node.membership != Membership::Excluded,
        vm_set: if inputs.settings.is_multiple() { node.set.found().map(|set| set.id.name()) } else { None },
        selected_by: node.selected_by.iter().map(|configuration| configuration.0).collect(),
    };
    inputs.nodes.all().map(node).collect()
}

fn evidence(inputs: &Inputs<'_>) -> traffic::Evidence {
    let vacant = inputs.azure.address_use.iter().filter(|(_, state)| **state == AddressUse::Vacant);
    let mut evidence = traffic::Evidence::default();
    evidence.departed_addresses.extend(vacant.map(|(address, _)| *address).chain(inputs.nodes.given_up()));
    evidence.unlisted_addresses.extend(former_nodes(inputs.azure, inputs.nodes));
    if inputs.settings.has_nic_based_pools() {
        evidence
            .excluded_vms
            .extend(ExcludedMember::all(inputs.nodes).iter().map(|member| member.target().id().clone()));
    }
    evidence
}

fn service(inputs: &Inputs<'_>, record: &ServiceRecord) -> traffic::Service {
    let ServiceRecord { parsed, history } = record;
    let recent = &history.recent;
    let mut given_up: BTreeSet<_> =
        recent.frontend_addresses.iter().chain(&recent.additional_addresses).copied().collect();
    given_up.extend(history.former_public_ips().filter_map(|id| address_of(inputs.azure.public_ips.get(id)?)));
    let state = match &parsed.spec {
        _ if parsed.is_deleting() => traffic::ServiceState::Deleting,
        Ok(_) => traffic::ServiceState::Active,
        Err(_) => traffic::ServiceState::Frozen,
    };
    let port = |port: &crate::Port| traffic::Port {
        protocol: port.protocol.in_rule(),
        port: port.port,
        node_port: port.node_port,
        has_rule: true,
    };
    let mut service = traffic::Service {
        name: parsed.key.clone(),
        uid: parsed.uid().to_string(),
        state,
        published: parsed.service.published.clone(),
        given_up: given_up.into_iter().collect(),
        families: parsed.service.ip_families().to_vec(),
        internal: parsed.source_rules.as_ref().is_some_and(|rules| rules.internal),
        pinned_addresses: parsed.refs.pins.addresses.clone(),
        pinned_public_ips: parsed.refs.pins.public_ips.clone(),
        additional_addresses: parsed.refs.additional_addresses.clone(),
        ports: parsed.service.ports.iter().map(port).collect(),
        retains_public_ip: parsed.refs.retains_public_ip,
        disables_floating_ip: parsed.refs.may_target_nodes,
        sources: parsed.source_rules.as_deref().map(sources),
        ..Default::default()
    };
    if let Ok(spec) = &parsed.spec {
        add_spec(inputs.settings, record, spec, &mut service);
    }
    service
}

fn add_spec(settings: &Settings, record: &ServiceRecord, spec: &ServiceSpec, service: &mut traffic::Service) {
    service.internal = spec.internal;
    service.pinned_addresses.clear();
    service.pinned_public_ips.clear();
    for family in &spec.families {
        match &family.ip_source {
            FrontendIpSource::Public(PublicIpSource::Named(id)) => service.pinned_public_ips.push(id.clone()),
            FrontendIpSource::Public(PublicIpSource::Pinned(address)) => service.pinned_addresses.push(*address),
            FrontendIpSource::Public(PublicIpSource::Managed { ip_prefix, .. }) => {
                service.public_ip_prefixes.extend(ip_prefix.clone().map(|prefix| (family.family, prefix)));
            }
            FrontendIpSource::Private(source) => {
                service.pinned_addresses.extend(source.address);
                service.subnet = source.is_subnet_annotated.then(|| source.subnet.name());
            }
        }
    }
    let rules = spec.families.first().map_or(&[][..], |family| &family.rules);
    service.ha_ports = rules.iter().any(|rule| rule.frontend_port == 0);
    for port in &mut service.ports {
        port.has_rule = service.ha_ports
            || rules.iter().any(|rule| rule.frontend_port == port.port && rule.protocol == port.protocol);
    }
    service.public_ip_group = Some(record.parsed.refs.public_ip_group.clone());
    service.ip_tags = spec.public_ip.ip_tags.as_ref().map(|tags| tags.iter().cloned().collect());
    service.gateway = match &spec.gateway {
        GatewaySpec::Unspecified => traffic::Gateway::Unspecified,
        GatewaySpec::Unchained => traffic::Gateway::Unchained,
        GatewaySpec::Chained(gateway) => traffic::Gateway::Chained(gateway.clone()),
    };
    service.dns_label.clone_from(&spec.public_ip.dns_label);
    if settings.is_multiple() {
        service.eligible_load_balancers = model::eligible_load_balancers(settings, &record.parsed.service, spec);
    }
    service.private_link = spec.private_link.as_ref().map(|link| traffic::PrivateLink {
        visibility: link.visibility.iter().cloned().collect(),
        auto_approval: link.auto_approval.iter().cloned().collect(),
    });
}

fn sources(rules: &SourceRules) -> traffic::SourceRules {
    let mut sources = traffic::SourceRules { no_nsg_rule: rules.ports.is_empty(), ..Default::default() };
    if !rules.is_restricted {
        return sources;
    }
    let allowed = rules.allow.iter().filter(|rule| rule.access == Access::Allow);
    for source in allowed.flat_map(|rule| rule.sources.iter()).collect::<BTreeSet<_>>() {
        match source {
            NsgSource::Range(range) => sources.ranges.push(*range),
            NsgSource::Tag(tag) => sources.service_tags.push(tag.clone()),
        }
    }
    sources.deny_all = rules.denies_others;
    sources.has_only_invalid_ranges = rules.denies_others && sources.ranges.is_empty();
    sources
}
