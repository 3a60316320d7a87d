//! Load balancers: each Service's change of frontends, rules and probes, and the one write that carries many such changes.

mod batch;
mod release;
mod rules;

use std::collections::{HashMap, HashSet};

use azure_ccm_arm::{
    Name, ResourceId,
    network::{Allocation, Family, Frontend, FrontendProperties, Pool, Probe, Rule},
};

pub(crate) use self::{
    batch::{LoadBalancerBatch, operations, would_be_deleted},
    rules::are_rules_in_place,
};
use super::{Desired, Finding, Findings, public_ip};
use crate::{
    Pending, Uid,
    actual::{FrontendIp, LoadBalancerIndex, Query, frontends_of, is_forwarded_port},
    inputs::Inputs,
    model::{self, Blocked, FrontendAddress, FrontendModel, ServiceModel},
    operation::{Fingerprint, Requester},
    settings::LbId,
    traceability,
};

/// One Service's change of one load balancer. Any choice of such changes makes a valid document.
#[derive(Debug)]
pub(crate) struct LoadBalancerChange {
    pub(crate) service: Requester,
    pub(crate) lb: LbId,
    name_prefix: Name,
    /// Parts to add, or to replace by name.
    frontends: Vec<Frontend>,
    pools: Vec<Pool>,
    probes: Vec<Probe>,
    rules: Vec<Rule>,
    dropped_rules: Vec<Name>,
    /// Parts that go if no rule is left that uses them.
    released: PartNames,
    /// The frontends whose addresses the Service takes to another load balancer.
    moving_frontends: Vec<Name>,
    /// The Service is losing traffic until the change is made.
    is_urgent: bool,
}

/// The names of parts that rules refer to.
#[derive(Debug, Default)]
struct PartNames {
    frontends: HashSet<Name>,
    pools: HashSet<Name>,
    probes: HashSet<Name>,
}

/// The changes of one group of Services.
#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) ready: Vec<LoadBalancerChange>,
    /// By Service: the ids of the frontends that it gives up or gives another address.
    going_frontends: HashMap<Uid, Vec<ResourceId>>,
    rules_in_place: HashSet<Uid>,
}

/// `nsg_pending` are the Services whose NSG entries are still to change.
pub(super) fn diff(
    inputs: &Inputs<'_>,
    group: &[Desired<'_>],
    nsg_pending: &HashSet<Uid>,
    findings: &mut Findings,
) -> Changes {
    let mut changes = Changes::default();
    for desired in group.iter().filter(|desired| !desired.is_unchanged()) {
        let mut diff = ServiceDiff { inputs, group, desired, nsg_pending, findings };
        let mut may_leave_others = true;
        if let Some(model) = desired.model() {
            let change = diff.ensure(model);
            let is_in_place = diff.is_in_place(model, change.as_ref());
            if is_in_place {
                changes.rules_in_place.insert(desired.uid().clone());
            }
            may_leave_others = is_in_place;
            changes.ready.extend(change);
        }
        for index in inputs.azure.load_balancers().iter().filter(|index| index.exists()) {
            // An address can be on one load balancer only, so a move takes it off the old one first. A Service that gets
            // another address keeps the old one until the new one works.
            let is_target = desired.model().is_some_and(|model| model.lb == index.lb);
            let with_its_address =
                || desired.model().into_iter().flat_map(|model| frontends_with_address_of(index, model));
            if !is_target && (may_leave_others || with_its_address().next().is_some()) {
                let mut change = LoadBalancerChange::new(desired, index.lb, Pending::Cleanup);
                change.moving_frontends = with_its_address().map(|frontend| frontend.name.clone()).collect();
                diff.release(index, &mut change, &HashSet::new(), &PartNames::default());
                changes.ready.push(change);
            }
        }
    }
    changes.note_going_frontends(inputs);
    changes.ready.retain(|change| change.has_effect(inputs));
    changes
}

pub(crate) fn holds_address_of(index: &LoadBalancerIndex, model: &ServiceModel) -> bool {
    frontends_with_address_of(index, model).next().is_some()
}

fn frontends_with_address_of<'a>(
    index: &'a LoadBalancerIndex,
    model: &'a ServiceModel,
) -> impl Iterator<Item = &'a Frontend> {
    model.frontends.iter().filter_map(FrontendModel::ip).filter_map(|ip| index.frontend_with_ip(&ip))
}

