//! Checks what leaves a backend pool.

use std::{collections::HashMap, net::IpAddr};

use azure_ccm_arm::{
    Child, Name, ResourceId,
    network::{AdminState, Pool, PoolAddress},
};

use super::{
    Guard, Node, PoolType, Refusal, Violation,
    index::Route,
    ownership::{is_cluster_pool, is_local_pool},
};
use crate::documents::{ip_members, pool_name};

type Members<'p> = HashMap<IpAddr, &'p Child<PoolAddress>>;

/// `written` is `None` for a deletion.
pub(super) fn check_write(guard: &Guard<'_>, id: &ResourceId, written: Option<&Pool>) -> Result<(), Refusal> {
    let load_balancer = id.parent().unwrap_or_default();
    guard.require_our_load_balancer(&load_balancer)?;
    let name = id.name();
    let pools = guard.documents.load_balancer(&load_balancer).map(|document| document.properties.pools.as_slice());
    let Some(held) = pools.unwrap_or_default().iter().find(|pool| pool.name == name) else { return Ok(()) };
    if let Some(written) = written {
        return check_members(guard, &load_balancer, held, written);
    }
    check_removal(guard, &load_balancer, held)?;
    let routes = needed_routes(guard, &load_balancer, &name);
    if routes.is_empty() {
        return Ok(());
    }
    Err(harming(Violation::CutsService.because(format!("pool {name} is in use")), &routes))
}

pub(super) fn check_removal(guard: &Guard<'_>, load_balancer: &ResourceId, pool: &Pool) -> Result<(), Refusal> {
    if guard.evidence.pruned.contains(&pool.id) {
        return Ok(());
    }
    require_ours(guard, load_balancer, &pool.name)
}

fn require_ours(guard: &Guard<'_>, load_balancer: &ResourceId, name: &Name) -> Result<(), Refusal> {
    if is_cluster_pool(name, &guard.cluster.name) || guard.services.iter().any(|service| is_local_pool(name, service)) {
        return Ok(());
    }
    Err(Violation::NotOurs.because(format!("pool {name} of {} is not the cluster's", load_balancer.name())))
}

/// The members that joined by their NIC are read-only here, so a write may leave them out.
pub(super) fn check_members(
    guard: &Guard<'_>,
    load_balancer: &ResourceId,
    held: &Pool,
    written: &Pool,
) -> Result<(), Refusal> {
    if held.properties.addresses == written.properties.addresses {
        return Ok(());
    }
    let before: Members<'_> = ip_members(held).collect();
    let after: Members<'_> = ip_members(written).collect();
    let leaving: Vec<_> = ip_members(held).filter(|(address, _)| !after.contains_key(address)).collect();
    let is_down = |member: &Child<PoolAddress>| member.properties.admin_state == AdminState::Down;
    let takes_one_down =
        after.iter().any(|(address, member)| is_down(member) && before.get(address).is_some_and(|old| !is_down(old)));
    if leaving.is_empty() && !takes_one_down && before.len() == after.len() {
        return Ok(());
    }
    let name = &held.name;
    require_ours(guard, load_balancer, name)?;
    let routes = || needed_routes(guard, load_balancer, name);

    if takes_one_down && after.values().all(|member| is_down(member)) && !routes().is_empty() {
        let detail = format!("every member of pool {name} would be down");
        return Err(harming(Violation::CutsService.because(detail), &routes()));
    }
    let mut unproven = leaving.iter().filter(|(address, member)| !may_leave(guard, *address, member, &after));
    if is_cluster_pool(name, &guard.cluster.name) {
        // With NIC-based pools, addresses have to go before NICs can join.
        let is_converting = guard.cluster.pool_type == PoolType::Nic;
        let may_move =
            |address| guard.node_at(address).is_some_and(|node| belongs_elsewhere(guard, node, load_balancer));
        if let Some((address, _)) = unproven.find(|(address, _)| !is_converting && !may_move(*address))
            && is_in_use(guard, load_balancer, name)
        {
            let detail = format!("{address} would leave pool {name}, and its Node was not seen to go or be excluded");
            return Err(harming(Violation::LacksEvidence.because(detail), &routes()));
        }
        return Ok(());
    }
    let routes = routes();
    for (address, _) in unproven {
        if routes.iter().filter_map(Route::service).any(|service| service.endpoint_addresses.contains(address)) {
            let detail = format!("{address} would leave pool {name}, and its Node has endpoints");
            return Err(harming(Violation::CutsService.because(detail), &routes));
        }
    }
    Ok(())
}

