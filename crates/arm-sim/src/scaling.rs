//! Capacity, the deletion of instances, sizes, and deployments that add to an agent pool.

use serde_json::{Value, json};

use crate::{
    Call, GROUP, SUBSCRIPTION, Sim, State, Vm,
    json::{items, text},
    store::{key, last_segment, parent_id},
    wire::{Answer, Outcome, require},
};

/// The data disks that a VM of any size takes.
pub(crate) const MAX_DATA_DISKS: usize = 8;

pub(crate) fn sizes() -> Value {
    let size = |name: &str, cpus: u32, memory: f64, gpus: u32, architecture: &str| {
        let all = [
            ("vCPUs", json!(cpus)),
            ("MemoryGB", json!(memory)),
            ("GPUs", json!(gpus)),
            ("MaxDataDiskCount", json!(MAX_DATA_DISKS)),
        ];
        let numbers = all.into_iter().map(|(name, value)| json!({"name": name, "value": value.to_string()}));
        let capabilities: Value =
            numbers.chain([json!({"name": "CpuArchitectureType", "value": architecture})]).collect();
        json!({"resourceType": "virtualMachines", "name": name, "capabilities": capabilities})
    };
    let disk = json!({"resourceType": "disks", "name": "Premium_LRS"});
    json!({"value": [disk, size("Standard_D4s_v5", 4, 16.0, 0, "x64"), size("Standard_D2ps_v5", 2, 8.0, 0, "Arm64"), size("Standard_NC6s_v3", 6, 112.0, 1, "x64")]})
}

impl Sim {
    /// Makes an availability set whose VMs are tagged as the agent pool of its name, and the deployment `cluster` whose
    /// template adds to such pools.
    pub fn add_agent_pool(&self, name: &str, count: usize) -> Vec<Vm> {
        let set = self.add_availability_set(name);
        self.edit(&set, |set| set["tags"] = json!({"poolName": name}));
        let deployment = format!(
            "/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Resources/deployments/cluster"
        );
        self.put(
            &deployment,
            json!({"properties": {"template": {"availabilitySets": set.rsplit_once('/').unwrap_or_default().0}}}),
        );
        self.grow(&set, count)
    }

    /// The ids of the VMs of a scale set or an availability set.
    pub fn vms_of(&self, parent: &str) -> Vec<String> {
        self.state.lock().vms_of(parent)
    }
}

impl State {
    fn vms_of(&self, parent: &str) -> Vec<String> {
        let parent = parent.to_lowercase();
        let is_member = |vm: &&Value| {
            parent_id(&key(vm)) == parent
                || ["virtualMachineScaleSet", "availabilitySet"]
                    .iter()
                    .any(|field| key(&vm["properties"][field]) == parent)
        };
        self.store.of_type("virtualMachines").filter(is_member).map(|vm| text(&vm["id"]).to_owned()).collect()
    }

    /// A lower capacity deletes whichever VMs Azure likes.
    pub(crate) fn set_capacity(&mut self, call: &Call) -> Outcome<()> {
        let (vms, wanted) =
            (self.vms_of(&call.path), call.body["sku"]["capacity"].as_u64().unwrap_or_default() as usize);
        require(wanted <= 1000, "InvalidParameter", "this capacity")?;
        vms.iter().skip(wanted).for_each(|vm| self.remove_vm(vm));
        (vms.len()..wanted).for_each(|_| drop(self.grow(&call.path)));
        self.store.edit(&call.path, |set| set["sku"]["capacity"] = wanted.into());
        Ok(())
    }

    pub(crate) fn delete_instances(&mut self, call: &Call) -> Outcome<()> {
        let named = items(&call.body["instanceIds"]);
        let is_named =
            |vm: &&String| named.iter().any(|name| name == "*" || text(name).eq_ignore_ascii_case(last_segment(vm)));
        let vms = self.vms_of(&call.prefix(8));
        require(vms.iter().filter(is_named).count() >= named.len(), "InvalidParameter", "instanceIds")?;
        vms.iter().filter(is_named).for_each(|vm| self.remove_vm(vm));
        Ok(())
    }

    pub(crate) fn export_template(&self, call: &Call) -> Outcome {
        Ok(Answer::json(
            200,
            &json!({"template": self.store.get(&call.prefix(8)).map(|deployment| &deployment["properties"]["template"])}),
        ))
    }

    pub(crate) fn write_deployment(&mut self, call: &Call) -> Outcome<()> {
        if call.method == "DELETE" {
            self.store.remove(&call.path);
            return Ok(());
        }
        let properties = &call.body["properties"];
        require(
            properties["mode"] == "Incremental",
            "InvalidDeployment",
            "a deployment that would delete what it does not name",
        )?;
        let number = |name: String| properties["parameters"][name]["value"].as_u64().unwrap_or_default() as u32;
        for pool in properties["parameters"]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(name, _)| name.strip_suffix("Offset"))
        {
            let set = format!("{}/{pool}", text(&properties["template"]["availabilitySets"]));
            let (offset, count) = (number(format!("{pool}Offset")), number(format!("{pool}Count")));
            self.fleet.next_instance.insert(set.to_lowercase(), offset);
            (offset..count).for_each(|_| drop(self.grow(&set)));
        }
        let timestamp = format!("2025-01-01T00:00:00.{:09}Z", self.store.next_number());
        self.store.put(&call.path, json!({"properties": {"timestamp": timestamp}}), "Running");
        Ok(())
    }
}
