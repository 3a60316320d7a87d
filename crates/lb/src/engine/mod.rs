//! Runs plans: starts the steps that can start, takes in what they find, and says where each Service stands.

mod azure;
mod holds;
mod inquiry;
mod knowledge;
mod launch;
mod reading;
mod report;
mod results;
mod schedule;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm::{Client, Kind, ResourceId};
use azure_ccm_vmset::{Pace, Pause, PoolTarget, Registry};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub use self::report::{Purpose, Report, Standing, Turn, Written};
use self::{
    azure::{Azure, Found},
    holds::{Holds, Key},
    inquiry::Inquiry,
    knowledge::Knowledge,
    launch::Running,
    schedule::ADDRESSES_AT_ONCE,
};
use crate::{
    Node, Service, Settings, Stage, Uid,
    intent::Subject,
    plan::{self, Endpoints, Facts, Memory},
};

const DRIFT_PERIOD: Duration = Duration::from_mins(5);
/// Steps that began together end together, and one plan serves them all. The wait with few Services, and with 600 or more.
const GATHERING: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(150));
/// The same while public IPs are under way and nothing is urgent.
const BULK_GATHERING: (Duration, Duration) = (Duration::from_millis(150), Duration::from_secs(2));

/// A new status is mostly the echo of our own patch, and changes no plan.
const STATUS_GATHERING: Duration = Duration::from_secs(2);

/// Keeps Azure in step with Services and Nodes. Call [`turn`](Self::turn) after changing an input, and whenever
/// [`wait`](Self::wait) returns. Dropping it abandons the steps that are running, which is safe at any point.
pub struct Engine {
    settings: Arc<Settings>,
    azure: Azure,
    /// Oldest first.
    subjects: Vec<Arc<Subject>>,
    changed_at: HashMap<Uid, Instant>,
    /// A Service has asked for something else since the last turn.
    has_new_requests: bool,
    is_turn_due: bool,
    /// Services that have left Kubernetes without waiting for us.
    vanished: HashSet<Uid>,
    /// By name. Nothing is planned before they are known.
    nodes: Option<Vec<Node>>,
    endpoints: Endpoints,
    next_endpoints: Option<(Instant, Endpoints)>,
    knowledge: Knowledge,
    holds: Holds,
    inquiries: HashMap<Key, Inquiry>,
    /// Each resource has one lane, and each lane one step at a time.
    lanes: HashMap<ResourceId, Running>,
    tasks: JoinSet<(ResourceId, Found)>,
    last_started: HashMap<Key, Instant>,
    /// Joins are held up, and these load balancers have been read since.
    pause: Option<(Pause, HashSet<ResourceId>)>,
    members_at_once: usize,
    awaits_second_look: bool,
    has_urgent_step: bool,
    /// Azure has matched the inputs since they last changed.
    is_settled: bool,
    orphans: BTreeSet<ResourceId>,
    memory: Memory,
    drift_at: Instant,
    wake_at: Instant,
    news: Turn,
    /// When the first thing happened that no plan has seen yet.
    first_news: Option<Instant>,
}

impl Engine {
    /// An engine that knows of no Service and no Node.
    pub fn new(settings: Settings, client: Client, registry: Registry) -> Self {
        let (settings, drift_at) = (Arc::new(settings), Instant::now() + DRIFT_PERIOD);
        Self {
            azure: Azure { settings: Arc::clone(&settings), client, registry, pace: Pace::default() },
            settings,
            subjects: Vec::new(),
            changed_at: HashMap::new(),
            has_new_requests: false,
            is_turn_due: false,
            vanished: HashSet::new(),
            nodes: None,
            endpoints: Endpoints::new(),
            next_endpoints: None,
            knowledge: Knowledge::new(),
            holds: Holds::default(),
            inquiries: HashMap::new(),
            lanes: HashMap::new(),
            tasks: JoinSet::new(),
            last_started: HashMap::new(),
            pause: None,
            members_at_once: 0,
            awaits_second_look: false,
            has_urgent_step: false,
            is_settled: false,
            orphans: BTreeSet::new(),
            memory: Memory::default(),
            drift_at,
            wake_at: drift_at,
            news: Turn::default(),
            first_news: None,
        }
    }

