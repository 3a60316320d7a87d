//! Private link services.

use azure_ccm_arm_sim::{Collision, LOCATION, network_id};
use serde_json::json;

use crate::{
    azure::{load_balancer_id, push},
    services::{INTERNAL, annotate, name_prefix, service},
    world::World,
};

const CREATE: (&str, &str) = ("azure-pls-create", "true");
const PIN: (&str, &str) = ("azure-load-balancer-ipv4", "10.0.100.1");

#[tokio::test(start_paused = true)]
async fn a_link_follows_its_annotations_and_goes_after_its_connections() {
    let mut world = World::new(json!({}));
    let tuned = [
        ("azure-pls-name", "shop"),
        ("azure-pls-ip-configuration-subnet", "ingress"),
        ("azure-pls-ip-configuration-ip-address-count", "2"),
        ("azure-pls-ip-configuration-ip-address", "10.1.0.9"),
        ("azure-pls-visibility", "a *"),
    ];
    world.add(service("web", &[80], &[&[INTERNAL, CREATE][..], &tuned].concat()));
    world.get("web").health_check_port = Some(32_000);
    world.settle().await;
    let id = network_id("privateLinkServices", "shop");
    assert!(
        world.state().contains(r#"link shop ["ingress-shop-static-10.1.0.9", "ingress-shop-dynamic-0"]"#),
        "{}",
        world.state()
    );
    assert_eq!(world.sim.get(&id)["properties"]["visibility"], json!({"subscriptions": ["*"]}));
    assert!(world.state().contains("port=32000"));

    annotate(world.get("web"), "azure-pls-proxy-protocol", "true");
    world.settle().await;
    assert!(
        world.state().contains("enableProxyProtocol")
            && world.state().contains("probe <web>-TCP-80 protocol=Tcp")
            && !world.state().contains("port=32000")
    );
    world.assert_quiet().await;

    annotate(world.get("web"), "azure-pls-name", "other");
    world.settle().await;
    world.assert_fails("web", "shop cannot be renamed");
    annotate(world.get("web"), CREATE.0, "false");
    world.settle().await;
    push(
        &world.sim,
        &id,
        "privateEndpointConnections",
        json!({"id": format!("{id}/privateEndpointConnections/customer")}),
    );
    assert!(world.state().contains("link shop"));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_shared_link_has_one_owner_and_lasts_as_long_as_its_frontend() {
    let mut world = World::new(json!({}));
    world.add(service("plain", &[80], &[INTERNAL, PIN, CREATE]));
    world.add(service("tuned", &[81], &[INTERNAL, PIN, CREATE, ("azure-pls-fqdns", "a.example")]));
    world.settle().await;
    world.add(service("rival", &[82], &[INTERNAL, PIN, CREATE, ("azure-pls-fqdns", "b.example")]));
    world.settle().await;
    world.assert_served(&["plain", "tuned"]);
    world.assert_fails("rival", "is set up by Service default/tuned");
    world.delete("rival");
    world.delete("tuned");
    world.run_while(|world| world.state().contains("fqdns=[a.example]")).await;
    world.assert_quiet().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_link_that_we_did_not_make_is_named_and_never_deleted() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[INTERNAL]));
    world.settle().await;
    let (id, frontend) = (
        network_id("privateLinkServices", "owner"),
        format!("{}/frontendIPConfigurations/{}", load_balancer_id("kubernetes-internal"), name_prefix("web")),
    );
    world.sim.put(
        &id,
        json!({"location": LOCATION, "properties": {"loadBalancerFrontendIpConfigurations": [{"id": frontend}]}}),
    );
    world.delete("web");
    world.settle().await;
    world.assert_fails("web", "privateLinkServices/owner is in the way");
    world.sim.remove(&id);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn the_ninth_link_of_a_load_balancer_is_refused_before_anything_is_made() {
    let mut world = World::new(json!({}));
    (0..9).for_each(|at| world.add(service(&format!("web-{at}"), &[80], &[INTERNAL, CREATE])));
    world.add(service("public", &[80], &[CREATE]));
    world.settle().await;
    world.assert_fails("web-8", "limit of 8 private link services");
    world.assert_fails("public", "needs an internal load balancer");
    assert_eq!(world.sim.all("privateLinkServices").len(), 8);
    assert!(!world.state().contains("<web-8>") && !world.state().contains("<public>"));
    world.assert_clears().await;
}

const ON_INGRESS: (&str, &str) = ("azure-load-balancer-internal-subnet", "ingress");

#[tokio::test(start_paused = true)]
async fn the_subnets_of_one_virtual_network_are_written_in_turn() {
    let mut world = World::new(json!({}));
    world.sim.configure(|knobs| knobs.collision = Collision::Supersedes);
    world.add(service("web", &[80], &[INTERNAL, CREATE]));
    world.add(service("other", &[80], &[INTERNAL, CREATE, ON_INGRESS]));
    world.settle().await;
    world.assert_served(&["web", "other"]);
    assert_eq!(world.log.iter().filter(|write| write.contains("subnets/")).count(), 2, "{:?}", world.log);
}

#[tokio::test(start_paused = true)]
async fn a_subnet_that_our_write_left_failed_is_repaired_although_no_service_names_it() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[INTERNAL, CREATE, ON_INGRESS]));
    world.settle().await;
    annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "soon");
    world.sim.set_provisioning_state(&format!("{}/subnets/ingress", network_id("virtualNetworks", "vnet")), "Failed");
    world.restart();
    world.add(service("other", &[80], &[INTERNAL]));
    world.settle().await;
    world.assert_served(&["other"]);
}

#[tokio::test(start_paused = true)]
async fn a_link_that_lists_do_not_show_yet_is_not_made_again_after_a_restart() {
    let mut world = World::new(json!({}));
    world.sim.configure(|knobs| knobs.list_lag = std::time::Duration::from_secs(25));
    world.add(service("web", &[80], &[INTERNAL, CREATE]));
    world.run_to(|world| world.is_served("web")).await;
    world.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn a_restored_service_is_told_that_its_named_link_is_on_its_former_address() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[INTERNAL, CREATE, ("azure-pls-name", "shop")]));
    world.settle().await;
    let former = world.address("web");
    world.restore("web");
    world.restart();
    world.settle().await;
    world.assert_fails("web", "shop stays on an earlier address");
    annotate(world.get("web"), PIN.0, &former.to_string());
    world.settle().await;
    world.assert_served(&["web"]);
}

#[tokio::test(start_paused = true)]
async fn a_link_does_not_wait_for_a_neighbour_that_is_frozen() {
    let mut world = World::new(json!({}));
    world.add(service("web", &[80], &[INTERNAL, PIN, CREATE]));
    world.add(service("same-port", &[80], &[INTERNAL, PIN, CREATE, ("azure-pls-visibility", "*")]));
    world.settle().await;
    world.assert_fails("same-port", "port 80");
    world.assert_served(&["web"]);
}
