//! Cluster-autoscaler's `externalgrpc` provider, on the controller manager's inventory and budget.
//!
//! Reads are answered from memory, which [`Autoscaler::watch`] keeps fresh, and never wait for Azure. Writes are answered
//! once Azure has accepted them. This crate knows no Kubernetes client: what it needs of Nodes comes through [`Nodes`].

mod change;
mod discovery;
mod group;
mod grow;
mod options;
mod refresh;
mod refusal;
mod server;
mod service;
mod shrink;
mod sizes;
mod template;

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
use azure_ccm_vmset::{ProviderId, Registry, scaling::Scaling};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use crate::{
    discovery::{Discovery, InvalidSpec, NodesSpec, TagSpec},
    server::{Listener, ListenerError, TlsFiles},
};
use crate::{
    group::{KindIndex, NodeGroup},
    refusal::Refusal,
};

/// What the provider needs of Kubernetes.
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
    /// The resource group that holds the node groups.
    pub resource_group: GroupId,
    /// Which scale sets and agent pools are node groups.
    pub discovery: Discovery,
    /// How long the instances of a group that is not changing are trusted.
    pub members_ttl: Duration,
    /// Delete VMs without waiting for them to shut down.
    pub force_delete: bool,
    /// Report a new VM that failed before it ever ran, which has cluster-autoscaler delete it.
    pub fast_delete: bool,
}

impl Settings {
    /// The default settings for the node groups that `discovery` finds in `resource_group`.
    pub fn new(resource_group: GroupId, discovery: Discovery) -> Self {
        Self {
            resource_group,
            discovery,
            members_ttl: Duration::from_mins(10),
            force_delete: false,
            fast_delete: false,
        }
    }
}

/// The provider that cluster-autoscaler calls. Clones share their state.
#[derive(Clone)]
pub struct Autoscaler(Arc<Shared>);

struct Shared {
    settings: Settings,
    registry: Registry,
    nodes: Arc<dyn Nodes>,
    /// `None` until the groups have been listed once.
    groups: Mutex<Option<BTreeMap<Name, NodeGroup>>>,
    /// Whether the members of the groups have been listed once too.
    is_loaded: AtomicBool,
    /// Wakes the task that reads members, when some group needs reading.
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

    fn scaling(&self, kind: KindIndex) -> azure_ccm_vmset::Result<&dyn Scaling> {
        let scaling = self.0.registry.kinds().nth(kind.0).and_then(|kind| kind.scaling());
        scaling.ok_or(azure_ccm_vmset::Error::Unconfigured("this kind of VM cannot be scaled"))
    }

    /// Reads or edits one group, for a request that names it.
    fn with_group<T>(
        &self,
        name: &Name,
        use_group: impl FnOnce(&mut NodeGroup) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let mut groups = self.0.groups.lock();
        let groups = groups.as_mut().ok_or(Refusal::NotLoaded)?;
        use_group(groups.get_mut(name).ok_or_else(|| Refusal::NoSuchGroup(name.clone()))?)
    }

    /// Edits one group, unless it has ceased to be a node group.
    fn edit_group(&self, name: &Name, edit: impl FnOnce(&mut NodeGroup)) {
        if let Some(group) = self.0.groups.lock().as_mut().and_then(|groups| groups.get_mut(name)) {
            edit(group);
        }
    }

    fn filter_map_groups<T>(&self, pick: impl FnMut(&NodeGroup) -> Option<T>) -> Vec<T> {
        self.0.groups.lock().iter().flat_map(BTreeMap::values).filter_map(pick).collect()
    }
}

impl std::fmt::Debug for Autoscaler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Autoscaler").field("settings", &self.0.settings).finish_non_exhaustive()
    }
}
