//! Writing the pools of NICs that are resources of their own.

use azure_ccm_arm::{
    ProvisioningState, ResourceId,
    network::{Family, Interface},
};
use azure_ccm_inventory::{Inventory, Nic};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

use super::{Attempt, Sent, membership::edit_nic_pools, outcomes_in_order, write_pools};
use crate::{Error, Freshness, PoolChange, PoolOutcome, PoolOutcomes, PoolTarget, Read, Result, Skip, Write};

/// Changes the pools of NICs, and of machines whose NICs are resources of their own. A NIC that is as asked by a record
/// as fresh as `read` is not read again.
pub fn change_interface_pools<'a>(
    inventory: &'a Inventory,
    changes: Vec<PoolChange>,
    read: Read,
    write: &'a Write,
) -> PoolOutcomes<'a> {
    let change_one = move |change: PoolChange| async move {
        let outcome = change_interface(inventory, &change, read, write).await;
        (change.target, outcome)
    };
    let start = async move {
        let targets: Vec<_> = changes.iter().map(|change| change.target.id()).collect();
        inventory.screen_nics(&targets, read).await;
        changes.into_iter().map(change_one).collect::<FuturesUnordered<_>>()
    };
    start.flatten_stream().boxed()
}

/// As [`change_interface_pools`], with all outcomes at once and in order.
pub async fn set_interface_pools(
    inventory: &Inventory,
    changes: &[PoolChange],
    read: Read,
    write: &Write,
) -> Vec<Result<PoolOutcome>> {
    outcomes_in_order(changes, change_interface_pools(inventory, changes.to_vec(), read, write)).await
}

async fn change_interface(
    inventory: &Inventory,
    change: &PoolChange,
    read: Read,
    write: &Write,
) -> Result<PoolOutcome> {
    if let Some(nic) = cached_nic_id(inventory, &change.target)
        && inventory.known_nic(&nic, read.freshness).is_some_and(|nic| is_as_asked(&nic, change))
    {
        return Ok(PoolOutcome::Unchanged);
    }
    let attempt = |Attempt { call, .. }| async move {
        let id = nic_id(inventory, &change.target, read).await?;
        let Some(mut nic) = inventory.client().find::<Interface>(&id, &call).await? else {
            // The VM may have been given another NIC.
            inventory.invalidate(change.target.id());
            return Err(Error::NotShown(id));
        };
        let before = nic.clone();
        let edit = edit_nic_pools(inventory, &mut nic.properties.ip_configurations, change, read).await?;
        let has_failed = nic.properties.provisioning_state == ProvisioningState::Failed;
        match edit.outcome_without_write(has_failed.then_some(Skip::FailedInterface)) {
            Some(outcome) => Ok(Sent::nothing(outcome)),
            None => Sent::put(inventory.client(), &id, &before, &nic, &call).await,
        }
    };
    write_pools(inventory, change, write.pace.nic_queue(), write, attempt).await
}

fn cached_nic_id(inventory: &Inventory, target: &PoolTarget) -> Option<ResourceId> {
    match target {
        PoolTarget::Machine(machine) => inventory.known_vm(machine.vm(), Freshness::Ttl)?.nic.clone(),
        PoolTarget::Interface(id) | PoolTarget::Model(id) => Some(id.clone()),
    }
}

async fn nic_id(inventory: &Inventory, target: &PoolTarget, read: Read) -> Result<ResourceId> {
    let PoolTarget::Machine(machine) = target else { return Ok(target.id().clone()) };
    let vm = inventory.vm(machine.vm(), read.with(Freshness::Ttl), |_| true).await?;
    vm.nic.clone().ok_or_else(|| Error::Incomplete { id: vm.id.clone(), what: "NIC" })
}

fn is_as_asked(nic: &Nic, change: &PoolChange) -> bool {
    let has_family = |family| nic.addresses.iter().any(|address| Family::of(address.private) == family);
    let must_join = change.join.iter().any(|pool| has_family(pool.family) && !nic.pools.contains(&pool.id));
    let must_leave = change.leave.iter().any(|pool| nic.pools.contains(pool));
    !must_join && !must_leave
}
