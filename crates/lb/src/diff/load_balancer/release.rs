//! What a Service gives up on a load balancer, and which frontends have to stay for now all the same.

use std::collections::HashSet;

use azure_ccm_arm::{
    Name,
    network::{Frontend, Rule},
};

use super::{LoadBalancerChange, PartNames, ServiceDiff, are_rules_in_place};
use crate::{
    actual::{FrontendIp, LoadBalancerIndex, frontends_of, name_of, pools_of, private_address},
    diff::{Desired, DesiredState},
    evidence,
    history::ServiceRecord,
    inputs::Inputs,
    model::{self, Blocked, ServiceModel},
    names,
    spec::ParsedService,
    traceability,
};

impl ServiceDiff<'_> {
    /// A last frontend that a Service left behind, since Azure would not let it go. It goes when another comes.
    pub(super) fn abandoned_last_frontend(&self, index: &LoadBalancerIndex) -> Option<Name> {
        let only = index.unused_last_frontend()?;
        let owner = self.inputs.services.with_prefix(&names::prefix_in(&only.name)?);
        let has_entries_on_it = |record: &ServiceRecord| {
            self.has_been_on(record, index, only)
                && traceability::must_outlast_entries(self.inputs, &record.parsed, only)
        };
        // A private address would be lost to a Service that has yet to put its rules there.
        let is_awaited_by = |record: &ServiceRecord| {
            let parsed = &record.parsed;
            parsed.uid() != self.desired.uid()
                && !parsed.is_deleting()
                && (pins_private(parsed, only) || has_published_private(parsed, only))
        };
        let is_abandoned = owner.is_none_or(|owner| owner.parsed.is_deleting())
            && self.inputs.azure.private_link_on(&index.frontend_id(&only.name)).is_none()
            && self.desired.model()?.frontends.iter().all(|frontend| frontend.name != only.name)
            && !self.inputs.services.all().any(|record| has_entries_on_it(record) || is_awaited_by(record));
        is_abandoned.then(|| only.name.clone())
    }

    /// Adds to a change whatever the Service has on a load balancer and does not want.
    pub(super) fn release(
        &self,
        index: &LoadBalancerIndex,
        change: &mut LoadBalancerChange,
        wanted_rules: &HashSet<Name>,
        wanted: &PartNames,
    ) {
        let record = self.desired.record;
        let prefix = &record.parsed.name_prefix;
        let mut rules: Vec<&Rule> = index.rules_of(prefix).collect();
        let mut probes: Vec<Name> = index.probes_of(prefix).map(|probe| probe.name.clone()).collect();
        for predecessor in self.desired.predecessors(self.inputs) {
            let is_taken_over = |rule: &&Rule| match self.desired.model() {
                Some(model) => frontends_of(rule)
                    .any(|name| wanted.frontends.contains(&name) || has_address_of(index, &name, model)),
                // The maker of an inherited public IP may be another Service, which has moved on to another address.
                None => frontends_of(rule).any(|name| self.has_public_ip_of_namesake(index, &name)),
            };
            rules.extend(index.rules_of(&predecessor).filter(is_taken_over));
            probes.extend(index.probes_of(&predecessor).map(|probe| probe.name.clone()));
        }
        change.dropped_rules = rules.iter().map(|rule| rule.name.clone()).collect();
        change.dropped_rules.retain(|name| !wanted_rules.contains(name));

        let used_probes = rules.iter().filter_map(|rule| rule.properties.probe.as_ref().map(name_of));
        probes.extend(used_probes.filter(|name| *name == names::SHARED_PROBE));
        change.released.probes = probes.into_iter().filter(|name| !wanted.probes.contains(name)).collect();

        let mut frontends: HashSet<Name> = rules.iter().flat_map(|rule| frontends_of(rule)).collect();
        frontends.extend(index.frontends_named_after(prefix).map(|frontend| frontend.name.clone()));
        frontends.extend(self.unused_frontends_tied_by_address(index));
        frontends.retain(|name| {
            names::prefix_in(name).is_some() && !wanted.frontends.contains(name) && !self.is_kept_by_others(index, name)
        });
        frontends.retain(|name| !self.awaits_entries_of(self.desired, index, name));
        change.released.frontends.extend(frontends);

        let may_have_own_pool = self.inputs.settings.is_multiple()
            || rules
                .iter()
                .flat_map(|rule| pools_of(rule))
                .any(|pool| self.inputs.settings.cluster_pool_family(&pool).is_none());
        if may_have_own_pool {
            let is_released = |name: &Name| {
                !wanted.pools.contains(name)
                    && model::is_local_pool_of(self.inputs, record, index, name)
                    && !self
                        .others()
                        .filter_map(Desired::model)
                        .flat_map(ServiceModel::pools)
                        .any(|pool| pool.name == *name)
            };
            change.released.pools = record.parsed.local_pool_names().filter(is_released).collect();
        }
    }

    fn has_public_ip_of_namesake(&self, index: &LoadBalancerIndex, frontend: &Name) -> bool {
        let linked = index.frontend(frontend).and_then(|frontend| frontend.properties.public_ip.as_ref());
        let public_ip = linked.and_then(|linked| self.inputs.azure.public_ips.get(&linked.id));
        public_ip.is_some_and(|public_ip| model::was_made_for_namesake(self.inputs, self.desired.record, public_ip))
    }

    /// Whether a frontend that a Service gives up has to stay until that Service's NSG entries for its address are gone.
    fn awaits_entries_of(&self, desired: &Desired<'_>, index: &LoadBalancerIndex, name: &Name) -> bool {
        let Some(frontend) = index.frontend(name) else { return false };
        let parsed = desired.parsed();
        let is_nsg_pending = self.nsg_pending.contains(desired.uid());
        // An open Service's old entries go only once its new rules are in place.
        let is_on_its_way = desired.model().is_some_and(|model| !are_rules_in_place(self.inputs, parsed, model));
        // Entries are kept while a write may have made rules for them, on any load balancer.
        let may_be_getting_rules = self.inputs.writes.is_writing_rules_for(desired.uid());
        let has_entries_to_remove =
            is_nsg_pending || is_on_its_way || may_be_getting_rules || index.is_frontend_used(name);
        // A rule that is of no Service here keeps its entries, so those would never go.
        let is_of_group = |rule: &Rule| self.group.iter().any(|member| member.parsed().is_owner_of(&rule.name));
        let has_other_rules = !index.rules_on(name).all(is_of_group);
        // An address that moves to another load balancer keeps its entries, and cannot move until this frontend is gone.
        let ip = FrontendIp::of(frontend);
        let mut wanted_frontends = desired.model().into_iter().flat_map(|model| &model.frontends);
        let moves_along = wanted_frontends
            .any(|wanted| ip.is_some() && wanted.ip() == ip && traceability::is_traceable(parsed, wanted));
        let is_getting_entries =
            is_nsg_pending && index.lb.internal && desired.model().is_some_and(|model| model.nsg_rules.denies_others);
        has_entries_to_remove
            && !has_other_rules
            && !moves_along
            && (is_getting_entries || traceability::must_outlast_entries(self.inputs, parsed, frontend))
    }

    /// Once a Service has no rule on a frontend that it shared, only its pin, its status or its history ties it to that.
    fn unused_frontends_tied_by_address(&self, index: &LoadBalancerIndex) -> Vec<Name> {
        let ServiceRecord { parsed, history } = self.desired.record;
        let pins = &parsed.refs.pins;
        let mut addresses: Vec<_> = parsed.published_frontend_addresses().collect();
        addresses.extend(pins.addresses.iter().chain(&history.recent.frontend_addresses));
        addresses.extend(&history.recent.awaited_private_addresses);
        let by_address = addresses.into_iter().filter_map(|address| self.inputs.azure.frontend_with_address(address));
        let mut frontends: Vec<_> =
            by_address.filter(|(on, _)| on.lb == index.lb).map(|(_, frontend)| frontend).collect();
        frontends
            .extend(pins.public_ips.iter().filter_map(|id| index.frontend_with_ip(&FrontendIp::Public(id.clone()))));
        if matches!(self.desired.state, DesiredState::Removed) {
            let predecessors = self.desired.predecessors(self.inputs);
            frontends.extend(predecessors.iter().flat_map(|prefix| index.frontends_named_after(prefix)));
        }
        let names = frontends.into_iter().map(|frontend| frontend.name.clone());
        names.filter(|name| !index.is_frontend_used(name)).collect()
    }

    fn is_kept_by_others(&self, index: &LoadBalancerIndex, name: &Name) -> bool {
        self.others().any(|other| self.is_kept_by(other, index, name))
    }

    /// A frontend that another Service merely pins stays only if the same write gives it that Service's rules: if the pin went
    /// first, nothing would tie the frontend to any Service. The connections of a private link service are worth that risk, and
    /// so are the NSG entries that a restricted Service gets before its rules, and the address of one that wants no rules. So is the
    /// private address of a frozen Service, which has no status either if it was restored.
    fn is_kept_by(&self, other: &Desired<'_>, index: &LoadBalancerIndex, name: &Name) -> bool {
        let is_owner = other.parsed().is_owner_of(name);
        let has_published_it =
            index.frontend(name).is_some_and(|frontend| has_published_private(other.parsed(), frontend));
        let pins_it = !other.parsed().is_deleting()
            && index.frontend(name).is_some_and(|frontend| pins_private(other.parsed(), frontend));
        let takes_address = self.desired.model().is_some_and(|model| has_address_of(index, name, model));
        match &other.state {
            DesiredState::Unchanged(Blocked::Frozen { .. }) if pins_it && !takes_address => true,
            DesiredState::Unchanged(_) if (is_owner || has_published_it) && !other.parsed().is_deleting() => true,
            DesiredState::Model(model)
                if model.lb == index.lb && model.frontends.iter().any(|wanted| wanted.name == *name) =>
            {
                let has_link = || self.inputs.azure.private_link_on(&index.frontend_id(name)).is_some();
                let wants_no_rules = model.frontends.iter().all(|wanted| wanted.rules.is_empty());
                is_owner || has_published_it || model.nsg_rules.is_restricted || wants_no_rules || has_link()
            }
            DesiredState::Model(_) | DesiredState::Removed | DesiredState::Unchanged(_) => {
                !takes_address
                    && index.frontend(name).is_some_and(|frontend| self.ties_entries_to(other, index, frontend))
            }
        }
    }

    /// Whether a frontend ties NSG entries to another Service, which then removes that frontend itself, after those entries.
    fn ties_entries_to(&self, other: &Desired<'_>, index: &LoadBalancerIndex, frontend: &Frontend) -> bool {
        let Inputs { settings, azure, .. } = self.inputs;
        let parsed = other.parsed();
        let has_entries = || traceability::must_outlast_entries(self.inputs, parsed, frontend);
        if parsed.is_owner_of(&frontend.name) && !other.is_unchanged() {
            return has_entries();
        }
        // A managed public IP outlasts its entries by itself, and a frontend that stayed would keep it from being deleted.
        let public_ip = frontend.properties.public_ip.as_ref().and_then(|linked| azure.public_ips.get(&linked.id));
        if public_ip.is_some_and(|public_ip| evidence::managed_for(settings, public_ip).is_some()) {
            return false;
        }
        self.has_been_on(other.record, index, frontend)
            && if other.is_unchanged() { has_entries() } else { self.awaits_entries_of(other, index, &frontend.name) }
    }

    fn has_been_on(&self, record: &ServiceRecord, index: &LoadBalancerIndex, frontend: &Frontend) -> bool {
        let ServiceRecord { parsed, history } = record;
        let address = self.inputs.azure.frontend_address(frontend);
        parsed.is_owner_of(&frontend.name)
            || index.is_used_by(&frontend.name, &parsed.name_prefix)
            || address.is_some_and(|address| history.recent.frontend_addresses.contains(&address))
    }
}

/// A private address is lost with its frontend, also to a Service whose rules someone has removed.
fn has_published_private(parsed: &ParsedService, frontend: &Frontend) -> bool {
    parsed.published_frontend_addresses().any(|address| Some(address) == private_address(frontend))
}

fn pins_private(parsed: &ParsedService, frontend: &Frontend) -> bool {
    private_address(frontend).is_some_and(|address| parsed.refs.pins.addresses.contains(&address))
}

fn has_address_of(index: &LoadBalancerIndex, frontend: &Name, model: &ServiceModel) -> bool {
    let ip = index.frontend(frontend).and_then(FrontendIp::of);
    ip.is_some() && model.frontends.iter().any(|wanted| wanted.ip() == ip)
}
