//! Writing data disks.

use azure_ccm_arm::{Call, Operation, compute::VirtualMachine};
use azure_ccm_inventory::Inventory;
use serde_json::{Value, json};

use crate::Result;

/// The body of a write that changes a machine's data disks and nothing else.
pub fn data_disks_body(machine: &VirtualMachine) -> Value {
    json!({"properties": {"storageProfile": {"dataDisks": machine.properties.storage_profile.data_disks}}})
}

/// Writes the data disks of a VM that is a resource of its own. A PATCH, unlike a PUT, cannot bring a deleted VM back.
pub async fn patch_data_disks(inventory: &Inventory, machine: &VirtualMachine, call: &Call) -> Result<Operation> {
    Ok(inventory.client().patch(&machine.id, &data_disks_body(machine), machine.unchanged(), call).await?)
}