struct ServiceDiff<'a> {
    inputs: &'a Inputs<'a>,
    group: &'a [Desired<'a>],
    desired: &'a Desired<'a>,
    /// The Services whose NSG entries are still to change.
    nsg_pending: &'a HashSet<Uid>,
    findings: &'a mut Findings,
}

impl ServiceDiff<'_> {
    fn note(&mut self, finding: Finding) {
        self.findings.push((self.desired.uid().clone(), finding));
    }

    /// The change on the Service's own load balancer. `None` if that has to wait for something else.
    fn ensure(&mut self, model: &ServiceModel) -> Option<LoadBalancerChange> {
        let inputs = self.inputs;
        let index = inputs.azure.load_balancer(model.lb);
        if let Some(finding) = self.obstacle(model) {
            let awaits_entries = finding == Finding::Waits(Pending::Rules);
            self.note(finding);
            return if awaits_entries { self.give_up_ports(model) } else { None };
        }
        let mut change = LoadBalancerChange::new(self.desired, model.lb, Pending::Rules);
        let mut wanted = PartNames::default();
        for frontend in &model.frontends {
            wanted.frontends.insert(frontend.name.clone());
            if frontend.exists {
                change.frontends.extend(with_other_gateway(index, frontend));
            } else {
                change.frontends.push(new_frontend(frontend));
            }
        }
        for pool in model.pools() {
            wanted.pools.insert(pool.name.clone());
            if index.pool(&pool.name).is_none() {
                change.pools.push(Pool::new(pool.name.clone(), Default::default()));
            }
        }
        if !change.frontends.is_empty() {
            change.released.frontends.extend(self.abandoned_last_frontend(index));
        }
        if self.needs_frontends_first(model) {
            // A frontend that gets another address in place must not forward there yet.
            let moved_rules = change.frontends.iter().flat_map(|frontend| index.rules_on(&frontend.name));
            change.dropped_rules = moved_rules.map(|rule| rule.name.clone()).collect();
            return Some(change);
        }

        let compared = rules::compare(inputs, index, self.desired.parsed(), model);
        wanted.probes = compared.probe_names;
        compared.warnings.into_iter().for_each(|warning| self.note(Finding::Warning(warning)));
        change.is_urgent = compared.is_urgent;
        change.rules = compared.rules;
        change.probes = compared.probes;
        self.release(index, &mut change, &compared.rule_names, &wanted);
        let is_essential = compared.is_essential || !change.frontends.is_empty() || !change.pools.is_empty();
        if is_essential {
            return Some(change);
        }
        change.service.pending = Pending::Cleanup;
        if change.dropped_rules.is_empty() && !compared.cosmetic.is_empty() {
            let fingerprint = Fingerprint::of(&compared.cosmetic);
            if inputs.is_accepted(&Query::LoadBalancer(model.lb), fingerprint) {
                change.rules.clear();
                change.probes.clear();
            } else {
                change.service.pending = Pending::Settings;
                change.service.cosmetic = Some(fingerprint);
            }
        }
        Some(change)
    }

    /// A restricted Service gets a port only once the port has no rule, so two that swap ports would wait for each other.
    fn give_up_ports(&self, model: &ServiceModel) -> Option<LoadBalancerChange> {
        let wants_port_of = |model: &ServiceModel, rule: &Rule| {
            let on_frontend =
                model.frontends.iter().filter(|wanted| frontends_of(rule).any(|name| name == wanted.name));
            let mut wanted_rules = on_frontend.flat_map(|wanted| wanted.rules.iter());
            wanted_rules.any(|wanted| is_forwarded_port(rule, wanted.protocol, wanted.frontend_port))
        };
        let is_handed_over = |rule: &&Rule| {
            let mut neighbours = self.others().filter_map(Desired::model).filter(|other| other.lb == model.lb);
            !wants_port_of(model, rule) && neighbours.any(|other| wants_port_of(other, rule))
        };
        let rules = self.inputs.azure.load_balancer(model.lb).rules_of(&self.desired.parsed().name_prefix);
        let mut change = LoadBalancerChange::new(self.desired, model.lb, Pending::Rules);
        change.dropped_rules = rules.filter(is_handed_over).map(|rule| rule.name.clone()).collect();
        (!change.dropped_rules.is_empty()).then_some(change)
    }

    /// A restricted Service's NSG entries come before its rules. They need the address, and a frontend that ties it to the Service.
    fn needs_frontends_first(&self, model: &ServiceModel) -> bool {
        let rules = &model.nsg_rules;
        let lacks_entries = |frontend: &FrontendModel| match frontend.address {
            Some(_) => !traceability::is_traceable(self.desired.parsed(), frontend),
            // Without a deny rule, entries change nothing on a private address.
            None => !frontend.exists && rules.denies_others,
        };
        rules.is_restricted && !rules.targets_nodes && model.frontends.iter().any(lacks_entries)
    }

    fn obstacle(&self, model: &ServiceModel) -> Option<Finding> {
        let inputs = self.inputs;
        let azure = inputs.azure;
        if !azure.load_balancer(model.lb).is_certain() {
            return Some(Finding::Blocked(Blocked::Unread(Query::LoadBalancer(model.lb))));
        }
        if !model.public_ips().all(|(_, public_ip)| public_ip::is_usable(inputs, &public_ip.id)) {
            return Some(Finding::Waits(Pending::PublicIp));
        }
        let is_moving =
            azure.load_balancers().iter().any(|index| index.lb != model.lb && holds_address_of(index, model));
        // A rule of a restricted Service would forward whatever the NSG admits until its own entries are there.
        let awaits_nsg = self.nsg_pending.contains(self.desired.uid())
            && model.nsg_rules.is_restricted
            && !are_rules_in_place(inputs, self.desired.parsed(), model);
        (is_moving || awaits_nsg).then_some(Finding::Waits(Pending::Rules))
    }

    fn is_in_place(&mut self, model: &ServiceModel, change: Option<&LoadBalancerChange>) -> bool {
        let resource = Query::LoadBalancer(model.lb);
        let mut writes = self.inputs.writes.of(self.desired.uid());
        let is_being_written = writes.any(|write| write.resource == resource && write.pending == Pending::Rules);
        if is_being_written || change.is_none_or(|change| change.service.pending == Pending::Rules) {
            return false;
        }
        let state = &self.inputs.azure.load_balancer(model.lb).document().properties.provisioning_state;
        if *state == azure_ccm_arm::ProvisioningState::Failed {
            self.note(Finding::Waits(Pending::Rules));
            return false;
        }
        if state.is_in_progress() && !self.desired.parsed().is_published() {
            self.note(Finding::WaitsForOthers(Pending::Rules, resource));
            return false;
        }
        true
    }

    fn others(&self) -> impl Iterator<Item = &Desired<'_>> {
        self.group.iter().filter(|other| other.uid() != self.desired.uid())
    }
}

