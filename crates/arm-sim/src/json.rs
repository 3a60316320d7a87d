//! Reading and changing plain JSON, for the simulator and for the tests that look into it. What is absent reads as empty.

use std::net::IpAddr;

use serde_json::Value;

/// A string's text.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The items of the array at a JSON pointer.
pub fn items_mut<'a>(value: &'a mut Value, pointer: &str) -> &'a mut [Value] {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

/// A string as an IP address.
pub fn address(value: &Value) -> Option<IpAddr> {
    text(value).parse().ok()
}

/// The items of one array among a resource's properties, such as a load balancer's `probes`.
pub fn children<'a>(resource: &'a Value, collection: &str) -> &'a [Value] {
    items(&resource["properties"][collection])
}

pub use children as parts;

/// As [`children`], for changing them.
pub fn children_mut<'a>(resource: &'a mut Value, collection: &str) -> &'a mut [Value] {
    let array = resource.get_mut("properties").and_then(|properties| properties.get_mut(collection));
    array.and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

/// The one among [`children`] that has this name, in any letter case.
pub fn child<'a>(resource: &'a Value, collection: &str, name: &str) -> Option<&'a Value> {
    let has_name = |child: &&Value| child["name"].as_str().unwrap_or(linked_name(child)).eq_ignore_ascii_case(name);
    children(resource, collection).iter().find(has_name)
}

/// The id of a document or of a reference, in lower case.
pub fn lower_id(value: &Value) -> String {
    text(&value["id"]).to_lowercase()
}

/// The last segment of a reference's id.
pub fn linked_name(reference: &Value) -> &str {
    crate::path::last_segment(text(&reference["id"]))
}

/// The values of a security rule's field, whether the field is written in the singular or in the plural.
pub fn either<'a>(rule: &'a Value, singular: &str, plural: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    children(rule, plural).iter().chain([&rule["properties"][singular]]).filter_map(Value::as_str)
}

/// Adds an item to an array, which is made if it is absent.
pub fn push(array: &mut Value, item: Value) {
    match array.as_array_mut() {
        Some(items) => items.push(item),
        None => *array = vec![item].into(),
    }
}

/// Keeps the items of an array for which `keep` holds.
pub fn retain(array: &mut Value, keep: impl FnMut(&Value) -> bool) {
    if let Some(items) = array.as_array_mut() {
        items.retain(keep);
    }
}

/// Takes a field out of an object.
pub fn remove_field(object: &mut Value, field: &str) -> Option<Value> {
    object.as_object_mut()?.remove(field)
}

/// Sets a field of an object, unless the field has a value already.
pub(crate) fn set_default(object: &mut Value, field: &str, value: impl Into<Value>) {
    if object[field].is_null() {
        object[field] = value.into();
    }
}

/// Makes a read-only field of `new` what it is in `old`, present or not.
pub(crate) fn carry_over(old: &Value, new: &mut Value, field: &str) {
    remove_field(new, field);
    if let Some(value) = old.get(field) {
        new[field] = value.clone();
    }
}

/// Applies a merge patch, as in RFC 7386.
pub fn merge(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else {
        *target = patch.clone();
        return;
    };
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
