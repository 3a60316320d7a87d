//! Reads the table, plans, writes, and again until the plan is empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use azure_ccm_arm::{
    Call, Child, Client, Error, Name, Precondition, Priority, ResourceId, Tagging,
    network::{self, RouteProperties, RouteTable},
};
use tokio::time::{Instant, sleep};

use super::{Nodes, Obstacle, Plan, Route, plan, room::Room};
use crate::Cidrs;

/// Enough to halve any batch down to one route, and to survive a few collisions.
const MAX_WRITES: usize = 32;
/// How long a refusal is believed, at first and at most: locks are lifted, limits raised, and faults mended.
const REFUSAL_MEMORY: (Duration, Duration) = (Duration::from_secs(30), Duration::from_mins(30));

/// The table to keep.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// Its id. It is created if it is missing.
    pub id: ResourceId,
    /// The region to create it in.
    pub location: Name,
    /// The cluster's pod ranges. No route outside them is ever removed for lack of a Node.
    pub cluster: Cidrs,
    /// Its tags.
    pub tagging: Tagging,
    /// How long a reading of it is trusted.
    pub ttl: Duration,
    /// A pause after each write.
    pub pause: Duration,
}

impl Table {
    /// A table with no tags, which is read again after two minutes.
    pub fn new(id: ResourceId, location: Name, cluster: Cidrs) -> Self {
        Self { id, location, cluster, tagging: Tagging::default(), ttl: Duration::from_mins(2), pause: Duration::ZERO }
    }
}

/// How a sync left the table.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Synced {
    /// The Nodes that lack a route, with the reason. All others have theirs.
    pub unrouted: BTreeMap<String, Obstacle>,
    /// The Nodes whose routes were written.
    pub written: BTreeSet<String>,
    /// How many routes were removed.
    pub removed: usize,
}

/// The one writer of a route table.
#[derive(Debug)]
pub struct Writer {
    client: Client,
    table: Table,
    read: Option<(Option<RouteTable>, Instant)>,
    room: Room,
    /// What Azure said, and until when that is believed.
    refusal: Option<(String, Instant)>,
    refusal_memory: Duration,
}

fn summary(route: &network::Route) -> Route {
    let properties = &route.properties;
    let next_hop = properties
        .next_hop
        .as_ref()
        .filter(|_| properties.next_hop_type == azure_ccm_arm::network::NextHopType::VirtualAppliance);
    Route::new(
        route.name.as_str(),
        properties.prefix.as_ref().and_then(|text| text.parse().ok()),
        next_hop.and_then(|text| text.parse().ok()),
    )
}

fn apply(plan: &Plan, routes: &mut Vec<network::Route>) {
    plan.remove.iter().rev().for_each(|position| drop(routes.remove(*position)));
    for (_, route) in &plan.put {
        let position = routes.iter().position(|held| held.name == route.name.as_str()).unwrap_or_else(|| {
            routes.push(Child::new(route.name.as_str(), RouteProperties::default()));
            routes.len() - 1
        });
        let properties = &mut routes[position].properties;
        properties.prefix = route.prefix.map(|prefix| prefix.to_string());
        properties.next_hop = route.next_hop.map(|address| address.to_string());
        properties.next_hop_type = "VirtualAppliance".into();
    }
}

impl Writer {
    /// A writer that has not yet read its table.
    pub fn new(client: Client, table: Table) -> Self {
        Self { client, table, read: None, room: Room::default(), refusal: None, refusal_memory: REFUSAL_MEMORY.0 }
    }

    /// When a sync would try again the routes that Azure has refused.
    pub fn retries_at(&self) -> Option<Instant> {
        self.refusal.as_ref().map(|(_, until)| *until)
    }

    /// Has the next sync read the table.
    pub fn forget(&mut self) {
        self.read = None;
    }

