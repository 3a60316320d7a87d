//! A cluster: plays Kubernetes' part for an engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use azure_ccm_arm_sim::{GROUP, LOCATION, Mode, SUBSCRIPTION, Sim, Vm};
use azure_ccm_config::Config;
use azure_ccm_inventory::Policy;
use azure_ccm_lb::{
    Engine, Lookup, Node, NodeFlags, OrphanGroup, Progress, PruneError, Reported, Service, ServiceStatus, Settings,
    Stage, Uid, VmSetRef,
};
use azure_ccm_vmset::{Registry, VmSet, conformance};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::{azure, state};

pub const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Labels that stand for a Node's taints and conditions.
pub const DRAINING: &str = "draining";
pub const DEPARTING: &str = "departing";
pub const NOT_READY: &str = "not-ready";

pub struct World {
    pub sim: Sim,
    /// `--cluster-name`, from the next restart on.
    pub cluster: &'static str,
    pub services: BTreeMap<String, Service>,
    pub machines: Vec<Machine>,
    pub endpoints: BTreeMap<String, BTreeSet<Arc<str>>>,
    /// Every write, in words.
    pub log: Vec<String>,
    pub node_failures: Vec<(Arc<str>, String)>,
    pub orphans: usize,
    pub repairs: usize,
    /// The names of the public IPs that were reported as retained.
    pub retained: Vec<String>,
    pub can_patch_nodes: bool,
    /// What was in Azure when the first Service was given.
    before: Option<String>,
    given_services: BTreeSet<Uid>,
    given_nodes: BTreeSet<String>,
    config: Value,
    settings: Settings,
    engine: Engine,
    made: i64,
    began: Instant,
}

pub struct Machine {
    pub vm: Vm,
    pub set: Option<String>,
    pub labels: BTreeMap<&'static str, &'static str>,
    pub uid: u32,
    pub drain_record: Option<String>,
}

pub fn by_ip() -> Value {
    json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"})
}

fn start(sim: &Sim, cluster: &str, extra: &Value) -> (Settings, Engine) {
    let mut config = json!({
        "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION, "useManagedIdentityExtension": true,
        "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg",
    });
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let config = Config::parse("test", config.to_string().as_bytes(), &|_| None).unwrap().config;
    let inventory = conformance::inventory(sim);
    let policy = Policy::ttl(Duration::from_mins(10));
    let kinds: Vec<Arc<dyn VmSet>> = vec![
        Arc::new(azure_ccm_vmset_uniform::Uniform::new(inventory.clone(), 1)),
        Arc::new(azure_ccm_vmset_flex::Flex::new(inventory.clone(), policy)),
        Arc::new(azure_ccm_vmset_standard::Standard::new(inventory.clone(), policy)),
    ];
    let settings = Settings::new(&config, cluster);
    (settings.clone(), Engine::new(settings, inventory.client().clone(), Registry::new(inventory, kinds)))
}

impl World {
    /// With no machines.
    pub fn empty(config: Value) -> Self {
        Self::in_azure(Sim::new(), "kubernetes", config)
    }

    /// A cluster with no machines, in an Azure that other clusters may use too.
    pub fn in_azure(sim: Sim, cluster: &'static str, config: Value) -> Self {
        let (settings, engine) = start(&sim, cluster, &config);
        Self {
            sim,
            cluster,
            services: BTreeMap::new(),
            machines: Vec::new(),
            endpoints: BTreeMap::new(),
            log: Vec::new(),
            node_failures: Vec::new(),
            orphans: 0,
            repairs: 0,
            retained: Vec::new(),
            can_patch_nodes: true,
            before: None,
            given_services: BTreeSet::new(),
            given_nodes: BTreeSet::new(),
            config,
            settings,
            engine,
            made: 0,
            began: Instant::now(),
        }
    }

    /// With a scale set `set` of two machines.
    pub fn new(config: Value) -> Self {
        let mut world = Self::empty(config);
        world.add_set("set", Mode::Uniform, 2);
        world
    }

    /// With IP-based pools, and a scale set `set` of machines that have both families.
    pub fn dual_stack(count: usize) -> Self {
        let mut world = Self::empty(by_ip());
        world.sim.configure(|knobs| knobs.dual_stack = true);
        world.add_set("set", Mode::Uniform, count);
        world
    }

    pub fn add_set(&mut self, name: &str, mode: Mode, count: usize) -> String {
        let set = self.sim.add_scale_set(name, mode);
        self.grow(&set, count);
        set
    }

    pub fn grow(&mut self, set: &str, count: usize) {
        self.sim.grow(set, count).into_iter().for_each(|vm| self.register(vm, Some(set)));
    }

