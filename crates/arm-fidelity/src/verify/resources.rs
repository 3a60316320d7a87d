//! The resources that checks build on.

use anyhow::Result;
use serde_json::{Value, json};

use super::{lab::Lab, request::Request};

/// A load balancer that has been made, with one frontend and the pool `pool`.
pub(super) struct LoadBalancer {
    pub(super) id: String,
    pub(super) pool_id: String,
    /// The body with which the load balancer was made.
    pub(super) body: Value,
}

/// A virtual network that has been made, with one subnet in 10.0.0.0/24.
pub(super) struct Network {
    pub(super) id: String,
    pub(super) subnet_id: String,
}

impl Lab<'_> {
    /// The body of a resource that needs nothing but a region.
    pub(super) fn bare(&self) -> Value {
        json!({"location": self.place.location})
    }

    pub(super) async fn network(&self) -> Result<Network> {
        let id = self.id("Network/virtualNetworks", "");
        let subnets = [json!({"name": "subnet", "properties": {"addressPrefix": "10.0.0.0/24"}})];
        let properties = json!({"addressSpace": {"addressPrefixes": ["10.0.0.0/16"]}, "subnets": subnets});
        self.write(Request::put(&id, &json!({"location": self.place.location, "properties": properties}))).await?;
        Ok(Network { subnet_id: format!("{id}/subnets/subnet"), id })
    }

    pub(super) fn public_ip_body(&self) -> Value {
        let properties = json!({"publicIPAllocationMethod": "Static"});
        json!({"location": self.place.location, "sku": {"name": "Standard"}, "properties": properties})
    }

    /// The load balancer is internal, so that nothing can be reached from outside.
    pub(super) async fn load_balancer(&self, network: &Network, suffix: &str) -> Result<LoadBalancer> {
        let id = self.id("Network/loadBalancers", suffix);
        let properties = json!({
            "frontendIPConfigurations": [{"name": "frontend", "properties": {"subnet": {"id": network.subnet_id}}}],
            "backendAddressPools": [{"name": "pool"}],
        });
        let body = json!({"location": self.place.location, "sku": {"name": "Standard"}, "properties": properties});
        self.put(&id, &body).await?;
        Ok(LoadBalancer { pool_id: format!("{id}/backendAddressPools/pool"), id, body })
    }

    pub(super) fn nic_body(&self, network: &Network, pool_ids: &[&str]) -> Value {
        let configurations = [ip_configuration(network, pool_ids)];
        json!({"location": self.place.location, "properties": {"ipConfigurations": configurations}})
    }

    /// A scale set of Linux VMs without zones, with a password that nobody keeps. `mode` is `Uniform` or `Flexible`.
    pub(super) fn scale_set_body(&self, mode: &str, capacity: u32, ip_configuration: Value) -> Value {
        let nic = json!({"name": "nic", "properties": {"primary": true, "ipConfigurations": [ip_configuration]}});
        let password = format!("Aa1-{}", uuid::Uuid::new_v4().simple());
        let image =
            json!({"publisher": "Canonical", "offer": "ubuntu-24_04-lts", "sku": "server", "version": "latest"});
        let mut properties = json!({
            "orchestrationMode": mode,
            "singlePlacementGroup": false,
            "platformFaultDomainCount": 1,
            "virtualMachineProfile": {
                "osProfile": {"computerNamePrefix": "verify", "adminUsername": "verifier", "adminPassword": password},
                "storageProfile": {
                    "imageReference": image,
                    "osDisk": {"createOption": "FromImage", "managedDisk": {"storageAccountType": "Standard_LRS"}},
                },
                "networkProfile": {"networkInterfaceConfigurations": [nic]},
            },
        });
        if mode == "Flexible" {
            properties["virtualMachineProfile"]["networkProfile"]["networkApiVersion"] = "2020-11-01".into();
        } else {
            properties["overprovision"] = false.into();
            properties["upgradePolicy"] = json!({"mode": "Manual"});
        }
        let sku = json!({"name": self.place.vm_size, "capacity": capacity});
        json!({"location": self.place.location, "sku": sku, "properties": properties})
    }
}

/// The IP configuration of a NIC, or of a scale set's template for NICs.
pub(super) fn ip_configuration(network: &Network, pool_ids: &[&str]) -> Value {
    let pools: Vec<_> = pool_ids.iter().map(|id| json!({"id": id})).collect();
    let properties =
        json!({"primary": true, "subnet": {"id": network.subnet_id}, "loadBalancerBackendAddressPools": pools});
    json!({"name": "ipconfig", "properties": properties})
}

/// The properties of a pool with one IP member.
pub(super) fn pool_with_member(network: &Network, address: &str) -> Value {
    let member = json!({"name": "member", "properties": {"ipAddress": address}});
    json!({"virtualNetwork": {"id": network.id}, "loadBalancerBackendAddresses": [member]})
}

/// The body of a load balancer, with the rule `rule` added, and a probe of the port of SSH, on which a new VM listens.
pub(super) fn with_rule(id: &str, mut body: Value) -> Value {
    body["properties"]["probes"] = json!([{"name": "probe", "properties": {"protocol": "Tcp", "port": 22}}]);
    body["properties"]["loadBalancingRules"] = json!([{"name": "rule", "properties": {
        "protocol": "Tcp",
        "frontendPort": 80,
        "backendPort": 80,
        "frontendIPConfiguration": {"id": format!("{id}/frontendIPConfigurations/frontend")},
        "backendAddressPool": {"id": format!("{id}/backendAddressPools/pool")},
        "probe": {"id": format!("{id}/probes/probe")},
    }}]);
    body
}
