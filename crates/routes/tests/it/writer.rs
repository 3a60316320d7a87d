use std::time::Duration;

use azure_ccm_arm::{Client, Cloud, Credential, ManagedIdentity, MetadataSource, Settings, Tagging, Transport};
use azure_ccm_arm_sim::{Call, Fault, LOCATION, Sim, URL, network_id};
use azure_ccm_routes::table::{ClusterState, DeletedNode, NodeRoutes, SyncError, Table, Writer};
use serde_json::{Value, json};

use crate::net;

pub(crate) fn client(sim: &Sim) -> Client {
    let credential = Credential::Managed(ManagedIdentity::System, MetadataSource::Instance(URL.into()));
    let cloud = Cloud::Described { url: URL.into(), name: None };
    Client::new(Settings::new(cloud, credential, Transport::from_service(sim.clone())))
}

pub(crate) fn subnet() -> String {
    format!("{}/subnets/nodes", network_id("virtualNetworks", "vnet"))
}

pub(crate) fn table() -> Table {
    let mut table = Table::new(id().parse().unwrap(), LOCATION.into(), "10.244.0.0/16".parse().unwrap());
    table.subnet = Some(subnet().parse().unwrap());
    table
}

fn start() -> (Sim, Writer) {
    let sim = Sim::new();
    let writer = Writer::new(client(&sim), table());
    (sim, writer)
}

/// A writer that wants the tag `team=shop`, and no others.
fn tagging_writer(sim: &Sim) -> Writer {
    let mut table = table();
    table.tagging = Tagging::new([("team".into(), "shop".into())], vec!["hidden-".into()]);
    Writer::new(client(sim), table)
}

fn writes(sim: &Sim) -> usize {
    sim.calls().iter().filter(|call| call.is_write()).count()
}

fn add_firewall_route(sim: &Sim) -> Value {
    let properties = json!({"addressPrefix": "0.0.0.0/0", "nextHopType": "VirtualNetworkGateway", "unknownToUs": true});
    let mut all = routes(sim);
    all.push(json!({"name": "firewall", "properties": properties}));
    sim.edit(&id(), |table| table["properties"]["routes"] = all.into());
    properties
}

/// Has Azure answer 404 to this many GETs of the table, which exists.
fn answer_false_404s(sim: &Sim, mut count: u32) {
    sim.inject(move |call| {
        if call.kind() != "GET routetables/*" || count == 0 {
            return None;
        }
        count -= 1;
        Some(Fault::code(404, "ResourceNotFound"))
    });
}

pub(crate) fn id() -> String {
    network_id("routeTables", "routes")
}

fn nodes(count: u8) -> ClusterState {
    let node = |n| NodeRoutes::new(vec![net(&format!("10.244.{n}.0/24"))], Some(vec![[10, 0, 0, n].into()]));
    ClusterState { nodes: (0..count).map(|n| (format!("n{n:03}"), node(n))).collect(), ..ClusterState::default() }
}

