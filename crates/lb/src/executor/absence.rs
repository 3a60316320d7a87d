//! Decides when a 404 for a load balancer, a public IP or a private link service is believed. ARM gives one now and
//! then for a resource that exists, and a PUT would then overwrite it, or a Service would lose its finalizer while its
//! resources still exist.
//!
//! - Any resource needs two 404s, some seconds apart. One that we expect gets both within one read, so that we keep its document
//!   meanwhile. Any other is [`Presence::SeemsAbsent`] until a second read.
//! - Where much depends on it, the list of its group has to agree.
//! - Lists lag, so no 404 counts for a resource that may have been made within [`LIST_LAG`]: one that we made, and a load
//!   balancer or an NSG that we first saw, so lately. Just after a start, the same goes for a load balancer that there are signs of.
//! - A public IP that a deleted Service was waiting for may have been made just before a start too. That Service does not wait
//!   for the lists: the public IP is looked for once more when they can show it, and the Service's record stays until then.
//! - Until an address is published, only its subnets show an internal load balancer. Just after a start it is made if they do not, and a
//!   Service that may be on it keeps its finalizer until the load balancer has been looked for when the lists can show it.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use azure_ccm_arm::{
    ResourceId,
    network::{Family, LoadBalancer, PublicIp},
};
use tokio::time::Instant;

use super::azure::{On404, SECOND_LOOK};
use crate::{
    actual::{Presence, Query},
    history::ServiceRecord,
    inputs::Inputs,
    names,
    settings::LbId,
    spec::{self, ParsedService},
};

/// How far a list may be behind a GET.
pub(super) const LIST_LAG: Duration = Duration::from_secs(30);
/// How long a creation is remembered if its resource is not read again.
const MAX_UNLISTED: Duration = Duration::from_mins(10);

#[derive(Debug)]
pub(super) struct Absence {
    started: Instant,
    /// For each resource that seems absent, the earliest time at which a second read can confirm that.
    second_looks: HashMap<Query, Instant>,
    /// Resources that a write may have changed since they were last read.
    written: HashSet<Query>,
    /// Resources that may have been made lately, with the time from which lists show them.
    unlisted: HashMap<Query, Instant>,
    /// What an earlier process may have made, and has been looked for only while the lists could not show it yet.
    missed_early: HashSet<Query>,
}

impl Absence {
    pub(super) fn new() -> Self {
        Self {
            started: Instant::now(),
            second_looks: HashMap::new(),
            written: HashSet::new(),
            unlisted: HashMap::new(),
            missed_early: HashSet::new(),
        }
    }

    /// Whether the lists may still lack what an earlier process made.
    pub(super) fn has_just_started(&self) -> bool {
        self.started.elapsed() < LIST_LAG
    }

    /// When the confirming read may start. An earlier read would be no more evidence than the first.
    pub(super) fn earliest_read(&self, query: &Query) -> Option<Instant> {
        self.second_looks.get(query).copied()
    }

    pub(super) fn look_again_after(&mut self, query: &Query, wait: Duration) {
        self.second_looks.insert(query.clone(), Instant::now() + wait);
    }

    /// A write makes an earlier 404 count for nothing.
    pub(super) fn written(&mut self, query: &Query) {
        self.second_looks.remove(query);
        self.written.insert(query.clone());
    }

    /// Whether a resource may have been written since this was last asked.
    pub(super) fn take_written(&mut self, query: &Query) -> bool {
        self.written.remove(query)
    }

    pub(super) fn may_be_made(&mut self, query: &Query) {
        self.unlisted.insert(query.clone(), Instant::now() + LIST_LAG);
    }

    /// An earlier process may have made a load balancer just before it ended, too late for the list to show it.
    pub(super) fn note_signs_of(&mut self, inputs: &Inputs<'_>, lb: LbId) {
        let listed_at = self.started + LIST_LAG;
        let is_unseen = matches!(inputs.azure.load_balancer(lb).presence(), Some(Presence::SeemsAbsent));
        if is_unseen && Instant::now() < listed_at && has_signs_of(inputs, lb) {
            self.unlisted.entry(Query::LoadBalancer(lb)).or_insert(listed_at);
        }
    }

