//! From the cloud config to Azure, for both programs: the client, the kinds of VM, and what a Node is told about its
//! machine.
//!
//! It knows nothing of controllers, load balancers or routes. A program that links these crates starts at [`client`].

mod client;
pub mod identity;
mod machines;
mod metrics;

pub use crate::{
    client::{SettingsError, client, settings, tagging},
    machines::{built_in_kinds, inventory, own_group},
    metrics::{RequestMetrics, export_budget},
};
