//! What must hold. The checks read Azure's JSON themselves, and share no code with the product's own guard.

mod budget;
mod draining;
mod guard;
mod history;
mod leaks;
mod network;
mod retries;
mod safety;
mod scaling;
mod security_rule;
mod settled;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use tokio::time::Instant;

pub(crate) use self::{
    budget::Throttles,
    guard::RefusalListener,
    network::{Network, name_prefix, published},
    retries::RETRY_WINDOW,
};

/// After this, every change has reached the leader, and whatever it planned before has been sent or given up.
const STEADY: Duration = Duration::from_secs(150);

/// What the checks remember.
#[derive(Debug, Default)]
pub(crate) struct CheckState {
    /// The number of the process that holds the Lease.
    pub(crate) leader: Option<u32>,
    process_count: u32,
    /// When another client last broke something of ours.
    pub(crate) damaged_at: Option<Instant>,
    /// Someone has spent quota that the leader could not know of.
    pub(crate) is_quota_shared: bool,
    /// Set while nothing changes but the readiness of Nodes: how many reads Azure has had since.
    pub(crate) idle_reads: Option<u32>,
    /// Set during the last part of an outage: what has been sent since.
    request_counts: Option<retries::RequestCounts>,
    /// The controllers run under another name, or in another cluster, than the one that made the load balancers.
    pub(crate) is_wrong_cluster: bool,
    /// An event has told the operator to run `prune`.
    pub(crate) is_prune_advised: bool,
    /// The Services that an event has told of each refusal, and whose users have yet to act on it.
    told: BTreeMap<Refusal, BTreeSet<String>>,
    /// Until then, the controllers may be starting anew with another config.
    pub(crate) reloading_until: Option<Instant>,
    /// When the last penalty ends that another client has incurred.
    pub(crate) throttled_until: Option<Instant>,
    /// The load-balancing rules, by name and address, that were opened to the Internet as asked and have not been closed since.
    open_rules: BTreeSet<(String, IpAddr)>,
    pub(crate) history: history::History,
    pub(crate) orphans: leaks::Orphans,
}

/// A request of a Service that only its user can withdraw.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Refusal {
    /// Its address ties it to another load balancer than it asks for.
    Move,
    /// Its private link service would expose a neighbour.
    PrivateLink,
    /// Another address has its DNS label.
    DnsLabel,
}

impl CheckState {
    /// Reads an event as a user would, who has only its text.
    pub(crate) fn note_event(&mut self, object: &str, message: &str) {
        self.is_prune_advised |= message.contains("prune");
        let refusals = [
            (Refusal::Move, "which may not take it"),
            (Refusal::PrivateLink, "would also expose"),
            (Refusal::DnsLabel, "DnsRecordInUse"),
        ];
        for (refusal, words) in refusals {
            if message.contains(words) {
                self.told.entry(refusal).or_default().insert(object.into());
            }
        }
    }

    /// The Services that have been told of `refusal` since the last call.
    pub(crate) fn take_told(&mut self, refusal: Refusal) -> BTreeSet<String> {
        self.told.remove(&refusal).unwrap_or_default()
    }

    /// Gives the number of a new process.
    pub(crate) fn register_process(&mut self) -> u32 {
        self.process_count += 1;
        self.process_count
    }
}

/// An error with this message, unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if $holds { Ok(()) } else { Err(format!($($message)+)) }
    };
}
use require;
