//! The reads that steps make.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use azure_ccm_arm::{
    Call, Error, GroupId, Kind, Missing, Name, Resource, ResourceId,
    network::{LoadBalancer, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::sleep;

use super::azure::Azure;
use crate::observed::{Listing, Source};

/// ARM can answer 404 for a moment about a resource that exists.
pub(super) const SECOND_LOOK: Duration = Duration::from_secs(5);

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
    pub(super) async fn read(&self, source: &Source, is_expected: bool, call: &Call) -> Result<Reading, Error> {
        let path = &source.path();
        Ok(match source {
            Source::Balancer(_) => Reading::Balancer(self.resource(path, is_expected, call).await?),
            Source::SecurityGroup(_) => Reading::SecurityGroup(self.resource(path, is_expected, call).await?),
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
}
