//! Writes of a load balancer.

use azure_ccm_arm::{
    Kind,
    network::{Family, LoadBalancer, Probe},
};
use azure_ccm_traffic::{
    Gateway, Service, ServiceState,
    Violation::{AdmitsSource, CutsService, LacksEvidence, NotOurs},
    Write,
};

use crate::fixture::*;

fn table(world: &World, index: usize, cases: &[Case<LoadBalancer>]) {
    let check = |world: &World, written: &LoadBalancer| world.check(Write::PutLoadBalancer(&written.id, written));
    run(world, |world| world.load_balancers[index].clone(), check, cases);
}

fn move_to_other_address(world: &mut World, written: &mut LoadBalancer) {
    world.public_ips.push(public_ip("static", "20.0.0.9", None));
    written.properties.frontends[0] = public_frontend(1, "static");
}

#[test]
fn a_path_goes_only_when_its_service_asks_for_a_change() {
    #[rustfmt::skip]
    table(&World::new(), 0, &[
        ("nothing changes", |_, _| {}, None),
        ("a rule is dropped", |_, lb| lb.properties.rules.clear(), Some(CutsService)),
        ("its pool is dropped", |_, lb| lb.properties.pools.clear(), Some(CutsService)),
        ("its pool is emptied", |_, lb| lb.properties.pools[0] = pool("kubernetes", &[]), Some(LacksEvidence)),
        ("its backend port is wrong", |_, lb| lb.properties.rules[0].properties.backend_port = Some(81), Some(CutsService)),
        ("its frontend is repointed", move_to_other_address, Some(CutsService)),
        ("it pins the other address", |world, lb| {
            world.web().pinned_addresses.push(ip("20.0.0.9"));
            move_to_other_address(world, lb);
        }, None),
        ("it pins an address that does not exist", |world, lb| {
            world.web().pinned_addresses.push(ip("20.0.0.9"));
            lb.properties.rules.clear();
        }, Some(CutsService)),
        ("its new IP tags have not been accepted", |world, lb| {
            world.web().ip_tags = Some(vec![("RoutingPreference".into(), "Internet".into())]);
            lb.properties.rules.clear();
        }, Some(CutsService)),
        ("its port changes", |world, lb| {
            world.web().ports = vec![tcp(443)];
            lb.properties.rules[0] = rule(PUBLIC, 1, 1, 443);
        }, None),
        ("it turns internal, and leaves the last frontend", |world, lb| {
            world.web().internal = true;
            lb.properties.rules.clear();
        }, None),
        ("it drops the family", |world, lb| {
            world.web().families = vec![Family::V6];
            lb.properties.rules.clear();
        }, None),
        ("it is frozen", |world, lb| {
            *world.web() = Service { state: ServiceState::Frozen, ports: Vec::new(), ..world.web().clone() };
            lb.properties.rules.clear();
        }, Some(CutsService)),
        ("it must move to another load balancer", |world, lb| {
            world.web().eligible_load_balancers = Some(vec![lb_id("second")]);
            lb.properties.rules.clear();
        }, None),
        ("floating IP is turned off", |world, lb| {
            let mut after = world.clone();
            after.turn_floating_ip_off();
            world.services = after.services;
            *lb = after.load_balancers.remove(0);
        }, None),
        ("its port is handed to a twin", |world, lb| {
            world.services.push(pinning(3, WEB, 80));
            lb.properties.rules[0] = rule(PUBLIC, 3, 1, 80);
        }, Some(CutsService)),
        ("the first Service of a shared address takes the frontend along", |world, lb| {
            world.services.push(pinning(3, WEB, 81));
            world.load_balancers[0].properties.rules.push(rule(PUBLIC, 3, 1, 81));
            lb.properties.rules.push(rule(PUBLIC, 3, 1, 81));
            world.web().pinned_addresses.push(ip("20.0.0.9"));
            move_to_other_address(world, lb);
        }, Some(CutsService)),
    ]);
}

#[test]
fn an_internal_service_keeps_its_address() {
    #[rustfmt::skip]
    table(&World::new(), 1, &[
        ("the address changes", |_, lb| lb.properties.frontends[0] = internal_frontend(2, "10.0.1.2"), Some(CutsService)),
        ("a dynamic address is left out", |_, lb| lb.properties.frontends[0].properties.private_ip = None, None),
        ("it asks for another subnet", |world, lb| {
            world.db().subnet = Some("other".into());
            lb.properties.rules.clear();
        }, None),
        ("it asks for HA ports", |world, lb| {
            world.db().ha_ports = true;
            lb.properties.rules[0] = rule(INTERNAL, 2, 2, 0);
        }, None),
        ("a new rule comes before the deny rule", |world, _| {
            world.load_balancers[1].properties.rules.clear();
            world.nsg.properties.rules.pop();
        }, Some(AdmitsSource)),
    ]);
}

