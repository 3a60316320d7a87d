//! Growing and shrinking.

use std::time::Duration;

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::{Fault, Mode, Sim, Vm, network_id};
use azure_ccm_autoscaler::proto::instance_status::InstanceState;
use azure_ccm_vmset::{Pool, PoolChange, PoolTarget, conformance};
use serde_json::json;
use tokio::time::Instant;
use tonic::Code;

use crate::fixture::{Fixture, of_each_kind, sleep_secs};

#[tokio::test(start_paused = true)]
async fn a_group_grows_and_loses_exactly_the_named_machines() {
    for (sim, set, vms) in of_each_kind() {
        let fixture = Fixture::start(&sim, &["1:6:workers"]).await;
        for size in [4, 5] {
            assert_eq!((fixture.increase("Workers", 1).await, fixture.target("workers").await), (Code::Ok, size));
            sleep_secs(5).await;
        }
        assert_eq!((fixture.instances("workers").await.len(), sim.vms_of(&set).len()), (5, 5));
        assert!(sim.all("deployments").len() <= 2);

        let going = [vms[0].provider_id(), vms[2].provider_id().to_uppercase().replace("AZURE:", "azure:")];
        assert_eq!(
            (fixture.delete("workers", &[&going[0], &going[1], &going[0]]).await, fixture.target("workers").await),
            (Code::Ok, 3)
        );
        assert_eq!(
            fixture
                .instances("workers")
                .await
                .iter()
                .filter(|(_, state, _)| *state == InstanceState::InstanceDeleting)
                .count(),
            2
        );
        assert_eq!(fixture.cluster.departing.lock().len(), 2);
        sleep_secs(70).await;
        let left = sim.vms_of(&set);
        assert_eq!(
            (left.len(), left.contains(&vms[1].id), left.contains(&vms[0].id), fixture.target("workers").await),
            (3, true, false, 3)
        );
        assert!(set.contains("ScaleSets") || sim.get(&vms[0].nic).is_null());
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_request_gets_a_clear_status_and_changes_nothing() {
    for (sim, _, vms) in of_each_kind() {
        let other = sim.grow(&sim.add_scale_set("other", Mode::Flexible), 1)[0].provider_id();
        let fixture = Fixture::start(&sim, &["2:4:workers", "0:4:other"]).await;
        let [first, second] = [0, 1].map(|at| vms[at].provider_id());
        let all = format!("{}/*", first.rsplit_once('/').unwrap().0);
        assert_eq!(
            [fixture.increase("nobody", 1).await, fixture.delete("nobody", &[&first]).await],
            [Code::NotFound; 2]
        );
        assert_eq!(
            [
                fixture.increase("workers", 0).await,
                fixture.increase("workers", -1).await,
                fixture.decrease("workers", 1).await
            ],
            [Code::InvalidArgument; 3]
        );
        assert_eq!(
            [
                fixture.delete("workers", &[&first, &other]).await,
                fixture.delete("workers", &[&all]).await,
                fixture.delete("workers", &["*"]).await
            ],
            [Code::InvalidArgument; 3]
        );
        let beyond = [
            fixture.increase("workers", 2).await,
            fixture.increase("workers", i32::MAX).await,
            fixture.delete("workers", &[&first, &second]).await,
            fixture.decrease("workers", -1).await,
        ];
        assert_eq!(beyond, [Code::OutOfRange; 4]);
        assert!(sim.calls().iter().all(|call| !call.is_write()));
        assert_eq!(fixture.target("workers").await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn growth_never_shrinks_a_set_that_someone_else_has_grown() {
    for (grown_by, before_our_read, size) in [(3, true, 6), (3, false, 6), (1, false, 5)] {
        let (sim, set, _) = of_each_kind().next().unwrap();
        let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
        sim.inject(|call| call.is_write().then_some(Fault::Delay(Duration::from_secs(2))));
        let outsider = async {
            sleep_secs(u64::from(!before_our_read)).await;
            sim.grow(&set, grown_by);
        };
        assert_eq!(tokio::join!(outsider, fixture.increase("workers", 2)).1, Code::Ok);
        sleep_secs(5).await;
        assert_eq!((sim.vms_of(&set).len(), fixture.target("workers").await), (size, size as i32));
    }
}

#[tokio::test(start_paused = true)]
async fn the_minimum_holds_although_memory_is_out_of_date() {
    for (sim, set, vms) in of_each_kind() {
        let fixture = Fixture::start(&sim, &["2:9:workers"]).await;
        sim.delete_vm(&vms[0]);
        assert_eq!(fixture.delete("workers", &[&vms[1].provider_id()]).await, Code::OutOfRange);
        assert_eq!(sim.vms_of(&set).len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_outlives_its_caller() {
    let (sim, set, _) = of_each_kind().next().unwrap();
    let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
    tokio::time::timeout(Duration::from_millis(1), fixture.increase("workers", 1)).await.unwrap_err();
    sleep_secs(2).await;
    assert_eq!((sim.vms_of(&set).len(), fixture.target("workers").await), (4, 4));
}

/// A scale set that has grown from three VMs to four. The operation for that runs for `operation_time`.
async fn grown_set(spec: &str, operation_time: Duration) -> (Sim, String, Vec<Vm>, Fixture) {
    let (sim, set, vms) = of_each_kind().next().unwrap();
    let fixture = Fixture::start(&sim, &[spec]).await;
    sim.inject(move |call| call.is_write().then_some(Fault::SlowOperation(operation_time)));
    assert_eq!(fixture.increase("workers", 1).await, Code::Ok);
    sleep_secs(20).await;
    (sim, set, vms, fixture)
}

const ENDED_AND_RUNNING: [Duration; 2] = [Duration::from_secs(1), Duration::from_mins(10)];

#[tokio::test(start_paused = true)]
async fn growth_without_an_answer_counts_if_it_was_carried_out_even_beside_a_running_operation() {
    for operation_time in ENDED_AND_RUNNING {
        for (fault, size) in [(Fault::LoseAnswer, 5), (Fault::Reset, 4)] {
            let (sim, set, _, fixture) = grown_set("0:9:workers", operation_time).await;
            sim.inject(move |call| call.is_write().then(|| fault.clone()));
            assert_eq!(fixture.increase("workers", 1).await, Code::Unavailable);
            sleep_secs(2).await;
            assert_eq!((sim.vms_of(&set).len(), fixture.target("workers").await), (size, size as i32));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_without_an_answer_counts_towards_the_minimum_even_beside_a_running_operation() {
    for operation_time in ENDED_AND_RUNNING {
        let (sim, set, vms, fixture) = grown_set("3:9:workers", operation_time).await;
        sim.inject(|call| call.is_write().then_some(Fault::LoseAnswer));
        assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Unavailable);
        sim.heal();
        assert_eq!(fixture.delete("workers", &[&vms[1].provider_id()]).await, Code::OutOfRange);
        sleep_secs(70).await;
        assert_eq!((sim.vms_of(&set).len(), fixture.target("workers").await), (3, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn the_minimum_holds_when_someone_else_deletes_a_vm_beside_a_running_operation() {
    let (sim, set, vms, fixture) = grown_set("3:9:workers", Duration::from_mins(10)).await;
    sim.delete_vm(&vms[0]);
    assert_eq!(fixture.delete("workers", &[&vms[1].provider_id()]).await, Code::OutOfRange);
    assert_eq!(sim.vms_of(&set).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn only_a_machine_that_never_ran_is_offered_for_deletion() {
    let (sim, set, old) = of_each_kind().next().unwrap();
    let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
    let new = sim.grow(&set, 2);
    fixture.cluster.provider_ids.lock().push(new[1].provider_id());
    for vm in [&old[0], &new[0], &new[1]] {
        sim.set_provisioning_state(&vm.id, "Failed");
        sim.set_power(vm, "stopped");
    }
    sleep_secs(80).await;
    let failed: Vec<_> = fixture
        .instances("workers")
        .await
        .into_iter()
        .filter(|(_, state, has_error)| *has_error || *state != InstanceState::InstanceRunning)
        .collect();
    assert_eq!(failed, [(new[0].provider_id(), InstanceState::InstanceCreating, true)]);
}

#[tokio::test(start_paused = true)]
async fn growth_is_answered_in_time_and_outlasts_minutes_of_412s() {
    let (sim, set, _) = of_each_kind().next().unwrap();
    let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
    let conflicts_end = Instant::now() + Duration::from_mins(4);
    sim.inject(move |call| {
        (call.is_write() && call.at < conflicts_end).then(|| Fault::code(412, "PreconditionFailed"))
    });
    for (delta, target) in [(2, 5), (3, 8)] {
        let asked = Instant::now();
        assert_eq!(fixture.increase("workers", delta).await, Code::Ok);
        assert!(asked.elapsed() < Duration::from_secs(5));
        sleep_secs(70).await;
        assert_eq!(fixture.target("workers").await, target);
    }
    assert_eq!(fixture.decrease("workers", -1).await, Code::Ok);
    sleep_secs(180).await;
    assert_eq!(sim.vms_of(&set).len(), 7);
    assert!(sim.calls().iter().all(|call| !call.throttled));
}

#[tokio::test(start_paused = true)]
async fn promised_growth_that_azure_refuses_leaves_the_true_target() {
    let (sim, _, _) = of_each_kind().next().unwrap();
    let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
    sim.inject(|call| call.is_write().then(|| Fault::code(412, "PreconditionFailed")));
    assert_eq!(fixture.increase("workers", 2).await, Code::Ok);
    sim.inject(|call| call.is_write().then(|| Fault::code(400, "QuotaExceeded")));
    sleep_secs(30).await;
    assert_eq!(fixture.target("workers").await, 3);
    assert_eq!(fixture.increase("workers", 2).await, Code::FailedPrecondition);
}

#[tokio::test(start_paused = true)]
async fn a_set_grows_while_its_instances_are_still_joining_a_pool() {
    let sim = Sim::new();
    let set = sim.add_scale_set("workers", Mode::Uniform);
    let vms = sim.grow(&set, 100);
    let balancer = network_id("loadBalancers", "lb");
    sim.put(&balancer, json!({"properties": {"backendAddressPools": [{"name": "pool"}]}}));
    let pool = Pool { id: format!("{balancer}/backendAddressPools/pool").parse().unwrap(), family: Family::V4 };
    let fixture = Fixture::start(&sim, &["0:200:workers"]).await;
    sim.configure(|knobs| knobs.recorded_speed = true);

    let targets = vms.iter().map(|vm| PoolTarget::Machine(vm.provider_id().parse().unwrap()));
    let joins: Vec<_> =
        targets.map(|target| PoolChange { target, join: vec![pool.clone()], leave: Vec::new() }).collect();
    let grow = async {
        sleep_secs(35).await;
        assert_eq!(fixture.increase("workers", 1).await, Code::Ok);
        sleep_secs(45).await;
        assert_eq!(sim.vms_of(&set).len(), 101);
        assert!(sim.pool_members(pool.id.as_str()).len() < 100, "the joins ended too soon to be in the way");
    };
    let (outcomes, ()) = tokio::join!(conformance::change_pools(&fixture.registry, &joins), grow);
    assert!(outcomes.iter().all(Result::is_ok));
    assert!(sim.calls().iter().any(|call| call.status == 412));
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_someone_else_adds_beside_a_running_operation_is_counted() {
    let (sim, set, vms, fixture) = grown_set("0:9:workers", Duration::from_mins(10)).await;
    sim.grow(&set, 1);
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    assert_eq!(fixture.target("workers").await as usize, sim.vms_of(&set).len());
}

#[tokio::test(start_paused = true)]
async fn growing_an_agent_pool_leaves_the_nsg_the_routes_and_the_control_plane_alone() {
    let (sim, _, _) = of_each_kind().last().unwrap();
    let control_plane = "[concat(variables('masterVMNamePrefix'), copyIndex())]";
    let profiles = json!({"hardwareProfile": {"vmSize": "size"}, "osProfile": {"customData": "data"}});
    let agents = json!({"type": "Microsoft.Compute/virtualMachines", "name": "agents", "properties": profiles});
    let resources = json!([
        {"type": "Microsoft.Network/networkSecurityGroups", "name": "[variables('nsgName')]"},
        {"type": "Microsoft.Network/routeTables", "name": "[variables('routeTableName')]"},
        {"type": "Microsoft.Network/loadBalancers", "name": "[variables('agentLbName')]"},
        {"type": "Microsoft.Compute/virtualMachines/extensions", "name": control_plane},
        {"type": "Microsoft.Network/networkInterfaces", "dependsOn": ["[variables('nsgID')]", "[variables('vnetID')]"]},
        {"type": "Microsoft.Compute/virtualMachines", "name": control_plane, "properties": profiles},
        agents,
    ]);
    let deployment = sim.all("deployments")[0]["id"].as_str().unwrap().to_owned();
    sim.edit(&deployment, |deployment| deployment["properties"]["template"]["resources"] = resources);
    let fixture = Fixture::start(&sim, &["1:6:workers"]).await;
    assert_eq!(fixture.increase("workers", 1).await, Code::Ok);

    let sent = sim.calls().into_iter().find(|call| call.method == "PUT").unwrap();
    let emptied = json!({"hardwareProfile": {}, "osProfile": {}});
    let expected = json!([
        {"type": "Microsoft.Network/networkInterfaces", "dependsOn": ["[variables('vnetID')]"]},
        {"type": "Microsoft.Compute/virtualMachines", "name": control_plane, "properties": emptied},
        agents,
    ]);
    assert_eq!(sent.body["properties"]["template"]["resources"], expected);
}

#[tokio::test(start_paused = true)]
async fn deletions_that_come_together_share_requests_and_only_those_below_the_minimum_are_refused() {
    let sim = Sim::new();
    let set = sim.add_scale_set("workers", Mode::Uniform);
    let vms = sim.grow(&set, 12);
    let fixture = Fixture::start(&sim, &["2:20:workers"]).await;
    sim.configure(|knobs| knobs.recorded_speed = true);
    let delete = async |vm: &Vm| fixture.delete("workers", &[&vm.provider_id()]).await;
    let codes = futures::future::join_all(vms[..11].iter().map(delete)).await;
    assert_eq!(codes, [&[Code::Ok; 10][..], &[Code::OutOfRange]].concat());
    assert_eq!((sim.vms_of(&set).len(), fixture.target("workers").await), (2, 2));
    assert!(sim.calls().iter().filter(|call| call.is_write()).count() <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_someone_else_adds_during_a_deletion_is_not_taken_for_the_deleted_one() {
    for (list_lag, do_reads_of_vms_fail) in [(0, false), (60, false), (60, true)] {
        let (sim, set, vms) = of_each_kind().next().unwrap();
        let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
        sleep_secs(60).await;
        sim.configure(|knobs| knobs.list_lag = Duration::from_secs(list_lag));
        sim.inject(|call| (call.method == "POST").then_some(Fault::SlowOperation(Duration::from_mins(10))));
        assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
        if do_reads_of_vms_fail {
            let id = vms[0].id.to_lowercase();
            sim.inject(move |call| (call.path.to_lowercase() == id).then(|| Fault::code(403, "AuthorizationFailed")));
        }
        sim.grow(&set, 1);
        assert_eq!(fixture.increase("workers", 2).await, Code::Ok);
        assert_eq!(sim.vms_of(&set).len(), 4, "{list_lag} {do_reads_of_vms_fail}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_pool_does_not_deploy_over_a_vm_that_the_list_lacks() {
    let (sim, set, _) = of_each_kind().last().unwrap();
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    sleep_secs(120).await;
    sim.configure(|knobs| knobs.list_lag = Duration::from_secs(60));
    sim.grow(&set, 1);
    assert_eq!(fixture.increase("workers", 2).await, Code::Ok);
    let sent = sim.calls().into_iter().find(|call| call.method == "PUT").unwrap();
    assert_eq!(sent.body["properties"]["parameters"]["workersOffset"]["value"], 4);
}
