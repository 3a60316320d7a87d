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
use azure_ccm_lb::{Engine, Lookup, Node, Port, Report, Service, Settings, Stage, Standing, VmSetRef};
use azure_ccm_vmset::{Registry, VmSet, conformance};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::{azure, state};

pub const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
pub const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub struct World {
    pub sim: Sim,
    pub services: BTreeMap<String, Service>,
    pub machines: Vec<Machine>,
    pub endpoints: BTreeMap<String, BTreeSet<Arc<str>>>,
    /// Every write, in words.
    pub log: Vec<String>,
    pub node_failures: Vec<(Arc<str>, String)>,
    pub orphans: usize,
    pub repairs: usize,
    reports: Vec<Report>,
    config: Value,
    settings: Settings,
    engine: Engine,
    made: i64,
}

pub struct Machine {
    pub vm: Vm,
    pub set: Option<String>,
    pub labels: BTreeMap<&'static str, &'static str>,
    pub uid: u32,
}

pub fn by_ip() -> Value {
    json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"})
}

pub fn service(name: &str, ports: &[u16], annotations: &[(&str, &str)]) -> Service {
    let hash = name
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3));
    let mut service = Service::default();
    (service.namespace, service.name, service.stage) = ("default".into(), name.into(), Stage::Wanted);
    service.uid = format!("{hash:016x}-{:016x}", !hash).into();
    let port = |number: &u16| {
        let mut port = Port::default();
        (port.name, port.port) = (format!("p{number}"), *number);
        port.node_port = Some(10_000 + (hash % 40_000) as u16 + number % 10_000);
        port
    };
    service.ports = ports.iter().map(port).collect();
    annotations.iter().for_each(|(key, value)| annotate(&mut service, key, value));
    service
}

pub fn annotate(service: &mut Service, key: &str, value: &str) {
    service.annotations.insert(format!("service.beta.kubernetes.io/{key}"), value.into());
}

pub fn stem(name: &str) -> String {
    format!("a{}", &service(name, &[], &[]).uid.replace('-', "")[..31])
}

fn start(sim: &Sim, extra: &Value) -> (Settings, Engine) {
    let mut config = json!({
        "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP, "location": LOCATION, "useManagedIdentityExtension": true,
        "vnetName": "vnet", "subnetName": "nodes", "securityGroupName": "nsg",
    });
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let config = Config::parse("test", config.to_string().as_bytes(), &|_| None).unwrap().config;
    let (inventory, policy) = (conformance::inventory(sim), Policy::ttl(Duration::from_mins(10)));
    let kinds: Vec<Arc<dyn VmSet>> = vec![
        Arc::new(azure_ccm_vmset_uniform::Uniform::new(inventory.clone(), 1)),
        Arc::new(azure_ccm_vmset_flex::Flex::new(inventory.clone(), policy)),
        Arc::new(azure_ccm_vmset_standard::Standard::new(inventory.clone(), policy)),
    ];
    let settings = Settings::new(&config, "kubernetes");
    (settings.clone(), Engine::new(settings, inventory.client().clone(), Registry::new(inventory, kinds)))
}

impl World {
    /// With no machines.
    pub fn empty(config: Value) -> Self {
        let sim = Sim::new();
        let (settings, engine) = start(&sim, &config);
        let (services, machines, endpoints, log, node_failures, reports) = Default::default();
        Self {
            sim,
            services,
            machines,
            endpoints,
            log,
            node_failures,
            orphans: 0,
            repairs: 0,
            reports,
            config,
            settings,
            engine,
            made: 0,
        }
    }

    /// With a scale set `set` of two machines.
    pub fn new(config: Value) -> Self {
        let mut world = Self::empty(config);
        world.add_set("set", Mode::Uniform, 2);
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
        self.machines.push(Machine { vm, set: set.map(Into::into), labels: BTreeMap::new(), uid: 0 });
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
        self.get(name).stage = Stage::Leaving;
    }

    pub fn delete_all(&mut self) {
        self.services.values_mut().for_each(|service| service.stage = Stage::Leaving);
    }

