//! Writing the pools in the models of scale sets.
//!
//! A model joins before the set's machines do, so that new VMs are born members and applying the model takes no machine
//! out of a pool. But a model whose write hangs or is refused must not keep the machines out.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use azure_ccm_arm::{
    Error as AzureError, ProvisioningState, ResourceId,
    compute::{ScaleSet, ScaleSetProfile, ScaleSetProperties},
    network::Family,
};
use azure_ccm_inventory::Inventory;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tracing::Instrument;

use super::{Attempt, SendQueue, Sent, edit_template_pools, send_queue::holding, write_pools};
use crate::{Error, PoolChange, PoolOutcome, PoolOutcomes, PoolTarget, Read, Result, Skip, Write};

/// How long machines wait for their model. Its write usually takes 5 s.
const MAX_MODEL_WAIT: Duration = Duration::from_secs(20);
/// The pause before the second try after a passing fault. Instance writes go on changing a set's ETag for some time.
const RETRY_PAUSE: Duration = Duration::from_secs(8);
/// How long joining machines do not repeat a write of their model that has failed. The caller retries the model's own change at
/// least every five minutes, and each machine's retries must not add to those.
const FAILURE_PAUSE: Duration = Duration::from_mins(6);

/// Writes the models of scale sets, one write at a time for each set. Requests that arrive meanwhile share the next write.
#[derive(Clone, Debug)]
pub struct ModelWriter {
    inventory: Inventory,
    sets: Arc<Mutex<BTreeMap<ResourceId, SetState>>>,
}

#[derive(Debug, Default)]
struct SetState {
    /// When the write began that is running. `None` if the set has no writer task.
    writing_since: Option<Instant>,
    next: Option<Request>,
    last_failure: Option<Failure>,
}

#[derive(Debug)]
struct Request {
    change: PoolChange,
    read: Read,
    write: Write,
    instance_queue: Option<Arc<SendQueue>>,
    outcome: watch::Sender<Option<Result<PoolOutcome>>>,
}

#[derive(Debug)]
struct Failure {
    at: Instant,
    change: PoolChange,
}

/// A caller's view of a [`Request`].
#[derive(Clone)]
struct Ticket {
    set: ResourceId,
    outcome: watch::Receiver<Option<Result<PoolOutcome>>>,
    machines_wait_until: Instant,
}

impl Ticket {
    async fn outcome(mut self) -> Result<PoolOutcome> {
        let outcome = self.outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or(Err(Error::NotShown(self.set)))
    }
}

impl ModelWriter {
    /// A writer that reads and writes through `inventory`.
    pub fn new(inventory: Inventory) -> Self {
        Self { inventory, sets: Arc::default() }
    }

