//! Writing pool membership to NICs and to the models of scale sets.

use std::time::Duration;

use azure_ccm_arm::{
    Call, Error as AzureError, Operation, ResourceId, compute,
    network::{Family, Interface},
};
use azure_ccm_inventory::{Inventory, buffered};
use futures::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{edit_pools, machines_in};
use crate::{Error, Freshness, Pool, PoolChange, PoolOutcome, PoolTarget, ProviderId, Read, Result, Skip, Write};

/// How often a write is planned anew after it has collided with another.
const ATTEMPTS: u32 = 4;
const MAX_THROTTLING: Duration = Duration::from_mins(2);

/// A change that has been dealt with, as far as sending goes.
#[derive(Debug)]
pub enum Sent {
    /// Nothing was written.
    Not(PoolOutcome),
    /// Azure has accepted a write of this resource.
    Accepted(ResourceId, Box<Operation>),
}

/// Runs `attempt`, which reads, edits and sends, again if it collides with another write or is throttled. It is given the
/// call to write with, and whether it has run before. The load balancer's writer is not held up while we wait.
pub async fn send<F>(write: &Write, attempt: impl Fn(Call, bool) -> F) -> Result<Sent>
where
    F: Future<Output = Result<Sent>>,
{
    let gives_up = Instant::now() + MAX_THROTTLING;
    let (mut collisions, mut again) = (0, false);
    loop {
        let turn = write.pace.turn().await;
        let outcome = attempt(write.call.clone().max_queue_wait(Duration::from_secs(1)).once(), again).await;
        drop(turn);
        match &outcome {
            Err(Error::Azure(error @ AzureError::Throttled { until })) if *until < gives_up => {
                sleep(error.min_wait()).await
            }
            Err(Error::Azure(error @ (AzureError::Changed(_) | AzureError::Busy { .. })))
                if collisions + 1 < ATTEMPTS =>
            {
                sleep(error.min_wait().max(Duration::from_millis(500) * collisions).min(Duration::from_secs(30))).await;
                (collisions, again) = (collisions + 1, true);
            }
            _ => return outcome,
        }
    }
}

/// Waits for the operations of writes together, and forgets what was cached about their resources.
pub async fn conclude(inventory: &Inventory, sent: Vec<Result<Sent>>) -> Vec<Result<PoolOutcome>> {
    let conclude_one = |sent| async move {
        match sent? {
            Sent::Not(outcome) => Ok(outcome),
            Sent::Accepted(id, operation) => {
                let outcome = Box::pin(operation.finish()).await;
                inventory
                    .known_vm(&id, Freshness::Any)
                    .and_then(|vm| vm.nic.clone())
                    .inspect(|nic| inventory.invalidate(nic));
                inventory.invalidate(&id);
                outcome.map(|()| PoolOutcome::Written).map_err(Error::from)
            }
        }
    };
    join_all(sent.into_iter().map(conclude_one)).await
}

/// Changes the pools of NICs, and of machines whose NICs are resources of their own.
pub async fn set_interface_pools(
    inventory: &Inventory,
    changes: &[PoolChange],
    read: Read,
    write: &Write,
) -> Vec<Result<PoolOutcome>> {
    let machines = machines_in(changes);
    inventory.screen_nics(&machines.iter().map(ProviderId::vm).collect::<Vec<_>>(), read).await;
    let sent = buffered(changes.iter().map(|change| send_interface(inventory, change, read, write))).await;
    conclude(inventory, sent).await
}

async fn send_interface(inventory: &Inventory, change: &PoolChange, read: Read, write: &Write) -> Result<Sent> {
    let id = &match &change.target {
        PoolTarget::Machine(machine) => {
            let vm = inventory.vm(machine.vm(), read.with(Freshness::Ttl), |_| true).await?;
            vm.nic.clone().ok_or(Error::Incomplete { id: vm.id.clone(), what: "NIC" })?
        }
        target => target.id().clone(),
    };
    if inventory.known_nic(id, read.freshness).is_some_and(|nic| {
        let can_join = |pool: &&Pool| nic.addresses.iter().any(|address| Family::of(address.private) == pool.family);
        change.join.iter().filter(can_join).all(|pool| nic.pools.contains(&pool.id))
            && !change.leave.iter().any(|pool| nic.pools.contains(pool))
    }) {
        return Ok(Sent::Not(PoolOutcome::Unchanged));
    }
    send(write, |call, _| async move {
        let Some(mut nic) = inventory.client().find::<Interface>(id, &call).await? else {
            inventory.invalidate(change.target.id());
            return Err(Error::NotShown(id.clone()));
        };
        match edit_pools(&mut nic.properties.ip_configurations, &change.join, &change.leave) {
            PoolOutcome::Written
                if nic.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed
                    && change.leave.is_empty() =>
            {
                Ok(Sent::Not(PoolOutcome::Skipped(Skip::FailedInterface)))
            }
            PoolOutcome::Written => Ok(Sent::Accepted(
                id.clone(),
                Box::new(inventory.client().put(id, &nic, nic.unchanged(), &call).await?),
            )),
            outcome => Ok(Sent::Not(outcome)),
        }
    })
    .await
}

