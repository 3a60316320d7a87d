//! Flexible scale sets.
#![allow(clippy::unwrap_used)]

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{GroupId, Priority, compute::VirtualMachine};
use azure_ccm_arm_sim::{GROUP, Mode, SUBSCRIPTION, Sim};
use azure_ccm_inventory::{Inventory, Policy};
use azure_ccm_vmset::{
    AddressScope, Detail, Freshness, PowerStatus, Read, Search, VmSet,
    conformance::{self, Subject},
};
use azure_ccm_vmset_flex::Flex;
use tokio::time::sleep;

fn build(inventory: Inventory) -> Arc<dyn VmSet> {
    Arc::new(Flex::new(inventory, Policy::ttl(Duration::from_mins(15))))
}

#[tokio::test(start_paused = true)]
async fn it_conforms() {
    conformance::run(Subject {
        build,
        add_machines: |sim, count| sim.grow(&sim.add_scale_set("set", Mode::Flexible), count),
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn it_leaves_standalone_and_missing_vms_to_others() {
    let sim = Sim::new();
    let (alone, deleted) =
        (sim.add_vm("alone", "alone"), sim.grow(&sim.add_scale_set("set", Mode::Flexible), 1).remove(0));
    sim.delete_vm(&deleted);
    let flex = build(conformance::inventory(&sim));
    for vm in [alone, deleted] {
        assert!(
            !flex
                .claims(&vm.provider_id().parse().unwrap(), Read::new(Freshness::Ttl, Priority::Normal))
                .await
                .unwrap()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn machines_are_found_and_described_whatever_azure_leaves_out() {
    for is_complete in [true, false] {
        let sim = Sim::new();
        sim.configure(|knobs| {
            knobs.vm_zones = false;
            knobs.expanded_list_has_models = is_complete;
            knobs.flexible_vm_has_fault_domain = is_complete;
        });
        let vms = sim.grow(&sim.add_scale_set("set", Mode::Flexible), 5);
        sim.set_power(&vms[0], "deallocated");
        let flex = build(conformance::inventory(&sim));
        let read = Read::new(Freshness::Ttl, Priority::Normal);

        let names: Vec<_> = vms.iter().map(|vm| vm.node_name.as_str().into()).collect();
        let found = flex.find_by_node_names(&names, &GroupId::new(SUBSCRIPTION, GROUP), Search::Quick, read).await;
        let ids: Vec<_> = found.into_iter().map(|id| id.unwrap().unwrap()).collect();
        flex.prefetch(&ids, Detail::State, read).await;
        assert_eq!(flex.power_status(&ids[0], read).await.unwrap(), PowerStatus::Deallocated);
        assert!(sim.calls().iter().all(|call| !call.shape.ends_with('*')), "lists should have answered");

        let machine = flex.machine(&ids[1], read).await.unwrap();
        assert_eq!(machine.addresses[0].private, vms[1].addresses[0]);
        assert_eq!(machine.fault_domain, Some(is_complete.into()));
    }
}

#[test]
fn a_vm_in_no_zone_may_have_a_null_one() {
    let stub = r#"{"name":"set_1a2b3c4d","zones":[null]}"#;
    let vm: VirtualMachine = serde_json::from_str(stub).unwrap();
    assert!(vm.zones.is_empty());
    assert_eq!(serde_json::to_string(&vm).unwrap(), stub);
}

#[tokio::test(start_paused = true)]
async fn lists_give_the_addresses_of_vms_that_show_no_zone_or_fault_domain() {
    let sim = Sim::new();
    sim.configure(|knobs| {
        knobs.vm_zones = false;
        knobs.flexible_vm_has_fault_domain = false;
    });
    let vms = sim.grow(&sim.add_scale_set("set", Mode::Flexible), 5);
    let ids: Vec<_> = vms.iter().map(|vm| vm.provider_id().parse().unwrap()).collect();
    let flex = build(conformance::inventory(&sim));
    let read = Read::new(Freshness::Ttl, Priority::Normal);
    const TTL: Duration = Duration::from_mins(10);
    // The second time, what is cached expires between the prefetch and the reads.
    for _ in 0..2 {
        flex.prefetch(&ids, Detail::Addresses, read).await;
        sleep(Duration::from_secs(2)).await;
        for (vm, id) in vms.iter().zip(&ids) {
            assert_eq!(flex.addresses(id, AddressScope::All, read).await.unwrap()[0].private, vm.addresses[0]);
        }
        sleep(TTL - Duration::from_secs(3)).await;
    }
    assert!(sim.calls().iter().all(|call| !call.shape.ends_with('*')), "lists should have answered");
}