    pub fn register(&mut self, vm: Vm, set: Option<&str>) {
        self.machines.push(Machine {
            vm,
            set: set.map(Into::into),
            labels: BTreeMap::new(),
            uid: 0,
            drain_record: None,
        });
    }

    pub fn add(&mut self, mut service: Service) {
        self.made += 1;
        service.created = self.made;
        self.services.insert(service.name.clone(), service);
    }

    pub fn get(&mut self, name: &str) -> &mut Service {
        self.services.get_mut(name).unwrap()
    }

    pub fn delete(&mut self, name: &str) {
        self.get(name).stage = Stage::Deleting;
    }

    pub fn delete_all(&mut self) {
        self.services.values_mut().for_each(|service| service.stage = Stage::Deleting);
    }

    /// Kills the process, with whatever it is doing, and starts another.
    pub fn restart(&mut self) {
        self.write_conditions();
        (self.settings, self.engine) = start(&self.sim, self.cluster, &self.config);
        self.given_services.clear();
        self.given_nodes.clear();
    }

    /// Only a new process makes use of conditions, so they are written just before one starts.
    fn write_conditions(&mut self) {
        for status in self.engine.statuses() {
            let service = self.services.get_mut(&status.service.name);
            let Some(service) = service.filter(|service| service.uid == status.service.uid) else { continue };
            service.reported.clone_from(&status.to_report);
        }
    }

    pub fn reconfigure(&mut self, config: Value) {
        self.config = config;
        self.restart();
    }

    pub fn address(&self, name: &str) -> IpAddr {
        *self.services[name]
            .published
            .first()
            .unwrap_or_else(|| panic!("{name} is not served: {:?}", self.failure(name)))
    }

    pub fn status(&self, name: &str) -> Option<&ServiceStatus> {
        let uid = &self.services.get(name)?.uid;
        self.engine.statuses().find(|status| status.service.uid == *uid)
    }

    pub fn failure(&self, name: &str) -> Option<String> {
        self.status(name)?.failure.as_ref().map(ToString::to_string)
    }

    pub fn warnings(&self, name: &str) -> Vec<String> {
        self.status(name).unwrap().warnings.iter().map(|warning| format!("{}: {warning}", warning.reason())).collect()
    }

    #[track_caller]
    pub fn assert_fails(&self, name: &str, words: &str) {
        assert!(
            self.failure(name).is_some_and(|failure| failure.contains(words)),
            "{name}: {:?} lacks {words:?}",
            self.failure(name)
        );
    }

    pub fn is_served(&self, name: &str) -> bool {
        let is_served =
            |status: &ServiceStatus| matches!(status.progress, Progress::Served(_)) && status.failure.is_none();
        let is_reported = self.status(name).is_some_and(is_served);
        is_reported && self.is_reachable(name)
    }

    pub fn is_reachable(&self, name: &str) -> bool {
        self.reaches(name, &self.services[name].published)
    }

    fn reaches(&self, name: &str, addresses: &[IpAddr]) -> bool {
        let is_member = |node: &Arc<str>| {
            self.machines
                .iter()
                .any(|machine| *machine.vm.node_name == **node && !machine.labels.contains_key(EXCLUDED))
        };
        let has_endpoints = self.endpoints.get(name).is_some_and(|nodes| nodes.iter().any(is_member));
        azure::reaches(&self.sim, &self.services[name], addresses, has_endpoints)
    }

    #[track_caller]
    pub fn assert_served(&self, names: &[&str]) {
        for name in names {
            assert!(self.is_served(name), "{name}: {:?}\n{}", self.failure(name), self.state());
        }
    }

    pub fn state(&self) -> String {
        state::describe(&self.sim, &self.machines, self.services.keys())
    }

    /// Whether the description of Azure's state has these words.
    pub fn has(&self, words: &str) -> bool {
        self.state().contains(words)
    }

    pub fn rule_count(&self) -> usize {
        self.state().lines().filter(|line| line.contains(" rule ")).count()
    }

    /// The writes that Azure has been sent since this was last called.
    pub fn writes(&self) -> Vec<String> {
        self.sim.take_calls().iter().filter(|call| call.is_write()).map(|call| call.kind()).collect()
    }

    pub fn addresses_of(&self, which: impl IntoIterator<Item = usize>) -> Vec<IpAddr> {
        let all: BTreeSet<_> = which.into_iter().map(|at| self.machines[at].vm.addresses[0]).collect();
        all.into_iter().collect()
    }

    /// As in the controller manager, the sets of Nodes are looked up only if the engine needs them.
    fn nodes(&self) -> Vec<Node> {
        let mut nodes: Vec<_> = self.machines.iter().map(|machine| self.node(machine)).collect();
        if !Node::need_sets(&self.settings, nodes.iter()) {
            nodes.iter_mut().for_each(|node| node.set = Lookup::Pending);
        }
        nodes
    }

