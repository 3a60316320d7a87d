//! The rules of a Node's lifecycle. Nothing here does I/O or reads a clock.

use std::time::Duration;

use azure_ccm_backoff::Backoff;
use azure_ccm_component::node::NodeView;
use azure_ccm_vmset::{PowerStatus, ProvisioningState};
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use tokio::time::Instant;

pub(super) const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// It evicts the Node's pods and frees their disks.
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// With a tick and the time of a question, this keeps the gap between answers under a minute.
const MAX_INTERVAL: Duration = Duration::from_secs(55);

/// A longer one would overflow a clock.
pub(super) const MAX_GRACE: Duration = Duration::from_hours(24 * 365);

/// The time between a Node's question number `turns` and its next.
pub(super) fn interval(first: Duration, turns: u32) -> Duration {
    Backoff::new(first, MAX_INTERVAL).delay(turns)
}

/// A VM shows as stopped for a moment while it is created or started, so provisioning must have ended.
pub(super) fn is_shut_down(power: PowerStatus, provisioning: ProvisioningState) -> bool {
    provisioning == ProvisioningState::Succeeded
        && matches!(power, PowerStatus::Stopped | PowerStatus::Deallocating | PowerStatus::Deallocated)
}

/// The taints of a Node whose VM is shut down, unless it has them.
pub(super) fn with_shutdown_taints(node: &NodeView, now: Timestamp) -> Option<Vec<Taint>> {
    let wanted = [(SHUTDOWN, "NoSchedule", None), (OUT_OF_SERVICE, "NoExecute", Some(Time(now)))];
    let missing = wanted.into_iter().filter(|(key, ..)| !node.has_taint(key));
    let added = missing.map(|(key, effect, time_added)| Taint {
        key: key.into(),
        effect: effect.into(),
        time_added,
        value: None,
    });
    Some(node.taints.iter().cloned().chain(added).collect::<Vec<_>>()).filter(|taints| taints.len() > node.taints.len())
}

/// The taints of a Node that is Ready, unless it has just those.
pub(super) fn without_shutdown_taints(node: &NodeView) -> Option<Vec<Taint>> {
    let is_lifted =
        |taint: &Taint| taint.key == SHUTDOWN || (taint.key == OUT_OF_SERVICE && taint.effect == "NoExecute");
    node.taints.iter().any(is_lifted).then(|| node.taints.iter().filter(|taint| !is_lifted(taint)).cloned().collect())
}

/// The moment from which readings count against a Node, or `None` if all do.
///
/// If we saw it appear, our own clock tells, whatever the API server's says. Otherwise its creation time does, which is
/// cut to a whole second.
pub(super) fn matures(
    node: &NodeView,
    appeared: Option<Instant>,
    grace: Duration,
    now: (Instant, Timestamp),
) -> Option<Instant> {
    if let Some(appeared) = appeared {
        return Some(appeared + grace);
    }
    let age =
        node.created.and_then(|created| Duration::try_from(now.1.duration_since(created)).ok()).unwrap_or_default();
    (now.0 + grace + Duration::from_secs(1)).checked_sub(age)
}
