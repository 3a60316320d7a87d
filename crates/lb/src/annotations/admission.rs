//! The CEL expressions of the chart's ValidatingAdmissionPolicies, made from the annotations' declarations.
//!
//! A policy may deny, so an expression objects only to what `spec` would not take either. It is therefore looser than the
//! parser, and it skips an annotation that the parser would not read for this Service.
//!
//! Whether the probe annotations of a Service with policy `Cluster` are read depends on the cloud config, which a policy cannot
//! see. The chart says so in the variable `clusterServiceProbes`, which it puts before these.

use std::sync::Arc;

use serde::Serialize;

use super::{ALL, ANY_PORT, Annotation, PREFIX, REFERENCE, SWITCH};
use crate::{
    Failure, FailureKind, Service, Settings, Warning,
    spec::{DEFAULT_TIMING, MAX_PROBE_SECONDS, ParsedService},
};

/// What Rust counts as white space, as the inside of a character class. RE2's `\s` is less.
const SPACE: &str = r"\s\x0b\x{85}\p{Z}";
const NUMBER: &str = r"\+?0*\d{1,5}";
const IPV4: &str = r"(0*(25[0-5]|2[0-4]\d|1?\d?\d)\.){3}0*(25[0-5]|2[0-4]\d|1?\d?\d)";
/// CEL's own `isIP` is newer than the policy API, and refuses IPv4-mapped addresses.
const IPV6: &str = r"[\da-fA-F]*:[\da-fA-F:.]+";

/// The parts of the policies that follow from the annotations.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AdmissionRules {
    variables: Vec<Variable>,
    /// Against values that cannot be used.
    values: Vec<Validation>,
    /// Against keys that are not known. Few of those stop a Service, so these are only for warnings.
    keys: Vec<Validation>,
}

