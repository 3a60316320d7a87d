//! Several standard load balancers.

use std::time::Duration;

use azure_ccm_arm_sim::{Mode, network_id};
use serde_json::{Value, json};

use crate::{
    azure::{add_owners_pool, members, nsg_id, owners_address},
    services::{INTERNAL, ON_NODES, annotate, service},
    world::World,
};

pub const ON: &str = "azure-load-balancer-configurations";

pub fn config(entries: Value) -> Value {
    json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "multipleStandardLoadBalancerConfigurations": entries})
}

/// Sets `one` and `two` have two machines each, and `spare` has two that are nobody's.
fn cluster(blue: Value) -> World {
    let mut entry = json!({"name": "blue", "primaryVMSet": "TWO"});
    entry.as_object_mut().unwrap().extend(blue.as_object().unwrap().clone());
    let mut world = World::empty(config(json!([{"name": "kubernetes", "primaryVMSet": "one"}, entry])));
    ["one", "two", "spare"].into_iter().for_each(|name| drop(world.add_set(name, Mode::Uniform, 2)));
    world
}

fn home(world: &World, name: &str) -> Vec<String> {
    world
        .state()
        .lines()
        .filter(|line| line.contains(&format!(" rule <{name}>")))
        .map(|line| line.split(' ').nth(1).unwrap().to_owned())
        .collect()
}

pub fn with_two_load_balancers() -> World {
    let entries = json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two"}]);
    let mut world = World::empty(config(entries));
    world.add_set("one", Mode::Uniform, 1);
    world.add_set("two", Mode::Uniform, 1);
    world
}

