//! Backend pools. They serve many Services, so they are compared apart from any one.
//!
//! An IP-based pool lists its members, and one write sets them all. The members of a NIC-based pool each name the pool, and
//! each is a write of its own.

mod admin_state;
mod ip_based;
mod nic_based;
mod node_placement;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use azure_ccm_arm::{ResourceId, network::Pool};
use azure_ccm_vmset::{PoolChange, PoolTarget};

pub(crate) use self::admin_state::OwnedMembers;
use self::{admin_state::DrainDiff, node_placement::NodePlacement};
use crate::{
    Uid,
    actual::{LoadBalancerIndex, Query, ip_members},
    inputs::Inputs,
    model::{PoolMembers, PoolSpec},
    operation::{Operation, OperationKind, Request},
    settings::LbId,
};

/// A pool on one of the cluster's load balancers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolKey {
    pub(crate) lb: LbId,
    pub(crate) spec: PoolSpec,
}

/// The pools that are needed, each with the Services that need it.
pub(crate) type PoolUsers = BTreeMap<PoolKey, BTreeSet<Uid>>;

/// Why a pool has no member yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EmptyPool {
    /// Members are on their way.
    Filling,
    /// The reason why none can come, with the remedy.
    Unfillable(String),
}

#[derive(Debug, Default)]
pub(crate) struct PoolsDiff {
    /// Each with the pool that it writes.
    pub(crate) operations: Vec<(PoolKey, Operation)>,
    pub(crate) reads: BTreeSet<Query>,
    /// What machines and models are to do about NIC-based pools, as far as the pools' documents do not show it done.
    pub(crate) memberships: BTreeMap<PoolTarget, PoolChange>,
    pub(crate) empty: BTreeMap<PoolKey, EmptyPool>,
    /// Pools that machines or models still have to leave, for a change of type or for the load balancer's deletion.
    pub(crate) detaching: HashMap<ResourceId, LbId>,
    pub(crate) drain: DrainDiff,
}

/// The diff of all pools.
struct Differ<'a> {
    inputs: &'a Inputs<'a>,
    placement: NodePlacement<'a>,
    diff: PoolsDiff,
}

/// One pool that exists.
#[derive(Clone, Copy)]
struct ActualPool<'a> {
    key: &'a PoolKey,
    index: &'a LoadBalancerIndex,
    pool: &'a Pool,
    has_nics: bool,
}

/// `to_delete` are the load balancers whose last frontend goes.
pub(crate) fn diff(inputs: &Inputs<'_>, pools: &PoolUsers, to_delete: &BTreeSet<LbId>) -> PoolsDiff {
    let placement = NodePlacement::new(inputs, pools.keys().map(|key| key.lb.configuration));
    let mut differ = Differ { inputs, placement, diff: PoolsDiff::default() };
    for key in pools.keys().filter(|key| !to_delete.contains(&key.lb)) {
        let index = inputs.azure.load_balancer(key.lb);
        // A pool is made in a write of its load balancer, and gets its members afterwards.
        match index.pool(&key.spec.name) {
            Some(pool) => {
                let would_have_nics = inputs.pools.would_have_nics.get(&index.pool_id(&pool.name)).copied();
                let has_nics = would_have_nics.unwrap_or(!pool.properties.ip_configurations.is_empty());
                differ.pool(ActualPool { key, index, pool, has_nics });
            }
            None => drop(differ.diff.empty.insert(key.clone(), EmptyPool::Filling)),
        }
    }
    for lb in to_delete {
        differ.detach_for_deletion(inputs.azure.load_balancer(*lb));
    }
    differ.drain(pools, to_delete);
    differ.diff
}

impl ActualPool<'_> {
    fn id(&self) -> ResourceId {
        self.index.pool_id(&self.pool.name)
    }

    fn has_addresses(&self) -> bool {
        !self.has_nics && ip_members(self.pool).next().is_some()
    }
}

impl Differ<'_> {
    fn pool(&mut self, actual: ActualPool<'_>) {
        let Inputs { settings, pools: memory, .. } = self.inputs;
        let id = actual.id();
        if actual.key.spec.members != PoolMembers::Nodes {
            return self.set_addresses(actual);
        }
        if settings.options.preconfigured_pools.covers(actual.key.lb.internal) && !memory.made.contains(&id) {
            if !actual.has_nics && !actual.has_addresses() {
                let why = "it is preconfigured, and whoever keeps it has put no member in it";
                self.diff.empty.insert(actual.key.clone(), EmptyPool::Unfillable(why.into()));
            }
            return;
        }
        if !settings.has_nic_based_pools() {
            return self.ip_based(actual);
        }
        if memory.refused_nics.contains(&id) {
            self.set_addresses(actual);
        } else if actual.has_addresses() {
            self.clear_addresses(actual);
        } else {
            self.set_nics(actual);
        }
    }

    /// A pool that is to be IP-based, and may have been NIC-based.
    fn ip_based(&mut self, actual: ActualPool<'_>) {
        let id = actual.id();
        if actual.has_nics && self.inputs.settings.options.enable_migrate_to_ip_based {
            let request =
                Request::MigratePool { load_balancer: actual.index.id.clone(), pool: actual.pool.name.clone() };
            let operation =
                Operation::send(Query::LoadBalancer(actual.key.lb), OperationKind::MigratePool, request, Vec::new());
            return self.diff.operations.push((actual.key.clone(), operation));
        }
        // A scale set whose model names an IP-based pool cannot start new VMs, and no document of the pool shows such a set.
        let is_detached = match self.references(&id) {
            _ if self.would_be_detached(&id) => true,
            Some(references) => self.detach_for_addresses(actual, references),
            None => false,
        };
        if is_detached || actual.has_addresses() {
            self.set_addresses(actual);
        } else if !actual.has_nics {
            self.diff.empty.insert(actual.key.clone(), EmptyPool::Filling);
        }
    }

    /// The models and instances that name a pool. `None` asks for them to be read.
    fn references(&mut self, pool: &ResourceId) -> Option<Vec<PoolTarget>> {
        let Inputs { settings, azure, pools: memory, .. } = self.inputs;
        if let Some(references) = azure.pool_references.get(pool) {
            return Some(references.clone());
        }
        if memory.made.contains(pool) && !settings.has_nic_based_pools() {
            return Some(Vec::new());
        }
        self.diff.reads.insert(Query::PoolReferences(pool.clone()));
        None
    }

    fn would_be_detached(&self, pool: &ResourceId) -> bool {
        self.inputs.pools.would_have_nics.get(pool) == Some(&false)
    }

    /// Why no Node can be a member, if that is so whatever Azure says.
    fn lack_of_nodes(&self) -> Option<&'static str> {
        let nodes = self.inputs.nodes;
        if nodes.all().next().is_none() {
            return Some("the cluster has no Node");
        }
        (nodes.member_count() == 0).then_some(
            "every Node is excluded from load balancers, unmanaged, about to be deleted, or of the control plane while excludeMasterFromStandardLB is set",
        )
    }
}
