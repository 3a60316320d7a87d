//! Any annotations can be read. `services` goes on to serve them, and is a hundred times slower.
#![no_main]

mod cluster;

use std::sync::Arc;

use azure_ccm_arm_sim::Sim;

libfuzzer_sys::fuzz_target!(|annotations: Vec<(u8, &str)>| {
    cluster::engine(&Sim::new()).apply_service(Arc::new(cluster::service(&annotations)));
});
