//! The rules and health probes that a Service's ports call for.

use azure_ccm_arm::{Name, network::Family};
use azure_ccm_config::ProbeMode;

use crate::{
    Port, Protocol, Service, Settings,
    annotations::{Annotation, Annotations},
    names::{Namer, SHARED_PROBE},
    problem::Problem,
};

const INTERVAL: u16 = 5;
const THRESHOLD: u16 = 2;

#[derive(Clone, Debug)]
pub(crate) struct RuleIntent {
    pub(crate) name: Name,
    pub(crate) protocol: &'static str,
    /// 0 is every port.
    pub(crate) frontend_port: u16,
    pub(crate) backend_port: u16,
    pub(crate) floating_ip: bool,
    pub(crate) tcp_reset: bool,
    pub(crate) idle_minutes: u16,
    pub(crate) probe: Option<ProbeIntent>,
}

#[derive(Clone, Debug)]
pub(crate) struct ProbeIntent {
    pub(crate) name: Name,
    pub(crate) protocol: &'static str,
    pub(crate) port: u16,
    pub(crate) path: Option<String>,
    pub(crate) interval: u16,
    pub(crate) threshold: u16,
    /// It is an HTTP probe, and nobody said of which path.
    pub(crate) path_is_default: bool,
    /// It is an HTTP probe only because of `appProtocol`.
    pub(crate) is_implied: bool,
}

struct Reader<'a> {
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
) -> Result<Vec<RuleIntent>, Problem> {
    let annotations = Annotations(&service.annotations);
    let reader = Reader { settings, service, annotations, namer };
    let idle_minutes = annotations.number(Annotation::IdleTimeout, 4..=100)?.unwrap_or(4);
    let tcp_reset = !annotations.is_on(Annotation::NoTcpReset);
    // Azure has no floating IP for internal IPv6.
    let can_float = !(internal && family == Family::V6);
    if let Some(first) = service.ports.first().filter(|_| internal && annotations.is_on(Annotation::HaPorts)) {
        let name = namer.rule(first.protocol, first.port);
        let probe = match reader.common_probe()? {
            Some(probe) => Some(probe),
            None => {
                let own = service.ports.iter().find_map(|port| reader.own_probe(port).transpose()).transpose()?;
                own.map(|probe| ProbeIntent { name: name.clone(), ..probe })
            }
        };
        return Ok(vec![RuleIntent {
            name,
            protocol: "All",
            frontend_port: 0,
            backend_port: 0,
            floating_ip: can_float,
            tcp_reset,
            idle_minutes,
            probe,
        }]);
    }
    let floating_ip = can_float && !annotations.is_on(Annotation::NoFloatingIp);
    let rule = |port: &Port| {
        if port.protocol == Protocol::Sctp && !internal {
            return Err(Problem::PublicSctp(port.port));
        }
        if port.port == u16::MAX {
            return Err(Problem::HighestPort);
        }
        Ok(RuleIntent {
            name: namer.rule(port.protocol, port.port),
            protocol: port.protocol.in_rule(),
            frontend_port: port.port,
            backend_port: if floating_ip { port.port } else { node_port(port)? },
            floating_ip,
            tcp_reset: tcp_reset && port.protocol == Protocol::Tcp,
            idle_minutes,
            probe: reader.probe(port)?,
        })
    };
    service.ports.iter().filter(|port| !annotations.is_on(Annotation::PortNoRule.of(port.port))).map(rule).collect()
}

pub(super) fn node_port(port: &Port) -> Result<u16, Problem> {
    port.node_port.ok_or(Problem::NoNodePort(port.port))
}

