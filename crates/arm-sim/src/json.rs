//! Reading and changing plain JSON, for the simulator and for the tests that look into it. What is absent reads as empty.

use std::net::IpAddr;

use serde_json::Value;

/// A string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A list.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// An IP address.
pub fn address(value: &Value) -> Option<IpAddr> {
    text(value).parse().ok()
}

/// One collection of an Azure resource.
pub fn parts<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    items(&resource["properties"][collection])
}

/// The last segment of a reference's id.
pub fn linked_name(link: &Value) -> &str {
    crate::store::last_segment(text(&link["id"]))
}

/// A field of a security rule, whether it is written in the singular or the plural.
pub fn either<'a>(rule: &'a Value, one: &str, many: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    parts(rule, many).iter().chain([&rule["properties"][one]]).filter_map(Value::as_str)
}

/// Adds to a list.
pub fn push(list: &mut Value, item: Value) {
    *list = items(list).iter().cloned().chain([item]).collect();
}

/// Keeps some of a list.
pub fn retain(list: &mut Value, keep: impl FnMut(&Value) -> bool) {
    if let Some(list) = list.as_array_mut() {
        list.retain(keep);
    }
}

/// Applies a merge patch, as in RFC 7386.
pub fn merge(target: &mut Value, patch: &Value) {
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
