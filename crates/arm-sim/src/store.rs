//! The documents, by id without case.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use crate::{
    LOCATION,
    json::{children_mut, set_default, text},
    network::BACKEND_ADDRESSES,
    path::{is_network, last_segment},
};

/// The arrays of a network resource whose items have ids of their own, and their parent's ETag and provisioning state.
pub(crate) const CHILD_COLLECTIONS: [&str; 11] = [
    "backendAddressPools",
    "defaultSecurityRules",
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
    entries: BTreeMap<String, Entry>,
    hidden_from_lists: HashSet<String>,
    counter: u64,
}

struct Entry {
    document: Value,
    created_at: Instant,
}

impl Store {
    pub(crate) fn get(&self, id: &str) -> Option<&Value> {
        self.entries.get(&id.to_lowercase()).map(|entry| &entry.document)
    }

    /// A number that has not been given before.
    pub(crate) fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Stores a document unchanged.
    pub(crate) fn insert(&mut self, id: &str, document: Value) {
        let key = id.to_lowercase();
        let created_at = self.entries.get(&key).map_or_else(Instant::now, |entry| entry.created_at);
        self.entries.insert(key, Entry { document, created_at });
    }

    /// Stores a document, with its id, name and location, a new ETag, and this provisioning state.
    pub(crate) fn put(&mut self, id: &str, mut document: Value, provisioning_state: &str) {
        document["id"] = id.into();
        document["properties"]["provisioningState"] = provisioning_state.into();
        set_default(&mut document, "name", last_segment(id));
        if !id.contains("/subnets/") {
            set_default(&mut document, "location", LOCATION);
        }
        self.insert(id, document);
        self.touch(id);
    }

    /// Gives a document a new ETag.
    pub(crate) fn touch(&mut self, id: &str) {
        self.edit(id, |_| {});
    }

    /// Changes a document, if there is one, and gives it a new ETag.
    pub(crate) fn edit(&mut self, id: &str, change: impl FnOnce(&mut Value)) {
        let version = self.next_number();
        let Some(Entry { document, .. }) = self.entries.get_mut(&id.to_lowercase()) else { return };
        change(document);
        let id = text(&document["id"]).to_owned();
        let etag = if is_network(&id) { format!("W/\"{version:08x}\"") } else { format!("\"{version}\"") };
        let provisioning_state = document["properties"]["provisioningState"].clone();
        let stamp = |child: &mut Value, parent_id: &str, collection: &str| {
            let child_id = format!("{parent_id}/{collection}/{}", text(&child["name"]));
            child["id"] = child_id.as_str().into();
            child["etag"] = etag.as_str().into();
            child["properties"]["provisioningState"] = provisioning_state.clone();
            child_id
        };
        for collection in CHILD_COLLECTIONS {
            for child in children_mut(document, collection) {
                let child_id = stamp(child, &id, collection);
                for member in children_mut(child, BACKEND_ADDRESSES) {
                    stamp(member, &child_id, BACKEND_ADDRESSES);
                }
            }
        }
        document["etag"] = etag.into();
    }

    /// Removes a document, and those beneath its id.
    pub(crate) fn remove(&mut self, id: &str) {
        let beneath: Vec<_> = self.beneath(id).map(|(key, _)| key.clone()).collect();
        for key in beneath.into_iter().chain([id.to_lowercase()]) {
            self.entries.remove(&key);
        }
    }

    pub(crate) fn hide(&mut self, id: &str, hidden: bool) {
        if hidden {
            self.hidden_from_lists.insert(id.to_lowercase());
        } else {
            self.hidden_from_lists.remove(&id.to_lowercase());
        }
    }

    /// Whether a list shows this resource, when lists leave out what is younger than `lag`.
    pub(crate) fn is_listed(&self, key: &str, lag: Duration) -> bool {
        let is_old_enough = self.entries.get(key).is_some_and(|entry| entry.created_at.elapsed() >= lag);
        is_old_enough && !self.hidden_from_lists.contains(key)
    }

    /// What a list shows of the collections named `collection` beneath `scope`.
    pub(crate) fn listed<'a>(
        &'a self,
        scope: &str,
        collection: &'a str,
        lag: Duration,
    ) -> impl Iterator<Item = &'a Value> {
        let listed = self.beneath(scope).filter(move |(key, _)| is_in(key, collection) && self.is_listed(key, lag));
        listed.map(|(_, entry)| &entry.document)
    }

    /// Every document in a collection of this name, wherever the collection lies.
    pub(crate) fn of_type<'a>(&'a self, collection: &'a str) -> impl Iterator<Item = &'a Value> {
        self.entries.iter().filter(move |(key, _)| is_in(key, collection)).map(|(_, entry)| &entry.document)
    }

    fn beneath<'a>(&'a self, id: &str) -> impl Iterator<Item = (&'a String, &'a Entry)> + use<'a> {
        let id = id.to_lowercase();
        // '0' is the character after '/'.
        self.entries.range(format!("{id}/")..format!("{id}0"))
    }
}

fn is_in(key: &str, collection: &str) -> bool {
    key.rsplit('/').nth(1).is_some_and(|found| found.eq_ignore_ascii_case(collection))
}
