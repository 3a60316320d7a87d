//! Stands in for the API server, for writes that are not to be sent.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use http::{Request, Response};
use kube::client::Body;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use serde_json::Value;
use tokio::time::Instant;
use tower::BoxError;

use crate::metrics::counter;

/// Watches never show a withheld write, so a controller makes it again and again. It is logged this often.
const LOG_INTERVAL: Duration = Duration::from_mins(5);

static WITHHELD: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("azure_ccm_dry_run_writes_total", "Writes that a dry run did not send.", &["api"]));

/// Counts a write to this API that was not sent.
pub fn count_withheld(api: &str) {
    WITHHELD.with_label_values(&[api]).inc();
}

#[derive(Default)]
pub(super) struct DryRun {
    /// When each write was last logged, by its method, path and fields.
    logged: Mutex<HashMap<String, Instant>>,
}

impl DryRun {
    pub(super) async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let body: Value = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
        let path = head.uri.path();
        let fields = leaf_paths(&body).join(" ");
        // Events are logged as they are recorded.
        let is_event = path.split('/').nth(5) == Some("events");
        if !is_event && self.is_new(format!("{} {path} {fields}", head.method)) {
            tracing::info!(target: "audit", method = %head.method, path, fields, %body, "Would write to Kubernetes");
            count_withheld("kubernetes");
        }
        Ok(Response::new(Body::from(br#"{"metadata": {}}"#.to_vec())))
    }

    fn is_new(&self, write: String) -> bool {
        let mut logged = self.logged.lock();
        logged.retain(|_, at| at.elapsed() < LOG_INTERVAL);
        let is_new = !logged.contains_key(&write);
        logged.entry(write).or_insert_with(Instant::now);
        is_new
    }
}

/// The fields that a patch sets, such as `status.addresses`, without its preconditions.
fn leaf_paths(patch: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    for (key, value) in patch.as_object().into_iter().flatten() {
        if value.is_object() {
            paths.extend(leaf_paths(value).iter().map(|inner| format!("{key}.{inner}")));
        } else if key != "uid" && key != "resourceVersion" {
            paths.push(key.clone());
        }
    }
    paths
}