#[test]
fn a_new_path_is_one_that_was_asked_for() {
    #[rustfmt::skip]
    table(&World::new(), 0, &[
        ("a port is added", |_, lb| lb.properties.rules.push(rule(PUBLIC, 1, 1, 22)), Some(AdmitsSource)),
        ("an internal Service is made public", |_, lb| lb.properties.rules.push(rule(PUBLIC, 2, 1, 5432)), Some(AdmitsSource)),
        ("an address is shared", |world, lb| {
            world.services.push(pinning(3, WEB, 81));
            lb.properties.rules.push(rule(PUBLIC, 3, 1, 81));
        }, None),
        ("a Service is put on another's address", |world, lb| {
            world.services.push(service(3, "other", "20.0.0.3", 81));
            lb.properties.rules.push(rule(PUBLIC, 3, 1, 81));
        }, Some(AdmitsSource)),
        ("a restricted Service inherits an open entry", |world, lb| {
            world.web().state = ServiceState::Deleting;
            world.services.push(Service { sources: Some(ranges(&[OFFICE])), ..pinning(3, WEB, 80) });
            lb.properties.rules[0] = rule(PUBLIC, 3, 1, 80);
        }, Some(AdmitsSource)),
        ("a restricted Service's rule leads to open node ports", |world, lb| {
            world.turn_floating_ip_off();
            world.web().sources = Some(ranges(&[OFFICE]));
            *lb = world.load_balancers[0].clone();
            world.load_balancers[0].properties.rules.clear();
        }, Some(AdmitsSource)),
        ("floating IP is turned on before the address is restricted", |world, _| {
            let open = world.nsg.clone();
            world.turn_floating_ip_off();
            world.nsg = open;
            world.web().disables_floating_ip = false;
            world.web().sources = Some(ranges(&[OFFICE]));
        }, Some(AdmitsSource)),
        ("a chain is removed", |world, _| {
            world.load_balancers[0].properties.frontends[0].properties.gateway = Some(lb_id("gateway").into());
        }, Some(AdmitsSource)),
        ("a chain is removed as asked", |world, _| {
            world.load_balancers[0].properties.frontends[0].properties.gateway = Some(lb_id("gateway").into());
            world.web().gateway = Gateway::Unchained;
        }, None),
        ("a new rule bypasses the gateway", |world, _| {
            world.load_balancers[0].properties.rules.clear();
            world.web().gateway = Gateway::Chained(lb_id("gateway"));
        }, Some(AdmitsSource)),
    ]);
}

#[test]
fn orphans_go_only_to_a_successor_or_to_prune() {
    let mut world = World::new();
    world.services.remove(0);
    fn restore(world: &mut World) {
        world.services.push(Service { published: Vec::new(), ..service(3, "web", WEB, 80) });
    }
    #[rustfmt::skip]
    table(&world, 0, &[
        ("its rule is dropped", |_, lb| lb.properties.rules.clear(), Some(LacksEvidence)),
        ("its rule is pruned", |world, lb| {
            world.evidence.pruned.extend(lb.properties.rules.drain(..).map(|rule| rule.id));
        }, None),
        ("a successor takes over", |world, lb| {
            restore(world);
            lb.properties.frontends[0] = public_frontend(3, &managed_name(1));
            lb.properties.rules[0] = rule(PUBLIC, 3, 3, 80);
        }, None),
        ("a deleted successor takes along a rule on another address", |world, lb| {
            world.services.push(Service { state: ServiceState::Deleting, ..service(3, "web", WEB, 80) });
            move_to_other_address(world, lb);
            world.load_balancers[0] = lb.clone();
            lb.properties.rules.clear();
        }, None),
        ("a successor is left without", |world, lb| {
            restore(world);
            lb.properties.rules.clear();
        }, Some(CutsService)),
        ("a last frontend without rules is swapped", |world, lb| {
            world.load_balancers[0].properties.rules.clear();
            world.services.push(Service { published: Vec::new(), ..service(3, "new", WEB, 80) });
            world.public_ips.push(public_ip(&managed_name(3), "20.0.0.3", Some("default/new")));
            lb.properties.frontends[0] = public_frontend(3, &managed_name(3));
            lb.properties.rules[0] = rule(PUBLIC, 3, 3, 80);
        }, None),
    ]);
}

#[test]
fn the_owners_parts_stay() {
    let mut world = World::new();
    let held = &mut world.load_balancers[0].properties;
    held.frontends.push(public_frontend(9, "egress"));
    held.frontends[1].name = "egress".into();
    held.outbound_rules.push(rule(PUBLIC, 9, 9, 0));
    held.probes.push(Probe::new("api", Default::default()));
    held.pools.push(pool("bastion", &[]));
    held.pools[1].properties.ip_configurations.push(id(Kind::Interface, "nic").into());
    #[rustfmt::skip]
    table(&world, 0, &[
        ("a frontend", |_, lb| drop(lb.properties.frontends.pop()), Some(NotOurs)),
        ("an outbound rule", |_, lb| lb.properties.outbound_rules.clear(), Some(NotOurs)),
        ("a probe", |_, lb| lb.properties.probes[0].properties.port = Some(1), Some(NotOurs)),
        ("a pool", |_, lb| drop(lb.properties.pools.pop()), Some(NotOurs)),
        ("read-only members are left out", |_, lb| lb.properties.pools[1].properties.ip_configurations.clear(), None),
        ("a whole load balancer", |_, lb| lb.id = lb_id("theirs"), Some(NotOurs)),
    ]);
}

#[test]
fn a_load_balancer_is_deleted_only_when_nothing_on_it_is_needed() {
    let mut world = World::new();
    world.web().state = ServiceState::Deleting;
    #[rustfmt::skip]
    run(&world, |_| (), |world, ()| world.check(Write::DeleteLoadBalancer(&lb_id(PUBLIC))), &[
        ("its last Service goes", |_, ()| {}, None),
        ("its Service stays", |world, ()| world.web().state = ServiceState::Active, Some(CutsService)),
        ("its Service is unknown", |world, ()| world.services.clear(), Some(LacksEvidence)),
        ("it has another's pool", |world, ()| world.load_balancers[0].properties.pools.push(pool("theirs", &[])), Some(NotOurs)),
        ("it is Basic", |world, ()| world.load_balancers[0].sku.name = "Basic".into(), Some(NotOurs)),
    ]);
}
