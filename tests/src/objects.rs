//! Kubernetes objects, as kubelets and users make them.

use azure_ccm_arm_sim::Vm;
pub use azure_ccm_arm_sim::json::text;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

/// The collection of Nodes.
pub const NODES: &str = "/api/v1/nodes";
/// The collection of Services. It has its own namespace, so that the API server's Service is not among them.
pub const SERVICES: &str = "/api/v1/namespaces/shop/services";
/// The collection of their EndpointSlices.
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// An object's name.
pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// The first address in a Service's status.
pub fn address(service: &Value) -> Option<&str> {
    service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str()
}

/// Whether a Node has a taint.
pub fn has_taint(node: &Value, key: &str) -> bool {
    node["spec"]["taints"].as_array().is_some_and(|taints| taints.iter().any(|taint| taint["key"] == key))
}

/// Whether a cloud provider has initialised a Node.
pub fn is_initialised(node: &Value) -> bool {
    !has_taint(node, UNINITIALIZED)
}

/// Whether a Node has been told that its pods are routed.
pub fn is_routed(node: &Value) -> bool {
    let conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.into_iter().any(|condition| condition["type"] == "NetworkUnavailable" && condition["status"] == "False")
}

pub(crate) fn ready(status: &str) -> Value {
    json!({"type": "Ready", "status": status, "lastTransitionTime": Time(Timestamp::now())})
}

/// A Node as a kubelet registers it.
pub fn new_node(name: &str) -> Value {
    let taints = json!([{"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}]);
    json!({"metadata": {"name": name}, "spec": {"taints": taints}, "status": {"conditions": [ready("True")]}})
}

/// A Node that has been initialised.
pub fn settled_node(vm: &Vm) -> Value {
    let addresses: Value =
        vm.addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
    json!({"metadata": {"name": vm.node_name}, "spec": {"providerID": vm.provider_id()}, "status": {"addresses": addresses, "conditions": [ready("True")]}})
}

/// A Service of type `LoadBalancer` on port 80. The keys of its annotations lack `service.beta.kubernetes.io/`.
pub fn service(name: &str, annotations: &[(&str, &str)]) -> Value {
    let annotations: serde_json::Map<_, _> =
        annotations.iter().map(|(key, value)| (format!("service.beta.kubernetes.io/{key}"), json!(value))).collect();
    json!({"metadata": {"name": name, "annotations": annotations}, "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}})
}

/// The EndpointSlice of a Service with a pod on each of these Nodes.
pub fn slice<'a>(service: &str, nodes: impl IntoIterator<Item = &'a Vm>) -> Value {
    let endpoint =
        |(at, vm): (usize, &Vm)| json!({"addresses": [format!("10.244.0.{}", at + 1)], "nodeName": vm.node_name});
    let endpoints: Value = nodes.into_iter().enumerate().map(endpoint).collect();
    json!({"metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}}, "addressType": "IPv4", "endpoints": endpoints})
}
