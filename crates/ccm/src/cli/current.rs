//! Azure's resources as they are. After a dry run, a plain read gives them as they would be.

use std::collections::BTreeMap;

use azure_ccm_arm::{Call, Change, Priority, ResourceId};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Session;

/// A resource as it is, and as the controllers would have it. Null is absent.
#[derive(Clone, Default)]
pub(super) struct Versions {
    pub(super) current: Value,
    pub(super) planned: Value,
}

impl Versions {
    pub(super) async fn read(session: &Session, id: &ResourceId) -> Result<Self, String> {
        if let Some(change) = session.dry_run.changes().remove(id) {
            return Ok(Self { current: change.before.unwrap_or_default(), planned: change.after.unwrap_or_default() });
        }
        let found = session.context.azure.find::<Value>(id, &Call::new(Priority::Normal)).await;
        let current = found.map_err(|error| format!("cannot read {id}: {error}"))?.unwrap_or_default();
        Ok(Self { planned: current.clone(), current })
    }

    /// A child, such as one of a load balancer's `probes`.
    pub(super) fn child(&self, collection: &str, name: &str) -> Self {
        let find = |resource: &Value| {
            let mut children = resource["properties"][collection].as_array().into_iter().flatten();
            let has_name = |child: &&Value| child["name"].as_str().is_some_and(|own| own.eq_ignore_ascii_case(name));
            children.find(has_name).cloned().unwrap_or_default()
        };
        Self { current: find(&self.current), planned: find(&self.planned) }
    }
}

/// `None` for a resource that is absent.
pub(super) fn typed<T: DeserializeOwned>(document: &Value) -> Result<Option<T>, String> {
    serde::Deserialize::deserialize(document).map_err(|error| format!("cannot understand {}: {error}", document["id"]))
}

/// The resources that would be written for the Service with this `namespace/name`.
pub(super) fn written_for<'a>(
    changes: &'a BTreeMap<ResourceId, Change>,
    service: &'a str,
) -> impl Iterator<Item = (&'a ResourceId, &'a Change)> {
    changes.iter().filter(move |(_, change)| {
        change.causes.iter().any(|cause| cause.objects.iter().any(|object| &**object == service))
    })
}
