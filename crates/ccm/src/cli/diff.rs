//! Showing the fields in which two of Azure's documents differ.

use azure_ccm_arm::{
    DryRun, Name,
    diff::{BOOKKEEPING, changed_fields},
};
use serde::Serialize;
use serde_json::Value;

use super::printer::short;

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Field {
    /// Such as `probes[name].port`.
    pub(super) path: String,
    #[serde(skip)]
    pub(super) child: Option<Name>,
    pub(super) before: Value,
    pub(super) after: Value,
    /// The Service that the field belongs to, if the name of its child resource tells.
    pub(super) service: Option<String>,
}

pub(super) fn fields(before: &Value, after: &Value) -> Vec<Field> {
    changed_fields(before, after)
        .into_iter()
        .map(|change| Field {
            path: change.path,
            child: change.child,
            before: tidy(&change.before),
            after: tidy(&change.after),
            service: None,
        })
        .collect()
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// Shows a child resource by its properties, and an address that Azure has yet to choose in words.
fn tidy(value: &Value) -> Value {
    match value {
        Value::Object(child) if child.contains_key("name") && child.contains_key("properties") => {
            tidy(&child["properties"])
        }
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, value)| !BOOKKEEPING.contains(&key.as_str()) && !is_empty(value))
            .map(|(key, value)| (key.clone(), tidy(value)))
            .collect(),
        Value::Array(items) => items.iter().map(tidy).collect(),
        Value::String(text) if text.parse().is_ok_and(DryRun::is_stand_in) => "(chosen by Azure)".into(),
        other => other.clone(),
    }
}

/// A value on one line. A reference to another resource is shown by that resource's name.
pub(super) fn show(value: &Value) -> String {
    match value {
        Value::Object(reference) if reference.len() == 1 && reference.contains_key("id") => {
            show(&reference["id"]).rsplit('/').next().unwrap_or_default().to_owned()
        }
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}={}", show(value))).collect::<Vec<_>>().join(" ")
        }
        Value::Array(items) => format!("[{}]", items.iter().map(show).collect::<Vec<_>>().join(", ")),
        Value::String(text) => short(text),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_child_is_shown_by_its_properties() {
        let properties =
            json!({"address": "240.0.0.1", "subnet": {"id": "/a/nodes"}, "provisioningState": "Succeeded"});
        let after = json!({"properties": {"frontends": [{"name": "web", "properties": properties}]}});
        let [field] = &fields(&Value::Null, &after)[..] else { panic!("expected one field") };
        assert_eq!(field.path, "frontends[web]");
        assert_eq!(show(&field.after), "address=(chosen by Azure) subnet=nodes");
    }
}
