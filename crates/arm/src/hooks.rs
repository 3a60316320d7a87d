//! Where a program plugs into the pipeline.

use std::time::Duration;

use crate::{Kind, Priority};

/// Decides whether a write may be sent, at the last moment before it is.
pub trait WriteGate: Send + Sync {
    /// `None` forbids the write. Otherwise the value is held until Azure has answered, even if the caller stops waiting.
    fn enter(&self) -> Option<Box<dyn Send>>;
}

/// Is told of every request, for metrics.
pub trait Observer: Send + Sync {
    /// A request has ended. Each attempt counts.
    fn exchanged(&self, exchange: &Exchange<'_>);
}

/// One attempt at a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exchange<'a> {
    /// The subscription that the request went to.
    pub subscription: &'a str,
    /// The resource group; empty for calls that have none.
    pub group: &'a str,
    /// The kind of resource; for a poll, that of the resource being written.
    pub kind: Option<Kind>,
    /// `get`, `list`, `create_or_update`, `update`, `delete`, `action` or `poll`.
    pub verb: &'static str,
    /// The caller's priority.
    pub priority: Priority,
    /// The time spent waiting for the budget.
    pub waited: Duration,
    /// The time that Azure took; `None` if the budget had no room and nothing was sent.
    pub took: Option<Duration>,
    /// The HTTP status, if Azure answered.
    pub status: Option<u16>,
    /// Azure's error code, if it gave one.
    pub code: Option<&'a str>,
    /// Whether Azure throttled the request.
    pub throttled: bool,
}
