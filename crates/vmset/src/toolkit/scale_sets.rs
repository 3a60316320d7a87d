//! Scaling, as far as it is the same for both modes of scale set.

use std::sync::Arc;

use azure_ccm_arm::{
    Call, Client, Error as AzureError, GroupId, InstanceId, Kind, Operation, Precondition, ResourceId, compute,
};
use azure_ccm_inventory::{Inventory, ScaleSet};
use serde_json::json;

use crate::{
    Error, ProviderId, Read, Result,
    scaling::{Group, Pending},
};

/// A group's scale set.
pub fn id(group: &Group) -> ResourceId {
    group.place.resource(Kind::VirtualMachineScaleSet, &group.name)
}

fn as_group(place: &GroupId, set: Arc<ScaleSet>) -> Option<Group> {
    Some(Group::new(place.clone(), set.id.name(), set.capacity?, Some(set)))
}

/// The sets of one mode.
pub async fn groups(inventory: &Inventory, place: &GroupId, flexible: bool, read: Read) -> Result<Vec<Group>> {
    let sets = inventory.scale_sets(place, read).await?;
    Ok(sets.iter().filter(|set| set.flexible == flexible).filter_map(|set| as_group(place, Arc::clone(set))).collect())
}

/// A set by a GET of its own.
pub async fn current(inventory: &Inventory, group: &Group, call: &Call) -> Result<Option<Group>> {
    let found = inventory.client().find::<compute::ScaleSet>(id(group), call).await?;
    let incomplete = || Error::Incomplete { id: id(group), what: "capacity" };
    found.map(|set| as_group(&group.place, Arc::new(set.into())).ok_or_else(incomplete)).transpose()
}

/// The capacity is absolute, so one that came from a stale read could shrink the set. The ETag rules that out.
pub async fn grow(inventory: &Inventory, group: &Group, count: u32, call: &Call) -> Result<Pending> {
    let unchanged =
        group.set.as_ref().and_then(|set| set.etag.clone()).map_or(Precondition::None, Precondition::Unchanged);
    let body = json!({"sku": {"capacity": group.capacity.saturating_add(count)}});
    let operation = inventory.client().patch(id(group), &body, unchanged, call).await?;
    Ok(Box::pin(async move { Ok(operation.finish().await?) }))
}

/// Deletes instances, once more if another operation on the set displaces the first.
pub async fn remove(
    inventory: &Inventory,
    group: &Group,
    machines: &[ProviderId],
    force: bool,
    call: &Call,
) -> Result<Pending> {
    let instance = |machine: &ProviderId| machine.vm().name().as_str().parse();
    let instances: Vec<InstanceId> = machines.iter().map(instance).collect::<Result<_, _>>()?;
    let (client, set, call) = (inventory.client().clone(), id(group), call.clone());
    let operation = delete(&client, &set, &instances, force, &call).await?;
    Ok(Box::pin(async move {
        match operation.finish().await {
            Err(AzureError::Busy { .. }) => Ok(delete(&client, &set, &instances, force, &call).await?.finish().await?),
            outcome => Ok(outcome?),
        }
    }))
}

async fn delete(
    client: &Client,
    set: &ResourceId,
    instances: &[InstanceId],
    force: bool,
    call: &Call,
) -> Result<Operation> {
    match client.delete_instances(set, instances, force, call).await {
        // Dedicated hosts and isolated sizes cannot be forced.
        Err(error) if force && error.fault().is_some_and(|fault| fault.has_code("OperationNotAllowed")) => {
            Ok(client.delete_instances(set, instances, false, call).await?)
        }
        sent => Ok(sent?),
    }
}
