//! What the controller manager tells, and what it never does.

use anyhow::Result;
use azure_ccm_arm_sim::Sim;
use azure_ccm_tests::{
    Cluster,
    objects::{self, NODES, SERVICES},
    until,
};
use serde_json::{Value, json};

use crate::https::fetch;

const SECRET: &str = "hunter2-client-secret";

#[tokio::test]
async fn every_write_is_audited_and_no_secret_is_shown() -> Result<()> {
    let mut cluster = Cluster::start().await?;
    (cluster.config["useManagedIdentityExtension"], cluster.config["aadClientId"], cluster.config["aadClientSecret"]) =
        (json!(false), json!("client"), json!(SECRET));
    cluster.config["aadClientSecrte"] = json!(SECRET);
    let Cluster { api, sim, .. } = &cluster;
    api.grant(
        "ccm",
        "reviews",
        &[
            ("authentication.k8s.io", "tokenreviews", "create"),
            ("authorization.k8s.io", "subjectaccessreviews", "create"),
        ],
    )
    .await?;
    sim.configure(|knobs| knobs.accepted_credentials = Some(Vec::new()));
    let (vm, port) = (sim.add_vm("solo", "solo"), Cluster::free_port()?);
    api.create(NODES, &objects::settled_node(&vm)).await?;
    api.create(SERVICES, &objects::service("web", &[])).await?;
    let manager = cluster.controller_manager(&["--v=10", "--log-format=json", &format!("--secure-port={port}")])?;
    until("the refusal is reported", async || {
        Ok(api.events("web").await?.iter().any(|event| event.contains("cannot sign in")))
    })
    .await?;
    assert_eq!(fetch(port, "/healthz", "admin").await?.0, 200);

    sim.configure(|knobs| knobs.accepted_credentials = None);
    until("served", async || Ok(api.address("web").await?.is_some())).await?;
    // With no other VM as a witness, the proof would take two minutes.
    sim.add_vm("witness", "witness");
    sim.delete_vm(&vm);
    api.set_ready("solo", "Unknown").await?;
    until("the Node is deleted", async || Ok(manager.log().contains("Deleted a Node"))).await?;

    let lines: Vec<Value> = manager.log().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let audited: Vec<_> = lines.iter().filter(|line| line["target"] == "audit").map(Value::to_string).collect();
    assert_eq!(audited.len(), sim.calls().iter().filter(|call| call.is_write()).count() + 1, "{audited:#?}");
    assert!(
        audited.iter().all(|line| line.contains("\"cause\"") && line.contains("\"correlation_id\"")),
        "{audited:#?}"
    );

    let (metrics, configz) = (fetch(port, "/metrics", "admin").await?, fetch(port, "/configz", "admin").await?);
    assert_eq!(
        [
            metrics.0,
            configz.0,
            fetch(port, "/metrics", "node-manager").await?.0,
            fetch(port, "/metrics", "forged").await?.0
        ],
        [200, 200, 403, 401]
    );
    for told in [manager.log(), metrics.1, configz.1, api.get("/api/v1/events").await?.to_string()] {
        assert!(!told.contains(SECRET) && !told.contains(Sim::TOKEN_PREFIX) && !told.contains("Bearer "));
    }
    Ok(())
}
