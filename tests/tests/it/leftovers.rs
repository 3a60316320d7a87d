//! What outlasts a Service: an address that is retained, and orphans until they are pruned.

use anyhow::{Context, Result};
use azure_ccm_arm_sim::{Fault, Mode, network_id};
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, NODES, SERVICES, text},
    until,
};
use serde_json::{Value, json};

async fn cluster_with(services: impl IntoIterator<Item = Value>) -> Result<Cluster> {
    let cluster = Cluster::start().await?;
    let vms = cluster.sim.grow(&cluster.sim.add_scale_set("set", Mode::Uniform), 2);
    cluster.api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    cluster.api.create_all(SERVICES, services).await?;
    Ok(cluster)
}

struct PublicIp {
    name: String,
    address: Option<String>,
}

/// Starts a cluster and its controller manager, and waits until the Service `web`, which has `azure-pip-retain`, is served.
async fn serve_web_with_retain() -> Result<(Cluster, Program, PublicIp)> {
    let cluster = cluster_with([objects::service("web", &[("azure-pip-retain", "true")])]).await?;
    let Cluster { api, sim, .. } = &cluster;
    let manager = cluster.controller_manager(&["--controllers=service"])?;
    until("served", async || Ok(api.address("web").await?.is_some())).await?;
    let address = api.address("web").await?;
    let name = text(&sim.all("publicIPAddresses")[0]["name"]).to_owned();
    Ok((cluster, manager, PublicIp { name, address }))
}

#[tokio::test]
async fn an_event_names_a_retained_address_and_another_service_takes_it_up() -> Result<()> {
    let (cluster, _manager, PublicIp { name, address }) = serve_web_with_retain().await?;
    let Cluster { api, .. } = &cluster;

    api.delete(&format!("{SERVICES}/web")).await?;
    let advice = format!("azure-pip-name: {name}");
    until("told", async || Ok(api.events("web").await?.iter().any(|event| event.contains(&advice)))).await?;
    api.create(SERVICES, &objects::service("next", &[("azure-pip-name", &name)])).await?;
    until("taken up", async || Ok(api.address("next").await? == address)).await.map(drop)
}

#[tokio::test]
async fn a_service_that_moves_retains_its_address_and_can_go_back_to_it() -> Result<()> {
    let (cluster, _manager, PublicIp { name, address }) = serve_web_with_retain().await?;
    let Cluster { api, sim, .. } = &cluster;
    let annotate = async |internal: &str, public_ip: &str| {
        let annotations = json!({
            "service.beta.kubernetes.io/azure-load-balancer-internal": internal,
            "service.beta.kubernetes.io/azure-pip-name": public_ip,
        });
        api.patch(&format!("{SERVICES}/web"), json!({"metadata": {"annotations": annotations}})).await
    };

    annotate("true", "").await?;
    let advice = format!("azure-pip-name: {name}");
    until("told", async || Ok(api.events("web").await?.iter().any(|event| event.contains(&advice)))).await?;
    until("moved", async || Ok(api.address("web").await? != address)).await?;
    assert!(sim.all("publicIPAddresses")[0]["tags"]["k8s-azure-service"].is_null());
    annotate("false", &name).await?;
    until("back", async || Ok(api.address("web").await? == address)).await.map(drop)
}

