//! `explain service` names the cause of each way in which a Service can be broken.

use anyhow::Result;
use azure_ccm_arm_sim::{Fault, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, SERVICES, SLICES, items, text},
    until,
};
use serde_json::{Value, json};

use crate::{
    conditions::{await_condition, cluster_with_a_node},
    services::add_gateway,
};

/// Asserts that `explain` exits with 2 and that a broken link has these words.
async fn assert_broken(cluster: &Cluster, name: &str, words: &str) -> Result<()> {
    let (status, said) = cluster.run(&format!("explain service shop/{name}"), &[]).await?;
    assert!(status == 2 && said.lines().any(|line| line.starts_with("BROKEN") && line.contains(words)), "{said}");
    Ok(())
}

async fn assert_sound(cluster: &Cluster, name: &str, words: &[&str]) -> Result<()> {
    let (status, said) = cluster.run(&format!("explain service shop/{name}"), &[]).await?;
    assert!(status == 0 && words.iter().all(|words| said.contains(words)), "{said}");
    Ok(())
}

fn add_rule(cluster: &Cluster, name: &str, priority: u16, access: &str, source: &str) {
    let properties = json!({
        "priority": priority, "access": access, "direction": "Inbound", "protocol": "*", "sourcePortRange": "*",
        "sourceAddressPrefix": source, "destinationAddressPrefix": "*", "destinationPortRange": "80",
    });
    cluster.sim.edit(&network_id("networkSecurityGroups", "nsg"), |nsg| {
        nsg["properties"]["securityRules"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": name, "properties": properties}));
    });
}

#[tokio::test]
async fn what_keeps_clients_from_a_served_service_is_named() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let vm = sim.add_vm("solo", "solo");
    api.create(objects::NODES, &objects::settled_node(&vm)).await?;
    let mut local = objects::service("local", &[]);
    local["spec"]["externalTrafficPolicy"] = json!("Local");
    let linked = objects::service("linked", &[("azure-load-balancer-internal", "true"), ("azure-pls-create", "true")]);
    api.create_all(SERVICES, [local, linked, objects::service("web", &[("azure-dns-label-name", "shop")])]).await?;
    let _manager = cluster.controller_manager(&[])?;
    for name in ["local", "linked", "web"] {
        await_condition(api, name, "Provisioning=False/Complete").await?;
    }

    assert_sound(&cluster, "web", &["FQDN shop.", "NSG admits Internet (NSG rule k8s-azure-lb_allow"]).await?;
    assert_sound(&cluster, "linked", &["with alias pls-", "admits VirtualNetwork"]).await?;
    assert_broken(&cluster, "local", "endpoints ready on 0 Nodes").await?;
    let (status, said) = cluster.run("plan", &[]).await?;
    assert!(status == 0 && said.starts_with("! service shop/local is without a ready endpoint"), "{said}");
    api.create(SLICES, &objects::slice("local", [&vm])).await?;
    assert_sound(&cluster, "local", &["endpoints ready on 1 Nodes"]).await?;

    add_rule(&cluster, "block-list", 100, "Deny", "198.51.100.0/24");
    assert_sound(&cluster, "web", &["denies 198.51.100.0/24 (NSG rule block-list"]).await?;
    assert_eq!(cluster.run("plan", &[]).await?, (0, "No changes.\n".into()));
    add_rule(&cluster, "no-http", 110, "Deny", "Internet");
    assert_broken(&cluster, "web", "(NSG rule no-http, priority 110): that shuts out Internet").await?;
    let (status, said) = cluster.run("plan", &[]).await?;
    let is_denial = |line: &str| line.starts_with("! service shop/web is warned") && line.contains("NSG rule no-http");
    assert!(status == 2 && said.lines().any(is_denial) && !said.contains("shop/linked"), "{said}");

    let report: Value = serde_json::from_str(&cluster.run("explain service shop/web --output json", &[]).await?.1)?;
    assert_eq!(report["ok"], false);
    assert_eq!(report["paths"][0]["admissions"][0]["decisions"][1]["rule"], "no-http");
    assert_eq!(items(&report["links"]).iter().filter(|link| link["state"] == "broken").count(), 1);

    let port = format!("--secure-port={}", Cluster::free_port()?);
    api.delete(&format!("{SLICES}/{}", text(&api.list(SLICES).await?[0]["metadata"]["name"]))).await?;
    api.patch(&format!("{SERVICES}/web"), json!({"metadata": {"annotations": {"look": "again"}}})).await?;
    await_condition(api, "web", "Degraded=True/ShutByNSGRule").await?;
    let dry_run = cluster.controller_manager(&["--dry-run", &port])?;
    let has_said =
        |service: &str, words: &str| dry_run.log().lines().any(|line| line.contains(service) && line.contains(words));
    let expected =
        [("shop/local", "has no ready endpoint"), ("shop/web", "is degraded"), ("local", "rule no-http shuts out")];
    until("the dry run says so", async || Ok(expected.iter().all(|(service, words)| has_said(service, words))))
        .await
        .map_err(|error| error.context(dry_run.log()))?;
    Ok(())
}

