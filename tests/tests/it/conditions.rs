//! A Service's conditions say where it stands, and cost few writes.

use std::time::Duration;

use anyhow::Result;
use azure_ccm_arm_sim::{Fault, SUBSCRIPTION, json::retain, network_id};
use azure_ccm_tests::{
    Api, Cluster,
    objects::{self, NODES, SERVICES, items, text},
    until,
};
use serde_json::{Value, json};

pub(crate) async fn cluster_with_a_node() -> Result<Cluster> {
    let cluster = Cluster::start().await?;
    cluster.api.create(NODES, &objects::settled_node(&cluster.sim.add_vm("solo", "solo"))).await?;
    Ok(cluster)
}

async fn conditions(api: &Api, name: &str) -> Result<Vec<Value>> {
    Ok(items(&api.get(&format!("{SERVICES}/{name}")).await?["status"]["conditions"]).to_vec())
}

/// Waits for a condition, given as `Serving=True/Serving`, and returns it.
pub(crate) async fn await_condition(api: &Api, name: &str, wanted: &str) -> Result<Value> {
    let find = async || -> Result<Option<Value>> {
        let is_wanted = |condition: &Value| {
            let [kind, status, reason] = ["type", "status", "reason"].map(|field| text(&condition[field]));
            format!("{kind}={status}/{reason}") == format!("LoadBalancer{wanted}")
        };
        Ok(conditions(api, name).await?.into_iter().find(is_wanted))
    };
    until(&format!("{name} has {wanted}"), async || Ok(find().await?.is_some())).await?;
    Ok(find().await?.unwrap())
}

#[tokio::test]
async fn conditions_go_with_the_finalizer_and_the_address() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let api = &cluster.api;
    let path = format!("{SERVICES}/web");
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let foreign = json!({
        "type": "example.com/Checked", "status": "True", "reason": "Yes", "message": "",
        "lastTransitionTime": "2020-01-01T00:00:00Z",
    });
    api.patch(&format!("{path}/status"), json!({"status": {"conditions": [foreign]}})).await?;
    let patches = || -> Result<usize> {
        Ok(cluster.kubernetes_writes()?.iter().filter(|written| written.contains("services/web")).count())
    };

    let manager = cluster.controller_manager(&[])?;
    await_condition(api, "web", "Serving=True/Serving").await?;
    assert!(api.address("web").await?.is_some());
    await_condition(api, "web", "Provisioning=False/Complete").await?;
    drop(manager);
    let manager = cluster.controller_manager(&[])?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(patches()?, 2, "{}", manager.log());

    // This is how upstream leaves a Service.
    drop(manager);
    api.patch(&format!("{path}/status"), json!({"status": {"conditions": [foreign]}})).await?;
    assert_eq!(cluster.run("plan", &[]).await?, (0, "No changes.\n".into()));
    let _manager = cluster.controller_manager(&[])?;
    await_condition(api, "web", "Serving=True/Serving").await?;

    api.patch(&path, json!({"spec": {"type": "ClusterIP"}})).await?;
    until("let go", async || Ok(api.get(&path).await?["metadata"]["finalizers"].is_null())).await?;
    assert_eq!(conditions(api, "web").await?, [foreign]);
    Ok(())
}

#[tokio::test]
async fn a_failure_is_shown_with_its_cause_until_it_ends() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.inject(|call| {
        let is_refused = call.is_write() && call.shape.starts_with("publicipaddresses");
        is_refused.then(|| Fault::code(400, "PublicIPCountLimitReached"))
    });
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let _manager = cluster.controller_manager(&[])?;
    let degraded = await_condition(api, "web", "Degraded=True/PublicIPCountLimitReached").await?;
    assert!(text(&degraded["message"]).contains("HTTP 400"), "{degraded}");
    let provisioning = await_condition(api, "web", "Provisioning=True/Provisioning").await?;
    assert!(text(&provisioning["message"]).contains("its public IP"), "{provisioning}");
    await_condition(api, "web", "Serving=False/PublicIPCountLimitReached").await?;

    sim.heal();
    let serving = await_condition(api, "web", "Serving=True/Serving").await?;
    await_condition(api, "web", "Degraded=False/AsExpected").await?;

    let mistake = json!({"service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout": "3"});
    api.patch(&format!("{SERVICES}/web"), json!({"metadata": {"annotations": mistake}})).await?;
    let degraded = await_condition(api, "web", "Degraded=True/Frozen").await?;
    assert!(text(&degraded["message"]).contains("from 4 to 100"), "{degraded}");
    assert_eq!(await_condition(api, "web", "Serving=True/Serving").await?, serving);
    Ok(())
}

#[tokio::test]
async fn a_new_process_learns_from_the_conditions_whose_a_port_is() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let Cluster { api, sim, .. } = &cluster;
    let manager = cluster.controller_manager(&[])?;
    api.create(SERVICES, &objects::service("first", &[])).await?;
    await_condition(api, "first", "Serving=True/Serving").await?;
    let address = api.address("first").await?.unwrap();
    let mut second = objects::service("second", &[("azure-load-balancer-ipv4", &address)]);
    second["spec"]["ports"] = json!([{"port": 81}]);
    api.create(SERVICES, &second).await?;
    let serving = await_condition(api, "second", "Serving=True/Serving").await?;
    assert!(text(&serving["message"]).ends_with(&format!("Ports: {address} 81/TCP")), "{serving}");
    let ports = json!([{"name": "own", "port": 80}, {"name": "taken", "port": 81}]);
    api.patch(&format!("{SERVICES}/first"), json!({"spec": {"ports": ports}})).await?;
    await_condition(api, "first", "Degraded=True/Frozen").await?;

    drop(manager);
    let load_balancer = network_id("loadBalancers", "kubernetes");
    let is_for_port = |rule: &Value| rule["properties"]["frontendPort"] == 81;
    let rule_name = || {
        let document = sim.get(&load_balancer);
        let rule = items(&document["properties"]["loadBalancingRules"]).iter().find(|rule| is_for_port(rule));
        rule.map(|rule| rule["name"].clone())
    };
    let before = rule_name();
    sim.edit(&load_balancer, |document| {
        retain(&mut document["properties"]["loadBalancingRules"], |rule| !is_for_port(rule));
    });
    let _manager = cluster.controller_manager(&[])?;
    until("the port has a rule", async || Ok(rule_name().is_some())).await?;
    assert_eq!(rule_name(), before);
    Ok(())
}

#[tokio::test]
async fn a_new_process_learns_from_the_conditions_that_a_public_ip_is_still_to_be_deleted() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.add_group(SUBSCRIPTION, "addresses");
    let manager = cluster.controller_manager(&[])?;
    api.create(SERVICES, &objects::service("web", &[("azure-load-balancer-resource-group", "addresses")])).await?;
    await_condition(api, "web", "Serving=True/Serving").await?;
    sim.inject(|call| call.path.contains("/addresses/").then(|| Fault::code(403, "AuthorizationFailed")));
    api.delete(&format!("{SERVICES}/web")).await?;
    await_condition(api, "web", "Degraded=True/AuthorizationFailed").await?;

    drop(manager);
    let _manager = cluster.controller_manager(&[])?;
    let degraded = await_condition(api, "web", "Degraded=True/Frozen").await?;
    assert!(text(&degraded["message"]).contains("resource group addresses cannot be read"), "{degraded}");
    sim.heal();
    until("the public IP is deleted", async || Ok(sim.all("publicIPAddresses").is_empty())).await?;
    Ok(())
}
