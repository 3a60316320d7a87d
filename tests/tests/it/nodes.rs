//! Nodes, from their registration to their end.

use anyhow::Result;
use azure_ccm_arm_sim::{Fault, Mode, Sim, Vm, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, has_taint, is_initialised, is_routed, text},
    until,
};
use serde_json::json;

use crate::relay::Relay;

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";

pub(crate) fn one_of_each_kind(sim: &Sim) -> Vec<Vm> {
    let parents = [
        sim.add_scale_set("uniform", Mode::Uniform),
        sim.add_scale_set("flex", Mode::Flexible),
        sim.add_availability_set("avset"),
    ];
    parents
        .iter()
        .flat_map(|parent| sim.grow(parent, 1))
        .chain([sim.add_vm("prod-windows-worker-01", "WINWORK01")])
        .collect()
}

#[tokio::test]
async fn nodes_of_every_kind_are_initialised_routed_tainted_and_deleted() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let vms = one_of_each_kind(sim);
    api.create_all(NODES, vms.iter().map(|vm| objects::new_node(&vm.node_name))).await?;
    let _manager = cluster.controller_manager(&[
        "--allocate-node-cidrs",
        "--configure-cloud-routes=true",
        "--cluster-cidr=10.244.0.0/16",
    ])?;
    until("initialised and routed", async || {
        Ok(api.list(NODES).await?.iter().all(|node| is_initialised(node) && is_routed(node)))
    })
    .await?;
    let routes = || sim.get(&network_id("routeTables", "routes"))["properties"]["routes"].as_array().cloned().unwrap();
    for vm in &vms {
        let (node, address) = (api.node(&vm.node_name).await?, vm.addresses[0].to_string());
        assert_eq!(
            [text(&node["spec"]["providerID"]), text(&node["status"]["addresses"][0]["address"])],
            [&vm.provider_id(), &address]
        );
        assert!(routes().iter().any(|route| route["properties"]["addressPrefix"] == node["spec"]["podCIDR"]
            && route["properties"]["nextHopIpAddress"] == address));
        sim.set_power(vm, "deallocated");
        api.set_ready(&vm.node_name, "Unknown").await?;
    }
    until("tainted", async || Ok(api.list(NODES).await?.iter().all(|node| has_taint(node, SHUTDOWN)))).await?;

    api.set_ready(&vms[0].node_name, "True").await?;
    vms[1..].iter().for_each(|vm| sim.delete_vm(vm));
    until("only the live Node is left", async || {
        Ok(api.node_names().await? == [vms[0].node_name.clone()] && routes().len() == 1)
    })
    .await?;
    assert!(!has_taint(&api.node(&vms[0].node_name).await?, SHUTDOWN));
    Ok(())
}

#[tokio::test]
async fn bad_ids_bad_answers_and_outages_cost_no_node() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let vms = one_of_each_kind(sim);
    api.create_all(NODES, vms.iter().map(objects::settled_node)).await?;
    api.create(
        NODES,
        &json!({"metadata": {"name": "malformed"}, "spec": {"providerID": "azure:///subscriptions/%00/../"}}),
    )
    .await?;
    for vm in &vms {
        api.set_ready(&vm.node_name, "Unknown").await?;
    }
    let mut turn = 0;
    sim.inject(move |_| {
        turn += 1;
        let raw = |status, body: &str| Fault::Raw(status, Vec::new(), body.into());
        [
            raw(200, "{}"),
            raw(200, "<html>"),
            raw(404, "no such page"),
            Fault::Reset,
            Fault::code(404, "SubscriptionNotFound"),
        ]
        .into_iter()
        .nth(turn % 5)
    });
    let relay = Relay::to(cluster.port()).await?;
    relay.set_open(false);
    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig("ccm", relay.port)?.display());
    let mut manager = cluster.controller_manager(&[&kubeconfig, "--node-monitor-period=1s"])?;
    until("it has started", async || Ok(manager.log().contains("Starting"))).await?;
    relay.set_open(true);
    until("Azure has been asked often", async || Ok(sim.calls().len() >= 20)).await?;
    assert_eq!(api.node_names().await?.len(), 5);

    sim.heal();
    sim.delete_vm(&vms[1]);
    until("it has recovered", async || Ok(!api.node_names().await?.contains(&vms[1].node_name))).await?;
    assert_eq!((api.node_names().await?.len(), manager.ended()?), (4, None));
    assert!(api.events("malformed").await?.iter().any(|event| event.contains("provider ID is malformed")));
    Ok(())
}

