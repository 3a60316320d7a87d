//! Members that leave a pool.

use azure_ccm_arm::{
    Kind, ResourceId,
    network::{AdminState, LoadBalancer, Pool},
};
use azure_ccm_traffic::{
    Configuration, PoolType, ServiceState,
    Violation::{CutsService, LacksEvidence, NotOurs},
    Write,
};

use crate::fixture::*;

fn pool_id(name: impl std::fmt::Display) -> ResourceId {
    lb_id(PUBLIC).child("backendAddressPools", name)
}

fn use_local_pool(world: &mut World, written: &mut Pool) {
    let held = &mut world.load_balancers[0].properties;
    held.pools.push(pool("default-web", &NODES));
    held.rules[0].properties.pool = Some(pool_id("default-web").into());
    written.name = "default-web".into();
}

fn add_second_configuration(world: &mut World, members: &[&str]) {
    let configuration = |load_balancers, primary_vm_set: &str| Configuration {
        load_balancers,
        primary_vm_set: primary_vm_set.into(),
        has_node_selector: false,
    };
    world.cluster.pool_type = PoolType::IpOnSeveralLoadBalancers;
    world.cluster.configurations =
        vec![configuration(world.cluster.load_balancers.clone(), "system"), configuration(vec![lb_id("blue")], "blue")];
    world.cluster.load_balancers.push(lb_id("blue"));
    let mut blue = LoadBalancer { id: lb_id("blue"), ..LoadBalancer::default() };
    blue.properties.pools.push(pool("kubernetes", members));
    world.load_balancers.push(blue);
}

#[test]
fn an_address_leaves_only_with_evidence() {
    let check = |world: &World, written: &Pool| world.check(Write::PutBackendPool(&pool_id(&written.name), written));
    #[rustfmt::skip]
    run(&World::new(), |_| pool("kubernetes", &NODES[..1]), check, &[
        ("its Node is a member", |_, _| {}, Some(LacksEvidence)),
        ("its Node is excluded", |world, _| world.nodes[1].is_member = false, None),
        ("its Node has not registered", |world, _| world.nodes.clear(), Some(LacksEvidence)),
        ("its Node has another address", |world, _| world.nodes[1].addresses = vec![ip("10.0.0.9")], None),
        ("its Node was seen to go", |world, _| {
            world.nodes.pop();
            world.evidence.departed_addresses.insert(ip(NODES[1]));
        }, None),
        ("a new Node has the address of one that went", |world, _| {
            world.evidence.departed_addresses.insert(ip(NODES[1]));
        }, Some(LacksEvidence)),
        ("the pools become NIC-based", |world, _| world.cluster.pool_type = PoolType::Nic, None),
        ("another load balancer could take its Node", |world, _| add_second_configuration(world, &[]), Some(LacksEvidence)),
        ("another load balancer has its Node too", |world, _| add_second_configuration(world, &NODES[1..]), None),
        ("another load balancer has its Node's set as its primary one", |world, _| {
            add_second_configuration(world, &[]);
            world.nodes[1].vm_set = Some("BLUE".into());
        }, None),
        ("that load balancer does not exist", |world, _| {
            add_second_configuration(world, &[]);
            world.nodes[1].vm_set = Some("blue".into());
            world.load_balancers.pop();
        }, Some(LacksEvidence)),
        ("this load balancer's selector leaves its Node out", |world, _| {
            add_second_configuration(world, &[]);
            world.cluster.configurations[0].has_node_selector = true;
        }, None),
        ("this load balancer's selector takes its Node", |world, _| {
            add_second_configuration(world, &NODES[1..]);
            world.cluster.configurations[0].has_node_selector = true;
            world.nodes[1].selected_by = vec![0];
        }, Some(LacksEvidence)),
        ("a Local Service has no endpoint there", use_local_pool, None),
        ("a Local Service has an endpoint there", |world, written| {
            use_local_pool(world, written);
            world.web().endpoint_addresses.push(ip(NODES[1]));
        }, Some(CutsService)),
        ("the pool is someone else's", |world, written| {
            world.load_balancers[0].properties.pools.push(pool("theirs", &NODES));
            written.name = "theirs".into();
        }, Some(NotOurs)),
        ("one member is drained", |_, written| {
            *written = pool("kubernetes", &NODES);
            written.properties.addresses[0].properties.admin_state = AdminState::Down.into();
        }, None),
        ("the last member is drained", |world, written| {
            world.nodes[1].is_member = false;
            written.properties.addresses[0].properties.admin_state = AdminState::Down.into();
        }, Some(CutsService)),
    ]);
}

#[test]
fn a_vm_leaves_only_if_it_is_excluded_or_the_pool_is_done_with() {
    let mut world = World::new();
    world.cluster.pool_type = PoolType::Nic;
    let vm = || id(Kind::VirtualMachine, "vm");
    let check = |world: &World, pool: &ResourceId| world.check(Write::LeaveBackendPool { pool, members: &[vm()] });
    #[rustfmt::skip]
    run(&world, |_| pool_id("kubernetes"), check, &[
        ("it is a member", |_, _| {}, Some(LacksEvidence)),
        ("it is excluded", |world, _| world.evidence.excluded_vms.extend([id(Kind::VirtualMachine, "VM")]), None),
        ("the last Service goes", |world, _| world.web().state = ServiceState::Deleting, None),
        ("an outbound rule uses the pool", |world, _| {
            world.web().state = ServiceState::Deleting;
            world.load_balancers[0].properties.outbound_rules.push(rule(PUBLIC, 9, 9, 0));
        }, Some(LacksEvidence)),
        ("the pools become IP-based", |world, _| world.cluster.pool_type = PoolType::Ip, None),
        ("the pool is someone else's", |_, pool| *pool = pool_id("theirs"), Some(NotOurs)),
    ]);
}

#[test]
fn a_pool_in_use_is_not_deleted() {
    let refusal = World::new().check(Write::DeleteBackendPool(&pool_id("kubernetes"))).unwrap_err();
    assert_eq!(refusal.violation, CutsService);
    assert_eq!(refusal.services, ["default/web"]);
}
