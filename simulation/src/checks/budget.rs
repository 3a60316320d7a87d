//! The request quota is a budget that others share.

use std::time::Duration;

use azure_ccm_arm_sim::Call;
use bytes::Bytes;
use http::{Method, Response};
use tokio::time::Instant;

use super::require;
use crate::world::World;

/// The limits that one process has been told to wait for: when it heard, and until when.
#[derive(Debug, Default)]
pub(crate) struct Warnings(Vec<(String, Instant, Instant)>);

/// The front door's limit, the policy's, and the policy's for one resource.
fn limits(call: &Call) -> [String; 3] {
    let door = match call.method {
        Method::GET => "reads",
        Method::DELETE => "deletes",
        _ => "writes",
    };
    [door.into(), call.policy.into(), format!("{} {}", call.policy, call.path.to_lowercase())]
}

impl Warnings {
    pub(crate) fn hear(&mut self, call: &Call, answer: &Response<Bytes>) {
        if !call.throttled {
            return;
        }
        let header = |name: &str| answer.headers().get(name).and_then(|value| value.to_str().ok());
        let [door, policy, resource] = limits(call);
        let limit = match header("x-ms-ratelimit-remaining-resource") {
            _ if header("x-ms-failure-cause").is_some() => door,
            Some(entry) if entry.contains("Resource;") => resource,
            _ => policy,
        };
        let wait =
            Duration::from_secs(header("retry-after").and_then(|seconds| seconds.parse().ok()).unwrap_or_default());
        self.0.push((limit, Instant::now(), Instant::now() + wait));
    }

    /// A request that leaves in the very instant of a warning was admitted before it.
    pub(crate) fn in_force(&mut self) -> Vec<String> {
        self.0.retain(|(.., until)| Instant::now() < *until);
        self.0.iter().filter(|(_, heard, _)| *heard < Instant::now()).map(|(limit, ..)| limit.clone()).collect()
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
        if let Some(reads) = &mut self.watchman.reads_at_rest {
            *reads += 1;
        }
        if !self.watchman.is_quota_shared {
            self.check(
                "no 429 of our own making",
                require!(!call.throttled, "{} {} met {}", call.method, call.path, call.policy),
            );
        }
        if call.throttled {
            self.note_fault("Azure: 429");
        }
    }
}
