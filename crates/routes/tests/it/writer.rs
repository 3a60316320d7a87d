use azure_ccm_arm::{Client, Cloud, Credential, ManagedIdentity, MetadataSource, Settings, Transport};
use azure_ccm_arm_sim::{Fault, LOCATION, Sim, URL, network_id};
use azure_ccm_routes::table::{NodeRoutes, Nodes, Table, Writer};
use serde_json::{Value, json};

use crate::net;

fn start() -> (Sim, Writer) {
    let sim = Sim::new();
    let credential = Credential::Managed(ManagedIdentity::System, MetadataSource::Instance(URL.into()));
    let settings = Settings::new(
        Cloud::Described { url: URL.into(), name: None },
        credential,
        Transport::from_service(sim.clone()),
    );
    let table = Table::new(id().parse().unwrap(), LOCATION.into(), "10.244.0.0/16".parse().unwrap());
    (sim, Writer::new(Client::new(settings), table))
}

fn id() -> String {
    network_id("routeTables", "routes")
}

fn nodes(count: u8) -> Nodes {
    let node = |n| NodeRoutes::new(vec![net(&format!("10.244.{n}.0/24"))], Some(vec![[10, 0, 0, n].into()]));
    (0..count).map(|n| (format!("n{n:03}"), node(n))).collect()
}

fn routes(sim: &Sim) -> Vec<Value> {
    sim.get(&id())["properties"]["routes"].as_array().cloned().unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn a_missing_table_is_made_in_one_write_and_a_settled_one_is_not_written() {
    let (sim, mut writer) = start();
    sim.remove(&id());
    for _ in 0..2 {
        assert!(writer.sync(&nodes(200)).await.unwrap().unrouted.is_empty());
        writer.forget();
    }
    assert_eq!((routes(&sim).len(), sim.calls().iter().filter(|call| call.is_write()).count()), (200, 1));
}

#[tokio::test(start_paused = true)]
async fn a_route_added_after_our_read_survives_our_write() {
    let (sim, mut writer) = start();
    writer.sync(&nodes(1)).await.unwrap();
    let properties = json!({"addressPrefix": "0.0.0.0/0", "hasBgpOverride": true, "provisioningState": "Succeeded"});
    let theirs = json!({"name": "firewall", "properties": properties});
    sim.edit(&id(), |table| table["properties"]["routes"].as_array_mut().unwrap().push(theirs.clone()));
    writer.sync(&nodes(2)).await.unwrap();
    assert_eq!((routes(&sim).len(), &routes(&sim)[1]["properties"]), (3, &theirs["properties"]));
}

#[tokio::test(start_paused = true)]
async fn a_full_table_routes_the_nodes_that_fit_and_is_not_tried_again() {
    let (sim, mut writer) = start();
    sim.configure(|knobs| knobs.max_routes = 77);
    let synced = writer.sync(&nodes(100)).await.unwrap();
    assert_eq!((routes(&sim).len(), synced.unrouted.len()), (77, 23));
    assert!(synced.unrouted.values().all(|obstacle| obstacle.to_string().contains("RouteCountLimitReached")));

    sim.take_calls();
    writer.sync(&nodes(101)).await.unwrap();
    assert!(sim.calls().is_empty());
    let mut fewer = nodes(100);
    fewer.remove("n000");
    assert_eq!(writer.sync(&fewer).await.unwrap().unrouted.len(), 22);
}

#[tokio::test(start_paused = true)]
async fn one_refused_route_holds_up_no_other() {
    let (sim, mut writer) = start();
    sim.inject(|call| call.body.to_string().contains("n013").then(|| Fault::code(400, "InvalidNextHop")));
    let synced = writer.sync(&nodes(40)).await.unwrap();
    assert_eq!((routes(&sim).len(), synced.unrouted.into_keys().collect::<String>()), (39, "n013".into()));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_believed_briefly_at_first_and_then_for_longer() {
    let (sim, mut writer) = start();
    sim.inject(|call| call.is_write().then(|| Fault::code(400, "BadRequest")));
    let mut waits = Vec::new();
    for _ in 0..8 {
        assert_eq!(writer.sync(&nodes(1)).await.unwrap().unrouted.len(), 1);
        let wait = writer.retries_at().unwrap() - tokio::time::Instant::now();
        waits.push(wait.as_secs());
        tokio::time::sleep(wait).await;
    }
    assert_eq!(waits, [30, 60, 120, 240, 480, 960, 1800, 1800]);
    sim.heal();
    assert!(writer.sync(&nodes(1)).await.unwrap().unrouted.is_empty() && writer.retries_at().is_none());
}
