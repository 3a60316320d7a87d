//! Growing and shrinking.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, Mode, Sim, Vm};
use azure_ccm_autoscaler::proto::instance_status::InstanceState;
use tonic::Code;

use crate::bench::{Bench, pass};

/// A group `workers` of three, with its id.
fn of_each_kind() -> impl Iterator<Item = (Sim, String, Vec<Vm>)> {
    [Some(Mode::Uniform), Some(Mode::Flexible), None].into_iter().map(|mode| {
        let sim = Sim::new();
        let set = mode.map_or_else(|| sim.add_availability_set("workers"), |mode| sim.add_scale_set("workers", mode));
        let vms = if mode.is_some() { sim.grow(&set, 3) } else { sim.add_agent_pool("workers", 3) };
        (sim, set, vms)
    })
}

#[tokio::test(start_paused = true)]
async fn a_group_grows_and_loses_exactly_the_named_machines() {
    for (sim, set, vms) in of_each_kind() {
        let bench = Bench::start(&sim, &["1:6:workers"]).await;
        for size in [4, 5] {
            assert_eq!((bench.increase("Workers", 1).await, bench.target("workers").await), (Code::Ok, size));
            pass(5).await;
        }
        assert_eq!((bench.instances("workers").await.len(), sim.vms_of(&set).len()), (5, 5));
        assert!(sim.all("deployments").len() <= 2);

        let going = [vms[0].provider_id(), vms[2].provider_id().to_uppercase().replace("AZURE:", "azure:")];
        assert_eq!(
            (bench.delete("workers", &[&going[0], &going[1], &going[0]]).await, bench.target("workers").await),
            (Code::Ok, 3)
        );
        assert_eq!(
            bench
                .instances("workers")
                .await
                .iter()
                .filter(|(_, state, _)| *state == InstanceState::InstanceDeleting)
                .count(),
            2
        );
        assert_eq!(bench.cluster.departing.lock().len(), 2);
        pass(70).await;
        let left = sim.vms_of(&set);
        assert_eq!(
            (left.len(), left.contains(&vms[1].id), left.contains(&vms[0].id), bench.target("workers").await),
            (3, true, false, 3)
        );
        assert!(set.contains("ScaleSets") || sim.get(&vms[0].nic).is_null());
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_request_gets_a_clear_status_and_changes_nothing() {
    for (sim, _, vms) in of_each_kind() {
        let other = sim.grow(&sim.add_scale_set("other", Mode::Flexible), 1)[0].provider_id();
        let bench = Bench::start(&sim, &["2:4:workers", "0:4:other"]).await;
        let [first, second] = [0, 1].map(|at| vms[at].provider_id());
        let all = format!("{}/*", first.rsplit_once('/').unwrap().0);
        assert_eq!([bench.increase("nobody", 1).await, bench.delete("nobody", &[&first]).await], [Code::NotFound; 2]);
        assert_eq!(
            [
                bench.increase("workers", 0).await,
                bench.increase("workers", -1).await,
                bench.decrease("workers", 1).await
            ],
            [Code::InvalidArgument; 3]
        );
        assert_eq!(
            [
                bench.delete("workers", &[&first, &other]).await,
                bench.delete("workers", &[&all]).await,
                bench.delete("workers", &["*"]).await
            ],
            [Code::InvalidArgument; 3]
        );
        let beyond = [
            bench.increase("workers", 2).await,
            bench.increase("workers", i32::MAX).await,
            bench.delete("workers", &[&first, &second]).await,
            bench.decrease("workers", -1).await,
        ];
        assert_eq!(beyond, [Code::OutOfRange; 4]);
        assert!(sim.calls().iter().all(|call| !call.is_write()));
        assert_eq!(bench.target("workers").await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn growth_never_shrinks_a_set_that_someone_else_has_grown() {
    for (grown_by, before_our_read, size) in [(3, true, 6), (3, false, 6), (1, false, 5)] {
        let (sim, set, _) = of_each_kind().next().unwrap();
        let bench = Bench::start(&sim, &["0:9:workers"]).await;
        sim.inject(|call| call.is_write().then_some(Fault::Delay(Duration::from_secs(2))));
        let outsider = async {
            pass(u64::from(!before_our_read)).await;
            sim.grow(&set, grown_by);
        };
        assert_eq!(tokio::join!(outsider, bench.increase("workers", 2)).1, Code::Ok);
        assert_eq!((sim.vms_of(&set).len(), bench.target("workers").await), (size, size as i32));
    }
}

#[tokio::test(start_paused = true)]
async fn the_minimum_holds_although_memory_is_out_of_date() {
    for (sim, set, vms) in of_each_kind() {
        let bench = Bench::start(&sim, &["2:9:workers"]).await;
        sim.delete_vm(&vms[0]);
        assert_eq!(bench.delete("workers", &[&vms[1].provider_id()]).await, Code::OutOfRange);
        assert_eq!(sim.vms_of(&set).len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_outlives_its_caller_and_a_lost_answer_is_found_out() {
    let (sim, set, _) = of_each_kind().next().unwrap();
    let bench = Bench::start(&sim, &["0:9:workers"]).await;
    tokio::time::timeout(Duration::from_millis(1), bench.increase("workers", 1)).await.unwrap_err();
    pass(15).await;
    sim.inject(|call| call.is_write().then_some(Fault::LoseAnswer));
    assert_eq!(bench.increase("workers", 1).await, Code::Unavailable);
    pass(2).await;
    assert_eq!((sim.vms_of(&set).len(), bench.target("workers").await), (5, 5));
}

#[tokio::test(start_paused = true)]
async fn only_a_machine_that_never_ran_is_offered_for_deletion() {
    let (sim, set, old) = of_each_kind().next().unwrap();
    let bench = Bench::start(&sim, &["0:9:workers"]).await;
    let new = sim.grow(&set, 2);
    bench.cluster.provider_ids.lock().push(new[1].provider_id());
    for vm in [&old[0], &new[0], &new[1]] {
        sim.set_provisioning_state(&vm.id, "Failed");
        sim.set_power(vm, "stopped");
    }
    pass(80).await;
    let failed: Vec<_> = bench
        .instances("workers")
        .await
        .into_iter()
        .filter(|(_, state, has_error)| *has_error || *state != InstanceState::InstanceRunning)
        .collect();
    assert_eq!(failed, [(new[0].provider_id(), InstanceState::InstanceCreating, true)]);
}
