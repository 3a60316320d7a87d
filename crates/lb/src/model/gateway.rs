//! Decides which Gateway Load Balancer a public frontend is chained to. The chain is the frontend's, so it holds for every
//! Service on that address.

use azure_ccm_arm::{
    ResourceId,
    network::{Family, Frontend},
};

use super::{Allocations, FrontendModel};
use crate::{actual::FrontendIp, history::ServiceRecord, inputs::Inputs, problem::Problem, spec::GatewaySpec};

pub(super) fn resolve(
    inputs: &Inputs<'_>,
    record: &ServiceRecord,
    asked: &GatewaySpec,
    frontend: &FrontendModel,
    allocations: &Allocations<'_>,
) -> Result<Option<ResourceId>, Problem> {
    let Some(ip @ FrontendIp::Public(_)) = &frontend.ip() else { return Ok(None) };
    let existing = inputs.azure.frontend_with_ip(ip);
    let promised = allocations.frontends.get(ip).map(|(_, earlier)| &earlier.gateway);
    let wanted = match (asked, promised, existing) {
        (GatewaySpec::Chained(gateway), ..) => Some(gateway.clone()),
        (GatewaySpec::Unchained, ..) => None,
        (GatewaySpec::Unspecified, Some(promised), _) => return Ok(promised.clone()),
        (GatewaySpec::Unspecified, None, Some((_, existing))) => return Ok(gateway_of(existing)),
        (GatewaySpec::Unspecified, None, None) => return Ok(former_gateway(inputs, record, frontend.family)),
    };
    if promised.is_some_and(|promised| *promised != wanted) {
        return Err(Problem::GatewayDisputed);
    }
    let Some((index, existing)) = existing.filter(|(_, existing)| gateway_of(existing) != wanted) else {
        return Ok(wanted);
    };
    // A Service without the annotation goes along with one that is on the address already, and not with a newcomer.
    let is_on_address = |user: &ServiceRecord| index.is_used_by(&existing.name, &user.parsed.name_prefix);
    let agrees = |other: &ServiceRecord| match &other.parsed.spec {
        Ok(spec) => spec.gateway == *asked || (spec.gateway == GatewaySpec::Unspecified && is_on_address(record)),
        Err(_) => false,
    };
    let mut users = allocations.group.iter().filter(|other| !other.parsed.is_deleting() && is_on_address(other));
    if users.all(|other| agrees(other)) { Ok(wanted) } else { Err(Problem::GatewayDisputed) }
}

fn gateway_of(frontend: &Frontend) -> Option<ResourceId> {
    Some(frontend.properties.gateway.as_ref()?.id.clone())
}

/// A chain that was made by hand follows its Service to a new address.
fn former_gateway(inputs: &Inputs<'_>, record: &ServiceRecord, family: Family) -> Option<ResourceId> {
    let azure = inputs.azure;
    let frontends = azure.load_balancers().iter().flat_map(|index| record.frontends_on(index));
    frontends.filter(|frontend| azure.frontend_address(frontend).map(Family::of) == Some(family)).find_map(gateway_of)
}
