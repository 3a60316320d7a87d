//! Reading and writing the pools of instances.
//!
//! Only the network profile is sent. `manualupgrade` is never called: it would apply every pending change of the model.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use azure_ccm_arm::{
    Priority, ProvisioningState, ResourceId, Target,
    compute::{VirtualMachine, VirtualMachineProperties},
};
use azure_ccm_cache::Cache;
use azure_ccm_inventory::Inventory;
use azure_ccm_vmset::{
    Error, Freshness, PoolChange, PoolOutcome, PoolOutcomes, PoolTarget, PowerStatus, ProviderId, Read, Result, Skip,
    Write,
    scaling::MemberWritePause,
    toolkit::{self, Attempt, ModelWriter, SendQueue, Sent},
};
use futures::{
    FutureExt, StreamExt,
    stream::{self, FuturesUnordered},
};
use parking_lot::Mutex;

use crate::{instances_of, set_of};

/// The tag of a set that takes several instance writes at once.
const COORDINATION_TAG: &str = "aks-managed-coordination";
/// With fewer instances to change than this, a GET of each costs less than the set's list.
const MIN_INSTANCES_TO_LIST: usize = 3;

/// For each pool, the instances of one set that name it.
type InstancesByPool = BTreeMap<ResourceId, Vec<ProviderId>>;

/// The pool membership of all Uniform sets.
#[derive(Debug)]
pub(crate) struct InstancePools {
    inventory: Inventory,
    models: ModelWriter,
    batch_size: usize,
    /// The queue of each set that has changes in flight, from whichever calls.
    queues: Mutex<BTreeMap<ResourceId, Weak<SendQueue>>>,
    members: Cache<ResourceId, InstancesByPool, Error>,
}

/// The part of an instance that a change of its pools needs.
#[derive(Clone)]
struct Instance {
    /// The location, ETag and network profile alone.
    body: VirtualMachine,
    power: PowerStatus,
    is_deleting: bool,
}

impl From<VirtualMachine> for Instance {
    fn from(document: VirtualMachine) -> Self {
        let VirtualMachineProperties { network_profile_configuration, instance_view, provisioning_state, .. } =
            document.properties;
        let power = instance_view.as_ref().map_or(PowerStatus::Unknown, PowerStatus::of);
        Self {
            body: VirtualMachine {
                etag: document.etag,
                location: document.location,
                properties: VirtualMachineProperties { network_profile_configuration, ..Default::default() },
                ..Default::default()
            },
            power,
            is_deleting: provisioning_state == ProvisioningState::Deleting,
        }
    }
}

impl InstancePools {
    pub(crate) fn new(inventory: Inventory, batch_size: usize) -> Self {
        Self {
            models: ModelWriter::new(inventory.clone()),
            members: Cache::new(inventory.machine_policy()),
            queues: Mutex::default(),
            inventory,
            batch_size,
        }
    }

    /// The instances of `set` that name `pool`.
    pub(crate) async fn instances_in(
        &self,
        pool: &ResourceId,
        set: &ResourceId,
        read: Read,
    ) -> Result<Vec<ProviderId>> {
        let fetch = || async {
            let keep = |instance: VirtualMachine| Some((ProviderId::of(&instance.id).ok()?, pools_of(&instance)));
            let instances = match self.inventory.client().list(instances_of(set), &read.call(), keep).await {
                // The set has been deleted since it was listed.
                Err(error) if error.missing() == Some(azure_ccm_arm::Missing::Resource) => return Ok(None),
                listed => listed?,
            };
            let pairs =
                instances.into_iter().flat_map(|(id, pools)| pools.into_iter().map(move |pool| (pool, id.clone())));
            Ok(Some(toolkit::grouped(pairs)))
        };
        let by_pool = self.members.get(set, read.freshness, fetch).await?.value.unwrap_or_default();
        Ok(by_pool.get(pool).cloned().unwrap_or_default())
    }

    /// Changes the sets side by side.
    pub(crate) fn change<'a>(&'a self, changes: Vec<PoolChange>, write: &'a Write) -> PoolOutcomes<'a> {
        let read = write.fresh_read();
        let with_set = |change: PoolChange| match &change.target {
            PoolTarget::Model(set) => (Some(set.clone()), change),
            target => (set_of(target.id()), change),
        };
        let change_set = |(set, changes): (Option<ResourceId>, Vec<PoolChange>)| match set {
            Some(set) => self.change_set(set, changes, read, write).flatten_stream().boxed(),
            None => {
                let unclaimed =
                    |change: PoolChange| (change.target.clone(), Err(Error::Unclaimed(change.target.id().clone())));
                stream::iter(changes).map(unclaimed).boxed()
            }
        };
        stream::select_all(toolkit::grouped(changes.into_iter().map(with_set)).into_iter().map(change_set)).boxed()
    }

    /// Holds up the writes of one set's instances.
    pub(crate) async fn pause(&self, set: &ResourceId) -> MemberWritePause {
        let queue = self.queue_of(set, Read::new(Freshness::Ttl, Priority::Normal)).await;
        let pause = queue.pause().await;
        // The queue must live as long as the pause, or later changes would make a new one.
        Box::new((queue, pause))
    }

