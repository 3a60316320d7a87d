//! Holds `arm-sim` and the ARM client to real Azure. No product links this crate.
//!
//! - [`replay`] compares both with [recordings](recording) of real traffic.
//! - [`verify`] asks a real subscription what no recording shows, and saves the answers as recordings.

pub mod recording;
pub mod replay;
mod simulator_token;
pub mod verify;
