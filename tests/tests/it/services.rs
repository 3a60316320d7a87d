//! Services, as their users see them.

use anyhow::Result;
use azure_ccm_arm_sim::{Fault, Mode, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, SLICES},
    until,
};
use serde_json::json;

use crate::nodes::one_of_each_kind;

fn pool(balancer: &str, name: &str) -> String {
    format!("{}/backendAddressPools/{name}", network_id("loadBalancers", balancer))
}

#[tokio::test]
async fn a_service_is_served_warned_and_let_go() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let vms = one_of_each_kind(sim);
    let mut nodes: Vec<_> = vms.iter().map(objects::settled_node).collect();
    // Its VM has another name, so that only a search finds it.
    nodes[3]["spec"] = json!({});
    api.create_all(NODES, nodes).await?;
    let mut classed = objects::service("classed", &[]);
    classed["spec"]["loadBalancerClass"] = json!("example.com/other");
    api.create_all(
        SERVICES,
        [
            classed,
            objects::service("web", &[("azure-dns-lable-name", "web")]),
            objects::service("bad", &[("azure-pip-name", "missing")]),
        ],
    )
    .await?;
    let _manager = cluster.controller_manager(&["--controllers=service"])?;
    let has_event = async |name, words: &str| Ok(api.events(name).await?.iter().any(|event| event.contains(words)));

    until("served", async || {
        Ok(api.address("web").await?.is_some() && sim.pool_members(&pool("kubernetes", "kubernetes")).len() == 4)
    })
    .await?;
    assert_eq!(json!(api.address("web").await?), sim.all("publicIPAddresses")[0]["properties"]["ipAddress"]);
    for (name, words) in [("web", "EnsuredLoadBalancer"), ("web", "did you mean"), ("bad", "missing does not exist")] {
        until(words, async || has_event(name, words).await).await?;
    }

    sim.take_calls();
    for status in ["False", "True"] {
        api.set_ready(&vms[0].node_name, status).await?;
    }
    api.patch(&format!("{SERVICES}/web"), json!({"spec": {"externalTrafficPolicy": "Local"}})).await?;
    until("the probe follows", async || {
        Ok(sim.get(&network_id("loadBalancers", "kubernetes")).to_string().contains("/healthz"))
    })
    .await?;
    assert_eq!(sim.calls().iter().filter(|call| call.is_write()).count(), 1);

    api.delete(&format!("{SERVICES}/bad")).await?;
    api.patch(&format!("{SERVICES}/web"), json!({"spec": {"type": "ClusterIP"}})).await?;
    until("let go", async || {
        Ok(api.list(SERVICES).await?.iter().map(|service| service["metadata"]["finalizers"].is_null()).eq([true, true]))
    })
    .await?;
    assert_eq!(
        (sim.all("publicIPAddresses").len(), sim.all("loadBalancers").len(), api.events("classed").await?.len()),
        (0, 0, 0)
    );
    Ok(())
}

#[tokio::test]
async fn namespaces_sets_and_endpoints_reach_the_planner() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.config["loadBalancerBackendPoolUpdateIntervalInSeconds"] = json!(1);
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": "shop"}});
    cluster.config["multipleStandardLoadBalancerConfigurations"] = json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "blue", "primaryVMSet": "two", "serviceNamespaceSelector": selector}]);
    let Cluster { api, sim, .. } = &cluster;
    let vms =
        [sim.grow(&sim.add_scale_set("one", Mode::Uniform), 1), sim.grow(&sim.add_scale_set("two", Mode::Flexible), 1)]
            .concat();
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    let mut local = objects::service("local", &[]);
    local["spec"]["externalTrafficPolicy"] = json!("Local");
    api.create_all(SERVICES, [local, objects::service("web", &[])]).await?;
    api.create("/api/v1/namespaces/default/services", &objects::service("plain", &[])).await?;
    api.create(SLICES, &objects::slice("local", &vms[..1])).await?;
    let _manager = cluster.controller_manager(&[])?;

    until("the missing right is named", async || {
        Ok(api.events("web").await?.iter().any(|event| event.contains(r#"cannot get resource "namespaces""#)))
    })
    .await?;
    api.grant("ccm", "namespaces", &[("", "namespaces", "get")]).await?;
    let members = || {
        [pool("kubernetes", "kubernetes"), pool("blue", "kubernetes"), pool("blue", "shop-local")]
            .map(|pool| sim.pool_members(&pool))
    };
    until("placed", async || Ok(members() == [0, 1, 0].map(|at| vms[at].addresses.clone()))).await?;
    api.patch(&format!("{SLICES}/local"), objects::slice("local", &vms[1..])).await?;
    until("the pool follows the pod", async || Ok(members()[2] == vms[1].addresses)).await.map(drop)
}

#[tokio::test]
async fn a_draining_node_is_taken_down_unless_it_has_the_last_ready_endpoint() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.config["enableAdminStateDrain"] = json!(true);
    let Cluster { api, sim, .. } = &cluster;
    let vms = sim.grow(&sim.add_scale_set("spot", Mode::Uniform), 2);
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    let mut local = objects::service("local", &[]);
    local["spec"]["externalTrafficPolicy"] = json!("Local");
    api.create(SERVICES, &local).await?;
    let mut starting = objects::slice("local", &vms);
    starting["endpoints"][1]["conditions"] = json!({"ready": false});
    api.create(SLICES, &starting).await?;
    let _manager = cluster.controller_manager(&["--controllers=service"])?;
    until("served", async || Ok(api.address("local").await?.is_some())).await?;

    let name = &vms[0].node_name;
    let node = format!("{NODES}/{name}");
    let has_event = async |words: &str| Ok(api.events(name).await?.iter().any(|event| event.contains(words)));
    let is_down = || sim.get(&network_id("loadBalancers", "kubernetes")).to_string().contains(r#""Down""#);
    let record = async || {
        let annotations = api.node(name).await?["metadata"]["annotations"].clone();
        anyhow::Ok(annotations["cloudprovider.azure.microsoft.com/admin-state-down"].clone())
    };
    api.patch(&node, json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}})).await?;
    until("withheld", async || has_event("ready endpoint of Service shop/local").await).await?;
    assert!(!is_down());

    api.patch(&format!("{SLICES}/local"), objects::slice("local", &vms)).await?;
    until("down", async || has_event("LoadBalancerAdminStateDown").await).await?;
    assert!(is_down());
    assert_eq!(record().await?, "kubernetes/kubernetes");

    api.patch(&node, json!({"spec": {"taints": null}})).await?;
    until("back", async || Ok(record().await?.is_null() && has_event("LoadBalancerAdminStateNone").await?)).await?;
    assert!(!is_down());
    Ok(())
}

