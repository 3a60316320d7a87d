//! The documents, by id without case.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{LOCATION, json::text};

/// The arrays whose items have ids of their own, and their parent's ETag.
const CHILDREN: [&str; 10] = [
    "backendAddressPools",
    "frontendIPConfigurations",
    "inboundNatPools",
    "inboundNatRules",
    "ipConfigurations",
    "loadBalancingRules",
    "outboundRules",
    "probes",
    "routes",
    "securityRules",
];

#[derive(Default)]
pub(crate) struct Store {
    documents: BTreeMap<String, (Value, Instant)>,
    hidden: HashSet<String>,
    versions: u64,
}

pub(crate) fn items_mut<'a>(value: &'a mut Value, pointer: &str) -> &'a mut [Value] {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

/// The id of a document or a reference, in lower case.
pub(crate) fn key(value: &Value) -> String {
    text(&value["id"]).to_lowercase()
}

pub(crate) fn last_segment(id: &str) -> &str {
    id.rsplit('/').next().unwrap_or_default()
}

/// The id without its last type and name.
pub(crate) fn parent_id(id: &str) -> &str {
    id.rsplitn(3, '/').last().unwrap_or_default()
}

impl Store {
    pub(crate) fn get(&self, id: &str) -> Option<&Value> {
        self.documents.get(&id.to_lowercase()).map(|(document, _)| document)
    }

    pub(crate) fn next_number(&mut self) -> u64 {
        self.versions += 1;
        self.versions
    }

    pub(crate) fn put(&mut self, id: &str, mut document: Value, state: &str) {
        document["id"] = id.into();
        document["properties"]["provisioningState"] = state.into();
        if document["name"].is_null() {
            document["name"] = last_segment(id).into();
        }
        if document["location"].is_null() && !id.contains("/subnets/") {
            document["location"] = LOCATION.into();
        }
        let created = self.documents.get(&id.to_lowercase()).map_or_else(Instant::now, |(_, created)| *created);
        self.documents.insert(id.to_lowercase(), (document, created));
        self.edit(id, |_| {});
    }

    pub(crate) fn edit(&mut self, id: &str, change: impl FnOnce(&mut Value)) {
        let version = self.next_number();
        let Some((document, _)) = self.documents.get_mut(&id.to_lowercase()) else { return };
        change(document);
        let id = text(&document["id"]).to_owned();
        let etag =
            if id.contains("/Microsoft.Network/") { format!("W/\"{version:08x}\"") } else { format!("\"{version}\"") };
        for collection in CHILDREN {
            for child in items_mut(document, &format!("/properties/{collection}")) {
                child["id"] = format!("{id}/{collection}/{}", text(&child["name"])).into();
                child["etag"] = json!(etag);
            }
        }
        document["etag"] = etag.into();
    }

    pub(crate) fn remove(&mut self, id: &str) {
        let beneath: Vec<_> = self.beneath(id).map(|(key, _)| key.clone()).collect();
        for key in beneath.into_iter().chain([id.to_lowercase()]) {
            self.documents.remove(&key);
        }
    }

    pub(crate) fn hide(&mut self, id: &str, hidden: bool) {
        if hidden {
            self.hidden.insert(id.to_lowercase());
        } else {
            self.hidden.remove(&id.to_lowercase());
        }
    }

    /// What a list shows of the collections named `collection` beneath `scope`.
    pub(crate) fn listed<'a>(
        &'a self,
        scope: &str,
        collection: &'a str,
        lag: Duration,
    ) -> impl Iterator<Item = &'a Value> {
        let shown = move |key: &str, created: &Instant| {
            is_in(key, collection) && !self.hidden.contains(key) && created.elapsed() >= lag
        };
        self.beneath(scope).filter(move |(key, (_, created))| shown(key, created)).map(|(_, (document, _))| document)
    }

    pub(crate) fn of_type<'a>(&'a self, collection: &'a str) -> impl Iterator<Item = &'a Value> {
        self.documents.iter().filter(move |(key, _)| is_in(key, collection)).map(|(_, (document, _))| document)
    }

    fn beneath<'a>(&'a self, id: &str) -> impl Iterator<Item = (&'a String, &'a (Value, Instant))> + use<'a> {
        let id = id.to_lowercase();
        // '0' is the character after '/'.
        self.documents.range(format!("{id}/")..format!("{id}0"))
    }
}

fn is_in(key: &str, collection: &str) -> bool {
    key.rsplit('/').nth(1).is_some_and(|found| found.eq_ignore_ascii_case(collection))
}
