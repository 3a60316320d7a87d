//! Reading and scaling scale sets, as far as that is the same in every orchestration mode.

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{
    Call, Client, Error as AzureError, GroupId, InstanceId, Name, Operation, Precondition, ResourceId, compute,
};
use azure_ccm_inventory::{Inventory, ScaleSet};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    Error, Freshness, ParentSet, ProviderId, Read, Result,
    scaling::{Group, Pending},
};

/// How many characters Azure adds to a set's prefix to make a host name.
const HOST_NAME_SUFFIX: usize = 6;
/// A list of sets that is older than this may lack the set of a new Node.
const MAX_LIST_AGE: Duration = Duration::from_mins(1);

/// Takes a list of sets that may not be read for an empty one. The role of a cluster without scale sets may not allow that
/// list, and Azure leaves what may not be read out of a list in any case.
pub fn or_no_sets(sets: Result<Vec<Arc<ScaleSet>>>) -> Result<Vec<Arc<ScaleSet>>> {
    match sets {
        Err(Error::Azure(AzureError::Forbidden(_))) => Ok(Vec::new()),
        sets => sets,
    }
}

/// A scale set as a machine's parent.
pub async fn parent(inventory: &Inventory, set: &ResourceId, read: Read) -> Result<ParentSet> {
    let set = inventory.scale_set(set, read).await?;
    Ok(ParentSet { id: set.id.clone(), tags: set.tags.clone(), has_model: true })
}

/// For each host name, the sets in `group` that would give a VM such a name. The sets are read again only if some name
/// fits none.
pub async fn by_host_name(
    inventory: &Inventory,
    names: &[Name],
    group: &GroupId,
    read: Read,
) -> Result<Vec<Vec<Arc<ScaleSet>>>> {
    let fits = |set: &ScaleSet, name: &Name| {
        let prefix = set.computer_name_prefix.as_str();
        name.as_str().len() == prefix.len() + HOST_NAME_SUFFIX && name.starts_with(prefix)
    };
    let mut sets = inventory.scale_sets(group, read.with(Freshness::Ttl)).await?;
    if !names.iter().all(|name| sets.iter().any(|set| fits(set, name))) {
        let freshness = match (read.freshness, Instant::now().checked_sub(MAX_LIST_AGE)) {
            (Freshness::Ttl, Some(since)) => Freshness::Since(since),
            (freshness, _) => freshness,
        };
        sets = inventory.scale_sets(group, read.with(freshness)).await.unwrap_or(sets);
    }
    let fitting = |name| sets.iter().filter(|set| fits(set, name)).cloned().collect();
    Ok(names.iter().map(fitting).collect())
}

/// A set as a node group. `None` if Azure shows no capacity, as for a Flexible set without a model.
pub fn as_group(set: Arc<ScaleSet>) -> Option<Group> {
    Some(Group::new(set.id.group()?, set.id.name(), set.capacity?, Some(set)))
}

/// A group's set as it is now, by a GET of its own.
pub async fn current(inventory: &Inventory, group: &Group, call: &Call) -> Result<Option<Group>> {
    let id = group.scale_set_id();
    let Some(set) = inventory.client().find::<compute::ScaleSet>(&id, call).await? else { return Ok(None) };
    as_group(Arc::new(set.into())).map(Some).ok_or(Error::Incomplete { id, what: "capacity" })
}

/// Raises a set's capacity. The capacity is absolute, so one from a stale read could shrink the set: the ETag rules that out.
pub async fn grow(inventory: &Inventory, group: &Group, count: u32, call: &Call) -> Result<Pending> {
    let etag = group.set.as_ref().and_then(|set| set.etag.clone());
    let unchanged = etag.map_or(Precondition::None, Precondition::Unchanged);
    let body = json!({"sku": {"capacity": group.capacity.saturating_add(count)}});
    let operation = inventory.client().patch(group.scale_set_id(), &body, unchanged, call).await?;
    Ok(Box::pin(async move { Ok(operation.finish().await?) }))
}

/// Deletes instances, and does so once more if another operation on the set displaces the first.
pub async fn remove(
    inventory: &Inventory,
    group: &Group,
    machines: &[ProviderId],
    force: bool,
    call: &Call,
) -> Result<Pending> {
    let instance = |machine: &ProviderId| machine.vm().name().as_str().parse();
    let instances: Vec<InstanceId> = machines.iter().map(instance).collect::<Result<_, _>>()?;
    let client = inventory.client().clone();
    let set = group.scale_set_id();
    let call = call.clone();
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
        // Azure refuses to force the deletion of VMs on dedicated hosts or of isolated sizes.
        Err(error) if force && error.fault().is_some_and(|fault| fault.has_code("OperationNotAllowed")) => {
            Ok(client.delete_instances(set, instances, false, call).await?)
        }
        sent => Ok(sent?),
    }
}