/// Changes the pools in a scale set's model. Only the network profile is sent, so capacity and all else stay as they are.
async fn set_model_pools(
    inventory: &Inventory,
    id: &ResourceId,
    join: &[Pool],
    leave: &[ResourceId],
    write: &Write,
) -> Result<PoolOutcome> {
    let sent = send(write, |call, _| async move {
        let mut set: compute::ScaleSet =
            inventory.client().find(id, &call).await?.ok_or_else(|| Error::NotShown(id.clone()))?;
        if set.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Deleting {
            return Ok(Sent::Not(PoolOutcome::Skipped(Skip::Deleting)));
        }
        let precondition = set.unchanged();
        let profile = &mut set.properties.profile;
        let lacks_ipv6 =
            profile.storage_profile.image_reference.id.as_str().to_lowercase().contains("windows-2019-containerd");
        let join: Vec<_> = join.iter().filter(|pool| pool.family == Family::V4 || !lacks_ipv6).cloned().collect();
        let primary = profile.network_profile.primary_index();
        // A Flexible set may have no model at all.
        let Some(nic) = profile.network_profile.interfaces.get_mut(primary) else {
            return Ok(Sent::Not(PoolOutcome::Unchanged));
        };
        match edit_pools(&mut nic.properties.ip_configurations, &join, leave) {
            PoolOutcome::Written => {
                let patch =
                    json!({"properties": {"virtualMachineProfile": {"networkProfile": profile.network_profile}}});
                Ok(Sent::Accepted(
                    id.clone(),
                    Box::new(inventory.client().patch(id, &patch, precondition, &call).await?),
                ))
            }
            outcome => Ok(Sent::Not(outcome)),
        }
    });
    conclude(inventory, vec![sent.await]).await.pop().unwrap_or(Ok(PoolOutcome::Unchanged))
}

/// Deals with the changes for one scale set: its model first, so that applying the model later takes no machine out of a
/// pool, and then its machines, through `machines`.
pub async fn with_model_first<F>(
    inventory: &Inventory,
    set: &ResourceId,
    changes: Vec<PoolChange>,
    read: Read,
    write: &Write,
    machines: impl FnOnce(Vec<PoolChange>) -> F,
) -> Vec<Result<PoolOutcome>>
where
    F: Future<Output = Vec<Result<PoolOutcome>>>,
{
    let is_model = |change: &PoolChange| matches!(change.target, PoolTarget::Model(_));
    let leave: Vec<_> =
        changes.iter().filter(|change| is_model(change)).flat_map(|change| change.leave.clone()).collect();
    let mut join: Vec<_> = changes.iter().flat_map(|change| change.join.clone()).collect();
    join.sort();
    join.dedup();

    let is_done = leave.is_empty()
        && (join.is_empty()
            || inventory
                .scale_set(set, read)
                .await
                .is_ok_and(|set| join.iter().all(|pool| set.pools.contains(&pool.id))));
    let model =
        if is_done { Ok(PoolOutcome::Unchanged) } else { set_model_pools(inventory, set, &join, &leave, write).await };
    let blocks_joins = matches!(model, Err(_) | Ok(PoolOutcome::Skipped(Skip::Deleting)));
    let goes_on = |change: &PoolChange| !is_model(change) && (change.join.is_empty() || !blocks_joins);

    let mut outcomes = machines(changes.iter().filter(|change| goes_on(change)).cloned().collect()).await.into_iter();
    changes
        .iter()
        .map(|change| goes_on(change).then(|| outcomes.next()).flatten().unwrap_or_else(|| model.clone()))
        .collect()
}
