//! What Azure drops, adds, ignores or leaves behind.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, IfNoneMatch, Mode};
use azure_ccm_lb::Protocol;
use serde_json::json;

use crate::{
    azure::{children, load_balancer_id, members, model_names_a_pool, push},
    multiple,
    services::{annotate, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn tags_of_a_policy_and_dropped_fields_delay_no_service_and_writes_come_to_an_end() {
    let mut world = World::new(
        json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "tags": "team=a", "systemTags": "team"}),
    );
    world.sim.configure(|knobs| {
        knobs.policy_added_tags.insert("cost-center".into(), "7".into());
        knobs.policy_replaced_tags.insert("team".into(), "platform".into());
        knobs.dropped_fields = vec!["probes.probeThreshold".into(), "loadBalancingRules.enableTcpReset".into()];
    });
    world.add(service("web", &[80], &[]));
    world.run(15).await;
    world.assert_served(&["web"]);
    world.settle().await;
    world.writes();
    world.run(3600).await;
    assert_eq!(world.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_false_404_overwrites_no_load_balancer_even_if_create_only_is_ignored() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.if_none_match = IfNoneMatch::Ignored);
    let id = load_balancer_id("kubernetes");
    world
        .sim
        .put(&id, json!({"sku": {"name": "Standard"}, "properties": {"backendAddressPools": [{"name": "owners"}]}}));
    let began = tokio::time::Instant::now();
    world.sim.inject(move |call| {
        let is_hidden =
            call.method == "GET" && call.shape == "loadbalancers/*" && began.elapsed() < Duration::from_secs(20);
        is_hidden.then(|| Fault::code(404, "ResourceNotFound"))
    });
    world.add(service("web", &[80], &[]));
    world.run(120).await;
    world.assert_served(&["web"]);
    assert!(world.state().contains("pool owners"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_migration_leaves_no_model_or_instance_naming_the_pool() {
    let mut world = World::new(json!({}));
    let emptied = world.add_set("emptied", Mode::Uniform, 1);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let last = world.machines.pop().unwrap();
    world.sim.remove(&last.vm.id);
    assert!(model_names_a_pool(&world.sim, &emptied));

    world.reconfigure(
        json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "enableMigrateToIPBasedBackendPoolAPI": true}),
    );
    world.run_while(|world| world.is_reachable("web")).await;
    world.settle().await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of([0, 1]));
    let ids = world.machines.iter().flat_map(|machine| [&machine.vm.id, machine.set.as_ref().unwrap()]);
    for id in ids.chain([&emptied]) {
        assert!(!model_names_a_pool(&world.sim, id), "{id}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_of_the_load_balancer_leaves_out_its_nic_members() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.writes();
    world.add(service("more", &[80], &[]));
    world.settle().await;
    let calls = world.sim.calls();
    let put = calls.iter().find(|call| call.kind() == "PUT loadbalancers/*").unwrap();
    assert!(!put.body.to_string().contains("virtualMachineScaleSets"), "{}", put.body);
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of([0, 1]));
}

#[tokio::test(start_paused = true)]
async fn many_services_with_long_names_share_a_managed_address() {
    let mut world = World::new(by_ip());
    world.add(service("first", &[80], &[]));
    world.settle().await;
    let address = world.address("first").to_string();
    let names: Vec<_> = (1..8).map(|at| format!("{}{at}", "x".repeat(60))).collect();
    for (name, port) in names.iter().zip(81..) {
        world.add(service(name, &[port], &[]));
        annotate(world.get(name), "azure-load-balancer-ipv4", &address);
    }
    world.settle().await;
    world.assert_served(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.delete("first");
    world.settle().await;
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn someone_elses_ip_based_pool_keeps_one_of_several_load_balancers() {
    let mut world = World::empty(multiple::config(json!([{"name": "kubernetes", "primaryVMSet": "set"}])));
    world.add_set("set", Mode::Uniform, 1);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let id = load_balancer_id("kubernetes");
    let addresses = json!([{"name": "appliance", "properties": {"ipAddress": "10.0.50.1"}}]);
    push(
        &world.sim,
        &id,
        "backendAddressPools",
        json!({"name": "owners-pool", "properties": {"loadBalancerBackendAddresses": addresses}}),
    );
    world.delete("web");
    world.settle().await;
    assert!(world.services.is_empty());
    assert_eq!(children(&world.sim.get(&id), "backendAddressPools").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_port_with_a_probe_of_its_own_leaves_the_others_of_a_local_service_to_kube_proxy() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[53, 80, 443], &[("port_443_health-probe_port", "10254")]));
    world.get("web").ports[0].protocol = Protocol::Udp;
    world.get("web").health_check_port = Some(32_000);
    world.settle().await;
    let state = world.state();
    for (rule, probe) in [("UDP-53", "TCP-32000"), ("TCP-80", "TCP-32000"), ("TCP-443", "TCP-443")] {
        let line = state.lines().find(|line| line.contains(&format!("rule <web>-{rule} "))).unwrap();
        assert!(line.contains(&format!("probe=<web>-{probe} ")), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_configured_tag_that_a_policy_denies_holds_up_no_change_of_a_service() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.add(service("going", &[81], &[]));
    world.settle().await;
    world
        .sim
        .inject(|call| call.body["tags"]["team"].is_string().then(|| Fault::code(403, "RequestDisallowedByPolicy")));
    world.reconfigure(json!({"tags": "team=denied"}));
    world.get("web").ports[0].port = 8080;
    world.delete("going");
    world.settle().await;
    assert!(world.is_reachable("web"), "{}", world.state());
    assert!(!world.services.contains_key("going"));
}
