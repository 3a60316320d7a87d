//! Events against a fake API server, on a paused clock.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use azure_ccm_component::events::{ObjectRef, Recorder};
use http::{Method, Request, Response};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Server {
    events: BTreeMap<String, Value>,
    /// The reason of each write that was stored.
    writes: Vec<String>,
    requests: usize,
    /// The status of every answer, if it is to be an error.
    failure: Option<u16>,
    stores_despite_failure: bool,
}

impl Server {
    fn answer(&mut self, method: &Method, path: &str, body: Value) -> u16 {
        self.requests += 1;
        if let Some(status) = self.failure
            && !self.stores_despite_failure
        {
            return status;
        }
        let name = body["metadata"]["name"].as_str().or(path.rsplit('/').next()).unwrap().to_owned();
        match (method == Method::POST, self.events.get_mut(&name)) {
            (true, Some(_)) => return 409,
            (false, None) => return 404,
            (true, None) => {
                self.events.insert(name.clone(), body);
            }
            (false, Some(event)) => event.as_object_mut().unwrap().extend(body.as_object().unwrap().clone()),
        }
        self.writes.push(self.events[&name]["reason"].as_str().unwrap().into());
        self.failure.unwrap_or(200)
    }

    fn event(&self, reason: &str) -> &Value {
        self.events.values().find(|event| event["reason"] == reason).unwrap()
    }
}

fn start() -> (Arc<Mutex<Server>>, Recorder) {
    let server = Arc::new(Mutex::new(Server::default()));
    let shared = Arc::clone(&server);
    let service = tower::service_fn(move |request: Request<Body>| {
        let server = Arc::clone(&shared);
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap();
            let status = server.lock().answer(&head.method, head.uri.path(), body);
            let answer = match status {
                200 => json!({"metadata": {}, "involvedObject": {}}),
                _ => json!({"status": "Failure", "code": status}),
            };
            Ok::<_, Infallible>(
                Response::builder().status(status).body(Body::from(answer.to_string().into_bytes())).unwrap(),
            )
        }
    });
    (server, Recorder::new(kube::Client::new(service, "default"), "test"))
}

fn service(name: &str) -> ObjectRef {
    ObjectRef { kind: "Service", namespace: Some("shop".into()), name: name.into(), uid: name.into() }
}

#[tokio::test(start_paused = true)]
async fn the_last_event_of_a_mended_service_is_not_its_failure() {
    let (server, recorder) = start();
    recorder.normal(service("web"), "Ensured", "");
    sleep(SECOND).await;
    recorder.warning(service("web"), "Failed", "");
    recorder.normal(service("web"), "Ensured", "");
    sleep(2 * SECOND).await;

    let server = server.lock();
    assert_eq!(server.writes, ["Ensured", "Failed", "Ensured"]);
    assert_eq!(server.event("Ensured")["count"], 2);
    let second_of = |reason| server.event(reason)["lastTimestamp"].as_str().unwrap()[..19].to_owned();
    assert!(second_of("Ensured") > second_of("Failed"));
}

#[tokio::test(start_paused = true)]
async fn repeats_are_written_late_and_together_even_after_the_recorder_is_gone() {
    let (server, recorder) = start();
    for _ in 0..10 {
        recorder.warning(service("web"), "Failed", "");
        sleep(SECOND).await;
    }
    drop(recorder);
    sleep(30 * SECOND).await;
    assert_eq!(server.lock().writes.len(), 2);
    assert_eq!(server.lock().event("Failed")["count"], 10);
}

#[tokio::test(start_paused = true)]
async fn a_flapping_object_is_limited_holds_up_no_other_and_ends_on_its_last_event() {
    let (server, recorder) = start();
    for _ in 0..600 {
        recorder.normal(service("flapping"), "Ensuring", "");
        recorder.warning(service("flapping"), "Failed", "");
        sleep(SECOND / 10).await;
    }
    recorder.normal(service("flapping"), "Ensured", "");
    recorder.normal(service("calm"), "Deleted", "");
    sleep(SECOND / 10).await;
    assert!(server.lock().writes.contains(&"Deleted".into()));
    sleep(20 * SECOND).await;

    let server = server.lock();
    assert!(server.writes.len() < 50, "{}", server.writes.len());
    assert_eq!(server.writes.last().unwrap(), "Ensured");
    assert_eq!(server.event("Failed")["count"], 600);
}

#[tokio::test(start_paused = true)]
async fn failed_writes_are_tried_again_in_order_and_make_no_duplicate() {
    for stores_despite_failure in [false, true] {
        let (server, recorder) = start();
        server.lock().failure = Some(503);
        server.lock().stores_despite_failure = stores_despite_failure;
        recorder.normal(service("web"), "Ensuring", "");
        recorder.normal(service("web"), "Ensured", "");
        sleep(120 * SECOND).await;
        server.lock().failure = None;
        sleep(40 * SECOND).await;

        let mut server = server.lock();
        server.writes.dedup();
        assert_eq!(server.writes, ["Ensuring", "Ensured"]);
        assert_eq!(server.events.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_write_is_not_tried_again() {
    let (server, recorder) = start();
    server.lock().failure = Some(403);
    recorder.normal(service("web"), "Deleted", "");
    sleep(120 * SECOND).await;
    assert_eq!(server.lock().requests, 1);
}
