//! Keeps NSG entries traceable. An entry names an address and no Service, so after a restart only three things show whose it
//! is: the Service's status, a managed public IP, and a frontend. For any other address, the frontend therefore comes before
//! the first entry and goes after the last.

use azure_ccm_arm::{ResourceId, network::Frontend};

use crate::{
    actual::Query,
    evidence::{is_named_after, is_users_own},
    inputs::Inputs,
    model::{FrontendModel, ServiceModel},
    spec::ParsedService,
};

/// Whether entries may be written for a frontend's address.
pub(crate) fn is_traceable(parsed: &ParsedService, frontend: &FrontendModel) -> bool {
    frontend.exists || is_tied_without_frontend(parsed, frontend)
}

/// Whether a managed public IP or the Service's status ties a frontend's address to the Service.
pub(crate) fn is_tied_without_frontend(parsed: &ParsedService, frontend: &FrontendModel) -> bool {
    frontend.has_managed_public_ip() || parsed.has_published(frontend.address)
}

/// Whether a frontend is all that ties some entries to a Service.
pub(crate) fn is_last_trace(inputs: &Inputs<'_>, parsed: &ParsedService, frontend: &Frontend) -> bool {
    !parsed.has_published(inputs.azure.frontend_address(frontend)) && ties_entries(inputs, parsed, frontend)
}

/// Whether a frontend that goes has to wait for its address's entries to go. The status of a Service that moves may get the new
/// address at any time, while that of a Service that is being deleted stays to the end.
pub(crate) fn must_outlast_entries(inputs: &Inputs<'_>, parsed: &ParsedService, frontend: &Frontend) -> bool {
    if parsed.is_deleting() { is_last_trace(inputs, parsed, frontend) } else { ties_entries(inputs, parsed, frontend) }
}

/// Whether the status has an address that the Service has moved off, and is all that still ties entries for it to the Service.
pub(crate) fn is_status_last_trace(inputs: &Inputs<'_>, parsed: &ParsedService, model: &ServiceModel) -> bool {
    let azure = inputs.azure;
    let wanted = model.ingress().unwrap_or_default();
    let mut former = parsed.service.published.iter().copied().filter(|address| !wanted.contains(address));
    former.any(|address| {
        let mut public_ips = azure.public_ips.with_address(address);
        azure.has_nsg_entries_for(address)
            && azure.frontend_with_address(address).is_none()
            && !public_ips.any(|public_ip| is_managed_for(inputs, parsed, &public_ip.id))
    })
}

fn ties_entries(inputs: &Inputs<'_>, parsed: &ParsedService, frontend: &Frontend) -> bool {
    let Inputs { azure, writes, .. } = inputs;
    let public_ip = frontend.properties.public_ip.as_ref();
    if public_ip.is_some_and(|public_ip| is_managed_for(inputs, parsed, &public_ip.id)) {
        return false;
    }
    let may_be_getting_entries = writes.of(parsed.uid()).any(|write| write.resource == Query::Nsg);
    may_be_getting_entries || azure.frontend_address(frontend).is_some_and(|address| azure.has_nsg_entries_for(address))
}

/// Whether a public IP was made for the Service, and has not been retained since.
fn is_managed_for(inputs: &Inputs<'_>, parsed: &ParsedService, public_ip: &ResourceId) -> bool {
    let Inputs { settings, azure, .. } = inputs;
    is_named_after(settings, &public_ip.name(), &parsed.name_prefix) && !is_users_own(settings, azure, public_ip)
}
