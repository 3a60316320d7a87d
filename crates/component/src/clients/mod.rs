//! Clients of the API server, each with a rate limit, a deadline on every call, and the fence before its writes.

mod connection;
mod controller;
mod dry_run;
mod errors;
mod flags;
mod rotation;

pub use self::{
    controller::Clients,
    dry_run::count_withheld,
    errors::{describe, status_of},
    flags::{ConnectError, KubeFlags, UserFlags},
};
