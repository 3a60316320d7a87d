//! The table about evictions: for how long the simulator's load balancer sends new connections to VMs that have stopped.

use std::{fmt, net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use azure_ccm_arm_sim::{
    EventSource, Mode, Sim, Vm,
    json::{address, children, text},
};
use azure_ccm_tests::{
    Cluster, Program,
    node_managers::{KUBE_PROXY_PORT, NODE_MANAGER_PORT, NodeManagers, use_shared_probe},
    objects::{self, DRAINING_TAINT, NODES, SERVICES},
    until,
};
use futures::{StreamExt, future::try_join_all};
use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use crate::floor::Speed;

const EVICTIONS: usize = 20;
/// More than twice the evictions, since `adminState` takes down no more than half of a pool.
const NODE_COUNT: usize = 50;
const NOTICE: Duration = Duration::from_secs(30);
/// This spreads the evictions evenly over the 5 s between two probes.
const TIME_BETWEEN_NOTICES: Duration = Duration::from_millis(250);
/// How long the last VM is watched after it has stopped. Two probes take up to 15 s to time out.
const AFTERMATH: Duration = Duration::from_secs(17);
/// One cluster's Nodes are tainted before the next one's events begin, so that they do not compete for CPU.
const TIME_BETWEEN_RUNS: Duration = Duration::from_secs(7);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);

const HEADING: &str = "\
| Draining | Seconds of new connections to dead VMs | Most for one VM | Event to taint | Taint to `adminState: Down` | Event to out of rotation |
|---|--:|--:|--:|--:|--:|";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Draining {
    Neither,
    ByProbe,
    ByAdminState,
}

/// One row for each way of draining.
pub(crate) struct Table(Vec<Row>);

struct Row {
    draining: Draining,
    evictions: Vec<Eviction>,
}

/// What has happened to one VM so far.
struct Eviction {
    vm: Vm,
    /// When the event is to be announced.
    due_at: Instant,
    event: Option<Event>,
    tainted_at: Option<Instant>,
    admin_down_at: Option<Instant>,
    /// Since when the VM has been out of rotation.
    out_since: Option<Instant>,
    has_stopped: bool,
    time_in_rotation_while_dead: Duration,
}

struct Event {
    id: String,
    announced_at: Instant,
}

/// A cluster with one Service, and every Node in its rotation.
struct Run {
    draining: Draining,
    vms: Vec<Vm>,
    rule_id: String,
    node_managers: NodeManagers,
    _manager: Program,
    cluster: Cluster,
}

/// The three clusters start one after another, and then run side by side, since they mostly wait.
pub(crate) async fn measure(speed: Speed) -> Result<Table> {
    let mut runs = Vec::new();
    // Announced events make every poll dearer, so the way with the most steps to time goes first.
    for draining in [Draining::ByAdminState, Draining::ByProbe, Draining::Neither] {
        runs.push(Run::start(draining, speed).await?);
    }
    let start_times = (0..).map(|number| Instant::now() + TIME_BETWEEN_RUNS * number);
    let rows = runs.iter_mut().zip(start_times).map(|(run, start_time)| run.evict(start_time));
    let mut rows = try_join_all(rows).await?;
    rows.reverse();
    Ok(Table(rows))
}

impl Run {
    async fn start(draining: Draining, speed: Speed) -> Result<Self> {
        let mut cluster = Cluster::start().await?;
        cluster.sim.configure(|knobs| speed.apply(knobs));
        cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
        cluster.config["enableAdminStateDrain"] = json!(draining == Draining::ByAdminState);
        let probed_port = if draining == Draining::ByProbe { NODE_MANAGER_PORT } else { KUBE_PROXY_PORT };
        use_shared_probe(&mut cluster.config, probed_port);

        let vms = cluster.sim.grow(&cluster.sim.add_scale_set("spot", Mode::Uniform), NODE_COUNT);
        cluster.api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
        cluster.api.create(SERVICES, &objects::service("web", &[])).await?;
        let mut manager = cluster.controller_manager(&[])?;
        // Unless they answer the probes, the node managers of the other VMs would only take CPU from what is measured.
        let managed = if draining == Draining::ByProbe { &vms } else { &vms[..EVICTIONS] };
        let node_managers = NodeManagers::start(&cluster, managed).await?;
        manager
            .outlives(until("the Service is served", async || Ok(cluster.api.address("web").await?.is_some())))
            .await?;

        let load_balancers = cluster.sim.all("loadBalancers");
        let rule = load_balancers.iter().flat_map(|found| children(found, "loadBalancingRules")).next();
        let rule_id = text(&rule.context("the Service has no rule")?["id"]).to_owned();
        let is_full = async || Ok(cluster.sim.members_in_rotation(&rule_id).len() == NODE_COUNT);
        until("all Nodes are in rotation", is_full).await?;
        Ok(Self { draining, vms, rule_id, node_managers, _manager: manager, cluster })
    }

