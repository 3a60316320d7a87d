//! The load-balancing rules and health probes that a Service's ports call for.

use std::ops::RangeInclusive;

use azure_ccm_arm::{
    Name,
    network::{Family, LoadDistribution, ProbeProtocol, TransportProtocol},
};
use azure_ccm_config::ProbeMode;
use serde::Serialize;

use crate::{
    Port, Protocol, Service, Settings,
    annotations::{Annotation, AnnotationKey, Annotations},
    names::{Namer, SHARED_PROBE},
    problem::Problem,
};

const DEFAULT_IDLE_MINUTES: u16 = 4;
pub(crate) const DEFAULT_TIMING: ProbeTiming = ProbeTiming { interval: 5, threshold: 2 };
/// Azure refuses a probe that takes this long to mark a member down.
pub(crate) const MAX_PROBE_SECONDS: u16 = 120;

/// A load-balancing rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RuleSpec {
    /// The rule's name in Azure.
    pub name: Name,
    /// `All` for SCTP and for HA ports.
    pub protocol: TransportProtocol,
    /// 0 is every port.
    pub frontend_port: u16,
    /// The frontend port with floating IP, and else the node port.
    pub backend_port: u16,
    /// Whether packets reach a Node with the frontend's address as their destination.
    pub floating_ip: bool,
    /// Whether an idle connection is ended with a TCP reset.
    pub tcp_reset: bool,
    /// When a connection counts as idle.
    pub idle_minutes: u16,
    /// What is hashed to choose a member.
    pub distribution: LoadDistribution,
    /// Without a probe, every member counts as healthy.
    pub probe: Option<ProbeSpec>,
}

/// A health probe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProbeSpec {
    /// The probe's name in Azure.
    pub name: Name,
    /// How the Nodes are probed.
    pub protocol: ProbeProtocol,
    /// The port on the Nodes.
    pub port: u16,
    /// The request path of an HTTP or HTTPS probe.
    pub path: Option<String>,
    /// Seconds between probes.
    pub interval: u16,
    /// Failed probes that take a Node out.
    pub threshold: u16,
    /// The probe is HTTP, and nobody said of which path.
    #[serde(skip)]
    pub(crate) has_default_path: bool,
    /// The probe is HTTP only because of the port's `appProtocol`.
    #[serde(skip)]
    pub(crate) is_implied_by_app_protocol: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct ProbeTiming {
    pub(crate) interval: u16,
    pub(crate) threshold: u16,
}

struct ProbeReader<'a> {
    settings: &'a Settings,
    service: &'a Service,
    annotations: Annotations<'a>,
    namer: &'a Namer,
}

pub(super) fn read(
    settings: &Settings,
    service: &Service,
    internal: bool,
    family: Family,
    namer: &Namer,
) -> Result<Vec<RuleSpec>, Problem> {
    let annotations = Annotations::of(service);
    let probes = ProbeReader { settings, service, annotations, namer };
    let idle_minutes = annotations.number(Annotation::IdleTimeout, 4..=100)?.unwrap_or(DEFAULT_IDLE_MINUTES);
    let tcp_reset = !annotations.switch(Annotation::NoTcpReset)?;
    let distribution = if service.client_ip_affinity { LoadDistribution::SourceIp } else { LoadDistribution::Default };
    // Azure has no floating IP for internal IPv6.
    let can_float = !(internal && family == Family::V6);
    let common_probe = probes.common_probe()?;

    if internal
        && annotations.switch(Annotation::HaPorts)?
        && let Some(first) = service.ports.first()
    {
        let name = namer.rule(first.protocol, first.port);
        let probe = match common_probe {
            Some(probe) => Some(probe),
            None => probes.first_port_probe()?.map(|probe| ProbeSpec { name: name.clone(), ..probe }),
        };
        return Ok(vec![RuleSpec {
            name,
            protocol: TransportProtocol::All,
            frontend_port: 0,
            backend_port: 0,
            floating_ip: can_float,
            tcp_reset,
            idle_minutes,
            distribution,
            probe,
        }]);
    }

    let floating_ip = can_float && !annotations.switch(Annotation::NoFloatingIp)?;
    let mut rules = Vec::new();
    for port in &service.ports {
        if annotations.switch(Annotation::PortNoRule.for_port(port.port))? {
            continue;
        }
        if port.protocol == Protocol::Sctp && !internal {
            return Err(Problem::PublicSctp(port.port));
        }
        if port.port == u16::MAX {
            return Err(Problem::HighestPort);
        }
        let probe = match &common_probe {
            _ if annotations.switch(Annotation::PortNoProbe.for_port(port.port))? => None,
            Some(probe) if !probes.overrides_local_probe(port) => Some(probe.clone()),
            _ => probes.port_probe(port)?,
        };
        rules.push(RuleSpec {
            name: namer.rule(port.protocol, port.port),
            protocol: port.protocol.in_rule(),
            frontend_port: port.port,
            backend_port: if floating_ip { port.port } else { node_port(port)? },
            floating_ip,
            tcp_reset: tcp_reset && port.protocol == Protocol::Tcp,
            idle_minutes,
            distribution,
            probe,
        });
    }
    Ok(rules)
}

pub(super) fn node_port(port: &Port) -> Result<u16, Problem> {
    port.node_port.ok_or(Problem::NoNodePort(port.port))
}

