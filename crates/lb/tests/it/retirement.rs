//! Load balancers that have no frontend.

use azure_ccm_arm_sim::Fault;
use serde_json::{Value, json};

use crate::{
    azure::balancer_id,
    world::{INTERNAL, World, annotate, service},
};

const HEIR: &str = "k8s-azure-service";

fn balancer(world: &World) -> Value {
    world.sim.get(&balancer_id("kubernetes"))
}

fn refuse_addresses(world: &World) {
    world.sim.inject(|call| {
        (call.method == "PUT" && call.shape.starts_with("publicip")).then(|| Fault::code(400, "BadRequest"))
    });
}

/// The Service `old` has gone while `new` cannot get its address. Tags that the config does not name are pruned.
async fn with_a_spared_balancer() -> World {
    let mut world = World::new(json!({"tags": "team=a", "systemTags": "team"}));
    world.add(service("old", &[80], &[]));
    world.settle().await;
    refuse_addresses(&world);
    world.add(service("new", &[80], &[]));
    world.run(10).await;
    world.delete("old");
    world.settle().await;
    assert_eq!(balancer(&world)["properties"]["frontendIPConfigurations"], json!([]));
    assert_eq!(balancer(&world)["tags"], json!({"team": "a", HEIR: "default/new"}));
    world
}

#[tokio::test(start_paused = true)]
async fn one_that_is_spared_for_a_service_serves_it_and_keeps_no_trace() {
    let mut world = with_a_spared_balancer().await;
    let spared = balancer(&world);
    world.restart();
    world.run(600).await;
    assert_eq!(balancer(&world), spared);

    world.sim.heal();
    world.restart();
    world.settle().await;
    world.assert_served(&["new"]);
    assert_eq!(balancer(&world)["tags"], json!({"team": "a"}));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn one_that_is_spared_goes_when_its_service_stays_away_even_after_a_restart() {
    for restarts in [false, true] {
        let mut world = with_a_spared_balancer().await;
        world.sim.heal();
        annotate(world.get("new"), INTERNAL.0, INTERNAL.1);
        if restarts {
            world.restart();
        }
        world.settle().await;
        world.assert_served(&["new"]);
        assert!(balancer(&world).is_null(), "{}", world.state());
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_is_spared_goes_before_the_last_service_of_any_kind() {
    let mut world = with_a_spared_balancer().await;
    world.sim.heal();
    annotate(world.get("new"), INTERNAL.0, INTERNAL.1);
    world.restart();
    world.assert_clears().await;
    assert!(balancer(&world).is_null(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn one_that_someone_prepared_stays_when_a_service_passes_it_by() {
    let mut world = World::new(json!({"tags": "team=a"}));
    world.sim.put(&balancer_id("kubernetes"), json!({"sku": {"name": "Standard"}, "properties": {}}));
    refuse_addresses(&world);
    world.add(service("new", &[80], &[]));
    world.run(60).await;
    annotate(world.get("new"), INTERNAL.0, INTERNAL.1);
    world.restart();
    world.settle().await;
    world.assert_served(&["new"]);
    assert_eq!(balancer(&world)["tags"], json!({"team": "a"}));
}
