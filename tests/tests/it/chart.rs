//! The Helm chart: what it renders is accepted by the API server and is enough to work with, and wrong values are refused.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use azure_ccm_arm_sim::network_id;
use azure_ccm_tests::{
    Cluster, Program,
    objects::{self, NODES, SERVICES, is_initialised, is_routed, items, text},
    until,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::https::fetch;

pub(crate) const CHART: &str =
    "deploy/azure-ccm --namespace kube-system --set image.repository=registry.example/azure-ccm";

fn helm_command(home: &Path, arguments: &str) -> Result<Command> {
    let mut command = Command::new(xtask::programs::helm()?);
    command.args(arguments.split_whitespace()).current_dir(xtask::root()).env_clear().env("HOME", home);
    Ok(command)
}

/// Runs Helm against `cluster`.
pub(crate) fn helm(cluster: &Cluster, arguments: &str) -> Result<String> {
    let kubeconfig = cluster.kubeconfig("admin", cluster.port())?;
    xtask::output(helm_command(cluster.folder(), arguments)?.env("KUBECONFIG", kubeconfig))
}

/// The objects that the chart renders with `values`. No cluster is asked.
fn render(values: &Value) -> Result<Vec<Value>> {
    let home = tempfile::tempdir()?;
    let values_path = home.path().join("values.json");
    fs::write(&values_path, values.to_string())?;
    let mut command = helm_command(home.path(), &format!("template azure-ccm {CHART} --values"))?;
    Ok(serde_saphyr::from_multiple(&xtask::output(command.arg(values_path))?)?)
}

fn refusal(values: &Value) -> String {
    render(values).unwrap_err().to_string()
}

fn find<'a>(objects: &'a [Value], kind: &str) -> Option<&'a Value> {
    objects.iter().find(|object| object["kind"] == kind)
}

fn pod_template(objects: &[Value]) -> &Value {
    &find(objects, "Deployment").unwrap()["spec"]["template"]
}

fn selects(selector: &Value, object: &Value) -> bool {
    selector.as_object().unwrap().iter().all(|(key, value)| object["metadata"]["labels"][key] == *value)
}

fn read(path: &str) -> String {
    fs::read_to_string(xtask::root().join(path)).unwrap()
}

