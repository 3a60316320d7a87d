//! Which members get new connections, by their probes and their `adminState`.

use std::{collections::HashMap, future::pending, net::IpAddr, sync::Arc, time::Duration};

use azure_ccm_arm_sim::{Mode, ProbeAnswer, ProbeRequest, Sim, Vm, network_id};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{get, header, internal_load_balancer, pool_id, put, send};

/// A load balancer with one rule and two VMs. The second VM always answers its probes.
struct Fixture {
    sim: Sim,
    vms: Vec<Vm>,
    rule_id: String,
    /// What each member answers, if not `Success`. `None` is silence.
    answers: Arc<Mutex<HashMap<IpAddr, Option<ProbeAnswer>>>>,
    requests: Arc<Mutex<Vec<ProbeRequest>>>,
    /// When the first probes were sent.
    started: Instant,
}

fn http_probe(interval: u64, threshold: u64) -> Value {
    json!({
        "protocol": "Http", "port": 10256, "requestPath": "/healthz",
        "intervalInSeconds": interval, "probeThreshold": threshold,
    })
}

impl Fixture {
    /// With a null `probe`, the rule has none.
    async fn start(probe: Value) -> Self {
        let sim = Sim::new();
        let vms = sim.grow(&sim.add_scale_set("set", Mode::Flexible), 2);
        let id = network_id("loadBalancers", "lb");
        let mut body = internal_load_balancer();
        let mut rule = json!({
            "protocol": "Tcp", "frontendPort": 80, "backendPort": 80,
            "frontendIPConfiguration": {"id": format!("{id}/frontendIPConfigurations/front")},
            "backendAddressPool": {"id": pool_id("lb")},
        });
        if !probe.is_null() {
            body["properties"]["probes"] = json!([{"name": "probe", "properties": probe}]);
            rule["probe"] = json!({"id": format!("{id}/probes/probe")});
        }
        body["properties"]["loadBalancingRules"] = json!([{"name": "rule", "properties": rule}]);
        assert!(put(&sim, &id, &body).await.status().is_success());
        assert!(put(&sim, &pool_id("lb"), &pool(&vms, "None")).await.status().is_success());

        let fixture = Self {
            sim,
            vms,
            rule_id: format!("{id}/loadBalancingRules/rule"),
            answers: Arc::default(),
            requests: Arc::default(),
            started: Instant::now(),
        };
        fixture.spawn_probes();
        fixture
    }

    fn spawn_probes(&self) {
        let sim = self.sim.clone();
        let answers = Arc::clone(&self.answers);
        let requests = Arc::clone(&self.requests);
        let send = move |request: ProbeRequest| {
            let answer = answers.lock().get(&request.address).copied().unwrap_or(Some(ProbeAnswer::Success));
            requests.lock().push(request);
            async move {
                match answer {
                    Some(answer) => answer,
                    None => pending().await,
                }
            }
        };
        tokio::spawn(async move { sim.run_health_probes(send).await });
    }

    fn first_answers(&self, answer: Option<ProbeAnswer>) {
        self.answers.lock().insert(self.vms[0].addresses[0], answer);
    }

    /// Whether the first VM is in rotation at this many seconds after the first probes.
    async fn is_up_at(&self, seconds: u64) -> bool {
        sleep_until(self.started + Duration::from_secs(seconds)).await;
        let members = self.sim.members_in_rotation(&self.rule_id);
        assert!(members.contains(&self.vms[1].addresses[0]));
        members.contains(&self.vms[0].addresses[0])
    }

    async fn set_admin_state(&self, state: &str) {
        assert!(put(&self.sim, &pool_id("lb"), &pool(&self.vms, state)).await.status().is_success());
    }
}

fn pool(vms: &[Vm], first_admin_state: &str) -> Value {
    let member = |vm: &Vm| json!({"name": vm.node_name, "properties": {"ipAddress": vm.addresses[0]}});
    let mut members: Value = vms.iter().map(member).collect();
    members[0]["properties"]["adminState"] = first_admin_state.into();
    let network = json!({"id": network_id("virtualNetworks", "vnet")});
    json!({"properties": {"virtualNetwork": network, "loadBalancerBackendAddresses": members}})
}

