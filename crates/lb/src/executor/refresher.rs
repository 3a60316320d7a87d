//! Decides what has to be read again, and turns readings into observations for the planner.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{GroupId, Kind, Resource, ResourceId};
use tokio::time::Instant;

use super::{
    absence::{self, Absence, LIST_LAG},
    azure::Reading,
    vacancy::Vacancy,
};
use crate::{
    actual::{Collection, Listing, Observation, Presence, Query},
    history::ServiceRecord,
    inputs::Inputs,
};

/// However often users force a sync, a resource is read for that at most once in this time.
const FORCED_READ_INTERVAL: Duration = Duration::from_secs(5);
/// What a Service waits on is read again at intervals that double, between these.
const MIN_RECHECK: Duration = Duration::from_secs(2);
const MAX_RECHECK: Duration = Duration::from_mins(1);

#[derive(Debug)]
pub(super) struct Refresher {
    started: Instant,
    /// When the last read of each began.
    read_at: HashMap<Query, Instant>,
    /// What is to be read again, and from when on.
    stale: BTreeMap<Query, Instant>,
    vacancy: Vacancy,
}

impl Refresher {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), read_at: HashMap::new(), stale: BTreeMap::new(), vacancy: Vacancy::default() }
    }

    pub(super) fn stale(&self) -> impl Iterator<Item = (&Query, Instant)> {
        self.stale.iter().map(|(query, due)| (query, *due))
    }

    /// Whether a read is wanted now, as against at some later time.
    pub(super) fn is_stale(&self, query: &Query) -> bool {
        self.stale.get(query).is_some_and(|due| *due <= Instant::now())
    }

    pub(super) fn is_read_since(&self, query: &Query, time: Instant) -> bool {
        self.read_at.get(query).is_some_and(|read_at| *read_at >= time)
    }

    /// When to read again something that has been waited on `since` some time.
    pub(super) fn recheck_at(&self, query: &Query, since: Instant) -> Instant {
        match self.read_at.get(query) {
            Some(read_at) if *read_at >= since => *read_at + (*read_at - since).clamp(MIN_RECHECK, MAX_RECHECK),
            _ => since,
        }
    }

    pub(super) fn invalidate(&mut self, query: Query) {
        self.invalidate_at(query, Instant::now());
    }

    fn invalidate_at(&mut self, query: Query, time: Instant) {
        self.stale.entry(query).and_modify(|due| *due = time.min(*due)).or_insert(time);
    }

    /// What goes stale while a read runs needs another read.
    pub(super) fn began_reading(&mut self, query: &Query) {
        self.stale.remove(query);
    }

    /// Has a Service's resources read again, as users ask by changing any annotation.
    pub(super) fn force(&mut self, inputs: &Inputs<'_>, record: &ServiceRecord) {
        let azure = inputs.azure;
        let with_parts = azure.load_balancers().iter().filter(|index| index.has_parts_of(&record.parsed.name_prefix));
        let mut queries: Vec<_> = with_parts.map(|index| Query::LoadBalancer(index.lb)).collect();
        queries.extend(azure.nsg().map(|_| Query::Nsg));
        queries.extend(record.public_ips(azure).into_iter().map(|public_ip| Query::PublicIp(public_ip.id.clone())));
        if record.parsed.spec.as_ref().is_ok_and(|spec| spec.private_link.is_some()) {
            queries.push(Query::PrivateLinks(record.parsed.refs.private_link_group.clone()));
        }
        for query in queries {
            let allowed_at = self.read_at.get(&query).map(|read_at| *read_at + FORCED_READ_INTERVAL);
            self.invalidate_at(query, allowed_at.unwrap_or_else(Instant::now));
        }
    }

    /// What is older than the config's time to live is read again.
    pub(super) fn expire(&mut self, inputs: &Inputs<'_>) {
        let ttls = inputs.settings.cache_ttls;
        for query in periodic_queries(inputs) {
            let ttl = match query {
                Query::LoadBalancer(_) => ttls.load_balancer,
                Query::Nsg => ttls.nsg,
                Query::PublicIps(_) => ttls.public_ip,
                Query::PrivateLinks(_) => ttls.private_link,
                _ => continue,
            };
            if self.read_at.get(&query).is_some_and(|read_at| read_at.elapsed() > ttl) {
                self.invalidate(query);
            }
        }
    }

    /// Has the load balancers, the NSG, the subnets and the lists read again. Gives what the planner is to forget, and
    /// ask for anew if it still needs it.
    pub(super) fn look_for_drift(&mut self, inputs: &Inputs<'_>) -> Vec<Observation> {
        let Inputs { settings, azure, services, .. } = inputs;
        let mut forgotten = Vec::new();
        let mut periodic: HashSet<_> = periodic_queries(inputs).collect();
        // A group that no Service names is no longer listed, unless it has something that may be an orphan.
        let public_ips = azure.public_ips.collection();
        for (group, listing) in public_ips.listings() {
            let is_named = *group == settings.public_ip_group
                || services.all().any(|record| record.parsed.refs.public_ip_group == *group);
            if !is_named && !listing.is_listed() {
                periodic.remove(&Query::PublicIps(group.clone()));
                forgotten.push(Observation::PublicIps(group.clone(), None));
            }
        }
        for (group, listing) in azure.private_links.listings() {
            let is_named = *group == settings.private_link_group
                || services.all().any(|record| record.parsed.refs.private_link_group == *group);
            if !is_named && !listing.is_listed() {
                periodic.remove(&Query::PrivateLinks(group.clone()));
                forgotten.push(Observation::PrivateLinks(group.clone(), None));
            }
        }
        let forgotten_lists: Vec<_> = periodic_queries(inputs).filter(|query| !periodic.contains(query)).collect();
        if !azure.address_use.is_empty() {
            forgotten.push(Observation::AddressUse(HashMap::new()));
        }
        forgotten.extend(azure.member_vms.keys().map(|lb| Observation::MemberVms(*lb, None)));
        let mut others = azure.other_load_balancers.iter().flatten();
        if others.any(|other| other.name_prefixes.iter().any(|prefix| services.with_prefix(prefix).is_some())) {
            periodic.insert(Query::OtherLoadBalancers);
        }
        self.read_at.retain(|query, read_at| periodic.contains(query) || read_at.elapsed() < 3 * LIST_LAG);
        self.stale.retain(|query, _| !forgotten_lists.contains(query));
        periodic.into_iter().for_each(|query| self.invalidate(query));
        forgotten
    }

    pub(super) fn observations(
        &mut self,
        inputs: &Inputs<'_>,
        absence: &mut Absence,
        query: &Query,
        reading: Reading,
        began: Instant,
    ) -> Vec<Observation> {
        self.read_at.insert(query.clone(), began);
        let azure = inputs.azure;
        let is_written = absence.take_written(query);
        let is_found = matches!(reading, Reading::LoadBalancer(Presence::Present(_)) | Reading::Nsg(Some(_)));
        if is_found && !absence::is_known(inputs, query) {
            absence.may_be_made(query);
        }
        let observation = match (query.clone(), reading) {
            (Query::LoadBalancer(lb), Reading::LoadBalancer(presence)) => {
                let before = if is_written { None } else { azure.load_balancer(lb).presence() };
                absence.note_signs_of(inputs, lb);
                let presence = absence.confirm(query, before, presence, began);
                let may_be_unlisted = absence.note_load_balancer(inputs, lb, &presence, began);
                // A load balancer can be made only once its absence is certain, and a Service should not have to wait for that.
                if let Some(due) = absence.earliest_read(query) {
                    self.invalidate_at(query.clone(), due);
                }
                self.invalidate_freed_public_ips(inputs, lb, &presence);
                Observation::LoadBalancer { lb, presence, may_be_unlisted }
            }
            (Query::PublicIp(id), Reading::PublicIp(presence)) => {
                let before = if is_written { None } else { azure.public_ips.collection().presence(&id) };
                if let Some(due) = absence.note_public_ip(inputs, &id, &presence, began) {
                    self.invalidate_at(query.clone(), due);
                }
                let presence = absence.confirm(query, before, presence, began);
                Observation::PublicIp(id, Some(presence))
            }
            (Query::PrivateLink(id), Reading::PrivateLink(presence)) => Observation::PrivateLink(id, Some(presence)),
            (Query::PublicIps(group), Reading::PublicIps(listing, all)) => {
                let listing = self.mark_if_early(inputs, query, listing, began);
                let list = List { group: &group, kind: Kind::PublicIPAddress, listing: &listing, began };
                let merged = self.merge(inputs, &list, azure.public_ips.collection(), all, Query::PublicIp);
                let mut observations: Vec<_> =
                    merged.into_iter().map(|(id, found)| Observation::PublicIp(id, found)).collect();
                observations.push(Observation::PublicIps(group, Some(listing)));
                return observations;
            }
            (Query::PrivateLinks(group), Reading::PrivateLinks(listing, all)) => {
                let listing = self.mark_if_early(inputs, query, listing, began);
                let list = List { group: &group, kind: Kind::PrivateLinkService, listing: &listing, began };
                let merged = self.merge(inputs, &list, &azure.private_links, all, Query::PrivateLink);
                let mut observations: Vec<_> =
                    merged.into_iter().map(|(id, found)| Observation::PrivateLink(id, found)).collect();
                observations.push(Observation::PrivateLinks(group, Some(listing)));
                return observations;
            }
            (Query::Subnet(id), Reading::Subnet(subnet)) => Observation::Subnet(id, subnet),
            (Query::PoolReferences(pool), Reading::PoolReferences(targets)) => {
                Observation::PoolReferences(pool, Some(targets))
            }
            (Query::MemberVms(lb), Reading::MemberVms(vms)) => Observation::MemberVms(lb, Some(vms)),
            (_, Reading::OtherLoadBalancers(others)) => Observation::OtherLoadBalancers(Some(others)),
            (_, Reading::Nsg(nsg)) => Observation::Nsg(nsg),
            (_, Reading::Zones(zones)) => Observation::Zones(zones),
            (_, Reading::VmAddresses(nics)) => {
                let (verdicts, wait) = self.vacancy.judge(inputs, &nics);
                absence.look_again_after(query, wait);
                Observation::AddressUse(verdicts)
            }
            // A query is answered by a reading of its own kind.
            _ => return Vec::new(),
        };
        vec![observation]
    }

    /// An earlier process may have made a resource just before it ended, which lists do not show yet. Such a list is read again.
    fn mark_if_early(&mut self, inputs: &Inputs<'_>, query: &Query, listing: Listing, began: Instant) -> Listing {
        let may_miss_some =
            began < self.started + LIST_LAG && inputs.services.all().any(|record| !record.history.is_new);
        if listing != Listing::Listed || !may_miss_some {
            return listing;
        }
        self.invalidate_at(query.clone(), self.started + LIST_LAG);
        Listing::ListedEarly
    }

    fn invalidate_freed_public_ips(
        &mut self,
        inputs: &Inputs<'_>,
        lb: crate::settings::LbId,
        now: &Presence<azure_ccm_arm::network::LoadBalancer>,
    ) {
        // Leaving a frontend changes a public IP's ETag, and the public IP is likely to be deleted next.
        let frontends = now.document().into_iter().flat_map(|document| &document.properties.frontends);
        let attached: HashSet<_> =
            frontends.filter_map(|frontend| Some(&frontend.properties.public_ip.as_ref()?.id)).collect();
        let before =
            inputs.azure.load_balancer(lb).frontends().iter().flat_map(|frontend| &frontend.properties.public_ip);
        for freed in
            before.filter(|before| !attached.contains(&before.id) && inputs.azure.public_ips.get(&before.id).is_some())
        {
            self.invalidate(Query::PublicIp(freed.id.clone()));
        }
    }

    /// A list adds and updates, but only a GET takes away, and a list that may be behind a GET does not overrule it.
    fn merge<P>(
        &mut self,
        inputs: &Inputs<'_>,
        list: &List<'_>,
        known: &Collection<Resource<P>>,
        listed: Vec<Resource<P>>,
        query: fn(ResourceId) -> Query,
    ) -> Vec<(ResourceId, Option<Presence<Resource<P>>>)> {
        let is_newer = |id: &ResourceId| {
            let query = query(id.clone());
            inputs.writes.is_writing(&query)
                || self.read_at.get(&query).is_some_and(|read_at| *read_at + LIST_LAG > list.began)
        };
        let collection = list.group.collection(list.kind);
        let listed_ids: BTreeSet<_> = listed.iter().map(|resource| resource.id.clone()).collect();
        let unlisted =
            known.entries().filter(|(id, _)| id.is_within(&collection) && !listed_ids.contains(id) && !is_newer(id));
        let mut changes = Vec::new();
        let mut to_get = Vec::new();
        for (id, presence) in unlisted {
            if presence.document().is_none() || *list.listing == Listing::MissingGroup {
                changes.push((id.clone(), None));
            } else if list.listing.is_listed() {
                to_get.push(query(id.clone()));
            }
        }
        let updates = listed.into_iter().filter(|resource| !is_newer(&resource.id));
        changes.extend(updates.map(|resource| (resource.id.clone(), Some(Presence::Present(Arc::new(resource))))));
        to_get.into_iter().for_each(|query| self.invalidate(query));
        changes
    }
}

/// One list of a resource group.
struct List<'a> {
    group: &'a GroupId,
    kind: Kind,
    listing: &'a Listing,
    began: Instant,
}

/// What is read again every few minutes, once it has been read at all.
fn periodic_queries<'a>(inputs: &Inputs<'a>) -> impl Iterator<Item = Query> + use<'a> {
    let azure = inputs.azure;
    let load_balancers = azure.load_balancers().iter().filter(|index| index.presence().is_some());
    let public_ips = azure.public_ips.collection().listings().map(|(group, _)| Query::PublicIps(group.clone()));
    let private_links = azure.private_links.listings().map(|(group, _)| Query::PrivateLinks(group.clone()));
    let subnets = azure.subnets.iter().filter(|(_, subnet)| subnet.is_some()).map(|(id, _)| Query::Subnet(id.clone()));
    let nsg = azure.is_nsg_read().then_some(Query::Nsg);
    load_balancers
        .map(|index| Query::LoadBalancer(index.lb))
        .chain(nsg)
        .chain(public_ips)
        .chain(private_links)
        .chain(subnets)
}
