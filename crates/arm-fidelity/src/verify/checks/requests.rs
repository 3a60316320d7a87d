//! What holds for any resource: the end of an operation, names, tags and sizes.

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Check, PUBLIC_IP, outcome};
use crate::{
    recording::Exchange,
    verify::{
        arm::require_success,
        lab::{Lab, versioned},
        request::Request,
    },
};

pub(super) const CHECKS: &[Check] = &[
    Check {
        name: "get-shows-operation-end",
        assumption: "A GET shows Succeeded, or 404, just when the operation ends",
        expected: "in step",
        paid_resources: &[PUBLIC_IP],
        run: |lab| Box::pin(get_shows_operation_end(lab)),
    },
    Check {
        name: "tags-as-sent",
        assumption: "No policy of this subscription edits tags",
        expected: "as sent",
        paid_resources: &[],
        run: |lab| Box::pin(tags_as_sent(lab)),
    },
    Check {
        name: "long-tag-value",
        assumption: "A tag's value has at most 256 characters",
        expected: "refused with 400",
        paid_resources: &[],
        run: |lab| Box::pin(async { put_tag(lab, &"v".repeat(256), &"v".repeat(257)).await }),
    },
    Check {
        name: "null-tag-value",
        assumption: "The tag value null is reserved, unless spaces surround it",
        expected: "refused with 400",
        paid_resources: &[],
        run: |lab| Box::pin(put_tag(lab, " null ", "null")),
    },
    Check {
        name: "name-ending",
        assumption: "A network resource's name cannot end in a hyphen",
        expected: "refused with 400",
        paid_resources: &[],
        run: |lab| Box::pin(name_ending(lab)),
    },
    Check {
        name: "unknown-ip-tag",
        assumption: "An IP tag of an unknown type is refused at once",
        expected: "refused with 400",
        paid_resources: &[PUBLIC_IP],
        run: |lab| Box::pin(unknown_ip_tag(lab)),
    },
    Check {
        name: "request-size",
        assumption: "A request has at most 4 MB",
        expected: "refused with 413",
        paid_resources: &[],
        run: |lab| Box::pin(request_size(lab)),
    },
];

async fn get_shows_operation_end(lab: &Lab<'_>) -> Result<String> {
    let id = lab.id("Network/publicIPAddresses", "");
    let creation = require_success(lab.begin(Request::put(&id, &lab.public_ip_body())).await?)?;
    let has_address = |read: &Exchange| read.response["properties"]["ipAddress"].is_string();
    let is_ready = |read: &Exchange| read.provisioning_state() == "Succeeded";
    if let Some(difference) = watch(lab, &id, &creation, is_ready).await? {
        return Ok(format!("Succeeded {difference}"));
    }
    if !has_address(&lab.try_get(&id).await?) {
        return Ok("Succeeded without an address".into());
    }
    let deletion = require_success(lab.begin(Request::delete(&id)).await?)?;
    let difference = watch(lab, &id, &deletion, |read| read.status == 404).await?;
    Ok(difference.map_or("in step".into(), |difference| format!("404 {difference}")))
}

/// Reads a resource and polls its operation in turn, and says how the two were out of step, if they were.
async fn watch(
    lab: &Lab<'_>,
    id: &str,
    accepted: &Exchange,
    shows_end: impl Fn(&Exchange) -> bool,
) -> Result<Option<&'static str>> {
    const MAX_ROUNDS: usize = 600;
    for _ in 0..MAX_ROUNDS {
        let showed_end = shows_end(&lab.try_get(id).await?);
        if lab.has_ended(accepted).await? {
            return Ok(if shows_end(&lab.try_get(id).await?) { None } else { Some("comes late") });
        }
        if showed_end {
            return Ok(Some("comes early"));
        }
        sleep(Duration::from_millis(300)).await;
    }
    bail!("the operation does not end")
}

async fn tags_as_sent(lab: &Lab<'_>) -> Result<String> {
    let tags = json!({"team": "Verify", "k8s-azure-service": "default/web"});
    let body = json!({"location": lab.place.location, "tags": tags});
    let stored = lab.put(&lab.id("Network/networkSecurityGroups", ""), &body).await?;
    let keeps_all = tags.as_object().into_iter().flatten().all(|(name, value)| stored["tags"][name] == *value);
    Ok(match keeps_all {
        true if stored["tags"] == tags => "as sent",
        true => "tags added",
        false => "values replaced",
    }
    .into())
}

/// Writes a tag with a value that must pass, and then with one that is expected not to.
async fn put_tag(lab: &Lab<'_>, valid: &str, invalid: &str) -> Result<String> {
    let id = lab.id("Network/networkSecurityGroups", "");
    let body = |value: &str| json!({"location": lab.place.location, "tags": {"tag": value}});
    lab.put(&id, &body(valid)).await?;
    outcome(&lab.try_write(Request::put(&id, &body(invalid))).await?)
}

async fn name_ending(lab: &Lab<'_>) -> Result<String> {
    lab.put(&lab.id("Network/networkSecurityGroups", "_"), &lab.bare()).await?;
    outcome(&lab.try_write(Request::put(&lab.id("Network/networkSecurityGroups", "-"), &lab.bare())).await?)
}

async fn unknown_ip_tag(lab: &Lab<'_>) -> Result<String> {
    let mut body = lab.public_ip_body();
    body["properties"]["ipTags"] = json!([{"ipTagType": "NoSuchType", "tag": "Internet"}]);
    outcome(&lab.try_write(Request::put(&lab.id("Network/publicIPAddresses", ""), &body)).await?)
}

async fn request_size(lab: &Lab<'_>) -> Result<String> {
    let id = lab.id("Network/networkSecurityGroups", "");
    lab.put(&id, &lab.bare()).await?;
    // A recording has no way to hold white space, so these requests are not recorded.
    let put_padded = async |padding: usize| {
        let body = format!("{{{}\"location\": {}}}", " ".repeat(padding), json!(lab.place.location));
        lab.arm.send_with_body(&Request::put(&versioned(&id), &Value::Null), body.into()).await
    };
    let too_large = put_padded(4_300_000).await?;
    if too_large.is_success() {
        return outcome(&too_large);
    }
    let large = put_padded(3_900_000).await?;
    if large.is_success() { outcome(&too_large) } else { Ok(format!("3.9 MB {}", outcome(&large)?)) }
}