fn may_leave(guard: &Guard<'_>, address: IpAddr, member: &Child<PoolAddress>, after: &Members<'_>) -> bool {
    let stays_by_another_address = |addresses: &[IpAddr]| addresses.iter().any(|other| after.contains_key(other));
    match guard.node_at(address) {
        Some(node) => !node.is_member || stays_by_another_address(&node.addresses),
        None if guard.evidence.departed_addresses.contains(&address) => true,
        // A member is named after its Node, which may have another address by now.
        None => {
            let node = guard.nodes.iter().find(|node| node.name == member.name);
            node.is_some_and(|node| !node.is_member || !node.addresses.is_empty())
        }
    }
}

/// Among several load balancers, a Node may leave one that does not take it, or for one that has a better claim or has it
/// already.
fn belongs_elsewhere(guard: &Guard<'_>, node: &Node, load_balancer: &ResourceId) -> bool {
    let configurations = guard.cluster.configurations.iter().enumerate();
    let Some((here, _)) = configurations.clone().find(|(_, one)| one.load_balancers.contains(load_balancer)) else {
        return false;
    };
    let Some(claim_here) = claim_on(guard, node, here) else { return true };
    let holds_node = |pool: &Pool| {
        is_cluster_pool(&pool.name, &guard.cluster.name)
            && ip_members(pool).any(|(address, _)| node.addresses.contains(&address))
    };
    configurations.filter(|(position, _)| *position != here).any(|(position, other)| {
        let claim = claim_on(guard, node, position);
        let mut existing = other.load_balancers.iter().filter_map(|id| guard.documents.load_balancer(id));
        existing.any(|document| {
            claim > Some(claim_here) || (claim == Some(claim_here) && document.properties.pools.iter().any(holds_node))
        })
    })
}

/// Why a configuration takes a Node, the weakest reason first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    NoSelector,
    NodeSelector,
    PrimaryVmSet,
}

fn claim_on(guard: &Guard<'_>, node: &Node, position: usize) -> Option<Claim> {
    let configuration = guard.cluster.configurations.get(position)?;
    if node.vm_set.as_ref() == Some(&configuration.primary_vm_set) {
        Some(Claim::PrimaryVmSet)
    } else if node.selected_by.contains(&position) {
        Some(Claim::NodeSelector)
    } else {
        (!configuration.has_node_selector).then_some(Claim::NoSelector)
    }
}

pub(super) fn check_leave(guard: &Guard<'_>, pool: &ResourceId, members: &[ResourceId]) -> Result<(), Refusal> {
    let load_balancer = pool.parent().unwrap_or_default();
    let name = pool.name();
    guard.require_our_load_balancer(&load_balancer)?;
    require_ours(guard, &load_balancer, &name)?;
    // With IP-based pools, NICs have to go before addresses can be added.
    let is_converting = guard.cluster.pool_type != PoolType::Nic;
    match members.iter().find(|member| !guard.evidence.excluded_vms.contains(member)) {
        Some(member) if !is_converting && is_in_use(guard, &load_balancer, &name) => {
            let detail = format!("{member} would leave pool {name}, and no excluded Node runs on it");
            Err(harming(Violation::LacksEvidence.because(detail), &needed_routes(guard, &load_balancer, &name)))
        }
        _ => Ok(()),
    }
}

fn needed_routes<'a>(guard: &Guard<'a>, load_balancer: &ResourceId, pool: &Name) -> Vec<Route<'a>> {
    let uses_pool =
        |route: &Route<'_>| route.load_balancer == load_balancer && pool_name(route.rule).as_ref() == Some(pool);
    guard.routes().iter().copied().filter(|route| uses_pool(route) && guard.is_needed(route)).collect()
}

/// An outbound rule counts: a member that leaves its pool loses its way to the Internet.
fn is_in_use(guard: &Guard<'_>, load_balancer: &ResourceId, pool: &Name) -> bool {
    let Some(document) = guard.documents.load_balancer(load_balancer) else { return false };
    let mut others = document.properties.outbound_rules.iter().chain(&document.properties.nat_rules);
    others.any(|rule| pool_name(rule).as_ref() == Some(pool)) || !needed_routes(guard, load_balancer, pool).is_empty()
}

fn harming(refusal: Refusal, routes: &[Route<'_>]) -> Refusal {
    refusal.harming(routes.iter().filter_map(Route::service))
}
