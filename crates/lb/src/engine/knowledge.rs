//! Keeps what has been observed, and knows what has to be read again.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Etag, GroupId, Kind, Resource, ResourceId, network::LoadBalancer};
use azure_ccm_config::Caches;
use tokio::time::Instant;

use super::reading::{Reading, SECOND_LOOK};
use crate::{
    Uid,
    intent::Subject,
    observed::{Listed, Listing, Observed, Source},
    plan::{Step, Urgency},
};

/// How far a list may be behind a GET.
const LIST_LAG: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Knowledge {
    pub(super) observed: Observed,
    /// When lists will show all that was made before this process began.
    caught_up_at: Option<Instant>,
    /// When the last read of each source began.
    read_at: HashMap<Source, Instant>,
    /// Written for these Services, and not read since. Nothing is written to it meanwhile.
    unread: BTreeMap<Source, Vec<Uid>>,
    /// Worth reading again, for these Services if any.
    doubtful: BTreeMap<Source, BTreeSet<Uid>>,
    /// The ETag that each load balancer had when its members were last to be checked, and when that was.
    etags_at_drift: HashMap<ResourceId, (Option<Etag>, Instant)>,
    checking_drift: BTreeSet<ResourceId>,
}

impl Knowledge {
    pub(super) fn new() -> Self {
        Self { caught_up_at: Some(Instant::now() + LIST_LAG), ..Self::default() }
    }
    pub(super) fn read_at(&self, source: &Source) -> Option<Instant> {
        self.read_at.get(source).copied()
    }

    pub(super) fn refresh(&mut self, source: Source, waiter: Option<Uid>) {
        self.doubtful.entry(source).or_default().extend(waiter);
    }

    pub(super) fn written(&mut self, source: Source, causes: Vec<Uid>) {
        self.unread.entry(source).or_default().extend(causes);
    }

