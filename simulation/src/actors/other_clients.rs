//! Azure's other clients: they add things of their own, break ours, and spend the quota.

use std::time::Duration;

use azure_ccm_arm_sim::{
    json::{children, children_mut, either, items, linked_name, merge, push, retain, text},
    network_id,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    checks::{Network, name_prefix, published},
    faults::{one_in, pick, random_duration},
    kubernetes::Kind,
    world::World,
};

/// A public IP of the user's, which Services may name.
pub(crate) const OWNERS_PUBLIC_IP: &str = "owner";
/// What the names of other clients' parts begin with.
pub(crate) const FOREIGN_PREFIX: &str = "theirs-";
const MAX_FOREIGN_PARTS: usize = 12;

/// Something that is not ours, and has to stay as it is.
#[derive(Debug)]
pub(crate) struct ForeignPart {
    pub(crate) resource: String,
    /// A collection and the name of a child in it, or `None` for fields of the resource itself.
    pub(crate) child: Option<(&'static str, String)>,
    /// What it has to contain.
    pub(crate) fields: Value,
}

impl World {
    pub(crate) fn add_owners_public_ip(&mut self) {
        let resource = network_id("publicIPAddresses", OWNERS_PUBLIC_IP);
        let properties =
            json!({"ipAddress": "192.0.2.7", "publicIPAddressVersion": "IPv4", "publicIPAllocationMethod": "Static"});
        let fields = json!({"sku": {"name": "Standard"}, "tags": {"service": "billing"}, "properties": properties});
        self.azure.put(&resource, fields.clone());
        self.foreign_parts.push(ForeignPart { resource, child: None, fields });
    }

    fn random_resource(&mut self, collections: &[&str]) -> Option<Value> {
        let collection = self.rng.choice(collections)?;
        self.rng.choice(self.azure.all(collection))
    }

    pub(crate) fn add_foreign_part(&mut self) {
        let collections =
            ["networkSecurityGroups", "routeTables", "loadBalancers", "networkInterfaces", "virtualMachineScaleSets"];
        let Some(document) = self.random_resource(&collections) else { return };
        let resource = text(&document["id"]).to_owned();
        let number = self.rng.u8(..);
        let name = format!("{FOREIGN_PREFIX}{number}");
        let is_being_deleted = document["properties"]["provisioningState"] == "Deleting";
        if self.foreign_parts.len() >= MAX_FOREIGN_PARTS || is_being_deleted || document.to_string().contains(&name) {
            return;
        }
        self.record_fault("other client: adds something of its own");
        tracing::info!("{resource} gets {name}");
        let child = if one_in(&mut self.rng, 4) { None } else { self.foreign_child(&document, number) };
        let part = match child {
            Some((collection, mut properties)) => {
                properties["futureField"] = number.into();
                let fields = json!({"name": name, "properties": properties});
                self.azure.edit(&resource, |document| push(&mut document["properties"][collection], fields.clone()));
                ForeignPart { resource, child: Some((collection, name)), fields }
            }
            None => {
                let fields = json!({"tags": {&name: "kept"}, "properties": {&name: {"futureField": number}}});
                self.azure.edit(&resource, |document| merge(document, &fields));
                ForeignPart { resource, child: None, fields }
            }
        };
        self.foreign_parts.push(part);
    }

    /// The collection and the properties of a child that someone might add to a resource.
    fn foreign_child(&mut self, document: &Value, number: u8) -> Option<(&'static str, Value)> {
        let is_taken = |priority: &u32| {
            children(document, "securityRules").iter().any(|rule| rule["properties"]["priority"] == *priority)
        };
        match text(&document["id"]).rsplit('/').nth(1)? {
            "networkSecurityGroups" => Some((
                "securityRules",
                json!({
                    "priority": (500..).find(|priority| !is_taken(priority)), "direction": "Inbound", "access": "Allow",
                    "protocol": "Tcp", "sourceAddressPrefix": "192.0.2.0/24", "sourcePortRange": "*",
                    "destinationAddressPrefix": "*", "destinationPortRange": "22",
                }),
            )),
            "routeTables" => Some((
                "routes",
                json!({
                    "addressPrefix": format!("172.16.{number}.0/24"),
                    "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.0.200.1",
                }),
            )),
            "loadBalancers" if self.rng.bool() => Some(("backendAddressPools", json!({}))),
            "loadBalancers" => Some(("probes", json!({"protocol": "Tcp", "port": 22}))),
            _ => None,
        }
    }

