//! What does and does not prove that a VM is gone.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use azure_ccm_arm::{
    Client, Cloud, Credential, GroupId, ManagedIdentity, MetadataSource, Priority, ResourceId, Settings, Transport,
};
use azure_ccm_arm_sim::{Fault, GROUP, Mode, SUBSCRIPTION, Sim, URL, Vm};
use azure_ccm_inventory::{Error, Existence, Freshness, Inventory, Listing, Options, Policy, Read};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

fn start(change: impl FnOnce(&mut Options)) -> (Sim, Inventory) {
    let sim = Sim::new();
    let credential = Credential::Managed(ManagedIdentity::System, MetadataSource::Instance(URL.into()));
    let settings = Settings::new(
        Cloud::Described { url: URL.into(), name: None },
        credential,
        Transport::from_service(sim.clone()),
    );
    let mut options = Options::new(GroupId::new(SUBSCRIPTION, GROUP));
    change(&mut options);
    (sim, Inventory::new(Client::new(settings), options))
}

fn id(vm: &Vm) -> ResourceId {
    vm.id.parse().unwrap()
}

fn now() -> Read {
    Read::new(Freshness::Since(Instant::now()), Priority::Lifecycle)
}

async fn is_proved_gone(inventory: &Inventory, vm: &Vm) -> bool {
    matches!(inventory.existence(&id(vm), now()).await, Ok(Existence::Absent(_)))
}

#[tokio::test(start_paused = true)]
async fn one_false_404_or_a_broken_run_of_them_proves_nothing() {
    let not_found = Some(Fault::code(404, "ResourceNotFound"));
    for run in
        [vec![not_found.clone()], vec![not_found.clone(), Some(Fault::code(500, "InternalServerError")), not_found]]
    {
        let (sim, inventory) = start(|_| {});
        let (vm, mut run) = (sim.add_vm("vm", "vm"), run);
        sim.inject(move |_| run.pop().flatten());
        assert!(!is_proved_gone(&inventory, &vm).await);
        assert!(!is_proved_gone(&inventory, &vm).await);
    }
}

fn gets_of(sim: &Sim, vm: &Vm) -> usize {
    sim.calls().iter().filter(|call| call.path.eq_ignore_ascii_case(&vm.id)).count()
}

fn declare_live(inventory: &Inventory, vms: &[Vm]) {
    let ids: Vec<_> = vms.iter().map(id).collect();
    inventory.set_live_vms(move || ids.clone());
}

