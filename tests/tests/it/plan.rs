//! `plan`, `explain` and `--dry-run` agree with the controllers, and write nothing.

use std::collections::BTreeSet;

use anyhow::Result;
use azure_ccm_arm_sim::{Fault, Vm, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, text},
    until,
};
use serde_json::{Value, json};

use crate::{https::fetch, nodes::one_of_each_kind};

const ROUTES: &[&str] = &["--allocate-node-cidrs", "--configure-cloud-routes=true", "--cluster-cidr=10.244.0.0/16"];

/// A cluster with a Service `web`, whose controller manager has done its work and stopped.
async fn settled() -> Result<(Cluster, Vec<Vm>)> {
    let cluster = Cluster::start().await?;
    let vms = one_of_each_kind(&cluster.sim);
    cluster.api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    cluster.api.create(SERVICES, &objects::service("web", &[])).await?;
    let manager = cluster.controller_manager(ROUTES)?;
    until("settled", async || {
        Ok(cluster.api.address("web").await?.is_some()
            && cluster.run("plan", ROUTES).await? == (0, "No changes.\n".into()))
    })
    .await?;
    drop(manager);
    Ok((cluster, vms))
}

fn writes(cluster: &Cluster) -> Result<(usize, usize)> {
    Ok((cluster.sim.calls().iter().filter(|call| call.is_write()).count(), cluster.kubernetes_writes()?.len()))
}

async fn drift(cluster: &Cluster, vms: &[Vm]) -> Result<()> {
    let Cluster { api, sim, .. } = cluster;
    sim.edit(&network_id("loadBalancers", "kubernetes"), |balancer| {
        balancer["properties"]["probes"][0]["properties"]["port"] = json!(1)
    });
    sim.edit(&vms[2].nic, |nic| {
        nic["properties"]["ipConfigurations"][0]["properties"]["loadBalancerBackendAddressPools"] = json!([])
    });
    sim.delete_vm(&vms[3]);
    api.set_ready(&vms[3].node_name, "Unknown").await?;
    let services = [
        objects::service("shop", &[]),
        objects::service("bad", &[("azure-load-balancer-tcp-idle-timeout", "\u{1b}[2J")]),
    ];
    api.create_all(SERVICES, services).await
}

#[tokio::test]
async fn a_plan_lists_exactly_what_the_controllers_then_write() -> Result<()> {
    let (cluster, vms) = settled().await?;
    drift(&cluster, &vms).await?;
    let before = writes(&cluster)?;
    assert!(before.0 > 0 && before.1 > 0);

    let (status, said) = cluster.run("plan", ROUTES).await?;
    let expected = [
        ".port: 1 -> ",
        "# shop/web",
        "+ publicIPAddresses/kubernetes-a",
        "(chosen by Azure)",
        "- node winwork01: delete: Azure answered 404",
        "! service shop/bad is frozen",
    ];
    assert!(status == 2 && expected.iter().all(|words| said.contains(words)) && !said.contains('\u{1b}'), "{said}");
    let plan: Value = serde_json::from_str(&cluster.run("plan --output json", ROUTES).await?.1)?;
    let planned: BTreeSet<_> =
        plan["resources"].as_array().unwrap().iter().map(|resource| text(&resource["id"]).to_lowercase()).collect();

    let (status, said) = cluster.run("explain service shop/web", &[]).await?;
    let broken: Vec<_> = said.lines().filter(|line| line.starts_with("BROKEN")).collect();
    assert!(
        status == 2 && matches!(broken[..], [probe] if probe.contains("probe Tcp") && probe.contains("port is 1")),
        "{said}"
    );
    assert!(
        ["address", "frontend", "rule Tcp 80", "NSG admits Internet", "pool kubernetes"]
            .iter()
            .all(|link| said.contains(link)),
        "{said}"
    );
    let (status, said) = cluster.run(&format!("explain node {}", vms[1].node_name), &[]).await?;
    assert!(
        status == 0
            && ["Flex", "Running", "virtualMachineScaleSets/flex", "backendAddressPools/kubernetes"]
                .iter()
                .all(|words| said.contains(words)),
        "{said}"
    );
    assert!(cluster.run("explain node winwork01", &[]).await?.1.contains("it would be deleted"));
    assert_eq!(cluster.run("doctor", ROUTES).await?.0, 0);
    assert_eq!(writes(&cluster)?, before);

    cluster.sim.take_calls();
    let _manager = cluster.controller_manager(ROUTES)?;
    until("settled again", async || Ok(cluster.run("plan", ROUTES).await?.1.ends_with("No changes.\n"))).await?;
    let written: BTreeSet<_> =
        cluster.sim.calls().iter().filter(|call| call.is_write()).map(|call| call.path.to_lowercase()).collect();
    assert_eq!((written.len(), &planned), (5, &written));
    assert_eq!(cluster.run("explain service shop/web", &[]).await?.0, 0);
    Ok(())
}