#[tokio::test(start_paused = true)]
async fn selectors_place_services_and_nodes_and_a_restart_moves_nothing() {
    let labels = json!({"matchLabels": {"side": "blue"}});
    let mut world =
        cluster(json!({"serviceLabelSelector": labels, "serviceNamespaceSelector": labels, "nodeSelector": labels}));
    world.machines[5].labels.insert("side", "blue");
    let blue = || [("side".to_owned(), "blue".to_owned())].into();
    for (name, namespace) in
        [("plain", Ok(Default::default())), ("unknown", Err("forbidden".to_owned())), ("blue", Ok(blue()))]
    {
        world.add(service(name, &[80], &[]));
        (world.get(name).labels, world.get(name).namespace_labels) = (blue(), Some(namespace));
        world.settle().await;
        assert_eq!(members(&world.sim, "kubernetes", "kubernetes").len(), if name == "blue" { 3 } else { 6 });
    }
    assert_eq!([home(&world, "plain"), home(&world, "blue")], [["kubernetes"], ["blue"]]);
    assert_eq!(members(&world.sim, "blue", "kubernetes"), world.addresses_of([2, 3, 5]));
    world.assert_fails("unknown", "forbidden");
    world.assert_quiet().await;

    world.delete("blue");
    world.settle().await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes").len(), 6);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_moves_with_its_address_but_not_off_a_shared_one() {
    let mut world = cluster(json!({}));
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.add(service("nowhere", &[80], &[(ON, "green")]));
    world.settle().await;
    world.assert_fails("nowhere", "no load balancer takes it");
    let address = world.address("web");
    annotate(world.get("web"), ON, "Blue");
    world.settle().await;
    assert_eq!((home(&world, "web"), world.address("web")), (vec!["blue".to_owned()], address));

    world.add(service("sharing", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    annotate(world.get("web"), ON, "kubernetes");
    world.settle().await;
    world.assert_fails("web", "its address is on load balancer blue");
    assert_eq!([home(&world, "web"), home(&world, "sharing")], [["blue"], ["blue"]]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_closed_load_balancer_keeps_its_services_and_takes_no_more() {
    let mut world = cluster(json!({}));
    world.add(service("old", &[80], &[(ON, "blue")]));
    world.settle().await;
    world.reconfigure(config(json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two", "allowServicePlacement": false}])));
    world.assert_quiet().await;
    world.add(service("new", &[80], &[(ON, "blue")]));
    world.settle().await;
    world.assert_served(&["old"]);
    world.assert_fails("new", "no load balancer takes it");
}

#[tokio::test(start_paused = true)]
async fn a_new_service_goes_where_it_fits() {
    let mut world = cluster(json!({}));
    let ports = |count: u16| (1..=count).collect::<Vec<_>>();
    for (name, count) in [("first", 200), ("second", 250), ("third", 100), ("fourth", 51)] {
        world.add(service(name, &ports(count), &[]));
    }
    world.settle().await;
    assert_eq!(
        [&home(&world, "first")[0], &home(&world, "second")[0], &home(&world, "third")[0]],
        ["kubernetes", "blue", "kubernetes"]
    );
    world.assert_fails("fourth", "limit of 300 rules");
}

#[tokio::test(start_paused = true)]
async fn members_keep_their_nsg_entries_until_the_rules_have_moved_to_the_local_pool() {
    let mut world = cluster(json!({}));
    let to_nodes = ON_NODES;
    world.add(service("web", &[80], &[(ON, "kubernetes"), to_nodes, ("azure-allowed-ip-ranges", "203.0.113.0/24")]));
    world.settle().await;
    world.endpoints.insert("web".into(), [world.machines[0].vm.node_name.as_str().into()].into());
    world.get("web").health_check_port = Some(32_000);
    // The world fails a test in which the guard refuses a write, as it would one that shut a member of the old pool.
    world.settle().await;
    let nsg = world.sim.get(&nsg_id()).to_string();
    let has_entry = |address: &std::net::IpAddr| nsg.contains(&format!("\"{address}\""));
    assert_eq!(world.addresses_of([0, 1]).iter().map(has_entry).collect::<Vec<_>>(), [true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_local_service_has_a_pool_that_follows_its_endpoints_in_batches() {
    let mut world = cluster(json!({}));
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    let place = |world: &mut World, at: usize| {
        world.endpoints.insert("web".into(), [world.machines[at].vm.node_name.as_str().into()].into())
    };
    place(&mut world, 0);
    world.get("web").health_check_port = Some(32_000);
    let uses_an_empty_pool =
        |state: &str| state.contains("pool default-web []") && state.contains("backendAddressPool=default-web");
    world.run_while(|world| !uses_an_empty_pool(&world.state())).await;
    assert!(world.state().contains("backendAddressPool=default-web"));

    world.writes();
    for at in [1, 2, 3, 4, 5] {
        place(&mut world, at);
        world.run(2).await;
    }
    let took = world
        .run_until(Duration::from_mins(1), |world| {
            members(&world.sim, "kubernetes", "default-web") == world.addresses_of([5])
        })
        .await;
    assert!(took < Duration::from_secs(25));
    assert_eq!(world.writes(), ["PUT loadbalancers/*/backendaddresspools/*"]);
    world.assert_quiet().await;

    world.get("web").health_check_port = None;
    world.settle().await;
    assert!(!world.state().contains("default-web"));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_turns_internal_stays_with_its_configuration() {
    let mut world = cluster(json!({}));
    world.add(service("web", &[80], &[(ON, "blue")]));
    world.settle().await;
    world.get("web").annotations.clear();
    annotate(world.get("web"), INTERNAL.0, INTERNAL.1);
    world.restart();
    world.settle().await;
    assert_eq!(home(&world, "web"), ["blue-internal"]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_turns_local_again_is_never_sent_to_the_nodes_that_it_had_before() {
    let mut world = cluster(json!({}));
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.endpoints.insert("web".into(), [world.machines[0].vm.node_name.as_str().into()].into());
    for health_check_port in [Some(32_000), None] {
        world.get("web").health_check_port = health_check_port;
        world.settle().await;
    }
    world.endpoints.insert("web".into(), [world.machines[1].vm.node_name.as_str().into()].into());
    world.get("web").health_check_port = Some(32_000);
    world.run_to(|world| world.state().contains("backendAddressPool=default-web")).await;
    assert_eq!(members(&world.sim, "kubernetes", "default-web"), world.addresses_of([1]));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_stops_being_local_keeps_its_pool_until_the_clusters_has_members() {
    let mut world = cluster(json!({}));
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.endpoints.insert("web".into(), [world.machines[0].vm.node_name.as_str().into()].into());
    world.get("web").health_check_port = Some(32_000);
    world.settle().await;
    world.get("web").health_check_port = None;
    let uses_an_empty_pool =
        |state: &str| state.contains("pool kubernetes []") && state.contains("backendAddressPool=kubernetes");
    world.run_while(|world| !uses_an_empty_pool(&world.state())).await;
    world.assert_served(&["web"]);
    assert!(!world.state().contains("default-web"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_can_move_although_a_frontend_with_its_name_stays_for_another() {
    let mut world = cluster(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "203.0.113.7");
    let pin = ("azure-pip-name", "owner");
    world.add(service("web", &[80], &[pin]));
    world.settle().await;
    world.add(service("guest", &[81], &[pin]));
    world.settle().await;
    add_owners_pool(&world.sim);
    world.get("web").annotations.clear();
    world.restart();
    world.settle().await;

    annotate(world.get("web"), ON, "blue");
    world.settle().await;
    world.assert_served(&["web", "guest"]);
    assert_eq!(home(&world, "web"), ["blue"]);
}
