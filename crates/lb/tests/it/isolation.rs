//! What one Service says affects only its own addresses and ports.

use azure_ccm_arm_sim::{Mode, network_id};
use serde_json::json;

use crate::{
    azure::{address_id, admits, nsg_id, owners_address, push},
    security::{DENY, RANGE, verdicts},
    services::{INTERNAL, ON_NODES, annotate, name_prefix, service},
    world::{World, by_ip},
};

#[tokio::test(start_paused = true)]
async fn a_frozen_service_that_asks_for_an_address_holds_none_of_its_ports_open() {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "203.0.113.7");
    world.add(service("web", &[80], &[("azure-pip-name", "owner")]));
    world.settle().await;
    world.add(service("copy", &[80], &[("azure-pip-name", "owner")]));
    annotate(world.get("web"), RANGE.0, RANGE.1);
    world.settle().await;
    world.assert_fails("copy", "is taken");
    assert_eq!(verdicts(&world, "web", 80)[..2], [true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_under_an_older_name_is_narrowed_with_its_service() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    world.sim.edit(&nsg_id(), |nsg| nsg["properties"]["securityRules"] = json!([]));
    let properties = json!({
        "priority": 500, "direction": "Inbound", "access": "Allow", "protocol": "Tcp", "sourceAddressPrefix": "Internet",
        "sourcePortRange": "*", "destinationAddressPrefix": world.address("web"), "destinationPortRange": "80",
    });
    push(
        &world.sim,
        &nsg_id(),
        "securityRules",
        json!({"name": format!("{}-TCP-80-Internet", name_prefix("web")), "properties": properties}),
    );
    world.assert_quiet().await;

    annotate(world.get("web"), RANGE.0, RANGE.1);
    world.settle().await;
    assert_eq!(verdicts(&world, "web", 80)[..2], [true, false]);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn naming_another_services_address_as_additional_opens_nothing() {
    let mut world = World::new(by_ip());
    world.add(service("guarded", &[80], &[RANGE]));
    world.settle().await;
    let address = world.address("guarded").to_string();
    world.add(service("open", &[80], &[("azure-additional-public-ips", &address)]));
    world.run_while(|world| verdicts(world, "guarded", 80)[..2] == [true, false]).await;
    world.assert_fails("open", "azure-additional-public-ips");
}

#[tokio::test(start_paused = true)]
async fn a_deny_rule_on_the_nodes_covers_only_the_node_ports_even_when_a_range_is_mistyped() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[RANGE, DENY, ON_NODES]));
    let node = world.addresses_of([0])[0];
    let node_port = world.services["web"].ports[0].node_port.unwrap();
    world.run_while(|world| admits(&world.sim, "10.0.9.9", node, 10250)).await;
    assert!(admits(&world.sim, "203.0.113.9", node, node_port));

    annotate(world.get("web"), RANGE.0, "203.0.113.0/244");
    world
        .run_while(|world| {
            admits(&world.sim, "10.0.9.9", node, 10250) && !admits(&world.sim, "10.0.9.9", node, node_port)
        })
        .await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn a_restricted_service_never_forwards_before_its_deny_rule_is_there() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[INTERNAL, RANGE, DENY]));
    world.run_while(|world| !world.state().contains(" rule ") || world.state().contains("nsg deny-all")).await;
    assert_eq!(verdicts(&world, "web", 80), [true, false, false]);
}

#[tokio::test(start_paused = true)]
async fn a_former_public_ip_goes_after_its_entries_while_a_deny_rule_waits_for_the_rules() {
    let mut world = World::new(by_ip());
    owners_address(&world.sim, &network_id("publicIPAddresses", "owner"), "203.0.113.7");
    world.add(service("web", &[80], &[RANGE, DENY]));
    world.settle().await;
    world.get("web").published.clear();
    annotate(world.get("web"), "azure-pip-name", "owner");
    world.restart();
    world.settle().await;
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn two_clusters_share_an_nsg() {
    let mut ours = World::new(by_ip());
    let mut theirs = World::in_azure(ours.sim.clone(), "other", by_ip());
    theirs.add_set("theirs", Mode::Uniform, 1);
    theirs.add(service("their-web", &[80], &[]));
    theirs.settle().await;
    ours.add(service("web", &[80], &[]));
    ours.settle().await;
    ours.assert_served(&["web"]);
    theirs.assert_quiet().await;
    ours.delete("web");
    ours.settle().await;
    theirs.assert_served(&["their-web"]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_refused_an_address_does_not_keep_its_owner_from_other_ip_tags() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    world.add(service("refused", &[80], &[("azure-load-balancer-ipv4", &address)]));
    world.settle().await;
    world.assert_fails("refused", "port 80");
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.run(120).await;
    world.assert_served(&["web"]);
    assert_eq!(world.warnings("web"), [""; 0]);
    assert_ne!(world.address("web").to_string(), address);
    world.assert_clears().await;
}

#[tokio::test(start_paused = true)]
async fn an_orphan_on_an_address_does_not_keep_its_owner_from_other_ip_tags() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[]));
    world.settle().await;
    let address = world.address("web");
    world.add(service("lost", &[81], &[("azure-load-balancer-ipv4", &address.to_string())]));
    world.settle().await;
    world.lose("lost");
    annotate(world.get("web"), "azure-pip-ip-tags", "RoutingPreference=Internet");
    world.run(120).await;
    world.assert_served(&["web"]);
    assert_ne!(world.address("web"), address);
    assert_eq!(world.sim.get(&address_id("web"))["tags"]["k8s-azure-service"], "default/lost");
}

