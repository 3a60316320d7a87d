//! Tests of `Traffic` and the guard, on documents written by hand.
#![allow(clippy::unwrap_used, clippy::panic)]

mod backend_pool;
mod fixture;
mod load_balancer;
mod nsg;
mod paths;
mod private_link;
mod properties;
mod public_ip;
