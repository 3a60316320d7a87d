//! What does and does not prove that a VM is gone.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use azure_ccm_arm::{
    Client, Cloud, Credential, GroupId, ManagedIdentity, MetadataSource, Priority, ResourceId, Settings, Transport,
};
use azure_ccm_arm_sim::{Fault, GROUP, SUBSCRIPTION, Sim, URL, Vm};
use azure_ccm_inventory::{Existence, Freshness, Inventory, Listing, Options, Policy, Read};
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

#[tokio::test(start_paused = true)]
async fn two_404s_far_apart_need_a_third() {
    for is_back in [false, true] {
        let (sim, inventory) = start(|_| {});
        let vm = sim.add_vm("vm", "vm");
        sim.delete_vm(&vm);
        sim.inject(|call| call.path.ends_with("/vm").then_some(Fault::Delay(Duration::from_secs(20))));
        let comes_back = async {
            sleep(Duration::from_secs(47)).await;
            is_back.then(|| sim.add_vm("vm", "vm"))
        };
        let (is_gone, _) = tokio::join!(is_proved_gone(&inventory, &vm), comes_back);
        assert_eq!((is_gone, sim.calls().len()), (!is_back, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_404_from_before_the_question_does_not_count() {
    let (sim, inventory) = start(|_| {});
    let vm = sim.add_vm("vm", "vm");
    sim.delete_vm(&vm);
    assert!(inventory.find_vm(&id(&vm), now(), |_| true).await.unwrap().is_none());
    sleep(Duration::from_secs(10)).await;
    assert!(is_proved_gone(&inventory, &vm).await);
    assert_eq!(sim.calls().len(), 3);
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
