use std::process::Command;

use azure_ccm_arm_fidelity::{
    recording::Recording,
    replay::{Report, Verdict, replay},
};
use serde_json::{Value, json};

const GROUP: &str = "/subscriptions/s/resourceGroups/g/providers";
const OPERATION: &str = "https://arm.example/subscriptions/s/providers/Microsoft.Network/locations/west/operations/1";

fn id(path: &str) -> String {
    format!("{GROUP}/Microsoft.Network/{path}")
}

fn exchange(method: &str, path: &str, request: Value, status: u16, response: Value) -> Value {
    let url = format!("{path}?api-version=2025-05-01");
    json!({"method": method, "url": url, "request": request, "status": status, "response": response})
}

fn read(path: &str, response: Value) -> Value {
    exchange("GET", path, Value::Null, 200, response)
}

fn refusal(method: &str, path: &str, request: Value, status: u16, code: &str) -> Value {
    exchange(method, path, request, status, json!({"error": {"code": code}}))
}

fn public_ip(etag: &str, state: &str) -> Value {
    let mut properties = json!({
        "provisioningState": state,
        "publicIPAddressVersion": "IPv4",
        "publicIPAllocationMethod": "Static",
        "fieldOfTheFuture": 7,
    });
    if state == "Succeeded" {
        properties["ipAddress"] = "203.0.113.9".into();
    }
    json!({"id": id("publicIPAddresses/ip"), "name": "ip", "etag": etag, "location": "west", "sku": {"name": "Standard"}, "properties": properties})
}

/// A public IP is missing, made, polled twice, read twice, written with a stale ETag, and written again.
fn life_of_a_public_ip() -> Vec<Value> {
    let path = id("publicIPAddresses/ip");
    let body =
        json!({"location": "west", "sku": {"name": "Standard"}, "properties": {"publicIPAllocationMethod": "static"}});
    let mut creation = exchange("PUT", &path, body.clone(), 201, public_ip("a", "Updating"));
    creation["headers"] = json!({"Azure-AsyncOperation": OPERATION, "Retry-After": "1"});
    let mut early_poll = read(OPERATION, json!({"status": "InProgress"}));
    early_poll["headers"] = json!({"Retry-After": "2"});
    let mut stale = refusal("PUT", &path, body.clone(), 412, "PreconditionFailed");
    stale["request_headers"] = json!({"If-Match": "a"});
    let mut update = exchange("PUT", &path, body, 200, public_ip("c", "Succeeded"));
    update["headers"] = json!({"Azure-AsyncOperation": OPERATION});
    vec![
        refusal("GET", &path, Value::Null, 404, "ResourceNotFound"),
        creation,
        early_poll,
        read(OPERATION, json!({"status": "Succeeded"})),
        read(&path, public_ip("b", "Succeeded")),
        read(&path, public_ip("b", "Succeeded")),
        stale,
        update,
    ]
}

