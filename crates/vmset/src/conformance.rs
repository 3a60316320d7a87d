//! The suite that every [`VmSet`] must pass. Run it on a paused clock; the suite panics at the first fault.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{
    Call, Client, Cloud, Credential, GroupId, ManagedIdentity, MetadataSource, Name, Priority, Settings, Transport,
    network::Family,
};
use azure_ccm_arm_sim::{Fault, GROUP, SUBSCRIPTION, Sim, URL, Vm, network_id};
use azure_ccm_inventory::{Inventory, Options};
use futures::{StreamExt, future::join_all};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    AddressScope, Condition, Detail, Freshness, Pace, Pool, PoolChange, PoolOutcome, PoolTarget, PowerStatus,
    ProviderId, Read, Registry, Result, VmSet, Write, toolkit,
};

/// The implementation under test.
#[derive(Clone, Copy, Debug)]
pub struct Subject {
    /// Makes the implementation.
    pub build: fn(Inventory) -> Arc<dyn VmSet>,
    /// Makes this many machines of its kind in the simulator's own group.
    pub add_machines: fn(&Sim, usize) -> Vec<Vm>,
}

/// An inventory of the simulator's own group.
pub fn inventory(sim: &Sim) -> Inventory {
    let credential = Credential::Managed(ManagedIdentity::System, MetadataSource::Instance(URL.into()));
    let settings = Settings::new(
        Cloud::Described { url: URL.into(), name: None },
        credential,
        Transport::from_service(sim.clone()),
    );
    Inventory::new(Client::new(settings), Options::new(group()))
}

/// Runs the whole suite.
pub async fn run(subject: Subject) {
    finds_and_describes_its_machines(Fixture::new(subject, 2)).await;
    answers_three_questions_with_one_get(Fixture::new(subject, 2)).await;
    proves_absence_by_two_gets_around_a_witness(Fixture::new(subject, 2)).await;
    takes_no_failure_for_absence(subject).await;
    outlasts_404s_for_every_vm(Fixture::new(subject, 4)).await;
    reads_many_by_list_and_falls_back_on_gets(Fixture::new(subject, 60)).await;
    joins_and_leaves_pools(Fixture::new(subject, 5)).await;
    a_stuck_machine_holds_up_no_other(Fixture::new(subject, 5)).await;
}

struct Fixture {
    sim: Sim,
    registry: Registry,
    vms: Vec<Vm>,
    ids: Vec<ProviderId>,
}

impl Fixture {
    fn new(subject: Subject, count: usize) -> Self {
        let sim = Sim::new();
        sim.configure(|knobs| knobs.dual_stack = true);
        let vms = (subject.add_machines)(&sim, count);
        let inventory = inventory(&sim);
        let ids = vms.iter().map(|vm| vm.provider_id().parse().unwrap()).collect();
        Self { registry: Registry::new(inventory.clone(), vec![(subject.build)(inventory)]), sim, vms, ids }
    }

    async fn examine_all(&self) -> Vec<Result<Condition>> {
        let read = now();
        self.registry.prefetch(&self.ids, Detail::State, read).await;
        join_all(self.ids.iter().map(|id| self.registry.examine(id, read))).await
    }
}

fn group() -> GroupId {
    GroupId::new(SUBSCRIPTION, GROUP)
}

fn now() -> Read {
    Read::new(Freshness::Since(Instant::now()), Priority::Lifecycle)
}

fn is_running(condition: &Result<Condition>) -> bool {
    matches!(condition, Ok(Condition::Present { power: PowerStatus::Running, .. }))
}

async fn finds_and_describes_its_machines(Fixture { registry, vms, ids, .. }: Fixture) {
    let names = [Name::from(vms[1].node_name.as_str()), "nobody".into()];
    let found = registry.find_by_node_names(&names, &group(), now()).await;
    assert_eq!(found[0].clone().unwrap().unwrap().to_string(), vms[1].provider_id());
    assert_eq!(found[1].clone().unwrap(), None);

    let machine = registry.machine(&ids[1], now()).await.unwrap();
    assert_eq!(machine.addresses.iter().map(|address| address.private).collect::<Vec<_>>(), vms[1].addresses);
    assert_eq!(registry.addresses(&ids[1], AddressScope::All, now()).await.unwrap(), machine.addresses);
    assert_eq!(machine.zone, vms[1].zone.map(|zone| zone.to_string().into()));
    assert!(machine.size == "Standard_D4s_v5" && (machine.zone.is_some() || machine.fault_domain == Some(1)));
}

