//! The inventory, and the kinds of VM that this project has.

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{Client, GroupId};
use azure_ccm_config::Config;
use azure_ccm_inventory::{Inventory, Options, Policy};
use azure_ccm_vmset::VmSet;
use azure_ccm_vmset_flex::Flex;
use azure_ccm_vmset_standard::{Deployment, Standard};
use azure_ccm_vmset_uniform::Uniform;

/// The cluster's own resource group.
pub fn own_group(config: &Config) -> GroupId {
    GroupId::new(config.resources.subscription_id.as_str(), config.resources.resource_group.as_str())
}

fn policy(config: &Config, ttl: Duration) -> Policy {
    if config.caches.disabled { Policy::disabled() } else { Policy::ttl(ttl) }
}

/// An empty inventory, with the config's cache settings.
pub fn inventory(config: &Config, client: Client) -> Inventory {
    let mut options = Options::new(own_group(config));
    options.list_vms = !config.nodes.disable_availability_set_nodes || config.nodes.enable_vmss_flex_nodes;
    options.policy = policy(config, config.caches.vmss);
    Inventory::new(client, options)
}

fn deployment(config: &Config) -> Option<Deployment> {
    let autoscaler = &config.autoscaler;
    let parameters = autoscaler.deployment_parameters.as_ref().map(|parameters| parameters.json().clone());
    Some(Deployment::new(autoscaler.deployment.as_deref()?, parameters?, autoscaler.max_deployments as usize))
}

/// The three kinds, in the order in which they must be asked.
pub fn built_in_kinds(config: &Config, inventory: &Inventory) -> Vec<Arc<dyn VmSet>> {
    let caches = &config.caches;
    // Each kind trusts the shared inventory for the times that upstream's keys give that kind.
    let view = |machines, sets| inventory.with_policies(policy(config, machines), policy(config, sets));
    let uniform =
        Uniform::new(view(caches.vmss_vms, caches.vmss), config.load_balancer.put_vmss_vm_batch_size as usize)
            .list_instance_views(!config.nodes.list_without_instance_view);
    let flex = Flex::new(view(caches.vmss_flex_vms, caches.vmss_flex), policy(config, caches.non_uniform_nodes));
    let standard = Standard::new(view(caches.vm, caches.vmss), policy(config, caches.availability_sets))
        .with_deployment(deployment(config));
    vec![Arc::new(uniform), Arc::new(flex), Arc::new(standard)]
}
