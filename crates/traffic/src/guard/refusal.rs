//! Why the guard refuses a write.

use std::fmt;

use azure_ccm_arm::Name;
use serde::Serialize;

use super::Service;

/// A write that must not be sent. It shows a fault in the planner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("the write {violation}: {detail}")]
pub struct Refusal {
    /// The rule that the write breaks.
    pub violation: Violation,
    /// `namespace/name` of the Services that the write would harm. They need not be the ones that it was planned for.
    pub services: Vec<Name>,
    /// The first thing found wrong, in words.
    pub detail: String,
}

/// A rule of the guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Violation {
    /// A Service would lose an address, a port, a member or a source, and has asked for no change that needs that.
    CutsService,
    /// A source would gain access that the Service on that address and port does not ask for.
    AdmitsSource,
    /// Traffic between Nodes would be denied outside a Service's node ports.
    DeniesNodeTraffic,
    /// Something would be removed without the evidence that its removal needs.
    LacksEvidence,
    /// Something that is not this cluster's would be changed.
    NotOurs,
}

impl Violation {
    /// Every rule, so that a metric can start each of its series at zero.
    pub const ALL: [Self; 5] =
        [Self::CutsService, Self::AdmitsSource, Self::DeniesNodeTraffic, Self::LacksEvidence, Self::NotOurs];

    /// The value of a metric's label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::CutsService => "cuts_service",
            Self::AdmitsSource => "admits_source",
            Self::DeniesNodeTraffic => "denies_node_traffic",
            Self::LacksEvidence => "lacks_evidence",
            Self::NotOurs => "not_ours",
        }
    }

    pub(super) fn because(self, detail: String) -> Refusal {
        Refusal { violation: self, services: Vec::new(), detail }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CutsService => "would take a path from a Service",
            Self::AdmitsSource => "would admit a source that was not asked for",
            Self::DeniesNodeTraffic => "would deny traffic between Nodes",
            Self::LacksEvidence => "would remove something without evidence",
            Self::NotOurs => "would change what is not ours",
        })
    }
}

impl Refusal {
    pub(super) fn harming<'s>(mut self, services: impl IntoIterator<Item = &'s Service>) -> Self {
        self.services.extend(services.into_iter().map(|service| service.name.clone()));
        self.services.sort();
        self.services.dedup();
        self
    }
}
