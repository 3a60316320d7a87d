//! The conditions in a Service's status: whether it is served, what it waits for, and what stops it.

use std::time::Duration;

use azure_ccm_lb::{Failure, FailureKind, Pending, Progress, Reported, ServiceStatus, Stage, Warning};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::serving_lists;

const SERVING: &str = "LoadBalancerServing";
const PROVISIONING: &str = "LoadBalancerProvisioning";
const DEGRADED: &str = "LoadBalancerDegraded";
const TRUE: &str = "True";
/// The reason of [`SERVING`] that stands for [`Reported::has_public_ip_to_delete`].
const DELETING_PUBLIC_IP: &str = "DeletingPublicIP";

/// Every client that watches Services is sent each message.
const MAX_MESSAGE_BYTES: usize = 2048;
/// The message of [`SERVING`] has room for the ports of the 300 rules that Azure allows.
const MAX_SERVING_MESSAGE_BYTES: usize = 4096;
const MAX_REASON_BYTES: usize = 1024;

/// The wait before an outcome is written. It lets the watch show a patch that has just carried the same conditions.
const OUTCOME_DELAY: Duration = Duration::from_secs(2);
/// Work that ends sooner than this is never shown.
const WORK_DELAY: Duration = Duration::from_secs(15);
/// The wait when only a message has changed, as one does with each step, and with each of Azure's request ids.
const MESSAGE_DELAY: Duration = Duration::from_mins(1);

/// One entry of `status.conditions`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    last_transition_time: Option<Time>,
}

/// The conditions of one Service that are ours.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Conditions(Vec<Condition>);

impl Condition {
    fn new(kind: &str, holds: bool, reason: &str, message: &str) -> Self {
        let max_bytes = if kind == SERVING { MAX_SERVING_MESSAGE_BYTES } else { MAX_MESSAGE_BYTES };
        Self {
            kind: kind.into(),
            status: if holds { TRUE } else { "False" }.into(),
            reason: reason.into(),
            message: message[..message.floor_char_boundary(max_bytes)].into(),
            last_transition_time: None,
        }
    }

    fn has_same_reason(&self, other: &Self) -> bool {
        self.status == other.status && self.reason == other.reason
    }

    fn says_the_same(&self, other: &Self) -> bool {
        self.has_same_reason(other) && self.message == other.message
    }
}

impl Conditions {
    /// Picks our conditions from all of a Service's conditions.
    pub(super) fn among(mut all: Vec<Condition>) -> Self {
        all.retain(|condition| [SERVING, PROVISIONING, DEGRADED].contains(&condition.kind.as_str()));
        Self(all)
    }

    /// What a Service's conditions should say. `None` if nothing new is known, as after a restart until Azure has been read.
    pub(super) fn wanted(status: &ServiceStatus) -> Option<Self> {
        let only_reads = status.pending.iter().all(|pending| *pending == Pending::Read);
        if status.failure.is_none() && status.progress == Progress::Pending && only_reads {
            return None;
        }
        Some(Self(vec![serving(status), provisioning(status), degraded(status)]))
    }

    /// `LoadBalancerDegraded`, if that is true.
    pub(crate) fn degraded(&self) -> Option<&Condition> {
        self.get(DEGRADED).filter(|condition| condition.status == TRUE)
    }

    /// What a new process takes from these conditions.
    pub(super) fn reported(&self) -> Reported {
        let Some(serving) = self.get(SERVING) else { return Reported::default() };
        let mut reported = serving_lists::read(&serving.message);
        reported.has_public_ip_to_delete = serving.reason == DELETING_PUBLIC_IP;
        reported
    }

    fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    fn all_match(&self, current: &Self, is_match: fn(&Condition, &Condition) -> bool) -> bool {
        self.0.iter().all(|wanted| current.get(&wanted.kind).is_some_and(|current| is_match(wanted, current)))
    }

    /// How long these must have differed from `current` to be worth a patch of their own. `None` if they do not differ.
    pub(super) fn delay(&self, current: &Self) -> Option<Duration> {
        if self.all_match(current, Condition::says_the_same) {
            return None;
        }
        let is_working = self.get(PROVISIONING).is_some_and(|condition| condition.status == TRUE);
        let has_new_failure = self
            .degraded()
            .is_some_and(|wanted| current.degraded().is_none_or(|current| !wanted.has_same_reason(current)));
        if !is_working || has_new_failure {
            Some(OUTCOME_DELAY)
        } else if self.all_match(current, Condition::has_same_reason) {
            Some(MESSAGE_DELAY)
        } else {
            Some(WORK_DELAY)
        }
    }

    /// The entries of a strategic merge patch that turns `current` into these. Such a patch leaves other conditions alone.
    pub(super) fn patch_entries(&self, current: &Self, now: Timestamp) -> Vec<Value> {
        let mut entries = Vec::new();
        for wanted in &self.0 {
            let since = match current.get(&wanted.kind) {
                Some(current) if current.says_the_same(wanted) => continue,
                Some(current) if current.status == wanted.status => current.last_transition_time.clone(),
                _ => None,
            };
            let last_transition_time = Some(since.unwrap_or(Time(now)));
            entries.push(json!(Condition { last_transition_time, ..wanted.clone() }));
        }
        entries
    }

    /// The entries of a strategic merge patch that removes these.
    pub(super) fn removal_entries(&self) -> Vec<Value> {
        self.0.iter().map(|condition| json!({"type": condition.kind, "$patch": "delete"})).collect()
    }
}

/// Whether the Service lacks something that it asks for. Other Warnings are advice.
pub(crate) fn is_shortfall(warning: &Warning) -> bool {
    !matches!(
        warning,
        Warning::InternalSpelling(_)
            | Warning::DefaultProbePath(_)
            | Warning::TcpProbeKept(_)
            | Warning::NodesDeniedOnAllPorts
    )
}

