//! Requests and plans grow with what changed, not with the size of the cluster.

use std::time::Duration;

use azure_ccm_arm_sim::Mode;
use serde_json::json;

use crate::{
    azure::members,
    multiple,
    services::service,
    world::{World, by_ip},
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
    assert!(world.sim.calls().len() <= 12 * 7, "{:?}", world.sim.counts());
    world.assert_clears().await;
    assert!(!world.sim.calls().iter().any(|call| call.throttled));
}

#[tokio::test(start_paused = true)]
async fn a_cluster_with_no_service_only_looks_for_orphans() {
    let mut world = World::new(by_ip());
    world.run(1000).await;
    assert!(world.sim.calls().len() <= 4 * 7, "{:?}", world.sim.counts());
    assert_eq!(world.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn services_that_come_together_share_one_write_of_each_resource() {
    let mut world = World::new(by_ip());
    world.settle().await;
    (0..20).for_each(|at| world.add(service(&format!("web-{at}"), &[80], &[])));
    world.settle().await;
    let mut writes: Vec<_> = world.writes().into_iter().filter(|write| !write.contains("publicip")).collect();
    writes.sort();
    assert_eq!(
        writes,
        ["PUT loadbalancers/*", "PUT loadbalancers/*/backendaddresspools/*", "PUT networksecuritygroups/*"]
    );
    world.assert_served(&["web-0", "web-19"]);
}

#[tokio::test(start_paused = true)]
async fn first_endpoints_count_at_once_and_later_ones_are_gathered() {
    let mut world = World::empty(multiple::config(json!([{"name": "kubernetes", "primaryVMSet": "set"}])));
    world.add_set("set", Mode::Uniform, 2);
    world.add(service("web", &[80], &[]));
    world.get("web").health_check_port = Some(32_000);
    world.settle().await;
    for (machine, seconds) in [(0, 0..10), (1, 30..40)] {
        world.endpoints.insert("web".into(), [world.machines[machine].vm.node_name.as_str().into()].into());
        let has_moved =
            |world: &World| members(&world.sim, "kubernetes", "default-web") == world.addresses_of([machine]);
        let took = world.run_until(Duration::from_mins(1), has_moved).await;
        assert!(seconds.contains(&took.as_secs()), "{took:?}");
        world.settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_services_that_come_together_share_one_write_of_the_load_balancer_at_azures_speed() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.recorded_speed = true);
    world.run(30).await;
    (0..20).for_each(|number| world.add(service(&format!("web-{number}"), &[80], &[])));
    world.settle().await;
    world.assert_served(&["web-0", "web-19"]);
    let writes = world.writes();
    assert_eq!(writes.iter().filter(|write| *write == "PUT loadbalancers/*").count(), 1, "{writes:?}");
}
