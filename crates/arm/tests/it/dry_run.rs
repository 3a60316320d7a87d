//! A dry run sends no write, and reads as if it had.

use azure_ccm_arm::{Client, DryRun, Kind, Precondition, diff::changed_fields};
use azure_ccm_arm_sim::{Sim, network_id};
use serde_json::{Value, json};

use crate::{id, normal, settings, table};

fn start() -> (Sim, Client, DryRun) {
    let sim = Sim::new();
    let dry_run = DryRun::default();
    let mut settings = settings(&sim);
    settings.dry_run = Some(dry_run.clone());
    (sim, Client::new(settings), dry_run)
}

#[tokio::test(start_paused = true)]
async fn reads_and_lists_show_what_would_be_made_and_deleted() {
    let (sim, client, _) = start();
    let [kept, old, new] = ["kept", "old", "new"].map(|name| id(&network_id("publicIPAddresses", name)));
    sim.put(kept.as_str(), json!({}));
    sim.put(old.as_str(), json!({}));
    client.put(&new, &json!({}), Precondition::Absent, &normal()).await.unwrap().finish().await.unwrap();
    client.delete(&old, Precondition::None, &normal()).await.unwrap().finish().await.unwrap();

    let made: Value = client.get(&new, &normal()).await.unwrap();
    assert!(DryRun::is_stand_in(made["properties"]["ipAddress"].as_str().unwrap().parse().unwrap()));
    assert_eq!(client.find::<Value>(&old, &normal()).await.unwrap(), None);
    let collection = table().group().unwrap().collection(Kind::PublicIPAddress);
    let names = client.list(collection, &normal(), |ip: Value| Some(ip["name"].clone())).await.unwrap();
    assert_eq!(names, ["kept", "new"]);
    assert!(sim.calls().iter().all(|call| !call.is_write()));
}

#[tokio::test(start_paused = true)]
async fn nic_members_that_a_put_leaves_out_stay() {
    let (sim, client, dry_run) = start();
    let load_balancer = id(&network_id("loadBalancers", "kubernetes"));
    let with_pool =
        |pool: Value| json!({"properties": {"backendAddressPools": [{"name": "nodes", "properties": pool}]}});
    let stored = with_pool(json!({"backendIPConfigurations": [{"id": "nic"}]})).to_string();
    sim.inject(move |_| Some(azure_ccm_arm_sim::Fault::Raw(200, Vec::new(), stored.clone())));
    drop(client.put(&load_balancer, &with_pool(json!({})), Precondition::None, &normal()).await.unwrap());

    let change = dry_run.changes().remove(&load_balancer).unwrap();
    assert_eq!(changed_fields(&change.before.unwrap(), &change.after.unwrap()), []);
}
