//! What all readers of machines share: lists of scale sets and VMs, NICs, and the GET of one VM.
//!
//! It knows nothing of Kubernetes, and does not choose among the ways of reading each kind of VM.
//!
//! **Only this crate can make a [`Proof`] that a VM is gone, and only from a GET of that VM.** A list can show that a VM
//! exists; absence from one is just a reason to ask.

mod error;
mod evidence;
mod network;
mod records;
mod scale_sets;
mod sizes;
mod vms;

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{Call, Client, GroupId, Priority, ResourceId};
use azure_ccm_cache::Cache;
pub use azure_ccm_cache::{Freshness, Policy, Usage};
use futures::{StreamExt, stream};

pub use crate::{
    error::{Error, Result},
    evidence::{Existence, Proof},
    network::Address,
    records::{AttachedDisk, Model, Nic, NicAddress, Parent, PowerStatus, ProvisioningState, ScaleSet, Vm},
    sizes::{Size, Sizes},
    vms::Listing,
};

/// How fresh an answer must be, and how urgent the question is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Read {
    /// How fresh.
    pub freshness: Freshness,
    /// How urgent.
    pub priority: Priority,
}

impl Read {
    /// A read.
    pub fn new(freshness: Freshness, priority: Priority) -> Self {
        Self { freshness, priority }
    }

    /// An equally urgent read of another freshness.
    #[must_use]
    pub fn with(self, freshness: Freshness) -> Self {
        Self { freshness, ..self }
    }

    /// The call for a GET.
    pub fn call(self) -> Call {
        Call::new(self.priority)
    }

    /// The call for a list. It does not wait long for the budget, since GETs can stand in.
    fn list_call(self) -> Call {
        self.call().max_queue_wait(Duration::from_secs(5))
    }
}

/// How an [`Inventory`] is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The cluster's own resource group.
    pub own_group: GroupId,
    /// Whether VMs outside Uniform scale sets may be listed.
    pub list_vms: bool,
    /// Whether instances of Uniform sets are listed with their power state.
    pub list_instance_views: bool,
    /// How long answers are trusted, unless [`Inventory::with_policies`] says otherwise.
    pub policy: Policy,
}

impl Options {
    /// The default options for a cluster.
    pub fn new(own_group: GroupId) -> Self {
        Self { own_group, list_vms: true, list_instance_views: true, policy: Policy::ttl(Duration::from_mins(10)) }
    }
}

/// The machines that have been asked about. It fills on demand; clones share what is known.
#[derive(Clone)]
pub struct Inventory {
    client: Client,
    options: Arc<Options>,
    misses: Arc<evidence::Misses>,
    vms: Cache<ResourceId, Vm, Error>,
    vm_lists: Cache<Listing, Vec<Arc<Vm>>, Error>,
    scale_sets: Cache<ResourceId, ScaleSet, Error>,
    scale_set_lists: Cache<GroupId, Vec<Arc<ScaleSet>>, Error>,
    nics: Cache<ResourceId, Nic, Error>,
    public_ips: Cache<ResourceId, Option<std::net::IpAddr>, Error>,
    /// The length of each list of NICs or public IPs.
    network_lists: Cache<ResourceId, usize, Error>,
    sizes: Arc<tokio::sync::OnceCell<Sizes>>,
}

impl Inventory {
    /// An empty inventory.
    pub fn new(client: Client, options: Options) -> Self {
        let policy = options.policy;
        Self {
            client,
            options: Arc::new(options),
            misses: Arc::default(),
            vms: Cache::new(policy),
            vm_lists: Cache::new(policy),
            scale_sets: Cache::new(policy),
            scale_set_lists: Cache::new(policy),
            nics: Cache::new(policy),
            public_ips: Cache::new(policy),
            network_lists: Cache::new(policy),
            sizes: Arc::default(),
        }
    }

    /// The same inventory, for a reader that trusts machines and scale sets for times of its own.
    #[must_use]
    pub fn with_policies(&self, machines: Policy, scale_sets: Policy) -> Self {
        Self {
            vms: self.vms.with_policy(machines),
            vm_lists: self.vm_lists.with_policy(machines),
            scale_sets: self.scale_sets.with_policy(scale_sets),
            scale_set_lists: self.scale_set_lists.with_policy(scale_sets),
            nics: self.nics.with_policy(machines),
            public_ips: self.public_ips.with_policy(machines),
            network_lists: self.network_lists.with_policy(machines),
            ..self.clone()
        }
    }

    /// How each of its caches has been used since this was last called.
    pub fn take_usage(&self) -> [(&'static str, Usage); 6] {
        [
            ("vms", self.vms.take_usage()),
            ("vm_lists", self.vm_lists.take_usage()),
            ("scale_sets", self.scale_sets.take_usage()),
            ("scale_set_lists", self.scale_set_lists.take_usage()),
            ("nics", self.nics.take_usage()),
            ("public_ips", self.public_ips.take_usage()),
        ]
    }

    /// The client that it reads with.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Forgets a VM, NIC or scale set that has been written, or that a write found changed.
    pub fn invalidate(&self, id: &ResourceId) {
        if self.vms.latest(id).is_some() {
            self.vms.invalidate(id);
        }
        if self.nics.latest(id).is_some() {
            self.nics.invalidate(id);
        }
        if let Some(group) = id.group().filter(|_| self.scale_sets.latest(id).is_some()) {
            self.scale_sets.invalidate(id);
            self.scale_set_lists.invalidate(&group);
        }
    }
}

impl std::fmt::Debug for Inventory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Inventory").field("options", &self.options).finish_non_exhaustive()
    }
}

/// Whether one list costs less than a GET for each of `wanted` resources, given its length when last read.
fn is_worth_listing(wanted: usize, last_length: usize) -> bool {
    const SMALLEST_PAGE: usize = 50;
    wanted >= (1 + last_length / SMALLEST_PAGE).max(3)
}

/// Runs `work` a few at a time, and gives the results in order. Pages of lists are large, so few are held at once.
pub async fn buffered<F: Future>(work: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    stream::iter(Vec::from_iter(work)).buffered(6).collect().await
}
