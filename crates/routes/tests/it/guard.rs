//! The guard against writes that a faulty planner might make.

use azure_ccm_arm::network::RouteTable;
use azure_ccm_routes::table::{
    ClusterState, DeletedNode, Route,
    guard::{self, Refusal},
};
use serde_json::{Value, json};

use crate::{net, plan::node, writer::table};

fn document(routes: &[Route]) -> Value {
    let to_json = |route: &Route| {
        let properties = json!({
            "addressPrefix": route.prefix.map_or("Storage".into(), |prefix| prefix.to_string()),
            "nextHopType": if route.next_hop.is_some() { "VirtualAppliance" } else { "None" },
            "nextHopIpAddress": route.next_hop,
        });
        json!({"name": route.name, "properties": properties})
    };
    let routes: Value = routes.iter().map(to_json).collect();
    json!({"tags": {"owner": "network"}, "properties": {"disableBgpRoutePropagation": true, "routes": routes}})
}

fn check_documents(before: &Value, after: &Value, cluster: &ClusterState) -> Result<(), Refusal> {
    let parse = |document: &Value| serde_json::from_str::<RouteTable>(&document.to_string()).unwrap();
    let mut table = table();
    table.cluster = "10.0.0.0/8,fd00::/16".parse().unwrap();
    guard::check(&parse(before), &parse(after), &table, cluster)
}

pub(crate) fn check(before: &[Route], after: &[Route], cluster: &ClusterState) -> Result<(), Refusal> {
    check_documents(&document(before), &document(after), cluster)
}

/// What the guard says to one edit of a table that has a route of each kind.
fn verdict(edit: impl FnOnce(&mut Value)) -> Result<(), Refusal> {
    let routes = [
        ("n1____102441024", "10.244.1.0/24", "10.0.0.4"),
        ("deleted____102442024", "10.244.2.0/24", "10.0.0.5"),
        ("unregistered____102443024", "10.244.3.0/24", "10.0.0.6"),
        ("firewall", "0.0.0.0/0", "10.1.0.4"),
    ];
    let before = document(&routes.map(|(name, prefix, hop)| Route::new(name, Some(net(prefix)), hop.parse().ok())));
    let cluster = ClusterState {
        nodes: [node("n1", "10.244.1.0/24", "10.0.0.4")].into(),
        deleted_nodes: vec![DeletedNode { name: "deleted".into(), ranges: vec![net("10.244.2.0/24")] }],
        ..ClusterState::default()
    };
    let mut after = before.clone();
    edit(&mut after);
    check_documents(&before, &after, &cluster)
}

fn removing(position: usize) -> Result<(), Refusal> {
    verdict(|table| drop(table["properties"]["routes"].as_array_mut().unwrap().remove(position)))
}

fn redirecting(position: usize) -> Result<(), Refusal> {
    verdict(|table| table["properties"]["routes"][position]["properties"]["nextHopIpAddress"] = "10.0.0.99".into())
}

#[test]
fn only_the_route_of_a_deleted_node_may_be_removed() {
    assert_eq!(removing(0), Err(Refusal::CutsOffNode("n1____102441024".into())));
    assert_eq!(removing(1), Ok(()));
    assert_eq!(removing(2), Err(Refusal::NoEvidence("unregistered____102443024".into())));
    assert_eq!(removing(3), Err(Refusal::ChangesForeignRoute("firewall".into())));
}

#[test]
fn no_route_may_be_sent_to_an_address_that_is_not_its_nodes() {
    assert_eq!(redirecting(0), Err(Refusal::CutsOffNode("n1____102441024".into())));
    assert_eq!(redirecting(1), Err(Refusal::AddsUnwantedRoute("deleted____102442024".into())));
    assert_eq!(redirecting(2), Err(Refusal::NoEvidence("unregistered____102443024".into())));
    assert_eq!(redirecting(3), Err(Refusal::ChangesForeignRoute("firewall".into())));
}

#[test]
fn the_tables_own_settings_and_tags_may_not_change() {
    assert_eq!(
        verdict(|table| table["properties"]["disableBgpRoutePropagation"] = false.into()),
        Err(Refusal::ChangesTable)
    );
    assert_eq!(verdict(|table| table["tags"] = json!({})), Err(Refusal::ChangesTable));
}
