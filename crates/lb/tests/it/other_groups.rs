//! VMs and scale sets outside the cluster's resource group, of which no Node is left.

use azure_ccm_arm_sim::{Mode, SUBSCRIPTION};
use serde_json::{Value, json};

use crate::{
    azure::{members, model_names_a_pool},
    services::service,
    world::{World, by_ip},
};

/// Gives the scale set in the other group, whose two machines come last.
async fn served_by_two_groups(config: Value) -> (World, String) {
    let mut world = World::new(config);
    world.sim.add_group(SUBSCRIPTION, "workers-rg");
    let set = world.add_set("workers-rg/workers", Mode::Uniform, 2);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    (world, set)
}

#[tokio::test(start_paused = true)]
async fn a_member_stays_for_as_long_as_its_vm_runs_in_another_group() {
    let (mut world, _) = served_by_two_groups(by_ip()).await;
    let staying = world.addresses_of([0, 1, 2]);
    world.sim.delete_vm(&world.machines[3].vm);
    world.machines.truncate(2);
    world.restart();
    world.run(400).await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), staying);
}

#[tokio::test(start_paused = true)]
async fn an_empty_scale_set_in_another_group_does_not_hold_up_the_last_service() {
    let (mut world, set) = served_by_two_groups(json!({})).await;
    for machine in world.machines.split_off(2) {
        world.sim.delete_vm(&machine.vm);
    }
    assert!(model_names_a_pool(&world.sim, &set));
    world.restart();
    world.assert_clears().await;
    assert!(!model_names_a_pool(&world.sim, &set));
}
