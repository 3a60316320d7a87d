//! What a plan is made of.

use std::{collections::HashSet, sync::Arc};

use azure_ccm_arm::{
    Name, Precondition, Resource, ResourceId,
    network::{LoadBalancer, Pool, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use azure_ccm_vmset::{PoolChange, PoolTarget};
use serde::Serialize;

use super::{edit::BalancerBatch, ledger::Ledger};
use crate::{Uid, observed::Source};

pub(crate) struct Step {
    pub(crate) action: Action,
    /// The Services whose own parts it changes.
    pub(crate) causes: Vec<Uid>,
    /// Others that are to be told if it fails.
    pub(crate) waiters: Vec<Uid>,
    pub(crate) urgency: Urgency,
    /// A load balancer that Azure refuses to write while this runs.
    pub(crate) holds_up: Option<ResourceId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// Traffic is being lost.
    Urgent,
    #[default]
    Normal,
    Bulk,
}

pub(crate) enum Action {
    Read(Source),
    Put(Put),
    /// One write for many Services, of which any can be left out.
    Batch(Batch),
    /// `dependents` are deleted first.
    Delete {
        resource: Source,
        precondition: Precondition,
        dependents: Vec<ResourceId>,
    },
    /// Turns NIC-based pools into IP-based ones.
    Migrate {
        balancer: ResourceId,
        pools: Vec<Name>,
    },
    /// Any of the changes can be left out. `awaited` says that a pool has no member yet.
    Members {
        changes: Vec<PoolChange>,
        awaited: bool,
    },
    /// Takes every model, and these members, out of a load balancer's pools.
    Detach {
        balancer: ResourceId,
        pools: Vec<ResourceId>,
        members: Vec<PoolTarget>,
    },
}

pub(crate) struct Put {
    /// What is to be read afterwards: the resource that `id` is, or is a part of.
    pub(crate) resource: Source,
    pub(crate) id: ResourceId,
    pub(crate) body: Box<Body>,
    pub(crate) precondition: Precondition,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Body {
    Address(PublicIp),
    Balancer(LoadBalancer),
    Pool(Pool),
    SecurityGroup(SecurityGroup),
    Subnet(Subnet),
    Link(PrivateLinkService),
}

pub(crate) enum Batch {
    Balancer(BalancerBatch),
    Security(Arc<Ledger>),
}

impl Step {
    pub(super) fn new(action: Action, causes: Vec<Uid>) -> Self {
        Self { action, causes, waiters: Vec::new(), urgency: Urgency::Normal, holds_up: None }
    }

    pub(crate) fn read(source: Source, waiters: Vec<Uid>) -> Self {
        Self { waiters, ..Self::new(Action::Read(source), Vec::new()) }
    }
}

impl Action {
    /// Deletes a resource, if it is still as it was read.
    pub(super) fn delete<P>(resource: Source, document: &Resource<P>, dependents: Vec<ResourceId>) -> Self {
        Self::Delete { resource, precondition: document.unchanged(), dependents }
    }
}

impl Put {
    /// Writes a whole resource, if it is still as it was read, or still absent.
    pub(super) fn whole<P>(resource: Source, read: Option<&Resource<P>>, body: Body) -> Self {
        Self {
            id: resource.path(),
            resource,
            body: Box::new(body),
            precondition: read.map_or(Precondition::Absent, Resource::unchanged),
        }
    }
}

impl Batch {
    pub(crate) fn resource(&self) -> Source {
        match self {
            Self::Balancer(batch) => Source::Balancer(batch.base.id.clone()),
            Self::Security(ledger) => Source::SecurityGroup(ledger.base.id.clone()),
        }
    }

    /// Whether it can be written with no Service's changes in it.
    pub(crate) fn exists(&self) -> bool {
        !matches!(self, Self::Balancer(BalancerBatch { exists: false, .. }))
    }

    /// Whether it needs writing even so: for its tags, or because its last write failed.
    pub(crate) fn needs_upkeep(&self) -> bool {
        match self {
            Self::Balancer(batch) => batch.needs_upkeep,
            Self::Security(ledger) => ledger.needs_upkeep(),
        }
    }

    /// The write that makes the changes of `chosen`, and leaves those of the other `causes` out.
    pub(crate) fn put(&self, causes: &[Uid], chosen: &[Uid]) -> Put {
        let chosen: HashSet<_> = chosen.iter().collect();
        let left_out: HashSet<_> = causes.iter().filter(|uid| !chosen.contains(uid)).collect();
        match self {
            Self::Balancer(batch) => Put::whole(
                self.resource(),
                batch.exists.then_some(&*batch.base),
                Body::Balancer(batch.document(&left_out)),
            ),
            Self::Security(ledger) => {
                Put::whole(self.resource(), Some(&*ledger.base), Body::SecurityGroup(ledger.document(&left_out)))
            }
        }
    }

    /// The Services whose changes concern one of these resources.
    pub(crate) fn concerned_with(&self, ids: &[ResourceId]) -> Vec<Uid> {
        match self {
            Self::Balancer(batch) => batch
                .edits
                .iter()
                .filter(|edit| ids.iter().any(|id| edit.concerns(id)))
                .map(|edit| edit.uid.clone())
                .collect(),
            Self::Security(ledger) => ledger.concerned_with(ids),
        }
    }
}
