//! The node manager, with upstream's rights.

use anyhow::Result;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, is_initialised, text},
    until,
};
use serde_json::json;

use crate::nodes::one_of_each_kind;

const INITIALIZED_BY: &str = "cloudprovider.azure.microsoft.com/initialized-by";

#[tokio::test]
async fn it_initialises_its_own_node_on_every_kind_of_vm() -> Result<()> {
    let cluster = Cluster::start().await?;
    let Cluster { api, sim, .. } = &cluster;
    api.create(NODES, &objects::new_node("neighbour")).await?;
    let vms = one_of_each_kind(sim);
    for (vm, uses_metadata) in [true, false].into_iter().flat_map(|uses| vms.iter().map(move |vm| (vm, uses))) {
        let (name, metadata) = (&vm.node_name, sim.serve_metadata(vm).await?);
        let flags = [
            format!("--node-name={name}"),
            format!("--instance-metadata-endpoint={}", metadata.url),
            format!("--use-instance-metadata={uses_metadata}"),
        ];
        let _manager = cluster.node_manager(&[
            &flags[0],
            &flags[1],
            &flags[2],
            "--wait-routes",
            "--node-status-update-frequency=1s",
        ])?;
        api.create(NODES, &objects::new_node(name)).await?;
        until(name, async || Ok(is_initialised(&api.node(name).await?))).await?;

        let node = api.node(name).await?;
        assert_eq!(text(&node["spec"]["providerID"]), vm.provider_id());
        let zone = vm.zone.map_or_else(|| "1".to_owned(), |zone| format!("eastus-{zone}"));
        assert_eq!(text(&node["metadata"]["labels"]["topology.kubernetes.io/zone"]), zone);
        assert!(
            node["status"]["conditions"]
                .as_array()
                .unwrap()
                .iter()
                .any(|condition| condition["type"] == "NetworkUnavailable" && condition["status"] == "True")
        );
        assert_eq!(sim.calls().is_empty() && sim.sign_ins().is_empty(), uses_metadata);

        let address = json!({"type": "InternalIP", "address": vm.addresses[0]});
        let has_address = async || {
            Ok(api.node(name).await?["status"]["addresses"].as_array().is_some_and(|all| all.contains(&address)))
        };
        assert!(has_address().await?);
        api.patch(
            &format!("{NODES}/{name}/status"),
            json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.9.9.9"}]}}),
        )
        .await?;
        until("the address is refreshed", has_address).await?;

        let by_cloud_node = json!({INITIALIZED_BY: "cloud-node"});
        api.patch(&format!("{NODES}/{name}"), json!({"metadata": {"annotations": by_cloud_node}})).await?;
        let is_taken_over = async || Ok(api.node(name).await?["metadata"]["annotations"][INITIALIZED_BY].is_null());
        until("cloud-node no longer refreshes the Node", is_taken_over).await?;
        api.delete(&format!("{NODES}/{name}")).await?;
    }
    assert!(!is_initialised(&api.node("neighbour").await?));
    Ok(())
}
