//! Requests and plans grow with what changed, not with the size of the cluster.

use std::time::Duration;

use azure_ccm_arm_sim::Mode;
use serde_json::json;

use crate::{
    azure::members,
    multiple,
    world::{World, by_ip, service},
};

#[tokio::test(start_paused = true)]
async fn a_settled_cluster_pays_only_for_what_changes() {
    let mut world = World::empty(by_ip());
    let set = world.add_set("set", Mode::Uniform, 50);
    (0..100).for_each(|at| world.add(service(&format!("web-{at}"), &[80], &[])));
    world.settle().await;
    assert!(world.services.values().all(|service| !service.published.is_empty()));
    assert!(world.writes().len() < 120);

    world.grow(&set, 1);
    world.run(10).await;
    assert_eq!(world.writes(), ["PUT loadbalancers/*/backendaddresspools/*"]);

    world.get("web-7").health_check_port = Some(32_000);
    world.run(10).await;
    assert_eq!(world.writes(), ["PUT loadbalancers/*"]);

    world.restart();
    world.add(service("late", &[80], &[]));
    world.run_until(Duration::from_mins(1), |world| !world.services["late"].published.is_empty()).await;
    assert!(world.sim.calls().len() <= 25);
    assert_eq!(world.writes(), ["PUT publicipaddresses/*", "PUT loadbalancers/*", "PUT networksecuritygroups/*"]);

    world.run(3600).await;
    assert!(world.sim.calls().len() <= 12 * 6, "{:?}", world.sim.counts());
    world.assert_clears().await;
    assert!(!world.sim.calls().iter().any(|call| call.throttled));
}

#[tokio::test(start_paused = true)]
async fn a_cluster_with_no_service_asks_nothing() {
    let mut world = World::new(by_ip());
    world.run(1000).await;
    assert!(world.sim.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_new_pool_waits_for_the_rules_of_most_of_its_services() {
    let mut world = World::new(by_ip());
    world.add(service("first", &[80], &[]));
    world.run_until(Duration::from_millis(600), |_| false).await;
    (0..5).for_each(|at| world.add(service(&format!("web-{at}"), &[80], &[])));
    world.settle().await;
    let writes: Vec<_> = world.writes().into_iter().filter(|write| write.contains("loadbalancers")).collect();
    assert_eq!(writes, ["PUT loadbalancers/*", "PUT loadbalancers/*", "PUT loadbalancers/*/backendaddresspools/*"]);
    world.assert_served(&["first", "web-4"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_and_the_read_after_it_cost_one_plan() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.get("web").health_check_port = Some(32_000);
    let mut plans = 0;
    let count = |_: &World| {
        plans += 1;
        false
    };
    world.run_until(Duration::from_secs(10), count).await;
    assert_eq!(plans, 2, "one that starts the write, and one that finds it done");
}

#[tokio::test(start_paused = true)]
async fn endpoints_call_for_a_plan_only_when_they_are_due() {
    let mut world = World::empty(multiple::config(json!([{"name": "kubernetes", "primaryVMSet": "set"}])));
    world.add_set("set", Mode::Uniform, 2);
    world.add(service("web", &[80], &[]));
    world.get("web").health_check_port = Some(32_000);
    world.settle().await;
    for (machine, seconds) in [(0, 0), (1, 30)] {
        world.endpoints.insert("web".into(), [world.machines[machine].vm.node_name.as_str().into()].into());
        assert_eq!(world.wait_after_endpoints().await.as_secs(), seconds);
        world.settle().await;
        assert_eq!(members(&world.sim, "kubernetes", "default-web"), world.addresses_of([machine]));
    }
}

#[tokio::test(start_paused = true)]
async fn while_addresses_queue_a_new_service_joins_the_next_plan_and_a_change_does_not_wait() {
    let mut world = World::new(by_ip());
    world.add(service("old", &[80], &[]));
    world.settle().await;
    (0..150).for_each(|at| world.add(service(&format!("web-{at}"), &[80], &[])));
    world.run_until(Duration::from_millis(100), |_| false).await;
    world.add(service("new", &[80], &[]));
    assert!(!world.give_services());
    world.get("old").health_check_port = Some(32_000);
    assert!(world.give_services());
    world.settle().await;
    world.assert_served(&["old", "new"]);
}
