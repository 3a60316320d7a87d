//! Objects, their versions, and the history that watches follow.

use std::collections::{BTreeMap, VecDeque};

use azure_ccm_arm_sim::json::items;
use azure_ccm_component::clock;
use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

const MAX_HISTORY: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Nodes,
    Services,
    EndpointSlices,
    Leases,
    Secrets,
}

/// What a watch is for.
#[derive(Clone)]
pub(crate) struct Selection {
    pub(crate) kind: Kind,
    /// `None` is every object of the kind.
    pub(crate) name: Option<String>,
}

/// One line of a watch.
#[derive(Clone)]
pub(crate) struct Event {
    pub(crate) version: u64,
    kind: Kind,
    name: String,
    pub(crate) at: Instant,
    pub(crate) line: Bytes,
}

#[derive(Default)]
pub(crate) struct Store {
    objects: BTreeMap<Kind, BTreeMap<String, Value>>,
    version: u64,
    history: VecDeque<Event>,
    /// A watch from before this version has to list again.
    compacted_to: u64,
    /// How often the watches have been broken off. Each event also wakes the watches through this channel.
    pub(crate) breaks: watch::Sender<u64>,
}

/// The history that a watch needs has been compacted.
pub(crate) struct Expired;

impl Store {
    /// UIDs are made from versions, so two clusters need ranges of their own.
    pub(crate) fn starting_at(version: u64) -> Self {
        Self { version, compacted_to: version, ..Self::default() }
    }

    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    pub(crate) fn get(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.objects.get(&kind)?.get(name)
    }

    pub(crate) fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.objects.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn create(&mut self, kind: Kind, mut object: Value) {
        let unique = (self.version + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        object["metadata"]["uid"] = format!("{unique:016x}-{:016x}", self.version).into();
        object["metadata"]["creationTimestamp"] = json!(Time(clock::now()));
        self.commit(kind, "ADDED", object);
    }

    /// A change that changes nothing makes no version. An object that is being deleted goes with its last finalizer.
    pub(crate) fn edit(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Value)) {
        let Some(mut object) = self.get(kind, name).cloned() else { return };
        change(&mut object);
        let metadata = &object["metadata"];
        if metadata["deletionTimestamp"].is_string() && items(&metadata["finalizers"]).is_empty() {
            self.commit(kind, "DELETED", object);
        } else if self.get(kind, name) != Some(&object) {
            self.commit(kind, "MODIFIED", object);
        }
    }

    pub(crate) fn delete(&mut self, kind: Kind, name: &str) {
        self.edit(kind, name, |object| object["metadata"]["deletionTimestamp"] = json!(Time(clock::now())));
    }

    /// Removes an object whatever finalizers it has.
    pub(crate) fn remove_at_once(&mut self, kind: Kind, name: &str) {
        if let Some(object) = self.get(kind, name).cloned() {
            self.commit(kind, "DELETED", object);
        }
    }

    fn commit(&mut self, kind: Kind, verb: &str, mut object: Value) {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let name = super::name(&object).to_owned();
        if kind != Kind::Leases {
            let line = format!("{{\"type\":\"{verb}\",\"object\":{object}}}\n").into();
            self.history.push_back(Event { version: self.version, kind, name: name.clone(), at: Instant::now(), line });
            if self.history.len() > MAX_HISTORY
                && let Some(oldest) = self.history.pop_front()
            {
                self.compacted_to = oldest.version;
            }
            self.breaks.send_modify(|_| {});
        }
        let objects = self.objects.entry(kind).or_default();
        if verb == "DELETED" {
            objects.remove(&name);
        } else {
            objects.insert(name, object);
        }
    }

    /// The first event after `version`.
    pub(crate) fn next_event(&self, selection: &Selection, version: u64) -> Result<Option<Event>, Expired> {
        if version < self.compacted_to {
            return Err(Expired);
        }
        let later = self.history.range(self.history.partition_point(|event| event.version <= version)..);
        let is_selected = |event: &&Event| {
            event.kind == selection.kind && selection.name.as_ref().is_none_or(|name| *name == event.name)
        };
        Ok(later.into_iter().find(is_selected).cloned())
    }

    pub(crate) fn compact_history(&mut self) {
        self.history.clear();
        self.compacted_to = self.version;
    }

    pub(crate) fn break_watches(&mut self) {
        self.breaks.send_modify(|breaks| *breaks += 1);
    }
}