    async fn evict(&mut self, started: Instant) -> Result<Row> {
        sleep_until(started).await;
        let due_times = (1..).map(|number| started + TIME_BETWEEN_NOTICES * number);
        let mut evictions: Vec<_> = self.vms[..EVICTIONS].iter().zip(due_times).map(Eviction::new).collect();
        let ends_at = started + TIME_BETWEEN_NOTICES * EVICTIONS as u32 + NOTICE + AFTERMATH;

        let nodes = watcher(self.cluster.api.typed::<Node>(), Default::default());
        let mut nodes = nodes.default_backoff().applied_objects().boxed();
        let mut samples = interval(SAMPLE_INTERVAL);
        samples.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut sampled_at = started;
        while sampled_at < ends_at {
            tokio::select! {
                Some(Ok(node)) = nodes.next() => note_taint(&node, &mut evictions),
                _ = samples.tick() => {
                    let now = Instant::now();
                    for eviction in &mut evictions {
                        eviction.advance(&self.cluster.sim, &mut self.node_managers);
                    }
                    self.sample(&mut evictions, now - sampled_at)?;
                    sampled_at = now;
                }
            }
        }
        let is_over = evictions.iter().all(|eviction| eviction.has_stopped && eviction.out_since.is_some());
        ensure!(is_over, "{}: a VM still gets new connections {AFTERMATH:?} after its eviction", self.draining);
        Ok(Row { draining: self.draining, evictions })
    }

    /// Notes the state of the load balancer, which stands for the `elapsed` time since the last sample.
    fn sample(&self, evictions: &mut [Eviction], elapsed: Duration) -> Result<()> {
        let now = Instant::now();
        let in_rotation = self.cluster.sim.members_in_rotation(&self.rule_id);
        // A load balancer that sent connections nowhere would send none to dead VMs either.
        let others_serve = self.vms[EVICTIONS..].iter().all(|vm| in_rotation.contains(&vm.addresses[0]));
        ensure!(others_serve, "{}: a VM that is not evicted has left the rotation", self.draining);

        let down = if self.draining == Draining::ByAdminState { self.members_set_down() } else { Vec::new() };
        for eviction in evictions {
            let address = eviction.vm.addresses[0];
            if down.contains(&address) {
                eviction.admin_down_at.get_or_insert(now);
            }
            if !in_rotation.contains(&address) {
                eviction.out_since.get_or_insert(now);
                continue;
            }
            eviction.out_since = None;
            if eviction.has_stopped {
                eviction.time_in_rotation_while_dead += elapsed;
            }
        }
        Ok(())
    }

    fn members_set_down(&self) -> Vec<IpAddr> {
        let load_balancers = self.cluster.sim.all("loadBalancers");
        let pools = load_balancers.iter().flat_map(|found| children(found, "backendAddressPools"));
        let members = pools.flat_map(|pool| children(pool, "loadBalancerBackendAddresses"));
        let down = members.filter(|member| member["properties"]["adminState"] == "Down");
        down.filter_map(|member| address(&member["properties"]["ipAddress"])).collect()
    }
}

fn note_taint(node: &Node, evictions: &mut [Eviction]) {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    if taints.any(|taint| taint.key == DRAINING_TAINT)
        && let Some(eviction) = evictions.iter_mut().find(|eviction| eviction.vm.node_name == node.name_any())
    {
        eviction.tainted_at.get_or_insert_with(Instant::now);
    }
}

impl Eviction {
    fn new((vm, due_at): (&Vm, Instant)) -> Self {
        Self {
            vm: vm.clone(),
            due_at,
            event: None,
            tainted_at: None,
            admin_down_at: None,
            out_since: None,
            has_stopped: false,
            time_in_rotation_while_dead: Duration::ZERO,
        }
    }

    /// Announces the event or stops the VM, if the time for that has come.
    fn advance(&mut self, sim: &Sim, node_managers: &mut NodeManagers) {
        match &self.event {
            None if Instant::now() >= self.due_at => {
                let id = sim.schedule_event("Preempt", EventSource::Platform, &[&self.vm], NOTICE);
                self.event = Some(Event { id, announced_at: Instant::now() });
            }
            Some(event) if !self.has_stopped && event.announced_at.elapsed() >= NOTICE => {
                node_managers.stop(&self.vm);
                sim.evict_vm(&self.vm.id);
                sim.end_event(&event.id);
                self.has_stopped = true;
            }
            _ => {}
        }
    }

    fn since_event(&self, moment: Option<Instant>) -> Option<Duration> {
        Some(moment? - self.event.as_ref()?.announced_at)
    }
}

impl Row {
    fn time_in_rotation_while_dead(&self) -> Duration {
        self.evictions.iter().map(|eviction| eviction.time_in_rotation_while_dead).sum()
    }

    /// The longest of a time over all evictions. `None` if some eviction has no such time.
    fn longest(&self, time: impl Fn(&Eviction) -> Option<Duration>) -> Option<Duration> {
        self.evictions.iter().map(time).collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

impl Table {
    /// Fails if a dead VM got new connections although its Node was being drained.
    pub(crate) fn check(&self) -> Result<()> {
        for row in self.0.iter().filter(|row| row.draining != Draining::Neither) {
            ensure!(row.time_in_rotation_while_dead().is_zero(), "{}: dead VMs got new connections", row.draining);
        }
        Ok(())
    }
}

impl fmt::Display for Draining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Neither => "Neither way",
            Self::ByProbe => "By probe",
            Self::ByAdminState => "By `adminState`",
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADING}")?;
        for row in &self.0 {
            let times = [
                Some(row.time_in_rotation_while_dead()),
                row.longest(|eviction| Some(eviction.time_in_rotation_while_dead)),
                row.longest(|eviction| eviction.since_event(eviction.tainted_at)),
                row.longest(|eviction| Some(eviction.admin_down_at? - eviction.tainted_at?)),
                row.longest(|eviction| eviction.since_event(eviction.out_since)),
            ];
            let cells = times.map(|time| time.map(|time| format!("{:.1}", time.as_secs_f64())).unwrap_or_default());
            writeln!(f, "| {} | {} |", row.draining, cells.join(" | "))?;
        }
        Ok(())
    }
}
