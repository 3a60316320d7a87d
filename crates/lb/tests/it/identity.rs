//! The cluster's name is checked against Azure before the first write.

use azure_ccm_arm_sim::{Fault, Mode, SUBSCRIPTION, Sim, network_id};
use serde_json::json;

use crate::{
    azure::owners_address,
    multiple,
    multiple::with_two_load_balancers,
    services::{INTERNAL, name_prefix, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn under_another_name_nothing_is_written_and_no_service_is_let_go() {
    for annotations in [&[][..], &[INTERNAL]] {
        let mut world = World::new(by_ip());
        world.add(service("web", &[80], annotations));
        world.add(service("going", &[80], annotations));
        world.settle().await;
        world.cluster = "renamed";
        world.delete("going");
        world.add(service("new", &[80], annotations));
        world.assert_quiet().await;
        for name in ["web", "going", "new"] {
            world.assert_fails(name, "--cluster-name is renamed");
        }
        world.cluster = "kubernetes";
        world.restart();
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_cluster_of_the_same_name_takes_nothing_from_the_first() {
    let mut first = World::new(by_ip());
    first.add(service("web", &[80], &[]));
    first.settle().await;
    let mut second = World::in_azure(first.sim.clone(), "kubernetes", by_ip());
    second.add_set("second", Mode::Uniform, 1);
    second.add(service("web", &[80], &[]));
    second.get("web").uid = "0badcafe-0000-4000-8000-000000000001".into();
    second.assert_quiet().await;
    second.assert_fails("web", "another cluster");
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_takes_over_its_old_rules_on_the_address_that_it_pins() {
    for annotations in [&[("azure-pip-name", "owner")][..], &[INTERNAL, ("azure-load-balancer-ipv4", "10.0.100.1")]] {
        let mut world = World::new(by_ip());
        owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "203.0.113.7");
        world.add(service("web", &[80], annotations));
        world.settle().await;
        let address = world.address("web");
        world.restore("web");
        world.restart();
        world.settle().await;
        world.assert_served(&["web"]);
        assert_eq!(world.address("web"), address);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn another_name_is_noticed_among_several_load_balancers_beside_local_services_alone() {
    let mut world = with_two_load_balancers();
    world.endpoints.insert("web".into(), [world.machines[0].vm.node_name.as_str().into()].into());
    world.add(service("web", &[80], &[INTERNAL, ("azure-load-balancer-configurations", "kubernetes")]));
    world.get("web").health_check_port = Some(32_000);
    world.settle().await;
    world.cluster = "renamed";
    let entries = json!([{"name": "renamed", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two"}]);
    world.reconfigure(multiple::config(entries));
    world.add(service("new", &[80], &[]));
    world.assert_quiet().await;
    world.assert_fails("new", "nothing there has the cluster name renamed");
}

#[tokio::test(start_paused = true)]
async fn services_are_served_and_deleted_under_a_cluster_name_that_azure_would_refuse_as_a_name() {
    let long = [63, 74, 78, 90, 300].map(|length| &*"c".repeat(length).leak());
    for cluster in ["prod-", "prod.", "_prod"].into_iter().chain(long) {
        let mut world = World::in_azure(Sim::new(), cluster, by_ip());
        world.add_set("set", Mode::Uniform, 1);
        world.add(service("web", &[80], &[]));
        world.add(service("shop", &[80], &[]));
        world.settle().await;
        world.assert_served(&["web", "shop"]);
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_whose_long_name_an_early_upstream_did_not_cut_is_kept() {
    let cluster = "c".repeat(45).leak();
    let mut world = World::in_azure(Sim::new(), cluster, by_ip());
    world.add_set("set", Mode::Uniform, 1);
    let id = network_id("publicIPAddresses", &format!("{}-{}", world.cluster, name_prefix("web")));
    owners_address(&world.sim, &id, "203.0.113.7");
    let tags = json!({"k8s-azure-cluster-name": world.cluster, "k8s-azure-service": "default/web"});
    world.sim.edit(&id, |public_ip| public_ip["tags"] = tags);
    world.add(service("web", &[80], &[]));
    world.settle().await;
    assert_eq!(world.address("web").to_string(), "203.0.113.7");
    world.assert_clears().await;
    assert!(world.sim.get(&id).is_null());
}

#[tokio::test(start_paused = true)]
async fn a_cluster_of_the_same_name_is_noticed_although_its_scale_sets_may_not_be_listed() {
    let mut first = World::new(json!({}));
    first.add(service("web", &[80], &[]));
    first.settle().await;
    let mut second = World::in_azure(first.sim.clone(), "kubernetes", json!({}));
    second.register(second.sim.add_vm("worker", "worker"), None);
    second.sim.configure(|knobs| knobs.denied_actions = vec!["Microsoft.Compute/virtualMachineScaleSets/*".into()]);
    second.add(service("shop", &[80], &[]));
    second.writes();
    second.settle().await;
    second.assert_fails("shop", "this cluster does not know");
    assert_eq!(second.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_resource_group_that_cannot_be_listed_holds_up_only_the_services_that_name_it() {
    const FAR: (&str, &str) = ("azure-load-balancer-resource-group", "far");
    let mut world = World::new(by_ip());
    world.sim.add_group(SUBSCRIPTION, "far");
    world.add(service("served", &[80], &[FAR]));
    world.settle().await;
    world.sim.inject(|call| call.path.contains("/far/").then(|| Fault::code(400, "BadRequest")));
    world.add(service("waiting", &[80], &[FAR]));
    world.run(10).await;
    world.restart();
    world.add(service("web", &[80], &[]));
    world.run(60).await;
    world.assert_served(&["web"]);
    world.assert_fails("waiting", "BadRequest");
    assert!(world.is_reachable("served"));
}