#[tokio::test(start_paused = true)]
async fn a_dead_vm_gets_connections_until_as_many_probes_as_the_threshold_have_timed_out() {
    type Stop = fn(&Fixture);
    let evict: Stop = |fixture| fixture.sim.evict_vm(&fixture.vms[0].id);
    let deallocate: Stop = |fixture| fixture.sim.set_power(&fixture.vms[0], "deallocated");
    let hang: Stop = |fixture| fixture.first_answers(None);
    for stop in [evict, deallocate, hang] {
        // A probe waits for its interval, but for no more than 30 s.
        for (interval, threshold, down_at) in [(5, 1, 10), (5, 2, 15), (15, 3, 60), (60, 1, 90)] {
            let fixture = Fixture::start(http_probe(interval, threshold)).await;
            assert!(fixture.is_up_at(1).await);
            stop(&fixture);
            assert!(fixture.is_up_at(down_at - 1).await, "{interval} s, {threshold} times");
            assert!(!fixture.is_up_at(down_at + 1).await, "{interval} s, {threshold} times");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_bad_status_takes_a_member_down_and_the_threshold_brings_it_back() {
    let fixture = Fixture::start(http_probe(5, 2)).await;
    assert!(fixture.is_up_at(1).await);
    fixture.first_answers(Some(ProbeAnswer::Failure));
    assert!(fixture.is_up_at(4).await);
    assert!(!fixture.is_up_at(6).await);
    fixture.first_answers(Some(ProbeAnswer::Success));
    assert!(!fixture.is_up_at(14).await);
    assert!(fixture.is_up_at(16).await);

    let requests = fixture.requests.lock();
    assert_eq!(requests.len(), 2 * 4);
    assert!(requests.iter().all(|request| request.port == 10256 && request.path.as_deref() == Some("/healthz")));
}

#[tokio::test(start_paused = true)]
async fn only_failures_in_a_row_count_against_a_tcp_probe() {
    let probe = json!({"protocol": "Tcp", "port": 80, "intervalInSeconds": 5, "probeThreshold": 2});
    let fixture = Fixture::start(probe).await;
    assert!(fixture.is_up_at(1).await);
    for (answer, seconds) in [(ProbeAnswer::Failure, 6), (ProbeAnswer::Success, 11), (ProbeAnswer::Failure, 16)] {
        fixture.first_answers(Some(answer));
        assert!(fixture.is_up_at(seconds).await);
    }
    assert!(!fixture.is_up_at(21).await);
}

#[tokio::test(start_paused = true)]
async fn a_new_member_is_down_until_its_first_success() {
    let fixture = Fixture::start(http_probe(5, 3)).await;
    fixture.first_answers(Some(ProbeAnswer::Failure));
    assert!(!fixture.is_up_at(9).await);
    fixture.first_answers(Some(ProbeAnswer::Success));
    assert!(fixture.is_up_at(11).await);
}

#[tokio::test(start_paused = true)]
async fn admin_state_overrides_the_probe_from_the_end_of_its_write() {
    let fixture = Fixture::start(http_probe(5, 1)).await;
    fixture.sim.configure(|knobs| knobs.operation_time = Duration::from_secs(3));
    send(&fixture.sim, "PUT", &pool_id("lb"), &pool(&fixture.vms, "Down")).await;
    assert!(fixture.is_up_at(2).await);
    assert!(!fixture.is_up_at(4).await);
    fixture.set_admin_state("None").await;
    assert!(fixture.is_up_at(4).await);

    fixture.sim.evict_vm(&fixture.vms[0].id);
    fixture.set_admin_state("Up").await;
    assert!(fixture.is_up_at(60).await);
    fixture.set_admin_state("None").await;
    assert!(!fixture.is_up_at(60).await);
}

#[tokio::test(start_paused = true)]
async fn a_rule_without_a_probe_sends_to_every_member() {
    let fixture = Fixture::start(Value::Null).await;
    fixture.set_admin_state("Down").await;
    fixture.sim.evict_vm(&fixture.vms[0].id);
    assert!(fixture.is_up_at(60).await);
}

#[tokio::test(start_paused = true)]
async fn a_nic_is_probed_while_it_is_in_the_pool() {
    let fixture = Fixture::start(http_probe(5, 1)).await;
    let Fixture { sim, vms, rule_id, .. } = &fixture;
    put(sim, &pool_id("lb"), &json!({"properties": {}})).await;
    let set_pools = |pools: Value| {
        sim.edit(&vms[0].nic, |nic| {
            nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = pools;
        });
    };
    set_pools(json!([{"id": pool_id("lb")}]));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(sim.members_in_rotation(rule_id), [vms[0].addresses[0]]);

    set_pools(json!([]));
    fixture.requests.lock().clear();
    sleep(Duration::from_secs(20)).await;
    assert!(sim.members_in_rotation(rule_id).is_empty());
    assert!(fixture.requests.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_health_of_a_rule_is_behind_a_link_and_changes_nothing() {
    let fixture = Fixture::start(http_probe(5, 1)).await;
    let Fixture { sim, vms, rule_id, .. } = &fixture;
    fixture.set_admin_state("Down").await;
    let before = sim.all("loadBalancers");
    let accepted = send(sim, "POST", &format!("{rule_id}/health"), &Value::Null).await;
    assert_eq!(accepted.status(), 202);
    let members = json!([
        {"ipAddress": vms[0].addresses[0], "state": "Down"},
        {"ipAddress": vms[1].addresses[0], "state": "Up"},
    ]);
    let report = get(sim, header(&accepted, "location")).await.into_body();
    assert_eq!(report, json!({"up": 1, "down": 1, "loadBalancerBackendAddresses": members}));
    assert_eq!(sim.all("loadBalancers"), before);
    assert_eq!(send(sim, "POST", &format!("{rule_id}-other/health"), &Value::Null).await.status(), 404);
}
