//! A change that meets a restart opens nothing and leaves nothing behind.

use std::{net::IpAddr, time::Duration};

use azure_ccm_arm::network::{Family, TransportProtocol};
use azure_ccm_arm_sim::{Fault, Mode};
use azure_ccm_lb::{AddressPort, Stage};
use serde_json::json;

use crate::{
    azure::{address_id, admits, load_balancer_id, members, nsg_id, owners_address, push},
    multiple::{self, ON, with_two_load_balancers},
    security::{DENY, RANGE},
    services::{INTERNAL, ON_NODES, annotate, service},
    world::{World, by_ip},
};

const MINUTE: Duration = Duration::from_mins(1);

#[tokio::test(start_paused = true)]
async fn the_entries_of_a_node_go_although_it_and_the_port_changed_unseen() {
    for life in [0, 3, 8] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[ON_NODES]));
        world.settle().await;
        world.restart();
        world.sim.delete_vm(&world.machines.remove(0).vm);
        world.get("web").ports = service("web", &[81], &[]).ports;
        world.run(life).await;
        world.restart();
        world.settle().await;
        let old_port = service("web", &[80], &[]).ports[0].node_port.unwrap();
        assert!(!world.has(&format!(":{old_port}")), "after {life} s:\n{}", world.state());
    }
}