#[tokio::test]
async fn prune_lists_orphans_and_deletes_them_only_with_yes() -> Result<()> {
    let cluster = cluster_with(["web", "lost"].map(|name| objects::service(name, &[]))).await?;
    let Cluster { api, sim, .. } = &cluster;
    let manager = cluster.controller_manager(&["--controllers=service"])?;
    until("served", async || Ok(api.address("web").await?.is_some() && api.address("lost").await?.is_some())).await?;
    drop(manager);
    let lost_address = api.address("lost").await?.unwrap();
    api.patch(&format!("{SERVICES}/lost"), json!({"metadata": {"finalizers": null}})).await?;
    api.delete(&format!("{SERVICES}/lost")).await?;

    sim.take_calls();
    let (status, said) = cluster.run("prune", &[]).await?;
    assert!(status == 2 && said.contains("Service shop/lost") && said.contains("costs money"), "{said}");
    assert!(!said.contains("shop/web"), "{said}");
    assert_eq!(cluster.run("prune --yes --dry-run", &[]).await?.0, 2);
    assert!(!sim.calls().iter().any(|call| call.is_write()));

    let mut manager = cluster.controller_manager(&["--controllers=service"])?;
    api.create(SERVICES, &objects::service("blocked", &[("azure-load-balancer-ipv4", &lost_address)])).await?;
    let names_prune = async || Ok(api.events("blocked").await?.concat().contains("cloud-controller-manager prune"));
    until("a Warning names the command", names_prune).await?;
    api.delete(&format!("{SERVICES}/blocked")).await?;
    until("it has gone", async || Ok(api.list(SERVICES).await?.len() == 1)).await?;

    api.create(SERVICES, &objects::service("new", &[])).await?;
    let (status, said) = cluster.run("prune --yes --output json", &[]).await?;
    assert_eq!(status, 0, "{said}");
    let report: Value = serde_json::from_str(&said)?;
    assert_eq!(report["deleted"], report["services"][0]["orphans"]);
    let served = until("the new Service is served", async || Ok(api.address("new").await?.is_some()));
    manager.outlives(served).await.with_context(|| manager.log())?;
    assert_eq!(sim.all("publicIPAddresses").len(), 2);
    assert_eq!(cluster.run("prune", &[]).await?, (0, "No orphans.\n".into()));
    Ok(())
}

#[tokio::test]
async fn prune_deletes_an_orphaned_load_balancer_or_leaves_its_pool_whole() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    api.create_all(NODES, ["a", "b"].map(|name| objects::settled_node(&sim.add_vm(name, name)))).await?;
    api.create(SERVICES, &objects::service("lost", &[])).await?;
    let pool = format!("{}/backendAddressPools/kubernetes", network_id("loadBalancers", "kubernetes"));
    let manager = cluster.controller_manager(&["--controllers=service"])?;
    until("served", async || Ok(api.address("lost").await?.is_some() && sim.pool_members(&pool).len() == 2)).await?;
    drop(manager);
    api.patch(&format!("{SERVICES}/lost"), json!({"metadata": {"finalizers": null}})).await?;
    api.delete(&format!("{SERVICES}/lost")).await?;

    sim.inject(|call| (call.method == "DELETE").then(|| Fault::code(409, "ScopeLocked")));
    let (status, said) = cluster.run("prune --yes", &[]).await?;
    assert!(status == 1 && said.contains("ScopeLocked"), "{said}");
    assert_eq!(sim.pool_members(&pool).len(), 2);

    sim.heal();
    let (status, said) = cluster.run("prune --yes", &[]).await?;
    assert_eq!((status, sim.all("loadBalancers").len(), sim.all("publicIPAddresses").len()), (0, 0, 0), "{said}");
    Ok(())
}

#[tokio::test]
async fn doctor_warns_of_a_rollback_while_a_departed_services_request_to_retain_stands() -> Result<()> {
    let cluster = cluster_with([objects::service("web", &[])]).await?;
    let _manager = cluster.controller_manager(&["--controllers=service"])?;
    until("served", async || Ok(cluster.api.address("web").await?.is_some())).await?;
    let warns = async || anyhow::Ok(cluster.run("doctor", &[]).await?.1.contains("ignore azure-pip-retain"));
    assert!(!warns().await?);
    let public_ip = text(&cluster.sim.all("publicIPAddresses")[0]["id"]).to_owned();
    cluster.sim.edit(&public_ip, |public_ip| public_ip["tags"]["k8s-azure-retain-for"] = json!("shop/guest"));
    assert!(warns().await?);

    let name = text(&cluster.sim.get(&public_ip)["name"]).to_owned();
    let annotations = json!({"service.beta.kubernetes.io/azure-pip-name": name});
    cluster.api.patch(&format!("{SERVICES}/web"), json!({"metadata": {"annotations": annotations}})).await?;
    cluster.sim.edit(&public_ip, |public_ip| public_ip["tags"] = json!({"k8s-azure-retain-for": "shop/guest"}));
    assert!(!warns().await?, "the remedy that doctor gives has been followed");
    Ok(())
}
