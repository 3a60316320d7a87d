//! Managed disks, their attachment to VMs, and file shares.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::{
    Call, GROUP, SUBSCRIPTION, Sim, State,
    json::{items, merge},
    scaling::MAX_DATA_DISKS,
    store::key,
    wire::{Answer, Outcome, require},
};

impl Sim {
    /// Makes a managed disk of 32 GiB, and gives its id.
    pub fn add_disk(&self, name: &str) -> String {
        let id =
            format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Compute/disks/{name}");
        self.put(&id, json!({"sku": {"name": "Premium_LRS"}, "properties": {"diskSizeGB": 32}}));
        id
    }
}

impl State {
    pub(crate) fn write_storage(&mut self, call: &Call) -> Outcome<()> {
        let mut document = if call.method == "PUT" { json!({}) } else { self.existing(call)?.clone() };
        if call.method == "DELETE" {
            require(document["managedBy"].is_null(), "OperationNotAllowed", "a disk that is attached")?;
            self.store.remove(&call.path);
            return Ok(());
        }
        let size = |disk: &Value| disk["properties"]["diskSizeGB"].as_u64();
        require(size(&call.body).is_none() || size(&call.body) >= size(&document), "BadRequest", "a smaller disk")?;
        merge(&mut document, &call.body);
        self.store.put(&call.path, document, "Updating");
        Ok(())
    }

    /// The list is whole: a disk that it leaves out is detached.
    pub(crate) fn write_data_disks(&mut self, call: &Call, sent: &[Value]) -> Outcome<()> {
        let mut vm = self.existing(call)?.clone();
        let kept: Vec<_> = sent.iter().filter(|disk| disk["toBeDetached"] != true).cloned().collect();
        require(kept.len() <= MAX_DATA_DISKS, "OperationNotAllowed", "this many data disks")?;
        require(
            sent.iter().map(|disk| disk["lun"].as_u64()).collect::<HashSet<_>>().len() == sent.len(),
            "InvalidParameter",
            "a LUN used twice",
        )?;
        for id in kept.iter().map(|disk| key(&disk["managedDisk"])) {
            let disk = self
                .store
                .get(&id)
                .ok_or_else(|| Answer::error(404, "NotFound", format!("Disk {id} is not found.")))?;
            let is_free = disk["managedBy"].as_str().is_none_or(|holder| holder.eq_ignore_ascii_case(&call.path));
            require(is_free, "OperationNotAllowed", "a disk that another VM has")?;
        }
        let before = items(&vm["properties"]["storageProfile"]["dataDisks"]).iter().map(|disk| (disk, Value::Null));
        for (disk, holder) in before.chain(kept.iter().map(|disk| (disk, vm["id"].clone()))) {
            self.store.edit(&key(&disk["managedDisk"]), |disk| disk["managedBy"] = holder);
        }
        vm["properties"]["storageProfile"]["dataDisks"] = kept.into();
        self.store.put(&call.path, vm, "Updating");
        Ok(())
    }
}
