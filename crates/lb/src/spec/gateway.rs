//! The Gateway Load Balancer that a Service's public traffic is to pass.

use azure_ccm_arm::{Kind, ResourceId};

use crate::{
    Settings,
    annotations::{Annotation, Annotations},
    problem::Problem,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum GatewaySpec {
    /// There is no annotation, so a chain that was made by hand stays.
    Unspecified,
    Unchained,
    /// The id of the gateway's frontend.
    Chained(ResourceId),
}

impl GatewaySpec {
    /// A gateway is a firewall, so a Service that cannot have the one that it names is frozen, and never served without it.
    pub(super) fn read(settings: &Settings, annotations: Annotations<'_>, internal: bool) -> Result<Self, Problem> {
        let text = match annotations.trimmed(Annotation::Gateway) {
            None => return Ok(Self::Unspecified),
            Some("") => return Ok(Self::Unchained),
            Some(text) => text,
        };
        let Some(id) = text.parse().ok().filter(is_frontend) else {
            let expected = "the resource id of a Gateway Load Balancer's frontend IP configuration";
            return Err(annotations.invalid(Annotation::Gateway, expected));
        };
        if internal {
            return Err(Problem::Contradiction("azure-load-balancer-gateway", "azure-load-balancer-internal"));
        }
        // An API version from before IP-based pools is from before gateways too, and would drop the field unseen.
        if !settings.capabilities.ip_based_pools {
            return Err(Problem::Unsupported("Gateway Load Balancers"));
        }
        Ok(Self::Chained(id))
    }
}

fn is_frontend(id: &ResourceId) -> bool {
    id.parent().is_some_and(|parent| {
        parent.kind() == Some(Kind::LoadBalancer) && parent.child("frontendIPConfigurations", id.name()) == *id
    })
}
