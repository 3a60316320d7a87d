//! Deletes orphans on request. An engine that prunes is never reconciled: it plans only to learn what Services want.
//!
//! A controller manager may be at work meanwhile. So every write is conditional on what was read, and the caller lists the
//! Services after each read: whatever Azure has shown was then made for a Service in that list, or for one that is gone.

use std::{collections::BTreeSet, time::Duration};

use azure_ccm_arm::{Call, Cause, Error, Priority, ResourceId};
use azure_ccm_vmset::{self as vmset, Pool, PoolChange, PoolTarget, Write};
use futures::{StreamExt, future::join_all};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Engine,
    azure::{MAX_QUEUE_WAIT, WriteOptions, Written, path_of, short_name},
    guard::Proposal,
};
use crate::{
    IdentityMismatch, Orphan, OrphanGroup, OrphanKind,
    actual::Query,
    diff::{
        backend_pool::{self, PoolUsers},
        prune::{self, Removal},
    },
    operation::Request,
    planner::Identity,
    settings::LbId,
};

/// Each round reads what the one before has shown to be needed.
const MAX_READ_ROUNDS: usize = 20;
/// How long someone else's operation on a resource is given before the resource is read again.
const BUSY_WAIT: Duration = Duration::from_secs(5);
/// For a write that collides with another, while pools are being emptied or refilled.
const MAX_ATTEMPTS: usize = 4;

/// Why orphans cannot be listed, or one cannot be deleted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum PruneError {
    #[error("cannot {action}: {error}")]
    Azure { action: String, error: Box<dyn std::error::Error + Send + Sync> },
    #[error(transparent)]
    Identity(#[from] IdentityMismatch),
    #[error("{0}")]
    Guard(crate::Failure),
    #[error("Azure's answers keep changing; try again later")]
    Unsettled,
    #[error("{0}; the controller manager repairs the pool within five minutes, if a Service uses it")]
    NotRejoined(Box<Self>),
}

/// What came of one call of [`Engine::prune`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct PruneStep {
    /// The orphans that are gone now.
    pub deleted: Vec<Orphan>,
    /// The writes that have failed.
    pub errors: Vec<PruneError>,
    /// There was nothing left that could be deleted.
    pub is_finished: bool,
}

fn azure_error(action: String, error: impl std::error::Error + Send + Sync + 'static) -> PruneError {
    PruneError::Azure { action, error: Box::new(error) }
}

fn call() -> Call {
    Call::new(Priority::Normal).max_queue_wait(MAX_QUEUE_WAIT)
}

impl Engine {
    /// Reads what is needed to tell the orphans, and writes nothing. Gives whether anything was read. If so, the Services have
    /// to be listed and given anew, and this has to be called again.
    pub async fn survey(&mut self) -> Result<bool, PruneError> {
        for round in 0..MAX_READ_ROUNDS {
            let unread = self.unread_for_pruning()?;
            if unread.is_empty() {
                return Ok(round > 0);
            }
            for query in unread {
                sleep_until(self.absence.earliest_read(&query).unwrap_or_else(Instant::now)).await;
                self.read_now(&query).await?;
            }
        }
        Err(PruneError::Unsettled)
    }

    async fn read_now(&mut self, query: &Query) -> Result<(), PruneError> {
        self.refresher.began_reading(query);
        let began = Instant::now();
        let reading = self.azure.clone().read(query.clone(), self.read_options(query), call()).await;
        let action = format!("read {}", short_name(&path_of(&self.azure.settings, query)));
        self.observe(query, reading.map_err(|error| azure_error(action, error))?, began);
        Ok(())
    }

    fn unread_for_pruning(&mut self) -> Result<BTreeSet<Query>, PruneError> {
        let plan = self.planner.plan();
        plan.changed.iter().for_each(|uid| self.guard.service_changed(uid));
        let mut unread: BTreeSet<_> = plan.reads.into_keys().collect();
        // These concern the members of pools, which are never orphans.
        unread.retain(|query| !matches!(query, Query::VmAddresses | Query::PoolReferences(_)));
        unread.extend(
            self.refresher.stale().map(|(query, _)| query).filter(|query| self.refresher.is_stale(query)).cloned(),
        );
        let azure = self.planner.inputs().azure;
        let doubtful = azure.load_balancers().iter().filter(|index| !index.is_certain());
        unread.extend(doubtful.map(|index| Query::LoadBalancer(index.lb)));

        // A public IP in a group that no Service names is found only through its frontend.
        for orphan in self.planner.orphans(|_| false).iter().filter(|orphan| orphan.kind == OrphanKind::Frontend) {
            let frontends = azure.load_balancers().iter().flat_map(|index| index.frontends());
            let public_ips = frontends
                .filter(|frontend| frontend.id == orphan.id)
                .flat_map(|frontend| &frontend.properties.public_ip);
            let unknown =
                public_ips.filter(|public_ip| azure.public_ips.collection().presence(&public_ip.id).is_none());
            unread.extend(unknown.map(|public_ip| Query::PublicIp(public_ip.id.clone())));
        }
        for identity in [plan.identity, self.planner.check_load_balancers()] {
            match identity {
                Identity::Matches => {}
                Identity::Unread(query) => {
                    unread.insert(query);
                }
                Identity::Mismatch(mismatch) => return Err(mismatch.into()),
            }
        }
        Ok(unread)
    }

