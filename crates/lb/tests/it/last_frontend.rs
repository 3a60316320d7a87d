//! Azure refuses to take a load balancer's last frontend. The load balancer has to go with it, or another frontend has to come.

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::{Fault, LOCATION, Mode, network_id};
use azure_ccm_lb::Stage;
use serde_json::{Value, json};

use crate::{
    azure::{add_owners_pool, children, load_balancer_id, owners_address, push},
    multiple::{ON, with_two_load_balancers},
    services::{INTERNAL, annotate, service},
    world::{World, by_ip},
};

fn load_balancer(world: &World) -> Value {
    world.sim.get(&load_balancer_id("kubernetes"))
}

fn refuse_public_ips(world: &World) {
    world.sim.inject(|call| {
        (call.method == "PUT" && call.shape.starts_with("publicip")).then(|| Fault::code(400, "BadRequest"))
    });
}

/// The Service `old` has been deleted from a load balancer that has to stay.
async fn with_an_abandoned_last_frontend() -> World {
    let mut world = World::new(by_ip());
    world.add(service("old", &[80], &[]));
    world.settle().await;
    add_owners_pool(&world.sim);
    world.delete("old");
    world.settle().await;
    world
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_on_its_way_takes_the_place_of_the_last_and_no_node_is_written() {
    let mut world = World::new(json!({}));
    world.add(service("old", &[80], &[]));
    world.settle().await;
    world.writes();
    world.delete("old");
    world.add(service("new", &[80], &[]));
    world.settle().await;
    world.assert_served(&["new"]);
    assert!(!world.services.contains_key("old"));
    let writes = world.writes();
    assert!(
        writes.iter().all(|write| !write.contains("virtualmachine") && write != "DELETE loadbalancers/*"),
        "{writes:?}"
    );
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn the_last_service_does_not_wait_for_one_that_is_stuck() {
    for config in [json!({}), by_ip()] {
        let mut world = World::new(config);
        world.add(service("old", &[80], &[]));
        world.settle().await;
        refuse_public_ips(&world);
        world.add(service("new", &[80], &[]));
        world.run(10).await;
        world.delete("old");
        world.settle().await;
        assert!(!world.services.contains_key("old"), "{:?}", world.failure("old"));
        assert!(load_balancer(&world).is_null(), "{}", world.state());

        world.sim.heal();
        world.run(400).await;
        world.assert_served(&["new"]);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn on_a_load_balancer_that_must_stay_the_last_frontend_goes_when_the_next_comes() {
    let mut world = with_an_abandoned_last_frontend().await;
    assert!(world.services.is_empty(), "{:?}", world.failure("old"));
    assert_eq!(children(&load_balancer(&world), "loadBalancingRules").len(), 0);
    assert_eq!(children(&load_balancer(&world), "frontendIPConfigurations").len(), 1);

    world.add(service("new", &[80], &[]));
    world.run_while(|world| children(&load_balancer(world), "frontendIPConfigurations").len() == 1).await;
    world.assert_served(&["new"]);
    assert_eq!(children(&load_balancer(&world), "frontendIPConfigurations").len(), 1);
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_that_someone_prepared_stays_when_a_service_passes_it_by() {
    let mut world = World::new(json!({}));
    world.sim.put(&load_balancer_id("kubernetes"), json!({"sku": {"name": "Standard"}, "properties": {}}));
    let prepared = load_balancer(&world);
    refuse_public_ips(&world);
    world.add(service("new", &[80], &[]));
    world.run(60).await;
    annotate(world.get("new"), INTERNAL.0, INTERNAL.1);
    world.restart();
    world.settle().await;
    world.assert_served(&["new"]);
    assert_eq!(load_balancer(&world), prepared);
}

#[tokio::test(start_paused = true)]
async fn the_public_ip_of_a_last_frontend_goes_with_it_although_a_namesake_came_between() {
    let mut world = with_an_abandoned_last_frontend().await;
    world.add(service("old", &[80], &[INTERNAL]));
    world.get("old").uid = "0badcafe-0000-4000-8000-000000000001".into();
    world.settle().await;
    world.add(service("new", &[80], &[]));
    world.settle().await;
    world.assert_served(&["old", "new"]);
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_public_ip_of_a_last_frontend_goes_with_it_although_namesakes_came_and_went() {
    let mut world = with_an_abandoned_last_frontend().await;
    for number in 1..=2 {
        world.add(service("old", &[80], &[INTERNAL]));
        world.get("old").uid = format!("0badcaf{number}-0000-4000-8000-000000000001").as_str().into();
        world.settle().await;
        world.delete("old");
        world.settle().await;
    }
    world.add(service("new", &[80], &[]));
    world.settle().await;
    world.assert_served(&["new"]);
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_public_ip_of_a_last_frontend_goes_with_it_although_a_namesake_went_before_it_had_a_finalizer() {
    for is_deletion_seen in [true, false] {
        let mut world = with_an_abandoned_last_frontend().await;
        world.add(service("old", &[80], &[]));
        world.get("old").uid = "0badcafe-0000-4000-8000-000000000001".into();
        world.get("old").stage = Stage::NeedsFinalizer;
        world.settle().await;
        if is_deletion_seen {
            world.services.remove("old");
        } else {
            world.lose("old");
        }
        world.add(service("new", &[80], &[]));
        world.settle().await;
        world.assert_served(&["new"]);
        assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{}", world.state());
    }
}

#[tokio::test(start_paused = true)]
async fn the_public_ip_of_a_last_frontend_goes_with_it_although_it_had_passed_to_another_service() {
    for has_namesake in [false, true] {
        let mut world = World::new(by_ip());
        world.add(service("maker", &[80], &[]));
        world.settle().await;
        add_owners_pool(&world.sim);
        let address = world.address("maker").to_string();
        world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address)]));
        world.settle().await;
        for name in ["maker", "guest"] {
            world.delete(name);
            world.settle().await;
        }
        assert!(world.services.is_empty());

        let mut new = service(if has_namesake { "guest" } else { "new" }, &[80], &[("azure-pip-name", "owner")]);
        new.uid = "0badcafe-0000-4000-8000-000000000002".into();
        owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
        world.add(new);
        world.settle().await;
        assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{has_namesake}:\n{}", world.state());
    }
}

/// `web` has the only frontend of `kubernetes`. The Local Service `late` was frozen after it got a pool there, and before it got rules.
async fn with_the_unused_pool_of_a_frozen_service() -> World {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    push(&world.sim, &load_balancer_id("kubernetes"), "backendAddressPools", json!({"name": "default-late"}));
    world.add(service("late", &[80], &[(ON, "kubernetes"), (INTERNAL.0, "yes!")]));
    world.get("late").health_check_port = Some(32_000);
    world.restart();
    world.settle().await;
    assert!(world.has("pool default-late"), "{}", world.state());
    world
}

#[tokio::test(start_paused = true)]
async fn the_unused_pool_of_a_frozen_service_keeps_no_deleted_services_public_ip() {
    let mut world = with_the_unused_pool_of_a_frozen_service().await;
    world.delete("web");
    world.settle().await;
    assert!(world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());

    annotate(world.get("late"), INTERNAL.0, "false");
    world.settle().await;
    world.assert_served(&["late"]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn the_unused_pool_of_a_frozen_service_keeps_no_address_from_moving() {
    let mut world = with_the_unused_pool_of_a_frozen_service().await;
    let address = world.address("web");
    annotate(world.get("web"), ON, "blue");
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.address("web"), address);
    assert!(load_balancer(&world).is_null(), "{}", world.state());
}

/// The Services are on `kubernetes`, which has to stay.
async fn on_a_load_balancer_that_has_to_stay(names: &[&str]) -> World {
    let mut world = with_two_load_balancers();
    for name in names {
        world.add(service(name, &[80], &[(ON, "kubernetes")]));
        world.settle().await;
    }
    add_owners_pool(&world.sim);
    world.restart();
    world.settle().await;
    world
}

#[tokio::test(start_paused = true)]
async fn a_service_that_cannot_take_the_last_frontend_along_is_told_why() {
    let mut world = on_a_load_balancer_that_has_to_stay(&["web"]).await;
    annotate(world.get("web"), ON, "blue");
    world.settle().await;
    world.assert_fails("web", "last frontend");
    assert!(world.has(" rule <web>"), "{}", world.state());
}

/// `web` is on `kubernetes`, and `api` is on `blue`.
async fn with_one_service_on_each_load_balancer() -> World {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.add(service("api", &[80], &[(ON, "blue")]));
    world.settle().await;
    world
}

#[tokio::test(start_paused = true)]
async fn two_services_that_each_have_a_last_frontend_can_swap_load_balancers() {
    let mut world = with_one_service_on_each_load_balancer().await;
    let addresses = [world.address("web"), world.address("api")];
    annotate(world.get("web"), ON, "blue");
    annotate(world.get("api"), ON, "kubernetes");
    world.run(120).await;
    assert!(world.has("blue rule <web>") && world.has("kubernetes rule <api>"), "{}", world.state());
    world.assert_served(&["web", "api"]);
    assert_eq!([world.address("web"), world.address("api")], addresses);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_shared_address_is_not_said_to_be_bound_by_a_pool() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &world.address("web").to_string())]));
    world.settle().await;
    add_owners_pool(&world.sim);
    world.restart();
    annotate(world.get("web"), ON, "blue");
    world.settle().await;
    world.assert_fails("web", "its address is on load balancer kubernetes");
}

