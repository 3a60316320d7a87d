//! What all readers of machines share: cached lists of scale sets and VMs, NICs, and the GET of one VM.
//!
//! This crate knows nothing of Kubernetes, and does not choose how each kind of VM is read: a kind describes its own
//! list as a [`ListRequest`], and the inventory caches the answer.
//!
//! **Only this crate can make a [`Proof`] that a VM is gone, and only from GETs of that VM.** A list can show that a VM
//! exists; absence from a list is just a reason to ask.

mod error;
mod listing;
mod load_balancers;
mod nics;
mod not_found;
mod proof;
mod records;
mod scale_sets;
mod sizes;
mod vms;
mod witness;

use std::{net::IpAddr, sync::Arc, time::Duration};

use azure_ccm_arm::{Call, Client, GroupId, Kind, Name, Priority, ResourceId};
use azure_ccm_cache::Cache;
pub use azure_ccm_cache::{Freshness, Policy, Usage};
use futures::{StreamExt, stream};

pub use crate::{
    error::{Error, Result},
    listing::{ListRequest, Listing},
    load_balancers::LoadBalancerType,
    nics::{Address, VmAddress},
    proof::{Existence, Proof},
    records::{AttachedDisk, Model, Nic, NicAddress, PowerStatus, ProvisioningState, ScaleSet, Vm},
    sizes::{Size, Sizes},
};

/// How fresh an answer must be, and how urgent the question is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Read {
    /// How old a cached answer may be.
    pub freshness: Freshness,
    /// The place of any request in the queue for Azure's request budget.
    pub priority: Priority,
}

impl Read {
    /// A list gives up on the budget after this long, since GETs can replace it.
    const MAX_LIST_QUEUE_WAIT: Duration = Duration::from_secs(5);

    /// A read that takes a cached answer of this freshness, and otherwise asks Azure at this priority.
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

    /// The call for a list, which does not wait long for the budget.
    pub fn list_call(self) -> Call {
        self.call().max_queue_wait(Self::MAX_LIST_QUEUE_WAIT)
    }
}

/// How an [`Inventory`] is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The cluster's own resource group.
    pub own_group: GroupId,
    /// Whether resources of type `Microsoft.Compute/virtualMachines` may be listed.
    pub list_vms: bool,
    /// How long answers are trusted, unless [`Inventory::with_policies`] says otherwise.
    pub policy: Policy,
}

impl Options {
    /// The default options for a cluster.
    pub fn new(own_group: GroupId) -> Self {
        Self { own_group, list_vms: true, policy: Policy::ttl(Duration::from_mins(10)) }
    }
}

/// A cache of the machines that have been asked about. It fills on demand, and clones share their contents.
#[derive(Clone)]
pub struct Inventory {
    client: Client,
    options: Arc<Options>,
    not_found: Arc<not_found::NotFoundLog>,
    witnesses: Arc<witness::Witnesses>,
    vms: Cache<ResourceId, Vm, Error>,
    vm_lists: Cache<Listing, Vec<Arc<Vm>>, Error>,
    scale_sets: Cache<ResourceId, ScaleSet, Error>,
    scale_set_lists: Cache<GroupId, Vec<Arc<ScaleSet>>, Error>,
    nics: Cache<ResourceId, Nic, Error>,
    nics_by_pool: Cache<GroupId, nics::NicsByPool, Error>,
    vm_addresses: Cache<ResourceId, Vec<VmAddress>, Error>,
    public_ips: Cache<ResourceId, Option<IpAddr>, Error>,
    /// The length of each list of NICs or public IPs.
    network_lists: Cache<ResourceId, usize, Error>,
    load_balancer_types: Cache<ResourceId, Option<LoadBalancerType>, Error>,
    /// By region.
    sizes: Cache<Name, Sizes, Error>,
}

impl Inventory {
    /// An empty inventory.
    pub fn new(client: Client, options: Options) -> Self {
        let policy = options.policy;
        Self {
            client,
            options: Arc::new(options),
            not_found: Arc::default(),
            witnesses: Arc::default(),
            vms: Cache::new(policy),
            vm_lists: Cache::new(policy),
            scale_sets: Cache::new(policy),
            scale_set_lists: Cache::new(policy),
            nics: Cache::new(policy),
            nics_by_pool: Cache::new(policy),
            vm_addresses: Cache::new(policy),
            public_ips: Cache::new(policy),
            network_lists: Cache::new(policy),
            load_balancer_types: Cache::new(policy),
            sizes: Cache::new(Sizes::policy()),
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

    /// How long this handle trusts what it has read of machines.
    pub fn machine_policy(&self) -> Policy {
        self.vms.policy()
    }

    /// The hits and misses of each cache, by its name in metrics, since the last call.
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

    /// The client that the inventory reads with.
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
        let Some(group) = id.group() else { return };
        match id.kind() {
            Some(Kind::Interface) => self.nics_by_pool.invalidate(&group),
            Some(Kind::VirtualMachineScaleSet) => {
                self.scale_sets.invalidate(id);
                self.scale_set_lists.invalidate(&group);
            }
            _ => {}
        }
    }
}

impl std::fmt::Debug for Inventory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Inventory").field("options", &self.options).finish_non_exhaustive()
    }
}

/// Runs reads a few at a time, and gives the results in order. Pages of lists are large, so few are held at once.
pub async fn buffered<F: Future>(reads: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    const MAX_CONCURRENT_READS: usize = 6;
    stream::iter(Vec::from_iter(reads)).buffered(MAX_CONCURRENT_READS).collect().await
}
