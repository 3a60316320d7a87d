//! `Microsoft.Compute`.

use serde_json::{Value, json};

use crate::{
    Call, State,
    fleet::TEMPLATE,
    json::{items, merge, text},
    store::{items_mut, key},
    wire::{Answer, Outcome, require},
};

impl State {
    pub(crate) fn instance_view(&self, vm: &Value) -> Value {
        let power = self.fleet.power.get(&key(vm)).map_or("running", String::as_str);
        let provisioning = text(&vm["properties"]["provisioningState"]).to_lowercase();
        let mut statuses = vec![json!({"code": format!("ProvisioningState/{provisioning}")})];
        statuses.extend((!power.is_empty()).then(|| json!({"code": format!("PowerState/{power}")})));
        json!({"platformFaultDomain": 1, "platformUpdateDomain": 0, "statuses": statuses})
    }

    pub(crate) fn filter_vms<'a>(&self, call: &Call, mut vms: Vec<&'a Value>) -> Outcome<Vec<&'a Value>> {
        if call.shape != "virtualmachines" {
            let mode = self.store.get(&call.prefix(8)).map(|set| text(&set["properties"]["orchestrationMode"]));
            require(mode == Some("Uniform"), "OperationNotAllowed", "a Flexible scale set")?;
            return Ok(vms);
        }
        let filter = call.parameter("$filter");
        require(filter.is_some() || !call.query.contains_key("$expand"), "BadRequest", "$expand without $filter")?;
        if let Some(filter) = filter {
            let set = filter.strip_prefix("'virtualMachineScaleSet/id' eq '").and_then(|rest| rest.strip_suffix('\''));
            require(set.is_some(), "InvalidParameter", "this $filter")?;
            vms.retain(|vm| {
                set.is_some_and(|set| key(&vm["properties"]["virtualMachineScaleSet"]) == set.to_lowercase())
            });
        }
        Ok(vms)
    }

    pub(crate) fn write_compute(&mut self, call: &Call) -> Outcome<()> {
        if call.shape == "virtualmachinescalesets/*/delete" {
            return self.delete_instances(call);
        }
        let mut document = self.existing(call)?.clone();
        if let Some(disks) = call.body.pointer("/properties/storageProfile/dataDisks") {
            return self.write_data_disks(call, items(disks));
        }
        let template = match (call.method.as_str(), call.shape.as_str()) {
            ("PATCH", "virtualmachinescalesets/*") if call.body["sku"]["capacity"].is_number() => {
                return self.set_capacity(call);
            }
            ("DELETE", "virtualmachines/*") => {
                self.remove_vm(&call.path);
                return Ok(());
            }
            ("PATCH", "virtualmachinescalesets/*") => "/properties/virtualMachineProfile/networkProfile",
            ("PUT", "virtualmachinescalesets/*/virtualmachines/*") => "/properties/networkProfileConfiguration",
            _ => return Err(Answer::error(405, "MethodNotAllowed", "This write is not simulated.")),
        };
        let pointer = format!("{template}{TEMPLATE}");
        let before = document.pointer(&pointer).cloned().unwrap_or_default();
        merge(&mut document, &call.body);
        let after = document.pointer(&pointer).cloned().unwrap_or_default();
        self.change_pools(&call.path, items(&before), items(&after))?;
        self.store.put(&call.path, document, "Updating");
        self.store.edit(&format!("{}/networkInterfaces/nic", call.path), |nic| {
            for (actual, wanted) in items_mut(nic, "/properties/ipConfigurations").iter_mut().zip(items(&after)) {
                let pools = items(&wanted["properties"]["loadBalancerBackendAddressPools"]);
                actual["properties"]["loadBalancerBackendAddressPools"] = pools.into();
            }
        });
        Ok(())
    }
}
