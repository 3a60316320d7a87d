//! Writes of a public IP.

use azure_ccm_arm::network::{Allocation, DnsSettings, PublicIp};
use azure_ccm_traffic::{
    Service, ServiceState,
    Violation::{CutsService, LacksEvidence, NotOurs},
    Write,
};
use serde_json::json;

use crate::fixture::*;

fn ask_for_ip_tags(world: &mut World) {
    world.web().ip_tags = Some(vec![("RoutingPreference".into(), "Internet".into())]);
}

fn add_replacement(world: &mut World) {
    ask_for_ip_tags(world);
    let mut new = public_ip(&format!("{}-2", managed_name(1)), "20.0.0.2", Some("default/web"));
    new.properties.ip_tags = parse(json!([{"ipTagType": "RoutingPreference", "tag": "Internet"}]));
    world.public_ips.push(new);
}

fn label(text: &str) -> Option<DnsSettings> {
    Some(DnsSettings { label: text.into(), ..DnsSettings::default() })
}

#[test]
fn a_public_ip_is_deleted_only_with_evidence() {
    #[rustfmt::skip]
    run(&World::new(), |_| (), |world, ()| world.check(Write::DeletePublicIp(&world.public_ips[0].id)), &[
        ("its Service needs it", |_, ()| {}, Some(CutsService)),
        ("its Service is frozen", |world, ()| world.web().state = ServiceState::Frozen, Some(CutsService)),
        ("its Service is being deleted", |world, ()| world.web().state = ServiceState::Deleting, None),
        ("its Service turns internal", |world, ()| world.web().internal = true, None),
        ("its replacement has not been accepted", |world, ()| ask_for_ip_tags(world), Some(CutsService)),
        ("its replacement exists", |world, ()| add_replacement(world), None),
        ("it stood in until the proper name was free", |world, ()| {
            world.public_ips[0] = public_ip(&format!("{}-alt4", managed_name(1)), WEB, Some("default/web"));
            world.web().published = vec![ip("20.0.0.2")];
        }, None),
        ("upstream left it", |world, ()| world.web().published = vec![ip("20.0.0.2")], Some(LacksEvidence)),
        ("its Service was seen to give it up", |world, ()| {
            world.web().published = vec![ip("20.0.0.2")];
            world.web().given_up = vec![ip(WEB)];
        }, None),
        ("it is an orphan", |world, ()| world.services.clear(), Some(LacksEvidence)),
        ("it is pruned", |world, ()| {
            world.services.clear();
            world.evidence.pruned.insert(world.public_ips[0].id.clone());
        }, None),
        ("it is pruned while published", |world, ()| {
            world.evidence.pruned.insert(world.public_ips[0].id.clone());
        }, Some(CutsService)),
        ("it is to be retained", |world, ()| {
            world.web().state = ServiceState::Deleting;
            world.web().retains_public_ip = true;
        }, Some(LacksEvidence)),
        ("a Service that has left it asked to retain it", |world, ()| {
            world.web().state = ServiceState::Deleting;
            world.public_ips[0].tags.insert("k8s-azure-retain-for".into(), Some("default/other".into()));
        }, Some(LacksEvidence)),
        ("another Service shares it", |world, ()| {
            world.web().state = ServiceState::Deleting;
            world.services.push(Service { published: vec![ip(WEB)], ..pinning(3, WEB, 81) });
        }, Some(CutsService)),
        ("another Service lists it as additional", |world, ()| {
            world.web().state = ServiceState::Deleting;
            world.services.push(Service { additional_addresses: vec![ip(WEB)], ..service(3, "other", WEB, 81) });
        }, None),
        ("it is the owner's, tagged by an old release", |world, ()| {
            world.web().state = ServiceState::Deleting;
            world.public_ips[0] = public_ip("static", WEB, Some("default/web"));
        }, Some(NotOurs)),
        ("it is another cluster's", |world, ()| {
            world.web().state = ServiceState::Deleting;
            world.public_ips[0].tags.insert("k8s-azure-cluster-name".into(), Some("prod".into()));
        }, Some(NotOurs)),
        ("a long cluster name has cut its name", |world, ()| {
            let cluster = "c".repeat(60);
            world.web().state = ServiceState::Deleting;
            world.public_ips[0] = public_ip(&format!("{cluster}-{}", prefix(1))[..75], WEB, Some("default/web"));
            world.public_ips[0].tags.remove(&"k8s-azure-cluster-name".into());
            world.cluster.name = cluster.into();
        }, None),
    ]);
}

#[test]
fn a_public_ip_keeps_its_address_and_its_label() {
    let mut world = World::new();
    world.web().dns_label = Some("shop".into());
    world.public_ips[0].properties.dns = label("shop");
    world.public_ips[0].tags.insert("k8s-azure-dns-label-service".into(), Some("default/web".into()));
    let check = |world: &World, written: &PublicIp| world.check(Write::PutPublicIp(&written.id, written));
    #[rustfmt::skip]
    run(&world, |world| world.public_ips[0].clone(), check, &[
        ("its tags change", |_, written| written.tags.clear(), None),
        ("it becomes dynamic", |_, written| written.properties.allocation = Allocation::Dynamic.into(), Some(CutsService)),
        ("its label is dropped", |_, written| written.properties.dns = None, Some(CutsService)),
        ("its label moves to its replacement", |world, written| {
            add_replacement(world);
            written.properties.dns = None;
        }, None),
        ("a neighbour sets the label", |world, written| {
            world.services.push(Service { dns_label: Some("other".into()), ..pinning(3, WEB, 81) });
            written.properties.dns = label("other");
        }, Some(CutsService)),
        ("a user's own gets a label", |world, written| {
            world.public_ips[0] = public_ip("static", WEB, None);
            *written = world.public_ips[0].clone();
            written.properties.dns = label("shop");
        }, None),
        ("a user's own is tagged", |world, written| {
            world.public_ips[0] = public_ip("static", WEB, None);
            *written = public_ip("static", WEB, Some("default/web"));
        }, Some(NotOurs)),
    ]);
}