#[tokio::test(start_paused = true)]
async fn two_404s_far_apart_need_a_third() {
    for comes_back in [false, true] {
        let (sim, inventory) = start(|_| {});
        let vm = sim.add_vm("vm", "vm");
        sim.add_vm("witness", "witness");
        sim.delete_vm(&vm);
        sim.inject(|call| call.path.ends_with("/vm").then_some(Fault::Delay(Duration::from_secs(20))));
        let make_anew = async {
            sleep(Duration::from_secs(47)).await;
            comes_back.then(|| sim.add_vm("vm", "vm"))
        };
        let (is_gone, _) = tokio::join!(is_proved_gone(&inventory, &vm), make_anew);
        assert_eq!(is_gone, !comes_back);
        assert_eq!(gets_of(&sim, &vm), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_404_from_before_the_question_does_not_count() {
    let (sim, inventory) = start(|_| {});
    let vm = sim.add_vm("vm", "vm");
    sim.add_vm("witness", "witness");
    sim.delete_vm(&vm);
    assert!(inventory.find_vm(&id(&vm), now(), |_| true).await.unwrap().is_none());
    sleep(Duration::from_secs(10)).await;
    assert!(is_proved_gone(&inventory, &vm).await);
    assert_eq!(gets_of(&sim, &vm), 3);
}

/// The lengths of the fault include those that end between any two requests of a proof.
#[tokio::test(start_paused = true)]
async fn while_azure_loses_all_vms_none_is_proved_gone() {
    let around_the_second_get = (4_900..5_600).step_by(25);
    for millis in around_the_second_get.chain([20_000, 100_000]) {
        for knows_live_vms in [false, true] {
            let (sim, inventory) = start(|_| {});
            sim.configure(|knobs| knobs.latency = Duration::from_millis(50));
            let vms = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 6);
            if knows_live_vms {
                declare_live(&inventory, &vms[3..]);
            }
            assert!(!is_proved_gone(&inventory, &vms[5]).await);
            let fault = Duration::from_millis(millis);
            let ends = Instant::now() + fault;
            sim.lose_vms_for(fault);
            while Instant::now() < ends {
                let proved = join_all(vms[..3].iter().map(|vm| is_proved_gone(&inventory, vm))).await;
                assert_eq!(proved, [false; 3], "after a fault of {fault:?}");
                sleep(Duration::from_secs(3)).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn vms_that_go_together_share_one_witness() {
    let (sim, inventory) = start(|_| {});
    let vms = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 30);
    let (dead, live) = vms.split_at(20);
    declare_live(&inventory, live);
    dead.iter().for_each(|vm| sim.delete_vm(vm));
    let began = Instant::now();
    assert_eq!(join_all(dead.iter().map(|vm| is_proved_gone(&inventory, vm))).await, [true; 20]);
    assert_eq!(sim.calls().len(), 2 * dead.len() + 1);
    assert!(began.elapsed() < Duration::from_secs(6));
}

#[tokio::test(start_paused = true)]
async fn another_kind_is_a_witness_only_where_there_is_none_of_the_same_kind() {
    let (sim, inventory) = start(|_| {});
    let instances = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 2);
    let standalone = sim.add_vm("alone", "alone");
    declare_live(&inventory, &[instances[1].clone(), standalone.clone()]);
    sim.inject(|call| call.path.contains("/set/virtualMachines/").then(|| Fault::code(404, "NotFound")));
    for _ in 0..20 {
        assert!(!is_proved_gone(&inventory, &standalone).await);
        assert!(matches!(inventory.existence(&id(&instances[0]), now()).await, Err(Error::NoWitness)));
        sleep(Duration::from_secs(10)).await;
    }

    sim.heal();
    sim.delete_vm(&standalone);
    declare_live(&inventory, &instances);
    let began = Instant::now();
    assert!(is_proved_gone(&inventory, &standalone).await);
    assert!(began.elapsed() < Duration::from_secs(6));
}

#[tokio::test(start_paused = true)]
async fn live_vms_that_may_not_be_read_do_not_hide_the_one_that_may() {
    fastrand::seed(1);
    let (sim, inventory) = start(|_| {});
    let dead = sim.add_vm("dead", "dead");
    let live = ["forbidden-1", "forbidden-2", "forbidden-3", "readable"].map(|name| sim.add_vm(name, name));
    declare_live(&inventory, &live);
    sim.delete_vm(&dead);
    sim.inject(|call| call.path.contains("forbidden").then(|| Fault::code(403, "AuthorizationFailed")));
    let mut proofs = 0;
    for _ in 0..5 {
        proofs += usize::from(is_proved_gone(&inventory, &dead).await);
    }
    assert!(proofs > 0);
}

#[tokio::test(start_paused = true)]
async fn the_last_vm_is_proved_gone_by_two_minutes_of_404s() {
    let (sim, inventory) = start(|_| {});
    let vm = sim.add_vm("vm", "vm");
    sim.delete_vm(&vm);
    let began = Instant::now();
    assert!(is_proved_gone(&inventory, &vm).await);
    assert!((120..135).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_missing_group_is_proof_only_if_it_is_not_ours_and_ours_answers() {
    let (sim, inventory) = start(|_| {});
    sim.add_group(SUBSCRIPTION, "other");
    let (near, far) = (sim.add_vm("near", "near"), sim.add_vm("other/far", "far"));
    sim.delete_group("other");
    assert!(is_proved_gone(&inventory, &far).await);
    sim.delete_group(GROUP);
    assert!(!is_proved_gone(&inventory, &near).await);
    assert!(!is_proved_gone(&inventory, &far).await);
}

#[tokio::test(start_paused = true)]
async fn deleting_in_a_list_or_an_old_answer_is_checked_by_a_get() {
    let (sim, inventory) = start(|_| {});
    let vm = sim.add_vm("vm", "vm");
    let cached = now().with(Freshness::Any);
    for by_list in [true, false] {
        sim.set_provisioning_state(&vm.id, "Deleting");
        if by_list {
            inventory.list_vms(&Listing::Group(GroupId::new(SUBSCRIPTION, GROUP)), now()).await.unwrap();
        } else {
            assert!(is_proved_gone(&inventory, &vm).await);
            sleep(Duration::from_secs(11)).await;
        }
        sim.set_provisioning_state(&vm.id, "Succeeded");
        assert!(matches!(inventory.existence(&id(&vm), cached).await, Ok(Existence::Present)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_options_can_forbid_lists_and_caching() {
    let (sim, inventory) = start(|options| (options.list_vms, options.policy) = (false, Policy::disabled()));
    let vm = sim.add_vm("vm", "vm");
    assert!(inventory.list_vms(&Listing::Group(GroupId::new(SUBSCRIPTION, GROUP)), now()).await.unwrap().is_empty());
    for _ in 0..2 {
        inventory.vm(&id(&vm), now().with(Freshness::Any), |_| true).await.unwrap();
    }
    assert_eq!(sim.counts().into_iter().collect::<Vec<_>>(), [(("GET virtualmachines/*".into(), 200), 2)]);
}

#[tokio::test(start_paused = true)]
async fn an_instances_primary_nic_need_not_come_first() {
    let (sim, inventory) = start(|_| {});
    let vm = sim.grow(&sim.add_scale_set("set", Mode::Uniform), 1).remove(0);
    sim.edit(&vm.id, |instance| {
        let nics = serde_json::json!([{"id": format!("{}-storage", vm.nic)}, {"id": vm.nic}]);
        instance["properties"]["networkProfile"]["networkInterfaces"] = nics;
    });
    assert_eq!(inventory.vm(&id(&vm), now(), |_| true).await.unwrap().nic, vm.nic.parse().ok());
}
