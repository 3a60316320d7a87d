//! Azure Stack Hub with Standard load balancers and AD FS.
//!
//! This is written from Azure Stack Hub's documentation. No recording of a stamp exists, so the error codes are guesses.
//! Where the documentation is silent, the simulator takes the reading that is harder on a client.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{
    Call, Knobs,
    answer::{Answer, Outcome},
    json::{items, text},
};

/// A stamp's audience has a GUID, and cannot be worked out from its URL.
const AUDIENCE: &str = "https://management.adfs.stack.invalid/6d1f0c52-0000-4000-8000-000000000000";
const TOKEN_PATH: &str = "/adfs/oauth2/token";
const MAX_IDLE_TIMEOUT_MINUTES: u64 = 30;

impl Knobs {
    /// Makes the simulator an Azure Stack Hub. Call this before adding VMs, and after [`Knobs::randomize`].
    ///
    /// A client then needs `cloud: AzureStackCloud` and an application's credential, since a stamp has no managed identity.
    pub fn use_azure_stack(&mut self) {
        self.azure_stack = true;
        self.vm_zones = false;
        self.dual_stack = false;
        self.dropped_fields.push("probes.probeThreshold".into());
    }
}

/// The answer at `/metadata/endpoints`: one object, with no name and no URL of ARM.
pub(crate) fn describe_cloud(call: &Call) -> Answer {
    if call.parameter("api-version") != Some("1.0") {
        return Answer::error(400, "InvalidApiVersionParameter", "The only supported api-version is 1.0.");
    }
    let authentication = json!({"loginEndpoint": format!("{}/adfs", call.origin), "audiences": [AUDIENCE]});
    Answer::json(200, &json!({"portalEndpoint": "https://portal.stack.invalid/", "authentication": authentication}))
}

/// Whether AD FS would take a request for a token with these `fields`, given a good credential.
pub(crate) fn is_valid_token_request(call: &Call, fields: &HashMap<String, String>) -> bool {
    let has_audience = fields.get("scope").is_some_and(|scope| *scope == format!("{AUDIENCE}/.default"));
    call.is_write() && call.path == TOKEN_PATH && has_audience
}

/// Refuses what a stamp lacks, and returns the call without the query parameters that its API versions ignore.
pub(crate) fn admit(call: &Call) -> Outcome<Call> {
    check_api_version(call)?;
    let is_pool_write = call.is_write() && call.shape.starts_with("loadbalancers/*/");
    if is_pool_write || call.shape.starts_with("privatelinkservices") {
        return Err(Answer::error(404, "InvalidResourceType", format!("{} is not available.", call.kind())));
    }
    if let Some(feature) = missing_feature(&call.body) {
        return Err(Answer::error(400, "FeatureNotSupported", format!("Azure Stack Hub does not support {feature}.")));
    }

    let mut call = call.clone();
    if call.shape == "virtualmachines" {
        call.query.retain(|name, _| !["statusOnly", "$expand", "$filter"].contains(&name.as_str()));
    }
    Ok(call)
}

fn check_api_version(call: &Call) -> Outcome<()> {
    // Polls and the provider's own description are not versioned by the resource's type.
    let newest = match call.provider().to_lowercase().as_str() {
        _ if call.shape.starts_with("locations/") => return Ok(()),
        _ if call.shape.is_empty() => "2019-10-01",
        "microsoft.network" => "2018-11-01",
        "microsoft.compute" if call.shape.starts_with("disks") => "2019-07-01",
        "microsoft.compute" => "2020-06-01",
        "microsoft.storage" => "2019-06-01",
        "microsoft.authorization" => "2016-09-01",
        _ => "2019-10-01",
    };
    let asked = call.parameter("api-version").unwrap_or_default();
    if asked > newest {
        let message = format!("The api-version {asked} is not supported. The newest is {newest}.");
        return Err(Answer::error(400, "InvalidApiVersionParameter", message));
    }
    Ok(())
}

/// The first feature that `document` uses, at any depth, and that a stamp lacks.
fn missing_feature(document: &Value) -> Option<&'static str> {
    let Some(fields) = document.as_object() else {
        return items(document).iter().find_map(missing_feature);
    };
    fields.iter().find_map(|(name, value)| match name.as_str() {
        "zones" if !items(value).is_empty() => Some("availability zones"),
        "loadBalancerBackendAddresses" if items(value).iter().any(has_ip_address) => Some("IP-based backend pools"),
        "publicIPAddressVersion" | "privateIPAddressVersion" if text(value).eq_ignore_ascii_case("IPv6") => {
            Some("IPv6")
        }
        "idleTimeoutInMinutes" if value.as_u64() > Some(MAX_IDLE_TIMEOUT_MINUTES) => {
            Some("an idle timeout over 30 minutes")
        }
        _ => missing_feature(value),
    })
}

fn has_ip_address(member: &Value) -> bool {
    member["properties"]["ipAddress"].is_string()
}

/// Takes from an answer the fields that a stamp's API versions lack.
pub(crate) fn trim_answer(call: &Call, mut answer: Answer) -> Answer {
    let mut missing_fields = vec!["zoneMappings", "loadBalancerBackendAddresses"];
    if !call.is_to_network() && !call.shape.contains("networkinterfaces") {
        missing_fields.push("etag");
        answer.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("etag"));
    }
    if let Ok(mut body) = serde_json::from_str(&answer.body) {
        remove_fields(&mut body, &missing_fields);
        answer.body = body.to_string();
    }
    answer
}

fn remove_fields(value: &mut Value, names: &[&str]) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, _| !names.contains(&name.as_str()));
            fields.values_mut().for_each(|field| remove_fields(field, names));
        }
        Value::Array(list) => list.iter_mut().for_each(|item| remove_fields(item, names)),
        _ => {}
    }
}
