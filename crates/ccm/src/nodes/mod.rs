//! The controllers that work Node by Node.

mod drain_events;
mod expected_deletions;
mod initialiser;
mod ipam;
mod lifecycle;
mod queue;
#[cfg(test)]
mod recording_api_server;

pub(crate) use self::{
    drain_events::report_draining,
    expected_deletions::ExpectedDeletions,
    initialiser::Initialiser,
    ipam::{Ipam, PodRanges},
    lifecycle::{Lifecycle, LifecycleAction, planned_actions},
    queue::run_queue,
};