    /// Carries out the changes of one scale set: its model first, and then its machines, through `change_machines`. The
    /// model also joins every pool that one of the machines joins.
    ///
    /// `instance_queue` is held up while the model is written, for machines whose writes change the set's ETag.
    pub fn change_model_then_machines<'a>(
        &self,
        set: ResourceId,
        changes: Vec<PoolChange>,
        instance_queue: Option<Arc<SendQueue>>,
        read: Read,
        write: &Write,
        change_machines: impl FnOnce(Vec<PoolChange>) -> PoolOutcomes<'a> + Send + 'a,
    ) -> PoolOutcomes<'a> {
        let (models, machines): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|change| matches!(change.target, PoolTarget::Model(_)));
        let mut wanted = PoolChange { target: PoolTarget::Model(set.clone()), join: Vec::new(), leave: Vec::new() };
        for machine in &machines {
            merge(&mut wanted, &PoolChange { leave: Vec::new(), ..machine.clone() });
        }
        for model in &models {
            merge(&mut wanted, model);
        }
        if models.is_empty() && (wanted.join.is_empty() || self.has_just_failed_to_join(&set, &wanted)) {
            return change_machines(machines);
        }

        let ticket = self.submit(set, wanted, instance_queue, read, write);
        let for_models = ticket.clone();
        let model_outcomes =
            stream::iter(models).then(move |model| for_models.clone().outcome().map(|outcome| (model.target, outcome)));
        let machine_outcomes = async move {
            let model = timeout_at(ticket.machines_wait_until, ticket.outcome()).await;
            let deleting = PoolOutcome::Skipped(Skip::Deleting);
            let is_set_deleting = matches!(model, Ok(Ok(outcome)) if outcome == deleting);
            let (skipped, to_write): (Vec<_>, Vec<_>) =
                machines.into_iter().partition(|change| is_set_deleting && change.leave.is_empty());
            stream::iter(skipped).map(move |change| (change.target, Ok(deleting))).chain(change_machines(to_write))
        };
        stream::select(model_outcomes, machine_outcomes.flatten_stream()).boxed()
    }

    fn has_just_failed_to_join(&self, set: &ResourceId, wanted: &PoolChange) -> bool {
        let sets = self.sets.lock();
        let failure = sets.get(set).and_then(SetState::recent_failure);
        failure.is_some_and(|failure| wanted.join.iter().all(|pool| failure.change.join.contains(pool)))
    }

    fn has_recent_failure(&self, set: &ResourceId) -> bool {
        self.sets.lock().get(set).and_then(SetState::recent_failure).is_some()
    }

    fn submit(
        &self,
        set: ResourceId,
        change: PoolChange,
        instance_queue: Option<Arc<SendQueue>>,
        read: Read,
        write: &Write,
    ) -> Ticket {
        let mut sets = self.sets.lock();
        sets.retain(|_, state| state.writing_since.is_some() || state.recent_failure().is_some());
        let state = sets.entry(set.clone()).or_default();
        let request = match &mut state.next {
            Some(request) => {
                merge(&mut request.change, &change);
                request.read = read;
                request
            }
            next @ None => {
                let outcome = watch::Sender::new(None);
                next.insert(Request { change, read, write: write.clone(), instance_queue, outcome })
            }
        };
        let outcome = request.outcome.subscribe();
        // The write has a task of its own, since machines stop waiting for a slow one that must still be seen through.
        let writing_since = *state.writing_since.get_or_insert_with(|| {
            tokio::spawn(self.clone().serve(set.clone()).in_current_span());
            Instant::now()
        });
        Ticket { set, outcome, machines_wait_until: writing_since + MAX_MODEL_WAIT }
    }

    async fn serve(self, set: ResourceId) {
        while let Some(request) = self.take_next(&set) {
            let outcome = self.carry_out(&set, &request).await;
            if let Err(error) = &outcome {
                tracing::warn!(%set, %error, "Cannot change the backend pools in the model of a scale set");
                let failure = Failure { at: Instant::now(), change: request.change };
                self.sets.lock().entry(set.clone()).or_default().last_failure = Some(failure);
            }
            request.outcome.send_replace(Some(outcome));
        }
    }

    fn take_next(&self, set: &ResourceId) -> Option<Request> {
        let mut sets = self.sets.lock();
        let state = sets.get_mut(set)?;
        state.writing_since = state.next.is_some().then(Instant::now);
        state.next.take()
    }

    async fn carry_out(&self, set: &ResourceId, request: &Request) -> Result<PoolOutcome> {
        let change = &request.change;
        // One list of the group answers this for all its sets.
        if change.leave.is_empty()
            && let Ok(listed) = self.inventory.scale_set(set, request.read).await
            && change.join.iter().all(|pool| listed.pools.contains(&pool.id))
        {
            return Ok(PoolOutcome::Unchanged);
        }
        let mut instance_pause = match &request.instance_queue {
            Some(queue) => Some(queue.pause().await),
            None => None,
        };
        let write_twice = async {
            match self.write(set, request).await {
                // While a fault lasts, the caller's backoff sets the pace. Second tries would use up the set's budget of writes.
                Err(error) if is_passing(&error) && !self.has_recent_failure(set) => {
                    sleep(RETRY_PAUSE).await;
                    self.write(set, request).await
                }
                outcome => outcome,
            }
        };
        holding(&mut instance_pause, MAX_MODEL_WAIT, write_twice).await
    }

    async fn write(&self, id: &ResourceId, request: &Request) -> Result<PoolOutcome> {
        let inventory = &self.inventory;
        let attempt = |Attempt { call, .. }| async move {
            let set: ScaleSet = inventory.client().find(id, &call).await?.ok_or_else(|| Error::NotShown(id.clone()))?;
            if set.properties.provisioning_state == ProvisioningState::Deleting {
                return Ok(Sent::nothing(PoolOutcome::Skipped(Skip::Deleting)));
            }
            let mut change = request.change.clone();
            // Once its callers have all gone, as at a reload of the config, a request still joins, since their machines may
            // have joined already. It leaves nothing: the pool may be needed again, and the model found in it.
            if request.outcome.is_closed() {
                change.leave.clear();
            }
            if !supports_ipv6(&set) {
                change.join.retain(|pool| pool.family == Family::V4);
            }
            let before = network_profile_body(set);
            let mut body = before.clone();
            let template = &mut body.properties.profile.network_profile;
            match edit_template_pools(inventory, template, &change, request.read).await?.outcome_without_write(None) {
                Some(outcome) => Ok(Sent::nothing(outcome)),
                None => Sent::put(inventory.client(), id, &before, &body, &call).await,
            }
        };
        write_pools(inventory, &request.change, &SendQueue::new(1), &request.write, attempt).await
    }
}

impl SetState {
    fn recent_failure(&self) -> Option<&Failure> {
        self.last_failure.as_ref().filter(|failure| failure.at.elapsed() < FAILURE_PAUSE)
    }
}

/// Adds `later` to `change`. Where the two disagree about a pool, `later` stands.
fn merge(change: &mut PoolChange, later: &PoolChange) {
    let is_restated = |id: &ResourceId| later.leave.contains(id) || later.join.iter().any(|pool| pool.id == *id);
    change.join.retain(|pool| !is_restated(&pool.id));
    change.leave.retain(|pool| !is_restated(pool));
    change.join.extend_from_slice(&later.join);
    change.leave.extend_from_slice(&later.leave);
}

fn is_passing(error: &Error) -> bool {
    use AzureError::{Busy, Changed, Unavailable, UnknownOutcome};
    matches!(error, Error::Azure(Busy { .. } | Changed(_) | Unavailable(_) | UnknownOutcome(_)))
}

/// AKS's image of Windows Server 2019 has no IPv6.
fn supports_ipv6(set: &ScaleSet) -> bool {
    let image = &set.properties.profile.storage_profile.image_reference.id;
    !image.as_str().to_lowercase().contains("windows-2019-containerd")
}

/// A set's location and network profile alone, so that its capacity and all else stay as they are. This goes by PUT, as
/// upstream sends it: the schema of a PATCH lacks some fields of a network profile.
fn network_profile_body(set: ScaleSet) -> ScaleSet {
    let profile = ScaleSetProfile { network_profile: set.properties.profile.network_profile, ..Default::default() };
    ScaleSet {
        etag: set.etag,
        location: set.location,
        properties: ScaleSetProperties { profile, ..Default::default() },
        ..Default::default()
    }
}
