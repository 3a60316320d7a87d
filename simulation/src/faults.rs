//! The faults of Azure, of the API server and of the connections to them.

use std::{collections::BTreeMap, time::Duration};

use azure_ccm_arm_sim::{Call, Fault};
use fastrand::Rng;
use tokio::time::Instant;

use crate::{actors::Machine, world::World};

/// A VM that alone answers 404 for longer, while other VMs answer, cannot be told from one that was deleted.
const MAX_404_OF_ONE_VM: Duration = Duration::from_secs(4);
/// Shorter than the two minutes after which 404s count without a witness.
const MAX_404: Duration = Duration::from_secs(100);
/// Two spells of false 404s that are closer together would amount to one longer spell.
const MIN_GAP_BETWEEN_404S: Duration = Duration::from_mins(3);

/// Each rate is the chance for one call. The default has no faults.
#[derive(Debug, Default)]
pub(crate) struct FaultRates {
    pub(crate) azure_errors: f64,
    pub(crate) false_404s: f64,
    pub(crate) kubernetes_errors: f64,
    pub(crate) watch_lag: Duration,
    /// The longest that a list of Kubernetes objects takes.
    pub(crate) max_list_time: Duration,
}

/// When the latest spell of false 404s ends, for each resource and for all VMs together.
#[derive(Debug, Default)]
pub(crate) struct False404s {
    by_path: BTreeMap<String, Instant>,
    all_vms: Option<Instant>,
}

pub(crate) fn random_duration(rng: &mut Rng, max: Duration) -> Duration {
    Duration::from_millis(rng.u64(..=max.as_millis() as u64))
}

pub(crate) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

pub(crate) fn one_in(rng: &mut Rng, count: u32) -> bool {
    rng.u32(..count) == 0
}

impl World {
    pub(crate) fn change_fault_rates(&mut self) {
        let rng = &mut self.rng;
        self.fault_rates = FaultRates {
            azure_errors: pick(rng, [0.0, 0.05, 0.15, 0.3, 0.6]),
            false_404s: pick(rng, [0.0, 0.05, 0.5]),
            kubernetes_errors: pick(rng, [0.0, 0.0, 0.05, 0.2]),
            watch_lag: Duration::from_millis(pick(rng, [0, 0, 500, 8000])),
            max_list_time: Duration::from_secs(pick(rng, [0, 1, 10])),
        };
    }

    /// The time that a request or its answer is on the way.
    pub(crate) fn latency(&mut self, fault_rate: f64) -> Duration {
        let mut max = Duration::from_millis(30);
        if self.rng.f64() < fault_rate / 8.0 {
            self.record_fault("slow connection");
            max = Duration::from_secs(2);
        }
        Duration::from_millis(1) + random_duration(&mut self.rng, max)
    }

    /// Azure answers 404 for every VM and lists none, while most Nodes go NotReady.
    pub(crate) fn lose_all_vms(&mut self) {
        let now = Instant::now();
        let is_too_soon = self.false_404s.all_vms.is_some_and(|ended| now < ended + MIN_GAP_BETWEEN_404S);
        if !self.layout.loses_all_vms || is_too_soon {
            return;
        }
        self.record_fault("Azure: false 404 for all VMs");
        let time = random_duration(&mut self.rng, MAX_404);
        self.false_404s.all_vms = Some(now + time);
        self.azure.lose_vms_for(time);
        for index in 0..self.machines.len() {
            if !one_in(&mut self.rng, 4) {
                self.silence_kubelet(index);
            }
        }
    }

    /// Whether Azure has lately denied that this resource exists.
    pub(crate) fn had_false_404(&self, path: &str) -> bool {
        self.false_404s.by_path.contains_key(&path.to_lowercase())
    }

    /// The fault that a call to Azure meets, if any.
    pub(crate) fn choose_fault(&mut self, call: &Call) -> Option<Fault> {
        if let Some(fault) = self.outage.as_ref().and_then(|outage| outage.fault_of_azure(call)) {
            return Some(fault);
        }
        let (name, fault) = self.false_404(call).or_else(|| self.error(call))?;
        self.record_fault(name);
        Some(fault)
    }

    fn false_404(&mut self, call: &Call) -> Option<(&'static str, Fault)> {
        let reads_one_resource = !call.is_write() && call.shape.ends_with('*') && !call.shape.contains("operations");
        if !reads_one_resource {
            return None;
        }
        let path = call.path.to_lowercase();
        let is_part_of_vm = path.contains("/microsoft.compute/") || path.contains("/networkinterfaces/");
        let spells = &mut self.false_404s.by_path;
        spells.retain(|_, ends| call.at < *ends + MIN_GAP_BETWEEN_404S);
        if self.rng.f64() < self.fault_rates.false_404s && !(is_part_of_vm && self.layout.loses_all_vms) {
            let is_long = !is_part_of_vm && one_in(&mut self.rng, 8);
            let time = random_duration(&mut self.rng, if is_long { MAX_404 } else { MAX_404_OF_ONE_VM });
            spells.entry(path.clone()).or_insert(call.at + time);
        }
        let not_found = Fault::code(404, "ResourceNotFound");
        if spells.get(&path).is_some_and(|ends| call.at <= *ends) {
            return Some(("Azure: false 404", not_found));
        }
        let is_too_new =
            |machine: &Machine| call.at < machine.visible_from && machine.vm.id.eq_ignore_ascii_case(&path);
        self.machines.iter().any(is_too_new).then_some(("Azure: new VM not shown yet", not_found))
    }

    fn error(&mut self, call: &Call) -> Option<(&'static str, Fault)> {
        if self.rng.f64() >= self.fault_rates.azure_errors {
            return None;
        }
        let raw = |status, body: &str| Fault::Raw(status, Vec::new(), body.into());
        Some(match self.rng.u8(..if call.is_write() { 14 } else { 8 }) {
            0 | 1 => ("Azure: 5xx", Fault::code(pick(&mut self.rng, [500, 502, 503]), "InternalServerError")),
            2 => ("Azure: connection reset", Fault::Reset),
            3 => ("Azure: a proxy's 404", raw(404, "<html>Not Found</html>")),
            4 => ("Azure: 401", Fault::code(401, "ExpiredAuthenticationToken")),
            5 => ("Azure: subscription not found", Fault::code(404, "SubscriptionNotFound")),
            6 if !call.is_write() => ("Azure: truncated answer", raw(200, "{\"value\": [")),
            6..=9 => ("Azure: lost answer", Fault::LoseAnswer),
            10 => ("Azure: busy", Fault::code(409, "AnotherOperationInProgress")),
            11 => ("Azure: refusal", Fault::code(400, "BadRequest")),
            _ => ("Azure: failed operation", Fault::FailOperation),
        })
    }
}