async fn replayed(exchanges: Vec<Value>) -> Report {
    let exchanges =
        (1..).zip(exchanges.into_iter().map(|exchange| serde_json::from_value(exchange).unwrap())).collect();
    replay(&[Recording { name: "made-up.jsonl".into(), exchanges }]).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn what_the_simulator_works_out_itself_agrees_without_being_seeded() {
    let report = replayed(life_of_a_public_ip()).await;
    let verdicts: Vec<_> = report.entries.iter().map(|entry| &entry.verdict).collect();
    assert_eq!(*verdicts[0], Verdict::Agreed { seeded: true });
    assert_eq!(verdicts[1..], [&Verdict::Agreed { seeded: false }; 7], "{report}");
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_difference_is_found_on_its_line() {
    let cases = [
        (1, "/response/error/code", json!("Gone"), "Azure 404 Gone, arm-sim 404 ResourceNotFound"),
        (2, "/status", json!(200), "status: Azure 200, arm-sim 201"),
        (2, "/headers", json!({"Retry-After": "1"}), "Azure-AsyncOperation: Azure does not send it"),
        (2, "/headers/Retry-After", json!("30"), "Retry-After: Azure 30, arm-sim 1"),
        (2, "/response/properties/publicIPAllocationMethod", json!("static"), "Azure has \"static\""),
        (2, "/response/properties/publicIPAddressVersion", Value::Null, "Azure has none"),
        (5, "/response/sku/name", json!("Basic"), ".sku.name"),
        (5, "/response/properties/ipAddress", Value::Null, ".ipAddress: Azure has none"),
        (5, "/response/properties/ipAddress", json!(17), "the model cannot read the answer"),
        (6, "/response/properties/ipAddress", json!("203.0.113.10"), ".ipAddress"),
        (7, "/request_headers", json!({"If-Match": "b"}), "Azure 412 PreconditionFailed, arm-sim 200"),
        (8, "/response/properties/ipAddress", json!("203.0.113.10"), ".ipAddress"),
    ];
    for (line, pointer, value, complaint) in cases {
        let mut exchanges = life_of_a_public_ip();
        *exchanges[line - 1].pointer_mut(pointer).unwrap() = value;
        let report = replayed(exchanges).await;
        let entry = report.entries[line - 1].to_string();
        assert!(entry.contains("differs") && entry.contains(complaint), "{pointer} on line {line}: {entry}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_resource_that_vanishes_right_after_its_write_differs() {
    let mut exchanges = life_of_a_public_ip();
    exchanges[4] = exchanges[0].clone();
    assert!(replayed(exchanges).await.entries[4].to_string().contains("Azure 404 ResourceNotFound, arm-sim 200"));
}

#[tokio::test(start_paused = true)]
async fn a_field_that_no_model_reads_and_a_change_by_someone_else_are_no_differences() {
    let mut exchanges = life_of_a_public_ip();
    exchanges[4]["response"]["properties"]["fieldOfTheFuture"] = 8.into();
    exchanges[5]["response"]["etag"] = "changed-by-a-template".into();
    exchanges[5]["response"]["tags"] = json!({"by": "template"});
    let report = replayed(exchanges).await;
    assert_eq!(report.differing(), 0, "{report}");
    assert_eq!(report.entries[5].verdict, Verdict::Agreed { seeded: true });
}

#[tokio::test(start_paused = true)]
async fn a_list_of_users_differs_if_it_lacks_a_user_that_the_recording_has_shown() {
    let document = |path: &str, mut properties: Value| {
        properties["provisioningState"] = "Succeeded".into();
        read(path, json!({"id": path, "etag": "a", "name": path.rsplit('/').next(), "properties": properties}))
    };
    let subnet = id("virtualNetworks/vnet/subnets/nodes");
    let table = id("routeTables/table");
    let nic = id("networkInterfaces/nic");
    let configuration = format!("{nic}/ipConfigurations/one");
    let configurations = json!([{"id": configuration, "name": "one", "properties": {"subnet": {"id": subnet}}}]);
    let cases = [
        (document(&nic, json!({"ipConfigurations": configurations})), &configuration, &subnet, "ipConfigurations"),
        (document(&subnet, json!({"routeTable": {"id": table}})), &subnet, &table, "subnets"),
    ];
    for (user, user_id, used, field) in cases {
        let unseen = json!({"id": format!("{user_id}-unseen").replace("/nic/", "/other/")});
        let complete = document(used, json!({field: [{"id": user_id.to_uppercase()}, unseen]}));
        let report = replayed(vec![user.clone(), complete]).await;
        assert_eq!((report.agreed(), report.differing()), (2, 0), "{report}");

        let report = replayed(vec![user, document(used, json!({field: [unseen]}))]).await;
        let entry = report.entries[1].to_string();
        assert!(entry.contains(field) && entry.contains("Azure has none"), "{entry}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_put_that_loses_nic_members_differs() {
    let path = id("loadBalancers/lb");
    let load_balancer = |etag: &str, members: Value| {
        let properties = json!({"provisioningState": "Succeeded", "backendIPConfigurations": members});
        let pool = json!({"id": format!("{path}/backendAddressPools/pool"), "name": "pool", "etag": etag, "properties": properties});
        let properties = json!({"provisioningState": "Succeeded", "backendAddressPools": [pool]});
        json!({"id": path, "name": "lb", "etag": etag, "location": "west", "sku": {"name": "Standard"}, "properties": properties})
    };
    let members = json!([{"id": id("networkInterfaces/nic/ipConfigurations/one")}]);
    let body = json!({"location": "west", "sku": {"name": "Standard"}, "properties": {"backendAddressPools": [{"name": "pool"}]}});
    for (after, differing) in [(members.clone(), 0), (json!([]), 1)] {
        let mut write = exchange("PUT", &path, body.clone(), 200, load_balancer("b", after));
        write["headers"] = json!({"Azure-AsyncOperation": OPERATION});
        let report = replayed(vec![read(&path, load_balancer("a", members.clone())), write]).await;
        assert_eq!((report.agreed(), report.differing()), (2 - differing, differing), "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_collision_is_seeded_and_each_skip_has_its_reason() {
    let table = id("routeTables/table");
    let mut collision = refusal("PUT", &table, json!({"location": "west"}), 429, "RetryableError");
    collision["response"]["error"]["details"] = json!([{"code": "RetryableErrorDueToAnotherOperation"}]);
    let report = replayed(vec![
        collision,
        read(&id("dnsZones/zone"), json!({})),
        refusal("GET", &table, Value::Null, 429, "SubscriptionRequestsThrottled"),
        refusal("GET", &table, Value::Null, 503, "ServerBusy"),
        read(OPERATION, json!({"status": "Succeeded"})),
    ])
    .await;
    assert_eq!((report.agreed(), report.differing(), report.skipped()), (1, 0, 4), "{report}");
    for reason in
        ["not used: GET dnszones/*", "a request limit", "a fault within Azure", "a write that the recording lacks"]
    {
        assert!(report.to_string().contains(reason), "{report}");
    }
}

/// Whatever is wrong with a part of an exchange, the replay gives a verdict.
#[tokio::test(start_paused = true)]
async fn a_body_of_any_structure_gets_a_verdict() {
    for pointer in
        ["/request", "/request/properties", "/response", "/response/properties", "/response/id", "/response/tags"]
    {
        for value in [json!("text"), json!([1]), json!(3), Value::Null, json!({})] {
            for line in [1, 4] {
                let mut exchanges = life_of_a_public_ip();
                if let Some(part) = exchanges[line].pointer_mut(pointer) {
                    *part = value.clone();
                }
                assert_eq!(replayed(exchanges).await.entries.len(), 8);
            }
        }
    }
}

/// The exit code and all output of the program, on a folder with this one file.
fn run_on(file: &str, content: &str) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(file), content).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_replay")).arg(folder.path()).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_program_prints_counts_and_names_bad_input() {
    let good: String = life_of_a_public_ip().iter().map(|exchange| format!("{exchange}\n")).collect();
    let cases = [
        (
            "a.jsonl",
            good.clone(),
            0,
            "8 exchanges: 8 agreed (1 of them seeded from their own answer), 0 differing, 0 skipped",
        ),
        ("a.jsonl", good.replace("201", "200"), 1, "a.jsonl:2 PUT publicipaddresses/*: differs"),
        ("a.jsonl", good.clone() + "\n{\"method\": \"GET\"}", 2, "a.jsonl:10 is not an exchange: missing field `url`"),
        ("a.jsonl", good.replace("PUT", "put"), 2, "a.jsonl:2 is not an exchange: the method \"put\""),
        ("a.yaml", good, 2, "has no .jsonl file with an exchange"),
    ];
    for (file, content, expected_code, expected_text) in cases {
        let (code, output) = run_on(file, &content);
        assert!(code == Some(expected_code) && output.contains(expected_text), "{code:?}: {output}");
    }
}
