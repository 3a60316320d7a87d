//! Requests to join and leave NIC-based backend pools, and their outcomes.

use azure_ccm_arm::{Call, ResourceId, network::Family};
use futures::stream::BoxStream;
use tokio::time::Instant;

use crate::{Freshness, Pace, ProviderId, Read, Result};

/// A NIC-based backend pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pool {
    /// The pool's resource id.
    pub id: ResourceId,
    /// The family of its members. A machine without an address of this family does not join.
    pub family: Family,
}

/// What joins or leaves pools.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PoolTarget {
    /// A machine of any kind.
    Machine(ProviderId),
    /// The model of a scale set.
    Model(ResourceId),
    /// A NIC that is a resource of its own, whether or not it has a VM. The registry writes these itself.
    Interface(ResourceId),
}

impl PoolTarget {
    /// The target that must be written to take one of a pool's `backendIPConfigurations` out of the pool.
    pub fn owning(ip_configuration: &ResourceId) -> Option<Self> {
        let nic = ip_configuration.parent()?;
        match nic.parent() {
            Some(instance) => ProviderId::of(&instance).ok().map(Self::Machine),
            None => Some(Self::Interface(nic)),
        }
    }

    /// The id of the VM, scale set or NIC.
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
    /// What is to be written.
    pub target: PoolTarget,
    /// The pools that the target is to be in.
    pub join: Vec<Pool>,
    /// The pools that the target is not to be in.
    pub leave: Vec<ResourceId>,
}

/// What became of a [`PoolChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolOutcome {
    /// The target was as asked already.
    Unchanged,
    /// The target was written. If only a part of the change was possible, asking again gives the reason for the rest.
    Written,
    /// The target is not as asked, and was left alone.
    Skipped(Skip),
}

/// One outcome for each [`PoolChange`], in the order in which the writes end.
pub type PoolOutcomes<'a> = BoxStream<'a, (PoolTarget, Result<PoolOutcome>)>;

/// Why a target was left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Skip {
    /// Writing a stopped instance could start it.
    #[error("it is not running")]
    NotRunning,
    /// The target or its set is being deleted.
    #[error("it is being deleted")]
    Deleting,
    /// The machine's NIC is in state `Failed`.
    #[error("its NIC is in state Failed")]
    FailedInterface,
    /// Azure allows a NIC one public and one internal load balancer.
    #[error("it is in a pool of another load balancer of the same type, and Azure allows one public and one internal")]
    OnOtherLoadBalancer,
}

/// How pool changes are written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Write {
    /// The priority and cause of the writes.
    pub call: Call,
    /// What may hold the writes up.
    pub pace: Pace,
    /// An instance that is stopped or deallocated is not written even to leave a pool. That is for pools which stay in use.
    pub spares_stopped: bool,
}

impl Write {
    /// Writes that are sent with `call`, whenever `pace` allows.
    pub fn new(call: Call, pace: Pace) -> Self {
        Self { call, pace, spares_stopped: false }
    }

    /// A read that takes no answer from before now, at the priority of the writes.
    pub fn fresh_read(&self) -> Read {
        Read::new(Freshness::Since(Instant::now()), self.call.priority())
    }
}
