//! Public IPs: whose they are, how they are shared, and that none is lost or leaked.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, SUBSCRIPTION, network_id};
use serde_json::json;

use crate::{
    azure::{address_id, children, load_balancer_id, nsg_id, owners_address, push},
    services::{INTERNAL, annotate, name_prefix, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn an_owners_address_in_another_group_is_left_as_it_was() {
    let mut world = World::new(json!({"tags": "team=edge"}));
    world.sim.add_group(SUBSCRIPTION, "far");
    let id = network_id("publicIPAddresses", "owner").replace("cluster-rg", "far");
    owners_address(&world.sim, &id, "203.0.113.7");
    world.add(service(
        "web",
        &[80],
        &[("azure-load-balancer-ipv4", "203.0.113.7"), ("azure-load-balancer-resource-group", "FAR")],
    ));
    world.settle().await;
    assert_eq!(world.address("web").to_string(), "203.0.113.7");
    world.assert_clears().await;
    assert!(!world.writes().iter().any(|write| write.contains("publicipaddresses")));
    assert_eq!(world.sim.get(&id)["tags"], json!({"service": "billing"}));
}

#[tokio::test(start_paused = true)]
async fn a_managed_address_goes_with_the_last_service_that_shares_it() {
    let mut world = World::new(by_ip());
    world.add(service("first", &[80], &[("azure-dns-label-name", "shop")]));
    world.settle().await;
    let address = world.address("first").to_string();
    world.add(service("second", &[443], &[("azure-load-balancer-ipv4", &address)]));
    world.add(service("clashing", &[80], &[("azure-load-balancer-ipv4", &address)]));
    world.add(service("labelled", &[81], &[("azure-load-balancer-ipv4", &address), ("azure-dns-label-name", "other")]));
    world.settle().await;
    world.assert_fails("clashing", &format!("port 80 of its address is taken by rule {}-TCP-80", name_prefix("first")));
    world.assert_fails("labelled", "is set by Service default/first");

    world.delete("first");
    world.run_while(|world| world.is_reachable("second")).await;
    world.assert_served(&["second", "clashing", "labelled"]);
    assert_eq!(world.address("clashing").to_string(), address);
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_leaves_a_shared_frontend_leaves_it_to_the_other() {
    let mut world = World::new(by_ip());
    let pinned = |address| [INTERNAL, ("azure-load-balancer-ipv4", address)];
    world.add(service("first", &[80], &pinned("10.0.100.1")));
    world.add(service("second", &[443], &pinned("10.0.100.1")));
    world.settle().await;
    annotate(world.get("first"), "azure-load-balancer-ipv4", "10.0.100.2");
    world.run_while(|world| world.is_reachable("second")).await;
    assert_eq!([world.address("first").to_string(), world.address("second").to_string()], ["10.0.100.2", "10.0.100.1"]);
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn ip_tags_replace_an_address_unless_it_is_pinned_or_may_be_changed() {
    for (mutation, pins, is_replaced) in [(false, false, true), (false, true, false), (true, false, false)] {
        let mut world = World::new(json!({"enableIPTagMutationForExistingPublicIP": mutation}));
        world.add(service("web", &[80], &[]));
        world.settle().await;
        let before = world.address("web");
        world.get("web").load_balancer_ip = pins.then(|| before.to_string());
        annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
        world.settle().await;
        world.assert_served(&["web"]);
        assert_eq!(world.address("web") != before, is_replaced);
        assert_eq!(children(&world.sim.get(&address_id("web")), "ipTags").len(), usize::from(!pins));
        assert_eq!(world.warnings("web").len(), usize::from(pins));
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_address_from_a_prefix_replaces_the_plain_one() {
    let mut world = World::new(by_ip());
    world.sim.put(&network_id("publicIPPrefixes", "block"), json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    annotate(world.get("web"), "azure-pip-prefix-id", &network_id("publicIPPrefixes", "block"));
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
    assert!(world.state().contains("address kubernetes-<web>-block publicIPAddressVersion=IPv4 publicIPPrefix=block"));
}

#[tokio::test(start_paused = true)]
async fn older_tags_and_other_letter_case_cost_no_write() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.edit(&address_id("web"), |address| {
        address["tags"] = json!({"Service": "Default/Web", "kubernetes-cluster-name": "KUBERNETES"})
    });
    world.sim.edit(&load_balancer_id("kubernetes"), |balancer| {
        *balancer = serde_json::from_str(
            &balancer.to_string().replace("cluster-rg", "CLUSTER-RG").replace("\"Tcp\"", "\"TCP\""),
        )
        .unwrap()
    });
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn an_address_that_lists_do_not_show_yet_is_not_leaked() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = Duration::from_hours(1));
    world
        .sim
        .inject(|call| (call.is_write() && call.shape == "loadbalancers/*").then(|| Fault::code(400, "QuotaExceeded")));
    world.add(service("web", &[80], &[]));
    world.run(10).await;
    world.assert_fails("web", "QuotaExceeded");
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
    world.restart();
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn an_address_that_lists_do_not_show_yet_is_not_made_again_after_a_restart() {
    let mut world = World::new(by_ip());
    world.sim.configure(|knobs| knobs.list_lag = Duration::from_secs(20));
    world.add(service("web", &[80], &[]));
    world.run(3).await;
    assert!(world.writes().contains(&"PUT publicipaddresses/*".into()));
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!world.writes().contains(&"PUT publicipaddresses/*".into()));
}

#[tokio::test(start_paused = true)]
async fn what_matches_no_service_is_reported_and_kept() {
    let mut world = World::new(by_ip());
    world.add(service("lost", &[80], &[]));
    world.settle().await;
    world.services.clear();
    world.restart();
    let before = world.state();
    world.add(service("web", &[80], &[]));
    world.settle().await;
    assert_eq!(world.orphans, 5, "its public IP, frontend, rule, probe and NSG entry");
    world.delete("web");
    world.settle().await;
    assert_eq!((world.services.len(), world.state()), (0, before));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_missing_from_a_list_keeps_its_address_for_its_successor() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web");
    world.writes();
    let mut restored = world.lose("web");
    world.run(400).await;
    assert_eq!(world.writes(), [""; 0]);

    restored.uid = "0badcafe-0000-4000-8000-000000000001".into();
    restored.published.clear();
    world.add(restored);
    world.settle().await;
    assert_eq!(world.address("web"), address);
    assert_eq!(world.orphans, 0);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_does_not_delete_the_address_of_its_namesake() {
    let mut world = World::new(by_ip());
    let id = network_id("publicIPAddresses", "kubernetes-a0000");
    owners_address(&world.sim, &id, "203.0.113.7");
    world.sim.edit(&id, |address| address["tags"] = json!({"k8s-azure-service": "default/web"}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!world.sim.get(&id).is_null());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_vanishes_without_its_finalizer_is_cleared_away() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.services.clear();
    world.settle().await;
    assert_eq!(world.state(), "");
}

#[tokio::test(start_paused = true)]
async fn an_outsiders_rules_survive_a_race_and_the_last_service() {
    let mut world = World::new(by_ip());
    world.add(service("first", &[80], &[]));
    world.settle().await;
    let (id, frontend) = (
        load_balancer_id("kubernetes"),
        json!({"id": format!("{}/frontendIPConfigurations/{}", load_balancer_id("kubernetes"), name_prefix("first"))}),
    );
    push(
        &world.sim,
        &id,
        "inboundNatRules",
        json!({"name": "ssh", "properties": {"frontendIPConfiguration": frontend, "protocol": "Tcp", "frontendPort": 22, "backendPort": 22, "novel": 1}}),
    );
    push(
        &world.sim,
        &id,
        "outboundRules",
        json!({"name": "out", "properties": {"frontendIPConfigurations": [frontend], "allocatedOutboundPorts": 8}}),
    );
    world.add(service("second", &[80], &[]));
    world.add(service("third", &[22], &[("azure-pip-name", &format!("kubernetes-{}", name_prefix("first")))]));
    world.settle().await;
    world.assert_served(&["first", "second"]);
    world.assert_fails("third", "taken by rule ssh");

    world.delete_all();
    world.settle().await;
    let balancer = world.sim.get(&id);
    assert!(
        world.services.is_empty()
            && children(&balancer, "loadBalancingRules").is_empty()
            && children(&world.sim.get(&nsg_id()), "securityRules").is_empty()
    );
    assert_eq!(
        (&children(&balancer, "inboundNatRules")[0]["properties"]["novel"], children(&balancer, "outboundRules").len()),
        (&json!(1), 1)
    );
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn drift_is_repaired_with_no_address_changing() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.add(service("inside", &[80], &[INTERNAL]));
    world.settle().await;
    let before = (world.state(), world.address("web"), world.address("inside"));
    assert_eq!(world.repairs, 0);
    world.sim.remove(&load_balancer_id("kubernetes-internal"));
    world.sim.edit(&load_balancer_id("kubernetes"), |balancer| {
        balancer["properties"]["probes"][0]["properties"]["port"] = json!(1)
    });
    world
        .sim
        .edit(&nsg_id(), |nsg| nsg["properties"]["securityRules"][0]["properties"]["sourceAddressPrefix"] = json!("*"));
    world.run(300).await;
    assert_eq!((world.state(), world.address("web"), world.address("inside")), before);
    assert_eq!(world.repairs, 4);
}

#[tokio::test(start_paused = true)]
async fn resources_can_be_in_other_groups_of_another_subscription_and_in_an_edge_zone() {
    let other = "99999999-2222-3333-4444-555555555555";
    let mut world = World::new(json!({
        "networkResourceSubscriptionID": other, "loadBalancerResourceGroup": "balancers", "securityGroupName": "", "loadBalancerName": "front",
        "loadBalancerBackendPoolConfigurationType": "nodeIP", "extendedLocationName": "harbour", "extendedLocationType": "EdgeZone",
    }));
    ["cluster-rg", "balancers"].into_iter().for_each(|group| world.sim.add_group(other, group));
    world.add(service("web", &[80], &[("azure-disable-load-balancer-nsg-rule", "true")]));
    world.settle().await;
    world.assert_served(&["web"]);
    let (balancer, address) = (
        world.sim.get(&load_balancer_id("front").replace(SUBSCRIPTION, other).replace("cluster-rg", "balancers")),
        world.sim.get(&address_id("web").replace(SUBSCRIPTION, other)),
    );
    assert_eq!(
        [&balancer["extendedLocation"]["name"], &address["extendedLocation"]["name"], &address["zones"]],
        [&json!("harbour"), &json!("harbour"), &json!(null)]
    );
    world.assert_clears().await;
}
