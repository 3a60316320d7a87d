//! The labels of a Node that have a meaning to a cloud provider.

use std::collections::BTreeMap;

use super::NodeView;
use crate::flags::boolean;

const MANAGED: &str = "kubernetes.azure.com/managed";
const EXCLUDE_FROM_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// A label, and the deprecated label that has the same value.
pub(super) struct LabelPair {
    pub(super) stable: &'static str,
    pub(super) beta: &'static str,
}

pub(super) const INSTANCE_TYPE: LabelPair =
    LabelPair { stable: "node.kubernetes.io/instance-type", beta: "beta.kubernetes.io/instance-type" };
pub(super) const REGION: LabelPair =
    LabelPair { stable: "topology.kubernetes.io/region", beta: "failure-domain.beta.kubernetes.io/region" };
pub(super) const ZONE: LabelPair =
    LabelPair { stable: "topology.kubernetes.io/zone", beta: "failure-domain.beta.kubernetes.io/zone" };

/// One of the two generations of labels for instance type, region and zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopologyLabels {
    /// Such as `topology.kubernetes.io/zone`.
    Stable,
    /// Such as `failure-domain.beta.kubernetes.io/zone`.
    Beta,
}

impl NodeView {
    /// Whether the Node has the label `kubernetes.azure.com/managed=false`, which says that it is no Azure VM.
    pub fn is_unmanaged(&self) -> bool {
        self.labels.get(MANAGED).is_some_and(|value| value.eq_ignore_ascii_case("false"))
    }

    /// Whether the Node has the label that excludes it from load balancers. As in Kubernetes' service controller, any
    /// value excludes but one that Go reads as false.
    pub fn is_excluded_from_load_balancers(&self) -> bool {
        self.labels.get(EXCLUDE_FROM_LOAD_BALANCERS).is_some_and(|value| boolean(value) != Ok(false))
    }

    /// The value of the label `kubernetes.io/os`, which the kubelet sets.
    pub fn operating_system(&self) -> Option<&str> {
        self.labels.get("kubernetes.io/os")
    }

    /// The labels to set so that the other generation has the values of `source`.
    pub fn labels_out_of_step(&self, source: TopologyLabels) -> BTreeMap<&'static str, &str> {
        let mut changes = BTreeMap::new();
        for pair in [INSTANCE_TYPE, REGION, ZONE] {
            let (from, to) = match source {
                TopologyLabels::Stable => (pair.stable, pair.beta),
                TopologyLabels::Beta => (pair.beta, pair.stable),
            };
            if let Some(value) = self.labels.get(from)
                && self.labels.get(to) != Some(value)
            {
                changes.insert(to, value);
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelled(labels: &[(&str, &str)]) -> NodeView {
        let labels: BTreeMap<_, _> = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        NodeView { labels: labels.into(), ..NodeView::default() }
    }

    #[test]
    fn only_a_false_value_keeps_a_labelled_node_in_load_balancers() {
        assert!(!labelled(&[]).is_excluded_from_load_balancers());
        for (value, is_excluded) in [("", true), ("true", true), ("no", true), ("false", false), ("0", false)] {
            let node = labelled(&[(EXCLUDE_FROM_LOAD_BALANCERS, value)]);
            assert_eq!(node.is_excluded_from_load_balancers(), is_excluded, "{value:?}");
        }
    }

    #[test]
    fn a_foreign_provider_id_does_not_make_a_node_unmanaged() {
        let k3s = NodeView { provider_id: Some("k3s://worker".into()), ..NodeView::default() };
        assert!(k3s.has_foreign_provider_id());
        assert!(!k3s.is_unmanaged());
        assert!(labelled(&[(MANAGED, "False")]).is_unmanaged());
        let azure = NodeView { provider_id: Some("Azure:///subscriptions/s".into()), ..NodeView::default() };
        assert!(!azure.is_outside_azure());
    }

    #[test]
    fn labels_are_copied_in_the_direction_asked_for() {
        let node = labelled(&[(ZONE.stable, "eastus-1"), (ZONE.beta, "eastus-2"), (REGION.stable, "eastus")]);
        assert_eq!(node.labels_out_of_step(TopologyLabels::Beta), [(ZONE.stable, "eastus-2")].into());
        assert_eq!(
            node.labels_out_of_step(TopologyLabels::Stable),
            [(ZONE.beta, "eastus-1"), (REGION.beta, "eastus")].into()
        );
    }
}
