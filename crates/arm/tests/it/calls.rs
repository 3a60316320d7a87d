use std::{sync::Arc, time::Duration};

use azure_ccm_arm::{Client, Error, Missing, Precondition, WriteGate, compute::VirtualMachine, network::RouteTable};
use azure_ccm_arm_sim::{Fault, Mode};
use serde_json::{Value, json};

use crate::{id, normal, settings, start, table};

fn raw(status: u16, body: &str) -> Fault {
    Fault::Raw(status, Vec::new(), body.into())
}

#[tokio::test(start_paused = true)]
async fn a_list_follows_every_page() {
    let (sim, client) = start();
    let set = sim.add_scale_set("pool", Mode::Uniform);
    sim.grow(&set, 250);
    let names = client.list(id(&set).join("virtualMachines"), &normal(), |vm: VirtualMachine| Some(vm.name)).await;
    assert_eq!((names.unwrap().len(), sim.calls().len()), (250, 3));
}

#[tokio::test(start_paused = true)]
async fn links_to_other_hosts_get_no_token() {
    let (sim, client) = start();
    let link = "https://elsewhere.invalid/subscriptions/x/next";
    sim.inject(move |_| {
        Some(Fault::Raw(
            200,
            vec![("azure-asyncoperation", link.into())],
            json!({"value": [], "nextLink": link}).to_string(),
        ))
    });
    assert!(matches!(client.list(table().join("routes"), &normal(), Some::<Value>).await, Err(Error::Malformed(_))));
    let operation = client.put(table(), &json!({}), Precondition::None, &normal()).await.unwrap();
    assert!(matches!(operation.finish().await, Err(Error::UnknownOutcome(_))));
    assert_eq!(sim.calls().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn reads_are_retried_and_writes_are_not() {
    for fault in [Fault::code(500, "InternalServerError"), raw(408, ""), raw(502, "<html>"), Fault::Reset] {
        let (sim, client) = start();
        let mut faults = vec![Some(fault.clone()), None, Some(fault.clone()), Some(fault)];
        sim.inject(move |_| faults.pop().flatten());
        assert!(client.get::<Value>(table(), &normal()).await.is_ok());
        let write = client.put(table(), &json!({}), Precondition::None, &normal()).await;
        assert!(matches!(write, Err(Error::UnknownOutcome(_))));
        assert_eq!(sim.calls().len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_known_code_means_missing() {
    for (fault, missing) in [
        (Fault::code(404, "ResourceNotFound"), Some(Missing::Resource)),
        (raw(404, r#"{"code": "notfound"}"#), Some(Missing::Resource)),
        (Fault::code(404, "ResourceGroupNotFound"), Some(Missing::Group)),
        (Fault::code(404, "SubscriptionNotFound"), Some(Missing::Subscription)),
        (Fault::code(400, "ResourceNotFound"), None),
        (raw(404, ""), None),
        (raw(404, "<html>NotFound</html>"), None),
        (raw(200, "not JSON"), None),
    ] {
        let (sim, client) = start();
        sim.inject(move |_| Some(fault.clone()));
        assert_eq!(client.get::<RouteTable>(table(), &normal()).await.unwrap_err().missing(), missing);
        assert_eq!(sim.calls().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_is_conditional_on_what_was_read() {
    let (sim, client) = start();
    let read: RouteTable = client.get(table(), &normal()).await.unwrap();
    sim.edit(table().as_str(), |table| table["tags"] = json!({"by": "another"}));
    assert!(matches!(client.put(table(), &read, read.unchanged(), &normal()).await, Err(Error::Changed(_))));
    assert!(matches!(client.put(table(), &read, Precondition::Absent, &normal()).await, Err(Error::Changed(_))));
    assert_eq!(sim.get(table().as_str())["tags"]["by"], "another");
}

#[tokio::test(start_paused = true)]
async fn an_operation_reports_its_own_outcome_and_not_that_of_a_poll() {
    let (sim, client) = start();
    let write =
        async || client.put(table(), &json!({"location": "eastus"}), Precondition::None, &normal()).await.unwrap();
    let mut faults = vec![Fault::code(404, "NotFound"), Fault::code(500, "InternalServerError")];
    let operation = write().await;
    sim.inject(move |_| faults.pop());
    assert!(operation.finish().await.is_ok());

    sim.configure(|knobs| knobs.collision = azure_ccm_arm_sim::Collision::Supersedes);
    let displaced = write().await;
    let later = write().await;
    assert!(matches!(displaced.finish().await, Err(Error::Busy { .. })));
    assert!(later.finish().await.is_ok());

    sim.inject(|_| Some(Fault::FailOperation));
    assert!(matches!(write().await.finish().await, Err(Error::Failed(fault)) if fault.code == "InternalServerError"));
}

#[tokio::test(start_paused = true)]
async fn a_shut_gate_stops_writes_and_not_reads() {
    struct Shut;
    impl WriteGate for Shut {
        fn enter(&self) -> Option<Box<dyn Send>> {
            None
        }
    }
    let (sim, _) = start();
    let mut settings = settings(&sim);
    settings.write_gate = Some(Arc::new(Shut));
    let client = Client::new(settings);
    assert!(matches!(client.delete(table(), Precondition::None, &normal()).await, Err(Error::Fenced)));
    assert!(client.get::<Value>(table(), &normal()).await.is_ok());
    assert_eq!(sim.calls().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_429_counts_although_the_writes_caller_has_stopped_waiting() {
    let (sim, _) = start();
    let azure = sim.clone();
    let mut settings = settings(&sim);
    let (writes, mut sent) = tokio::sync::mpsc::channel(8);
    settings.transport = azure_ccm_arm::Transport::from_service(tower::service_fn(move |request: http::Request<_>| {
        let (azure, writes) = (azure.clone(), writes.clone());
        async move {
            if request.method() != http::Method::PUT {
                return tower::ServiceExt::oneshot(azure, request).await;
            }
            writes.send(tokio::time::Instant::now()).await.unwrap();
            tokio::time::sleep(Duration::from_secs(2)).await;
            Ok(http::Response::builder().status(429).header("retry-after", "30").body("".into()).unwrap())
        }
    }));
    let client = Client::new(settings);
    let write = async || client.put(table(), &json!({}), Precondition::None, &normal().once()).await;
    assert!(tokio::time::timeout(Duration::from_secs(1), write()).await.is_err());
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert!(write().await.is_err());
    let first = sent.try_recv().unwrap();
    assert!(sent.try_recv().unwrap() >= first + Duration::from_secs(32));
}

#[tokio::test(start_paused = true)]
async fn a_name_cannot_lead_to_another_resource() {
    let (sim, client) = start();
    for name in ["..", "", "../routes", "x?y=", "#"] {
        assert!(client.get::<Value>(table().join(name), &normal()).await.map_or(true, |found| found["id"].is_null()));
    }
    assert!(sim.calls().iter().all(|call| call.path.len() > table().as_str().len() + 1 && call.query.len() == 1));
}

#[tokio::test(start_paused = true)]
async fn a_reference_that_is_still_being_written_means_busy_whatever_the_status() {
    for status in [400, 429] {
        let (sim, client) = start();
        sim.inject(move |_| Some(Fault::code(status, "ReferencedResourceNotProvisioned")));
        let write = client.put(table(), &json!({}), Precondition::None, &normal()).await;
        assert!(matches!(write, Err(Error::Busy { .. })), "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn reading_the_resource_shows_success_before_the_operation_may_be_polled_and_hides_no_failure() {
    let (sim, client) = start();
    let write = async |tag: &str| {
        let body = json!({"location": "eastus", "tags": {"by": tag}});
        client.put(table(), &body, Precondition::None, &normal()).await.unwrap()
    };
    let read = write("first").await.finish_by_reading::<RouteTable>().await.unwrap();
    assert_eq!(read.unwrap().tag("by"), Some("first"));
    assert!(sim.take_calls().iter().all(|call| call.shape == "routetables/*"));

    sim.inject(|call| call.is_write().then_some(Fault::FailOperation));
    assert!(matches!(write("second").await.finish_by_reading::<RouteTable>().await, Err(Error::Failed(_))));
}

#[tokio::test(start_paused = true)]
async fn a_404_makes_a_deletion_seem_done_and_only_its_operation_says_so_for_certain() {
    for fails in [false, true] {
        let (sim, client) = start();
        let address = id(&azure_ccm_arm_sim::network_id("publicIPAddresses", "spare"));
        sim.put(address.as_str(), json!({"location": "eastus", "properties": {}}));
        sim.inject(move |call| (fails && call.is_write()).then_some(Fault::FailOperation));
        let operation = client.delete(&address, Precondition::None, &normal()).await.unwrap();
        assert!(operation.seems_deleted().await);
        assert!(sim.calls().iter().all(|call| call.shape == "publicipaddresses/*"));
        assert_eq!(operation.finish().await.is_err(), fails);
    }
}