    /// Takes in a read of a public IP that `began` at some time. Gives the time at which it has to be read again, if it has to.
    pub(super) fn note_public_ip(
        &mut self,
        inputs: &Inputs<'_>,
        id: &ResourceId,
        found: &Presence<PublicIp>,
        began: Instant,
    ) -> Option<Instant> {
        let listed_at = self.started + LIST_LAG;
        let query = Query::PublicIp(id.clone());
        if began < listed_at && matches!(found, Presence::SeemsAbsent) && is_awaited_by_deleted_service(inputs, id) {
            self.missed_early.insert(query);
            return Some(listed_at);
        }
        self.missed_early.remove(&query);
        None
    }

    /// Takes in a read of a load balancer that `began` at some time. Gives whether it was found absent too early to be sure.
    pub(super) fn note_load_balancer(
        &mut self,
        inputs: &Inputs<'_>,
        lb: LbId,
        found: &Presence<LoadBalancer>,
        began: Instant,
    ) -> bool {
        let query = Query::LoadBalancer(lb);
        let listed_at = self.started + LIST_LAG;
        let is_deleted_by_us = inputs.azure.load_balancer(lb).exists();
        let is_too_early = began < listed_at
            && lb.internal
            && matches!(found, Presence::Absent)
            && !is_deleted_by_us
            && inputs.services.all().any(|record| record.may_have_unseen_load_balancer(inputs.azure));
        if is_too_early {
            self.second_looks.insert(query.clone(), listed_at);
            self.missed_early.insert(query);
        } else {
            self.missed_early.remove(&query);
        }
        is_too_early
    }

    /// Whether a public IP of a Service is to be looked for once more.
    pub(super) fn may_yet_find_public_ip_of(&self, parsed: &ParsedService) -> bool {
        parsed.managed_ids().any(|(_, ids)| self.missed_early.contains(&Query::PublicIp(ids.to_create[0].clone())))
    }

    pub(super) fn deleted(&mut self, query: &Query) {
        self.unlisted.remove(query);
    }

    pub(super) fn forget_old(&mut self) {
        self.unlisted.retain(|_, listed_at| listed_at.elapsed() < MAX_UNLISTED);
        self.second_looks.retain(|_, due| due.elapsed() < 3 * LIST_LAG);
    }

    /// What the next read is to make of a 404.
    pub(super) fn on_404(&self, inputs: &Inputs<'_>, query: &Query, is_expected: bool) -> On404 {
        let listed_at = self.unlisted.get(query);
        // An earlier process may have made a public IP and its frontend just before it ended.
        let may_be_of_earlier_process = is_attached(inputs, query) && self.has_just_started();
        let is_too_new_for_lists = may_be_of_earlier_process || listed_at.is_some_and(|time| Instant::now() < *time);
        let is_last_look = self.missed_early.contains(query) && !self.has_just_started();
        let is_listed_by_now = is_last_look || (listed_at.is_some() && !is_too_new_for_lists);
        if is_too_new_for_lists && is_expected {
            On404::Fail
        } else if is_expected || is_listed_by_now || may_hide_services(inputs, query) {
            On404::CheckList
        } else {
            On404::SkipList
        }
    }