    /// Makes our routes match `nodes`, which must be every Node of the cluster.
    pub async fn sync(&mut self, nodes: &Nodes) -> Result<Synced, Error> {
        if self.refusal.take_if(|(_, until)| *until <= Instant::now()).is_some() {
            (self.room, self.refusal_memory) = (Room::default(), REFUSAL_MEMORY.1.min(self.refusal_memory * 2));
        } else if self.refusal.is_none() {
            self.refusal_memory = REFUSAL_MEMORY.0;
        }
        let mut synced = Synced::default();
        let mut failure = Error::UnknownOutcome("the route table does not keep what is written to it".into());
        for _ in 0..MAX_WRITES {
            let found = self.current().await?;
            let precondition = found.as_ref().map_or(Precondition::Absent, RouteTable::unchanged);
            let exists = found.is_some();
            let mut document =
                found.unwrap_or_else(|| RouteTable { location: self.table.location.clone(), ..Default::default() });
            let size = document.properties.routes.len();
            let plan = self.plan(&document, nodes);
            let needs_repair = document.properties.provisioning_state == azure_ccm_arm::ProvisioningState::Failed;
            let retagged = self.table.tagging.apply(&mut document.tags);
            if plan.is_empty() && !(exists && (retagged || needs_repair)) {
                return Ok(Synced { unrouted: plan.unrouted, ..synced });
            }

            apply(&plan, &mut document.properties.routes);
            let wanted = document.properties.routes.len();
            let names: Vec<_> = plan.put.iter().take(5).map(|(node, _)| node.as_str()).collect();
            let cause =
                format!("{} routes to write ({}), {} to remove", plan.put.len(), names.join(", "), plan.remove.len());
            let call = Call::new(Priority::Normal).because(cause);
            let write = async { self.client.put(&self.table.id, &document, precondition, &call).await?.finish().await };
            match write.await {
                Ok(()) => {
                    if wanted > size {
                        self.room.accepted();
                    }
                    synced.removed += plan.remove.len();
                    synced.written.extend(plan.put.into_iter().map(|(node, _)| node));
                    self.forget();
                    sleep(self.table.pause).await;
                }
                Err(Error::Refused(fault)) if wanted > size && fault.status == 400 => {
                    self.room.refused(size, wanted, plan.put.last().map_or("", |(node, _)| node));
                    self.refusal = Some((fault.to_string(), Instant::now() + self.refusal_memory));
                    failure = Error::Refused(fault);
                }
                Err(error) => {
                    self.forget();
                    if !matches!(error, Error::Changed(_)) {
                        return Err(error);
                    }
                    failure = error;
                }
            }
        }
        Err(failure)
    }

    async fn current(&mut self) -> Result<Option<RouteTable>, Error> {
        if let Some((document, _)) = self.read.as_ref().filter(|(_, at)| at.elapsed() < self.table.ttl) {
            return Ok(document.clone());
        }
        let document = self.client.find::<RouteTable>(&self.table.id, &Call::new(Priority::Normal)).await?;
        if document.as_ref().is_some_and(|table| table.etag.is_none()) {
            return Err(Error::Malformed("the route table has no ETag, so it cannot be written safely".into()));
        }
        self.read = Some((document.clone(), Instant::now()));
        Ok(document)
    }

    fn plan(&self, document: &RouteTable, nodes: &Nodes) -> Plan {
        let routes: Vec<_> = document.properties.routes.iter().map(summary).collect();
        let mut nodes = nodes.clone();
        for name in self.room.set_aside() {
            nodes.entry(name.clone()).and_modify(|node| node.addresses = None);
        }
        let mut plan = plan(&routes, &nodes, &self.table.cluster, self.room.capacity(routes.len()));
        let said = self.refusal.as_ref().map(|(said, _)| said.clone()).unwrap_or_default();
        for (name, obstacle) in &mut plan.unrouted {
            if matches!(obstacle, Obstacle::TableFull { .. }) || self.room.set_aside().any(|aside| aside == name) {
                *obstacle = Obstacle::Refused { routes: routes.len(), said: said.clone() };
            }
        }
        plan
    }
}
