//! Health probes, as Azure's documentation describes them. No recording shows them at work.
//!
//! - Each member of a rule's pool is probed every `intervalInSeconds`, and has that long to answer, or 30 s at most.
//! - A new member is down until its first success.
//! - An HTTP probe that gets a status other than 200, or a reset, takes the member down at once.
//! - Every other change takes `probeThreshold` results in a row.

use std::{collections::HashMap, convert::Infallible, net::IpAddr, time::Duration};

use serde_json::Value;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    Sim, State,
    json::{address, child, children, linked_name, lower_id, text},
};

const MAX_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the load balancers are read for new members and changed probes.
const SCAN_INTERVAL: Duration = Duration::from_millis(250);

/// One probe of one pool member.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProbeRequest {
    /// The member's address.
    pub address: IpAddr,
    /// The port that is probed.
    pub port: u16,
    /// The path of an HTTP or HTTPS probe; `None` for a TCP probe.
    pub path: Option<String>,
}

/// What a member answers to a probe. A member that stays silent is one whose answer never comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeAnswer {
    /// The status 200, or for a TCP probe, an accepted connection.
    Success,
    /// Any other status, or a reset.
    Failure,
}

#[derive(Default)]
pub(crate) struct HealthProbes {
    /// `None` until [`Sim::run_health_probes`] starts.
    targets: Option<HashMap<TargetId, Target>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct TargetId {
    /// The probe's resource id, in lower case.
    probe: String,
    member: IpAddr,
}

struct Target {
    settings: Settings,
    health: Health,
}

#[derive(Clone)]
struct Settings {
    request: ProbeRequest,
    interval: Duration,
    threshold: u64,
}

#[derive(Clone, Copy)]
enum Health {
    NeverUp,
    Up { failures: u64 },
    Down { successes: u64 },
}

impl Settings {
    fn new(probe: &Value, member: IpAddr) -> Option<Self> {
        let properties = &probe["properties"];
        let port = properties["port"].as_u64()?.try_into().ok()?;
        let is_tcp = properties["protocol"] == "Tcp";
        let path = (!is_tcp).then(|| text(&properties["requestPath"]).to_owned());
        Some(Self {
            request: ProbeRequest { address: member, port, path },
            interval: Duration::from_secs(properties["intervalInSeconds"].as_u64()?.max(1)),
            // API versions that lack `probeThreshold` give `numberOfProbes` that meaning.
            threshold: properties["probeThreshold"].as_u64().or(properties["numberOfProbes"].as_u64())?,
        })
    }
}

impl Health {
    /// `answer` is `None` after a timeout.
    fn after(self, answer: Option<ProbeAnswer>, settings: &Settings) -> Self {
        let is_success = answer == Some(ProbeAnswer::Success);
        let is_http_failure = answer == Some(ProbeAnswer::Failure) && settings.request.path.is_some();
        match self {
            Self::NeverUp | Self::Up { .. } if is_success => Self::Up { failures: 0 },
            Self::NeverUp => Self::NeverUp,
            Self::Up { failures } if is_http_failure || failures + 1 >= settings.threshold => {
                Self::Down { successes: 0 }
            }
            Self::Up { failures } => Self::Up { failures: failures + 1 },
            Self::Down { .. } if !is_success => Self::Down { successes: 0 },
            Self::Down { successes } if successes + 1 >= settings.threshold => Self::Up { failures: 0 },
            Self::Down { successes } => Self::Down { successes: successes + 1 },
        }
    }
}

impl Sim {
    /// Probes the members of every load balancer, for as long as the future is polled. `send` carries a probe to a
    /// running VM. The probe of any other address times out.
    ///
    /// If this is never called, every running VM counts as healthy.
    pub async fn run_health_probes<S, F>(&self, send: S) -> Infallible
    where
        S: Fn(ProbeRequest) -> F + Clone + Send + 'static,
        F: Future<Output = ProbeAnswer> + Send + 'static,
    {
        let mut tasks = JoinSet::new();
        let mut probed: HashMap<TargetId, AbortHandle> = HashMap::new();
        loop {
            let ids = self.state.lock().update_probe_targets();
            for (_, task) in probed.extract_if(|id, _| !ids.contains(id)) {
                task.abort();
            }
            while tasks.try_join_next().is_some() {}
            for id in ids {
                probed.entry(id.clone()).or_insert_with(|| tasks.spawn(self.clone().probe_member(id, send.clone())));
            }
            sleep(SCAN_INTERVAL).await;
        }
    }

    async fn probe_member<F: Future<Output = ProbeAnswer>>(self, id: TargetId, send: impl Fn(ProbeRequest) -> F) {
        loop {
            let sent_at = Instant::now();
            let settings = self.state.lock().health_probes.target(&id).map(|target| target.settings.clone());
            let Some(settings) = settings else { return };
            let time_limit = settings.interval.min(MAX_TIMEOUT);
            let is_running = self.state.lock().has_running_vm_at(id.member);
            let answer = if is_running {
                timeout(time_limit, send(settings.request.clone())).await.ok()
            } else {
                sleep(time_limit).await;
                None
            };
            if let Some(target) = self.state.lock().health_probes.target(&id) {
                target.health = target.health.after(answer, &settings);
            }
            sleep_until(sent_at + settings.interval).await;
        }
    }
}

impl HealthProbes {
    fn target(&mut self, id: &TargetId) -> Option<&mut Target> {
        self.targets.as_mut()?.get_mut(id)
    }
}

impl State {
    /// Whether the probe that `reference` names has the member up.
    pub(super) fn is_probed_up(&self, reference: &Value, member: IpAddr) -> bool {
        let Some(targets) = &self.health_probes.targets else { return self.has_running_vm_at(member) };
        let target = targets.get(&TargetId { probe: lower_id(reference), member });
        target.is_some_and(|target| matches!(target.health, Health::Up { .. }))
    }

    /// Makes the targets those that the load balancers have now, and gives their ids.
    fn update_probe_targets(&mut self) -> Vec<TargetId> {
        self.finish_due_operations();
        let previous = self.health_probes.targets.take().unwrap_or_default();
        let mut targets = HashMap::new();
        for stored in self.store.of_type("loadBalancers") {
            let load_balancer = self.in_effect(stored);
            for rule in children(load_balancer, "loadBalancingRules") {
                let reference = &rule["properties"]["probe"];
                let Some(probe) = child(load_balancer, "probes", linked_name(reference)) else { continue };
                for member in self.members_of_rule(load_balancer, rule) {
                    let Some(settings) = Settings::new(probe, member.address) else { continue };
                    let id = TargetId { probe: lower_id(reference), member: member.address };
                    let health = previous.get(&id).map_or(Health::NeverUp, |target| target.health);
                    targets.insert(id, Target { settings, health });
                }
            }
        }
        self.health_probes.targets.insert(targets).keys().cloned().collect()
    }

    fn has_running_vm_at(&self, member: IpAddr) -> bool {
        let has_address = |found: &Value| address(&found["properties"]["privateIPAddress"]) == Some(member);
        let nics = self.store.of_type("networkInterfaces");
        nics.filter(|nic| children(nic, "ipConfigurations").iter().any(has_address))
            .any(|nic| self.is_running(&lower_id(&nic["properties"]["virtualMachine"])))
    }
}
