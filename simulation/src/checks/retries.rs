//! Retries become rare while a fault lasts.

use std::{collections::BTreeMap, time::Duration};

use azure_ccm_arm_sim::Call;

use super::require;
use crate::{
    kubernetes::{Kind, Request},
    world::World,
};

/// For how long requests are counted, once the waits have had time to grow.
pub(crate) const RETRY_WINDOW: Duration = Duration::from_mins(10);
/// A read is tried five times before it counts as failed, and up to four controllers read one resource once a minute.
const MAX_AZURE_READS: u32 = 200;
/// One try a minute, which may collide and be repeated three times.
const MAX_AZURE_WRITES: u32 = 40;
/// A NIC may have two changes, each with tries of its own: its excluded Node leaves the pools, and one pool is being emptied.
const MAX_NIC_WRITES: u32 = 2 * MAX_AZURE_WRITES;
/// One try in each `--route-reconciliation-period`, which is repeated once if its token is refused.
const MAX_ROUTE_TABLE_WRITES: u32 = 120;
/// By one process. It may try to lift a Node's taint every 8 seconds, to record its drain every 10, and to give it a pod
/// range every 15, beside rarer writes.
const MAX_KUBERNETES_WRITES: u32 = 240;

/// By method and resource.
#[derive(Debug, Default)]
pub(super) struct RequestCounts(BTreeMap<String, Count>);

#[derive(Debug)]
struct Count {
    sent: u32,
    max: u32,
}

impl World {
    pub(crate) fn start_counting_requests(&mut self) {
        tracing::info!("PHASE requests are counted");
        self.checks.request_counts = Some(RequestCounts::default());
    }

    pub(super) fn count_azure_request(&mut self, call: &Call) {
        let Some(counts) = &mut self.checks.request_counts else { return };
        let max = match call.is_write() {
            true if call.shape.starts_with("routetables") => MAX_ROUTE_TABLE_WRITES,
            true if call.shape.starts_with("networkinterfaces") => MAX_NIC_WRITES,
            true => MAX_AZURE_WRITES,
            false => MAX_AZURE_READS,
        };
        counts.add(format!("{} {}", call.method, call.path.to_lowercase()), max);
    }

    pub(crate) fn count_kubernetes_request(&mut self, process: u32, request: &Request) {
        let Some(counts) = &mut self.checks.request_counts else { return };
        if request.is_write() && request.kind != Some(Kind::Leases) {
            let write = format!("{} {:?} {} by {process}", request.method, request.kind, request.name);
            counts.add(write, MAX_KUBERNETES_WRITES);
        }
    }

    pub(crate) fn check_retries_are_rare(&mut self) {
        let RequestCounts(counts) = self.checks.request_counts.take().unwrap_or_default();
        let excess = counts.iter().find(|(_, count)| count.sent > count.max);
        let verdict = require!(excess.is_none(), "{excess:?} during {:?}", self.outage);
        self.check("retries become rare while a fault lasts", verdict);
    }
}

impl RequestCounts {
    fn add(&mut self, request: String, max: u32) {
        self.0.entry(request).or_insert(Count { sent: 0, max }).sent += 1;
    }
}