/// Starts `program` as the workload at `path` would be: with its arguments, and with a token of its ServiceAccount.
async fn start_workload(cluster: &Cluster, path: &str, program: &Path, extra_flags: &[&str]) -> Result<Program> {
    let workload = cluster.api.get(&format!("/apis/apps/v1/namespaces/kube-system/{path}")).await?;
    let pod = &workload["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);

    let token_path =
        format!("/api/v1/namespaces/kube-system/serviceaccounts/{}/token", text(&pod["serviceAccountName"]));
    let token_request = cluster.api.create(&token_path, &json!({"spec": {}})).await?;
    let arguments: Vec<_> =
        items(&container["args"]).iter().map(|argument| text(argument).replace("$(NODE_NAME)", "solo")).collect();
    let flags: Vec<_> = arguments.iter().map(String::as_str).chain(extra_flags.iter().copied()).collect();
    cluster.launch(program, text(&token_request["status"]["token"]), &flags)
}

#[tokio::test]
async fn the_chart_installs_and_its_accounts_have_enough_rights() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    helm(&cluster, &format!("lint --strict {CHART}"))?;
    let optional_parts = "--set autoscaler.enabled=true,autoscaler.tlsSecretName=grpc,autoscaler.nodes={0:5:workers}
        --set workloadIdentity.enabled=true,monitoring.dashboard.enabled=true,nodeManager.healthProbePort=10356";
    helm(&cluster, &format!("install optional {CHART} {optional_parts}"))?;
    let autoscaler = api.get("/api/v1/namespaces/kube-system/services/optional-autoscaler").await?;
    assert_eq!(autoscaler["spec"]["clusterIP"], "None");

    let values = "--set cloudConfig.secretName=azure,clusterCIDR=10.244.0.0/16,nodeManager.enabled=true";
    helm(&cluster, &format!("install azure-ccm {CHART} {values}"))?;
    let data = json!({"cloud-config": BASE64_STANDARD.encode(cluster.config.to_string())});
    api.create("/api/v1/namespaces/kube-system/secrets", &json!({"metadata": {"name": "azure"}, "data": data})).await?;

    let port = Cluster::free_port()?;
    let serving_flags = [&format!("--secure-port={port}"), "--bind-address=127.0.0.1"];
    let manager = start_workload(&cluster, "deployments/azure-ccm", &cluster.binary, &serving_flags).await?;
    let vm = sim.add_vm("solo", "solo");
    let metadata = sim.serve_metadata(&vm).await?;
    let node_manager = start_workload(
        &cluster,
        "daemonsets/azure-ccm-node-manager",
        &cluster.binary.with_file_name("cloud-node-manager"),
        &[&format!("--instance-metadata-endpoint={}", metadata.url)],
    )
    .await?;

    let mut node = objects::new_node("solo");
    node["metadata"]["labels"] = json!({"kubernetes.io/os": "linux"});
    api.create(NODES, &node).await?;
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let is_working = async || {
        let node = api.node("solo").await?;
        Ok(is_initialised(&node) && is_routed(&node) && api.address("web").await?.is_some())
    };
    until("initialised, routed and served", is_working).await.map_err(|error| error.context(manager.log()))?;
    assert_eq!(fetch(port, "/metrics", "admin").await?.0, 200);

    api.delete(&format!("{SERVICES}/web")).await?;
    // With no other VM as a witness, the proof would take two minutes.
    sim.add_vm("witness", "witness");
    sim.delete_vm(&vm);
    api.set_ready("solo", "Unknown").await?;
    until("both are gone", async || Ok(api.list(SERVICES).await?.is_empty() && api.list(NODES).await?.is_empty()))
        .await?;
    let logs = manager.log() + &node_manager.log();
    assert!(!logs.contains("forbidden"), "{logs}");
    Ok(())
}

#[test]
fn one_value_turns_on_each_feature_of_the_node_manager() -> Result<()> {
    let arguments = |pod: &Value| pod["spec"]["containers"][0]["args"].to_string();
    assert!(!arguments(pod_template(&render(&json!({}))?)).contains("--node-manager-os"));
    for (values, flag) in [
        (json!({"enabled": true}), "--node-name"),
        (json!({"scheduledEvents": true}), "--scheduled-events=true"),
        (
            json!({"acknowledgeScheduledEvents": true}),
            r#""--scheduled-events=true","--acknowledge-scheduled-events=true""#,
        ),
        (json!({"healthProbePort": 10356}), "--health-probe-port=10356"),
    ] {
        let objects = render(&json!({"nodeManager": values}))?;
        assert!(arguments(&find(&objects, "DaemonSet").unwrap()["spec"]["template"]).contains(flag), "{flag}");
        let controller_manager = arguments(pod_template(&objects));
        assert!(controller_manager.contains("--node-manager-os=linux") && !controller_manager.contains("-cloud-node"));
    }
    Ok(())
}