#[tokio::test]
async fn a_k3s_cluster_of_servers_alone_is_served_and_a_service_that_gains_a_class_is_let_go() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.config["excludeMasterFromStandardLB"] = json!(false);
    let Cluster { api, sim, .. } = &cluster;
    let vms = sim.grow(&sim.add_availability_set("servers"), 2);
    for vm in &vms {
        let mut node = objects::settled_node(vm);
        node["metadata"]["labels"] = json!({"node-role.kubernetes.io/control-plane": "true"});
        node["spec"]["providerID"] = json!(format!("k3s://{}", vm.node_name));
        api.create(NODES, &node).await?;
    }
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let manager = cluster.controller_manager(&[])?;
    let members: Vec<_> = vms.iter().map(|vm| vm.addresses[0]).collect();
    let is_served = async || {
        Ok(api.address("web").await?.is_some() && sim.pool_members(&pool("kubernetes", "kubernetes")) == members)
    };
    until("served by both Nodes", is_served).await?;
    drop(manager);

    // A Service can gain a class only by way of another type.
    let path = format!("{SERVICES}/web");
    api.patch(&path, json!({"spec": {"type": "NodePort"}})).await?;
    let classed = json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": "example.com/other"}});
    assert!(api.patch(&path, classed).await?["metadata"]["finalizers"].is_array());
    api.patch(&format!("{path}/status"), json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.9"}]}}}))
        .await?;
    let _manager = cluster.controller_manager(&[])?;
    until("let go", async || Ok(api.get(&path).await?["metadata"]["finalizers"].is_null())).await?;
    assert_eq!((sim.all("publicIPAddresses").len(), sim.all("loadBalancers").len()), (0, 0));
    assert_eq!(api.address("web").await?.as_deref(), Some("192.0.2.9"), "the status is the other controller's");
    Ok(())
}

/// Makes a Gateway Load Balancer, and gives the id of its frontend.
pub(crate) fn add_gateway(cluster: &Cluster) -> String {
    let firewall = network_id("loadBalancers", "firewall");
    let properties = json!({"frontendIPConfigurations": [{"name": "in", "properties": {}}]});
    cluster.sim.put(&firewall, json!({"sku": {"name": "Gateway"}, "properties": properties}));
    format!("{firewall}/frontendIPConfigurations/in")
}

#[tokio::test]
async fn a_service_is_served_through_its_gateway() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    api.create_all(NODES, one_of_each_kind(sim).iter().map(objects::settled_node)).await?;
    let gateway = add_gateway(&cluster);
    api.create(SERVICES, &objects::service("web", &[("azure-load-balancer-gateway", &gateway)])).await?;
    let _manager = cluster.controller_manager(&["--controllers=service"])?;
    until("served", async || Ok(api.address("web").await?.is_some())).await?;
    let frontend = &sim.get(&network_id("loadBalancers", "kubernetes"))["properties"]["frontendIPConfigurations"][0];
    assert_eq!(frontend["properties"]["gatewayLoadBalancer"]["id"], gateway);
    Ok(())
}

#[tokio::test]
async fn a_node_is_told_if_its_set_may_not_be_read() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.config["multipleStandardLoadBalancerConfigurations"] =
        json!([{"name": "kubernetes", "primaryVMSet": "flex"}]);
    let Cluster { api, sim, .. } = &cluster;
    let vms = sim.grow(&sim.add_scale_set("flex", Mode::Flexible), 1);
    sim.inject(|call| {
        call.shape.starts_with("virtualmachinescalesets").then(|| Fault::code(403, "AuthorizationFailed"))
    });
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let _manager = cluster.controller_manager(&["--controllers=service"])?;
    let is_warning = |event: &String| event.contains("cannot look up the Node's VM or its set");
    until("the Node is told", async || Ok(api.events(&vms[0].node_name).await?.iter().any(is_warning))).await?;
    Ok(())
}
