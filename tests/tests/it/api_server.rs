//! What Kubernetes expects of a client: it outlasts dead connections, a restored etcd and rotated credentials, and says who it is.

use std::time::Duration;

use anyhow::Result;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, items, text},
    until,
};
use serde_json::{Value, json};

use crate::{https::fetch, relay::Relay};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";

async fn cluster_with_a_node() -> Result<Cluster> {
    let cluster = Cluster::start().await?;
    cluster.api.create(NODES, &objects::settled_node(&cluster.sim.add_vm("worker", "worker"))).await?;
    Ok(cluster)
}

/// Makes a Service, and waits for its address.
async fn serve(cluster: &Cluster, name: &str) -> Result<()> {
    cluster.api.create(SERVICES, &objects::service(name, &[])).await?;
    until(&format!("{name} is served"), async || Ok(cluster.api.address(name).await?.is_some())).await.map(drop)
}

/// The flag for a kubeconfig that is the cluster's usual one, changed by `edit`.
fn kubeconfig_flag(cluster: &Cluster, port: u16, edit: impl FnOnce(&mut Value)) -> Result<String> {
    let mut config = serde_json::from_slice(&std::fs::read(cluster.kubeconfig("ccm", port)?)?)?;
    edit(&mut config);
    let path = cluster.folder().join("edited-kubeconfig");
    std::fs::write(&path, config.to_string())?;
    Ok(format!("--kubeconfig={}", path.display()))
}

#[tokio::test]
async fn silent_connections_are_replaced_and_the_lease_is_kept() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let relay = Relay::to(cluster.port()).await?;
    let lease = ["--leader-elect=true", "--leader-elect-lease-duration=30s", "--leader-elect-renew-deadline=20s"];
    let mut manager =
        cluster.controller_manager(&[&[&*kubeconfig_flag(&cluster, relay.port, |_| {})?][..], &lease].concat())?;
    manager.outlives(serve(&cluster, "before")).await?;
    relay.silence_present_connections();
    manager.outlives(serve(&cluster, "after")).await?;
    assert!(manager.log().contains("fallen silent"), "{}", manager.log());
    Ok(())
}

/// A second API server, with an etcd that has had fewer writes, is what a restore looks like from outside.
#[tokio::test]
async fn a_restored_etcd_is_followed() -> Result<()> {
    let (cluster, restored) = tokio::try_join!(cluster_with_a_node(), Cluster::start())?;
    let writes = (0..400).map(|at| json!({"metadata": {"name": format!("write-{at}")}}));
    cluster.api.create_all("/api/v1/namespaces/shop/configmaps", writes).await?;
    let mut node = cluster.api.node("worker").await?;
    node["metadata"] = json!({"name": "worker", "labels": node["metadata"]["labels"]});
    restored.api.create(NODES, &node).await?;

    let relay = Relay::to(cluster.port()).await?;
    let flag = kubeconfig_flag(&cluster, relay.port, |config| {
        let server = &mut config["clusters"][0]["cluster"];
        *server = json!({"server": server["server"], "insecure-skip-tls-verify": true});
    })?;
    let mut manager = cluster.controller_manager(&[&flag])?;
    manager.outlives(serve(&cluster, "before")).await?;
    relay.switch_to(restored.port());
    restored.api.create(SERVICES, &objects::service("after", &[])).await?;
    let has_finalizer = async || {
        Ok(!items(&restored.api.get(&format!("{SERVICES}/after")).await?["metadata"]["finalizers"]).is_empty())
    };
    manager.outlives(until("the new Service is taken up", has_finalizer)).await?;
    assert!(manager.log().contains("has gone back"), "{}", manager.log());
    Ok(())
}

#[tokio::test]
async fn a_rotated_client_certificate_is_used_and_writes_name_their_field_manager() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let file = cluster.folder().join("client.pem");
    std::fs::write(&file, cluster.client_certificate("has-no-rights")?)?;
    let flag = kubeconfig_flag(&cluster, cluster.port(), |config| {
        config["users"][0]["user"] = json!({"client-certificate": file, "client-key": file});
    })?;
    let mut manager = cluster.controller_manager(&[&flag])?;
    until("the first certificate is used", async || Ok(manager.log().contains("has-no-rights"))).await?;
    std::fs::write(&file, cluster.client_certificate("ccm")?)?;
    manager.outlives(serve(&cluster, "web")).await?;

    let service = cluster.api.get(&format!("{SERVICES}/web")).await?;
    let status_write =
        items(&service["metadata"]["managedFields"]).iter().find(|entry| entry["subresource"] == "status");
    assert_eq!(status_write.unwrap()["manager"], "cloud-controller-manager");
    Ok(())
}

#[tokio::test]
async fn a_mended_services_last_event_is_not_its_failure() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let _manager = cluster.controller_manager(&[])?;
    let has_latest = async |reason: &str| {
        let mut events = cluster.api.list("/api/v1/namespaces/shop/events").await?;
        let latest = events.iter().map(|event| text(&event["lastTimestamp"]).to_owned()).max();
        events.retain(|event| Some(text(&event["lastTimestamp"])) == latest.as_deref());
        Ok(events.iter().any(|event| event["reason"] == reason))
    };
    let set_timeout = async |minutes: Value| {
        let annotations = json!({"service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout": minutes});
        cluster.api.patch(&format!("{SERVICES}/web"), json!({"metadata": {"annotations": annotations}})).await
    };
    serve(&cluster, "web").await?;
    until("it is ensured", async || has_latest("EnsuredLoadBalancer").await).await?;
    set_timeout("soon".into()).await?;
    until("it fails", async || has_latest("SyncLoadBalancerFailed").await).await?;
    set_timeout("5".into()).await?;
    until("it is ensured again", async || {
        Ok(has_latest("EnsuredLoadBalancer").await? && !has_latest("SyncLoadBalancerFailed").await?)
    })
    .await
    .map(drop)
}

/// Opening a FIFO that nobody writes to blocks the controllers' thread, as an endless plan would.
#[cfg(unix)]
#[tokio::test]
async fn blocked_controllers_delay_neither_the_lease_nor_the_health_port() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    let config = cluster.folder().join("reloaded.json");
    std::fs::write(&config, cluster.config.to_string())?;
    let port = Cluster::free_port()?;
    let mut manager = cluster.controller_manager(&[
        &format!("--cloud-config={}", config.display()),
        &format!("--secure-port={port}"),
        "--enable-dynamic-reloading",
        "--leader-elect=true",
    ])?;
    manager.outlives(serve(&cluster, "before")).await?;
    let fifo = cluster.folder().join("fifo");
    xtask::run(std::process::Command::new("mkfifo").arg(&fifo))?;
    std::fs::rename(fifo, config)?;
    tokio::time::sleep(Duration::from_secs(5)).await;

    cluster.api.create(SERVICES, &objects::service("after", &[])).await?;
    let renewed = async || anyhow::Ok(cluster.api.get(LEASE).await?["spec"]["renewTime"].clone());
    for _ in 0..3 {
        let before = renewed().await?;
        manager.outlives(until("the Lease is renewed", async || Ok(renewed().await? != before))).await?;
    }
    assert_eq!(fetch(port, "/healthz", "").await?, (200, "ok".into()));
    let after = cluster.api.get(&format!("{SERVICES}/after")).await?;
    assert!(after["metadata"]["finalizers"].is_null(), "the controllers were not blocked");
    Ok(())
}
