//! Carries out one query.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{
    Call, Error, Field, GroupId, Kind, Missing, Name, Resource, ResourceId,
    network::{LoadBalancer, LoadBalancerProperties, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use azure_ccm_vmset::{Freshness, PoolTarget, Read};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tokio::time::{Instant, sleep};

use super::{Azure, path_of};
use crate::{
    actual::{Listing, MemberVms, OtherLoadBalancer, Presence, Query},
    names,
};

/// ARM can answer 404 for a moment about a resource that exists. A second 404 counts after this long.
pub(in crate::executor) const SECOND_LOOK: Duration = Duration::from_secs(5);

/// What a query has found. An expected resource has had its second look already, and `absence` arranges it for any other.
#[derive(Debug)]
pub(in crate::executor) enum Reading {
    LoadBalancer(Presence<LoadBalancer>),
    OtherLoadBalancers(Vec<OtherLoadBalancer>),
    Nsg(Option<Arc<SecurityGroup>>),
    Subnet(Option<Arc<Subnet>>),
    PublicIp(Presence<PublicIp>),
    PublicIps(Listing, Vec<PublicIp>),
    PrivateLink(Presence<PrivateLinkService>),
    PrivateLinks(Listing, Vec<PrivateLinkService>),
    Zones(Vec<String>),
    PoolReferences(Vec<PoolTarget>),
    VmAddresses(HashMap<IpAddr, ResourceId>),
    MemberVms(MemberVms),
}

/// What to make of a 404 for one resource.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::executor) enum On404 {
    /// Little depends on the resource's absence.
    #[default]
    SkipList,
    /// Much depends on the resource's absence, so a 404 counts only if the list of its group agrees.
    CheckList,
    /// The resource was made so lately that its absence from a list would prove nothing. The read is tried again.
    Fail,
}

/// What a read needs to know of the present state.
#[derive(Debug, Default)]
pub(in crate::executor) struct ReadOptions {
    /// The resource should exist. The read itself asks again after a 404, so that what we hold is kept until then.
    pub(in crate::executor) is_expected: bool,
    pub(in crate::executor) on_404: On404,
    /// The resource groups that have VMs of Nodes.
    pub(in crate::executor) vm_groups: BTreeSet<GroupId>,
    /// Resource groups that may have VMs of the cluster too. One that is gone, or that may not be read, is passed over.
    pub(in crate::executor) other_groups: BTreeSet<GroupId>,
    /// The instances that name a pool are listed even if no model does.
    pub(in crate::executor) lists_instances: bool,
    /// The load balancer whose members are asked about.
    pub(in crate::executor) load_balancer: Option<Arc<LoadBalancer>>,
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
    pub(in crate::executor) async fn read(
        self,
        query: Query,
        options: ReadOptions,
        call: Call,
    ) -> Result<Reading, Error> {
        let path = &path_of(&self.settings, &query);
        let ReadOptions { is_expected, on_404, .. } = options;
        let fresh = Read::new(Freshness::Since(Instant::now()), call.priority());
        Ok(match query {
            Query::LoadBalancer(_) => {
                Reading::LoadBalancer(self.checked_resource(path, is_expected, on_404, &call).await?)
            }
            Query::OtherLoadBalancers => Reading::OtherLoadBalancers(self.other_load_balancers(path, &call).await?),
            Query::Nsg => {
                let on_404 = if matches!(on_404, On404::Fail) { On404::Fail } else { On404::CheckList };
                Reading::Nsg(self.checked_resource(path, true, on_404, &call).await?.document().cloned())
            }
            Query::Subnet(_) => Reading::Subnet(self.presence(path, is_expected, &call).await?.document().cloned()),
            Query::PublicIp(_) => Reading::PublicIp(self.checked_resource(path, is_expected, on_404, &call).await?),
            Query::PrivateLink(_) => {
                Reading::PrivateLink(self.checked_resource(path, is_expected, on_404, &call).await?)
            }
            Query::PublicIps(_) => {
                // Thousands of Nodes may each have a public IP, and none of those can be a Service's.
                let is_on_nic = |public_ip: &PublicIp| {
                    let user = public_ip.properties.user.as_ref().and_then(|user| user.id.parent());
                    user.is_some_and(|user| user.kind() == Some(Kind::Interface))
                };
                let (listing, all) =
                    self.list(path, &call, |public_ip| (!is_on_nic(&public_ip)).then_some(public_ip)).await?;
                Reading::PublicIps(listing, all)
            }
            Query::PrivateLinks(_) => {
                let (listing, all) = self.list(path, &call, Some).await?;
                Reading::PrivateLinks(listing, all)
            }
            Query::Zones => Reading::Zones(self.zones(path, &call).await?),
            Query::PoolReferences(_) => Reading::PoolReferences(self.pool_references(path, &options, fresh).await?),
            Query::VmAddresses => Reading::VmAddresses(self.addresses_in_use(options, fresh, &call).await?),
            Query::MemberVms(_) => Reading::MemberVms(self.member_vms(options, fresh).await?),
        })
    }

