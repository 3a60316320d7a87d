//! With any annotations, a Service is served or told why not, and can be deleted with nothing left.
#![no_main]

mod cluster;

use std::{sync::Arc, time::Duration};

use azure_ccm_arm_sim::Sim;
use azure_ccm_lb::{Engine, Progress, Service, ServiceStatus, Stage};
use tokio::time::timeout;

async fn run(engine: &mut Engine, service: &Service, is_over: impl Fn(&ServiceStatus) -> bool) -> ServiceStatus {
    engine.apply_service(Arc::new(service.clone()));
    let end = async {
        loop {
            match engine.reconcile().changed.into_iter().find(&is_over) {
                Some(status) => return status,
                None => engine.wait().await,
            }
        }
    };
    timeout(Duration::from_mins(10), end).await.unwrap_or_else(|_| panic!("it is stuck: {service:?}"))
}

libfuzzer_sys::fuzz_target!(|annotations: Vec<(u8, &str)>| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (sim, mut service) = (Sim::new(), cluster::service(&annotations));
        let mut engine = cluster::engine(&sim);

        let is_answered = |status: &ServiceStatus| status.failure.is_some() || status.progress != Progress::Pending;
        if let Progress::Served(addresses) = run(&mut engine, &service, is_answered).await.progress {
            service.published = addresses;
        }
        service.stage = Stage::Deleting;
        run(&mut engine, &service, |status| status.progress == Progress::Cleared).await;
        for collection in ["publicIPAddresses", "loadBalancers", "privateLinkServices"] {
            assert!(sim.all(collection).is_empty(), "{collection} are left by {service:?}");
        }
    });
});
