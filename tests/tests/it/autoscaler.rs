//! The real program, driven over gRPC with mutual TLS.

use anyhow::Result;
use azure_ccm_arm_sim::Mode;
use azure_ccm_autoscaler::proto::{cloud_provider_client::CloudProviderClient, *};
use azure_ccm_tests::{Cluster, objects::NODES, until};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

/// A CA's certificate, and a certificate from it with its key.
fn authority(name: &str) -> Result<[String; 3]> {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(rcgen::DnType::CommonName, name);
    let ca = CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    Ok([ca.pem(), CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &ca)?.pem(), key.serialize_pem()])
}

fn client(port: u16, ca: &str, identity: Option<&[String]>) -> Result<CloudProviderClient<Channel>> {
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca));
    let tls = identity.into_iter().fold(tls, |tls, pems| tls.identity(Identity::from_pem(&pems[0], &pems[1])));
    Ok(CloudProviderClient::new(
        Channel::from_shared(format!("https://127.0.0.1:{port}"))?.tls_config(tls)?.connect_lazy(),
    ))
}

#[tokio::test]
async fn each_kind_of_group_grows_and_shrinks_for_the_holder_of_a_certificate() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.config["deployment"] = json!("cluster");
    cluster.config["deploymentParameters"] = json!({"location": {"value": "eastus"}});
    let Cluster { api, sim, .. } = &cluster;
    sim.add_scale_set("uniform", Mode::Uniform);
    sim.add_scale_set("flex", Mode::Flexible);
    sim.add_agent_pool("pool", 1);
    let pems = authority("ours")?;
    let port = Cluster::free_port()?;
    let standby_port = Cluster::free_port()?;
    for (name, pem) in ["ca.pem", "grpc.pem", "grpc.key"].into_iter().zip(&pems) {
        std::fs::write(cluster.folder().join(name), pem)?;
    }
    let start = |port: u16| {
        let flags = format!(
            "--leader-elect=true --autoscaler-address=127.0.0.1:{port} --autoscaler-nodes=0:5:uniform --autoscaler-nodes=0:5:flex --autoscaler-nodes=1:5:pool
            --autoscaler-client-ca-file=ca.pem --autoscaler-tls-cert-file=grpc.pem --autoscaler-tls-private-key-file=grpc.key"
        );
        cluster.controller_manager(&flags.split_whitespace().collect::<Vec<_>>())
    };
    let _leader = start(port)?;
    let mut grpc = client(port, &pems[0], Some(&pems[1..]))?;
    until("it has read Azure", async || Ok(grpc.refresh(RefreshRequest {}).await.is_ok())).await?;
    let _standby = start(standby_port)?;
    assert_eq!(grpc.node_groups(NodeGroupsRequest {}).await?.into_inner().node_groups.len(), 3);
    until("there is a template", async || {
        Ok(!grpc
            .node_group_template_node_info(NodeGroupTemplateNodeInfoRequest { id: "flex".into() })
            .await?
            .into_inner()
            .node_bytes
            .is_empty())
    })
    .await?;

    for (id, size) in [("uniform", 2), ("flex", 2), ("pool", 3)] {
        grpc.node_group_increase_size(NodeGroupIncreaseSizeRequest { id: id.into(), delta: 2 }).await?;
        let mut instances = Vec::new();
        until("the VMs are there", async || {
            instances = grpc.node_group_nodes(NodeGroupNodesRequest { id: id.into() }).await?.into_inner().instances;
            Ok(instances.len() == size)
        })
        .await?;
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let node = |(at, instance): (usize, &Instance)| json!({"metadata": {"name": format!("{id}-{at}")}, "spec": {"providerID": instance.id}, "status": status});
        api.create_all(NODES, instances.iter().enumerate().map(node)).await?;
        let node = ExternalGrpcNode { provider_id: instances[0].id.clone(), ..Default::default() };
        assert_eq!(
            grpc.node_group_for_node(NodeGroupForNodeRequest { node: Some(node.clone()) })
                .await?
                .into_inner()
                .node_group
                .unwrap()
                .id,
            id
        );
        grpc.node_group_delete_nodes(NodeGroupDeleteNodesRequest { id: id.into(), nodes: vec![node] }).await?;
        assert_eq!(
            grpc.node_group_target_size(NodeGroupTargetSizeRequest { id: id.into() }).await?.into_inner().target_size,
            size as i32 - 1
        );
    }
    // No Node has gone NotReady: they go because we know of the deletion, and Azure proves it.
    until("their Nodes are gone", async || Ok(api.node_names().await? == ["flex-1", "pool-1", "pool-2", "uniform-1"]))
        .await?;

    let stranger = authority("theirs")?;
    for (port, identity) in [(port, None), (port, Some(&stranger[1..])), (standby_port, Some(&pems[1..]))] {
        assert!(client(port, &pems[0], identity)?.refresh(RefreshRequest {}).await.is_err());
    }
    Ok(())
}
