//! One Service, and an engine for it.

use azure_ccm_arm_sim::{GROUP, LOCATION, SUBSCRIPTION, Sim};
use azure_ccm_config::Config;
use azure_ccm_lb::{Engine, Port, Service, Settings, Stage, annotation_reference};
use azure_ccm_vmset::{Registry, conformance};

pub fn service(annotations: &[(u8, &str)]) -> Service {
    let (mut service, mut port) = (Service::default(), Port::default());
    port.name = "http".into();
    port.port = 80;
    port.node_port = Some(30080);
    service.namespace = "shop".into();
    service.name = "web".into();
    service.uid = "01234567-89ab-cdef-0123-456789abcdef".into();
    service.stage = Stage::Active;
    service.ports = vec![port];
    for (key, value) in annotations {
        // Past the end of the reference, the text gives the key too.
        let (key, value) = match annotation_reference().get(usize::from(*key) % (annotation_reference().len() + 2)) {
            Some(known) => (known.key.replace("<port>", "80"), *value),
            None => value.split_once('=').map_or((String::new(), *value), |(key, value)| (key.into(), value)),
        };
        service.annotations.insert(format!("service.beta.kubernetes.io/{key}"), value.into());
    }
    service
}

pub fn engine(sim: &Sim) -> Engine {
    let config = serde_json::json!({
        "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION, "useManagedIdentityExtension": true,
        "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg",
    });
    let config = Config::parse("config", config.to_string().as_bytes(), &|_| None).unwrap().config;
    let inventory = conformance::inventory(sim);
    let (client, registry) = (inventory.client().clone(), Registry::new(inventory, Vec::new()));
    Engine::new(Settings::new(&config, "kubernetes"), client, registry)
}
