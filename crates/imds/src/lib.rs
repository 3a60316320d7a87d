//! A client for Azure's instance metadata service, which tells a VM about itself and needs no credential.
//!
//! It knows neither Kubernetes nor ARM. An [`Instance`] is whole or is an error: the service answers with blank
//! fields while a VM starts, and nobody downstream should have to tell those from facts.

mod client;
mod endpoint;
mod error;
mod instance;
mod retry;

pub use client::Client;
pub use endpoint::{Endpoint, EndpointError};
pub use error::Error;
pub use instance::{Address, Instance};
