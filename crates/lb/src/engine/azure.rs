//! The requests that steps make.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use azure_ccm_arm::{
    Call, Client, Error, GroupId, Kind, Missing, Name, Precondition, Resource, ResourceId,
    network::{LoadBalancer, Pool, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use azure_ccm_vmset::{self as vmset, Pace, Pause, PoolChange, PoolOutcome, PoolTarget, Registry, Write};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    Settings,
    observed::{Listing, Source},
    plan::Put,
};

/// ARM can answer 404 for a moment about a resource that exists.
pub(super) const SECOND_LOOK: Duration = Duration::from_secs(5);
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
    /// `is_expected` says that it was there before; `pauses` that joins are to be held up first.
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

pub(super) enum Reading {
    Balancer(Option<Arc<LoadBalancer>>),
    SecurityGroup(Option<Arc<SecurityGroup>>),
    Subnet(Option<Arc<Subnet>>),
    Address(Option<Arc<PublicIp>>),
    Link(Option<Arc<PrivateLinkService>>),
    Addresses(GroupId, Listing, Vec<PublicIp>),
    Links(GroupId, Listing, Vec<PrivateLinkService>),
    Zones(Vec<String>),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Provider {
    resource_types: Vec<ResourceType>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceType {
    resource_type: Name,
    zone_mappings: Option<Vec<ZoneMapping>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ZoneMapping {
    location: String,
    zones: Option<Vec<String>>,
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

    async fn read(&self, source: &Source, is_expected: bool, call: &Call) -> Result<Reading, Error> {
        let path = &source.path();
        Ok(match source {
            Source::Balancer(_) => Reading::Balancer(self.resource(path, is_expected, call).await?),
            Source::SecurityGroup(_) => Reading::SecurityGroup(self.resource(path, true, call).await?),
            Source::Address(_) => Reading::Address(self.resource(path, is_expected, call).await?),
            Source::Link(_) => Reading::Link(self.resource(path, is_expected, call).await?),
            Source::Subnet(_) => Reading::Subnet(self.document(path, is_expected, call).await?.map(Arc::new)),
            Source::Addresses(group) => {
                // Thousands of nodes may each have a public IP, and none of those can be a Service's.
                let is_on_nic = |address: &PublicIp| {
                    address.properties.user.as_ref().and_then(|user| user.id.parent()?.kind()) == Some(Kind::Interface)
                };
                let (listing, all) = self.list(path, call, |address| !is_on_nic(address)).await?;
                Reading::Addresses(group.clone(), listing, all)
            }
            Source::Links(group) => {
                let (listing, all) = self.list(path, call, |_| true).await?;
                Reading::Links(group.clone(), listing, all)
            }
            Source::Zones(_) => Reading::Zones(self.zones(path, call).await?),
        })
    }

    async fn document<T: DeserializeOwned>(
        &self,
        id: &ResourceId,
        is_expected: bool,
        call: &Call,
    ) -> Result<Option<T>, Error> {
        let find = async || match self.client.find(id, call).await {
            Err(error) if self.lacks_group(id, &error) => Ok(None),
            answer => answer,
        };
        let found = find().await?;
        if found.is_some() || !is_expected {
            return Ok(found);
        }
        sleep(SECOND_LOOK).await;
        find().await
    }

    /// The cluster's own group exists, whatever Azure says: believing otherwise would let Services go with all they have.
    fn lacks_group(&self, id: &ResourceId, error: &Error) -> bool {
        error.missing() == Some(Missing::Group) && id.group().as_ref() != Some(&self.settings.machine_group)
    }

    /// An answer that is not the resource, such as `{}` from a proxy, must not be taken for an empty one and written back.
    async fn resource<P: DeserializeOwned + Default>(
        &self,
        id: &ResourceId,
        is_expected: bool,
        call: &Call,
    ) -> Result<Option<Arc<Resource<P>>>, Error> {
        match self.document::<Resource<P>>(id, is_expected, call).await? {
            Some(resource) if resource.id != *id => {
                Err(Error::Malformed(format!("the answer for {id} does not have its id").into()))
            }
            found => Ok(found.map(Arc::new)),
        }
    }

    async fn list<P: DeserializeOwned + Default>(
        &self,
        path: &ResourceId,
        call: &Call,
        keep: impl Fn(&Resource<P>) -> bool,
    ) -> Result<(Listing, Vec<Resource<P>>), Error> {
        let keep = |resource: Resource<P>| (resource.id.is_within(path) && keep(&resource)).then_some(resource);
        match self.client.list(path, call, keep).await {
            Ok(all) => Ok((Listing::Read, all)),
            Err(error) if self.lacks_group(path, &error) => Ok((Listing::Missing, Vec::new())),
            Err(Error::Forbidden(fault)) => Ok((Listing::Forbidden(fault.to_string()), Vec::new())),
            Err(error) => Err(error),
        }
    }

    /// An identity whose roles are all on resource groups may not read a provider. An address with no zones is redundant
    /// over all of them, so that is no reason to stop.
    async fn zones(&self, path: &ResourceId, call: &Call) -> Result<Vec<String>, Error> {
        let provider: Provider = match self.client.get(path, call).await {
            Err(Error::Forbidden(_)) => Provider::default(),
            answer => answer?,
        };
        let compact = |location: &str| location.replace(' ', "").to_lowercase();
        let machines = provider.resource_types.into_iter().filter(|kind| kind.resource_type == "virtualMachines");
        let here = machines
            .flat_map(|kind| kind.zone_mappings.unwrap_or_default())
            .filter(|mapping| compact(&mapping.location) == compact(self.settings.location.as_str()));
        Ok(here.flat_map(|mapping| mapping.zones.unwrap_or_default()).collect::<BTreeSet<_>>().into_iter().collect())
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