    async fn presence<T: DeserializeOwned>(
        &self,
        id: &ResourceId,
        is_expected: bool,
        call: &Call,
    ) -> Result<Presence<T>, Error> {
        let find = async || match self.client.find(id, call).await {
            Err(error) if self.lacks_group(id, &error) => Ok(None),
            answer => answer,
        };
        if let Some(document) = find().await? {
            return Ok(Presence::Present(Arc::new(document)));
        }
        if !is_expected {
            return Ok(Presence::SeemsAbsent);
        }
        sleep(SECOND_LOOK).await;
        Ok(find().await?.map_or(Presence::Absent, |document| Presence::Present(Arc::new(document))))
    }

    /// The cluster's own group exists, whatever Azure says: believing otherwise would remove the finalizers of Services
    /// whose resources still exist.
    fn lacks_group(&self, id: &ResourceId, error: &Error) -> bool {
        error.missing() == Some(Missing::Group) && id.group().as_ref() != Some(&self.settings.vm_group)
    }

    /// An answer that is not the resource, such as `{}` from a proxy, must not be taken for an empty one and written back.
    pub(super) async fn resource<P: DeserializeOwned + Field>(
        &self,
        id: &ResourceId,
        is_expected: bool,
        call: &Call,
    ) -> Result<Presence<Resource<P>>, Error> {
        let presence = self.presence::<Resource<P>>(id, is_expected, call).await?;
        if presence.document().is_some_and(|document| document.id != *id) {
            return Err(Error::Malformed(format!("the answer for {id} does not have its id").into()));
        }
        Ok(presence)
    }

    /// Azure can answer 404 for longer than two reads take, and a Service would then lose its finalizer while its
    /// resources still exist. So `on_404` can require that the list of the resource group agrees.
    async fn checked_resource<P: DeserializeOwned + Field>(
        &self,
        id: &ResourceId,
        is_expected: bool,
        on_404: On404,
        call: &Call,
    ) -> Result<Presence<Resource<P>>, Error> {
        let presence = self.resource(id, is_expected, call).await?;
        if presence.document().is_some() {
            return Ok(presence);
        }
        match on_404 {
            On404::SkipList => Ok(presence),
            On404::CheckList => self.require_unlisted(id, call).await.map(|()| presence),
            On404::Fail => Err(Error::Unavailable(format!("it answers 404 for {}, which is new", id.name()).into())),
        }
    }

    /// For a resource that answers 404: fails if the list of its group has it.
    pub(super) async fn require_unlisted(&self, id: &ResourceId, call: &Call) -> Result<(), Error> {
        let Some((group, kind)) = id.group().zip(id.kind()) else { return Ok(()) };
        let is_it = |listed: Resource<Option<IgnoredAny>>| (listed.id == *id).then_some(());
        // A deletion between two pages can make a list skip another resource. Only these kinds are many, and deleted often.
        let lists = if matches!(kind, Kind::PublicIPAddress | Kind::PrivateLinkService) { 2 } else { 1 };
        for _ in 0..lists {
            let (_, listed) = self.list(&group.collection(kind), call, is_it).await?;
            if !listed.is_empty() {
                return Err(Error::Unavailable(format!("it lists {}, and answers 404 for it", id.name()).into()));
            }
        }
        Ok(())
    }

    async fn list<P: DeserializeOwned + Field, T>(
        &self,
        path: &ResourceId,
        call: &Call,
        keep: impl Fn(Resource<P>) -> Option<T>,
    ) -> Result<(Listing, Vec<T>), Error> {
        let keep = |resource: Resource<P>| if resource.id.is_within(path) { keep(resource) } else { None };
        match self.client.list(path, call, keep).await {
            Ok(all) => Ok((Listing::Listed, all)),
            Err(error) if self.lacks_group(path, &error) => Ok((Listing::MissingGroup, Vec::new())),
            Err(Error::Forbidden(fault)) => Ok((Listing::Forbidden(fault.to_string()), Vec::new())),
            Err(error) => Err(error),
        }
    }

    async fn other_load_balancers(&self, path: &ResourceId, call: &Call) -> Result<Vec<OtherLoadBalancer>, Error> {
        let summary = |document: LoadBalancer| {
            let LoadBalancerProperties { rules, pools, .. } = document.properties;
            self.settings.load_balancer_of(&document.id).is_none().then(|| OtherLoadBalancer {
                name: document.name,
                name_prefixes: rules.iter().filter_map(|rule| names::prefix_in(&rule.name)).collect(),
                pools: pools.into_iter().map(|pool| pool.name).collect(),
            })
        };
        Ok(self.list(path, call, summary).await?.1)
    }

    /// An identity whose roles are all on resource groups may not read a provider. An address with no zones is redundant
    /// over all of them, so that is no reason to stop.
    async fn zones(&self, path: &ResourceId, call: &Call) -> Result<Vec<String>, Error> {
        let provider: Provider = match self.client.get(path, call).await {
            Err(Error::Forbidden(_)) => Provider::default(),
            answer => answer?,
        };
        let compact = |location: &str| location.replace(' ', "").to_lowercase();
        let of_vms = provider.resource_types.into_iter().filter(|kind| kind.resource_type == "virtualMachines");
        let mappings = of_vms.flat_map(|kind| kind.zone_mappings.unwrap_or_default());
        let here = mappings.filter(|mapping| compact(&mapping.location) == compact(self.settings.location.as_str()));
        let zones: BTreeSet<_> = here.flat_map(|mapping| mapping.zones.unwrap_or_default()).collect();
        Ok(zones.into_iter().collect())
    }
}
