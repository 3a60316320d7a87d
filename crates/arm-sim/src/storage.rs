//! Managed disks, their attachment to VMs, and file shares.

use std::collections::HashSet;

use http::Method;
use serde_json::{Value, json};

use crate::{
    Call, GROUP, SUBSCRIPTION, Sim, State,
    answer::{Answer, Outcome, require},
    compute::MAX_DATA_DISKS,
    json::{items, lower_id, merge, push, set_default, text},
};

pub(crate) const DATA_DISKS: &str = "/properties/storageProfile/dataDisks";
const MAX_SOVEREIGN_STORAGE_VERSION: &str = "2023-05-01";
const SOVEREIGN_DOMAINS: [&str; 2] = [".chinacloudapi.cn", ".usgovcloudapi.net"];

impl Sim {
    /// Makes a managed disk of 32 GiB, and gives the disk's id.
    pub fn add_disk(&self, name: &str) -> String {
        let id =
            format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Compute/disks/{name}");
        self.put(&id, json!({"sku": {"name": "Premium_LRS"}, "properties": {"diskSizeGB": 32}}));
        id
    }
}

impl State {
    pub(crate) fn check_storage_api_version(&self, call: &Call) -> Outcome<()> {
        let is_sovereign =
            self.knobs.sovereign_cloud || SOVEREIGN_DOMAINS.iter().any(|domain| call.origin.ends_with(domain));
        if !is_sovereign || !call.provider().eq_ignore_ascii_case("Microsoft.Storage") {
            return Ok(());
        }
        let version = call.parameter("api-version").unwrap_or_default();
        let subject = format!("API version {version} in this cloud");
        require(version <= MAX_SOVEREIGN_STORAGE_VERSION, "NoRegisteredProviderFound", &subject)
    }

    /// Writes a disk or a file share.
    pub(crate) fn write_storage(&mut self, call: &Call) -> Outcome<()> {
        let mut document = if call.method == Method::PUT { json!({}) } else { self.existing(&call.path)?.clone() };
        if call.method == Method::DELETE {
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

    /// Checks the whole list of data disks that a write of a VM sends, and gives the entries that stay attached.
    pub(crate) fn check_data_disks(&self, vm_id: &str, sent: &[Value]) -> Outcome<Vec<Value>> {
        let mut attached: Vec<_> = sent.iter().filter(|entry| entry["toBeDetached"] != true).cloned().collect();
        require(attached.len() <= MAX_DATA_DISKS, "OperationNotAllowed", "this many data disks")?;
        let luns: HashSet<_> = sent.iter().map(|entry| entry["lun"].as_u64()).collect();
        require(luns.len() == sent.len(), "InvalidParameter", "a LUN used twice")?;
        for entry in &mut attached {
            set_default(entry, "toBeDetached", false);
            set_default(entry, "caching", "None");
            // An entry without an id asks for a new disk, which is not simulated further.
            let Some(id) = entry["managedDisk"]["id"].as_str() else { continue };
            let disk = self.store.get(id).ok_or_else(|| Answer::not_found(id))?;
            let is_free = disk["managedBy"].as_str().is_none_or(|holder| holder.eq_ignore_ascii_case(vm_id));
            require(is_free, "OperationNotAllowed", "a disk that another VM has")?;
            set_default(entry, "name", text(&disk["name"]));
            if let Some(tier) = disk["sku"]["name"].as_str() {
                set_default(&mut entry["managedDisk"], "storageAccountType", tier);
            }
        }
        Ok(attached)
    }

    /// Sets `managedBy` on the disks of a VM's list of data disks, or clears it with null.
    pub(crate) fn set_disk_holder(&mut self, vm: &Value, holder: &Value) {
        for entry in vm.pointer(DATA_DISKS).map(items).unwrap_or_default() {
            self.store.edit(&lower_id(&entry["managedDisk"]), |disk| disk["managedBy"] = holder.clone());
        }
    }
}

/// The answer to a write of a VM still lists the disks that the write detaches.
pub(crate) fn show_detaching_disks(old: &Value, vm: &mut Value) {
    let Some(shown) = vm.pointer_mut(DATA_DISKS) else { return };
    for entry in old.pointer(DATA_DISKS).map(items).unwrap_or_default() {
        if !items(shown).iter().any(|kept| kept["lun"] == entry["lun"]) {
            let mut detaching = entry.clone();
            detaching["toBeDetached"] = true.into();
            push(shown, detaching);
        }
    }
}
