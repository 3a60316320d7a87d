//! What the audit log says of a write.

use std::{io::Seek, sync::Arc};

use azure_ccm_arm::{Cause, Client, DryRun, Precondition};
use azure_ccm_arm_sim::Sim;
use serde_json::{Value, json};

use crate::{normal, settings, table};

/// Adds a route and a tag to the route table, and gives the audit line.
async fn audit_line(dry_run: Option<DryRun>) -> Value {
    let mut log = Arc::new(tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt().json().flatten_event(true).with_writer(Arc::clone(&log)).finish();
    let _logging = tracing::subscriber::set_default(subscriber);
    let mut settings = settings(&Sim::new());
    settings.dry_run = dry_run;
    let client = Client::new(settings);

    let before: Value = client.get(table(), &normal()).await.unwrap();
    let mut after = before.clone();
    let route =
        json!({"addressPrefix": "10.244.0.0/24", "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.0.0.4"});
    after["properties"]["routes"] = json!([{"name": "worker-1", "properties": route}]);
    after["tags"] = json!({"password": "hunter2"});
    let call = normal().because(Cause::new("add routes", ["worker-1"]));
    drop(client.replace(table(), &before, &after, Precondition::None, &call).await.unwrap());

    log.rewind().unwrap();
    let mut lines = serde_json::Deserializer::from_reader(log).into_iter::<Value>().map(Result::unwrap);
    lines.find(|line| line["target"] == "audit").unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_write_names_its_fields_and_its_cause_and_no_value() {
    for dry_run in [None, Some(DryRun::default())] {
        let line = audit_line(dry_run).await;
        assert_eq!(line["fields"], "+routes[worker-1] +tags.password");
        assert_eq!(line["cause"], "add routes for worker-1");
        assert!(!line.to_string().contains("hunter2"), "{line}");
    }
}