impl Reader<'_> {
    fn probe(&self, port: &Port) -> Result<Option<ProbeIntent>, Problem> {
        if self.annotations.is_on(Annotation::PortNoProbe.of(port.port)) {
            return Ok(None);
        }
        self.common_probe()?.map_or_else(|| self.own_probe(port), |probe| Ok(Some(probe)))
    }

    /// The probe of kube-proxy that serves all of the Service's ports, if there is one.
    fn common_probe(&self) -> Result<Option<ProbeIntent>, Problem> {
        let http = |name, port, path: &str, (interval, threshold)| ProbeIntent {
            name,
            protocol: "Http",
            port,
            path: Some(path.into()),
            interval,
            threshold,
            path_is_default: false,
            is_implied: false,
        };
        let (options, annotations) = (&self.settings.options, self.annotations);
        let Some(port) = self.service.health_check_port else {
            let shared = || {
                http(SHARED_PROBE.into(), options.shared_probe_port, &options.shared_probe_path, (INTERVAL, THRESHOLD))
            };
            return Ok((options.probe_mode == ProbeMode::Shared).then(shared));
        };
        // Azure puts the PROXY header on probes too, and kube-proxy does not understand it.
        let is_proxied = annotations.is_on(Annotation::LinkCreate) && annotations.is_on(Annotation::LinkProxyProtocol);
        let is_redirected = |port: &Port| {
            port.protocol == Protocol::Tcp && annotations.text(Annotation::PortProbePort.of(port.port)).is_some()
        };
        if is_proxied || self.service.ports.iter().any(is_redirected) {
            return Ok(None);
        }
        Ok(Some(http(self.namer.rule(Protocol::Tcp, port), port, "/healthz", self.timing(port)?)))
    }

    fn own_probe(&self, port: &Port) -> Result<Option<ProbeIntent>, Problem> {
        if port.protocol != Protocol::Tcp {
            return Ok(None);
        }
        let annotations = self.annotations;
        let (for_port, for_all) = (
            annotations.text(Annotation::PortProbeProtocol.of(port.port)),
            annotations.text(Annotation::ProbeProtocol),
        );
        let web = for_port.or(port.app_protocol.as_deref()).or(for_all).and_then(web_protocol);
        let path =
            annotations.text(Annotation::PortProbePath.of(port.port)).or(annotations.text(Annotation::ProbePath));
        let (interval, threshold) = self.timing(port.port)?;
        let path_is_default = web.is_some() && path.is_none();
        Ok(Some(ProbeIntent {
            name: self.namer.rule(port.protocol, port.port),
            protocol: web.unwrap_or("Tcp"),
            port: self.probed_port(port)?,
            path: web.map(|_| path.unwrap_or("/").to_owned()),
            interval,
            threshold,
            path_is_default,
            is_implied: path_is_default && for_port.or(for_all).and_then(web_protocol).is_none(),
        }))
    }

    fn probed_port(&self, port: &Port) -> Result<u16, Problem> {
        let key = Annotation::PortProbePort.of(port.port);
        let Some(text) = self.annotations.text(key) else { return node_port(port) };
        let number = text.parse::<u16>().ok().filter(|number| *number > 0);
        let is_meant =
            |other: &&Port| number.map_or_else(|| other.name.eq_ignore_ascii_case(text), |number| other.port == number);
        match self.service.ports.iter().filter(is_meant).min_by_key(|other| other.protocol) {
            Some(other) => node_port(other),
            None => number.ok_or_else(|| {
                self.annotations.invalid(key, "the name of one of the Service's ports, or a port number")
            }),
        }
    }

    fn timing(&self, port: u16) -> Result<(u16, u16), Problem> {
        let number = |for_port: Annotation, for_all: Annotation, least, most| match self
            .annotations
            .number(for_port.of(port), least..=most)?
        {
            Some(number) => Ok::<_, Problem>(number),
            None => Ok(self.annotations.number(for_all, least..=most)?.unwrap_or(least)),
        };
        let interval = number(Annotation::PortProbeInterval, Annotation::ProbeInterval, INTERVAL, 59)?;
        let threshold = number(Annotation::PortProbeCount, Annotation::ProbeCount, THRESHOLD, 23)?;
        if interval * threshold < 120 {
            Ok((interval, threshold))
        } else {
            Err(Problem::SlowProbe(interval, threshold))
        }
    }
}

fn web_protocol(text: &str) -> Option<&'static str> {
    ["Http", "Https"].into_iter().find(|protocol| text.trim().eq_ignore_ascii_case(protocol))
}
