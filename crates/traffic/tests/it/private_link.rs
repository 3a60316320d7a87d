//! Writes of a private link service.

use azure_ccm_arm::{Kind, network::PrivateLinkService};
use azure_ccm_traffic::{
    PrivateLink, ServiceState,
    Violation::{AdmitsSource, CutsService, LacksEvidence, NotOurs},
    Write,
};
use serde_json::json;

use crate::fixture::*;

fn linked() -> World {
    let mut world = World::new();
    world.db().private_link = Some(PrivateLink { visibility: vec!["partner".into()], auto_approval: Vec::new() });
    let frontend = lb_id(INTERNAL).child("frontendIPConfigurations", prefix(2));
    world.links.push(parse(json!({
        "id": id(Kind::PrivateLinkService, "link"), "name": "link",
        "tags": {"k8s-azure-cluster-name": "kubernetes", "k8s-azure-owner-service": "default/db"},
        "properties": {"loadBalancerFrontendIpConfigurations": [{"id": frontend}]},
    })));
    world
}

#[test]
fn a_link_goes_only_with_its_frontend() {
    #[rustfmt::skip]
    run(&linked(), |_| (), |world, ()| world.check(Write::DeletePrivateLinkService(&world.links[0].id)), &[
        ("its Service stays", |_, ()| {}, Some(CutsService)),
        ("its annotation is removed", |world, ()| world.db().private_link = None, Some(CutsService)),
        ("its Service goes", |world, ()| world.db().state = ServiceState::Deleting, None),
        ("its Service moves", |world, ()| world.db().pinned_addresses.push(ip("10.0.1.2")), None),
        ("it is an orphan", |world, ()| world.services.clear(), Some(LacksEvidence)),
        ("it is the owner's", |world, ()| world.links[0].tags.clear(), Some(NotOurs)),
    ]);
}

#[test]
fn a_link_admits_only_the_subscriptions_that_were_asked_for() {
    let check = |world: &World, link: &PrivateLinkService| world.check(Write::PutPrivateLinkService(&link.id, link));
    #[rustfmt::skip]
    run(&linked(), |world| world.links[0].clone(), check, &[
        ("the partner sees it", |_, link| link.properties.visibility.subscriptions.push("Partner".into()), None),
        ("everyone sees it", |_, link| link.properties.visibility.subscriptions.push("*".into()), Some(AdmitsSource)),
        ("the partner is approved", |_, link| link.properties.auto_approval.subscriptions.push("partner".into()), Some(AdmitsSource)),
        ("it leaves its frontend", |_, link| link.properties.frontends.clear(), Some(CutsService)),
    ]);
}
