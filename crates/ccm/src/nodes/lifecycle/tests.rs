//! The lifecycle controller on a paused clock, with an API server that only records.
#![allow(clippy::disallowed_types, reason = "mockall uses the standard mutex")]

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use azure_ccm_arm::{GroupId, Name, ResourceId};
use azure_ccm_arm_sim::{GROUP, SUBSCRIPTION, Sim, Vm};
use azure_ccm_backoff::Backoff;
use azure_ccm_component::{clock, events::Recorder, health::Health, node::Nodes, watch::Index};
use azure_ccm_vmset::{
    Detail, Error, Existence, Machine, ParentSet, PoolChange, PoolOutcome, PowerStatus, ProviderId, ProvisioningState,
    Read, Registry, Result, Search, VmSet, Write, conformance,
};
use http::{Method, StatusCode};
use kube::Api;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{Lifecycle, MAX_CHECK_INTERVAL, decision::SHUTDOWN_TAINT};
use crate::{
    context::Machines,
    nodes::{
        ExpectedDeletions,
        recording_api_server::{self, NodeWrite},
        run_queue,
    },
};

const GRACE: Duration = Duration::from_mins(5);

mockall::mock! {
    Kind {}

    #[async_trait]
    impl VmSet for Kind {
        async fn claims(&self, id: &ProviderId, read: Read) -> Result<bool>;
        async fn node_exists_by_provider_id(&self, id: &ProviderId, read: Read) -> Result<Existence>;
        async fn power_status(&self, id: &ProviderId, read: Read) -> Result<PowerStatus>;
        async fn provisioning_state(&self, id: &ProviderId, read: Read) -> Result<ProvisioningState>;
        async fn machine(&self, id: &ProviderId, read: Read) -> Result<Arc<Machine>>;
        async fn parent(&self, id: &ProviderId, read: Read) -> Result<Option<ParentSet>>;
        async fn find_by_node_names(&self, names: &[Name], group: &GroupId, search: Search, read: Read) -> Vec<Result<Option<ProviderId>>>;
        async fn prefetch(&self, ids: &[ProviderId], detail: Detail, read: Read);
        async fn models_in_pool(&self, pool: &ResourceId, group: &GroupId, read: Read) -> Result<Vec<ResourceId>>;
        async fn claims_model(&self, set: &ResourceId, read: Read) -> Result<bool>;
        async fn set_pools(&self, changes: &[PoolChange], write: &Write) -> Vec<Result<PoolOutcome>>;
    }
}

/// A kind of VM that claims every machine, and fails the test at any call that it has not been told to expect.
fn kind() -> MockKind {
    let mut kind = MockKind::new();
    kind.expect_claims().returning(|_, _| Ok(true));
    kind.expect_prefetch().return_const(());
    kind
}

fn node(vm: &Vm, ready: &str) -> Value {
    json!({
        "metadata": {"name": vm.node_name, "uid": "the-uid", "resourceVersion": "7", "creationTimestamp": clock::now()},
        "spec": {"providerID": vm.provider_id()},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    })
}

/// A VM that has been deleted beside one that lives, and the built-in kinds to ask about it.
fn deleted_vm() -> (Sim, Vm, Vec<Arc<dyn VmSet>>) {
    let sim = Sim::new();
    let vm = sim.add_vm("vm", "vm");
    sim.add_vm("witness", "witness");
    sim.delete_vm(&vm);
    let kinds = azure_ccm_connect::built_in_kinds(&Default::default(), &conformance::inventory(&sim));
    (sim, vm, kinds)
}

/// Runs the controller on one Node, and gives its writes to that Node.
async fn writes_to(node: Value, sim: &Sim, kinds: Vec<Arc<dyn VmSet>>, time: Duration) -> Vec<NodeWrite> {
    writes_answered_with(StatusCode::OK, node, sim, kinds, time).await
}

