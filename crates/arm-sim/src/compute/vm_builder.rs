//! Making and removing VMs, as an operator or an autoscaler would.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use crate::{
    GROUP, SUBSCRIPTION, Sim, State,
    json::{address, children, children_mut, items, retain, text},
    network::{JOINED_POOLS, fill_defaults},
    network_id,
    path::{last_segment, parent_id},
};

const VM_SIZE: &str = "Standard_D4s_v5";
/// Azure reserves the first addresses of a subnet.
const RESERVED_ADDRESSES: u32 = 3;

/// The orchestration mode of a scale set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The instances and their NICs are children of the scale set.
    Uniform,
    /// The VMs and their NICs are ordinary ones.
    Flexible,
}

/// A VM that has been made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vm {
    /// The VM's resource id.
    pub id: String,
    /// The resource id of the VM's NIC.
    pub nic: String,
    /// The name under which the VM's kubelet would register.
    pub node_name: String,
    /// The VM's private addresses, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// The VM's zone. VMs of availability sets have none, and fault domain 1.
    pub zone: Option<u32>,
}

impl Vm {
    /// The provider ID that the VM's Node should get, which has the resource group in lower case.
    pub fn provider_id(&self) -> String {
        let mut segments: Vec<_> = self.id.split('/').map(str::to_owned).collect();
        if let Some(group) = segments.get_mut(4) {
            *group = group.to_lowercase();
        }
        format!("azure://{}", segments.join("/"))
    }
}

/// What differs between the kinds of VM when one is made.
struct NewVm {
    id: String,
    /// The fields that tie the VM to its set.
    document: Value,
    computer_name: String,
    zone: Option<u32>,
    network_profile: Value,
}

/// `name` may be `group/name`.
fn compute_id(collection: &str, name: &str) -> String {
    let (group, name) = name.split_once('/').unwrap_or((GROUP, name));
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}/providers/Microsoft.Compute/{collection}/{name}")
}

/// Six digits in base 36, as at the end of a scale set's computer names.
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
            "networkProfile": self.state.lock().default_network_profile(),
        });
        let properties = json!({"orchestrationMode": format!("{mode:?}"), "virtualMachineProfile": profile});
        self.put(&id, json!({"sku": {"name": VM_SIZE, "capacity": 0}, "properties": properties}));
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
        let vm = NewVm {
            id: compute_id("virtualMachines", name),
            document: json!({}),
            computer_name: computer_name.into(),
            zone: state.knobs.vm_zones.then_some(2),
            network_profile: state.default_network_profile(),
        };
        state.make_vm(vm)
    }

    /// Adds VMs to a scale set or an availability set. If the set's model names a pool that has IP members, as it does
    /// after `migrateToIpBased`, the new VMs are `Failed` and do not start.
    pub fn grow(&self, parent: &str, count: usize) -> Vec<Vm> {
        let mut state = self.state.lock();
        let vms = (0..count).map(|_| state.add_member(parent)).collect();
        state.add_to_capacity(parent, count as i64);
        vms
    }

    /// The VM with this id, such as one that a write of a scale set's capacity has made.
    pub fn vm(&self, id: &str) -> Option<Vm> {
        let state = self.state.lock();
        let document = state.store.get(id)?;
        let properties = &document["properties"];
        let nic = text(&properties["networkProfile"]["networkInterfaces"][0]["id"]);
        let configurations = children(state.store.get(nic)?, "ipConfigurations").iter();
        Some(Vm {
            id: text(&document["id"]).into(),
            nic: nic.into(),
            node_name: text(&properties["osProfile"]["computerName"]).to_lowercase(),
            addresses: configurations.filter_map(|found| address(&found["properties"]["privateIPAddress"])).collect(),
            zone: text(&document["zones"][0]).parse().ok(),
        })
    }

    /// Deletes a VM and its NIC.
    pub fn delete_vm(&self, vm: &Vm) {
        let mut state = self.state.lock();
        state.remove_vm(&vm.id);
        state.store.remove(&vm.nic);
    }

    /// Deletes a VM as the eviction of a spot VM does. ARM's index keeps the VM, so the 404 is Compute's `NotFound`.
    pub fn evict_vm(&self, id: &str) {
        let mut state = self.state.lock();
        state.remove_vm(id);
        state.compute.evicted.insert(id.to_lowercase());
    }

    /// Sets a VM's power state, such as `deallocated`. With an empty one, the instance view has none.
    pub fn set_power(&self, vm: &Vm, power: &str) {
        self.state.lock().compute.power_states.insert(vm.id.to_lowercase(), power.into());
    }
}

impl State {
    fn default_network_profile(&self) -> Value {
        let subnet = json!({"id": network_id("virtualNetworks", "vnet/subnets/nodes")});
        let versions: &[&str] = if self.knobs.dual_stack { &["IPv4", "IPv6"] } else { &["IPv4"] };
        let configuration = |version: &&str| {
            let properties =
                json!({"primary": *version == "IPv4", "privateIPAddressVersion": version, "subnet": subnet});
            json!({"name": version.to_lowercase(), "properties": properties})
        };
        let configurations: Value = versions.iter().map(configuration).collect();
        let properties = json!({"primary": true, "enableIPForwarding": true, "ipConfigurations": configurations});
        json!({"networkInterfaceConfigurations": [{"name": "nic", "properties": properties}]})
    }

