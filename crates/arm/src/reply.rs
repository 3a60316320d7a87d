//! Reading Azure's answers: errors, kinds of 429, and `Retry-After`.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, Response};
use serde_json::Value;

use crate::{Error, Fault, Missing};

/// No wait that Azure is known to ask for comes near this; a garbled header must not stop us for good.
const MAX_WAIT: Duration = Duration::from_hours(1);
const MAX_MESSAGE: usize = 2000;
const MAX_ERROR_PARTS: usize = 32;

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// The wait that an answer asks for, in milliseconds, seconds or as a date.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let number = |name, unit: f64| {
        let count = header(headers, name)?.parse::<f64>().ok().filter(|count| *count >= 0.0)?;
        Some(Duration::try_from_secs_f64(count * unit).unwrap_or(MAX_WAIT))
    };
    let date = |name| httpdate::parse_http_date(header(headers, name)?).ok();
    // A date is measured against the server's own date if there is one, so that our clock need not be right.
    let until_date = || date("retry-after")?.duration_since(date("date").unwrap_or_else(SystemTime::now)).ok();
    let wait = number("retry-after-ms", 0.001).or_else(|| number("x-ms-retry-after-ms", 0.001));
    wait.or_else(|| number("retry-after", 1.0)).or_else(until_date).map(|wait| wait.min(MAX_WAIT))
}

/// The error in an answer's body, with or without its wrapper. A body that is not JSON gives a fault with only a status.
pub(crate) fn fault(response: &Response<Bytes>) -> Fault {
    let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let error = body.get("error").filter(|error| error.is_object()).unwrap_or(&body);
    let mut fault = Fault {
        status: response.status().as_u16(),
        code: error["code"].as_str().unwrap_or_default().into(),
        correlation_id: header(response.headers(), "x-ms-correlation-request-id").map(str::to_owned),
        ..Fault::default()
    };
    // Breadth first, over the error, its details and its inner errors.
    let mut parts = VecDeque::from([error]);
    for position in 0..MAX_ERROR_PARTS {
        let Some(part) = parts.pop_front() else { break };
        if position > 0 {
            fault.detail_codes.extend(part["code"].as_str().map(Into::into));
        }
        fault.targets.extend(part["target"].as_str().map(Into::into));
        if let Some(message) = part["message"].as_str().filter(|message| !fault.message.contains(message)) {
            fault.message = format!("{} {message}", fault.message).trim().chars().take(MAX_MESSAGE).collect();
        }
        parts.extend(part["details"].as_array().into_iter().flatten());
        parts.extend(part.get("innererror").or(part.get("innerError")));
    }
    fault
}

fn is_busy(fault: &Fault) -> bool {
    const COLLISIONS: [&str; 6] = [
        "AnotherOperationInProgress",
        "CanceledAndSupersededDueToAnotherOperation",
        "ConflictingConcurrentWriteNotAllowed",
        "OperationPreempted",
        // It has been seen with status 400 as well as 429.
        "ReferencedResourceNotProvisioned",
        "RetryableErrorDueToAnotherOperation",
    ];
    let is_retryable = fault.status == 429 && fault.code == "RetryableError" && !names_a_limit(fault);
    is_retryable || COLLISIONS.iter().any(|code| fault.has_code(code))
}

fn names_a_limit(fault: &Fault) -> bool {
    ["TooManyRequests", "RetryableErrorDueToTooManyCalls", "RetryableErrorDueTooHighReadDataSize"]
        .iter()
        .any(|code| fault.has_code(code))
}

/// Whether a limit was reached, as opposed to the resource being busy.
pub(crate) fn is_throttling(fault: &Fault) -> bool {
    fault.status == 429 && !is_busy(fault)
}

/// The error for a 4xx answer that is not throttling, or for an operation that ended badly.
pub(crate) fn refusal(fault: Fault, headers: &HeaderMap) -> Error {
    let missing = [
        ("ResourceNotFound", Missing::Resource),
        ("NotFound", Missing::Resource),
        ("ParentResourceNotFound", Missing::Resource),
        ("ResourceGroupNotFound", Missing::Group),
        ("SubscriptionNotFound", Missing::Subscription),
    ];
    // A 404 without one of these codes may come from a proxy, and says nothing.
    let missing = missing.into_iter().find(|(code, _)| fault.code == *code).map(|(_, missing)| missing);
    let fault = Arc::new(fault);
    match (fault.status, missing) {
        _ if is_busy(&fault) => Error::Busy { fault, retry_after: retry_after(headers) },
        (..300, _) => Error::Failed(fault),
        (404, Some(missing)) => Error::NotFound { missing, fault },
        (412, _) => Error::Changed(fault),
        // A 401 is not `Forbidden`: callers take that for a missing right, and stop using the feature that needs it.
        (401, _) => Error::SignIn(format!("Azure does not take the token: {fault}").into()),
        (403, _) => Error::Forbidden(fault),
        _ => Error::Refused(fault),
    }
}
