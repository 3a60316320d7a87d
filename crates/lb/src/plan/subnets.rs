//! The one thing that is ever changed in a subnet: its policies for private link services.

use azure_ccm_arm::{ResourceId, network::Subnet};

use super::{Action, Body, Put, Step, World, origins};
use crate::observed::Source;

const OFF: azure_ccm_arm::network::NetworkPolicies = azure_ccm_arm::network::NetworkPolicies::Disabled;

/// Azure puts a link's addresses only in a subnet whose policies for links are off.
pub(super) fn open(world: &World<'_>, id: &ResourceId) -> Option<Put> {
    let subnet = origins::subnet(world, id).ok()?;
    (subnet.properties.private_link_policies != OFF).then(|| put(id, subnet))
}

/// If that write fails, the subnet is left `Failed` and Azure refuses every load balancer in it, until the write is repeated.
pub(super) fn mend(world: &World<'_>, steps: &mut Vec<Step>) {
    for (id, subnet) in world.observed.subnets.iter().filter_map(|(id, subnet)| Some((id, subnet.as_ref()?))) {
        if subnet.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed
            && subnet.properties.private_link_policies == OFF
        {
            steps.push(Step::new(Action::Put(put(id, subnet)), Vec::new()));
        }
    }
}

fn put(id: &ResourceId, subnet: &Subnet) -> Put {
    let mut subnet = subnet.clone();
    subnet.properties.private_link_policies = OFF.into();
    Put {
        resource: Source::Subnet(id.clone()),
        id: id.clone(),
        precondition: subnet.unchanged(),
        body: Box::new(Body::Subnet(subnet)),
    }
}
