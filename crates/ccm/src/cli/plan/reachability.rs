//! What would keep clients from a Service even after the plan is carried out: someone else's NSG rule, or a lack of pods.

use std::net::{IpAddr, SocketAddr};

use azure_ccm_arm::network::{Family, SecurityGroup};
use azure_ccm_lb::{ServiceStatus, Settings, model::ServiceModel};
use azure_ccm_traffic::{Documents, Traffic};

use super::report::{Entry, Plan};
use crate::{
    cli::{
        Session,
        current::{Versions, typed},
        denials::{self, Denial},
        endpoints,
    },
    context::Context,
};

/// The priority at which the default rules of every NSG begin.
const FIRST_DEFAULT_PRIORITY: i32 = 65000;

impl Plan {
    pub(super) async fn add_denials(
        &mut self,
        session: &Session,
        statuses: &[ServiceStatus],
        node_addresses: &[IpAddr],
    ) -> Result<(), String> {
        if statuses.iter().all(|status| status.model.is_none()) {
            return Ok(());
        }
        let settings = Settings::new(&session.context.config, &session.context.flags.cluster_name);
        let Some(id) = settings.nsg() else { return Ok(()) };
        let nsg: Option<SecurityGroup> = typed(&Versions::read(session, id).await?.planned)?;
        let documents = Documents { nsg: nsg.as_ref(), ..Documents::default() };
        let traffic = Traffic::new(&documents, node_addresses);
        for status in statuses {
            let Some(model) = &status.model else { continue };
            let mut backends = Vec::new();
            if model.nsg_rules.targets_nodes {
                backends = denials::backend_addresses(model, nsg.as_ref(), node_addresses);
            }
            if let Some((port, Denial { source, decision })) = first_denial(&traffic, model, &backends) {
                let why = format!("it asks to admit {source} on port {port}, but the NSG {decision}");
                self.add_degraded(&status.service.key(), "shut", why);
            }
        }
        Ok(())
    }

    /// A Service may well be scaled to zero, so this is no reason for status 2.
    pub(super) async fn add_missing_endpoints(&mut self, context: &Context, statuses: &[ServiceStatus]) {
        let services = statuses.iter().map(|status| &*status.service);
        let local: Vec<_> = services.filter(|service| endpoints::needs_endpoints(service)).collect();
        match endpoints::ready_nodes(context, &local).await {
            Ok(ready) => {
                for (key, _) in ready.iter().filter(|(_, nodes)| nodes.is_empty()) {
                    self.warnings.push(Entry::service(key, "without a ready endpoint", endpoints::NONE_READY));
                }
            }
            Err(why) => {
                for service in local {
                    self.warnings.push(Entry::service(&service.key(), "not checked for endpoints", &why));
                }
            }
        }
    }
}

/// Gives the Service's port too. A default rule decides only where a rule of ours is missing, and that has its own report.
fn first_denial(traffic: &Traffic<'_>, model: &ServiceModel, backends: &[IpAddr]) -> Option<(u16, Denial)> {
    for frontend in &model.frontends {
        let node_address = backends.iter().copied().find(|address| Family::of(*address) == frontend.family);
        // A rule for HA ports has no one port to ask about.
        for rule in frontend.rules.iter().filter(|rule| rule.backend_port != 0) {
            let address = if rule.floating_ip { frontend.address } else { node_address };
            let Some(address) = address else { continue };
            let found = denials::find(traffic, model, rule.protocol, SocketAddr::new(address, rule.backend_port));
            if let Some(denial) = found.into_iter().find(|denial| denial.decision.priority < FIRST_DEFAULT_PRIORITY) {
                return Some((rule.frontend_port, denial));
            }
        }
    }
    None
}
