//! Chooses the backend pool of a Service's rules: the cluster's, or among several load balancers a Local Service's own.

use std::collections::HashSet;

use azure_ccm_arm::{
    Child, Name,
    network::{Family, Pool, Rule},
};

use super::{Allocations, PoolMembers, PoolSpec};
use crate::{
    actual::{AddressUse, LoadBalancerIndex, ip_members, pools_of},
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
    let members = |name: &Name| index.pool(name).into_iter().flat_map(ip_members).map(|(address, _)| address);
    let has_endpoints = inputs.endpoint_nodes(&parsed.key).any(|node| node.address(family).is_some());
    let own = PoolSpec { name, family, members: PoolMembers::Endpoints(parsed.key.clone()) };
    if !parsed.service.is_local() {
        // The endpoints are the last that were seen while the Service was Local. A new process has none.
        let must_wait = has_endpoints && is_served_by(&own.name) && members(&cluster.name).next().is_none();
        return if must_wait {
            Pools { current: own, next: Some(cluster) }
        } else {
            Pools { current: cluster, next: None }
        };
    }
    let has_node = members(&own.name).any(|address| inputs.nodes.has_address(address));
    let is_ready = has_node || (!has_endpoints && index.pool(&own.name).is_some());
    if is_served_by(&cluster.name) && !is_ready {
        Pools { current: cluster, next: Some(own) }
    } else {
        Pools { current: own, next: None }
    }
}

/// Whose an existing pool is that has the name of a Service's own.
#[derive(PartialEq, Eq)]
enum Owner {
    TheService,
    SomeoneElse,
    /// Only the addresses of the VMs can tell.
    Unknown,
}

/// Whether an existing pool that has the name of a Service's own is known to be that Service's.
pub(crate) fn is_local_pool_of(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    index: &LoadBalancerIndex,
    name: &Name,
) -> bool {
    index.pool(name).is_some_and(|pool| owner(inputs, record, index, pool) == Owner::TheService)
}

/// Whether a load balancer outlives its last Service. `own_pools` go with that Service.
pub(crate) fn must_stay(inputs: &Inputs<'_>, index: &LoadBalancerIndex, own_pools: &HashSet<Name>) -> bool {
    let Inputs { settings, services, .. } = inputs;
    // A Local Service gets its pool before its rules, and may be frozen in between. It gets another pool once it can go on.
    let is_unused_local_pool = |name: &Name| {
        let is_owner = |record: &ServiceRecord| {
            record.parsed.local_pool_names().any(|own| own == *name) && is_local_pool_of(inputs, record, index, name)
        };
        settings.is_multiple() && index.rules_using_pool(name) == 0 && services.all().any(is_owner)
    };
    let can_go = |name: &Name| {
        settings.cluster_pool_family(name).is_some() || own_pools.contains(name) || is_unused_local_pool(name)
    };
    index.is_basic()
        || settings.options.preconfigured_pools.covers(index.lb.internal)
        || !index.pools().iter().all(|pool| can_go(&pool.name))
}

/// Whether the addresses of the VMs have to be read to tell if a pool is a Local Service's own.
pub(crate) fn needs_vm_addresses(inputs: &Inputs<'_>, record: &ServiceRecord, index: &LoadBalancerIndex) -> bool {
    let mut pools = record.parsed.local_pool_names().filter_map(|name| index.pool(&name));
    inputs.settings.is_multiple() && pools.any(|pool| owner(inputs, record, index, pool) == Owner::Unknown)
}

fn owner(inputs: &Inputs<'_>, record: &ServiceRecord, index: &LoadBalancerIndex, pool: &Pool) -> Owner {
    if !pool.properties.ip_configurations.is_empty() || inputs.settings.cluster_pool_family(&pool.name).is_some() {
        return Owner::SomeoneElse;
    }
    let uses_it = |rule: &&Rule| pools_of(rule).any(|used| used == pool.name);
    if index.rules_of(&record.parsed.name_prefix).any(|rule| uses_it(&rule)) {
        return Owner::TheService;
    }
    if !inputs.settings.is_multiple() {
        return Owner::SomeoneElse;
    }
    let is_local = record.parsed.service.is_local();
    if index.rules_using_pool(&pool.name) > 0 {
        let is_of_predecessor = |rule: &Rule| inputs.services.is_of_gone_service(&rule.name);
        let is_inherited =
            (is_local || record.history.recent.was_local) && index.all_rules().filter(uses_it).all(is_of_predecessor);
        return if is_inherited { Owner::TheService } else { Owner::SomeoneElse };
    }
    // The pool is made before the rules move to it. While no process watched, the Service may have stopped being Local, and
    // the members' VMs may have been deleted.
    let is_vacant = |(address, _)| inputs.azure.address_use.get(&address) == Some(&AddressUse::Vacant);
    if !has_only_unknown_members(inputs, pool) || (is_local && ip_members(pool).all(is_vacant)) {
        Owner::TheService
    } else if is_local && ip_members(pool).any(|(address, _)| inputs.azure.is_use_undecided(address)) {
        Owner::Unknown
    } else {
        Owner::SomeoneElse
    }
}

/// Whether a pool has members, and none is known to be or to have been a Node.
fn has_only_unknown_members(inputs: &Inputs<'_>, pool: &Pool) -> bool {
    let nodes = inputs.nodes;
    let is_of_node = |(address, entry): (_, &Child<_>)| {
        nodes.has_address(address) || nodes.was_given_up(address) || nodes.of_pool_entry(&entry.name).is_some()
    };
    ip_members(pool).next().is_some() && !ip_members(pool).any(is_of_node)
}