/// Most Nodes have lost their VMs, so that the lists of VMs prove nothing. One more Node has gone unseen, with its VM.
async fn with_a_deletion_while_most_vms_are_gone() -> World {
    let mut world = World::empty(json!({}));
    world.add_set("set", Mode::Uniform, 4);
    world.add(service("web", &[80], &[ON_NODES]));
    world.settle().await;
    world.restart();
    world.sim.delete_vm(&world.machines.remove(0).vm);
    world.machines[..2].iter().for_each(|machine| world.sim.delete_vm(&machine.vm));
    world.delete("web");
    world.run(300).await;
    world
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_a_node_that_went_unseen_go_although_most_other_vms_went_too() {
    let mut world = with_a_deletion_while_most_vms_are_gone().await;
    world.machines.drain(..2);
    world.settle().await;
    assert!(world.services.is_empty() && !world.has("nsg "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_deletion_does_not_wait_for_ever_for_lists_that_show_the_nodes() {
    let mut world = with_a_deletion_while_most_vms_are_gone().await;
    world.run(420).await;
    assert!(world.services.is_empty(), "{}", world.state());
    assert!(world.has("nsg "), "an entry went without evidence");
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_was_made_for_a_local_service_goes_although_no_rule_came_to_use_it() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.get("web").health_check_port = Some(32_000);
    world.run_to(|world| world.has("pool default-web")).await;
    world.restart();
    world.get("web").health_check_port = None;
    world.settle().await;
    assert!(!world.has("pool default-web"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_second_cluster_of_the_same_name_is_noticed_beside_local_services_alone() {
    let mut first = with_two_load_balancers();
    first.endpoints.insert("web".into(), [first.machines[0].vm.node_name.as_str().into()].into());
    first.add(service("web", &[80], &[]));
    first.get("web").health_check_port = Some(32_000);
    first.settle().await;
    let config = multiple::config(json!([{"name": "kubernetes", "primaryVMSet": "second"}]));
    let mut second = World::in_azure(first.sim.clone(), "kubernetes", config);
    second.add_set("second", Mode::Uniform, 1);
    second.add(service("other", &[80], &[]));
    second.assert_quiet().await;
    second.assert_fails("other", "another cluster");
}

#[tokio::test(start_paused = true)]
async fn a_dns_label_moves_off_an_address_that_was_never_published() {
    let mut world = World::new(by_ip());
    let owners = azure_ccm_arm_sim::network_id("publicIPAddresses", "owner");
    owners_address(&world.sim, &owners, "203.0.113.7");
    world.add(service("web", &[80], &[("azure-dns-label-name", "shop")]));
    world.run_until(MINUTE, |world| !world.log.is_empty()).await;
    world.restart();
    annotate(world.get("web"), "azure-pip-name", "owner");
    world.settle().await;
    assert_eq!(world.sim.get(&owners)["properties"]["dnsSettings"]["domainNameLabel"], "shop");
}

#[tokio::test(start_paused = true)]
async fn an_address_with_nsg_entries_moves_to_another_load_balancer() {
    for is_published in [true, false] {
        let mut world = with_two_load_balancers();
        world.add(service("web", &[80], &[INTERNAL, RANGE, DENY, (ON, "kubernetes")]));
        world.settle().await;
        let address = world.address("web");
        if !is_published {
            world.get("web").published.clear();
        }
        annotate(world.get("web"), ON, "blue");
        world.restart();
        world.settle().await;
        world.assert_served(&["web"]);
        assert!(world.has("balancer blue") && !world.has("balancer kubernetes"), "{}", world.state());
        assert!(!is_published || world.address("web") == address);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_a_node_that_went_unseen_go_from_the_rules_of_a_frozen_service_too() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[RANGE, ON_NODES]));
    world.add(service("other", &[80], &[ON_NODES]));
    world.settle().await;
    let port = world.services["web"].ports[0].node_port.unwrap();
    annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "soon");
    world.restart();
    let gone = world.machines.remove(0).vm;
    world.sim.delete_vm(&gone);
    world.settle().await;
    assert!(!admits(&world.sim, "203.0.113.9", gone.addresses[0], port), "{}", world.state());
    assert!(admits(&world.sim, "203.0.113.9", world.machines[0].vm.addresses[0], port));
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_whose_port_is_one_of_our_node_ports_is_not_taken_for_a_node_that_went() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[ON_NODES]));
    world.settle().await;
    let port = world.services["web"].ports[0].node_port.unwrap();
    let theirs = "192.0.2.100";
    let properties = json!({"ipAddress": theirs, "publicIPAllocationMethod": "Static"});
    world.sim.put(&address_id("theirs"), json!({"sku": {"name": "Standard"}, "properties": properties}));
    world.sim.edit(&nsg_id(), |nsg| {
        let rule = &mut nsg["properties"]["securityRules"][0]["properties"];
        rule["destinationAddressPrefixes"].as_array_mut().unwrap().push(json!(theirs));
    });
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(admits(&world.sim, "203.0.113.9", theirs.parse().unwrap(), port), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_dropped_its_pin_unseen_leaves_the_tag_of_the_address() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.add(service("former", &[81], &[]));
    world.settle().await;
    world
        .sim
        .edit(&address_id("web"), |address| address["tags"]["k8s-azure-service"] = json!("default/web,default/former"));
    world.restart();
    world.settle().await;
    assert_eq!(world.sim.get(&address_id("web"))["tags"]["k8s-azure-service"], "default/web");
}

#[tokio::test(start_paused = true)]
async fn an_address_goes_with_its_service_although_one_that_dropped_its_pin_unseen_is_not_served_yet() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let tag = json!("default/web,default/former");
    world.sim.edit(&address_id("web"), |address| address["tags"]["k8s-azure-service"] = tag);
    world.restart();
    world.add(service("former", &[81], &[INTERNAL]));
    world.delete("web");
    world.sim.inject(|call| (call.is_write() && call.path.ends_with("-internal")).then_some(Fault::Reset));
    world.run(60).await;
    world.sim.heal();
    world.run(120).await;
    world.assert_served(&["former"]);
    assert!(world.sim.all("publicIPAddresses").is_empty(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_address_of_a_frozen_service_goes_although_its_status_was_wiped() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "soon");
    world.restart();
    world.settle().await;
    // It turns into a ClusterIP Service, and then into an internal one, before its public IP can be deleted.
    world.sim.inject(|call| {
        (call.is_write() && call.shape == "publicipaddresses/*").then(|| Fault::code(409, "ScopeLocked"))
    });
    world.get("web").published.clear();
    world.delete("web");
    world.settle().await;
    let created = world.services["web"].created;
    world.add(service("web", &[80], &[INTERNAL]));
    world.get("web").created = created;
    world.sim.heal();
    world.run(400).await;
    assert!(world.sim.get(&address_id("web")).is_null(), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_that_was_replaced_before_a_restart_is_deleted_after_it() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let old = world.address("web");
    world.sim.inject(|call| (call.method == "DELETE").then(|| Fault::code(409, "ScopeLocked")));
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.settle().await;
    assert_ne!(world.address("web"), old);
    world.sim.heal();
    world.restart();
    world.settle().await;
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_entry_of_a_member_without_a_node_is_narrowed_before_the_service_has_rules() {
    let mut world = World::new(by_ip());
    world.add(service("other", &[80], &[]));
    world.settle().await;
    world
        .sim
        .inject(|call| (call.is_write() && call.shape == "loadbalancers/*").then(|| Fault::code(400, "BadRequest")));
    world.add(service("web", &[80], &[ON_NODES]));
    world.settle().await;
    world.restart();
    let member = world.machines.remove(0).vm.addresses[0];
    annotate(world.get("web"), RANGE.0, RANGE.1);
    world.sim.heal();
    world.settle().await;
    assert!(!admits(&world.sim, "198.51.100.9", member, world.services["web"].ports[0].node_port.unwrap()));
}

#[tokio::test(start_paused = true)]
async fn an_entry_for_a_private_address_goes_with_a_family_that_was_never_published() {
    let mut world = World::dual_stack(1);
    world.add(service("web", &[80], &[INTERNAL]));
    world.get("web").families = vec![Family::V4, Family::V6];
    world.run_to(|world| world.has(" rule <web>")).await;
    world.get("web").families = vec![Family::V4];
    [RANGE, DENY].into_iter().for_each(|(key, value)| annotate(world.get("web"), key, value));
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!world.has("deny-all_IPv6"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn no_entry_is_made_for_a_private_address_that_a_restricted_service_leaves() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    let old = format!("\"{}\"", world.address("web"));
    world.get("web").published.clear();
    annotate(world.get("web"), INTERNAL.0, "false");
    annotate(world.get("web"), RANGE.0, RANGE.1);
    world.run_while(|world| !world.sim.get(&nsg_id()).to_string().contains(&old)).await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn an_orphaned_public_ip_that_has_failed_does_not_hold_up_its_load_balancer() {
    let mut world = World::new(by_ip());
    world.add(service("lost", &[80], &[]));
    world.settle().await;
    world.lose("lost");
    world.sim.set_provisioning_state(&address_id("lost"), "Failed");
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_an_orphaned_rule_keeps_from_moving_is_told_of_prune() {
    let mut world = with_two_load_balancers();
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    let address = world.address("web");
    world.add(service("guest", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    world.lose("guest");
    world.restart();
    annotate(world.get("web"), ON, "blue");
    world.run(60).await;
    world.assert_fails("web", "prune");

    let found = world.survey().await.unwrap();
    world.prune(&found, |_| {}).await;
    world.run(400).await;
    world.assert_served(&["web"]);
    assert!(world.address("web") == address && world.has("balancer blue rule"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn the_public_ip_of_a_dropped_family_goes_if_the_status_was_wiped_while_no_process_ran() {
    let mut world = World::dual_stack(1);
    world.add(service("web", &[80], &[]));
    world.get("web").families = vec![Family::V4, Family::V6];
    world.settle().await;
    world.get("web").families = vec![Family::V4];
    world.get("web").published.clear();
    world.restart();
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1, "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_refused_service_in_the_tag_does_not_keep_an_address_from_getting_its_ip_tags() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    world.add(service("rival", &[80], &[("azure-load-balancer-ipv4", &address)]));
    let tag = json!("default/web,default/rival");
    world.sim.edit(&address_id("web"), |document| document["tags"]["k8s-azure-service"] = tag);
    world.restart();
    world.settle().await;
    world.assert_fails("rival", "port 80");

    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.run(120).await;
    world.assert_served(&["web"]);
    let address = world.address("web").to_string();
    let public_ips = world.sim.all("publicIPAddresses");
    let public_ip = public_ips.iter().find(|public_ip| public_ip["properties"]["ipAddress"] == *address).unwrap();
    assert_eq!(public_ip["properties"]["ipTags"][0]["tag"], "Internet", "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_local_service_gets_its_pool_although_the_only_member_went_while_no_process_ran() {
    let mut world = with_two_load_balancers();
    world.add_set("spare", Mode::Uniform, 2);
    let place = |world: &mut World, at: usize| {
        world.endpoints.insert("web".into(), [world.machines[at].vm.node_name.as_str().into()].into())
    };
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    place(&mut world, 3);
    world.get("web").health_check_port = Some(32_000);
    world.run_to(|world| !members(&world.sim, "kubernetes", "default-web").is_empty()).await;
    assert!(!world.has("backendAddressPool=default-web"), "{}", world.state());

    let gone = world.lose_node(3);
    world.sim.delete_vm(&gone);
    place(&mut world, 1);
    world.restart();
    world.run_to(|world| world.has("backendAddressPool=default-web")).await;
    assert_eq!(members(&world.sim, "kubernetes", "default-web"), world.addresses_of([1]));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_local_service_leaves_a_pool_of_its_name_that_has_someone_elses_vm() {
    let mut world = with_two_load_balancers();
    world.add_set("others", Mode::Uniform, 1);
    let stranger = world.lose_node(2).addresses[0];
    world.add(service("web", &[80], &[(ON, "kubernetes")]));
    world.settle().await;
    let entries = json!([{"name": "theirs", "properties": {"ipAddress": stranger}}]);
    let pool = json!({"name": "default-web", "properties": {"loadBalancerBackendAddresses": entries}});
    push(&world.sim, &load_balancer_id("kubernetes"), "backendAddressPools", pool);

    world.endpoints.insert("web".into(), [world.machines[0].vm.node_name.as_str().into()].into());
    world.get("web").health_check_port = Some(32_000);
    world.restart();
    world.run(400).await;
    world.assert_served(&["web"]);
    assert_eq!(members(&world.sim, "kubernetes", "default-web"), [stranger]);
    assert!(!world.has("backendAddressPool=default-web"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_node_port_stays_denied_while_the_public_ip_of_its_service_cannot_be_read() {
    let mut world = World::new(by_ip());
    world.add(service("neighbour", &[81], &[INTERNAL, ON_NODES]));
    world.settle().await;
    world.sim.configure(|knobs| knobs.list_lag = 5 * MINUTE);
    world.add(service("web", &[80], &[RANGE, DENY, ON_NODES]));
    world.settle().await;
    let node = world.machines[0].vm.addresses[0];
    let port = world.services["web"].ports[0].node_port.unwrap();

    world.restart();
    world.sim.inject(|call| (call.kind() == "GET publicipaddresses/*").then(|| Fault::code(503, "Unavailable")));
    world.run_while(|world| !admits(&world.sim, "10.0.9.9", node, port)).await;
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_an_address_that_a_service_has_moved_off_go_although_its_status_was_wiped() {
    const OLD: &str = "10.0.100.1";
    let names_old = |world: &World| world.sim.get(&nsg_id()).to_string().contains(&format!("\"{OLD}\""));
    for restarts in [1, 2] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], &[INTERNAL, RANGE, DENY, ("azure-load-balancer-ipv4", OLD)]));
        world.settle().await;
        world.sim.inject(|call| {
            (call.is_write() && call.shape == "networksecuritygroups/*").then(|| Fault::code(409, "ScopeLocked"))
        });
        annotate(world.get("web"), "azure-load-balancer-ipv4", "10.0.100.2");
        world.run(60).await;
        let has_moved = !world.sim.get(&load_balancer_id("kubernetes-internal")).to_string().contains(OLD);
        assert!(has_moved && names_old(&world), "{}", world.state());

        world.get("web").published.clear();
        world.delete("web");
        for _ in 0..restarts {
            world.restart();
            world.run(60).await;
        }
        world.sim.heal();
        world.run(400).await;
        assert!(world.services.is_empty() && !names_old(&world), "{}", world.state());
    }
}

#[tokio::test(start_paused = true)]
async fn conditions_from_before_a_rollback_cost_another_cluster_no_nsg_entry() {
    let address: IpAddr = "10.0.100.1".parse().unwrap();
    for (stage, port) in [(Stage::NeedsFinalizer, 80), (Stage::Active, 443)] {
        let mut world = World::new(by_ip());
        // Another cluster has had the address since upstream took it from the Service.
        world.add(service("theirs", &[port], &[INTERNAL, RANGE, DENY, ("azure-load-balancer-ipv4", "10.0.100.1")]));
        world.settle().await;
        world.services.clear();
        world.restart();
        world.sim.remove(&load_balancer_id("kubernetes-internal"));
        let rules = world.sim.get(&nsg_id())["properties"]["securityRules"].clone();

        world.add(service("web", &[80], &[INTERNAL, ("azure-load-balancer-tcp-idle-timeout", "soon")]));
        let web = world.get("web");
        web.stage = stage;
        web.reported.held_ports = vec![AddressPort { address, protocol: TransportProtocol::Tcp, port: 80 }];
        world.run(60).await;
        world.get("web").stage = Stage::Active;
        world.run(60).await;
        world.restart();
        world.delete("web");
        world.run(200).await;
        assert!(world.services.is_empty());
        assert_eq!(world.sim.get(&nsg_id())["properties"]["securityRules"], rules, "{stage:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_entries_of_a_public_ip_that_was_never_published_go_on_every_port() {
    let mut world = World::new(by_ip());
    world.sim.inject(|call| (call.kind() == "PUT loadbalancers/*").then(|| Fault::code(409, "ScopeLocked")));
    world.add(service("web", &[80], &[]));
    world.run(60).await;
    let has_entries = |world: &World| world.sim.get(&nsg_id()).to_string().contains("k8s-azure-lb_allow");
    assert!(has_entries(&world), "{}", world.state());
    world.get("web").ports = service("web", &[81], &[]).ports;
    world.delete("web");
    world.restart();
    world.run(200).await;
    assert!(world.services.is_empty() && !has_entries(&world), "{}", world.state());
}
