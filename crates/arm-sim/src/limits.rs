//! Request limits: the front door's buckets, Compute's buckets and older windows, and Network's windows.

use std::{collections::HashMap, time::Duration};

use http::Method;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    Call, SUBSCRIPTION,
    wire::{Answer, Outcome},
};

/// A call that was on its way when another was throttled does not renew the penalty.
const IN_FLIGHT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Limits {
    counters: HashMap<String, Counter>,
    penalties: HashMap<String, Penalty>,
}

struct Penalty {
    length: Duration,
    until: Instant,
    told: Option<Instant>,
}

/// `size` requests, and `refill` more at the end of each `period`. A fixed window refills whole.
#[derive(Clone, Copy)]
struct Rule {
    size: u32,
    refill: u32,
    period: Duration,
}

struct Counter {
    left: u32,
    since: Instant,
}

const fn rule(size: u32, refill: u32, milliseconds: u64) -> Rule {
    Rule { size, refill, period: Duration::from_millis(milliseconds) }
}

pub(crate) fn policy(call: &Call) -> &'static str {
    let shape = call.shape.trim_end_matches("/instanceview");
    let is_network = call.path.contains("/Microsoft.Network/") || shape.contains("networkinterfaces");
    match (call.method.as_str(), shape) {
        ("GET", _) if is_network => "NetworkRead",
        _ if is_network => "NetworkWrite",
        ("GET", "virtualmachines") => "HighCostGet",
        ("GET", "virtualmachines/*") => "LowCostGet",
        ("GET", "virtualmachinescalesets" | "virtualmachinescalesets/*/virtualmachines") => "HighCostGetVMScaleSet",
        ("GET", "virtualmachinescalesets/*") => "GetVMScaleSet",
        ("GET", "virtualmachinescalesets/*/virtualmachines/*") => "GetVMScaleSetVM",
        ("GET", "locations/*/operations/*") => "GetOperation",
        ("GET", _) => "",
        _ if shape.starts_with("virtualmachinescalesets/*/virtualmachines/") => "UpdateVMScaleSetVM",
        _ if shape.starts_with("virtualmachinescalesets/") => "VMScaleSetActions",
        _ => "UpdateVM",
    }
}

/// The rule for a subscription, and for one resource.
fn rules(limit: &str) -> (Option<Rule>, Option<Rule>) {
    let per_minute = |refill: u32| (refill > 0).then(|| rule(refill * 3, refill, 60_000));
    let (subscription, resource) = match limit {
        "reads" => return (Some(rule(250, 1, 40)), None),
        "writes" | "deletes" => return (Some(rule(200, 1, 100)), None),
        "NetworkRead" => return (Some(rule(10_000, 10_000, 300_000)), None),
        "NetworkWrite" => return (Some(rule(1000, 1000, 300_000)), None),
        "LowCostGet" => (8000, 12),
        "HighCostGet" => (300, 0),
        "GetVMScaleSet" => (800, 12),
        "HighCostGetVMScaleSet" => (360, 10),
        "GetVMScaleSetVM" => (2000, 12),
        "GetOperation" => (5000, 15),
        "UpdateVM" | "UpdateVMScaleSetVM" | "VMScaleSetActions" => (500, 4),
        _ => (0, 0),
    };
    (per_minute(subscription), per_minute(resource))
}

impl Limits {
    pub(crate) fn exhaust(&mut self, limit: &str, length: Duration, now: Instant) {
        self.penalties.insert(format!("{SUBSCRIPTION} {limit}"), Penalty { length, until: now + length, told: None });
    }

    pub(crate) fn spend(&mut self, limit: &str, requests: u32, now: Instant) {
        if let (Some(rule), _) = rules(limit) {
            for _ in 0..requests {
                self.take(format!("{SUBSCRIPTION} {limit}"), rule, now).ok();
            }
        }
    }

