//! `replay` on recordings that are made up here, and `verify-azure` on the simulator. Nothing leaves loopback.
#![allow(clippy::unwrap_used)]

mod replay;
mod verify;
#[cfg(unix)]
mod verify_program;