#[tokio::test]
async fn a_gateway_is_shown_and_is_broken_while_traffic_bypasses_it() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let gateway = add_gateway(&cluster);
    cluster.api.create(SERVICES, &objects::service("web", &[("azure-load-balancer-gateway", &gateway)])).await?;
    let manager = cluster.controller_manager(&[])?;
    await_condition(&cluster.api, "web", "Provisioning=False/Complete").await?;
    drop(manager);
    assert_sound(&cluster, "web", &[&format!("gateway {gateway}\n")]).await?;

    cluster.sim.edit(&network_id("loadBalancers", "kubernetes"), |balancer| {
        let frontend = &mut balancer["properties"]["frontendIPConfigurations"][0]["properties"];
        frontend.as_object_mut().unwrap().remove("gatewayLoadBalancer");
    });
    assert_broken(&cluster, "web", &format!("gateway {gateway}: the frontend is not chained to it")).await
}

#[tokio::test]
async fn nodes_outside_the_pool_do_not_count_as_shut() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let mut excluded = objects::settled_node(&sim.add_vm("apart", "apart"));
    excluded["metadata"]["labels"] = json!({"node.kubernetes.io/exclude-from-external-load-balancers": "true"});
    let mut control_plane = objects::settled_node(&sim.add_vm("control", "control"));
    control_plane["metadata"]["labels"] = json!({"node-role.kubernetes.io/control-plane": ""});
    api.create_all(objects::NODES, [excluded, control_plane, objects::settled_node(&sim.add_vm("worker", "worker"))])
        .await?;
    api.create(SERVICES, &objects::service("web", &[("azure-disable-load-balancer-floating-ip", "true")])).await?;
    let _manager = cluster.controller_manager(&[])?;
    await_condition(api, "web", "Provisioning=False/Complete").await?;
    assert_sound(&cluster, "web", &["NSG admits Internet"]).await?;
    assert_eq!(cluster.run("plan", &[]).await?, (0, "No changes.\n".into()));
    Ok(())
}

#[tokio::test]
async fn refusals_and_stuck_deletions_are_named() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let Cluster { api, sim, .. } = &cluster;
    api.create(SERVICES, &objects::service("going", &[])).await?;
    assert_broken(&cluster, "going", "no controller manager has taken it up").await?;
    let _manager = cluster.controller_manager(&[])?;
    await_condition(api, "going", "Serving=True/Serving").await?;

    sim.inject(|call| match call.method.as_str() {
        _ if !call.shape.starts_with("publicipaddresses") => None,
        "PUT" => Some(Fault::code(400, "PublicIPCountLimitReached")),
        "DELETE" => Some(Fault::code(409, "ScopeLocked")),
        _ => None,
    });
    api.delete(&format!("{SERVICES}/going")).await?;
    let frozen = objects::service("frozen", &[("azure-pip-name", "missing")]);
    api.create_all(SERVICES, [objects::service("refused", &[]), frozen]).await?;
    await_condition(api, "going", "Degraded=True/ScopeLocked").await?;
    await_condition(api, "refused", "Degraded=True/PublicIPCountLimitReached").await?;

    assert_broken(&cluster, "going", "ScopeLocked").await?;
    assert_broken(&cluster, "refused", "PublicIPCountLimitReached").await?;
    assert_broken(&cluster, "frozen", "missing does not exist").await?;
    let said = cluster.run("plan", &[]).await?.1;
    let is_refusal =
        |line: &str| line.starts_with("! service shop/refused is failing") && line.contains("LimitReached");
    assert!(said.lines().any(is_refusal), "{said}");
    Ok(())
}

#[tokio::test]
async fn a_rule_that_opens_a_restricted_service_is_named() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    add_rule(&cluster, "any-http", 100, "Allow", "*");
    cluster.api.create(SERVICES, &objects::service("web", &[("azure-allowed-ip-ranges", "203.0.113.0/24")])).await?;
    let _manager = cluster.controller_manager(&[])?;
    await_condition(&cluster.api, "web", "Degraded=True/OpenedByNSGRule").await?;
    assert_broken(&cluster, "web", "(NSG rule any-http, priority 100): that admits sources").await?;
    let (status, said) = cluster.run("plan", &[]).await?;
    assert!(status == 2 && said.contains("NSG rule any-http opens port 80"), "{said}");
    Ok(())
}
