//! `Microsoft.Compute`: VMs and scale sets. A PUT, like a PATCH, keeps the sections that it leaves out.

mod deployments;
mod scale_sets;
mod skus;
mod vm_builder;
mod vm_reads;

use std::collections::{HashMap, HashSet};

use serde_json::Value;

pub(crate) use self::skus::{MAX_DATA_DISKS, skus};
pub use self::vm_builder::{Mode, Vm};
use crate::{
    Call, State,
    answer::{Answer, Outcome},
    json::{carry_over, children, children_mut, items, items_mut, lower_id, merge, remove_field, set_default, text},
    network::JOINED_POOLS,
    storage::DATA_DISKS,
};

/// Where an instance and a scale set keep their templates for NICs.
const NIC_TEMPLATES: [&str; 2] = [
    "/properties/networkProfileConfiguration/networkInterfaceConfigurations",
    "/properties/virtualMachineProfile/networkProfile/networkInterfaceConfigurations",
];

/// What Compute knows besides the documents. All ids are in lower case.
#[derive(Default)]
pub(crate) struct Compute {
    /// The power states of VMs that are not simply running.
    power_states: HashMap<String, String>,
    pub(crate) imported_views: HashMap<String, Value>,
    /// The number for the next VM of each scale set and availability set.
    next_instance: HashMap<String, u32>,
    /// The scale sets that a client has made without zones.
    regional_sets: HashSet<String>,
    /// VMs that are gone, although ARM's index still has them.
    evicted: HashSet<String>,
    vms_made: u32,
}

impl Compute {
    pub(crate) fn is_evicted(&self, id: &str) -> bool {
        self.evicted.contains(&id.to_lowercase())
    }
}

/// The NIC templates of an instance or a scale set.
fn nic_templates(document: &Value) -> &[Value] {
    NIC_TEMPLATES.iter().find_map(|pointer| document.pointer(pointer)).map(items).unwrap_or_default()
}

fn nic_templates_mut(document: &mut Value) -> &mut [Value] {
    let pointer = NIC_TEMPLATES.into_iter().find(|pointer| document.pointer(pointer).is_some());
    items_mut(document, pointer.unwrap_or(NIC_TEMPLATES[0]))
}

/// The IP configurations of a NIC, or of the NIC templates of an instance or a scale set.
pub(crate) fn ip_configurations(document: &Value) -> impl Iterator<Item = &Value> {
    nic_templates(document).iter().chain([document]).flat_map(|nic| children(nic, "ipConfigurations"))
}

pub(crate) fn ip_configurations_mut(document: &mut Value) -> Vec<&mut Value> {
    let nics =
        if nic_templates(document).is_empty() { std::slice::from_mut(document) } else { nic_templates_mut(document) };
    nics.iter_mut().flat_map(|nic| children_mut(nic, "ipConfigurations")).collect()
}

impl State {
    /// Whether the VM exists and runs. `vm_id` is in lower case.
    pub(crate) fn is_running(&self, vm_id: &str) -> bool {
        let power_state = self.compute.power_states.get(vm_id);
        self.store.get(vm_id).is_some() && power_state.is_none_or(|state| state == "running")
    }

    pub(crate) fn write_compute(&mut self, call: &Call) -> Outcome<()> {
        match (call.method.as_str(), call.shape.as_str()) {
            ("PUT" | "PATCH", "virtualmachinescalesets/*") => self.write_scale_set(call),
            ("DELETE", "virtualmachinescalesets/*") => {
                self.delete_scale_set(&call.path);
                Ok(())
            }
            ("POST", "virtualmachinescalesets/*/delete") => self.delete_instances(call),
            ("PUT" | "PATCH", "virtualmachines/*") | ("PUT", "virtualmachinescalesets/*/virtualmachines/*") => {
                self.update_vm(call)
            }
            ("DELETE", "virtualmachines/*" | "virtualmachinescalesets/*/virtualmachines/*") => {
                self.remove_vm(&call.path);
                Ok(())
            }
            _ => Err(Answer::not_simulated()),
        }
    }

    fn update_vm(&mut self, call: &Call) -> Outcome<()> {
        let old = self.existing(&call.path)?.clone();
        let mut new = updated(&old, &call.body);
        let is_instance = call.shape.starts_with("virtualmachinescalesets/");
        if is_instance {
            // An instance has the tags of its scale set.
            carry_over(&old, &mut new, "tags");
        }
        let sent_disks = call.body.pointer(DATA_DISKS);
        if let Some(sent) = sent_disks {
            new["properties"]["storageProfile"]["dataDisks"] = self.check_data_disks(&call.path, items(sent))?.into();
        }
        self.change_template_pools(&call.path, &old, &new)?;
        if sent_disks.is_some() {
            self.set_disk_holder(&old, &Value::Null);
            self.set_disk_holder(&new, &old["id"]);
        }
        if is_instance && nic_templates(&old) != nic_templates(&new) {
            self.apply_templates_to_nics(&new);
        }
        self.store.put(&call.path, new, "Updating");
        Ok(())
    }

    fn change_template_pools(&mut self, id: &str, old: &Value, new: &Value) -> Outcome<()> {
        for (index, template) in nic_templates(new).iter().enumerate() {
            let before = nic_templates(old).get(index).unwrap_or(&Value::Null);
            self.change_pools(id, children(before, "ipConfigurations"), children(template, "ipConfigurations"))?;
        }
        Ok(())
    }

    /// The NICs of an instance are read-only, and follow the instance's own templates.
    fn apply_templates_to_nics(&mut self, instance: &Value) {
        for template in nic_templates(instance) {
            let pools_of = |configuration| -> Value {
                children(configuration, JOINED_POOLS).iter().filter(|pool| self.takes_nics(pool)).cloned().collect()
            };
            let pools: Vec<_> = children(template, "ipConfigurations").iter().map(pools_of).collect();
            let nic_id = format!("{}/networkInterfaces/{}", text(&instance["id"]), text(&template["name"]));
            self.store.edit(&nic_id, |nic| {
                for (configuration, pools) in children_mut(nic, "ipConfigurations").iter_mut().zip(pools) {
                    configuration["properties"][JOINED_POOLS] = pools;
                }
            });
        }
    }

    pub(crate) fn nics_of(&self, vm_id: &str) -> Vec<String> {
        let vm = self.store.get(vm_id).unwrap_or(&Value::Null);
        items(&vm["properties"]["networkProfile"]["networkInterfaces"]).iter().map(lower_id).collect()
    }
}

/// A VM or a scale set after a write that sent `body`.
fn updated(old: &Value, body: &Value) -> Value {
    let mut changes = body.clone();
    for read_only in ["id", "name", "etag", "instanceId"] {
        remove_field(&mut changes, read_only);
    }
    if let Some(properties) = changes.get_mut("properties") {
        for read_only in ["instanceView", "vmId"] {
            remove_field(properties, read_only);
        }
    }
    let mut new = old.clone();
    merge(&mut new, &changes);
    if let Some(tags) = body.get("tags") {
        new["tags"] = tags.clone();
    }
    for configuration in ip_configurations_mut(&mut new) {
        set_default(&mut configuration["properties"], "privateIPAddressVersion", "IPv4");
    }
    new
}