    fn node(&self, machine: &Machine) -> Node {
        let label = |key: &str| machine.labels.get(key).copied();
        let mut node = Node::new(
            &self.settings,
            machine.vm.node_name.as_str().into(),
            machine.uid.to_string().into(),
            NodeFlags {
                is_excluded: machine.labels.get(EXCLUDED).is_some_and(|value| *value != "false"),
                is_departing: machine.labels.contains_key(DEPARTING),
                is_draining: machine.labels.contains_key(DRAINING),
                is_ready: !machine.labels.contains_key(NOT_READY),
                ..NodeFlags::default()
            },
            label,
        );
        node.set_drain_record(machine.drain_record.as_deref().unwrap_or_default());
        node.addresses = machine.vm.addresses.clone();
        node.machine = Lookup::Found(machine.vm.provider_id().parse().unwrap());
        node.set = machine.set.as_ref().map_or(Lookup::Nothing, |set| {
            Lookup::Found(VmSetRef::new(set.parse().unwrap(), set.contains("ScaleSets")))
        });
        node
    }

    pub fn recover(&mut self, machine: usize) {
        self.engine.node_recovered(&self.machines[machine].vm.node_name);
    }

    /// A Service that is no longer in `services` is reported as deleted.
    fn give_services(&mut self) {
        let now: BTreeSet<_> = self.services.values().map(|service| service.uid.clone()).collect();
        for gone in self.given_services.difference(&now) {
            self.engine.delete_service(gone);
        }
        for service in self.services.values() {
            self.engine.apply_service(Arc::new(service.clone()));
        }
        self.given_services = now;
    }

    /// Takes a Service out as a restore of the cluster would: its deletion is not seen.
    pub fn lose(&mut self, name: &str) -> Service {
        let service = self.services.remove(name).unwrap();
        self.given_services.remove(&service.uid);
        self.engine.forget_service(&service.uid);
        service
    }

    /// Takes a Node out as a new list does that lacks it: its deletion is not seen, and its VM lives on.
    pub fn lose_node(&mut self, machine: usize) -> Vm {
        let vm = self.machines.remove(machine).vm;
        self.given_nodes.remove(&vm.node_name);
        self.engine.forget_node(&vm.node_name);
        vm
    }

    /// Has a Service come back from a backup, with a new UID and no status.
    pub fn restore(&mut self, name: &str) -> &mut Service {
        let mut restored = self.lose(name);
        restored.uid = "0badcafe-0000-4000-8000-000000000001".into();
        restored.published.clear();
        restored.reported = Reported::default();
        self.add(restored);
        self.get(name)
    }

    fn give_nodes(&mut self) {
        let now: BTreeSet<_> = self.machines.iter().map(|machine| machine.vm.node_name.clone()).collect();
        for gone in self.given_nodes.difference(&now) {
            self.engine.delete_node(gone);
        }
        for node in self.nodes() {
            self.engine.apply_node(node);
        }
        self.given_nodes = now;
    }

    fn give_endpoints(&mut self) {
        for name in self.services.keys() {
            let nodes = self.endpoints.get(name).cloned().unwrap_or_default();
            self.engine.set_endpoints(&format!("default/{name}"), nodes.clone());
            self.engine.set_ready_endpoints(&format!("default/{name}"), nodes);
        }
    }

    /// Reconciles once, and writes statuses and finalizers as the controller would.
    fn reconcile(&mut self) {
        let result = self.engine.reconcile();
        assert!(result.guard_refusals.is_empty(), "{:#?}\n{}", result.guard_refusals, self.state());
        for status in &result.changed {
            let name = &status.service.name;
            let Some(service) = self.services.get(name).filter(|service| service.uid == status.service.uid) else {
                continue;
            };
            match &status.progress {
                Progress::Served(addresses) if *addresses != service.published => {
                    assert!(self.reaches(name, addresses), "{name} is published too early:\n{}", self.state());
                    self.get(name).published.clone_from(addresses);
                    self.engine.apply_service(Arc::new(self.services[name].clone()));
                }
                Progress::Cleared => {
                    self.services.remove(name);
                    self.given_services.remove(&status.service.uid);
                    self.engine.delete_service(&status.service.uid);
                }
                _ => {}
            }
        }
        for write in &result.writes {
            self.log.push(format!("{}{}", write.cause, if write.has_failed { " (failed)" } else { "" }));
            // A test that fails shows what it has printed.
            println!("{:6.1} s: {}", self.began.elapsed().as_secs_f64(), self.log[self.log.len() - 1]);
            self.repairs += usize::from(write.is_repair && !write.has_failed);
        }
        self.node_failures
            .extend(result.node_failures.iter().map(|failed| (Arc::clone(&failed.node), failed.failure.to_string())));
        self.orphans = self.engine.orphans().len();
        self.retained.extend(result.retained.iter().map(|retained| retained.id.name().to_string()));
        if self.can_patch_nodes && !self.engine.drains().is_empty() {
            for machine in &mut self.machines {
                if let Some(drain) = self.engine.drains().get(machine.vm.node_name.as_str()) {
                    machine.drain_record = drain.record();
                }
            }
            self.give_nodes();
        }
    }

