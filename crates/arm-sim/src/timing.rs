//! How long Azure takes, and how long it tells clients to wait. The figures are medians of recorded traffic.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};

use crate::Call;

/// The timing of one kind of operation, in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    duration: u64,
    /// The `Retry-After` of the answer to the write.
    pub(crate) first_retry_after: u64,
    /// The `Retry-After` of a poll that comes before the operation has ended.
    pub(crate) poll_retry_after: u64,
}

impl Timing {
    pub(crate) fn of(call: &Call) -> Self {
        let is_delete = call.method == Method::DELETE;
        let collection = call.shape.split('/').next().unwrap_or_default();
        let (duration, first_retry_after, poll_retry_after) = match collection {
            "routetables" => (1, 2, 10),
            "privatelinkservices" => (11, 10, 10),
            _ if call.is_to_network() && is_delete => (1, 10, 10),
            "publicipaddresses" | "publicipprefixes" | "networksecuritygroups" => (1, 1, 2),
            // The recordings only bound the update of a VM's NIC, between 10 and 71 s.
            "networkinterfaces" => (10, 10, 10),
            _ if call.is_to_network() => (1, 3, 10),
            "virtualmachines" if is_delete => (22, 10, 30),
            "virtualmachines" => (11, 10, 30),
            "virtualmachinescalesets" if call.shape.contains("/virtualmachines/") => (11, 10, 30),
            "virtualmachinescalesets" => (5, 10, 30),
            // Disks, shares and deployments were not recorded.
            _ => (2, 2, 2),
        };
        Self { duration, first_retry_after, poll_retry_after }
    }

    /// From 0.7 to 1.4 times the median, spread by the operation's number so that a run can be repeated.
    pub(crate) fn recorded_duration(self, operation_number: usize) -> Duration {
        let tenths = 7 + (operation_number as u64 * 5 + 3) % 8;
        Duration::from_millis(self.duration * tenths * 100)
    }
}

pub(crate) fn recorded_latency(request: &Request<Bytes>) -> Duration {
    let is_compute = request.uri().path().to_lowercase().contains("/microsoft.compute/");
    let milliseconds = match *request.method() {
        Method::GET if is_compute => 317,
        Method::GET => 81,
        _ if is_compute => 1139,
        _ => 491,
    };
    Duration::from_millis(milliseconds)
}