fn serving(status: &ServiceStatus) -> Condition {
    if status.service.stage == Stage::Deleting {
        let reason = if status.to_report.has_public_ip_to_delete { DELETING_PUBLIC_IP } else { "Deleting" };
        let message = serving_lists::append("The load balancer is being removed", &status.to_report);
        return Condition::new(SERVING, false, reason, &message);
    }
    // A Service whose change is pending or refused keeps what it has.
    let has_address = matches!(status.progress, Progress::Served(_)) || !status.service.published.is_empty();
    let lacks_members = status.failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::NoMembers);
    let (is_serving, reason, message) = match &status.failure {
        _ if has_address && !lacks_members => (true, "Serving", "The addresses in the status lead to the Nodes"),
        Some(failure) => (false, reason(failure), "LoadBalancerDegraded has the cause"),
        None => (false, "Provisioning", "The Service has no address yet"),
    };
    Condition::new(SERVING, is_serving, reason, &serving_lists::append(message, &status.to_report))
}

fn provisioning(status: &ServiceStatus) -> Condition {
    if let Some(failure) = &status.failure
        && matches!(failure.kind, FailureKind::Frozen | FailureKind::ClusterIdentity)
    {
        let message = "Waiting for the correction that LoadBalancerDegraded asks for";
        return Condition::new(PROVISIONING, false, reason(failure), message);
    }
    if status.is_complete() {
        return Condition::new(PROVISIONING, false, "Complete", "Nothing is left to do in Azure");
    }
    // The finalizer arrives in the same patch as this condition.
    let awaited = status.pending.iter().filter(|pending| **pending != Pending::Finalizer);
    let awaited: Vec<_> = awaited.map(ToString::to_string).collect();
    let message =
        if awaited.is_empty() { "Waiting for Azure".into() } else { format!("Waiting for {}", awaited.join(", ")) };
    let reason = if status.service.stage == Stage::Deleting { "Deleting" } else { "Provisioning" };
    Condition::new(PROVISIONING, true, reason, &message)
}

fn degraded(status: &ServiceStatus) -> Condition {
    if let Some(failure) = &status.failure {
        return Condition::new(DEGRADED, true, reason(failure), &failure.message);
    }
    match status.warnings.iter().find(|warning| is_shortfall(warning)) {
        Some(warning) => Condition::new(DEGRADED, true, warning.reason(), &warning.to_string()),
        None => Condition::new(DEGRADED, false, "AsExpected", "Nothing that the Service asks for is refused"),
    }
}

fn reason(failure: &Failure) -> &str {
    match failure.kind {
        FailureKind::Frozen => "Frozen",
        FailureKind::NoMembers => "NoPoolMembers",
        FailureKind::ClusterIdentity => "ClusterNameMismatch",
        FailureKind::Guard => "GuardRefused",
        _ => failure.code.as_ref().map(|code| code.as_str()).filter(|code| is_reason(code)).unwrap_or("AzureError"),
    }
}

/// The API server may refuse a whole patch, address and all, for a reason of another form.
fn is_reason(code: &str) -> bool {
    code.len() <= MAX_REASON_BYTES
        && code.starts_with(|first: char| first.is_ascii_alphabetic())
        && code.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn working(awaited: &str, refusal: Option<(&str, &str)>) -> Conditions {
        let (code, message) = refusal.unwrap_or(("AsExpected", ""));
        Conditions(vec![
            Condition::new(PROVISIONING, true, "Provisioning", awaited),
            Condition::new(DEGRADED, refusal.is_some(), code, message),
        ])
    }

    fn complete() -> Conditions {
        let degraded = Condition::new(DEGRADED, false, "AsExpected", "");
        Conditions(vec![Condition::new(PROVISIONING, false, "Complete", ""), degraded])
    }

    fn stored(conditions: &Conditions, now: Timestamp) -> Conditions {
        let entries = conditions.patch_entries(&Conditions::default(), now);
        Conditions::among(serde_json::from_value(entries.into()).unwrap())
    }

    #[test]
    fn outcomes_are_written_soon_and_steps_late() {
        let refused = working("rules", Some(("QuotaExceeded", "request 1")));
        let cases = [
            (complete(), complete(), None),
            (complete(), working("rules", None), Some(WORK_DELAY)),
            (working("rules", None), working("NSG", None), Some(MESSAGE_DELAY)),
            (working("rules", None), refused.clone(), Some(OUTCOME_DELAY)),
            (refused.clone(), working("rules", Some(("QuotaExceeded", "request 2"))), Some(MESSAGE_DELAY)),
            (refused.clone(), working("rules", Some(("Conflict", ""))), Some(OUTCOME_DELAY)),
            (refused, complete(), Some(OUTCOME_DELAY)),
        ];
        for (current, wanted, delay) in cases {
            assert_eq!(wanted.delay(&stored(&current, at(0))), delay, "{current:?} to {wanted:?}");
        }
    }

    #[test]
    fn the_transition_time_changes_only_with_the_status() {
        let current = stored(&working("rules", None), at(0));
        let entries = working("NSG", Some(("Conflict", ""))).patch_entries(&current, at(60));
        assert_eq!(entries[0]["lastTransitionTime"], "1970-01-01T00:00:00Z");
        assert_eq!(entries[1]["lastTransitionTime"], "1970-01-01T00:01:00Z");
        assert!(working("rules", None).patch_entries(&current, at(60)).is_empty());
    }

    #[test]
    fn only_a_word_can_be_a_reason() {
        assert!(is_reason("PublicIPCountLimitReached"));
        assert!(!["", "429", "Invalid.Request", "Bad request"].into_iter().any(is_reason));
    }
}
