//! The fields in which two versions of a resource differ.
//!
//! The comparison works on JSON text and parses only the parts that differ, so that a small change of a large load
//! balancer costs little.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::Name;

/// Fields that Azure maintains, and that no write changes.
pub const BOOKKEEPING: [&str; 4] = ["etag", "provisioningState", "resourceGuid", "type"];

/// A log line names this many fields, and counts the rest.
const MAX_NAMED: usize = 20;

/// One field that is added, changed or removed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FieldChange {
    /// The field, such as `probes[name].port`. The `properties` level is left out.
    pub path: String,
    /// The name of the child resource that the field is, or is in.
    pub child: Option<Name>,
    /// The old value; null if the field is added.
    pub before: Value,
    /// The new value; null if the field is removed.
    pub after: Value,
}

/// The fields that differ, in the order of their paths. Child resources are matched by name.
pub fn changed_fields(before: &Value, after: &Value) -> Vec<FieldChange> {
    let mut changes = Vec::new();
    compare("", None, &before.to_string(), &after.to_string(), &mut |path, child, before, after| {
        changes.push(FieldChange {
            path: path.to_owned(),
            child: child.cloned(),
            before: serde_json::from_str(before).unwrap_or_default(),
            after: serde_json::from_str(after).unwrap_or_default(),
        });
    });
    changes
}

/// The paths that differ, for the audit log, as `+added ~changed -removed`. Values are left out, since they can be secrets.
pub(crate) fn summary(before: &str, after: &str) -> String {
    let mut words = Vec::new();
    let mut count = 0;
    compare("", None, before, after, &mut |path, _, before, after| {
        count += 1;
        if count <= MAX_NAMED {
            let sign = match (is_empty(before), is_empty(after)) {
                (true, _) => '+',
                (_, true) => '-',
                _ => '~',
            };
            words.push(format!("{sign}{path}"));
        }
    });
    if count > MAX_NAMED {
        words.push(format!("and {} more", count - MAX_NAMED));
    }
    words.join(" ")
}

pub(crate) const NULL: &str = "null";

/// Calls `report` with the path, the outermost child, the old JSON and the new JSON of each field that differs.
fn compare(
    path: &str,
    child: Option<&Name>,
    before: &str,
    after: &str,
    report: &mut impl FnMut(&str, Option<&Name>, &str, &str),
) {
    if is_equivalent(path, before, after) {
        return;
    }
    if let (Some(old), Some(new)) = (children_by_name(before), children_by_name(after)) {
        for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let path = format!("{path}[{name}]");
            let child = child.or(Some(name));
            match (old.get(name), new.get(name)) {
                (Some(old), Some(new)) => compare(&path, child, old, new, report),
                (old, new) => report(&path, child, old.unwrap_or(&NULL), new.unwrap_or(&NULL)),
            }
        }
    } else if let (Some(old), Some(new)) = (fields(before), fields(after)) {
        let is_resource = !path.ends_with("sku") && (old.contains_key("name") || new.contains_key("name"));
        for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let is_ignored = BOOKKEEPING.contains(&key.as_str()) || (is_resource && (key == "id" || key == "name"));
            // A tag can have any name.
            if is_ignored && !path.ends_with("tags") {
                continue;
            }
            let inner = match (path, key.as_str()) {
                (_, "properties") => path.to_owned(),
                ("", _) => key.clone(),
                _ => format!("{path}.{key}"),
            };
            let [old, new] = [&old, &new].map(|fields| fields.get(key).map_or(NULL, |value| value.get()));
            compare(&inner, child, old, new, report);
        }
    } else {
        report(path, child, before, after);
    }
}

/// Azure changes the case of ids and enumerations, and adds empty lists. Only a probe's path depends on its case.
fn is_equivalent(path: &str, before: &str, after: &str) -> bool {
    let ignores_case = before.starts_with('"') && !path.ends_with("requestPath");
    before == after || (ignores_case && before.eq_ignore_ascii_case(after)) || (is_empty(before) && is_empty(after))
}

fn is_empty(json: &str) -> bool {
    matches!(json, NULL | "[]" | "{}")
}

/// The fields of an object. Null is an object without fields.
fn fields(json: &str) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::from_str::<Option<_>>(json).ok().map(Option::unwrap_or_default)
}

/// The items of a list, if each has a name. Null is an empty list.
fn children_by_name(json: &str) -> Option<BTreeMap<Name, &str>> {
    #[derive(Deserialize)]
    struct Named {
        name: Name,
    }
    let items: Option<Vec<&RawValue>> = serde_json::from_str(json).ok()?;
    let mut children = BTreeMap::new();
    for item in items.unwrap_or_default() {
        let Named { name } = serde_json::from_str(item.get()).ok()?;
        children.insert(name, item.get());
    }
    Some(children)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn children_are_matched_by_name_and_bookkeeping_is_left_out() {
        let before = json!({"etag": "1", "tags": {"type": "a"}, "properties": {"probes": [
            {"name": "x", "id": "1", "properties": {"port": 1, "protocol": "Tcp", "requestPath": "/a"}},
            {"name": "y"},
        ]}});
        let after = json!({"etag": "2", "tags": {"type": "b"}, "properties": {"rules": [], "probes": [
            {"name": "z"},
            {"name": "X", "properties": {"port": 2, "protocol": "TCP", "requestPath": "/A"}},
        ]}});
        assert_eq!(
            summary(&before.to_string(), &after.to_string()).to_lowercase(),
            "~probes[x].port ~probes[x].requestpath -probes[y] +probes[z] ~tags.type"
        );
        let port = &changed_fields(&before, &after)[0];
        assert_eq!((&port.before, &port.after), (&json!(1), &json!(2)));
    }

    #[test]
    fn a_summary_has_no_values_and_a_bounded_length() {
        let parameters: Value = (0..30).map(|at| (format!("key{at:02}"), json!({"value": "hunter2"}))).collect();
        let text = summary(NULL, &json!({"properties": {"parameters": parameters}}).to_string());
        assert!(text.starts_with("+parameters.key00.value ") && text.ends_with(" and 10 more"), "{text}");
        assert!(!text.contains("hunter2"));
    }
}
