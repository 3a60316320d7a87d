//! The views of all objects of a kind, and the readers that are told of their changes.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::view::{ObjectKey, Slim, View};

/// How many deletions are remembered: twice the Nodes of the largest cluster.
const MAX_DELETIONS: usize = 10_000;

/// An object as it was last seen.
#[derive(Debug)]
pub struct Entry<V> {
    /// The object's view.
    pub view: Arc<V>,
    /// The object's resource version, which changes more often than the view.
    pub version: Box<str>,
    /// When the object appeared, if that was after the first list.
    pub appeared: Option<Instant>,
}

struct Stored<V> {
    entry: Entry<V>,
    uid: Box<str>,
    /// The number of the latest list that had begun when the object was last seen.
    list: u32,
}

/// The views of all objects of a kind. Clones share them.
pub struct Index<V>(Arc<Shared<V>>);

struct Shared<V> {
    objects: RwLock<HashMap<ObjectKey, Stored<V>>>,
    deleted: Mutex<DeletedUids>,
    readers: Mutex<Vec<Weak<PendingChanges>>>,
    synced: watch::Sender<bool>,
}

#[derive(Default)]
struct PendingChanges {
    keys: Mutex<HashSet<ObjectKey>>,
    wake: Notify,
}

/// The keys whose views have changed, each once however often it changed.
pub struct Changes(Arc<PendingChanges>);

impl Changes {
    /// Waits for changes. Cancelling the wait loses none.
    pub async fn next(&self) -> HashSet<ObjectKey> {
        loop {
            let keys = self.take();
            if !keys.is_empty() {
                return keys;
            }
            self.0.wake.notified().await;
        }
    }

    /// The changes so far.
    pub fn take(&self) -> HashSet<ObjectKey> {
        std::mem::take(&mut self.0.keys.lock())
    }
}

#[derive(Default)]
struct DeletedUids {
    all: HashSet<Arc<str>>,
    oldest_first: VecDeque<Arc<str>>,
}

impl DeletedUids {
    fn insert(&mut self, uid: Arc<str>) {
        if self.oldest_first.len() == MAX_DELETIONS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.all.remove(&oldest);
        }
        self.all.insert(Arc::clone(&uid));
        self.oldest_first.push_back(uid);
    }
}

impl<V> Clone for Index<V> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<V> Default for Index<V> {
    fn default() -> Self {
        Self(Arc::new(Shared {
            objects: RwLock::default(),
            deleted: Mutex::default(),
            readers: Mutex::default(),
            synced: watch::Sender::new(false),
        }))
    }
}

impl<V: View> Index<V> {
    /// Waits until the first list is complete. The changes begin with every key.
    pub async fn subscribe(&self) -> Changes {
        self.0.synced.subscribe().wait_for(|synced| *synced).await.ok();
        let pending = Arc::new(PendingChanges::default());
        self.0.readers.lock().push(Arc::downgrade(&pending));
        let keys: Vec<_> = self.0.objects.read().keys().cloned().collect();
        pending.keys.lock().extend(keys);
        Changes(pending)
    }

    /// Whether the watch reported the deletion of this object, among the last 10,000.
    ///
    /// An object that is merely missing from a new list was not seen to be deleted: etcd may have been emptied or
    /// restored. A watch with a selector also reports an object as deleted when it stops matching.
    pub fn was_deleted(&self, uid: &str) -> bool {
        self.0.deleted.lock().all.contains(uid)
    }

    /// One object's view.
    pub fn get(&self, key: &str) -> Option<Arc<V>> {
        self.0.objects.read().get(key).map(|stored| Arc::clone(&stored.entry.view))
    }

    /// One object's view, with its version.
    pub fn entry(&self, key: &str) -> Option<Entry<V>> {
        let objects = self.0.objects.read();
        let Entry { view, version, appeared } = &objects.get(key)?.entry;
        Some(Entry { view: Arc::clone(view), version: version.clone(), appeared: *appeared })
    }

    /// Every view, in no order.
    pub fn all(&self) -> Vec<Arc<V>> {
        self.0.objects.read().values().map(|stored| Arc::clone(&stored.entry.view)).collect()
    }

    /// Has the readers look at an object again.
    pub fn announce(&self, key: &ObjectKey) {
        self.0.readers.lock().retain(|reader| {
            let Some(reader) = reader.upgrade() else { return false };
            reader.keys.lock().insert(key.clone());
            reader.wake.notify_one();
            true
        });
    }

    /// Stores an object. A new list changes the index in place, so that old and new views are never both held.
    pub(super) fn apply(&self, object: &Slim<V>, list: u32) {
        let key = object.key();
        let mut objects = self.0.objects.write();
        match objects.get_mut(&key) {
            Some(stored) if *stored.uid == *object.uid() => {
                stored.list = list;
                stored.entry.version = object.version().into();
                if stored.entry.view == object.view {
                    return;
                }
                stored.entry.view = Arc::clone(&object.view);
            }
            _ => {
                // A restore of etcd can bring a deleted object back.
                self.0.deleted.lock().all.remove(object.uid());
                let appeared = self.0.synced.borrow().then(Instant::now);
                let entry = Entry { view: Arc::clone(&object.view), version: object.version().into(), appeared };
                objects.insert(key.clone(), Stored { entry, uid: object.uid().into(), list });
            }
        }
        drop(objects);
        self.announce(&key);
    }

    /// Removes an object whose deletion the watch reported.
    pub(super) fn delete(&self, object: &Slim<V>) {
        self.0.deleted.lock().insert(object.uid().into());
        self.remove(&object.key());
    }

    /// Removes the objects that list number `list` did not have.
    pub(super) fn finish_list(&self, list: u32) {
        let missing: Vec<_> = self
            .0
            .objects
            .read()
            .iter()
            .filter(|(_, stored)| stored.list != list)
            .map(|(key, _)| key.clone())
            .collect();
        for key in &missing {
            self.remove(key);
        }
        self.0.synced.send_replace(true);
    }

    fn remove(&self, key: &ObjectKey) {
        self.0.objects.write().remove(key);
        self.announce(key);
    }
}