#[derive(Debug, Serialize)]
struct Variable {
    name: &'static str,
    expression: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Validation {
    expression: String,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_expression: Option<String>,
}

/// The forms of value that can be judged without Azure.
#[derive(Clone, Copy)]
enum Form {
    Switch,
    Name,
    Number { min: u16, max: u16 },
    Ipv4,
    Ipv6,
    Addresses,
    Ranges,
    ServiceTags,
    DnsLabel,
    IpTags,
    PrefixId,
    GatewayId,
    ProbeProtocol,
    ProbePort,
}

/// The rules of the chart's admission policies.
pub fn admission_rules() -> AdmissionRules {
    AdmissionRules {
        variables: variables(),
        values: ALL
            .iter()
            .filter_map(|annotation| value_validation(*annotation))
            .chain([probe_time_validation()])
            .collect(),
        keys: vec![key_validation()],
    }
}

/// Judges a Service by itself, as the [`Engine`](crate::Engine) does before it looks at Azure.
pub fn validate(settings: &Settings, service: Arc<Service>) -> Result<Vec<Warning>, Failure> {
    let parsed = ParsedService::new(settings, service);
    match parsed.spec {
        Ok(_) => Ok(parsed.warnings),
        Err(problem) => Err(Failure::new(FailureKind::Frozen, problem)),
    }
}

/// An annotation's form, and the conditions under which the parser reads it.
fn form_of(annotation: Annotation) -> Option<(Form, Vec<String>)> {
    use Annotation as A;
    let internal = || "variables.internal".to_owned();
    let public = || "!variables.internal".to_owned();
    let family = |name: &str| format!("'{name}' in variables.families");
    let absent = |other: Annotation| format!("!({} in variables.all)", key(other));
    let address_counts = |overriding: &[Annotation]| {
        let absences: Vec<_> = overriding.iter().copied().map(absent).collect();
        format!("(variables.internal || {})", absences.join(" && "))
    };
    let has_nsg_rules = || format!("!({})", is_on(A::NoNsgRules));
    let is_probed = || "port in variables.probedPorts".to_owned();
    let is_timed = || "port in variables.timedPorts".to_owned();
    let some_port_lacks = |overriding: Annotation| format!("variables.timedPorts.exists(port, {})", absent(overriding));
    let interval = Form::Number { min: DEFAULT_TIMING.interval, max: 59 };
    let count = Form::Number { min: DEFAULT_TIMING.threshold, max: 23 };
    Some(match annotation {
        A::PortNoRule | A::PortNoProbe => (Form::Switch, vec!["port in variables.ports".into()]),
        _ if annotation.reference().value == SWITCH => (Form::Switch, vec![]),
        A::InternalSubnet => (Form::Name, vec![internal()]),
        A::Ipv4 => (Form::Ipv4, vec![family("IPv4"), address_counts(&[A::PublicIpName, A::PublicIpPrefix])]),
        A::Ipv6 => {
            let overriding = [A::PublicIpName, A::PublicIpPrefix, A::PublicIpNameV6, A::PublicIpPrefixV6];
            (Form::Ipv6, vec![family("IPv6"), address_counts(&overriding)])
        }
        A::PublicIpName => (Form::Name, vec![public(), family("IPv4")]),
        A::PublicIpNameV6 => (Form::Name, vec![public(), family("IPv6")]),
        A::PublicIpPrefix => (Form::PrefixId, vec![public(), family("IPv4"), absent(A::PublicIpName)]),
        A::PublicIpPrefixV6 => {
            (Form::PrefixId, vec![public(), family("IPv6"), absent(A::PublicIpName), absent(A::PublicIpNameV6)])
        }
        A::PublicIpGroup => (Form::Name, vec![public()]),
        A::DnsLabel => (Form::DnsLabel, vec![public()]),
        A::IpTags => (Form::IpTags, vec![public()]),
        A::AdditionalAddresses => (Form::Addresses, vec![]),
        A::Gateway => (Form::GatewayId, vec![]),
        A::ProbeProtocol => (Form::ProbeProtocol, vec!["size(variables.probedPorts) > 0".into()]),
        A::ProbeInterval => (interval, vec![some_port_lacks(A::PortProbeInterval)]),
        A::ProbeCount => (count, vec![some_port_lacks(A::PortProbeCount)]),
        A::PortProbeProtocol => (Form::ProbeProtocol, vec![is_probed()]),
        A::PortProbeInterval => (interval, vec![is_timed()]),
        A::PortProbeCount => (count, vec![is_timed()]),
        A::PortProbePort => (Form::ProbePort, vec![is_probed()]),
        A::IdleTimeout => (Form::Number { min: 4, max: 100 }, vec![]),
        A::AllowedRanges | A::SourceRanges => (Form::Ranges, vec![has_nsg_rules()]),
        A::AllowedTags => (Form::ServiceTags, vec![has_nsg_rules()]),
        A::PrivateLinkName | A::PrivateLinkGroup | A::PrivateLinkSubnet => {
            (Form::Name, vec![is_on(A::PrivateLinkCreate)])
        }
        A::PrivateLinkAddressCount => (Form::Number { min: 1, max: 8 }, vec![is_on(A::PrivateLinkCreate)]),
        A::PrivateLinkAddresses => (Form::Addresses, vec![is_on(A::PrivateLinkCreate)]),
        _ => return None,
    })
}

impl Form {
    /// A pattern for the trimmed value, and the same in words.
    fn pattern(self) -> (String, String) {
        let or_empty = |pattern: &str| format!("({pattern})?");
        let (pattern, words) = match self {
            Self::Switch => (or_empty("(?i:true|false)"), "\"true\" or \"false\""),
            Self::Name => (or_empty(r"([\w.()-]|[^\x00-\x7f])+"), "a name of letters, digits, _ . and -"),
            Self::Number { min, max } => {
                return (NUMBER.into(), format!("a whole number from {min} to {max}"));
            }
            Self::Ipv4 => (or_empty(IPV4), "an IPv4 address"),
            Self::Ipv6 => (or_empty(IPV6), "an IPv6 address"),
            Self::Addresses => (format!("[,{SPACE}]*(({IPV4}|{IPV6})([,{SPACE}]+|$))*"), "a list of IP addresses"),
            Self::Ranges => {
                let range = format!(r"({IPV4}/0*(3[0-2]|[12]?\d)|{IPV6}/\d+)");
                let list = format!("{range}([{SPACE}]*,[{SPACE}]*{range})*");
                (or_empty(&list), "networks such as 203.0.113.0/24, with commas between them")
            }
            Self::ServiceTags => (format!(r"[\w.:/*,{SPACE}-]+"), "service tags with commas between them"),
            Self::DnsLabel => (r"[a-zA-Z\d-]{0,63}".into(), "a DNS label of letters, digits and -"),
            Self::IpTags => (
                format!("[,{SPACE}]*([^=,]+=[^=,]+(,[,{SPACE}]*|$))*"),
                "pairs such as RoutingPreference=Internet, with commas",
            ),
            Self::PrefixId => (or_empty("(?is:.*/publicIPPrefixes/.+)"), "the resource id of a public IP prefix"),
            Self::GatewayId => (
                "(?is:.*/loadBalancers/.+/frontendIPConfigurations/.+)".into(),
                "the resource id of a Gateway Load Balancer's frontend IP configuration, and the Service must be public",
            ),
            Self::ProbeProtocol => (or_empty("(?i:tcp|https?)"), "tcp, http or https"),
            Self::ProbePort => {
                (r"\+?0*[1-9]\d{0,4}".into(), "the name of one of the Service's ports, or a port number")
            }
        };
        (pattern, words.into())
    }

