//! The simulator must refuse what Azure refuses, or the tests that stand on it show nothing.
#![allow(clippy::unwrap_used)]

mod compute;
mod faults;
mod network;
mod operations;
mod rate_limits;
mod role;
mod rotation;

use azure_ccm_arm_sim::{Sim, URL, json::text, network_id};
use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Value, json};
use tower::ServiceExt;

/// `target` is a link from an answer, or a path with or without a query.
async fn send_with(sim: &Sim, method: &str, target: &str, headers: &[(&str, &str)], body: &Value) -> Response<Value> {
    let sign_in = Request::get(format!("{URL}/msi/token?resource=arm")).header("metadata", "true");
    let token = sim.answer_now(&sign_in.body(Bytes::new()).unwrap(), |_| None).1.unwrap();
    let token: Value = serde_json::from_slice(token.body()).unwrap();
    let mut url = url::Url::parse(URL).unwrap().join(target).unwrap();
    if !target.contains("api-version") {
        url.query_pairs_mut().append_pair("api-version", "2025-05-01");
    }
    let mut request = Request::builder().method(method).uri(url.as_str());
    request = request.header("authorization", format!("Bearer {}", text(&token["access_token"])));
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    let response = sim.clone().oneshot(request.body(body.to_string().into()).unwrap()).await.unwrap();
    response.map(|body| serde_json::from_slice(&body).unwrap_or_default())
}

async fn send(sim: &Sim, method: &str, target: &str, body: &Value) -> Response<Value> {
    send_with(sim, method, target, &[], body).await
}

async fn get(sim: &Sim, target: &str) -> Response<Value> {
    send(sim, "GET", target, &Value::Null).await
}

/// Sends a PUT, and ends its operation.
async fn put(sim: &Sim, id: &str, body: &Value) -> Response<Value> {
    let answer = send(sim, "PUT", id, body).await;
    sim.finish_operations_on(id);
    answer
}

/// The code of an answer's error; empty if the answer is no refusal.
fn code(answer: &Response<Value>) -> &str {
    text(&answer.body()["error"]["code"])
}

fn header<'a>(answer: &'a Response<Value>, name: &str) -> &'a str {
    answer.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

fn bare() -> Value {
    json!({"location": "eastus"})
}

fn load_balancer(frontend: Value) -> Value {
    let properties = json!({
        "frontendIPConfigurations": [{"name": "front", "properties": frontend}],
        "backendAddressPools": [{"name": "pool"}],
    });
    json!({"location": "eastus", "sku": {"name": "Standard"}, "properties": properties})
}

fn internal_load_balancer() -> Value {
    load_balancer(json!({"subnet": {"id": network_id("virtualNetworks", "vnet/subnets/ingress")}}))
}

/// The body of a load balancer on a public IP of this name, which is made.
fn public_load_balancer(sim: &Sim, ip_name: &str) -> Value {
    let ip = network_id("publicIPAddresses", ip_name);
    sim.put(&ip, json!({"sku": {"name": "Standard"}}));
    load_balancer(json!({"publicIPAddress": {"id": ip}}))
}

fn pool_id(load_balancer: &str) -> String {
    network_id("loadBalancers", &format!("{load_balancer}/backendAddressPools/pool"))
}