    /// Kills the process, with whatever it is doing, and starts another.
    pub fn restart(&mut self) {
        (self.settings, self.engine) = start(&self.sim, &self.config);
        self.reports.clear();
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

    fn report(&self, name: &str) -> Option<&Report> {
        self.reports.iter().find(|report| report.service.name == name)
    }

    pub fn failure(&self, name: &str) -> Option<String> {
        self.report(name)?.failure.as_deref().map(Into::into)
    }

    pub fn notices(&self, name: &str) -> Vec<String> {
        self.report(name).unwrap().notices.iter().map(|notice| format!("{}: {notice}", notice.reason())).collect()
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
        let is_reported = self
            .report(name)
            .is_some_and(|report| matches!(report.standing, Standing::Served(_)) && report.failure.is_none());
        is_reported && self.is_reachable(name)
    }

    pub fn is_reachable(&self, name: &str) -> bool {
        azure::reaches(&self.sim, &self.services[name], &self.services[name].published)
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

    /// The writes that Azure has been sent since this was last called.
    pub fn writes(&self) -> Vec<String> {
        self.sim.take_calls().iter().filter(|call| call.is_write()).map(|call| call.kind()).collect()
    }

    pub fn addresses_of(&self, which: impl IntoIterator<Item = usize>) -> Vec<IpAddr> {
        let all: BTreeSet<_> = which.into_iter().map(|at| self.machines[at].vm.addresses[0]).collect();
        all.into_iter().collect()
    }

    fn node(&self, machine: &Machine) -> Node {
        let label = |key: &str| machine.labels.get(key).copied();
        let mut node = Node::new(
            &self.settings,
            machine.vm.node_name.as_str().into(),
            machine.uid.to_string().into(),
            false,
            label,
        );
        node.addresses = machine.vm.addresses.clone();
        node.machine = Lookup::Found(machine.vm.provider_id().parse().unwrap());
        node.set = machine.set.as_ref().map_or(Lookup::Nothing, |set| {
            Lookup::Found(VmSetRef::new(set.parse().unwrap(), set.contains("ScaleSets")))
        });
        node
    }

    pub fn recover(&mut self, machine: usize) {
        self.engine.node_recovered(&self.node(&self.machines[machine]));
    }

    /// Gives whether the engine asks for a turn at once.
    pub fn give_services(&mut self) -> bool {
        self.engine.set_services(self.services.values().cloned().map(Arc::new))
    }

    fn give_endpoints(&mut self) {
        self.engine.set_endpoints(
            self.endpoints.iter().map(|(name, nodes)| (format!("default/{name}"), nodes.clone())).collect(),
        );
    }

    /// How long the engine goes without a turn once it has been given the endpoints.
    pub async fn wait_after_endpoints(&mut self) -> Duration {
        let began = Instant::now();
        self.give_endpoints();
        self.engine.wait().await;
        began.elapsed()
    }

    fn turn(&mut self) -> bool {
        self.give_services();
        let turn = self.engine.turn();
        let mut changed = false;
        for report in
            turn.reports.iter().filter(|report| self.services.contains_key(&report.service.name)).collect::<Vec<_>>()
        {
            let service = self.services.get_mut(&report.service.name).unwrap();
            match &report.standing {
                Standing::Served(addresses) if *addresses != service.published => {
                    assert!(
                        azure::reaches(&self.sim, service, addresses),
                        "{} is published too early:\n{}",
                        report.service.name,
                        self.state()
                    );
                    service.published.clone_from(addresses);
                }
                Standing::Cleared if service.uid == report.service.uid => {
                    drop(self.services.remove(&report.service.name))
                }
                _ => continue,
            }
            changed = true;
        }
        self.log.extend(
            turn.written
                .iter()
                .map(|written| format!("{}{}", written.summary, if written.failed { " (failed)" } else { "" })),
        );
        self.repairs += turn.written.iter().filter(|written| written.is_repair && !written.failed).count();
        self.node_failures.extend(turn.node_failures);
        (self.reports, self.orphans) = (turn.reports, turn.orphans);
        changed
    }

    /// Runs until `is_enough` after a turn, or for `time`. Gives how long it ran.
    pub async fn run_until(&mut self, time: Duration, mut is_enough: impl FnMut(&Self) -> bool) -> Duration {
        let began = Instant::now();
        self.engine.set_nodes(self.machines.iter().map(|machine| self.node(machine)).collect());
        self.give_endpoints();
        loop {
            while self.turn() {}
            if is_enough(self) || timeout_at(began + time, self.engine.wait()).await.is_err() {
                return began.elapsed();
            }
        }
    }

    pub async fn run(&mut self, seconds: u64) {
        self.run_until(Duration::from_secs(seconds), |_| false).await;
    }

    /// Runs for a minute, with `holds` checked after every turn.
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

    /// A process that starts now, and runs past a check for drift, has nothing to write.
    pub async fn assert_quiet(&mut self) {
        self.restart();
        self.writes();
        self.log.clear();
        self.run(400).await;
        assert_eq!(self.writes(), [""; 0], "{:?}\n{}", self.log, self.state());
    }

    pub async fn assert_clears(&mut self) {
        self.delete_all();
        self.run(120).await;
        let failures: Vec<_> = self.services.keys().map(|name| (name, self.failure(name))).collect();
        assert_eq!(failures, [], "{}", self.state());
        let left: Vec<_> = self.state().lines().filter(|line| !line.contains("owner")).map(str::to_owned).collect();
        assert_eq!(left, [""; 0]);
    }
}
