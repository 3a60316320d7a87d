//! Compares one Service's rules and probes with a load balancer's. Fields that we do not set stay as they are.

use std::collections::{BTreeSet, HashMap, HashSet};

use azure_ccm_arm::{
    Name, SubResource,
    network::{LoadDistribution, Probe, ProbeProtocol, Rule, TransportProtocol},
};

use crate::{
    Settings, Warning,
    actual::{LoadBalancerIndex, frontends_of, name_of, pools_of},
    inputs::Inputs,
    model::{FrontendModel, ProbeSpec, RuleSpec, ServiceModel},
    spec::ParsedService,
};

/// What Azure takes a rule's absent `idleTimeoutInMinutes` for.
const DEFAULT_IDLE_MINUTES: i32 = 4;

/// Fields that differ and do not decide whether traffic arrives, each with its wanted value. They never delay an address, and
/// if two writes do not change them, Azure's values are accepted (`executor/unkept.rs`).
type CosmeticFields = BTreeSet<(&'static str, String)>;

#[derive(Default)]
pub(super) struct Comparison {
    /// Those to add or to change.
    pub(super) rules: Vec<Rule>,
    pub(super) probes: Vec<Probe>,
    /// All that the Service wants.
    pub(super) rule_names: HashSet<Name>,
    pub(super) probe_names: HashSet<Name>,
    /// Some difference decides where traffic goes.
    pub(super) is_essential: bool,
    /// Some difference is costing traffic now.
    pub(super) is_urgent: bool,
    pub(super) cosmetic: CosmeticFields,
    pub(super) warnings: Vec<Warning>,
}

/// Whether the load balancer forwards each of the Service's ports as the model has it, under the Service's own rules.
pub(crate) fn are_rules_in_place(inputs: &Inputs<'_>, parsed: &ParsedService, model: &ServiceModel) -> bool {
    let actual = by_name(inputs.azure.load_balancer(model.lb), parsed);
    model.frontends.iter().all(|frontend| {
        let is_in_place =
            |wanted: &RuleSpec| actual.get(&wanted.name).is_some_and(|rule| forwards(rule, frontend, wanted));
        frontend.exists && frontend.rules.iter().all(is_in_place)
    })
}

fn by_name<'a>(index: &'a LoadBalancerIndex, parsed: &ParsedService) -> HashMap<&'a Name, &'a Rule> {
    index.rules_of(&parsed.name_prefix).map(|rule| (&rule.name, rule)).collect()
}

fn forwards(rule: &Rule, frontend: &FrontendModel, wanted: &RuleSpec) -> bool {
    let properties = &rule.properties;
    properties.protocol == wanted.protocol
        && properties.frontend_port == Some(wanted.frontend_port.into())
        && properties.backend_port == Some(wanted.backend_port.into())
        && properties.floating_ip.unwrap_or_default() == wanted.floating_ip
        && frontends_of(rule).all(|name| name == frontend.name)
        && properties.frontend.is_some()
}

pub(super) fn compare(
    inputs: &Inputs<'_>,
    index: &LoadBalancerIndex,
    parsed: &ParsedService,
    model: &ServiceModel,
) -> Comparison {
    let actual_rules = by_name(index, parsed);
    let has_lost_its_rules = parsed.is_published() && actual_rules.is_empty();
    let mut comparison = Comparison { is_urgent: has_lost_its_rules, ..Comparison::default() };
    for frontend in &model.frontends {
        for wanted in frontend.rules.iter() {
            comparison.rule_names.insert(wanted.name.clone());
            if let Some(probe) = &wanted.probe
                && comparison.probe_names.insert(probe.name.clone())
            {
                comparison.probe(inputs.settings, probe, index.probe(&probe.name), wanted.frontend_port);
            }
            comparison.rule(inputs.settings, index, frontend, wanted, actual_rules.get(&wanted.name).copied());
        }
    }
    comparison
}