    pub(super) fn unread_writes(&self) -> HashMap<ResourceId, Vec<Uid>> {
        self.unread.iter().map(|(source, causes)| (source.path(), causes.clone())).collect()
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = Step> {
        let after_writes = self.unread.iter().map(|(source, causes)| Step::read(source.clone(), causes.clone()));
        let doubts =
            self.doubtful.iter().filter(|(source, _)| !self.unread.contains_key(source)).map(|(source, waiters)| {
                let urgency = if waiters.is_empty() { Urgency::Bulk } else { Urgency::Normal };
                Step { urgency, ..Step::read(source.clone(), waiters.iter().cloned().collect()) }
            });
        after_writes.chain(doubts)
    }

    pub(super) fn is_present(&self, source: &Source) -> bool {
        let observed = &self.observed;
        match source {
            Source::Balancer(id) => matches!(observed.balancers.get(id), Some(Some(_))),
            Source::SecurityGroup(id) => matches!(observed.security_groups.get(id), Some(Some(_))),
            Source::Subnet(id) => matches!(observed.subnets.get(id), Some(Some(_))),
            Source::Address(id) => observed.addresses.get(id).is_some(),
            Source::Link(id) => observed.links.get(id).is_some(),
            Source::Addresses(_) | Source::Links(_) | Source::Zones(_) => false,
        }
    }

    /// Whether the read itself is to wait and ask again after a 404, so that what we hold is kept until then. The config
    /// names the NSG, so it should exist. For what was never seen, a wait would delay its creation: see
    /// [`Observed::unconfirmed`].
    pub(super) fn expects(&self, source: &Source) -> bool {
        matches!(source, Source::SecurityGroup(_)) || self.is_present(source)
    }

    /// Reads a resource again, if we know it. A subnet is read in any case, since it may need mending.
    pub(super) fn suspect(&mut self, id: &ResourceId) {
        if id.kind() == Some(Kind::Subnet) {
            return self.refresh(Source::Subnet(id.clone()), None);
        }
        let sources = [Source::Address(id.clone()), Source::Subnet(id.clone()), Source::Link(id.clone())];
        if let Some(source) = sources.into_iter().find(|source| self.is_present(source)) {
            self.refresh(source, None);
        }
    }

    pub(super) fn suspect_links(&mut self) {
        for group in self.observed.links.groups.keys() {
            self.doubtful.entry(Source::Links(group.clone())).or_default();
        }
    }

    pub(super) fn keep_time(&mut self, now: Instant) {
        self.observed.have_lists_caught_up = self.caught_up_at.is_none_or(|time| time <= now);
    }

    /// What is older than the config's time to live is read again.
    pub(super) fn expire(&mut self, caches: &Caches) {
        for (source, read_at) in &self.read_at {
            let lifetime = match source {
                Source::Balancer(_) => caches.load_balancer,
                Source::SecurityGroup(_) => caches.security_group,
                Source::Addresses(_) => caches.public_ip,
                Source::Links(_) => caches.private_link_service,
                _ => continue,
            };
            if caches.disabled || read_at.elapsed() > lifetime {
                self.doubtful.entry(source.clone()).or_default();
            }
        }
    }

    pub(super) fn look_for_drift(&mut self, subjects: &[Arc<Subject>]) {
        let observed = &mut self.observed;
        observed.addresses.groups.retain(|group, listing| {
            *listing == Listing::Read || subjects.iter().any(|subject| subject.claims.address_group == *group)
        });
        observed.links.groups.retain(|group, listing| {
            *listing == Listing::Read || subjects.iter().any(|subject| subject.claims.link_group == *group)
        });
        observed.subnets.retain(|_, subnet| subnet.is_some());
        observed.unconfirmed.retain(|id, _| {
            observed.balancers.contains_key(id) || matches!(observed.addresses.documents.get(id), Some(None))
        });
        let documents = [
            observed.balancers.keys().cloned().map(Source::Balancer).collect::<Vec<_>>(),
            observed.security_groups.keys().cloned().map(Source::SecurityGroup).collect(),
            observed.subnets.keys().cloned().map(Source::Subnet).collect(),
            observed.addresses.groups.keys().cloned().map(Source::Addresses).collect(),
            observed.links.groups.keys().cloned().map(Source::Links).collect(),
        ];
        let sources: BTreeSet<_> = documents.into_iter().flatten().collect();
        self.doubtful.clear();
        self.checking_drift = observed.balancers.keys().cloned().collect();
        self.read_at.retain(|source, read_at| sources.contains(source) || read_at.elapsed() < 3 * LIST_LAG);
        sources.into_iter().for_each(|source| self.refresh(source, None));
    }

    pub(super) fn deleted(&mut self, source: Source) {
        let reading = match source {
            Source::Balancer(_) => Reading::Balancer(None),
            Source::Link(_) => Reading::Link(None),
            _ => Reading::Address(None),
        };
        self.take_in(source, reading, Instant::now(), true);
    }

    fn weigh_absence(&mut self, source: &Source, reading: &Reading, began: Instant, is_sure: bool) {
        let id = source.path();
        let before = self.observed.balancers.get(&id).map(Option::is_some);
        let was_absent =
            before.or_else(|| self.observed.addresses.documents.get(&id).map(Option::is_some)) == Some(false);
        if !matches!(reading, Reading::Balancer(None) | Reading::Address(None)) || is_sure {
            self.observed.unconfirmed.remove(&id);
        } else if !was_absent || self.unread.contains_key(source) {
            self.observed.unconfirmed.insert(id, Instant::now() + SECOND_LOOK);
        } else if self.observed.unconfirmed.get(&id).is_some_and(|counts_from| *counts_from <= began) {
            self.observed.unconfirmed.remove(&id);
        }
    }

    /// A doubt that arises while a read runs needs another read.
    pub(super) fn began_reading(&mut self, source: &Source) -> BTreeSet<Uid> {
        self.doubtful.remove(source).unwrap_or_default()
    }

    /// `is_sure` says that an absence rests on more than one 404.
    pub(super) fn take_in(&mut self, source: Source, reading: Reading, began: Instant, is_sure: bool) {
        let id = source.path();
        self.weigh_absence(&source, &reading, began, is_sure);
        match reading {
            Reading::Balancer(document) => self.take_in_balancer(id, document),
            Reading::SecurityGroup(document) => drop(self.observed.security_groups.insert(id, document)),
            Reading::Subnet(document) => drop(self.observed.subnets.insert(id, document)),
            Reading::Address(document) => drop(self.observed.addresses.documents.insert(id, document)),
            Reading::Link(document) => drop(self.observed.links.documents.insert(id, document)),
            Reading::Zones(zones) => self.observed.zones = Some(zones),
            Reading::Addresses(group, listing, all) => {
                if self.caught_up_at.is_some_and(|time| began < time) {
                    self.observed.listed_early.insert(group.clone());
                } else {
                    self.observed.listed_early.remove(&group);
                }
                let is_newer = |id: &ResourceId| {
                    self.read_at.get(&Source::Address(id.clone())).is_some_and(|read_at| *read_at + LIST_LAG > began)
                };
                let missed =
                    merge(&mut self.observed.addresses, (group, Kind::PublicIPAddress), listing, all, is_newer);
                missed.into_iter().for_each(|id| self.refresh(Source::Address(id), None));
            }
            Reading::Links(group, listing, all) => {
                let is_newer = |id: &ResourceId| {
                    self.read_at.get(&Source::Link(id.clone())).is_some_and(|read_at| *read_at + LIST_LAG > began)
                };
                let missed = merge(&mut self.observed.links, (group, Kind::PrivateLinkService), listing, all, is_newer);
                missed.into_iter().for_each(|id| self.refresh(Source::Link(id), None));
            }
        }
        self.unread.remove(&source);
        // Those who have doubted it since say so again at the next turn, if they still do.
        if self.doubtful.get(&source).is_some_and(|waiters| !waiters.is_empty()) {
            self.doubtful.remove(&source);
        }
        self.read_at.insert(source, began);
    }

    fn take_in_balancer(&mut self, id: ResourceId, document: Option<Arc<LoadBalancer>>) {
        let pools = |document: Option<&Arc<LoadBalancer>>| -> BTreeSet<_> {
            document
                .iter()
                .flat_map(|document| &document.properties.pools)
                .map(|pool| id.child("backendAddressPools", &pool.name))
                .collect()
        };
        let (before, after) =
            (pools(self.observed.balancers.get(&id).and_then(Option::as_ref)), pools(document.as_ref()));
        let mut unknown: Vec<_> = before.difference(&after).cloned().collect();
        for pool in &unknown {
            self.observed.detached.remove(pool);
            self.observed.made_pools.remove(pool);
        }
        // Every join and leave changes the ETag. While it stands, nobody has touched a member.
        let etag = document.as_ref().and_then(|document| document.etag.clone());
        if self.checking_drift.remove(&id) && self.etags_at_drift.get(&id).is_none_or(|(known, _)| *known != etag) {
            self.etags_at_drift.insert(id.clone(), (etag, Instant::now()));
            unknown.extend(after);
        }
        self.forget_members(&unknown);
        // Leaving a frontend changes an address's ETag, and it is likely to be deleted next.
        let addresses = |document: Option<&Arc<LoadBalancer>>| -> BTreeSet<_> {
            let frontends = document.into_iter().flat_map(|document| &document.properties.frontends);
            frontends.filter_map(|frontend| Some(frontend.properties.public_ip.as_ref()?.id.clone())).collect()
        };
        let attached = addresses(self.observed.balancers.get(&id).and_then(Option::as_ref));
        attached.difference(&addresses(document.as_ref())).for_each(|freed| self.suspect(freed));
        self.observed.balancers.insert(id, document);
    }

    /// What a step says of members may be older than a check for drift that it ran across, so the next check is made in full.
    pub(super) fn members_checked(&mut self, began: Instant) {
        self.etags_at_drift.retain(|_, (_, noted)| *noted <= began);
    }

    pub(super) fn forget_members(&mut self, pools: &[ResourceId]) {
        if !pools.is_empty() {
            self.observed.memberships.retain(|_, known| {
                known.retain(|(pool, _)| !pools.contains(pool));
                !known.is_empty()
            });
        }
    }
}

/// A list adds and updates, but only a GET takes away. Gives what was known and is not listed.
fn merge<P>(
    known: &mut Listed<P>,
    (group, kind): (GroupId, Kind),
    listing: Listing,
    all: Vec<Resource<P>>,
    is_newer: impl Fn(&ResourceId) -> bool,
) -> Vec<ResourceId> {
    let (collection, mut missed) = (group.collection(kind), Vec::new());
    let listed: BTreeSet<_> = all.iter().map(|resource| resource.id.clone()).collect();
    known.documents.retain(|id, document| {
        let is_missed = id.is_within(&collection) && !listed.contains(id) && !is_newer(id);
        if is_missed && document.is_some() && listing == Listing::Read {
            missed.push(id.clone());
        }
        !is_missed || (document.is_some() && listing != Listing::Missing)
    });
    known.documents.extend(
        all.into_iter()
            .filter(|resource| !is_newer(&resource.id))
            .map(|resource| (resource.id.clone(), Some(Arc::new(resource)))),
    );
    known.groups.insert(group, listing);
    missed
}
