//! Answers the load balancer's health probe, and fails it while the Node is draining.

use std::time::Duration;

use azure_ccm_component::node::DrainReason;
use azure_ccm_health_probe_proxy::{ListenError, PortSharing, listen, serve};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{flags::Flags, own_node::OwnNode, scheduled_events::Notices};

/// How long the port stays closed at start while it is unknown whether the Node is draining. During an upgrade the old
/// process answers meanwhile. After this the Node counts as healthy, since the API server may be down for every Node at once.
const MAX_STARTUP_DELAY: Duration = Duration::from_secs(3);

/// Serves until `shutdown` ends, and then answers the probes that have arrived.
pub(crate) async fn run(
    flags: &Flags,
    own_node: OwnNode,
    notices: Notices,
    shutdown: impl Future<Output = ()>,
) -> Result<(), ListenError> {
    let mut first_notice = notices.clone();
    let state_is_known = async { tokio::join!(own_node.subscribe(), first_notice.wait_for(Option::is_some)) };
    timeout(MAX_STARTUP_DELAY, state_is_known).await.ok();

    let listener = listen(flags.health_probe_port, PortSharing::WithSuccessor)?;
    tracing::info!(port = flags.health_probe_port, "Answering health probes");
    let last_taints = Mutex::new(Vec::new());
    let is_draining = move || {
        // A Node can be deleted shortly before its VM stops, and that must not end its drain.
        if let Some(node) = own_node.get() {
            *last_taints.lock() = node.taints.to_vec();
        }
        let mut taints = last_taints.lock().clone();
        // These are the taints that the Node is about to have, so the probe does not wait for the API server.
        if let Some(notice) = &*notices.borrow() {
            taints = notice.apply_to(&taints);
        }
        DrainReason::of(&taints).is_some()
    };
    serve(listener, flags.health_probe_target_port, is_draining, shutdown).await;
    Ok(())
}