/// An existing public frontend as it is to be, unless it has the model's gateway already.
fn with_other_gateway(index: &LoadBalancerIndex, model: &FrontendModel) -> Option<Frontend> {
    let actual = index.frontend(&model.name).filter(|actual| actual.properties.public_ip.is_some())?;
    if actual.properties.gateway.as_ref().map(|gateway| &gateway.id) == model.gateway.as_ref() {
        return None;
    }
    let mut frontend = actual.clone();
    frontend.properties.gateway = model.gateway.clone().map(Into::into);
    Some(frontend)
}

fn new_frontend(model: &FrontendModel) -> Frontend {
    let private = match &model.source {
        FrontendAddress::Private(private) => private,
        FrontendAddress::Public(public_ip) => {
            let properties = FrontendProperties {
                public_ip: Some(public_ip.id.clone().into()),
                gateway: model.gateway.clone().map(Into::into),
                ..Default::default()
            };
            return Frontend::new(model.name.clone(), properties);
        }
    };
    let allocation = if model.address.is_some() { Allocation::Static } else { Allocation::Dynamic };
    let mut properties = FrontendProperties {
        subnet: Some(private.subnet.clone().into()),
        allocation: allocation.into(),
        private_ip: model.address.map(|address| address.to_string()),
        ..Default::default()
    };
    if model.family == Family::V6 {
        properties.version = Family::V6.into();
    }
    Frontend { zones: private.zones.clone(), ..Frontend::new(model.name.clone(), properties) }
}

