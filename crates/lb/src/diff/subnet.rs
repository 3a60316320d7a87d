//! The one thing that is ever changed in a subnet: its policies for private link services.

use std::sync::Arc;

use azure_ccm_arm::{
    ProvisioningState, ResourceId,
    network::{NetworkPolicies, Subnet},
};

use crate::{
    actual::{AzureState, Query},
    operation::{Operation, OperationKind, Request, Requester},
};

/// Azure puts the addresses of a private link service only in a subnet whose policies for those are off.
pub(super) fn disable_policies(id: &ResourceId, subnet: &Subnet, service: Requester) -> Option<Operation> {
    (subnet.properties.private_link_policies != NetworkPolicies::Disabled).then(|| put(id, subnet, vec![service]))
}

/// If that write fails, the subnet is left `Failed`, and Azure refuses every load balancer in it until the write is repeated.
/// A failed subnet whose policies are on was not left so by us.
pub(crate) fn repairs(azure: &AzureState) -> impl Iterator<Item = Operation> {
    azure.subnets.iter().filter_map(|(id, subnet)| {
        let subnet = subnet.as_ref()?;
        let is_ours_to_repair = subnet.properties.provisioning_state == ProvisioningState::Failed
            && subnet.properties.private_link_policies == NetworkPolicies::Disabled;
        is_ours_to_repair.then(|| put(id, subnet, Vec::new()))
    })
}

fn put(id: &ResourceId, subnet: &Subnet, services: Vec<Requester>) -> Operation {
    let mut body = subnet.clone();
    body.properties.private_link_policies = NetworkPolicies::Disabled.into();
    let request = Request::PutSubnet { id: id.clone(), body: Arc::new(body) };
    Operation::send(Query::Subnet(id.clone()), OperationKind::WriteSubnet, request, services)
}
