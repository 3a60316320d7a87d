//! `prune` deletes what gone Services left, and nothing that a Service has or is about to have.

use std::time::Duration;

use azure_ccm_arm_sim::{Fault, Mode};
use azure_ccm_lb::OrphanKind;
use serde_json::json;

use crate::{
    azure::{add_owners_pool, address_id, children, load_balancer_id, members, model_names_a_pool, nsg_id, push},
    multiple,
    services::{INTERNAL, ON_NODES, annotate, name_prefix, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn orphans_of_every_kind_go_and_their_neighbour_is_served_throughout() {
    let several = multiple::config(json!([{"name": "kubernetes", "primaryVMSet": "set"}]));
    for (config, can_have_link) in [(json!({}), true), (several, false)] {
        let mut world = World::new(config);
        world.add(service("keeper", &[80], &[]));
        world.settle().await;
        let before = world.state();

        let link = ("azure-pls-create", if can_have_link { "true" } else { "false" });
        let restricted = [
            ("azure-allowed-ip-ranges", "203.0.113.0/24"),
            ("azure-deny-all-except-load-balancer-source-ranges", "true"),
        ];
        world.add(service("public", &[80], &[]));
        world.add(service("nodes", &[81], &[ON_NODES]));
        world.add(service("inside", &[80], &[INTERNAL, link, restricted[0], restricted[1]]));
        world.get("public").health_check_port = Some(30_100);
        world.settle().await;
        world.assert_served(&["public", "nodes", "inside"]);
        for name in ["public", "nodes", "inside"] {
            world.lose(name);
        }

        world.writes();
        let found = world.survey().await.unwrap();
        assert_eq!(world.writes(), [""; 0]);
        let public =
            found.iter().find(|group| group.service.as_ref().is_some_and(|name| *name == "default/public")).unwrap();
        for kind in [OrphanKind::PublicIp, OrphanKind::Frontend, OrphanKind::Rule, OrphanKind::NsgEntry] {
            assert!(public.orphans.iter().any(|orphan| orphan.kind == kind), "{kind:?} in {public:#?}");
        }
        let deleted = world.prune(&found, |world| assert!(world.is_reachable("keeper"))).await;
        assert_eq!(deleted, found.iter().map(|group| group.orphans.len()).sum::<usize>());
        assert_eq!(world.state(), before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_balancer_that_must_stay_keeps_its_last_frontend() {
    let mut world = World::new(by_ip());
    world.add(service("one", &[80], &[]));
    world.add(service("two", &[80], &[]));
    world.settle().await;
    add_owners_pool(&world.sim);
    world.lose("one");
    world.lose("two");
    let found = world.survey().await.unwrap();
    world.prune(&found, |_| {}).await;
    let document = world.sim.get(&load_balancer_id("kubernetes"));
    assert_eq!(
        ["frontendIPConfigurations", "loadBalancingRules"].map(|parts| children(&document, parts).len()),
        [1, 0]
    );
    assert_eq!(world.sim.all("publicIPAddresses").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn what_a_restored_service_will_take_over_stays_even_if_it_was_listed() {
    for annotations in [&[][..], &[("azure-load-balancer-tcp-idle-timeout", "soon")]] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[]));
        world.settle().await;
        world.lose("web");
        let found = world.survey().await.unwrap();
        assert_eq!(found.len(), 1);

        let mut restored = service("again", &[80], annotations);
        restored.name = "web".into();
        world.add(restored);
        world.writes();
        assert_eq!(world.prune(&found, |_| {}).await, 0);
        assert_eq!(world.writes(), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_private_address_stays_for_a_frozen_service_that_is_restored_with_its_pin_or_its_status() {
    for is_pinned in [true, false] {
        let mut world = World::new(json!({}));
        world.add(service("web", &[80], &[INTERNAL]));
        world.settle().await;
        let address = world.address("web");
        let restored = world.restore("web");
        annotate(restored, "azure-load-balancer-tcp-idle-timeout", "soon");
        if is_pinned {
            annotate(restored, "azure-load-balancer-ipv4", &address.to_string());
        } else {
            restored.published = vec![address];
        }
        let found = world.survey().await.unwrap();
        world.prune(&found, |_| {}).await;
        let document = world.sim.get(&load_balancer_id("kubernetes-internal"));
        assert!(document.to_string().contains(&format!("\"{address}\"")), "{is_pinned}:\n{}", world.state());
    }
}

#[tokio::test(start_paused = true)]
async fn an_orphan_that_is_in_the_way_goes_and_the_address_that_is_pinned_stays() {
    let mut world = World::new(json!({}));
    world.add(service("old", &[80], &[]));
    world.settle().await;
    let address = world.address("old");
    world.lose("old");
    world.add(service("new", &[80], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    world.assert_fails("new", "cloud-controller-manager prune");
    let found = world.survey().await.unwrap();
    world.prune(&found, |world| assert!(!world.sim.get(&address_id("old")).is_null())).await;
    world.restart();
    world.settle().await;
    assert_eq!(world.address("new"), address);
}

#[tokio::test(start_paused = true)]
async fn another_clusters_load_balancer_is_not_taken_for_orphans() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.lose("web");
    world.machines.clear();
    world.add_set("elsewhere", Mode::Uniform, 1);
    let error = world.survey().await.unwrap_err();
    assert!(error.to_string().contains("this cluster does not know"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_a_leader_makes_meanwhile_is_served_whenever_their_writes_meet() {
    for delay in (3000..6000).step_by(250).map(Duration::from_millis) {
        let mut world = World::new(json!({}));
        world.add(service("keeper", &[80], &[]));
        world.add(service("lost", &[80], &[]));
        world.settle().await;
        world.lose("lost");
        world.restart();
        world.add(service("new", &[80], &[]));
        let pruning = world.prune_beside();
        tokio::join!(pruning, async {
            tokio::time::sleep(delay).await;
            world.settle().await;
        });
        world.assert_served(&["keeper", "new"]);
        assert_eq!(world.sim.all("publicIPAddresses").len(), 2, "after {delay:?}");
    }
}

/// A cluster of 13 Nodes in a NIC-based pool, whose only Service is lost. Gives its scale set too.
async fn world_with_an_orphaned_load_balancer() -> (World, String) {
    let mut world = World::empty(json!({}));
    let set = world.add_set("set", Mode::Uniform, 12);
    world.register(world.sim.add_vm("solo", "solo"), None);
    world.add(service("lost", &[80], &[]));
    world.settle().await;
    world.lose("lost");
    world.restart();
    (world, set)
}

#[tokio::test(start_paused = true)]
async fn a_service_that_arrives_while_the_pool_is_being_emptied_gets_every_node() {
    let mut has_met_a_partial_pool = false;
    for delay in (5..66).step_by(4).map(Duration::from_secs) {
        let (mut world, set) = world_with_an_orphaned_load_balancer().await;
        world.sim.inject(|call| {
            let is_instance_write = call.is_write() && call.shape.starts_with("virtualmachinescalesets/*/");
            is_instance_write.then_some(Fault::SlowOperation(Duration::from_secs(10)))
        });
        let pruning = world.prune_beside();
        tokio::join!(pruning, async {
            tokio::time::sleep(delay).await;
            let at_arrival = members(&world.sim, "kubernetes", "kubernetes").len();
            has_met_a_partial_pool |= (1..13).contains(&at_arrival);
            world.add(service("new", &[80], &[]));
            // Less than the period of the check for drift, which would hide what `prune` has done.
            let has_lapsed = |world: &World| {
                !world.services["new"].published.is_empty()
                    && members(&world.sim, "kubernetes", "kubernetes").is_empty()
            };
            world.run_until(Duration::from_mins(3), has_lapsed).await;
            assert!(!has_lapsed(&world), "after {delay:?}, with {at_arrival} members at its arrival");
        });
        world.assert_served(&["new"]);
        assert_eq!(members(&world.sim, "kubernetes", "kubernetes"), world.addresses_of(0..13), "after {delay:?}");
        assert!(model_names_a_pool(&world.sim, &set), "after {delay:?}");
        assert!(world.sim.get(&address_id("lost")).is_null(), "after {delay:?}");
    }
    assert!(has_met_a_partial_pool);
}

#[tokio::test(start_paused = true)]
async fn a_service_is_not_published_on_a_last_member_that_is_leaving() {
    let mut world = World::empty(json!({}));
    world.add_set("set", Mode::Uniform, 1);
    world.add(service("lost", &[80], &[]));
    world.settle().await;
    world.lose("lost");
    world.restart();
    // This is how far `prune` has come: the rules are gone, and the instance's write has yet to reach its NIC.
    let load_balancer = load_balancer_id("kubernetes");
    world.sim.edit(&load_balancer, |document| document["properties"]["loadBalancingRules"] = json!([]));
    let instance = world.machines[0].vm.id.clone();
    world.sim.edit(&instance, |document| {
        let nic = &mut document["properties"]["networkProfileConfiguration"]["networkInterfaceConfigurations"][0];
        nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = json!([]);
    });
    world.add(service("new", &[80], &[]));
    let is_staying = |world: &World| world.sim.get(&instance).to_string().contains("backendAddressPools/");
    world.run_while(|world| world.services["new"].published.is_empty() || is_staying(world)).await;
    world.assert_served(&["new"]);
}

#[tokio::test(start_paused = true)]
async fn of_the_nsg_rules_under_older_names_only_this_clusters_are_pruned() {
    let mut world = World::new(by_ip());
    world.add(service("lost", &[80], &[]));
    world.settle().await;
    let older_name = |service| format!("{}-TCP-80-Internet", name_prefix(service));
    world.sim.edit(&nsg_id(), |nsg| nsg["properties"]["securityRules"][0]["name"] = json!(older_name("lost")));
    let mut theirs = world.sim.get(&nsg_id())["properties"]["securityRules"][0].clone();
    theirs["name"] = json!(older_name("of-another-cluster"));
    theirs["properties"]["priority"] = json!(600);
    theirs["properties"]["destinationAddressPrefix"] = json!("203.0.113.7");
    push(&world.sim, &nsg_id(), "securityRules", theirs);
    world.lose("lost");

    let found = world.survey().await.unwrap();
    world.prune(&found, |_| {}).await;
    let nsg = world.sim.get(&nsg_id());
    let left: Vec<_> = children(&nsg, "securityRules").iter().map(|rule| rule["name"].as_str().unwrap()).collect();
    assert_eq!(left, [older_name("of-another-cluster")]);
}
