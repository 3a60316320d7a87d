//! Reads the table, plans, has the guard check the write and sends it, until the plan is empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use azure_ccm_arm::{
    Call, Cause, Child, Client, Error, Name, Priority, ProvisioningState, ResourceId, Tagging,
    network::{self, NextHopType, RouteProperties, RouteTable},
};
use tokio::time::{Instant, sleep};

use super::{
    ClusterState, Obstacle, Plan, Route,
    absence::{Absence, Confirmation},
    capacity::Capacity,
    guard, plan,
    tags::{TagAttempts, TagChange},
};
use crate::Cidrs;

/// Enough to halve any batch down to one route, and to survive a few collisions with other writers.
const MAX_WRITES_PER_SYNC: usize = 32;
/// Once another writer has got ahead of this many writes, or has undone them, each sync sends one write until the table is right.
const MAX_CONTESTED_WRITES: u32 = 4;

/// The route table to keep, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// The table's id. A missing table is created.
    pub id: ResourceId,
    /// The cluster's region.
    pub location: Name,
    /// `--cluster-cidr`. A route outside these ranges is never removed for lack of a Node.
    pub cluster: Cidrs,
    /// The Nodes' subnet, if the config names one.
    pub subnet: Option<ResourceId>,
    /// The tags that the table should have.
    pub tagging: Tagging,
    /// How long a copy of the table is used before it is read again.
    pub ttl: Duration,
    /// How long to wait after each write.
    pub pause: Duration,
}

impl Table {
    /// A table with no tags, which is read again after two minutes.
    pub fn new(id: ResourceId, location: Name, cluster: Cidrs) -> Self {
        let ttl = Duration::from_mins(2);
        Self { id, location, cluster, subnet: None, tagging: Tagging::default(), ttl, pause: Duration::ZERO }
    }
}

/// How a sync left the table.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Synced {
    /// The Nodes that lack a route, with the reason. All others have theirs.
    pub unrouted: BTreeMap<String, Obstacle>,
    /// The next hops of routes that match no Node and were kept for lack of evidence.
    pub unexplained_next_hops: BTreeSet<IpAddr>,
    /// The Nodes whose routes were written.
    pub written: BTreeSet<String>,
    /// How many routes were removed.
    pub removed: usize,
}

/// Why a sync did not finish. Each is worth another try after a backoff.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SyncError {
    /// A read or a write failed.
    #[error(transparent)]
    Azure(#[from] Error),
    /// The planned write was not sent.
    #[error("a write of the route table was held back, because {0}")]
    Guard(#[from] guard::Refusal),
    /// Azure answers 404, and there is reason to doubt that.
    #[error(
        "Azure answers 404 for the route table, which has existed; it is created again if that lasts for two minutes"
    )]
    TableNotShown,
}

/// The one writer of a route table.
#[derive(Debug)]
pub struct Writer {
    client: Client,
    table: Table,
    cached: Option<(RouteTable, Instant)>,
    absence: Absence,
    capacity: Capacity,
    tag_attempts: TagAttempts,
    unwritten: BTreeSet<String>,
    /// The writes that have collided or been undone since the table was last right.
    contested_writes: u32,
}

impl Writer {
    /// A writer that has not yet read its table.
    pub fn new(client: Client, table: Table) -> Self {
        Self {
            client,
            table,
            cached: None,
            absence: Absence::default(),
            capacity: Capacity::default(),
            tag_attempts: TagAttempts::default(),
            unwritten: BTreeSet::new(),
            contested_writes: 0,
        }
    }

    /// When a sync would try again the routes that Azure has refused.
    pub fn retries_at(&self) -> Option<Instant> {
        self.capacity.retries_at()
    }

    /// After a sync that has failed, the Nodes whose routes it was about to write.
    pub fn unwritten(&self) -> &BTreeSet<String> {
        &self.unwritten
    }

    /// Makes the next sync read the table from Azure.
    pub fn invalidate(&mut self) {
        self.cached = None;
    }

