//! What one check works with: requests that are recorded, and resources that are deleted afterwards.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use azure_ccm_arm_sim::{json::text, path::top_level_id};
use http::Method;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Arm, Place,
    arm::{describe, require_success, retry_after},
    redact::redacted,
    request::Request,
};
use crate::recording::{Exchange, Recording};

const MAX_OPERATION_TIME: Duration = Duration::from_mins(20);
const MAX_BUSY_ATTEMPTS: usize = 10;
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Lab<'a> {
    pub(super) arm: &'a Arm,
    pub(super) place: &'a Place,
    check_name: &'static str,
    began: Instant,
    exchanges: Mutex<Vec<Exchange>>,
    /// The ids of the resources that the check has made, in order.
    made: Mutex<Vec<String>>,
}

/// The path of a resource with the API version that the product uses for it.
pub(super) fn versioned(path: &str) -> String {
    let version = match path {
        _ if path.contains("/Microsoft.Network/") => "2025-05-01",
        _ if path.ends_with("/networkInterfaces") => "2018-10-01",
        _ if path.contains("/disks/") => "2025-01-02",
        _ => "2025-04-01",
    };
    format!("{path}{}api-version={version}", if path.contains('?') { '&' } else { '?' })
}

impl<'a> Lab<'a> {
    pub(super) fn new(arm: &'a Arm, place: &'a Place, check_name: &'static str) -> Self {
        Self { arm, place, check_name, began: Instant::now(), exchanges: Mutex::default(), made: Mutex::default() }
    }

    /// The id for a resource of this check. `kind` is such as `Network/loadBalancers`.
    pub(super) fn id(&self, kind: &str, suffix: &str) -> String {
        format!("{}/providers/Microsoft.{kind}/{}{suffix}", self.place.group_id(), self.check_name)
    }

    /// Sends one request to a path with its query, or to a link, and records the exchange.
    pub(super) async fn send(&self, request: Request) -> Result<Exchange> {
        let exchange = self.arm.send(&request).await?;
        let timed = Exchange { at: Some(self.began.elapsed().as_secs() as f64), ..exchange.clone() };
        self.exchanges.lock().push(redacted(timed, &self.place.subscription));
        Ok(exchange)
    }

    pub(super) async fn try_get(&self, path: &str) -> Result<Exchange> {
        self.send(Request::get(&versioned(path))).await
    }

    pub(super) async fn get(&self, path: &str) -> Result<Value> {
        Ok(require_success(self.try_get(path).await?).with_context(|| format!("cannot read {}", brief(path)))?.response)
    }

    /// Sends a write, and gives its first answer, which may be a refusal. A resource that is busy is waited for.
    pub(super) async fn begin(&self, request: Request) -> Result<Exchange> {
        let path = &request.url;
        for _ in 0..MAX_BUSY_ATTEMPTS {
            let answer = self.send(Request { url: versioned(path), ..request.clone() }).await?;
            if answer.is_collision() || answer.has_code("ReferencedResourceNotProvisioned") {
                sleep(retry_after(&answer).unwrap_or(5 * POLL_INTERVAL)).await;
                continue;
            }
            let mut made = self.made.lock();
            if answer.is_success() && request.method == Method::PUT && !made.iter().any(|id| id == top_level_id(path)) {
                made.push(top_level_id(path).to_owned());
            }
            return Ok(answer);
        }
        bail!("{} stays busy", brief(path))
    }

    /// As [`Lab::begin`], and waits for the operation of a write that is accepted.
    pub(super) async fn try_write(&self, request: Request) -> Result<Exchange> {
        let resource = brief(&request.url);
        let answer = self.begin(request).await?;
        let deadline = Instant::now() + MAX_OPERATION_TIME;
        // Azure lets a client poll sooner than `Retry-After` says, as its own CLI does.
        let mut interval = POLL_INTERVAL / 2;
        while answer.is_success() && !self.has_ended(&answer).await.with_context(|| resource.clone())? {
            ensure!(Instant::now() < deadline, "the write of {resource} does not end");
            sleep(interval).await;
            interval = (interval * 2).min(5 * POLL_INTERVAL);
        }
        Ok(answer)
    }

    /// A write that the check needs in order to go on.
    pub(super) async fn write(&self, request: Request) -> Result<()> {
        let resource = brief(&request.url);
        let answer = self.try_write(request).await?;
        require_success(answer).map(drop).with_context(|| format!("cannot write {resource}"))
    }

    /// Writes a resource, and reads it back.
    pub(super) async fn put(&self, id: &str, body: &Value) -> Result<Value> {
        self.write(Request::put(id, body)).await?;
        self.get(id).await
    }

    /// Polls the operation of an accepted write once. An operation that has failed is an error.
    pub(super) async fn has_ended(&self, accepted: &Exchange) -> Result<bool> {
        if let Some(link) = accepted.header("azure-asyncoperation") {
            let poll = require_success(self.send(Request::get(link)).await?)?;
            let status = text(&poll.response["status"]);
            ensure!(!matches!(status, "Failed" | "Canceled"), "the operation failed: {}", describe(&poll));
            return Ok(status == "Succeeded");
        }
        match accepted.header("location") {
            Some(link) if accepted.status == 202 => {
                Ok(require_success(self.send(Request::get(link)).await?)?.status != 202)
            }
            _ => Ok(true),
        }
    }

    /// Deletes what the check has made, the newest first.
    pub(super) async fn clean_up(&self) -> Result<()> {
        let made = std::mem::take(&mut *self.made.lock());
        for id in made.iter().rev() {
            self.write(Request::delete(id)).await?;
        }
        Ok(())
    }

    pub(super) fn into_recording(self) -> Recording {
        Recording {
            name: format!("{}.jsonl", self.check_name),
            exchanges: (1..).zip(self.exchanges.into_inner()).collect(),
        }
    }
}

/// A path from its type on.
fn brief(path: &str) -> String {
    path.splitn(8, '/').last().unwrap_or_default().to_owned()
}
