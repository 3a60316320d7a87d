//! The Lease, against an API server that keeps one object.

use std::{convert::Infallible, sync::Arc, time::Duration};

use azure_ccm_component::{
    fence::Fence,
    lease::{Elector, LeaseFlags},
};
use clap::Parser;
use http::{Method, Request, Response};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{sleep, timeout};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    lease: LeaseFlags,
}

fn slow_client(latency: Duration) -> Client {
    let stored = Arc::new(Mutex::new(json!({"metadata": {"name": "lease"}}).to_string().into_bytes()));
    let serve = move |request: Request<Body>| {
        let stored = Arc::clone(&stored);
        async move {
            sleep(latency).await;
            if request.method() == Method::PUT {
                let body = request.into_body().collect_bytes().await.unwrap();
                *stored.lock() = body.into();
            }
            let lease = stored.lock().clone();
            Ok::<_, Infallible>(Response::new(Body::from(lease)))
        }
    };
    Client::new(tower::service_fn(serve), "default")
}

#[tokio::test(start_paused = true)]
async fn the_lease_is_taken_and_kept_while_each_request_takes_three_seconds() {
    let fence = Fence::new(true);
    let flags = Flags::parse_from(["program"]).lease;
    let mut elector = Elector::new(slow_client(Duration::from_secs(3)), flags, fence.clone());
    timeout(Duration::from_mins(1), elector.acquire()).await.unwrap();
    let lost = timeout(Duration::from_mins(5), elector.hold()).await;
    assert!(lost.is_err() && fence.enter().is_some());
}