    /// Gives each Node its routes, and removes the routes that are known to be unused.
    pub async fn sync(&mut self, cluster: &ClusterState) -> Result<Synced, SyncError> {
        self.capacity.expire();
        self.unwritten.clear();
        let mut cluster = cluster.clone();
        let mut synced = Synced::default();
        let mut last_error = Error::UnknownOutcome("the route table does not keep what is written to it".into());
        let mut last_written = None;
        for round in 0..MAX_WRITES_PER_SYNC {
            let found = self.read().await?;
            let exists = found.is_some();
            let before =
                found.unwrap_or_else(|| RouteTable { location: self.table.location.clone(), ..Default::default() });
            let tag_change = self.tag_attempts.change(&self.table.tagging, &before.tags);
            cluster.unused_addresses.retain(|unused| !unused.has_expired());
            let plan = self.plan(&before, &cluster);
            // Any write takes a resource out of the state Failed.
            if plan.is_empty() && before.properties.provisioning_state != ProvisioningState::Failed {
                self.contested_writes = 0;
                return Ok(Synced {
                    unrouted: plan.unrouted,
                    unexplained_next_hops: plan.unexplained_next_hops,
                    ..synced
                });
            }
            if !exists
                && let Confirmation::Exists =
                    self.absence.confirm(&self.client, &self.table, cluster.has_had_routes).await?
            {
                continue;
            }

            self.unwritten = plan.put.iter().map(|(node, _)| node.clone()).collect();
            if last_written.take().is_some_and(|written| written == plan) {
                self.contested_writes = self.contested_writes.saturating_add(1);
            }
            if round > 0 && self.contested_writes >= MAX_CONTESTED_WRITES {
                break;
            }
            let mut after = before.clone();
            apply(&plan, &mut after.properties.routes);
            let tag_change = tag_change.filter(|change| self.tag_attempts.is_untried(change));
            let old_size = before.properties.routes.len();
            let new_size = after.properties.routes.len();
            match self.write(&before, after, tag_change.as_ref(), &cluster, cause(&plan)).await {
                Ok(()) => {
                    self.unwritten.clear();
                    if new_size > old_size {
                        self.capacity.record_growth();
                    }
                    for removal in &plan.remove {
                        tracing::info!(route = removal.route(), evidence = %removal.evidence(), "A route is removed");
                    }
                    synced.removed += plan.remove.len();
                    synced.written.extend(plan.put.iter().map(|(node, _)| node.clone()));
                    last_written = Some(plan);
                    sleep(self.table.pause).await;
                }
                // A policy may have denied the tags. The next write leaves them as they are.
                Err(SyncError::Azure(error)) if tag_change.is_some() && is_refusal(&error) => last_error = error,
                Err(SyncError::Azure(Error::Refused(fault))) if new_size > old_size && fault.status == 400 => {
                    let node = plan.put.last().map_or("", |(node, _)| node);
                    self.capacity.record_refusal(old_size, new_size, node, fault.to_string());
                    last_error = Error::Refused(fault);
                }
                Err(SyncError::Azure(error @ Error::Changed(_))) => {
                    self.contested_writes = self.contested_writes.saturating_add(1);
                    last_error = error;
                }
                Err(error) => {
                    self.invalidate();
                    return Err(error);
                }
            }
        }
        Err(last_error.into())
    }

    /// Corrects the table's tags, if they are worth a write of their own. No Node should be made to wait for this.
    pub async fn sync_tags(&mut self) -> Result<(), SyncError> {
        if self.table.tagging == Tagging::default() {
            return Ok(());
        }
        let Some(before) = self.read().await? else { return Ok(()) };
        let Some(change) = self.tag_attempts.change(&self.table.tagging, &before.tags) else { return Ok(()) };
        if !self.tag_attempts.is_worth_a_write(&change) {
            return Ok(());
        }
        self.write(&before, before.clone(), Some(&change), &ClusterState::default(), "set the tags".into()).await
    }

