//! Decides whether a Node is deleted, tainted or left alone. Nothing here does I/O or reads a clock.

use std::{fmt, sync::Arc, time::Duration};

use azure_ccm_arm::ResourceId;
use azure_ccm_component::node::NodeView;
use azure_ccm_node_identity::Unidentified;
use azure_ccm_vmset::{Condition, PowerStatus, Proof, ProviderId, ProvisioningState};
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use tokio::time::Instant;

pub(super) const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// Makes Kubernetes evict the Node's pods and detach their disks.
const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";
/// A longer grace period would overflow an `Instant`.
const MAX_GRACE_PERIOD: Duration = Duration::from_hours(24 * 365);

/// What to do about a Node.
#[derive(Debug)]
pub(crate) enum LifecycleAction {
    /// The Node is as it should be.
    Nothing,
    /// The VM is gone.
    Delete(Proof),
    /// The VM is shut down, and the Node lacks a shutdown taint.
    Taint(ShutDown),
    /// The Node is Ready, and still has a shutdown taint.
    RemoveTaints,
    /// Something is amiss, but nothing proves that the VM is gone.
    Keep(KeepReason),
    /// Azure gave no answer.
    Unknown(azure_ccm_vmset::Error),
}

/// The power state that a Node is tainted for.
#[derive(Debug)]
pub(crate) struct ShutDown(PowerStatus);

impl fmt::Display for ShutDown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "its VM is {}", format!("{:?}", self.0).to_lowercase())
    }
}

/// Why a Node stays although its VM was not found.
#[derive(Debug, thiserror::Error)]
pub(crate) enum KeepReason {
    #[error("Azure does not show its VM, but the Node is too new for that to count")]
    GracePeriod,
    /// The VM was found by the Node's name, which is a guess.
    #[error("it has no provider ID, and the VM of its name is gone")]
    NoProviderId,
    #[error(transparent)]
    Unidentified(Unidentified),
}

/// Whether Azure is ever asked about this Node's VM.
pub(super) fn is_monitored(node: &NodeView) -> bool {
    !node.is_outside_azure() && !node.deleting
}

/// The VMs that Ready Nodes show to be alive. While Azure hides these too, its 404 for another VM proves nothing.
pub(super) fn live_vms(nodes: &[Arc<NodeView>]) -> Vec<ResourceId> {
    let ready = nodes.iter().filter(|node| node.is_ready() && is_monitored(node));
    let ids = ready.filter_map(|node| node.provider_id.as_ref()?.parse::<ProviderId>().ok());
    ids.map(|id| id.vm().clone()).collect()
}

/// Decides from what Azure said about a Node's VM. `in_grace_period` is true if the Node was still new when Azure was read.
pub(super) fn decide(node: &NodeView, vm: Result<Condition, Unidentified>, in_grace_period: bool) -> LifecycleAction {
    match vm {
        Ok(Condition::Present { power, provisioning }) => {
            let has_both_taints = node.has_taint(SHUTDOWN_TAINT) && node.has_taint(OUT_OF_SERVICE_TAINT);
            if is_shut_down(power, provisioning) && !node.is_ready() && !has_both_taints {
                LifecycleAction::Taint(ShutDown(power))
            } else {
                LifecycleAction::Nothing
            }
        }
        Ok(Condition::Gone(_)) if node.provider_id.is_none() => LifecycleAction::Keep(KeepReason::NoProviderId),
        Ok(Condition::Gone(_)) | Err(Unidentified::NoSuchName(_)) if in_grace_period => {
            LifecycleAction::Keep(KeepReason::GracePeriod)
        }
        Ok(Condition::Gone(proof)) => LifecycleAction::Delete(proof),
        Err(Unidentified::Unknown(error)) => LifecycleAction::Unknown(error),
        Err(reason) => LifecycleAction::Keep(KeepReason::Unidentified(reason)),
    }
}

/// A VM shows as stopped for a moment while it is created or started, so provisioning must have ended.
fn is_shut_down(power: PowerStatus, provisioning: ProvisioningState) -> bool {
    provisioning == ProvisioningState::Succeeded
        && matches!(power, PowerStatus::Stopped | PowerStatus::Deallocating | PowerStatus::Deallocated)
}

/// The Node's taints, with the shutdown taints that it lacks.
pub(super) fn with_shutdown_taints(node: &NodeView, now: Timestamp) -> Vec<Taint> {
    let shutdown = Taint { key: SHUTDOWN_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
    let out_of_service = Taint {
        key: OUT_OF_SERVICE_TAINT.into(),
        effect: "NoExecute".into(),
        time_added: Some(Time(now)),
        value: None,
    };
    let missing = [shutdown, out_of_service].into_iter().filter(|taint| !node.has_taint(&taint.key));
    node.taints.iter().cloned().chain(missing).collect()
}

/// The Node's taints, without the shutdown taints.
pub(super) fn without_shutdown_taints(node: &NodeView) -> Vec<Taint> {
    node.taints.iter().filter(|taint| !is_shutdown_taint(taint)).cloned().collect()
}

/// Whether the Node is Ready and still has a shutdown taint. Like upstream, this does not ask who set the taint.
pub(super) fn has_stale_taints(node: &NodeView) -> bool {
    node.is_ready() && node.taints.iter().any(is_shutdown_taint)
}

fn is_shutdown_taint(taint: &Taint) -> bool {
    taint.key == SHUTDOWN_TAINT || (taint.key == OUT_OF_SERVICE_TAINT && taint.effect == "NoExecute")
}

/// When a Node's grace period ends. ARM can be slow to show a new VM, so earlier reads do not count against the Node.
/// `None` if that was before the monotonic clock began.
///
/// `appeared` is when the watch showed the Node's creation, and is preferred because the API server's clock may be wrong.
/// `now` and `wall_clock` are the same moment on the two clocks.
pub(super) fn grace_ends_at(
    node: &NodeView,
    appeared: Option<Instant>,
    grace_period: Duration,
    now: Instant,
    wall_clock: Timestamp,
) -> Option<Instant> {
    let grace_period = grace_period.min(MAX_GRACE_PERIOD);
    if let Some(appeared) = appeared {
        return Some(appeared + grace_period);
    }
    let age = node.created.and_then(|created| Duration::try_from(wall_clock.duration_since(created)).ok());
    // A creation timestamp is rounded down to a whole second.
    (now + grace_period + Duration::from_secs(1)).checked_sub(age.unwrap_or_default())
}
