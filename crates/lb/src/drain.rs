//! The inputs and results of draining Nodes by `adminState`. `diff::backend_pool::admin_state` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use azure_ccm_arm::{
    Name, ResourceId,
    network::{AdminState, Pool},
};

use crate::{actual::ip_members, diff::backend_pool::OwnedMembers, inputs::Endpoints};

/// A backend pool as a Node's record names it: `load-balancer/pool`, in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DrainedPool(Arc<str>);

/// What draining needs to know of a Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DrainInput {
    /// This and `is_ready` are false while the feature is off, so that their changes cost nothing then.
    pub(crate) is_draining: bool,
    pub(crate) is_ready: bool,
    /// The pools in which we may have taken the Node down.
    pub(crate) record: BTreeSet<DrainedPool>,
}

/// What the planner keeps for draining.
#[derive(Debug, Default)]
pub(crate) struct DrainMemory {
    pub(crate) ready_endpoints: Endpoints,
    pub(crate) owned: OwnedMembers,
    /// Members that this process has recorded on their Nodes, and has not yet set to `Down`. The record is made from a
    /// read of the pool that may be minutes old, so if such a member turns out to be `Down`, someone else has set that.
    pub(crate) unwritten: OwnedMembers,
    /// Records that a Node still shows although their removal has been asked for. The watch may lag behind that patch, so
    /// no member is taken down until the Node has been seen without the record, and has been given it anew.
    pub(crate) withdrawn: Records,
}

/// Pools in the records of Nodes, each with its Node's UID.
pub(crate) type Records = BTreeSet<(DrainedPool, Arc<str>)>;

/// Where the draining of one Node stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeDrain {
    /// The Node's UID.
    pub uid: Arc<str>,
    /// The pools in which Azure shows the Node down on our account.
    pub down: BTreeSet<DrainedPool>,
    /// The pools in which the Node stays in rotation although it is draining.
    pub stays_up: BTreeMap<DrainedPool, StaysUp>,
    pub(crate) record: BTreeSet<DrainedPool>,
}

/// Why a draining Node is not taken down in a pool.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum StaysUp {
    #[error("no other member is Ready and in rotation")]
    LastLiveMember,
    #[error("no other member in rotation has a ready endpoint of Service {0}")]
    LastWithEndpoints(Name),
    #[error("more than half of the members would be down")]
    TooManyDown,
}

impl DrainedPool {
    pub(crate) fn new(load_balancer: &Name, pool: &Name) -> Self {
        Self(format!("{load_balancer}/{pool}").to_lowercase().into())
    }

    pub(crate) fn parse_all(record: &str) -> BTreeSet<Self> {
        let items = record.split(',').map(str::trim).filter(|item| item.contains('/'));
        items.map(|item| Self(item.to_lowercase().into())).collect()
    }

    pub(crate) fn is_on(&self, load_balancer: &Name) -> bool {
        self.0.split_once('/').is_some_and(|(name, _)| *load_balancer == *name)
    }
}

impl fmt::Display for DrainedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl DrainMemory {
    /// A write of this pool may have taken effect.
    pub(crate) fn note_written(&mut self, id: &ResourceId, body: &Pool) {
        let Some(load_balancer) = id.parent() else { return };
        let pool = DrainedPool::new(&load_balancer.name(), &id.name());
        for (address, _) in ip_members(body).filter(|(_, member)| member.properties.admin_state == AdminState::Down) {
            self.unwritten.remove(&(pool.clone(), address));
        }
    }
}

impl DrainInput {
    pub(crate) fn is_of_concern(&self) -> bool {
        self.is_draining || !self.record.is_empty()
    }
}

impl NodeDrain {
    pub(crate) fn new(uid: Arc<str>) -> Self {
        Self { uid, down: BTreeSet::new(), stays_up: BTreeMap::new(), record: BTreeSet::new() }
    }

    /// What is to be recorded on the Node, or `None` for nothing. No member is taken down until the Node has been given to the
    /// engine with this record.
    pub fn record(&self) -> Option<String> {
        let pools: Vec<_> = self.record.iter().map(|pool| &*pool.0).collect();
        (!pools.is_empty()).then(|| pools.join(","))
    }
}
