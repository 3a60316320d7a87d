//! Finds what looks like a Service's and is needed by none. Orphans are reported, and only `prune` deletes them.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use azure_ccm_arm::{Child, Name, ResourceId, network::PublicIp};
use serde::Serialize;

use crate::{
    actual::{LoadBalancerIndex, NsgRule, address_of, pools_of},
    evidence::managed_for,
    history::ServiceRecord,
    inputs::Inputs,
    model::is_our_private_link,
    names,
    spec::NsgPort,
    tags,
};

/// Something in Azure that a Service has left behind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Orphan {
    /// What the orphan is.
    pub kind: OrphanKind,
    /// The resource, or the part of one.
    pub id: ResourceId,
    /// For an entry in the NSG: the destination in the rule.
    pub destination: Option<IpAddr>,
    /// The Service that left it, as `namespace/name`, if a tag says that.
    pub service: Option<Name>,
    /// The name prefix of that Service, if a name shows it.
    pub name_prefix: Option<Name>,
}

/// What an [`Orphan`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub enum OrphanKind {
    /// A public IP, which costs money.
    PublicIp,
    /// A private link service.
    PrivateLink,
    /// A frontend of a load balancer.
    Frontend,
    /// A load-balancing rule.
    Rule,
    /// A health probe.
    Probe,
    /// A Local Service's own backend pool.
    Pool,
    /// A destination in an NSG rule, or a whole rule under one of upstream's older names.
    NsgEntry,
}

impl Orphan {
    fn new(kind: OrphanKind, id: ResourceId) -> Self {
        Self { kind, id, destination: None, service: None, name_prefix: None }
    }
}

impl fmt::Display for Orphan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.destination {
            Some(destination) => write!(f, "{destination} in {}", self.id),
            None => self.id.fmt(f),
        }
    }
}

/// `is_cleared` says of a Service that it has been let go, and so has no claim to what it could not remove.
pub(super) fn find(inputs: &Inputs<'_>, is_cleared: impl Fn(&ServiceRecord) -> bool) -> BTreeSet<Orphan> {
    let mut finder = Finder { inputs, is_cleared: &is_cleared, orphans: BTreeSet::new(), addresses: BTreeSet::new() };
    for index in inputs.azure.load_balancers() {
        finder.load_balancer(index);
    }
    for public_ip in inputs.azure.public_ips.collection().all() {
        finder.public_ip(public_ip);
    }
    finder.private_links();
    finder.nsg();
    finder.orphans
}

struct Finder<'a> {
    inputs: &'a Inputs<'a>,
    is_cleared: &'a dyn Fn(&ServiceRecord) -> bool,
    orphans: BTreeSet<Orphan>,
    /// The addresses of the orphaned frontends and public IPs.
    addresses: BTreeSet<IpAddr>,
}

