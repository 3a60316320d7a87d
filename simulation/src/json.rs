//! Reading and changing plain JSON.

use std::net::IpAddr;

use serde_json::Value;

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn address(value: &Value) -> Option<IpAddr> {
    text(value).parse().ok()
}

/// One collection of an Azure resource.
pub(crate) fn parts<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    items(&resource["properties"][collection])
}

/// The last segment of a reference's id.
pub(crate) fn linked_name(link: &Value) -> &str {
    text(&link["id"]).rsplit('/').next().unwrap_or_default()
}

pub(crate) fn push(list: &mut Value, item: Value) {
    *list = items(list).iter().cloned().chain([item]).collect();
}

pub(crate) fn retain(list: &mut Value, keep: impl FnMut(&Value) -> bool) {
    if let Some(list) = list.as_array_mut() {
        list.retain(keep);
    }
}

/// RFC 7386.
pub(crate) fn merge(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return *target = patch.clone() };
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { Default::default() };
    for (name, change) in changes {
        if change.is_null() {
            fields.remove(name);
        } else {
            merge(fields.entry(name).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}