pub(crate) fn routes(sim: &Sim) -> Vec<Value> {
    sim.get(&id())["properties"]["routes"].as_array().cloned().unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn a_missing_table_is_made_in_one_write_and_a_settled_one_is_not_written() {
    let (sim, mut writer) = start();
    sim.remove(&id());
    for _ in 0..2 {
        assert!(writer.sync(&nodes(200)).await.unwrap().unrouted.is_empty());
        writer.invalidate();
    }
    assert_eq!(routes(&sim).len(), 200);
    assert_eq!(writes(&sim), 1);
    assert!(sim.calls().iter().all(|call| !call.headers.contains_key("if-none-match")));
}

#[tokio::test(start_paused = true)]
async fn a_route_added_after_our_read_survives_our_write() {
    let (sim, mut writer) = start();
    writer.sync(&nodes(1)).await.unwrap();
    let theirs = add_firewall_route(&sim);
    writer.sync(&nodes(2)).await.unwrap();
    assert_eq!(routes(&sim).len(), 3);
    for (field, value) in theirs.as_object().unwrap() {
        assert_eq!(routes(&sim)[1]["properties"][field], *value);
    }
}

#[tokio::test(start_paused = true)]
async fn a_table_that_another_writer_contests_gets_one_write_in_each_sync() {
    let collides: fn(&Call) -> Fault = |_| Fault::code(412, "PreconditionFailed");
    let is_undone: fn(&Call) -> Fault = |call| Fault::Raw(200, Vec::new(), call.body.to_string());
    for answer in [collides, is_undone] {
        let (sim, mut writer) = start();
        writer.sync(&nodes(1)).await.unwrap();
        sim.inject(move |call| call.is_write().then(|| answer(call)));
        assert!(writer.sync(&nodes(2)).await.is_err());
        sim.take_calls();
        assert!(writer.sync(&nodes(2)).await.is_err());
        assert_eq!((writes(&sim), writer.unwritten().len()), (1, 1));

        sim.heal();
        writer.sync(&nodes(2)).await.unwrap();
        add_firewall_route(&sim);
        writer.sync(&nodes(3)).await.unwrap();
        assert_eq!(routes(&sim).len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn one_false_404_does_not_replace_the_table() {
    let (sim, mut writer) = start();
    add_firewall_route(&sim);
    sim.hide_from_lists(&id(), true);
    answer_false_404s(&sim, 1);
    writer.sync(&nodes(1)).await.unwrap();
    assert_eq!(routes(&sim).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_table_that_is_too_new_for_its_groups_list_is_not_replaced() {
    let (sim, mut writer) = start();
    add_firewall_route(&sim);
    sim.hide_from_lists(&id(), true);
    answer_false_404s(&sim, u32::MAX);
    let list_catches_up = async {
        tokio::time::sleep(Duration::from_secs(20)).await;
        sim.hide_from_lists(&id(), false);
    };
    let cluster = nodes(1);
    let (outcome, ()) = tokio::join!(writer.sync(&cluster), list_catches_up);
    assert!(matches!(outcome, Err(SyncError::TableNotShown)));
    assert_eq!(writes(&sim), 0);
}

#[tokio::test(start_paused = true)]
async fn lasting_404s_do_not_replace_a_table_that_a_list_or_the_subnet_shows() {
    for is_listed in [true, false] {
        let (sim, mut writer) = start();
        if !is_listed {
            sim.hide_from_lists(&id(), true);
            sim.edit(&subnet(), |subnet| subnet["properties"]["routeTable"] = json!({"id": id()}));
        }
        answer_false_404s(&sim, u32::MAX);
        for _ in 0..60 {
            assert!(matches!(writer.sync(&nodes(1)).await, Err(SyncError::TableNotShown)));
        }
        assert_eq!(writes(&sim), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_table_that_has_had_routes_is_created_again_only_after_two_minutes() {
    let (sim, mut writer) = start();
    sim.remove(&id());
    let cluster = ClusterState { has_had_routes: true, ..nodes(1) };
    let started = tokio::time::Instant::now();
    while writer.sync(&cluster).await.is_err() {
        assert!(started.elapsed() < Duration::from_mins(3));
    }
    assert!(started.elapsed() > Duration::from_mins(2));
    assert_eq!(routes(&sim).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn tags_that_a_policy_adds_or_rewrites_are_written_twice_and_then_accepted() {
    for policy in [json!({"team": "shop", "costCentre": "42"}), json!({"team": "platform"})] {
        let sim = Sim::new();
        let mut writer = tagging_writer(&sim);
        for _ in 0..10 {
            assert!(writer.sync(&nodes(1)).await.unwrap().unrouted.is_empty());
            sim.edit(&id(), |table| table["tags"] = policy.clone());
            writer.invalidate();
            writer.sync_tags().await.unwrap();
            sim.edit(&id(), |table| table["tags"] = policy.clone());
        }
        assert!((2..=3).contains(&writes(&sim)), "{} writes", writes(&sim));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tag_that_someone_removes_is_put_back_every_time() {
    let sim = Sim::new();
    let mut writer = tagging_writer(&sim);
    for _ in 0..4 {
        sim.edit(&id(), |table| table["tags"] = json!({}));
        writer.invalidate();
        writer.sync_tags().await.unwrap();
        assert_eq!(sim.get(&id())["tags"], json!({"team": "shop"}));
        writer.sync(&nodes(0)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn tags_that_a_policy_denies_hold_up_no_route() {
    let sim = Sim::new();
    sim.inject(|call| call.body["tags"]["team"].is_string().then(|| Fault::code(403, "RequestDisallowedByPolicy")));
    assert!(tagging_writer(&sim).sync(&nodes(3)).await.unwrap().unrouted.is_empty());
    assert_eq!(routes(&sim).len(), 3);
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
    let (name, node) = fewer.nodes.pop_first().unwrap();
    fewer.deleted_nodes.push(DeletedNode { name, ranges: node.ranges });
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