    pub(super) fn remove_vm(&mut self, id: &str) {
        let Some(vm) = self.store.get(id).cloned() else { return };
        let flexible_set = vm["properties"]["virtualMachineScaleSet"]["id"].as_str();
        self.add_to_capacity(flexible_set.unwrap_or(parent_id(id)), -1);
        self.set_disk_holder(&vm, &Value::Null);
        self.store.remove(id);
        for nic in items(&vm["properties"]["networkProfile"]["networkInterfaces"]) {
            if nic["properties"]["deleteOption"] == "Delete" {
                self.store.remove(text(&nic["id"]));
            }
        }
        let os_disk = &vm["properties"]["storageProfile"]["osDisk"];
        if os_disk["deleteOption"] == "Delete" {
            self.store.remove(text(&os_disk["managedDisk"]["id"]));
        }
    }

    /// Makes one more VM in a scale set or an availability set, and leaves the set's capacity as it is.
    pub(super) fn add_member(&mut self, set_id: &str) -> Vm {
        let next_number = self.compute.next_instance.entry(set_id.to_lowercase()).or_default();
        let number = *next_number;
        *next_number += 1;

        let set = self.store.get(set_id).unwrap_or(&Value::Null);
        let set_name = last_segment(set_id);
        let profile = &set["properties"]["virtualMachineProfile"];
        let prefix = text(&profile["osProfile"]["computerNamePrefix"]);
        let network_profile = profile["networkProfile"].clone();
        let has_zone = self.knobs.vm_zones && !self.compute.regional_sets.contains(&set_id.to_lowercase());
        let zone = has_zone.then_some(number % 3 + 1);
        let id_beside_set = |name: &str| format!("{}/virtualMachines/{name}", parent_id(set_id));
        let vm = match text(&set["properties"]["orchestrationMode"]) {
            "Uniform" => NewVm {
                id: format!("{set_id}/virtualMachines/{number}"),
                document: json!({
                    "name": format!("{set_name}_{number}"),
                    "instanceId": number.to_string(),
                    "sku": {"name": set["sku"]["name"]},
                    "properties": {"latestModelApplied": true, "networkProfileConfiguration": network_profile},
                }),
                computer_name: format!("{prefix}{}", base36(number)),
                zone,
                network_profile,
            },
            "Flexible" => {
                // The names of Flexible VMs encode nothing that a client could use.
                let scrambled = (number + 1).wrapping_mul(0x9e37_79b9);
                NewVm {
                    id: id_beside_set(&format!("{set_name}_{scrambled:08x}")),
                    document: json!({"properties": {"virtualMachineScaleSet": {"id": set_id}}}),
                    computer_name: format!("{prefix}{}", base36(scrambled).to_uppercase()),
                    zone,
                    network_profile,
                }
            }
            _ => NewVm {
                id: id_beside_set(&format!("{set_name}-{number}")),
                // Azure gives this id in upper case.
                document: json!({"tags": set["tags"], "properties": {"availabilitySet": {"id": set_id.to_uppercase()}}}),
                computer_name: format!("{set_name}-{number}"),
                zone: None,
                network_profile: self.default_network_profile(),
            },
        };
        self.make_vm(vm)
    }

    fn make_vm(&mut self, NewVm { id, mut document, computer_name, zone, network_profile }: NewVm) -> Vm {
        self.compute.vms_made += 1;
        let host = self.compute.vms_made + RESERVED_ADDRESSES;
        let template = &network_profile["networkInterfaceConfigurations"][0];
        let nic_id = if id.contains("/virtualMachineScaleSets/") {
            format!("{id}/networkInterfaces/{}", text(&template["name"]))
        } else {
            id.replace("Microsoft.Compute/virtualMachines", "Microsoft.Network/networkInterfaces") + "-nic"
        };
        let configurations = &template["properties"]["ipConfigurations"];
        let mut nic =
            json!({"properties": {"primary": true, "virtualMachine": {"id": id}, "ipConfigurations": configurations}});
        let mut addresses = Vec::new();
        let mut can_start = true;
        for configuration in children_mut(&mut nic, "ipConfigurations") {
            let properties = &mut configuration["properties"];
            let address = match text(&properties["privateIPAddressVersion"]) {
                "IPv6" => IpAddr::from(Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(host))),
                _ => Ipv4Addr::from_bits(10 << 24 | host).into(),
            };
            properties["privateIPAddress"] = address.to_string().into();
            addresses.push(address);
            if let Some(pools) = properties.get_mut(JOINED_POOLS) {
                can_start &= items(pools).iter().all(|pool| self.takes_nics(pool));
                retain(pools, |pool| self.takes_nics(pool));
            }
        }
        fill_defaults(&nic_id, &mut nic);
        self.store.put(&nic_id, nic, "Succeeded");

        if let Some(zone) = zone {
            document["zones"] = json!([zone.to_string()]);
        }
        let mut os_disk = json!({"osType": "Linux"});
        if !id.contains("/virtualMachineScaleSets/") {
            os_disk["deleteOption"] = "Detach".into();
        }
        let properties = &mut document["properties"];
        properties["vmId"] = format!("00000000-0000-0000-0000-{host:012x}").into();
        properties["hardwareProfile"] = json!({"vmSize": VM_SIZE});
        properties["osProfile"] = json!({"computerName": computer_name, "adminUsername": "azureuser"});
        properties["storageProfile"] = json!({"osDisk": os_disk, "dataDisks": []});
        properties["networkProfile"] = json!({"networkInterfaces": [{"id": nic_id}]});
        self.store.put(&id, document, if can_start { "Succeeded" } else { "Failed" });
        self.compute.evicted.remove(&id.to_lowercase());
        self.compute.power_states.remove(&id.to_lowercase());
        if !can_start {
            self.compute.power_states.insert(id.to_lowercase(), "stopped".into());
        }
        Vm { id, nic: nic_id, node_name: computer_name.to_lowercase(), addresses, zone }
    }
}
