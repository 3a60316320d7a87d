//! Making and changing VMs, as an operator or an autoscaler would.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use serde_json::{Value, json};

use crate::{
    GROUP, SUBSCRIPTION, Sim, State,
    json::{items, text},
    network_id,
    store::{items_mut, last_segment, parent_id},
};

pub(crate) const TEMPLATE: &str = "/networkInterfaceConfigurations/0/properties/ipConfigurations";

#[derive(Default)]
pub(crate) struct Fleet {
    pub(crate) power: HashMap<String, String>,
    pub(crate) next_instance: HashMap<String, u32>,
    hosts: u32,
}

/// The orchestration mode of a scale set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Its instances and their NICs are its children.
    Uniform,
    /// Its VMs and NICs are ordinary ones.
    Flexible,
}

/// A VM that has been made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vm {
    /// Its id.
    pub id: String,
    /// The id of its NIC.
    pub nic: String,
    /// The name under which its kubelet would register.
    pub node_name: String,
    /// Its addresses, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// Its zone. VMs of availability sets have none, and fault domain 1.
    pub zone: Option<u32>,
}

impl Vm {
    /// The provider ID that its Node should get.
    pub fn provider_id(&self) -> String {
        let lower_group = |(at, part): (usize, &str)| if at == 4 { part.to_lowercase() } else { part.to_owned() };
        format!("azure://{}", self.id.split('/').enumerate().map(lower_group).collect::<Vec<_>>().join("/"))
    }
}

/// `name` may be `group/name`.
fn compute_id(collection: &str, name: &str) -> String {
    let (group, name) = name.split_once('/').unwrap_or((GROUP, name));
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}/providers/Microsoft.Compute/{collection}/{name}")
}

fn base36(number: u32) -> String {
    (0..6).rev().filter_map(|place| char::from_digit(number / 36_u32.pow(place) % 36, 36)).collect()
}

impl Sim {
    /// Makes an empty scale set, and gives its id. `name` may be `group/name`; computer names begin with `<name>-`.
    pub fn add_scale_set(&self, name: &str, mode: Mode) -> String {
        let id = compute_id("virtualMachineScaleSets", name);
        let profile = json!({
            "osProfile": {"computerNamePrefix": format!("{}-", last_segment(name))},
            "storageProfile": {"osDisk": {"osType": "Linux"}},
            "networkProfile": self.state.lock().network_template(),
        });
        let properties = json!({"orchestrationMode": format!("{mode:?}"), "virtualMachineProfile": profile});
        self.put(&id, json!({"sku": {"name": "Standard_D4s_v5", "capacity": 0}, "properties": properties}));
        id
    }

    /// Makes an empty availability set, and gives its id. `name` may be `group/name`.
    pub fn add_availability_set(&self, name: &str) -> String {
        let id = compute_id("availabilitySets", name);
        self.put(&id, json!({}));
        id
    }

    /// Makes a standalone VM. `name` may be `group/name`.
    pub fn add_vm(&self, name: &str, computer_name: &str) -> Vm {
        let mut state = self.state.lock();
        let template = state.network_template();
        state.make_vm(&compute_id("virtualMachines", name), json!({}), computer_name, Some(2), &template)
    }

    /// Adds VMs to a scale set or an availability set.
    pub fn grow(&self, parent: &str, count: usize) -> Vec<Vm> {
        let mut state = self.state.lock();
        let vms = (0..count).map(|_| state.grow(parent)).collect();
        state.resize(parent, count as i64);
        vms
    }

    /// Deletes a VM and its NIC.
    pub fn delete_vm(&self, vm: &Vm) {
        let mut state = self.state.lock();
        state.remove_vm(&vm.id);
        state.store.remove(&vm.nic);
    }

    /// Sets a VM's power state, such as `deallocated`. With an empty one, its instance view has none.
    pub fn set_power(&self, vm: &Vm, power: &str) {
        self.state.lock().fleet.power.insert(vm.id.to_lowercase(), power.into());
    }

    /// Sets any resource's provisioning state.
    pub fn set_provisioning_state(&self, id: &str, state: &str) {
        self.edit(id, |document| document["properties"]["provisioningState"] = state.into());
    }
}

impl State {
    fn network_template(&self) -> Value {
        let subnet = json!({"id": network_id("virtualNetworks", "vnet/subnets/nodes")});
        let versions = ["IPv4", "IPv6"].into_iter().take(1 + usize::from(self.knobs.dual_stack));
        let configuration = |version: &str| {
            let properties =
                json!({"primary": version == "IPv4", "privateIPAddressVersion": version, "subnet": subnet});
            json!({"name": version.to_lowercase(), "properties": properties})
        };
        let properties = json!({"primary": true, "enableIPForwarding": true, "ipConfigurations": versions.map(configuration).collect::<Vec<_>>()});
        json!({"networkInterfaceConfigurations": [{"name": "nic", "properties": properties}]})
    }