#[tokio::test(start_paused = true)]
async fn of_services_that_all_leave_a_load_balancer_that_has_to_stay_one_keeps_its_rules_there() {
    let mut world = on_a_load_balancer_that_has_to_stay(&["web", "api"]).await;
    annotate(world.get("web"), ON, "blue");
    annotate(world.get("api"), ON, "blue");
    world.run(120).await;
    let (moved, bound) = if world.is_served("web") { ("web", "api") } else { ("api", "web") };
    assert!(world.has(&format!("blue rule <{moved}>")), "{}", world.state());
    assert!(world.has(&format!("kubernetes rule <{bound}>")), "{}", world.state());
    world.assert_fails(bound, "last frontend");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_moves_while_the_only_other_is_deleted_keeps_its_rules() {
    for (moving, deleted) in [("web", "api"), ("api", "web")] {
        let mut world = on_a_load_balancer_that_has_to_stay(&["web", "api"]).await;
        annotate(world.get(moving), ON, "blue");
        world.delete(deleted);
        world.run(120).await;
        assert!(world.has(&format!(" rule <{moving}>")), "{}", world.state());
        assert!(!world.services.contains_key(deleted));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restored_dual_stack_service_keeps_its_rules_on_last_frontends_that_cannot_move() {
    let mut world = with_two_load_balancers();
    world.sim.configure(|knobs| knobs.dual_stack = true);
    world.add_set("dual", Mode::Uniform, 2);
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.get("web").families = vec![Family::V4, Family::V6];
    world.settle().await;
    add_owners_pool(&world.sim);
    world.restore("web");
    world.restart();
    world.settle().await;
    annotate(world.get("web"), ON, "blue");
    world.run(120).await;
    assert_eq!(children(&load_balancer(&world), "loadBalancingRules").len(), 2, "{}", world.state());
    world.assert_fails("web", "last frontend");
}

#[tokio::test(start_paused = true)]
async fn the_last_service_does_not_wait_for_one_that_a_users_private_link_service_keeps_from_coming() {
    let mut world = with_one_service_on_each_load_balancer().await;
    let frontend = json!({"id": children(&load_balancer(&world), "frontendIPConfigurations")[0]["id"]});
    let link = json!({"location": LOCATION, "properties": {"loadBalancerFrontendIpConfigurations": [frontend]}});
    world.sim.put(&network_id("privateLinkServices", "owner"), link);
    world.restart();
    annotate(world.get("web"), ON, "blue");
    world.run(120).await;
    world.assert_fails("web", "owner");
    world.delete("api");
    world.run(120).await;
    assert!(!world.services.contains_key("api"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_comes_with_a_last_frontend_takes_the_place_of_the_last_one() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "blue")]));
    world.add(service("old", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    annotate(world.get("web"), ON, "kubernetes");
    world.delete("old");
    world.run_while(|world| !load_balancer(world).is_null()).await;
    assert!(world.has("kubernetes rule <web>") && !world.services.contains_key("old"), "{}", world.state());
}
