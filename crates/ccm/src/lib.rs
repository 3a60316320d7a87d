//! `cloud-controller-manager`: the watches and the controllers.
//!
//! This crate joins Kubernetes to the other crates, and knows nothing of ARM's HTTP. A module imports only from the
//! groups below its own:
//!
//! ```text
//! cli            the command line, and the commands: plan, doctor, explain, prune
//! run            the process: the HTTPS port, the Lease, shutdown
//!
//! controllers    starts the controllers anew for each valid config; the watches and the budget outlive them
//!
//! services       load balancers
//! routes         the route table
//! autoscaler     cluster-autoscaler's provider
//! nodes          initialisation, lifecycle and pod CIDRs
//!
//! context        what the controllers share
//! source         reads the cloud config, and follows its changes
//! flags, metrics
//! ```

mod autoscaler;
mod cli;
mod context;
mod controllers;
mod flags;
mod metrics;
mod nodes;
mod routes;
mod run;
mod services;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
mod source;

#[doc(hidden)]
pub use crate::cli::command;
pub use crate::cli::main;