    async fn read(&mut self) -> Result<Option<RouteTable>, Error> {
        if let Some((document, read_at)) = &self.cached
            && read_at.elapsed() < self.table.ttl
        {
            return Ok(Some(document.clone()));
        }
        let Some(document) = self.client.find::<RouteTable>(&self.table.id, &Call::new(Priority::Normal)).await? else {
            self.absence.record_404();
            return Ok(None);
        };
        self.absence.record_present();
        if document.etag.is_none() {
            return Err(Error::Malformed("the route table has no ETag, so it cannot be written safely".into()));
        }
        self.cached = Some((document.clone(), Instant::now()));
        Ok(Some(document))
    }

    /// Every write of the table passes through here, and so through the guard.
    async fn write(
        &mut self,
        before: &RouteTable,
        mut after: RouteTable,
        tag_change: Option<&TagChange>,
        cluster: &ClusterState,
        cause: Cause,
    ) -> Result<(), SyncError> {
        if let Some(change) = tag_change {
            after.tags.clone_from(&change.tags);
        }
        guard::check(before, &after, &self.table, cluster)?;

        let call = Call::new(Priority::Normal).because(cause);
        // A new table has no ETag, so it is created with no precondition, as upstream creates it.
        let outcome = match self.client.replace(&self.table.id, before, &after, before.unchanged(), &call).await {
            Ok(operation) => operation.finish().await,
            Err(error) => Err(error),
        };
        let was_refused = outcome.as_ref().is_err_and(is_refusal);
        if !was_refused {
            self.invalidate();
        }
        if outcome.is_ok() {
            self.absence.record_present();
        }
        if let Some(change) = tag_change
            && (outcome.is_ok() || was_refused)
        {
            self.tag_attempts.record(change);
        }
        Ok(outcome?)
    }

    /// Plans within what Azure has shown that it accepts.
    fn plan(&self, document: &RouteTable, cluster: &ClusterState) -> Plan {
        let routes: Vec<_> = document.properties.routes.iter().map(summarise).collect();
        let mut cluster = cluster.clone();
        for name in self.capacity.skipped_nodes() {
            if let Some(node) = cluster.nodes.get_mut(name) {
                node.addresses = None;
            }
        }
        let mut plan = plan(&routes, &cluster, &self.table.cluster, self.capacity.next_limit(routes.len()));
        for (name, obstacle) in &mut plan.unrouted {
            let is_skipped = self.capacity.skipped_nodes().any(|skipped| skipped == name);
            if is_skipped || matches!(obstacle, Obstacle::TableFull { .. }) {
                *obstacle = Obstacle::Refused { routes: routes.len(), reason: self.capacity.reason().to_owned() };
            }
        }
        plan
    }
}

fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::Refused(_) | Error::Forbidden(_))
}

fn cause(plan: &Plan) -> Cause {
    let action = format!("write {} routes and remove {}", plan.put.len(), plan.remove.len());
    let nodes: BTreeSet<_> = plan.put.iter().map(|(node, _)| node.as_str()).collect();
    Cause::new(action, nodes)
}

fn summarise(route: &network::Route) -> Route {
    let properties = &route.properties;
    let prefix = properties.prefix.as_ref().and_then(|text| text.parse().ok());
    let next_hop = match properties.next_hop_type.known() {
        Some(NextHopType::VirtualAppliance) => properties.next_hop.as_ref().and_then(|text| text.parse().ok()),
        _ => None,
    };
    Route::new(route.name.as_str(), prefix, next_hop)
}

/// Edits the routes in place, so that the fields which the planner does not know are written back.
fn apply(plan: &Plan, routes: &mut Vec<network::Route>) {
    routes.retain(|route| !plan.remove.iter().any(|removal| route.name == removal.route()));
    for (_, wanted) in &plan.put {
        let position = routes.iter().position(|route| route.name == wanted.name.as_str()).unwrap_or_else(|| {
            routes.push(Child::new(wanted.name.as_str(), RouteProperties::default()));
            routes.len() - 1
        });
        let properties = &mut routes[position].properties;
        properties.prefix = wanted.prefix.map(|prefix| prefix.to_string());
        properties.next_hop = wanted.next_hop.map(|address| address.to_string());
        properties.next_hop_type = NextHopType::VirtualAppliance.into();
    }
}
