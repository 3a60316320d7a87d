//! For tests: an API server that has one Node, and only records what is written to it.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

/// When, how, and with what body.
pub(super) type NodeWrite = (Duration, Method, Value);

/// Every write to `node` is answered with `status`. The watch never shows a change.
pub(super) fn connect(node: Value, status: StatusCode) -> (Client, Arc<Mutex<Vec<NodeWrite>>>) {
    let writes = Arc::new(Mutex::new(Vec::new()));
    let began = Instant::now();
    let recorded = Arc::clone(&writes);
    let server = tower::service_fn(move |request: Request<Body>| {
        let writes = Arc::clone(&recorded);
        let node = node.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
            let answer = match head.method {
                Method::GET if head.uri.query().is_some_and(|query| query.contains("watch=true")) => {
                    std::future::pending().await
                }
                Method::GET => json!({"metadata": {"resourceVersion": "7"}, "items": [node]}),
                _ if head.uri.path().contains("/events") => body,
                method => {
                    writes.lock().push((began.elapsed(), method, body));
                    if !status.is_success() {
                        let refusal = json!({"kind": "Status", "status": "Failure", "code": status.as_u16()});
                        return Response::builder().status(status).body(Body::from(refusal.to_string().into_bytes()));
                    }
                    node
                }
            };
            Ok(Response::new(Body::from(answer.to_string().into_bytes())))
        }
    });
    (Client::new(server, "default"), writes)
}
