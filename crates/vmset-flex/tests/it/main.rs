//! Flexible scale sets.
#![allow(clippy::unwrap_used)]

use std::{sync::Arc, time::Duration};

use azure_ccm_arm::Priority;
use azure_ccm_arm_sim::{Mode, Sim};
use azure_ccm_inventory::{Inventory, Policy};
use azure_ccm_vmset::{
    Freshness, Read, VmSet,
    conformance::{self, Subject},
};
use azure_ccm_vmset_flex::Flex;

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
