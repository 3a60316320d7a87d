//! Who reaches what, worked out from Azure's documents alone, and a guard that checks each network write against that.
//!
//! ```text
//! Documents ------------------------------> Traffic -> Path    (explain, a Service's conditions)
//! Documents + Services + Nodes + Evidence -> Guard -> Ok, or a Refusal of one Write
//! ```
//!
//! The crate does no I/O and reads no clock. It is a second opinion on the planner in `azure-ccm-lb`, so it depends on
//! ARM's models and on nothing else of this workspace: a mistake about names, tags or NSG rules would have to be made
//! twice to reach Azure.

mod documents;
mod guard;
mod paths;
mod security_rule;
mod sources;

pub use crate::{
    documents::Documents,
    guard::{
        Cluster, Configuration, Evidence, Gateway, Guard, Node, PoolType, Port, PrivateLink, Refusal, Service,
        ServiceState, SourceRules, Violation, Write,
    },
    paths::{Admission, BackendPool, Decision, Member, Path, Traffic, Verdicts},
};
