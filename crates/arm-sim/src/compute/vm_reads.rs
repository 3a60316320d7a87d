//! GETs and lists of VMs, and their instance views.

use serde_json::{Value, json};

use crate::{
    Call, State,
    answer::{Answer, Outcome, require},
    json::{items, lower_id, text},
    path::{last_segment, top_level_id},
};

impl State {
    /// The document of a VM or of an instance.
    pub(crate) fn read_vm(&self, id: &str) -> Outcome<&Value> {
        let is_instance = top_level_id(id) != id;
        if is_instance && last_segment(id).parse::<u64>().is_err() {
            let message = "The id of an instance must be a number.";
            let error = json!({"code": "InvalidParameter", "target": "instanceId", "message": message});
            return Err(Answer::json(400, &json!({"error": error})));
        }
        if self.faults.are_vms_missing() {
            return Err(self.missing(id));
        }
        self.existing(id)
    }

    pub(crate) fn instance_view(&self, vm: &Value) -> Value {
        if let Some(view) = self.compute.imported_views.get(&lower_id(vm)) {
            return view.clone();
        }
        let provisioning_state = text(&vm["properties"]["provisioningState"]).to_lowercase();
        let mut statuses = vec![json!({"code": format!("ProvisioningState/{provisioning_state}")})];
        let power_state = self.compute.power_states.get(&lower_id(vm)).map_or("running", String::as_str);
        if !power_state.is_empty() {
            statuses.push(json!({"code": format!("PowerState/{power_state}")}));
        }
        let mut view = json!({"statuses": statuses});
        if self.has_fault_domain(vm) {
            view["platformFaultDomain"] = 1.into();
            view["platformUpdateDomain"] = 0.into();
        }
        view
    }

    /// A VM that is in no set has no fault domain.
    fn has_fault_domain(&self, vm: &Value) -> bool {
        if vm["properties"]["virtualMachineScaleSet"].is_object() {
            return self.knobs.flexible_vm_has_fault_domain || !items(&vm["zones"]).is_empty();
        }
        vm["instanceId"].is_string() || vm["properties"]["availabilitySet"].is_object()
    }

    /// The VMs that a list shows. `listed` are those that lie beneath the call's path.
    pub(crate) fn list_vms<'a>(&'a self, call: &Call, mut listed: Vec<&'a Value>) -> Outcome<Vec<&'a Value>> {
        if self.faults.are_vms_missing() {
            return Ok(Vec::new());
        }
        if self.lists_flexible_set(call) {
            let members = self.vms_of(&call.top_level_id());
            return Ok(members.filter(|vm| self.store.is_listed(&lower_id(vm), self.knobs.list_lag)).collect());
        }
        if call.shape != "virtualmachines" {
            return Ok(listed);
        }
        let Some(filter) = call.parameter("$filter") else {
            // ARM answers for a group without VMs itself, so Compute never sees that query.
            require(listed.is_empty() || !call.query.contains_key("$expand"), "BadRequest", "$expand without $filter")?;
            return Ok(listed);
        };
        let set = filter.strip_prefix("'virtualMachineScaleSet/id' eq '").and_then(|rest| rest.strip_suffix('\''));
        require(set.is_some(), "InvalidParameter", "this $filter")?;
        let set = set.unwrap_or_default().to_lowercase();
        listed.retain(|vm| lower_id(&vm["properties"]["virtualMachineScaleSet"]) == set);
        Ok(listed)
    }

    pub(crate) fn show_listed_vm(&self, call: &Call, vm: &Value) -> Value {
        if self.lists_flexible_set(call) {
            return stub(&call.path, vm);
        }
        let is_expanded = call.query.contains_key("$expand");
        let lacks_model = is_expanded && call.shape == "virtualmachines" && !self.knobs.expanded_list_has_models;
        if lacks_model || call.query.contains_key("statusOnly") {
            let properties = json!({"vmId": vm["properties"]["vmId"], "instanceView": self.instance_view(vm)});
            return json!({"id": vm["id"], "name": vm["name"], "location": vm["location"], "properties": properties});
        }
        self.show(vm, is_expanded)
    }

    fn lists_flexible_set(&self, call: &Call) -> bool {
        call.shape == "virtualmachinescalesets/*/virtualmachines"
            && self
                .store
                .get(&call.top_level_id())
                .is_some_and(|set| set["properties"]["orchestrationMode"] == "Flexible")
    }
}

/// What the list of a Flexible set's instances shows of a VM: no properties, and a null for a missing zone.
fn stub(list_path: &str, vm: &Value) -> Value {
    json!({
        "id": format!("{list_path}/{}", text(&vm["name"])),
        "name": vm["name"],
        "instanceId": vm["name"],
        "location": vm["location"],
        "zones": [vm["zones"][0]],
    })
}
