//! A whole cluster on an Azure Stack Hub: AD FS, a partial environment file, a private CA and the old API versions.

use std::fs;

use anyhow::Result;
use azure_ccm_arm_sim::{Knobs, Mode, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES, is_initialised, is_routed},
    until,
};
use serde_json::json;

const ROUTE_FLAGS: &[&str] =
    &["--allocate-node-cidrs", "--configure-cloud-routes=true", "--cluster-cidr=10.244.0.0/16"];

async fn start_on_azure_stack() -> Result<Cluster> {
    let mut cluster = Cluster::start().await?;
    cluster.sim.configure(|knobs: &mut Knobs| {
        knobs.use_azure_stack();
        knobs.retry_after = false;
        knobs.accepted_credentials = Some(vec!["stack-secret".into()]);
    });
    let environment_path = cluster.folder().join("azurestackcloud.json");
    fs::write(
        &environment_path,
        json!({"name": "AzureStackCloud", "resourceManagerEndpoint": cluster.azure_url()}).to_string(),
    )?;
    cluster.environment.push(("AZURE_ENVIRONMENT_FILEPATH", environment_path.display().to_string()));
    for (key, value) in [
        ("cloud", json!("AzureStackCloud")),
        ("resourceManagerEndpoint", json!("")),
        ("useManagedIdentityExtension", json!(false)),
        ("tenantId", json!("adfs")),
        ("aadClientId", json!("app")),
        ("aadClientSecret", json!("stack-secret")),
        ("loadBalancerSku", json!("standard")),
    ] {
        cluster.config[key] = value;
    }
    Ok(cluster)
}

/// The calls that the stamp refused for their API version or for a feature that it lacks.
fn refused_calls(cluster: &Cluster) -> Vec<String> {
    let calls = cluster.sim.calls();
    let refused = calls.iter().filter(|call| call.status == 400 || (call.status == 404 && call.is_write()));
    refused.map(|call| format!("{} {:?}", call.kind(), call.query)).collect()
}

#[tokio::test]
async fn nodes_routes_and_services_come_settle_and_go() -> Result<()> {
    let cluster = start_on_azure_stack().await?;
    let Cluster { api, sim, .. } = &cluster;
    let mut vms = sim.grow(&sim.add_availability_set("avset"), 2);
    vms.extend(sim.grow(&sim.add_scale_set("uniform", Mode::Uniform), 2));
    api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;
    let mut manager = cluster.controller_manager(ROUTE_FLAGS)?;

    let story = async {
        until("the Nodes are initialised and routed", async || {
            Ok(api.list(NODES).await?.iter().all(|node| is_initialised(node) && is_routed(node)))
        })
        .await?;
        let internal = objects::service("inside", &[("azure-load-balancer-internal", "true")]);
        api.create_all(SERVICES, [objects::service("web", &[]), internal]).await?;
        for (service, load_balancer) in [("web", "kubernetes"), ("inside", "kubernetes-internal")] {
            let pool = format!("{}/backendAddressPools/kubernetes", network_id("loadBalancers", load_balancer));
            until("a Service is served by every Node", async || {
                Ok(api.address(service).await?.is_some() && sim.pool_members(&pool).len() == vms.len())
            })
            .await?;
        }
        // The stamp drops `probeThreshold`. That must not count as a difference.
        until("nothing is left to write", async || Ok(cluster.run("plan", ROUTE_FLAGS).await?.0 == 0)).await?;
        let (status, report) = cluster.run("doctor", ROUTE_FLAGS).await?;
        anyhow::ensure!(status == 0, "doctor fails:\n{report}");

        let [stopped, deleted] = [&vms[0], &vms[1]];
        sim.set_power(stopped, "deallocated");
        sim.delete_vm(deleted);
        for vm in [stopped, deleted] {
            api.set_ready(&vm.node_name, "Unknown").await?;
        }
        until("one Node is tainted and the other deleted", async || {
            let is_tainted =
                objects::has_taint(&api.node(&stopped.node_name).await?, "node.cloudprovider.kubernetes.io/shutdown");
            Ok(is_tainted && !api.node_names().await?.contains(&deleted.node_name))
        })
        .await?;

        for service in ["web", "inside"] {
            api.delete(&format!("{SERVICES}/{service}")).await?;
        }
        until("the Services are gone", async || Ok(api.list(SERVICES).await?.is_empty())).await
    };
    manager.outlives(story).await.map_err(|error| error.context(manager.log()))?;

    assert_eq!(api.node_names().await?.len(), vms.len() - 1);
    assert!(sim.all("publicIPAddresses").is_empty() && sim.all("loadBalancers").is_empty());
    assert_eq!(refused_calls(&cluster), [""; 0]);
    Ok(())
}

