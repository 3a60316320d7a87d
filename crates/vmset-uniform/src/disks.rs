//! The data disks of instances.

use async_trait::async_trait;
use azure_ccm_arm::{Call, Operation, compute::VirtualMachine};
use azure_ccm_vmset::{DataDisks, Result, toolkit};

use crate::Uniform;

#[async_trait]
impl DataDisks for Uniform {
    /// An instance has no PATCH. Its PUT leaves alone the sections that the body lacks.
    async fn write_data_disks(&self, machine: &VirtualMachine, call: &Call) -> Result<Operation> {
        let mut body = toolkit::data_disks_body(machine);
        body["location"] = machine.location.as_str().into();
        Ok(self.inventory.client().put(&machine.id, &body, machine.unchanged(), call).await?)
    }
}
