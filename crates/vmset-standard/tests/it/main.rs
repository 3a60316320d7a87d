//! Availability sets and standalone VMs.
#![allow(clippy::unwrap_used)]

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{GroupId, Priority};
use azure_ccm_arm_sim::{Fault, GROUP, SUBSCRIPTION, Sim};
use azure_ccm_inventory::{Inventory, Policy};
use azure_ccm_vmset::{
    Error, Freshness, Read, Registry, Search, VmSet,
    conformance::{self, Subject},
};
use azure_ccm_vmset_standard::Standard;

fn build(inventory: Inventory) -> Arc<dyn VmSet> {
    Arc::new(Standard::new(inventory, Policy::ttl(Duration::from_mins(10))))
}

#[tokio::test(start_paused = true)]
async fn availability_sets_conform() {
    conformance::run(Subject { build, add_machines: |sim, count| sim.grow(&sim.add_availability_set("set"), count) })
        .await;
}

#[tokio::test(start_paused = true)]
async fn standalone_vms_conform_whatever_their_host_names() {
    let add_machines =
        |sim: &Sim, count| (0..count).map(|n| sim.add_vm(&format!("worker-{n}"), &format!("WIN{n}"))).collect();
    conformance::run(Subject { build, add_machines }).await;
}

#[tokio::test(start_paused = true)]
async fn a_host_name_beats_a_resource_name_and_a_shared_one_is_refused() {
    let sim = Sim::new();
    let vms = [("a", "other"), ("b", "a"), ("c", "clone"), ("d", "clone"), ("e", "image")]
        .map(|(name, host)| sim.add_vm(name, host));
    let inventory = conformance::inventory(&sim);
    let registry = Registry::new(inventory.clone(), vec![build(inventory)]);
    let find = async |name: &str| {
        let read = Read::new(Freshness::Ttl, Priority::Normal);
        registry.find_by_node_names(&[name.into()], &GroupId::new(SUBSCRIPTION, GROUP), read).await.remove(0)
    };
    assert_eq!(find("a").await.unwrap().unwrap().to_string(), vms[1].provider_id());
    assert_eq!(find("e").await.unwrap().unwrap().to_string(), vms[4].provider_id());
    assert!(matches!(find("clone").await, Err(Error::Ambiguous(_))));
}

#[tokio::test(start_paused = true)]
async fn a_vm_without_a_host_name_beats_the_old_one_whose_disk_it_was_made_from() {
    let sim = Sim::new();
    sim.add_vm("worker-old", "worker");
    let rebuilt = sim.add_vm("worker", "");
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let (names, group) = (["worker".into()], GroupId::new(SUBSCRIPTION, GROUP));
    let found = build(conformance::inventory(&sim)).find_by_node_names(&names, &group, Search::Thorough, read).await;
    assert_eq!(found[0].clone().unwrap().unwrap().to_string(), rebuilt.provider_id());
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_the_list_lacks_beats_a_clone_with_its_host_name() {
    let sim = Sim::new();
    sim.add_vm("clone", "worker");
    tokio::time::sleep(Duration::from_mins(2)).await;
    sim.configure(|knobs| knobs.list_lag = Duration::from_mins(1));
    let worker = sim.add_vm("worker", "worker");
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    let (names, group) = (["worker".into()], GroupId::new(SUBSCRIPTION, GROUP));
    let found = build(conformance::inventory(&sim)).find_by_node_names(&names, &group, Search::Thorough, read).await;
    assert_eq!(found[0].clone().unwrap().unwrap().to_string(), worker.provider_id());
}

#[tokio::test(start_paused = true)]
async fn many_vms_that_are_not_named_after_their_hosts_cost_one_list() {
    let sim = Sim::new();
    let vms: Vec<_> = (0..50).map(|n| sim.add_vm(&format!("vm-{n}"), &format!("host-{n}"))).collect();
    let names: Vec<_> = vms.iter().map(|vm| vm.node_name.as_str().into()).collect();
    let (read, group) = (Read::new(Freshness::Ttl, Priority::Normal), GroupId::new(SUBSCRIPTION, GROUP));
    let found = build(conformance::inventory(&sim)).find_by_node_names(&names, &group, Search::Quick, read).await;
    assert!(found.iter().all(|found| matches!(found, Ok(Some(_)))));
    assert!(sim.calls().iter().all(|call| call.shape == "virtualmachines"));
}

#[tokio::test(start_paused = true)]
async fn a_listed_vm_is_found_although_its_host_name_may_not_be_asked_for() {
    let sim = Sim::new();
    let vm = sim.add_vm("vm", "host");
    sim.inject(|call| call.path.ends_with("/host").then(|| Fault::code(403, "AuthorizationFailed")));
    let (read, group) = (Read::new(Freshness::Ttl, Priority::Normal), GroupId::new(SUBSCRIPTION, GROUP));
    let kind = build(conformance::inventory(&sim));
    let found = kind.find_by_node_names(&["host".into()], &group, Search::Thorough, read).await;
    assert_eq!(found[0].clone().unwrap().unwrap().to_string(), vm.provider_id());
}
