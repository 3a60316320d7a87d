//! The orphans that `prune` may delete: those that no Service is about to take over.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use azure_ccm_arm::{Name, ResourceId};
use serde::Serialize;

use super::{Identity, Orphan, OrphanKind, Planner, identity};
use crate::{
    actual::{AzureState, FrontendIp, address_of},
    inputs::Inputs,
    names,
    settings::LbId,
    spec::ParsedService,
};

/// What one Service has left behind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OrphanGroup {
    /// The Service, as `namespace/name`, if a tag says that.
    pub service: Option<Name>,
    /// What the names of its parts begin with. `None` for orphans that show nothing of their Service.
    pub name_prefix: Option<Name>,
    /// The addresses that it had.
    pub addresses: BTreeSet<IpAddr>,
    /// All that the Service left.
    pub orphans: Vec<Orphan>,
}

/// What Services want, or may yet turn out to want.
#[derive(Default)]
struct Claims {
    ids: BTreeSet<ResourceId>,
    /// A long name of a public IP has only the start of a prefix.
    name_prefixes: BTreeSet<Name>,
}

impl Claims {
    /// A private address is lost with its frontend, which may be a predecessor's while a restored Service is frozen.
    fn add_private_frontends(&mut self, azure: &AzureState, parsed: &ParsedService) {
        if parsed.is_deleting() {
            return;
        }
        let addresses = parsed.published_frontend_addresses().chain(parsed.refs.pins.addresses.iter().copied());
        let frontends = addresses.filter_map(|address| azure.frontend_with_ip(&FrontendIp::Private(address)));
        self.ids.extend(frontends.map(|(_, frontend)| frontend.id.clone()));
    }

    fn covers(&self, inputs: &Inputs<'_>, orphan: &Orphan) -> bool {
        let is_claimed = |prefix: &Name| self.name_prefixes.iter().any(|claimed| prefix.starts_with(claimed.as_str()));
        let link = inputs.azure.private_links.get(&orphan.id);
        self.ids.contains(&orphan.id)
            || orphan.name_prefix.as_ref().is_some_and(is_claimed)
            || link.is_some_and(|link| link.properties.frontends.iter().any(|on| self.ids.contains(&on.id)))
    }
}

impl Planner {
    /// Unlike a plan, this checks a cluster with no Service too: to a wrong kubeconfig, everything looks orphaned.
    pub(crate) fn check_load_balancers(&self) -> Identity {
        identity::check(&self.inputs(), &mut BTreeSet::new())
    }

    /// The load balancers that a Service is on, or is on its way to.
    pub(crate) fn wanted_load_balancers(&self) -> BTreeSet<LbId> {
        self.plans.pool_users().keys().map(|pool| pool.lb).collect()
    }

    pub(crate) fn prunable(&self) -> BTreeSet<Orphan> {
        let inputs = self.inputs();
        let claims = self.claims();
        let (claimed, mut free): (BTreeSet<_>, BTreeSet<_>) =
            self.orphans(|_| false).into_iter().partition(|orphan| claims.covers(&inputs, orphan));
        let addresses: BTreeSet<_> = claimed.iter().filter_map(|orphan| address_held_by(&inputs, orphan)).collect();
        free.retain(|orphan| orphan.destination.is_none_or(|destination| !addresses.contains(&destination)));
        free
    }

    fn claims(&self) -> Claims {
        let Inputs { settings, azure, services, .. } = self.inputs();
        let mut claims = Claims::default();
        for parsed in services.all().map(|record| &record.parsed) {
            let plan = self.plans.get(parsed.uid());
            if let Some(model) = plan.and_then(|plan| plan.model.as_ref()) {
                let index = azure.load_balancer(model.lb);
                claims.name_prefixes.extend(model.predecessors.iter().cloned());
                claims.ids.extend(model.frontends.iter().map(|frontend| index.frontend_id(&frontend.name)));
                claims.ids.extend(model.pools().map(|pool| index.pool_id(&pool.name)));
                claims.ids.extend(model.public_ips().map(|(_, public_ip)| public_ip.id.clone()));
            }
            if parsed.is_published() && plan.is_some_and(|plan| plan.model.is_some() && plan.pending.is_empty()) {
                continue;
            }
            // The controller manager is at work on this Service, or will be once the Service is mended.
            claims.name_prefixes.insert(parsed.name_prefix.clone());
            claims.add_private_frontends(azure, parsed);
            for public_ip in azure.public_ips.tagged_with(&parsed.key) {
                claims.ids.insert(public_ip.id.clone());
                claims.name_prefixes.extend(names::prefix_in_public_ip(&public_ip.name, &settings.cluster));
            }
        }
        claims
    }

    pub(crate) fn prunable_by_service(&self) -> Vec<OrphanGroup> {
        let inputs = self.inputs();
        let orphans = self.prunable();
        let prefix_by_address: HashMap<_, _> = orphans
            .iter()
            .filter_map(|orphan| Some((address_held_by(&inputs, orphan)?, orphan.name_prefix.clone()?)))
            .collect();
        let mut groups = BTreeMap::<_, OrphanGroup>::new();
        for orphan in orphans {
            let by_destination = || prefix_by_address.get(&orphan.destination?).cloned();
            let name_prefix = orphan.name_prefix.clone().or_else(by_destination);
            let group = groups.entry(name_prefix.clone()).or_default();
            group.name_prefix = name_prefix;
            group.service = group.service.take().or_else(|| orphan.service.clone());
            group.addresses.extend(address_held_by(&inputs, &orphan));
            group.orphans.push(orphan);
        }
        groups.into_values().collect()
    }
}

/// The address of a public IP or of a frontend.
fn address_held_by(inputs: &Inputs<'_>, orphan: &Orphan) -> Option<IpAddr> {
    let azure = inputs.azure;
    match orphan.kind {
        OrphanKind::PublicIp => address_of(azure.public_ips.get(&orphan.id)?),
        OrphanKind::Frontend => {
            let index = azure.load_balancer(inputs.settings.load_balancer_of(&orphan.id)?);
            azure.frontend_address(index.frontend(&orphan.id.name())?)
        }
        _ => None,
    }
}
