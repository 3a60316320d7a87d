//! Stands in for the API server, for writes that are not to be sent.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use http::{Request, Response};
use kube::client::Body;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::time::Instant;
use tower::BoxError;

use crate::metrics::counter;

/// The watches never show these writes, so controllers make them again and again.
const MEMORY: Duration = Duration::from_mins(5);

static WITHHELD: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("azure_ccm_dry_run_writes_total", "Writes that a dry run did not send.", &["api"]));

/// Counts a write to this API that was not sent.
pub fn count_withheld(api: &str) {
    WITHHELD.with_label_values(&[api]).inc();
}

#[derive(Default)]
pub(crate) struct DryRun(Mutex<HashMap<String, Instant>>);

impl DryRun {
    pub(crate) async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let (path, body) = (head.uri.path(), body.collect_bytes().await?);
        let mut told = self.0.lock();
        told.retain(|_, at| at.elapsed() < MEMORY);
        // Events are logged as they are recorded.
        if !path.contains("/events") && !told.contains_key(&format!("{} {path}", head.method)) {
            told.insert(format!("{} {path}", head.method), Instant::now());
            tracing::info!(target: "audit", method = %head.method, path, body = %String::from_utf8_lossy(&body), "Would write to Kubernetes");
            count_withheld("kubernetes");
        }
        Ok(Response::new(Body::from(br#"{"metadata": {}}"#.to_vec())))
    }
}
