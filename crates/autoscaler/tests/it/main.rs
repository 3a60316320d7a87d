//! The provider against the simulator, on a paused clock.
#![allow(clippy::unwrap_used)]

mod deletions;
mod fixture;
mod reading;
mod scaling;
