//! Azure's other clients: they add things of their own, break ours, and spend the quota.

use azure_ccm_arm_sim::json::{items, linked_name, merge, parts, push, retain, text};
use azure_ccm_arm_sim::network_id;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{weather::up_to, world::World};

/// A public IP of the user's, which Services may name.
pub(crate) const OWNERS_ADDRESS: &str = "owner";
const MAX_FOREIGN: usize = 12;

/// Something that is not ours.
#[derive(Debug)]
pub(crate) struct Foreign {
    pub(crate) resource: String,
    /// A collection and the name of a part of it, or `None` for fields of the resource itself.
    pub(crate) part: Option<(&'static str, String)>,
    /// What it has to contain.
    pub(crate) fields: Value,
}

impl World {
    pub(crate) fn add_owners_address(&mut self) {
        let resource = network_id("publicIPAddresses", OWNERS_ADDRESS);
        let properties =
            json!({"ipAddress": "192.0.2.7", "publicIPAddressVersion": "IPv4", "publicIPAllocationMethod": "Static"});
        let fields = json!({"sku": {"name": "Standard"}, "tags": {"service": "billing"}, "properties": properties});
        self.azure.put(&resource, fields.clone());
        self.foreign.push(Foreign { resource, part: None, fields });
    }

    fn some_resource(&mut self, collections: &[&str]) -> Option<Value> {
        let collection = self.dice.choice(collections)?;
        self.dice.choice(self.azure.all(collection))
    }

    pub(crate) fn add_something_foreign(&mut self) {
        let collections =
            ["networkSecurityGroups", "routeTables", "loadBalancers", "networkInterfaces", "virtualMachineScaleSets"];
        let Some(document) = self.some_resource(&collections).filter(|_| self.foreign.len() < MAX_FOREIGN) else {
            return;
        };
        let (resource, number) = (text(&document["id"]).to_owned(), self.dice.u8(..));
        let name = format!("theirs-{number}");
        if document.to_string().contains(&name) {
            return;
        }
        let is_taken = |priority: &u32| {
            parts(&document, "securityRules").iter().any(|rule| rule["properties"]["priority"] == *priority)
        };
        let part = match resource.rsplit('/').nth(1).filter(|_| self.dice.u8(..4) > 0) {
            Some("networkSecurityGroups") => Some((
                "securityRules",
                json!({
                    "priority": (500..).find(|priority| !is_taken(priority)), "direction": "Inbound", "access": "Allow", "protocol": "Tcp",
                    "sourceAddressPrefix": "192.0.2.0/24", "destinationAddressPrefix": "*", "destinationPortRange": "22",
                }),
            )),
            Some("routeTables") => Some((
                "routes",
                json!({"addressPrefix": format!("172.16.{number}.0/24"), "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.0.200.1"}),
            )),
            Some("loadBalancers") => Some(("probes", json!({"protocol": "Tcp", "port": 22}))),
            _ => None,
        };
        self.note_fault("outsider: adds something of its own");
        tracing::info!("{resource} gets {name}");
        let foreign = match part {
            Some((collection, mut properties)) => {
                properties["futureField"] = number.into();
                let fields = json!({"name": name, "properties": properties});
                self.azure.edit(&resource, |document| push(&mut document["properties"][collection], fields.clone()));
                Foreign { resource, part: Some((collection, name)), fields }
            }
            None => {
                let fields = json!({"tags": {&name: "kept"}, "properties": {&name: {"futureField": number}}});
                self.azure.edit(&resource, |document| merge(document, &fields));
                Foreign { resource, part: None, fields }
            }
        };
        self.foreign.push(foreign);
    }

    pub(crate) fn break_something(&mut self) {
        let Some(document) = self.some_resource(&["networkSecurityGroups", "routeTables", "loadBalancers"]) else {
            return;
        };
        let collections = ["securityRules", "routes", "loadBalancingRules", "backendAddressPools"];
        let all = collections
            .into_iter()
            .flat_map(|collection| parts(&document, collection).iter().map(move |part| (collection, part)));
        // Its rule can be all that ties a Service to a frontend that is named after another. Without it, that is an orphan.
        let is_a_tie = |part: &Value| {
            let stem = linked_name(&part["properties"]["frontendIPConfiguration"]).get(..32);
            stem.is_some_and(|stem| !text(&part["name"]).starts_with(stem))
        };
        let ours: Vec<_> =
            all.filter(|(_, part)| !text(&part["name"]).starts_with("theirs-") && !is_a_tie(part)).collect();
        let Some((collection, part)) = self.dice.choice(ours) else { return };
        self.note_fault("outsider: breaks something of ours");
        tracing::info!("{} is broken", part["id"]);
        self.watchman.damaged = Some(Instant::now());
        let nic_member =
            items(&part["properties"]["backendIPConfigurations"]).first().map(|member| text(&member["id"]));
        if let Some(nic) = nic_member
            .and_then(|member| member.rsplitn(3, '/').last())
            .filter(|nic| nic.contains("/Microsoft.Network/"))
        {
            self.azure.edit(nic, |nic| {
                nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = json!([])
            });
        }
        self.azure.edit(text(&document["id"]), |document| {
            let list = &mut document["properties"][collection];
            if collection != "backendAddressPools" {
                return retain(list, |other| other["name"] != part["name"]);
            }
            for pool in list.as_array_mut().into_iter().flatten().filter(|pool| pool["name"] == part["name"]) {
                pool["properties"]["loadBalancerBackendAddresses"].as_array_mut().map(Vec::pop);
            }
        });
    }

    pub(crate) fn spend_the_quota(&mut self) {
        let limits = [
            "reads",
            "writes",
            "deletes",
            "NetworkRead",
            "NetworkWrite",
            "LowCostGet",
            "HighCostGet",
            "HighCostGetVMScaleSet",
            "GetVMScaleSetVM",
            "GetOperation",
            "VMScaleSetVMActions",
        ];
        let limit = limits[self.dice.usize(..limits.len())];
        self.note_fault("outsider: spends the quota");
        tracing::info!("{limit} is spent");
        self.watchman.is_quota_shared = true;
        // A question about a VM waits two minutes for the budget, and only a longer penalty makes it fail.
        let longest = if ["LowCostGet", "GetVMScaleSetVM"].contains(&limit) { 400_000 } else { 90_000 };
        self.azure.exhaust(limit, up_to(&mut self.dice, longest));
    }
}
