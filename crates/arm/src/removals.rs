//! Deleting VMs, instances and NICs. Each call checks the resource type of the id that it is given, since the verb is the same for all.

use std::str::FromStr;

use serde::Serialize;
use serde_json::json;

use crate::{Call, Client, Error, Kind, Operation, Precondition, ResourceId, Result, Target};

/// One instance of a scale set: its number in a Uniform set, or its VM's name in a Flexible one. It is never `*`, which
/// Azure takes to mean all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct InstanceId(String);

impl FromStr for InstanceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
        if !is_plain {
            return Err(Error::Invalid(format!("{text:?} is not the id of one instance").into()));
        }
        Ok(Self(text.into()))
    }
}

fn target(id: &ResourceId, kind: Kind, action: Option<&str>, force: bool) -> Result<Target> {
    if id.kind() != Some(kind) {
        return Err(Error::Invalid(format!("{id} is not a {}", kind.as_str()).into()));
    }
    let target = Target::from(action.map_or_else(|| id.clone(), |action| id.join(action)));
    Ok(if force { target.query("forceDeletion", "true") } else { target })
}

impl Client {
    pub(crate) async fn remove(&self, id: &ResourceId, kind: Kind, force: bool, call: &Call) -> Result<Operation> {
        self.delete(target(id, kind, None, force)?, Precondition::None, call).await
    }

    /// Deletes a VM that is a resource of its own. `force` does not wait for the VM to shut down.
    pub async fn delete_vm(&self, id: &ResourceId, force: bool, call: &Call) -> Result<Operation> {
        self.remove(id, Kind::VirtualMachine, force, call).await
    }

    /// Deletes a NIC.
    pub async fn delete_interface(&self, id: &ResourceId, call: &Call) -> Result<Operation> {
        self.remove(id, Kind::Interface, false, call).await
    }

    /// Deletes these instances of a scale set, which lowers its capacity. There must be at least one.
    pub async fn delete_instances(
        &self,
        set: &ResourceId,
        instances: &[InstanceId],
        force: bool,
        call: &Call,
    ) -> Result<Operation> {
        if instances.is_empty() {
            return Err(Error::Invalid("no instance is named".into()));
        }
        let action = target(set, Kind::VirtualMachineScaleSet, Some("delete"), force)?;
        self.post(action, &json!({"instanceIds": instances}), call).await
    }
}
