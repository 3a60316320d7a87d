//! Tests of the allocator, the planner, the guard and the writer.
#![allow(clippy::unwrap_used)]

mod guard;
mod ipam;
mod ipam_properties;
mod plan;
mod plan_properties;
mod unused_addresses;
mod writer;

use ipnet::IpNet;
use proptest::test_runner::{Config, RngSeed};

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
