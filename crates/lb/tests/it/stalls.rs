//! One stuck or huge thing holds up no other.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, Mode, network_id};
use serde_json::json;

use crate::{
    azure::{address_id, children, members, nsg_id, owners_address, sides},
    security::RANGE,
    services::{INTERNAL, ON_NODES, annotate, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn a_vm_whose_update_hangs_holds_up_no_service_and_no_other_vm() {
    let mut world = World::new(json!({}));
    world.sim.hang_updates(&world.machines[0].vm.id, Duration::from_hours(1));
    world.add(service("web", &[80], &[]));
    world.run(40).await;
    world.assert_served(&["web"]);

    let set = world.machines[0].set.clone().unwrap();
    world.grow(&set, 1);
    world.add(service("inside", &[80], &[INTERNAL]));
    world.run(200).await;
    world.assert_served(&["inside"]);
    assert!(members(&world.sim, "kubernetes-internal", "kubernetes").contains(&world.addresses_of([2])[0]));
    let warned: Vec<_> = world.node_failures.iter().map(|(node, _)| &**node).collect();
    assert_eq!(warned, [&world.machines[0].vm.node_name]);
}

#[tokio::test(start_paused = true)]
async fn a_change_of_pool_type_that_cannot_finish_puts_the_members_back() {
    let mut world = World::empty(json!({}));
    world.add_set("set", Mode::Uniform, 3);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let stuck = world.machines[0].vm.id.clone();
    world.sim.refuse_updates(&stuck, 409, "OperationNotAllowed");
    world.reconfigure(by_ip());
    world.run(120).await;
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of([0, 1, 2]));
    world.assert_fails("web", "OperationNotAllowed");

    world.sim.restore_updates(&stuck);
    world.run(600).await;
    world.assert_served(&["web"]);
    assert!(!world.state().contains("is in a pool"), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_service_with_more_sources_than_an_nsg_takes_is_frozen_alone() {
    let mut world = World::new(by_ip());
    let tags: Vec<_> = (0..40_000).map(|at| format!("Tag{at}")).collect();
    world.add(service("huge", &[80, 81], &[("azure-allowed-service-tags", &tags.join(","))]));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_fails("huge", "limit");
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_dns_label_moves_from_the_old_address_to_the_new() {
    let mut world = World::new(by_ip());
    let id = network_id("publicIPAddresses", "owner");
    owners_address(&world.sim, &id, "203.0.113.7");
    world.add(service("web", &[80], &[("azure-dns-label-name", "shop")]));
    world.settle().await;
    annotate(world.get("web"), "azure-pip-name", "owner");
    world.settle().await;
    world.assert_served(&["web"]);
    assert_eq!(world.sim.get(&id)["properties"]["dnsSettings"]["domainNameLabel"], "shop");
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn no_address_is_published_while_no_node_can_be_a_member() {
    for config in [json!({}), by_ip()] {
        let mut world = World::new(config);
        for machine in &mut world.machines {
            machine.labels.insert("node-role.kubernetes.io/control-plane", "");
        }
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.assert_fails("web", "excludeMasterFromStandardLB");
        assert_eq!(world.services["web"].published.len(), 0);

        world.machines[0].labels.clear();
        world.settle().await;
        world.assert_served(&["web"]);
    }
}

#[tokio::test(start_paused = true)]
async fn any_change_of_an_annotation_has_the_services_resources_read_again() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.edit(&crate::azure::nsg_id(), |nsg| nsg["properties"]["securityRules"] = json!([]));
    world.get("web").annotations_hash += 1;
    world.run(5).await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_hanging_vm_is_warned_of_while_others_keep_joining() {
    let mut world = World::empty(json!({}));
    world.add_set("set", Mode::Uniform, 2);
    world.sim.hang_updates(&world.machines[0].vm.id, Duration::from_hours(1));
    world.add(service("web", &[80], &[]));
    for number in 0..4 {
        world.run(60).await;
        let name = format!("alone-{number}");
        world.register(world.sim.add_vm(&name, &name), None);
    }
    let warned: Vec<_> = world.node_failures.iter().map(|(node, _)| &**node).collect();
    assert_eq!(warned, [&world.machines[0].vm.node_name]);
}

#[tokio::test(start_paused = true)]
async fn thousands_of_ranges_on_many_ports_and_nodes_make_one_rule() {
    let mut world = World::empty(by_ip());
    world.add_set("set", Mode::Uniform, 150);
    let ports: Vec<_> = (1..=20).collect();
    let mut web = service("web", &ports, &[ON_NODES]);
    web.source_ranges = (0..3000).map(|n| format!("11.{}.{}.0/24", n / 100, n % 100 * 2)).collect();
    world.add(web);
    world.settle().await;
    world.assert_served(&["web"]);
    let nsg = world.sim.get(&nsg_id());
    let sizes: Vec<_> = children(&nsg, "securityRules").iter().map(|rule| sides(rule).map(|side| side.len())).collect();
    assert_eq!(sizes, [[3000, 150, 20]]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_cannot_move_back_to_the_usual_name_settles_on_the_alternate() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[RANGE]));
    world.settle().await;
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.run_to(|world| world.sim.get(&address_id("web")).is_null()).await;
    world.sim.inject(|call| (call.kind() == "PUT loadbalancers/*").then(|| Fault::code(409, "ScopeLocked")));
    world.run(600).await;
    world.assert_served(&["web"]);
    let alternate = world.sim.get(&format!("{}-alt4", address_id("web")));
    assert_eq!(alternate["properties"]["ipAddress"], world.address("web").to_string());
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
    world.assert_quiet().await;
}
