//! Two replicas never write at the same time.

use std::time::Duration;

use anyhow::Result;
use azure_ccm_arm_sim::Fault;
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, SERVICES, text},
    until,
};
use serde_json::json;

use crate::relay::Relay;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";

/// Each replica tags what it writes with its name.
fn replica(cluster: &mut Cluster, name: &str, port: u16) -> Result<Program> {
    cluster.config["tags"] = json!(format!("writer={name}"));
    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig("ccm", port)?.display());
    let timing =
        ["--leader-elect-lease-duration=10s", "--leader-elect-renew-deadline=6s", "--leader-elect-retry-period=1s"];
    cluster.controller_manager(&[&[&kubeconfig, "--leader-elect=true"][..], &timing].concat())
}

/// Who wrote, with runs of one writer taken as one.
fn writers(cluster: &Cluster) -> Vec<String> {
    let mut all: Vec<_> = cluster
        .sim
        .calls()
        .iter()
        .filter(|call| call.is_write())
        .map(|call| text(&call.body["tags"]["writer"]).to_owned())
        .collect();
    all.dedup();
    all
}

/// A leader that wants to write, and is told again and again to try in a second.
async fn restless_leader(cluster: &mut Cluster, port: u16) -> Result<Program> {
    let busy =
        || Fault::Raw(429, vec![("retry-after", "1".into())], json!({"error": {"code": "RetryableError"}}).to_string());
    cluster.sim.inject(move |call| call.is_write().then(busy));
    cluster.api.create_all(SERVICES, (0..5).map(|at| objects::service(&format!("web-{at}"), &[]))).await?;
    let leader = replica(cluster, "leader", port)?;
    until("the leader writes", async || Ok(writers(cluster) == ["leader"])).await?;
    Ok(leader)
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_writing_before_the_standby_starts() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    let (port, relay) = (cluster.port(), Relay::to(cluster.port()).await?);
    let mut leader = restless_leader(&mut cluster, relay.port).await?;
    let _standby = replica(&mut cluster, "standby", port)?;
    relay.set_open(false);
    until("the standby writes", async || Ok(writers(&cluster).len() > 1)).await?;
    assert!(leader.ended()?.is_some_and(|status| !status.success()), "{}", leader.log());
    assert_eq!(writers(&cluster), ["leader", "standby"]);
    Ok(())
}

#[tokio::test]
async fn a_leader_that_was_paused_writes_nothing_when_it_wakes() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    let port = cluster.port();
    let mut leader = restless_leader(&mut cluster, port).await?;
    leader.signal("STOP")?;
    let _standby = replica(&mut cluster, "standby", port)?;
    until("the standby writes", async || Ok(writers(&cluster).len() > 1)).await?;
    leader.signal("CONT")?;
    until("the old leader ends", async || Ok(leader.ended()?.is_some())).await?;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(writers(&cluster), ["leader", "standby"]);
    Ok(())
}

#[tokio::test]
async fn sigterm_releases_the_lease() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    let port = cluster.port();
    let mut leader = restless_leader(&mut cluster, port).await?;
    assert_ne!(text(&cluster.api.get(LEASE).await?["spec"]["holderIdentity"]), "");
    leader.signal("TERM")?;
    until("it ends", async || Ok(leader.ended()?.is_some())).await?;
    assert!(leader.ended()?.unwrap().success());
    assert_eq!(text(&cluster.api.get(LEASE).await?["spec"]["holderIdentity"]), "");
    Ok(())
}
