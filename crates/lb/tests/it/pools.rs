//! A pool holds every eligible node and no excluded one, and one bad node never blocks the rest.

use std::time::Duration;

use azure_ccm_arm::network::Family;
use azure_ccm_arm_sim::{Fault, LOCATION, Mode, ParentPut};
use serde_json::json;

use crate::{
    azure::{children, load_balancer_id, members, model_names_a_pool},
    services::{INTERNAL, service},
    world::{EXCLUDED, World, by_ip},
};

fn pool(world: &World) -> Vec<std::net::IpAddr> {
    members(&world.sim, "kubernetes", "kubernetes")
}

#[tokio::test(start_paused = true)]
async fn machines_of_every_kind_join_both_pools_with_the_model_first() {
    let mut world = World::new(json!({}));
    let uniform = world.machines[0].set.clone().unwrap();
    let flexible = world.add_set("flex", Mode::Flexible, 2);
    world.grow(&world.sim.add_availability_set("avset"), 1);
    world.register(world.sim.add_vm("solo", "solo"), None);
    world.register(world.sim.add_vm("master", "master"), None);
    world.machines[6].labels.insert("node-role.kubernetes.io/control-plane", "");
    world.add(service("web", &[80], &[]));
    world.add(service("inside", &[80], &[INTERNAL]));
    world
        .run_while(|world| {
            model_names_a_pool(&world.sim, &uniform) || !pool(world).contains(&world.machines[0].vm.addresses[0])
        })
        .await;
    assert_eq!(
        [pool(&world), members(&world.sim, "kubernetes-internal", "kubernetes")],
        [world.addresses_of(0..6), world.addresses_of(0..6)]
    );
    assert!(model_names_a_pool(&world.sim, &flexible));
    world.assert_quiet().await;

    // A set with no instances shows in no pool, and still keeps the load balancer from being deleted.
    let (empty, profile) = (
        world.sim.add_scale_set("empty", Mode::Uniform),
        world.sim.get(&uniform)["properties"]["virtualMachineProfile"].clone(),
    );
    world.sim.edit(&empty, |set| set["properties"]["virtualMachineProfile"] = profile);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn exclusion_takes_out_only_the_excluded_and_never_the_last() {
    for (config, has_models) in [(json!({}), true), (by_ip(), false)] {
        let mut world = World::new(config);
        let first = world.machines[0].set.clone().unwrap();
        world.add_set("second", Mode::Uniform, 1);
        world.add(service("web", &[80], &[]));
        for (excluded, staying) in [(0, 0), (1, 1), (2, 2), (3, 2), (0, 0)] {
            for (at, machine) in world.machines.iter_mut().enumerate() {
                machine.labels = [(EXCLUDED, "")].into_iter().filter(|_| at < excluded).collect();
            }
            let kept: Vec<_> =
                pool(&world).into_iter().filter(|address| world.addresses_of(staying..3).contains(address)).collect();
            world.run_while(|world| kept.iter().all(|address| pool(world).contains(address))).await;
            assert_eq!(pool(&world), world.addresses_of(staying..3));
            assert_eq!(model_names_a_pool(&world.sim, &first), has_models && excluded < 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn missing_knowledge_removes_no_member() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.machines[0].vm.addresses.clear();
    world.assert_quiet().await;
    world.machines.clear();
    world.assert_quiet().await;

    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.machines.pop();
    world.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn bad_nodes_hold_up_no_other_and_join_once_they_can() {
    let mut world = World::new(json!({}));
    world.grow(&world.sim.add_availability_set("avset"), 8);
    world.sim.set_power(&world.machines[0].vm, "deallocated");
    world.sim.delete_vm(&world.machines[2].vm);
    let locked: Vec<_> = world.machines[3..9].iter().map(|machine| machine.vm.nic.to_lowercase()).collect();
    world.sim.inject(move |call| {
        (call.is_write() && locked.contains(&call.path.to_lowercase())).then(|| Fault::code(409, "ScopeLocked"))
    });
    world.add(service("web", &[80], &[]));
    world.run(45).await;
    world.assert_served(&["web"]);
    assert_eq!(pool(&world), world.addresses_of([1, 9]));
    assert!(
        world
            .node_failures
            .iter()
            .any(|(node, why)| **node == world.machines[3].vm.node_name && why.contains("ScopeLocked"))
    );

    world.run(1000).await;
    world.sim.set_power(&world.machines[0].vm, "running");
    world.recover(0);
    world.run(5).await;
    assert_eq!(pool(&world), world.addresses_of([0, 1, 9]));
    world.sim.heal();
    world.run(310).await;
    assert_eq!(pool(&world), world.addresses_of((0..10).filter(|at| *at != 2)));
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_lost_its_pool_is_put_back() {
    let mut world = World::empty(json!({}));
    world.grow(&world.sim.add_availability_set("avset"), 2);
    world.add(service("web", &[80], &[]));
    world.run(400).await;
    let strip = |world: &World| {
        world.sim.edit(&world.machines[0].vm.nic, |nic| {
            nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = json!([])
        })
    };
    strip(&world);
    world.sim.edit(&load_balancer_id("kubernetes"), |_| {});
    world.run(300).await;
    assert_eq!(pool(&world).len(), 2);

    // As when the VM is made anew, and registers under the same name.
    strip(&world);
    world.machines[0].uid += 1;
    world.run(5).await;
    assert_eq!(pool(&world).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn addresses_survive_whatever_a_write_of_the_load_balancer_does_to_them() {
    for behaviour in [ParentPut::Ignores, ParentPut::Applies, ParentPut::Clears] {
        let mut world = World::new(by_ip());
        world.sim.configure(|knobs| knobs.parent_put = behaviour);
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.sim.edit(&load_balancer_id("kubernetes"), |balancer| balancer["properties"]["backendAddressPools"][0]["properties"]["loadBalancerBackendAddresses"][0]["properties"]["adminState"] = json!("Down"));
        world.grow(&world.machines[0].set.clone().unwrap(), 1);
        world.settle().await;
        assert!(world.sim.get(&load_balancer_id("kubernetes")).to_string().contains("adminState"));
        world.add(service("shop", &[80], &[]));
        world.run_while(|world| behaviour == ParentPut::Clears || pool(world).len() == 3).await;
        world.assert_served(&["web", "shop"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_pool_type_can_change_and_change_back() {
    for migrates in [false, true] {
        let mut world = World::new(json!({}));
        world.register(world.sim.add_vm("solo", "solo"), None);
        world.add(service("web", &[80], &[]));
        world.settle().await;
        let by_nic = world.state();
        world.reconfigure(json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "enableMigrateToIPBasedBackendPoolAPI": migrates}));
        world.run_while(|world| !migrates || pool(world).len() == 3).await;
        assert!(
            children(
                &children(&world.sim.get(&load_balancer_id("kubernetes")), "backendAddressPools")[0],
                "backendIPConfigurations"
            )
            .is_empty()
        );
        assert_eq!(pool(&world), world.addresses_of(0..3));
        world.assert_quiet().await;
        world.reconfigure(json!({}));
        world.settle().await;
        assert_eq!(world.state(), by_nic);
    }
}

#[tokio::test(start_paused = true)]
async fn a_preconfigured_pool_and_its_load_balancer_are_left_alone() {
    let mut world = World::new(
        json!({"preConfiguredBackendPoolLoadBalancerTypes": "external", "loadBalancerBackendPoolConfigurationType": "nodeIP"}),
    );
    let addresses = json!([{"name": "owner", "properties": {"ipAddress": "10.0.50.1"}}]);
    let pools = json!([{"name": "kubernetes", "properties": {"loadBalancerBackendAddresses": addresses}}]);
    world.sim.put(
        &load_balancer_id("kubernetes"),
        json!({"location": LOCATION, "sku": {"name": "Standard"}, "properties": {"backendAddressPools": pools}}),
    );
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_served(&["web"]);
    world.delete("web");
    world.settle().await;
    assert!(world.services.is_empty());
    assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), ["10.0.50.1".parse::<std::net::IpAddr>().unwrap()]);
    assert!(!world.state().contains(" rule "), "{}", world.state());
}

#[tokio::test(start_paused = true)]
async fn a_switch_of_policy_does_not_wait_for_a_thousand_joins() {
    let mut world = World::empty(json!({}));
    (0..10).for_each(|at| drop(world.add_set(&format!("set{at}"), Mode::Uniform, 100)));
    world.add(service("web", &[80], &[]));
    world.run_until(Duration::from_mins(1), |world| !world.services["web"].published.is_empty()).await;
    world.run(3).await;
    world.get("web").health_check_port = Some(32_000);
    let is_probed = |world: &World| {
        children(&world.sim.get(&load_balancer_id("kubernetes")), "probes")[0]["properties"]["port"] == 32_000
    };
    assert!(world.run_until(Duration::from_mins(5), is_probed).await < Duration::from_secs(4));
    assert!(pool(&world).len() < 500);
    world.run(200).await;
    assert_eq!(pool(&world).len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_model_that_was_refused_joins_later_although_its_machines_are_in() {
    let mut world = World::empty(json!({}));
    let set = world.add_set("flex", Mode::Flexible, 1);
    world.sim.refuse_updates(&set, 400, "BadRequest");
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.assert_served(&["web"]);
    assert!(!model_names_a_pool(&world.sim, &set));
    world.sim.restore_updates(&set);
    world.run(120).await;
    assert!(model_names_a_pool(&world.sim, &set));
}

#[tokio::test(start_paused = true)]
async fn a_service_is_told_if_no_nic_has_an_address_of_its_family() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.get("web").families = vec![Family::V4, Family::V6];
    world.settle().await;
    for _ in 0..20 {
        world.assert_fails("web", "NICs have an IPv6 address");
        world.run(7).await;
    }
    world.get("web").families = vec![Family::V4];
    world.settle().await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_without_scale_sets_needs_no_right_to_list_them() {
    for config in [json!({}), by_ip()] {
        let mut world = World::empty(config);
        world.register(world.sim.add_vm("worker", "worker"), None);
        world.sim.configure(|knobs| knobs.denied_actions = vec!["Microsoft.Compute/virtualMachineScaleSets/*".into()]);
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.assert_served(&["web"]);
        world.restart();
        world.assert_clears().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_deallocated_instance_leaves_a_pool_only_for_the_deletion_of_its_load_balancer() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.set_power(&world.machines[0].vm, "deallocated");
    world.machines[0].labels.insert(EXCLUDED, "true");
    world.writes();
    world.settle().await;
    assert_eq!(world.writes(), [""; 0]);
    world.assert_clears().await;
}
