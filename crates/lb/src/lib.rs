//! From Services to load balancers, addresses, NSG rules and private links.
//!
//! It syncs Azure resources, not Services. Each [`Service`] is validated into an intent; a pure planner compares all
//! intents with what was read from Azure and yields steps; the [`Engine`] runs them, one at a time for each resource, and
//! plans again until no step is left. Creation, takeover, drift repair and recovery from a crash are all that one loop.
//!
//! It knows no Kubernetes client, and not which kinds of VM exist.

mod annotations;
mod engine;
mod intent;
mod names;
mod node;
mod observed;
mod plan;
mod problem;
mod service;
mod settings;

pub use crate::{
    annotations::{AnnotationReference, annotation_reference},
    engine::{Engine, Purpose, Report, Standing, Turn, Written},
    node::{Lookup, Node, VmSetRef},
    problem::Notice,
    service::{Port, Protocol, Service, Stage, Uid},
    settings::Settings,
};
