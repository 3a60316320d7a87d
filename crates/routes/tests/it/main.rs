//! Tests of the allocator, the plan and the writer.
#![allow(clippy::unwrap_used)]

mod ipam;
mod ipam_properties;
mod plan;
mod plan_properties;
mod writer;

use ipnet::IpNet;
use proptest::test_runner::{Config, RngSeed};

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