    pub(crate) fn remove_vm(&mut self, id: &str) {
        let vm = self.store.get(id).cloned().unwrap_or_default();
        self.resize(vm["properties"]["virtualMachineScaleSet"]["id"].as_str().unwrap_or(parent_id(id)), -1);
        for disk in items(&vm["properties"]["storageProfile"]["dataDisks"]) {
            self.store.edit(text(&disk["managedDisk"]["id"]), |disk| disk["managedBy"] = Value::Null);
        }
        self.store.remove(id);
    }

    pub(crate) fn resize(&mut self, set: &str, change: i64) {
        self.store.edit(set, |set| {
            if let Some(capacity) = set["sku"]["capacity"].as_i64() {
                set["sku"]["capacity"] = (capacity + change).into();
            }
        });
    }

    pub(crate) fn grow(&mut self, parent: &str) -> Vm {
        let counter = self.fleet.next_instance.entry(parent.to_lowercase()).or_default();
        let number = std::mem::replace(counter, *counter + 1);
        let set = self.store.get(parent).cloned().unwrap_or_default();
        let (name, profile) = (last_segment(parent), &set["properties"]["virtualMachineProfile"]);
        let sibling = |name: &str| format!("{}/virtualMachines/{name}", parent_id(parent));
        let prefix = text(&profile["osProfile"]["computerNamePrefix"]);
        let (template, zone) = (&profile["networkProfile"], Some(number % 3 + 1));
        match text(&set["properties"]["orchestrationMode"]) {
            "Uniform" => {
                let properties = json!({"latestModelApplied": true, "networkProfileConfiguration": template});
                let vm = json!({"name": format!("{name}_{number}"), "instanceId": number.to_string(), "sku": {"name": set["sku"]["name"]}, "properties": properties});
                self.make_vm(
                    &format!("{parent}/virtualMachines/{number}"),
                    vm,
                    &format!("{prefix}{}", base36(number)),
                    zone,
                    template,
                )
            }
            "Flexible" => {
                let scrambled = (number + 1).wrapping_mul(0x9e37_79b9);
                let vm = json!({"properties": {"virtualMachineScaleSet": {"id": parent}}});
                let computer_name = format!("{prefix}{}", base36(scrambled).to_uppercase());
                self.make_vm(&sibling(&format!("{name}_{scrambled:08x}")), vm, &computer_name, zone, template)
            }
            _ => {
                let (name, template) = (format!("{name}-{number}"), self.network_template());
                // Azure gives this id in upper case.
                let vm = json!({"tags": set["tags"], "properties": {"availabilitySet": {"id": parent.to_uppercase()}}});
                self.make_vm(&sibling(&name), vm, &name, None, &template)
            }
        }
    }

    fn make_vm(&mut self, id: &str, mut vm: Value, computer_name: &str, zone: Option<u32>, template: &Value) -> Vm {
        self.fleet.hosts += 1;
        let host = self.fleet.hosts + 3;
        let nic_id = match id.contains("/virtualMachineScaleSets/") {
            true => format!("{id}/networkInterfaces/nic"),
            false => id.replace("Microsoft.Compute/virtualMachines", "Microsoft.Network/networkInterfaces") + "-nic",
        };
        let properties =
            json!({"primary": true, "virtualMachine": {"id": id}, "ipConfigurations": template.pointer(TEMPLATE)});
        let mut nic = json!({"properties": properties});
        let mut addresses = Vec::new();
        for configuration in items_mut(&mut nic, "/properties/ipConfigurations") {
            let address = match text(&configuration["properties"]["privateIPAddressVersion"]) {
                "IPv6" => IpAddr::from(Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(host))),
                _ => Ipv4Addr::from_bits(10 << 24 | host).into(),
            };
            configuration["properties"]["privateIPAddress"] = address.to_string().into();
            addresses.push(address);
        }
        self.store.put(&nic_id, nic, "Succeeded");

        if let Some(zone) = zone {
            vm["zones"] = json!([zone.to_string()]);
        }
        vm["properties"]["vmId"] = format!("00000000-0000-0000-0000-{host:012x}").into();
        vm["properties"]["hardwareProfile"] = json!({"vmSize": "Standard_D4s_v5"});
        vm["properties"]["osProfile"] = json!({"computerName": computer_name, "adminUsername": "azureuser"});
        vm["properties"]["storageProfile"] = json!({"osDisk": {"osType": "Linux"}, "dataDisks": []});
        vm["properties"]["networkProfile"] = json!({"networkInterfaces": [{"id": nic_id}]});
        self.store.put(id, vm, "Succeeded");
        self.fleet.power.remove(&id.to_lowercase());
        Vm { id: id.into(), nic: nic_id, node_name: computer_name.to_lowercase(), addresses, zone }
    }
}
