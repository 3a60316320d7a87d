//! One write of one target's pools: queueing, retries, and waiting for the operation.

use std::{collections::HashMap, time::Duration};

use azure_ccm_arm::{
    Call, Cause, Client, Error as AzureError, Etag, Extensible, Operation, ProvisioningState, Resource, ResourceId,
};
use azure_ccm_backoff::Backoff;
use azure_ccm_inventory::Inventory;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{SendQueue, send_queue::holding};
use crate::{Error, Freshness, PoolChange, PoolOutcome, PoolOutcomes, PoolTarget, Result, Skip, Write};

/// How often a write is planned anew after it has collided with another.
const MAX_COLLISION_RETRIES: u32 = 3;
const COLLISION_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
const MAX_COLLISION_WAIT: Duration = Duration::from_secs(30);
/// How long a write waits for throttling to end before it gives up.
const MAX_THROTTLING: Duration = Duration::from_mins(2);
/// A request waits for the budget only briefly, because a load balancer's writer may be waiting for the request.
const MAX_QUEUE_WAIT: Duration = Duration::from_secs(1);
/// How long one target may keep others from being sent. Compute usually answers in little over a second.
const MAX_SLOT_TIME: Duration = Duration::from_secs(5);

/// Azure asks for 10 s before the first poll of these operations and up to 30 s before the next, though most take 5 to
/// 11 s. Where someone is waiting, the resource itself is read meanwhile.
const FIRST_EARLY_READ: Duration = Duration::from_secs(3);
const EARLY_READ_INTERVAL: Duration = Duration::from_millis(1500);
const MAX_EARLY_READS: usize = 10;

/// The codes with which Azure refuses a NIC a second load balancer of one type.
const SECOND_LOAD_BALANCER: [&str; 2] =
    ["VMScaleSetCannotUseMultipleLoadBalancersOfSameType", "AnotherInternalLoadBalancerExists"];

/// One try at reading, editing and sending a target.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// The call to read and write with.
    pub call: Call,
    /// Whether an earlier attempt collided with another write, so that a document read before then is outdated.
    pub has_collided: bool,
}

/// How an [`Attempt`] ended.
#[derive(Debug)]
pub struct Sent(Progress);

#[derive(Debug)]
enum Progress {
    NotWritten(PoolOutcome),
    Accepted(Box<Accepted>),
}

#[derive(Debug)]
struct Accepted {
    resource: ResourceId,
    etag_before: Option<Etag>,
    operation: Operation,
}

impl Sent {
    /// Nothing had to be written, or could be.
    pub fn nothing(outcome: PoolOutcome) -> Self {
        Self(Progress::NotWritten(outcome))
    }

    /// Sends `body`, which was edited from `before`, by a PUT that is conditional on its ETag.
    pub async fn put<P>(
        client: &Client,
        id: &ResourceId,
        before: &Resource<P>,
        body: &Resource<P>,
        call: &Call,
    ) -> Result<Self>
    where
        Resource<P>: Serialize,
    {
        let operation = client.replace(id, before, body, body.unchanged(), call).await?;
        let accepted = Accepted { resource: id.clone(), etag_before: body.etag.clone(), operation };
        Ok(Self(Progress::Accepted(Box::new(accepted))))
    }
}

/// Carries out one change. `attempt` runs when the change's turn in `queue` comes, and again if it is throttled or
/// collides with another write. What the inventory has cached of the written resource is forgotten.
pub async fn write_pools<F>(
    inventory: &Inventory,
    change: &PoolChange,
    queue: &SendQueue,
    write: &Write,
    attempt: impl Fn(Attempt) -> F,
) -> Result<PoolOutcome>
where
    F: Future<Output = Result<Sent>>,
{
    let outcome = match send(change, queue, &with_cause(inventory, change, write), attempt).await.map(|sent| sent.0) {
        Ok(Progress::NotWritten(outcome)) => Ok(outcome),
        Ok(Progress::Accepted(accepted)) => {
            let is_awaited = matches!(change.target, PoolTarget::Model(_)) || write.pace.count_join(&change.join);
            Box::pin(finish(inventory, *accepted, is_awaited, &write.call)).await
        }
        Err(error) => Err(error),
    };
    match outcome {
        Err(error) if change.leave.is_empty() && is_second_load_balancer(&error) => {
            Ok(PoolOutcome::Skipped(Skip::OnOtherLoadBalancer))
        }
        outcome => outcome,
    }
}

