//! Requests grow with what changed, not with the size of the cluster.

use std::time::Duration;

use azure_ccm_arm_sim::Mode;

use crate::world::{World, by_ip, service};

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
