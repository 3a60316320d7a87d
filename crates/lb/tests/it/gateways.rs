//! A Gateway Load Balancer is a firewall, so no traffic may pass it by.

use azure_ccm_arm_sim::{Fault, json::children_mut, network_id};
use serde_json::{Value, json};

use crate::{
    azure::{children, load_balancer_id, owners_address},
    services::{INTERNAL, ON_NODES, annotate, service},
    world::World,
};

const GATEWAY: &str = "azure-load-balancer-gateway";
const PIN: (&str, &str) = ("azure-pip-name", "owner");

fn world() -> World {
    let world = World::new(json!({}));
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "192.0.2.7");
    let frontends = json!([{"name": "one", "properties": {}}, {"name": "two", "properties": {}}]);
    let document = json!({"sku": {"name": "Gateway"}, "properties": {"frontendIPConfigurations": frontends}});
    world.sim.put(&load_balancer_id("firewall"), document);
    world
}

fn gateway(frontend: &str) -> String {
    format!("{}/frontendIPConfigurations/{frontend}", load_balancer_id("firewall"))
}

/// The gateway of each frontend, or null.
fn chains(world: &World) -> Value {
    let document = world.sim.get(&load_balancer_id("kubernetes"));
    let frontends = children(&document, "frontendIPConfigurations").iter();
    frontends.map(|frontend| frontend["properties"]["gatewayLoadBalancer"]["id"].clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn the_chain_comes_with_the_frontend_and_goes_only_by_an_empty_value() {
    let mut world = world();
    let linked = [("azure-pls-create", "true"), ON_NODES];
    world.add(service("web", &[80], &[(GATEWAY, &gateway("one")), linked[0], linked[1]]));
    world.run_while(|world| chains(world) != json!([null])).await;
    world.assert_served(&["web"]);
    world.assert_quiet().await;

    annotate(world.get("web"), GATEWAY, &gateway("two"));
    world.settle().await;
    assert_eq!(chains(&world), json!([gateway("two")]));
    assert_eq!(world.writes(), ["PUT loadbalancers/*"], "the private link service stays");

    world.get("web").annotations.retain(|key, _| !key.ends_with(GATEWAY));
    world.assert_quiet().await;
    annotate(world.get("web"), GATEWAY, "");
    world.settle().await;
    assert_eq!(chains(&world), json!([null]));
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_chain_made_by_hand_follows_its_service_to_another_address() {
    let mut world = world();
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.edit(&load_balancer_id("kubernetes"), |document| {
        children_mut(document, "frontendIPConfigurations")[0]["properties"]["gatewayLoadBalancer"] =
            json!({"id": gateway("one")});
    });
    world.assert_quiet().await;
    annotate(world.get("web"), PIN.0, PIN.1);
    world.settle().await;
    assert_eq!(world.address("web").to_string(), "192.0.2.7");
    assert_eq!(chains(&world), json!([gateway("one")]));
}

#[tokio::test(start_paused = true)]
async fn a_service_whose_chain_cannot_be_made_is_not_served_and_holds_up_no_other() {
    let mut world = world();
    world.sim.inject(|call| {
        call.body.to_string().contains("gatewayLoadBalancer").then(|| Fault::code(403, "LinkedAuthorizationFailed"))
    });
    world.add(service("refused", &[80], &[(GATEWAY, &gateway("one"))]));
    world.add(service("slip", &[80], &[(GATEWAY, &load_balancer_id("firewall"))]));
    world.add(service("inside", &[80], &[(GATEWAY, &gateway("one")), INTERNAL]));
    world.add(service("plain", &[80], &[]));
    world.settle().await;
    world.assert_served(&["plain"]);
    world.assert_fails("refused", "LinkedAuthorizationFailed");
    world.assert_fails("slip", "frontend IP configuration");
    world.assert_fails("inside", "contradict");
    assert_eq!(chains(&world), json!([null]));
}

#[tokio::test(start_paused = true)]
async fn the_chain_of_a_shared_address_changes_only_when_its_services_agree() {
    let mut world = world();
    world.add(service("first", &[80], &[PIN]));
    world.settle().await;
    world.add(service("second", &[81], &[PIN, (GATEWAY, &gateway("one"))]));
    world.settle().await;
    world.assert_fails("second", "do not agree");
    assert_eq!(chains(&world), json!([null]));

    annotate(world.get("first"), GATEWAY, &gateway("one"));
    world.settle().await;
    world.assert_served(&["first", "second"]);
    annotate(world.get("first"), GATEWAY, "");
    world.settle().await;
    world.assert_fails("first", "do not agree");
    assert_eq!(chains(&world), json!([gateway("one")]));

    annotate(world.get("second"), GATEWAY, "");
    world.settle().await;
    world.assert_served(&["first", "second"]);
    assert_eq!(chains(&world), json!([null]));
}
