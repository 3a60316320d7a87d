//! `explain`: one Node or one Service, link by link.

mod node;
mod service;

pub(super) use self::{node::node, service::service};

use azure_ccm_arm::{Call, Priority, ResourceId};
use serde_json::Value;

use crate::cli::Session;

fn parts<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    resource["properties"][collection].as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A resource as it is, and as the controllers would have it. Null is absent.
async fn versions(session: &Session, id: &ResourceId) -> Result<[Value; 2], String> {
    if let Some(change) = session.dry_run.changes().remove(id) {
        return Ok([change.before, change.after].map(Option::unwrap_or_default));
    }
    let found = session
        .context
        .azure
        .find::<Value>(id, &Call::new(Priority::Normal))
        .await
        .map_err(|error| format!("cannot read {id}: {error}"))?;
    Ok([found.clone(), found].map(Option::unwrap_or_default))
}
