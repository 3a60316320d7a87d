//! The provider against the simulator, on a paused clock.
#![allow(clippy::unwrap_used)]

mod fixture;
mod reading;
mod scaling;
