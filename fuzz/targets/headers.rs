//! Whatever one answer says of the limits, it closes nothing for more than an hour.
#![no_main]

use std::time::Duration;

use azure_ccm_arm::{Call, Priority, ResourceId};
use azure_ccm_arm_sim::{Fault, Sim};
use serde_json::Value;

const HEADERS: [&str; 8] = [
    "retry-after",
    "retry-after-ms",
    "x-ms-retry-after-ms",
    "date",
    "x-ms-failure-cause",
    "x-ms-ratelimit-remaining-resource",
    "x-ms-ratelimit-remaining-subscription-reads",
    "x-ms-ratelimit-remaining-subscription-global-reads",
];

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u8, &str)>, &str)| {
    let (status, headers, body) = input;
    let header = |(name, value): (u8, &str)| {
        (HEADERS[usize::from(name) % HEADERS.len()], value.replace(|c: char| c.is_ascii_control(), ""))
    };
    let status = [200, 429, 503][usize::from(status) % 3];
    let mut fault = Some(Fault::Raw(status, headers.into_iter().take(20).map(header).collect(), body.into()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let sim = Sim::new();
        let vm: ResourceId = sim.add_vm("vm", "vm").id.parse().unwrap();
        sim.inject(move |_| fault.take());
        let client = azure_ccm_vmset::conformance::inventory(&sim).client().clone();
        client.get::<Value>(&vm, &Call::new(Priority::Normal)).await.ok();
        tokio::time::sleep(Duration::from_mins(61)).await;
        client.get::<Value>(&vm, &Call::new(Priority::Normal)).await.expect("the budget has opened again");
    });
});