async fn writes_answered_with(
    status: StatusCode,
    node: Value,
    sim: &Sim,
    kinds: Vec<Arc<dyn VmSet>>,
    time: Duration,
) -> Vec<NodeWrite> {
    let (client, writes) = recording_api_server::connect(node, status);
    let index = Index::default();
    let lifecycle = Lifecycle {
        machines: Machines {
            registry: Registry::new(conformance::inventory(sim), kinds),
            own_group: GroupId::new(SUBSCRIPTION, GROUP),
        },
        index: index.clone(),
        expected_deletions: ExpectedDeletions::new(index.clone()),
        nodes: Nodes::new(client.clone()),
        events: Recorder::new(client.clone(), "test"),
        grace_period: GRACE,
        check_backoff: Backoff::new(Duration::from_secs(5), MAX_CHECK_INTERVAL),
        checks: Semaphore::new(8),
        rechecks: Semaphore::new(8),
        unknown_nodes: Default::default(),
        is_dry_run: false,
    };
    tokio::spawn(index.clone().follow(Api::all(client), Default::default()));
    timeout(time, run_queue(lifecycle, index, Health::default())).await.expect_err("the controller has stopped");
    writes.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_ready_node_is_not_asked_about() {
    let sim = Sim::new();
    assert_eq!(
        writes_to(node(&sim.add_vm("vm", "vm"), "True"), &sim, vec![Arc::new(MockKind::new())], GRACE * 2).await,
        []
    );
}

#[tokio::test(start_paused = true)]
async fn an_unknown_state_costs_nothing_and_is_asked_about_at_growing_intervals() {
    let sim = Sim::new();
    let mut kind = kind();
    let asked = Arc::new(Mutex::new(vec![Instant::now()]));
    let times = Arc::clone(&asked);
    kind.expect_node_exists_by_provider_id().returning(move |id, _| {
        times.lock().push(Instant::now());
        Err(Error::NotShown(id.vm().clone()))
    });
    assert_eq!(writes_to(node(&sim.add_vm("vm", "vm"), "Unknown"), &sim, vec![Arc::new(kind)], GRACE * 3).await, []);
    let gaps: Vec<_> = asked.lock().windows(2).map(|pair| (pair[1] - pair[0]).as_secs()).collect();
    assert!(gaps[0] <= 2 && gaps.is_sorted() && (50..=60).contains(gaps.last().unwrap()), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn only_a_vm_that_is_shut_down_and_provisioned_is_tainted() {
    let states = [
        (PowerStatus::Deallocated, ProvisioningState::Succeeded, true),
        (PowerStatus::Stopped, ProvisioningState::Succeeded, true),
        (PowerStatus::Stopped, ProvisioningState::Creating, false),
        (PowerStatus::Unknown, ProvisioningState::Succeeded, false),
        (PowerStatus::Running, ProvisioningState::Succeeded, false),
    ];
    for (power, provisioning, is_tainted) in states {
        let sim = Sim::new();
        let mut kind = kind();
        kind.expect_node_exists_by_provider_id().returning(|_, _| Ok(Existence::Present));
        kind.expect_power_status().returning(move |_, _| Ok(power));
        kind.expect_provisioning_state().returning(move |_, _| Ok(provisioning));
        let writes =
            writes_to(node(&sim.add_vm("vm", "vm"), "False"), &sim, vec![Arc::new(kind)], Duration::from_secs(3)).await;
        let taints: Vec<_> = writes
            .iter()
            .map(|(_, method, body)| *method == Method::PATCH && body.to_string().contains(SHUTDOWN_TAINT))
            .collect();
        assert_eq!(taints, Vec::from_iter(is_tainted.then_some(true)), "{power:?} {provisioning:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_is_deleted_only_once_it_is_old_enough_and_only_as_it_was_seen() {
    let (sim, vm, kinds) = deleted_vm();
    let mut young = node(&vm, "Unknown");
    assert_eq!(writes_to(young.clone(), &sim, kinds.clone(), GRACE - Duration::from_secs(5)).await, []);

    young["metadata"]["creationTimestamp"] = json!(clock::now() - GRACE * 2);
    let writes = writes_to(young, &sim, kinds, Duration::from_secs(8)).await;
    assert_eq!(
        (&writes[0].1, &writes[0].2["preconditions"]),
        (&Method::DELETE, &json!({"uid": "the-uid", "resourceVersion": "7"}))
    );
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_finds_the_node_changed_is_not_repeated_until_the_watch_shows_the_change() {
    let (sim, vm, kinds) = deleted_vm();
    let mut old = node(&vm, "Unknown");
    old["metadata"]["creationTimestamp"] = json!(clock::now() - GRACE * 2);
    let writes = writes_answered_with(StatusCode::CONFLICT, old, &sim, kinds, Duration::from_mins(10)).await;
    assert!((2..=15).contains(&writes.len()), "{} deletions", writes.len());
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_grace_period_ends_during_a_check_does_not_wait_for_the_next() {
    let (sim, vm, kinds) = deleted_vm();
    let mut node = node(&vm, "Unknown");
    node["metadata"]["creationTimestamp"] = json!(clock::now() - GRACE + Duration::from_secs(2));
    // The first 404 is too early to count, so it takes three, five seconds apart.
    let writes = writes_to(node, &sim, kinds, Duration::from_millis(11_600)).await;
    assert_eq!((writes.len(), sim.calls().iter().filter(|call| call.status == 404).count()), (1, 3));
}