    pub(crate) fn break_one_of_our_parts(&mut self) {
        let Some(document) = self.random_resource(&["networkSecurityGroups", "routeTables", "loadBalancers"]) else {
            return;
        };
        let is_ours = |part: &&Value| {
            let mut destinations = either(part, "destinationAddressPrefix", "destinationAddressPrefixes");
            let is_other_clusters =
                |text: &str| text.parse().is_ok_and(|to| self.other_cluster_addresses.contains(&to));
            !text(&part["name"]).starts_with(FOREIGN_PREFIX) && !destinations.any(is_other_clusters)
        };
        let mut parts = Vec::new();
        for collection in ["securityRules", "routes", "loadBalancingRules", "backendAddressPools"] {
            parts.extend(children(&document, collection).iter().filter(is_ours).map(|part| (collection, part)));
        }
        let Some((collection, part)) = self.rng.choice(parts) else { return };
        self.record_fault("other client: breaks something of ours");
        tracing::info!("{} is broken", part["id"]);
        self.checks.damaged_at = Some(Instant::now());
        if collection == "backendAddressPools" {
            return self.remove_a_member(&document, part);
        }
        if collection == "loadBalancingRules" {
            self.excuse_untied_frontend(&document, part);
        }
        self.azure.edit(text(&document["id"]), |document| {
            retain(&mut document["properties"][collection], |other| other["name"] != part["name"]);
        });
    }

    /// A Service is tied to a frontend that is named after another by its rule, and by its status. If the rule goes
    /// before the status has the address, nothing shows whose the frontend is, and it may rightly be left to `prune`.
    fn excuse_untied_frontend(&mut self, load_balancer: &Value, rule: &Value) {
        let name = linked_name(&rule["properties"]["frontendIPConfiguration"]);
        let frontends = children(load_balancer, "frontendIPConfigurations");
        let Some(frontend) = frontends.iter().find(|frontend| frontend["name"] == name) else { return };
        let at = Network::read(&self.azure).frontend_address(frontend);
        let is_tied = |service: &Value| {
            let prefix = name_prefix(service);
            text(&rule["name"]).starts_with(&prefix)
                && (name.starts_with(&prefix) || at.is_some_and(|at| published(service).contains(&at)))
        };
        if !self.kubernetes.all(Kind::Services).any(is_tied) {
            self.checks.orphans.prefixes.extend(name.get(..32).map(str::to_owned));
            self.checks.orphans.addresses.extend(at);
        }
    }

    fn remove_a_member(&mut self, load_balancer: &Value, pool: &Value) {
        let ip_configuration = items(&pool["properties"]["backendIPConfigurations"]).first();
        let nic = ip_configuration.and_then(|member| text(&member["id"]).rsplitn(3, '/').last());
        if let Some(nic) = nic.filter(|nic| nic.contains("/Microsoft.Network/")) {
            self.azure.edit(nic, |nic| {
                nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = json!([]);
            });
        }
        self.azure.edit(text(&load_balancer["id"]), |document| {
            for held in children_mut(document, "backendAddressPools") {
                if held["name"] == pool["name"] {
                    held["properties"]["loadBalancerBackendAddresses"].as_array_mut().map(Vec::pop);
                }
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
        let limit = pick(&mut self.rng, limits);
        self.record_fault("other client: spends the quota");
        tracing::info!("{limit} is spent");
        self.checks.is_quota_shared = true;
        // A question about a VM waits two minutes for the budget, and only a longer penalty makes it fail.
        let max_seconds = if ["LowCostGet", "GetVMScaleSetVM"].contains(&limit) { 400 } else { 90 };
        let time = random_duration(&mut self.rng, Duration::from_secs(max_seconds));
        self.checks.throttled_until = self.checks.throttled_until.max(Some(Instant::now() + time));
        self.azure.exhaust(limit, time);
    }
}
