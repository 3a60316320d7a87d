//! What a seed chooses once: how Azure behaves, and what kind of cluster it has.

use std::time::Duration;

use azure_ccm_arm_sim::{Knobs, ParentPut};
use fastrand::Rng;

use crate::faults::{one_in, pick, random_duration};

/// A large cluster takes as long as several hundred small ones, so one seed in this many has one.
const LARGE_EVERY: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolType {
    Nic,
    Ip,
    IpOnSeveralLoadBalancers,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) pool_type: PoolType,
    /// How many load balancers the config names. Each has an internal one beside it.
    pub(crate) configurations: usize,
    /// It starts with hundreds of Nodes and Services, and not with a few Nodes and no Service.
    pub(crate) is_large: bool,
    pub(crate) is_dual_stack: bool,
    /// Azure Stack Hub, which has NIC-based pools, and no Flexible sets, IPv6 or private links.
    pub(crate) is_azure_stack: bool,
    pub(crate) parent_put: ParentPut,
    /// False 404s of VMs come for all VMs together, and not for one at a time.
    pub(crate) loses_all_vms: bool,
    pub(crate) has_autoscaler: bool,
    /// Some VMs run the node manager, and are told of evictions.
    pub(crate) has_node_managers: bool,
    pub(crate) drains_by_admin_state: bool,
}

impl Layout {
    pub(crate) fn random(seed: u64, rng: &mut Rng, knobs: &mut Knobs) -> Self {
        let is_large = seed % LARGE_EVERY == LARGE_EVERY - 1;
        knobs.randomize(|count| rng.usize(..count));
        knobs.dual_stack = one_in(rng, 3);
        knobs.older_windows = rng.bool();
        knobs.vm_zones = rng.bool();
        knobs.retry_after = !one_in(rng, 4);
        knobs.recorded_speed = one_in(rng, 5);
        knobs.operation_time = Duration::from_millis(200) + random_duration(rng, Duration::from_secs(6));
        knobs.page_size = if is_large { 100 } else { pick(rng, [3, 100]) };
        if one_in(rng, 10) {
            knobs.use_azure_stack();
        }
        if rng.bool() {
            knobs.list_lag = random_duration(rng, Duration::from_secs(20));
        }
        let mut pool_type = pick(rng, [PoolType::Nic, PoolType::Ip, PoolType::IpOnSeveralLoadBalancers]);
        if knobs.azure_stack {
            pool_type = PoolType::Nic;
        }
        Self {
            pool_type,
            configurations: if pool_type == PoolType::IpOnSeveralLoadBalancers { pick(rng, [2, 2, 3]) } else { 1 },
            is_large,
            is_azure_stack: knobs.azure_stack,
            is_dual_stack: knobs.dual_stack,
            parent_put: knobs.parent_put,
            loses_all_vms: one_in(rng, 3),
            // Without ETags, no write of a set's capacity is safe beside others who resize the set, as the actors here do.
            has_autoscaler: one_in(rng, 3) && !knobs.azure_stack,
            has_node_managers: one_in(rng, 4),
            drains_by_admin_state: pool_type != PoolType::Nic && rng.bool(),
        }
    }
}
