//! A client for Azure Resource Manager (ARM) that stays inside its request limits.
//!
//! It knows nothing of Kubernetes or of any config file. Every request passes one pipeline, and nothing beneath it
//! retries:
//!
//! ```text
//! budget -> token -> write gate -> send -> classify -> retry
//! ```
//!
//! - [`Client`] has the verbs, over any serde type; [`compute`] and [`network`] have models that keep unknown fields.
//! - [`disks`], [`shares`] and [`deployments`] have typed calls for programs beside the controller manager.
//! - [`Budget`] mirrors Azure's buckets. Share one among all clients of a process.
//! - A [`Call`] says how urgent a request is, how long it may take and why it is made.
//! - [`Error`] says what happened in types: no caller needs to read a message.

#[macro_use]
mod extensible;
#[macro_use]
mod model;

mod auth;
mod budget;
mod call;
mod client;
mod cloud;
pub mod compute;
pub mod deployments;
pub mod diff;
pub mod disks;
mod dry_run;
mod environment_file;
mod error;
mod hooks;
mod id;
mod name;
pub mod network;
mod operation;
mod pipeline;
mod profile;
mod removals;
mod reply;
mod retry;
mod route;
pub mod shares;
mod sharing;
mod tagging;
mod transport;

pub use crate::{
    auth::{ClientCredential, Credential, ManagedIdentity, MetadataSource, Principal, SecondTenant, VaultSecret},
    budget::{Budget, Ceiling, Gauge, Rate},
    call::{Call, Cause, Precondition, Priority, Target},
    client::{Client, Settings},
    cloud::{Cloud, Endpoints},
    dry_run::{Change, DryRun},
    environment_file::EnvironmentFile,
    error::{Error, Fault, Missing, Result},
    extensible::{Extensible, KnownValues, ProvisioningState},
    hooks::{Exchange, Observer, WriteGate},
    id::{Etag, GroupId, InvalidId, Kind, ResourceId},
    model::{Child, ExtendedLocation, Extra, Field, Resource, Sku, SubResource, Tags, Zones},
    name::Name,
    operation::Operation,
    profile::{ApiProfile, ApiVersions, Capabilities},
    removals::InstanceId,
    retry::Retry,
    tagging::Tagging,
    transport::{Transport, TransportError},
};
