//! Cluster-autoscaler's `externalgrpc` provider, on the controller manager's inventory and budget.
//!
//! Reads are answered from memory, which [`Autoscaler::watch`] keeps fresh, and never wait for Azure. Writes are answered
//! once Azure has accepted them. It knows no Kubernetes client: what it needs of Nodes comes through [`Nodes`].

mod changes;
mod discovery;
mod group;
mod options;
mod server;
mod service;
mod template;
mod watch;

/// The wire format, with a client for tests.
#[doc(hidden)]
#[allow(missing_docs, unreachable_pub, clippy::all, clippy::unwrap_used)]
pub mod proto {
    tonic::include_proto!("clusterautoscaler.cloudprovider.v1.externalgrpc");
}

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use azure_ccm_arm::{GroupId, Name};
use azure_ccm_vmset::{ProviderId, Registry};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::group::NodeGroup;
pub use crate::{
    discovery::{Discovery, InvalidSpec, NodesSpec, TagSpec},
    server::{Listener, ListenerError, TlsFiles},
};

/// What the autoscaler needs of Kubernetes.
pub trait Nodes: Send + Sync {
    /// Each Node's machine, with its provider ID as the Node spells it.
    fn provider_ids(&self) -> HashMap<ProviderId, Arc<str>>;

    /// Says that these machines are being deleted, so that their Nodes are worth asking about.
    fn expect_deletion(&self, machines: &[ProviderId]);
}

/// How an [`Autoscaler`] is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The resource group of the node groups.
    pub place: GroupId,
    /// Which they are.
    pub discovery: Discovery,
    /// How long the instances of a group that is not changing are trusted.
    pub members_ttl: Duration,
    /// Delete VMs without waiting for them to shut down.
    pub force_delete: bool,
    /// Report a new VM that failed before it ever ran, which has the autoscaler delete it.
    pub fast_delete: bool,
}

impl Settings {
    /// The defaults for these groups.
    pub fn new(place: GroupId, discovery: Discovery) -> Self {
        Self { place, discovery, members_ttl: Duration::from_mins(10), force_delete: false, fast_delete: false }
    }
}

/// The provider. Clones share it.
#[derive(Clone)]
pub struct Autoscaler(Arc<Shared>);

struct Shared {
    settings: Settings,
    registry: Registry,
    nodes: Arc<dyn Nodes>,
    /// `None` until Azure has been read once.
    groups: Mutex<Option<BTreeMap<Name, NodeGroup>>>,
    /// Their members have been listed too.
    is_loaded: AtomicBool,
    /// A change has ended.
    wake: Notify,
}

impl Autoscaler {
    /// A provider that has read nothing yet.
    pub fn new(settings: Settings, registry: Registry, nodes: Arc<dyn Nodes>) -> Self {
        Self(Arc::new(Shared {
            settings,
            registry,
            nodes,
            groups: Mutex::new(None),
            is_loaded: AtomicBool::new(false),
            wake: Notify::new(),
        }))
    }
}

impl std::fmt::Debug for Autoscaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Autoscaler").field("settings", &self.0.settings).finish_non_exhaustive()
    }
}