#[tokio::test]
async fn one_value_turns_on_draining_by_admin_state() -> Result<()> {
    assert!(!pod_template(&render(&json!({}))?).to_string().contains("admin-state"));
    let mut cluster = Cluster::start().await?;
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    let Cluster { api, sim, .. } = &cluster;
    helm(&cluster, &format!("install azure-ccm {CHART} --set cloudConfig.secretName=azure,adminStateDrain=true"))?;
    let data = json!({"cloud-config": BASE64_STANDARD.encode(cluster.config.to_string())});
    api.create("/api/v1/namespaces/kube-system/secrets", &json!({"metadata": {"name": "azure"}, "data": data})).await?;
    api.create_all(NODES, ["going", "staying"].map(|name| objects::settled_node(&sim.add_vm(name, name)))).await?;
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let manager = start_workload(&cluster, "deployments/azure-ccm", &cluster.binary, &["--secure-port=0"]).await?;
    until("served", async || Ok(api.address("web").await?.is_some())).await?;

    let taint = json!({"key": "cloudprovider.azure.microsoft.com/draining", "effect": "NoSchedule"});
    api.patch(&format!("{NODES}/going"), json!({"spec": {"taints": [taint]}})).await?;
    let is_down = async || Ok(sim.get(&network_id("loadBalancers", "kubernetes")).to_string().contains(r#""Down""#));
    until("the Node is down in its pool", is_down).await.map_err(|error| error.context(manager.log()))?;
    Ok(())
}

#[test]
fn a_node_manager_that_answers_probes_is_replaced_without_a_gap() -> Result<()> {
    let objects = render(&json!({"nodeManager": {"healthProbePort": 10356}}))?;
    let daemon_set = &find(&objects, "DaemonSet").unwrap()["spec"];
    assert_eq!(daemon_set["updateStrategy"]["rollingUpdate"]["maxUnavailable"], 0);
    assert_eq!(daemon_set["minReadySeconds"], 10);
    assert_eq!(daemon_set["template"]["spec"]["containers"][0]["ports"], Value::Null);
    Ok(())
}

#[test]
fn upstreams_values_are_refused_with_ours_named() {
    let message = refusal(&json!({
        "infra": {"clusterName": "prod"},
        "cloudControllerManager": {"cloudConfigSecretName": "azure", "profiling": "true"},
        "cloudNodeManager": {"enabled": false},
    }));
    for line in [
        "infra.clusterName: use clusterName",
        "cloudControllerManager.cloudConfigSecretName: use cloudConfig.secretName",
        "cloudControllerManager.profiling: this chart has no such value",
        "cloudNodeManager.enabled: use nodeManager.enabled",
    ] {
        assert!(message.contains(line), "{message}");
    }
}

#[test]
fn a_mistyped_value_is_refused_by_name() {
    assert!(refusal(&json!({"clustername": "prod"})).contains("clustername"));
    assert!(refusal(&json!({"cloudConfig": {"secret": "azure"}})).contains("secret"));
    assert!(refusal(&json!({"monitoring": {"serviceMonitor": {"enable": true}}})).contains("enable"));
    // A template would take any text as true.
    assert!(refusal(&json!({"configureCloudRoutes": "false"})).contains("configureCloudRoutes"));
    assert!(refusal(&json!({"image": {"digest": "latest"}})).contains("digest"));
}

#[test]
fn the_pods_take_their_digest_annotations_priority_and_workload_identity() -> Result<()> {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let objects = render(&json!({
        "image": {"tag": "1", "digest": digest},
        "podAnnotations": {"team": "platform"},
        "priorityClassName": "important",
        "workloadIdentity": {"enabled": true, "clientId": "client"},
        "extraEnv": [{"name": "NO_PROXY", "value": "localhost"}],
    }))?;
    let pod = pod_template(&objects);
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["image"], format!("registry.example/azure-ccm:1@{digest}"));
    assert_eq!(pod["metadata"]["annotations"]["team"], "platform");
    assert_eq!(pod["spec"]["priorityClassName"], "important");

    let named = |list: &Value, name: &str| items(list).iter().find(|item| item["name"] == name).unwrap().clone();
    let mount = named(&container["volumeMounts"], "azure-identity-token");
    let volume = named(&pod["spec"]["volumes"], "azure-identity-token");
    let token = &volume["projected"]["sources"][0]["serviceAccountToken"];
    assert_eq!(token["audience"], "api://AzureADTokenExchange");
    let token_file = format!("{}/{}", text(&mount["mountPath"]), text(&token["path"]));
    assert_eq!(named(&container["env"], "AZURE_FEDERATED_TOKEN_FILE")["value"], token_file);
    assert_eq!(named(&container["env"], "AZURE_CLIENT_ID")["value"], "client");
    assert_eq!(named(&container["env"], "NO_PROXY")["value"], "localhost");
    Ok(())
}

#[test]
fn replicas_are_spread_and_protected_unless_there_is_only_one() -> Result<()> {
    let objects = render(&json!({}))?;
    let pod = pod_template(&objects);
    assert!(selects(&pod["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"], pod));
    assert!(selects(&find(&objects, "PodDisruptionBudget").unwrap()["spec"]["selector"]["matchLabels"], pod));
    assert!(find(&render(&json!({"replicas": 1}))?, "PodDisruptionBudget").is_none());
    Ok(())
}

#[test]
fn the_monitoring_objects_reach_the_pods_and_hold_the_alerts_and_the_dashboard() -> Result<()> {
    let on = json!({"enabled": true});
    let objects = render(&json!({"monitoring": {"serviceMonitor": on, "prometheusRule": on, "dashboard": on}}))?;
    let pod = pod_template(&objects);
    let service = find(&objects, "Service").unwrap();
    let monitor = &find(&objects, "ServiceMonitor").unwrap()["spec"];
    assert!(selects(&monitor["selector"]["matchLabels"], service));
    assert!(selects(&service["spec"]["selector"], pod));
    assert_eq!(monitor["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    assert_eq!(service["spec"]["ports"][0]["targetPort"], pod["spec"]["containers"][0]["ports"][0]["name"]);

    let alerts: Value = serde_saphyr::from_str(&read("deploy/monitoring/alerts.yaml"))?;
    assert_eq!(find(&objects, "PrometheusRule").unwrap()["spec"], alerts);
    assert_eq!(
        find(&objects, "ConfigMap").unwrap()["data"]["azure-ccm.json"],
        read("deploy/monitoring/dashboard.json")
    );
    Ok(())
}

/// `helm upgrade --reuse-values` renders a new chart with the old chart's defaults. A null removes a default likewise.
#[test]
fn an_upgrade_that_reuses_an_older_charts_values_renders() -> Result<()> {
    let objects = render(&json!({
        "image": {"digest": null},
        "workloadIdentity": null,
        "podDisruptionBudget": null,
        "topologySpreadConstraints": null,
        "affinity": null,
        "priorityClassName": null,
        "podAnnotations": null,
        "monitoring": null,
        "adminStateDrain": null,
        "admissionPolicy": null,
        "autoscaler": {"enabled": true, "tlsSecretName": "grpc", "nodes": ["0:20:workers"]},
    }))?;
    let pod = &pod_template(&objects)["spec"];
    assert_eq!(pod["priorityClassName"], "system-cluster-critical");
    for argument in ["--cloud-config=/etc/kubernetes/azure.json", "--autoscaler-nodes=0:20:workers"] {
        assert!(items(&pod["containers"][0]["args"]).contains(&json!(argument)));
    }
    Ok(())
}

/// The values in the manual's recipes, whether in a `HelmChartProxy` of Cluster API or a `HelmChart` of RKE2 and k3s.
#[test]
fn the_recipes_values_are_accepted() -> Result<()> {
    let page = read("docs/installers.md");
    let mut recipes = 0;
    for block in page.split("```yaml\n").skip(1) {
        let (yaml, _) = block.split_once("```").unwrap();
        let object: Value = serde_saphyr::from_str(yaml)?;
        for key in ["valuesTemplate", "valuesContent"] {
            if let Some(values) = object["spec"][key].as_str() {
                render(&serde_saphyr::from_str(values)?)?;
                recipes += 1;
            }
        }
    }
    assert_eq!(recipes, 2);
    Ok(())
}