    /// Whether the annotation with the CEL expression `key` has this form.
    fn test(self, key: &str) -> String {
        let value = format!("variables.all[{key}].trim()");
        let matches = format!("{value}.matches(r'^{}$')", self.pattern().0);
        match self {
            Self::Number { min, max } => format!("{matches} && int({value}) >= {min} && int({value}) <= {max}"),
            Self::GatewayId => format!("{value} == '' || (!variables.internal && {matches})"),
            Self::ProbePort => {
                let is_name =
                    format!("object.spec.ports.exists(other, has(other.name) && other.name == {value}.lowerAscii())");
                format!("{value} == '' || ({matches} && int({value}) <= 65535) || {is_name}")
            }
            _ => matches,
        }
    }
}

/// The full key, as a CEL expression. One that is keyed by port needs the variable `port`.
fn key(annotation: Annotation) -> String {
    format!("'{PREFIX}{}'", annotation.reference().key.replace(ANY_PORT, "' + string(port) + '"))
}

fn is_on(switch: Annotation) -> String {
    let key = key(switch);
    format!("{key} in variables.all && variables.all[{key}].trim().lowerAscii() == 'true'")
}

fn variables() -> Vec<Variable> {
    let variable = |name, expression: &str| Variable { name, expression: expression.into() };
    let known_keys: Vec<_> = REFERENCE.iter().map(|row| row.key.replace(ANY_PORT, r"\d+")).collect();
    // To object to an old value would block every later write of the Service, also the removal of a finalizer.
    let changed = "variables.all.filter(key, !(key in variables.old) || variables.old[key] != variables.all[key])";
    let unknown = format!(
        "variables.changed.filter(key, (key.startsWith('{PREFIX}azure-') || key.startsWith('{PREFIX}port_')) \
         && !key.matches(r'/({})$'))",
        known_keys.join("|")
    );
    let mut variables = vec![
        variable("all", "has(object.metadata.annotations) ? object.metadata.annotations : {}"),
        variable(
            "old",
            "oldObject != null && has(oldObject.metadata.annotations) ? oldObject.metadata.annotations : {}",
        ),
        variable("changed", changed),
        variable("unknown", &unknown),
        variable("internal", &is_on(Annotation::Internal)),
        variable("families", "has(object.spec.ipFamilies) ? object.spec.ipFamilies : ['IPv4']"),
        variable("ports", "object.spec.ports.map(entry, entry.port)"),
    ];
    variables.extend(probe_variables());
    variables
}

/// `probedPorts` are the ports with a probe of their own. `timedPorts` adds the health check node port, if that is probed.
fn probe_variables() -> Vec<Variable> {
    use Annotation as A;
    let variable = |name, expression: &str| Variable { name, expression: expression.into() };
    let has_proxy_header = format!("{} && {}", is_on(A::PrivateLinkCreate), is_on(A::PrivateLinkProxyProtocol));
    let probes_each_port = format!("variables.local ? {has_proxy_header} : variables.clusterServiceProbes");
    let overrides_local_probe = format!(
        "variables.local && !(variables.internal && {}) && {key} in variables.all && variables.all[{key}].trim() != ''",
        is_on(A::HaPorts),
        key = key(A::PortProbePort)
    );
    let has_probe = format!(
        "variables.internal && {} ? port == variables.tcpPorts[0] : !({}) && !({})",
        is_on(A::HaPorts),
        is_on(A::PortNoRule),
        is_on(A::PortNoProbe)
    );
    vec![
        variable("tcpPorts", "object.spec.ports.filter(entry, entry.protocol == 'TCP').map(entry, entry.port)"),
        variable("local", "object.spec.externalTrafficPolicy == 'Local' && has(object.spec.healthCheckNodePort)"),
        variable("probesEachPort", &probes_each_port),
        variable(
            "probedPorts",
            &format!(
                "variables.tcpPorts.filter(port, (variables.probesEachPort || {overrides_local_probe}) && ({has_probe}))"
            ),
        ),
        variable(
            "timedPorts",
            "(variables.local && !variables.probesEachPort ? [object.spec.healthCheckNodePort] : []) + variables.probedPorts",
        ),
    ]
}

fn value_validation(annotation: Annotation) -> Option<Validation> {
    let (form, mut conditions) = form_of(annotation)?;
    let key = key(annotation);
    conditions.insert(0, format!("({key}) in variables.changed"));
    let mut expression = format!("!({}) || {}", conditions.join(" && "), form.test(&key));
    let short_key = annotation.reference().key;
    if short_key.contains(ANY_PORT) {
        expression = format!("(variables.ports + variables.timedPorts).all(port, {expression})");
    }
    let message = format!("{PREFIX}{short_key} must be {}", form.pattern().1);
    Some(Validation { expression, message, message_expression: None })
}

/// A port's probe has its own interval and count, or else the Service's, or else the defaults.
fn probe_time_validation() -> Validation {
    use Annotation as A;
    let has = |annotation: Annotation| format!("({}) in variables.all", key(annotation));
    let number = |annotation: Annotation| {
        let value = format!("variables.all[{}].trim()", key(annotation));
        // A value that is no number has a validation of its own.
        format!(r"({value}.matches(r'^{NUMBER}$') ? int({value}) : 0)")
    };
    let in_force = |for_port: Annotation, for_service: Annotation, default: u16| {
        format!(
            "({} ? {} : {} ? {} : {default})",
            has(for_port),
            number(for_port),
            has(for_service),
            number(for_service)
        )
    };
    let has_changed = |for_port: Annotation, for_service: Annotation| {
        format!("({} ? {} : {}) in variables.changed", has(for_port), key(for_port), key(for_service))
    };
    let interval = in_force(A::PortProbeInterval, A::ProbeInterval, DEFAULT_TIMING.interval);
    let count = in_force(A::PortProbeCount, A::ProbeCount, DEFAULT_TIMING.threshold);
    let expression = format!(
        "variables.timedPorts.all(port, !({} || {}) || {interval} * {count} < {MAX_PROBE_SECONDS})",
        has_changed(A::PortProbeInterval, A::ProbeInterval),
        has_changed(A::PortProbeCount, A::ProbeCount)
    );
    let interval_key = A::ProbeInterval.reference().key;
    let message = format!(
        "{PREFIX}{interval_key} times the number of probes must be under {MAX_PROBE_SECONDS}, also for each port"
    );
    Validation { expression, message, message_expression: None }
}

fn key_validation() -> Validation {
    const EFFECT: &str = "is not known to the cloud controller manager, and has no effect";
    Validation {
        expression: "size(variables.unknown) == 0".into(),
        message: format!("an annotation {EFFECT}"),
        message_expression: Some(format!("'annotation ' + variables.unknown[0] + ' {EFFECT}'")),
    }
}