    async fn change_set<'a>(
        &'a self,
        set: ResourceId,
        changes: Vec<PoolChange>,
        read: Read,
        write: &'a Write,
    ) -> PoolOutcomes<'a> {
        let queue = self.queue_of(&set, read).await;
        let model = set.clone();
        let instance_queue = Some(Arc::clone(&queue));
        let change_instances =
            move |changes| self.change_instances(set, changes, queue, read, write).flatten_stream().boxed();
        self.models.change_model_then_machines(model, changes, instance_queue, read, write, change_instances)
    }

    async fn queue_of(&self, set: &ResourceId, read: Read) -> Arc<SendQueue> {
        let mut size = 1;
        if self.batch_size > 1
            && let Ok(set) = self.inventory.scale_set(set, read.with(Freshness::Ttl)).await
            && set.tags.contains_key(&COORDINATION_TAG.into())
        {
            size = self.batch_size;
        }
        let mut queues = self.queues.lock();
        if let Some(queue) = queues.get(set).and_then(Weak::upgrade) {
            return queue;
        }
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::new(SendQueue::new(size));
        queues.insert(set.clone(), Arc::downgrade(&queue));
        queue
    }

    async fn change_instances<'a>(
        &'a self,
        set: ResourceId,
        changes: Vec<PoolChange>,
        queue: Arc<SendQueue>,
        read: Read,
        write: &'a Write,
    ) -> PoolOutcomes<'a> {
        let mut listed = self.list_instances(&set, &changes, read).await;
        let change_one = |change: PoolChange| {
            let listed = listed.remove(change.target.id());
            let queue = Arc::clone(&queue);
            let set = set.clone();
            async move {
                let outcome = self.change_instance(&change, listed, &queue, read, write).await;
                if !matches!(outcome, Ok(PoolOutcome::Skipped(_))) {
                    self.members.invalidate(&set);
                }
                (change.target, outcome)
            }
        };
        changes.into_iter().map(change_one).collect::<FuturesUnordered<_>>().boxed()
    }

    /// The instances that `changes` concern. Empty if the list is not worth its cost or fails: each instance is then read
    /// by itself.
    async fn list_instances(
        &self,
        set: &ResourceId,
        changes: &[PoolChange],
        read: Read,
    ) -> BTreeMap<ResourceId, Instance> {
        if changes.len() < MIN_INSTANCES_TO_LIST {
            return BTreeMap::new();
        }
        let wanted: BTreeSet<_> = changes.iter().map(|change| change.target.id()).collect();
        let keep =
            |document: VirtualMachine| wanted.contains(&document.id).then(|| (document.id.clone(), document.into()));
        let request = instances_of(set).with_instance_view();
        let listed = self.inventory.client().list(request, &read.list_call(), keep).await;
        listed.unwrap_or_default().into_iter().collect()
    }

    async fn change_instance(
        &self,
        change: &PoolChange,
        mut listed: Option<Instance>,
        queue: &SendQueue,
        read: Read,
        write: &Write,
    ) -> Result<PoolOutcome> {
        if let Some(instance) = &listed
            && let Some(outcome) = self.edit(&mut instance.clone(), change, read, write).await?
        {
            return Ok(outcome);
        }
        // The instance's turn may be minutes away, and only an ETag makes it safe to write a document that old.
        listed.take_if(|instance| instance.body.etag.is_none());

        let client = self.inventory.client();
        let id = change.target.id();
        let listed = &listed;
        let attempt = |Attempt { call, has_collided, .. }| async move {
            let mut instance = match listed {
                Some(instance) if !has_collided => instance.clone(),
                _ => {
                    let with_view = Target::from(id).query("$expand", "instanceView");
                    let document: Option<VirtualMachine> = client.find(with_view, &call).await?;
                    document.ok_or_else(|| Error::NotShown(id.clone()))?.into()
                }
            };
            let before = instance.body.clone();
            match self.edit(&mut instance, change, read, write).await? {
                Some(outcome) => Ok(Sent::nothing(outcome)),
                None => Sent::put(client, id, &before, &instance.body, &call).await,
            }
        };
        toolkit::write_pools(&self.inventory, change, queue, write, attempt).await
    }

    /// Edits the instance's body. Gives the outcome if the body is not to be written.
    async fn edit(
        &self,
        instance: &mut Instance,
        change: &PoolChange,
        read: Read,
        write: &Write,
    ) -> Result<Option<PoolOutcome>> {
        let template = &mut instance.body.properties.network_profile_configuration;
        let edit = toolkit::edit_template_pools(&self.inventory, template, change, read).await?;
        if instance.is_deleting {
            return Ok(edit.outcome_without_write(None).or(Some(PoolOutcome::Skipped(Skip::Deleting))));
        }
        let is_running = matches!(instance.power, PowerStatus::Running | PowerStatus::Starting);
        let obstacle = if is_running { None } else { Some(Skip::NotRunning) };
        let is_spared =
            write.spares_stopped && matches!(instance.power, PowerStatus::Stopped | PowerStatus::Deallocated);
        Ok(edit.outcome_without_write(obstacle).or(is_spared.then_some(PoolOutcome::Skipped(Skip::NotRunning))))
    }
}

fn pools_of(instance: &VirtualMachine) -> BTreeSet<ResourceId> {
    let nics = &instance.properties.network_profile_configuration.interfaces;
    let configurations = nics.iter().flat_map(|nic| &nic.properties.ip_configurations);
    configurations.flat_map(|configuration| &configuration.properties.pools).map(|pool| pool.id.clone()).collect()
}