    /// Counts a call. Gives the headers for its answer, or a 429.
    pub(crate) fn admit(&mut self, call: &Call, older_windows: bool) -> Outcome<Vec<(String, String)>> {
        let subscription = call.path.split('/').nth(2).unwrap_or_default().to_lowercase();
        let door = match call.method {
            Method::GET => "reads",
            Method::DELETE => "deletes",
            _ => "writes",
        };
        let header = format!("x-ms-ratelimit-remaining-subscription-{door}");
        let left = rules(door).0.map_or(Ok(0), |rule| self.take(format!("{subscription} {door}"), rule, call.at));
        let left = left.map_err(|wait| {
            let refusal =
                Answer::error(429, "SubscriptionRequestsThrottled", "Too many requests for this subscription.");
            after(refusal, wait).with(&header, 0).with("x-ms-failure-cause", "gateway")
        })?;

        let policy = call.policy;
        let (per_subscription, per_resource) = rules(policy);
        let resource = if policy == "HighCostGetVMScaleSet" { call.prefix(8) } else { call.path.clone() };
        let shared = format!("{subscription} {policy}");
        let scopes = if older_windows && policy == "HighCostGetVMScaleSet" {
            [
                ("3Min", shared.clone(), Some(rule(190, 190, 180_000))),
                ("30Min", shared + " long", Some(rule(900, 900, 1_800_000))),
            ]
        } else {
            let per_resource = per_resource.filter(|_| call.shape.contains('*'));
            [
                ("SubscriptionMaximum", shared, per_subscription),
                ("Resource", format!("{policy} {}", resource.to_lowercase()), per_resource),
            ]
        };
        let mut entries = Vec::new();
        for (scope, key, rule) in scopes {
            let Some(rule) = rule else { continue };
            let name = format!("{policy}{scope}");
            let left = self.take(key, rule, call.at).map_err(|wait| after(provider_refusal(&name), wait))?;
            entries.push(format!("Microsoft.Compute/{name};{left}"));
        }

        let mut headers = vec![(header, left.to_string())];
        if !entries.is_empty() && !policy.starts_with("Network") {
            entries.extend(call.is_write().then(|| "Microsoft.Compute/VmssQueuedVMOperations;0".into()));
            headers.push(("x-ms-ratelimit-remaining-resource".into(), entries.join(",")));
        }
        Ok(headers)
    }

    /// What is left after this request, or the wait.
    fn take(&mut self, key: String, rule: Rule, now: Instant) -> Result<u32, Duration> {
        if let Some(penalty) = self.penalties.get_mut(&key).filter(|penalty| now < penalty.until) {
            if now > *penalty.told.get_or_insert(now) + IN_FLIGHT {
                penalty.until = now + penalty.length;
            }
            return Err(penalty.until - now);
        }
        let counter = self.counters.entry(key).or_insert(Counter { left: rule.size, since: now });
        let periods = ((now - counter.since).as_nanos() / rule.period.as_nanos()) as u32;
        counter.left = counter.left.saturating_add(periods.saturating_mul(rule.refill)).min(rule.size);
        counter.since += rule.period * periods;
        counter.left = counter.left.checked_sub(1).ok_or(counter.since + rule.period - now)?;
        Ok(counter.left)
    }
}

fn after(refusal: Answer, wait: Duration) -> Answer {
    refusal.with("retry-after", wait.as_secs_f64().ceil())
}

fn provider_refusal(name: &str) -> Answer {
    if name.starts_with("Network") {
        let details = [json!({"code": "RetryableErrorDueToTooManyCalls", "message": "Too many calls."})];
        return Answer::json(429, &json!({"error": {"code": "TooManyRequests", "details": details}}));
    }
    let details =
        [json!({"code": "TooManyRequests", "target": name, "message": json!({"operationGroup": name}).to_string()})];
    Answer::json(429, &json!({"error": {"code": "OperationNotAllowed", "details": details}}))
        .with("x-ms-ratelimit-remaining-resource", format!("Microsoft.Compute/{name};0"))
}
