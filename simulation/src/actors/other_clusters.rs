//! Other clusters in the same resource group: one of another name that shares the NSG, and one of the same name.

use std::collections::BTreeMap;

use azure_ccm_arm_sim::{
    json::{children, children_mut, push, remove_field},
    network_id,
};
use serde_json::json;

use super::{ForeignPart, Machine, ServiceSpec};
use crate::{
    kubernetes::{NAMESPACE, Store},
    world::World,
};

pub(crate) const OTHER_CLUSTER: &str = "prod";
/// Our first Service often has this port too, so the two clusters come to share an NSG rule.
pub(crate) const OTHER_CLUSTER_PORT: u16 = 100;
/// The name that upstream gives the rule for `Tcp_Internet_100`.
const SHARED_RULE: &str = "k8s-azure-lb_allow_IPv4_e36eb68201eda9f27111e10e735a6d8d";
const MAX_ADDRESSES: usize = 3;

/// Our cluster, while another takes its place.
pub(crate) struct PausedCluster {
    kubernetes: Store,
    machines: Vec<Machine>,
    specs: BTreeMap<String, ServiceSpec>,
}

impl World {
    /// The cluster of another name gets a Service, which has the same name as one of ours.
    pub(crate) fn change_the_other_cluster(&mut self) {
        let number = self.other_cluster_addresses.len();
        if number == MAX_ADDRESSES {
            return;
        }
        self.record_fault("other cluster: adds a Service");
        let address = std::net::IpAddr::from([192, 0, 2, 100 + number as u8]);
        self.other_cluster_addresses.push(address);

        let resource = network_id("publicIPAddresses", &format!("{OTHER_CLUSTER}-a{number:031x}"));
        let fields = json!({
            "sku": {"name": "Standard"},
            "tags": {"k8s-azure-cluster-name": OTHER_CLUSTER, "k8s-azure-service": format!("{NAMESPACE}/web-{number}")},
            "properties": {"ipAddress": address, "publicIPAddressVersion": "IPv4", "publicIPAllocationMethod": "Static"},
        });
        self.azure.put(&resource, fields.clone());
        self.foreign_parts.push(ForeignPart { resource, child: None, fields });

        self.azure.edit(&network_id("networkSecurityGroups", "nsg"), |nsg| {
            let is_taken = |priority: &u32| {
                children(nsg, "securityRules").iter().any(|rule| rule["properties"]["priority"] == *priority)
            };
            let priority = (500..).find(|priority| !is_taken(priority));
            if let Some(rule) = children_mut(nsg, "securityRules").iter_mut().find(|rule| rule["name"] == SHARED_RULE) {
                let properties = &mut rule["properties"];
                let only_destination = remove_field(properties, "destinationAddressPrefix");
                for destination in only_destination.into_iter().filter(|text| text.is_string()).chain([json!(address)])
                {
                    push(&mut properties["destinationAddressPrefixes"], destination);
                }
                return;
            }
            let rule = json!({"name": SHARED_RULE, "properties": {
                "priority": priority, "direction": "Inbound", "access": "Allow", "protocol": "Tcp",
                "sourceAddressPrefix": "Internet", "sourcePortRange": "*",
                "destinationAddressPrefix": address, "destinationPortRanges": [OTHER_CLUSTER_PORT.to_string()],
            }});
            push(&mut nsg["properties"]["securityRules"], rule);
        });
    }

    /// From now on the replicas run in a new cluster, which has its own Nodes and one Service.
    pub(crate) fn switch_to_namesake_cluster(&mut self) -> PausedCluster {
        self.record_fault("other cluster: starts under the same name");
        let kubernetes = Store::starting_at(self.kubernetes.version() + 1_000_000);
        let ours = PausedCluster {
            kubernetes: std::mem::replace(&mut self.kubernetes, kubernetes),
            machines: std::mem::take(&mut self.machines),
            specs: std::mem::take(&mut self.specs),
        };
        self.checks.is_wrong_cluster = true;
        self.runs_every_controller = false;
        self.write_config();
        while self.machines.len() < 2 {
            self.add_machine(None);
        }
        self.add_a_plain_service();
        ours
    }

    pub(crate) fn switch_back(&mut self, ours: PausedCluster) {
        for machine in &self.machines {
            self.azure.delete_vm(&machine.vm);
        }
        self.kubernetes = ours.kubernetes;
        self.machines = ours.machines;
        self.specs = ours.specs;
        self.checks.is_wrong_cluster = false;
        self.runs_every_controller = true;
    }
}
