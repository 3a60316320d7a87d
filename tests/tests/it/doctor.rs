//! `doctor` names what is wrong.

use anyhow::Result;
use azure_ccm_arm_sim::{LOCATION, network_id};
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES},
};
use serde_json::json;

#[tokio::test]
async fn each_misconfiguration_is_named() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster
        .api
        .create_all(NODES, ["a", "b"].map(|name| objects::settled_node(&cluster.sim.add_vm(name, name))))
        .await?;
    let (status, said) = cluster.run("doctor", &[]).await?;
    assert!(status == 0 && said.contains("0 failures, 0 warnings") && said.contains("quota"), "{said}");

    let routes = "--configure-cloud-routes=true --cluster-cidr=10.244.0.0/16";
    let multiple = json!([{"name": "kubernetes", "primaryVMSet": "a"}]);
    let cases = [
        (json!({"subnetNmae": "x"}), "", "WARN", "subnetName"),
        (json!({"multipleStandardLoadBalancerConfigurations": multiple}), "", "FAIL", "nodeIP"),
        (json!({}), "--enable-admin-state-drain", "WARN", "unless loadBalancerBackendPoolConfigurationType is nodeIP"),
        (json!({"useManagedIdentityExtension": false}), "", "FAIL", "cannot sign in"),
        (json!({"subscriptionId": "00000000-0000-0000-0000-000000000000"}), "", "FAIL", "SubscriptionNotFound"),
        (json!({"resourceGroup": "other"}), "", "FAIL", "ResourceGroupNotFound"),
        (json!({"location": "westeurope"}), "", "FAIL", "location is \"westeurope\""),
        (json!({"subnetName": "other"}), "", "FAIL", "subnetName"),
        (json!({"securityGroupName": "other"}), "", "FAIL", "securityGroupName"),
        (json!({"routeTableName": "other"}), routes, "FAIL", "routeTableName"),
        (json!({"loadBalancerSku": "basic"}), "", "FAIL", "loadBalancerSku is basic"),
        (
            json!({}),
            "--allocate-node-cidrs --cluster-cidr=10.244.0.0/23",
            "FAIL",
            "pod ranges of 10.244.0.0/23: 2 of 2",
        ),
        (json!({}), "--use-service-account-credentials", "FAIL", "lacks rights in Kubernetes"),
        (json!({}), "--azure-cli", "FAIL", "cannot run az"),
    ];
    let sound = cluster.config.clone();
    for (change, flags, mark, words) in cases {
        cluster.config = sound.clone();
        cluster.config.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let (status, said) = cluster.run("doctor", &flags.split_whitespace().collect::<Vec<_>>()).await?;
        assert!(
            status == i32::from(mark == "FAIL")
                && said.lines().any(|line| line.starts_with(mark) && line.contains(words)),
            "{words}: {said}"
        );
    }

    cluster.config = sound;
    let rules: Vec<_> = (0..300).map(|at| json!({"name": format!("rule-{at}")})).collect();
    cluster.sim.put(
        &network_id("loadBalancers", "kubernetes"),
        json!({"location": LOCATION, "properties": {"loadBalancingRules": rules}}),
    );
    cluster.sim.put(&network_id("publicIPAddresses", "old"), json!({"tags": {"k8s-azure-cluster-name": "production"}}));
    cluster.sim.configure(|knobs| knobs.denied_actions = vec!["Microsoft.Network/*/delete".into()]);
    let said = cluster.run("doctor", &[]).await?.1;
    assert!(
        [
            "kubernetes: 300 of 300",
            "belong to cluster production",
            ":\n      - Microsoft.Network/loadBalancers/delete\n      - Microsoft.Network/publicIPAddresses/delete\n      Assign"
        ]
        .iter()
        .all(|words| said.contains(words)),
        "{said}"
    );

    let scale_down = "Microsoft.Compute/virtualMachineScaleSets/delete/action";
    cluster.sim.configure(|knobs| knobs.denied_actions = vec![scale_down.into()]);
    assert!(!cluster.run("doctor", &[]).await?.1.contains(scale_down));
    let autoscaler = ["--autoscaler-address=127.0.0.1:8086", "--autoscaler-nodes=1:3:workers"];
    let said = cluster.run("doctor", &autoscaler).await?.1;
    assert!(said.contains(scale_down), "{said}");
    Ok(())
}

#[cfg(unix)]
#[tokio::test]
async fn the_azure_clis_token_is_used_whatever_the_config_says() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let cluster = Cluster::start().await?;
    let az = cluster.folder().join("az");
    std::fs::write(&az, "#!/bin/sh\necho '{\"accessToken\": \"from-the-cli\", \"expires_on\": 99999999999}'\n")?;
    std::fs::set_permissions(&az, std::fs::Permissions::from_mode(0o755))?;
    cluster.run("doctor --azure-cli", &[]).await?;
    let calls = cluster.sim.calls();
    assert!(
        !calls.is_empty()
            && calls.iter().all(|call| call.headers["authorization"] == "Bearer from-the-cli")
            && cluster.sim.sign_ins().is_empty()
    );
    Ok(())
}
