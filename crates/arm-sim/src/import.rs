//! Seeding the simulator from the answers of a real Azure.

use serde_json::Value;

use crate::{
    Sim,
    json::{children_mut, remove_field, retain, text},
    network::{BACKEND_ADDRESSES, POOLS, is_nic_member},
    path::last_segment,
};

impl Sim {
    /// Stores a document as a GET gave it, with the document's own id, ETag and provisioning state.
    ///
    /// What Azure works out for each read is not stored. So a pool shows its NIC members only once the NICs have been
    /// imported too. A VM's instance view is kept beside the VM.
    pub fn import(&self, mut document: Value) {
        let id = text(&document["id"]).to_owned();
        if let Some(view) = remove_field(&mut document["properties"], "instanceView") {
            self.import_instance_view(&id, view);
        }
        for pool in children_mut(&mut document, POOLS) {
            remove_field(&mut pool["properties"], "backendIPConfigurations");
            if let Some(addresses) = pool["properties"].get_mut(BACKEND_ADDRESSES) {
                retain(addresses, |address| !is_nic_member(address));
            }
        }
        if document["name"].is_null() {
            document["name"] = last_segment(&id).into();
        }
        self.state.lock().store.insert(&id, document);
    }

    /// Has a VM show this instance view, in place of the one that the simulator would work out.
    pub fn import_instance_view(&self, vm_id: &str, view: Value) {
        self.state.lock().compute.imported_views.insert(vm_id.to_lowercase(), view);
    }
}
