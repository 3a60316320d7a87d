//! Pool changes of all the built-in kinds together.

use std::time::Duration;

use azure_ccm_arm::{Call, GroupId, Priority, ResourceId, network::Family};
use azure_ccm_arm_sim::{Fault, GROUP, Mode, SUBSCRIPTION, ScaleSetPatch, Sim, Vm, network_id};
use azure_ccm_vmset::{
    Freshness, Pace, Pool, PoolChange, PoolOutcome, PoolTarget, Read, Registry, Skip, Write,
    conformance::{self, change_pools},
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

const MODES: [Mode; 2] = [Mode::Uniform, Mode::Flexible];

fn registry(sim: &Sim) -> Registry {
    let inventory = conformance::inventory(sim);
    Registry::new(inventory.clone(), azure_ccm_connect::built_in_kinds(&Default::default(), &inventory))
}

fn add_pool(sim: &Sim, load_balancer: &str, frontend: Value) -> Pool {
    let id = network_id("loadBalancers", load_balancer);
    let frontends = json!([{"name": "frontend", "properties": frontend}]);
    sim.put(
        &id,
        json!({"properties": {"frontendIPConfigurations": frontends, "backendAddressPools": [{"name": "pool"}]}}),
    );
    Pool { id: format!("{id}/backendAddressPools/pool").parse().unwrap(), family: Family::V4 }
}

fn public_pool(sim: &Sim, load_balancer: &str) -> Pool {
    let ip = network_id("publicIPAddresses", load_balancer);
    sim.put(&ip, json!({"properties": {"publicIPAllocationMethod": "Static"}}));
    add_pool(sim, load_balancer, json!({"publicIPAddress": {"id": ip}}))
}

fn internal_pool(sim: &Sim, load_balancer: &str) -> Pool {
    let subnet = format!("{}/subnets/nodes", network_id("virtualNetworks", "vnet"));
    add_pool(sim, load_balancer, json!({"subnet": {"id": subnet}}))
}

fn joins(vms: &[Vm], pool: &Pool) -> Vec<PoolChange> {
    let targets = vms.iter().map(|vm| PoolTarget::Machine(vm.provider_id().parse().unwrap()));
    targets.map(|target| PoolChange { target, join: vec![pool.clone()], leave: Vec::new() }).collect()
}

fn write() -> Write {
    Write::new(Call::new(Priority::Normal), Pace::default())
}

fn now() -> Read {
    Read::new(Freshness::Since(Instant::now()), Priority::Normal)
}

fn group() -> GroupId {
    GroupId::new(SUBSCRIPTION, GROUP)
}

fn writes_of(sim: &Sim, id: &str) -> usize {
    sim.calls().iter().filter(|call| call.is_write() && call.path.eq_ignore_ascii_case(id)).count()
}

async fn outcomes(registry: &Registry, changes: &[PoolChange]) -> Vec<PoolOutcome> {
    change_pools(registry, changes).await.into_iter().map(Result::unwrap).collect()
}

#[tokio::test(start_paused = true)]
async fn many_calls_share_one_write_of_the_model_and_send_instances_one_at_a_time() {
    let sim = Sim::new();
    let latency = Duration::from_millis(500);
    sim.configure(|knobs| knobs.latency = latency);
    let set = sim.add_scale_set("set", Mode::Uniform);
    let changes = joins(&sim.grow(&set, 12), &public_pool(&sim, "lb"));
    let registry = registry(&sim);
    let write = write();
    let calls = changes.chunks(2).map(|chunk| registry.change_pools(chunk.to_vec(), write.clone()));
    let outcomes: Vec<_> = stream::select_all(calls).map(|(_, outcome)| outcome.unwrap()).collect().await;
    assert_eq!(outcomes, [PoolOutcome::Written; 12]);

    let writes: Vec<_> = sim.calls().into_iter().filter(|call| call.is_write()).collect();
    assert_eq!(writes.len(), 13);
    assert_eq!(writes[0].path, set);
    assert!(writes.windows(2).all(|pair| pair[1].at - pair[0].at >= latency));
}

#[tokio::test(start_paused = true)]
async fn a_model_that_hangs_or_is_refused_keeps_no_machine_out() {
    for mode in MODES {
        for hangs in [true, false] {
            let sim = Sim::new();
            let set = sim.add_scale_set("set", mode);
            let vms = sim.grow(&set, 3);
            let pool = public_pool(&sim, "lb");
            let spoiled = set.clone();
            let fault =
                if hangs { Fault::SlowOperation(Duration::from_hours(1)) } else { Fault::code(400, "BadRequest") };
            sim.inject(move |call| (call.is_write() && call.path == spoiled).then(|| fault.clone()));
            let registry = registry(&sim);
            for vm in vms.chunks(1) {
                let joined = timeout(Duration::from_secs(40), outcomes(&registry, &joins(vm, &pool))).await;
                assert_eq!(joined.unwrap(), [PoolOutcome::Written]);
            }
            assert_eq!(writes_of(&sim, &set), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_gets_no_answer_holds_up_neither_its_set_nor_the_load_balancer() {
    let sim = Sim::new();
    let vms = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 3);
    let silent = vms[0].id.clone();
    sim.inject(move |call| {
        (call.is_write() && call.path.eq_ignore_ascii_case(&silent)).then_some(Fault::Delay(Duration::from_secs(60)))
    });
    let write = write();
    let mut outcomes = registry(&sim).change_pools(joins(&vms, &public_pool(&sim, "lb")), write.clone());
    let two_others = timeout(Duration::from_secs(30), outcomes.by_ref().take(2).count());
    assert_eq!(two_others.await.unwrap(), 2);
    timeout(Duration::from_secs(1), write.pace.pause()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_first_member_of_a_new_pool_does_not_queue_behind_those_of_an_old_one() {
    let sim = Sim::new();
    sim.configure(|knobs| knobs.recorded_speed = true);
    let set = sim.add_scale_set("set", Mode::Uniform);
    let vms = sim.grow(&set, 150);
    let registry = registry(&sim);
    let write = write();
    let old = registry.change_pools(joins(&vms[1..], &public_pool(&sim, "lb")), write.clone());
    let old = tokio::spawn(old.count());
    sleep(Duration::from_secs(30)).await;

    let new_pool = internal_pool(&sim, "lb-internal");
    let (_, outcome) = registry.change_pools(joins(&vms[..1], &new_pool), write).next().await.unwrap();
    assert_eq!(outcome.unwrap(), PoolOutcome::Written);
    assert!(sim.pool_members(&format!("{}/backendAddressPools/pool", network_id("loadBalancers", "lb"))).len() < 75);
    assert_eq!(old.await.unwrap(), 149);
    assert_eq!(
        registry.models_in_pool(&new_pool.id, &group(), now()).await.unwrap(),
        [set.parse::<ResourceId>().unwrap()]
    );
    assert!(sim.calls().iter().all(|call| !call.throttled));
}

#[tokio::test(start_paused = true)]
async fn a_nic_may_be_on_one_public_and_one_internal_load_balancer_whatever_their_names() {
    let sim = Sim::new();
    let mut vms = vec![sim.add_vm("alone", "alone")];
    for (name, mode) in ["uniform", "flex"].into_iter().zip(MODES) {
        vms.extend(sim.grow(&sim.add_scale_set(name, mode), 1));
    }
    let registry = registry(&sim);
    for pool in [public_pool(&sim, "installer"), internal_pool(&sim, "kubernetes-internal")] {
        assert_eq!(outcomes(&registry, &joins(&vms, &pool)).await, [PoolOutcome::Written; 3]);
    }
    sim.take_calls();
    let skipped = [PoolOutcome::Skipped(Skip::OnOtherLoadBalancer); 3];
    for pool in [public_pool(&sim, "kubernetes"), internal_pool(&sim, "installer-internal")] {
        assert_eq!(outcomes(&registry, &joins(&vms, &pool)).await, skipped);
    }
    assert!(sim.calls().iter().all(|call| !call.is_write()));
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_that_may_not_be_read_is_left_for_azure_to_judge() {
    let sim = Sim::new();
    let vms = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 1);
    let registry = registry(&sim);
    outcomes(&registry, &joins(&vms, &public_pool(&sim, "installer"))).await;
    sim.inject(|call| call.path.ends_with("/installer").then(|| Fault::code(403, "AuthorizationFailed")));
    let second_public = outcomes(&registry, &joins(&vms, &public_pool(&sim, "kubernetes"))).await;
    assert_eq!(second_public, [PoolOutcome::Skipped(Skip::OnOtherLoadBalancer)]);
    assert_eq!(outcomes(&registry, &joins(&vms, &internal_pool(&sim, "inside"))).await, [PoolOutcome::Written]);
}

#[tokio::test(start_paused = true)]
async fn after_a_migration_every_model_and_instance_that_names_the_pool_is_found_and_leaves() {
    let sim = Sim::new();
    sim.configure(|knobs| knobs.scale_set_patch = ScaleSetPatch::Refuses);
    let pool = public_pool(&sim, "lb");
    let vms = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 3);
    let mut changes = joins(&vms, &pool);
    for (name, mode) in ["empty-uniform", "empty-flex"].into_iter().zip(MODES) {
        let target = PoolTarget::Model(sim.add_scale_set(name, mode).parse().unwrap());
        changes.push(PoolChange { target, join: vec![pool.clone()], leave: Vec::new() });
    }
    let registry = registry(&sim);
    assert_eq!(outcomes(&registry, &changes).await, [PoolOutcome::Written; 5]);
    let migrate = pool.id.parent().unwrap().join("migrateToIpBased");
    let client = registry.inventory().client();
    client.post(migrate, &json!({"pools": ["pool"]}), &write().call).await.unwrap().finish().await.unwrap();
    sleep(Duration::from_mins(1)).await;
    sim.set_power(&vms[0], "deallocated");

    let cached = now().with(Freshness::Ttl);
    let still_naming = async || {
        let models = registry.models_in_pool(&pool.id, &group(), cached).await.unwrap();
        let mut targets = registry.machines_in_pool(&pool.id, &group(), cached).await.unwrap();
        targets.extend(models.into_iter().map(PoolTarget::Model));
        targets
    };
    let leave = |target| PoolChange { target, join: Vec::new(), leave: vec![pool.id.clone()] };
    let leaves: Vec<_> = still_naming().await.into_iter().map(leave).collect();
    assert_eq!(outcomes(&registry, &leaves).await, [PoolOutcome::Written; 6]);
    assert_eq!(still_naming().await, []);
}

#[tokio::test(start_paused = true)]
async fn the_addresses_of_every_kind_are_listed_or_none_is() {
    let sim = Sim::new();
    let mut vms = vec![sim.add_vm("alone", "alone")];
    for (name, mode) in ["uniform", "flex"].into_iter().zip(MODES) {
        vms.extend(sim.grow(&sim.add_scale_set(name, mode), 2));
    }
    let registry = registry(&sim);
    let listed = registry.vm_addresses(&group(), now()).await.unwrap();
    assert_eq!(listed.len(), vms.len());
    for vm in &vms {
        assert!(listed.iter().any(|found| found.address == vm.addresses[0] && found.vm == vm.id.parse().unwrap()));
    }
    sleep(Duration::from_secs(1)).await;
    sim.inject(|call| call.path.contains("/uniform/").then(|| Fault::code(403, "AuthorizationFailed")));
    assert!(registry.vm_addresses(&group(), now()).await.is_err());
}