    /// Gives every Service that wants a load balancer or still has our finalizer. One that was given before and is not
    /// now is cleared away. Gives whether that calls for a turn at once; if not, [`wait`](Self::wait) returns in time.
    pub fn set_services(&mut self, services: impl IntoIterator<Item = Arc<Service>>) -> bool {
        let mut known: HashMap<_, _> =
            self.subjects.drain(..).map(|subject| (subject.service.uid.clone(), subject)).collect();
        self.vanished.clear();
        for service in services {
            let before = known.remove(&service.uid);
            self.track(before, service);
        }
        for (uid, subject) in known {
            let leaving = Arc::new(Service { stage: Stage::Leaving, ..Service::clone(&subject.service) });
            self.track(Some(subject), leaving);
            self.vanished.insert(uid);
        }
        self.subjects.sort_by(|a, b| (a.service.created, &a.key, &a.stem).cmp(&(b.service.created, &b.key, &b.stem)));
        self.is_turn_due
    }

    fn track(&mut self, before: Option<Arc<Subject>>, service: Arc<Service>) {
        if let Some(subject) = before.clone().filter(|subject| subject.service == service) {
            return self.subjects.push(subject);
        }
        let is_new_status = |before: &Arc<Subject>| {
            *service == Service { published: service.published.clone(), ..Service::clone(&before.service) }
        };
        let is_same = before.as_ref().is_some_and(is_new_status);
        if is_same {
            self.wake_at = self.wake_at.min(Instant::now() + STATUS_GATHERING);
        } else {
            self.changed_at.insert(service.uid.clone(), Instant::now());
            self.holds.release_service(&service.uid);
            (self.has_new_requests, self.is_settled) = (true, false);
            // While addresses are queueing, a new Service loses nothing by waiting for the next plan.
            let is_new = service.published.is_empty()
                && before.as_ref().is_none_or(|before| before.service.stage == Stage::Unguarded);
            if is_new && self.lanes.len() >= ADDRESSES_AT_ONCE {
                self.first_news.get_or_insert_with(Instant::now);
            } else {
                self.is_turn_due = true;
            }
        }
        let has_changed = before.is_some_and(|before| before.has_changed || !is_same);
        self.subjects.push(Arc::new(Subject::new(&self.settings, service, has_changed)));
    }

    /// Gives every Node. The list must be whole: addresses that are not in it leave the pools.
    pub fn set_nodes(&mut self, mut nodes: Vec<Node>) {
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let before = self.nodes.take().unwrap_or_default();
        let is_same = |old: &&Node| {
            nodes.binary_search_by(|node| node.name.cmp(&old.name)).is_ok_and(|at| {
                let node = &nodes[at];
                (&node.uid, &node.machine, node.by_nic) == (&old.uid, &old.machine, old.by_nic)
                    && (old.addresses.is_empty() || node.addresses == old.addresses)
            })
        };
        // A VM that is made anew under its old name has a new NIC.
        for machine in before.iter().filter(|old| !is_same(old)).filter_map(|old| old.machine.found()) {
            let target = PoolTarget::Machine(machine.clone());
            self.knowledge.observed.memberships.remove(&target);
            self.holds.release_member(&target);
        }
        if before != nodes {
            self.is_settled = false;
            self.holds.release_pools();
        }
        self.nodes = Some(nodes);
    }

    /// Says that a Node has become Ready. If its VM could not join a pool while it was stopped, it is tried again at once.
    /// Gives whether that calls for a turn.
    pub fn node_recovered(&mut self, node: &Node) -> bool {
        node.machine.found().is_some_and(|machine| self.holds.release_member(&PoolTarget::Machine(machine.clone())))
    }

