//! Where Services have ready endpoints. With `externalTrafficPolicy: Local`, only those Nodes pass the health probe.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use azure_ccm_component::clients::describe;
use azure_ccm_lb::{Service, Stage};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, api::ListParams};
use tokio::time::timeout;

use crate::context::Context;

/// What follows for a Service that [`needs_endpoints`] and has none.
pub(crate) const NONE_READY: &str =
    "with externalTrafficPolicy Local, every Node fails the probe; check the selector and the pods";

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
/// Keeps the URL of a list short.
const SERVICES_PER_LIST: usize = 50;
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn needs_endpoints(service: &Service) -> bool {
    service.stage != Stage::Deleting && service.health_check_port.is_some()
}

/// For the `namespace/name` of each of these Services, the Nodes that have a ready endpoint.
pub(crate) async fn ready_nodes(
    context: &Context,
    services: &[&Service],
) -> Result<BTreeMap<String, BTreeSet<String>>, String> {
    let api = Api::<EndpointSlice>::all(context.clients.unfenced());
    let mut ready: BTreeMap<_, _> = services.iter().map(|service| (service.key(), BTreeSet::new())).collect();
    for chunk in services.chunks(SERVICES_PER_LIST) {
        let names: Vec<_> = chunk.iter().map(|service| service.name.to_string()).collect();
        let of_services = ListParams::default().labels(&format!("{SERVICE_NAME_LABEL} in ({})", names.join(",")));
        let slices = match timeout(LIST_TIMEOUT, api.list(&of_services)).await {
            Ok(listed) => listed.map_err(|error| format!("cannot read endpointslices: {}", describe(&error)))?,
            Err(_) => return Err("cannot read endpointslices: the API server did not answer".into()),
        };
        for slice in slices {
            let Some(nodes) = service_of(&slice).and_then(|key| ready.get_mut(&key)) else { continue };
            for endpoint in slice.endpoints {
                // Kubernetes takes an endpoint of unknown readiness for ready.
                if endpoint.conditions.is_none_or(|state| state.ready != Some(false)) {
                    nodes.extend(endpoint.node_name);
                }
            }
        }
    }
    Ok(ready)
}

fn service_of(slice: &EndpointSlice) -> Option<String> {
    let namespace = slice.metadata.namespace.as_ref()?;
    let name = slice.metadata.labels.as_ref()?.get(SERVICE_NAME_LABEL)?;
    Some(format!("{namespace}/{name}"))
}