#[tokio::test]
async fn a_service_that_is_not_as_it_asks_makes_the_status_2_with_nothing_to_change() -> Result<()> {
    let (cluster, _) = settled().await?;
    let cases = [
        ("azure-load-balancer-tcp-idle-timeout", "! service shop/web is frozen"),
        ("azure-dns-lable-name", "! service shop/web is warned"),
    ];
    for (key, line) in cases {
        let annotate = async |value: Value| {
            let annotations = json!({format!("service.beta.kubernetes.io/{key}"): value});
            cluster.api.patch(&format!("{SERVICES}/web"), json!({"metadata": {"annotations": annotations}})).await
        };
        annotate(json!("soon")).await?;
        let (status, said) = cluster.run("plan", ROUTES).await?;
        assert!(status == 2 && said.starts_with(line) && said.ends_with("\nNo changes.\n"), "{said}");
        let plan: Value = serde_json::from_str(&cluster.run("plan --output json", ROUTES).await?.1)?;
        assert_eq!((&plan["degraded"], &plan["resources"]), (&json!(["shop/web"]), &json!([])));
        annotate(Value::Null).await?;
    }
    assert_eq!(cluster.run("plan", ROUTES).await?.0, 0);
    Ok(())
}

#[tokio::test]
async fn partial_knowledge_is_never_taken_for_no_changes() -> Result<()> {
    let (cluster, vms) = settled().await?;
    cluster.api.set_ready(&vms[0].node_name, "Unknown").await?;
    for shape in [
        "loadbalancers",
        "networksecuritygroups",
        "publicipaddresses",
        "routetables",
        "networkinterfaces",
        "virtualmachinescalesets/*/virtualmachines",
        "",
    ] {
        cluster.sim.inject(move |call| call.shape.starts_with(shape).then(|| Fault::code(403, "AuthorizationFailed")));
        let (status, said) = cluster.run("plan", ROUTES).await?;
        assert!(status == 1 && said.contains("cannot read") && !said.contains("No changes"), "{shape}: {said}");
    }
    cluster.sim.heal();
    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig("node-manager", cluster.port())?.display());
    let (status, said) = cluster.run("plan", &[&kubeconfig]).await?;
    assert!(status == 1 && said.contains("cannot read services"), "{said}");
    assert_eq!(
        [cluster.run("plan --no-such-flag", &[]).await?.0, cluster.run("explain pod web", &[]).await?.0],
        [1, 1]
    );
    Ok(())
}

#[tokio::test]
async fn a_dry_run_says_what_it_would_write_and_takes_no_lease() -> Result<()> {
    let (cluster, vms) = settled().await?;
    drift(&cluster, &vms).await?;
    cluster.api.create(NODES, &objects::new_node(&cluster.sim.add_vm("late", "late").node_name)).await?;
    let (before, port) = (writes(&cluster)?, Cluster::free_port()?);
    let mut manager = cluster.controller_manager(
        &[
            ROUTES,
            &[
                "--dry-run",
                "--leader-elect=true",
                &format!("--secure-port={port}"),
                "--authorization-always-allow-paths=/metrics",
            ],
        ]
        .concat(),
    )?;
    let has_said = |api: &str, path: &str| {
        manager.log().lines().any(|line| line.contains(&format!("Would write to {api}")) && line.contains(path))
    };
    let expected = [
        ("Azure", "loadBalancers"),
        ("Azure", "networkSecurityGroups"),
        ("Kubernetes", "nodes/winwork01"),
        ("Kubernetes", "nodes/late"),
        ("Kubernetes", "services/shop"),
    ];
    until("it has said all", async || Ok(expected.iter().all(|(api, path)| has_said(api, path))))
        .await
        .map_err(|error| error.context(manager.log()))?;
    let metrics = fetch(port, "/metrics", "").await?.1;
    assert!(
        ["azure", "kubernetes"]
            .iter()
            .all(|api| metrics.contains(&format!("azure_ccm_dry_run_writes_total{{api=\"{api}\"}}"))),
        "{metrics}"
    );
    assert_eq!((writes(&cluster)?, manager.ended()?), (before, None));
    assert!(!manager.log().contains("Deleted a Node"));
    Ok(())
}

#[tokio::test]
async fn a_plan_has_the_route_of_a_node_that_is_yet_to_get_its_pod_range() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.api.create(NODES, &objects::settled_node(&cluster.sim.add_vm("new", "new"))).await?;
    let (status, said) = cluster.run("plan", ROUTES).await?;
    let expected = ["node new: give a pod range", "node new: add a route"];
    assert!(status == 2 && expected.iter().all(|words| said.contains(words)), "{said}");
    Ok(())
}
