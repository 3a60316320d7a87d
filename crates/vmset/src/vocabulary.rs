//! What is asked of a [`VmSet`](crate::VmSet), and what it answers.

use std::sync::Arc;

use azure_ccm_arm::{Call, Name, ResourceId, Tags, network::Family};
use tokio::sync::{OwnedRwLockWriteGuard, RwLock, RwLockReadGuard};

use crate::{Address, Freshness, ProviderId, Read};

/// What a Node is told about its VM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Machine {
    /// Its size, such as `Standard_D4s_v5`.
    pub size: Name,
    /// Its region.
    pub location: Name,
    /// Its availability zone, such as `1`.
    pub zone: Option<Box<str>>,
    /// Its fault domain. A machine without a zone has one.
    pub fault_domain: Option<i32>,
    /// Its main address of each family, the primary one first. Never empty.
    pub addresses: Vec<Address>,
    /// The backend pools that its primary NIC is in.
    pub pools: Vec<ResourceId>,
}

/// The set that a machine belongs to.
#[derive(Clone, Debug)]
pub struct ParentSet {
    /// Its id.
    pub id: ResourceId,
    /// Its tags.
    pub tags: Tags,
    /// Whether it has a model from which VMs are made.
    pub has_model: bool,
}

/// How much is going to be asked about machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Their kind and their parent.
    Kind,
    /// Their existence, power status and provisioning state.
    State,
    /// Their [`Machine`].
    Machine,
}

/// How hard to look for a host name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// Only where the name itself points.
    Quick,
    /// Everywhere, since no kind has found it where the name points.
    Thorough,
}

/// A backend pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pool {
    /// Its id.
    pub id: ResourceId,
    /// The family of its members. A machine without an address of it does not join.
    pub family: Family,
}

/// What joins or leaves pools.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PoolTarget {
    /// A machine.
    Machine(ProviderId),
    /// The model of a scale set.
    Model(ResourceId),
    /// A NIC that is a resource of its own, whether or not it has a VM. The registry writes these itself.
    Interface(ResourceId),
}

impl PoolTarget {
    /// The target that takes one of a pool's `backendIPConfigurations` out of it.
    pub fn owning(ip_configuration: &ResourceId) -> Option<Self> {
        let nic = ip_configuration.parent()?;
        match nic.parent() {
            Some(instance) => ProviderId::of(&instance).ok().map(Self::Machine),
            None => Some(Self::Interface(nic)),
        }
    }

    /// The resource.
    pub fn id(&self) -> &ResourceId {
        match self {
            Self::Machine(machine) => machine.vm(),
            Self::Model(id) | Self::Interface(id) => id,
        }
    }
}

/// The pools that one target is to join and leave. Its other pools stay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolChange {
    /// The target.
    pub target: PoolTarget,
    /// The pools that it is to be in.
    pub join: Vec<Pool>,
    /// The pools that it is not to be in.
    pub leave: Vec<ResourceId>,
}

/// What became of a [`PoolChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolOutcome {
    /// It was as asked already.
    Unchanged,
    /// It was written.
    Written,
    /// It was left alone.
    Skipped(Skip),
}

/// Why a target was left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Skip {
    /// Writing a stopped instance could start it.
    #[error("it is not running")]
    NotRunning,
    /// It or its set is being deleted.
    #[error("it is being deleted")]
    Deleting,
    /// Its NIC is in state `Failed`.
    #[error("its NIC is in state Failed")]
    FailedInterface,
    /// Azure allows a NIC one public and one internal load balancer.
    #[error("it is in a pool of another load balancer")]
    OnOtherLoadBalancer,
}

/// Lets the writer of a load balancer hold up changes to its members, each of which changes its ETag. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Pace(Arc<RwLock<()>>);

/// Holds up changes to members for as long as it lives.
#[derive(Debug)]
pub struct Pause(#[expect(dead_code, reason = "it is only held")] OwnedRwLockWriteGuard<()>);

impl Pace {
    /// Waits for the member writes that are being sent, and holds up the next until the guard is dropped.
    pub async fn pause(&self) -> Pause {
        Pause(Arc::clone(&self.0).write_owned().await)
    }

    pub(crate) async fn turn(&self) -> RwLockReadGuard<'_, ()> {
        self.0.read().await
    }
}

/// How pool changes are written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Write {
    /// Their priority and cause.
    pub call: Call,
    /// What may hold them up.
    pub pace: Pace,
}

impl Write {
    /// Writes by `call`, at `pace`.
    pub fn new(call: Call, pace: Pace) -> Self {
        Self { call, pace }
    }

    /// A read from now on, at the same priority.
    pub fn fresh_read(&self) -> Read {
        Read::new(Freshness::Since(tokio::time::Instant::now()), self.call.priority())
    }
}
