//! A deletion that is answered with OK is carried out, and leaves nothing behind.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, Sim, Vm};
use serde_json::json;
use tokio::time::Instant;
use tonic::Code;

use crate::fixture::{Fixture, of_each_kind, sleep_secs};

/// Gives a VM a managed OS disk, and returns the disk's id.
fn add_os_disk(sim: &Sim, vm: &Vm) -> String {
    let disk = sim.add_disk("os");
    sim.edit(&vm.id, |vm| vm["properties"]["storageProfile"]["osDisk"]["managedDisk"] = json!({"id": disk}));
    disk
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_the_list_lacks_is_deleted_all_the_same() {
    let cases = [0, 700].into_iter().flat_map(|lacked_for| of_each_kind().map(move |group| (lacked_for, group)));
    for (lacked_for, (sim, set, vms)) in cases {
        let fixture = Fixture::start(&sim, &["2:9:workers"]).await;
        let others = json!({"value": [sim.get(&vms[1].id), sim.get(&vms[2].id)]}).to_string();
        sim.inject(move |call| {
            let is_list = !call.is_write() && call.shape.ends_with("virtualmachines");
            is_list.then(|| Fault::Raw(200, Vec::new(), others.clone()))
        });
        sleep_secs(lacked_for).await;
        assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
        assert_eq!(sim.vms_of(&set), [vms[1].id.clone(), vms[2].id.clone()]);
        assert_eq!(fixture.target("workers").await, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_has_left_its_agent_pool_is_refused_and_one_that_is_gone_is_not() {
    let (sim, set, vms) = of_each_kind().last().unwrap();
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    sim.edit(&vms[0].id, |vm| vm["tags"] = json!({"poolName": "other"}));
    sim.delete_vm(&vms[1]);
    let delete = async |vm: &Vm| fixture.delete("workers", &[&vm.provider_id()]).await;
    assert_eq!(tokio::join!(delete(&vms[0]), delete(&vms[1])), (Code::InvalidArgument, Code::Ok));
    assert_eq!(sim.vms_of(&set).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_false_404_does_not_count_as_the_deletion_of_an_agent_pools_vm() {
    for (count, code, left) in [(1, Code::Unavailable, 3), (2, Code::Ok, 1)] {
        let (sim, set, vms) = of_each_kind().last().unwrap();
        let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
        let (id, until) = (vms[0].id.clone(), Instant::now() + Duration::from_secs(4));
        sim.inject(move |call| {
            (call.path.eq_ignore_ascii_case(&id) && call.at < until).then(|| Fault::code(404, "ResourceNotFound"))
        });
        let ids: Vec<_> = vms[..count].iter().map(Vm::provider_id).collect();
        assert_eq!(fixture.delete("workers", &ids.iter().map(String::as_str).collect::<Vec<_>>()).await, code);
        sleep_secs(120).await;
        assert_eq!((sim.vms_of(&set).len(), fixture.target("workers").await), (left, left as i32));
    }
}

#[tokio::test(start_paused = true)]
async fn the_nic_and_os_disk_of_an_agent_pools_vm_go_although_no_request_follows_its_deletion() {
    let (sim, _, vms) = of_each_kind().last().unwrap();
    let disk = add_os_disk(&sim, &vms[0]);
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    sim.inject(|_| Some(Fault::Reset));
    sleep_secs(60).await;
    assert!([&vms[0].id, &vms[0].nic, &disk].iter().all(|id| sim.get(id).is_null()));
}

#[tokio::test(start_paused = true)]
async fn the_nic_and_os_disk_go_although_azure_refuses_the_delete_options_and_keeps_the_nic_reserved() {
    let (sim, _, vms) = of_each_kind().last().unwrap();
    let disk = add_os_disk(&sim, &vms[0]);
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    let reserved_until = Instant::now() + Duration::from_mins(3);
    sim.inject(move |call| match call.kind().as_str() {
        "PATCH virtualmachines/*" => Some(Fault::code(400, "BadRequest")),
        "DELETE networkinterfaces/*" if call.at < reserved_until => Some(Fault::code(400, "NicReservedForAnotherVm")),
        _ => None,
    });
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    sleep_secs(600).await;
    assert!([&vms[0].id, &vms[0].nic, &disk].iter().all(|id| sim.get(id).is_null()));
}

#[tokio::test(start_paused = true)]
async fn delete_options_are_not_sent_to_an_api_that_shows_none() {
    let (sim, _, vms) = of_each_kind().last().unwrap();
    sim.edit(&vms[0].id, |vm| vm["properties"]["storageProfile"]["osDisk"] = json!({"osType": "Linux"}));
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    sleep_secs(60).await;
    assert!(sim.get(&vms[0].nic).is_null());
    assert!(sim.calls().iter().all(|call| call.method != "PATCH"));
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_azure_refuses_to_delete_keeps_its_delete_options() {
    let (sim, _, vms) = of_each_kind().last().unwrap();
    let disk = add_os_disk(&sim, &vms[0]);
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    sim.inject(|call| (call.method == "DELETE").then(|| Fault::code(409, "ScopeLocked")));
    assert_ne!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    sim.evict_vm(&vms[0].id);
    assert!([&vms[0].nic, &disk].iter().all(|id| !sim.get(id).is_null()));
}

#[tokio::test(start_paused = true)]
async fn a_missing_right_to_delete_nics_does_not_keep_an_agent_pool_from_growing() {
    let (sim, _, vms) = of_each_kind().last().unwrap();
    let fixture = Fixture::start(&sim, &["1:9:workers"]).await;
    sim.inject(|call| (call.kind() == "DELETE networkinterfaces/*").then(|| Fault::code(403, "AuthorizationFailed")));
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    sleep_secs(60).await;
    assert_eq!(fixture.increase("workers", 1).await, Code::Ok);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_slips_out_of_one_list_while_it_is_being_deleted_is_not_deleted_twice() {
    let (sim, _, vms) = of_each_kind().next().unwrap();
    let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
    let all = json!({"value": vms.iter().map(|vm| sim.get(&vm.id)).collect::<Vec<_>>()}).to_string();
    sim.inject(|call| call.is_write().then_some(Fault::SlowOperation(Duration::from_mins(10))));
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    sleep_secs(30).await;
    sim.inject(move |call| call.shape.ends_with("virtualmachines").then(|| Fault::Raw(200, Vec::new(), all.clone())));
    assert_eq!(fixture.delete("workers", &[&vms[0].provider_id()]).await, Code::Ok);
    assert_eq!(fixture.target("workers").await, 2);
    assert_eq!(sim.calls().iter().filter(|call| call.is_write()).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_of_one_unlisted_vm_does_not_put_off_the_deletion_of_another() {
    for other_comes_after in [0, 5].map(Duration::from_millis) {
        let (sim, set, vms) = of_each_kind().next().unwrap();
        let fixture = Fixture::start(&sim, &["0:9:workers"]).await;
        sim.delete_vm(&vms[0]);
        let id = vms[0].id.clone();
        sim.inject(move |call| {
            let delay = if call.path.eq_ignore_ascii_case(&id) { 25_000 } else { 200 };
            Some(Fault::Delay(Duration::from_millis(delay)))
        });
        let delete = async |vm: &Vm, after: Duration| {
            tokio::time::sleep(after).await;
            fixture.delete("workers", &[&vm.provider_id()]).await
        };
        let both = async { tokio::join!(delete(&vms[0], Duration::ZERO), delete(&vms[1], other_comes_after)) };
        assert_eq!(tokio::time::timeout(Duration::from_secs(5), both).await, Ok((Code::Unavailable, Code::Ok)));
        assert_eq!(sim.vms_of(&set), [vms[2].id.clone()]);
    }
}
