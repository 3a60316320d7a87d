//! The provider against the simulator, on a paused clock.
#![allow(clippy::unwrap_used)]

mod bench;
mod reading;
mod scaling;