const ADDITIONAL: (&str, &str) = ("azure-additional-public-ips", "192.0.2.200");
const STRANGER: &str = "198.51.100.9";

#[tokio::test(start_paused = true)]
async fn an_older_service_cannot_open_the_additional_address_of_another() {
    for is_in_other_cluster in [false, true] {
        let mut world = World::new(by_ip());
        world.add(service("older", &[80], &[]));
        world.settle().await;
        let mut other = World::in_azure(world.sim.clone(), "other", by_ip());
        other.add_set("other", Mode::Uniform, 1);
        let holder = if is_in_other_cluster { &mut other } else { &mut world };
        holder.add(service("guarded", &[80], &[RANGE, ADDITIONAL]));
        holder.settle().await;
        annotate(world.get("older"), ADDITIONAL.0, ADDITIONAL.1);
        world.restart();
        world.run_while(|world| !admits(&world.sim, STRANGER, ADDITIONAL.1.parse().unwrap(), 80)).await;
        world.assert_fails("older", "other sources");
        assert_eq!(world.failure("guarded"), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_can_restrict_its_additional_address() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[ADDITIONAL]));
    world.settle().await;
    annotate(world.get("web"), "azure-load-balancer-tcp-idle-timeout", "soon");
    annotate(world.get("web"), RANGE.0, RANGE.1);
    world.settle().await;
    let address = ADDITIONAL.1.parse().unwrap();
    assert!(admits(&world.sim, "203.0.113.9", address, 80) && !admits(&world.sim, STRANGER, address, 80));
}

#[tokio::test(start_paused = true)]
async fn an_older_service_cannot_replace_the_dns_label_on_a_users_address() {
    let mut world = World::new(by_ip());
    let id = network_id("publicIPAddresses", "owner");
    owners_address(&world.sim, &id, "203.0.113.7");
    world.add(service("older", &[80], &[("azure-pip-name", "owner")]));
    world.add(service("holder", &[81], &[("azure-pip-name", "owner"), ("azure-dns-label-name", "shop")]));
    world.settle().await;
    annotate(world.get("older"), "azure-dns-label-name", "mine");
    world.settle().await;
    world.assert_fails("older", "is set by Service default/holder");
    assert_eq!(world.sim.get(&id)["properties"]["dnsSettings"]["domainNameLabel"], "shop");
}

#[tokio::test(start_paused = true)]
async fn a_service_cannot_expose_anothers_address_by_a_private_link() {
    let mut world = World::new(json!({}));
    world.add(service("db", &[5432], &[INTERNAL]));
    world.settle().await;
    let address = world.address("db").to_string();
    let pin = ("azure-load-balancer-ipv4", address.as_str());
    world.add(service("newcomer", &[80], &[INTERNAL, pin, ("azure-pls-create", "true")]));
    world.settle().await;
    world.assert_fails("newcomer", "would also expose Service default/db");
    assert_eq!(world.sim.all("privateLinkServices").len(), 0);
    annotate(world.get("db"), pin.0, pin.1);
    world.settle().await;
    world.assert_served(&["db", "newcomer"]);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_that_pins_an_address_does_not_hold_on_to_its_dns_label() {
    let mut world = World::new(by_ip());
    world.add(service("web", &[80], &[("azure-dns-label-name", "shop")]));
    world.add(service("other", &[80], &[]));
    world.settle().await;
    let address = world.address("web").to_string();
    let mistake = ("azure-load-balancer-tcp-idle-timeout", "soon");
    world.add(service("frozen", &[81], &[("azure-load-balancer-ipv4", &address), mistake]));
    world.delete("web");
    world.settle().await;
    world.add(service("next", &[80], &[("azure-dns-label-name", "shop")]));
    world.settle().await;
    world.assert_served(&["next"]);
}