impl LoadBalancerChange {
    fn new(desired: &Desired<'_>, lb: LbId, pending: Pending) -> Self {
        Self {
            service: Requester::new(desired.uid(), pending),
            lb,
            name_prefix: desired.parsed().name_prefix.clone(),
            frontends: Vec::new(),
            pools: Vec::new(),
            probes: Vec::new(),
            rules: Vec::new(),
            dropped_rules: Vec::new(),
            released: PartNames::default(),
            moving_frontends: Vec::new(),
            is_urgent: false,
        }
    }

    fn adds_or_changes(&self) -> bool {
        !(self.frontends.is_empty() && self.pools.is_empty() && self.probes.is_empty() && self.rules.is_empty())
    }

    /// Whether the change calls for a write. The last frontend of a load balancer that must stay is left where it is.
    fn has_effect(&self, inputs: &Inputs<'_>) -> bool {
        if self.adds_or_changes() || !self.dropped_rules.is_empty() {
            return true;
        }
        let index = inputs.azure.load_balancer(self.lb);
        let released = &self.released;
        let is_unused = |name: &&Name| index.frontend(name).is_some() && !index.is_frontend_used(name);
        let unused_frontends = released.frontends.iter().filter(is_unused).count();
        let is_stuck = || index.frontends().len() == 1 && model::must_stay(inputs, index, &released.pools);
        (unused_frontends > 0 && !is_stuck())
            || released.probes.iter().any(|name| index.probe(name).is_some() && index.rules_using_probe(name) == 0)
            || released.pools.iter().any(|name| index.rules_using_pool(name) == 0)
    }

    /// Whether an id that Azure's refusal names points to this change.
    fn concerns(&self, id: &ResourceId) -> bool {
        let properties = self.frontends.iter().map(|frontend| &frontend.properties);
        let mut referenced = properties
            .flat_map(|properties| properties.public_ip.iter().chain(&properties.subnet).chain(&properties.gateway));
        id.name().starts_with(self.name_prefix.as_str()) || referenced.any(|reference| reference.id == *id)
    }
}

impl Changes {
    fn note_going_frontends(&mut self, inputs: &Inputs<'_>) {
        for change in &self.ready {
            let index = inputs.azure.load_balancer(change.lb);
            let together = || self.ready.iter().filter(|other| other.lb == change.lb);
            let goes_away = |rule: &Rule| {
                together().any(|other| {
                    other.dropped_rules.contains(&rule.name) || other.rules.iter().any(|new| new.name == rule.name)
                })
            };
            let is_taken_up = |name: &Name| {
                together().flat_map(|other| &other.rules).flat_map(frontends_of).any(|used| used == *name)
            };
            let removed = change
                .released
                .frontends
                .iter()
                .filter(|name| index.rules_on(name).all(goes_away) && !is_taken_up(name));
            let keeps_public_ip = |new: &&Frontend| {
                new.properties.public_ip.is_some()
                    && index.frontend(&new.name).and_then(FrontendIp::of) == FrontendIp::of(new)
            };
            let replaced = change.frontends.iter().filter(|new| !keeps_public_ip(new)).map(|frontend| &frontend.name);
            for name in removed.chain(replaced).filter(|name| index.frontend(name).is_some()) {
                self.going_frontends.entry(change.service.uid.clone()).or_default().push(index.frontend_id(name));
            }
        }
    }

    pub(super) fn going_frontends(&self, uid: &Uid) -> &[ResourceId] {
        self.going_frontends.get(uid).map_or(&[], Vec::as_slice)
    }

    pub(super) fn are_rules_in_place(&self, uid: &Uid) -> bool {
        self.rules_in_place.contains(uid)
    }

    /// Takes out a Service's changes, which have to wait.
    pub(super) fn hold_back(&mut self, uid: &Uid, findings: &mut Findings) {
        for change in self.ready.extract_if(.., |change| change.service.uid == *uid) {
            findings.push((uid.clone(), Finding::Waits(change.service.pending)));
        }
    }
}
