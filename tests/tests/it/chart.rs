//! The Helm chart: what it renders is accepted by the API server, and is enough to work with.

use std::process::Command;

use anyhow::Result;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, is_initialised, is_routed, text},
    until,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::https::fetch;

fn helm(cluster: &Cluster, words: &str) -> Result<String> {
    let mut command = Command::new(xtask::programs::tool("helm", "kubernetes-helm")?);
    command.args(words.split_whitespace()).current_dir(xtask::root()).env_clear().env("HOME", cluster.folder());
    xtask::output(command.env("KUBECONFIG", cluster.kubeconfig("admin", cluster.port())?))
}

/// A workload's arguments, and a token of its ServiceAccount.
async fn workload(cluster: &Cluster, path: &str) -> Result<(Vec<String>, String)> {
    let pod =
        cluster.api.get(&format!("/apis/apps/v1/namespaces/kube-system/{path}")).await?["spec"]["template"]["spec"]
            .take();
    assert_eq!(pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
    let account = format!("/api/v1/namespaces/kube-system/serviceaccounts/{}/token", text(&pod["serviceAccountName"]));
    let token = cluster.api.create(&account, &json!({"spec": {}})).await?["status"]["token"].take();
    let arguments = pod["containers"][0]["args"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|argument: &Value| text(argument).replace("$(NODE_NAME)", "solo"));
    Ok((arguments.collect(), text(&token).to_owned()))
}

#[tokio::test]
async fn the_chart_installs_and_its_accounts_suffice() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let values = "deploy/azure-ccm --namespace kube-system --set image.repository=registry.example/azure-ccm";
    helm(&cluster, &format!("lint --strict {values}"))?;
    assert!(helm(&cluster, &format!("template {values}"))?.contains("--cloud-config=/etc/kubernetes/azure.json"));
    let scaling =
        "--set autoscaler.enabled=true --set autoscaler.tlsSecretName=grpc --set autoscaler.nodes={0:5:workers}";
    let rendered = helm(&cluster, &format!("install scaling {values} {scaling} --dry-run=server"))?;
    assert!(rendered.contains("--autoscaler-nodes=0:5:workers") && rendered.contains("clusterIP: None"));
    helm(
        &cluster,
        &format!(
            "install azure-ccm {values} --set cloudConfig.secretName=azure --set clusterCIDR=10.244.0.0/16 --set nodeManager.enabled=true"
        ),
    )?;
    let data = json!({"cloud-config": BASE64_STANDARD.encode(cluster.config.to_string())});
    api.create("/api/v1/namespaces/kube-system/secrets", &json!({"metadata": {"name": "azure"}, "data": data})).await?;

    let (vm, port) = (sim.add_vm("solo", "solo"), Cluster::free_port()?);
    let (mut arguments, token) = workload(&cluster, "deployments/azure-ccm").await?;
    arguments.extend([format!("--secure-port={port}"), "--bind-address=127.0.0.1".into()]);
    let manager = cluster.launch(&cluster.binary, &token, &arguments.iter().map(String::as_str).collect::<Vec<_>>())?;
    let (mut arguments, token) = workload(&cluster, "daemonsets/azure-ccm-node-manager").await?;
    let metadata = sim.serve_metadata(&vm).await?;
    arguments.push(format!("--instance-metadata-endpoint={}", metadata.url));
    let node_manager = cluster.launch(
        &cluster.binary.with_file_name("cloud-node-manager"),
        &token,
        &arguments.iter().map(String::as_str).collect::<Vec<_>>(),
    )?;

    api.create(NODES, &objects::new_node("solo")).await?;
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let is_working = async || {
        Ok(api.node("solo").await.is_ok_and(|node| is_initialised(&node) && is_routed(&node))
            && api.address("web").await?.is_some())
    };
    until("initialised, routed and served", is_working).await.map_err(|error| error.context(manager.log()))?;
    assert_eq!(fetch(port, "/metrics", "admin").await?.0, 200);
    api.delete(&format!("{SERVICES}/web")).await?;
    sim.delete_vm(&vm);
    api.set_ready("solo", "Unknown").await?;
    until("both are gone", async || Ok(api.list(SERVICES).await?.len() + api.list(NODES).await?.len() == 0)).await?;
    assert!(
        ![manager.log(), node_manager.log()].concat().contains("forbidden"),
        "{}{}",
        manager.log(),
        node_manager.log()
    );
    Ok(())
}
