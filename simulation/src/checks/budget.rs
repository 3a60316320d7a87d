//! The request quota is a budget that others share.

use std::time::Duration;

use azure_ccm_arm_sim::Call;
use bytes::Bytes;
use http::{Method, Response};
use tokio::time::Instant;

use super::require;
use crate::world::World;

/// The 429s that one process has been answered with.
#[derive(Debug, Default)]
pub(crate) struct Throttles(Vec<Throttle>);

#[derive(Debug)]
struct Throttle {
    limit: String,
    answered_at: Instant,
    retry_at: Instant,
}

/// The subscription's limit, the policy's, and the policy's for one resource.
fn limits(call: &Call) -> [String; 3] {
    let subscription = match call.method {
        Method::GET => "reads",
        Method::DELETE => "deletes",
        _ => "writes",
    };
    [subscription.into(), call.policy.into(), format!("{} {}", call.policy, call.path.to_lowercase())]
}

impl Throttles {
    pub(crate) fn record(&mut self, call: &Call, answer: &Response<Bytes>) {
        if !call.throttled {
            return;
        }
        let header = |name: &str| answer.headers().get(name).and_then(|value| value.to_str().ok());
        let [subscription, policy, resource] = limits(call);
        let limit = match header("x-ms-ratelimit-remaining-resource") {
            _ if header("x-ms-failure-cause").is_some() => subscription,
            Some(entry) if entry.contains("Resource;") => resource,
            _ => policy,
        };
        let seconds = header("retry-after").and_then(|seconds| seconds.parse().ok()).unwrap_or_default();
        let answered_at = Instant::now();
        self.0.push(Throttle { limit, answered_at, retry_at: answered_at + Duration::from_secs(seconds) });
    }

    /// A request that leaves in the very instant of a 429 was admitted before that answer came.
    pub(crate) fn closed_limits(&mut self) -> Vec<String> {
        let now = Instant::now();
        self.0.retain(|throttle| now < throttle.retry_at);
        self.0.iter().filter(|throttle| throttle.answered_at < now).map(|throttle| throttle.limit.clone()).collect()
    }
}

impl World {
    /// `closed` are the limits that its sender knew to be closed when it sent the call.
    pub(crate) fn check_budget(&mut self, closed: &[String], call: &Call) {
        let ignored = closed.iter().find(|limit| limits(call).contains(limit));
        self.check(
            "no request before its Retry-After",
            require!(ignored.is_none(), "{} was sent while {ignored:?} was closed", call.path),
        );
        self.count_azure_request(call);
        if let Some(reads) = &mut self.checks.idle_reads {
            *reads += 1;
        }
        if !self.checks.is_quota_shared {
            self.check(
                "no 429 of our own making",
                require!(!call.throttled, "{} {} met {}", call.method, call.path, call.policy),
            );
        }
        if call.throttled {
            self.record_fault("Azure: 429");
        }
    }
}
