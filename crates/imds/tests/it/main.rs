//! The client against a scripted service on loopback.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use azure_ccm_imds::{Client, Endpoint, Error, EventKind, Instance, ScheduledEvent};
use serde_json::{Value, json};

fn document() -> Value {
    json!({
        "compute": {
            "resourceId": "/subscriptions/s/resourceGroups/My-RG/providers/Microsoft.Compute/virtualMachines/vm-1",
            "name": "vm-1", "osProfile": {"computerName": "WINWORK01"}, "vmSize": "Standard_D4s_v5",
            "location": "EastUS", "zone": "", "platformFaultDomain": "2", "platformSubFaultDomain": null,
            "tagsList": [{"name": "team", "value": "a"}], "somethingNew": {},
        },
        "network": {"interface": [{
            "ipv4": {"ipAddress": [{"privateIpAddress": "10.0.0.4", "publicIpAddress": ""}, {"privateIpAddress": "10.0.0.5"}]},
            "ipv6": {"ipAddress": [{"privateIpAddress": "fd00::4"}]},
        }, {"ipv4": {"ipAddress": [{"privateIpAddress": "10.9.0.4"}]}}]},
    })
}

async fn read(instance: Value, balancer: (StatusCode, Value)) -> Result<Instance, Error> {
    read_with_version("api-version=", instance, balancer).await
}

