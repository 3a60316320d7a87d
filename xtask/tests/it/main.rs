//! The download of the control plane, and packaging. Nothing here needs the network or a release build.
#![allow(clippy::unwrap_used)]

mod download;
#[cfg(feature = "release")]
mod release;
