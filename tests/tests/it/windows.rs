//! A cluster with Windows Nodes, which our node manager does not run on.

use anyhow::Result;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, is_initialised},
    until,
};
use serde_json::{Value, json};

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets";

fn with_os(mut node: Value, os: &str) -> Value {
    node["metadata"]["labels"]["kubernetes.io/os"] = os.into();
    node
}

fn node_manager(os: &str, image: &str, arguments: &[&str]) -> Value {
    let labels = json!({"app": os});
    let container = json!({"name": "cloud-node-manager", "image": image, "args": arguments});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"nodeSelector": {"kubernetes.io/os": os}, "containers": [container]}});
    json!({"metadata": {"name": os}, "spec": {"selector": {"matchLabels": labels}, "template": pod}})
}

#[tokio::test]
async fn cloud_node_takes_the_nodes_that_no_node_manager_serves() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.add_vm("linux", "linux");
    let windows = sim.add_vm("prod-windows-worker-01", "WINWORK01");
    api.create(NODES, &with_os(objects::new_node("linux"), "linux")).await?;
    api.create(NODES, &with_os(objects::new_node(&windows.node_name), "windows")).await?;
    let _manager = cluster.controller_manager(&["--node-manager-os=linux"])?;
    until("initialised", async || Ok(api.events(&windows.node_name).await?.join("").contains("Synced"))).await?;
    assert_eq!(api.node(&windows.node_name).await?["spec"]["providerID"], windows.provider_id());
    assert!(!is_initialised(&api.node("linux").await?));
    Ok(())
}

#[tokio::test]
async fn doctor_fails_when_a_node_would_be_left_to_nobody() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    let api = cluster.api.clone();
    let expect = async |cluster: &Cluster, flag: &str, status: i32, words: &str| {
        let (found, output) = cluster.run("doctor", &[flag]).await?;
        assert!(found == status && output.contains(words), "{flag}, {words}: {output}");
        anyhow::Ok(())
    };
    let upstreams = "--controllers=*,-cloud-node";
    api.create(NODES, &with_os(objects::settled_node(&cluster.sim.add_vm("a", "a")), "linux")).await?;
    expect(&cluster, upstreams, 0, "0 warnings").await?;
    api.create(NODES, &with_os(objects::settled_node(&cluster.sim.add_vm("b", "b")), "windows")).await?;
    expect(&cluster, upstreams, 1, "FAIL  windows Nodes would be left to nobody").await?;
    expect(&cluster, "--controllers=*", 0, "0 warnings").await?;
    expect(&cluster, "--node-manager-os=linux", 0, "0 warnings").await?;

    api.grant("ccm", "daemon-sets", &[("apps", "daemonsets", "list")]).await?;
    api.create(DAEMON_SETS, &node_manager("linux", "one-image", &[])).await?;
    expect(&cluster, upstreams, 1, "no DaemonSet runs a node manager").await?;
    expect(&cluster, "--controllers=*", 0, "both the cloud-node controller and DaemonSet kube-system/linux").await?;
    api.create(DAEMON_SETS, &node_manager("windows", "one-image", &[])).await?;
    expect(&cluster, upstreams, 0, "shares its image with Linux").await?;
    api.patch(&format!("{DAEMON_SETS}/windows/status"), json!({"status": {"desiredNumberScheduled": 1}})).await?;
    expect(&cluster, upstreams, 1, "kube-system/windows has no ready pod").await?;

    let answers_probes = node_manager("linux", "ours", &["--health-probe-port=10356"]);
    api.patch(&format!("{DAEMON_SETS}/linux"), answers_probes).await?;
    expect(&cluster, "--node-manager-os=linux", 0, "does not probe its port").await?;
    cluster.config["clusterServiceLoadBalancerHealthProbeMode"] = "shared".into();
    cluster.config["clusterServiceSharedLoadBalancerHealthProbePort"] = 10356.into();
    expect(&cluster, "--node-manager-os=linux", 0, "shared health probe on these Nodes:\n      - b\n").await?;
    api.patch(&format!("{DAEMON_SETS}/linux"), node_manager("linux", "ours", &["--health-probe-port=0"])).await?;
    expect(&cluster, "--node-manager-os=linux", 0, "no node manager answers the shared health probe on port 10356")
        .await
}
