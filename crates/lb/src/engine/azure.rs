//! Carries out one step.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use azure_ccm_arm::{Call, Client, Error, Missing, Name, Precondition, ResourceId, network::Pool};
use azure_ccm_vmset::{self as vmset, Pace, Pause, PoolChange, PoolOutcome, PoolTarget, Registry, Write};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::reading::Reading;
use crate::{Settings, observed::Source, plan::Put};

/// A write whose answer was lost may still be on its way.
const SETTLING: Duration = Duration::from_secs(1);
const MIGRATION: (Duration, Duration) = (Duration::from_secs(5), Duration::from_mins(10));

#[derive(Clone)]
pub(super) struct Azure {
    pub(super) settings: Arc<Settings>,
    pub(super) client: Client,
    pub(super) registry: Registry,
    pub(super) pace: Pace,
}

/// A step, with all choices made.
pub(super) enum Work {
    /// `is_expected` says that it takes two 404s; `pauses` that joins are to be held up first.
    Read {
        source: Source,
        is_expected: bool,
        pauses: bool,
    },
    Put(Put),
    Delete {
        resource: Source,
        precondition: Precondition,
        dependents: Vec<ResourceId>,
    },
    Migrate {
        balancer: ResourceId,
        pools: Vec<Name>,
    },
    Members(Vec<PoolChange>),
    Detach {
        balancer: ResourceId,
        pools: Vec<ResourceId>,
        members: Vec<PoolTarget>,
        is_last: bool,
    },
}

pub(super) enum Found {
    Read(Source, Result<Reading, Error>, Option<Pause>),
    Written(Source, Result<(), Error>),
    /// Written, and read since.
    Made(Source, Reading),
    Deleted(Source),
    Members(Vec<(PoolChange, vmset::Result<PoolOutcome>)>),
    /// Whether nothing is left in the pools.
    Detached {
        balancer: ResourceId,
        pools: Vec<ResourceId>,
        outcome: vmset::Result<bool>,
    },
}

impl Azure {
    pub(super) async fn perform(&self, work: Work, call: Call) -> Found {
        match work {
            Work::Read { source, is_expected, pauses } => {
                let pause = if pauses { Some(self.pace.pause().await) } else { None };
                let reading = self.read(&source, is_expected, &call).await;
                Found::Read(source, reading, pause)
            }
            Work::Put(Put { resource, id, body, precondition }) => {
                let is_new_address = matches!((&resource, &precondition), (Source::Address(_), Precondition::Absent));
                let sent = self.client.put(&id, &body, precondition, &call).await;
                drop(body);
                if !is_new_address {
                    return Found::Written(resource, finish(sent).await);
                }
                match settle(async { sent?.finish_creation().await }.await).await {
                    Ok(Some(made)) if made.id == id => Found::Made(resource, Reading::Address(Some(Arc::new(made)))),
                    outcome => Found::Written(resource, outcome.map(drop)),
                }
            }
            // Deleting a dependent changes the resource, which has to be read again before it goes itself.
            Work::Delete { resource, dependents, .. } if !dependents.is_empty() => {
                let mut outcome = Ok(());
                for id in dependents {
                    outcome = outcome.and(self.delete(id, Precondition::None, &call).await);
                }
                Found::Written(resource, outcome)
            }
            Work::Delete { resource, precondition, .. } => {
                match finish(self.client.delete(resource.path(), precondition, &call).await).await {
                    Ok(()) => Found::Deleted(resource),
                    Err(error) if error.missing() == Some(Missing::Resource) => Found::Written(resource, Ok(())),
                    Err(error) => Found::Written(resource, Err(error)),
                }
            }
            Work::Migrate { balancer, pools } => {
                let outcome = self.migrate(&balancer, &pools, &call).await;
                Found::Written(Source::Balancer(balancer), outcome)
            }
            Work::Members(changes) => {
                let outcomes = self.registry.set_pools(&changes, &Write::new(call, self.pace.clone())).await;
                Found::Members(changes.into_iter().zip(outcomes).collect())
            }
            Work::Detach { balancer, pools, members, is_last } => {
                let outcome = self.detach(&pools, members, call).await.map(|()| is_last);
                Found::Detached { balancer, pools, outcome }
            }
        }
    }

    async fn delete(&self, id: ResourceId, precondition: Precondition, call: &Call) -> Result<(), Error> {
        match finish(self.client.delete(id, precondition, call).await).await {
            Err(error) if error.missing() == Some(Missing::Resource) => Ok(()),
            outcome => outcome,
        }
    }

    /// The action answers at once, and the pools change afterwards.
    async fn migrate(&self, balancer: &ResourceId, pools: &[Name], call: &Call) -> Result<(), Error> {
        finish(self.client.post(balancer.join("migrateToIpBased"), &json!({"pools": pools}), call).await).await?;
        let gives_up = Instant::now() + MIGRATION.1;
        for name in pools {
            let id = balancer.child("backendAddressPools", name);
            while !self.client.get::<Pool>(&id, call).await?.properties.ip_configurations.is_empty() {
                if Instant::now() > gives_up {
                    return Err(Error::UnknownOutcome(
                        format!("{id} still has NICs ten minutes into its migration").into(),
                    ));
                }
                sleep(MIGRATION.0).await;
            }
        }
        Ok(())
    }

    async fn detach(&self, pools: &[ResourceId], members: Vec<PoolTarget>, call: Call) -> vmset::Result<()> {
        let write = Write::new(call, self.pace.clone());
        let read = write.fresh_read();
        let groups: BTreeSet<_> = members
            .iter()
            .filter_map(|member| member.id().group())
            .chain([self.settings.machine_group.clone()])
            .collect();
        let mut targets: BTreeSet<_> = members.into_iter().collect();
        for group in &groups {
            for pool in pools {
                targets
                    .extend(self.registry.models_in_pool(pool, group, read).await?.into_iter().map(PoolTarget::Model));
            }
        }
        let changes: Vec<_> =
            targets.into_iter().map(|target| PoolChange { target, join: Vec::new(), leave: pools.to_vec() }).collect();
        let outcomes = self.registry.set_pools(&changes, &write).await;
        // Azure takes a NIC of its own out of a load balancer that is deleted, so one that refuses is not in the way.
        let is_in_the_way = |change: &PoolChange, error: &vmset::Error| match error {
            vmset::Error::NotShown(_) => false,
            vmset::Error::Azure(Error::Refused(_) | Error::Forbidden(_) | Error::Failed(_)) => {
                !matches!(change.target, PoolTarget::Interface(_))
            }
            _ => true,
        };
        changes
            .iter()
            .zip(outcomes)
            .find_map(|(change, outcome)| outcome.err().filter(|error| is_in_the_way(change, error)))
            .map_or(Ok(()), Err)
    }
}

async fn finish(sent: Result<azure_ccm_arm::Operation, Error>) -> Result<(), Error> {
    settle(async { sent?.finish().await }.await).await
}

async fn settle<T>(outcome: Result<T, Error>) -> Result<T, Error> {
    if matches!(outcome, Err(Error::UnknownOutcome(_))) {
        sleep(SETTLING).await;
    }
    outcome
}
