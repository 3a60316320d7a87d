//! Compares models with Azure, and says what to write. There is one module for each kind of resource.
//!
//! [`diff`] runs them for one group of Services. Its body shows their order: each later one takes from the earlier ones, as an
//! argument, what it has to wait for. Backend pools serve all Services, so the planner runs `backend_pool` apart.

pub(crate) mod backend_pool;
pub(crate) mod load_balancer;
pub(crate) mod nsg;
mod private_link;
pub(crate) mod prune;
pub(crate) mod public_ip;
pub(crate) mod subnet;
pub(crate) mod user_tags;

use std::sync::Arc;

use azure_ccm_arm::Name;

use self::{load_balancer::LoadBalancerChange, nsg::NsgChanges};
use crate::{
    Pending, Uid, Warning,
    actual::Query,
    history::ServiceRecord,
    inputs::Inputs,
    model::{self, Blocked, ServiceModel},
    operation::Operation,
    spec::ParsedService,
};

/// A Service, and what is to become of its parts in Azure.
#[derive(Clone, Debug)]
pub(crate) struct Desired<'a> {
    pub(crate) record: &'a ServiceRecord,
    pub(crate) state: DesiredState,
}

#[derive(Clone, Debug)]
pub(crate) enum DesiredState {
    Model(Arc<ServiceModel>),
    Removed,
    /// The Service is frozen, or has to wait. Nothing is made for it, and nothing is taken from it.
    Unchanged(Blocked),
}

/// What a diff finds out about one Service, besides the operations that the Service needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    /// The Service waits for something that another operation will bring about.
    Waits(Pending),
    /// The Service waits for an operation that is not ours, so the resource is to be read again until that has ended.
    WaitsForOthers(Pending, Query),
    /// The Service waits for a read, and all else about it goes on.
    WaitsForRead(Pending, Query),
    Blocked(Blocked),
    Warning(Warning),
}

pub(crate) type Findings = Vec<(Uid, Finding)>;

/// What is to be written for one group of Services.
#[derive(Debug, Default)]
pub(crate) struct GroupDiff {
    /// Of resources that only this group uses.
    pub(crate) operations: Vec<Operation>,
    /// These join other groups' changes in one write of each load balancer, and likewise of the NSG.
    pub(crate) load_balancer_changes: Vec<Arc<LoadBalancerChange>>,
    pub(crate) nsg_changes: Option<Arc<NsgChanges>>,
    pub(crate) findings: Findings,
}

impl<'a> Desired<'a> {
    pub(crate) fn parsed(&self) -> &'a ParsedService {
        &self.record.parsed
    }

    pub(crate) fn uid(&self) -> &'a Uid {
        self.record.parsed.uid()
    }

    pub(crate) fn model(&self) -> Option<&ServiceModel> {
        match &self.state {
            DesiredState::Model(model) => Some(model),
            DesiredState::Removed | DesiredState::Unchanged(_) => None,
        }
    }

    /// The name prefixes of the gone Services whose parts this one takes over, or takes along when it is deleted.
    pub(crate) fn predecessors(&self, inputs: &Inputs<'_>) -> Vec<Name> {
        match &self.state {
            DesiredState::Model(model) => model.predecessors.clone(),
            DesiredState::Removed => model::predecessors_by_public_ip(inputs, self.record),
            DesiredState::Unchanged(_) => Vec::new(),
        }
    }

    pub(crate) fn is_unchanged(&self) -> bool {
        matches!(self.state, DesiredState::Unchanged(_))
    }
}

pub(crate) fn diff(inputs: &Inputs<'_>, group: &[Desired<'_>]) -> GroupDiff {
    let mut findings = Findings::new();
    let nsg_changes = nsg::diff(inputs, group, &mut findings);
    let nsg_pending = nsg::pending(inputs, group, nsg_changes.as_ref(), &findings);
    nsg::publishing::await_old_entries_removal(inputs, group, &nsg_pending, &mut findings);
    let mut operations = public_ip::diff(inputs, group, &nsg_pending, &mut findings);
    let mut changes = load_balancer::diff(inputs, group, &nsg_pending, &mut findings);
    operations.extend(private_link::diff(inputs, group, &mut changes, &mut findings));
    GroupDiff {
        operations,
        load_balancer_changes: changes.ready.into_iter().map(Arc::new).collect(),
        nsg_changes: nsg_changes.map(Arc::new),
        findings,
    }
}
