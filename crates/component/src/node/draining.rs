//! Whether a Node should stop getting new connections from load balancers. Draining by probe and draining by
//! `adminState` both ask here, so they never disagree.

use std::fmt;

use k8s_openapi::api::core::v1::Taint;

use super::NodeView;

/// The key of the taint that the node manager sets before a Scheduled Event stops the VM. Operators may set it too.
pub const DRAINING_TAINT: &str = "cloudprovider.azure.microsoft.com/draining";
/// Records that the controller manager, and no operator, set the Node's pool members to `adminState: Down`.
pub const ADMIN_STATE_ANNOTATION: &str = "cloudprovider.azure.microsoft.com/admin-state-down";

/// Why a Node is draining.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DrainReason {
    /// The Node has the taint [`DRAINING_TAINT`].
    DrainingTaint,
    /// Cluster-autoscaler is about to delete the Node.
    ClusterAutoscaler,
    /// Karpenter is about to delete or replace the Node.
    Karpenter,
}

impl DrainReason {
    /// Every reason. A Node that has several is given the first.
    pub const ALL: [Self; 3] = [Self::DrainingTaint, Self::ClusterAutoscaler, Self::Karpenter];

    /// Why a Node with these taints is draining, if it is.
    ///
    /// A cordon is no reason: cordons are routine, and cordoning every Node would stop all traffic.
    pub fn of(taints: &[Taint]) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| taints.iter().any(|taint| taint.key == reason.taint_key()))
    }

    /// The key of the taint that gives this reason.
    pub fn taint_key(self) -> &'static str {
        match self {
            Self::DrainingTaint => DRAINING_TAINT,
            Self::ClusterAutoscaler => "ToBeDeletedByClusterAutoscaler",
            Self::Karpenter => "karpenter.sh/disrupted",
        }
    }

    /// The reason as the value of a metric's label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::DrainingTaint => "draining_taint",
            Self::ClusterAutoscaler => "cluster_autoscaler",
            Self::Karpenter => "karpenter",
        }
    }
}

impl fmt::Display for DrainReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self {
            Self::DrainingTaint => "its VM is about to stop",
            Self::ClusterAutoscaler => "cluster-autoscaler is removing it",
            Self::Karpenter => "Karpenter is disrupting it",
        };
        write!(f, "{cause} (taint {})", self.taint_key())
    }
}

impl NodeView {
    /// Why the Node is draining, if it is.
    pub fn draining(&self) -> Option<DrainReason> {
        DrainReason::of(&self.taints)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason(keys: &[&str]) -> Option<DrainReason> {
        let taints = keys.iter().map(|key| Taint { key: (*key).into(), ..Taint::default() }).collect();
        NodeView { taints, ..NodeView::default() }.draining()
    }

    #[test]
    fn each_of_three_taints_drains_a_node() {
        assert_eq!(reason(&["ToBeDeletedByClusterAutoscaler"]), Some(DrainReason::ClusterAutoscaler));
        assert_eq!(reason(&["karpenter.sh/disrupted"]), Some(DrainReason::Karpenter));
        assert_eq!(
            reason(&["karpenter.sh/disrupted", "cloudprovider.azure.microsoft.com/draining"]),
            Some(DrainReason::DrainingTaint)
        );
    }

    #[test]
    fn a_cordon_or_a_candidate_for_scale_down_does_not_drain() {
        assert_eq!(reason(&["node.kubernetes.io/unschedulable", "DeletionCandidateOfClusterAutoscaler"]), None);
    }
}
