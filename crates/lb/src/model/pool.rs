//! Chooses the backend pool of a Service's rules: the cluster's, or among several load balancers a Local Service's own.

use azure_ccm_arm::{
    Name,
    network::{Family, Rule},
};

use super::{Allocations, PoolMembers, PoolSpec};
use crate::{
    actual::{LoadBalancerIndex, ip_members, pools_of},
    history::ServiceRecord,
    inputs::Inputs,
    names,
};

pub(super) struct Pools {
    pub(super) current: PoolSpec,
    pub(super) next: Option<PoolSpec>,
}

pub(super) fn choose(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    index: &LoadBalancerIndex,
    family: Family,
    allocations: &Allocations<'_>,
) -> Pools {
    let parsed = &record.parsed;
    let cluster = PoolSpec { name: inputs.settings.cluster_pool(family).clone(), family, members: PoolMembers::Nodes };
    let own_name = if inputs.settings.is_multiple() { names::local_pool(&parsed.service, family) } else { None };
    // Two Services can come to one pool name. The first has it, and the other uses the cluster's pool.
    let is_available = |name: &Name| {
        inputs.settings.cluster_pool_family(name).is_none()
            && !allocations.local_pools.contains(name)
            && (index.pool(name).is_none() || is_local_pool_of(inputs, record, index, name))
    };
    let Some(name) = own_name.filter(is_available) else { return Pools { current: cluster, next: None } };

    // A Service that is being served moves to another pool once that has its members.
    let is_served_by = |name: &Name| index.rules_of(&parsed.name_prefix).flat_map(pools_of).any(|pool| pool == *name);
    let has_members = |name: &Name| index.pool(name).is_some_and(|pool| ip_members(pool).next().is_some());
    let has_endpoints = inputs.endpoint_nodes(&parsed.key).any(|node| node.address(family).is_some());
    let own = PoolSpec { name, family, members: PoolMembers::Endpoints(parsed.key.clone()) };
    if !parsed.service.is_local() {
        // The endpoints are the last that were seen while the Service was Local. A new process has none.
        let must_wait = has_endpoints && is_served_by(&own.name) && !has_members(&cluster.name);
        return if must_wait {
            Pools { current: own, next: Some(cluster) }
        } else {
            Pools { current: cluster, next: None }
        };
    }
    let is_ready = has_members(&own.name) || (!has_endpoints && index.pool(&own.name).is_some());
    if is_served_by(&cluster.name) && !is_ready {
        Pools { current: cluster, next: Some(own) }
    } else {
        Pools { current: own, next: None }
    }
}

/// Whether an existing pool that has the name of a Service's own is that Service's, and not someone else's.
pub(crate) fn is_local_pool_of(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    index: &LoadBalancerIndex,
    name: &Name,
) -> bool {
    let Some(pool) = index.pool(name) else { return false };
    if !pool.properties.ip_configurations.is_empty() || inputs.settings.cluster_pool_family(name).is_some() {
        return false;
    }
    let uses_it = |rule: &&Rule| pools_of(rule).any(|used| used == *name);
    if index.rules_of(&record.parsed.name_prefix).any(|rule| uses_it(&rule)) {
        return true;
    }
    let is_of_predecessor = |rule: &Rule| inputs.services.is_of_gone_service(&rule.name);
    if !inputs.settings.is_multiple() {
        return false;
    }
    if index.rules_using_pool(name) > 0 {
        let is_local = record.parsed.service.is_local() || record.history.recent.was_local;
        return is_local && index.all_rules().filter(uses_it).all(is_of_predecessor);
    }
    // The pool is made before the rules move to it, and the Service may have stopped being Local while no process watched.
    let is_of_node = |address| inputs.nodes.has_address(address) || inputs.nodes.was_given_up(address);
    ip_members(pool).next().is_none() || ip_members(pool).any(|(address, _)| is_of_node(address))
}