    /// The orphans that no Service is about to take over, as of the last [`survey`](Self::survey).
    pub fn prunable(&self) -> Vec<OrphanGroup> {
        self.planner.prunable_by_service()
    }

    /// Takes the next step towards deleting those of `chosen` that are still prunable. Each call needs a
    /// [`survey`](Self::survey) before it.
    pub async fn prune(&mut self, chosen: &BTreeSet<Orphan>) -> PruneStep {
        let orphans: BTreeSet<_> = self.planner.prunable().intersection(chosen).cloned().collect();
        let removals = prune::next_stage(&self.planner.inputs(), &orphans, &self.planner.wanted_load_balancers());
        self.guard.set_pruned(orphans.clone());
        let mut step = PruneStep { is_finished: removals.is_empty(), ..PruneStep::default() };
        let proposals: Vec<_> = removals.iter().map(|removal| Proposal::Request(&removal.request)).collect();
        if let Err(refusal) = self.show_to_guard(&proposals) {
            step.errors.push(refusal);
            return step;
        }
        if let Some(lb) = removals.iter().find_map(Removal::deleted_load_balancer) {
            self.delete_load_balancer(lb, &orphans, &mut step).await;
            return step;
        }
        let outcomes = join_all(removals.iter().map(|removal| self.send(removal))).await;
        for (removal, outcome) in removals.into_iter().zip(outcomes) {
            match self.note_outcome(removal, outcome) {
                Ok(deleted) => step.deleted.extend(deleted),
                Err(error) => step.errors.push(error),
            }
        }
        step
    }

    /// Gives the orphans that the write has deleted.
    fn note_outcome(&mut self, removal: Removal, outcome: Result<Written, Error>) -> Result<Vec<Orphan>, PruneError> {
        self.absence.written(&removal.resource);
        if let Ok(Written::Deleted(_)) = outcome {
            self.deleted(&removal.resource, None);
        } else {
            self.refresher.invalidate(removal.resource);
        }
        match outcome {
            // Someone else has written the resource, so what is an orphan is decided anew.
            Ok(Written::Outdated) | Err(Error::Changed(_)) => Ok(Vec::new()),
            Ok(Written::Deleted(_) | Written::Unread | Written::Read(_)) => Ok(removal.orphans),
            Err(error) => Err(azure_error(format!("prune {}", short_name(removal.request.id())), error)),
        }
    }

