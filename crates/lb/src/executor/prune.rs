//! Deletes orphans on request. An engine that prunes is never reconciled: it plans only to learn what Services want.
//!
//! A controller manager may be at work meanwhile. So every write is conditional on what was read, and the caller lists the
//! Services after each read: whatever Azure has shown was then made for a Service in that list, or for one that is gone.

use std::{collections::BTreeSet, time::Duration};

use azure_ccm_arm::{Call, Cause, Error, Priority};
use azure_ccm_vmset::{PoolOutcome, Write};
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
                sleep_until(self.refresher.earliest_read(&query).unwrap_or_else(Instant::now)).await;
                self.refresher.began_reading(&query);
                let began = Instant::now();
                let reading = self.azure.clone().read(query.clone(), self.read_options(&query), call()).await;
                let action = format!("read {}", short_name(&path_of(&self.azure.settings, &query)));
                self.observe(&query, reading.map_err(|error| azure_error(action, error))?, began);
            }
        }
        Err(PruneError::Unsettled)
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
                Identity::Unread(query) => drop(unread.insert(query)),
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
        self.guard.set_pruned(orphans);
        let mut step = PruneStep { is_finished: removals.is_empty(), ..PruneStep::default() };
        let proposals: Vec<_> = removals.iter().map(|removal| Proposal::Request(&removal.request)).collect();
        if let Err(refusal) = self.show_to_guard(&proposals) {
            step.errors.push(refusal);
            return step;
        }
        for removal in &removals {
            let (Request::DeleteLoadBalancer(_), Query::LoadBalancer(lb)) = (&removal.request, &removal.resource)
            else {
                continue;
            };
            match self.detach(*lb).await {
                Ok(true) => {}
                Ok(false) => return step,
                Err(error) => {
                    step.errors.push(error);
                    return step;
                }
            }
        }
        let outcomes = join_all(removals.iter().map(|removal| self.send(removal))).await;
        for (removal, outcome) in removals.into_iter().zip(outcomes) {
            self.refresher.written(&removal.resource);
            match outcome {
                Ok(Written::Deleted(_)) => {
                    self.deleted(&removal.resource, None);
                    step.deleted.extend(removal.orphans);
                    continue;
                }
                // Someone else has written the resource, so what is an orphan is decided anew.
                Ok(Written::Outdated) | Err(Error::Changed(_)) => {}
                Ok(Written::Unread | Written::Read(_)) => step.deleted.extend(removal.orphans),
                Err(error) => {
                    step.errors.push(azure_error(format!("prune {}", short_name(removal.request.id())), error))
                }
            }
            self.refresher.invalidate(removal.resource);
        }
        step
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

    /// Takes machines and scale set models out of the pools of a load balancer that is to go. Gives whether nothing was left to
    /// do; if something was, Azure has to be read again.
    async fn detach(&mut self, lb: LbId) -> Result<bool, PruneError> {
        let diff = backend_pool::diff(&self.planner.inputs(), &PoolUsers::new(), &BTreeSet::from([lb]));
        let changes: Vec<_> = diff.memberships.into_values().collect();
        let mut is_detached = diff.reads.is_empty();
        if is_detached {
            self.show_to_guard(&changes.iter().map(Proposal::Members).collect::<Vec<_>>())?;
            let write = Write::new(Call::new(Priority::Normal).because("prune"), self.azure.pace.clone());
            let outcomes: Vec<_> = self.azure.registry.change_pools(changes, write).collect().await;
            for (target, outcome) in outcomes {
                let action = || format!("take {} out of its backend pools", target.id());
                is_detached &= !matches!(outcome.map_err(|error| azure_error(action(), error))?, PoolOutcome::Written);
            }
        }
        if !is_detached {
            self.refresher.invalidate(Query::LoadBalancer(lb));
            self.look_for_hidden_members(lb);
        }
        Ok(is_detached)
    }
}
