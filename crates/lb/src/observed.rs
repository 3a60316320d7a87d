//! What has been read from Azure.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use azure_ccm_arm::{
    GroupId, Kind, Resource, ResourceId,
    network::{LoadBalancer, PrivateLinkProperties, PublicIpProperties, SecurityGroup, Subnet},
};
use azure_ccm_vmset::PoolTarget;
use tokio::time::Instant;

/// Something that one request, or one list, reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Source {
    Balancer(ResourceId),
    SecurityGroup(ResourceId),
    Subnet(ResourceId),
    Address(ResourceId),
    Addresses(GroupId),
    Link(ResourceId),
    Links(GroupId),
    /// The region's availability zones, from the compute provider of this id.
    Zones(ResourceId),
}

impl Source {
    pub(crate) fn path(&self) -> ResourceId {
        match self {
            Self::Addresses(group) => group.collection(Kind::PublicIPAddress),
            Self::Links(group) => group.collection(Kind::PrivateLinkService),
            Self::Balancer(id)
            | Self::SecurityGroup(id)
            | Self::Subnet(id)
            | Self::Address(id)
            | Self::Link(id)
            | Self::Zones(id) => id.clone(),
        }
    }
}

/// Documents by id. No entry means not read; `None` means that Azure has none.
pub(crate) type Documents<T> = BTreeMap<ResourceId, Option<Arc<T>>>;

#[derive(Debug, Default)]
pub(crate) struct Observed {
    pub(crate) balancers: Documents<LoadBalancer>,
    pub(crate) security_groups: Documents<SecurityGroup>,
    pub(crate) subnets: Documents<Subnet>,
    pub(crate) addresses: Listed<PublicIpProperties>,
    pub(crate) links: Listed<PrivateLinkProperties>,
    pub(crate) zones: Option<Vec<String>>,
    /// Load balancers and addresses that one 404 alone says are absent, and when a second would count. That is enough to
    /// make one, which is conditional, but not to let a Service go or to move it.
    pub(crate) unconfirmed: HashMap<ResourceId, Instant>,
    /// Groups whose addresses were listed so soon after the start that those which an earlier process made may be missing.
    pub(crate) listed_early: HashSet<GroupId>,
    /// A list that began now would show those.
    pub(crate) have_lists_caught_up: bool,
    /// Whether a target was last left in a pool or out of it. A pool names NICs, not VMs, and no models at all.
    pub(crate) memberships: HashMap<PoolTarget, Vec<(ResourceId, bool)>>,
    /// Whether a pool is known to be named by no model and no NIC.
    pub(crate) detached: HashMap<ResourceId, bool>,
    /// Pools that this process made, and therefore fills even where pools are preconfigured.
    pub(crate) made_pools: HashSet<ResourceId>,
}

/// Resources of one kind, in the groups that have been listed.
#[derive(Debug, Default)]
pub(crate) struct Listed<P> {
    pub(crate) groups: HashMap<GroupId, Listing>,
    pub(crate) documents: Documents<Resource<P>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Listing {
    Read,
    Missing,
    Forbidden(String),
}

impl<P> Listed<P> {
    pub(crate) fn get(&self, id: &ResourceId) -> Option<&Resource<P>> {
        self.documents.get(id)?.as_deref()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Resource<P>> {
        self.documents.values().filter_map(Option::as_deref)
    }
}

impl Observed {
    pub(crate) fn membership(&self, target: &PoolTarget, pool: &ResourceId) -> Option<bool> {
        self.memberships.get(target)?.iter().find(|(known, _)| known == pool).map(|(_, is_in)| *is_in)
    }
}