/// The audit line of a machine's write names that machine, and not all that were changed with it.
fn with_cause(inventory: &Inventory, change: &PoolChange, write: &Write) -> Write {
    let PoolTarget::Machine(machine) = &change.target else { return write.clone() };
    let host_name = inventory.known_vm(machine.vm(), Freshness::Any).map(|vm| vm.computer_name.clone());
    let name = match (host_name, machine.vm().parent()) {
        (Some(host_name), _) if host_name != "" => host_name.as_str().to_lowercase(),
        (_, Some(set)) => format!("{}_{}", set.name(), machine.vm().name()),
        (_, None) => machine.vm().name().to_string(),
    };
    let action = if change.leave.is_empty() {
        "join backend pools"
    } else if change.join.is_empty() {
        "leave backend pools"
    } else {
        "move between backend pools"
    };
    Write::new(write.call.clone().because(Cause::new(action, [name])), write.pace.clone())
}

fn is_second_load_balancer(error: &Error) -> bool {
    let Error::Azure(error) = error else { return false };
    error.fault().is_some_and(|fault| SECOND_LOAD_BALANCER.iter().any(|code| fault.has_code(code)))
}

async fn send<F>(change: &PoolChange, queue: &SendQueue, write: &Write, attempt: impl Fn(Attempt) -> F) -> Result<Sent>
where
    F: Future<Output = Result<Sent>>,
{
    let mut slot = None;
    let mut throttling_deadline = None;
    let mut collisions = 0;
    loop {
        if slot.is_none() {
            slot = Some(queue.slot(&change.join).await);
        }
        let call = write.call.clone().max_queue_wait(MAX_QUEUE_WAIT).once();
        let mut guards = Some((slot.take(), write.pace.unpaused().await));
        let outcome =
            holding(&mut guards, MAX_SLOT_TIME, attempt(Attempt { call, has_collided: collisions > 0 })).await;
        slot = guards.and_then(|(slot, _unpaused)| slot);

        match &outcome {
            Err(Error::Azure(error @ AzureError::Throttled { until })) => {
                if *until >= *throttling_deadline.get_or_insert(Instant::now() + MAX_THROTTLING) {
                    return outcome;
                }
                // A short wait is for a bucket that all targets share, so the next in the queue would fare no better.
                if error.min_wait() > MAX_SLOT_TIME {
                    slot = None;
                }
                sleep(error.min_wait()).await;
            }
            Err(Error::Azure(error @ (AzureError::Changed(_) | AzureError::Busy { .. })))
                if collisions < MAX_COLLISION_RETRIES =>
            {
                slot = None;
                sleep(error.min_wait().max(COLLISION_BACKOFF.delay(collisions)).min(MAX_COLLISION_WAIT)).await;
                collisions += 1;
            }
            _ => return outcome,
        }
    }
}

async fn finish(inventory: &Inventory, accepted: Accepted, is_awaited: bool, call: &Call) -> Result<PoolOutcome> {
    let Accepted { resource, etag_before, operation } = accepted;
    let outcome = tokio::select! {
        biased;
        outcome = operation.finish() => outcome,
        true = shows_success(inventory.client(), &resource, etag_before, call), if is_awaited => Ok(()),
    };
    if let Some(nic) = inventory.known_vm(&resource, Freshness::Any).and_then(|vm| vm.nic.clone()) {
        inventory.invalidate(&nic);
    }
    inventory.invalidate(&resource);
    outcome?;
    Ok(PoolOutcome::Written)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResourceState {
    etag: Option<Etag>,
    properties: StateProperties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StateProperties {
    provisioning_state: Extensible<ProvisioningState>,
}

/// Reads a resource until a newer version than `etag_before` is in state `Succeeded`. Anything out of the ordinary gives
/// `false`, and is left for the operation to explain.
async fn shows_success(client: &Client, id: &ResourceId, etag_before: Option<Etag>, call: &Call) -> bool {
    if etag_before.is_none() {
        return false;
    }
    let call = call.clone().max_queue_wait(MAX_QUEUE_WAIT).once();
    sleep(FIRST_EARLY_READ).await;
    for _ in 0..MAX_EARLY_READS {
        let Ok(ResourceState { etag, properties }) = client.get(id, &call).await else { return false };
        if !properties.provisioning_state.is_in_progress() {
            return properties.provisioning_state == ProvisioningState::Succeeded && etag != etag_before;
        }
        sleep(EARLY_READ_INTERVAL).await;
    }
    false
}

/// Waits for all `outcomes`, and gives them in the order of `changes`. With this, a kind that implements
/// [`VmSet::change_pools`](crate::VmSet::change_pools) has [`VmSet::set_pools`](crate::VmSet::set_pools) too.
pub async fn outcomes_in_order(changes: &[PoolChange], outcomes: PoolOutcomes<'_>) -> Vec<Result<PoolOutcome>> {
    let by_target: HashMap<_, _> = outcomes.collect().await;
    let outcome_of = |change: &PoolChange| {
        by_target.get(&change.target).cloned().unwrap_or_else(|| Err(Error::Unclaimed(change.target.id().clone())))
    };
    changes.iter().map(outcome_of).collect()
}