/// The service answers 400 to a query that lacks `version`.
async fn read_with_version(
    version: &'static str,
    instance: Value,
    balancer: (StatusCode, Value),
) -> Result<Instance, Error> {
    let answer = move |uri: Uri, headers: HeaderMap| async move {
        let well_formed = headers.get("metadata").is_some_and(|value| value == "true")
            && uri.query().is_some_and(|query| query.contains(version));
        match uri.path() {
            "/metadata/instance" if well_formed => (StatusCode::OK, instance.to_string()),
            "/metadata/loadbalancer" if well_formed => (balancer.0, balancer.1.to_string()),
            _ => (StatusCode::BAD_REQUEST, String::new()),
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    Client::new(endpoint)?.instance(Duration::ZERO).await
}

fn no_balancer() -> (StatusCode, Value) {
    (StatusCode::NOT_FOUND, json!({"error": "No load balancer metadata is found."}))
}

fn addresses(instance: &Instance) -> Vec<String> {
    let all = instance.addresses.iter().flat_map(|address| [Some(address.private), address.public]);
    all.flatten().map(|address| address.to_string()).collect()
}

#[tokio::test]
async fn reads_the_first_address_of_each_family_on_the_first_nic() {
    let instance = read(document(), no_balancer()).await.unwrap();
    assert_eq!(addresses(&instance), ["10.0.0.4", "fd00::4"]);
    assert!(instance.public_addresses_known);
    assert_eq!((instance.zone, instance.fault_domain, instance.sub_fault_domain), (None, Some(2), None));
    assert_eq!(instance.computer_name.as_deref(), Some("WINWORK01"));
}

#[tokio::test]
async fn reads_azure_stack_hubs_older_version() {
    let instance = read_with_version("api-version=2021-05-01", document(), no_balancer()).await.unwrap();
    assert_eq!(addresses(&instance), ["10.0.0.4", "fd00::4"]);
}

#[tokio::test]
async fn matches_the_balancers_public_addresses_by_private_address() {
    let listed = json!({"loadbalancer": {"publicIpAddresses": [
        {"frontendIpAddress": "203.0.113.5", "privateIpAddress": "10.0.0.5"},
        {"frontendIpAddress": "203.0.113.4", "privateIpAddress": "10.0.0.4"},
        {"frontendIpAddress": "[2001:db8::4]", "privateIpAddress": "[fd00::4]"},
    ]}});
    let instance = read(document(), (StatusCode::OK, listed)).await.unwrap();
    assert_eq!(addresses(&instance), ["10.0.0.4", "203.0.113.4", "fd00::4", "2001:db8::4"]);
}

#[tokio::test]
async fn a_throttled_balancer_document_leaves_public_addresses_unknown() {
    let instance = read(document(), (StatusCode::TOO_MANY_REQUESTS, json!({}))).await.unwrap();
    assert!(!instance.public_addresses_known);
}

#[tokio::test]
async fn a_partial_document_is_an_error() {
    let first_address = "/network/interface/0/ipv4/ipAddress/0/privateIpAddress";
    for (field, value) in [
        ("/compute", json!(null)),
        ("/compute/resourceId", json!("")),
        ("/compute/vmSize", json!("")),
        ("/compute/location", json!(null)),
        ("/network", json!({})),
        ("/network/interface/0", json!({"macAddress": "000D3AF806EC"})),
        (first_address, json!("")),
        (first_address, json!("0.0.0.0")),
        (first_address, json!("soon")),
    ] {
        let mut partial = document();
        *partial.pointer_mut(field).unwrap() = value;
        assert!(matches!(read(partial, no_balancer()).await, Err(Error::Partial(_))), "{field}");
    }
}

#[tokio::test]
async fn a_vm_outside_uniform_sets_may_have_no_fault_domain() {
    let mut document = document();
    document["compute"]["platformFaultDomain"] = "".into();
    assert_eq!(read(document.clone(), no_balancer()).await.unwrap().fault_domain, Some(0));
    document["compute"]["resourceId"] =
        "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachineScaleSets/set/virtualMachines/0"
            .into();
    assert!(matches!(read(document, no_balancer()).await, Err(Error::Partial(_))));
}

fn events(event: Value) -> Result<Vec<ScheduledEvent>, Error> {
    ScheduledEvent::parse_all(json!({"DocumentIncarnation": 2, "Events": [event]}).to_string().as_bytes())
}

fn reboot() -> Value {
    json!({
        "EventId": "id", "EventType": "Reboot", "ResourceType": "VirtualMachine", "Resources": ["Set_10"],
        "EventStatus": "Scheduled", "NotBefore": "Thu, 01 Jan 1970 00:15:00 GMT", "EventSource": "User", "DurationInSeconds": -1,
    })
}

#[test]
fn an_event_affects_only_the_vms_that_it_names_in_full() {
    let event = events(reboot()).unwrap().remove(0);
    assert_eq!(event.kind, EventKind::Reboot);
    assert_eq!(event.not_before, Some(std::time::UNIX_EPOCH + Duration::from_mins(15)));
    assert!(event.is_user_initiated);
    assert!(event.affects("set_10"));
    assert!(!event.affects("set_1"));
}

#[test]
fn an_unreadable_answer_is_not_an_empty_one() {
    for answer in ["", "{}", "null", "<html>", r#"{"Events": null}"#, r#"{"Events": [{}]}"#] {
        assert!(ScheduledEvent::parse_all(answer.as_bytes()).is_err(), "{answer}");
    }
    let mut event = reboot();
    event["NotBefore"] = "soon".into();
    assert!(events(event.clone()).is_err());
    event["EventType"] = "Preempt".into();
    assert_eq!(events(event).unwrap()[0].not_before, None);
}

#[tokio::test]
async fn other_documents_are_errors() {
    assert!(matches!(read(json!("<html>"), no_balancer()).await, Err(Error::Malformed(_))));
    assert!(matches!(read(json!("x".repeat(2 << 20)), no_balancer()).await, Err(Error::TooLarge)));
}

#[test]
fn an_endpoint_is_a_plain_http_origin() {
    assert_eq!("http://[::1]:8080/".parse::<Endpoint>().unwrap().to_string(), "http://[::1]:8080");
    for text in ["", "127.0.0.1", "https://127.0.0.1", "http://127.0.0.1/metadata", "http://a:b@127.0.0.1"] {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}
