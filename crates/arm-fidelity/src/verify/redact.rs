//! Makes an exchange fit to be shared.

use serde_json::Value;
use url::Url;

use crate::recording::Exchange;

const MASKED_GUID: &str = "00000000-0000-0000-0000-000000000000";
const LINK_HEADERS: [&str; 2] = ["azure-asyncoperation", "location"];
const KEPT_HEADERS: [&str; 4] = ["etag", "retry-after", "x-ms-failure-cause", "x-ms-ratelimit-remaining-resource"];
/// The other parameters of a URL are the signature of a poll.
const KEPT_PARAMETERS: [&str; 4] = ["api-version", "monitor", "$expand", "$filter"];
const SECRET_FIELDS: [&str; 10] = [
    "adminPassword",
    "adminUsername",
    "clientId",
    "createdBy",
    "customData",
    "keyData",
    "lastModifiedBy",
    "principalId",
    "protectedSettings",
    "tenantId",
];

/// The exchange without credentials, signatures, identities and the subscription's id.
pub(super) fn redacted(mut exchange: Exchange, subscription: &str) -> Exchange {
    let mask = |text: &str| text.replace(subscription, MASKED_GUID).replace(&subscription.to_uppercase(), MASKED_GUID);
    exchange.url = mask(&without_signature(&exchange.url));
    exchange.headers.retain(|name, _| LINK_HEADERS.iter().chain(&KEPT_HEADERS).any(|kept| name == kept));
    for (name, value) in &mut exchange.headers {
        if LINK_HEADERS.contains(&name.as_str()) {
            *value = mask(&without_signature(value));
        }
    }
    // The message of a refusal for lack of rights names the caller.
    if matches!(exchange.status, 401 | 403) {
        exchange.response = serde_json::json!({"error": {"code": exchange.error_code()}});
    }
    redact_body(&mut exchange.request, &mask);
    redact_body(&mut exchange.response, &mask);
    exchange
}

fn without_signature(link: &str) -> String {
    let Ok(signed) = Url::parse(link) else { return String::new() };
    let mut url = signed.clone();
    let kept = signed.query_pairs().filter(|(name, _)| KEPT_PARAMETERS.contains(&name.as_ref()));
    url.query_pairs_mut().clear().extend_pairs(kept);
    url.into()
}

fn redact_body(value: &mut Value, mask: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = mask(text),
        Value::Array(items) => items.iter_mut().for_each(|item| redact_body(item, mask)),
        Value::Object(fields) => {
            fields.retain(|name, _| !SECRET_FIELDS.iter().any(|secret| secret.eq_ignore_ascii_case(name)));
            fields.values_mut().for_each(|field| redact_body(field, mask));
        }
        _ => {}
    }
}
