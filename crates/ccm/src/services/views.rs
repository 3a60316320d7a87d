//! What is kept of Services and EndpointSlices.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use azure_ccm_arm::network::Family;
use azure_ccm_component::watch::{Meta, ObjectKey, View};
use azure_ccm_lb::{Port, Protocol, Service, Stage, Uid, may_be_meant_for_us};
use k8s_openapi::api::{
    core::v1::{self as core, LoadBalancerStatus, ServicePort, ServiceSpec},
    discovery::v1::{EndpointConditions, EndpointSlice},
};
use serde::Deserialize;

use super::conditions::{Condition, Conditions};

pub(super) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
pub(super) const SERVICE_NAME: &str = "kubernetes.io/service-name";

#[derive(Debug, PartialEq)]
pub(super) struct ServiceView {
    pub(super) uid: Uid,
    /// A Service with a `loadBalancerClass` is another controller's.
    pub(super) has_class: bool,
    /// `None` unless the Service wants a load balancer of ours, or has our finalizer.
    pub(super) service: Option<Arc<Service>>,
    pub(super) conditions: Conditions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ServiceDocument {
    metadata: Meta,
    spec: ServiceSpec,
    status: ServiceStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServiceStatus {
    load_balancer: Option<LoadBalancerStatus>,
    conditions: Option<Vec<Condition>>,
}

impl View for ServiceView {
    type Of = core::Service;
    type Document = ServiceDocument;

    fn split(ServiceDocument { mut metadata, spec, status }: ServiceDocument) -> (Meta, Self) {
        let has_class = spec.load_balancer_class.is_some();
        let is_wanted =
            spec.type_.as_deref() == Some("LoadBalancer") && !has_class && metadata.deletion_timestamp.is_none();
        let stage = match (is_wanted, metadata.finalizers.iter().any(|finalizer| finalizer == FINALIZER)) {
            (true, true) => Some(Stage::Active),
            (true, false) => Some(Stage::NeedsFinalizer),
            (false, true) => Some(Stage::Deleting),
            (false, false) => None,
        };
        let mut own_status = if has_class { ServiceStatus::default() } else { status };
        let conditions = Conditions::among(own_status.conditions.take().unwrap_or_default());
        let service = stage.map(|stage| Arc::new(service(&mut metadata, spec, own_status, &conditions, stage)));
        let uid = metadata.uid.as_str().into();
        (metadata, Self { uid, has_class, service, conditions })
    }
}

fn service(
    metadata: &mut Meta,
    spec: ServiceSpec,
    status: ServiceStatus,
    conditions: &Conditions,
    stage: Stage,
) -> Service {
    let mut service = Service::default();
    service.namespace = metadata.namespace.clone().unwrap_or_default();
    service.name.clone_from(&metadata.name);
    service.uid = metadata.uid.as_str().into();
    service.stage = stage;
    service.created = metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second());
    service.annotations_hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&metadata.annotations);
    service.annotations = std::mem::take(&mut metadata.annotations);
    service.annotations.retain(|key, _| may_be_meant_for_us(key));
    service.labels = std::mem::take(&mut metadata.labels);
    service.ports = spec.ports.into_iter().flatten().map(port).collect();
    let families = spec.ip_families.iter().flatten();
    service.families = families.map(|family| Family::from_version(&family.as_str().into())).collect();
    service.load_balancer_ip = spec.load_balancer_ip;
    service.source_ranges = spec.load_balancer_source_ranges.unwrap_or_default();
    service.client_ip_affinity = spec.session_affinity.as_deref() == Some("ClientIP");
    if spec.external_traffic_policy.as_deref() == Some("Local") {
        service.health_check_port = number(spec.health_check_node_port);
    }
    let ingress = status.load_balancer.and_then(|status| status.ingress).unwrap_or_default();
    service.published = ingress.iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok()).collect();
    service.reported = conditions.reported();
    service
}

fn number(port: Option<i32>) -> Option<u16> {
    u16::try_from(port?).ok().filter(|port| *port > 0)
}

fn port(given: ServicePort) -> Port {
    let mut port = Port::default();
    port.protocol = match given.protocol.as_deref() {
        Some("UDP") => Protocol::Udp,
        Some("SCTP") => Protocol::Sctp,
        _ => Protocol::Tcp,
    };
    port.name = given.name.unwrap_or_default();
    port.app_protocol = given.app_protocol;
    port.port = number(Some(given.port)).unwrap_or_default();
    port.node_port = number(given.node_port);
    port
}

#[derive(Debug, PartialEq)]
pub(super) struct SliceView {
    /// `namespace/name`.
    pub(super) service: ObjectKey,
    /// The Nodes of all endpoints, ready or not: the health probe tells those apart.
    pub(super) nodes: BTreeSet<Arc<str>>,
    pub(super) ready_nodes: BTreeSet<Arc<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct SliceDocument {
    metadata: Meta,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    node_name: Option<Arc<str>>,
    conditions: Option<EndpointConditions>,
}

impl View for SliceView {
    type Of = EndpointSlice;
    type Document = SliceDocument;

    fn split(SliceDocument { metadata, endpoints }: SliceDocument) -> (Meta, Self) {
        let name = metadata.labels.get(SERVICE_NAME).map_or("", String::as_str);
        let service = format!("{}/{name}", metadata.namespace.as_deref().unwrap_or_default());
        // Kubernetes takes an endpoint of unknown readiness for ready.
        let is_ready = |endpoint: &&Endpoint| endpoint.conditions.as_ref().and_then(|state| state.ready) != Some(false);
        let ready = endpoints.iter().flatten().filter(is_ready);
        let ready_nodes = ready.filter_map(|endpoint| endpoint.node_name.clone()).collect();
        let nodes = endpoints.into_iter().flatten().filter_map(|endpoint| endpoint.node_name).collect();
        (metadata, Self { service: service.into(), nodes, ready_nodes })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn annotations_under_a_mistaken_prefix_reach_the_engine_and_unrelated_ones_do_not() {
        let mistaken = ["azure-load-balancer-internal", "service.kubernetes.io/azure-load-balancer-internal"];
        let annotations = json!({mistaken[0]: "true", mistaken[1]: "true", "example.com/owner": "shop"});
        let document = json!({"metadata": {"annotations": annotations}, "spec": {"type": "LoadBalancer"}});
        let (_, view) = ServiceView::split(serde_json::from_value(document).unwrap());
        assert_eq!(view.service.unwrap().annotations.keys().collect::<Vec<_>>(), mistaken);
    }
}