async fn answers_three_questions_with_one_get(fixture: Fixture) {
    fixture.sim.set_power(&fixture.vms[0], "deallocated");
    fixture.sim.set_power(&fixture.vms[1], "");
    let conditions = fixture.examine_all().await;
    assert!(matches!(conditions[0], Ok(Condition::Present { power: PowerStatus::Deallocated, .. })));
    assert!(matches!(conditions[1], Ok(Condition::Present { power: PowerStatus::Unknown, .. })));
    assert_eq!(fixture.sim.calls().iter().map(|call| call.shape.ends_with('*')).collect::<Vec<_>>(), [true, true]);
}

async fn proves_absence_by_two_gets_around_a_witness(fixture: Fixture) {
    assert!(fixture.examine_all().await.iter().all(is_running));
    sleep(Duration::from_secs(1)).await;
    fixture.sim.delete_vm(&fixture.vms[0]);
    fixture.sim.take_calls();
    let Ok(Condition::Gone(proof)) = fixture.registry.examine(&fixture.ids[0], now()).await else {
        panic!("a deleted VM is not gone")
    };
    let calls = fixture.sim.calls();
    assert_eq!(calls.iter().map(|call| call.status).collect::<Vec<_>>(), [404, 200, 404]);
    assert!(calls[2].at - calls[0].at >= Duration::from_secs(5), "{calls:?}");
    assert!(proof.expires() <= Instant::now() + Duration::from_secs(10));
}

async fn takes_no_failure_for_absence(subject: Subject) {
    let raw = |status, body: &str| Fault::Raw(status, Vec::new(), body.into());
    for fault in [
        Fault::code(401, "InvalidAuthenticationToken"),
        Fault::code(403, "AuthorizationFailed"),
        Fault::code(404, "ResourceGroupNotFound"),
        Fault::code(404, "SubscriptionNotFound"),
        Fault::code(429, "SubscriptionRequestsThrottled"),
        Fault::code(500, "InternalServerError"),
        Fault::Reset,
        raw(404, ""),
        raw(200, "<html>"),
        raw(200, "{}"),
    ] {
        let fixture = Fixture::new(subject, 4);
        let injected = fault.clone();
        fixture.sim.inject(move |_| Some(injected.clone()));
        for _ in 0..2 {
            let conditions = fixture.examine_all().await;
            assert!(!conditions.iter().any(|found| matches!(found, Ok(Condition::Gone(_)))), "{fault:?}");
            sleep(Duration::from_secs(6)).await;
        }
        fixture.sim.heal();
        sleep(Duration::from_mins(20)).await;
        assert!(fixture.examine_all().await.iter().all(is_running), "no recovery from {fault:?}");
    }
}

async fn outlasts_404s_for_every_vm(fixture: Fixture) {
    let fault = Duration::from_secs(100);
    let ends = Instant::now() + fault;
    fixture.sim.lose_vms_for(fault);
    while Instant::now() < ends {
        assert!(!fixture.examine_all().await.iter().any(|found| matches!(found, Ok(Condition::Gone(_)))));
        sleep(Duration::from_secs(5)).await;
    }
}

async fn reads_many_by_list_and_falls_back_on_gets(fixture: Fixture) {
    fixture.sim.hide_from_lists(&fixture.vms[7].id, true);
    assert!(fixture.examine_all().await.iter().all(is_running));
    assert!(fixture.sim.take_calls().len() <= 3);

    sleep(Duration::from_secs(1)).await;
    for policy in ["HighCostGet", "HighCostGetVMScaleSet"] {
        fixture.sim.exhaust(policy, Duration::from_mins(10));
    }
    assert!(fixture.examine_all().await.iter().all(is_running));
    assert_eq!(fixture.sim.calls().iter().filter(|call| call.throttled).count(), 1);
}

