//! The client against the simulator, on a paused clock.
#![allow(clippy::unwrap_used)]

mod add_ons;
mod audit;
mod azure_stack;
mod budget;
mod calls;
mod dry_run;
mod models;
mod sign_in;

use azure_ccm_arm::{
    Call, Client, Cloud, Credential, ManagedIdentity, MetadataSource, Priority, ResourceId, Settings, Transport,
};
use azure_ccm_arm_sim::{Sim, URL, network_id};

fn settings(sim: &Sim) -> Settings {
    let credential = Credential::Managed(ManagedIdentity::System, MetadataSource::Instance(URL.into()));
    Settings::new(Cloud::Described { url: URL.into(), name: None }, credential, Transport::from_service(sim.clone()))
}

fn start() -> (Sim, Client) {
    let sim = Sim::new();
    let client = Client::new(settings(&sim));
    (sim, client)
}

fn id(text: &str) -> ResourceId {
    text.parse().unwrap()
}

fn table() -> ResourceId {
    id(&network_id("routeTables", "routes"))
}

fn normal() -> Call {
    Call::new(Priority::Normal)
}

fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { cases: 48, rng_seed, failure_persistence: None, ..Default::default() }
}