    /// What a read that began at `began` shows, given what the one `before` it showed.
    pub(super) fn confirm<T>(
        &mut self,
        query: &Query,
        before: Option<&Presence<T>>,
        now: Presence<T>,
        began: Instant,
    ) -> Presence<T> {
        if now.document().is_none()
            && let Some(listed_at) = self.unlisted.get(query)
            && began < *listed_at
        {
            self.second_looks.insert(query.clone(), *listed_at);
            return Presence::SeemsAbsent;
        }
        if self.unlisted.get(query).is_some_and(|listed_at| *listed_at <= began) {
            self.unlisted.remove(query);
        }
        let is_confirmed = match (before, &now) {
            (_, Presence::Present(_) | Presence::Absent) | (Some(Presence::Absent), _) => true,
            (Some(Presence::SeemsAbsent), _) => self.second_looks.get(query).is_none_or(|due| *due <= began),
            (Some(Presence::Present(_)) | None, _) => {
                self.second_looks.insert(query.clone(), Instant::now() + SECOND_LOOK);
                false
            }
        };
        if !is_confirmed {
            return now;
        }
        self.second_looks.remove(query);
        if matches!(now, Presence::SeemsAbsent) { Presence::Absent } else { now }
    }
}

/// Whether we hold a resource's document, or that of a frontend which refers to it.
pub(super) fn is_known(inputs: &Inputs<'_>, query: &Query) -> bool {
    let azure = inputs.azure;
    match query {
        Query::LoadBalancer(lb) => azure.load_balancer(*lb).exists(),
        Query::Nsg => azure.nsg().is_some(),
        Query::PublicIp(id) => azure.public_ips.get(id).is_some() || is_attached(inputs, query),
        Query::PrivateLink(id) => azure.private_links.get(id).is_some(),
        Query::Subnet(id) => azure.subnets.get(id).is_some_and(Option::is_some),
        _ => false,
    }
}

fn is_attached(inputs: &Inputs<'_>, query: &Query) -> bool {
    matches!(query, Query::PublicIp(id) if inputs.azure.frontend_with_public_ip(id).is_some())
}

/// Whether a public IP says that it is on a load balancer, or a Service has published a private address that may be on it.
fn has_signs_of(inputs: &Inputs<'_>, lb: LbId) -> bool {
    let Inputs { azure, services, .. } = inputs;
    if !lb.internal {
        let mut users = azure.public_ips.collection().all().filter_map(|public_ip| public_ip.properties.user.as_ref());
        return users.any(|user| user.id.is_within(&azure.load_balancer(lb).id));
    }
    let mut published = services.all().flat_map(|record| record.parsed.published_frontend_addresses());
    published.any(|address| !spec::is_public(address) && azure.frontend_with_address(address).is_none())
}

/// Whether a Service that is being deleted asks for this public IP, and has no public address of its family.
fn is_awaited_by_deleted_service(inputs: &Inputs<'_>, id: &ResourceId) -> bool {
    let prefix = names::prefix_in_public_ip(&id.name(), &inputs.settings.cluster);
    let record = prefix.and_then(|prefix| inputs.services.with_prefix_starting_with(&prefix));
    let Some(ServiceRecord { parsed, history }) = record else { return false };
    let is_published = |family| {
        let mut published = parsed.published_frontend_addresses();
        published.any(|address| Family::of(address) == family && spec::is_public(address))
    };
    let is_awaited = parsed.managed_ids().any(|(family, ids)| ids.to_create[0] == *id && !is_published(family));
    parsed.is_deleting() && !history.is_new && is_awaited
}

/// Whether a load balancer has answered 404 once, and an earlier process may have put a Service on it.
fn may_hide_services(inputs: &Inputs<'_>, query: &Query) -> bool {
    let Query::LoadBalancer(lb) = query else { return false };
    // Services that are restored from a backup all look new, and only the NSG shows that there were others.
    let is_nsg_unread = inputs.settings.nsg().is_some() && !inputs.azure.is_nsg_read();
    let may_have_nsg_entries = is_nsg_unread || inputs.azure.nsg().is_some_and(|nsg| !nsg.rules().is_empty());
    matches!(inputs.azure.load_balancer(*lb).presence(), Some(Presence::SeemsAbsent))
        && (may_have_nsg_entries || inputs.services.all().any(|record| !record.history.is_new))
}