impl ProbeReader<'_> {
    /// The probe of kube-proxy that the Service's ports share, if there is one.
    fn common_probe(&self) -> Result<Option<ProbeSpec>, Problem> {
        let options = &self.settings.options;
        let Some(port) = self.service.health_check_port else {
            if options.probe_mode != ProbeMode::Shared {
                return Ok(None);
            }
            let path = &options.shared_probe_path;
            return Ok(Some(http_probe(SHARED_PROBE.into(), options.shared_probe_port, path, DEFAULT_TIMING)));
        };
        // Azure puts the PROXY header on probes too, and kube-proxy does not understand it.
        let has_proxy_header = self.annotations.switch(Annotation::PrivateLinkCreate)?
            && self.annotations.switch(Annotation::PrivateLinkProxyProtocol)?;
        if has_proxy_header {
            return Ok(None);
        }
        Ok(Some(http_probe(self.namer.rule(Protocol::Tcp, port), port, "/healthz", self.timing(port)?)))
    }

    /// A port of a Local Service that names what to probe has a probe of its own. The Service's other ports keep kube-proxy's.
    fn overrides_local_probe(&self, port: &Port) -> bool {
        let key = Annotation::PortProbePort.for_port(port.port);
        self.service.is_local() && port.protocol == Protocol::Tcp && self.annotations.text(key).is_some()
    }

    fn first_port_probe(&self) -> Result<Option<ProbeSpec>, Problem> {
        self.service.ports.iter().find_map(|port| self.port_probe(port).transpose()).transpose()
    }

    fn port_probe(&self, port: &Port) -> Result<Option<ProbeSpec>, Problem> {
        if port.protocol != Protocol::Tcp {
            return Ok(None);
        }
        let for_port = self.protocol(Annotation::PortProbeProtocol.for_port(port.port))?;
        let for_service = self.protocol(Annotation::ProbeProtocol.into())?;
        // An `appProtocol` may be anything, and what a probe cannot speak is probed over TCP.
        let by_app_protocol =
            port.app_protocol.as_deref().map(|text| parse_protocol(text).unwrap_or(ProbeProtocol::Tcp));
        let protocol = for_port.or(by_app_protocol).or(for_service).unwrap_or(ProbeProtocol::Tcp);
        let is_http = protocol != ProbeProtocol::Tcp;
        let is_annotated_as_http = for_port.or(for_service).is_some_and(|protocol| protocol != ProbeProtocol::Tcp);

        let path_for_port = self.annotations.text(Annotation::PortProbePath.for_port(port.port));
        let path = path_for_port.or(self.annotations.text(Annotation::ProbePath));
        let has_default_path = is_http && path.is_none();
        let ProbeTiming { interval, threshold } = self.timing(port.port)?;
        Ok(Some(ProbeSpec {
            name: self.namer.rule(port.protocol, port.port),
            protocol,
            port: self.probed_port(port)?,
            path: is_http.then(|| path.unwrap_or("/").to_owned()),
            interval,
            threshold,
            has_default_path,
            is_implied_by_app_protocol: has_default_path && !is_annotated_as_http,
        }))
    }

    fn protocol(&self, key: AnnotationKey) -> Result<Option<ProbeProtocol>, Problem> {
        let Some(text) = self.annotations.text(key) else { return Ok(None) };
        parse_protocol(text).map(Some).ok_or_else(|| self.annotations.invalid(key, "tcp, http or https"))
    }

    fn probed_port(&self, port: &Port) -> Result<u16, Problem> {
        let key = Annotation::PortProbePort.for_port(port.port);
        let Some(text) = self.annotations.text(key) else { return node_port(port) };
        let number = text.parse::<u16>().ok().filter(|number| *number > 0);
        let is_meant = |other: &&Port| match number {
            Some(number) => other.port == number,
            None => other.name.eq_ignore_ascii_case(text),
        };
        match (self.service.ports.iter().filter(is_meant).min_by_key(|other| other.protocol), number) {
            (Some(other), _) => node_port(other),
            (None, Some(number)) => Ok(number),
            (None, None) => {
                Err(self.annotations.invalid(key, "the name of one of the Service's ports, or a port number"))
            }
        }
    }

    fn timing(&self, port: u16) -> Result<ProbeTiming, Problem> {
        // The lowest value is also the default.
        let number = |for_port: Annotation, for_service: Annotation, range: RangeInclusive<u16>| match self
            .annotations
            .number(for_port.for_port(port), range.clone())?
        {
            Some(number) => Ok::<_, Problem>(number),
            None => Ok(self.annotations.number(for_service, range.clone())?.unwrap_or(*range.start())),
        };
        let interval = number(Annotation::PortProbeInterval, Annotation::ProbeInterval, DEFAULT_TIMING.interval..=59)?;
        let threshold = number(Annotation::PortProbeCount, Annotation::ProbeCount, DEFAULT_TIMING.threshold..=23)?;
        if interval * threshold >= MAX_PROBE_SECONDS {
            return Err(Problem::SlowProbe { interval, threshold });
        }
        Ok(ProbeTiming { interval, threshold })
    }
}

fn http_probe(name: Name, port: u16, path: &str, timing: ProbeTiming) -> ProbeSpec {
    ProbeSpec {
        name,
        protocol: ProbeProtocol::Http,
        port,
        path: Some(path.into()),
        interval: timing.interval,
        threshold: timing.threshold,
        has_default_path: false,
        is_implied_by_app_protocol: false,
    }
}

fn parse_protocol(text: &str) -> Option<ProbeProtocol> {
    azure_ccm_arm::Extensible::from(text.trim()).known()
}
