//! `doctor` lists the states that a rollback to upstream would harm.

use anyhow::Result;
use azure_ccm_arm_sim::{LOCATION, Mode, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, items, text},
    until,
};
use serde_json::{Value, json};

use crate::{
    conditions::{await_condition, cluster_with_a_node},
    services::add_gateway,
};

/// Each item of each of `doctor`'s warnings, after that warning's message.
async fn hazards(cluster: &Cluster) -> Result<Vec<String>> {
    let report: Value = serde_json::from_str(&cluster.run("doctor --output json", &[]).await?.1)?;
    let mut hazards = Vec::new();
    for check in items(&report["checks"]) {
        hazards
            .extend(items(&check["items"]).iter().map(|item| format!("{}: {}", text(&check["message"]), text(item))));
    }
    Ok(hazards)
}

#[tokio::test]
async fn each_state_that_upstream_would_harm_is_listed() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let vms = sim.grow(&sim.add_scale_set("workers", Mode::Uniform), 1);
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    let _manager = cluster.controller_manager(&[])?;
    api.create(SERVICES, &objects::service("first", &[])).await?;
    await_condition(api, "first", "Serving=True/Serving").await?;
    let shared = api.address("first").await?.unwrap();
    let mut second = objects::service("second", &[("azure-load-balancer-ipv4", &shared)]);
    second["spec"]["ports"] = json!([{"port": 81}]);
    api.create(SERVICES, &second).await?;
    await_condition(api, "second", "Serving=True/Serving").await?;
    assert_eq!(hazards(&cluster).await?, [""; 0]);

    let annotate = async |path: String, key: &str, value: &str| {
        api.patch(&path, json!({"metadata": {"annotations": {key: value}}})).await
    };
    let own = json!({
        "location": LOCATION, "sku": {"name": "Standard"},
        "properties": {"ipAddress": "20.9.9.9", "publicIPAllocationMethod": "Static", "provisioningState": "Succeeded"},
    });
    sim.put(&network_id("publicIPAddresses", "own"), own);
    annotate(format!("{SERVICES}/first"), "service.beta.kubernetes.io/azure-pip-name", "own").await?;
    until("first has moved", async || Ok(api.address("first").await?.is_some_and(|now| now != shared))).await?;

    let fenced = [
        ("azure-disable-load-balancer-floating-ip", "true"),
        ("azure-allowed-ip-ranges", "203.0.113.0/24"),
        ("azure-deny-all-except-load-balancer-source-ranges", "true"),
    ];
    let services = [
        objects::service("spelt", &[("azure-load-balancer-internal", "True")]),
        objects::service("fenced", &fenced),
        objects::service("kept", &[("azure-pip-retain", "true")]),
        objects::service("chained", &[("azure-load-balancer-gateway", &add_gateway(&cluster))]),
        objects::service("probed", &[]),
        objects::service("frozen", &[]),
        // Upstream has no address of this one to harm.
        objects::service("unserved", &[("azure-load-balancer-tcp-idle-timeout", "soon")]),
    ];
    api.create_all(SERVICES, services).await?;
    for name in ["spelt", "fenced", "kept", "chained", "probed", "frozen"] {
        await_condition(api, name, "Serving=True/Serving").await?;
    }
    let http_port = json!({"spec": {"ports": [{"port": 80, "appProtocol": "http"}]}});
    api.patch(&format!("{SERVICES}/probed"), http_port).await?;
    let timeout = "service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout";
    annotate(format!("{SERVICES}/frozen"), timeout, "soon").await?;
    let node = &vms[0].node_name;
    let taint = json!({"key": "cloudprovider.azure.microsoft.com/draining", "effect": "NoSchedule"});
    api.patch(&format!("{NODES}/{node}"), json!({"spec": {"taints": [taint]}})).await?;
    annotate(format!("{NODES}/{node}"), "cloudprovider.azure.microsoft.com/admin-state-down", "true").await?;

    let listed = hazards(&cluster).await?;
    let expected = [
        ("cut off the others", "shop/first has left frontend"),
        ("internal Services public", "shop/spelt"),
        ("deny every port", "k8s-azure-lb_deny_IPv4_"),
        ("ignore azure-pip-retain", "shop/kept"),
        ("bypasses the gateway", "shop/chained"),
        ("over HTTP at /", "shop/probed"),
        ("mistakes that freeze", "shop/frozen"),
        ("adminState Down", node),
        ("leave the draining taint", node),
    ];
    for (effect, item) in expected {
        assert!(listed.iter().any(|line| line.contains(effect) && line.contains(item)), "{item}: {listed:#?}");
    }
    assert_eq!(listed.len(), expected.len(), "{listed:#?}");
    Ok(())
}

#[tokio::test]
async fn the_addresses_of_a_service_that_gained_ipv4_are_listed_until_they_are_pinned() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.configure(|knobs| knobs.dual_stack = true);
    api.create(NODES, &objects::settled_node(&sim.add_vm("solo", "solo"))).await?;
    let path = format!("{SERVICES}/web");
    let mut service = objects::service("web", &[]);
    service["spec"]["ipFamilies"] = json!(["IPv6"]);
    api.create(SERVICES, &service).await?;
    let _manager = cluster.controller_manager(&[])?;
    await_condition(api, "web", "Serving=True/Serving").await?;
    api.patch(&path, json!({"spec": {"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]}})).await?;
    let published = async || anyhow::Ok(items(&api.get(&path).await?["status"]["loadBalancer"]["ingress"]).len());
    until("it has both addresses", async || Ok(published().await? == 2)).await?;

    let listed = hazards(&cluster).await?;
    assert_eq!(listed.len(), 2, "{listed:#?}");
    for line in listed {
        let (key, name) = line.split_once(" needs ").unwrap().1.split_once(": ").unwrap();
        api.patch(&path, json!({"metadata": {"annotations": {key: name}}})).await?;
    }
    assert_eq!(hazards(&cluster).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn another_cluster_name_is_a_failure() -> Result<()> {
    let cluster = cluster_with_a_node().await?;
    cluster.api.create(SERVICES, &objects::service("web", &[])).await?;
    let _manager = cluster.controller_manager(&[])?;
    await_condition(&cluster.api, "web", "Serving=True/Serving").await?;
    let (status, said) = cluster.run("doctor", &["--cluster-name=other"]).await?;
    let is_mismatch = |line: &str| line.starts_with("FAIL") && line.contains("under the cluster name kubernetes");
    assert!(status == 1 && said.lines().any(is_mismatch), "{said}");
    Ok(())
}
