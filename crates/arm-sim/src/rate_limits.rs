//! Request limits: ARM's buckets for a subscription, Compute's buckets and older windows, and Network's windows.

use std::{collections::HashMap, time::Duration};

use http::Method;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    Call, SUBSCRIPTION, Sim,
    answer::{Answer, Outcome},
};

/// A call that was on its way when another was throttled does not renew the penalty.
const IN_FLIGHT: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(crate) struct RateLimits {
    buckets: HashMap<String, Bucket>,
    penalties: HashMap<String, Penalty>,
}

/// A time during which a limit refuses every call.
struct Penalty {
    length: Duration,
    until: Instant,
    first_refusal_at: Option<Instant>,
}

/// `capacity` requests, and `refill` more at the end of each `period`.
#[derive(Clone, Copy)]
struct Limit {
    capacity: u32,
    refill: u32,
    period: Duration,
}

struct Bucket {
    remaining: u32,
    refilled_at: Instant,
}

/// One bucket of a provider's policy that a call draws on.
struct Scope {
    /// What follows the policy in the bucket's name on the wire.
    suffix: &'static str,
    key: String,
    limit: Limit,
}

impl Limit {
    /// A bucket of Compute's, which holds the refills of three minutes.
    fn per_minute(refill: u32) -> Self {
        Self { capacity: refill * 3, refill, period: MINUTE }
    }

    fn fixed_window(capacity: u32, period: Duration) -> Self {
        Self { capacity, refill: capacity, period }
    }

    /// The limit for a whole subscription, by the name of one of ARM's buckets or of a provider's policy.
    fn per_subscription(name: &str) -> Option<Self> {
        Some(match name {
            "reads" => Self { capacity: 250, refill: 1, period: Duration::from_millis(40) },
            "writes" | "deletes" => Self { capacity: 200, refill: 1, period: Duration::from_millis(100) },
            "NetworkRead" => Self::fixed_window(10_000, 5 * MINUTE),
            "NetworkWrite" => Self::fixed_window(1000, 5 * MINUTE),
            "LowCostGet" => Self::per_minute(8000),
            "HighCostGet" => Self::per_minute(300),
            "GetVMScaleSet" => Self::per_minute(800),
            "HighCostGetVMScaleSet" => Self::per_minute(360),
            "GetVMScaleSetVM" => Self::per_minute(2000),
            "GetOperation" => Self::per_minute(5000),
            "CreateVMScaleSet" => Self::per_minute(125),
            "DeleteVMScaleSet" => Self::per_minute(175),
            "VMScaleSetVMActions" => Self { capacity: 2000, ..Self::per_minute(500) },
            "PutVM" | "UpdateVM" | "DeleteVM" | "AttachDetachVMDisks" => Self::per_minute(500),
            "VMScaleSetActions" | "DeleteVMScaleSetVM" => Self::per_minute(500),
            _ => return None,
        })
    }

    /// The limit of the call's policy for one resource.
    fn per_resource(call: &Call) -> Option<Self> {
        if !call.shape.contains('*') || call.shape == "virtualmachinescalesets/*/delete" {
            return None;
        }
        Some(Self::per_minute(match call.policy {
            "" | "NetworkRead" | "NetworkWrite" => return None,
            "LowCostGet" | "GetVMScaleSet" | "GetVMScaleSetVM" => 12,
            "HighCostGetVMScaleSet" => 10,
            "GetOperation" => 15,
            _ => 4,
        }))
    }
}

/// See [`Call::policy`].
pub(crate) fn policy(call: &Call) -> &'static str {
    let shape = call.shape.trim_end_matches("/instanceview");
    let is_network = call.is_to_network() || shape.contains("networkinterfaces");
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
        ("PUT", "virtualmachines/*") => "PutVM",
        ("DELETE", "virtualmachines/*") => "DeleteVM",
        ("POST", "virtualmachines/*/attachdetachdatadisks") => "AttachDetachVMDisks",
        ("PUT", "virtualmachinescalesets/*") => "CreateVMScaleSet",
        ("DELETE", "virtualmachinescalesets/*") => "DeleteVMScaleSet",
        ("DELETE", "virtualmachinescalesets/*/virtualmachines/*") => "DeleteVMScaleSetVM",
        _ if shape.starts_with("virtualmachinescalesets/*/virtualmachines/") => "VMScaleSetVMActions",
        _ if shape.starts_with("virtualmachinescalesets/") => "VMScaleSetActions",
        _ if shape.starts_with("virtualmachines/") => "UpdateVM",
        _ => "",
    }
}

impl Sim {
    /// Another client uses up a limit of [`SUBSCRIPTION`] for a while: `reads`, `writes`, `deletes`, or a
    /// [policy](Call::policy). A call that comes before its `Retry-After` is up renews the penalty.
    pub fn exhaust(&self, limit: &str, time: Duration) {
        let penalty = Penalty { length: time, until: Instant::now() + time, first_refusal_at: None };
        self.state.lock().rate_limits.penalties.insert(format!("{SUBSCRIPTION} {limit}"), penalty);
    }

    /// Another client spends some of a limit of [`SUBSCRIPTION`].
    pub fn spend(&self, limit: &'static str, requests: u32) {
        let Some(rule) = Limit::per_subscription(limit) else { return };
        let rate_limits = &mut self.state.lock().rate_limits;
        for _ in 0..requests {
            rate_limits.take(format!("{SUBSCRIPTION} {limit}"), rule, Instant::now()).ok();
        }
    }

