//! Under `--dry-run`, logs what keeps traffic from a Service and would show in none of the writes.

use std::time::Duration;

use azure_ccm_component::watch::Index;
use tokio::time::sleep;

use super::{ready_endpoints, views::ServiceView};
use crate::context::Context;

/// As often as a write that is still wanted is logged again.
const PERIOD: Duration = Duration::from_mins(5);

pub(super) async fn run(context: &Context, services: Index<ServiceView>) {
    // This waits until the watch has shown every Service.
    drop(services.subscribe().await);
    loop {
        let views = services.all();
        let mut local = Vec::new();
        for view in &views {
            let Some(service) = &view.service else { continue };
            // A dry run takes it that Azure accepts each write, and a live controller manager of ours may know better.
            if let Some(reported) = view.conditions.degraded() {
                let service = service.key();
                tracing::warn!(service, reason = reported.reason, cause = reported.message, "The Service is degraded");
            }
            if ready_endpoints::needs_endpoints(service) {
                local.push(service.as_ref());
            }
        }
        match ready_endpoints::ready_nodes(context, &local).await {
            Ok(ready) => {
                for (service, _) in ready.iter().filter(|(_, nodes)| nodes.is_empty()) {
                    tracing::warn!(service, "The Service has no ready endpoint: {}", ready_endpoints::NONE_READY);
                }
            }
            Err(error) => tracing::warn!(error, "Local Services are not checked for endpoints"),
        }
        sleep(PERIOD).await;
    }
}