impl Finder<'_> {
    /// The prefix in a name, if that is of a Service which is gone.
    fn gone_prefix(&self, name: &Name) -> Option<Name> {
        let prefix = names::prefix_in(name)?;
        self.inputs.services.with_prefix(&prefix).is_none_or(self.is_cleared).then_some(prefix)
    }

    fn parts<P>(&mut self, kind: OrphanKind, parts: &[Child<P>]) {
        for part in parts {
            if let Some(prefix) = self.gone_prefix(&part.name) {
                self.orphans.insert(Orphan { name_prefix: Some(prefix), ..Orphan::new(kind, part.id.clone()) });
            }
        }
    }

    fn load_balancer(&mut self, index: &LoadBalancerIndex) {
        let Inputs { settings, azure, services, .. } = self.inputs;
        let properties = &index.document().properties;
        self.parts(OrphanKind::Rule, &properties.rules);
        self.parts(OrphanKind::Probe, &properties.probes);
        for frontend in index.frontends() {
            let Some(prefix) = names::prefix_in(&frontend.name) else { continue };
            let address = azure.frontend_address(frontend);
            let owner = services.with_prefix(&prefix).filter(|owner| !(self.is_cleared)(owner));
            let is_wanted =
                owner.is_some_and(|owner| !owner.parsed.is_published() || owner.parsed.has_published(address));
            if !is_wanted && index.rules_on(&frontend.name).all(|rule| self.gone_prefix(&rule.name).is_some()) {
                self.orphans.insert(Orphan {
                    name_prefix: Some(prefix),
                    ..Orphan::new(OrphanKind::Frontend, frontend.id.clone())
                });
                self.addresses.extend(address);
            }
        }
        // Nothing but its use shows that a pool is a Service's. One that no rule uses may be anyone's.
        for rule in &properties.rules {
            let Some(prefix) = self.gone_prefix(&rule.name) else { continue };
            for pool in pools_of(rule).filter(|pool| settings.cluster_pool_family(pool).is_none()) {
                let mut users = index.all_rules().filter(|other| pools_of(other).any(|used| used == pool));
                if users.all(|other| self.gone_prefix(&other.name).is_some()) {
                    let orphan = Orphan::new(OrphanKind::Pool, index.pool_id(&pool));
                    self.orphans.insert(Orphan { name_prefix: Some(prefix.clone()), ..orphan });
                }
            }
        }
    }

    fn public_ip(&mut self, public_ip: &PublicIp) {
        let Inputs { settings, azure, services, .. } = self.inputs;
        let Some(tagged) = managed_for(settings, public_ip) else { return };
        let address = address_of(public_ip);
        let is_in_use = match azure.frontend_with_public_ip(&public_ip.id) {
            Some((_, frontend)) => !self.has(OrphanKind::Frontend, &frontend.id),
            None => azure.outside_user(public_ip).is_some(),
        };
        // A Service of the same name has a claim only to an address that it has, or is about to have.
        let claims_it = |record: &ServiceRecord| {
            let is_coming = record.history.recent.public_ips.contains(&public_ip.id);
            let may_be_coming = !record.parsed.is_published() && record.parsed.spec.is_err();
            !(self.is_cleared)(record) && (record.parsed.has_published(address) || is_coming || may_be_coming)
        };
        let is_claimed = tagged.iter().flat_map(|key| services.with_key(key)).any(claims_it);
        if is_in_use || is_claimed || services.pinning(public_ip).next().is_some() {
            return;
        }
        self.addresses.extend(address);
        self.orphans.insert(Orphan {
            service: tagged.into_iter().next(),
            name_prefix: names::prefix_in_public_ip(&public_ip.name, &settings.cluster),
            ..Orphan::new(OrphanKind::PublicIp, public_ip.id.clone())
        });
    }

    fn has(&self, kind: OrphanKind, id: &ResourceId) -> bool {
        let from = Orphan::new(kind, id.clone());
        self.orphans.range(from..).next().is_some_and(|orphan| orphan.kind == kind && orphan.id == *id)
    }

    fn private_links(&mut self) {
        let Inputs { settings, azure, .. } = self.inputs;
        for link in azure.private_links.all().filter(|link| is_our_private_link(settings, link)) {
            let Some(frontend) = link.properties.frontends.iter().find(|on| self.has(OrphanKind::Frontend, &on.id))
            else {
                continue;
            };
            self.orphans.insert(Orphan {
                service: tags::PRIVATE_LINK_OWNER.read(link).map(Into::into),
                name_prefix: names::prefix_in(&frontend.id.name()),
                ..Orphan::new(OrphanKind::PrivateLink, link.id.clone())
            });
        }
    }

    fn nsg(&mut self) {
        let Some(nsg) = self.inputs.azure.nsg() else { return };
        let records = || self.inputs.services.all().filter(|record| !(self.is_cleared)(record));
        let mut claimed: BTreeSet<IpAddr> = BTreeSet::new();
        let mut ports: BTreeSet<u16> = BTreeSet::new();
        for record in records() {
            claimed.extend(record.parsed.service.published.iter().chain(&record.history.recent.frontend_addresses));
            ports.extend(record.parsed.service.ports.iter().filter_map(|port| port.node_port));
        }
        for rule in nsg.rules() {
            let orphan = Orphan::new(OrphanKind::NsgEntry, nsg.document().id.child("securityRules", &rule.name));
            if rule.has_older_name() {
                if let Some(prefix) = self.gone_prefix(&rule.name)
                    && self.is_of_this_cluster(rule, &prefix)
                {
                    self.orphans.insert(Orphan { name_prefix: Some(prefix), ..orphan });
                }
                continue;
            }
            for destination in rule.destinations.iter().filter(|destination| !claimed.contains(destination)) {
                if self.is_orphaned_entry(rule, *destination, &ports) {
                    self.orphans.insert(Orphan { destination: Some(*destination), ..orphan.clone() });
                }
            }
        }
    }

    /// A rule that is named after a Service which this cluster does not have may be that of a cluster which shares the NSG.
    fn is_of_this_cluster(&self, rule: &NsgRule, prefix: &Name) -> bool {
        let Inputs { azure, nodes, .. } = self.inputs;
        let is_our_address = |address: &IpAddr| {
            nodes.has_address(*address)
                || self.addresses.contains(address)
                || azure.frontend_with_address(*address).is_some()
        };
        rule.destinations.iter().any(is_our_address)
            || self.orphans.iter().any(|orphan| orphan.name_prefix.as_ref() == Some(prefix))
    }

    /// An entry for an address that shows nowhere in this cluster may be another cluster's, and is none of ours to report.
    fn is_orphaned_entry(&self, rule: &NsgRule, destination: IpAddr, node_ports: &BTreeSet<u16>) -> bool {
        let Inputs { azure, nodes, .. } = self.inputs;
        if nodes.has_address(destination) {
            return !rule.ports.iter().any(|port| match port {
                NsgPort::Number(number) => node_ports.contains(number),
                NsgPort::Any | NsgPort::Other(_) => !node_ports.is_empty(),
            });
        }
        let is_unattached =
            |public_ip: &PublicIp| public_ip.properties.user.is_none() && tags::services(public_ip).is_empty();
        self.addresses.contains(&destination) || azure.public_ips.with_address(destination).any(is_unattached)
    }
}
