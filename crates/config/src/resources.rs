//! Where the cluster's resources live, and what its machines are.

use std::{collections::BTreeMap, time::Duration};

use crate::value::Verbatim;

section! {
    /// Where the cluster's resources live, and how they are tagged.
    pub struct Resources {
        /// The cluster's subscription. Required.
        "subscriptionId" => subscription_id: String,
        /// The cluster's resource group, read in lower case. Required.
        "resourceGroup" => resource_group: String,
        /// The cluster's region.
        "location" => location: String,
        /// The subscription of load balancers, public IPs, the NSG, subnets and the route table. Defaults to
        /// `subscriptionId`.
        "networkResourceSubscriptionID" => network_subscription_id: String,
        /// The edge zone for new load balancers, public IPs and private link services. Needs `extendedLocationType`.
        "extendedLocationName" => extended_location_name: Option<String>,
        /// The type of that zone, such as `EdgeZone`.
        "extendedLocationType" => extended_location_type: Option<String>,
        /// The virtual network.
        "vnetName" => vnet_name: Option<String>,
        /// Its resource group. Defaults to `resourceGroup`.
        "vnetResourceGroup" => vnet_resource_group: String,
        /// The subnet of internal frontends.
        "subnetName" => subnet_name: Option<String>,
        /// The network security group that admits Services' traffic.
        "securityGroupName" => security_group_name: Option<String>,
        /// Its resource group. Defaults to `resourceGroup`.
        "securityGroupResourceGroup" => security_group_resource_group: String,
        /// The route table for pod routes.
        "routeTableName" => route_table_name: Option<String>,
        /// Its resource group. Defaults to `resourceGroup`.
        "routeTableResourceGroup" => route_table_resource_group: String,
        /// The resource group of load balancers. Defaults to `resourceGroup`.
        "loadBalancerResourceGroup" => load_balancer_resource_group: String,
        /// The resource group of private link services. Defaults to `resourceGroup`.
        "privateLinkServiceResourceGroup" => private_link_service_resource_group: String,
        /// Tags for the resources that are managed, as `a=b,c=d`. A tag that Azure would refuse is an error.
        "tags" => tags_text: Verbatim,
        /// The same as a map. It overrides `tags`.
        "tagsMap" => tags_map: BTreeMap<String, String>,
        /// Comma-separated prefixes of tag keys. When set, tags that are neither configured nor matched are removed,
        /// unless `tags`, `tagsMap` or `systemTags` has a malformed item.
        "systemTags" => system_tags_text: Option<String>,
    }
}

impl Resources {
    /// The name and type of the edge zone, if both are set.
    pub fn extended_location(&self) -> Option<(&str, &str)> {
        self.extended_location_name.as_deref().zip(self.extended_location_type.as_deref())
    }

    pub(crate) fn apply_fallbacks(&mut self) {
        self.resource_group = self.resource_group.to_lowercase();
        if self.network_subscription_id.is_empty() {
            self.network_subscription_id.clone_from(&self.subscription_id);
        }
        let groups = [
            &mut self.vnet_resource_group,
            &mut self.security_group_resource_group,
            &mut self.route_table_resource_group,
            &mut self.load_balancer_resource_group,
            &mut self.private_link_service_resource_group,
        ];
        for group in groups.into_iter().filter(|group| group.is_empty()) {
            group.clone_from(&self.resource_group);
        }
    }
}

section! {
    /// The cluster's machines.
    pub struct Nodes {
        /// The usual kind of VM. The kind of each node is found at run time, whatever this says.
        "vmType" => vm_type: VmType,
        /// For Basic load balancers, which Azure has retired. No effect.
        "primaryAvailabilitySetName" => primary_availability_set_name: Option<String>,
        /// For Basic load balancers, which Azure has retired. No effect.
        "primaryScaleSetName" => primary_scale_set_name: Option<String>,
        /// Assume that all nodes are in Uniform scale sets, and never list VMs. Needs `vmType: vmss`.
        "disableAvailabilitySetNodes" => disable_availability_set_nodes: bool,
        /// Look for nodes in Flexible scale sets despite `disableAvailabilitySetNodes`.
        "enableVmssFlexNodes" => enable_vmss_flex_nodes: bool,
        /// The controller manager initialises the Node that it runs on from instance metadata, and all others through ARM.
        "useInstanceMetadata" => use_instance_metadata: bool,
        /// A Node younger than this is never deleted for lack of a VM.
        "nodeInstanceNotFoundGracePeriodInSeconds" => not_found_grace_period: Duration = Duration::from_secs(300),
        /// List the instances of Uniform scale sets without their power state.
        "listVmssVirtualMachinesWithoutInstanceView" => list_without_instance_view: bool,
    }
}

choice! {
    /// The values of `vmType`.
    pub enum VmType {
        /// Uniform scale sets.
        #[default]
        Vmss = "vmss",
        /// Flexible scale sets.
        VmssFlex = "vmssflex",
        /// Availability sets and standalone VMs.
        Standard = "standard",
    }
    else Standard
}