    /// Runs until `is_enough` after a reconcile, or for `time`. Gives how long it ran.
    pub async fn run_until(&mut self, time: Duration, mut is_enough: impl FnMut(&Self) -> bool) -> Duration {
        let began = Instant::now();
        if self.before.is_none() {
            self.before = Some(state::describe(&self.sim, &self.machines, [].iter()));
        }
        self.give_nodes();
        self.give_services();
        self.give_endpoints();
        loop {
            self.reconcile();
            if is_enough(self) || timeout_at(began + time, self.engine.wait()).await.is_err() {
                return began.elapsed();
            }
        }
    }

    pub async fn run(&mut self, seconds: u64) {
        self.run_until(Duration::from_secs(seconds), |_| false).await;
    }

    /// Runs in small steps until `is_reached`, which may be in the middle of a write.
    pub async fn run_to(&mut self, is_reached: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_mins(2);
        while !is_reached(self) {
            assert!(Instant::now() < deadline, "it is not reached in:\n{}", self.state());
            self.run_until(Duration::from_millis(100), |_| false).await;
        }
    }

    /// Runs for a minute, with `holds` checked after every reconcile.
    pub async fn run_while(&mut self, holds: impl Fn(&Self) -> bool) {
        let mut lapse = None;
        self.run_until(Duration::from_mins(1), |world| {
            lapse = (!holds(world)).then(|| world.state());
            lapse.is_some()
        })
        .await;
        assert!(lapse.is_none(), "it does not hold in:\n{}", lapse.unwrap());
    }

    pub async fn settle(&mut self) {
        self.run(60).await;
    }

    /// `prune --yes` in a second process, which sees the Services and Nodes as they are now.
    pub fn prune_beside(&self) -> impl Future<Output = ()> + use<> {
        let (_, mut engine) = start(&self.sim, self.cluster, &self.config);
        self.nodes().into_iter().for_each(|node| engine.apply_node(node));
        self.services.values().for_each(|service| engine.apply_service(Arc::new(service.clone())));
        async move {
            engine.survey().await.unwrap();
            let chosen = engine.prunable().into_iter().flat_map(|group| group.orphans).collect();
            loop {
                let step = engine.prune(&chosen).await;
                assert!(step.errors.is_empty(), "{:?}", step.errors);
                if step.is_finished {
                    return;
                }
                engine.survey().await.unwrap();
            }
        }
    }

    /// What `prune` lists, in a process of its own.
    pub async fn survey(&mut self) -> Result<Vec<OrphanGroup>, PruneError> {
        self.restart();
        self.give_nodes();
        self.give_services();
        self.engine.survey().await?;
        Ok(self.engine.prunable())
    }

    /// Deletes what a survey has found, with `check` called after each step. Gives how many orphans went.
    pub async fn prune(&mut self, found: &[OrphanGroup], check: impl Fn(&Self)) -> usize {
        let chosen = found.iter().flat_map(|group| group.orphans.clone()).collect();
        let mut deleted = 0;
        for _ in 0..20 {
            self.give_services();
            self.engine.survey().await.unwrap();
            let step = self.engine.prune(&chosen).await;
            assert!(step.errors.is_empty(), "{:?}\n{}", step.errors, self.state());
            check(self);
            deleted += step.deleted.len();
            if step.is_finished {
                return deleted;
            }
        }
        panic!("pruning does not end:\n{}", self.state());
    }

    /// A process that starts now, and runs past a check for drift, has nothing to write.
    pub async fn assert_quiet(&mut self) {
        self.restart();
        self.writes();
        self.log.clear();
        let before = self.state();
        self.run(400).await;
        assert_eq!(self.writes(), [""; 0], "{:?}\n{before}", self.log);
    }

    /// Once every Service is deleted, Azure has nothing that it did not have before the first.
    pub async fn assert_clears(&mut self) {
        self.delete_all();
        self.run(120).await;
        let failures: Vec<_> = self.services.keys().map(|name| (name, self.failure(name))).collect();
        assert_eq!(failures, [], "{}", self.state());
        let before: BTreeSet<_> = self.before.iter().flat_map(|state| state.lines()).collect();
        let left: Vec<_> = self.state().lines().filter(|line| !before.contains(line)).map(str::to_owned).collect();
        assert_eq!(left, [""; 0]);
    }
}
