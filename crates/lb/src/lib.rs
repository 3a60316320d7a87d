//! From Services to load balancers, public IPs, NSG rules and private link services.
//!
//! ```text
//! Service --spec--> ServiceSpec --+
//!                                 +--model--> ServiceModel --diff--> Operation --executor--> Azure
//! Azure ---actual--> AzureState --+                            |
//!                                                              +--> Pending --status--> ServiceStatus
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `spec` | Validates one Service and its annotations. |
//! | `actual` | Holds what was read from Azure, indexed. |
//! | `inputs` | All that a plan depends on: `actual`, the Services, the Nodes, and the writes under way. |
//! | [`model`] | Says exactly what one Service is to have: its load balancer, frontends, rules, pools and sources. |
//! | `diff` | Compares models with Azure. There is one module for each kind of resource. |
//! | `evidence` | The proofs without which `diff` can remove nothing. |
//! | `planner` | Runs `model` and `diff` for the Services that a change touches, and keeps the results. |
//! | `executor` | The [`Engine`]: reads Azure, starts operations, and backs off. |
//!
//! Only `executor` does I/O or reads a clock. Creation, takeover, drift repair and recovery from a crash are all one loop:
//! read, plan, write, and read again.
//!
//! The crate knows no Kubernetes client, and not which kinds of VM exist.

mod actual;
mod annotations;
mod diff;
mod drain;
mod evidence;
mod executor;
mod held_ports;
mod history;
mod inputs;
pub mod limits;
pub mod model;
mod multimap;
mod names;
mod node;
mod operation;
mod planner;
mod problem;
mod service;
mod settings;
mod spec;
mod status;
pub mod tags;
#[cfg(test)]
mod testing;
mod traceability;
mod warning;

pub use crate::{
    annotations::{
        AdmissionRules, AnnotationReference, admission_rules, annotation_reference, may_be_meant_for_us, validate,
    },
    drain::{DrainedPool, NodeDrain, StaysUp},
    executor::{
        Engine, FinishedWrite, GuardRefusal, NodeFailure, PruneError, PruneStep, ReconcileResult, RetainedPublicIp,
    },
    held_ports::AddressPort,
    node::{Lookup, Node, NodeFlags, VmSetRef},
    operation::OperationKind,
    planner::{IdentityMismatch, Orphan, OrphanGroup, OrphanKind},
    service::{Port, Protocol, Reported, Service, Stage, Uid},
    settings::Settings,
    status::{Failure, FailureKind, Pending, Progress, ServiceStatus},
    warning::Warning,
};