/// An IPv4 and an IPv6 pool of one load balancer.
fn add_pools(sim: &Sim) -> [Pool; 2] {
    let balancer = network_id("loadBalancers", "kubernetes");
    sim.put(&balancer, json!({"properties": {"backendAddressPools": [{"name": "four"}, {"name": "six"}]}}));
    [("four", Family::V4), ("six", Family::V6)]
        .map(|(name, family)| Pool { id: format!("{balancer}/backendAddressPools/{name}").parse().unwrap(), family })
}

fn joins(ids: &[ProviderId], pools: &[Pool]) -> Vec<PoolChange> {
    let join = |id: &ProviderId| PoolChange {
        target: PoolTarget::Machine(id.clone()),
        join: pools.to_vec(),
        leave: Vec::new(),
    };
    ids.iter().map(join).collect()
}

fn write() -> Write {
    Write::new(Call::new(Priority::Normal), Pace::default())
}

/// Makes `changes`, and gives their outcomes in the same order.
pub async fn change_pools(registry: &Registry, changes: &[PoolChange]) -> Vec<Result<PoolOutcome>> {
    toolkit::outcomes_in_order(changes, registry.change_pools(changes.to_vec(), write())).await
}

async fn joins_and_leaves_pools(Fixture { sim, registry, vms, ids }: Fixture) {
    let pools = add_pools(&sim);
    let members = |family: usize| sim.pool_members(pools[family].id.as_str());
    let addresses = |vms: &[Vm], family: usize| vms.iter().map(|vm| vm.addresses[family]).collect::<Vec<_>>();

    sim.delete_vm(&vms[0]);
    let joins = joins(&ids, &pools);
    let outcomes: Vec<_> = change_pools(&registry, &joins).await.into_iter().map(Result::ok).collect();
    assert_eq!(outcomes[0], None);
    assert_eq!(outcomes[1..], [Some(PoolOutcome::Written); 4], "a machine without a VM holds up no other");
    assert_eq!(members(0), addresses(&vms[1..], 0));
    assert_eq!(members(1), addresses(&vms[1..], 1));
    assert!(sim.take_calls().iter().filter(|call| call.is_write()).all(|call| call.headers.contains_key("if-match")));

    change_pools(&registry, &joins).await;
    assert!(!sim.calls().iter().any(|call| call.is_write()), "a settled machine is written again");
    assert_eq!(registry.machines_in_pool(&pools[0].id, &group(), now()).await.unwrap().len(), 4);

    let parent = registry.parent(&ids[1], now()).await.unwrap().filter(|parent| parent.has_model);
    let models = registry.models_in_pool(&pools[0].id, &group(), now()).await.unwrap();
    assert_eq!(models, Vec::from_iter(parent.map(|parent| parent.id)));
    let targets = models.into_iter().map(PoolTarget::Model).chain([PoolTarget::Machine(ids[1].clone())]);
    let leaves: Vec<_> =
        targets.map(|target| PoolChange { target, join: Vec::new(), leave: vec![pools[0].id.clone()] }).collect();
    assert!(change_pools(&registry, &leaves).await.iter().all(|outcome| matches!(outcome, Ok(PoolOutcome::Written))));
    assert_eq!(members(0), addresses(&vms[2..], 0));
    assert_eq!(members(1), addresses(&vms[1..], 1));
    assert_eq!(registry.models_in_pool(&pools[0].id, &group(), now()).await.unwrap(), []);
}

async fn a_stuck_machine_holds_up_no_other(Fixture { sim, registry, vms, ids }: Fixture) {
    sim.hang_updates(&vms[0].id, Duration::from_hours(1));
    sim.refuse_updates(&vms[1].id, 409, "OperationNotAllowed");
    let outcomes = registry.change_pools(joins(&ids, &add_pools(&sim)), write()).take(4).collect::<Vec<_>>();
    let mut outcomes = timeout(Duration::from_mins(1), outcomes).await.unwrap();
    outcomes.sort_by_key(|(target, _)| ids.iter().position(|id| id.vm() == target.id()));
    let outcomes: Vec<_> = outcomes.into_iter().map(|(_, outcome)| outcome.ok()).collect();
    assert_eq!(outcomes, [None, Some(PoolOutcome::Written), Some(PoolOutcome::Written), Some(PoolOutcome::Written)]);
}
