//! Writes of a scale set: its model, its capacity, and the deletion of its instances.

use http::Method;
use serde_json::{Value, json};

use super::{ip_configurations_mut, updated};
use crate::{
    Call, ScaleSetPatch, Sim, State,
    answer::{Outcome, require},
    json::{items, lower_id, remove_field, set_default, text},
    path::{last_segment, parent_id},
};

const MAX_CAPACITY: u64 = 1000;

impl Sim {
    /// The ids of the VMs of a scale set or an availability set.
    pub fn vms_of(&self, parent: &str) -> Vec<String> {
        self.state.lock().vms_of(parent).map(|vm| text(&vm["id"]).to_owned()).collect()
    }
}

impl State {
    pub(super) fn vms_of(&self, parent: &str) -> impl Iterator<Item = &Value> + use<'_> {
        let parent = parent.to_lowercase();
        self.store.of_type("virtualMachines").filter(move |vm| {
            let properties = &vm["properties"];
            parent_id(text(&vm["id"])).eq_ignore_ascii_case(&parent)
                || lower_id(&properties["virtualMachineScaleSet"]) == parent
                || lower_id(&properties["availabilitySet"]) == parent
        })
    }

    pub(super) fn write_scale_set(&mut self, call: &Call) -> Outcome<()> {
        let id = &call.path;
        let is_creation = call.method == Method::PUT && self.store.get(id).is_none();
        let old = if is_creation { json!({}) } else { self.existing(id)?.clone() };
        let mut body = call.body.clone();
        if call.method == Method::PATCH {
            self.apply_patch_schema(&mut body)?;
        } else {
            require(body["location"].is_string(), "LocationRequired", id)?;
        }
        let capacity = body["sku"]["capacity"].as_u64();
        require(capacity <= Some(MAX_CAPACITY), "InvalidParameter", "this capacity")?;
        let mut new = updated(&old, &body);
        set_default(&mut new["properties"], "orchestrationMode", "Uniform");
        self.change_template_pools(id, &old, &new)?;
        if is_creation && items(&new["zones"]).is_empty() {
            self.compute.regional_sets.insert(id.to_lowercase());
        }
        self.store.put(id, new, if is_creation { "Creating" } else { "Updating" });
        if let Some(capacity) = capacity {
            self.set_capacity(id, capacity as usize);
        }
        Ok(())
    }

    /// Applies [`ScaleSetPatch`] to the body of a PATCH.
    fn apply_patch_schema(&self, body: &mut Value) -> Outcome<()> {
        if self.knobs.scale_set_patch == ScaleSetPatch::Keeps {
            return Ok(());
        }
        for configuration in ip_configurations_mut(body) {
            let Some(public_ip) = configuration.pointer_mut("/properties/publicIPAddressConfiguration") else {
                continue;
            };
            let mut unknown = Vec::from_iter(remove_field(public_ip, "sku"));
            for field in ["ipTags", "publicIPAddressVersion"] {
                unknown.extend(public_ip.get_mut("properties").and_then(|properties| remove_field(properties, field)));
            }
            let is_refused = !unknown.is_empty() && self.knobs.scale_set_patch == ScaleSetPatch::Refuses;
            require(!is_refused, "BadRequest", "a field of a public IP that the schema of PATCH lacks")?;
        }
        Ok(())
    }

    /// A lower capacity deletes whichever VMs Azure likes.
    fn set_capacity(&mut self, id: &str, capacity: usize) {
        let vms: Vec<_> = self.vms_of(id).map(lower_id).collect();
        for surplus in vms.iter().skip(capacity) {
            self.remove_vm(surplus);
        }
        for _ in vms.len()..capacity {
            self.add_member(id);
        }
        self.store.edit(id, |set| set["sku"]["capacity"] = capacity.into());
    }

    pub(super) fn delete_scale_set(&mut self, id: &str) {
        let vms: Vec<_> = self.vms_of(id).map(lower_id).collect();
        for vm in vms {
            for nic in self.nics_of(&vm) {
                self.store.remove(&nic);
            }
            self.remove_vm(&vm);
        }
        self.store.remove(id);
    }

    pub(super) fn delete_instances(&mut self, call: &Call) -> Outcome<()> {
        let names: Vec<_> = items(&call.body["instanceIds"]).iter().map(|name| text(name).to_lowercase()).collect();
        let deletes_all = names.iter().any(|name| name == "*");
        let mut vms: Vec<_> = self.vms_of(&call.top_level_id()).map(lower_id).collect();
        if !deletes_all {
            vms.retain(|vm| names.iter().any(|name| name == last_segment(vm)));
            require(vms.len() >= names.len(), "InvalidParameter", "instanceIds")?;
        }
        for vm in &vms {
            self.remove_vm(vm);
        }
        Ok(())
    }

    pub(super) fn add_to_capacity(&mut self, set: &str, change: i64) {
        self.store.edit(set, |set| {
            if let Some(capacity) = set["sku"]["capacity"].as_i64() {
                set["sku"]["capacity"] = (capacity + change).into();
            }
        });
    }
}
