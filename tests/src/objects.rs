//! Kubernetes objects, as kubelets and users make them.

use azure_ccm_arm_sim::Vm;
pub use azure_ccm_arm_sim::json::{items, text};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

/// The API path of all Nodes.
pub const NODES: &str = "/api/v1/nodes";
/// The API path of the Services in `shop`. Tests use that namespace, since `default` has the API server's own Service.
pub const SERVICES: &str = "/api/v1/namespaces/shop/services";
/// The API path of the EndpointSlices in `shop`.
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices";
/// The key of the taint that the node manager sets for a scheduled event.
pub const DRAINING_TAINT: &str = "cloudprovider.azure.microsoft.com/draining";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// An object's name.
pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// The first address in a Service's status.
pub fn address(service: &Value) -> Option<&str> {
    service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str()
}

/// Whether a Node has a taint with this key.
pub fn has_taint(node: &Value, key: &str) -> bool {
    items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == key)
}

/// Whether a cloud provider has initialised a Node.
pub fn is_initialised(node: &Value) -> bool {
    !has_taint(node, UNINITIALIZED)
}

/// Whether a Node's `NetworkUnavailable` condition is false, as it is once the Node has its routes.
pub fn is_routed(node: &Value) -> bool {
    let conditions = items(&node["status"]["conditions"]);
    conditions.iter().any(|condition| condition["type"] == "NetworkUnavailable" && condition["status"] == "False")
}

pub(crate) fn ready_condition(status: &str) -> Value {
    json!({"type": "Ready", "status": status, "lastTransitionTime": Time(Timestamp::now())})
}

/// A Node as a kubelet registers it.
pub fn new_node(name: &str) -> Value {
    let taints = json!([{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]);
    json!({"metadata": {"name": name}, "spec": {"taints": taints}, "status": {"conditions": [ready_condition("True")]}})
}

/// The Node of `vm`, as it is after a cloud provider has initialised it.
pub fn settled_node(vm: &Vm) -> Value {
    let addresses: Value =
        vm.addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
    json!({
        "metadata": {"name": vm.node_name},
        "spec": {"providerID": vm.provider_id()},
        "status": {"addresses": addresses, "conditions": [ready_condition("True")]},
    })
}

/// A Service of type `LoadBalancer` on port 80. `service.beta.kubernetes.io/` is put before the key of each annotation.
pub fn service(name: &str, annotations: &[(&str, &str)]) -> Value {
    let annotations: serde_json::Map<_, _> =
        annotations.iter().map(|(key, value)| (format!("service.beta.kubernetes.io/{key}"), json!(value))).collect();
    json!({
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]},
    })
}

/// The EndpointSlice of a Service with a pod on each of these Nodes.
pub fn slice<'a>(service: &str, nodes: impl IntoIterator<Item = &'a Vm>) -> Value {
    let endpoint =
        |(index, vm): (usize, &Vm)| json!({"addresses": [format!("10.244.0.{}", index + 1)], "nodeName": vm.node_name});
    let endpoints: Value = nodes.into_iter().enumerate().map(endpoint).collect();
    json!({
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "endpoints": endpoints,
    })
}