impl Comparison {
    fn probe(&mut self, settings: &Settings, wanted: &ProbeSpec, actual: Option<&Probe>, service_port: u16) {
        let stays_tcp = wanted.is_implied_by_app_protocol
            && actual.is_some_and(|probe| probe.properties.protocol == ProbeProtocol::Tcp);
        let warning = match (stays_tcp, wanted.has_default_path) {
            (true, _) => Some(Warning::TcpProbeKept(wanted.name.clone())),
            (false, true) => Some(Warning::DefaultProbePath(service_port)),
            (false, false) => None,
        };
        self.warnings.extend(warning);
        let (protocol, path) =
            if stays_tcp { (ProbeProtocol::Tcp, None) } else { (wanted.protocol, wanted.path.as_deref()) };

        let mut cosmetic = CosmeticFields::new();
        let is_essential = actual.is_none_or(|probe| {
            let properties = &probe.properties;
            let actual_path = properties.path.as_deref().unwrap_or_default();
            let threshold =
                if settings.capabilities.probe_threshold { properties.threshold } else { properties.number_of_probes };
            note(&mut cosmetic, "intervalInSeconds", properties.interval, Some(wanted.interval.into()));
            note(&mut cosmetic, "probeThreshold", threshold, Some(wanted.threshold.into()));
            note(&mut cosmetic, "requestPath", actual_path, path.unwrap_or(actual_path));
            self.is_urgent |= properties.port != Some(wanted.port.into());
            // A path that differs in case alone is written too, but it may be Azure that changed the case.
            properties.protocol != protocol
                || properties.port != Some(wanted.port.into())
                || path.is_some_and(|path| !path.eq_ignore_ascii_case(actual_path))
        });
        if !self.record(is_essential, cosmetic) {
            return;
        }
        let mut probe = actual.cloned().unwrap_or_else(|| Probe::new(wanted.name.clone(), Default::default()));
        let properties = &mut probe.properties;
        properties.protocol = protocol.into();
        properties.port = Some(wanted.port.into());
        properties.path = path.map(Into::into);
        properties.interval = Some(wanted.interval.into());
        if settings.capabilities.probe_threshold {
            properties.threshold = Some(wanted.threshold.into());
        } else {
            properties.number_of_probes = Some(wanted.threshold.into());
        }
        self.probes.push(probe);
    }

    fn rule(
        &mut self,
        settings: &Settings,
        index: &LoadBalancerIndex,
        frontend: &FrontendModel,
        wanted: &RuleSpec,
        actual: Option<&Rule>,
    ) {
        let probe_name = wanted.probe.as_ref().map(|probe| &probe.name);
        let disables_snat = settings.options.disable_outbound_snat;
        let is_tcp = wanted.protocol == TransportProtocol::Tcp;
        let mut cosmetic = CosmeticFields::new();
        let is_essential = actual.is_none_or(|rule| {
            let properties = &rule.properties;
            // Azure leaves out fields that have their default, and that is no difference.
            let idle_minutes = properties.idle_timeout.unwrap_or(DEFAULT_IDLE_MINUTES);
            let distribution = properties.distribution.known().unwrap_or(LoadDistribution::Default);
            note(&mut cosmetic, "idleTimeoutInMinutes", idle_minutes, wanted.idle_minutes.into());
            note(&mut cosmetic, "loadDistribution", distribution, wanted.distribution);
            note(
                &mut cosmetic,
                "disableOutboundSnat",
                properties.disable_outbound_snat.unwrap_or_default(),
                disables_snat,
            );
            if is_tcp {
                note(&mut cosmetic, "enableTcpReset", properties.tcp_reset.unwrap_or_default(), wanted.tcp_reset);
            }
            let has_other_probe = properties.probe.as_ref().map(name_of).as_ref() != probe_name;
            self.is_urgent |= has_other_probe;
            has_other_probe || !forwards(rule, frontend, wanted) || !pools_of(rule).eq([frontend.pool.name.clone()])
        });
        if !self.record(is_essential, cosmetic) {
            return;
        }
        let mut rule = actual.cloned().unwrap_or_else(|| Rule::new(wanted.name.clone(), Default::default()));
        let properties = &mut rule.properties;
        properties.protocol = wanted.protocol.into();
        properties.frontend_port = Some(wanted.frontend_port.into());
        properties.backend_port = Some(wanted.backend_port.into());
        properties.floating_ip = Some(wanted.floating_ip);
        properties.idle_timeout = Some(wanted.idle_minutes.into());
        properties.distribution = wanted.distribution.into();
        properties.disable_outbound_snat = Some(disables_snat);
        if is_tcp || (actual.is_none() && wanted.tcp_reset) {
            properties.tcp_reset = Some(wanted.tcp_reset);
        }
        properties.frontend = Some(index.frontend_id(&frontend.name).into());
        properties.probe = probe_name.map(|name| index.id.child("probes", name).into());
        let pool = SubResource::from(index.pool_id(&frontend.pool.name));
        // Azure refuses a rule whose two pool fields disagree.
        if !properties.pools.is_empty() {
            properties.pools = vec![pool.clone()];
        }
        properties.pool = Some(pool);
        self.rules.push(rule);
    }

    /// Gives whether the part is to be written.
    fn record(&mut self, is_essential: bool, mut cosmetic: CosmeticFields) -> bool {
        let differs = is_essential || !cosmetic.is_empty();
        self.is_essential |= is_essential;
        self.cosmetic.append(&mut cosmetic);
        differs
    }
}

fn note<T: PartialEq + std::fmt::Debug>(fields: &mut CosmeticFields, field: &'static str, actual: T, wanted: T) {
    if actual != wanted {
        fields.insert((field, format!("{wanted:?}")));
    }
}
