//! The engine's calls to Azure.

mod read;
mod vms;
mod write;

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{Client, Kind, ResourceId};
use azure_ccm_vmset::{Pace, Registry};

pub(super) use self::{
    read::{On404, ReadOptions, Reading, SECOND_LOOK},
    write::{WriteOptions, Written},
};
use crate::{Settings, actual::Query};

/// A call that has waited this long for the budget is planned anew, so that nothing stale is sent.
pub(super) const MAX_QUEUE_WAIT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub(super) struct Azure {
    pub(super) settings: Arc<Settings>,
    pub(super) client: Client,
    pub(super) registry: Registry,
    pub(super) pace: Pace,
}

/// The path of what a query reads, or of the resource that it is about.
pub(super) fn path_of(settings: &Settings, query: &Query) -> ResourceId {
    match query {
        Query::LoadBalancer(lb) | Query::MemberVms(lb) => settings.load_balancer_id(*lb).clone(),
        Query::OtherLoadBalancers => settings.load_balancer_group.collection(Kind::LoadBalancer),
        Query::Nsg => settings.nsg().cloned().unwrap_or_default(),
        Query::Subnet(id) | Query::PublicIp(id) | Query::PrivateLink(id) | Query::PoolReferences(id) => id.clone(),
        Query::PublicIps(group) => group.collection(Kind::PublicIPAddress),
        Query::PrivateLinks(group) => group.collection(Kind::PrivateLinkService),
        Query::Zones => ResourceId::provider(&settings.vm_group.subscription, "Microsoft.Compute"),
        Query::VmAddresses => settings.vm_group.collection(Kind::Interface),
    }
}

/// An id without its subscription, group and provider, for messages.
pub(super) fn short_name(id: &ResourceId) -> &str {
    let in_provider = id.as_str().split_once("/providers/").and_then(|(_, rest)| rest.split_once('/'));
    in_provider.map_or(id.as_str(), |(_, rest)| rest)
}
