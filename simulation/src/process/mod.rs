//! The real programs, and their connections to Azure and to the API server.

mod azure;
mod kubernetes;
mod node_manager;
mod replica;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower::service_fn;

pub(crate) use self::{node_manager::NodeManagers, replica::Replica};
use crate::{checks::Throttles, world::SharedWorld};

/// One run of a program, from its start to its end.
struct Process {
    world: SharedWorld,
    number: u32,
    /// It is a controller manager, and may write only while it leads.
    needs_lease: bool,
    /// Tasks that the process spawned outlive it here, and must reach neither server.
    ended: CancellationToken,
    /// Until then, the API server hears nothing from it.
    cut_off_until: Mutex<Instant>,
    throttles: Mutex<Throttles>,
}

impl Process {
    fn new(world: &SharedWorld, number: u32, needs_lease: bool) -> Arc<Self> {
        Arc::new(Self {
            world: Arc::clone(world),
            number,
            needs_lease,
            ended: CancellationToken::new(),
            cut_off_until: Mutex::new(Instant::now()),
            throttles: Mutex::default(),
        })
    }

    fn kubernetes_client(self: &Arc<Self>) -> kube::Client {
        let process = Arc::clone(self);
        kube::Client::new(service_fn(move |request| Arc::clone(&process).call_kubernetes(request)), "default")
    }
}