    /// Gives, for each Local Service by `namespace/name`, the Nodes that its endpoints are on. A Service's first Nodes count
    /// at once; other changes are gathered for `loadBalancerBackendPoolUpdateIntervalInSeconds`. It calls for no turn:
    /// [`wait`](Self::wait) returns when a change is due.
    pub fn set_endpoints(&mut self, endpoints: HashMap<String, BTreeSet<Arc<str>>>) {
        for (key, nodes) in &endpoints {
            if self.endpoints.get(key).is_none_or(BTreeSet::is_empty) {
                if !nodes.is_empty() {
                    (self.is_settled, self.wake_at) = (false, Instant::now());
                }
                self.endpoints.insert(key.clone(), nodes.clone());
            }
        }
        let due = self
            .next_endpoints
            .take()
            .map_or_else(|| Instant::now() + self.settings.options.pool_update_interval, |(due, _)| due);
        if endpoints != self.endpoints {
            (self.next_endpoints, self.wake_at) = (Some((due, endpoints)), self.wake_at.min(due));
        }
    }

    /// Waits until a step has ended or something is due. It loses nothing if it is cancelled.
    pub async fn wait(&mut self) {
        loop {
            let due = self.first_news.map(|first| first + self.gathering());
            tokio::select! {
                Some(ended) = self.tasks.join_next() => self.take_in(ended),
                () = sleep_until(due.unwrap_or(self.wake_at)) => return,
            }
        }
    }

    /// Public IPs end one by one, and a plan for each would cost the square of their number. Waiting for more of them also
    /// makes the next write of the load balancer serve more Services.
    fn gathering(&self) -> Duration {
        let is_bulk = !self.has_urgent_step && self.lanes.keys().any(|lane| lane.kind() == Some(Kind::PublicIPAddress));
        let (least, most) = BULK_GATHERING;
        let share = (self.subjects.len() as f64 / 600.0).min(1.0);
        match self.lanes.len() {
            0 => Duration::ZERO,
            _ if is_bulk => least + (most - least).mul_f64(share * share),
            _ => GATHERING.0 + (GATHERING.1 - GATHERING.0).mul_f64(share),
        }
    }

    /// What looks like a Service's, and matches none.
    pub fn orphans(&self) -> impl Iterator<Item = &ResourceId> {
        self.orphans.iter()
    }

    /// Whether no step is running.
    pub fn is_idle(&self) -> bool {
        self.lanes.is_empty() && !self.awaits_second_look
    }

    /// Plans, and starts the steps that can start now.
    pub fn turn(&mut self) -> Turn {
        while let Some(ended) = self.tasks.try_join_next() {
            self.take_in(ended);
        }
        (self.first_news, self.is_turn_due) = (None, false);
        self.keep_time();
        let Some(nodes) = &self.nodes else { return Turn::default() };
        let mut writing = self.knowledge.unread_writes();
        writing.extend(
            self.lanes
                .iter()
                .filter(|(_, running)| running.is_write())
                .map(|(lane, running)| (lane.clone(), running.causes.clone())),
        );
        let (settings, observed) = (&*self.settings, &self.knowledge.observed);
        let plan = plan::plan(Facts {
            settings,
            subjects: &self.subjects,
            nodes,
            endpoints: &self.endpoints,
            observed,
            writing: &writing,
            memory: &self.memory,
        });
        for orphan in plan.orphans.difference(&self.orphans) {
            tracing::warn!(resource = %orphan, "This looks like a Service's, and no Service matches it; it is left alone");
        }
        (self.orphans, self.memory) = (plan.orphans, plan.memory);
        let outcomes = self.weigh_doubts(plan.outcomes);
        let failures = self.start(plan.steps);
        self.conclude(outcomes, failures)
    }

    fn keep_time(&mut self) {
        let now = Instant::now();
        if let Some((_, endpoints)) = self.next_endpoints.take_if(|(due, _)| *due <= now) {
            (self.endpoints, self.is_settled) = (endpoints, false);
            self.holds.release_pools();
        }
        if self.drift_at <= now {
            self.drift_at = now + DRIFT_PERIOD;
            self.last_started.clear();
            if self.subjects.is_empty() && self.is_idle() {
                self.knowledge = Knowledge::default();
            }
            self.knowledge.look_for_drift(&self.subjects);
        }
        self.knowledge.keep_time(now);
        if std::mem::take(&mut self.has_new_requests) {
            self.knowledge.expire(&self.settings.caches);
        }
        self.wake_at = self.next_endpoints.as_ref().map_or(self.drift_at, |(due, _)| self.drift_at.min(*due));
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("services", &self.subjects.len())
            .field("running", &self.lanes.len())
            .finish_non_exhaustive()
    }
}
