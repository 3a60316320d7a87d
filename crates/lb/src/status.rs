//! Where a Service stands: what it waits for, and whether its status and finalizer may change.

use std::{collections::BTreeSet, fmt, net::IpAddr, sync::Arc};

use azure_ccm_arm::Name;
use serde::Serialize;

use crate::{Reported, Service, Stage, Warning, model::ServiceModel};

/// Where one Service stands.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServiceStatus {
    /// The Service as it was judged.
    pub service: Arc<Service>,
    /// What the Service is to have. `None` while it is frozen, being deleted, or waits for a read.
    pub model: Option<Arc<ServiceModel>>,
    /// What the Service's conditions are to tell the next process.
    pub to_report: Reported,
    /// What is not yet as the model has it.
    pub pending: BTreeSet<Pending>,
    /// What may be written to the Service in Kubernetes.
    pub progress: Progress,
    /// What stops the Service, with the remedy.
    pub failure: Option<Failure>,
    /// What else is amiss.
    pub warnings: Vec<Warning>,
}

/// Something that a Service waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub enum Pending {
    /// The finalizer has to be set first.
    Finalizer,
    /// The labels of the Service's namespace have to be read first.
    Namespace,
    /// Something has to be read from Azure first.
    Read,
    /// A public IP does not exist yet, or cannot be attached yet.
    PublicIp,
    /// The frontends, rules and probes are not as they should be.
    Rules,
    /// A backend pool has no member.
    PoolMembers,
    /// The NSG does not admit exactly the Service's sources.
    NsgRules,
    /// The private link service does not exist yet.
    PrivateLink,
    /// Something that the Service no longer wants is still there.
    Cleanup,
    /// A difference that carries no traffic, such as a tag or a timeout. It never delays an address.
    Settings,
}

/// What may be written to a Service in Kubernetes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The status and the finalizer are to stay as they are.
    Pending,
    /// Traffic to these addresses reaches the Nodes.
    Served(Vec<IpAddr>),
    /// Nothing is left to remove, and the finalizer may go.
    Cleared,
}

/// Why a Service is not as it asks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// Where the cause lies.
    pub kind: FailureKind,
    /// Azure's error code, if Azure gave one.
    pub code: Option<Name>,
    /// The cause and the remedy.
    pub message: Arc<str>,
}

/// Where the cause of a [`Failure`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// In what the Service asks for. It keeps what it has.
    Frozen,
    /// In an answer of Azure's, or in the lack of one.
    Azure,
    /// In the Nodes: none can be a member of the Service's pool.
    NoMembers,
    /// In the cluster's name, which does not match what Azure holds.
    ClusterIdentity,
    /// In this program: the guard stopped a write that the planner should not have made.
    Guard,
}

impl Failure {
    pub(crate) fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        Self { kind, code: None, message: message.to_string().into() }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Finalizer => "its finalizer",
            Self::Namespace => "the labels of its namespace",
            Self::Read => "a read of Azure",
            Self::PublicIp => "its public IP",
            Self::Rules => "its load balancer rules",
            Self::PoolMembers => "a first member of its backend pool",
            Self::NsgRules => "its NSG rules",
            Self::PrivateLink => "its private link service",
            Self::Cleanup => "the removal of what it no longer uses",
            Self::Settings => "settings that carry no traffic",
        })
    }
}

impl ServiceStatus {
    /// Whether the failure lies in what the Service asks for.
    pub fn is_frozen(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kind == FailureKind::Frozen)
    }

    /// Whether the Service is wholly as it asks, or wholly cleaned up.
    pub fn is_complete(&self) -> bool {
        self.progress != Progress::Pending && self.pending.is_empty() && self.failure.is_none()
    }
}

/// Decides what may be written to a Service.
pub(crate) fn progress(
    stage: Stage,
    model: Option<&ServiceModel>,
    pending: &BTreeSet<Pending>,
    failure: Option<&Failure>,
) -> Progress {
    if failure.is_some_and(|failure| matches!(failure.kind, FailureKind::Frozen | FailureKind::ClusterIdentity)) {
        return Progress::Pending;
    }
    if stage == Stage::Deleting {
        return if pending.is_empty() { Progress::Cleared } else { Progress::Pending };
    }
    let delays_status = |pending: &Pending| match pending {
        Pending::Settings => false,
        // The status is the last record of an old address, so it changes after the clean-up, unless that is stuck.
        Pending::Cleanup => failure.is_none(),
        _ => true,
    };
    match model.and_then(ServiceModel::ingress) {
        Some(addresses) if !pending.iter().any(delays_status) => Progress::Served(addresses),
        _ => Progress::Pending,
    }
}