    /// Fills every bucket and lifts every penalty.
    pub fn reset_rate_limits(&self) {
        self.state.lock().rate_limits = RateLimits::default();
    }
}

impl RateLimits {
    /// Counts a call. Gives the headers for its answer, or a 429.
    pub(crate) fn admit(&mut self, call: &Call, older_windows: bool) -> Outcome<Vec<(String, String)>> {
        let subscription = call.path.split('/').nth(2).unwrap_or_default().to_lowercase();
        let mut headers = vec![self.admit_to_arm(call, &subscription)?];
        let mut remainders = Vec::new();
        for scope in provider_scopes(call, &subscription, older_windows) {
            let name = format!("{}{}", call.policy, scope.suffix);
            let refuse = |wait| with_retry_after(provider_refusal(&name), wait);
            let remaining = self.take(scope.key, scope.limit, call.at).map_err(refuse)?;
            remainders.push(format!("Microsoft.Compute/{name};{remaining}"));
        }
        if !remainders.is_empty() && !call.policy.starts_with("Network") {
            // Azure sends this remainder of zero on calls that succeed.
            if call.is_write() && call.shape.starts_with("virtualmachinescalesets") {
                remainders.push("Microsoft.Compute/VmssQueuedVMOperations;0".into());
            }
            headers.push(("x-ms-ratelimit-remaining-resource".into(), remainders.join(",")));
        }
        Ok(headers)
    }

    fn admit_to_arm(&mut self, call: &Call, subscription: &str) -> Outcome<(String, String)> {
        let bucket = match call.method {
            Method::GET => "reads",
            Method::DELETE => "deletes",
            _ => "writes",
        };
        let header = format!("x-ms-ratelimit-remaining-subscription-{bucket}");
        let key = format!("{subscription} {bucket}");
        match Limit::per_subscription(bucket).map_or(Ok(0), |limit| self.take(key, limit, call.at)) {
            Ok(remaining) => Ok((header, remaining.to_string())),
            Err(wait) => {
                let message = "Too many requests for this subscription.";
                let refusal = with_retry_after(Answer::error(429, "SubscriptionRequestsThrottled", message), wait);
                Err(refusal.with(&header, 0).with("x-ms-failure-cause", "gateway"))
            }
        }
    }

    /// What remains after this request, or how long the request must wait.
    fn take(&mut self, key: String, limit: Limit, now: Instant) -> Result<u32, Duration> {
        if let Some(penalty) = self.penalties.get_mut(&key)
            && now < penalty.until
        {
            if now > *penalty.first_refusal_at.get_or_insert(now) + IN_FLIGHT {
                penalty.until = now + penalty.length;
            }
            return Err(penalty.until - now);
        }
        let bucket = self.buckets.entry(key).or_insert(Bucket { remaining: limit.capacity, refilled_at: now });
        let periods = ((now - bucket.refilled_at).as_nanos() / limit.period.as_nanos()) as u32;
        bucket.remaining = bucket.remaining.saturating_add(periods.saturating_mul(limit.refill)).min(limit.capacity);
        bucket.refilled_at += limit.period * periods;
        bucket.remaining = bucket.remaining.checked_sub(1).ok_or(bucket.refilled_at + limit.period - now)?;
        Ok(bucket.remaining)
    }
}

fn provider_scopes(call: &Call, subscription: &str, older_windows: bool) -> Vec<Scope> {
    let policy = call.policy;
    let shared_key = format!("{subscription} {policy}");
    let is_scale_set_list = policy == "HighCostGetVMScaleSet";
    if older_windows && is_scale_set_list {
        return vec![
            Scope { suffix: "3Min", key: shared_key.clone(), limit: Limit::fixed_window(190, 3 * MINUTE) },
            Scope { suffix: "30Min", key: shared_key + " long", limit: Limit::fixed_window(900, 30 * MINUTE) },
        ];
    }
    let mut scopes = Vec::new();
    if let Some(limit) = Limit::per_subscription(policy) {
        scopes.push(Scope { suffix: "SubscriptionMaximum", key: shared_key, limit });
    }
    if let Some(limit) = Limit::per_resource(call) {
        let resource = if is_scale_set_list { call.top_level_id() } else { call.path.clone() }.to_lowercase();
        let key = format!("{policy} {}", resource.trim_end_matches("/instanceview"));
        scopes.push(Scope { suffix: "Resource", key, limit });
    }
    scopes
}

fn with_retry_after(refusal: Answer, wait: Duration) -> Answer {
    refusal.with("retry-after", wait.as_secs_f64().ceil())
}

fn provider_refusal(bucket: &str) -> Answer {
    if bucket.starts_with("Network") {
        let details = [json!({"code": "RetryableErrorDueToTooManyCalls", "message": "Too many calls."})];
        return Answer::json(429, &json!({"error": {"code": "TooManyRequests", "details": details}}));
    }
    let message = json!({"operationGroup": bucket}).to_string();
    let details = [json!({"code": "TooManyRequests", "target": bucket, "message": message})];
    Answer::json(429, &json!({"error": {"code": "OperationNotAllowed", "details": details}}))
        .with("x-ms-ratelimit-remaining-resource", format!("Microsoft.Compute/{bucket};0"))
}
