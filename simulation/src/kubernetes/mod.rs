//! As much of an API server as the controllers use.

mod requests;
mod store;

use azure_ccm_arm_sim::json::{items, text};

pub(crate) use self::{
    requests::{Reply, Request, Written},
    store::{Kind, Selection, Store},
};

/// The namespace of every Service.
pub(crate) const NAMESPACE: &str = "shop";

pub(crate) fn name(object: &serde_json::Value) -> &str {
    text(&object["metadata"]["name"])
}

pub(crate) fn uid(object: &serde_json::Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub(crate) fn has_taint(node: &serde_json::Value, key: &str) -> bool {
    items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == key)
}

/// The status of one of a Node's conditions.
pub(crate) fn condition<'a>(node: &'a serde_json::Value, kind: &str) -> &'a str {
    let found = items(&node["status"]["conditions"]).iter().find(|condition| condition["type"] == kind);
    found.map_or("", |condition| text(&condition["status"]))
}