#[tokio::test]
async fn a_cached_address_is_not_put_back_on_a_node_that_a_new_vm_has_taken_over() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    let old = sim.add_vm("alone", "alone");
    api.create(NODES, &objects::new_node("alone")).await?;
    let _manager = cluster.controller_manager(&["--node-status-update-frequency=1s"])?;
    until("initialised", async || Ok(is_initialised(&api.node("alone").await?))).await?;

    sim.delete_vm(&old);
    let new = sim.add_vm("alone", "alone");
    assert_ne!(old.addresses, new.addresses);
    let addresses = json!([{"type": "InternalIP", "address": new.addresses[0]}]);
    api.patch(&format!("{NODES}/alone/status"), json!({"status": {"addresses": addresses}})).await?;
    let addresses = async || anyhow::Ok(api.node("alone").await?["status"]["addresses"].take());
    until("its host name is added", async || Ok(addresses().await?[1].is_object())).await?;
    assert_eq!(addresses().await?[0]["address"], new.addresses[0].to_string());
    Ok(())
}

#[tokio::test]
async fn a_later_process_refreshes_the_nodes_that_cloud_node_initialised_and_no_others() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.add_vm("ours", "ours");
    let theirs = sim.add_vm("theirs", "theirs");
    api.create_all(NODES, [objects::new_node("ours"), objects::settled_node(&theirs)]).await?;
    let first = cluster.controller_manager(&[])?;
    until("initialised", async || Ok(is_initialised(&api.node("ours").await?))).await?;
    drop(first);

    let addresses = async |name| anyhow::Ok(api.node(name).await?["status"]["addresses"].take());
    let right = addresses("ours").await?;
    let wrong = json!([{"type": "InternalIP", "address": "10.9.9.9"}]);
    let spoil =
        async |name| api.patch(&format!("{NODES}/{name}/status"), json!({"status": {"addresses": wrong}})).await;
    spoil("theirs").await?;
    let _second = cluster.controller_manager(&["--node-status-update-frequency=1s"])?;
    // By the second repair, the other Node's turn has surely come.
    for _ in 0..2 {
        spoil("ours").await?;
        until("refreshed", async || Ok(addresses("ours").await? == right)).await?;
    }
    assert_eq!(addresses("theirs").await?, wrong);
    assert!(!cluster.kubernetes_writes()?.iter().any(|path| path.contains("nodes/theirs")));
    Ok(())
}

#[tokio::test]
async fn cloud_node_keeps_only_the_provided_address_and_keeps_labels_in_step() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    sim.configure(|knobs| knobs.dual_stack = true);
    let vm = sim.add_vm("alone", "alone");
    let mut node = objects::new_node("alone");
    node["metadata"]["annotations"] = json!({"alpha.kubernetes.io/provided-node-ip": vm.addresses[1]});
    api.create(NODES, &node).await?;
    let _manager = cluster.controller_manager(&[])?;
    until("synced", async || Ok(api.events("alone").await? == ["Synced: Node synced successfully"])).await?;
    assert_eq!(
        api.node("alone").await?["status"]["addresses"],
        json!([{"type": "InternalIP", "address": vm.addresses[1]}, {"type": "Hostname", "address": "alone"}])
    );

    let labels = json!({"failure-domain.beta.kubernetes.io/zone": "eastus-9", "topology.kubernetes.io/region": null});
    api.patch(&format!("{NODES}/alone"), json!({"metadata": {"labels": labels}})).await?;
    until("the stable labels follow", async || {
        let labels = api.node("alone").await?["metadata"]["labels"].take();
        Ok(labels["topology.kubernetes.io/zone"] == "eastus-9" && labels["topology.kubernetes.io/region"] == "eastus")
    })
    .await?;
    Ok(())
}

/// Initialisation makes two patches. If this test ever fails, one will do.
#[tokio::test]
async fn no_single_patch_sets_both_a_nodes_addresses_and_its_taints() -> Result<()> {
    let cluster = Cluster::start().await?;
    let both =
        json!({"spec": {"taints": null}, "status": {"addresses": [{"type": "InternalIP", "address": "10.0.0.4"}]}});
    for (name, subresource) in [("a", ""), ("b", "/status")] {
        cluster.api.create(NODES, &objects::new_node(name)).await?;
        let node = cluster.api.patch(&format!("{NODES}/{name}{subresource}"), both.clone()).await?;
        assert_ne!(is_initialised(&node), node["status"]["addresses"].is_array());
    }
    Ok(())
}
