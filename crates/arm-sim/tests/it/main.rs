//! The simulator must refuse what Azure refuses, or the tests that stand on it show nothing.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use azure_ccm_arm_sim::{Mode, Sim, URL, network_id};
use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Value, json};
use tower::ServiceExt;

async fn send(sim: &Sim, method: &str, path: &str, header: (&str, &str), body: &Value) -> Response<Value> {
    let sign_in = Request::get(format!("{URL}/msi/token?resource=arm")).header("metadata", "true");
    let token = sim.clone().oneshot(sign_in.body(Bytes::new()).unwrap()).await.unwrap();
    let token: Value = serde_json::from_slice(token.body()).unwrap();
    let request = Request::builder()
        .method(method)
        .uri(format!("{URL}{path}?api-version=1"))
        .header("authorization", format!("Bearer {}", token["access_token"].as_str().unwrap()))
        .header(header.0, header.1);
    let response = sim.clone().oneshot(request.body(body.to_string().into()).unwrap()).await.unwrap();
    response.map(|body| serde_json::from_slice(&body).unwrap_or_default())
}

const PLAIN: (&str, &str) = ("accept", "*/*");

#[tokio::test(start_paused = true)]
async fn one_set_can_be_listed_thirty_times_and_then_ten_a_minute() {
    let sim = Sim::new();
    let list = format!("{}/virtualMachines", sim.add_scale_set("pool", Mode::Uniform));
    for expected in [30, 10] {
        let mut answered = 0;
        while send(&sim, "GET", &list, PLAIN, &Value::Null).await.status() == 200 {
            answered += 1;
        }
        assert_eq!(answered, expected);
        tokio::time::sleep(Duration::from_mins(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_etag_in_a_writes_answer_is_stale_once_the_operation_ends() {
    let sim = Sim::new();
    let (id, table) = (network_id("routeTables", "routes"), json!({"location": "eastus"}));
    let first = send(&sim, "PUT", &id, PLAIN, &table).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(
        send(&sim, "PUT", &id, ("if-match", first.body()["etag"].as_str().unwrap()), &table).await.status(),
        412
    );
    assert_eq!(
        send(&sim, "PUT", &id, ("if-match", sim.get(&id)["etag"].as_str().unwrap()), &table).await.status(),
        200
    );
}

#[tokio::test(start_paused = true)]
async fn an_address_in_use_cannot_be_deleted_or_used_twice() {
    let sim = Sim::new();
    let ip = network_id("publicIPAddresses", "ip");
    sim.put(&ip, json!({"sku": {"name": "Standard"}}));
    let frontends = [json!({"name": "front", "properties": {"publicIPAddress": {"id": ip}}})];
    let balancer = json!({"location": "eastus", "sku": {"name": "Standard"}, "properties": {"frontendIPConfigurations": frontends}});
    assert_eq!(send(&sim, "PUT", &network_id("loadBalancers", "a"), PLAIN, &balancer).await.status(), 201);

    let second = send(&sim, "PUT", &network_id("loadBalancers", "b"), PLAIN, &balancer).await;
    assert_eq!(second.body()["error"]["code"], "PublicIPReferencedByMultipleIPConfigs");
    let deletion = send(&sim, "DELETE", &ip, PLAIN, &Value::Null).await;
    assert_eq!(deletion.body()["error"]["code"], "PublicIPAddressCannotBeDeleted");
}

#[tokio::test(start_paused = true)]
async fn one_write_cannot_give_a_private_address_twice() {
    let subnet = json!({"id": network_id("virtualNetworks", "vnet/subnets/nodes")});
    let pinned = json!({"subnet": subnet, "privateIPAllocationMethod": "Static", "privateIPAddress": "10.0.100.1"});
    let frontends = ["a", "b"].map(|name| json!({"name": name, "properties": pinned}));
    let balancer = json!({"location": "eastus", "sku": {"name": "Standard"}, "properties": {"frontendIPConfigurations": frontends}});
    let answer = send(&Sim::new(), "PUT", &network_id("loadBalancers", "a"), PLAIN, &balancer).await;
    assert_eq!(answer.body()["error"]["code"], "PrivateIPAddressInUse");
}

#[tokio::test(start_paused = true)]
async fn an_early_call_renews_a_penalty() {
    let sim = Sim::new();
    let nsg = network_id("networkSecurityGroups", "nsg");
    sim.exhaust("NetworkRead", Duration::from_secs(10));
    for _ in 0..3 {
        assert_eq!(send(&sim, "GET", &nsg, PLAIN, &Value::Null).await.headers()["retry-after"], "10");
        tokio::time::sleep(Duration::from_secs(8)).await;
    }
}
