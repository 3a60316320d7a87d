//! Builds the Services that the tests give to the engine.

use azure_ccm_lb::{Port, Service, Stage};

pub const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
pub const ON_NODES: (&str, &str) = ("azure-disable-load-balancer-floating-ip", "true");

pub fn service(name: &str, ports: &[u16], annotations: &[(&str, &str)]) -> Service {
    let hash = name
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3));
    let mut service = Service::default();
    service.namespace = "default".into();
    service.name = name.into();
    service.stage = Stage::Active;
    service.uid = format!("{hash:016x}-{:016x}", !hash).as_str().into();
    let port = |number: &u16| {
        let mut port = Port::default();
        port.name = format!("p{number}");
        port.port = *number;
        port.node_port = Some(10_000 + (hash % 40_000) as u16 + number % 10_000);
        port
    };
    service.ports = ports.iter().map(port).collect();
    annotations.iter().for_each(|(key, value)| annotate(&mut service, key, value));
    service
}

pub fn annotate(service: &mut Service, key: &str, value: &str) {
    service.annotations.insert(format!("service.beta.kubernetes.io/{key}"), value.into());
}

pub fn name_prefix(name: &str) -> String {
    format!("a{}", &service(name, &[], &[]).uid.as_str().replace('-', "")[..31])
}
