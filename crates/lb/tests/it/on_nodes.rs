//! With floating IP off, the NSG's entries are for the Nodes, and have to follow them.

use serde_json::json;

use crate::{
    azure::admits,
    security::{DENY, RANGE},
    services::{INTERNAL, ON_NODES, annotate, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn a_frozen_service_admits_the_same_on_new_nodes_as_on_those_that_they_replace() {
    let cases: [(&[_], _); 4] = [
        (&[ON_NODES, INTERNAL, RANGE, DENY], INTERNAL.0),
        (&[ON_NODES], "azure-load-balancer-tcp-idle-timeout"),
        (&[ON_NODES, RANGE], "azure-load-balancer-tcp-idle-timeout"),
        (&[ON_NODES, RANGE, DENY], DENY.0),
    ];
    for config in [json!({}), by_ip()] {
        for (annotations, mistyped) in cases {
            let mut world = World::new(config.clone());
            world.add(service("web", &[80], annotations));
            world.settle().await;
            let port = world.services["web"].ports[0].node_port.unwrap();
            let admitted = |world: &World, node| {
                ["198.51.100.9", "203.0.113.9", "10.0.9.9"].map(|client| admits(&world.sim, client, node, port))
            };
            let old = world.machines[0].vm.addresses[0];
            let before = admitted(&world, old);
            annotate(world.get("web"), mistyped, "soon");
            world.settle().await;

            let set = world.machines[0].set.clone().unwrap();
            world.grow(&set, 1);
            for machine in world.machines.drain(..2) {
                world.sim.delete_vm(&machine.vm);
            }
            world.settle().await;
            assert_eq!(admitted(&world, world.machines[0].vm.addresses[0]), before, "{annotations:?}");
            assert!(!admits(&world.sim, "203.0.113.9", old, port), "{annotations:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_deny_rule_guards_the_frontend_of_ha_ports_as_well_as_the_node_ports() {
    let mut world = World::new(by_ip());
    let ha_ports = ("azure-load-balancer-enable-high-availability-ports", "true");
    world.add(service("web", &[80], &[INTERNAL, ha_ports, ON_NODES, RANGE, DENY]));
    world.settle().await;
    world.assert_served(&["web"]);
    let node_port = world.services["web"].ports[0].node_port.unwrap();
    assert!(!admits(&world.sim, "10.0.9.9", world.address("web"), 80), "{}", world.state());
    assert!(!admits(&world.sim, "10.0.9.9", world.machines[0].vm.addresses[0], node_port), "{}", world.state());
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_vm_whose_node_went_unseen_keeps_only_the_entries_of_ports_that_are_in_use() {
    for (config, is_restarted) in [(json!({}), false), (json!({}), true), (by_ip(), false), (by_ip(), true)] {
        let mut world = World::new(config);
        world.add(service("going", &[80], &[ON_NODES]));
        world.add(service("staying", &[81], &[ON_NODES]));
        world.settle().await;
        let ports = ["going", "staying"].map(|name| world.services[name].ports[0].node_port.unwrap());
        let address = world.lose_node(0).addresses[0];
        if is_restarted {
            world.restart();
        }
        world.settle().await;
        world.delete("going");
        world.settle().await;
        assert_eq!(ports.map(|port| admits(&world.sim, "203.0.113.9", address, port)), [false, true]);
    }
}