/// Waits for a Warning about `service` that has `words`, in any case.
async fn expect_warning(cluster: &Cluster, service: &str, words: &str) -> Result<()> {
    until(&format!("a Warning about {service} says {words:?}"), async || {
        let events = cluster.api.events(service).await?;
        Ok(events
            .iter()
            .any(|event| event.starts_with("SyncLoadBalancerFailed") && event.to_lowercase().contains(words)))
    })
    .await?;
    Ok(())
}

#[tokio::test]
async fn features_that_a_stamp_lacks_are_refused_by_name_before_anything_is_made() -> Result<()> {
    let mut cluster = start_on_azure_stack().await?;
    cluster.api.create(NODES, &objects::settled_node(&cluster.sim.add_vm("solo", "solo"))).await?;
    let mut ipv6 = objects::service("six", &[]);
    ipv6["spec"]["ipFamilies"] = json!(["IPv6"]);
    let linked = objects::service("linked", &[("azure-load-balancer-internal", "true"), ("azure-pls-create", "true")]);
    cluster.api.create_all(SERVICES, [ipv6, linked]).await?;
    let manager = cluster.controller_manager(&[])?;
    expect_warning(&cluster, "six", "ipv6").await?;
    expect_warning(&cluster, "linked", "private link").await?;
    drop(manager);

    cluster.config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP");
    cluster.api.create(SERVICES, &objects::service("web", &[])).await?;
    let _manager = cluster.controller_manager(&[])?;
    expect_warning(&cluster, "web", "ip-based pools").await?;

    assert!(cluster.sim.calls().iter().all(|call| !call.is_write()));
    assert_eq!(refused_calls(&cluster), [""; 0]);
    Ok(())
}

/// The image has Mozilla's roots in `/etc/ssl/certs`, and beside them a link to where OpenShift mounts a private CA.
#[tokio::test]
async fn a_private_ca_is_trusted_once_it_is_mounted_behind_a_link_in_the_certificate_folder() -> Result<()> {
    let mut cluster = start_on_azure_stack().await?;
    let folder = cluster.folder().to_owned();
    let public_root = rcgen::generate_simple_self_signed(["public.invalid".to_owned()])?;
    fs::create_dir(folder.join("certs"))?;
    fs::write(folder.join("certs/ca-certificates.crt"), public_root.cert.pem())?;
    std::os::unix::fs::symlink(folder.join("mount.pem"), folder.join("certs/mounted-ca-bundle.pem"))?;
    cluster.environment.push(("SSL_CERT_FILE", folder.join("certs/ca-certificates.crt").display().to_string()));
    cluster.environment.push(("SSL_CERT_DIR", folder.join("certs").display().to_string()));

    let (status, report) = cluster.run("doctor", &[]).await?;
    assert!(status == 1 && report.contains("certificate"), "{report}");
    assert!(cluster.sim.sign_ins().is_empty());

    fs::copy(folder.join("azure.crt"), folder.join("mount.pem"))?;
    let (status, report) = cluster.run("plan", &[]).await?;
    assert_eq!(status, 0, "{report}");
    assert!(cluster.sim.calls().iter().any(|call| call.status == 200));
    Ok(())
}
