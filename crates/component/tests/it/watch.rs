//! Watches against a fake API server, on a paused clock.

use std::{sync::Arc, time::Duration};

use azure_ccm_component::{node::NodeView, watch::Index};
use http::{Request, Response};
use kube::{Api, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::sleep;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Server {
    version: u64,
    nodes: Vec<&'static str>,
    /// What the next watch is sent at its end.
    events: Vec<Value>,
    is_down: bool,
    full_lists: usize,
}

fn node(name: &str, version: u64) -> Value {
    json!({"metadata": {"name": name, "uid": format!("uid-{name}"), "resourceVersion": version.to_string()}})
}

async fn answer(server: Arc<Mutex<Server>>, request: Request<Body>) -> Result<Response<Body>, &'static str> {
    let query = request.uri().query().unwrap_or_default();
    let watch_seconds = query.split('&').find_map(|pair| pair.strip_prefix("timeoutSeconds=")?.parse::<u32>().ok());
    sleep(SECOND * watch_seconds.unwrap_or(0)).await;
    let mut server = server.lock();
    if server.is_down {
        return Err("connection refused");
    }
    let body: String = if watch_seconds.is_some() {
        server.events.drain(..).map(|event| format!("{event}\n")).collect()
    } else {
        server.full_lists += usize::from(!query.split('&').any(|pair| pair == "limit=1"));
        let items: Vec<_> = server.nodes.iter().map(|name| node(name, 1)).collect();
        json!({"metadata": {"resourceVersion": server.version.to_string()}, "items": items}).to_string()
    };
    Ok(Response::new(body.into_bytes().into()))
}

/// An index that follows a server with the Nodes `a` and `b`, at version 100.
async fn start() -> (Arc<Mutex<Server>>, Index<NodeView>) {
    let server = Arc::new(Mutex::new(Server { version: 100, nodes: vec!["a", "b"], ..Server::default() }));
    let shared = Arc::clone(&server);
    let client = kube::Client::new(tower::service_fn(move |request| answer(Arc::clone(&shared), request)), "default");
    let index = Index::default();
    tokio::spawn(index.clone().follow(Api::all(client), Default::default()));
    index.subscribe().await;
    (server, index)
}

fn names(index: &Index<NodeView>) -> Vec<String> {
    let mut names: Vec<_> = index.all().iter().map(|node| node.name.to_string()).collect();
    names.sort();
    names
}

#[tokio::test(start_paused = true)]
async fn a_quiet_cluster_is_listed_once() {
    let (server, _index) = start().await;
    sleep(3600 * SECOND).await;
    assert_eq!(server.lock().full_lists, 1);
}

#[tokio::test(start_paused = true)]
async fn a_version_that_has_gone_back_is_noticed_and_is_no_evidence_of_deletion() {
    let (server, index) = start().await;
    *server.lock() = Server { version: 7, nodes: vec!["a", "c"], ..Server::default() };
    sleep(45 * SECOND).await;
    assert_eq!(names(&index), ["a", "c"]);
    assert!(!index.was_deleted("uid-b"));
}

#[tokio::test(start_paused = true)]
async fn after_an_outage_deletions_are_seen_and_so_is_a_restore_that_has_passed_our_version() {
    let (server, index) = start().await;
    server.lock().is_down = true;
    sleep(100 * SECOND).await;
    let events = vec![json!({"type": "DELETED", "object": node("a", 101)})];
    *server.lock() = Server { version: 200, nodes: vec!["c"], events, ..Server::default() };
    sleep(20 * SECOND).await;

    assert_eq!(names(&index), ["c"]);
    assert!(index.was_deleted("uid-a") && !index.was_deleted("uid-b"));
}
