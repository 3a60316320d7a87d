//! From the cloud config to Azure: the ARM client, its metrics, and the kinds of VM.
//!
//! This crate knows nothing of Kubernetes. A program that links these crates starts at [`client`].

mod client;
mod machines;
mod metrics;

pub use crate::{
    client::{SettingsError, client, cloud, credential, settings, tagging},
    machines::{built_in_kinds, inventory, own_group},
    metrics::{RequestMetrics, export_budget},
};
