//! How unreliable the wires and the servers are.

use std::{collections::BTreeMap, time::Duration};

use azure_ccm_arm_sim::{Call, Fault};
use fastrand::Rng;
use tokio::time::Instant;

use crate::world::World;

/// Shorter than the gap between the two answers of a proof. Nothing could tell a longer lapse from a deletion.
const MAX_LAPSE: u64 = 4000;
/// Longer than two answers may be apart and still confirm each other.
const BETWEEN_LAPSES: Duration = Duration::from_mins(3);

/// Each rate is a chance for one call. The default is calm.
#[derive(Debug, Default)]
pub(crate) struct Weather {
    pub(crate) azure_faults: f64,
    pub(crate) false_absences: f64,
    pub(crate) kubernetes_faults: f64,
    pub(crate) watch_lag: Duration,
    /// The longest that a list of Kubernetes objects takes.
    pub(crate) list_time: Duration,
    /// For each resource, when its last run of false 404s ends.
    lapses: BTreeMap<String, Instant>,
}

pub(crate) fn up_to(dice: &mut Rng, milliseconds: u64) -> Duration {
    Duration::from_millis(dice.u64(..=milliseconds))
}

fn pick<T: Copy, const N: usize>(dice: &mut Rng, choices: [T; N]) -> T {
    choices[dice.usize(..N)]
}

impl World {
    pub(crate) fn change_weather(&mut self) {
        let (dice, weather) = (&mut self.dice, &mut self.weather);
        weather.azure_faults = pick(dice, [0.0, 0.05, 0.15, 0.3, 0.6]);
        weather.false_absences = pick(dice, [0.0, 0.05, 0.5]);
        weather.kubernetes_faults = pick(dice, [0.0, 0.0, 0.05, 0.2]);
        weather.watch_lag = Duration::from_millis(pick(dice, [0, 0, 500, 8000]));
        weather.list_time = Duration::from_millis(pick(dice, [0, 1000, 10_000]));
    }

    /// The time that a request or its answer is on the way.
    pub(crate) fn latency(&mut self, fault_rate: f64) -> Duration {
        let is_slow = self.dice.f64() < fault_rate / 8.0;
        if is_slow {
            self.note_fault("slow wire");
        }
        Duration::from_millis(1) + up_to(&mut self.dice, if is_slow { 2000 } else { 30 })
    }

    pub(crate) fn spoil(&mut self, call: &Call) -> Option<Fault> {
        let (name, fault) = self.false_absence(call).or_else(|| self.failure(call))?;
        self.note_fault(name);
        Some(fault)
    }

    fn false_absence(&mut self, call: &Call) -> Option<(&'static str, Fault)> {
        if call.is_write() || !call.shape.ends_with('*') || call.shape.contains("operations") {
            return None;
        }
        let (path, now, lapses) = (call.path.to_lowercase(), call.at, &mut self.weather.lapses);
        lapses.retain(|_, ends| now < *ends + BETWEEN_LAPSES);
        if self.dice.f64() < self.weather.false_absences {
            lapses.entry(path.clone()).or_insert_with(|| now + up_to(&mut self.dice, MAX_LAPSE));
        }
        let absent = Fault::code(404, "ResourceNotFound");
        if lapses.get(&path).is_some_and(|ends| now <= *ends) {
            return Some(("Azure: brief false 404", absent));
        }
        let is_unshown =
            |machine: &crate::actors::Machine| now < machine.shown_at && machine.vm.id.eq_ignore_ascii_case(&path);
        self.machines.iter().any(is_unshown).then_some(("Azure: new VM not shown yet", absent))
    }

    fn failure(&mut self, call: &Call) -> Option<(&'static str, Fault)> {
        if self.dice.f64() >= self.weather.azure_faults {
            return None;
        }
        let raw = |status, body: &str| Fault::Raw(status, Vec::new(), body.into());
        Some(match self.dice.u8(..if call.is_write() { 14 } else { 8 }) {
            0 | 1 => ("Azure: 5xx", Fault::code(pick(&mut self.dice, [500, 502, 503]), "InternalServerError")),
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
