//! Compares all of two answers but their documents: status, error codes, and the headers that the client reads.

use std::collections::BTreeSet;

use crate::recording::Exchange;

/// The codes among an error's details by which the client tells one kind of 429 from another.
const DETAIL_CODES: [&str; 2] = ["ReferencedResourceNotProvisioned", "RetryableErrorDueToAnotherOperation"];
/// Buckets that Compute reports beside that of the call's own policy, and that the client does not follow.
const SIDE_BUCKETS: [&str; 3] = ["VMScaleSetBatchedVMRequests", "VMScaleSetVMViews", "VmssQueuedVMOperations"];

/// `keeps_retry_after` says whether the recording has kept that header at all.
pub(super) fn differences(recorded: &Exchange, simulated: &Exchange, keeps_retry_after: bool) -> Vec<String> {
    let mut differences = Vec::new();
    let mut compare = |what: &str, describe: &dyn Fn(&Exchange) -> String| {
        if describe(recorded) != describe(simulated) {
            differences.push(format!("{what}: Azure {}, arm-sim {}", describe(recorded), describe(simulated)));
        }
    };
    compare("status", &|answer| {
        let details = DETAIL_CODES.into_iter().filter(|code| answer.error_code() != *code && answer.has_code(code));
        let codes: Vec<_> = [answer.error_code()].into_iter().chain(details).collect();
        format!("{} {}", answer.status, codes.join("/")).trim().to_owned()
    });
    if recorded.status != simulated.status {
        return differences;
    }
    let presence = |answer: &Exchange, header: &str| {
        if answer.header(header).is_some() { "sends it" } else { "does not send it" }.to_owned()
    };
    let is_write = recorded.method != "GET";
    if is_write {
        compare("Azure-AsyncOperation", &|answer| presence(answer, "azure-asyncoperation"));
        compare("Location", &|answer| presence(answer, "location"));
    } else {
        compare("the operation's status", &|answer| answer.response["status"].to_string());
    }
    if keeps_retry_after && is_write && recorded.is_success() {
        compare("Retry-After", &|answer| answer.header("retry-after").unwrap_or("none").to_owned());
    } else if keeps_retry_after {
        // The wait after a poll or a collision varies from one answer to the next.
        compare("Retry-After", &|answer| presence(answer, "retry-after"));
    }
    // Older answers name fixed windows, which the simulator has only as a knob for lists.
    if buckets(recorded).iter().any(|bucket| bucket.ends_with("SubscriptionMaximum")) {
        compare("the throttling policy", &|answer| Vec::from_iter(buckets(answer)).join(" and "));
    }
    differences
}

fn buckets(answer: &Exchange) -> BTreeSet<&str> {
    let entries = answer.header("x-ms-ratelimit-remaining-resource").unwrap_or_default().split(',');
    let names = entries.filter_map(|entry| entry.trim().strip_prefix("Microsoft.Compute/")?.split(';').next());
    names.filter(|name| !SIDE_BUCKETS.iter().any(|side| name.starts_with(side))).collect()
}
