//! The fields in which two of Azure's documents differ.

use std::collections::{BTreeMap, BTreeSet};

use azure_ccm_arm::{DryRun, Name};
use serde::Serialize;
use serde_json::Value;

/// Azure's own bookkeeping.
const IGNORED: [&str; 4] = ["etag", "provisioningState", "resourceGuid", "type"];

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Field {
    /// Such as `probes[name].port`.
    pub(super) path: String,
    pub(super) before: Value,
    pub(super) after: Value,
    /// The Service that it belongs to, if its name says.
    pub(super) service: Option<String>,
}

pub(super) fn fields(before: &Value, after: &Value) -> Vec<Field> {
    let mut found = Vec::new();
    compare("", before, after, &mut found);
    found
}

fn is_empty(value: &Value) -> bool {
    value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(serde_json::Map::is_empty)
}

/// The items of a list by their names, if all have one.
fn by_name(list: &Value) -> Option<BTreeMap<Name, &Value>> {
    if list.is_null() {
        Some(BTreeMap::new())
    } else {
        list.as_array()?.iter().map(|item| Some((item["name"].as_str()?.into(), item))).collect()
    }
}

fn compare(path: &str, before: &Value, after: &Value, found: &mut Vec<Field>) {
    let is_same_text =
        before.as_str().zip(after.as_str()).is_some_and(|(before, after)| before.eq_ignore_ascii_case(after));
    if before == after || is_same_text || (is_empty(before) && is_empty(after)) {
        return;
    }
    if let Some((old, new)) = by_name(before).zip(by_name(after)) {
        for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let (path, [old, new]) =
                (format!("{path}[{name}]"), [&old, &new].map(|items| items.get(name).copied().unwrap_or(&Value::Null)));
            if old.is_null() || new.is_null() {
                found.push(field(path, old, new))
            } else {
                compare(&path, old, new, found)
            }
        }
    } else if [before, after].iter().all(|side| side.is_object() || side.is_null()) {
        let is_named = [before, after].iter().any(|side| side["name"].is_string())
            && !path.ends_with("sku")
            && !path.ends_with("tags");
        let keys: BTreeSet<_> =
            [before, after].into_iter().filter_map(Value::as_object).flat_map(serde_json::Map::keys).collect();
        for key in keys.into_iter().filter(|key| {
            path.ends_with("tags")
                || !(IGNORED.contains(&key.as_str()) || (is_named && (*key == "id" || *key == "name")))
        }) {
            let inner = if key == "properties" { path.to_owned() } else { format!("{path}.{key}") };
            compare(inner.trim_start_matches('.'), &before[key], &after[key], found);
        }
    } else {
        found.push(field(path.to_owned(), before, after));
    }
}

fn field(path: String, before: &Value, after: &Value) -> Field {
    Field { path, before: tidy(before), after: tidy(after), service: None }
}

/// A part is shown by its properties, and an address that Azure has yet to choose by words.
fn tidy(value: &Value) -> Value {
    match value {
        Value::Object(part) if part.contains_key("name") && part.contains_key("properties") => {
            tidy(&part["properties"])
        }
        Value::Object(fields) => fields
            .iter()
            .filter(|(key, value)| !IGNORED.contains(&key.as_str()) && !is_empty(value))
            .map(|(key, value)| (key.clone(), tidy(value)))
            .collect(),
        Value::Array(items) => items.iter().map(tidy).collect(),
        Value::String(text) if text.parse().is_ok_and(DryRun::is_stand_in) => "(chosen by Azure)".into(),
        other => other.clone(),
    }
}

/// A value on one line.
pub(super) fn show(value: &Value) -> String {
    match value {
        Value::Object(link) if link.len() == 1 && link.contains_key("id") => {
            show(&link["id"]).rsplit('/').next().unwrap_or_default().to_owned()
        }
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}={}", show(value))).collect::<Vec<_>>().join(" ")
        }
        Value::Array(items) => format!("[{}]", items.iter().map(show).collect::<Vec<_>>().join(", ")),
        Value::String(text) => super::printer::short(text),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn parts_are_matched_by_name_and_bookkeeping_is_left_out() {
        let before = json!({"etag": "1", "tags": {"type": "a"}, "properties": {"probes": [{"name": "x", "id": "1", "properties": {"port": 1, "protocol": "Tcp"}}, {"name": "y"}]}});
        let after = json!({"etag": "2", "tags": {"type": "b"}, "properties": {"probes": [{"name": "z", "properties": {"at": "240.0.0.1"}}, {"name": "X", "properties": {"port": 2, "protocol": "TCP"}}]}});
        let lines: Vec<_> = fields(&before, &after)
            .iter()
            .map(|field| format!("{}: {} -> {}", field.path, show(&field.before), show(&field.after)))
            .collect();
        assert_eq!(
            lines,
            [
                "probes[X].port: 1 -> 2",
                "probes[y]: name=y -> null",
                "probes[z]: null -> at=(chosen by Azure)",
                "tags.type: a -> b"
            ]
        );
    }
}
