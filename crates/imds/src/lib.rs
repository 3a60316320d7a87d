//! A client for Azure's instance metadata service, which tells a VM about itself and needs no credential.
//!
//! This crate knows neither Kubernetes nor ARM. The service answers with blank fields while a VM starts. Such an answer
//! is an error here, so that no caller mistakes a blank for a fact.

mod client;
mod endpoint;
mod error;
mod instance;
mod retry;
mod scheduled_events;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;

pub use client::Client;
pub use endpoint::{Endpoint, EndpointError};
pub use error::Error;
pub use instance::{Address, Instance};
pub use scheduled_events::{EventKind, ScheduledEvent};