    fn show_to_guard(&mut self, proposals: &[Proposal<'_>]) -> Result<(), PruneError> {
        let refusals = self.guard.check(&self.planner.inputs(), proposals);
        refusals.into_iter().flatten().next().map_or(Ok(()), |refusal| Err(PruneError::Guard(refusal)))
    }

    async fn send(&self, removal: &Removal) -> Result<Written, Error> {
        // Azure may cancel a running operation for a new one, and the running one may be the controller manager's.
        let state = match &removal.request {
            Request::PutLoadBalancer { body, .. } | Request::DeleteLoadBalancer(body) => {
                Some(&body.properties.provisioning_state)
            }
            Request::PutNsg(body) => Some(&body.properties.provisioning_state),
            _ => None,
        };
        if state.is_some_and(|state| state.is_in_progress()) {
            sleep(BUSY_WAIT).await;
            return Ok(Written::Outdated);
        }
        let options = WriteOptions { polls_operation: true, ..WriteOptions::default() };
        let cause = Cause::new("prune", removal.orphans.iter().map(|orphan| short_name(&orphan.id)));
        match self.azure.clone().write(removal.request.clone(), options, call().because(cause)).await {
            Ok(Written::Deleted(Some(operation))) => operation.finish().await.map(|()| Written::Deleted(None)),
            Err(Error::Busy { .. }) => {
                sleep(BUSY_WAIT).await;
                Ok(Written::Outdated)
            }
            outcome => outcome,
        }
    }

    /// Empties a load balancer's NIC-based pools, as Azure demands, and deletes it. If it does not go, the members are put
    /// back: a controller manager that has put a Service on it meanwhile takes them to be still there.
    async fn delete_load_balancer(&mut self, lb: LbId, orphans: &BTreeSet<Orphan>, step: &mut PruneStep) {
        let diff = backend_pool::diff(&self.planner.inputs(), &PoolUsers::new(), &BTreeSet::from([lb]));
        if diff.reads.is_empty() {
            let mut removed = Vec::new();
            let leaves = diff.memberships.into_values().collect();
            let failure = match self.empty_and_delete(lb, orphans, leaves, &mut removed).await {
                Ok(deleted) if !deleted.is_empty() => {
                    step.deleted.extend(deleted);
                    return;
                }
                outcome => outcome.err(),
            };
            let rejoined = self.put_back(removed).await;
            // Azure refuses the deletion once a controller manager has made a machine join again. That is no error.
            if failure.is_some() && !matches!(self.current_deletion(lb, orphans).await, Ok(None)) {
                step.errors.extend(failure);
            }
            step.errors.extend(rejoined.err().map(|error| PruneError::NotRejoined(Box::new(error))));
        }
        self.refresher.invalidate(Query::LoadBalancer(lb));
        self.look_for_hidden_members(lb);
    }

    /// Gives the orphans that went with the load balancer, and none if it has come into use. Each change that may have been
    /// carried out is added to `removed`.
    ///
    /// No precondition ties a member's write to the load balancer. So only half of the members leave at a time, and the load
    /// balancer is read in between: a Service that arrives keeps the other half.
    async fn empty_and_delete(
        &mut self,
        lb: LbId,
        orphans: &BTreeSet<Orphan>,
        mut leaves: Vec<PoolChange>,
        removed: &mut Vec<PoolChange>,
    ) -> Result<Vec<Orphan>, PruneError> {
        self.show_to_guard(&leaves.iter().map(Proposal::Members).collect::<Vec<_>>())?;
        // A model carries no traffic, so the models go first.
        leaves.sort_by_key(|change| !matches!(change.target, PoolTarget::Model(_)));
        while !leaves.is_empty() {
            let half: Vec<_> = leaves.drain(..leaves.len().div_ceil(2)).collect();
            removed.extend(half.iter().cloned());
            self.change_members(half, |target| format!("take {target} out of its backend pools")).await?;
            if !leaves.is_empty() && self.current_deletion(lb, orphans).await?.is_none() {
                return Ok(Vec::new());
            }
        }
        // A member that has just left can change the load balancer's ETag once more.
        for _ in 0..MAX_ATTEMPTS {
            let Some(removal) = self.current_deletion(lb, orphans).await? else { break };
            self.show_to_guard(&[Proposal::Request(&removal.request)])?;
            let outcome = self.send(&removal).await;
            let deleted = self.note_outcome(removal, outcome)?;
            if !deleted.is_empty() {
                return Ok(deleted);
            }
        }
        Ok(Vec::new())
    }

    /// Reads a load balancer, and gives its deletion if it still has nothing but orphans.
    async fn current_deletion(&mut self, lb: LbId, orphans: &BTreeSet<Orphan>) -> Result<Option<Removal>, PruneError> {
        self.read_now(&Query::LoadBalancer(lb)).await?;
        let removals = prune::next_stage(&self.planner.inputs(), orphans, &self.planner.wanted_load_balancers());
        Ok(removals.into_iter().find(|removal| removal.deleted_load_balancer() == Some(lb)))
    }

    async fn put_back(&self, removed: Vec<PoolChange>) -> Result<(), PruneError> {
        let pool = |id: ResourceId| Some(Pool { family: self.azure.settings.cluster_pool_family(&id.name())?, id });
        let undo = |change: PoolChange| PoolChange {
            target: change.target,
            join: change.leave.into_iter().filter_map(pool).collect(),
            leave: Vec::new(),
        };
        let joins = removed.into_iter().map(undo).collect();
        self.change_members(joins, |target| format!("put {target} back in its backend pools")).await
    }

    /// Waits for all of the changes, and gives the first error. Those that met the controller manager's are sent again.
    async fn change_members(
        &self,
        mut changes: Vec<PoolChange>,
        action: impl Fn(&ResourceId) -> String,
    ) -> Result<(), PruneError> {
        for attempt in 1..=MAX_ATTEMPTS {
            let write = Write::new(Call::new(Priority::Normal).because("prune"), self.azure.pace.clone());
            let outcomes: Vec<_> = self.azure.registry.change_pools(changes.clone(), write).collect().await;
            let mut collided = BTreeSet::new();
            for (target, outcome) in outcomes {
                match outcome {
                    Ok(_) => {}
                    Err(vmset::Error::Azure(Error::Busy { .. } | Error::Changed(_))) if attempt < MAX_ATTEMPTS => {
                        collided.insert(target);
                    }
                    Err(error) => return Err(azure_error(action(target.id()), error)),
                }
            }
            if collided.is_empty() {
                break;
            }
            changes.retain(|change| collided.contains(&change.target));
            sleep(BUSY_WAIT).await;
        }
        Ok(())
    }
}
